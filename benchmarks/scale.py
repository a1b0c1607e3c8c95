"""How Sooner holds up as backlogs, kinds, history and workers grow.

Jobs do nothing. A rate runs from the first job's start until the store has recorded every end.
"""

import time
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import psutil
import psycopg

from benchmarks.harness.bench import Bench, Figures, on
from benchmarks.harness.solo import Solo

JOBS = 100_000


def _plain_rate(bench: Bench) -> float:
    with Solo(bench, bench.sized(JOBS), "bare") as trial:
        trial.fill()
        return trial.run_all()


def _beside_plain(bench: Bench, jobs: int, fill: Callable[[Solo], None] = Solo.fill) -> Figures:
    with Solo(bench, jobs, "bare") as trial:
        fill(trial)
        rate = trial.run_all()
        slowest = jobs / 10 / np.diff(np.quantile(trial.stamps, np.linspace(0, 1, 11))).max()
    yield f"{jobs:,} jobs, jobs/s", rate
    yield "in the slowest tenth, jobs/s", slowest
    yield "as a share of a plain drain", rate / _plain_rate(bench)


def backlog(bench: Bench) -> Figures:
    """The whole of a long backlog is drained."""
    return _beside_plain(bench, bench.sized(1_000_000))


def kinds(bench: Bench) -> Figures:
    """Jobs arrive in rotation from 5,000 labels, none of them seen before."""
    jobs, labels = bench.sized(JOBS), bench.sized(5_000)

    def fill(trial: Solo) -> None:
        tasks = [trial.app.tasks["mark"].using(label=f"tenant-{n}") for n in range(labels)]
        with trial.app.batch():
            for number in range(jobs):
                tasks[number % labels].enqueue(number)

    return _beside_plain(bench, jobs, fill)


@on("postgres")
def snapshot(bench: Bench) -> Figures:
    """Another session holds an old snapshot, so PostgreSQL can remove no dead row."""

    def fill(trial: Solo) -> None:
        reader = trial.enter_context(psycopg.connect(trial.url))
        reader.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        reader.execute("SELECT count(*) FROM pg_class")
        trial.fill()

    return _beside_plain(bench, bench.sized(3 * JOBS), fill)


def soak(bench: Bench) -> Figures:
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
            after = f"after {numbers.stop:,} jobs"
            yield f"{after}, jobs/s", kept / (time.monotonic() - began)
            yield f"{after}, worker's MB", trial.memory()
            yield f"{after}, store's MB", _megabytes(trial)


def _megabytes(trial: Solo) -> float:
    if trial.engine == "sqlite":
        return sum(file.stat().st_size for file in trial.folder.glob("jobs.db*")) / 1e6
    return _ask_server(trial, "SELECT pg_database_size(current_database())")[0] / 1e6


def _ask_server(trial: Solo, sql: str) -> list[int]:
    with psycopg.connect(trial.url) as connection:
        return [value for (value,) in connection.execute(sql)]


def workers(bench: Bench) -> Figures:
    """2 to 8 workers share a store. PostgreSQL's CPU time a job tells where one server tops out."""
    for count in bench.sizes(2, 4, 8):
        yield from _fleet(bench, count)


def _fleet(bench: Bench, workers: int) -> Figures:
    jobs = bench.sized(JOBS)
    with Solo(bench, jobs, "bare") as trial:
        trial.fill()
        trial.app.pause(queue="default")
        trial.work("--processes 1", workers)
        ours, servers = trial.cpu_seconds(), _server_cpu_seconds(trial)
        trial.app.resume(queue="default")
        yield f"{workers} workers, jobs/s", trial.drain(lambda: trial.count("running"))
        yield f"{workers} workers, their CPU a job, µs", 1e6 * (trial.cpu_seconds() - ours) / jobs
        if trial.engine == "postgres":
            used = _server_cpu_seconds(trial) - servers
            yield f"{workers} workers, the server's CPU a job, µs", 1e6 * used / jobs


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


MEASURES = backlog, kinds, snapshot, workers, soak
