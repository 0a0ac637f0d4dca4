"""The peak memory of a rank that loads a bf16 checkpoint as fp32 in `configure_model`, and sets it up."""

import gc
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from lightning.pytorch import LightningModule
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

from benchmarks import report
from benchmarks.contenders import Contender
from benchmarks.lightning_loop import quiet_trainer
from benchmarks.memory import PeakMemory
from benchmarks.pacer import Pacer
from benchmarks.settings import Settings
from benchmarks.team import run_once
from lightning_dp import FSDP2Strategy, ZeROStrategy

_STRATEGIES = {
    "ldp_zero3": partial(ZeROStrategy, 3, unshard_after_run=False),
    "ldp_fsdp2": FSDP2Strategy,
}


class _Loaded(LightningModule):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder, self.memory, self.peak = folder, PeakMemory(), 0

    def configure_model(self) -> None:
        self.model = AutoModelForCausalLM.from_pretrained(self.folder, dtype=torch.float32)

    def on_validation_start(self) -> None:
        self.peak = self.memory.read()

    def validation_step(self, _: Any) -> None:
        """Lightning needs one to run."""


def _peak(name: str, folder: Path, settings: Settings) -> int:
    module = _Loaded(folder)
    if name in _STRATEGIES:
        loader = torch.utils.data.DataLoader(cast(Any, [0]))
        quiet_trainer(settings, _STRATEGIES[name]()).validate(module, loader, verbose=False)
        return module.peak
    module.configure_model()
    for unit in (*module.model.model.layers, module.model):
        fully_shard(unit)
    return module.memory.read()


def _load(name: str, folder: Path, settings: Settings, _: int, pacer: Pacer) -> None:
    _peak(name, folder / "tiny", settings)  # Code that loads on first use is not the model's memory.
    gc.collect()
    pacer.report(_peak(name, folder / "model", settings))


def _save_llama(folder: Path, width: int, blocks: int) -> tuple[int, int]:
    """Save a model with Llama-2-7B's proportions. Return its fp32 bytes, and those of one block."""
    config = LlamaConfig(
        hidden_size=width,
        intermediate_size=width * 11008 // 4096,
        vocab_size=width * 32000 // 4096,
        num_attention_heads=width // 64,
        num_hidden_layers=blocks,
    )
    model = LlamaForCausalLM(config)
    whole, block = (sum(p.nbytes for p in part.parameters()) for part in (model, model.model.layers[0]))
    model.to(torch.bfloat16).save_pretrained(folder)
    return whole, block


def _save(folder: Path, settings: Settings, _: int, pacer: Pacer) -> None:
    _save_llama(folder / "tiny", 64, 2)
    pacer.report(_save_llama(folder / "model", settings.width, settings.blocks))


def table(settings: Settings) -> str:
    rows = []
    with tempfile.TemporaryDirectory(prefix="lightning-dp-benchmark-") as name:
        folder = Path(name)
        # In a process of its own, since the ranks would inherit the heap of this one.
        ((whole, block),) = run_once(
            Contender("saving", "", partial(_save, folder)), replace(settings, ranks=1)
        )
        for contender in ("fully_shard", *_STRATEGIES):
            peak = max(run_once(Contender(contender, "", partial(_load, contender, folder)), settings))
            blocks = (peak - whole / settings.ranks) / block
            target = "" if contender == "fully_shard" else "met" if blocks <= 2 else "**missed**"
            rows.append([contender, f"{peak / 1e6:.0f}", f"{peak / whole:.2f}", f"{blocks:.1f}", target])
    title = f"Loading {whole / 1e6:.0f} MB in blocks of {block / 1e6:.0f} MB, on {settings.ranks} ranks"
    columns = ["Contender", "Peak, MB", "Peak ÷ model", "Blocks above the share", "Target: 2"]
    return f"{title}\n\n{report.table(columns, rows)}"
