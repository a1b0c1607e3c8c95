"""Real dispatchers on a real store, with a virtual clock and jobs that only pretend to run."""

import math
import time
from itertools import count
from types import SimpleNamespace
from typing import NamedTuple

from sooner import waits
from sooner.core.attempts import Failure, Outcome
from sooner.core.records import WorkerSpec
from sooner.dispatch.dispatcher import Dispatcher
from sooner.dispatch.services.maintenance import sweep
from sooner.dispatch.services.rescuer import Rescuer
from sooner.insight.status import status
from sooner.scheduling.planner import Capacity
from sooner.scheduling.policies import Settings
from sooner.store.engines.notation import for_libpq
from tests.store.driver import BOOM, job

LEASE = 15.0


class Act(NamedTuple):
    """What one attempt does."""

    seconds: float = 1.0
    ending: str = "succeeded"
    again_in: float | None = None
    error: Failure = BOOM
    hogs: bool = False  # it holds the GIL, so its worker runs only one such job at a time


class Fleet:
    def __init__(self, store, monkeypatch):
        self.store, self.workers, self.acts = store, [], {}
        self.now = self._second = float(int(time.time()))
        self.each_second = []  # functions to call
        self._serials = count()
        self._set_clocks(monkeypatch)
        monkeypatch.setattr("sooner.insight.forecast.starts.PLAYOUTS", 1)  # to save time
        self._rescuer = Rescuer(store, 1.0)

    def clock(self):
        return self.now

    def _set_clocks(self, monkeypatch):
        clocks = SimpleNamespace(**vars(time) | {"time": self.clock})
        monkeypatch.setattr("sooner.store.engines.sqlite.engine.time", clocks)
        for module in "dispatch.periodic", "support.backoff":
            monkeypatch.setattr(f"sooner.{module}.time", SimpleNamespace(monotonic=self.clock))
        monkeypatch.setattr("sooner.dispatch.services.rescuer.monotonic", self.clock)
        monkeypatch.setattr("sooner.dispatch.session.WorkerSession.keep_alive", lambda _: None)
        if self.store.db.many_writers:
            self.query("CREATE TABLE sooner.clock AS SELECT now() AS at")
            self._move_to(self.now)

            def with_clock(sql, schema):
                text, names = for_libpq(sql, schema)
                virtual = f'(SELECT at FROM "{schema}".clock)'.encode()
                return text.replace(b"pg_catalog.statement_timestamp()", virtual), names

            monkeypatch.setattr("sooner.store.engines.postgres.engine.for_libpq", with_clock)

    def _move_to(self, now):
        self.now = now
        if self.store.db.many_writers:
            self.query("UPDATE sooner.clock SET at = to_timestamp(:now)", now=now)

    def query(self, sql, **parameters):
        return self.store.db.query(sql, **parameters)

    def start(self, slots=1, *, gap=0.0, lane_share=0.1, limit=None, **spec):
        """Start a worker that takes `gap` seconds to refill a slot. `limit` is on task `work`."""
        limits = {"work": (limit,)} if limit else {}
        spec = WorkerSpec(f"w{len(self.workers)}", slots=slots, limits=limits, **spec)
        self.workers.append(worker := Worker(self, spec, Settings(lane_share=lane_share), gap))
        worker.step()
        return worker

    def add(self, jobs=1, **options):
        new = [job(f"job{next(self._serials)}", **options) for _ in range(jobs)]
        self.store.enqueue(new)
        for worker in self.workers:
            worker.refill_at = worker.refill_at or self.now
        return new[-1].id

    def stream(self, jobs=1, **options):
        """Add jobs each second. Return their options, which the caller may change."""
        self.each_second.append(lambda: self.add(jobs, **options))
        return options

    def run(self, seconds):
        until = self.now + seconds
        while self.now < until:
            awake = [worker for worker in self.workers if worker.alive]
            at = min([until, self._second, *(worker.wake_at for worker in awake)])
            self._move_to(max(at, self.now + 1e-5))
            if whole_second := self.now >= self._second:
                self._second += 1
                for call in self.each_second:
                    call()
                if awake:
                    sweep(self.store)
                    self._rescuer.run()
            for worker in awake:
                if whole_second or worker.wake_at <= self.now:
                    worker.step()

    def waiting(self, task="work"):
        sql = "SELECT count(*) FROM sooner.job WHERE task = :task AND started_at IS NULL"
        return self.query(f"{sql} AND finished_at IS NULL", task=task)[0][0]

    def drain(self):
        """Run until every job has ended, and return how long that took."""
        began = self.now
        while self.query("SELECT 1 FROM sooner.job WHERE finished_at IS NULL LIMIT 1"):
            assert self.now < began + 1000
            self.run(1)
        return self.query("SELECT max(finished_at) FROM sooner.job")[0][0] - began

    def status(self):
        return status(self.store)

    def readings(self, how_many, every):
        for _ in range(how_many):
            self.run(every)
            yield self.status()

    def report(self):
        return waits.report(self.store)

    def close(self):
        for worker in self.workers:
            worker.dispatcher.close()


class Worker:
    def __init__(self, fleet, spec, settings, gap):
        self._fleet, self._slots, self._gap = fleet, spec.slots or 1, gap
        self.dispatcher = Dispatcher(fleet.store, spec, settings, lease=LEASE, clock=fleet.clock)
        self.alive, self.stopping, self.stuck, self.gated = True, False, False, ()
        # A tenant's rate may reopen only at a poll. Other polls are left out, to save time.
        self._polls = any(rule.per_tenant and rule.rate for rule in spec.limits.get("work", ()))
        self._running = []  # the outcomes to come, each with its act
        self.refill_at = self._gil_free_at = 0.0

    @property
    def wake_at(self):
        times = [outcome.finished_at for outcome, _ in self._running]
        if not self.stuck:
            times.append(self.refill_at or self.dispatcher.claim_at)
        if self._polls and len(self._running) < self._slots:
            times.append(self.dispatcher.wake_at)
        return min(times, default=math.inf)

    def stop(self):
        """Leave at once, and hand back the jobs that are running."""
        self.dispatcher.report(
            Outcome(o.seq, o.token, "unstarted", retry_in=0) for o, _ in self._running
        )
        self.dispatcher.settle()
        self.dispatcher.close()
        self.alive = False

    def step(self):
        now, dispatcher = self._fleet.now, self.dispatcher
        if ended := [each for each in self._running if each[0].finished_at <= now]:
            self._running = [each for each in self._running if each not in ended]
            self.refill_at = self.refill_at or now + self._gap
            dispatcher.report(outcome for outcome, _ in ended)
            dispatcher.settle()
            self._put_to_sleep(ended)
        if dispatcher.listener:  # Virtual seconds would pass while a notification is on its way.
            dispatcher.listener.catch_up()
        dispatcher.tick(stopping=self.stopping)
        if now >= self.refill_at and not self.stuck:
            self.refill_at, room = 0.0, Capacity(self._slots - len(self._running))
            for batch in dispatcher.claim(room, gated=self.gated):
                self._running += (self._begin(batch.kind.task, claim) for claim in batch.claims)

    def _begin(self, task, claim):
        act, now = self._fleet.acts.get(task, Act()), self._fleet.now
        act = act(claim) if callable(act) else act
        outcome = Outcome(claim.seq, claim.token, act.ending, now, now + act.seconds)
        if act.hogs:
            self._gil_free_at = outcome.finished_at = max(now, self._gil_free_at) + act.seconds
            outcome.hogged = act.seconds
        if act.ending in ("failed", "timeout", "unstarted"):
            outcome.error = act.error.to_json()
        outcome.retry_in = act.again_in
        return outcome, act

    def _put_to_sleep(self, ended):
        """Stand in for the entry that `sooner.sleep` would have made in a flow's journal."""
        sql = """
            UPDATE sooner.job SET state = 'scheduled', blocked_by = 'suspension', ready_at = :at
            WHERE seq = :seq
        """
        for outcome, act in ended:
            if act.ending == "suspended":
                self._fleet.query(sql, seq=outcome.seq, at=self._fleet.now + act.again_in)
