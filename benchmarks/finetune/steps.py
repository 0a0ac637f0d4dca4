"""The fine-tuning example's step under our strategies, and in a plain loop over `fully_shard`.

Accelerate ignores its FSDP plugin on CPUs, so the loop stands in for it. It does the same work: the same
module and batches, a loss weighted by tokens, and clipping.
"""

from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
from finetune_hf import LanguageModel
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import LambdaCallback
from sft_data import Conversations, collate
from torch.distributed.fsdp import fully_shard

from benchmarks import report
from benchmarks.contenders import Contender
from benchmarks.lightning_loop import quiet_trainer
from benchmarks.measure import peak_bytes, take_turns
from benchmarks.pacer import Pacer
from benchmarks.settings import Settings
from lightning_dp import FSDP2Strategy, WeightedLoss, ZeROStrategy

_PEER = "fully_shard"
_STRATEGIES = {"ldp_zero3": partial(ZeROStrategy, 3, unshard_after_run=False), "ldp_fsdp2": FSDP2Strategy}
_MAX_NORM = 1.0


@dataclass(frozen=True)
class Recipe:
    model: str
    method: str
    data: Path
    checkpointing: bool = False

    def module(self) -> LanguageModel:
        return LanguageModel(self.model, self.method, gradient_checkpointing=self.checkpointing)


def _batches(data: Conversations, settings: Settings, rank: int, steps: int) -> list[dict[str, Any]]:
    own = cycle(data.training[rank :: settings.ranks])
    return [collate(list(islice(own, data.batch_size))) for _ in range(steps)]


def _plain_loop(recipe: Recipe, data: Conversations, settings: Settings, rank: int, pacer: Pacer) -> None:
    torch.manual_seed(0)
    module = recipe.module()
    module.configure_model()
    block_names = set(module.model._no_split_modules)
    for block in [each for each in module.modules() if type(each).__name__ in block_names]:
        fully_shard(block)
    fully_shard(module)
    optimizer = module.configure_optimizers()
    for batch in _batches(data, settings, rank, pacer.total_steps):
        total = torch.tensor(batch["answer_tokens"])
        dist.all_reduce(total)
        loss = module(batch)
        (loss * (settings.ranks * batch["answer_tokens"] / total)).backward()
        torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], _MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()
        pacer.end_step(loss)


def _fit(name: str, recipe: Recipe, data: Conversations, settings: Settings, rank: int, pacer: Pacer) -> None:
    def end_step(_: Trainer, __: LightningModule, outputs: Any, *___: Any) -> None:
        pacer.end_step(outputs["loss"])

    torch.manual_seed(0)
    callbacks = [WeightedLoss(), LambdaCallback(on_train_batch_end=end_step)]
    trainer = quiet_trainer(settings, _STRATEGIES[name](), callbacks=callbacks, gradient_clip_val=_MAX_NORM)
    batches: Any = _batches(data, settings, rank, pacer.total_steps)
    loader = torch.utils.data.DataLoader(batches, batch_size=None)
    trainer.fit(recipe.module(), loader)


def _contenders(recipe: Recipe) -> list[Contender]:
    data = Conversations(str(recipe.data), recipe.model)
    loops = {_PEER: _plain_loop} | {name: partial(_fit, name) for name in _STRATEGIES}
    return [Contender(name, "", partial(loop, recipe, data)) for name, loop in loops.items()]


def _verdict(name: str, ratio: float) -> str:
    return "" if name == _PEER else "met" if ratio <= 1 else "**missed**"


def step_table(recipe: Recipe, settings: Settings) -> str:
    results, rows = take_turns(_contenders(recipe), settings), []
    for name, result in results.items():
        ratios = result.step_ratios(results[_PEER])
        spread = f"{median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"
        step, loss = f"{1000 * median(result.step_seconds):.0f}", f"{result.final_loss:.4f}"
        rows.append([name, step, spread, loss, _verdict(name, median(ratios))])
    return report.table([recipe.method, "Step, ms", "÷ peer's (range)", "Last loss", "Target: 1"], rows)


def memory_table(recipe: Recipe, settings: Settings) -> str:
    peaks = {contender.name: peak_bytes(contender, settings) for contender in _contenders(recipe)}
    rows = [
        [name, f"{peak / 1e6:.0f}", f"{peak / peaks[_PEER]:.2f}", _verdict(name, peak / peaks[_PEER])]
        for name, peak in peaks.items()
    ]
    return report.table([recipe.method, "Peak, MB", "÷ peer's", "Target: 1"], rows)
