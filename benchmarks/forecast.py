"""How good forecasts are, and what scaling on slots needed saves, in simulation.

python -m benchmarks.forecast starts [TRACE ...]      the shop, and any traces
python -m benchmarks.forecast scaling TRACE ...
python -m benchmarks.forecast cost [--url EMPTY_STORE] [--tenants 100000]
"""

import argparse
import math
import time
from bisect import bisect
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from heapq import heappop, heappush
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from sooner.core.kinds import Kind
from sooner.core.records import NewJob, WorkerSpec
from sooner.insight.forecast.forecaster import Forecaster
from sooner.insight.forecast.forecasts import forecast
from sooner.insight.forecast.playout import Target
from sooner.scheduling.backlog import Arrival, Backlog, RunningJob, Stretch, TenantShare, WorkerPool
from sooner.scheduling.estimator import Estimator
from sooner.scheduling.history import History
from sooner.scheduling.policies import Settings, make_policy
from sooner.scheduling.policy import Run
from sooner.store import open_store
from sooner.store.queries.ready_jobs import Sampled, of_few_kinds, probes
from sooner.traces.files import read_trace
from sooner.traces.formats.layout import Layout
from sooner.traces.shop import shop
from sooner.traces.simulation.lines import Lines
from sooner.traces.simulation.simulator import simulate
from sooner.traces.trace import Trace

LABELLED = ("its keys are the labels of one task",)
START_UP, LOOK_EVERY = 30.0, 15.0
WINDOWS = (0.0, 60.0, 300.0)  # for which a scaler holds its highest figure before it scales down


class Queue:
    """A trace run under the live policy, which can be stopped and looked at as a store can."""

    def __init__(self, trace: Trace, jobs: int) -> None:
        kinds, ids = trace.kinds
        if trace.notes == LABELLED:
            kinds = [kind._replace(task="task", label=kind.task) for kind in kinds]
        self._ids: list[int] = ids[:jobs].tolist()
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
        lines: dict[Kind, list[Stretch]] = {}
        for row in sorted(self.waiting):
            at = self.arrivals[row]
            lines.setdefault(self.kinds[row], []).append(Stretch(1, at, at))
        rows = probes(bisect(self.arrivals, self.now - look_back), self.arrived - 1)
        sample = [Sampled(self.arrivals[row], row, self._ids[row], jobs) for row, jobs in rows]
        arrivals = [Arrival(at, self.kinds[row], jobs) for at, row, _, jobs in of_few_kinds(sample)]
        running = [RunningJob(r.kind, r.ready_at, r.started_at, 0) for _, _, r in self.running]
        kinds = frozenset({*lines, *(each.kind for each in (*arrivals, *running))})
        return Backlog(
            now=self.now,
            lines=lines,
            running=running,
            pools=[WorkerPool(self.slots, kinds)],
            histories=self._histories,
            arrivals=arrivals,
            shares={(k.priority, k.tenant): self._share(k) for k in lines if k.tenant},
        )

    def _share(self, kind: Kind) -> TenantShare:
        tenants = self._policy._tenants(kind.priority)
        virtual_time = tenants._account(kind.tenant).virtual_time(self.now)
        return TenantShare(lead=max(0.0, virtual_time - tenants.floor))


def starts(name: str, trace: Trace, slots: int, jobs: int, asked: int) -> str:
    """Forecast jobs as they are enqueued, evenly chosen among those that have to wait."""
    queue = Queue(trace, jobs)
    queue.slots = slots
    real = simulate(queue.arrivals, queue.durations, queue.kinds, slots, Settings())
    waited = [row for row, start in enumerate(real) if start > queue.arrivals[row]]
    told = []
    for row in waited[:: max(1, len(waited) // asked)]:
        queue.run_until(queue.arrivals[row])
        if row in queue.waiting:
            kind, older = queue.kinds[row], [each for each in queue.waiting if each < row]
            place = Target(kind, sum(queue.kinds[each] == kind for each in older))
            plain = len(older) * float(np.mean(queue.durations)) / slots
            told.append((row, plain, Forecaster(queue.backlog()).start(place)))
    queue.run_until(max(real) + sum(queue.durations))
    known = [(queue.starts[row] - queue.arrivals[row], p, s) for row, p, s in told if s]
    error = np.median([abs(start.likely - wait) for wait, _, start in known])
    plain_error = np.median([abs(plain - wait) for wait, plain, _ in known])
    holds = sum(wait <= start.latest for wait, _, start in known) / len(told)
    margin = np.median([start.latest / start.likely for _, _, start in known])
    return (
        f"| {name} | {len(told)} | {np.median([wait for wait, _, _ in known]):.3g} s"
        f" | {error:.3g} s | {plain_error:.3g} s | {error / plain_error:.2f}"
        f" | {holds:.0%} | {margin:.1f} |"
    )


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


def scaling(name: str, trace: Trace, jobs: int) -> Iterator[str]:
    """Set each target wait against the cheapest scaling on length that waits no longer."""

    def by_length(per_slot: float, with_running: bool) -> Callable[[Queue], int]:
        return lambda q: math.ceil((len(q.waiting) + with_running * len(q.running)) / per_slot)

    settings = product((0.5, 0.75, 1, 1.25, 1.5, 2, 3, 5, 8, 16, 32), (False, True), WINDOWS)
    tuned = [
        (*scaled(Queue(trace, jobs), by_length(per_slot, with_running), window), with_running)
        for per_slot, with_running, window in settings
    ]
    for wait in 60.0, 300.0:

        def needed(queue: Queue, wait: float = wait) -> int:
            return sum(Forecaster(queue.backlog(5 * wait)).slots_needed(wait).values())

        p95, hours = scaled(Queue(trace, jobs), needed, 0.0)
        cells = []
        for counted in (False,), (False, True):
            rivals = [cost for late, cost, how in tuned if late <= p95 and how in counted]
            cells.append(f"{hours / min(rivals):.2f}" if rivals else "none as quick")
        yield f"| {name} | {wait:g} s | {p95:.0f} s | {hours:.1f} | {' | '.join(cells)} |"


def cost(url: str, jobs: int, tenants: int) -> str:
    """Time forecasts of jobs from the front of a real backlog to its back."""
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
    return f"median {np.median(seconds) * 1000:.0f} ms, slowest {max(seconds) * 1000:.0f} ms"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["starts", "scaling", "cost"])
    parser.add_argument("traces", nargs="*", type=Path)
    parser.add_argument("--label-column", help="read each trace as one task, with these labels")
    parser.add_argument(
        "--jobs", type=int, help="10,000 for starts, 1,000 for scaling, or a million"
    )
    parser.add_argument("--slots", type=int, default=4, help="for starts")
    parser.add_argument("--load", type=float, default=0.8, help="for starts")
    parser.add_argument("--asked", type=int, default=200, help="forecasts for each trace")
    parser.add_argument("--url", help="for cost: an empty store; by default a temporary file")
    parser.add_argument("--tenants", type=int, default=0, help="for cost")
    args = parser.parse_args()
    layout = Layout(key_column=(args.label_column,) if args.label_column else ())
    traces = {path.name.split(".")[0]: read_trace(path, layout) for path in args.traces}
    if args.label_column:
        traces = {name: replace(trace, notes=LABELLED) for name, trace in traces.items()}
    if args.what == "cost":
        with TemporaryDirectory() as folder:
            print(cost(args.url or f"{folder}/jobs.db", args.jobs or 1_000_000, args.tenants))
    elif args.what == "starts":
        print("| Trace | Jobs | Median wait | Error | Plain error | Ratio | Holds | Margin |")
        loaded = {name: trace.at_load(args.load, args.slots) for name, trace in traces.items()}
        for name, trace in {"shop": shop(), **loaded}.items():
            print(starts(name, trace, args.slots, args.jobs or 10_000, args.asked), flush=True)
    else:
        print("| Trace | Target | p95 wait | Slot-hours | Over waiting | Over waiting + running |")
        for name, trace in traces.items():
            print(*scaling(name, trace, args.jobs or 1000), sep="\n", flush=True)


if __name__ == "__main__":
    main()
