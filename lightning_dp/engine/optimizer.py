"""Run the user's own optimizer on this rank's shards, however its `step` is called.

Outside the step, `param_groups` hold the real parameters, so schedulers, `toggle_optimizer` and
`add_param_group` work as usual. Inside it, each parameter's `.data` and `.grad` point at this rank's shard,
or its fp32 master, and the groups list only the parameters of which this rank has a part. The optimizer thus
creates state for the shards alone, which is the memory that ZeRO-1 saves. The parameter objects stay the
same, so `optimizer.state` is keyed as usual.

A *known* optimizer (see `interop/optimizer_rules.py`) is called once for each *bucket group*, so that the
all-gather and the offload traffic of one group overlap with the step of the next.
"""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import wraps
from types import MethodType
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_dp.comm.control import TIMEOUT_BETWEEN_RUNS
from lightning_dp.comm.transport import Transport
from lightning_dp.engine.binding import ShardBinder
from lightning_dp.engine.bucket import Bucket
from lightning_dp.engine.interop import optimizer_rules, quantised_state
from lightning_dp.engine.interop.guard import is_guarded
from lightning_dp.engine.offload import trim
from lightning_dp.engine.optimizer_state import OptimizerState
from lightning_dp.engine.registry import parameters_of

Closure = Callable[[], Any]
_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")


class StepArguments:
    """The arguments of a call to `step`, in which the closure can be replaced wherever it was passed."""

    def __init__(self, step: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._args, self._kwargs = args, kwargs
        self._position: int | None = None
        closure = kwargs.get("closure")
        if args and "closure" not in kwargs:
            names = list(inspect.signature(step).parameters)
            position = names.index("closure") if "closure" in names else 0
            if position < len(args):
                self._position, closure = position, args[position]
        self.closure: Closure | None = closure if callable(closure) else None

    def with_closure(self, closure: Closure) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if self.closure is None:
            return self._args, self._kwargs
        if self._position is None:
            return self._args, {**self._kwargs, "closure": closure}
        return (*self._args[: self._position], closure, *self._args[self._position + 1 :]), self._kwargs

    def call(self, step: Callable[..., Any], closure: Closure) -> Any:
        args, kwargs = self.with_closure(closure)
        return step(*args, **kwargs)


class StepHost(Protocol):
    """What a step needs from the engine."""

    def prepare_step(self, state: OptimizerState) -> None: ...

    def start_gathers(self, buckets: Sequence[Bucket]) -> None: ...

    def finish_step(self) -> None: ...

    def average_loss(self, loss: Any) -> Any: ...


class ManagedOptimizer:
    """Replaces `step` on one optimizer object with `_step`, from the first layout until `release`."""

    def __init__(
        self, state: OptimizerState, host: StepHost, group_bytes: int, is_repeatable: Callable[[], bool]
    ) -> None:
        self._is_repeatable, self._steps = is_repeatable, 0
        self.state = state
        self.optimizer = state.optimizer
        self._host: StepHost | None = host
        # An offloaded group is staged together with its gradients and, typically, two moments.
        self._group_bytes = group_bytes // 4 if state.offload.needs_transfer else group_bytes
        self._is_known = optimizer_rules.is_known(self.optimizer)
        self._replaced_step = vars(self.optimizer).get("step")
        self._original = original = self.optimizer.step

        @wraps(getattr(original, "__func__", original))
        def step(_: Optimizer, *args: Any, **kwargs: Any) -> Any:
            return self._step(*args, **kwargs)

        vars(self.optimizer).update(step=MethodType(step, self.optimizer), _lightning_dp_stepper=self)
        vars(self.optimizer)["__getstate__"] = state.fields_for_a_copy
        self.use([])

    @staticmethod
    def release_previous(optimizer: Optimizer) -> None:
        """Undo what an earlier `fit` has left on `optimizer`."""
        if (previous := vars(optimizer).get("_lightning_dp_stepper")) is not None:
            previous.release()

    @staticmethod
    def local_state_dict(optimizer: Optimizer) -> dict[str, Any]:
        managed = vars(optimizer).get("_lightning_dp_stepper")
        packed = optimizer.state_dict() if managed is None else managed.state.local_state_dict()
        return quantised_state.unpack(packed)

    @staticmethod
    def is_sharded(optimizer: Optimizer) -> bool:
        managed = vars(optimizer).get("_lightning_dp_stepper")
        return managed is not None and bool(managed.state.holders)

    @staticmethod
    def load_state_dict(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
        """Load a whole state dict. If its format is torch's, `OptimizerState`'s hooks cut out the shards."""
        managed = vars(optimizer).get("_lightning_dp_stepper")
        if managed is None:
            return optimizer.load_state_dict(quantised_state.pack(state_dict))
        if not optimizer_rules.has_own_format(optimizer):
            if quantised_state.library_of(optimizer) == "bitsandbytes":
                return managed.state.load_past_hooks(state_dict)
            return optimizer.load_state_dict(state_dict)
        if managed.state.holders:
            return managed.state.load_own_part(state_dict)
        binder, buckets = managed._binder, managed._buckets
        # The state gets the masters' dtype.
        with binder.bind(buckets, binder.fetch(buckets), with_others=True):
            optimizer.load_state_dict(quantised_state.cloned(state_dict))

    @staticmethod
    def compare_writes(optimizers: Sequence[Optimizer]) -> None:
        """Compare writes to sharded state before a save. All ranks must call it, after a negotiation."""
        for optimizer in filter(ManagedOptimizer.is_sharded, optimizers):
            state = vars(optimizer)["_lightning_dp_stepper"].state
            if any(state.control.maximum([state.is_written()])):
                state.compare_writes()

    @staticmethod
    def opened(optimizer: Optimizer) -> AbstractContextManager[None]:
        """Return a context in which `optimizer.state` holds this rank's shards as ordinary tensors."""
        managed = vars(optimizer).get("_lightning_dp_stepper")
        return nullcontext() if managed is None else managed.state.opened()

    def use(self, buckets: Sequence[Bucket]) -> None:
        """Divide `buckets` into groups of about one bucket's size, in the order that forward needs them."""
        self._buckets = [bucket for bucket in reversed(buckets) if bucket.weights is not None]
        self._binder = ShardBinder(self.state, self._buckets, bounded=self._is_known)
        self._groups: list[list[Bucket]] = [[]]
        size = 0
        for bucket in self._buckets:
            nbytes = bucket.gradients.shard.nbytes
            # An unknown optimizer may count its calls, so it gets a single group.
            if size and size + nbytes > self._group_bytes and self._is_known:
                self._groups.append([])
                size = 0
            self._groups[-1].append(bucket)
            size += nbytes

    def retire(self) -> None:
        """Detach from the engine after a fit. State stays sharded, for checkpoints, until the next step."""
        self._host, self._is_repeatable = None, lambda: False
        self.state.patience = TIMEOUT_BETWEEN_RUNS
        self.use([])
        if not self.state.holders:
            self.release()

    def release(self) -> None:
        """Gather the state and restore the optimizer's own `step`."""
        self.state.unshard()
        fields = vars(self.optimizer)
        if fields.get("_lightning_dp_stepper") is self:
            del fields["step"], fields["__getstate__"], fields["_lightning_dp_stepper"]
            if self._replaced_step is not None:
                fields["step"] = self._replaced_step

    @torch.compiler.disable
    def _step(self, *args: Any, **kwargs: Any) -> Any:
        """Run the closure (forward and backward) first, on whole parameters, and then the real `step`.

        The real `step` gets a closure that only returns the loss, since by then the parameters are shards.
        """
        arguments = StepArguments(self._original, args, kwargs)
        closure = arguments.closure
        if (host := self._host) is None:  # The fit is over, so it becomes an ordinary optimizer again.
            self.release()
            return self._original(*args, **kwargs)

        def evaluate() -> Any:
            with torch.enable_grad():
                loss = closure() if closure else None
            host.prepare_step(self.state)
            return loss

        def call(inner: Closure) -> Any:
            return arguments.call(self._original, inner)

        with self._hooks_outside(args, kwargs):
            if closure is None or self.state.holders or self._is_known:
                loss = evaluate()  # This may change the layout, and so `_buckets`.
                if self._buckets or self.state.offload.offloaded or self.state.blocks:
                    result = self._step_shards(host, arguments, loss)
                else:  # Under DDP without masters, the optimizer steps the parameters as they are.
                    result = call(lambda: loss)
            else:
                result = self._step_around_closure(call, lambda: host.average_loss(evaluate()))
            host.finish_step()
        return result

    def _step_shards(self, host: StepHost, arguments: StepArguments, loss: Any) -> Any:
        """Step the shards or masters. An unknown optimizer may read the loss, so it gets the mean."""
        on_host = scalars_on_host(self.optimizer) if self.state.offload.offloaded else nullcontext()
        blocks = self.state.blocks
        as_if_whole = quantised_state.stepping(self.optimizer, blocks, {}) if blocks else nullcontext()
        with on_host, self.state.opened(), as_if_whole:
            if self._is_known or not self.state.holders:
                return self._step_in_groups(host, lambda: arguments.call(self._original, lambda: loss))
            mean = host.average_loss(loss) if arguments.closure else None
            return self._step_in_groups(host, lambda: self._call_checked(arguments, mean))

    def _call_checked(self, arguments: StepArguments, loss: Any) -> Any:
        """Step an unknown optimizer, whose closure has run, and check that it behaves as in its trial."""
        optimizer, consistency, calls = self.optimizer, self.state.control.consistency, list[bool]()
        unguarded = (param for param in parameters_of(optimizer) if not is_guarded(param))
        # The smallest parameter shows whether the optimizer moves weights before it calls the closure.
        watched = min(unguarded, key=Tensor.numel, default=torch.zeros(0))
        before = watched.detach().clone()

        def closure() -> Any:
            if calls:
                raise RuntimeError(
                    optimizer_rules.trial_mismatch_message(optimizer, "calls its closure several times")
                )
            calls.append(True)
            has_moved = ~torch.isclose(watched.detach(), before, rtol=0, atol=0, equal_nan=True).all()
            consistency.expect_false(
                has_moved,
                optimizer_rules.trial_mismatch_message(optimizer, "moves weights before its closure"),
            )
            return loss

        def repeat(copy: Optimizer) -> None:
            arguments.call(copy.step, lambda: loss)

        self._steps += 1
        if not self._is_repeatable():
            return arguments.call(self._original, closure)
        with optimizer_rules.checking_step(optimizer, self._steps, repeat, consistency):
            return arguments.call(self._original, closure)

    def _step_in_groups(self, host: StepHost, call: Callable[[], Any]) -> Any:
        """Step each group while the next is fetched, and the previous one is written back and gathered."""
        binder, groups = self._binder, self._groups
        upcoming = binder.fetch(groups[0])
        unfinished: list[tuple[Callable[[], object], list[Bucket]]] = []

        def finish(leaving: int) -> None:
            while len(unfinished) > leaving:
                wait, buckets = unfinished.pop(0)
                wait()
                host.start_gathers(buckets)

        for number, buckets in enumerate(groups):
            staged = upcoming
            if number + 1 < len(groups):
                upcoming = binder.fetch(groups[number + 1])
            with binder.bind(buckets, staged, with_others=number == 0):
                result = call()
            # Ranks differ in whether they have anything to write back, but must gather in one order.
            returned = binder.put_back(buckets, staged)
            unfinished.append((returned or (lambda: None), buckets))
            finish(leaving=0 if returned is None else 1)
        finish(leaving=0)
        trim()
        return result

    def _step_around_closure(self, call: Callable[[Closure], Any], evaluate: Closure) -> Any:
        """Step a replicated optimizer such as L-BFGS, which decides when and how often its closure runs."""
        with ExitStack() as bound:

            def bind() -> None:
                if self._buckets:
                    staged = self._binder.fetch(self._buckets)
                    bound.enter_context(self._binder.bind(self._buckets, staged, with_others=True))

            def closure() -> Any:
                bound.close()
                loss = evaluate()
                bind()
                return loss

            bind()
            return call(closure)

    @contextmanager
    def _hooks_outside(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[None]:
        """Run the optimizer's step hooks once, on whole parameters, instead of once for each group."""
        fields = vars(self.optimizer)
        hooks = {name: fields[name] for name in _HOOKS if self._buckets and fields.get(name)}
        before, after = (list(hooks.get(name, {}).values()) for name in _HOOKS)
        arguments = ((self.optimizer, *args), kwargs)
        for hook in before:
            if hook(self.optimizer, *arguments) is not None:
                raise RuntimeError(
                    "A step pre-hook cannot replace the arguments of a sharded or 16-bit step."
                )
        fields.update((name, OrderedDict()) for name in hooks)
        try:
            yield
        finally:
            fields.update(hooks)
        for hook in after:
            hook(self.optimizer, *arguments)


class ManagedOptimizers:
    """The engine's `ManagedOptimizer` for each optimizer that the trainer currently has."""

    def __init__(self, build: Callable[[Optimizer], ManagedOptimizer]) -> None:
        self._build = build
        self._by_id: dict[int, ManagedOptimizer] = {}

    def follow(self, optimizers: Sequence[Optimizer]) -> None:
        """Take over the new optimizers, and release those that are gone."""
        current = {id(optimizer) for optimizer in optimizers}
        for key in [key for key in self._by_id if key not in current]:
            self._by_id.pop(key).release()
        for number, optimizer in enumerate(optimizers):
            if id(optimizer) not in self._by_id:
                ManagedOptimizer.release_previous(optimizer)
                self._by_id[id(optimizer)] = self._build(optimizer)
            self._by_id[id(optimizer)].state.number = number

    def drop_buckets(self) -> None:
        for managed in self._by_id.values():
            managed.use([])

    def move_to(self, buckets: Sequence[Bucket]) -> None:
        for managed in self._by_id.values():
            own = [bucket for bucket in buckets if managed.state.number in bucket.plan.bucket_key.optimizers]
            managed.use(own)
            views = [(bucket, view) for bucket in own for view in bucket.param_views]
            holders = {view.index: bucket.plan.holders(view.position) for bucket, view in views}
            mastered = {view.index for b, view in views if b.weights and b.weights.master is not None}
            managed.state.move_to(holders, mastered)

    def retire(self) -> None:
        for managed in self._by_id.values():
            managed.retire()


@contextmanager
def scalars_on_host(optimizer: Optimizer) -> Iterator[None]:
    """For a step on the CPU, move scalars such as the loss scale, the overflow flag or the rate there.

    torch's fused optimizers would copy them with `non_blocking=True`, and read them before they have arrived.
    """
    places = [
        (fields, key, value)
        for fields in (vars(optimizer), *optimizer.param_groups)
        for key, value in fields.items()
        if isinstance(value, Tensor) and value.numel() == 1 and not value.is_cpu
    ]
    copies = [value.cpu() for *_, value in places]
    for (fields, key, _), copy in zip(places, copies, strict=True):
        fields[key] = copy
    try:
        yield
    finally:
        for (fields, key, value), copy in zip(places, copies, strict=True):
            if fields.get(key) is copy:
                fields[key] = value.copy_(copy) if copy._version else value


def mean_loss(loss: Any, transport: Transport) -> Tensor:
    """Return the mean over the ranks of what a closure has returned. A rank with no loss counts as zero."""
    own = torch.as_tensor(loss if isinstance(loss, Tensor | float | int) else 0.0)
    mean = transport.collect(own.detach().double().mean()).mean()
    return mean.to(loss) if isinstance(loss, Tensor) else mean
