"""Collectives for codecs that encode block by block.

Encoded values are never summed. Each rank sends every other the encoded chunk that the other owns. The
owner adds them in fp32 to its own, which has not been rounded; that is a reduce-scatter. For an
all-reduce it encodes the mean and sends it to all. The error of that second leg becomes the residual of
its own chunk, where the first leg has left none. See Note [Residuals].
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor
from typing_extensions import override

from lightning_dp.comm.bounds import Bounds
from lightning_dp.comm.codecs.blocks import Blocks, Turn, even_bounds, plan_turns
from lightning_dp.comm.codecs.channel import Channel, Segment, forget_nonfinite, piece_numel
from lightning_dp.comm.codecs.wire import Wire
from lightning_dp.comm.transport import Pending, Transport

# A leg has about this much on its way before it waits, which hides the latency of a long link.
_BYTES_IN_FLIGHT = 4 * 2**20

Message = list[Tensor]
Arrival = Callable[[], Tensor]
"""Waits for the other ranks' messages, and decodes them."""


class BlockChannel(Channel):
    def __init__(
        self, wire: Wire, transport: Transport, numel: int, segments: Sequence[Segment], error_feedback: bool
    ) -> None:
        super().__init__(transport, numel, segments, error_feedback)
        self._wire = wire
        self._piece_numel = piece_numel(transport.device)
        self._plans: dict[tuple[int, ...], list[Turn]] = {}

    def all_gather(self, buffer: Tensor, bounds: Bounds, fill: Callable[[Tensor], object]) -> Pending:
        """Have `fill` write this rank's chunk, which stays exact, and receive the others' rounded."""
        turns, rank = self._turns(bounds), self.transport.rank

        def gather(turn: Turn, buffer: Tensor) -> Iterator[None]:
            arrival = self._share(turn, self._wire.encode(turn.own.read(buffer)))
            yield
            turn.others.write(arrival(), buffer)

        def job(buffer: Tensor) -> None:
            fill(buffer[bounds[rank] : bounds[rank + 1]])
            self._pipeline([gather(turn, buffer) for turn in turns], legs=1)

        return self.transport.run(job, self._second_leg_bytes(turns), buffer)

    @override
    def _bytes_sent(self, bounds: Bounds | None) -> int:
        turns = self._turns(bounds or self._even_bounds)
        first_leg = sum(turn.others.rows for turn in turns) * sum(self._wire.row_bytes)
        return first_leg if bounds else first_leg + self._second_leg_bytes(turns)

    def _second_leg_bytes(self, turns: list[Turn]) -> int:
        rows = sum(turn.own.rows for turn in turns)
        return rows * sum(self._wire.row_bytes) * (self.transport.world_size - 1)

    @override
    def _all_reduce(self, buffer: Tensor) -> None:
        def reduce(turn: Turn) -> Iterator[None]:
            arrival = self._contribute(turn, buffer)
            yield
            arrival = self._publish(turn, self._mean(turn.own, buffer, arrival()), buffer)
            yield
            turn.others.write(arrival(), buffer)

        self._pipeline([reduce(turn) for turn in self._turns(self._even_bounds)], legs=2)

    @override
    def _reduce_scatter(self, buffer: Tensor, bounds: Bounds, out: Tensor, add: bool) -> None:
        def reduce(turn: Turn) -> Iterator[None]:
            arrival = self._contribute(turn, buffer)
            yield
            turn.own.write(self._mean(turn.own, buffer, arrival()), out, bounds[self.transport.rank], add)
            if self._residual is not None:
                turn.own.clear(self._residual)

        self._pipeline([reduce(turn) for turn in self._turns(bounds)], legs=1)

    def _contribute(self, turn: Turn, buffer: Tensor) -> Arrival:
        """Send the others their pieces of `buffer`, and receive theirs of this rank's."""
        values = turn.others.read(buffer, self._residual)
        message = self._wire.encode(values)
        outgoing = [
            part.split([rows * size for rows in turn.rows])
            for part, size in zip(message, self._wire.row_bytes, strict=True)
        ]
        arrival = self._exchange(outgoing, self._from_peers(turn.own.rows))
        if self._residual is not None:
            turn.others.write(forget_nonfinite(values - self._wire.decode(message)), self._residual)
        return arrival

    def _publish(self, turn: Turn, mean: Tensor, buffer: Tensor) -> Arrival:
        """Send all others the mean of this rank's piece, and keep it as they will see it."""
        message = self._wire.encode(mean)
        arrival = self._share(turn, message)
        rounded = self._wire.decode(message)
        if self._residual is not None:
            error = (mean - rounded).mul_(self.transport.world_size)
            turn.own.write(forget_nonfinite(error), self._residual)
        turn.own.write(rounded, buffer)
        return arrival

    def _share(self, turn: Turn, message: Message) -> Arrival:
        """Send all others this rank's piece, and receive theirs."""
        outgoing = [[part if peer else part[:0] for peer in self._from_peers(1)] for part in message]
        return self._exchange(outgoing, turn.rows)

    def _mean(self, own: Blocks, buffer: Tensor, others: Tensor) -> Tensor:
        world_size = self.transport.world_size
        if world_size > 2:
            others = others.reshape(world_size - 1, own.rows, self._wire.block_size).sum(0)
        total = own.read(buffer, self._residual)
        own.add(total, others)
        return total.mul_(1 / world_size)

    def _exchange(self, outgoing: Sequence[Sequence[Tensor]], rows: list[int]) -> Arrival:
        incoming, waits = [], []
        for by_rank, size in zip(outgoing, self._wire.row_bytes, strict=True):
            incoming.append(torch.empty(sum(rows) * size, dtype=torch.uint8, device=self.transport.device))
            waits.append(self.transport.exchange(by_rank, incoming[-1], [count * size for count in rows]))

        def arrival(_keep: object = outgoing) -> Tensor:
            for wait in waits:
                wait()
            return self._wire.decode(incoming)

        return arrival

    def _pipeline(self, turns: list[Iterator[None]], legs: int) -> None:
        """Run turns that pause after starting each leg, so that later ones start while earlier ones wait."""
        turn_bytes = max(1, self._piece_numel // self._wire.block_size) * sum(self._wire.row_bytes)
        lag = max(1, min(len(turns), _BYTES_IN_FLIGHT // turn_bytes))
        for time in range(len(turns) + legs * lag):
            for position in range(time, time - legs * lag - 1, -lag):
                if 0 <= position < len(turns):
                    next(turns[position], None)

    def _turns(self, bounds: Bounds) -> list[Turn]:
        if (key := tuple(bounds)) not in self._plans:
            rank, block_size = self.transport.rank, self._wire.block_size
            self._plans[key] = plan_turns(self.segments, bounds, rank, block_size, self._piece_numel)
        return self._plans[key]

    def _from_peers(self, count: int) -> list[int]:
        return [0 if rank == self.transport.rank else count for rank in range(self.transport.world_size)]

    @cached_property
    def _even_bounds(self) -> Bounds:
        return even_bounds(self.segments, self.numel, self.transport.world_size, self._wire.block_size)
