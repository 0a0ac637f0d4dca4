"""After the last merge: the record no longer changes, so each replica decides from the beats alone."""

import time
from collections.abc import Iterator
from dataclasses import replace

from lightning_dp.replicas.elastic.keeper import Keeper
from lightning_dp.replicas.elastic.ledger import slot_of


def await_writer(keeper: Keeper) -> bool:
    """Until it has saved. True if it is lost before that, and this replica is the next in line."""
    roll, is_lost = keeper.roll, False
    for _ in _polls(keeper):
        writer, *others = keeper.record.members
        if writer == keeper.token:
            return is_lost
        is_alive = roll.is_alive(writer)  # first, since it leaves once it has saved
        beats = (beat for beat in roll.beats.values() if slot_of(beat.token) == slot_of(writer))
        if any(beat.fit > keeper.beat.fit or (beat.token == writer and beat.has_saved) for beat in beats):
            break
        if not is_alive:
            keeper.record, is_lost = replace(keeper.record, members=others), True
    return False


def await_others(keeper: Keeper) -> None:
    """Until they know the outcome, since this replica's process may hold the store."""
    keeper.beat.has_saved, record = True, keeper.record
    for _ in _polls(keeper):
        others = (beat for token, beat in keeper.roll.living().items() if token in record.members)
        if all(beat.commits >= record.commits or beat.token == keeper.token for beat in others):
            return


def _polls(keeper: Keeper) -> Iterator[None]:
    deadline = time.monotonic() + keeper.terms.timeout
    while time.monotonic() < deadline and keeper.reaches_store:
        yield
        time.sleep(0.01)
