"""Tenants and many small workers, live.

    python -m benchmarks.fleet
    python -m benchmarks.fleet many --store sqlite --size 0.1

Jobs sleep or do nothing, so dozens of workers fit on a small machine.
"""

import random
import time

import numpy as np

from benchmarks.harness import tenanted
from benchmarks.harness.console import figure
from benchmarks.harness.solo import Bench, Lines, Solo, main
from benchmarks.harness.tenanted import app, sleep

WORKERS = 12


def _fleet(bench: Bench, jobs: int) -> Solo:
    return Solo(bench, jobs, module=tenanted, app="app")


def newcomers(bench: Bench) -> Lines:
    """How many of one tenant's 20,000 jobs pass another tenant's, on 12 one-slot workers."""
    backlog, others = 20_000, {"shorter": 0.01, "longer": 1.0, "new": 0.2}
    with _fleet(bench, backlog + 15) as trial:
        for name in ("shorter", "longer"):  # these two have a history
            sleep.using(tenant=name).enqueue_many([(0, others[name])] * 2)
        sleep.using(tenant="big").enqueue_many([(n, 0.2) for n in range(backlog)])
        trial.work("--slots 1", WORKERS)
        time.sleep(3)
        for offset, (name, seconds) in enumerate(others.items()):
            passed = []
            for number in range(backlog + 5 * offset, backlog + 5 * offset + 5):
                tenant = f"new{number}" if name == "new" else name
                job = sleep.using(tenant=tenant).enqueue(number, seconds)
                enqueued, started = time.monotonic(), trial.wait_for_job(number)
                big = trial.stamps[:backlog]
                passed.append(int(np.count_nonzero((big > enqueued) & (big < started))))
                trial.finish(job)
                time.sleep(0.2)
            yield f"a tenant whose jobs are {name}", f"started after {passed} more of them"


def weights(bench: Bench) -> Lines:
    """Slot time of a tenant with 10 ms jobs over one with 1 s jobs, on 12 one-slot workers."""
    for weight in (1, 3):
        with _fleet(bench, 1) as trial:
            app.set_weight("long", weight)
            sleep.using(tenant="short").enqueue_many([(0, 0.01)] * 20_000)
            sleep.using(tenant="long").enqueue_many([(0, 1.0)] * 1000)
            app.pause(queue="default")
            trial.work("--slots 1", WORKERS)
            app.resume(queue="default")
            time.sleep(bench.sized(12))
            with app.store.db.session() as session:
                used = session.mapping("""
                    SELECT tenant, sum(coalesce(finished_at, {now}) - started_at)
                    FROM sooner.job WHERE started_at IS NOT NULL GROUP BY tenant
                """)
            yield f"weights 1 and {weight}", f"1 to {used['long'] / used['short']:.2f}"


def burst(bench: Bench) -> Lines:
    """Mean latency of a burst at three times capacity: one worker of 30 slots, and 30 of one."""
    yield from _burst(bench, 0.05, 2.0)


def slow_burst(bench: Bench) -> Lines:
    """The same at a third of the pace, for a machine whose CPU cannot keep up with 30 workers."""
    yield from _burst(bench, 0.15, 6.0)


def _burst(bench: Bench, short: float, long: float) -> Lines:
    rng, rate = random.Random(1), 3 * 30 / (0.9 * short + 0.1 * long)
    jobs = bench.sized(int(2 * long * rate))
    lengths = [long if rng.random() < 0.1 else short for _ in range(jobs)]
    means = []
    for workers in (1, 30):
        with _fleet(bench, len(lengths)) as trial:
            by_length = {length: sleep.using(label=str(length)) for length in {*lengths}}
            trial.work(f"--slots {30 // workers}", workers)
            for job in [task.enqueue(0, length) for length, task in by_length.items()]:
                trial.finish(job)
            time.sleep(2.5)  # for all to hear of those two
            trial.stamps[:] = 0
            arrivals = time.monotonic() + np.arange(len(lengths)) / rate
            for number, length in enumerate(lengths):
                time.sleep(max(0.0, arrivals[number] - time.monotonic()))
                by_length[length].enqueue(number, length)
            trial.wait_for_all()
            means.append(float(np.mean(trial.stamps + lengths - arrivals)))
    yield "1 and 30 workers", f"{means[0]:.2f} s and {means[1]:.2f} s: {means[1] / means[0]:.2f}x"


def many(bench: Bench) -> Lines:
    """One no-op job for each of many tenants, each under its own concurrency and rate."""
    # `python -m benchmarks.peers tenants` does the same beside DBOS.
    for tenants in (bench.sized(10_000), bench.sized(100_000)):
        with _fleet(bench, tenants) as trial:
            trial.fill(tenanted.limited)
            rate = trial.run_all()
            yield f"{tenants:,} tenants", f"{figure(rate)}/s, worker {trial.memory():.0f} MB"


def gaps(bench: Bench) -> Lines:
    """From one job's last line to the next one's first, on one slot with a backlog."""
    jobs = bench.sized(120)
    for limits, task in (("no limit", tenanted.span), ("under a limit", tenanted.limited_span)):
        for tenants in (0, 3, jobs):
            with _fleet(bench, 2 * jobs) as trial:
                with app.batch():
                    for n in range(jobs):
                        (task.using(tenant=n % tenants) if tenants else task).enqueue(n)
                trial.work("--slots 1")
                yield f"{tenants} tenants, {limits}", f"{figure(trial.gap())} ms"


def idle(bench: Bench) -> Lines:
    """A worker's CPU while every tenant has a job waiting behind its limit."""
    tenants = bench.sized(100_000)
    with _fleet(bench, 2 * tenants) as trial:
        trial.fill(tenanted.once_a_day)
        trial.work()
        trial.wait(lambda: np.count_nonzero(trial.stamps) >= tenants, 0.5)
        time.sleep(3)
        before = trial.cpu_seconds()
        time.sleep(10)
        yield f"{tenants:,} tenants", f"{10 * (trial.cpu_seconds() - before):.2f}% of a core"


if __name__ == "__main__":
    main(
        __doc__,
        {each.__name__: each for each in (newcomers, weights, burst, slow_burst, many, gaps, idle)},
    )
