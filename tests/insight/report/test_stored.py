"""Reports and explanations on a real store, with the test in the place of a worker."""

import json
from contextlib import closing
from pathlib import Path

import pytest
from click.testing import CliRunner

from sooner import App, waits
from sooner.cli import main
from sooner.core.attempts import Failure, Outcome
from sooner.core.kinds import Kind
from sooner.core.limits import LimitRule
from sooner.core.records import Line, NewJob, Retention, Selection, WorkerSpec
from sooner.errors import JobNotFound
from sooner.insight.report import stored
from sooner.scheduling.history import History
from sooner.store import open_store
from sooner.store.jobs.claims import ClaimRequest
from sooner.store.queries import history
from tests.insight.report.captures import attempt, write

MAIL, VIDEO = Kind("default", 0, "mail"), Kind("default", 0, "video")
URGENT, SWEEP = Kind("default", 5, "urgent"), Kind("default", -5, "sweep")


class Queue:
    """Drives a store, and lets time pass by moving everything that it holds into the past."""

    def __init__(self, store):
        self.store = store

    def add(self, id, kind=MAIL, **options):
        self.store.enqueue([NewJob(id, kind, "[]", **options)])

    def add_many(self, count, kind):
        self.store.enqueue([NewJob(f"{kind.task}{n}", kind, "[]") for n in range(count)])

    def teach(self, kind, seconds):
        self.store.estimates.save({kind: History(20, 0, 1, seconds)})

    def start_worker(self, slots=1, **spec):
        self.worker = self.store.workers.register(WorkerSpec("w", slots=slots, **spec), 1e6)

    def claim(self, kind=MAIL):
        self.store.maintenance.promote()
        order = ClaimRequest(self.worker, [Line(kind, 1)])
        [claim] = self.store.claims.claim(order).claims
        return claim

    def run(self, seconds, kind=MAIL, ending="succeeded", **outcome):
        claim = self.claim(kind)
        self.wait(seconds)
        now = self.now()
        self.store.claims.settle(
            [Outcome(claim.seq, claim.token, ending, now - seconds, now, **outcome)]
        )

    def now(self):
        with self.store.db.session() as session:
            return session.now()

    def wait(self, seconds):
        times = {
            "job": "enqueued_at due_at ready_at started_at finished_at expires_at retried_at",
            "attempt": "ready_at started_at finished_at retried_at",
            "worker_session": "started_at seen_at lease_until",
            "hold": "since until",
        }
        with self.store.db.transaction() as session:
            for table, columns in times.items():
                moves = ", ".join(f"{name} = {name} - :seconds" for name in columns.split())
                session.query(f"UPDATE sooner.{table} SET {moves}", seconds=float(seconds))

    def why(self, id):
        found = waits.why(self.store, id)
        assert max(map(len, str(found).splitlines())) <= 80
        assert sum(found.causes.values()) == pytest.approx(found.wait, abs=1e-4)
        return found


@pytest.fixture
def queue(url):
    with closing(open_store(url)) as store:
        yield Queue(store)


def hours(causes):
    """Round to hours, beside which the test's own time is nothing."""
    return {cause: round(seconds / HOUR) for cause, seconds in causes.items() if seconds > HOUR / 2}


HOUR = 3600


def test_a_finished_job_tells_its_timeline(queue):
    queue.add("parent", URGENT)
    queue.add("job", delay=HOUR, after=("parent",))
    queue.start_worker()
    queue.run(3 * HOUR, URGENT)
    queue.add("other", VIDEO)
    queue.run(3 * HOUR, VIDEO)
    queue.run(
        HOUR, ending="failed", error=Failure("OSError", "no disk").to_json(), retry_in=4 * HOUR
    )
    queue.wait(4 * HOUR)
    queue.run(HOUR, ending="deferred", retry_in=5 * HOUR)
    queue.store.control.pause("task", "mail")
    queue.wait(11 * HOUR)
    queue.store.control.resume("task", "mail")
    queue.run(8, predicted=7)

    found = queue.why("job")
    expected = {"scheduled": 1, "dependency": 2, "queued": 3, "backoff": 4, "defer": 5, "paused": 6}
    assert hours(found.causes) == expected
    assert [(s.ending, s.error) for s in found.timeline] == [
        ("failed", "OSError: no disk"),
        ("deferred", None),
        ("succeeded", None),
    ]
    assert (found.cause, found.predicted, round(found.run)) == (None, 7, 8)
    assert found.behind[0].task == "video"
    [row] = (row for row in waits.report(queue.store).by_task if row.task == "mail")
    assert (row.n, row.deferred, hours(row.causes)) == (1, 1, expected)


def test_time_in_which_a_flow_gave_way_is_neither_its_run_nor_a_busy_slot(queue):
    queue.add("job")
    queue.start_worker()
    queue.run(3 * HOUR, ending="deferred", retry_in=0.0, paused=2.0 * HOUR)
    queue.run(5 * HOUR, paused=4.0 * HOUR)

    found = queue.why("job")
    times = [(round(each.run), round(each.gave_way)) for each in found.timeline]
    assert times == [(HOUR, 2 * HOUR), (HOUR, 4 * HOUR)]
    assert "It gave way to other jobs for 4" in found.summary
    report = waits.report(queue.store)
    assert round(report.by_task[0].run.max) == HOUR
    assert report.load.busy_slots == pytest.approx(0.25, abs=0.01)
    assert stored.read_store(queue.store).attempts.run.round().tolist() == [HOUR, HOUR]


def test_a_job_can_wait_behind_an_attempt_that_was_not_its_jobs_last(queue):
    queue.start_worker()
    queue.add("flaky", VIDEO)
    queue.add("job")
    queue.run(2 * HOUR, VIDEO, ending="failed", retry_in=HOUR)
    queue.run(1)
    found = queue.why("job")
    assert (hours(found.causes), found.behind[0].task) == ({"queued": 2}, "video")


def test_a_deferral_has_no_cost_until_it_is_over(queue):
    queue.start_worker()
    queue.add("job")
    queue.run(1, ending="deferred", retry_in=HOUR)
    assert waits.report(queue.store).deferral_costs == []
    queue.wait(HOUR)
    queue.run(1)
    [cost] = waits.report(queue.store).deferral_costs
    assert cost.seconds == pytest.approx(HOUR, abs=60)


def test_a_worker_that_has_gone_silent_is_pointed_out(queue):
    queue.start_worker()
    queue.add("job")
    queue.wait(3 * HOUR)
    assert "heard from for 3 h" in queue.why("job").summary


def test_a_job_that_is_not_due_tells_of_a_pause_that_awaits_it(queue):
    queue.start_worker()
    queue.add("job", delay=HOUR)
    queue.store.control.pause("task", "mail")
    found = queue.why("job")
    assert (found.cause, found.estimated_start) == ("scheduled", None)
    assert "sooner jobs resume --task mail" in found.summary


def test_a_job_that_is_handed_back_waits_from_then(queue):
    queue.add("job")
    queue.start_worker()
    queue.run(5 * HOUR, ending="interrupted", retry_in=0)
    queue.store.workers.renew(queue.worker, 0)
    queue.wait(2 * HOUR)
    assert hours(queue.why("job").causes) == {"no_worker": 2}


def test_a_job_retried_by_hand_keeps_its_first_attempt(queue):
    queue.add("job")
    queue.start_worker()
    queue.run(HOUR, ending="failed")
    queue.wait(2 * HOUR)
    queue.store.control.retry(Selection(ids=("job",)))
    queue.run(HOUR)
    found = queue.why("job")
    assert [step.ending for step in found.timeline] == ["failed", "succeeded"]
    assert hours(found.causes) == {}


def test_only_the_time_after_each_retry_by_hand_is_a_wait(queue):
    queue.add("job")
    queue.start_worker()
    for _ in range(2):
        queue.run(1, ending="failed", retry_in=HOUR)
        queue.wait(HOUR)
        queue.run(1, ending="failed")
        queue.wait(9 * HOUR)
        queue.store.control.retry(Selection())
    queue.store.control.pause("task", "mail")
    queue.wait(3 * HOUR)
    [row] = waits.report(queue.store).by_task
    assert hours(queue.why("job").causes) == hours(row.causes) == {"backoff": 2, "paused": 3}


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        (None, "no worker is running"),
        ({"queues": ("media",)}, "no worker takes queue default"),
        ({"tasks": ("video",)}, "knows the task mail"),
    ],
)
def test_a_job_that_no_worker_can_take_says_why(queue, spec, words):
    if spec:
        queue.start_worker(**spec)
    queue.add("job")
    queue.wait(HOUR)
    found = queue.why("job")
    assert (found.cause, found.estimated_start) == ("no_worker", None)
    assert words in found.summary


def test_a_gate_counts_as_closed_between_its_workers_renewals(queue):
    queue.start_worker()
    queue.add("job")
    queue.wait(HOUR)
    queue.store.workers.renew(queue.worker, 1e6)
    with queue.store.db.session() as session:
        session.query(
            "INSERT INTO sooner.hold (reason, scope, name, worker, since, until)"
            " SELECT 'gate', 'queue', 'default', id, started_at, seen_at FROM sooner.worker_session"
        )
    assert queue.why("job").cause == "gate"


@pytest.mark.parametrize(
    ("policy", "job", "ahead", "minutes"),
    [
        ("fifo", "mail9", {"video": 20, "mail": 9}, 60 + (20 * 60 + 9) / 2),
        # Short jobs overtake, and get half of the time meanwhile.
        ("learned", "mail9", {"video": 1, "mail": 9}, 60 + 9),
        ("learned", "video5", {"video": 3, "mail": 10}, 60 + 10 + 60),
    ],
)
def test_a_queued_job_gets_the_work_ahead_and_an_estimated_start(
    queue, policy, job, ahead, minutes
):
    queue.start_worker(slots=2, policy=policy)
    queue.teach(MAIL, 60)
    queue.teach(VIDEO, HOUR)
    queue.add_many(22, VIDEO)
    queue.add_many(10, MAIL)
    queue.add_many(50, Kind("stopped", 9, "urgent"))
    queue.store.control.pause("queue", "stopped")
    queue.claim(VIDEO), queue.claim(VIDEO)
    found = queue.why(job)
    assert found.cause == "queued"
    assert {each.task: each.jobs for each in found.ahead} == ahead
    assert (found.estimated_start - found.at) / 60 == pytest.approx(minutes, rel=0.1)


def test_an_estimated_start_heeds_reserved_slots_and_limits(queue):
    queue.start_worker(slots=4, reserve=3, limits={"video": (LimitRule("video", 1),)})
    for kind in (MAIL, SWEEP, VIDEO):
        queue.teach(kind, 60)
    queue.add_many(4, MAIL)
    for _ in range(4):
        queue.claim(MAIL)
    queue.add_many(21, SWEEP)
    found = queue.why("sweep20")
    assert (found.estimated_start - found.at) / 60 == pytest.approx(20, abs=1)
    queue.add("limited", VIDEO)
    queue.add("second", VIDEO)
    assert queue.why("second").forecast.start / 60 == pytest.approx(2, abs=0.2)


def test_a_folded_job_points_to_its_survivor_and_is_counted(queue):
    for id in "abc":
        queue.add(id, coalesce="key")
    queue.start_worker()
    assert (queue.why("c").folded_into, queue.why("c").state) == ("a", "blocked")
    claim = queue.claim()
    queue.add("d", coalesce="key")
    assert queue.why("d").waiting_for == {"a": "running"}
    queue.store.claims.settle(
        [Outcome(claim.seq, claim.token, "succeeded", queue.now(), queue.now())]
    )
    assert (queue.why("a").folds, queue.why("c").state) == (2, "succeeded")
    report = waits.report(queue.store)
    assert (report.samples, report.folds, report.waiting) == (2, 2, 1)


def test_a_cancelled_fold_was_never_queued_and_is_not_counted(queue):
    for id in "abc":
        queue.add(id, coalesce="key")
    queue.wait(HOUR)
    queue.store.control.cancel(Selection(ids=("c",)))
    assert (hours(queue.why("c").causes), queue.why("a").folds) == ({"dependency": 1}, 1)


def test_a_folded_job_keeps_its_failure_when_its_survivor_is_retried_alone(queue):
    for id in "ab":
        queue.add(id, coalesce="key")
    queue.start_worker()
    queue.run(1, ending="failed")
    queue.store.control.retry(Selection(ids=("a",)))
    queue.run(1)
    assert queue.why("b").summary.startswith("It failed with job a")
    assert "succeeded" not in queue.why("b").summary


def test_the_time_for_which_a_job_lay_cancelled_is_no_wait(queue):
    queue.add("job")
    queue.store.control.cancel(Selection())
    queue.wait(HOUR)
    queue.store.control.retry(Selection())
    assert hours(queue.why("job").causes) == {}


def test_a_dependent_that_is_retried_by_hand_waits_for_its_parent_from_then(queue):
    queue.start_worker()
    queue.add("parent", VIDEO)
    queue.add("job", after=("parent",))
    queue.run(1, VIDEO, ending="failed")
    queue.wait(9 * HOUR)
    queue.store.control.retry(Selection())
    queue.run(2 * HOUR, VIDEO)
    assert hours(queue.why("job").causes) == {"dependency": 2}


def test_a_wait_that_nothing_blocked_is_not_blamed_on_a_dependency(queue):
    queue.add("job")
    with queue.store.db.session() as session:
        session.query("UPDATE sooner.job SET enqueued_at = enqueued_at - 3600")
    assert hours(waits.report(queue.store).causes) == {"scheduled": 1}


def test_a_job_that_never_ran_tells_how_it_ended(queue):
    queue.add("stale", expires=HOUR)
    queue.add("child", after=("stale",))
    queue.wait(HOUR + 1)
    queue.store.maintenance.expire()
    assert hours(queue.why("stale").causes) == {"no_worker": 1}
    assert hours(queue.why("child").causes) == {"dependency": 1}
    assert "job stale, which expired" in queue.why("child").summary


def test_a_lane_that_never_gets_to_run_is_still_judged(queue):
    queue.start_worker()
    queue.add_many(25, SWEEP)
    queue.add("tomorrow", SWEEP, delay=24 * HOUR)
    queue.add("hog", URGENT)
    queue.claim(URGENT)
    queue.wait(HOUR)
    lane = waits.report(queue.store).by_lane[-1]
    assert (lane.n, lane.verdict, lane.run.p50) == (25, "starved", None)


def test_any_part_of_a_backlog_shows_it_to_be_saturated(queue, monkeypatch):
    monkeypatch.setattr(stored, "AROUND", 3)
    queue.start_worker()
    queue.add_many(30, MAIL)
    for _ in range(20):
        queue.run(HOUR)

    def seen(**window):
        report = waits.report(queue.store, **window)
        return report.samples, report.by_lane[0].verdict, list(hours(report.causes))

    assert seen() == (30, "saturated", ["queued"])
    assert seen(since=queue.now() - 4.5 * HOUR) == (15, "saturated", ["queued"])
    assert seen(limit=6) == (8, "saturated", ["queued"])
    assert hours(queue.why("mail10").causes) == {"queued": 10}
    assert hours(queue.why("mail29").causes) == {"queued": 20}
    list(queue.store.maintenance.prune(Retention(jobs=5)))
    assert seen() == (15, "saturated", ["queued"])


def test_a_history_longer_than_a_page_is_read_whole(queue):
    queue.add_many(history.PAGE + 1, MAIL)
    assert waits.report(queue.store).samples == history.PAGE + 1


def test_labels_and_sizes_are_read(queue):
    for label in "abc":
        queue.add(label, MAIL._replace(label=label), size=12)
    ledger = waits.read_store(queue.store)
    assert [ledger.lines[line].label for line in ledger.attempts.line] == ["a", "b", "c"]
    assert ledger.attempts.size.tolist() == [12] * 3


def test_the_manuals_python_runs(queue, url, tmp_path, monkeypatch, capsys):
    manual = (Path(__file__).parents[3] / "docs" / "diagnose.md").read_text()
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "worker.log", [attempt("a", 0, 1, 1, queue="gpu-1")])
    queue.add("job")
    with closing(App(url)) as app:
        names = {"app": app, "job": app.job("job")}
        exec(manual.split("```python")[1].split("```")[0], names)
    assert "no worker is running" in capsys.readouterr().out
    assert names["report"].by_queue[0].queue == "gpu"


def test_the_commands_read_a_store(queue, url):
    def run(*arguments):
        return CliRunner().invoke(main, [*arguments, "--url", str(url)])

    assert run("report").output == "no samples\n"
    assert waits.report(queue.store, limit=10).samples == 0
    queue.add("job")
    assert json.loads(run("report", "--since", "1h", "--json").output)["samples"] == 1
    assert json.loads(run("why", "job", "--json").output)["cause"] == "no_worker"
    assert "no worker is running" in run("why", "job").output
    assert "there is no job 'other'" in run("why", "other").output
    for id in ("\0", "\udcff"):
        with pytest.raises(JobNotFound):
            waits.why(queue.store, id)


@pytest.mark.parametrize("command", [["report"], ["why", "job"]])
def test_looking_creates_no_store(command, tmp_path):
    result = CliRunner().invoke(main, [*command, "--url", str(tmp_path / "none.db")])
    assert (result.exit_code, list(tmp_path.iterdir())) == (1, [])
