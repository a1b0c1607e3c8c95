"""Which kinds are favoured, and when that stops."""

from hypothesis import given
from hypothesis import strategies as st

from sooner.core.kinds import Kind
from sooner.integrations.celery.routing import (
    MOST_OVERTAKEN,
    SHARE,
    Budget,
    Cut,
    cuts,
)
from sooner.store.celery.traffic import RecentTraffic

NOW = 1000.0


def kind(seconds, priority=0):
    """A kind whose estimate can be read from its name."""
    return Kind("q", priority, str(seconds))


def cut(counts, *, slots=4, span=100.0, runs=(), oldest=None):
    arrivals = {kind(seconds): count for seconds, count in counts.items()}
    traffic = RecentTraffic(NOW, arrivals, NOW - span, list(runs), 0.0, oldest or {})
    return cuts(traffic, {"q": slots}, lambda kind: float(kind.task) or None).get("q")


def favoured(counts, **options):
    found = cut(counts, **options)
    return [seconds for seconds in counts if found and 0 < seconds < found.seconds]


def test_the_shortest_kinds_are_favoured_up_to_a_share_of_the_work():
    assert favoured({0.01: 1000, 0.1: 200, 0.2: 200, 1.0: 30}) == [0.01, 0.1]


def test_less_is_favoured_when_the_work_exceeds_the_slots():
    assert favoured({0.01: 1000, 0.1: 200, 0.2: 200, 1.0: 30}, span=10) == [0.01]


def test_nothing_is_favoured_among_kinds_that_are_alike_or_unknown():
    assert favoured({0.10: 10, 0.11: 10, 0.12: 100}) == []
    assert favoured({0: 10, 1.0: 100}) == []


@given(
    st.dictionaries(st.integers(1, 10_000).map(lambda ms: ms / 1000), st.integers(1, 500)),
    st.integers(1, 16),
    st.floats(0.1, 1000),
)
def test_favoured_work_never_exceeds_its_share(counts, slots, span):
    work = sum(seconds * counts[seconds] for seconds in favoured(counts, slots=slots, span=span))
    everything = sum(seconds * count for seconds, count in counts.items())
    assert work <= SHARE * min(everything, slots * span) + 1e-9


def test_favouring_stops_while_overtakers_have_had_half_of_the_oldest_jobs_wait():
    def after(overtaken):
        runs = [
            (kind(0.01), NOW - 9, NOW - 9, NOW - 9 + overtaken, True),  # it has turned slow
            (kind(1.0), NOW - 20, NOW - 9 + overtaken, NOW, False),
        ]
        return favoured({0.01: 100, 1.0: 10}, slots=1, runs=runs, oldest={kind(1.0): NOW - 10})

    assert after(4) == [0.01]
    assert after(5) == []


def test_a_purged_message_does_not_end_routing():
    runs = [(kind(0.01), 900, 900, 901, True), (kind(1.0), 901, 901, 911, False)]
    assert favoured({0.01: 100, 1.0: 10}, runs=runs, oldest={kind(1.0): 1.0}) == [0.01]


def test_a_flood_is_favoured_only_as_fast_as_half_of_the_slots_can_run_it():
    budget, limit = Budget(), Cut(seconds=0.02, slots=4)
    admitted = sum(budget.admits(0.01, limit, now=tick / 10_000) for tick in range(100_000))
    allowed = MOST_OVERTAKEN * 4 * 10 + limit.burst
    assert allowed - 0.02 <= admitted * 0.01 <= allowed
    assert not Budget().admits(0.02, limit, now=0)
