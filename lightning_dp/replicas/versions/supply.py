"""Which rank works on which data. A *portion* is the batches of one gradient."""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

_LONGEST_RUN = 1024


class Assignment(NamedTuple):
    portion: int | None = None
    """Its place in its shard, times the world size, plus that shard's rank. None is the rank's next."""
    run: list[int] | None = None
    """If the rank leaves its own loader's order here, this portion and those that will follow."""


class Supply(Protocol):
    def take(self, rank: int) -> Assignment | None: ...

    def put_back(self, portion: int | None) -> None: ...

    def end(self, rank: int) -> None:
        """The rank's loader has ended."""

    def holders(self) -> set[int]:
        """The ranks whose data is not used up."""


class OwnData:
    """Each rank can load only its own portions, of which it has `counts[rank]`."""

    def __init__(self, counts: Sequence[float]) -> None:
        self._left = list(counts)

    def take(self, rank: int) -> Assignment | None:
        if not self._left[rank]:
            return None
        self._left[rank] -= 1
        return Assignment()

    def put_back(self, portion: int | None) -> None:
        """A loader gives a batch only once."""

    def end(self, rank: int) -> None:
        self._left[rank] = 0

    def holders(self) -> set[int]:
        return {rank for rank, left in enumerate(self._left) if left}


class SharedData:
    """A rank works through its own shard, and then takes over half of the longest remainder."""

    def __init__(self, portions: Iterable[int], world_size: int, from_the_start: bool) -> None:
        self._queues: list[deque[int]] = [deque() for _ in range(world_size + 1)]
        """One for each rank, and one for the portions that were dropped."""
        for portion in portions:
            self._queues[portion % world_size].append(portion)
        self._unannounced = set() if from_the_start else set(range(world_size))

    def take(self, rank: int) -> Assignment | None:
        own = self._queues[rank]
        if not own:
            longest = max(self._queues, key=len)
            own.extendleft([longest.pop() for _ in range(min(math.ceil(len(longest) / 2), _LONGEST_RUN))])
            self._unannounced.add(rank)
        if not own:
            return None
        run = list(own) if rank in self._unannounced else None
        self._unannounced.discard(rank)
        return Assignment(own.popleft(), run)

    def put_back(self, portion: int | None) -> None:
        assert portion is not None
        self._queues[-1].append(portion)

    def end(self, rank: int) -> None:
        """The rank goes on with the others' portions."""

    def holders(self) -> set[int]:
        return {rank for rank, queue in enumerate(self._queues) if queue}
