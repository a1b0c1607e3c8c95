"""The scheduler's speed and memory, on generated jobs."""

import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path

from benchmarks.harness.bench import Bench, Figures, storeless
from sooner.core.kinds import Kind
from sooner.scheduling.estimator import Estimator
from sooner.scheduling.policies import POLICIES, Settings, make_policy
from sooner.scheduling.policy import Run
from sooner.traces.simulation.simulator import simulate

SLOTS = 64


def generate(count: int, tasks: int = 200) -> Iterator[tuple[float, float, Kind]]:
    """Arrival, duration and kind, in seconds. Popularity is skewed, and the load is about 0.95."""
    rng = random.Random(0)
    kinds = [Kind("default", 0, f"task{n}") for n in range(tasks)]
    means = [rng.lognormvariate(0, 2) for _ in kinds]
    popularity = list(accumulate(1 / (n + 1) for n in range(tasks)))
    work = sum(mean / (n + 1) for n, mean in enumerate(means)) / popularity[-1]
    now = 0.0
    for row in range(count):
        load = 2.0 if row % 10_000 < 5_000 else 0.62
        now += rng.expovariate(load * SLOTS / work)
        (task,) = rng.choices(range(tasks), cum_weights=popularity)
        yield now, rng.expovariate(1 / means[task]), kinds[task]


def jobs_a_second(policy: str, count: int) -> float:
    arrivals, durations, kinds = zip(*generate(count), strict=True)
    began = time.process_time()
    simulate(arrivals, durations, kinds, SLOTS, Settings(policy))
    return count / (time.process_time() - began)


def pick_seconds(waiting: int, picks: int) -> float:
    """One job's whole cost to `learned`, from pick to learning, while `waiting` kinds wait."""
    rng, estimator = random.Random(0), Estimator()
    policy = make_policy(Settings(), estimator)
    means = {Kind("default", 0, f"task{n}"): rng.lognormvariate(0, 1) for n in range(waiting)}
    heads = {kind: -rng.random() for kind in means}
    for kind, mean in means.items():
        estimator.learn(kind, [mean])
        policy.set_head(kind, heads[kind])
    noise = [rng.expovariate(1) for _ in range(picks)]
    now = 0.0
    began = time.process_time()
    for factor in noise:
        picked = policy.pick(now)
        assert picked is not None
        run, seconds = Run(picked, heads[picked], now), means[picked] * factor
        heads[picked] = now
        policy.take(picked, 1, now, now)
        estimator.started(run)
        policy.started(run)
        now += seconds
        policy.stopped(run, now, seconds)
        estimator.stopped(run)
        estimator.learn(picked, [seconds])
    return (time.process_time() - began) / picks


def tenant_seconds(waiting: int, count: int) -> float:
    """One job's whole cost in the simulator, if each is a new tenant's and that many wait."""
    kinds = [Kind("default", 0, "task", tenant=f"tenant{n}") for n in range(count)]
    arrivals = [max(0, n - waiting) / SLOTS for n in range(count)]
    began = time.process_time()
    simulate(arrivals, [1.0] * count, kinds, SLOTS, Settings())
    return (time.process_time() - began) / count


def peak_megabytes(rows: int) -> float:
    """Of the whole `sooner simulate` command, from reading the file to printing the table."""
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.csv")
        with trace.open("w") as file:
            file.write("arrival_ms,key,duration_ms\n")
            for arrival, duration, kind in generate(rows):
                file.write(f"{arrival * 1e3:.3f},{kind.task},{duration * 1e3:.3f}\n")
        command = ["simulate", str(trace), "--slots", str(SLOTS), "--policy", "learned"]
        child = subprocess.Popen(
            [sys.executable, "-m", "sooner", *command], stdout=subprocess.DEVNULL
        )
        _, child.returncode, usage = os.wait4(child.pid, 0)
    assert child.returncode == 0
    return usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


@storeless
def speed(bench: Bench) -> Figures:
    """Each policy's speed in the simulator, the cost of a pick, and a simulation's memory."""
    jobs = bench.sized(200_000)
    for policy in POLICIES:
        yield f"{policy}, simulated jobs/s", jobs_a_second(policy, jobs)
    for kinds in bench.sizes(10, 5_000):
        yield f"a pick among {kinds:,} kinds, µs", 1e6 * pick_seconds(kinds, jobs)
    for tenants in bench.sizes(1_000, 100_000):
        yield (
            f"a new tenant's job if {tenants:,} wait, µs",
            1e6 * tenant_seconds(tenants, jobs // 2),
        )
    yield f"{10 * jobs:,} rows, MB", peak_megabytes(10 * jobs)


MEASURES = (speed,)
