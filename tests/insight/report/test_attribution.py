from math import nan

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sooner.insight.causes import Cause
from sooner.insight.report.attribution import Attribution
from sooner.insight.report.jobs import JobWaits, by_cause
from sooner.insight.report.ledger import Attempts, HoldKey, Ledger, LedgerEntry, LedgerLine, Worker
from sooner.insight.report.spans import Spans, columns
from sooner.insight.report.summary import summarize

LINES = [
    LedgerLine("default", 0, "mine", "", "0"),
    LedgerLine("default", 5, "urgent", "", "5"),
    LedgerLine("io", -5, "sweep", "", "-5"),
]
MINE, URGENT, SWEEP = range(3)


def entry(
    job, line, enqueued, start, end, *, worker=1, due=nan, ready=None, deferred=0, unlisted=0
):
    ready = enqueued if ready is None else ready
    times = (enqueued, due, ready, start, end, end - start)
    ending = Cause.DEFER if deferred else nan
    return LedgerEntry(job, line, *times, nan, worker, ending, unlisted=unlisted)


def ledger(entries, workers, holds=(), **fields):
    spans = {key: Spans([since], [until]) for key, since, until in holds}
    fields = {"recorded": True, "floor": 0.5, **fields}
    attempts = Attempts.of(columns(entries, LedgerEntry._fields))
    return Ledger(
        lines=LINES, attempts=attempts, since=0, until=100, workers=workers, holds=spans, **fields
    )


def causes_of_job_0(*arguments, **fields):
    found = Attribution(ledger(*arguments, **fields))
    return by_cause(found.parts[:, found.ledger.attempts.job == 0].sum(axis=1))


def test_slots_kept_empty_for_a_suspect_are_not_idle_unless_another_worker_has_room():
    entries = [entry(0, MINE, 0, 10, 11), entry(1, MINE, 0, 0, 10)]
    kept, workers = [(HoldKey(Cause.SUSPECT, "queue", "", 1), 0, 10)], [Worker(1, 0, 100, 4)]
    assert causes_of_job_0(entries, workers, kept) == {"suspect": 10}
    assert "suspect" not in causes_of_job_0(entries, [*workers, Worker(2, 0, 100, 1)], kept)


def test_each_stretch_of_a_wait_gets_its_own_cause():
    entries = [
        entry(0, MINE, 0, 28.25, 30, due=1, ready=3, deferred=1)._replace(blocked=Cause.DEPENDENCY),
        entry(0, MINE, 0, 38, 39, ready=38),
        entry(0, MINE, 0, 48, 49, ready=48),
        entry(1, URGENT, 21, 21, 28),
    ]
    holds = [
        (HoldKey(Cause.PAUSED, "task", "mine"), 2, 6),
        (HoldKey(Cause.GATE, "queue", "default", 1), 10, 15),
        (HoldKey(Cause.LIMIT, "task", "mine"), 15, 21),
    ]
    assert causes_of_job_0(entries, [Worker(1, 10, 100, 1)], holds) == {
        "scheduled": 1,
        "dependency": 2,
        "paused": 3,
        "no_worker": 4,
        "gate": 5,
        "limit": 6,
        "queued": 7,
        "pickup": 0.25,
        "defer": 8,
        "backoff": 9,
    }


def test_a_worker_that_cannot_take_the_job_is_no_worker():
    others = [
        Worker(2, 0, 100, 1, queues=frozenset({"io"})),
        Worker(3, 0, 100, 1, tasks=frozenset()),
    ]
    entries = [entry(0, MINE, 0, 10, 11)]
    assert causes_of_job_0(entries, [Worker(1, 10, 100, 1), *others]) == {"no_worker": 10}


def test_a_free_slot_is_pick_up_only_as_far_as_the_floor():
    entries = [entry(0, MINE, 0, 10, 11), entry(1, URGENT, 0, 0, 20)]
    assert causes_of_job_0(entries, [Worker(1, 0, 100, 2)]) == {"idle": 9.5, "pickup": 0.5}


def test_a_slot_kept_from_the_background_is_reserved():
    entries = [entry(0, SWEEP, 1, 10, 11), entry(1, SWEEP, 0, 0, 10), entry(2, MINE, 4, 4, 6)]
    found = causes_of_job_0(entries, [Worker(1, 0, 100, 2, reserve=1)])
    assert found == {"reserved": 7, "queued": 2}


def test_a_slot_is_reserved_however_briskly_the_background_moves():
    entries = [entry(99 - n, SWEEP, 0, n / 16, (n + 1) / 16) for n in range(100)]
    assert causes_of_job_0(entries, [Worker(1, 0, 100, 2, reserve=1)]) == {"reserved": 99 / 16}


def test_a_gate_on_one_worker_counts_only_while_that_worker_has_a_slot():
    entries = [
        entry(0, SWEEP, 0, 10, 11),
        entry(1, MINE, 0, 0, 10),
        entry(2, MINE, 0, 0, 4, worker=2),
    ]
    gate = [(HoldKey(Cause.GATE, "queue", "io", 2), 0, 50)]
    workers = [Worker(1, 0, 100, 1), Worker(2, 0, 100, 1)]
    assert causes_of_job_0(entries, workers, gate) == {"gate": 6, "queued": 4}


def test_runs_that_were_pruned_do_not_make_the_slots_look_free():
    entries = [entry(0, MINE, 0, 10, 11), entry(1, MINE, 0, 8, 10)]
    assert causes_of_job_0(entries, [Worker(1, 0, 100, 1)], horizon=10) == {"queued": 10}


def test_only_what_ran_while_the_job_was_queued_is_blamed():
    entries = [
        entry(0, MINE, 0, 54, 55),
        entry(1, SWEEP, 0, 0, 51),  # all but its last second fall in the pause
        entry(2, URGENT, 0, 51, 54),
    ]
    pause = [(HoldKey(Cause.PAUSED, "task", "mine"), 0, 50)]
    found = Attribution(ledger(entries, [Worker(1, 0, 100, 1)], pause))
    shares = {each.task: each.share for each in found.occupants(np.array([0]))}
    assert shares == pytest.approx({"urgent": 0.75, "sweep": 0.25})


TIMES = st.integers(0, 400).map(lambda n: n / 4)
SPANS = st.tuples(TIMES, TIMES).map(sorted)


@st.composite
def histories(draw):
    """Draw jobs with their true waits. Due and ready times are free to contradict the rest."""
    entries, waits = [], []
    for job in range(draw(st.integers(1, 6))):
        line, count = draw(st.integers(0, 2)), draw(st.integers(1, 3))
        enqueued, *times = sorted(
            draw(st.sets(TIMES, min_size=2 * count + 1, max_size=2 * count + 1))
        )
        runs = list(zip(times[::2], times[1::2], strict=True))
        if draw(st.booleans()):
            runs[-1] = (nan, runs[-1][1])  # still waiting
        for start, end in runs:
            extras = {"due": draw(TIMES), "ready": draw(TIMES), "worker": draw(st.integers(1, 4))}
            extras |= {"deferred": draw(st.booleans()), "unlisted": draw(st.integers(0, 1))}
            entries.append(entry(job, line, enqueued, start, end, **extras))
        waits.append(times[-1] - enqueued - np.nansum([end - start for start, end in runs]))
    workers = [
        Worker(n, *draw(SPANS), draw(st.sampled_from([None, 2, 3])), draw(st.integers(0, 1)))
        for n in range(1, draw(st.integers(1, 4)))
    ]
    keys = [
        HoldKey(Cause.PAUSED, "queue", "io"),
        HoldKey(Cause.GATE, "queue", "default", 1),
        HoldKey(Cause.LIMIT, "task", "mine"),
    ]
    holds = [(key, *draw(SPANS)) for key in keys if draw(st.booleans())]
    fields = {"recorded": draw(st.booleans()), "horizon": draw(TIMES), "floor": draw(TIMES) / 20}
    return ledger(draw(st.permutations(entries)), workers, holds, **fields), waits


@settings(max_examples=150, derandomize=True, deadline=None)
@given(histories())
def test_the_parts_of_every_wait_add_up_to_it(history):
    drawn, waits = history
    jobs = JobWaits(Attribution(drawn))
    expected = [waits[job] for job in drawn.attempts.job[drawn.attempts.first]]
    assert jobs.parts.min() > -1e-9
    assert jobs.parts.sum(axis=0) == pytest.approx(expected)
    report = summarize(drawn)
    for rows in (report.by_queue, report.by_task, report.by_lane):
        assert sum(sum(row.causes.values()) for row in rows) == pytest.approx(sum(waits), abs=1e-3)
    series = report.over_time
    plotted = sum(np.dot(means, series.jobs) for means in series.seconds.values())
    assert plotted == pytest.approx(sum(waits), abs=1e-3)


@pytest.mark.parametrize(("gap", "rest"), [(0.25, "queued"), (1, "idle")])
def test_gaps_between_short_jobs_that_go_first_are_idle_only_if_each_is_long(gap, rest):
    starts = [n * (1 + gap) for n in range(20)]
    entries = [entry(n + 1, URGENT, at, at, at + 1) for n, at in enumerate(starts)]
    entries.append(entry(0, MINE, 0, starts[-1] + 1, 99))
    expected = {"queued": 20, "pickup": 0.5}
    expected[rest] = expected.get(rest, 0) + 19 * gap - 0.5
    assert causes_of_job_0(entries, [Worker(1, 0, 100, 1)]) == pytest.approx(expected)
