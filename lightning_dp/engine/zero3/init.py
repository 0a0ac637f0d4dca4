"""Shard parameters while the model is being built, before there is an optimizer or a layout."""

import gc
import warnings
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)

from lightning_dp._compat.patches import override_on
from lightning_dp.comm.control import Op
from lightning_dp.comm.heap import return_freed_memory
from lightning_dp.comm.messages import broadcast_tensors
from lightning_dp.engine.config import EngineConfig
from lightning_dp.engine.interop.guard import provider_of, unguard
from lightning_dp.engine.layout import BucketKey, Geometry, Split, TensorSpec, make_param_views, plan_buckets
from lightning_dp.engine.offload import OffloadTarget, transfer
from lightning_dp.engine.registry import ignored_ids, sharing_memory
from lightning_dp.engine.weights import references_to
from lightning_dp.engine.zero3.module import make_unit_whole
from lightning_dp.engine.zero3.pretrained import SequentialLoading, is_loaded
from lightning_dp.engine.zero3.units import Unit, Unsharder, unit_of
from lightning_dp.engine.zero3.weights import ShardedWeights


class Sharder:
    """Makes each new parameter a unit of its own, so that initialisation and loading gather one at a time.

    ZeRO-3 regroups these units into blocks at set-up, and FSDP2 turns them into DTensors.
    """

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
            loading.switch_on_if_imported()
            for param in module.parameters() if module is not None else ():  # A copy registers none.
                self.offer(param)

        unsharder = self._unsharder
        unsharder.flush()
        with ExitStack() as undo:
            override_on(unsharder, "builder", self, undo)
            undo.callback(self._recent.clear)
            unsharder.control.register(Op.SHARD_PARAMETER, lambda _: self._stop_sharding(), undo)
            loading = SequentialLoading(undo)
            with (
                register_module_parameter_registration_hook(lambda _module, _name, param: self.offer(param)),
                register_module_module_registration_hook(on_module),
            ):
                yield
            self._keep_ties(root)
            _refuse_ignored(root)
            unsharder.flush(even_if_viewed=True)
            unsharder.control.negotiate(Op.SET_UP)
            unsharder.free_buffers()

    def offer(self, param: Tensor) -> None:
        """Queue a new parameter. About a bucket of the newest stay unsharded, for their initialisation."""
        if self._should_shard(param) and not any(param is recent for recent in self._recent):
            self.shard_queued(keep_bytes=0 if is_loaded(param) else self._config.bucket_cap_bytes)
            self._recent.append(param)
            self._offered[id(param)] = param

    def shard_queued(self, keep_bytes: int = 0) -> None:
        while sum(recent.nbytes for recent in self._recent) > keep_bytes:
            oldest = self._recent.popleft()
            # A reference beyond the two that this check sees is a view, which sharding would cut off.
            if self._should_shard(oldest) and references_to(oldest) <= 2 and self.all_ranks_shard(oldest):
                self._units = [unit for unit in self._units if unit.buckets[0].param_views]
                control, transport = self._unsharder.control, self._unsharder.transport
                broadcast_tensors([oldest], control.device_group, transport.device)
                self._shard(oldest)
                return_freed_memory(oldest.nbytes)

    def shard_all(self, root: nn.Module) -> None:
        """Shard the parameters that are still unsharded. All ranks must have the same values."""
        _refuse_ignored(root)
        kept_unsharded = sharing_memory(root.parameters()) | ignored_ids(root)
        for param in root.parameters():
            if self._should_shard(param) and id(param) not in kept_unsharded:
                self._shard(param)

    def shard(self, param: Tensor) -> None:
        """Shard one parameter, if it is large. All ranks must have the same values."""
        if self._should_shard(param):
            self._shard(param)

    def unshard_outside(self, root: nn.Module) -> None:
        """Make whole the parameters that were built, and are still in use, but are not part of `root`."""
        inside = set(map(id, root.parameters()))
        outside = [weakref.ref(unit) for unit in self._units if id(unit.params[0]) not in inside]
        self._units.clear()
        if outside:
            gc.collect()  # A unit and its parameter refer to each other.
            units = [reference() for reference in outside]
            are_gone = self._unsharder.control.maximum([unit is None for unit in units])
            for unit, is_gone in zip(units, are_gone, strict=True):
                if unit is not None and not is_gone:
                    make_unit_whole(unit.params[0], self._unsharder.transport.device)

    def is_tie(self, param: Tensor) -> bool:
        """Whether the `.data` that a sharded parameter has just been given is another parameter's."""
        viewed = self._unsharder.gathered(param)
        unsharded = (other for other in self._offered.values() if provider_of(other) is None)
        views_another = viewed is not None and any(view.param is not param for view in viewed.param_views)
        return views_another or any(map(param.is_set_to, unsharded))

    def _keep_ties(self, root: nn.Module) -> None:
        """Leave a sharded parameter where it was gathered, if another one has taken that memory."""
        for param in root.parameters():
            is_plain = type(param) is nn.Parameter and not param.is_meta and provider_of(param) is None
            viewed = self._unsharder.gathered(param) if is_plain and param.layout == torch.strided else None
            sources = [] if viewed is None else [view.param for view in viewed.param_views]
            for source in sources:
                if (unit := unit_of(source)) is not None:
                    unguard(source)
                    self._unsharder.drop(unit)

    def all_ranks_shard(self, param: Tensor) -> bool:
        """Negotiate, and return whether all ranks are about to shard a parameter of this size."""
        if self._ranks_agree:
            control = self._unsharder.control
            requests = control.negotiate(Op.SHARD_PARAMETER, param.numel(), param.itemsize)
            if len(requests) > 1 or not control.is_from_all(requests):
                self._stop_sharding()
        return self._ranks_agree

    def _stop_sharding(self) -> None:
        """Go on with whole parameters. If the ranks build different models, set-up names the difference."""
        self._ranks_agree = False
        warnings.warn(
            "The ranks do not build the same parameters at the same time in `configure_model`, so each rank "
            "builds the rest of the model whole, and it is sharded only afterwards. If one rank goes first "
            "to download a model, download it in `prepare_data` instead.",
            stacklevel=1,
        )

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
                f"'{name}' is in `_ddp_params_and_buffers_to_ignore`, but was sharded when it was "
                "built. Build it in `__init__`, or use `strategy='ldp_zero2'`."
            )
