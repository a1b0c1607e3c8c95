"""Claims, their tokens and leases, and what time does to jobs."""

import math
from itertools import count

import pytest

from sooner.core.attempts import MAX_LOST, RetryPolicy
from sooner.core.limits import EVERYONE
from sooner.core.records import WorkerSpec
from sooner.store.jobs import claims as claiming
from sooner.store.jobs.claims import ClaimRequest
from tests.store.driver import BOOM, HOUR, at_once, ids, job

SHARED = ("shared", EVERYONE)


def test_a_kind_is_claimed_oldest_first_and_each_job_once(jobs, store):
    store.enqueue([job(name) for name in "abcde"] + [job("other", task="other")])
    [(ready, seq)] = store.claims.peek(jobs.lines(2, task="work"))
    first = jobs.claim(2, task="work")
    assert (ready, seq) == ([claim.ready_at for claim in first], first[0].seq)
    assert ids(first) == ["a", "b"]
    assert ids(jobs.claim(9, task="work")) == ["c", "d", "e"]
    assert jobs.claim(task="work") == []
    assert jobs.counts() == {"running": 5, "ready": 1}


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
def test_a_look_at_several_lines_sees_all_of_a_batch_or_none(jobs, store):
    store.enqueue([job("a"), job("b", task="other")])
    lines, looks = jobs.lines(2), count()
    jobs.drain()

    def enqueue_between_looks(_cursor, sql, _values):
        if "ORDER BY" in sql and next(looks) == 1:
            store.enqueue([job("c"), job("d", task="other")])
        return True

    with store.db.session() as session:
        session._connection.exec_trace = enqueue_between_looks
    looks = [store.claims.peek(lines) for _ in range(2)]
    assert [sum(len(ready) for ready, _ in look) for look in looks] == [0, 2]


def test_workers_that_claim_at_once_share_no_job(jobs, store):
    store.enqueue([job(f"j{n}") for n in range(200)])
    ran = [claim.id for claims in at_once(*[lambda: jobs.drain(3)] * 4) for claim in claims]
    assert len(ran) == len(set(ran)) == 200


@pytest.mark.parametrize(
    ("ending", "state"),
    [
        ("succeeded", "succeeded"),
        ("cancelled", "cancelled"),
        *((ending, "failed") for ending in ("failed", "timeout", "crashed", "lost")),
    ],
)
def test_a_last_outcome_is_recorded_once_and_stands(jobs, ending, state):
    claim = jobs.start("a")
    assert jobs.end(claim, ending) == 1
    record = jobs["a"]
    assert (record.state, record.attempt) == (state, 1)
    assert jobs.end(claim, ending) == jobs.end(claim) == jobs.end(claim, "failed", 0) == 0
    assert jobs["a"] == record


@pytest.mark.parametrize(
    ("ending", "attempt", "failures", "crashes", "order"),
    [
        ("failed", 2, 1, 0, "ba"),
        ("timeout", 2, 1, 0, "ba"),
        ("crashed", 2, 0, 1, "ba"),
        ("deferred", 2, 0, 0, "ba"),
        ("lost", 2, 0, 0, "ab"),
        ("interrupted", 2, 0, 0, "ab"),
        ("unstarted", 1, 0, 0, "ab"),
    ],
)
def test_each_way_back_into_line_has_its_cost_and_its_place(
    jobs, store, ending, attempt, failures, crashes, order
):
    first = jobs.start("a")
    jobs.add("b")
    assert jobs.end([first, first], ending, retry_in=0) == 1
    assert jobs.end(first, ending, retry_in=0) == 0
    claims = {claim.id: claim for claim in jobs.claim()}
    assert "".join(claims) == order
    again = claims["a"]
    assert (again.attempt, again.failures, again.crashes) == (attempt, failures, crashes)
    assert again.losses == (ending == "lost")
    assert [past.ending for past in store.jobs.attempts("a")] == [ending] * (attempt - 1)


@pytest.mark.parametrize(("ending", "count"), [("timeout", "failures"), ("crashed", "crashes")])
def test_a_retry_is_granted_by_the_rows_count_and_not_the_claims(jobs, store, ending, count):
    outcomes = [jobs.outcome(jobs.start(id), ending, retry_in=0) for id in ("last", "spent")]
    for outcome in outcomes:
        outcome.policy = RetryPolicy(retries=3, backoff=HOUR, max_backoff=9 * HOUR)
    jobs.query(f"UPDATE sooner.job SET {count} = CASE id WHEN 'last' THEN 2 ELSE 3 END")
    stored = store.claims.settle(outcomes)[0]
    last, spent = (stored[outcome.seq, outcome.token].retry_in for outcome in outcomes)
    assert 2 * HOUR <= last <= 4 * HOUR and spent is None
    assert jobs.states() == {"last": "scheduled", "spent": "failed"}


def test_a_retry_waits_out_its_backoff_and_shows_its_error(jobs, store):
    jobs.end(jobs.start("a"), "failed", retry_in=HOUR)
    assert (jobs["a"].state, jobs["a"].error) == ("scheduled", BOOM)
    store.maintenance.promote()
    assert jobs.claim() == []
    jobs.wait(HOUR)
    store.maintenance.promote()
    jobs.drain()
    assert (jobs["a"].state, jobs["a"].error) == ("succeeded", None)


def test_a_delayed_job_holds_up_nothing_and_is_promoted_when_due(jobs, store):
    store.enqueue([job("later", delay=3 * HOUR), job("soon", delay=HOUR), job("now")])
    assert ids(jobs.drain()) == ["now"]
    jobs.wait(2 * HOUR)
    news = store.maintenance.promote()
    assert list(news.ready.values()) == [jobs["soon"].ready_at]
    assert news.due == jobs["later"].ready_at
    assert ids(jobs.drain()) == ["soon"]


def test_expiry_counts_from_when_a_job_is_due_and_spares_one_that_has_started(jobs, store):
    jobs.end(jobs.start("retrying", expires=HOUR), "failed", retry_in=0)
    jobs.add("stale", expires=HOUR)
    jobs.add("delayed", expires=HOUR, delay=1.5 * HOUR)
    jobs.wait(2 * HOUR)
    store.maintenance.promote()
    assert ids(jobs.claim()) == ["retrying", "delayed"]  # even before anyone has swept
    assert [store.maintenance.expire(), store.maintenance.expire()] == [1, 0]
    assert jobs.states() == {"retrying": "running", "stale": "expired", "delayed": "running"}


def test_a_renewed_lease_keeps_a_job_for_as_long_as_it_runs(jobs, store):
    claim = jobs.start("a")
    for _ in range(5):
        jobs.wait(0.9 * HOUR)
        assert jobs.rescue() == 0
        store.workers.renew(jobs.worker, HOUR)
    assert store.workers.held(jobs.worker) == {(claim.seq, claim.token): False}
    assert jobs.end(claim) == 1


def test_a_rescued_job_runs_again_and_its_old_token_settles_nothing(jobs, store):
    stale = jobs.start("a")
    jobs.wait(2 * HOUR)
    assert store.workers.live() == []
    assert sorted(at_once(*[jobs.rescue] * 3)) == [0, 0, 1]
    assert jobs.end(stale) == 0
    [fresh] = jobs.claim(worker=jobs.register())
    assert (fresh.attempt, fresh.failures) == (2, 0)
    assert jobs.end(stale) == jobs.end(stale, "failed", retry_in=0) == 0
    assert store.claims.extend([(stale.seq, stale.token)], HOUR) == {}
    assert jobs.end([stale, fresh]) == 1
    assert [past.ending for past in store.jobs.attempts("a")] == ["lost"]


def test_rescue_spares_a_worker_that_the_rescuer_has_not_found_dead(jobs, store):
    jobs.start("a")
    jobs.wait(2 * HOUR)
    assert store.leases.rescue([], jobs.now()) == 0


def test_a_job_with_a_lease_of_its_own_is_kept_by_that_alone(jobs, store):
    store.enqueue([job("kept"), job("dropped")])
    kept, _ = jobs.claim(lease=HOUR)
    store.workers.renew(jobs.worker, 9 * HOUR)
    key = (kept.seq, kept.token)
    assert store.claims.extend([key], 3 * HOUR) == {key: False}
    jobs.wait(2 * HOUR)
    assert jobs.rescue() == 1
    assert jobs.states() == {"kept": "running", "dropped": "ready"}
    jobs.cancel("kept")
    assert store.claims.extend([key], HOUR) == {key: True}


def test_a_job_that_is_lost_again_and_again_fails(jobs):
    jobs.add("a")
    jobs.wait(2 * HOUR)
    losses = 0
    while jobs.claim():
        losses += jobs.rescue()
    assert (losses, jobs["a"].state, jobs["a"].error.type) == (MAX_LOST, "failed", "WorkerLost")


def test_a_concurrency_limit_spans_kinds_and_workers_and_holds_up_nothing_else(jobs, store):
    store.enqueue([job(f"j{n}", label=str(n % 3)) for n in range(9)] + [job("x", task="other")])
    limit = {"concurrency": 2}
    results = at_once(*[lambda: jobs.claim_within(**limit)] * 4)
    first, _ = [claim for result in results for claim in result.claims]
    assert all(result.limited == {SHARED: math.inf} for result in results)
    assert ids(jobs.claim(task="other")) == ["x"]

    _, news = store.claims.settle([jobs.outcome(first)])
    assert news.freed == {("work", "")}
    assert len(jobs.claim_within(**limit).claims) == 1


def test_a_rate_limit_spans_workers_and_banks_no_idle_time(jobs, store):
    store.enqueue([job(f"j{n}") for n in range(9)])
    limit = {"rate": 1 / HOUR}
    results = at_once(*[lambda: jobs.claim_within(**limit)] * 4)
    assert sum(len(result.claims) for result in results) == 1
    until = max(result.limited[SHARED] for result in results)
    assert until == pytest.approx(jobs["j0"].started_at + HOUR, abs=60)
    jobs.wait(5 * HOUR)
    assert ids(jobs.claim_within(**limit).claims) == ["j1"]


def test_pruning_spares_the_lease_of_a_worker_that_holds_jobs(jobs):
    claim = jobs.start("a")
    jobs.wait(3 * HOUR)
    jobs.prune(seconds=60)
    assert jobs.store.workers.renew(jobs.worker, 1.0)
    jobs.end(claim)
    jobs.wait(HOUR)
    jobs.prune(seconds=60)
    assert jobs.store.workers.renew(jobs.worker, 1.0) is None


@pytest.mark.parametrize(
    "restore",
    [
        "DELETE FROM sooner.job WHERE id = 'b'",
        "UPDATE sooner.job SET id = 'other', token = NULL, payload = '[]' WHERE id = 'b'",
    ],
)
def test_claim_whose_row_a_restore_replaces_before_its_arguments_are_read_is_dropped(
    jobs, store, monkeypatch, restore
):
    def load_after_restore(session, *arguments, load=claiming._load_payloads):
        session.query(restore)
        load(session, *arguments)

    store.enqueue([job(name, coalesce=name) for name in "abc"])
    monkeypatch.setattr(claiming, "_load_payloads", load_after_restore)
    assert ids(jobs.claim()) == ["a", "c"]


def test_a_job_that_has_ended_but_is_not_yet_stored_is_not_counted_beside_the_next(jobs):
    def start(id, worker, mark):
        jobs.add(id, task=id)
        [line] = jobs.lines(1)
        jobs.store.claims.claim(ClaimRequest(worker, [line], marks={line.kind: mark}))

    def counted():
        return {run.kind.task for run in jobs.store.claims.running_elsewhere(jobs.worker, None)}

    two_slots = jobs.store.workers.register(WorkerSpec("other", slots=2), HOUR)
    start("long", two_slots, -1)
    start("ended", two_slots, 1)
    assert counted() == {"long", "ended"}
    jobs.wait(1)
    start("next", two_slots, 1)
    assert counted() == {"long", "next"}
