"""The `Codec` interface, and the channels that run a codec's collectives on one flat buffer.

Note [Residuals]

A residual is what this rank has contributed and not yet sent, laid out like the buffer. The mean of all
ranks' residuals is what the results so far have fallen short by, so it keeps its meaning under another layout
or world size. `TopK`'s `decay` gives up a share of it in each collective.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate, pairwise, zip_longest
from typing import NamedTuple

import torch
from torch import Tensor
from typing_extensions import override

from lightning_dp import _values
from lightning_dp._values import Count, NoneWord
from lightning_dp.comm.bounds import Bounds
from lightning_dp.comm.transport import Pending, Transport

State = dict[str, dict[str, Tensor]]
# A phase has about this much in flight before it waits, which hides the latency of a long link.
_BYTES_IN_FLIGHT = 4 * 2**20
Message = list[Tensor]
"""Encoded blocks: for each tensor that `encode` returns, a matrix of bytes with one row for each block."""
Receive = Callable[[], Message]
"""Waits for the other ranks' messages, and returns them joined."""


class Codec:
    """The base class of codecs. It holds settings and no state. For your own, write `encode` and `decode`.

    Args:
        block_size: How many consecutive values of a tensor are encoded together. None keeps the class's
            value.
        error_feedback: Whether rounding errors are kept in a residual and sent later. That takes four bytes a
            parameter on every rank. None keeps the class's value, which by default means yes, except where
            gradients are sharded (ZeRO stages 2 and 3).
    """

    block_size: int = 128
    error_feedback: bool | None = None
    sends_a_part: bool = False
    """Whether most of the values stay in the residual. Such a codec cannot do without error feedback."""
    keeps_nonfinite: bool = False
    """Whether a block with inf or NaN decodes to one. Otherwise an extra byte for each block flags them."""

    def __init__(
        self, block_size: Count | NoneWord | None = None, error_feedback: bool | NoneWord | None = None
    ) -> None:
        if _values.optional(block_size) is not None:
            self.block_size = _values.count("block_size", block_size, 1, most=2**30)
        if (error_feedback := _values.optional_flag("error_feedback", error_feedback)) is not None:
            self.error_feedback = error_feedback

    def encode(self, blocks: Tensor) -> Tensor | tuple[Tensor, ...]:
        """Turn fp32 `blocks`, of shape (n, block_size), into tensors of n rows. Leave `blocks` as it is.

        A row's dtype and shape must not depend on the values. Zeros fill a tensor's last block.
        """
        raise NotImplementedError(f"{type(self).__name__} needs an `encode` and a `decode` method.")

    def decode(self, *parts: Tensor) -> Tensor:
        """Turn what `encode` returned back into blocks: each row on its own, and with no randomness."""
        raise NotImplementedError(f"{type(self).__name__} needs an `encode` and a `decode` method.")

    def open(self, transport: Transport, numel: int, segments: "Sequence[Segment]") -> "Channel":
        """Return a channel for one flat buffer, which holds `segments` with zeros between them."""
        feeds_back = self.error_feedback is not False
        return BlockChannel(Wire(self), transport, numel, segments, feeds_back, self._residual_decay())

    def applies_to(self, dtype: torch.dtype) -> bool:
        """Return whether values of `dtype` are compressed. Others travel as they are."""
        return dtype.is_floating_point

    def check(self) -> None:
        """Try the codec out, so that a mistake raises now and not in the first backward."""
        if type(self).open is Codec.open:
            if type(size := _values.count("block_size", self.block_size, 1)) is not type(self.block_size):
                self.block_size = size
            Wire(self)

    def _residual_decay(self) -> float:
        return 1.0

    def __repr__(self) -> str:
        """Show only plain, public settings, since the ranks compare this text."""
        plain = {k: v for k, v in vars(self).items() if isinstance(v, int | float | str) and k[0] != "_"}
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in plain.items())})"


class Segment(NamedTuple):
    """A tensor that lies in a flat buffer, row by row."""

    name: str
    offset: int
    shape: Sequence[int]

    @property
    def stop(self) -> int:
        return self.offset + math.prod(self.shape)

    def within(self, buffer: Tensor) -> Tensor:
        return buffer[self.offset : self.stop].view(tuple(self.shape))


class Channel(ABC):
    """A codec's lossy collectives on one flat buffer, and its residual. All ranks end with the same bits."""

    def __init__(
        self, transport: Transport, numel: int, segments: Sequence[Segment], error_feedback: bool
    ) -> None:
        self.transport = transport
        self.numel = numel
        self.segments = sorted((s for s in segments if s.stop > s.offset), key=lambda s: s.offset)
        self._is_single_rank = transport.world_size == 1  # Nothing travels then, so nothing is rounded.
        keeps_residual = error_feedback and not self._is_single_rank
        self._residual = transport.allocate(numel, torch.float32) if keeps_residual else None

    def all_reduce(self, buffer: Tensor, idle: Collection[str] = ()) -> Pending:
        """Replace `buffer` with its mean over the ranks.

        This rank holds back the residuals of the `idle` segments, whose results may be thrown away.
        """
        if self._is_single_rank:
            return self.transport.all_reduce(buffer)
        return self.transport.run(self._withholding(idle, self._all_reduce), self._bytes_sent(None), buffer)

    def reduce_scatter(
        self, buffer: Tensor, bounds: Bounds, out: Tensor, add: bool = False, idle: Collection[str] = ()
    ) -> Pending:
        """Write the mean of this rank's chunk to `out`, or add it. `buffer` is left undefined."""
        if self._is_single_rank:
            return self.transport.reduce_scatter(buffer, bounds, out, add)

        def job(buffer: Tensor, out: Tensor) -> None:
            self._reduce_scatter(buffer, bounds, out, add)
            if not add:
                self._clear_gaps(out, bounds[self.transport.rank])

        return self.transport.run(self._withholding(idle, job), self._bytes_sent(bounds), buffer, out)

    def forget(self, names: Collection[str]) -> None:
        """Drop the residuals of some segments."""
        for segment in self.segments:
            if self._residual is not None and segment.name in names:
                segment.within(self._residual).zero_()

    def state_dict(self) -> State:
        """Return this rank's state by segment name, as views. Wait for what is in flight first."""
        if self._residual is None:
            return {}
        return {segment.name: {"residual": segment.within(self._residual)} for segment in self.segments}

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Mapping[str, Tensor]]) -> None:
        """Load what fits. A segment that `state` lacks, or has in another shape, stays as it is."""
        for name, tensors in self.state_dict().items():
            for key, tensor in tensors.items():
                saved = state.get(name, {}).get(key)
                if saved is not None and saved.shape == tensor.shape:
                    tensor.copy_(saved)

    def _withholding(self, idle: Collection[str], job: Callable[..., None]) -> Callable[..., None]:
        if self._residual is None or not idle:
            return job
        residuals = [segment.within(self._residual) for segment in self.segments if segment.name in idle]

        def withholding(*buffers: Tensor) -> None:
            held = [residual.clone() for residual in residuals]
            for residual in residuals:
                residual.zero_()
            job(*buffers)
            for residual, values in zip(residuals, held, strict=True):
                residual.add_(values)

        return withholding

    def _clear_gaps(self, chunk: Tensor, start: int) -> None:
        ends = [0, *(segment.stop for segment in self.segments)]
        starts = [*(segment.offset for segment in self.segments), self.numel]
        gaps = [
            chunk[max(low - start, 0) : high - start]
            for low, high in zip(ends, starts, strict=True)
            if max(low, start) < min(high, start + len(chunk))
        ]
        if gaps:
            torch._foreach_zero_(gaps)

    @abstractmethod
    def _bytes_sent(self, bounds: Bounds | None) -> int:
        """Return what this rank sends in a reduce-scatter with `bounds`, or with None in an all-reduce."""

    @abstractmethod
    def _all_reduce(self, buffer: Tensor) -> None: ...

    @abstractmethod
    def _reduce_scatter(self, buffer: Tensor, bounds: Bounds, out: Tensor, add: bool) -> None: ...


def piece_numel(device: torch.device) -> int:
    """Return how many elements to work on at a time: what fits a CPU's cache, or keeps a GPU busy."""
    return 2**18 if device.type == "cpu" else 2**23


def stripe_numel(device: torch.device) -> int:
    """Return how many elements to send at a time. On a CPU, an exchange costs as much as encoding a piece."""
    return 2**20 if device.type == "cpu" else piece_numel(device)


def forget_nonfinite(residual: Tensor) -> Tensor:
    """Zero inf and NaN. An overflow shows in the result, whose step is skipped, and must not return later."""
    return residual.nan_to_num_(0.0, 0.0, 0.0)


class Wire:
    """Turns a codec's output into bytes. A trial tells it the size of a block, which receivers must know."""

    def __init__(self, codec: Codec) -> None:
        self.block_size = codec.block_size
        self._codec = codec
        name = type(codec).__name__
        trial = torch.linspace(-1, 1, 3 * self.block_size, dtype=torch.float32, device="cpu")
        trial = trial.view(3, self.block_size)
        with torch.random.fork_rng(devices=[]):
            parts = self._parts(blocks := trial.clone())
        if not all(isinstance(part, Tensor) and part.shape[:1] == (len(trial),) for part in parts):
            raise ValueError(f"`{name}.encode` must return tensors that have one row for each block.")
        if not torch.equal(blocks, trial):
            raise ValueError(f"`{name}.encode` must not change its input.")
        self._formats = [(part.dtype, part.shape[1:]) for part in parts]
        self.row_bytes = [part.nbytes // len(trial) for part in parts]
        decoded = codec.decode(*(parts if codec.keeps_nonfinite else parts[:-1]))
        if not isinstance(decoded, Tensor) or decoded.shape != trial.shape:
            raise ValueError(f"`{name}.decode` must return a tensor of shape (blocks, {self.block_size}).")

    def empty(self, rows: int, device: torch.device) -> Message:
        return [torch.empty(rows, size, dtype=torch.uint8, device=device) for size in self.row_bytes]

    def encode(self, blocks: Tensor, out: Message) -> None:
        parts = self._parts(blocks)
        found = [(part.dtype, part.shape) for part in parts]
        if found != [(dtype, (blocks.shape[0], *shape)) for dtype, shape in self._formats]:
            raise RuntimeError(
                f"`{type(self._codec).__name__}.encode` returned {found} for {len(blocks)} blocks. Each "
                "tensor needs one row a block, with a dtype and shape that do not depend on the values."
            )
        for raw, part in zip(out, parts, strict=True):
            raw.view(-1).copy_(part.contiguous().view(-1).view(torch.uint8))

    def decode(self, message: Message) -> Tensor:
        parts = [
            raw.view(-1).view(dtype).view(-1, *shape)
            for raw, (dtype, shape) in zip(message, self._formats, strict=True)
        ]
        if self._codec.keeps_nonfinite:
            return self._codec.decode(*parts).float()
        *parts, finite = parts
        return self._codec.decode(*parts).float() + torch.where(finite, 0.0, torch.nan)

    def _parts(self, blocks: Tensor) -> list[Tensor]:
        encoded = self._codec.encode(blocks)
        parts = list(encoded) if isinstance(encoded, tuple | list) else [encoded]
        if not self._codec.keeps_nonfinite:
            parts.append(blocks.abs().amax(1, keepdim=True).isfinite())
        return parts


class Blocks:
    """Ranges of a buffer as the rows of a matrix. Each range starts a row, and zeros fill its last."""

    def __init__(self, ranges: Iterable[range], block_size: int) -> None:
        self.ranges = list(ranges)
        self._block_size = block_size
        *self._starts, numel = accumulate((_rows(r, block_size) * block_size for r in self.ranges), initial=0)
        self.rows = numel // block_size
        self._is_plain = len(self.ranges) == 1 and len(self.ranges[0]) == numel
        self._pieces: dict[int, list[tuple[slice, Blocks]]] = {}

    def pieces(self, rows: int) -> "list[tuple[slice, Blocks]]":
        """Cut them into pieces of at most `rows` rows, and say which rows each has."""
        if rows not in self._pieces:
            self._pieces[rows] = [
                (slice(number * rows, (number + 1) * rows), Blocks(ranges, self._block_size))
                for number, ranges in enumerate(_pieces(self.ranges, rows, self._block_size))
            ]
        return self._pieces[rows]

    def read(self, buffer: Tensor, residual: Tensor | None = None, decay: float = 1.0) -> Tensor:
        """Return the blocks of `buffer + decay * residual` in fp32, in place in the last if possible."""
        if not self._is_plain:
            flat = buffer.new_zeros(self.rows * self._block_size, dtype=torch.float32)
            torch._foreach_copy_(parts := self._parts(flat), self._within(buffer))
            if residual is not None:
                torch._foreach_add_(parts, self._within(residual), alpha=decay)
        elif residual is None:
            flat = self._within(buffer)[0].float()
        else:
            (flat,) = self._within(residual)
            torch.add(self._within(buffer)[0], flat, alpha=decay, out=flat)
        return flat.view(self.rows, self._block_size)

    def write(self, blocks: Tensor, buffer: Tensor, start: int = 0, add: bool = False) -> None:
        """Copy or add `blocks` into `buffer`, which may be only the chunk that begins at `start`."""
        targets, flat = self._within(buffer, start), blocks.reshape(-1)
        if self._is_plain:  # `copy_` does nothing if `blocks` is the view that `read` returned.
            (targets[0].add_ if add else targets[0].copy_)(flat)
        else:
            (torch._foreach_add_ if add else torch._foreach_copy_)(targets, self._parts(flat))

    def add(self, blocks: Tensor, others: Tensor) -> None:
        """Add `others` to `blocks`, but leave the padding at zero."""
        if self._is_plain:
            blocks.add_(others)
        else:
            torch._foreach_add_(self._parts(blocks.view(-1)), self._parts(others.reshape(-1)))

    def clear(self, buffer: Tensor) -> None:
        torch._foreach_zero_(self._within(buffer))

    def _within(self, buffer: Tensor, start: int = 0) -> list[Tensor]:
        return [buffer[r.start - start : r.stop - start] for r in self.ranges]

    def _parts(self, flat: Tensor) -> list[Tensor]:
        return [flat[start : start + len(r)] for start, r in zip(self._starts, self.ranges, strict=True)]


class Stripe(NamedTuple):
    """One part of every rank's chunk. A collective works through its buffer stripe by stripe."""

    own: Blocks
    others: Blocks
    """The other ranks' parts, in the order of the ranks."""
    rows: list[int]
    """How many rows of `others` belong to each rank."""


def plan_stripes(
    segments: Sequence[Segment], bounds: Bounds, rank: int, block_size: int, numel: int
) -> list[Stripe]:
    """Cut the chunks into stripes, equally many on all ranks, that each send about `numel` elements."""
    rows = max(1, numel // block_size // max(len(bounds) - 2, 1))
    chunks = (_ranges(segments, start, stop, block_size) for start, stop in pairwise(bounds))
    stripes = []
    for pieces in zip_longest(*(_pieces(chunk, rows, block_size) for chunk in chunks), fillvalue=()):
        others = [() if peer == rank else piece for peer, piece in enumerate(pieces)]
        counts = [sum(_rows(r, block_size) for r in piece) for piece in others]
        joined = Blocks((r for piece in others for r in piece), block_size)
        stripes.append(Stripe(Blocks(pieces[rank], block_size), joined, counts))
    return stripes


def even_block_bounds(segments: Sequence[Segment], numel: int, world_size: int, block_size: int) -> Bounds:
    """Return the bounds of chunks that have nearly equal numbers of blocks."""
    starts = [range(segment.offset, segment.stop, block_size) for segment in segments]
    total = sum(map(len, starts))
    bounds, passed = [0], 0
    for blocks in starts:
        while len(bounds) < world_size and (cut := total * len(bounds) // world_size - passed) < len(blocks):
            bounds.append(blocks[cut])
        passed += len(blocks)
    return bounds + [numel] * (world_size + 1 - len(bounds))


def _ranges(segments: Sequence[Segment], start: int, stop: int, block_size: int) -> list[range]:
    """Return the segments' ranges within a chunk. Ranges that touch at the end of a block are joined."""
    ranges: list[range] = []
    for segment in segments:
        if part := range(max(segment.offset, start), min(segment.stop, stop)):
            if ranges and ranges[-1].stop == part.start and len(ranges[-1]) % block_size == 0:
                part = range(ranges.pop().start, part.stop)
            ranges.append(part)
    return ranges


def _pieces(ranges: list[range], rows: int, block_size: int) -> Iterator[Sequence[range]]:
    piece: list[range] = []
    free_rows = rows
    for rest in ranges:
        while rest:
            piece.append(rest[: free_rows * block_size])
            rest, free_rows = rest[free_rows * block_size :], free_rows - _rows(piece[-1], block_size)
            if not free_rows:
                yield piece
                piece, free_rows = [], rows
    if piece:
        yield piece


def _rows(elements: range, block_size: int) -> int:
    return -(-len(elements) // block_size)


class BlockChannel(Channel):
    """The channel of codecs that encode block by block. Encoded values are never summed.

    In the first phase, a reduce-scatter, each rank sends every other the encoded chunk that the other owns.
    The owner adds them in fp32 to its own, which was not rounded. An all-reduce has a second phase, in which
    the owner encodes the mean and sends it to all. That phase's error becomes the residual of the owner's
    chunk, where the first has left none. See Note [Residuals].

    A stripe is sent at once, but worked on in pieces, each of which stays in cache for all its passes.
    """

    def __init__(
        self,
        wire: Wire,
        transport: Transport,
        numel: int,
        segments: Sequence[Segment],
        error_feedback: bool,
        decay: float = 1.0,
    ) -> None:
        super().__init__(transport, numel, segments, error_feedback)
        self._wire = wire
        self._decay = decay
        self._stripe_numel = stripe_numel(transport.device)
        self._piece_rows = max(1, piece_numel(transport.device) // wire.block_size)
        self._plans: dict[tuple[int, ...], list[Stripe]] = {}

    def all_gather(self, buffer: Tensor, bounds: Bounds, fill: Callable[[Tensor], object]) -> Pending:
        """Have `fill` write this rank's chunk, which stays exact, and receive the others' rounded."""
        stripes, rank = self._stripes(bounds), self.transport.rank

        def gather(stripe: Stripe, buffer: Tensor) -> Iterator[None]:
            receive = self._share(stripe, self._encode(stripe.own, buffer, None))
            yield
            self._decode(receive(), stripe.others, buffer)

        def job(buffer: Tensor) -> None:
            fill(buffer[bounds[rank] : bounds[rank + 1]])
            self._pipeline([gather(stripe, buffer) for stripe in stripes], phases=1)

        return self.transport.run(job, self._second_phase_bytes(stripes), buffer)

    @override
    def _bytes_sent(self, bounds: Bounds | None) -> int:
        stripes = self._stripes(bounds or self._even_bounds)
        first_phase = sum(stripe.others.rows for stripe in stripes) * sum(self._wire.row_bytes)
        return first_phase if bounds else first_phase + self._second_phase_bytes(stripes)

    def _second_phase_bytes(self, stripes: list[Stripe]) -> int:
        rows = sum(stripe.own.rows for stripe in stripes)
        return rows * sum(self._wire.row_bytes) * (self.transport.world_size - 1)

    @override
    def _all_reduce(self, buffer: Tensor) -> None:
        def reduce(stripe: Stripe) -> Iterator[None]:
            receive = self._contribute(stripe, buffer)
            yield
            receive = self._publish(stripe, receive(), buffer)
            yield
            self._decode(receive(), stripe.others, buffer)

        self._pipeline([reduce(stripe) for stripe in self._stripes(self._even_bounds)], phases=2)

    @override
    def _reduce_scatter(self, buffer: Tensor, bounds: Bounds, out: Tensor, add: bool) -> None:
        def reduce(stripe: Stripe) -> Iterator[None]:
            receive = self._contribute(stripe, buffer)
            yield
            for _, piece, mean in self._means(stripe.own, buffer, receive()):
                piece.write(mean, out, bounds[self.transport.rank], add)
                if self._residual is not None:
                    piece.clear(self._residual)

        self._pipeline([reduce(stripe) for stripe in self._stripes(bounds)], phases=1)

    def _contribute(self, stripe: Stripe, buffer: Tensor) -> Receive:
        """Send the others their parts of `buffer`, and receive theirs of this rank's."""
        message = self._encode(stripe.others, buffer, self._residual)
        outgoing = [
            part.view(-1).split([rows * size for rows in stripe.rows])
            for part, size in zip(message, self._wire.row_bytes, strict=True)
        ]
        return self._exchange(outgoing, self._from_peers(stripe.own.rows))

    def _publish(self, stripe: Stripe, received: Message, buffer: Tensor) -> Receive:
        """Send all others the mean of this rank's part, and keep it as they will see it."""
        message = self._wire.empty(stripe.own.rows, buffer.device)
        for rows, piece, mean in self._means(stripe.own, buffer, received):
            self._wire.encode(mean, encoded := [part[rows] for part in message])
            rounded = self._wire.decode(encoded)
            if self._residual is not None:
                error = mean.sub_(rounded).mul_(self.transport.world_size)
                piece.write(forget_nonfinite(error), self._residual)
            piece.write(rounded, buffer)
        return self._share(stripe, message)

    def _share(self, stripe: Stripe, message: Message) -> Receive:
        """Send all others this rank's part, and receive theirs."""
        flat = [(part.view(-1), part.view(-1)[:0]) for part in message]
        outgoing = [[part if peer else nothing for peer in self._from_peers(1)] for part, nothing in flat]
        return self._exchange(outgoing, stripe.rows)

    def _encode(self, blocks: Blocks, buffer: Tensor, residual: Tensor | None) -> Message:
        message = self._wire.empty(blocks.rows, buffer.device)
        for rows, piece in blocks.pieces(self._piece_rows):
            values = piece.read(buffer, residual, self._decay)
            self._wire.encode(values, encoded := [part[rows] for part in message])
            if residual is not None:
                piece.write(forget_nonfinite(values.sub_(self._wire.decode(encoded))), residual)
        return message

    def _decode(self, message: Message, blocks: Blocks, buffer: Tensor) -> None:
        for rows, piece in blocks.pieces(self._piece_rows):
            piece.write(self._wire.decode([part[rows] for part in message]), buffer)

    def _means(
        self, own: Blocks, buffer: Tensor, received: Message
    ) -> Iterator[tuple[slice, Blocks, Tensor]]:
        """For each piece of this rank's part, yield its rows, its blocks and their mean over the ranks."""
        peers = self.transport.world_size - 1
        by_peer = [part.view(peers, own.rows, part.shape[1]) for part in received]
        for rows, piece in own.pieces(max(1, self._piece_rows // peers)):
            others = self._wire.decode([part[:, rows].contiguous() for part in by_peer])
            if peers > 1:
                others = others.reshape(peers, piece.rows, self._wire.block_size).sum(0)
            total = piece.read(buffer, self._residual, self._decay)
            piece.add(total, others)
            yield rows, piece, total.mul_(1 / self.transport.world_size)

    def _exchange(self, outgoing: Sequence[Sequence[Tensor]], rows: list[int]) -> Receive:
        incoming = self._wire.empty(sum(rows), self.transport.device)
        waits = [
            self.transport.exchange(by_rank, part.view(-1), [count * size for count in rows])
            for by_rank, part, size in zip(outgoing, incoming, self._wire.row_bytes, strict=True)
        ]

        def receive(_keep: object = outgoing) -> Message:
            for wait in waits:
                wait()
            return incoming

        return receive

    def _pipeline(self, stripes: list[Iterator[None]], phases: int) -> None:
        """Run stripes that yield after starting each phase, so that later ones start while others wait."""
        stripe_bytes = max(1, self._stripe_numel // self._wire.block_size) * sum(self._wire.row_bytes)
        lag = max(1, min(len(stripes), _BYTES_IN_FLIGHT // stripe_bytes))
        for tick in range(len(stripes) + phases * lag):
            for position in range(tick, tick - phases * lag - 1, -lag):
                if 0 <= position < len(stripes):
                    next(stripes[position], None)

    def _stripes(self, bounds: Bounds) -> list[Stripe]:
        if (key := tuple(bounds)) not in self._plans:
            rank, block_size = self.transport.rank, self._wire.block_size
            self._plans[key] = plan_stripes(self.segments, bounds, rank, block_size, self._stripe_numel)
        return self._plans[key]

    def _from_peers(self, count: int) -> list[int]:
        return [0 if rank == self.transport.rank else count for rank in range(self.transport.world_size)]

    @cached_property
    def _even_bounds(self) -> Bounds:
        return even_block_bounds(self.segments, self.numel, self.transport.world_size, self._wire.block_size)
