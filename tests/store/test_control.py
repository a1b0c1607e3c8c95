"""What an operator does, and pruning."""

import pytest

from sooner.core.records import Selection
from sooner.store.jobs import control
from sooner.store.maintenance import pruning
from tests.store.driver import BOOM, HOUR, ids, job, these


def test_cancel_ends_whatever_waits_and_nothing_that_has_ended(jobs, store):
    jobs.end(jobs.start("done"))
    store.enqueue([job("ready"), job("scheduled", delay=HOUR), job("blocked", after=["ready"])])
    assert [store.control.cancel(Selection()) for _ in range(2)] == [3, 0]
    assert jobs.counts() == {"succeeded": 1, "cancelled": 3}


@pytest.mark.parametrize(
    "outcome", [("succeeded",), ("failed",), ("failed", 0), ("unstarted", 0), None]
)
def test_a_running_job_that_was_cancelled_ends_so_however_its_attempt_ends(jobs, store, outcome):
    claim = jobs.start("a")
    assert jobs.cancel("a") == 1
    assert jobs["a"].state == "running"
    assert [*store.workers.held(jobs.worker).values()] == [True]
    if outcome:
        jobs.end(claim, *outcome)
    else:
        jobs.wait(2 * HOUR)
        jobs.rescue()
    assert (jobs["a"].state, jobs.result("a")) == ("cancelled", None)


def test_a_selection_changes_only_the_jobs_that_meet_all_of_it(jobs, store):
    store.enqueue(
        [
            job("match", queue="q", label="l"),
            job("other queue", label="l"),
            job("other label", queue="q"),
            job("other task", queue="q", label="l", task="other"),
            job("other state", queue="q", label="l", delay=HOUR),
        ]
    )
    assert store.control.cancel(these()) == 0
    assert (
        store.control.cancel(Selection(states=("ready",), task="work", queue="q", label="l")) == 1
    )
    assert jobs["match"].state == "cancelled"


def test_jobs_that_another_queue_runs_can_be_deleted_but_not_cancelled_or_retried(jobs, store):
    jobs.add("theirs")
    jobs.query("UPDATE sooner.job SET external = 'celery'")
    assert jobs.cancel("theirs") == 0
    jobs.query("UPDATE sooner.job SET state = 'failed', finished_at = {now}")
    assert jobs.retry("theirs") == 0
    assert store.control.delete(these("theirs")) == 1


def between_batches(monkeypatch, store, action):
    """Make batches of one job, and call `action` before each."""
    change = store.control._change

    def interrupted(*batch):
        with monkeypatch.context() as inside:
            inside.setattr(store.control, "_change", change)
            action()
        return change(*batch)

    monkeypatch.setattr(control, "BATCH", 1)
    monkeypatch.setattr(store.control, "_change", interrupted)


def test_a_long_cancel_releases_none_of_its_own_jobs_and_counts_them_all(jobs, store, monkeypatch):
    parent = job("parent", delay=HOUR)
    store.enqueue([parent, job("a", after=["parent"], strict=False), job("b", after=["a"])])
    between_batches(monkeypatch, store, jobs.drain)
    assert store.control.cancel(Selection()) == 3
    assert jobs.counts() == {"cancelled": 3}


def test_delete_spares_a_job_that_has_left_the_selected_state(jobs, store, monkeypatch):
    jobs.add("a")
    jobs.cancel("a")
    between_batches(monkeypatch, store, lambda: jobs.retry("a") and jobs.drain())
    assert store.control.delete(Selection(states=("cancelled",))) == 0
    assert jobs.states() == {"a": "succeeded"}


def test_cancel_does_not_hit_the_job_that_follows_a_pruned_one(jobs, store, monkeypatch):
    jobs.end(jobs.start("old"))
    between_batches(
        monkeypatch, store, lambda: store.control.delete(these("old")) and jobs.add("new")
    )
    assert jobs.cancel("old") == 0
    assert jobs.states() == {"new": "ready"}


def test_retry_gives_a_fresh_start_and_keeps_the_history(jobs, store):
    jobs.end(jobs.start("a"), "failed", retry_in=0)
    [last] = jobs.claim()
    jobs.end(last, "failed")
    assert [jobs.retry("a"), jobs.retry("a")] == [1, 0]
    assert (jobs["a"].state, jobs["a"].error) == ("ready", None)
    [claim] = jobs.claim()
    assert (claim.attempt, claim.failures) == (3, 0)
    assert jobs.end(last) == 0
    assert [(past.number, past.error) for past in store.jobs.attempts("a")] == [
        (1, BOOM),
        (2, BOOM),
    ]


def test_retry_runs_expired_and_cancelled_jobs_and_no_success_again(jobs, store):
    jobs.end(jobs.start("done"))
    jobs.start("stopped")
    store.enqueue([job("expired", expires=HOUR), job("withdrawn", delay=HOUR)])
    jobs.cancel("stopped", "withdrawn")
    jobs.wait(2 * HOUR)
    assert (store.maintenance.expire(), jobs.rescue()) == (1, 1)
    assert store.control.retry(Selection()) == 3
    assert ids(jobs.drain()) == ["stopped", "expired", "withdrawn"]
    assert jobs.counts() == {"succeeded": 4}


@pytest.mark.parametrize("options", [{}, {"coalesce": "key"}, {"lock": "key"}])
@pytest.mark.parametrize("deferred", [False, True])
def test_a_job_that_is_cancelled_and_retried_keeps_its_time(jobs, store, options, deferred):
    if deferred:
        jobs.end(jobs.start("a", **options), "deferred", 2 * HOUR)
    else:
        jobs.add("a", delay=2 * HOUR, **options)
    jobs.add("child", after="a")
    due = jobs["a"].ready_at
    jobs.cancel("a")
    assert jobs.retry("a", "child") == 2
    assert (jobs.states(), jobs["a"].ready_at) == ({"a": "scheduled", "child": "blocked"}, due)
    jobs.wait(3 * HOUR)
    store.maintenance.promote()
    assert ids(jobs.drain()) == ["a", "child"]


def test_delete_takes_finished_jobs_with_all_that_is_theirs(jobs, store):
    jobs.end(jobs.start("parent"), "failed", retry_in=0)
    jobs.drain()
    jobs.end(jobs.start("child", after=["parent"]), "failed")
    jobs.add("waiting")
    assert store.control.delete(these("parent")) == 0  # a retry of the child would read it
    assert store.control.delete(Selection()) == 2
    assert jobs.states() == {"waiting": "ready"}
    assert jobs.query("SELECT * FROM sooner.attempt") == []
    assert jobs.query("SELECT * FROM sooner.dependency") == []


@pytest.mark.parametrize("target", [("queue", "media"), ("task", "resize")])
def test_a_pause_stops_claims_of_its_queue_or_task_alone(jobs, store, target):
    store.enqueue(
        [job("held", queue="media", task="resize"), job("x", queue="resize", task="media")]
    )
    assert [store.control.pause(*target) for _ in range(2)] == [True, False]
    assert store.control.paused() == {target}
    assert ids(jobs.drain()) == ["x"]
    assert jobs.claim_within(concurrency=5, task="resize").claims == []
    jobs.wait(2 * HOUR)
    jobs.prune(seconds=HOUR)
    assert [store.control.resume(*target) for _ in range(2)] == [True, False]
    assert ids(jobs.drain()) == ["held"]


def test_age_prunes_successes_and_cancels_but_never_failures(jobs, store):
    for ending in ("succeeded", "cancelled", "failed"):
        jobs.end(jobs.start(ending), ending)
    store.enqueue([job("expired", expires=1), job("scheduled", delay=99 * HOUR)])
    jobs.wait(HOUR)
    store.maintenance.expire()
    jobs.wait(2 * HOUR)
    jobs.end(jobs.start("recent"))
    jobs.prune(seconds=HOUR, jobs=1)
    assert jobs.states().keys() == {"failed", "expired", "scheduled", "recent"}
    assert store.workers.renew(jobs.worker, HOUR) is None


def test_a_count_keeps_the_latest_to_finish(jobs, store, monkeypatch):
    monkeypatch.setattr(pruning, "BATCH", 2)
    store.enqueue([job(name) for name in "abcdefghij"])
    for claim in reversed(jobs.claim()):
        jobs.end(claim)
    jobs.prune(jobs=3)
    assert jobs.states().keys() == {*"abc"}


def test_jobs_that_ended_together_are_not_all_pruned_for_being_too_many(jobs, store):
    store.enqueue([job(name, coalesce="key") for name in "abcde"])
    jobs.drain()
    jobs.prune(jobs=3)
    assert jobs.counts() == {"succeeded": 5}


def test_pruning_passes_over_parents_until_their_children_are_done(jobs, store, monkeypatch):
    monkeypatch.setattr(pruning, "BATCH", 2)
    store.enqueue([job(name) for name in "abcdefghij"])
    jobs.drain()
    child = jobs.start("child", after="abcdefg")
    jobs.wait(2 * HOUR)
    jobs.prune(seconds=HOUR)
    assert jobs.states().keys() == {*"abcdefg", "child"}
    jobs.end(child)
    jobs.prune(seconds=HOUR)
    assert jobs.states().keys() == {"child"}
