"""Runs the user's optimizers on shards. See Note [Shards]."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from types import MethodType
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_dp._compat.patches import override_on
from lightning_dp.comm.control import Op, Request
from lightning_dp.engine.interop import optimizer_rules, quantised_state
from lightning_dp.engine.interop.param_data import check_assignments
from lightning_dp.engine.interop.state_shards import changed_on_some_ranks
from lightning_dp.engine.layout import Split
from lightning_dp.engine.optimizer import StepArguments, mean_loss, scalars_on_host
from lightning_dp.engine.reducer import cleared_differently
from lightning_dp.engine.registry import BufferSync, parameters_of
from lightning_dp.fsdp2.distributed_values import DistributedValue
from lightning_dp.fsdp2.model import ShardedModel
from lightning_dp.fsdp2.quantised_optimizer import BlockSteps
from lightning_dp.fsdp2.settings import MeshShape
from lightning_dp.fsdp2.shard import RAW_GRAD, Shard, adopt, bare, current, part_as_shard, store_wholes, wrap
from lightning_dp.optim.lamb import LAMB
from lightning_dp.optim.lars import LARS

unsharded: "WeakSet[Optimizer]" = WeakSet()
"""The optimizers that step on whole copies, and so have ordinary state."""


class OptimizerSteps:
    """Prepares each optimizer's step for sharded parameters. The strategy calls `watch` with its optimizers.

    A known element-wise optimizer sees this rank's parts as ordinary tensors, one with quantised state sees
    whole blocks of them, and one that knows DTensors sees plain DTensors. Any other sees `Shard`s or, if it
    cannot be sharded, whole copies.
    """

    def __init__(self, sharded: ShardedModel, buffers: BufferSync, undo: ExitStack) -> None:
        self._buffers = buffers
        self._sharded = sharded
        self._context = sharded.context
        self._undo = undo
        self._watched: list[Optimizer] = []
        self._during_step = ExitStack()
        self._known_states = 0
        self._local_parts = LocalParts()
        undo.callback(self._leave)

    def watch(self, optimizers: list[Optimizer]) -> None:
        """Follow optimizers and parameters that are new."""
        self._leave()  # The last step may have raised.
        for optimizer in optimizers:
            _follow_successors(optimizer)
            if optimizer not in self._watched:
                check_optimizer(optimizer, self._context.settings.mesh)
                self._watched.append(optimizer)
                self._sharded.optimizers.add(optimizer)
                self._install(optimizer)
        self._sharded.discover(param for optimizer in optimizers for param in parameters_of(optimizer))

    def _install(self, optimizer: Optimizer) -> None:
        if self._must_stay_whole(optimizer):
            unsharded.add(optimizer)
            original = optimizer.step

            @wraps(getattr(original, "__func__", original))
            def step(_: Optimizer, *args: Any, **kwargs: Any) -> Any:
                return self._step_whole(optimizer, original, StepArguments(original, args, kwargs))

            override_on(optimizer, "step", MethodType(step, optimizer), self._undo)
            return
        if (blocks := quantised_state.blocks_of(optimizer)) is not None:
            self._undo.callback(BlockSteps(optimizer, blocks, self._context).retire)
        self._shard_state(optimizer)
        self._undo.enter_context(optimizer.register_step_pre_hook(self._before_step))
        after = self._undo.enter_context(optimizer.register_step_post_hook(self._after_step))
        optimizer._optimizer_step_post_hooks.move_to_end(after.id, last=False)  # type: ignore[attr-defined]

    def _must_stay_whole(self, optimizer: Optimizer) -> bool:
        control = self._context.ordering.control
        if (blocks := quantised_state.blocks_of(optimizer)) is not None:
            if blocks.may_cut and self._context.settings.mesh.tensor == 1:
                return False
            reason = "FSDP2 would cut the tensors that it needs whole, which `strategy='ldp_zero3'` does not"
            optimizer_rules.warn_of_whole_state(optimizer, reason, control)
            return True
        if type(optimizer) in optimizer_rules.KNOWN_SPLITS or _knows_dtensors(optimizer):
            return False
        if not any(type(param) is Shard for param in parameters_of(optimizer)):
            return not hasattr(optimizer, "_optimizer_step_pre_hooks")
        control.negotiate(Op.SET_UP)
        judgement = optimizer_rules.agree_on_sharding_rule(optimizer, "auto", control)
        if judgement.needs_memory:
            optimizer_rules.warn_of_whole_state(
                optimizer, "it writes to its parameters' memory directly", control
            )
        return bool(judgement.reason) or judgement.needs_memory

    @torch.compiler.disable
    def _step_whole(self, optimizer: Optimizer, step: Callable[..., Any], arguments: StepArguments) -> Any:
        def closure() -> Any:
            assert arguments.closure is not None
            store_wholes(self._context)
            return self._enter(optimizer, arguments.closure())

        self._sharded.reshard()
        if arguments.closure is None:
            self._enter(optimizer, None)
        self._context.wholes = {}
        try:
            result = arguments.call(step, closure)
            store_wholes(self._context)
        finally:
            self._leave()
        self._sharded.after_step()
        return result

    def _shard_state(self, optimizer: Optimizer) -> None:
        """Make shards of state that was made whole outside a step, or was loaded as plain DTensors."""
        if (steps := BlockSteps.of(optimizer)) is not None:
            return steps.discover()
        for param in (param for param in parameters_of(optimizer) if type(param) is Shard):
            state = optimizer.state.get(param, {})
            for key, value in state.items() if isinstance(state, dict) else ():
                if type(value) is Tensor and value.ndim and value.shape == param.shape:
                    state[key] = part_as_shard(value, param)
                elif type(value) is DTensor and _is_like(value, param):
                    adopt(value, self._context)

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments = StepArguments(optimizer.step, args[1:], kwargs)
        if arguments.closure is None:
            self._enter(optimizer, None)
            return None
        rest, kwargs = arguments.with_closure(partial(self._run_closure, optimizer, arguments.closure))
        return (args[0], *rest), kwargs

    @torch.compiler.disable
    def _run_closure(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Any:
        self._leave()
        return self._enter(optimizer, closure())

    @torch.compiler.disable
    def _enter(self, optimizer: Optimizer, loss: Any) -> Any:
        """Begin the step. The ranks negotiate after the closure, since some may run more backwards."""
        self._leave()
        params = parameters_of(optimizer)
        if self._context.is_held_whole:
            raise RuntimeError(
                "FSDP2Strategy cannot step an optimizer inside `full_parameters()`. Leave it first."
            )
        self._sharded.settle_gradients(params)
        control, has_loss = self._context.ordering.control, isinstance(loss, Tensor | float)
        if optimizer not in unsharded:
            self._shard_state(optimizer)
        number, held = self._watched.index(optimizer), hash(_describe(optimizer, params)) >> 3
        steps = BlockSteps.of(optimizer)
        is_state_written = steps is not None and steps.state.is_written()
        requests = control.negotiate(Op.OPTIMIZER_STEP, number, 4 * held + 2 * is_state_written + has_loss)
        if len({request.detail >> 2 for request in requests}) > 1:
            own = _describe(optimizer, params)  # A reduction's handler may have changed it in the meantime.
            errors = (cleared_differently(control), changed_on_some_ranks())
            for digest, error in zip(own, errors, strict=True):
                if control.maximum([digest, ~digest]) != [digest, ~digest]:
                    raise error
        control.consistency.count_step(control)
        check_assignments()
        self._buffers.note_step()
        self._context.changes += 1
        if optimizer in unsharded:
            self._context.wholes = {}
            return self._mean(loss, requests)
        self._known_states = len(optimizer.state)
        self._context.is_stepping = True
        if self._context.settings.cpu_offload:
            self._during_step.enter_context(scalars_on_host(optimizer))
        if steps is not None:
            if any(request.detail & 2 for request in requests):
                steps.state.compare_writes()
            steps.state.forget_accesses()
            self._during_step.enter_context(steps.stepping())
        elif can_step_locally(optimizer, params):
            self._during_step.enter_context(self._local_parts.shown_to(optimizer))
        elif _knows_dtensors(optimizer) and all(type(param) is Shard for param in params):
            self._use_plain_dtensors(optimizer, params)
        else:
            return self._mean(loss, requests)
        return loss

    def _mean(self, loss: Any, requests: list[Request]) -> Any:
        """Average the closure's loss, because a line search must go the same way on all ranks."""
        has_any_loss = any(request.detail & 1 for request in requests)
        return mean_loss(loss, self._context.everyone) if has_any_loss else loss

    def _use_plain_dtensors(self, optimizer: Optimizer, params: list[Tensor]) -> None:
        with bare():
            states = (value for param in params for value in optimizer.state.get(param, {}).values())
            tensors: Iterable[Any] = (*params, *(param.grad for param in params), *states)
            shards = [tensor for tensor in tensors if type(tensor) is Shard]
        _set_class(DTensor, shards)
        self._during_step.callback(_set_class, Shard, shards)

    @torch.compiler.disable
    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        self._leave()
        if (steps := BlockSteps.of(optimizer)) is not None:
            steps.return_borrowed()
        if len(optimizer.state) != self._known_states:
            self._shard_state(optimizer)
        self._sharded.after_step()

    def _leave(self) -> None:
        self._during_step.close()
        self._context.is_stepping, self._context.wholes = False, None


def check_optimizer(optimizer: Optimizer, mesh: MeshShape) -> None:
    library, name = quantised_state.library_of(optimizer), type(optimizer).__name__
    if library == "torchao" and mesh.tensor > 1:
        raise ValueError(
            f"{name} quantises its state in blocks, which tensor parallelism would cut. Use "
            "`tensor_parallel_size=1`, or an optimizer of `torch.optim`."
        )
    if library == "torchao" and quantised_state.blocks_of(optimizer) is None:
        raise ValueError(
            f"{name} overrides a method of torchao's optimizer, so its quantised state cannot be sharded. "
            "Use torchao's class with step hooks, or `strategy='ldp_ddp'`."
        )
    rounds_at_random = getattr(optimizer, "bf16_stochastic_round", False) and mesh.replicate > 1
    if rounds_at_random and any(param.dtype == torch.bfloat16 for param in parameters_of(optimizer)):
        raise ValueError(
            "With `bf16_stochastic_round=True`, the replicas of a shard would round it differently. Use "
            "`precision='bf16-true'`, which steps fp32 weights, or `sharding_strategy='FULL_SHARD'`."
        )
    is_sparse = isinstance(optimizer, torch.optim.SparseAdam)
    if is_sparse and any(isinstance(param, DTensor) for param in parameters_of(optimizer)):
        raise ValueError(
            "SparseAdam holds a sharded weight, whose gradient is dense. Keep it in an "
            "`nn.Embedding(sparse=True)`, which is not sharded, or use `strategy='ldp_zero3'`."
        )


def _describe(optimizer: Optimizer, params: list[Tensor]) -> tuple[int, int]:
    """Return digests of which shards have gradients, and of which have state."""
    shards = [param for param in params if type(param) is Shard]
    state = {} if optimizer in unsharded or BlockSteps.of(optimizer) else optimizer.state
    with bare():
        gradients = tuple(RAW_GRAD.__get__(shard) is None for shard in shards)
        states = (DistributedValue.made, *(len(state.get(shard, ())) for shard in shards))
    return hash(gradients), hash(states)


def _set_class(kind: type, tensors: list[Any]) -> None:
    for tensor in tensors:
        tensor.__class__ = kind


def _knows_dtensors(optimizer: Optimizer) -> bool:
    """These optimizers handle DTensors themselves, so they run at DTensor's speed and can be compiled."""
    kind = type(optimizer)
    return kind in (LARS, LAMB) or kind.__module__.startswith("torchao.")


def _is_like(state: DTensor, param: Shard) -> bool:
    """Whether `state` is laid out as `param`. A quantised wrapper is not: only its optimizer can read it."""
    same_layout = (state.shape, state.placements) == (param.shape, param.placements)
    return same_layout and type(state._local_tensor) is Tensor


def _follow_successors(optimizer: Optimizer) -> None:
    """An optimizer that was made in `__init__` holds the parameters from before sharding."""
    for group in optimizer.param_groups:
        for position, param in enumerate(group["params"]):
            if current(param) is not param:
                group["params"][position] = current(param)
                if param in getattr(optimizer, "state", ()):
                    optimizer.state[current(param)] = optimizer.state.pop(param)


def can_step_locally(optimizer: Optimizer, params: list[Tensor]) -> bool:
    is_ours = all(type(param) is Shard or not isinstance(param, DTensor) for param in params)
    return is_ours and optimizer_rules.KNOWN_SPLITS.get(type(optimizer)) is Split.EVEN


class LocalParts:
    """Shows element-wise optimizers this rank's parts as ordinary tensors.

    DTensor's own dispatch of a list operation takes time with the square of the list's length. The parts and
    their dicts of state last from step to step, or Python would run full garbage collections for them.
    """

    def __init__(self) -> None:
        self._known: dict[int, tuple[Tensor, Tensor, dict[str, Any]]] = {}
        """By a shard's id: its local tensor, an alias of that, and the alias's state during a step."""

    @contextmanager
    def shown_to(self, optimizer: Optimizer) -> Iterator[None]:
        groups, states = optimizer.param_groups, optimizer.state
        lists, shards = [group["params"] for group in groups], []
        try:
            with bare():
                for group in groups:
                    group["params"] = params = list(group["params"])
                    for position, shard in enumerate(params):
                        if type(shard) is Shard:
                            params[position] = self._show(shard, states)
                            shards.append(shard)
            yield
        finally:
            for group, params in zip(groups, lists, strict=True):
                group["params"] = params
            for shard in shards:
                self._take_back(shard, states)

    def _show(self, shard: Shard, states: dict[Tensor, Any]) -> Tensor:
        known = self._known.get(id(shard))
        if known is None or known[0] is not shard._local_tensor:
            # It is an alias, since two parameters may have one local tensor, as after `weight_norm`.
            known = self._known[id(shard)] = shard._local_tensor, shard._local_tensor.detach(), {}
        _, part, shown = known
        part.grad = _local(RAW_GRAD.__get__(shard))
        if state := states.get(shard):
            for key, value in state.items():
                shown[key] = value._local_tensor if isinstance(value, DTensor) else value
            states[part] = shown
        return part

    def _take_back(self, shard: Shard, states: dict[Tensor, Any]) -> None:
        _, part, shown = self._known[id(shard)]
        part.grad = None
        if stepped := states.pop(part, None):
            state = states[shard]
            for key, value in stepped.items():
                old = state.get(key)
                if value is not (old._local_tensor if isinstance(old, DTensor) else old):
                    is_part = isinstance(value, Tensor) and value.ndim > 0
                    state[key] = wrap(value, shard._distributed) if is_part else value
        shown.clear()


def _local(value: Any) -> Any:
    return value._local_tensor if isinstance(value, DTensor) else value
