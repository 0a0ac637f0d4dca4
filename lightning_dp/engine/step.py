"""Take over an optimizer's `step`, however it is called, and run it a few buckets at a time."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import wraps
from types import MethodType
from typing import Any, Protocol

import torch
from torch.optim import Optimizer

from lightning_dp.engine.borrowing import Borrower
from lightning_dp.engine.bucket import Bucket
from lightning_dp.engine.host_step import scalars_on_host
from lightning_dp.engine.optimizer_rules import KNOWN_SPLITS
from lightning_dp.engine.optimizer_state import OptimizerState
from lightning_dp.engine.swap import trim

Closure = Callable[[], Any]
_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")


class StepHost(Protocol):
    """What a step needs from the engine."""

    def prepare_step(self, number: int) -> None: ...

    def publish(self, buckets: Sequence[Bucket]) -> None: ...

    def finish_step(self) -> None: ...

    def average_loss(self, loss: Any) -> Any: ...


class Stepper:
    def __init__(self, state: OptimizerState, host: StepHost, round_bytes: int) -> None:
        self.state = state
        self.optimizer = state.optimizer
        self._host: StepHost | None = host
        # An offloaded round passes through memory with its gradients and, typically, two moments.
        self._round_bytes = round_bytes // 4 if state.home.is_away else round_bytes
        self._is_known = type(self.optimizer) in KNOWN_SPLITS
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
        self._host = None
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
    def _step(self, closure: Closure | None = None, *args: Any, **kwargs: Any) -> Any:
        def call(inner: Closure | None) -> Any:
            return self._original(inner, *args, **kwargs) if closure else self._original(*args, **kwargs)

        if (host := self._host) is None:
            self.release()
            return call(closure)

        def evaluate() -> Any:
            with torch.enable_grad():
                loss = closure() if closure else None
            host.prepare_step(self.state.number)
            return loss

        with self._hooks_outside(closure, kwargs):
            if closure is None or self.state.holders or self._is_known:
                loss = evaluate()
                with scalars_on_host(self.optimizer) if self.state.home.offloaded else nullcontext():
                    result = self._step_in_rounds(host, lambda: call(lambda: loss))
            else:
                result = self._step_around_closure(call, lambda: host.average_loss(evaluate()))
            host.finish_step()
        return result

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
            if (returned := borrower.put_back(buckets, loan)) is None:
                host.publish(buckets)
            else:
                unfinished.append((returned, buckets))
                finish(leaving=1)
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
    def _hooks_outside(self, closure: Closure | None, kwargs: dict[str, Any]) -> Iterator[None]:
        """Run the optimizer's step hooks once, on whole parameters, instead of in every round."""
        fields = vars(self.optimizer)
        hooks = {name: fields[name] for name in _HOOKS if self._buckets and fields.get(name)}
        before, after = (list(hooks.get(name, {}).values()) for name in _HOOKS)
        arguments = ((self.optimizer,), {**kwargs, "closure": closure} if closure else kwargs)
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
