"""A sharded model at run time: every call enters through one root, which gathers what no block owns."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from lightning_dp.comm.control import ControlPlane, Request
from lightning_dp.comm.transport import Transport
from lightning_dp.strategies.fsdp2.agreement import Agreement, Job
from lightning_dp.strategies.fsdp2.collectives import BufferPool, TransportAllGather, TransportReduceScatter
from lightning_dp.strategies.fsdp2.limits import DataWatch
from lightning_dp.strategies.fsdp2.reduction import turn_of
from lightning_dp.strategies.fsdp2.settings import Settings
from lightning_dp.strategies.fsdp2.unit import Unit

_T = TypeVar("_T")
_ATTRIBUTE = "_lightning_dp_sharded"


class Root(nn.Module):
    """The root of `fully_shard`, outside the user's module, whose class and `forward` it leaves alone."""

    def __init__(self, model: nn.Module, tied: Sequence[nn.Parameter]) -> None:
        super().__init__()
        self.model = model
        self.tied = nn.ParameterList(tied)  # `fully_shard` does not look for parameters inside blocks

    def forward(self, function: Callable[[], _T]) -> _T:
        return function()


class ShardedModel:
    """It stays on the model, which stays sharded, for later calls and later Trainers."""

    def __init__(self, model: nn.Module, units: list[Unit], mesh: DeviceMesh, settings: Settings) -> None:
        self.mesh = mesh
        self.settings = settings
        self.blocks: list[nn.Module] = [unit.module for unit in units[1:]]
        self.parameters = list(model.parameters())
        self.parameter_ids = set(map(id, self.parameters))
        self._data_watch = DataWatch(model)
        self._units = units
        self._root = units[0]
        self._root.start()
        self._scratch, self._gradients = BufferPool(), BufferPool()
        self._entered = self._in_training_step = False
        vars(model)[_ATTRIBUTE] = self
        inside = {module for block in self.blocks for module in block.modules()} - set(self.blocks)
        for module in model.modules():
            if module not in inside and next(module.parameters(), None) is not None:
                vars(module)["_call_impl"] = partial(self._call_module, module._call_impl)

    @staticmethod
    def of(model: nn.Module) -> "ShardedModel | None":
        return vars(model).get(_ATTRIBUTE)

    def connect(self, control: ControlPlane, transport: Transport) -> None:
        """`transport` spans the ranks that share one replica."""
        self._agreement = agreement = Agreement(control)
        agreement.servers = {
            Job.GATHER: lambda number, _: self._units[number].serve_gather(),
            Job.REDUCE: self._serve_reduction,
            Job.FINISH_BACKWARD: lambda *_: None,
        }
        all_gather = TransportAllGather(transport, self._scratch)
        reduce_scatter = TransportReduceScatter(transport, self._scratch, self._gradients)
        for unit in self._units:
            unit.connect(agreement)
            unit.module.set_custom_all_gather(all_gather)
            unit.module.set_custom_reduce_scatter(reduce_scatter)

    def training_step(self, step: Callable[[], _T], automatic: bool) -> _T:
        self._data_watch.check()
        self._in_training_step = True
        try:
            # A manual step also clips and steps, for which the modules must hold their shards.
            return self._enter(step) if automatic else step()
        finally:
            self._in_training_step = False

    def evaluation_step(self, step: Callable[[], _T]) -> _T:
        try:
            return self._enter(step)
        finally:
            self.release()

    def finish_backward(self) -> None:
        """Return once no rank has gradients left to reduce, with the shards back on the modules."""
        for unit in reversed(self._units):
            if unit.reduction is not None:
                unit.reduction.reduce_leftovers()
        self.release()
        self._agreement.ask(Job.FINISH_BACKWARD)

    def release(self) -> None:
        for unit in self._units:
            unit.release()
            unit.forget_forwards()

    def free_buffers(self) -> None:
        self._scratch.clear()
        self._gradients.clear()

    def _serve_reduction(self, turn: int, requests: list[Request]) -> None:
        reduction = self._units[turn_of(turn)].reduction
        assert reduction is not None
        reduction.serve(requests)

    def _enter(self, function: Callable[[], _T]) -> _T:
        self._entered = True
        try:
            with _outside_inference_mode():
                return self._root.module(function)
        finally:
            self._entered = False

    def _call_module(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._entered:
            return self._enter_for_one_call(partial(call, *args, **kwargs))
        if not torch.compiler.is_compiling() and not self._root.is_gathered:
            self._root.module.unshard()  # a `state_dict()` or an `autograd.grad` has released it
        return call(*args, **kwargs)

    @torch.compiler.disable
    def _enter_for_one_call(self, call: Callable[[], _T]) -> _T:
        if torch._C._current_graph_task_id() != -1:  # a recomputation in backward
            return call() if self._root.is_gathered else self._enter(call)
        try:
            with self._autocast():
                return self._enter(call)
        finally:
            if self._in_training_step:
                self._root.release()
            else:
                self.release()

    def _autocast(self) -> AbstractContextManager[Any]:
        """Weights that are gathered for autocast need it in hooks and after `fit` too."""
        if not self.settings.autocasts:
            return nullcontext()
        return torch.autocast(self.settings.device.type, self.settings.low_dtype)


@contextmanager
def _outside_inference_mode() -> Iterator[None]:
    """The gathered parameters are made once, and could never be trained if they were inference tensors."""
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False), torch.no_grad():
            yield
    else:
        yield
