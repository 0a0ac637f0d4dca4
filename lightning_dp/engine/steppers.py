"""The steppers of an engine, one for each optimizer that the trainer has now."""

from collections.abc import Callable, Sequence

from torch.optim import Optimizer

from lightning_dp.engine.bucket import Bucket
from lightning_dp.engine.step import Stepper


class Steppers:
    def __init__(self, build: Callable[[Optimizer], Stepper]) -> None:
        self._build = build
        self._by_id: dict[int, Stepper] = {}

    def follow(self, optimizers: Sequence[Optimizer]) -> None:
        """Take over the new optimizers, and hand back those that are gone."""
        current = {id(optimizer) for optimizer in optimizers}
        for key in [key for key in self._by_id if key not in current]:
            self._by_id.pop(key).release()
        for number, optimizer in enumerate(optimizers):
            if id(optimizer) not in self._by_id:
                Stepper.release_previous(optimizer)
                self._by_id[id(optimizer)] = self._build(optimizer)
            self._by_id[id(optimizer)].state.number = number

    def leave_buckets(self) -> None:
        for stepper in self._by_id.values():
            stepper.use([])

    def move_to(self, buckets: Sequence[Bucket]) -> None:
        for stepper in self._by_id.values():
            own = [bucket for bucket in buckets if stepper.state.number in bucket.plan.family.optimizers]
            stepper.use(own)
            holders = {s.index: bucket.plan.holders(s.position) for bucket in own for s in bucket.slots}
            mastered = {s.index for b in own if b.weights and b.weights.master is not None for s in b.slots}
            stepper.state.move_to(holders, mastered)

    def retire(self) -> None:
        for stepper in self._by_id.values():
            stepper.retire()
