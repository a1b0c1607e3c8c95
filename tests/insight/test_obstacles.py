"""`why`, the alerts and the forecast name one cause for a waiting job, and it is the true one."""

import re
from random import Random

import pytest

from sooner.core.limits import LimitRule
from sooner.core.records import Hold, WorkerSpec
from sooner.insight.forecast.forecasts import forecast
from sooner.insight.status import status
from sooner.scheduling.history import History
from sooner.store.transactions.outbox import Outbox
from sooner.waits import why
from tests.store.driver import Driver, job
from tests.web.staging import fleet, later

FOREVER = 1e8
ALERTS = {
    "scheduled": [],
    "dependency": [],
    "lock": ["lock"],
    "paused": ["paused"],
    "no_worker": ["no_worker", "unserved"],
    "gate": ["gate"],
    "limit": ["limit"],
    "reserved": ["backlog"],
    "queued": ["backlog"],
    "idle": ["backlog"],
}


class Worker:
    def __init__(self, store, spec, state="working", gated=False):
        self.spec, self.state, self.gated = spec, state, gated
        self.id = store.workers.register(spec, FOREVER)
        self.jobs = {}  # the claims that it runs, with their priorities
        if state == "stopping":
            store.workers.mark_stopping(self.id)

    def would_ask_for(self, kind):
        background = sum(priority < 0 for _, priority in self.jobs.values())
        return (
            (self.state, self.gated) == ("working", False)
            and self.spec.serves(kind)
            and len(self.jobs) < self.spec.slots
            and (kind.priority >= 0 or background < self.spec.slots - self.spec.reserve)
        )


class Scene:
    """A random store in which one job waits. The test plays the workers."""

    def __init__(self, driver, random):
        self.driver, self.store, self.random = driver, driver.store, random
        for table in ("dependency", "attempt", "job", "hold", "bucket", "worker_session"):
            driver.query(f"DELETE FROM sooner.{table}")
        pick = random.choice
        self.limit = pick([{}, {"concurrency": 1}, {"rate": 1e-4, "burst": 1}])
        self.limit |= {"per_tenant": pick([False, True])} if self.limit else {}
        self.limits = {"work": (LimitRule("shared", **self.limit),)} if self.limit else {}
        self.workers = []
        for _ in range(pick([0, 1, 1, 2, 2, 3])):
            self.add_worker(
                pick(["working"] * 4 + ["stopping", "silent"]),
                gated=self.sometimes(),
                queues=pick([None, None, ("default",), ("other",)]),
                tasks=pick([None, None, None, ("other",)]),
                slots=pick([1, 2]),
                reserve=pick([0, 1]),
            )
        running = [id_ for worker in self.workers for id_ in self.fill(worker)]
        options = {"priority": pick([0, -1]), "tenant": pick(["", "acme"])}
        self.kind = job("job", **options).kind
        options["lock"] = pick(running) if running and self.sometimes() else None
        options["after"] = [pick(running)] if running and self.sometimes() else []
        driver.add("job", delay=1000 if self.sometimes() else None, **options)
        for scope, name in ("queue", "default"), ("task", "work"), ("tenant", "acme"):
            if self.sometimes(0.15):
                self.store.control.pause(scope, name)
        if self.limit and self.sometimes():
            self.store.limits.hold("shared", 1e5)

    def sometimes(self, chance=0.25):
        return self.random.random() < chance

    def add_worker(self, state="working", gated=False, **spec):
        spec = WorkerSpec(f"w{len(self.workers)}", limits=self.limits, **spec)
        self.workers.append(Worker(self.store, spec, state, gated))

    def fill(self, worker):
        """Give a worker jobs, each of which holds a lock that is named after it."""
        for number in range(self.random.randint(0, worker.spec.slots)):
            id_, priority = f"{worker.spec.name}-{number}", self.random.choice([0, -1])
            task, tenant = self.random.choice(["work", "other"]), self.random.choice(["acme", "b"])
            self.driver.add(id_, task=task, tenant=tenant, priority=priority, lock=id_)
            if claims := self.claim(worker, task):
                worker.jobs[id_] = claims[0], priority
                yield id_
            else:
                self.driver.cancel(id_)

    def claim(self, worker, task):
        self.driver.worker = worker.id
        if self.limit and task == "work":
            return self.driver.claim_within(**self.limit).claims
        return self.driver.claim(task=task)

    def wait(self, seconds):
        self.driver.wait(seconds)
        now = self.driver.now()
        for worker in self.workers:
            if worker.state != "silent":
                gate = Hold("gate", "queue", "default", now - 1, now + 2)
                self.store.workers.renew(worker.id, FOREVER, [gate] * worker.gated)
            if worker.state == "working":
                self.store.maintenance.promote()

    def starts(self):
        """Let each worker that has room ask the store for the job."""
        return any(self.claim(w, "work") for w in self.workers if w.would_ask_for(self.kind))

    def remove(self, found):
        """Do what an operator would, knowing only what `why` has said."""
        if found.cause == "paused":
            self.store.control.resume(*re.search(r"resume --(\w+) (\w+)", found.summary).groups())
        elif found.cause == "gate":
            for worker in self.workers:
                worker.gated = False
        elif found.cause in ("no_worker", "queued", "reserved"):
            self.add_worker(slots=1)
        elif found.waiting_for:
            for worker in self.workers:
                for id_ in worker.jobs.keys() & found.waiting_for:
                    self.driver.end(worker.jobs.pop(id_)[0])
        else:
            self.wait(1000 if found.cause == "scheduled" else found.forecast.start)


def plain(text):
    """Leave out durations, which change from one reading to the next."""
    return re.sub(r"[0-9.]+ (s|min|h)\b", "", text.lower())


def check_agreement(store, found):
    alerts = [a for a in status(store).alerts if a.jobs and a.state not in (None, "running")]
    if ALERTS[found.cause] and store.jobs.get("job").ready_at < found.at:
        assert [alert.cause in ALERTS[found.cause] for alert in alerts] == [True], found.summary
    else:
        assert alerts == []
    coming = forecast(store, "job")
    first, _, besides = plain(coming.reason).partition("; besides, ")
    told, _, told_besides = plain(found.summary).partition(" besides, ")
    assert coming.status == found.forecast.status
    if coming.start is None:
        assert first and first in told and besides in told_besides
    else:
        assert found.cause in ("scheduled", "limit", "reserved", "queued", "idle")
        assert (coming.start == 0) == (found.cause == "idle")
    if found.cause in ("paused", "no_worker", "gate"):
        assert coming.status == "held" and plain(alerts[0].summary).startswith(first)


def test_in_random_stores_one_cause_is_named_and_removing_it_lets_the_job_start(store, url):
    driver, met = Driver(store), set()
    store.estimates.save({job("", task=t).kind: History(20, 0, 1, 5e5) for t in ("work", "other")})
    seeds = range(8 if url.startswith("postgres") else 40)
    for seed in seeds:
        scene, causes = Scene(driver, Random(seed)), []
        while "idle" not in causes:
            scene.wait(30)
            causes.append((found := why(store, "job")).cause)
            check_agreement(store, found)
            assert scene.starts() == (found.cause == "idle"), (seed, found.summary)
            assert len(causes) < 10, (seed, causes)
            if found.cause != "idle":
                scene.remove(found)
        met.update(causes)
    assert len(seeds) < 40 or met == set(ALERTS)


@pytest.mark.parametrize("busy", [False, True])
@pytest.mark.parametrize("delay", [None, 5])
@pytest.mark.parametrize(
    ("leaving", "words"), [("stopping", "is stopping"), ("silent", "has not been heard from")]
)
def test_a_job_whose_only_worker_is_leaving_gets_one_answer(store, leaving, words, delay, busy):
    driver = fleet(store, slots=1)
    if busy:
        driver.start("last")
    driver.add("job", delay=delay)
    if leaving == "stopping":
        store.workers.mark_stopping(driver.worker)
        later(driver, 10)
    else:
        driver.wait(10)
    found, coming, now = why(store, "job"), forecast(store, "job"), status(store)
    [alert] = (alert for alert in now.alerts if alert.cause == "unserved")
    for told in found.summary, coming.reason, alert.summary:
        assert f"every worker that takes queue default {words}" in told.lower()
    assert (found.cause, coming.status, alert.jobs) == ("no_worker", "held", 1)
    assert (now.unserved, now.queues[0].workers) == ({"work": 1}, 0)
    if busy:
        assert ("worker is not answering" in why(store, "last").summary) == (leaving == "silent")


def test_a_cheap_job_behind_a_costly_one_waits_for_the_limit_that_holds_its_line(store):
    limit = {"rate": 0.01, "burst": 100, "costed": True}
    driver = fleet(store, slots=4, limits={"work": (LimitRule("shared", **limit),)})
    for id_, cost in {"first": 60, "costly": 90, "cheap": 1}.items():
        driver.add(id_, costs=f'{{"shared": {cost}}}')
    driver.end(driver.claim_within(**limit).claims)
    later(driver, 30)
    assert driver.claim_within(**limit).claims == []
    assert why(store, "cheap").cause == "limit"
    assert [(alert.cause, alert.jobs) for alert in status(store).alerts] == [("limit", 2)]


def test_a_delayed_job_waits_for_what_its_last_attempt_asked(store):
    driver = fleet(store, slots=1)
    driver.end(driver.start("job"), "failed", retry_in=0)
    for _ in range(3):
        driver.end(driver.claim(), "deferred", retry_in=0)
    driver.end(driver.claim(), "deferred", retry_in=600)
    assert why(store, "job").cause == "defer"
    assert "deferred, and had up to 5 attempts" in status(store).alerts[0].summary
    driver.cancel("job")
    driver.retry("job")
    assert (why(store, "job").cause, status(store).alerts) == ("scheduled", [])


def test_a_job_whose_caller_has_not_committed_is_not_said_to_have_parents(store):
    driver = fleet(store, slots=1)
    store.enqueue([job("job")], outbox=Outbox())
    later(driver, 30)
    found = why(store, "job")
    assert found.summary == "Its caller has yet to confirm its transaction."
    assert (found.cause, list(found.causes)) == ("admission", ["admission"])


def between_two_jobs(store, *rules):
    """Stage a backlog whose worker has just ended one job, and has yet to start the next."""
    driver = fleet(store, slots=4, limits={"work": rules})
    last = driver.start("last")
    driver.add("job")
    later(driver, 30)
    driver.end(last)
    return driver


def test_slots_that_are_free_between_two_jobs_are_not_said_to_be_busy(store):
    between_two_jobs(store)
    found, [alert] = why(store, "job"), status(store).alerts
    assert found.summary == "It is queued: the workers that can run it are taking other jobs."
    assert "slots stand empty" in alert.advice and "Too few slots" not in alert.advice


@pytest.mark.parametrize("rule", [{"rate": 1e6}, {"concurrency": 100, "per_tenant": True}])
def test_a_limit_that_is_never_reached_is_not_blamed(store, rule):
    between_two_jobs(store, LimitRule("roomy", **rule))
    assert why(store, "job").cause == "queued"
    assert [alert.cause for alert in status(store).alerts] == ["backlog"]


def test_a_limit_that_a_worker_has_just_met_is_blamed_though_it_is_open_now(store):
    roomy = LimitRule("roomy", concurrency=100, per_tenant=True)
    driver = between_two_jobs(store, roomy, LimitRule("tight", concurrency=1))
    now = driver.now()
    store.workers.renew(driver.worker, 3600, [Hold("limit", "task", "work", now - 9, now - 1)])
    assert why(store, "job").limit == "tight"
