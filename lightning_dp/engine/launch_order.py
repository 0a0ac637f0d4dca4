"""Keep a backward's reductions in one order with users' collectives. See Note [Launch order].

When a bucket is ready depends on a rank's graph, so ranks could launch it on different sides of such a call.
"""

import math

from lightning_dp.comm.control import ControlPlane
from lightning_dp.comm.errors import RanksDisagreeError
from lightning_dp.comm.users_calls import is_nccl


class LaunchOrder:
    def __init__(self, control: ControlPlane, holds_at_first: bool) -> None:
        """Holding back the first backward's reductions is safest, but takes room for all gradients."""
        self._control = control
        self._matters = control.world_size > 1 and is_nccl(control.device_group)
        self._most: float = math.inf if holds_at_first and self._matters else 0
        """The number of users' collectives in the backward that had most."""
        self._at_start = 0
        self._positions: list[int] = []

    def begin_round(self) -> None:
        self._at_start, self._positions = self._control.count_launches(), []

    def is_holding(self) -> bool:
        """Whether more of users' collectives may follow in this backward."""
        return bool(self._most) and self._position() < self._most

    def note_launch(self) -> None:
        if self._matters:
            self._positions.append(self._position())

    def summary(self) -> tuple[int, int]:
        """For `require_agreement`, which takes their maxima over the ranks."""
        digest = hash(tuple(self._positions))
        return digest, ~digest

    def require_agreement(self, highest: int, inverse_of_lowest: int) -> None:
        self._most = max(self._position(), 0 if self._most == math.inf else self._most)
        if highest != ~inverse_of_lowest:
            raise RanksDisagreeError(
                "This backward has collectives of your own, and gradients that came in different orders on "
                "different ranks, so NCCL got the reductions in different places and may hang. Use the same "
                "parameters on all ranks, or `strategy='ldp_ddp'` or ZeRO-1 with `overlap=False`."
            )

    def _position(self) -> int:
        return self._control.count_launches() - self._at_start
