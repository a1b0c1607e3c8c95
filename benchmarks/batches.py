"""Batched tasks: against a mock service, under a rate limit, and beside celery-batches."""

import statistics
from contextlib import closing
from dataclasses import replace

import numpy as np
from redis import Redis

from benchmarks.harness import batched, pacing
from benchmarks.harness.bench import Bench, Figures
from benchmarks.harness.solo import Solo
from benchmarks.harness.trial import Trial
from benchmarks.peers.contenders import CONTENDERS

CELERY = replace(
    next(each for each in CONTENDERS if each.name == "celery"),
    library="celery-batches",
    requirements="celery-batches==0.11 celery[redis] hiredis",
)
CELERY_APP = "benchmarks.peers.apps.celery_batches"
CELERY_POOLS = ("--pool solo", "--pool prefork --concurrency 2")  # the better one counts
PACED_SECONDS = 5


def _trial(bench: Bench, jobs: int) -> Solo:
    return Solo(bench, jobs, module=batched, app="app")


def service(bench: Bench) -> Figures:
    """A backlog on 4 slots, for a service that takes 50 ms a call and 0.2 ms an item."""
    rates = []
    for task, jobs in (batched.alone, 240), (batched.together, 64 * 240):
        with _trial(bench, bench.sized(jobs)) as trial:
            trial.fill(task)
            rates.append(trial.run_all("--slots 4"))
    yield "single jobs/s", rates[0]
    yield "jobs/s in batches of 64", rates[1]
    yield "batches over single jobs", rates[1] / rates[0]


def limited(bench: Bench) -> Figures:
    """How full batches are, and how much of a rate of tokens they use, with four workers."""
    allowed = batched.TOKENS_A_SECOND / batched.TOKENS
    for how in ("a backlog", "arrivals 20% over the rate"):
        with _trial(bench, bench.sized(6400)) as trial:
            if how == "a backlog":
                trial.fill(batched.limited)
                trial.run_all(workers=min(4, bench.sized(4)))
            else:
                trial.work(workers=min(4, bench.sized(4)))
                chunks = np.array_split(range(len(trial.stamps)), len(trial.stamps) // 12 or 1)
                pacing.send(
                    lambda n, c=chunks: batched.limited.enqueue_many((int(i),) for i in c[n]),
                    [0.0] * len(chunks),
                    1.2 * allowed / 12,
                )
                trial.wait_for_all()
            sizes = [*map(int, (trial.folder / "calls").read_text().split())]
            yield f"{how}: batches, % full", 100 * statistics.mean(sizes) / batched.SIZE
            steady = np.sort(trial.stamps)[len(trial.stamps) // 4 :]  # after the burst
            used = (len(steady) - batched.SIZE) / (steady[-1] - steady[0]) / allowed
            yield f"{how}: % of the rate used", 100 * max(0.0, used)


def beside_celery(bench: Bench) -> Figures:
    """An empty function, in batches of 100 or 50 ms. Without celery in --only, Sooner runs alone.

    Latency is from the start of an enqueue to the call, at a tenth of what celery-batches drains.
    """
    with _trial(bench, bench.sized(60_000)) as trial:
        trial.fill(batched.empty)
        ours = trial.run_all()
    yield "jobs/s", ours
    theirs, pool = 2000.0, ""
    if "celery" in bench.peers:
        CELERY.install()
        theirs, pool = max((_celery_drain(bench, pool), pool) for pool in CELERY_POOLS)
        yield "celery-batches: jobs/s", theirs
        yield "jobs/s over celery-batches'", ours / theirs
    rate = theirs / 10
    count = bench.sized(round(PACED_SECONDS * rate))
    yield "paced load, jobs/s", rate
    with _trial(bench, 2 * count) as trial:
        trial.work()
        pacing.send(batched.empty.enqueue, trial.stamps[count:], rate)
        yield "latency, median ms", _median_latency(trial, count)
    if pool:
        with Trial(bench.servers, "redis", 2 * count, CELERY.python) as trial:
            _start_celery(trial, pool)
            trial.wait(lambda: "ready." in (trial.folder / "log").read_text(), 0.05)
            trial.spawn(f"-m {CELERY_APP} {count} {rate}").wait()
            yield "celery-batches: latency, median ms", _median_latency(trial, count)


def _median_latency(trial: Trial, count: int) -> float:
    trial.wait_for_all()
    return 1000 * float(np.median(trial.stamps[:count] - trial.stamps[count:]))


def _start_celery(trial: Trial, pool: str) -> None:
    worker = CELERY.worker.format(module=CELERY_APP)
    # Celery's command takes a multiplier of 0, which should mean no limit, as its default of 4.
    trial.start_worker(f"{worker} {pool} --prefetch-multiplier 2000 --loglevel INFO")


def _celery_drain(bench: Bench, pool: str) -> float:
    count = bench.sized(5000)
    with (
        Trial(bench.servers, "redis", count, CELERY.python) as trial,
        closing(Redis.from_url(trial.url)) as redis,
    ):
        trial.spawn(f"-m {CELERY_APP} {count} inf").wait()
        _start_celery(trial, pool)
        rate = trial.drain(lambda: redis.hlen("unacked"))
        if len(redis.keys("celery-task-meta-*")) != count:
            raise trial.failure("celery-batches did not keep every result")
        return rate


MEASURES = (service, limited, beside_celery)
