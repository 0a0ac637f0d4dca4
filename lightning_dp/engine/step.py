"""Run the user's own optimizer on this rank's pieces.

Note [Borrowed parameters]

Outside the step, `param_groups` hold the real parameters, so schedulers, `toggle_optimizer` and
`add_param_group` work as ever. Inside it, each parameter's `.data` and `.grad` point at this rank's
piece, or its fp32 master, and the groups list only the parameters that have one. The parameter
objects stay the same, so `optimizer.state` is keyed as usual.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import wraps
from types import MethodType
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_dp.engine.bucket import Bucket
from lightning_dp.engine.gatherer import Gatherer
from lightning_dp.engine.optimizer_rules import KNOWN_SPLITS
from lightning_dp.engine.optimizer_state import OptimizerState

Closure = Callable[[], Any]
_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")


class StepHost(Protocol):
    """What a step needs from the engine."""

    gatherer: Gatherer

    def prepare_step(self, number: int) -> None: ...

    def average_loss(self, loss: Any) -> Any: ...


class Stepper:
    """Takes over one optimizer's `step`, however it is called."""

    def __init__(self, state: OptimizerState, host: StepHost, round_bytes: int) -> None:
        self.state = state
        self.optimizer = state.optimizer
        self._host: StepHost | None = host
        self._round_bytes = round_bytes
        self._displaced = vars(self.optimizer).get("step")
        self._original = original = self.optimizer.step

        @torch.compiler.disable
        def run(*args: Any, **kwargs: Any) -> Any:
            return self._step(*args, **kwargs)

        @wraps(getattr(original, "__func__", original))
        def step(_: Optimizer, *args: Any, **kwargs: Any) -> Any:
            return run(*args, **kwargs)

        vars(self.optimizer).update(step=MethodType(step, self.optimizer), _lightning_dp_stepper=self)
        self.use([])

    @staticmethod
    def release_previous(optimizer: Optimizer) -> None:
        """Undo what an earlier `fit` has left on `optimizer`."""
        if (previous := vars(optimizer).get("_lightning_dp_stepper")) is not None:
            previous.release()

    def use(self, buckets: Sequence[Bucket]) -> None:
        """Step `buckets` in the order that forward needs them, in rounds of about one bucket's size."""
        self._buckets = [bucket for bucket in reversed(buckets) if bucket.weights is not None]
        self._borrowed = {id(slot.param) for bucket in self._buckets for slot in bucket.slots}
        self._upcast_room: Tensor | None = None
        self._rounds: list[list[Bucket]] = [[]]
        size = 0
        for bucket in self._buckets:
            nbytes = bucket.gradients.shard.nbytes
            # An unknown optimizer may count its calls, so it gets just one.
            if size and size + nbytes > self._round_bytes and type(self.optimizer) in KNOWN_SPLITS:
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
        del fields["step"], fields["_lightning_dp_stepper"]
        if self._displaced is not None:
            fields["step"] = self._displaced

    def _step(self, closure: Closure | None = None, *args: Any, **kwargs: Any) -> Any:
        if (host := self._host) is None:
            self.release()
            return self._original(closure, *args, **kwargs)

        def evaluate() -> Any:
            with torch.enable_grad():
                loss = closure() if closure else None
            host.prepare_step(self.state.number)
            return loss

        def call(inner: Closure) -> Any:
            return self._original(inner, *args, **kwargs) if closure else self._original(*args, **kwargs)

        with self._hooks_outside(closure, kwargs):
            if closure is None or self.state.holders or type(self.optimizer) in KNOWN_SPLITS:
                loss = evaluate()
                result = self._step_in_rounds(host, lambda: call(lambda: loss))
            else:
                result = self._step_around_closure(call, lambda: host.average_loss(evaluate()))
        return result

    def _step_in_rounds(self, host: StepHost, call: Callable[[], Any]) -> Any:
        for number, buckets in enumerate(self._rounds):
            with self._borrow(buckets, with_the_rest=number == 0):
                result = call()
            for bucket in buckets:
                if bucket.plan.sharded:
                    host.gatherer.publish(bucket)
        host.gatherer.wait_exposed()
        return result

    def _step_around_closure(self, call: Callable[[Closure], Any], evaluate: Closure) -> Any:
        """For replicated optimizers such as L-BFGS, which decide when and how often the closure runs."""
        with ExitStack() as loan:

            def closure() -> Any:
                loan.close()
                loss = evaluate()
                loan.enter_context(self._borrow(self._buckets, with_the_rest=True))
                return loss

            loan.enter_context(self._borrow(self._buckets, with_the_rest=True))
            return call(closure)

    @contextmanager
    def _borrow(self, buckets: list[Bucket], with_the_rest: bool) -> Iterator[None]:
        """See Note [Borrowed parameters]. The rest are the parameters that are stepped as they are."""
        if not self._buckets:
            yield
            return
        loans = []
        for bucket, shard in zip(buckets, self._gradient_shards(buckets), strict=True):
            assert bucket.weights is not None
            bucket.weights.prepare_step()
            for slot, piece in bucket.weights.pieces.items():
                param = slot.param
                loans.append((param, piece, param.data, param.grad))
                gradient = slot.piece_in(shard) if bucket.gradients.has(slot) else None
                param.grad = None
                param.data = piece
                param.grad = gradient
        lent = {id(loan[0]) for loan in loans}
        try:
            with _only(
                self.optimizer, lambda key: key in lent or (with_the_rest and key not in self._borrowed)
            ):
                yield
        finally:
            for param, piece, data, gradient in loans:
                if param.data_ptr() != piece.data_ptr():  # the optimizer assigned `.data`
                    piece.copy_(param.data)
                param.grad = None
                param.data = data
                param.grad = gradient
        for bucket in buckets:
            assert bucket.weights is not None
            bucket.weights.finish_step()

    def _gradient_shards(self, buckets: list[Bucket]) -> list[Tensor]:
        """The buckets' gradients in the dtype of their masters."""
        shards = [bucket.gradients.shard for bucket in buckets]
        narrow = [position for position, shard in enumerate(shards) if shard.dtype.itemsize < 4]
        if narrow:
            sizes = [len(shards[position]) for position in narrow]
            room = self._upcast_room
            if room is None or len(room) < sum(sizes):
                room = shards[narrow[0]].new_empty(sum(sizes), dtype=torch.float32)
                self._upcast_room = room if type(self.optimizer) in KNOWN_SPLITS else None
            for position, upcast in zip(narrow, room[: sum(sizes)].split(sizes), strict=True):
                shards[position] = upcast.copy_(shards[position])
        return shards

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


@contextmanager
def _only(optimizer: Optimizer, is_wanted: Callable[[int], bool]) -> Iterator[None]:
    """Leave in the optimizer's groups only the parameters whose ids are wanted."""
    saved: list[dict[str, Any]] = [
        {key: g[key] for key in ("params", "param_names") if key in g} for g in optimizer.param_groups
    ]
    for group, lists in zip(optimizer.param_groups, saved, strict=True):
        positions = [position for position, param in enumerate(group["params"]) if is_wanted(id(param))]
        group.update((key, [values[position] for position in positions]) for key, values in lists.items())
    try:
        yield
    finally:
        for group, lists in zip(optimizer.param_groups, saved, strict=True):
            group.update(lists)
