"""Shard parameters for stage 3 as they come into being, before there is an optimizer or a layout."""

import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)

from lightning_dp.comm.control import Op
from lightning_dp.comm.errors import RanksDisagreeError
from lightning_dp.comm.messages import broadcast_tensors
from lightning_dp.engine.config import EngineConfig
from lightning_dp.engine.interop.guard import provider_of
from lightning_dp.engine.layout import BucketKey, Geometry, Split, TensorSpec, make_param_views, plan_buckets
from lightning_dp.engine.offload import OffloadTarget, transfer
from lightning_dp.engine.registry import ignored_ids, sharing_memory
from lightning_dp.engine.weights import references_to
from lightning_dp.engine.zero3.units import Unit, Unsharder
from lightning_dp.engine.zero3.weights import ShardedWeights

_TIE_THROUGH_DATA = (
    "ZeRO-3 cannot keep two parameters on the same memory in `configure_model`. "
    "Tie them with `b.weight = a.weight`, or copy with `b.weight.data.copy_(a.weight)`."
)


class Sharder:
    """Each parameter becomes a unit of its own, so initialisation and loading gather one at a time."""

    def __init__(self, unsharder: Unsharder, home: OffloadTarget, config: EngineConfig) -> None:
        self._unsharder = unsharder
        self._home = home
        self._config = config
        self._units: list[Unit] = []  # a slower rank may still ask for one whose parameter is gone here
        self._in_step = True
        self._waiting: deque[Tensor] = deque()
        self._offered: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    @contextmanager
    def building(self, root: nn.Module) -> Iterator[None]:
        """Shard what is registered on any module meanwhile. Where ranks write different values, 0's win."""

        def on_module(_parent: nn.Module, _name: str, module: nn.Module | None) -> None:
            for param in module.parameters() if module is not None else ():  # copies register nothing
                self.offer(param)

        self._unsharder.flush()
        self._unsharder.rank_zero_decides = True
        usual_check, self._unsharder.check_rebinding = (
            self._unsharder.check_rebinding,
            self._refuse_tie_through_data,
        )
        try:
            with (
                register_module_parameter_registration_hook(lambda _module, _name, param: self.offer(param)),
                register_module_module_registration_hook(on_module),
            ):
                yield
            in_model = set(map(id, root.parameters()))
            for param in (param for param in root.parameters() if provider_of(param) is None):
                viewed = self._unsharder.gathered(param) if type(param) is nn.Parameter else None
                if viewed is not None and any(id(slot.param) in in_model for slot in viewed.param_views):
                    raise ValueError(_TIE_THROUGH_DATA)
            _refuse_ignored(root)
            self._unsharder.flush(even_if_viewed=True)
            self._meet_in_step(Op.SET_UP)
        finally:
            self._unsharder.rank_zero_decides, self._unsharder.check_rebinding = False, usual_check
            self._waiting.clear()

    def offer(self, param: Tensor) -> None:
        """The newest parameters are likely still being initialised, so about a bucket of them waits."""
        if self._is_wanted(param) and not any(param is waiting for waiting in self._waiting):
            while sum(waiting.nbytes for waiting in self._waiting) > self._config.bucket_cap_bytes:
                oldest = self._waiting.popleft()
                # Another view, beyond the two that this check makes, would miss later writes.
                if (
                    self._is_wanted(oldest)
                    and references_to(oldest) <= 2
                    and self._meet_in_step(Op.SHARD_PARAMETER, oldest.numel())
                ):
                    self._share(oldest)
                    self._shard(oldest)
            self._waiting.append(param)
            self._offered[id(param)] = param

    def shard_all(self, root: nn.Module) -> None:
        """Shard what is still whole. All ranks must have the same values."""
        _refuse_ignored(root)
        left_whole = sharing_memory(root.parameters()) | ignored_ids(root)
        for param in root.parameters():
            if self._is_wanted(param) and id(param) not in left_whole:
                self._shard(param)

    def _refuse_tie_through_data(self, param: Tensor) -> None:
        viewed = self._unsharder.gathered(param)
        whole = (other for other in self._offered.values() if provider_of(other) is None)
        if (viewed is not None and viewed.param_views[0].param is not param) or any(
            map(param.is_set_to, whole)
        ):
            raise ValueError(_TIE_THROUGH_DATA)

    def _meet_in_step(self, op: Op, subject: int = 0) -> bool:
        """Ranks that build different models finish them unsharded, so that set-up can name the difference."""
        if self._in_step:
            try:
                self._unsharder.control.negotiate(op, subject)
            except RanksDisagreeError:
                self._in_step = False
        return self._in_step

    def _share(self, param: Tensor) -> None:
        broadcast_tensors([param], self._unsharder.control.device_group, self._unsharder.transport.device)

    @torch.no_grad()
    def _shard(self, param: Tensor) -> None:
        control, transport = self._unsharder.control, self._unsharder.transport
        spec = TensorSpec(0, param.numel(), BucketKey(param.dtype, Split.EVEN))
        (plan,) = plan_buckets([spec], control.world_size, cap_bytes=0)
        (slot,) = param_views = make_param_views(plan, control.rank, [("", param, Geometry.of(param))])
        weights = ShardedWeights(plan, param_views, transport, self._home)
        own = slot.geometry.flatten(param.data)[slot.local_range.start : slot.local_range.stop]
        transfer(weights.shard[: len(own)], own)
        self._units.append(self._unsharder.add([weights], transport.device))

    def _is_wanted(self, param: Tensor) -> bool:
        return (
            type(param) is nn.Parameter
            and provider_of(param) is None
            and not param.is_meta
            and param.is_floating_point()
            and param.numel() >= self._config.persistence_threshold
        )


def _refuse_ignored(root: nn.Module) -> None:
    ignored = ignored_ids(root)
    for name, param in root.named_parameters():
        if id(param) in ignored and provider_of(param) is not None:
            raise ValueError(
                f"'{name}' is in `_ddp_params_and_buffers_to_ignore`, but ZeRO-3 sharded it when it was "
                "built. Build it in `__init__`, or use `strategy='ldp_zero2'`."
            )
