"""Keep the ranks' models from drifting apart, or warn when they have.

They drift when training code acts on a rank's own numbers, or when an idle rank skips a `training_step` that
does more than return a loss.
"""

import math
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import compress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parameter import is_lazy
from torchmetrics import Metric

from lightning_dp._compat.lightning import Trainer
from lightning_dp.comm.consistency import position_weights
from lightning_dp.comm.control import ControlPlane, Op, Request
from lightning_dp.comm.messages import broadcast_tensors, is_plain, leaves
from lightning_dp.comm.streams import numel_at_once
from lightning_dp.comm.user_collectives import count_users_collectives
from lightning_dp.engine.interop.absent import is_absent
from lightning_dp.engine.optimizer import ManagedOptimizer
from lightning_dp.engine.quantised.weights import is_quantised
from lightning_dp.engine.registry import ignored_ids
from lightning_dp.engine.zero3.units import unit_of
from lightning_dp.loop import hooks
from lightning_dp.loop.metrics import mean_over_ranks
from lightning_dp.loop.precision import unwrap

_PIECE = 2**20


def prevent_drift(trainer: Trainer, control: ControlPlane, undo: ExitStack) -> None:
    """Give plateau schedulers the mean metric, and compare rates, weights and state after each epoch."""
    loop = trainer.fit_loop

    def mean_value(own_value: hooks.Method, key: str) -> float | None:
        """The metric of `ReduceLROnPlateau` is often logged without `sync_dist`."""
        return mean_over_ranks(control, own_value(key))

    def on_epoch_end(end_epoch: hooks.Method) -> None:
        end_epoch()
        control.negotiate(Op.END_OF_EPOCH)
        _require_equal_rates(trainer, control)
        checksums = _weight_checksums(trainer.lightning_module) | _optimizer_checksums(trainer)
        _warn_of_differences(checksums, control, trainer.global_rank)

    hooks.wrap(loop.epoch_loop, "_get_monitor_value", "drift", mean_value, undo)
    hooks.wrap(loop, "on_advance_end", "drift", on_epoch_end, undo)


def _require_equal_rates(trainer: Trainer, control: ControlPlane) -> None:
    groups: list[Any] = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    first, *others = control.share_all([float(group.get("lr") or 0) for group in groups])
    for rank, rates in enumerate(others, 1):
        if not all(map(_is_close, first, rates)):
            raise RuntimeError(
                f"The learning rates are {first} on rank 0 and {rates} on rank {rank}, so they no longer "
                "train one model. Derive rates from values that all ranks share: log them with "
                "`sync_dist=True`, or pass them through `trainer.strategy.reduce`."
            )


def compare_weights(module: nn.Module, control: ControlPlane) -> None:
    """Warn if replicated weights differ between ranks. All ranks must call it, after a negotiation."""
    if control.world_size > 1:
        _warn_of_differences(_weight_checksums(module), control, control.rank)


def _weight_checksums(module: nn.Module) -> dict[str, float]:
    return {f"'{name}'": checksum(param) for name, param in replicated_parameters(module).items()}


def _warn_of_differences(own: dict[str, float], control: ControlPlane, rank: int) -> None:
    for name, expected in control.share(own).items():
        if not _is_close(own.get(name, expected), expected):
            warnings.warn(
                f"{name} on rank {rank} differs from rank 0's, and a checkpoint has only "
                "one of them. Something writes to it from a rank's own data or random numbers.",
                stacklevel=1,
            )
            return


def _optimizer_checksums(trainer: Trainer) -> dict[str, float]:
    """Return a checksum for each optimizer whose state is replicated."""
    module, sums = trainer.lightning_module, {}
    per_rank = ignored_ids(module)
    for number, optimizer in enumerate(map(unwrap, trainer.optimizers)):
        if not ManagedOptimizer.is_sharded(optimizer):
            states = (v for key, v in getattr(optimizer, "state", {}).items() if id(key) not in per_rank)
            tensors = (leaf for state in states for _, leaf in leaves(state) if type(leaf) is Tensor)
            sums[f"The state of optimizer {number}"] = sum(map(checksum, tensors))
    return sums


def _is_close(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=1e-6) or (math.isnan(one) and math.isnan(other))


class SideEffects:
    """Detects what `training_step` does besides returning a loss, which an idle rank would miss.

    It reads every weight and waits for the device, so `EvenSteps` uses it only once a rank's data is ending.
    """

    def __init__(self, trainer: Trainer, control: ControlPlane) -> None:
        self._trainer = trainer
        self._control = control

    @contextmanager
    def watching(self) -> Iterator[list[bool]]:
        """Yield a list that afterwards tells if the block touched weights, settings or collectives."""
        params = list(self._trainer.lightning_module.parameters())

        def snapshot() -> tuple[Any, ...]:
            control = self._control
            own_collectives = control.log_collectives if control.device_group is dist.group.WORLD else 0
            units = [unit for unit in dict.fromkeys(map(unit_of, params)) if unit is not None]
            return (
                repr([checksum(param) for param in params if unit_of(param) is None]),
                [unit.edits + unit.is_edited() for unit in units],
                [param.requires_grad for param in params],
                repr(self._settings()),
                count_users_collectives() - own_collectives,
                control.joint_calls,
            )

        before, numbers = snapshot(), _numeric_attributes(self._trainer.lightning_module)
        changed: list[bool] = []
        yield changed
        changed += [old != new for old, new in zip(before, snapshot(), strict=True)]
        if not any(changed):
            self._warn_of_counters(numbers)

    def _warn_of_counters(self, before: dict[str, str]) -> None:
        """Only the user knows if a number is a schedule, which must advance on idle ranks, or a count."""
        now = _numeric_attributes(self._trainer.lightning_module)
        if names := [name for name, value in before.items() if now.get(name, value) != value]:
            warnings.warn(
                f"`training_step` changes {names}, and rank {self._trainer.global_rank} has run out of "
                "batches, so it skips that step until the epoch ends. If the ranks must agree on the value, "
                "derive it from `global_step`, change it in a batch hook, or make it a buffer.",
                stacklevel=1,
            )

    def catch_up(self, _: list[Request]) -> None:
        """Copy a busy rank's rates, freezes and replicated weights, for effects that only some steps have."""
        control, trainer = self._control, self._trainer
        busy = control.first_rank(not control.idle)
        if busy is None:  # every rank of this DiLoCo replica is idle
            return
        replicated = replicated_parameters(trainer.lightning_module)
        # As text, NaN equals itself.
        own = {name: repr(checksum(param)) for name, param in replicated.items()}
        params = dict(trainer.lightning_module.named_parameters())
        trains = {name: param.requires_grad for name, param in params.items()}
        settings, theirs, trains_on_busy = control.share((self._settings(), own, trains), busy)
        for name in trains.keys() & trains_on_busy.keys() if control.idle else ():
            if trains[name] != trains_on_busy[name]:
                params[name].requires_grad_(trains_on_busy[name])
        for group, values in zip(self._groups(), settings, strict=True) if control.idle else ():
            for key, value in values.items():
                group[key] = group[key].copy_(value) if isinstance(group.get(key), Tensor) else value
        behind = control.maximum([control.idle and own.get(n, sum_) != sum_ for n, sum_ in theirs.items()])
        names = list(compress(theirs, behind))
        if names and control.idle:
            warnings.warn(
                f"'{names[0]}' on rank {trainer.global_rank}, which has no batch, differs from rank "
                f"{busy}'s, and takes its values. That is right if `training_step` has written it. A write "
                "that this rank made alone is lost.",
                stacklevel=1,
            )
        broadcast_tensors(
            [replicated[name] for name in names], control.device_group, trainer.strategy.root_device, busy
        )

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._trainer.optimizers for group in optimizer.param_groups]

    def _settings(self) -> list[dict[str, Any]]:
        def is_setting(value: Any) -> bool:
            return isinstance(value, Tensor) or all(is_plain(leaf) for _, leaf in leaves(value))

        return [
            {key: v for key, v in group.items() if key != "params" and is_setting(v)}
            for group in self._groups()
        ]


def _numeric_attributes(root: nn.Module) -> dict[str, str]:
    """Return the modules' numeric attributes as text, so that NaN equals itself."""
    return {
        f"{prefix}.{name}".lstrip("."): repr(value)
        for prefix, module in root.named_modules()
        for name, value in vars(module).items()
        if type(value) in (int, float) and not isinstance(module, Metric)
    }


def replicated_parameters(module: nn.Module) -> dict[str, Tensor]:
    """Return the parameters of which every rank has a full copy, except for quantised ones."""
    local = getattr(module, "_ddp_params_and_buffers_to_ignore", ())
    named = (
        (name, param)
        for name, param in module.named_parameters()
        if name not in local and not is_quantised(param) and not is_absent(param)
    )
    return {name: param for name, param in named if unit_of(param) is None and not isinstance(param, DTensor)}


@torch.no_grad()
def checksum(param: Tensor) -> float:
    if is_lazy(param) or param.is_meta:
        return 0.0
    values = param.to_local().data if isinstance(param, DTensor) else param.data
    if type(values) is not Tensor or values.layout != torch.strided:  # quantised or sparse
        return 0.0
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    total = torch.zeros((), dtype=torch.float64, device=values.device)
    size = numel_at_once(values.device, _PIECE, 3 * total.itemsize)
    weights = position_weights(min(size, values.numel()), total).add_(2)
    for number, chunk in enumerate(values.flatten().split(size)):
        # The terms are positive, for a relative comparison. A changed sign or order still alters the sum.
        terms = chunk.to(total.dtype, copy=True)
        total += terms.add_(terms.abs(), alpha=2).dot(weights[: len(chunk)]) * (1 + number / 7)
    return float(total)
