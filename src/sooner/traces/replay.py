"""Sends a trace through the real store and real workers, and reads back when each job ran."""

import dataclasses
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache
from itertools import islice, repeat
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from sooner.core.records import Selection
from sooner.errors import InvalidInput
from sooner.insight.report.stored import read_store
from sooner.scheduling.policies import Settings
from sooner.support.text import duration
from sooner.traces.comparison import Comparison, Fidelity, compare
from sooner.traces.harness.fake_tasks import enqueuer, fake_call
from sooner.traces.harness.workers import Harness, harness
from sooner.traces.scores import Timetable, simulated
from sooner.traces.simulation.fleet import MAX_FLEET_SLOTS, split_slots
from sooner.traces.trace import Floats, Trace

MAX_SECONDS = 86400.0
_BATCH = 1000  # A producer that is behind enqueues up to this many jobs at once.
_POLL_SECONDS = 0.2
_POLL_FRACTION = 0.02  # At most this much time goes to counting jobs, which slows the store.


class Setup(NamedTuple):
    slots: int
    speed: float = 1.0  # Both the gaps between arrivals and the run times are divided by this.
    workers: int = 1  # The slots are split over this many workers.
    cpu: bool = False  # Whether jobs burn CPU in place of sleeping.
    server: str | None = None  # A PostgreSQL URL. Without one, a SQLite file is used.

    def seconds(self, trace: Trace) -> float:
        """Return the least time that a replay of this trace can take."""
        last_end = (trace.arrivals + trace.durations).max()
        return float(max(last_end, trace.durations.sum() / self.slots)) / self.speed

    def describe(self) -> str:
        store = "PostgreSQL" if self.server else "SQLite"
        workers = "one worker" if self.workers == 1 else f"{self.workers} workers"
        jobs = "burn CPU" if self.cpu else "sleep"
        clock = f", at {self.speed:g}x; times are on the trace's clock" * (self.speed != 1)
        return f"Replayed on {store} with {workers} and jobs that {jobs}{clock}."

    def check(self, trace: Trace) -> None:
        split_slots(self.slots, self.workers)
        if self.seconds(trace) > MAX_SECONDS:
            raise InvalidInput(
                f"this replay would take {duration(self.seconds(trace))} a policy, and the limit "
                "is a day: raise --speed, take a shorter period, or use `sooner simulate`"
            )


class Replayed(NamedTuple):
    """The result of one replay, on the trace's clock. `Fidelity` explains the three figures."""

    schedule: Timetable
    lag: float
    pick_up: float
    overrun: float


def replay(
    trace: Trace, setup: Setup, settings: Settings, progress: Callable[[int], None] | None = None
) -> Replayed:
    return replay_at_once(trace, setup, [settings], [progress] if progress else [])[0]


def replay_at_once(
    trace: Trace,
    setup: Setup,
    policies: Sequence[Settings],
    progress: Sequence[Callable[[int], None]] = (),
) -> list[Replayed]:
    """Replay under several policies side by side, each with a store and workers of its own."""
    setup.check(trace)
    slots = split_slots(setup.slots, setup.workers)
    with ExitStack() as stack:
        queues = []
        for settings in policies:
            scaled = replace(settings, aging=settings.aging_seconds / setup.speed)
            opened = harness(slots, len(trace.keys), scaled, setup.server, bool(trace.args))
            queues.append(stack.enter_context(opened))
        pool, stop = stack.enter_context(ThreadPoolExecutor(len(queues))), threading.Event()
        stack.callback(stop.set)
        # As in the simulator, the baseline ignores tenants.
        traces = [trace.without_tenants() if each.policy == "fifo" else trace for each in policies]
        producers = {
            pool.submit(_produce, own, setup, queue, stop): queue
            for own, queue in zip(traces, queues, strict=True)
        }
        while True:
            began = time.monotonic()
            done = [_succeeded(queue, producer) for producer, queue in producers.items()]
            pause = max(_POLL_SECONDS, (time.monotonic() - began) / _POLL_FRACTION)
            for tell, count in zip(progress, done, strict=False):
                tell(count)
            if min(done) == len(trace):
                break
            time.sleep(min(pause, 10 * _POLL_SECONDS))
        return [_read(trace, setup, queue, zero.result()) for zero, queue in producers.items()]


def compare_replays(
    source: str, trace: Trace, setup: Setup, tuning: Settings, runs: Mapping[str, Replayed]
) -> Comparison:
    """Score the runs of each policy, and set the simulator's means beside them."""
    comparison = compare(source, trace, [setup.slots], [*runs], lambda _, p: runs[p].schedule)
    whole = dataclasses.replace(trace, steps=np.zeros(len(trace)))
    if trace.steps.any():
        comparison.notes.append("Replayed jobs have no checkpoints, so none gave way.")
    workers = setup.workers if setup.slots <= MAX_FLEET_SLOTS else 1
    if workers < setup.workers:
        comparison.notes.append("With so many slots, the simulator ran them as one worker.")
    for policy, run in runs.items():
        settings = replace(tuning, policy=policy)
        virtual = simulated(whole, setup.slots, settings, workers=workers)
        mean = float((virtual.ends - trace.arrivals).mean())
        comparison.replay[policy] = Fidelity(mean, run.lag, run.pick_up, run.overrun)
    comparison.notes.append(setup.describe())
    return comparison


def _produce(trace: Trace, setup: Setup, queue: Harness, stop: threading.Event) -> float:
    """Enqueue each job at its arrival time. Jobs that are due together go in one batch.

    Return when the trace began, on the store's clock.
    """
    app, line = queue.app, cache(enqueuer)
    with app.store.db.session() as session:
        zero, began = session.now(), time.monotonic()
    due = began + trace.arrivals / setup.speed
    columns = trace.key_ids.data, trace.priorities.data, trace.durations.data, trace.hints()
    jobs, sent = zip(*columns, trace.tenant_ids.data, trace.args or repeat(""), strict=False), 0
    # Tenants are numbered, like keys, since a trace's names may not be valid in a store.
    tenants = [str(number) if name else None for number, name in enumerate(trace.tenants)]
    # Sooner's highest priority is 100. Celery's may be higher, and are lowered in the same order.
    highest_first = enumerate(np.unique(trace.priorities)[::-1].tolist())
    lanes = {priority: min(priority, max(100 - rank, 1)) for rank, priority in highest_first}
    while sent < len(trace) and not stop.wait(due[sent] - time.monotonic()):
        count = min(int(due.searchsorted(time.monotonic(), "right")) - sent, _BATCH)
        with app.batch():
            for key_id, priority, seconds, size, tenant_id, args in islice(jobs, count):
                call = fake_call(seconds / setup.speed, size, args, setup.cpu)
                lane, tenant = lanes[priority], tenants[tenant_id]
                line(app, key_id, bool(args), priority=lane, tenant=tenant).enqueue(*call)
        sent += count
    return zero


def _succeeded(queue: Harness, producer: Future[float]) -> int:
    """Count the jobs that are done, and raise if the rest never will be."""
    queue.check()
    if producer.done():
        producer.result()
    jobs = queue.app.store.jobs
    if jobs.count(Selection(states=("failed",))):
        raise queue.failure("a job of the replay failed")
    return jobs.count(Selection(states=("succeeded",)))


def _read(trace: Trace, setup: Setup, queue: Harness, zero: float) -> Replayed:
    runs = read_store(queue.app.store).attempts
    if len(runs.job) != len(trace):
        raise queue.failure(f"{len(trace):,} jobs ran {len(runs.job):,} times in the replay")
    order = np.argsort(runs.job)  # The jobs were stored in the trace's order.
    enqueued, starts, ends = (
        (times[order] - zero) * setup.speed for times in (runs.since, runs.start, runs.end)
    )
    work = trace.durations.sum()
    return Replayed(
        Timetable(np.maximum(starts, trace.arrivals), ends),
        lag=max(0.0, float(np.mean(enqueued - trace.arrivals))),
        pick_up=idle_while_waiting(enqueued, starts, ends, setup.slots) / len(trace),
        overrun=float((ends - starts).sum() / work) if work else 1.0,
    )


def idle_while_waiting(enqueued: Floats, starts: Floats, ends: Floats, slots: int) -> float:
    """Return the slot time that went unused while a job was waiting."""
    times = np.sort(np.concatenate((enqueued, starts, ends)))
    came, began, left = (np.sort(t).searchsorted(times, "right") for t in (enqueued, starts, ends))
    unused = np.minimum(came - began, slots - (began - left)).clip(0)
    return float((unused[:-1] * np.diff(times)).sum())
