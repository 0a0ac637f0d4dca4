"""Take over an optimizer's `step`, however it is called, and run it a few buckets at a time."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import wraps
from types import MethodType
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_dp.comm.control import PATIENCE_BETWEEN_RUNS
from lightning_dp.comm.trees import map_leaves
from lightning_dp.engine.borrowing import Borrower
from lightning_dp.engine.bucket import Bucket
from lightning_dp.engine.guard import is_guarded
from lightning_dp.engine.host_step import scalars_on_host
from lightning_dp.engine.optimizer_rules import has_own_format, is_known
from lightning_dp.engine.optimizer_state import OptimizerState
from lightning_dp.engine.optimizer_trial import checking_step, misjudged
from lightning_dp.engine.registry import parameters_of
from lightning_dp.engine.step_arguments import Closure, StepArguments
from lightning_dp.engine.swap import trim

_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")


class StepHost(Protocol):
    """What a step needs from the engine."""

    def prepare_step(self, state: OptimizerState) -> None: ...

    def publish(self, buckets: Sequence[Bucket]) -> None: ...

    def finish_step(self) -> None: ...

    def average_loss(self, loss: Any) -> Any: ...


class Stepper:
    def __init__(
        self, state: OptimizerState, host: StepHost, round_bytes: int, is_repeatable: Callable[[], bool]
    ) -> None:
        self._is_repeatable, self._steps = is_repeatable, 0
        self.state = state
        self.optimizer = state.optimizer
        self._host: StepHost | None = host
        # An offloaded round passes through memory with its gradients and, typically, two moments.
        self._round_bytes = round_bytes // 4 if state.home.is_away else round_bytes
        self._is_known = is_known(self.optimizer)
        self._displaced = vars(self.optimizer).get("step")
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
        stepper = vars(optimizer).get("_lightning_dp_stepper")
        return optimizer.state_dict() if stepper is None else stepper.state.local_state_dict()

    @staticmethod
    def is_sharded(optimizer: Optimizer) -> bool:
        stepper = vars(optimizer).get("_lightning_dp_stepper")
        return stepper is not None and bool(stepper.state.holders)

    @staticmethod
    def load_state_dict(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
        """The hooks of `OptimizerState` read and place this rank's pieces, where the format is torch's."""
        stepper = vars(optimizer).get("_lightning_dp_stepper")
        if stepper is None or not has_own_format(optimizer):
            return optimizer.load_state_dict(state_dict)
        if stepper.state.holders:
            return stepper.state.load_own_part(state_dict)
        borrower, buckets = stepper._borrower, stepper._buckets
        with borrower.borrow(buckets, borrower.fetch(buckets), with_the_rest=True):  # in the masters' dtype
            optimizer.load_state_dict(
                map_leaves(lambda _, x: x.clone() if isinstance(x, Tensor) else x, state_dict)
            )

    @staticmethod
    def compare_writes(optimizers: Sequence[Optimizer]) -> None:
        """To their state, before it is saved. All ranks must call it, after a meeting."""
        for optimizer in filter(Stepper.is_sharded, optimizers):
            state = vars(optimizer)["_lightning_dp_stepper"].state
            if any(state.control.maximum([state.is_written()])):
                state.compare_writes()

    @staticmethod
    def opened(optimizer: Optimizer) -> AbstractContextManager[None]:
        """A context in which its state holds this rank's pieces as ordinary tensors."""
        stepper = vars(optimizer).get("_lightning_dp_stepper")
        return nullcontext() if stepper is None else stepper.state.opened()

    def use(self, buckets: Sequence[Bucket]) -> None:
        """Step `buckets` in the order that forward needs them, in rounds of about one bucket's size."""
        self._buckets = [bucket for bucket in reversed(buckets) if bucket.weights is not None]
        self._borrower = Borrower(self.state, self._buckets, bounded=self._is_known)
        self._rounds: list[list[Bucket]] = [[]]
        size = 0
        for bucket in self._buckets:
            nbytes = bucket.gradients.shard.nbytes
            # An unknown optimizer may count its calls, so it gets just one.
            if size and size + nbytes > self._round_bytes and self._is_known:
                self._rounds.append([])
                size = 0
            self._rounds[-1].append(bucket)
            size += nbytes

    def retire(self) -> None:
        """Training is over. Sharded state stays as it is, for checkpoints, until someone steps again."""
        self._host, self._is_repeatable = None, bool
        self.state.patience = PATIENCE_BETWEEN_RUNS
        self.use([])
        if not self.state.holders:
            self.release()

    def release(self) -> None:
        self.state.unshard()
        fields = vars(self.optimizer)
        if fields.get("_lightning_dp_stepper") is self:
            del fields["step"], fields["__getstate__"], fields["_lightning_dp_stepper"]
            if self._displaced is not None:
                fields["step"] = self._displaced

    @torch.compiler.disable
    def _step(self, *args: Any, **kwargs: Any) -> Any:
        arguments = StepArguments(self._original, args, kwargs)
        closure = arguments.closure
        if (host := self._host) is None:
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
                loss = evaluate()
                on_host = scalars_on_host(self.optimizer) if self.state.home.offloaded else nullcontext()
                with on_host, self.state.opened():
                    if self._is_known or not self.state.holders:
                        result = self._step_in_rounds(host, lambda: call(lambda: loss))
                    else:
                        mean = host.average_loss(loss) if closure else None
                        result = self._step_in_rounds(host, lambda: self._call_checked(arguments, mean))
            else:
                result = self._step_around_closure(call, lambda: host.average_loss(evaluate()))
            host.finish_step()
        return result

    def _call_checked(self, arguments: StepArguments, loss: Any) -> Any:
        """An unknown optimizer must go on as it did in its trial. Its closure has run already."""
        optimizer, consistency, calls = self.optimizer, self.state.control.consistency, list[bool]()
        at_hand = (param for param in parameters_of(optimizer) if not is_guarded(param))
        watched = min(at_hand, key=Tensor.numel, default=torch.zeros(0))
        before = watched.detach().clone()

        def closure() -> Any:
            if calls:
                raise RuntimeError(misjudged(optimizer, "calls its closure several times"))
            calls.append(True)
            has_moved = ~torch.isclose(watched.detach(), before, rtol=0, atol=0, equal_nan=True).all()
            consistency.expect_false(has_moved, misjudged(optimizer, "moves weights before its closure"))
            return loss

        def repeat(copy: Optimizer) -> None:
            arguments.call(copy.step, lambda: loss)

        self._steps += 1
        with (
            checking_step(optimizer, self._steps, repeat, consistency)
            if self._is_repeatable()
            else nullcontext()
        ):
            return arguments.call(self._original, closure)

    def _step_in_rounds(self, host: StepHost, call: Callable[[], Any]) -> Any:
        """While one round is stepped, the next is fetched, and the one before is put back and shared."""
        borrower, rounds = self._borrower, self._rounds
        upcoming = borrower.fetch(rounds[0])
        unfinished: list[tuple[Callable[[], object], list[Bucket]]] = []

        def finish(leaving: int) -> None:
            while len(unfinished) > leaving:
                wait, buckets = unfinished.pop(0)
                wait()
                host.publish(buckets)

        for number, buckets in enumerate(rounds):
            loan = upcoming
            if number + 1 < len(rounds):
                upcoming = borrower.fetch(rounds[number + 1])
            with borrower.borrow(buckets, loan, with_the_rest=number == 0):
                result = call()
            # Whether there is anything to put back differs between ranks, and the order of gathers must not.
            returned = borrower.put_back(buckets, loan)
            unfinished.append((returned or (lambda: None), buckets))
            finish(leaving=0 if returned is None else 1)
        finish(leaving=0)
        trim()
        return result

    def _step_around_closure(self, call: Callable[[Closure], Any], evaluate: Closure) -> Any:
        """For replicated optimizers such as L-BFGS, which decide when and how often the closure runs."""
        with ExitStack() as borrowed:

            def borrow() -> None:
                loan = self._borrower.fetch(self._buckets)
                borrowed.enter_context(self._borrower.borrow(self._buckets, loan, with_the_rest=True))

            def closure() -> Any:
                borrowed.close()
                loss = evaluate()
                borrow()
                return loss

            borrow()
            return call(closure)

    @contextmanager
    def _hooks_outside(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[None]:
        """Run the optimizer's step hooks once, on whole parameters, instead of in every round."""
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
