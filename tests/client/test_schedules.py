"""Schedules that are made, changed and removed at run time."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, date, datetime, timedelta, timezone
from uuid import UUID

import pytest
from click.testing import CliRunner

import sooner
from sooner.cli.schedules import schedules
from sooner.core.records import Selection, WorkerSpec
from sooner.dispatch.dispatcher import Dispatcher
from sooner.dispatch.services import scheduler
from sooner.dispatch.services.scheduler import Scheduler, declared
from sooner.insight.schedules import listed, statuses
from sooner.scheduling.planner import Capacity
from sooner.scheduling.policies import Settings
from sooner.store import database_at
from sooner.store.engines.sqlite import engine as sqlite
from sooner.store.engines.sqlite import space as sqlite_space
from sooner.store.migrate import MIGRATIONS, migrate
from sooner.testing import run_jobs
from tests.servers import wait_for
from tests.store.driver import Driver


@pytest.fixture
def digest(app):
    @app.task(name="digest", queue="mail", tenant=lambda account, day=None: account)
    def digest(account: str, day: date | None = None):
        job = sooner.current_job()
        return [job.tenant, job.queue, job.meta, repr(day)]

    return digest


def pass_time(app, days):
    with app.store.db.session() as session:
        sql = "UPDATE sooner.schedule SET next_at = next_at - :s, set_at = set_at - :s"
        session.query(sql, s=days * 86400.0)


def tick(app):
    Scheduler(app).work()
    return app.store.jobs.count(Selection())


def test_tick_builds_its_job_as_any_enqueue_does(app, digest):
    app.on_enqueue(lambda job: job.meta.update(hook=True))
    args = {"account": "acme", "day": date(2024, 2, 29)}
    app.schedule("acme", "@yearly", digest.using(meta={"a": 1}), tz="Europe/Paris", args=args)
    assert tick(app) == 0
    pass_time(app, 4000)
    assert (tick(app), tick(app)) == (1, 1)
    [job] = run_jobs(app)
    assert job.result(0) == ["acme", "mail", {"a": 1, "hook": True}, "datetime.date(2024, 2, 29)"]


def test_a_schedule_keeps_its_last_tick_and_job_however_it_was_made(app, digest):
    app.cron("@yearly", name="sweep")(lambda: None)
    app.schedule("acme", "@yearly", digest, args=("acme",))
    assert tick(app) == 0
    pass_time(app, 4000)
    assert tick(app) == 2
    rows = [
        row for each in (True, False) for row in app.store.schedules.page("", "", 9, declared=each)
    ]
    assert [app.store.jobs.get(row.last_job).task for row in rows] == ["sweep", "digest"]
    new_year = datetime(datetime.now(UTC).year, 1, 1, tzinfo=UTC).timestamp()
    assert [row.last_at for row in rows] == [new_year] * 2
    assert [each.name for each in app.schedules()] == ["acme"]


def test_ticks_that_made_no_job_are_counted_as_missed(app, digest):
    def missed():
        [status] = statuses(app.store, listed(app.store))
        return status.missed, status.overdue

    app.schedule("acme", "@every 1000d", digest, args=("acme",))
    pass_time(app, 4000)
    assert missed() == (4, True)
    assert (tick(app), missed()) == (1, (3, False))
    app.on_enqueue(lambda job: 1 / 0)
    app.store.db.query("UPDATE sooner.schedule SET last_at = last_at - 2000 * 86400.0")
    app.store.db.query("UPDATE sooner.schedule SET missed_at = missed_at - 2000 * 86400.0")
    for in_a_row in (1, 2):
        pass_time(app, 1000)
        assert (tick(app), missed()) == (1, (in_a_row, False))


def test_a_run_that_is_asked_for_outlasts_a_restart_and_moves_no_tick(app, url):
    def cli(*arguments):
        return CliRunner().invoke(schedules, [*arguments, "--url", url])

    app.cron("@yearly", name="sweep")(lambda: None)
    spec = WorkerSpec("gone", tasks=("sweep",), code="one", schedules=tuple(declared(app)))
    app.store.workers.register(spec, 0)
    assert tick(app) == 0
    assert cli("list", "--json").stdout.strip() == "[]"
    [before] = json.loads(cli("list", "--all", "--json").stdout)
    assert cli("run", before["name"]).exit_code == cli("run", before["name"]).exit_code == 0
    assert (tick(app), tick(app)) == (1, 1)
    Driver(app.store).drain()
    [after] = json.loads(cli("list", "--all", "--json").stdout)
    assert after["next_at"] == before["next_at"]
    assert (after["state"], after["missed"]) == ("succeeded", 0)
    assert app.store.jobs.count(Selection(schedule=after["name"])) == 1
    assert "succeeded" in cli("list", "--all").stdout
    assert "there is no schedule" in str(cli("run", "absent").exception)


def test_a_declared_schedule_comes_back_after_a_restore_that_lacks_it(app):
    app.cron("@yearly", name="sweep")(lambda: None)
    worker = Scheduler(app)
    worker.work()
    with app.store.db.session() as session:
        session.query("DELETE FROM sooner.schedule")
    worker.work()
    worker.work()
    pass_time(app, 400)
    worker.work()
    assert app.store.jobs.count(Selection()) == 1


@pytest.mark.parametrize(("days_ago", "jobs"), [(0, 0), (400, 1)])
def test_the_upgrade_repeats_no_tick_of_a_declared_schedule_and_loses_none(
    url, monkeypatch, days_ago, jobs
):
    with closing(database_at(url)) as db, monkeypatch.context() as patch:
        patch.setattr(sys.modules[migrate.__module__], "MIGRATIONS", MIGRATIONS[:2])
        migrate(db, create=True)
        sql = "INSERT INTO sooner.mark VALUES ('cron sweep 0 0 1 1 * Europe/Paris', {now} - :ago)"
        with db.session() as session:
            session.query(sql, ago=days_ago * 86400.0)
    with closing(sooner.App(url)) as app:
        app.cron("@yearly", tz="Europe/Paris", name="sweep")(lambda: None)
        assert (tick(app), tick(app)) == (jobs, jobs)


def test_each_tick_gives_one_job_across_workers(app, digest, monkeypatch):
    app.cron("@yearly", name="sweep")(lambda: ["declared"])
    tick(app)
    monkeypatch.setattr(scheduler, "BATCH", 7)
    for n in range(40):
        app.schedule(f"s{n}", "@yearly", digest, args=(f"t{n}",))
    pass_time(app, 400)
    with ThreadPoolExecutor(4) as workers:
        list(workers.map(tick, [app] * 40))
    assert tick(app) == 41
    assert len({job.result(0)[0] for job in run_jobs(app)}) == 41


def test_setting_it_again_keeps_a_due_tick_and_new_times_start_from_now(app, digest):
    for name in ("same", "changed", "removed"):
        app.schedule(name, "@yearly", digest, args=("old",))
    pass_time(app, 400)
    app.schedule("same", "@yearly", digest, args=("new",))
    app.schedule("changed", "@yearly", digest, tz=timezone(timedelta(hours=-3)), args=("x",))
    assert (app.unschedule("removed"), app.unschedule("removed")) == (True, False)
    assert tick(app) == 1
    assert run_jobs(app)[0].result(0)[0] == "new"
    changed, same = app.schedules()
    assert (changed.tz, changed.next_at.hour, same.args) == ("-0300", 3, {"account": "new"})
    assert app.schedules("s") == app.schedules(after="changed") == [same]
    assert app.schedules(limit=1) == [changed]


def test_schedule_that_is_removed_as_its_job_is_built_gives_no_job(app, digest):
    app.schedule("acme", "@yearly", digest, args=("acme",))
    app.on_enqueue(lambda job: app.unschedule("acme"))
    pass_time(app, 400)
    assert tick(app) == 0


def test_a_hook_that_raises_skips_only_its_own_tick(app, digest, caplog):
    app.on_enqueue(lambda job: 1 / (job.tenant != "bad"))
    for name in ("bad", "good"):
        app.schedule(name, "@yearly", digest, args=(name,))
    pass_time(app, 400)
    assert (tick(app), tick(app)) == (1, 1)
    assert caplog.text.count("skipped a tick of 1 schedule(s), such as 'bad'") == 1


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
def test_a_tick_that_finds_the_disk_full_holds_up_no_job_and_stays_due(app, digest, monkeypatch):
    waiting = digest.enqueue("acme")
    app.schedule("acme", "@yearly", digest, args=("acme",))
    pass_time(app, 400)
    spec = WorkerSpec("worker", slots=1)
    with monkeypatch.context() as patch:
        nearly_full = sqlite_space.DiskSpace(1 << 30, headroom=1 << 30, plenty=False, tight=False)
        patch.setattr(sqlite, "make_room", lambda path: nearly_full)
        app.store.close()
        Scheduler(app).work()
        with closing(Dispatcher(app.store, spec, Settings())) as worker:
            worker.tick()
            assert worker.claim(Capacity(1))[0].claims[0].id == waiting.id
    assert (app.store.jobs.count(Selection()), tick(app)) == (1, 2)


def test_schedule_waits_for_a_worker_with_its_task_and_a_misfit_is_kept(app, digest, url):
    with closing(sooner.App(url)) as other:
        other.task(name="other")(lambda: None)
        other.schedule("acme", "@yearly", other.remote("digest"), args={"typo": 1})
        pass_time(app, 400)
        assert tick(other) == 0
    assert tick(app) == 1


def test_schedule_goes_on_from_now_after_the_clock_steps_back(app, digest):
    app.schedule("acme", "@yearly", digest, args=("acme",))
    before = app.schedules()
    pass_time(app, -4000)
    assert (tick(app), app.schedules()) == (0, before)


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
def test_bad_schedule_is_refused_when_it_is_made(app, digest):
    for cause, arguments, args in [
        ("bad cron", ("s", "nope", digest), ("a",)),
        ("account", ("s", "@daily", digest), ()),
        ("takes a dict", ("s", "@daily", digest), "acme"),
        ("no id=", ("s", "@daily", digest.using(id="one")), ("a",)),
        ("takes a task", ("s", "@daily", "digest"), ("a",)),
        ("name", ("", "@daily", digest), ("a",)),
    ]:
        with pytest.raises(sooner.InvalidInput, match=cause):
            app.schedule(*arguments, args=args)
    assert not app.schedules()


def test_running_workers_follow_the_command_line(local):
    project = local
    project.tasks("""
        @app.task(queue="mail")
        def digest(account: str):
            note("ran", account)
    """)
    project.worker()
    project.sooner(
        "schedules", "set", "a", "* * * * * *", "shop.digest", "--args", '{"account":"a"}'
    )
    wait_for(lambda: len(project.notes("ran")) >= 2)
    [listed] = json.loads(project.sooner("schedules", "list", "--json").stdout)
    assert (listed["name"], listed["args"]) == ("a", {"account": "a"})
    project.sooner("schedules", "remove", "a")
    assert not project.module.app.schedules()


def test_a_listed_schedules_arguments_can_be_used_again(embedded):
    @embedded.task
    def report(account: UUID, days): ...

    args = {"account": UUID(int=7), "days": (1, 2)}
    embedded.schedule("report", "@daily", report, args=args)
    assert embedded.schedules()[0].args == args
    other = sooner.App()
    other.use(embedded.store.db)
    assert other.schedules()[0].args == {"account": str(UUID(int=7)), "days": [1, 2]}


@pytest.mark.parametrize("by_name", [True, False])
def test_schedule_keeps_the_options_it_was_given_whatever_its_task_comes_to_have(app, by_name):
    task = app.remote("ship") if by_name else app.task(name="ship")(lambda: None)
    given = task.using(queue="default", id=None).using(priority=0, delay=0)
    app.schedule("given", "@yearly", given)
    app.schedule("plain", "@yearly", task)
    app.tasks.clear()
    app.task(name="ship", queue="mail", priority=5, debounce=600)(lambda: None)
    pass_time(app, 400)
    assert tick(app) == 2
    [job] = run_jobs(app)
    record = app.store.jobs.get(job.id)
    assert (record.queue, record.priority) == ("default", 0)
    assert app.store.jobs.count(Selection(queue="mail")) == 1


def test_interval_can_be_stored_and_a_step_that_is_now_refused_still_ticks(app, digest):
    for name in ("interval", "old"):
        app.schedule(name, "@every 365d", digest, args=(name,))
    with app.store.db.session() as session:
        session.query("UPDATE sooner.schedule SET expression = '0 0 1 */18 *' WHERE name = 'old'")
    pass_time(app, 400)
    assert tick(app) == 2
