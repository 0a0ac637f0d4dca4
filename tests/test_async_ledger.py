"""The rules for versions, under any order in which the ranks finish."""

import math

from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_dp.replicas.versions.ledger import Ledger, Report, Rules
from lightning_dp.replicas.versions.supply import SharedData


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(
    st.integers(2, 6),
    st.sampled_from([1, 2, 4, 10**9]),
    st.integers(0, 2),
    st.integers(1, 12),
    st.randoms(use_true_random=True),
)
def test_every_portion_enters_once_within_the_bound(world_size, staleness, backups, length, random):
    rules = Rules(world_size, staleness, min(backups, world_size - 1))
    total = world_size * length
    steps = math.ceil(total / rules.quorum)
    ledger = Ledger(rules, SharedData(range(total), world_size, from_the_start=True), steps, total)
    tickets, updates, orders = {}, [], [iter(range(rank, total, world_size)) for rank in range(world_size)]

    def tell(rank, kind, content):
        if kind == "ticket":
            orders[rank] = orders[rank] if content.run is None else iter(content.run)
            assert content.portion == next(orders[rank])
            tickets[rank] = content
        elif kind == "update":
            updates.append(content)

    ledger.tell = tell
    ledger.advance()
    speeds = [random.choice([1, 3, 100]) for _ in range(world_size)]
    for _ in range(100 * total):
        if len(updates) == steps:
            break
        (rank,) = random.choices(list(tickets), [speeds[rank] for rank in tickets])
        base = tickets.pop(rank).base
        ledger.hand_in(rank, Report(base, random.randint(base, len(updates)), 1, True, {}))

    assert sorted(portion for update in updates for portion in update.portions) == list(range(total))
    assert [update.is_last for update in updates] == [False] * (steps - 1) + [True]
    assert max(age for update in updates for age in update.staleness) <= rules.window
    assert all(len(update.portions) <= rules.quorum for update in updates)
    assert rules.backup_workers or not any(update.dropped for update in updates)
