"""Shard parameters for ZeRO-3 while the model is being built, before there is an optimizer or a layout."""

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
    """Makes each new parameter a unit of its own, so that initialisation and loading gather one at a time."""

    def __init__(self, unsharder: Unsharder, target: OffloadTarget, config: EngineConfig) -> None:
        self._unsharder = unsharder
        self._target = target
        self._config = config
        self._units: list[Unit] = []  # A slower rank may still ask for a unit whose parameter is gone here.
        self._ranks_agree = True
        self._recent: deque[Tensor] = deque()
        self._offered: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    @contextmanager
    def building(self, root: nn.Module) -> Iterator[None]:
        """Shard the parameters that any module registers in this context. Rank 0's values count."""

        def on_module(_parent: nn.Module, _name: str, module: nn.Module | None) -> None:
            for param in module.parameters() if module is not None else ():  # A copy registers none.
                self.offer(param)

        self._unsharder.flush()
        self._unsharder.is_initializing = True
        usual_check = self._unsharder.check_data_assignment
        self._unsharder.check_data_assignment = self._refuse_tie_through_data
        try:
            with (
                register_module_parameter_registration_hook(lambda _module, _name, param: self.offer(param)),
                register_module_module_registration_hook(on_module),
            ):
                yield
            in_model = set(map(id, root.parameters()))
            for param in (param for param in root.parameters() if provider_of(param) is None):
                viewed = self._unsharder.gathered(param) if type(param) is nn.Parameter else None
                if viewed is not None and any(id(view.param) in in_model for view in viewed.param_views):
                    raise ValueError(_TIE_THROUGH_DATA)
            _refuse_ignored(root)
            self._unsharder.flush(even_if_viewed=True)
            self._negotiate_if_ranks_agree(Op.SET_UP)
        finally:
            self._unsharder.is_initializing, self._unsharder.check_data_assignment = False, usual_check
            self._recent.clear()

    def offer(self, param: Tensor) -> None:
        """Queue a new parameter. About a bucket of the newest stay unsharded, for their initialisation."""
        if self._should_shard(param) and not any(param is recent for recent in self._recent):
            while sum(recent.nbytes for recent in self._recent) > self._config.bucket_cap_bytes:
                oldest = self._recent.popleft()
                # A reference beyond the two that this check sees is a view, which sharding would cut off.
                if (
                    self._should_shard(oldest)
                    and references_to(oldest) <= 2
                    and self._negotiate_if_ranks_agree(Op.SHARD_PARAMETER, oldest.numel())
                ):
                    control, transport = self._unsharder.control, self._unsharder.transport
                    broadcast_tensors([oldest], control.device_group, transport.device)
                    self._shard(oldest)
            self._recent.append(param)
            self._offered[id(param)] = param

    def shard_all(self, root: nn.Module) -> None:
        """Shard the parameters that are still unsharded. All ranks must have the same values."""
        _refuse_ignored(root)
        kept_unsharded = sharing_memory(root.parameters()) | ignored_ids(root)
        for param in root.parameters():
            if self._should_shard(param) and id(param) not in kept_unsharded:
                self._shard(param)

    def _refuse_tie_through_data(self, param: Tensor) -> None:
        viewed = self._unsharder.gathered(param)
        unsharded = (other for other in self._offered.values() if provider_of(other) is None)
        views_another = viewed is not None and viewed.param_views[0].param is not param
        if views_another or any(map(param.is_set_to, unsharded)):
            raise ValueError(_TIE_THROUGH_DATA)

    def _negotiate_if_ranks_agree(self, op: Op, subject: int = 0) -> bool:
        """If the ranks build different models, stop sharding, so that set-up can name the difference."""
        if self._ranks_agree:
            try:
                self._unsharder.control.negotiate(op, subject)
            except RanksDisagreeError:
                self._ranks_agree = False
        return self._ranks_agree

    @torch.no_grad()
    def _shard(self, param: Tensor) -> None:
        control, transport = self._unsharder.control, self._unsharder.transport
        spec = TensorSpec(0, param.numel(), BucketKey(param.dtype, Split.EVEN))
        (plan,) = plan_buckets([spec], control.world_size, cap_bytes=0)
        (view,) = param_views = make_param_views(plan, control.rank, [("", param, Geometry.of(param))])
        weights = ShardedWeights(plan, param_views, transport, self._target)
        own = view.geometry.flatten(param.data)[view.local_range.start : view.local_range.stop]
        transfer(weights.shard[: len(own)], own)
        self._units.append(self._unsharder.add([weights], transport.device))

    def _should_shard(self, param: Tensor) -> bool:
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
