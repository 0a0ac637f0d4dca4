"""The rules for versions, under any order in which the ranks finish, and the parts around them."""

import math
from types import SimpleNamespace

import pytest
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_dp.async_dp import sequencer
from lightning_dp.async_dp.sequencer import GradientReport, Ledger, SharedData, StalenessRules
from lightning_dp.async_dp.worker import JsonConnection
from tests.support.ranks import run_ranks


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(
    st.integers(2, 6),
    st.sampled_from([1, 2, 4, 10**9]),
    st.integers(0, 2),
    st.integers(1, 12),
    st.randoms(use_true_random=True),
)
def test_every_portion_enters_once_within_the_bound(world_size, staleness, backups, length, random):
    rules = StalenessRules(world_size, staleness, min(backups, world_size - 1))
    total = world_size * length
    steps = math.ceil(total / rules.quorum)
    ledger = Ledger(rules, SharedData(range(total), world_size, from_the_start=True), steps, total)
    tickets, updates, orders = {}, [], [iter(range(rank, total, world_size)) for rank in range(world_size)]

    def notify(rank, kind, content):
        if kind == "ticket":
            orders[rank] = orders[rank] if content.run is None else iter(content.run)
            assert content.portion == next(orders[rank])
            tickets[rank] = content
        elif kind == "update":
            updates.append(content)

    ledger.notify = notify
    ledger.advance()
    speeds = [random.choice([1, 3, 100]) for _ in range(world_size)]
    for _ in range(100 * total):
        if len(updates) == steps:
            break
        (rank,) = random.choices(list(tickets), [speeds[rank] for rank in tickets])
        base = tickets.pop(rank).base
        ledger.submit(rank, GradientReport(base, random.randint(base, len(updates)), 1, True, {}))

    assert sorted(portion for update in updates for portion in update.portions) == list(range(total))
    assert [update.is_last for update in updates] == [False] * (steps - 1) + [True]
    assert max(age for update in updates for age in update.staleness) <= rules.window
    assert all(len(update.portions) <= rules.quorum for update in updates)
    assert rules.backup_workers or not any(update.dropped for update in updates)


def test_a_rank_waits_only_for_an_update_that_is_about_to_arrive(monkeypatch):
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(sequencer, "time", clock)
    forecast, allowance = sequencer.ArrivalEstimator(), sequencer.WaitBudget()
    for clock.now, rank in [(0, 0), (0.1, 1), (0.1, 2), (1, 0), (1.1, 1), (2, 0), (2.1, 1), (2.9, 2)]:
        forecast.note_gradient(rank)
    clock.now = 2
    allowance.start_gradient()
    clock.now = 3
    allowance.end_gradient()

    waits = [forecast.seconds_until(count, [1, 2, 3]) for count in (1, 2, 3)]
    assert waits == pytest.approx([0.1, 2.7, math.inf])
    for allowance.until_closed, expected in zip(waits, (True, False, False), strict=True):
        assert allowance.covers(is_closed=False) == expected
    assert allowance.covers(is_closed=True)
    allowance.note_reduction(1)
    assert not allowance.covers(is_closed=True)


def test_a_line_carries_messages_of_any_length():
    messages = ["a\nb", list(range(20_000)), "x" * (2**14 - 2), "x" * (2**14 - 3), None]

    def talk():
        line = JsonConnection(dist.group.WORLD, 1 - dist.get_rank())
        if dist.get_rank():
            return [line.receive() for _ in messages]
        for message in messages:
            line.send(message)
        return line.flush()

    assert run_ranks(2, talk)[1] == messages
