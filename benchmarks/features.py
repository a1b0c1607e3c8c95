"""Each of Sooner's features, small and large.

Jobs do next to nothing, so the figures are Sooner's own costs. A rate runs from the first job's
start until the store has recorded every end.
"""

import asyncio
import statistics
import subprocess
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks.harness import apps
from benchmarks.harness.apps import full, mark
from benchmarks.harness.bench import Bench, Figures, median_and_p99, timed
from benchmarks.harness.solo import Solo
from sooner import Job
from sooner.client.task import Enqueuer
from tests.servers import free_port, listening


def commands(bench: Bench) -> Figures:
    """Each command from start to end, with a history of 100 jobs and of 100,000."""
    for jobs in bench.sizes(100, 100_000):
        with Solo(bench, jobs, "bare") as trial:
            trial.fill()
            job = trial.app.tasks["mark"].enqueue(0)
            _run(trial, f"{trial.worker_command} --burst")
            arguments = {"worker --burst": f"{trial.worker_command} --burst"}
            arguments["why"] = f"-m sooner why {job.id}"
            for name in ("--help", "status", "jobs", "report", "export", "simulate --slots 4"):
                arguments[name] = f"-m sooner {name}"
            for name, each in arguments.items():
                yield f"{name}, {jobs:,} jobs, s", timed(partial(_run, trial, each))
            yield f"serve until it listens, {jobs:,} jobs, s", timed(partial(_serve, trial))


def _run(trial: Solo, arguments: str) -> None:
    if trial.spawn(arguments, stdout=subprocess.DEVNULL).wait():
        raise trial.failure(f"`python {arguments}` failed")


def _serve(trial: Solo) -> None:
    port = free_port()
    trial.start_worker(f"-m sooner serve --port {port}")
    trial.wait(lambda: listening(port))


def result(bench: Bench) -> Figures:
    """From enqueue until the caller has the result."""

    async def one() -> float:
        began = time.monotonic()
        await (await apps.echo.aenqueue("x")).aresult(timeout=120)
        return time.monotonic() - began

    async def in_turn(count: int) -> list[float]:
        return [await one() for _ in range(count)]

    async def at_once(count: int) -> None:
        await asyncio.gather(*(one() for _ in range(count)))

    with Solo(bench, 1) as trial:
        trial.work()
        count = bench.sized(300)
        yield from median_and_p99("result()", _round_trips(trial, count, apps.echo, "x"))
        yield from median_and_p99("aresult()", asyncio.run(in_turn(count)))
        yield from median_and_p99("with a timeout", _round_trips(trial, count, apps.isolated, 0))
        for count in bench.sizes(1_000, 10_000):
            seconds = timed(lambda count=count: asyncio.run(at_once(count)))
            yield f"{count:,} aresult() at once, jobs/s", count / seconds


def _round_trips(
    trial: Solo, count: int, task: Enqueuer[..., Any], argument: object
) -> list[float]:
    return [timed(lambda: trial.finish(task.enqueue(argument))) for _ in range(count)]


def payloads(bench: Bench) -> Figures:
    """Arguments and results of 100 KB, which do not compress well."""
    text = np.random.default_rng(0).bytes(50_000).hex()
    jobs = bench.sized(1_000)
    with Solo(bench, jobs) as trial:
        seconds = timed(lambda: [apps.carry.enqueue(number, text) for number in range(jobs)])
        yield "enqueues/s", jobs / seconds
        yield "drain, jobs/s", trial.run_all()
        yield "worker, MB", trial.memory()
        trips = _round_trips(trial, bench.sized(100), apps.echo, text)
        yield from median_and_p99("there and back", trips)


def retries(bench: Bench) -> Figures:
    """Every job raises once, and is retried with no backoff."""
    for jobs in bench.sizes(1_000, 10_000):
        with Solo(bench, jobs) as trial:
            trial.work()
            began = time.monotonic()
            trial.fill(apps.fail_once)
            trial.drain(lambda trial=trial: trial.count("running"))
            yield f"{jobs:,} jobs, attempts/s", 2 * jobs / (time.monotonic() - began)


def _fan_out(jobs: int) -> None:
    mark.using(after=[mark.enqueue(0)]).enqueue_many([(n,) for n in range(1, jobs)])


def _fan_in(jobs: int) -> None:
    mark.using(after=mark.enqueue_many([(n,) for n in range(1, jobs)])).enqueue(0)


def _chain(jobs: int) -> None:
    last: list[Job[None]] = []
    for number in range(jobs):
        last = [mark.using(after=last).enqueue(number)]


def graphs(bench: Bench) -> Figures:
    """Fan-out, fan-in and chains. In linear time, the cost a job stays level."""
    for name, build in {"fan-out": _fan_out, "fan-in": _fan_in, "chain": _chain}.items():
        for jobs in bench.sizes(1_000, 10_000):
            with Solo(bench, jobs) as trial:
                stored = _in_one_batch(trial, partial(build, jobs))
                yield f"{name} of {jobs:,}, µs to enqueue a job", 1e6 * stored / jobs
                yield f"{name} of {jobs:,}, µs to run a job", 1e6 / trial.run_all()


def _in_one_batch(trial: Solo, build: Callable[[], object]) -> float:
    trial.count("ready")  # creates the tables
    began = time.monotonic()
    with full.batch():
        build()
    return time.monotonic() - began


def coalescing(bench: Bench) -> Figures:
    """Enqueues of one key during its run cause exactly one more; and what folding costs."""
    yield _during_one_run(bench)
    for jobs in bench.sizes(1_000, 10_000):
        for keys in sorted({1, jobs // 10 + 1, jobs}):
            with Solo(bench, keys) as trial:
                stored = _in_one_batch(trial, partial(_on_keys, jobs, keys))
                # Duplicates end just after their primary, a batch at a time.
                ended = keys / trial.run_all(unfinished=("running", "blocked"))
                if (succeeded := trial.count("succeeded")) != jobs:
                    raise trial.failure(f"{succeeded:,} of {jobs:,} jobs succeeded")
                yield f"{jobs:,} jobs on {keys:,} key(s), µs to enqueue one", 1e6 * stored / jobs
                yield f"{jobs:,} jobs on {keys:,} key(s), µs to end one", 1e6 * ended / jobs


def _on_keys(jobs: int, keys: int) -> None:
    for number in range(jobs):
        mark.using(coalesce=str(number % keys)).enqueue(number % keys)


def _during_one_run(bench: Bench) -> tuple[str, float]:
    count, task = bench.sized(1_000), apps.tally.using(coalesce="key")
    with Solo(bench, 1) as trial:
        hold, runs = trial.folder / "hold", trial.folder / "runs"
        hold.touch()
        trial.work()
        task.enqueue(0)
        trial.wait(runs.exists)
        seconds = timed(lambda: [task.enqueue(number) for number in range(1, count + 1)])
        hold.unlink()
        trial.wait(lambda: trial.count("succeeded") == count + 1)
        more = runs.read_text().split()[1:]
        if more != [str(count)]:
            raise trial.failure(f"expected one more run, with the newest argument; got {more}")
        return "single enqueues/s that fold into one job", count / seconds


def limits(bench: Bench) -> Figures:
    """Tasks under a limit that holds across workers, and sync tasks with a timeout."""
    for name, task, jobs, workers in (
        *(("concurrency=2", apps.two_at_once, jobs, 1) for jobs in bench.sizes(1_000, 10_000)),
        ("concurrency=2", apps.two_at_once, bench.sized(1_000), 2),
        (f"rate={apps.RATE}", apps.paced, bench.sized(3 * apps.RATE), 2),
        ("timeout=60", apps.isolated, bench.sized(10_000), 1),
    ):
        with Solo(bench, jobs) as trial:
            trial.fill(task)
            rate = trial.run_all(workers=workers)
            yield f"{name}, {jobs:,} jobs, {workers} worker(s), jobs/s", rate


def bystanders(bench: Bench) -> Figures:
    """Plain jobs in an app with no features, and beside blocked, folded, limited and gated ones."""
    rates: dict[str, list[float]] = {"bare": [], "full": []}
    held = range(bench.sized(2_000))
    for app in ("bare", "full", "full", "bare", "bare", "full"):
        with Solo(bench, bench.sized(50_000), app) as trial:
            if app == "full":
                later = mark.using(delay=3600)
                trial.fill(mark.using(after=[later.enqueue(0)]), held)
                trial.fill(later.using(coalesce="key"), held)
                trial.fill(apps.hourly, held)
                trial.fill(mark.using(queue="gated"), held)
            trial.fill()
            rates[app].append(trial.run_all())
    alone, beside = map(statistics.median, rates.values())
    yield "no features, jobs/s", alone
    yield "beside them, as a share of that", beside / alone


MEASURES = commands, result, payloads, retries, graphs, coalescing, limits, bystanders
