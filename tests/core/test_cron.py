"""When schedules fire, and that each tick gives one job."""

import sys
import time
from contextlib import closing
from datetime import UTC, datetime, timedelta, tzinfo
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

import sooner
from sooner.core.cron import Cron
from sooner.core.records import Selection
from sooner.dispatch.services.scheduler import Scheduler

PARIS = ZoneInfo("Europe/Paris")


def ticks(schedule, after, until):
    found = []
    while (after := schedule.next_after(after)) <= until:
        found.append(after)
    return found


@pytest.mark.parametrize(("month", "day", "hours"), [(3, 29, 23), (10, 25, 25)])
def test_clock_change_gives_hourly_its_hours_and_daily_one_tick(month, day, hours):
    start, end = (datetime(2026, month, d, tzinfo=PARIS).timestamp() - 1 for d in (day, day + 1))
    assert len(ticks(Cron("0 * * * *", PARIS), start, end)) == hours
    for hour in range(5):
        assert len(ticks(Cron(f"30 {hour} * * *", PARIS), start, end)) == 1
        assert len(ticks(Cron(f"10,20 30 {hour} * * *", PARIS), start, end)) == 2


@given(
    st.sampled_from(["*/20 * * * *", "30 2 * * *", "0 9 * * MON-FRI", "@every 7m"]),
    st.integers(0, 3 * 86400),
    st.integers(0, 2 * 86400),
)
def test_latest_tick_is_the_last_of_those_missed(expression, offset, gap):
    schedule = Cron(expression, PARIS)
    after = datetime(2026, 10, 23, tzinfo=PARIS).timestamp() + offset
    assert schedule.latest(after, after + gap) == max(
        ticks(schedule, after, after + gap), default=None
    )


@pytest.fixture
def jobs_at(monkeypatch):
    """Set SQLite's clock, have each worker tick, and count the jobs."""

    def jobs_at(now, app, workers):
        monkeypatch.setattr(time, "time", lambda: now)
        for worker in workers:
            worker.work()
        return app.store.jobs.counts()["ready"]

    return jobs_at


def test_each_tick_gives_one_job_across_workers_and_an_outage_gives_one(embedded, jobs_at):
    embedded.cron("* * * * *", name="sweep")(lambda: None)
    workers, now = [Scheduler(embedded) for _ in range(3)], time.time()

    def jobs_by(minutes, tickers):
        return jobs_at(now + 60 * minutes, embedded, tickers)

    assert jobs_by(0, workers) == 0
    first = jobs_by(2, workers)
    assert (first, jobs_by(3, workers), jobs_by(3, [Scheduler(embedded)])) == (1, 2, 2)
    assert jobs_by(600, [Scheduler(embedded), *workers]) == 3


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize(("step", "again"), [(90, [0, 1, 2]), (3600, [1, 2, 3])])
def test_clock_that_steps_back_repeats_no_lone_tick_and_stops_no_schedule(
    embedded, jobs_at, step, again, stored
):
    clock = [time.time() // 120 * 120 + 100]
    jobs_at(clock[0], embedded, [])
    if stored:
        embedded.schedule("sweep", "*/2 * * * *", embedded.task(name="sweep")(lambda: None))
    else:
        embedded.cron("*/2 * * * *", name="sweep")(lambda: None)
    worker = Scheduler(embedded)

    def jobs_after(seconds):
        clock[0] += seconds
        return jobs_at(clock[0], embedded, [worker, Scheduler(embedded)])

    assert (jobs_after(0), jobs_after(30), jobs_after(-step)) == (0, 1, 1)
    assert [jobs_after(120) - 1 for _ in range(3)] == again


def test_a_schedule_in_utc_needs_no_time_zone_database(embedded, jobs_at, monkeypatch):
    monkeypatch.setattr("zoneinfo._tzpath.TZPATH", ())
    monkeypatch.setitem(sys.modules, "tzdata", None)
    monkeypatch.setitem(sys.modules, "tzdata.zoneinfo", None)
    ZoneInfo.clear_cache(only_keys=["UTC"])
    embedded.cron("* * * * *", name="sweep")(lambda: None)
    workers, now = [Scheduler(embedded)], time.time()
    assert [jobs_at(now + seconds, embedded, workers) for seconds in (0, 60)] == [0, 1]


def test_going_back_to_a_schedule_does_not_repeat_a_tick_of_the_one_between(sqlite_url, jobs_at):
    hour = datetime.now(PARIS).timestamp() // 3600 * 3600

    def deploy(expression, minutes):
        with closing(sooner.App(sqlite_url)) as app:
            app.cron(expression, name="sweep")(lambda: None)
            return jobs_at(hour + 60 * minutes, app, [Scheduler(app)])

    assert deploy("0 * * * *", 0) == deploy("0,30 * * * *", 5) == 0
    assert deploy("0,30 * * * *", 185) == deploy("0 * * * *", 190) == 1


@pytest.mark.parametrize(
    ("expression", "tz", "message"),
    [
        ("61 * * * *", "UTC", "Bad minute"),
        ("*/90 * * * * *", "UTC", "a step of 90 .* app.every"),
        ("5,10-50/90 * * * *", "UTC", "a step of 90"),
        ("0 */36 * * *", "UTC", "a step of 36"),
        ("0 0 */45 * *", "UTC", "a step of 45"),
        ("@every 0s", "UTC", "bad cron expression"),
        ("@every 99999999d", "UTC", "100 years"),
        ("* * *", "UTC", "bad cron expression"),
        ("0 0 31 2 *", "UTC", "bad cron expression"),
        ("* * * * *", tzinfo(), "unknown time zone"),
        ("* * * * *", "Mars/Olympus", "unknown time zone"),
    ],
)
def test_bad_schedule_is_refused_where_it_is_declared(embedded, expression, tz, message):
    with pytest.raises(sooner.InvalidInput, match=message):
        embedded.cron(expression, tz=tz)


def test_cron_task_must_need_no_arguments(embedded):
    with pytest.raises(sooner.InvalidInput, match="no arguments"):
        embedded.cron("* * * * *", name="sweep")(lambda day: None)


@pytest.mark.parametrize(
    ("nickname", "expression"), [("@midnight", "0 0 * * *"), ("@ANNUALLY", "0 0 1 1 *")]
)
def test_every_nickname_of_crontab_is_known(nickname, expression):
    assert Cron(nickname).next_after(1e9) == Cron(expression).next_after(1e9)


def test_interval_ticks_evenly_and_gives_one_job_a_tick_across_workers(embedded, jobs_at):
    embedded.every(timedelta(seconds=90), name="sweep", queue="chores")(lambda: None)
    [(schedule, _)] = embedded.crons
    assert ticks(schedule, 9000, 9300) == [9090, 9180, 9270]
    workers, start = [Scheduler(embedded) for _ in range(2)], schedule.next_after(time.time())

    def jobs_by(seconds):
        return jobs_at(start + seconds, embedded, workers)

    assert jobs_by(-1) == 0
    assert [jobs_by(seconds) for seconds in (0, 89, 90, 179, 180, 9000)] == [1, 1, 2, 2, 3, 4]
    assert embedded.store.jobs.count(Selection(queue="chores")) == 4


@pytest.mark.parametrize("seconds", [0, 1.5, "90", lambda: None])
def test_interval_must_be_whole_seconds(embedded, seconds):
    with pytest.raises(sooner.InvalidInput, match="every"):
        embedded.every(seconds)


def test_step_as_long_as_its_field_is_taken():
    assert Cron("*/60 */24 * * *").next_after(1e9) == Cron("@daily").next_after(1e9)


def test_celerys_first_week_and_monday_is_the_first_monday():
    found = ticks(Cron("0 9 * * MON#1"), 1e9, 1e9 + 365 * 86400)
    days = [datetime.fromtimestamp(tick, UTC) for tick in found]
    assert len(days) == 12
    assert all(day.weekday() == 0 and day.day <= 7 for day in days)
