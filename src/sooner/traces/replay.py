"""Sends a trace through the real store and real workers, and reads back when each job ran."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import islice
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from sooner.errors import InvalidInput
from sooner.scheduling.policies import TIER_AGING, Settings
from sooner.store.records import Selection
from sooner.task import Enqueuer
from sooner.text import duration
from sooner.traces.rig import Rig, rig
from sooner.traces.scores import Schedule
from sooner.traces.trace import Trace
from sooner.waits.stored import read_store

MAX_SECONDS = 86400.0
_BATCH = 1000  # jobs in one enqueue, when the producer is behind
_LOOK_EVERY = 0.25  # seconds


class Setup(NamedTuple):
    slots: int
    speed: float = 1.0  # arrivals and runs both take this many times less
    workers: int = 1  # separate workers that the slots are split over
    cpu: bool = False  # burn CPU in place of sleeping
    server: str | None = None  # a PostgreSQL URL; by default a SQLite file is used

    def seconds(self, trace: Trace) -> float:
        """The least time that a replay takes."""
        last_end = (trace.arrivals + trace.durations).max()
        return float(max(last_end, trace.durations.sum() / self.slots)) / self.speed

    def check(self, trace: Trace) -> None:
        if self.workers > self.slots:
            raise InvalidInput(f"cannot split {self.slots} slots over {self.workers} workers")
        if self.seconds(trace) > MAX_SECONDS:
            raise InvalidInput(
                f"this replay would take {duration(self.seconds(trace))} a policy, and the limit "
                "is a day: raise --speed, take a shorter period, or use `sooner simulate`"
            )


class Replayed(NamedTuple):
    """Times are on the trace's clock."""

    schedule: Schedule
    lag: float  # how late the producer was, on average; it counts as waiting
    overrun: float  # the time that the jobs really ran, over the time that the trace gives them


def replay(
    trace: Trace, setup: Setup, settings: Settings, progress: Callable[[int], None] | None = None
) -> Replayed:
    setup.check(trace)
    shares = [len(range(at, setup.slots, setup.workers)) for at in range(setup.workers)]
    aging = settings.aging
    if aging is None and settings.policy in ("tiers", "weighted"):
        aging = TIER_AGING
    settings = replace(settings, aging=aging and aging / setup.speed)
    with rig(shares, settings, setup.server) as queue, ThreadPoolExecutor(1) as pool:
        store, stop = queue.tasks.app.store, threading.Event()
        with store.db.session() as session:
            zero, began = session.now(), time.monotonic()
        try:
            producing = pool.submit(_produce, trace, setup, queue, began, stop)
            while (done := store.jobs.count(Selection(states=("succeeded",)))) < len(trace):
                queue.check()
                if store.jobs.count(Selection(states=("failed",))):
                    raise queue.failure("a job of the replay failed")
                if producing.done():
                    producing.result()
                if progress:
                    progress(done)
                time.sleep(_LOOK_EVERY)
        finally:
            stop.set()
        runs = read_store(store).attempts
        if len(runs.job) != len(trace):
            raise queue.failure(f"{len(trace):,} jobs ran {len(runs.job):,} times in the replay")
    # One producer stored the jobs in the trace's order, and the history keeps that order.
    enqueued, starts, ends = ((t - zero) * setup.speed for t in (runs.since, runs.start, runs.end))
    work = trace.durations.sum()
    return Replayed(
        Schedule(np.maximum(starts, trace.arrivals), ends),
        lag=max(0.0, float(np.mean(enqueued - trace.arrivals))),
        overrun=float((ends - starts).sum() / work) if work else 1.0,
    )


def _produce(trace: Trace, setup: Setup, queue: Rig, began: float, stop: threading.Event) -> None:
    """Enqueue each job at its time, whatever the workers do, with all that are due in one batch."""
    task = queue.tasks.burn if setup.cpu else queue.tasks.sleep

    @cache
    def line(key_id: int, priority: int) -> Enqueuer[[float, float | None], None]:
        return task.using(label=f"key {key_id}", priority=priority)  # a key may be no valid label

    due = began + trace.arrivals / setup.speed
    columns = trace.key_ids.data, trace.priorities.data, trace.durations.data, trace.hints()
    jobs, sent = zip(*columns, strict=True), 0
    while sent < len(trace) and not stop.wait(due[sent] - time.monotonic()):
        count = min(int(due.searchsorted(time.monotonic(), "right")) - sent, _BATCH)
        with queue.tasks.app.batch():
            for key_id, priority, seconds, size in islice(jobs, count):
                line(key_id, priority).enqueue(seconds / setup.speed, size)
        sent += count
