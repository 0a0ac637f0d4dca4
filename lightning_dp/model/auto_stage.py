"""Choose the lowest ZeRO stage, and then the least offload, whose memory leaves room for activations.

The optimizers exist only once the model is on its device, where it may not fit whole. So there are two
steps. `may_be_whole` asks whether a stage below 3 could fit, were there no optimizer state; if not, the
model is set up sharded. `choose` then decides with the real optimizers, before any bucket is allocated.
"""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_dp._values import show_bytes
from lightning_dp.comm.control import ControlPlane, Op
from lightning_dp.comm.streams import is_accelerator
from lightning_dp.engine.bucket import BucketKeyRules
from lightning_dp.engine.compression import codec_for_stage
from lightning_dp.engine.config import EngineConfig
from lightning_dp.engine.footprint import Footprint, autocast_copies, stored_bytes
from lightning_dp.engine.interop.optimizer_rules import is_known
from lightning_dp.engine.interop.state_size import state_per_element
from lightning_dp.engine.layout import BucketKey
from lightning_dp.engine.quantised.weights import is_quantised
from lightning_dp.engine.registry import ParamEntry, Registry, parameters_of
from lightning_dp.engine.zero3.module import number_units
from lightning_dp.engine.zero3.units import unit_of
from lightning_dp.model.free_memory import USABLE_ON_HOST, RankMemory
from lightning_dp.model.policies import Policy, find_blocks

# The stage, `offload_optimizer` and `offload_parameters`, in the order in which they are tried.
_CHOICES = (
    *((1, None, None), (2, None, None), (3, None, None)),
    *((2, "cpu", None), (3, "cpu", None), (3, "cpu", "cpu")),
    *((2, "nvme", None), (3, "nvme", None), (3, "nvme", "cpu"), (3, "nvme", "nvme")),
)
_UNKNOWN_STATE = 16  # bytes for each element, twice Adam's
_CAST_BY_PRECISION = {"bf16-true": torch.bfloat16, "16-true": torch.float16, "64-true": torch.float64}
_TITLE = 'ZeROStrategy(stage="auto")'


@dataclass(frozen=True)
class AutoSettings:
    """What the user has asked for."""

    config: EngineConfig
    activation_share: float
    fixed: frozenset[str]
    """The names of the offload arguments that were given, and so are not chosen."""

    def candidates(self, device: torch.device, trains: bool) -> Iterator[EngineConfig]:
        usable = {
            None,
            "cpu" if is_accelerator(device) else None,
            "nvme" if self.config.offload_dir else None,
        }
        for stage, optimizer, parameters in _CHOICES:
            offloads = {"offload_optimizer": optimizer if trains else None, "offload_parameters": parameters}
            chosen = {name: value for name, value in offloads.items() if name not in self.fixed}
            config = replace(self.config, stage=stage, **chosen)  # type: ignore[arg-type]
            if usable.issuperset(chosen.values()) and (stage == 3 or not config.offload_parameters):
                yield config


class _Need(NamedTuple):
    """The bytes that one choice takes on the busiest rank."""

    config: EngineConfig
    device: int
    host: int
    at_set_up: int
    """On the device, before there are activations or optimizer state, but with the weights before a cast."""


class StageChooser:
    """Makes the choice for one run. All ranks must make the same calls, and they get the same answers."""

    def __init__(
        self,
        settings: AutoSettings,
        model: nn.Module,
        memory: RankMemory,
        control: ControlPlane,
        *,
        trains: bool,
        precision: str,
        wrap_policy: Policy,
        recomputes: bool,
    ) -> None:
        self._settings, self._model, self._device, self._control = settings, model, memory.device, control
        self._trains, self._precision, self._recomputes = trains, precision, recomputes
        self._blocks = find_blocks(model, wrap_policy)
        self._lowest_stage = 1
        control.negotiate(Op.SET_UP)  # The ranks of a host measure it once all have built their models.
        self._free, self._free_on_host = (-n for n in control.maximum([-n for n in memory.room_for(model)]))
        self._budget = (1 - settings.activation_share) * self._free
        cast = _CAST_BY_PRECISION.get(precision)
        self._before_cast = sum(
            stored_bytes(param)
            for param in model.parameters()
            if stored_bytes(param, cast) != stored_bytes(param)
            and not is_quantised(param)
            and (param.is_meta or unit_of(param) is not None or param.device == memory.device)
        )

    def may_be_whole(self) -> bool:
        """Whether set-up may put whole weights on the device. It raises if nothing can fit."""
        trained = [param for param in self._model.parameters() if self._trains and param.requires_grad]
        stateless: list[Optimizer] = [torch.optim.SGD(trained)] if trained else []
        needs = self._needs(stateless, {}, _CAST_BY_PRECISION.get(self._precision))
        if any(need.config.stage < 3 and self._fits(need) for need in needs):
            return True
        self._lowest_stage, self._before_cast = 3, 0
        if not any(map(self._fits, needs)):
            raise self._no_fit(
                needs, " before any optimizer state" if trained else "", is_complete=not trained
            )
        return False

    def choose(self, optimizers: Sequence[Optimizer]) -> tuple[EngineConfig, str]:
        """Return the engine's settings, and a line that explains them. It raises if nothing fits."""
        state, remark = _state_of(optimizers)
        needs = self._needs(optimizers, state, None)
        position = next((at for at, need in enumerate(needs) if self._fits(need)), None)
        if position is None:
            raise self._no_fit(needs, remark, is_complete=True)
        need = needs[position]
        line = (
            f"{_TITLE} chose {_name(need.config)}: it takes {self._amounts(need)}{remark}. {self._room(need)}"
        )
        if position:
            other = min(needs[:position], key=lambda each: each.device)
            line += f" {_name(other.config).capitalize()} would take {self._amounts(other)}"
            line += (
                "." if other.device > self._budget or other.host else ", but more than is free during set-up."
            )
        return replace(need.config, codec=codec_for_stage(need.config.codec, need.config.stage)), line

    def _fits(self, need: _Need) -> bool:
        if need.config.stage < self._lowest_stage or need.host > USABLE_ON_HOST * self._free_on_host:
            return False
        return need.device <= self._budget and need.at_set_up + self._before_cast <= self._free

    def _needs(
        self, optimizers: Sequence[Optimizer], state: dict[int, float], cast: torch.dtype | None
    ) -> list[_Need]:
        self._control.negotiate(Op.SET_UP)
        whole, sharded = self._bucket_keys(optimizers, cast)
        configs: list[EngineConfig] = []
        figures: list[int] = []
        ranks = self._control.world_size
        for config in self._settings.candidates(self._device, bool(optimizers)):
            try:
                with warnings.catch_warnings():  # Only the chosen stage warns of its codec.
                    warnings.simplefilter("ignore")
                    staged = replace(config, codec=codec_for_stage(config.codec, config.stage))
            except ValueError:  # This stage refuses the codec.
                continue
            if config not in configs:
                keys = sharded if config.stage == 3 else whole
                footprint = Footprint(
                    self._model, keys, staged, ranks, self._device, state, self._blocks, cast
                )
                configs.append(config)
                figures += self._figures(footprint, config, optimizers)
        agreed = self._control.maximum(figures)
        return [_Need(config, *agreed[3 * at : 3 * at + 3]) for at, config in enumerate(configs)]

    def _bucket_keys(
        self, optimizers: Sequence[Optimizer], cast: torch.dtype | None
    ) -> list[dict[ParamEntry, BucketKey]]:
        """Return the keys below stage 3 and at it, as they will be once the model is cast and moved."""
        entries = Registry(self._model).discover(optimizers)
        for entry in entries:
            entry.trainable = bool(optimizers) and entry.param.requires_grad
        all_units: tuple[dict[int, int], ...] = ({}, number_units(self._model, self._blocks))
        results: list[dict[ParamEntry, BucketKey]] = [{}, {}]
        for device in dict.fromkeys(entry.param.device for entry in entries):
            rules = BucketKeyRules(self._model, replace(self._settings.config, stage=3), device)
            here = [entry for entry in entries if entry.param.device == device]
            for keys, units in zip(results, all_units, strict=True):
                for entry, key in rules.assign(here, optimizers, units).items():
                    keys[entry] = replace(key, dtype=cast) if cast and key.dtype.is_floating_point else key
        return results

    def _figures(
        self, footprint: Footprint, config: EngineConfig, optimizers: Sequence[Optimizer]
    ) -> list[int]:
        in_groups = all(map(is_known, optimizers))
        lasting, host = footprint.device.total, footprint.host.total
        at_set_up = lasting - footprint.device.optimizer
        device = lasting + footprint.working_bytes(in_groups)
        if optimizers and self._precision.endswith("-mixed"):
            device += autocast_copies(self._matrices(), self._recomputes, config.stage == 3)
        if config.offload_optimizer:
            host += footprint.upcast_bytes(in_groups)
        if is_accelerator(self._device):
            return [device, host + footprint.pinned_padding, round(at_set_up)]
        return [device + host, 0, round(at_set_up + host - footprint.host.optimizer)]

    def _matrices(self) -> Iterator[tuple[object, Tensor]]:
        innermost = {module: block for block in self._blocks for module in block.modules()}
        for module in self._model.modules():
            for param in module.parameters(recurse=False):
                is_table = isinstance(module, nn.Embedding | nn.EmbeddingBag)
                if not (is_table or is_quantised(param) or nn.parameter.is_lazy(param)) and param.ndim > 1:
                    yield innermost.get(module), param

    def _amounts(self, need: _Need) -> str:
        return show_bytes(need.device) + (f" and {show_bytes(need.host)} on the host" if need.host else "")

    def _room(self, need: _Need) -> str:
        where = "on the device" if is_accelerator(self._device) else "in the host's memory"
        on_host = f" The host has {show_bytes(self._free_on_host)} free for each rank." if need.host else ""
        return (
            f"Each rank has at least {show_bytes(self._free)} free {where}, or {show_bytes(self._budget)} "
            f"after `activation_share={self._settings.activation_share:g}`.{on_host}"
        )

    def _no_fit(self, needs: list[_Need], remark: str, is_complete: bool) -> RuntimeError:
        allowed = [need for need in needs if need.config.stage >= self._lowest_stage] or needs
        least = min(allowed, key=lambda need: (need.device, need.host))
        settings, most = self._settings, int(100 * (1 - least.device / max(self._free, 1))) / 100
        ways = ["use more ranks" if is_accelerator(self._device) else "use more nodes"]
        if least.device > self._budget and most > 0:
            lower = f"set `activation_share={most:g}` or less" if is_complete else "lower `activation_share`"
            ways.insert(0, f"{lower}, with small batches")
        ways += [f"leave out `{name}`" for name in sorted(settings.fixed)]
        if not settings.config.offload_dir:
            ways.append("give `offload_dir`, a folder on a fast local disk")
        if all(need.config.stage < 3 for need in needs):
            ways.append("use a `compression` that stage 3 takes")
        return RuntimeError(
            f"{_TITLE} finds that nothing fits. Even {_name(least.config)} takes "
            f"{self._amounts(least)}{remark}. {self._room(least)} Ways out: {'; '.join(ways)}; train fewer "
            "parameters, or with an optimizer that keeps less state; or name a `stage`, which skips "
            "this check."
        )


def _state_of(optimizers: Sequence[Optimizer]) -> tuple[dict[int, float], str]:
    """Return the bytes of state for each element, by the parameter's id, and words about the optimizers."""
    state: dict[int, float] = {}
    names = []
    for optimizer in optimizers:
        names.append(type(optimizer).__name__)
        sizes: dict[int, float] = {}
        with suppress(Exception):  # The user's optimizer may raise anything when a copy of it steps.
            sizes = state_per_element(optimizer)
        # An unknown optimizer that shows no state may keep it somewhere else.
        if not (any(sizes.values()) or (sizes and is_known(optimizer))):
            sizes = dict.fromkeys(map(id, parameters_of(optimizer)), _UNKNOWN_STATE)
            names[-1] += f" (assuming {_UNKNOWN_STATE} bytes of state for each parameter)"
        for key, nbytes in sizes.items():
            state[key] = state.get(key, 0) + nbytes
    return state, f" with {' and '.join(dict.fromkeys(names))}" if names else " without an optimizer"


def _name(config: EngineConfig) -> str:
    offloads = ((name, getattr(config, name)) for name in ("offload_optimizer", "offload_parameters"))
    given = " and ".join(f'`{name}="{value}"`' for name, value in offloads if value)
    return f"stage {config.stage}" + (f" with {given}" if given else "")
