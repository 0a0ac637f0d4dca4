"""Check that values which must be equal on all ranks are, without making the host wait in every step.

A rank keeps only its part of a sharded tensor, so a write that differs between ranks would leave a blend of
their values. Digests are therefore queued on the device, and compared before anything is validated or saved.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from lightning_dp.comm.errors import RanksDisagreeError

# The tolerance is relative to the norm. It allows for rounding, as when each rank adds and removes noise.
_TOLERANCE = 1e-5
_PRIME = 2**31 - 1
_FOLD = 16  # A temporary has one element for this many of the buffer.
_MOST_STEPS_UNCHECKED = 128


class _Ranks(Protocol):
    """The part of `ControlPlane` that the check uses."""

    rank: int

    def share(self, message: Any, source: int = 0) -> Any: ...

    def maximum(self, values: Sequence[int]) -> list[int]: ...


class _Expectation(NamedTuple):
    complaint: str
    digest: Tensor
    norm: Tensor | None
    """It is None if the digests must be exactly equal."""


class Consistency:
    """Queues digests, each with the text of its error. All ranks must call `expect_equal` equally often."""

    def __init__(self) -> None:
        self._notes: list[_Expectation] = []
        self._own: list[_Expectation] = []
        self._norms: dict[str, Tensor] = {}
        self._weights_by_kind: dict[tuple[torch.device, torch.dtype], Tensor] = {}
        self._steps = 0

    @torch.no_grad()
    def expect_equal(self, values: Tensor, complaint: str) -> None:
        values = _numbers(values)
        values = values.to(torch.promote_types(values.dtype, torch.float32)).flatten()
        norm = torch.linalg.vector_norm(values)
        self._notes += [
            _Expectation(complaint, self._weighted_sum(values), norm),
            _Expectation(complaint, norm, norm),
        ]

    def expect_equal_buffer(self, flat: Tensor, complaint: str) -> None:
        """Like `expect_equal`, but cheap enough for every step: it reads an aligned buffer only once."""
        if flat.itemsize < 4:
            words = flat.view(torch.int64)
            sums = words.view(-1, math.gcd(len(words), _FOLD)).sum(1) if len(words) else words
            digest = sums.mul_(self._weights(len(sums), sums)).sum().remainder_(_PRIME)
            self._notes.append(_Expectation(complaint, digest, None))
            return
        values = _numbers(flat).flatten()
        if complaint not in self._norms:
            self._norms[complaint] = torch.linalg.vector_norm(values)
        self._notes.append(_Expectation(complaint, self._weighted_sum(values), self._norms[complaint]))

    def _weighted_sum(self, values: Tensor) -> Tensor:
        """Each position has a weight of its own, so values that change places change the sum."""
        rows = values.view(math.gcd(len(values), _FOLD), -1) if len(values) else values.view(1, 0)
        with torch._C._DisableAutocast():
            return self._weights(rows.shape[0], rows) @ rows @ self._weights(rows.shape[1], rows)

    def _weights(self, count: int, like: Tensor) -> Tensor:
        key = like.device, like.dtype
        if key not in self._weights_by_kind or len(self._weights_by_kind[key]) < count:
            self._weights_by_kind[key] = position_weights(max(count, _FOLD), like)
        return self._weights_by_kind[key][:count]

    def expect_false(self, flag: Tensor, complaint: str) -> None:
        """Have the next check fail if `flag` is set. Any rank may call it alone."""
        self._own.append(_Expectation(complaint, flag, None))

    def count_step(self, ranks: _Ranks) -> None:
        """Call it on all ranks, after a negotiation."""
        self._steps += 1
        if self._steps >= _MOST_STEPS_UNCHECKED:
            self.check(ranks)

    def check(self, ranks: _Ranks) -> None:
        """Compare the queued digests, and raise if they differ. All ranks call it, after a negotiation."""
        notes, own = self._notes, self._own
        self.forget()
        digests = _on_host([note.digest for note in notes])
        zero = torch.zeros((), device="cpu")
        norms = _on_host([zero if note.norm is None else note.norm for note in notes])
        failed = [note for note, flag in zip(own, _on_host([n.digest for n in own]), strict=True) if flag]
        first = ranks.share(digests)
        if len(first) != len(digests):
            failed.append(
                _Expectation("The ranks have made different numbers of writes to weights.", first, None)
            )
        else:
            allowed = _TOLERANCE * (norms + digests.abs() * (norms > 0) / 10)
            differs = ((digests - first).abs() > allowed) | (digests.isfinite() != first.isfinite())
            failed += [notes[position] for position in differs.nonzero().flatten().tolist()[:1]]
        (reporter,) = ranks.maximum([ranks.rank if failed else -1])
        if reporter >= 0:
            raise RanksDisagreeError(ranks.share(failed[0].complaint if failed else None, reporter))

    def forget(self) -> None:
        self._notes, self._own, self._norms, self._steps = [], [], {}, 0
        self._weights_by_kind.clear()


def position_weights(count: int, like: Tensor) -> Tensor:
    """Return weights that are scattered over [-1, 1) for floats, and odd numbers for integers."""
    odd = torch.arange(count, device=like.device).mul_(2).add_(1)
    if not like.is_floating_point():
        return odd
    scrambled = odd.mul_(odd).remainder_(_PRIME).mul_(1583458089).remainder_(_PRIME)
    return scrambled.to(like.dtype).div_(2**30).sub_(1)


def _numbers(values: Tensor) -> Tensor:
    values = values.detach()
    values = values.to_dense() if values.is_sparse else values
    return torch.view_as_real(values.resolve_conj()) if values.is_complex() else values


def _on_host(scalars: list[Tensor]) -> Tensor:
    """Copy scalars to the host, with one transfer for each device and dtype."""
    result = torch.zeros(len(scalars), dtype=torch.float64, device="cpu")
    kinds: dict[tuple[torch.device, torch.dtype], list[int]] = {}
    for position, scalar in enumerate(scalars):
        if not scalar.is_meta:
            kinds.setdefault((scalar.device, scalar.dtype), []).append(position)
    for positions in kinds.values():
        result[positions] = torch.stack([scalars[position] for position in positions]).cpu().double()
    return result
