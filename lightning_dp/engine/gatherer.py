"""Share stepped weights between the ranks, while the next forward already runs."""

from functools import partial

import torch
from torch._dynamo import callback_handler

from lightning_dp.comm.transport import Pending, Transport
from lightning_dp.engine.bucket import Bucket
from lightning_dp.engine.guard import can_guard, guard, unguard
from lightning_dp.engine.weights import Weights


class Gatherer:
    """A gather may outlive the step only if a guard will see the first use of its weights.

    Compiled code, TorchScript and C++ extensions read tensors past the guard. Compilation announces
    itself. The others show in a *rehearsal*: the first forward runs with guards on valid weights, and
    a parameter that gets a gradient with its guard untouched was read behind our back.
    """

    def __init__(self, transport: Transport, overlap: bool) -> None:
        self._transport = transport
        self._overlap = overlap
        self._hidden: dict[Weights, Pending] = {}
        self._exposed: list[Pending] = []
        self._rehearsing: list[torch.Tensor] = []

    def rehearse(self, buckets: list[Bucket]) -> None:
        if self._overlap:
            self._watch_compiler()
            sharded = (slot.param for bucket in buckets if bucket.plan.sharded for slot in bucket.slots)
            self._rehearsing = list(filter(can_guard, sharded))
            for param in self._rehearsing:
                guard(param, partial(unguard, param))

    def end_rehearsal(self) -> None:
        while self._rehearsing:
            unguard(self._rehearsing.pop())

    def stop_overlapping(self, *_: object) -> None:
        self._overlap = False
        self.end_rehearsal()
        self.wait_all()

    def publish(self, bucket: Bucket) -> None:
        """Start to gather a bucket that every rank has just stepped."""
        weights = bucket.weights
        assert weights is not None
        hide = self._overlap and not weights.is_aliased() and all(can_guard(s.param) for s in bucket.slots)
        pending = self._transport.all_gather(weights.full, bucket.plan.bounds)
        if hide:
            self._watch_compiler()
            self._hidden[weights] = pending
            weights.hide(partial(self._reveal, weights))
        else:
            self._exposed.append(pending)

    def wait_exposed(self) -> None:
        while self._exposed:
            self._exposed.pop().wait()

    def wait_all(self) -> None:
        self.wait_exposed()
        for weights in list(self._hidden):
            self._reveal(weights)

    def close(self) -> None:
        """Lift all guards, without waiting for ranks that may be gone."""
        self.end_rehearsal()
        while self._hidden:
            self._hidden.popitem()[0].show()
        if self.stop_overlapping in callback_handler.start_callbacks:
            callback_handler.remove_start_callback(self.stop_overlapping)

    def _reveal(self, weights: Weights) -> None:
        self._hidden[weights].wait()
        del self._hidden[weights]
        weights.show()

    def _watch_compiler(self) -> None:
        if self.stop_overlapping not in callback_handler.start_callbacks:  # `compiler.reset()` clears them
            callback_handler.register_start_callback(self.stop_overlapping)
