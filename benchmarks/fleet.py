"""Tenants and many small workers. Jobs sleep or do nothing, so dozens fit on a small machine."""

import random
import time

import numpy as np

from benchmarks.harness import tenanted
from benchmarks.harness.bench import Bench, Figures
from benchmarks.harness.meter import Meter, cost_of
from benchmarks.harness.solo import Solo
from benchmarks.harness.tenanted import app, sleep

WORKERS = 12


def _fleet(bench: Bench, jobs: int) -> Solo:
    return Solo(bench, jobs, module=tenanted, app="app")


def newcomers(bench: Bench) -> Figures:
    """How many of one tenant's 20,000 jobs pass another tenant's, on 12 one-slot workers."""
    backlog, others = bench.sized(20_000), {"shorter": 0.01, "longer": 1.0, "new": 0.2}
    others = {name: seconds * bench.size for name, seconds in others.items()}
    with _fleet(bench, backlog + 15) as trial:
        for name in ("shorter", "longer"):  # these two have a history
            sleep.using(tenant=name).enqueue_many([(0, others[name])] * 2)
        sleep.using(tenant="big").enqueue_many([(n, others["new"]) for n in range(backlog)])
        trial.work("--slots 1", bench.sized(WORKERS))
        time.sleep(3 * bench.size)
        for offset, (name, seconds) in enumerate(others.items()):
            passed = []
            for number in range(backlog + 5 * offset, backlog + 5 * offset + 5):
                tenant = f"new{number}" if name == "new" else name
                job = sleep.using(tenant=tenant).enqueue(number, seconds)
                enqueued, started = time.monotonic(), trial.wait_for_job(number)
                big = trial.stamps[:backlog]
                passed.append(int(np.count_nonzero((big > enqueued) & (big < started))))
                trial.finish(job)
                time.sleep(0.2 * bench.size)
            yield f"most that passed a tenant whose jobs are {name}", max(passed)


def weights(bench: Bench) -> Figures:
    """Slot time of a tenant with 10 ms jobs over one with 1 s jobs, on 12 one-slot workers."""
    for weight in (1, 3):
        with _fleet(bench, 1) as trial:
            app.set_weight("long", weight)
            sleep.using(tenant="short").enqueue_many([(0, 0.01)] * bench.sized(20_000))
            sleep.using(tenant="long").enqueue_many([(0, 1.0)] * bench.sized(1000))
            app.pause(queue="default")
            trial.work("--slots 1", bench.sized(WORKERS))
            app.resume(queue="default")
            time.sleep(max(0.5, 12 * bench.size))
            with app.store.db.session() as session:
                used = session.mapping("""
                    SELECT tenant, sum(coalesce(finished_at, {now}) - started_at)
                    FROM sooner.job WHERE started_at IS NOT NULL GROUP BY tenant
                """)
            yield f"long over short, at weights {weight} to 1", used["long"] / used["short"]


def burst(bench: Bench) -> Figures:
    """Mean latency of a burst at three times capacity: one worker of 30 slots, and 30 of one."""
    yield from _burst(bench, 0.05, 2.0)


def slow_burst(bench: Bench) -> Figures:
    """The same at a third of the pace, for a machine whose CPU cannot keep up with 30 workers."""
    yield from _burst(bench, 0.15, 6.0)


def _burst(bench: Bench, short: float, long: float) -> Figures:
    slots, short, long = bench.sized(30), short * bench.size, long * bench.size
    rng, rate = random.Random(1), 3 * slots / (0.9 * short + 0.1 * long)
    jobs = int(2 * long * rate)
    lengths = [long if rng.random() < 0.1 else short for _ in range(jobs)]
    for workers in (1, slots):
        with _fleet(bench, len(lengths)) as trial:
            by_length = {length: sleep.using(label=str(length)) for length in {*lengths}}
            trial.work(f"--slots {slots // workers}", workers)
            for job in [task.enqueue(0, length) for length, task in by_length.items()]:
                trial.finish(job)
            time.sleep(6 * bench.size)  # for all to hear of those two, and to count each other
            trial.stamps[:] = 0
            meter = trial.enter_context(Meter(trial.url)) if bench.engine == "postgres" else None
            before = meter and meter.read()
            arrivals = time.monotonic() + np.arange(len(lengths)) / rate
            for number, length in enumerate(lengths):
                time.sleep(max(0.0, arrivals[number] - time.monotonic()))
                by_length[length].enqueue(number, length)
            trial.wait_for_all()
            yield f"{workers} worker(s), s", np.mean(trial.stamps + lengths - arrivals)
            for what, value in cost_of(len(lengths), before, meter.read()) if meter else ():
                yield f"{workers} worker(s), {what}", value


def many(bench: Bench) -> Figures:
    """One no-op job for each of many tenants, each under its own concurrency and rate."""
    # `peers.tenants` does the same beside DBOS.
    for tenants in bench.sizes(10_000, 100_000):
        with _fleet(bench, tenants) as trial:
            trial.fill(tenanted.limited)
            yield f"{tenants:,} tenants, jobs/s", trial.run_all()
            yield f"{tenants:,} tenants, worker's MB", trial.memory()


def idle(bench: Bench) -> Figures:
    """A worker's CPU while every tenant has a job waiting behind its limit."""
    tenants = bench.sized(100_000)
    with _fleet(bench, 2 * tenants) as trial:
        trial.fill(tenanted.once_a_day)
        trial.work()
        trial.wait(lambda: np.count_nonzero(trial.stamps) >= tenants, 0.5)
        time.sleep(3 * bench.size)
        before, seconds = trial.cpu_seconds(), 10 * bench.size
        time.sleep(seconds)
        yield f"{tenants:,} tenants, % of a core", 100 * (trial.cpu_seconds() - before) / seconds


MEASURES = newcomers, weights, burst, slow_burst, many, idle
