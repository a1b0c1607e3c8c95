"""Works out, for every moment of a ledger, why a ready job could not have a slot."""

from collections import defaultdict
from functools import cache
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from sooner.insight.causes import Cause
from sooner.insight.report.ledger import NOWHERE, HoldKey, Ledger, Worker
from sooner.insight.report.spans import Bools, Floats, Ints, Spans, StepFunction, edges_of, rows_by

_NONE = Spans([], [])
_STRIDE = 20  # starts on each side of a moment, over which the start rate is averaged


class EligibleWorkers(NamedTuple):
    """The workers that can take a job, and what decides which of their slots it may use."""

    workers: tuple[Worker, ...]
    background: bool  # reserved slots are closed to it
    gated: str | None  # its queue, if a gate on that was ever closed


class Constraints(NamedTuple):
    """The workers and holds that apply to a line. Lines that share them are timed once."""

    pool: EligibleWorkers
    holds: tuple[HoldKey, ...]  # its pauses and limits


class _Availability(NamedTuple):
    """When one or more workers were in each state."""

    alive: Spans
    open: Spans  # not behind a gate
    free: Spans  # with a slot that the job could take
    reserved: Spans  # with a slot, but not for this lane
    gated: Spans  # with a slot behind a gate


class SlotTimeline:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._attempts = ledger.attempts
        self._runs = rows_by(ledger.attempts.worker)
        self._runs.pop(NOWHERE, None)
        self._priority = np.array([line.priority for line in ledger.lines], int)
        self._availability = cache(self._find_availability)
        self._pool_causes = cache(self._find_pool_causes)
        recorded = {worker.id for worker in ledger.workers}
        workers = [
            *ledger.workers,
            *(inferred_worker(ledger, w, r) for w, r in self._runs.items() if w not in recorded),
        ]
        self.inferred = any(worker.slots is None for worker in workers)
        self.workers = [replace(w, slots=w.slots or self._infer_slots(w)) for w in workers]

    def groups(self) -> dict[Constraints, list[int]]:
        """Group the ledger's lines by their constraints."""
        holds: dict[tuple[str, str], list[HoldKey]] = defaultdict(list)
        for key in self._ledger.holds:
            holds[key.scope, key.name].append(key)

        @cache
        def serving(queue: str) -> list[Worker]:
            return [worker for worker in self.workers if worker.serves(queue)]

        @cache
        def of(queue: str, task: str, tenant: str, refused_by: str, low: bool) -> Constraints:
            workers = tuple(worker for worker in serving(queue) if worker.knows(task, refused_by))
            keys = holds["queue", queue] + holds["task", task] + holds["tenant", tenant]
            shared = tuple(key for key in keys if key.cause is not Cause.GATE)
            reserving = any(worker.reserve for worker in workers)
            gated = queue if len(shared) < len(keys) else None
            return Constraints(EligibleWorkers(workers, low and reserving, gated), shared)

        groups: dict[Constraints, list[int]] = defaultdict(list)
        for index, line in enumerate(self._ledger.lines):
            tenant = line.tenant if ("tenant", line.tenant) in holds else ""
            constraints = of(line.queue, line.task, tenant, line.refused_by, line.priority < 0)
            groups[constraints].append(index)
        return groups

    def runs(self, *workers: Worker) -> Ints:
        """Give the attempts that used these workers' slots."""
        ids = {each for worker in workers for each in (worker.id, *worker.shares)}
        found = [self._runs[each] for each in ids if each in self._runs]
        return np.concatenate([np.empty(0, int), *found])

    def causes(self, constraints: Constraints, waits: Spans) -> StepFunction:
        """Give the Cause that kept a ready job from starting, which is PICKUP if it could.

        The result is valid only during `waits`, which keeps it small when there are many groups.
        """
        pool = self._pool_causes(constraints.pool)
        if not constraints.holds:
            return pool
        paused, limit = (
            Spans.join(self._ledger.holds[key] for key in constraints.holds if key.cause is cause)
            for cause in (Cause.PAUSED, Cause.LIMIT)
        )
        turns = np.concatenate([pool.edges[waits.cover(pool.edges)], pool.edges[[0, -1]]])
        edges = np.union1d(turns, edges_of(waits, paused, limit))
        at = edges[:-1]
        causes = pool.at(at)
        causes[limit.cover(at) & (causes != Cause.NO_WORKER)] = Cause.LIMIT
        causes[paused.cover(at)] = Cause.PAUSED
        return StepFunction(edges, causes)

    def _find_pool_causes(self, pool: EligibleWorkers) -> StepFunction:
        ledger, attempts = self._ledger, self._attempts
        each_worker = [
            self._availability(w, pool.background, self._gate(w, pool.gated)) for w in pool.workers
        ]
        pooled = _Availability(
            *(Spans.join(o[i] for o in each_worker) for i in range(len(_Availability._fields)))
        )
        first, last = attempts.since.min() - 1, attempts.end.max() + 1
        edges = np.union1d(edges_of(*pooled), [first, np.clip(ledger.horizon, first, last), last])
        at = edges[:-1]
        absent = ~pooled.alive.cover(at)
        free = pooled.free.cover(at) | absent
        rules = [  # the first that applies wins
            (Cause.NO_WORKER, absent & ledger.recorded),
            (Cause.GATE, ~(absent | pooled.open.cover(at))),
            (Cause.UNSEEN, free & (at < ledger.horizon)),
            (Cause.PICKUP, free),
            (Cause.RESERVED, pooled.reserved.cover(at)),
            (Cause.GATE, pooled.gated.cover(at)),
        ]
        causes = np.select([when for _, when in rules], [c for c, _ in rules], Cause.QUEUED)
        return StepFunction(edges, causes)

    def _gate(self, worker: Worker, queue: str | None) -> Spans:
        return self._ledger.holds.get(HoldKey(Cause.GATE, "queue", queue or "", worker.id), _NONE)

    def _find_availability(self, worker: Worker, background: bool, gate: Spans) -> _Availability:
        attempts, rows = self._attempts, self.runs(worker)
        life = Spans([worker.since], [worker.until])
        running = Spans(attempts.start[rows], attempts.end[rows])
        edges = edges_of(life, gate, running)
        at, slots = edges[:-1], worker.slots or 1
        alive, closed = life.cover(at), gate.cover(at)
        full = running.depth(at) >= slots
        room = alive & ~full & ~self._between_jobs(rows, at, full)
        barred = np.zeros(len(at), bool)
        if background and worker.reserve:
            low = rows[self._priority[attempts.line[rows]] < 0]
            barred = Spans(attempts.start[low], attempts.end[low]).depth(at) >= (
                slots - worker.reserve
            )
        free, reserved = room & ~closed & ~barred, alive & ~full & ~closed & barred
        cells = (alive, alive & ~closed, free, reserved, room & closed)
        return _Availability(*(Spans.where(edges, chosen) for chosen in cells))

    def _between_jobs(self, rows: Ints, at: Floats, full: Bools) -> Bools:
        """Find the moments between one job and the next, when a worker is working off a backlog.

        Its slots look free then, and with tiny jobs they nearly always do, but it is at top speed.
        """
        attempts, floor = self._attempts, self._ledger.floor
        rows = rows[np.argsort(attempts.start[rows], kind="stable")]
        starts = np.append(attempts.start[rows], np.inf)
        following = starts.searchsorted(at, "right")
        start, ready = starts[following], np.append(attempts.ready[rows], 0)[following]
        backlog = (start - ready > floor) | np.roll(full, 1)
        # Tiny jobs go in batches, so a longer gap is allowed where the pace around it is as fast.
        padded = np.pad(starts, _STRIDE, constant_values=(-np.inf, np.inf))
        pace = (padded[following + 2 * _STRIDE] - padded[following]) / (2 * _STRIDE)
        brief = np.minimum(start - at, pace) <= max(floor / 4, self._ledger.tick)
        return np.asarray(backlog & (ready <= at) & brief)

    def _infer_slots(self, worker: Worker) -> int:
        """Take the most jobs that ran at once, leaving out the peaks that clock error makes."""
        rows = self.runs(worker)
        start = self._attempts.start[rows]
        running = Spans(start, np.maximum(self._attempts.end[rows] - self._ledger.tick, start))
        edges = edges_of(running)
        seconds = np.bincount(running.depth(edges[:-1]), np.diff(edges))[1:]
        at_least = np.cumsum(seconds[::-1])
        return max(1, int(np.count_nonzero(at_least > seconds.sum() / 100)))


def inferred_worker(ledger: Ledger, worker: int, rows: Ints) -> Worker:
    """Describe a worker of which nothing is known but these runs."""
    attempts = ledger.attempts
    queues = frozenset(ledger.lines[line].queue for line in np.unique(attempts.line[rows]))
    since, until = attempts.start[rows].min(), attempts.end[rows].max()
    return Worker(worker, float(since), float(until), queues=queues)
