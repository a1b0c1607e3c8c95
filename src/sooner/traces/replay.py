"""Sends a trace through a temporary store and real workers, and reads back when each job ran."""

import dataclasses
import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import cache
from itertools import islice, repeat
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from sooner.core.records import Selection
from sooner.errors import InvalidInput, SoonerError
from sooner.insight.report.spans import Spans, edges_of
from sooner.insight.report.stored import read_store
from sooner.scheduling.policies import Settings
from sooner.store import create_temporary
from sooner.store.temporary import temporary_schema
from sooner.support.text import duration
from sooner.traces import fake_tasks
from sooner.traces.comparison import Comparison, Fidelity, compare
from sooner.traces.scores import Timetable, simulated
from sooner.traces.simulation.fleet import MAX_FLEET_SLOTS, split_slots
from sooner.traces.trace import Floats, Trace

MAX_SECONDS = 86400.0
_START_SECONDS = 120.0
_BATCH = 1000  # A producer that is behind enqueues up to this many jobs at once.
_POLL_SECONDS = (0.2, 5.0)  # The least and the most time between two counts of the jobs.
_POLL_FRACTION = 0.01  # Counting holds up the producer, so it gets about this much of the time.


class Setup(NamedTuple):
    slots: int
    speed: float = 1.0  # Both the gaps between arrivals and the run times are divided by this.
    workers: int = 1  # The slots are split over this many workers.
    cpu: bool = False  # Whether jobs burn CPU in place of sleeping.
    server: str | None = None  # A PostgreSQL URL. Without one, a SQLite file is used.

    def seconds(self, trace: Trace) -> float:
        """Return the least time that a replay of this trace can take, or refuse it as too long."""
        last_end = (trace.arrivals + trace.durations).max()
        seconds = float(max(last_end, trace.durations.sum() / self.slots)) / self.speed
        if seconds > MAX_SECONDS:
            raise InvalidInput(
                f"this replay would take {duration(seconds)} a policy, and the limit is a day: "
                "raise --speed, take a shorter period, or use `sooner simulate`"
            )
        return seconds

    def describe(self) -> str:
        store = "PostgreSQL" if self.server else "SQLite"
        workers = "one worker" if self.workers == 1 else f"{self.workers} workers"
        jobs = "burn CPU" if self.cpu else "sleep"
        clock = f", at {self.speed:g}x; times are on the trace's clock" * (self.speed != 1)
        return f"Replayed on {store} with {workers} and jobs that {jobs}{clock}."


class Replayed(NamedTuple):
    schedule: Timetable  # Its times are on the trace's clock.
    fidelity: Fidelity


def replay(trace: Trace, setup: Setup, settings: Settings) -> Replayed:
    return replay_at_once(trace, setup, [settings])[0]


def replay_at_once(
    trace: Trace,
    setup: Setup,
    policies: Sequence[Settings],
    progress: Callable[[int, int], None] = lambda policy, done: None,
) -> list[Replayed]:
    """Replay under all `policies` concurrently, calling `progress(policy index, jobs done)`."""
    setup.seconds(trace)
    with ExitStack() as stack:
        queues = [_Queue(stack, trace, setup, settings) for settings in policies]
        sent, began, poll_at = 0, time.monotonic(), 0.0
        due = began + trace.arrivals / setup.speed
        while True:
            count = min(int(due.searchsorted(time.monotonic(), "right")) - sent, _BATCH)
            for queue in queues if count else ():
                queue.enqueue(count)
            sent += count
            if (now := time.monotonic()) >= poll_at:
                done = [sent - queue.unfinished() for queue in queues]
                for policy, jobs in enumerate(done):
                    progress(policy, jobs)
                if min(done) == len(trace):
                    return [queue.results(began) for queue in queues]
                poll_at = now + np.clip((time.monotonic() - now) / _POLL_FRACTION, *_POLL_SECONDS)
            time.sleep(max(0.0, due[sent : sent + 1].min(initial=poll_at) - time.monotonic()))


def compare_replays(
    source: str, trace: Trace, setup: Setup, tuning: Settings, runs: Mapping[str, Replayed]
) -> Comparison:
    """Score each policy's real replay, and add its simulated mean latency for comparison."""
    comparison = compare(source, trace, [setup.slots], [*runs], lambda _, p: runs[p].schedule)
    whole = dataclasses.replace(trace, steps=np.zeros(len(trace)))
    if trace.steps.any():
        comparison.notes.append("Replayed jobs have no checkpoints, so none gave way.")
    workers = setup.workers if setup.slots <= MAX_FLEET_SLOTS else 1
    if workers < setup.workers:
        comparison.notes.append("With so many slots, the simulator ran them as one worker.")
    for policy, run in runs.items():
        virtual = simulated(whole, setup.slots, replace(tuning, policy=policy), workers)
        mean = float((virtual.ends - trace.arrivals).mean())
        comparison.replay[policy] = replace(run.fidelity, simulated_mean=mean)
    comparison.notes.append(setup.describe())
    return comparison


class _Queue:
    """One policy's store and workers. They are removed when `stack` closes."""

    def __init__(self, stack: ExitStack, trace: Trace, setup: Setup, settings: Settings) -> None:
        # `fifo` is the baseline, so it must not share slots fairly among tenants: drop them.
        self._trace = trace = trace.without_tenants() if settings.policy == "fifo" else trace
        self._setup, self._stack = setup, stack
        slots = split_slots(setup.slots, setup.workers)
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="sooner-replay-")))
        url, self._log = str(folder / "replay.db"), folder / "workers.log"
        if setup.server:
            url = stack.enter_context(temporary_schema(setup.server, "sooner_replay"))
        keys, auto = len(trace.keys), bool(trace.args)
        self._app = stack.enter_context(closing(fake_tasks.fake_app(url, keys, auto)))
        create_temporary(url)

        columns = trace.key_ids.data, trace.priorities.data, trace.durations.data, trace.hints()
        self._jobs = zip(*columns, trace.tenant_ids.data, trace.args or repeat(""), strict=False)
        self._enqueuer = cache(fake_tasks.enqueuer)
        # A store takes priorities up to 100, so higher ones are lowered: 255, 200 become 100, 99.
        ranked = enumerate(np.unique(trace.priorities)[::-1].tolist())
        self._lanes = {priority: min(priority, max(100 - rank, 1)) for rank, priority in ranked}

        # The URL may hold a password, so it goes in the environment, which `ps` does not show.
        env = {**os.environ, "SOONER_URL": url, fake_tasks.TASKS_VARIABLE: f"{keys} {auto:d}"}
        self._workers = [self._start_worker(count, settings, env) for count in slots]
        deadline = time.monotonic() + _START_SECONDS
        while self._running_workers() < setup.workers:
            if time.monotonic() > deadline:
                raise self._failure(f"the replay's workers did not start in {_START_SECONDS:g} s")
            time.sleep(0.02)

    def enqueue(self, count: int) -> None:
        setup, names = self._setup, self._trace.tenants
        with self._app.batch():
            for key_id, priority, seconds, size, tenant_id, args in islice(self._jobs, count):
                # A tenant is named by its index, since the trace's name may be invalid in a store.
                tenant, lane = str(tenant_id) if names[tenant_id] else None, self._lanes[priority]
                task = self._enqueuer(self._app, key_id, bool(args), priority=lane, tenant=tenant)
                task.enqueue(*fake_tasks.fake_call(seconds / setup.speed, size, args, setup.cpu))

    def unfinished(self) -> int:
        """Count the jobs that are waiting or running. Raise if a job failed or a worker died."""
        self._running_workers()
        jobs = self._app.store.jobs
        unfinished = jobs.count(Selection(states=("ready", "running")))
        if jobs.count(Selection(states=("failed",))):
            raise self._failure("a job of the replay failed")
        return unfinished

    def results(self, began: float) -> Replayed:
        """Read back when each job ran. `began` is the replay's start, on the monotonic clock."""
        trace, setup, store = self._trace, self._setup, self._app.store
        zero = store.db.now() - (time.monotonic() - began)
        runs = read_store(store).attempts
        if len(runs.job) != len(trace):
            raise self._failure(f"{len(trace):,} jobs ran {len(runs.job):,} times in the replay")
        order = np.argsort(runs.job)  # The jobs were stored in the trace's order.
        enqueued, starts, ends = (
            (times[order] - zero) * setup.speed for times in (runs.since, runs.start, runs.end)
        )
        work = trace.durations.sum()
        fidelity = Fidelity(
            producer_lag=max(0.0, float(np.mean(enqueued - trace.arrivals))),
            pick_up=idle_while_waiting(enqueued, starts, ends, setup.slots) / len(trace),
            overrun=float((ends - starts).sum() / work) if work else 1.0,
        )
        return Replayed(Timetable(np.maximum(starts, trace.arrivals), ends), fidelity)

    def _start_worker(
        self, slots: int, settings: Settings, env: dict[str, str]
    ) -> subprocess.Popen[bytes]:
        command = [
            *(sys.executable, "-m", "sooner", "worker", f"{fake_tasks.__name__}:app"),
            f"--slots={slots}",
            f"--policy={settings.policy}",
            f"--lane-share={settings.lane_share}",
            f"--weights={':'.join(map(str, settings.weights))}",
            f"--aging={settings.aging_seconds / self._setup.speed}",
        ]
        with self._log.open("ab") as log:
            worker = subprocess.Popen(
                command,
                cwd=self._log.parent,
                env=env,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
            )
        self._stack.enter_context(worker)
        self._stack.callback(worker.kill)  # Its child process then exits too, even mid-job.
        return worker

    def _running_workers(self) -> int:
        """Count the workers whose one child process is up. Raise if a worker or child has died."""
        started = self._log.read_bytes().count(fake_tasks.STARTED)
        if started > len(self._workers) or any(each.poll() is not None for each in self._workers):
            raise self._failure("a worker of the replay stopped")
        return started

    def _failure(self, what: str) -> SoonerError:
        log = self._log.read_text("utf-8", "replace").splitlines()
        return SoonerError("\n".join([f"{what}. The workers' log ends:", *log[-10:]]))


def idle_while_waiting(enqueued: Floats, starts: Floats, ends: Floats, slots: int) -> float:
    """Return the slot time that went unused while a job was waiting."""
    waiting, running = Spans(enqueued, starts), Spans(starts, ends)
    times = edges_of(waiting, running)
    unused = np.minimum(waiting.depth(times), slots - running.depth(times)).clip(0)
    return float((unused[:-1] * np.diff(times)).sum())
