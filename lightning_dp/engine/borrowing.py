"""Show the user's own optimizer this rank's pieces in place of the parameters.

Outside the step, `param_groups` hold the real parameters, so schedulers, `toggle_optimizer` and
`add_param_group` work as ever. Inside it, each parameter's `.data` and `.grad` point at this rank's
piece, or its fp32 master, and the groups list only the parameters that have one. The parameter
objects stay the same, so `optimizer.state` is keyed as usual.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_dp.comm.lanes import Job
from lightning_dp.engine.bucket import Bucket
from lightning_dp.engine.optimizer_state import OptimizerState
from lightning_dp.engine.placeholders import moving_data
from lightning_dp.engine.weights import Weights, follow_writes
from lightning_dp.engine.workbench import Loan, Workbench


class Borrower:
    def __init__(self, state: OptimizerState, buckets: Sequence[Bucket], bounded: bool) -> None:
        """If `bounded`, buckets come a few at a time, and the memory to work on them is kept."""
        self._state = state
        self._optimizer = state.optimizer
        self._bounded = bounded
        self._ours = {id(slot.param) for bucket in buckets for slot in bucket.slots}
        self._workbench = Workbench(state.home)
        self._upcast_room: Tensor | None = None

    def fetch(self, buckets: Sequence[Bucket]) -> Loan:
        for bucket in buckets:
            _weights(bucket).update_shard()
        gradients = [bucket.gradients.shard for bucket in buckets if bucket.plan.sharded]
        return self._workbench.fetch([*self._stepped(buckets), *gradients], self._bounded)

    def put_back(self, buckets: Sequence[Bucket], loan: Loan) -> Job | None:
        returned = self._workbench.put_back(loan, self._stepped(buckets))
        self._state.send_home(
            slot.index for bucket in buckets if bucket.plan.sharded for slot in bucket.slots
        )
        return returned

    @contextmanager
    def borrow(self, buckets: Sequence[Bucket], loan: Loan, with_the_rest: bool) -> Iterator[None]:
        """The rest are the parameters that are stepped as they are."""
        if not self._ours:
            yield
            return
        loan.wait()
        with ExitStack() as undo:
            lent: list[tuple[Tensor, Tensor, Tensor, Tensor | None]] = []
            for bucket, gradients in zip(buckets, self._gradient_shards(buckets, loan), strict=True):
                weights = _weights(bucket)
                undo.enter_context(weights.unguarded())
                stepped = shard = loan[weights.shard]
                if weights.master is not None:
                    follow_writes(stepped := loan[weights.master], shard)
                    undo.callback(shard.copy_, stepped)
                for slot in (slot for slot in bucket.slots if slot.piece):
                    param, piece = slot.param, slot.piece_in(stepped)
                    lent.append((param, piece, param.data, param.grad))
                    _point(param, piece, slot.piece_in(gradients) if bucket.gradients.has(slot) else None)
            undo.callback(_give_back, lent)
            if loan.copies:
                undo.enter_context(self._state_at_hand(buckets, loan))
            ids = {id(param) for param, *_ in lent}
            with _only(self._optimizer, lambda key: key in ids or (with_the_rest and key not in self._ours)):
                yield

    def _stepped(self, buckets: Sequence[Bucket]) -> list[Tensor]:
        """All that a step changes, of the buckets that may be offloaded."""
        sharded = [_weights(bucket) for bucket in buckets if bucket.plan.sharded]
        tensors = [t for weights in sharded for t in (weights.shard, weights.master) if t is not None]
        return tensors + [tensor for _, _, tensor in self._offloaded_state(buckets)]

    def _offloaded_state(self, buckets: Sequence[Bucket]) -> list[tuple[dict[str, Any], str, Tensor]]:
        if not self._state.home.is_away:
            return []
        params = (slot.param for bucket in buckets if bucket.plan.sharded for slot in bucket.slots)
        states = [self._optimizer.state[param] for param in params if param in self._optimizer.state]
        return [(s, key, value) for s in states for key, value in s.items() if isinstance(value, Tensor)]

    @contextmanager
    def _state_at_hand(self, buckets: Sequence[Bucket], loan: Loan) -> Iterator[None]:
        places = [place for place in self._offloaded_state(buckets) if loan[place[2]] is not place[2]]
        for state, key, original in places:
            state[key] = loan[original]
        try:
            yield
        finally:
            for state, key, original in places:
                if state[key] is not loan[original]:  # the optimizer has made a new tensor
                    loan[original].copy_(state[key])
                state[key] = original

    def _gradient_shards(self, buckets: Sequence[Bucket], loan: Loan) -> list[Tensor]:
        """The buckets' gradients in the dtype of their masters."""
        shards = [loan[bucket.gradients.shard] for bucket in buckets]
        needed = sum(len(shard) for shard in shards if shard.itemsize < 4)
        room, used = self._upcast_room, 0
        if needed and (room is None or len(room) < needed):
            room = torch.empty(needed, dtype=torch.float32, device=self._state.home.device)
            self._upcast_room = room if self._bounded else None
        for position, shard in enumerate(shards):
            if shard.itemsize < 4:
                assert room is not None
                upcast = room[used : (used := used + len(shard))]
                shards[position] = upcast.copy_(shard) if shard.device == room.device else shard.float()
        return shards


def _weights(bucket: Bucket) -> Weights:
    assert bucket.weights is not None
    return bucket.weights


def _point(param: Tensor, data: Tensor, gradient: Tensor | None) -> None:
    param.grad = None  # it must fit `.data` at all times
    with moving_data():
        param.data = data
    param.grad = gradient


def _give_back(lent: list[tuple[Tensor, Tensor, Tensor, Tensor | None]]) -> None:
    for param, piece, data, gradient in lent:
        if param.data_ptr() != piece.data_ptr():  # the optimizer has assigned `.data`
            piece.copy_(param.data)
        _point(param, data, gradient)


@contextmanager
def _only(optimizer: Optimizer, is_wanted: Callable[[int], bool]) -> Iterator[None]:
    """Leave in the optimizer's groups only the parameters whose ids are wanted."""
    groups = optimizer.param_groups
    saved: list[dict[str, Any]] = [{k: g[k] for k in ("params", "param_names") if k in g} for g in groups]
    for group, lists in zip(groups, saved, strict=True):
        positions = [position for position, param in enumerate(group["params"]) if is_wanted(id(param))]
        group.update((key, [values[position] for position in positions]) for key, values in lists.items())
    try:
        yield
    finally:
        for group, lists in zip(groups, saved, strict=True):
            group.update(lists)
