"""Keep the ranks' collectives in step, which `fully_shard` leaves to chance.

Blocks have equal sizes, so ranks that gather different ones would mix their weights without an error.
"""

from collections.abc import Callable, Sequence

from lightning_dp.comm.control import ControlPlane, Intent, RanksDisagreeError, Request


class Agreement:
    """Units go by number. See Note [Meetings]: a gather is a service, a reduction needs unanimity."""

    def __init__(self, control: ControlPlane, names: Sequence[str], serve: Callable[[int], None]) -> None:
        self._control = control
        self._names = names
        self._serve = serve
        control.services[Intent.GATHER_WEIGHTS] = lambda requests: serve(_most_urgent(requests))

    def before_gather(self, unit: int) -> None:
        """Return once all ranks will gather `unit`, having helped with what others wanted first."""
        while (chosen := _most_urgent(self._control.meet(Intent.GATHER_WEIGHTS, unit))) != unit:
            self._serve(chosen)

    def before_reduction(self, unit: int, used: list[bool]) -> list[bool]:
        """Which of the unit's parameters have a gradient on any rank."""
        try:
            requests = self._control.meet(Intent.REDUCE_GRADIENTS, unit, hash(tuple(used)))
        except RanksDisagreeError as error:
            raise self.different_blocks(unit) from error
        if len({request.detail for request in requests}) == 1:
            return used
        return list(map(bool, self._control.maximum(used)))

    def different_blocks(self, unit: int) -> RanksDisagreeError:
        return RanksDisagreeError(
            f"Only some ranks are reducing the gradients of {self._names[unit]}. `fully_shard` needs all "
            "ranks to train the same blocks in the same order, on equally many batches. Use "
            "`strategy='ldp_zero3'`, or an `auto_wrap_policy` whose blocks contain the branches."
        )


def _most_urgent(requests: list[Request]) -> int:
    return min(request.subject for request in requests)
