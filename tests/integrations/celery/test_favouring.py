"""Which kinds are favoured, and when that stops."""

from hypothesis import given
from hypothesis import strategies as st

from sooner.core.kinds import Kind
from sooner.integrations.celery.routing import (
    MOST_OVERTAKEN,
    SHARE,
    TRUSTED_SECONDS,
    Favoured,
    Router,
    choose,
)
from sooner.store.celery.traffic import RecentRun, RecentTraffic

NOW = 1000.0


def kind(seconds, priority=0):
    """A kind whose estimate can be read from its name."""
    return Kind("q", priority, str(seconds))


def favoured(counts, *, slots=4, span=100.0, runs=(), oldest=None):
    arrivals = {kind(seconds): count for seconds, count in counts.items()}
    runs = [RecentRun(*run) for run in runs]
    traffic = RecentTraffic(NOW, arrivals, NOW - span, runs, 0.0, oldest or {})
    return [each.seconds for each in choose(traffic, "q", slots, lambda k: float(k.task) or None)]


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
    router, short = Router(), Favoured(kind(0.01), 0.01, slots=4, burst=1.6)
    router.follow([short], now=0)
    admitted = sum(router.favour(short.kind, tick / 10_000) or 0 for tick in range(100_000))
    allowed = MOST_OVERTAKEN * 4 * 10 + short.burst
    assert allowed - 0.02 <= admitted <= allowed


def test_a_producer_favours_only_the_chosen_kinds_and_only_while_the_choice_is_fresh():
    router, short = Router(), Favoured(kind(0.01), 0.01, slots=4, burst=1.6)
    router.follow([short], now=0)
    assert router.favour(short.kind, now=1) == 0.01
    assert router.favour(kind(0.02), now=1) is None
    assert router.favour(short.kind, now=TRUSTED_SECONDS + 1) is None
