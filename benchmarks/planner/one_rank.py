"""Step Llama 3 on meta tensors as rank 0 of a large job, under a plan's YAML, and compare their memory.

Options that are not listed here go to `lightning-dp plan`.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import yaml  # type: ignore[import-untyped]
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import AttentionInterface, LlamaConfig, LlamaForCausalLM

import lightning_dp
from benchmarks import report
from benchmarks.host_cost import meta_device
from benchmarks.host_cost.peers import Peers
from benchmarks.planner.holdings import model_state_bytes, plan
from benchmarks.planner.live_memory import LiveMemory
from benchmarks.planner.published_runs import llama_config
from lightning_dp.cli.plan import describe_layout
from lightning_dp.loop.pipeline.effects import Effects, sendable

STEPS = 2
"""The first one makes the optimizer's state, and the last one is measured."""
_DEFAULTS = [
    *("--ranks=16384", "--ranks-per-node=8", "--link-speed=3200Gbit/s"),
    *("--sequence-length=8192", "--global-batch-size=2048"),
]


def fused_attention(_: Any, query: Tensor, key: Tensor, value: Tensor, *__: Any, **___: Any) -> Any:
    """On the meta device, torch would choose the kernel that keeps all the scores."""
    output = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, is_causal=True)[0]
    return output.transpose(1, 2).contiguous(), None


def llama_on_meta(config: dict[str, Any]) -> LlamaForCausalLM:
    AttentionInterface.register("fused_on_meta", fused_attention)
    fields: dict[str, Any] = {**config, "use_cache": False, "attn_implementation": "fused_on_meta"}
    with torch.device("meta"):
        return LlamaForCausalLM(LlamaConfig(**fields))


class LlamaModule(LightningModule):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.model = llama_on_meta(config)

    def training_step(self, batch: Tensor) -> Tensor:
        return self.model(batch, labels=batch).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), fused=True)


class _Comparison(Callback):
    def __init__(self, name: str, row: dict[str, Any]) -> None:
        self._name, self._row, self._memory = name, row, LiveMemory()
        self._counting = self._memory.counting()

    def on_train_start(self, *_: Any) -> None:
        self._counting.__enter__()

    def on_before_optimizer_step(self, trainer: Trainer, *_: Any) -> None:
        self._state = model_state_bytes(trainer)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step < STEPS:
            return
        row = self._row
        first = (row["pipeline_ranks"] or [row])[0]
        pairs = [(first["model_state"]["total"], self._state), (first["device_memory"], self._memory.peak)]
        cells = [
            f"{planned / 1e9:.3g} / {held / 1e9:.3g} ({planned / held - 1:+.1%})" for planned, held in pairs
        ]
        layout = describe_layout(row["layout"])
        print(f"Planned / held by rank 0 of {trainer.world_size:,} (error).\n")
        columns = ["Strategy", "Layout", "Model state, GB", "Peak, GB"]
        print(report.table(columns, [[self._name, layout, *cells]]), flush=True)
        os._exit(0)  # Lightning's teardown would copy the weights to the CPU


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.planner.one_rank", description=__doc__)
    parser.add_argument("--model", choices=["8B", "70B", "405B"], default="405B")
    parser.add_argument("--blocks", type=int, help="default: all of the model's")
    options, rest = parser.parse_known_args()
    config = llama_config(options.model) | ({"num_hidden_layers": options.blocks} if options.blocks else {})
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "config.json")).write_text(json.dumps(config))
        planned = plan(file, *_DEFAULTS, *rest)
    if planned["yaml"] is None:
        parser.error(planned["reason"])
    name = next(name for name, row in planned["strategies"].items() if row["yaml"] == planned["yaml"])
    settings, job = yaml.safe_load(planned["yaml"])["trainer"], planned["job"]
    shape, batches = (job["batch_size"], job["sequence_length"]), settings["accumulate_grad_batches"]

    if planned["strategies"][name]["layout"]["schedule"] not in (None, "gpipe", "1f1b"):
        parser.error(
            "The simulated peers send no activations, so rank 0 must have one stage: --schedule 1f1b"
        )

    os.environ["LOCAL_RANK"] = "0"  # Lightning then starts no other ranks.
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    meta_device.install()
    vars(torch)["meta"].set_rng_state = lambda *_: None  # Stages share their generators.
    meta_device.replace("torch.cpu.Stream.record_event", lambda _: torch.cpu.Event())  # Replicas need one.
    meta_device.replace("torch.distributed.batch_isend_irecv", lambda _: [])  # It has no backend for meta.
    Peers(planned["cluster"]["ranks"], hold_shards=True).install()
    last_stages = [{"output": torch.zeros(()), "effects": sendable(Effects([], {}, {}))}] * batches
    meta_device.replace("lightning_dp.loop.pipeline.steps.share_results", lambda *_: last_stages)
    chosen = settings.pop("strategy")
    strategy = getattr(lightning_dp, chosen["class_path"].rpartition(".")[2])
    trainer = Trainer(
        **settings,
        accelerator=meta_device.MetaAccelerator(),
        strategy=strategy(transport="native", **chosen.get("init_args", {})),
        plugins=[LightningEnvironment()],
        callbacks=[_Comparison(name, planned["strategies"][name])],
        barebones=True,
        max_epochs=1,
        use_distributed_sampler=False,
    )
    trainer.fit(LlamaModule(config), (torch.zeros(shape, dtype=torch.long) for _ in range(3 * batches)))


if __name__ == "__main__":
    main()
