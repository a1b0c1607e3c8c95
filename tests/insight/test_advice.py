"""Each piece of advice appears in an incident where following it shortens the wait.

An incident is a generator. It stages the trouble, yields, and then follows the advice. It is played
twice, once without that second half, and the waits of task `work` are compared.
"""

import ast
import inspect
import re
from contextlib import closing
from itertools import cycle

import psycopg
import pytest

from sooner.core.attempts import Failure
from sooner.core.limits import LimitRule
from sooner.core.records import BatchRule, Selection, WorkerSpec
from sooner.insight import alerts, obstacles
from sooner.insight.causes import ADVICE, TABLE
from sooner.insight.report import verdicts
from sooner.insight.status import status
from sooner.store import open_store
from sooner.store.fleet.schedules import ScheduleRow
from sooner.store.fleet.workers import ExternalWorker
from sooner.store.vacuum.upkeep import NOTABLE_XIDS
from sooner.waits import report_logs
from tests.insight.fleet import LEASE, Act, Fleet
from tests.insight.report.captures import attempt, event, write
from tests.insight.report.test_shakenfist import busy_slot, deferrals
from tests.web.staging import sqlite_only

TEXTS = {key: row.advice for key, row in TABLE.items() if row.advice} | ADVICE
INCIDENTS, TESTED = [], set()
BEFORE, AFTER = 5, 12  # the seconds for which an incident runs before and after the advice


def given(key, text):
    return bool(re.search(".*".join(map(re.escape, re.split("{.*?}", TEXTS[key]))), text))


def advice_in(fleet):
    found = [*fleet.status().alerts, *fleet.report().by_lane]
    return "\n".join(each.advice for each in found)


def covers(*keys):
    TESTED.update(keys)
    return lambda test: test


def incident(*keys, never=()):
    """Register an incident in which the advice `keys` must be given, and `never` must not."""
    TESTED.update(keys)
    return lambda stage: INCIDENTS.append(pytest.param(stage, keys, never, id=stage.__name__))


def redeploy(fleet, slots, **spec):
    for worker in fleet.workers:
        if worker.alive:
            worker.stop()
    return fleet.start(slots, **spec)


@incident("slots", "queued", "own_lane", never=["enough_slots", "other_jobs", "bursts"])
def too_few_slots(fleet):
    fleet.acts["work"] = Act(4)
    fleet.start(1)
    fleet.add(20)
    yield
    fleet.start(8)


@incident("enough_slots", never=["slots"])
def a_backlog_that_will_pass(fleet):
    fleet.start(1)
    fleet.add(20)
    yield
    fleet.start(4)


@incident("slots", never=["at_limit", "limit", "limit_and_slots"])
def too_few_slots_under_a_generous_limit(fleet):
    fleet.acts["work"] = Act(4)
    fleet.start(1, limit=(limit := LimitRule("api", rate=2)))
    fleet.add(20)
    yield
    fleet.start(8, limit=limit)


@incident("at_limit", "limit", never=["slots", "enough_slots", "queued", "limit_and_slots"])
def a_tight_limit(fleet):
    fleet.start(4, limit=LimitRule("api", concurrency=1))
    fleet.add(20)
    yield
    redeploy(fleet, 4, limit=LimitRule("api", concurrency=4))


@incident("limit_and_slots", never=["at_limit", "slots", "enough_slots"])
def a_limit_as_tight_as_the_slots(fleet):
    fleet.start(1, limit=LimitRule("api", concurrency=1))
    fleet.add(20)
    yield
    redeploy(fleet, 4, limit=LimitRule("api", concurrency=4))


@incident("other_jobs", never=["slots", "enough_slots", "queued"])
def jobs_too_short_to_fill_the_slots(fleet):
    fleet.acts["work"] = Act(0.001)
    fleet.start(4, gap=0.5)
    fleet.add(150)
    yield
    fleet.start(4, gap=0.5)
    fleet.start(4, gap=0.5)


@incident("bursts", never=["queued", "other_jobs"])
def bursts(fleet):
    fleet.acts["work"] = Act(0.25)
    fleet.start(2)
    sizes = cycle([10, *[0] * 7])
    fleet.each_second.append(lambda: (jobs := next(sizes)) and fleet.add(jobs))
    fleet.run(6)
    yield
    sizes = cycle([1, 2])


@incident("consumers", never=["slots"])
def slow_consumers(fleet):
    fleet.start(None)
    fleet.add(20)
    yield
    fleet.start(None)
    fleet.start(None)


@incident("batch", never=["idle", "slots"])
def a_long_wait_for_full_batches(fleet):
    fleet.start(4, batches={"work": BatchRule(max_wait=4)})
    fleet.stream()
    yield
    redeploy(fleet, 4, batches={"work": BatchRule(max_wait=0.1)})


@incident("reserved", never=["slots", "enough_slots"])
def reserved_slots(fleet):
    fleet.start(4, reserve=3)
    fleet.add(20, priority=-1)
    yield
    redeploy(fleet, 4)


@incident("suspect", never=["slots", "enough_slots", "other_jobs"])
def a_job_that_must_run_alone(fleet):
    fleet.acts["huge"] = Act(60)
    fleet.add(task="huge")
    fleet.query("UPDATE sooner.job SET losses = 3")
    fleet.start(4)
    fleet.add(4)
    yield
    fleet.start(4)


@incident("all_reserved")
def only_reserved_slots(fleet):
    fleet.start(2, reserve=2)
    fleet.add(4, priority=-1)
    yield
    redeploy(fleet, 2)


@incident("idle", never=["slots", "enough_slots", "other_jobs"])
def a_stuck_worker(fleet):
    fleet.start(4).stuck = True
    fleet.add(4)
    yield
    redeploy(fleet, 4)


def starve(fleet):
    fleet.start(2)
    fleet.add(60, task="urgent", priority=5)
    fleet.add(10)


@incident("starved", never=["lower_lanes"])
def starved_and_given_slots(fleet):
    starve(fleet)
    yield
    fleet.start(10)


@incident("lane_share")
def starved_and_given_a_greater_share(fleet):
    starve(fleet)
    yield
    redeploy(fleet, 2, lane_share=0.8)


@incident("lower_lanes", never=["starved"])
def long_jobs_of_a_lower_lane(fleet):
    fleet.acts["sweep"] = Act(30)
    fleet.start(2)
    fleet.add(10, task="sweep", priority=-1)
    fleet.run(1)
    fleet.stream()
    yield
    redeploy(fleet, 2, reserve=1)


@incident("hogs", never=["queued"])
def jobs_that_hold_the_gil(fleet):
    fleet.acts["work"] = Act(hogs=True)
    fleet.start(4)
    fleet.add(24)
    yield
    fleet.acts["work"] = Act()


@incident("none_running", "no_worker", never=["slots", "unserved_queue"])
def no_worker(fleet):
    fleet.add(4)
    yield
    fleet.start(4)


@incident("admission")
def no_worker_to_admit_jobs(fleet):
    fleet.add(4)  # and make them as a caller's own transaction leaves jobs that have a key
    fleet.query("UPDATE sooner.job SET state = 'blocked', blocked_by = 'admission'")
    yield
    fleet.start(1)


@incident("unserved_queue", never=["unserved_task", "slots"])
def an_unserved_queue(fleet):
    fleet.start(4, queues=("default",))
    fleet.add(4, queue="mail")
    yield
    fleet.start(4, queues=("mail",))


@incident("dedicated", never=["unserved_task", "slots"])
def a_dedicated_queue(fleet):
    fleet.start(4, avoids=("gpu",))
    fleet.add(4, queue="gpu")
    assert "is dedicated" in fleet.status().alerts[0].summary
    yield
    fleet.start(4, queues=("gpu",))


@incident("unserved_task", never=["unserved_queue"])
def an_unknown_task(fleet):
    fleet.start(4, tasks=("other",))
    fleet.add(4)
    yield
    redeploy(fleet, 4, tasks=("other", "work"))


@incident("refused", never=["unserved_task"])
def calls_from_newer_code(fleet):
    fleet.acts["work"] = Act(0.1, "unstarted", 0, Failure("NotUnderstood", "no such argument"))
    fleet.start(4, code="old")
    fleet.add(4)
    yield
    fleet.acts["work"] = Act()
    fleet.start(4, code="new")


@incident("missing_key", never=["refused", "unserved_task"])
def secrets_under_a_newer_key(fleet):
    fleet.acts["work"] = Act(0.1, "unstarted", 0, Failure("MissingKey", "a secret needs a key"))
    fleet.start(4, code="old-key")
    fleet.add(4)
    yield
    fleet.acts["work"] = Act()
    fleet.start(4, code="both-keys")


def sent_to_celery(fleet):
    fleet.add(4)
    fleet.query("UPDATE sooner.job SET external = 'celery'")


def celery_runs_them(fleet):
    spec, worker = WorkerSpec("celery", tasks=("work",)), ExternalWorker("celery", 1, fleet.now)
    fleet.store.workers.register(spec, LEASE, worker)
    assert not {"unserved", "no_worker"} & {alert.cause for alert in fleet.status().alerts}
    fleet.query("UPDATE sooner.job SET state = 'running', started_at = {now}, worker = 1")


@incident("none_reporting", never=["none_running"])
def no_celery_worker(fleet):
    sent_to_celery(fleet)
    yield
    celery_runs_them(fleet)


@incident("external", never=["unserved_task"])
def no_celery_worker_for_one_task(fleet):
    fleet.start(1, tasks=("other",))
    sent_to_celery(fleet)
    yield
    celery_runs_them(fleet)


@incident("leaving", "all_stopping", never=["some_stopping", "slots"])
def the_only_worker_is_stopping(fleet):
    fleet.start(4).stopping = True
    fleet.add(4)
    yield
    fleet.start(4)


@incident("abandoned")
def jobs_of_a_dead_worker(fleet):
    fleet.add(2)
    fleet.start(2).alive = False
    fleet.run(LEASE)
    fleet.add(1, after=["job0"])
    yield
    fleet.start(2)
    fleet.run(10)


@incident("pause", "paused", never=["slots", "idle"])
def a_pause(fleet):
    fleet.store.control.pause("queue", "default")
    fleet.start(4)
    fleet.add(4)
    yield
    fleet.store.control.resume("queue", "default")


@incident("paused_tenants")
def many_paused_tenants(fleet):
    for number in range(11):
        fleet.store.control.pause("tenant", f"t{number}")
        fleet.add(2 if number else 1, tenant=f"t{number}", task="other" if number else "work")
    fleet.start(1)
    yield
    fleet.store.control.resume("tenant", "t0")


@incident("gate", never=["slots", "idle"])
def a_closed_gate(fleet):
    (worker := fleet.start(4)).gated = ("default",)
    fleet.add(4)
    yield
    worker.gated = ()


@incident("lock", never=["slots", "enough_slots"])
def one_lock(fleet):
    fleet.start(4)
    options = fleet.stream(3, lock="ledger")
    yield
    del options["lock"]
    fleet.store.control.cancel(Selection(states=("blocked",)))
    fleet.add(10)


@incident("lock_in_line", "slots", never=["lock"])
def many_locks_and_too_few_slots(fleet):
    fleet.acts["work"] = Act(4)
    fleet.start(1)
    for key in range(20):
        fleet.add(2, lock=str(key))
    yield
    fleet.start(10)


@incident("scheduled", never=["slots", "queued"])
def a_long_delay(fleet):
    fleet.start(2)
    options = fleet.stream(delay=4)
    yield
    options["delay"] = 0.5


@incident("dependency", never=["slots", "queued"])
def slow_parents(fleet):
    fleet.acts["parent"] = Act(4)
    fleet.start(8)
    fleet.each_second.append(lambda: fleet.add(after=[fleet.add(task="parent")]))
    yield
    fleet.acts["parent"] = Act(0.5)


def put_off_once(fleet, ending):
    """Put off each job for a while after its first attempt. Return how to change that while."""

    def for_seconds(seconds):
        fleet.acts["work"] = lambda job: Act(0.5, ending, seconds) if job.attempt == 1 else Act(0.5)

    fleet.start(2)
    fleet.stream()
    for_seconds(4)
    return for_seconds


@incident("backoff", never=["slots"])
def a_long_backoff(fleet):
    put_off_for = put_off_once(fleet, "failed")
    yield
    put_off_for(0.5)


@incident("defer", never=["slots"])
def a_long_deferral(fleet):
    put_off_for = put_off_once(fleet, "deferred")
    yield
    put_off_for(0.5)


@incident("suspended", never=["slots"])
def a_long_sleep(fleet):
    put_off_for = put_off_once(fleet, "suspended")
    yield
    put_off_for(0.5)


@incident("failing")
def a_failing_task(fleet):
    fleet.acts["work"] = Act(0.5, "failed", 1)
    fleet.start(2)
    fleet.add(4)
    yield
    assert fleet.store.jobs.get("job0").error.message == "boom"
    fleet.acts["work"] = Act(0.5)


@incident("backing_off", never=["failing"])
def failures_a_while_ago(fleet):
    fleet.acts["work"] = Act(0.5, "failed", 66)
    fleet.start(5)
    fleet.add(5)
    fleet.run(58)
    yield
    assert fleet.store.jobs.get("job0").error.message == "boom"
    fleet.acts["work"] = Act(0.5)


@incident("overrun")
def a_hung_job(fleet):
    fleet.acts["work"] = lambda claim: Act(1000 if claim.id == "job1" else 1)
    fleet.start(1)
    fleet.add(6)
    fleet.run(60)
    yield
    fleet.acts["work"] = lambda claim: Act(2, "timeout") if claim.id == "job1" else Act()
    redeploy(fleet, 1)


@incident("flood", never=["flood_outranks"])
def a_flood(fleet):
    fleet.start(2)
    fleet.add(200, tenant="flood", task="other")
    fleet.add(20, tenant="small")
    yield
    fleet.store.control.cancel(Selection(tenant="flood"))


@incident("flood_outranks", never=["flood"])
def a_flood_at_a_higher_priority(fleet):
    fleet.start(2)
    fleet.add(200, tenant="flood", task="other", priority=5)
    fleet.add(10, tenant="small")
    yield
    fleet.store.control.pause("tenant", "flood")


def waits_after(path, stage, keys, never, follow):
    """Play an incident, and add up the seconds that jobs wait after the advice was given."""
    with (
        pytest.MonkeyPatch.context() as monkeypatch,
        closing(open_store(str(path))) as store,
        closing(Fleet(store, monkeypatch)) as fleet,
    ):
        next(steps := stage(fleet))
        fleet.run(BEFORE)
        if follow:
            text = advice_in(fleet)
            assert [key for key in (*keys, *never) if given(key, text)] == list(keys), text
            next(steps, None)
        counts = []
        fleet.each_second.insert(0, lambda: counts.append(fleet.waiting()))
        fleet.run(AFTER)
        return sum(counts)


@pytest.mark.parametrize(("stage", "keys", "never"), INCIDENTS)
def test_following_the_advice_shortens_the_wait(tmp_path, stage, keys, never):
    followed = waits_after(tmp_path / "followed.db", stage, keys, never, follow=True)
    ignored = waits_after(tmp_path / "ignored.db", stage, keys, never, follow=False)
    assert followed < 0.75 * ignored


@sqlite_only
@pytest.mark.parametrize(
    ("key", "rule", "changes"),
    [
        ("at_limit", 1, [(8, 1)]),
        ("limit_and_slots", 2, [(8, 2), (2, 8)]),
        ("enough_slots", 4, [(2, 8)]),
    ],
)
def test_what_is_said_not_to_help_does_not(fleet, key, rule, changes):
    def jobs_in_5_s():
        before = fleet.waiting()
        fleet.run(5)
        return before - fleet.waiting()

    fleet.start(2, limit=LimitRule("api", concurrency=rule))
    fleet.add(60)
    fleet.run(1.5)
    pace = jobs_in_5_s()
    assert given(key, advice_in(fleet))
    for slots, concurrency in changes:
        redeploy(fleet, slots, limit=LimitRule("api", concurrency=concurrency))
        fleet.run(1.5)
        assert jobs_in_5_s() == pace


def test_two_causes_of_one_wait_are_named_in_the_order_in_which_to_remove_them(fleet):
    fleet.store.control.pause("task", "work")
    fleet.start(2, limit=LimitRule("api", concurrency=1))
    fleet.add(300)
    remedies = {
        "pause": lambda: fleet.store.control.resume("task", "work"),
        "at_limit": lambda: redeploy(fleet, 2, limit=LimitRule("api", concurrency=50)),
        "slots": lambda: redeploy(fleet, 8, limit=LimitRule("api", concurrency=50)),
    }
    paces = []
    for key, remedy in remedies.items():
        before = fleet.waiting()
        fleet.run(4.5)
        paces.append(before - fleet.waiting())
        [alert] = fleet.status().alerts
        assert given(key, alert.advice)
        remedy()
    assert paces == sorted(set(paces))


def test_two_causes_of_different_waits_each_get_their_alert(fleet):
    fleet.start(3, limit=LimitRule("api", concurrency=1))
    fleet.add(100, priority=1)
    fleet.add(400, task="other")
    fleet.run(4.5)
    limit, backlog = fleet.status().alerts
    assert given("at_limit", limit.advice) and limit.jobs == fleet.waiting()
    assert given("slots", backlog.advice) and backlog.jobs == fleet.waiting("other")


@covers("hold", "silent", "some_stopping")
@sqlite_only
@pytest.mark.parametrize("key", ["hold", "silent", "some_stopping"])
def test_trouble_that_is_said_to_pass_by_itself_does(fleet, key):
    limit = LimitRule("api", concurrency=10)
    fleet.add(4)
    first = fleet.start(1, limit=limit)
    fleet.start(1, limit=limit)
    fleet.store.limits.hold("api", 10 * (key == "hold"))
    first.alive, first.stopping = key != "silent", key == "some_stopping"
    fleet.run(6.5)
    assert given(key, advice_in(fleet))
    assert fleet.drain() < 2 * LEASE


@covers("pause_failing")
@sqlite_only
def test_pausing_a_failing_task_spares_its_retries(fleet):
    fleet.acts["work"] = Act(0.2, "failed", 0.5)
    fleet.start(1)
    fleet.add()
    fleet.run(6)
    assert given("pause_failing", advice_in(fleet))
    fleet.store.control.pause("task", "work")
    fleet.run(1)
    attempts = fleet.store.jobs.get("job0").attempt
    fleet.run(4)
    assert fleet.store.jobs.get("job0").attempt == attempts
    assert not given("pause_failing", advice_in(fleet))


@covers("missed_tick")
def test_a_worker_that_has_the_task_makes_the_missed_tick(local):
    shop = local.tasks("@app.task\ndef nightly():\n    note('ran')\n")
    store = shop.app.store
    store.workers.register(WorkerSpec("other", tasks=("other",), slots=1), 3600)
    row = ScheduleRow("stored", "0 3 * * *", "UTC", shop.nightly.name, "{}", "{}")
    store.schedules.save(row, lambda now: now - 86400)
    assert given("missed_tick", status(store).alerts[-1].advice)
    local.drain()
    assert local.notes("ran") and "missed_tick" not in [a.cause for a in status(store).alerts]


@covers("old_transaction")
@pytest.mark.parametrize("url", ["postgres"], indirect=True)
@pytest.mark.parametrize("holder", ["reader", "writer", "prepared"])
def test_an_old_transaction_is_named_until_it_ends(store, postgres, monkeypatch, holder):
    def told():
        return [each for each in status(store).alerts if each.cause == "old_transaction"]

    with psycopg.connect(postgres.url, application_name="report", autocommit=True) as other:
        other.execute("BEGIN ISOLATION LEVEL REPEATABLE READ")
        other.execute("SELECT 1" if holder == "reader" else "SELECT pg_current_xact_id()")
        name, end = f"process {other.info.backend_pid} (postgres, report)", "ROLLBACK"
        if holder == "prepared":
            other.execute("PREPARE TRANSACTION 'sale'")
            name, end = "prepared transaction sale (postgres)", "ROLLBACK PREPARED 'sale'"
        for _ in range(NOTABLE_XIDS + 1):
            store.db.query("SELECT pg_current_xact_id()::text")
        young = told()
        monkeypatch.setattr(alerts, "LONG_WAIT", 0.0)
        old = told()
        other.execute(end)
    assert name in old[0].summary and given("old_transaction", old[0].advice)
    assert young == told() == []


@pytest.fixture
def lane(tmp_path):
    return lambda lines: report_logs([write(tmp_path / "log", lines)]).by_lane[0]


@covers("delay_or_parents")
def test_a_log_of_shorter_delays_shows_shorter_waits(lane):
    def delayed(by):
        return lane(attempt(f"j{n}", n, n + by, 0.1, ready=n + by) for n in range(30))

    assert given("delay_or_parents", delayed(60).advice)
    assert delayed(1).wait.p90 < delayed(60).wait.p90 and not delayed(0).advice


@covers("unseen")
def test_a_log_that_starts_earlier_explains_the_wait(lane):
    long, *late = [event(600, 0, 600), *(event(601 + n / 10, 600, 0.1) for n in range(30))]
    assert given("unseen", lane(late).advice)
    assert lane([long, *late]).verdict == "saturated"


@covers("fuller_log")
def test_a_log_with_the_deferrals_settles_the_verdict(lane):
    assert given("fuller_log", lane(busy_slot(47)).advice)
    stated = [line for n in range(1, 600) for line in deferrals(f"op{n}", 0.1, 0.2, 0.4)]
    assert lane(stated + busy_slot(47)).doubt is None


def test_every_piece_of_advice_is_tested():
    assert TEXTS.keys() == TESTED


@pytest.mark.parametrize("module", [alerts, obstacles, verdicts])
def test_all_advice_comes_from_the_tables(module):
    """Advice that is written in place would escape the test above."""
    for node in ast.walk(ast.parse(inspect.getsource(module))):
        match node:
            case ast.Assign([target], value) | ast.AugAssign(target, _, value):
                values = [value] * ("advice" in ast.unparse(target))
            case ast.Call(ast.Name("Alert"), args):
                values = args[3:4]
            case ast.Call(ast.Name("Finding"), args):
                values = args[2:3]
            case _:
                values = []
        for part in (part for value in values for part in ast.walk(value)):
            assert not (isinstance(part, ast.Constant) and " " in str(part.value)), part.value
