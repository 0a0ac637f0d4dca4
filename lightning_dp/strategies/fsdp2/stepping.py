"""An optimizer's step on shards. See Note [Shards]."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_dp.comm.control import Intent
from lightning_dp.engine.host_step import scalars_on_host
from lightning_dp.engine.registry import parameters_of
from lightning_dp.optim.lamb import LAMB
from lightning_dp.optim.lars import LARS
from lightning_dp.strategies.fsdp2 import limits
from lightning_dp.strategies.fsdp2.local_step import can_step_locally, local_parts
from lightning_dp.strategies.fsdp2.shard import Shard, adopt, bare, current, part_as_shard
from lightning_dp.strategies.fsdp2.sharded_model import ShardedModel


class Stepping:
    def __init__(self, sharded: ShardedModel, undo: ExitStack) -> None:
        self._sharded = sharded
        self._team = sharded.team
        self._undo = undo
        self._watched: list[Optimizer] = []
        self._during_step = ExitStack()
        self._known_states = 0
        undo.callback(self._leave)

    def watch(self, optimizers: list[Optimizer]) -> None:
        """Follow optimizers and parameters that are new."""
        self._leave()  # after a step that raised
        for optimizer in optimizers:
            _follow_successors(optimizer)
            if optimizer not in self._watched:
                limits.check_optimizer(optimizer)
                self._watched.append(optimizer)
                self._shard_state(optimizer)
                self._undo.enter_context(optimizer.register_step_pre_hook(self._before_step))
                after = self._undo.enter_context(optimizer.register_step_post_hook(self._after_step))
                optimizer._optimizer_step_post_hooks.move_to_end(after.id, last=False)  # type: ignore[attr-defined]
        self._sharded.discover(param for optimizer in optimizers for param in parameters_of(optimizer))

    def _shard_state(self, optimizer: Optimizer) -> None:
        """State that was made outside a step is whole, and state that was loaded is bare."""
        for param in (param for param in parameters_of(optimizer) if type(param) is Shard):
            state = optimizer.state.get(param, {})
            for key, value in state.items() if isinstance(state, dict) else ():
                if type(value) is Tensor and value.ndim and value.shape == param.shape:
                    state[key] = part_as_shard(value, param)
                elif type(value) is DTensor and _is_like(value, param):
                    adopt(value, self._team)

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._enter(optimizer, None)
            return None
        wrapped = partial(self._run_closure, optimizer, closure)
        if len(args) > 1:
            return (args[0], wrapped, *args[2:]), kwargs
        return args, {**kwargs, "closure": wrapped}

    @torch.compiler.disable
    def _run_closure(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Any:
        self._leave()
        return self._enter(optimizer, closure())

    @torch.compiler.disable
    def _enter(self, optimizer: Optimizer, loss: Any) -> Any:
        """The ranks meet after the closure, since some may run more backwards than others."""
        self._leave()
        params = parameters_of(optimizer)
        self._sharded.settle_gradients(params)
        control, has_loss = self._team.agreement.control, isinstance(loss, Tensor | float)
        requests = control.meet(Intent.OPTIMIZER_STEP, self._watched.index(optimizer), has_loss)
        self._shard_state(optimizer)
        self._known_states = len(optimizer.state)
        self._team.is_stepping = True
        self._team.changes += 1
        if self._team.settings.cpu_offload:
            self._during_step.enter_context(scalars_on_host(optimizer))
        if can_step_locally(optimizer, params):
            self._during_step.enter_context(local_parts(optimizer))
        elif _knows_dtensors(optimizer) and all(type(param) is Shard for param in params):
            self._bare(optimizer, params)
        elif any(request.detail for request in requests):  # a line search must go the same way on all ranks
            own = torch.as_tensor(loss if has_loss else 0.0, device=self._team.settings.device).detach()
            mean = self._team.average(own.double().mean())
            return mean.to(loss) if isinstance(loss, Tensor) else mean
        return loss

    def _bare(self, optimizer: Optimizer, params: list[Tensor]) -> None:
        with bare():
            states = (value for param in params for value in optimizer.state.get(param, {}).values())
            tensors: Iterable[Any] = (*params, *(param.grad for param in params), *states)
            shards = [tensor for tensor in tensors if type(tensor) is Shard]
        _become(DTensor, shards)
        self._during_step.callback(_become, Shard, shards)

    @torch.compiler.disable
    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        self._leave()
        if len(optimizer.state) != self._known_states:
            self._shard_state(optimizer)
        self._sharded.after_step()

    def _leave(self) -> None:
        self._during_step.close()
        self._team.is_stepping = False


def _become(kind: type, tensors: list[Any]) -> None:
    for tensor in tensors:
        tensor.__class__ = kind


def _knows_dtensors(optimizer: Optimizer) -> bool:
    """These need no help, and so run at DTensor's own speed, and can be compiled."""
    kind = type(optimizer)
    return kind in (LARS, LAMB) or kind.__module__.startswith("torchao.")


def _is_like(state: DTensor, param: Shard) -> bool:
    """Not a quantised wrapper, whose values only its optimizer can read."""
    same_layout = (state.shape, state.placements) == (param.shape, param.placements)
    return same_layout and type(state._local_tensor) is Tensor


def _follow_successors(optimizer: Optimizer) -> None:
    """An optimizer that was made in `__init__` holds the parameters from before sharding."""
    for group in optimizer.param_groups:
        for position, param in enumerate(group["params"]):
            if type(param) is not Shard and current(param) is not param:
                group["params"][position] = current(param)
                if param in optimizer.state:
                    optimizer.state[current(param)] = optimizer.state.pop(param)
