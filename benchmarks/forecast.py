"""How good forecasts are and what they cost, and what scaling on slots needed saves."""

import math
import time
from bisect import bisect
from collections import deque
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from heapq import heappop, heappush
from itertools import product

import numpy as np

from benchmarks.harness import draining
from benchmarks.harness.bench import Bench, Figures, storeless
from benchmarks.harness.solo import Solo
from benchmarks.harness.trial import Trial
from sooner.core.kinds import Kind
from sooner.core.records import NewJob, WorkerSpec
from sooner.insight.forecast.backlog import Backlog, Pool, Segment
from sooner.insight.forecast.forecasts import forecast
from sooner.insight.forecast.playout import Target, TooComplex
from sooner.insight.forecast.run_times import RunTimes
from sooner.insight.forecast.slots import slots_needed
from sooner.insight.forecast.starts import start as forecast_start
from sooner.insight.status import status
from sooner.scheduling.estimator import Estimator
from sooner.scheduling.history import History
from sooner.scheduling.policies import Settings, make_policy
from sooner.scheduling.policy import Run
from sooner.store import open_store
from sooner.store.queries.backlog import Sampled, probes
from sooner.store.queries.present import Running
from sooner.traces.simulation.lines import Lines
from sooner.traces.simulation.simulator import simulate
from sooner.traces.trace import Trace

LABELLED = ("its keys are the labels of one task",)
SLOTS, LOAD, ASKED = 4, 0.8, 200  # for `starts`, which forecasts this many jobs of a trace
START_UP, LOOK_EVERY = 30.0, 15.0
WINDOWS = (0.0, 60.0, 300.0)  # for which a scaler holds its highest figure before it scales down


class Queue:
    """A trace run under the live policy, which can be stopped and looked at as a store can."""

    def __init__(self, trace: Trace, jobs: int) -> None:
        kinds, ids = trace.kinds
        if trace.notes == LABELLED:
            kinds = [kind._replace(task="task", label=kind.task) for kind in kinds]
        self.kinds = [kinds[each] for each in ids[:jobs]]
        self.arrivals: list[float] = trace.arrivals[:jobs].tolist()
        self.durations: list[float] = trace.durations[:jobs].tolist()
        self.starts = [math.inf] * len(self.kinds)
        self.now, self.arrived, self.slots = 0.0, 0, 0
        self.slot_seconds = 0.0  # a slot that is scaled away is paid for until its job ends
        self.running: list[tuple[float, int, Run]] = []
        self.waiting: set[int] = set()
        self._estimator = Estimator()
        self._policy = make_policy(Settings(), self._estimator)
        self._lines = Lines(self._policy, self.arrivals)
        self._histories: dict[Kind, History] = {}

    def run_until(self, until: float) -> None:
        while True:
            while self.waiting and len(self.running) < self.slots:
                row, run = self._lines.take(self.now)
                self._estimator.started(run)
                self._policy.started(run)
                self.waiting.remove(row)
                self.starts[row] = self.now
                heappush(self.running, (self.now + self.durations[row], row, run))
            end = self.running[0][0] if self.running else math.inf
            at = min(end, self.next_arrival, until)
            self.slot_seconds += (at - self.now) * max(self.slots, len(self.running))
            self.now = at
            if at == end:
                _, row, run = heappop(self.running)
                self._policy.stopped(run, at, self.durations[row])
                self._estimator.stopped(run)
                self._estimator.learn(run.kind, [self.durations[row]])
            elif at == self.next_arrival:
                self._lines.add(self.kinds[self.arrived], self.arrived)
                self.waiting.add(self.arrived)
                self.arrived += 1
            else:
                return

    @property
    def next_arrival(self) -> float:
        return self.arrivals[self.arrived] if self.arrived < len(self.arrivals) else math.inf

    def backlog(self, look_back: float = math.inf) -> Backlog:
        for kind, news in self._estimator.unshared().items():
            self._histories[kind] = self._histories.pop(kind, History()).followed_by(news)
        lines: dict[Kind, list[Segment]] = {}
        for row in sorted(self.waiting):
            at = self.arrivals[row]
            lines.setdefault(self.kinds[row], []).append(Segment(at, at, 1))
        rows = probes(range(bisect(self.arrivals, self.now - look_back), self.arrived))
        arrivals = [Sampled(self.kinds[row], row, self.arrivals[row], jobs=n) for row, n in rows]
        running = [Running(r.kind, "", r.ready_at, r.started_at, 0) for _, _, r in self.running]
        kinds = {*lines, *(each.kind for each in (*arrivals, *running))}
        return Backlog(
            now=self.now,
            times=RunTimes(self._histories),
            lines=lines,
            pools=[Pool(kinds, [0], self.slots)],
            running=running,
            arrivals=arrivals,
            leads={(kind.priority, kind.tenant): self._lead(kind) for kind in lines if kind.tenant},
        )

    def _lead(self, kind: Kind) -> float:
        tenants = self._policy._tenants(self._policy._lane(kind.priority))
        virtual_time = tenants._account(kind.tenant).virtual_time(self.now)
        return max(0.0, virtual_time - tenants.floor)


def _starts(name: str, trace: Trace, jobs: int) -> Figures:
    """Forecast jobs as they are enqueued, evenly chosen among those that have to wait."""
    queue = Queue(trace, jobs)
    slots = queue.slots = SLOTS
    real = simulate(queue.arrivals, queue.durations, queue.kinds, slots, Settings())
    waited = [row for row, start in enumerate(real) if start > queue.arrivals[row]]
    told = []
    for row in waited[:: max(1, len(waited) // ASKED)]:
        queue.run_until(queue.arrivals[row])
        if row in queue.waiting:
            kind, older = queue.kinds[row], [each for each in queue.waiting if each < row]
            place = Target(kind, sum(queue.kinds[each] == kind for each in older))
            plain = len(older) * float(np.mean(queue.durations)) / slots
            start = None
            with suppress(TooComplex):
                start = forecast_start(queue.backlog(), place)
            told.append((row, plain, start if start and start.likely < math.inf else None))
    queue.run_until(max(real) + sum(queue.durations))
    known = [(queue.starts[row] - queue.arrivals[row], p, s) for row, p, s in told if s]
    error = np.median([abs(start.likely - wait) for wait, _, start in known])
    plain_error = np.median([abs(plain - wait) for wait, plain, _ in known])
    yield f"{name}: median wait, s", np.median([wait for wait, _, _ in known])
    yield f"{name}: error, s", error
    yield f"{name}: error of the plain estimate, s", plain_error
    yield f"{name}: `latest` holds, %", 100 * sum(w <= s.latest for w, _, s in known) / len(told)
    yield f"{name}: `latest` over `start`", np.median([s.latest / s.likely for _, _, s in known])


def scaled(queue: Queue, wanted: Callable[[Queue], int], window: float) -> tuple[float, float]:
    """Run under a scaler, and return the p95 wait and the slot-hours."""
    asked: deque[int] = deque(maxlen=1 + int(window / LOOK_EVERY))
    ordered: deque[int] = deque([0], maxlen=1 + int(START_UP / LOOK_EVERY))
    starting = 0.0
    while queue.waiting or queue.running or queue.next_arrival < math.inf:
        asked.append(wanted(queue))
        ordered.append(max(asked))
        queue.slots = min(ordered)  # a slot works once it has been wanted for a whole start-up
        starting += max(0, ordered[-1] - max(queue.slots, len(queue.running))) * LOOK_EVERY
        looks = 1.0
        if not any(ordered) and not queue.running and queue.next_arrival < math.inf:
            looks = max(1, (queue.next_arrival - queue.now) // LOOK_EVERY)
        queue.run_until(queue.now + looks * LOOK_EVERY)
    waits = np.subtract(queue.starts, queue.arrivals)
    return float(np.percentile(waits, 95)), (queue.slot_seconds + starting) / 3600


def _scaling(name: str, trace: Trace, jobs: int) -> Figures:
    """Set each target wait against the cheapest scaling on length that waits no longer."""

    def by_length(per_slot: float, with_running: bool) -> Callable[[Queue], int]:
        return lambda q: math.ceil((len(q.waiting) + with_running * len(q.running)) / per_slot)

    settings = product((0.5, 0.75, 1, 1.25, 1.5, 2, 3, 5, 8, 16, 32), (False, True), WINDOWS)
    tuned = [
        scaled(Queue(trace, jobs), by_length(per_slot, with_running), window)
        for per_slot, with_running, window in settings
    ]
    for wait in 60.0, 300.0:

        def needed(queue: Queue, wait: float = wait) -> int:
            return sum(slots_needed(queue.backlog(5 * wait), wait).values())

        p95, hours = scaled(Queue(trace, jobs), needed, 0.0)
        yield f"{name}, target {wait:g} s: p95 wait, s", p95
        if rivals := [their_hours for late, their_hours in tuned if late <= p95]:
            yield f"{name}, target {wait:g} s: slot-hours over the rival's", hours / min(rivals)


def _traces(bench: Bench) -> dict[str, Trace]:
    notes = LABELLED if bench.label_column else ()
    return {name: replace(trace, notes=notes) for name, trace in bench.traces().items()}


@storeless
def starts(bench: Bench) -> Figures:
    """The error of forecast starts, simulated on the shop and on each --trace."""
    loaded = {name: trace.at_load(LOAD, SLOTS) for name, trace in _traces(bench).items()}
    for name, trace in {"shop": bench.shop(), **loaded}.items():
        yield from _starts(name, trace, max(500, bench.sized(10_000)))


@storeless
def scaling(bench: Bench) -> Figures:
    """Scaling on slots needed, beside the best-tuned scaling on queue length, simulated."""
    for name, trace in (_traces(bench) or {"shop": bench.shop()}).items():
        yield from _scaling(name, trace, bench.sized(1000))


def cost(bench: Bench) -> Figures:
    """The time for a forecast, from the front of a backlog of 1,000,000 jobs to its back."""
    for tenants in (0, bench.sized(100_000)):
        with Trial(bench.servers, bench.engine, 1) as trial:
            seconds = _time_forecasts(trial.url, bench.sized(1_000_000), tenants)
        yield f"{tenants:,} tenants, median ms", 1000 * np.median(seconds)
        yield f"{tenants:,} tenants, slowest ms", 1000 * max(seconds)


def _time_forecasts(url: str, jobs: int, tenants: int) -> list[float]:
    kinds = [Kind("default", 0, f"task{n}") for n in range(5)]
    with closing(open_store(url)) as store:
        store.estimates.save({k: History(20, 0, 1, n, 2 * n * n) for n, k in enumerate(kinds, 1)})
        worker = store.workers.register(WorkerSpec("worker", slots=16), 3600)
        for first in range(0, jobs, 50_000):
            rows = range(first, min(jobs, first + 50_000))
            owners = (f"tenant{row // 5 % tenants}" if tenants else "" for row in rows)
            own = (kinds[row % 5]._replace(tenant=t) for row, t in zip(rows, owners, strict=True))
            store.enqueue([NewJob(f"{n:08}", k, "[]") for n, k in zip(rows, own, strict=True)])
        seconds = []
        for row in range(jobs // 10 - 1, jobs, jobs // 10):
            store.workers.renew(worker, 3600)  # a silent worker's slots would not count
            began = time.perf_counter()
            assert forecast(store, f"{row:08}").start
            seconds.append(time.perf_counter() - began)
    return seconds


def drains(bench: Bench) -> Figures:
    """What "Drains in" says beside a live worker, over the time that the backlog then takes."""
    with Solo(bench, 1, module=draining, app="app") as trial:
        trial.work("--slots 4")
        for name, (task, jobs) in draining.CASES.items():
            trial.fill(task, range(bench.sized(jobs)))
            readings = []
            while trial.count("ready", "running", "scheduled", "blocked"):
                readings.append((time.time(), status(trial.app.store).drain.seconds))
                time.sleep(0.25 * min(1.0, bench.size))
            [(end,)] = trial.app.store.db.query("SELECT max(finished_at) FROM sooner.job")
            # Run times are shared once a second, and the last second is too short to judge.
            judged = [
                (end - at, said) for at, said in readings if readings[0][0] + 1.5 < at < end - 1
            ]
            ratios = [said / left for left, said in judged if said is not None]
            if judged:
                yield f"{name}: unknown, %", 100 - 100 * len(ratios) / len(judged)
            if ratios:
                yield f"{name}: least over actual", min(ratios)
                yield f"{name}: most over actual", max(ratios)
        yield "jobs run", trial.count("succeeded")


MEASURES = starts, scaling, cost, drains
