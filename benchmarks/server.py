"""What workers cost a PostgreSQL server: beside an old transaction, idle, and by their number."""

import time
from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from benchmarks.harness import mixed, pacing
from benchmarks.harness.bench import Bench, Figures, median_and_p99, on
from benchmarks.harness.meter import Meter, cost_of
from benchmarks.harness.solo import Solo
from benchmarks.harness.trial import Trial
from benchmarks.peers.contenders import CONTENDERS
from benchmarks.peers.measures import Heat, Run

MINUTES, CLEAN_MINUTES = 20, 3
TICK = 0.05  # seconds
EACH_TICK = 40  # jobs, which makes 800 a second
DELAY = 0.5  # seconds
GRACE = 10.0  # seconds after a stream's end, in which its jobs may still start


def _ticks(bench: Bench, minutes: float = MINUTES) -> int:
    return max(8, round(60 * minutes * bench.size / TICK))


def _stream(
    trial: Trial, send: Callable[[range], object], delays: np.ndarray, *, held: bool
) -> Figures:
    """Send jobs at a steady rate, and measure the last quarter. `delays` has one for each job.

    Pick-up counts from when a job should have been sent, so a slow enqueue cannot hide. A job that
    has not started 10 s after the end, or not even been sent, counts as starting then.
    """
    jobs = len(delays)
    ticks = jobs // EACH_TICK
    with Meter(trial.url) as meter:
        if held:
            meter.hold_vacuum_back()
        began, before = time.monotonic(), None
        due = began + np.arange(jobs) // EACH_TICK * TICK + delays
        last_quarter, cut_off = began + 3 * ticks // 4 * TICK, began + ticks * TICK + GRACE
        for tick in range(ticks):
            time.sleep(max(0.0, began + tick * TICK - time.monotonic()))
            if before is None and time.monotonic() >= last_quarter:
                before = meter.read()
            if time.monotonic() > cut_off:
                break
            send(range(tick * EACH_TICK, (tick + 1) * EACH_TICK))
        after, stamps = meter.read(), trial.stamps[:jobs]
        while not stamps.all() and time.monotonic() < cut_off:
            time.sleep(0.05)
        started = np.where(stamps > 0, stamps, time.monotonic())
    for when, tick in (("a quarter", ticks // 4), ("half", ticks // 2), ("the end", ticks)):
        at = began + tick * TICK
        yield f"jobs waiting at {when}", np.count_nonzero((due < at) & (started > at))
    yield "sender's lag at the end, s", max(0.0, after.at - began - ticks * TICK)
    yield "jobs that never started", jobs - np.count_nonzero(stamps)
    yield from median_and_p99("pick-up", (started - due)[due >= last_quarter])
    ran = np.count_nonzero((started > before.at) & (started <= after.at))
    yield from cost_of(max(1, ran), before, after)


def _named(name: str, figures: Iterable[tuple[str, float]]) -> Figures:
    return ((f"{name}: {what}", value) for what, value in figures)


@on("postgres")
def old_transaction(bench: Bench) -> Figures:
    """800 jobs a second for 20 minutes, with tenants, limits, locks and delays, on two workers.

    Three minutes with no old transaction come first, to compare with.
    """
    later = mixed.delayed.using(delay=DELAY)
    mix = {mixed.plain: 20, mixed.tenanted: 8, mixed.limited: 4, mixed.locked: 4, later: 4}
    tasks = [task for task, count in mix.items() for _ in range(count)]
    delays = [DELAY * (task is later) for task in tasks]

    def send(numbers: range) -> None:
        with mixed.app.batch():  # one commit, so that a slow disk does not hold up the sender
            for task, number in zip(tasks, numbers, strict=True):
                task.enqueue(number)

    def run(ticks: int, *, held: bool) -> dict[str, float]:
        with Solo(bench, ticks * EACH_TICK, "app", mixed) as trial:
            trial.work("--processes 1", workers=2)
            return dict(_stream(trial, send, np.tile(delays, ticks), held=held))

    clean, old = run(_ticks(bench, CLEAN_MINUTES), held=False), run(_ticks(bench), held=True)
    yield from _named("clean", clean.items())
    yield from _named("old transaction", old.items())
    for name, what in (("p99 pick-up", "pick-up, p99 ms"), ("CPU", "server's CPU, µs a job")):
        if clean[what]:  # a tiny run may use less CPU than the system counts
            yield f"old over clean: {name}", old[what] / clean[what]


@on("postgres")
def old_transaction_peers(bench: Bench) -> Figures:
    """The same stream of plain jobs beside an old transaction, on one worker of each queue."""
    delays = np.zeros(_ticks(bench) * EACH_TICK)
    for contender in (each for each in CONTENDERS if each.stream and each.name in bench.peers):
        contender.install()
        with Run(Heat(contender, bench.servers, bench.size), len(delays) + 1) as run:
            run.warm_up(contender.stream)
            yield from _named(contender.name, _stream(run, partial(_send, run), delays, held=True))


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
