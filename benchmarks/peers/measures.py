"""What is measured. Each measure is the same code for every contender."""

import json
import math
import random
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import psycopg

from benchmarks.harness.trial import Servers, Trial
from benchmarks.peers.contenders import Contender, Tuning
from sooner.traces.shop import shop as shop_trace

Figures = Iterator[tuple[str, float]]

FILL_SECONDS = 3.0
ENQUEUE_SECONDS = 0.7
IDLE_SECONDS = 10.0
SHOP_SECONDS = 120.0
TENANTS = 2000  # as many as the slowest contender gets through in a few seconds

TITLES = {
    "drain": "Drain, sync tasks, jobs/s",
    "drain-async": "Drain, async tasks, jobs/s",
    "tenants": "Drain, a tenant and a limit for each job, jobs/s",
    "memory": "Worker's processes after a drain, MB",
    "enqueue": "Single enqueue, jobs/s",
    "aenqueue": "Concurrent enqueue, jobs/s",
    "bulk": "Bulk enqueue, jobs/s",
    "pick-up": "Pick-up p50, ms",
    "gap": "From one job to the next on one slot, p50, ms",
    "idle": "Pick-up p50 after 10 s idle, ms",
    "idle-cpu": "Worker's CPU while idle, % of a core",
    "shop": "Mean latency on the shop workload, ms",
    "shop-late": "Of that, until enqueue returned, ms",
    "import": "Import, ms",
}


@dataclass(frozen=True)
class Heat:
    """One contender's turn at one measure."""

    contender: Contender
    servers: Servers
    size: float
    # Where contenders run side by side, none is measured until all have started.
    start_line: threading.Barrier = field(default_factory=lambda: threading.Barrier(1))

    def sized(self, count: int) -> int:
        return max(2, round(count * self.size))


class Run(Trial):
    """A trial with a producer in the contender's own environment."""

    def __init__(self, heat: Heat, jobs: int, **env: str) -> None:
        self.contender = heat.contender
        super().__init__(heat.servers, self.contender.engine, jobs, self.contender.python)
        self.env |= env
        self._producer = self.spawn(
            f"-m benchmarks.peers.producer {self.contender.module}",
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )

    def ask(self, *request: object) -> Any:
        assert self._producer.stdin and self._producer.stdout
        self._producer.stdin.write(json.dumps(request).encode() + b"\n")
        self._producer.stdin.flush()
        if not (reply := self._producer.stdout.readline()):
            raise self.failure("the producer ended")
        return json.loads(reply)

    def work(self, tuning: Tuning, *, analyze: bool = False) -> None:
        if analyze and self.engine == "postgres":  # as autovacuum would have by now
            with psycopg.connect(self.url, autocommit=True) as connection:
                connection.execute("ANALYZE")
        self.env |= tuning.env
        command = self.contender.worker.format(module=self.contender.module)
        self.start_worker(f"{command} {tuning.options}")

    def warm_up(self, tuning: Tuning) -> None:
        """Start the worker, and see it run the job with the last number."""
        self.ask("probe", self.contender.tasks[0], -1)
        self.work(tuning)
        self.wait_for_job(-1)

    def pick_up(self, number: int) -> float:
        """Milliseconds from the call that enqueues a job to its task's first line."""
        began = self.ask("probe", self.contender.tasks[0], number)
        return 1000 * (self.wait_for_job(number) - began)


def drain(heat: Heat) -> Figures:
    """One worker empties a full queue of sync no-op jobs; also its memory."""
    return _drain(heat, "mark", "drain")


def drain_async(heat: Heat) -> Figures:
    """The same with async tasks."""
    return _drain(heat, "amark", "drain-async")


def _drain(heat: Heat, task: str, name: str) -> Figures:
    if task in heat.contender.tasks:
        jobs = heat.sized(heat.contender.jobs)
        with Run(heat, jobs) as run:
            jobs, _ = run.ask(
                "fill", heat.contender.fastest_way, task, jobs, FILL_SECONDS * heat.size
            )
            run.stamps = run.stamps[:jobs]
            run.work(heat.contender.drain, analyze=True)
            yield name, run.drain(lambda: run.ask("unsettled"))
            yield "memory", run.memory()


def tenants(heat: Heat) -> Figures:
    """One no-op job for each of 2,000 tenants, each under its own concurrency and rate."""
    if heat.contender.tenants:
        jobs = heat.sized(TENANTS)
        with Run(heat, jobs, BENCHMARK_TENANTS="1") as run:
            run.ask("fill", heat.contender.fastest_way, "limited", jobs, math.inf)
            run.work(heat.contender.tenants, analyze=True)
            yield "tenants", run.drain(lambda: run.ask("unsettled"))


def enqueue(heat: Heat) -> Figures:
    """One caller enqueues one job at a time, with no worker running."""
    return _enqueue(heat, "enqueue", "enqueue")


def aenqueue(heat: Heat) -> Figures:
    """100 coroutines each enqueue one job at a time."""
    return _enqueue(heat, "aenqueue", "aenqueue")


def bulk(heat: Heat) -> Figures:
    """One caller enqueues 1,000 jobs at a time."""
    return _enqueue(heat, "enqueue_many", "bulk")


def _enqueue(heat: Heat, way: str, name: str) -> Figures:
    if way in heat.contender.ways:
        with Run(heat, 1) as run:
            task = heat.contender.tasks[0]
            run.ask("fill", way, task, 100, FILL_SECONDS)  # connects, and creates the tables
            jobs, seconds = run.ask("fill", way, task, sys.maxsize, ENQUEUE_SECONDS * heat.size)
            yield name, jobs / seconds


def pick_up(heat: Heat) -> Figures:
    """From enqueue to start, for jobs that come 5 to 25 ms after the last one ran."""
    jobs, delays = heat.sized(40), []
    with Run(heat, jobs + 1) as run:
        run.warm_up(heat.contender.pick_up)
        for number in range(jobs):
            time.sleep(random.uniform(0.005, 0.025))
            delays.append(run.pick_up(number))
    yield "pick-up", statistics.median(delays)


def gap(heat: Heat) -> Figures:
    """From one job's last line to the next one's first, on one slot with a backlog."""
    if heat.contender.gap:
        jobs = heat.sized(100)
        with Run(heat, 2 * jobs) as run:
            run.ask("fill", "enqueue", "span", jobs, math.inf)
            run.work(heat.contender.gap)
            yield "gap", run.gap()


def idle(heat: Heat) -> Figures:
    """Pick-up after 10 s of quiet, and the CPU used meanwhile. Side by side."""
    jobs, seconds = heat.sized(5), IDLE_SECONDS * heat.size
    with Run(heat, jobs + 1) as run:
        run.warm_up(heat.contender.pick_up)
        heat.start_line.wait()
        for number in range(jobs):
            # The jitter keeps contenders apart, and out of step with their own polling.
            time.sleep(random.uniform(0.1, 1.1))
            used = run.cpu_seconds()
            time.sleep(seconds)
            delay = run.pick_up(number)
            yield "idle", delay
            yield "idle-cpu", 100 * (run.cpu_seconds() - used) / (seconds + delay / 1000)


def shop(heat: Heat) -> Figures:
    """From arrival to end, through a flash sale on 4 slots. Jobs sleep. Side by side."""
    assert heat.contender.shop
    trace = shop_trace(max(0.5, SHOP_SECONDS * heat.size))
    tasks = [trace.keys[key] for key in trace.key_ids]
    columns = trace.arrivals.tolist(), tasks, trace.durations.tolist(), trace.hints()
    with Run(heat, len(trace) + 1, BENCHMARK_SHOP_TASKS=" ".join(trace.keys)) as run:
        run.warm_up(heat.contender.shop)
        heat.start_line.wait()
        began, late = run.ask("play", list(zip(*columns, strict=True)))
        run.wait_for_all()
        yield "shop", 1000 * float(np.mean(run.stamps[:-1] - began - trace.arrivals))
        yield "shop-late", 1000 * late  # more than a few means that the machine was too busy


def import_time(heat: Heat) -> Figures:
    """Importing the class that an application starts from, in a new interpreter."""
    timed = f"t = time.perf_counter(); {heat.contender.imports}; print(time.perf_counter() - t)"
    for _ in range(heat.sized(3)):
        yield "import", 1000 * float(heat.contender.evaluate(f"import time; {timed}"))


Measure = Callable[[Heat], Figures]
MEASURES = (
    drain,
    drain_async,
    tenants,
    enqueue,
    aenqueue,
    bulk,
    pick_up,
    gap,
    import_time,
    idle,
    shop,
)
# These mostly sleep, and would take most of an hour one contender at a time.
SIDE_BY_SIDE = idle, shop
