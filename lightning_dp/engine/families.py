"""Decide how each parameter is stored: which family it belongs to, if it needs a bucket at all."""

from collections.abc import Mapping, Sequence

import torch
from torch import nn
from torch.optim import Optimizer

from lightning_dp.comm.control import ControlPlane
from lightning_dp.engine.config import EngineConfig
from lightning_dp.engine.guard import can_guard
from lightning_dp.engine.layout import Family, Split
from lightning_dp.engine.optimizer_rules import Verdict, judge, judge_together
from lightning_dp.engine.registry import Entry, parameters_of
from lightning_dp.engine.sparse import tables_in


class FamilyRules:
    def __init__(
        self,
        module: nn.Module,
        config: EngineConfig,
        device: torch.device,
        control: ControlPlane | None = None,
    ) -> None:
        self._control = control
        self._module = module
        self._config = config
        self._device = device
        self._verdicts: dict[Optimizer, Verdict] = {}

    def assign(
        self, entries: Sequence[Entry], optimizers: Sequence[Optimizer], units: Mapping[int, int]
    ) -> dict[Entry, Family]:
        """`units` has the stage-3 unit of each parameter, by id."""
        users: dict[int, tuple[int, ...]] = {}
        tables = tables_in(self._module)
        sparse = {id(table.weight) for table in tables if table.sparse}
        unpaged = {id(table.weight) for table in tables if table.max_norm is not None}
        for norm in (m for m in self._module.modules() if isinstance(m, nn.SyncBatchNorm)):
            unpaged.update(map(id, norm.parameters()))  # no gather may come between its meeting and its sum
        for number, optimizer in enumerate(optimizers):
            if isinstance(optimizer, torch.optim.SparseAdam):
                sparse.update(map(id, parameters_of(optimizer)))
            users.update(
                (key, (*users.get(key, ()), number)) for key in set(map(id, parameters_of(optimizer)))
            )
        families = {}
        for entry in entries:
            param, numbers = entry.param, users.get(id(entry.param), ())
            movable = entry.movable and param.device == self._device
            pageable = movable and can_guard(param) and param.numel() >= self._config.persistence_threshold
            unit = units.get(id(param)) if pageable and id(param) not in unpaged else None
            if not entry.trainable:
                if unit is not None:
                    families[entry] = Family(param.dtype, Split.EVEN, unit=unit, trainable=False)
            elif id(param) in sparse:
                families[entry] = Family(param.dtype, Split.REPLICATED, numbers, movable=False, sparse=True)
            elif self._config.stage > 0 and len(numbers) == 1 and movable:
                split = self._split(optimizers[numbers[0]])
                unit = None if split is Split.REPLICATED else unit
                families[entry] = Family(param.dtype, split, numbers, unit=unit)
            else:  # with no optimizer or with several, every rank needs the whole gradient
                families[entry] = Family(param.dtype, Split.REPLICATED, numbers, movable)
        return families

    def is_verified(self, optimizer: Optimizer) -> bool:
        """Whether a copy of it can repeat a step, so that each step can be checked."""
        return optimizer in self._verdicts and self._verdicts[optimizer].is_repeatable

    def _split(self, optimizer: Optimizer) -> Split:
        if optimizer not in self._verdicts:
            declared, control = self._config.optimizer_sharding, self._control
            verdict = judge_together(optimizer, declared, control) if control else judge(optimizer, declared)
            self._verdicts[optimizer] = verdict
        return self._verdicts[optimizer].split
