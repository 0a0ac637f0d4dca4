"""The control plane: how ranks agree on what happens next, on the CPU, so that no GPU waits for it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta
from enum import IntEnum, auto
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_dp.comm import messages


class Intent(IntEnum):
    """What a rank is about to do with the others. Services come first, the most urgent on top."""

    SHARE_WEIGHTS = auto()
    GATHER_WEIGHTS = auto()
    WRITE_WEIGHTS = auto()
    READ_GRADIENTS = auto()
    READ_OPTIMIZER_STATE = auto()
    CHANGE_LAYOUT = auto()
    BACKWARD = auto()
    REDUCE_GRADIENTS = auto()
    USE_GRADIENTS = auto()
    OPTIMIZER_STEP = auto()
    SYNC_BUFFERS = auto()
    SAVE_CHECKPOINT = auto()
    BARRIER = auto()
    BROADCAST = auto()
    REDUCE = auto()
    ALL_GATHER = auto()
    SHARD_PARAMETER = auto()
    SET_UP = auto()


class Request(NamedTuple):
    rank: int
    subject: int
    detail: int


class PeersLostError(RuntimeError):
    """Another rank did not come to a meeting."""


class RanksDisagreeError(RuntimeError):
    """Ranks reached different collective operations."""


class ControlPlane:
    """Note [Meetings]

    Before ranks communicate they *meet*: each says what it is about to do. If all say the same, they go
    ahead. If some ask for a *service*, which needs everyone's help but nobody's consent (a gather, a
    backward's reductions), the others provide it and then ask again. Anything else is an error that
    names the ranks. So all ranks issue the same collectives in the same order, whatever their code did.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group = group
        self.rank = group.rank()
        self.world_size = group.size()
        self.services: dict[Intent, Callable[[list[Request]], object]] = {}
        self.notices = 0
        """Bits that this rank wants everyone to know of. Safe to set in a signal handler."""
        self.agreed_notices = 0
        """All ranks' notices at the last meeting that every rank asked for."""
        self.patience: timedelta | None = None
        """How long to wait for a peer, if not for the group's timeout."""

    def meet(self, intent: Intent, subject: int = 0, detail: int = 0) -> list[Request]:
        """Wait until all ranks will do `intent`; return the requests of those that asked for it."""
        while True:
            try:
                rows = self._all_gather([intent, subject, detail, self.notices])
            except RuntimeError as error:
                raise PeersLostError(
                    f"Rank {self.rank} lost its peers while waiting for them at {_spell(intent)}: another "
                    "rank failed, left early, or is in a collective that this rank is not in."
                ) from error
            first = Intent(min(row[0] for row in rows))
            requests = [Request(rank, row[1], row[2]) for rank, row in enumerate(rows) if row[0] == first]
            if first not in self.services:
                self._require_unanimity(rows)
                self.agreed_notices = reduce(or_, (row[3] for row in rows))
                return requests
            if first == intent:
                return requests
            self.services[first](requests)

    def maximum(self, values: Sequence[int]) -> list[int]:
        """The element-wise maximum over the ranks. Call it only after a meeting."""
        result = torch.tensor(values, dtype=torch.int32, device="cpu")
        for distance in self._distances():
            torch.maximum(result, self._shift(result, distance), out=result)
        return result.tolist()

    def exchange(
        self, outgoing: Mapping[int, Any], sources: Sequence[int], device: torch.device | None = None
    ) -> dict[int, Any]:
        """Send plain data and tensors to some ranks and receive from others. Call it only after a meeting."""
        return messages.exchange(self.group, outgoing, sources, device or torch.device("cpu"))

    def share(self, message: Any, source: int = 0) -> Any:
        """`source`'s message, on every rank. Call it only after a meeting."""
        position = (self.rank - source) % self.world_size
        for distance in self._distances():
            if position < distance and position + distance < self.world_size:
                self.exchange({(self.rank + distance) % self.world_size: message}, [])
            elif distance <= position < 2 * distance:
                (message,) = self.exchange({}, [(self.rank - distance) % self.world_size]).values()
        return message

    def _all_gather(self, row: list[int]) -> list[list[int]]:
        # Bruck's algorithm: log N rounds, where Gloo's ring takes N.
        rows = torch.tensor([row], dtype=torch.int64, device="cpu")
        for distance in self._distances():
            rows = torch.cat([rows, self._shift(rows[: self.world_size - distance], distance)])
        return rows.roll(self.rank, 0).tolist()

    def _shift(self, tensor: Tensor, distance: int) -> Tensor:
        """The `tensor` of the rank that is `distance` ahead."""
        received = torch.empty_like(tensor)
        works = (
            self.group.recv([received], (self.rank + distance) % self.world_size, 1),
            self.group.send([tensor], (self.rank - distance) % self.world_size, 1),
        )
        for work in works:
            work.wait(self.patience or timedelta(0))
        return received

    def _distances(self) -> Iterator[int]:
        return (2**step for step in range((self.world_size - 1).bit_length()))

    @staticmethod
    def _require_unanimity(rows: list[list[int]]) -> None:
        camps: dict[tuple[int, int], list[int]] = {}
        for rank, (intent, subject, *_) in enumerate(rows):
            camps.setdefault((intent, subject), []).append(rank)
        if len(camps) > 1:
            positions = "; ".join(
                f"ranks {ranks} are at {_spell(Intent(intent))}" + (f" ({subject})" if subject else "")
                for (intent, subject), ranks in camps.items()
            )
            raise RanksDisagreeError(
                f"The ranks are out of step: {positions}. Every rank must get the same number of batches, "
                "step the same optimizers, and make the same calls to `save_checkpoint`, `all_gather` "
                "and `log(sync_dist=True)`."
            )


def _spell(intent: Intent) -> str:
    return f"'{intent.name.lower().replace('_', ' ')}'"
