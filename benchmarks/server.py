"""What workers cost a PostgreSQL server: beside an old transaction, idle, and by their number."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks.harness import mixed, pacing
from benchmarks.harness.bench import Bench, Figures, on
from benchmarks.harness.meter import Meter, cost_of
from benchmarks.harness.solo import Solo
from benchmarks.harness.trial import Trial
from benchmarks.peers.contenders import CONTENDERS
from benchmarks.peers.measures import Heat, Run

MINUTES = 20
TICK = 0.05  # seconds
EACH_TICK = 40  # jobs, which makes 800 a second
DELAY = 0.5  # seconds


def _ticks(bench: Bench) -> int:
    return max(8, round(60 * MINUTES * bench.size / TICK))


def _stream(
    name: str, trial: Trial, send: Callable[[range], object], delays: np.ndarray, *, held: bool
) -> Figures:
    """Send jobs at a steady rate, and measure the last quarter. `delays` has one for each job.

    Pick-up counts from when a job should have been sent, so a slow enqueue cannot hide. A job that
    has not started 10 s after the end counts as starting then.
    """
    jobs = len(delays)
    ticks = jobs // EACH_TICK
    with Meter(trial.url) as meter:
        if held:
            meter.hold_vacuum_back()
        began = time.monotonic()
        due = began + np.arange(jobs) // EACH_TICK * TICK + delays
        for tick in range(ticks):
            time.sleep(max(0.0, began + tick * TICK - time.monotonic()))
            if tick == 3 * ticks // 4:
                before, first = meter.read(), tick * EACH_TICK
            send(range(tick * EACH_TICK, (tick + 1) * EACH_TICK))
        after, stamps = meter.read(), trial.stamps[:jobs]
        while not stamps.all() and time.monotonic() < after.at + 10:
            time.sleep(0.05)
        started = np.where(stamps > 0, stamps, time.monotonic())
    for when, tick in (("a quarter", ticks // 4), ("the end", ticks)):
        at = began + tick * TICK
        yield f"{name}: jobs waiting at {when}", np.count_nonzero((due < at) & (started > at))
    yield f"{name}: pick-up, median ms", 1000 * np.median((started - due)[first:])
    yield f"{name}: pick-up, p99 ms", 1000 * np.quantile((started - due)[first:], 0.99)
    ran = max(1, np.count_nonzero((started > before.at) & (started <= after.at)))
    for what, value in cost_of(ran, before, after):
        yield f"{name}: {what}", value


@on("postgres")
def old_transaction(bench: Bench) -> Figures:
    """800 jobs a second for 20 minutes, with tenants, limits, locks and delays, on two workers."""
    later = mixed.delayed.using(delay=DELAY)
    mix = {mixed.plain: 20, mixed.tenanted: 8, mixed.limited: 4, mixed.locked: 4, later: 4}

    def send(numbers: range) -> None:
        for task, count in mix.items():
            task.enqueue_many([(number,) for number in numbers[:count]])
            numbers = numbers[count:]

    delays = np.tile([0.0] * (EACH_TICK - mix[later]) + [DELAY] * mix[later], _ticks(bench))
    for name, held in (("clean", False), ("old transaction", True)):
        with Solo(bench, len(delays), "app", mixed) as trial:
            trial.work("--processes 1", workers=2)
            yield from _stream(name, trial, send, delays, held=held)


@on("postgres")
def old_transaction_peers(bench: Bench) -> Figures:
    """The same stream of plain jobs beside an old transaction, on one worker of each queue."""
    delays = np.zeros(_ticks(bench) * EACH_TICK)
    names = {"sooner-postgres", "pgqueuer", "awa"}.intersection(bench.peers)
    for contender in (each for each in CONTENDERS if each.name in names):
        contender.install()
        with Run(Heat(contender, bench.servers, bench.size), len(delays) + 1) as run:
            run.warm_up(contender.pick_up)
            yield from _stream(contender.name, run, partial(_send, run), delays, held=True)


def _send(run: Run, numbers: range) -> None:
    run.ask("send", "amark", list(numbers))


@on("postgres")
def idle_fleet(bench: Bench) -> Figures:
    """What 30 and 100 idle one-slot workers cost the server."""
    started = 0
    with Solo(bench, 1, "bare") as trial, Meter(trial.url) as meter:
        for workers in bench.sizes(30, 100):
            while started < workers:
                started += (more := min(10, workers - started))
                trial.work("--slots 1", more)
                trial.wait(partial(_registered, trial, started))
            time.sleep(12 * bench.size)  # until they have counted each other, and gone quiet
            before = meter.read()
            time.sleep(15 * bench.size)
            after = meter.read()
            seconds = after.at - before.at
            yield f"{workers} workers, % of a core", 100 * (after.cpu - before.cpu) / seconds
            yield f"{workers} workers, buffers/s", (after.buffers - before.buffers) / seconds
            yield f"{workers} workers, connections", after.connections


def _registered(trial: Solo, workers: int) -> bool:
    return len(trial.app.store.workers.live()) >= workers


@on("postgres")
def enqueue_cost(bench: Bench) -> Figures:
    """What single enqueues cost the server, with one idle worker and with 30.

    A worker also has costs that no job causes, so this compares two rates.
    """
    seconds, slow, fast = max(0.05, 10 * bench.size), 100, 400
    for workers in (1, bench.sized(30)):
        with Solo(bench, round(fast * seconds), "bare") as trial, Meter(trial.url) as meter:
            trial.work("--slots 1", workers)
            time.sleep(6 * bench.size)  # until they have counted each other
            costs = {}
            for rate in (slow, fast):
                trial.stamps[:] = 0
                before, sent = meter.read(), np.zeros(round(rate * seconds))
                pacing.send(trial.app.tasks["mark"].enqueue, sent, rate)
                trial.wait_for_all(0, len(sent))
                costs[rate] = dict(cost_of(len(sent), before, meter.read()))
                pick_up = 1000 * np.median(trial.stamps[: len(sent)] - sent)
                for what, value in {**costs[rate], "pick-up, median ms": pick_up}.items():
                    yield f"{workers} worker(s), {rate} jobs/s: {what}", value
            for what in costs[fast]:
                added = (fast * costs[fast][what] - slow * costs[slow][what]) / (fast - slow)
                yield f"{workers} worker(s), each further job: {what}", added


MEASURES = old_transaction, old_transaction_peers, idle_fleet, enqueue_cost
