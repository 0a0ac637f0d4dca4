"""The one place that wraps Lightning's methods."""

import itertools
from contextlib import ExitStack
from functools import partial, wraps

import pytest
from lightning.pytorch import Callback

from lightning_dp._compat.patches import override_on, patch
from lightning_dp.loop import hooks

HOOK = "on_train_batch_end"
PARTICIPANTS = hooks.ORDER[f"Callback.{HOOK}"].split()[-3:]


class Recording(Callback):
    def on_train_batch_end(self, calls):
        return [*calls, "lightning"]


def record(name, proceed, calls):
    return proceed([*calls, name])


@pytest.mark.parametrize("order", list(itertools.permutations(PARTICIPANTS)))
def test_participants_run_in_the_order_of_the_table_however_they_come_and_go(order):
    callback, undos = Recording(), {name: ExitStack() for name in order}
    for name in order:
        hooks.wrap(callback, HOOK, name, partial(record, name), undos[name])
    remaining = list(PARTICIPANTS)
    for name in order:
        assert callback.on_train_batch_end([]) == [*remaining, "lightning"]
        undos[name].close()
        remaining.remove(name)
    assert vars(callback) == {}


def test_a_replacement_hides_only_the_inner_participants():
    callback, (outer, middle, inner) = Recording(), PARTICIPANTS
    with ExitStack() as undo:
        hooks.replace(callback, HOOK, middle, lambda calls: [*calls, middle], undo)
        for name in (inner, outer):
            hooks.wrap(callback, HOOK, name, partial(record, name), undo)
        assert callback.on_train_batch_end([]) == [outer, middle]
        assert hooks.unwrapped(callback, HOOK)([]) == ["lightning"]


def test_a_wrapper_of_the_user_survives_a_later_participant():
    callback, (outer, _, inner) = Recording(), PARTICIPANTS
    with ExitStack() as undo:
        hooks.wrap(callback, HOOK, inner, partial(record, inner), undo)
        ours = callback.on_train_batch_end
        callback.on_train_batch_end = wraps(ours)(lambda calls: ours([*calls, "user"]))
        with ExitStack() as meanwhile:
            hooks.wrap(callback, HOOK, outer, partial(record, outer), meanwhile)
            assert callback.on_train_batch_end([]) == [outer, "user", inner, "lightning"]
        assert callback.on_train_batch_end([]) == ["user", inner, "lightning"]


def test_a_participant_needs_a_place_in_the_table():
    with pytest.raises(LookupError, match="no place for 'signals'"):
        hooks.wrap(Recording(), HOOK, "signals", print, ExitStack())


def test_a_missing_target_raises():
    class ProcessGroup:
        pass

    for change in (
        partial(hooks.wrap, Recording(), "renamed", "signals", print),
        partial(override_on, Recording(), "renamed", 1),
        partial(patch, ProcessGroup, "renamed", print),
    ):
        with pytest.raises(RuntimeError, match=r"needs `\w+\.renamed`, which the installed version"):
            change(ExitStack())
