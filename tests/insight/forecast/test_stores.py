"""Forecasts from a real store, with the test in the place of a worker."""

import pytest

from sooner.core.kinds import Kind
from sooner.core.limits import LimitRule
from sooner.core.records import Hold, NewJob
from sooner.insight.forecast import forecasts, playout
from sooner.insight.forecast.backlog import MAX_LINES, backlog_of
from sooner.insight.forecast.forecasts import Drain, Forecast
from sooner.insight.status import status
from sooner.scheduling.history import History
from sooner.store.queries import backlog
from sooner.store.queries.present import Snapshot
from tests.insight.report.test_stored import MAIL, SWEEP, VIDEO, Queue


class Watched(Queue):
    def wait(self, seconds):
        super().wait(seconds)
        for worker in self.store.workers.live():
            self.store.workers.renew(worker.id, 1e6)

    def forecast(self, id):
        return forecasts.forecast(self.store, id)

    def drain(self):
        return status(self.store).drain

    def needed(self, wait=10):
        return forecasts.slots_needed_now(self.store, wait)

    def close_gate(self):
        now = self.now()
        self.store.workers.renew(
            self.worker, 1e6, [Hold("gate", "queue", "default", now, now + 60)]
        )


@pytest.fixture
def queue(store):
    queue = Watched(store)
    for kind, seconds in (MAIL, 0.5), (SWEEP, 0.5), (VIDEO, 40):
        queue.teach(kind, seconds)
    return queue


@pytest.fixture
def sampling(monkeypatch):
    """Make a few thousand jobs count as a long backlog."""
    monkeypatch.setattr(backlog, "QUICK", backlog.Budget(150, 2500))


def about(seconds):
    return pytest.approx(seconds, rel=0.25)


def test_short_jobs_wait_for_the_long_ones_that_hold_every_slot(queue):
    queue.start_worker(slots=4)
    queue.add_many(4, VIDEO)
    for _ in range(4):
        queue.claim(VIDEO)
    queue.add_many(40, MAIL)
    assert queue.drain() == Drain("draining", about(45))
    first, last = queue.forecast("mail0"), queue.forecast("mail39")
    assert first.start == about(40) and first.start < last.start < last.end < last.latest
    queue.wait(20)
    assert queue.forecast("video0") == Forecast("running", 0, about(20), 0)


def test_a_new_task_is_unknown_however_short_the_others_are(queue):
    queue.start_worker(slots=4)
    queue.add_many(24, Kind("default", 0, "new"))
    assert queue.drain() == Drain("unknown", reason="run times are not learned yet")
    assert (queue.forecast("new23").status, queue.forecast("new23").start) == ("unknown", None)
    assert (queue.forecast("new0").start, queue.forecast("new0").end) == (0, None)


def test_a_playout_that_is_cut_off_does_not_blame_unlearned_run_times(queue, monkeypatch):
    monkeypatch.setattr(playout, "MAX_MOVES", 20)
    queue.start_worker(slots=1)
    queue.add_many(40, MAIL)
    reason = "the backlog is too complex to forecast"
    assert queue.forecast("mail39") == Forecast("unknown", reason=reason)
    assert (queue.drain().figure, queue.drain().note) == ("unknown", reason)


def test_a_closed_gate_a_pause_and_no_worker_are_held(queue):
    queue.add("job", MAIL._replace(tenant="acme"))
    assert queue.forecast("job") == Forecast("held", reason="no worker is running")
    queue.start_worker()
    assert queue.forecast("job").start == 0
    queue.close_gate()
    assert queue.forecast("job") == Forecast("held", reason="the gate on queue default is closed")
    assert queue.drain() == Drain("held", None, 1, "no ready job can start")
    assert queue.needed() == {"default": 1}
    queue.store.control.pause("tenant", "acme")
    assert queue.forecast("job").reason == "tenant acme is paused" and queue.needed() == {}


def test_background_jobs_get_only_the_slots_that_are_not_reserved(queue):
    queue.start_worker(slots=4, reserve=3)
    queue.add_many(40, SWEEP)
    assert queue.drain().seconds == about(20) and queue.forecast("sweep39").end == about(20)


def test_one_workers_reserved_slot_does_not_stand_in_for_anothers_busy_one(queue):
    for kind, spec in (SWEEP, {"slots": 2, "reserve": 1}), (VIDEO, {"slots": 1}):
        queue.start_worker(**spec)
        queue.add(kind.task, kind)
        queue.claim(kind)
    queue.add("job", SWEEP)
    assert queue.why("job").cause == "reserved" and queue.forecast("job").start > 0


def test_one_job_in_an_unserved_queue_leaves_the_rest_of_its_task_counted(queue):
    queue.start_worker(slots=2, queues=("default",))
    queue.add_many(20, VIDEO)
    queue.add("stray", VIDEO._replace(queue="other"))
    assert queue.drain() == Drain("draining", about(400), 1)
    assert queue.forecast("stray").status == "held"


def test_a_stopping_workers_slots_do_not_count(queue):
    queue.start_worker(slots=50)
    queue.store.workers.mark_stopping(queue.worker)
    queue.start_worker(slots=1)
    queue.add_many(10, VIDEO)
    assert queue.drain().seconds == about(400)


def test_a_silent_workers_slots_do_not_count_and_its_jobs_have_no_end(queue):
    queue.start_worker(slots=50)
    queue.add_many(11, VIDEO)
    queue.claim(VIDEO)
    Queue.wait(queue, 6)
    assert queue.drain() == Drain("held", None, 10, "no ready job can start")
    assert queue.forecast("video10").status == "held"
    assert queue.forecast("video0") == Forecast(
        "running", 0, None, 0, "its worker is not answering"
    )
    queue.start_worker(slots=1)
    assert queue.drain().seconds == about(400)


def test_a_job_that_will_expire_in_line_has_no_start(queue):
    queue.start_worker(slots=1)
    queue.add_many(5, VIDEO)
    queue.add("hasty", VIDEO, expires=60)
    queue.add("patient", VIDEO, expires=600)
    assert queue.forecast("hasty") == Forecast("unknown", reason="it will likely expire first")
    assert queue.forecast("patient").start == about(220)


def test_weights_limits_and_costs_are_read_from_the_store(queue):
    rule = LimitRule("tokens", rate=10, costed=True)
    queue.start_worker(slots=1, limits={"sweep": (rule,)})
    for tenant in "ab":
        kind = VIDEO._replace(tenant=tenant)
        queue.store.enqueue([NewJob(f"{tenant}{n}", kind, "[]") for n in range(60)])
    queue.store.shares.set_weight("b", 3)
    assert queue.forecast("b30").start == about(1600) and queue.forecast("a10").start == about(1600)
    queue.store.control.pause("task", "video")
    queue.store.enqueue([NewJob(f"s{n}", SWEEP, "[]", costs='{"tokens":50}') for n in range(21)])
    queue.store.limits.hold("tokens", 200)
    assert queue.forecast("s20").start == about(300)


def send(queue, name, count, cost, **fields):
    kind, costs = SWEEP._replace(**fields), f'{{"tokens":{cost}}}'
    queue.store.enqueue([NewJob(f"{name}{n}", kind, "[]", costs=costs) for n in range(count)])


def test_a_scarce_limit_is_divided_by_weight_in_its_own_unit(queue):
    rule = LimitRule("tokens", rate=10, burst=300, costed=True)
    queue.start_worker(slots=4, limits={"sweep": (rule,)})
    queue.store.shares.set_weight("paying", 3)
    send(queue, "large", 40, 300, tenant="free")
    send(queue, "small", 900, 10, tenant="paying")
    queue.store.shares.open_groups(1)
    assert queue.forecast("small450").start == about(600)
    assert queue.forecast("large5").start == about(650)
    queue.store.limits.hold("tokens", 60)
    assert "by weight, and tenant 'free' has weight 1." in queue.why("large5").summary


def test_a_scarce_limit_goes_to_the_higher_priority(queue):
    queue.start_worker(slots=4, limits={"sweep": (LimitRule("tokens", rate=10, costed=True),)})
    send(queue, "large", 9, 3000, priority=-10)
    send(queue, "small", 20, 50, priority=10)
    assert queue.forecast("small19").start < 100
    queue.store.limits.hold("tokens", 60)
    assert "Jobs of priority 10 go first" in queue.why("large0").summary


def test_a_tenants_own_limit_sets_its_pace(queue):
    rule = LimitRule("tokens", rate=1, per_tenant=True, costed=True)
    queue.start_worker(slots=4, limits={"sweep": (rule,)})
    queue.store.limits.set(rule, "gold", {"rate": 10})
    for tenant in ("gold", "plain"):
        send(queue, tenant, 11, 100, tenant=tenant)
    assert [queue.forecast(id).start for id in ("gold10", "plain10")] == [about(100), about(1000)]


def test_delayed_blocked_folded_and_finished_jobs(queue):
    queue.start_worker()
    queue.add("done")
    queue.run(1)
    queue.add_many(3, VIDEO)
    queue.add("soon", VIDEO, delay=5)
    queue.add("late", VIDEO, delay=86400)
    queue.add("child", after=("video0",))
    for id in "ab":
        queue.add(id, SWEEP, coalesce="key")
    assert queue.forecast("done") == Forecast("finished", 0, 0, 0)
    assert queue.forecast("soon").start == about(120)
    assert queue.forecast("late").latest == pytest.approx(86400, abs=60)
    assert queue.forecast("child").status == "unknown"
    assert queue.forecast("b").start == about(queue.forecast("a").start)


def test_a_long_backlog_is_sampled_and_its_short_lines_are_counted(queue, sampling):
    queue.start_worker(slots=2, policy="fifo")
    queue.add_many(25, VIDEO)
    queue.add_many(4000, MAIL)
    assert queue.forecast("mail3000").start == pytest.approx(1250, rel=0.1)
    assert queue.drain().seconds == pytest.approx(1500, rel=0.1)


@pytest.mark.parametrize(("tenants", "each"), [(90, 1), (2000, 1), (500, 6)])
def test_a_few_tenants_stand_for_many(queue, sampling, tenants, each):
    queue.start_worker(slots=4)
    jobs = [(tenant, n) for tenant in range(tenants) for n in range(each)]
    queue.store.enqueue([NewJob(f"{t}-{n}", MAIL._replace(tenant=f"t{t}"), "[]") for t, n in jobs])
    assert len(backlog_of(queue.store, Snapshot(queue.store)).lines) <= MAX_LINES
    assert queue.drain().seconds == about(len(jobs) / 8)
    turns = each // 2 * tenants + tenants // 2
    assert queue.forecast(f"{tenants // 2}-{each // 2}").start == about(turns / 8)


@pytest.mark.parametrize("field", ["label", "tenant"])
def test_lines_that_are_played_as_one_keep_their_run_times(queue, field):
    queue.start_worker(slots=1)
    slow = [MAIL._replace(size_bin=9, **{field: f"n{n}"}) for n in range(MAX_LINES + 10)]
    queue.store.estimates.save({kind: History(20, 0, 1, 10, 100) for kind in slow})
    queue.store.enqueue([NewJob(f"job{n}", kind, "[]") for n, kind in enumerate(slow)])
    assert queue.drain().seconds == about(10 * len(slow))


def test_a_job_with_no_label_waits_for_the_labelled_lines_that_are_played_as_one(queue):
    queue.start_worker(slots=1)
    queue.store.enqueue([NewJob(f"{n}", MAIL._replace(label=f"{n}"), "[]") for n in range(200)])
    queue.wait(10)
    queue.add("job", MAIL)
    assert queue.forecast("job").start == about(100)


def test_of_the_lines_that_are_played_as_one_only_the_shorter_go_first(queue):
    queue.start_worker(slots=1)
    times = {MAIL._replace(label=f"{n}"): 0.1 if n % 2 else 50 for n in range(200)}
    queue.store.estimates.save({kind: History(20, 0, 1, s, s * s) for kind, s in times.items()})
    queue.store.enqueue([NewJob(kind.label, kind, "[]") for kind in times])
    queue.add("job", MAIL)
    assert queue.forecast("job").start == about(50 + 10)  # the oldest job, then the short ones


def test_among_many_tenants_a_short_job_waits_for_those_that_came_first(queue, sampling):
    queue.start_worker(slots=4)
    jobs = [(t, kind._replace(tenant=f"t{t}")) for t in range(1500) for kind in (MAIL, VIDEO)]
    queue.store.enqueue([NewJob(f"{kind.task}{t}", kind, "[]") for t, kind in jobs])
    assert queue.forecast("mail1000").start == about(1000 * 0.5 / 4)
    assert queue.drain().seconds == about(1500 * 40.5 / 4)


def test_slots_are_needed_with_no_worker_for_jobs_that_only_a_worker_would_make_ready(queue):
    assert queue.needed() == {}
    queue.add("later", VIDEO, delay=100)
    assert queue.needed() == {}
    queue.wait(101)
    queue.add("first", Kind("other", 0, "new"))
    assert queue.needed() == {"default": 1, "other": 1}


def test_a_dead_workers_job_and_its_limits_still_count(queue):
    queue.start_worker(code="v1", limits={"video": (LimitRule("video", concurrency=3),)})
    queue.add("abandoned", VIDEO)
    queue.claim(VIDEO)
    queue.store.workers.renew(queue.worker, 0)
    assert queue.needed() == {"default": 1}
    assert queue.forecast("abandoned").status == "held"
    queue.add_many(50, VIDEO)
    assert queue.needed() == {"default": 3}


def test_a_paused_tenants_jobs_that_fall_due_with_no_worker_are_its_own_and_need_no_slot(queue):
    queue.add("later", VIDEO._replace(tenant="acme"), delay=100)
    queue.store.control.pause("tenant", "acme")
    queue.wait(101)
    assert queue.needed() == {}
    assert [alert.jobs for alert in status(queue.store).alerts if alert.cause == "paused"] == [1]
