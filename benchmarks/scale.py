"""Measures how Sooner holds up as backlogs, kinds, history and workers grow.

    python -m benchmarks.scale
    python -m benchmarks.scale backlog kinds --store sqlite --size 0.1

Jobs do nothing. A rate runs from the first job's start until the store has recorded every end.
"""

import time
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import psutil
import psycopg

from benchmarks.harness.console import figure
from benchmarks.harness.solo import Bench, Lines, Solo, main

JOBS = 100_000


def plain(bench: Bench) -> Lines:
    """One worker drains a full queue."""
    yield f"{bench.sized(JOBS):,} jobs", f"{figure(_plain_rate(bench))}/s"


def _plain_rate(bench: Bench) -> float:
    with Solo(bench, bench.sized(JOBS), "bare") as trial:
        trial.fill()
        return trial.run_all()


def _beside_plain(bench: Bench, jobs: int, fill: Callable[[Solo], None] = Solo.fill) -> str:
    with Solo(bench, jobs, "bare") as trial:
        fill(trial)
        rate = trial.run_all()
        slowest = jobs / 10 / np.diff(np.quantile(trial.stamps, np.linspace(0, 1, 11))).max()
    ratio = rate / (usual := _plain_rate(bench))
    return (
        f"{figure(rate)}/s, {figure(slowest)}/s in the slowest tenth; {ratio:.2f} of the plain"
        f" {figure(usual)}/s"
    )


def backlog(bench: Bench) -> Lines:
    """The whole of a long backlog is drained."""
    jobs = bench.sized(1_000_000)
    yield f"{jobs:,} jobs", _beside_plain(bench, jobs)


def kinds(bench: Bench) -> Lines:
    """Jobs arrive in rotation from many labels, none of them seen before."""
    jobs, labels = bench.sized(JOBS), bench.sized(5_000)

    def fill(trial: Solo) -> None:
        tasks = [trial.app.tasks["mark"].using(label=f"tenant-{n}") for n in range(labels)]
        with trial.app.batch():
            for number in range(jobs):
                tasks[number % labels].enqueue(number)

    yield f"{jobs:,} jobs of {labels:,} kinds", _beside_plain(bench, jobs, fill)


def snapshot(bench: Bench) -> Lines:
    """Another session holds an old snapshot, so PostgreSQL can remove no dead row."""

    def fill(trial: Solo) -> None:
        reader = trial.enter_context(psycopg.connect(trial.url))
        reader.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        reader.execute("SELECT count(*) FROM pg_class")
        trial.fill()

    if bench.engine == "postgres":
        jobs = bench.sized(3 * JOBS)
        yield f"{jobs:,} jobs", _beside_plain(bench, jobs, fill)


def soak(bench: Bench) -> Lines:
    """Jobs flow through one worker until five times what retention keeps have run."""
    kept = bench.sized(1_000_000)
    step = min(20_000, kept // 2)  # the producer is at most two steps ahead
    with Solo(bench, 5 * kept, "bare") as trial:
        trial.env["BENCHMARK_KEEP_JOBS"] = str(kept)
        trial.work()
        for first in range(0, 5 * kept, kept):
            began, numbers = time.monotonic(), range(first, first + kept)
            for start in numbers[::step]:
                trial.fill(numbers=range(start, min(start + step, numbers.stop)))
                trial.wait_for_all(max(0, start - step), start)
            trial.wait_for_all(first, numbers.stop)
            rate = kept / (time.monotonic() - began)
            yield (
                f"after {numbers.stop:,} jobs",
                f"{figure(rate)}/s, worker {trial.memory():.1f} MB,"
                f" store {_megabytes(trial):,.0f} MB, {trial.count('succeeded'):,} jobs kept",
            )


def _megabytes(trial: Solo) -> float:
    if trial.engine == "sqlite":
        return sum(file.stat().st_size for file in trial.folder.glob("jobs.db*")) / 1e6
    return _ask_server(trial, "SELECT pg_database_size(current_database())")[0] / 1e6


def _ask_server(trial: Solo, sql: str) -> list[int]:
    with psycopg.connect(trial.url) as connection:
        return [value for (value,) in connection.execute(sql)]


def processes(bench: Bench) -> Lines:
    """One worker has 1 to 8 processes."""
    for count in (1, 2, 4, 8):
        yield f"--processes {count}", _fleet(bench, 1, count)


def workers(bench: Bench) -> Lines:
    """1 to 8 workers share a store. PostgreSQL's CPU time a job tells where one server tops out."""
    for count in (1, 2, 4, 8):
        yield f"{count} worker(s)", _fleet(bench, count, 1)


def _fleet(bench: Bench, workers: int, processes: int) -> str:
    jobs = bench.sized(JOBS)
    with Solo(bench, jobs, "bare") as trial:
        trial.fill()
        trial.app.pause(queue="default")
        trial.work(f"--processes {processes}", workers)
        ours, servers = trial.cpu_seconds(), _server_cpu_seconds(trial)
        trial.app.resume(queue="default")
        rate = trial.drain(lambda: trial.count("running"))
        figures = f"{figure(rate)}/s, {trial.memory():.0f} MB; CPU a job:"
        figures += f" {figure(1e6 * (trial.cpu_seconds() - ours) / jobs)} us in workers"
        if trial.engine == "postgres":
            used = _server_cpu_seconds(trial) - servers
            figures += f", {figure(1e6 * used / jobs)} us in the server"
        return figures


def _server_cpu_seconds(trial: Solo) -> float:
    """What all of the server's processes have used, those that have ended included."""
    if trial.engine != "postgres":
        return 0.0
    [pid] = _ask_server(trial, "SELECT pid FROM pg_stat_activity WHERE backend_type = 'walwriter'")
    postmaster, seconds = psutil.Process(pid).parent(), 0.0
    for process in (postmaster, *postmaster.children()):
        with suppress(psutil.NoSuchProcess):
            seconds += sum(process.cpu_times()[:4])
    return seconds


if __name__ == "__main__":
    measures = (plain, backlog, kinds, snapshot, processes, workers, soak)
    main(__doc__, {measure.__name__: measure for measure in measures})
