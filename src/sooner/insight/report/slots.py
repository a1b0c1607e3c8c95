"""Works out, for every moment of a ledger, why a ready job could not have a slot."""

from functools import cache
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from sooner.insight.causes import Cause
from sooner.insight.obstacles import MARGIN, slots_allowed
from sooner.insight.report.ledger import NOWHERE, HoldKey, Ledger, LedgerLine, Worker
from sooner.insight.report.spans import Bools, Floats, Ints, Spans, StepFunction, edges_of, rows_by

_STRIDE = 20  # A worker's pace at a moment is averaged over this many starts on each side of it.
# What each of a worker's states means for a job, in the order of `_find_states`. Of the workers
# that can take the job, the one whose state comes first here decides.
_STATES = (Cause.IDLE, Cause.RESERVED, Cause.SUSPECT, Cause.GATE, Cause.QUEUED, Cause.GATE)


class Constraints(NamedTuple):
    """What decides when a job can start. Jobs with equal constraints are worked out together."""

    workers: tuple[Worker, ...]
    background: bool  # Reserved slots are closed to the job.
    gated: str  # The job's queue, if a gate on that queue was ever closed; otherwise empty.
    holds: tuple[HoldKey, ...]  # The pauses and limits that applied to the job at any time.


class SlotTimeline:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._attempts = ledger.attempts
        self._runs = rows_by(ledger.attempts.worker)
        self._background = np.array([line.priority < 0 for line in ledger.lines])
        self._gated = {key.name for key in ledger.holds if key.cause is Cause.GATE}
        self._states = cache(self._find_states)
        self._outrun = cache(self._find_outrun)
        self._pool_causes = cache(self._find_pool_causes)
        unknown = self._runs.keys() - {worker.id for worker in ledger.workers} - {NOWHERE}
        workers = ledger.workers + [ledger.worker_seen_in(self._runs[id_]) for id_ in unknown]
        self.inferred = any(worker.slots is None for worker in workers)
        self.workers = known = [replace(w, slots=w.slots or self._infer_slots(w)) for w in workers]
        self._serving = cache(lambda q: [w for w in known if w.takes(q)])
        self._constraints = cache(self._find_constraints)
        self._held_names = {key.name for key in ledger.holds}

    def constraints(self, line: LedgerLine) -> Constraints:
        # Tenants are many, so all that were never paused or limited share one cached answer.
        tenant = line.tenant if line.tenant in self._held_names else ""
        return self._constraints(line._replace(tenant=tenant, label=""))

    def _find_constraints(self, line: LedgerLine) -> Constraints:
        workers = tuple(w for w in self._serving(line.queue) if w.knows(line.task, line.refused_by))
        scopes = (("queue", line.queue), ("task", line.task), ("tenant", line.tenant))
        keys = (HoldKey(cause, *scope) for cause in (Cause.LIMIT, Cause.PAUSED) for scope in scopes)
        background = line.priority < 0 and any(worker.reserve for worker in workers)
        gated = line.queue if line.queue in self._gated else ""
        return Constraints(workers, background, gated, tuple(filter(self._ledger.holds.get, keys)))

    def runs(self, *workers: Worker) -> Ints:
        """Give the row indices of the attempts that used these workers' slots."""
        ids = {each for worker in workers for each in (worker.id, *worker.shares)}
        found = [self._runs[each] for each in ids if each in self._runs]
        return np.concatenate([np.empty(0, int), *found])

    def causes(self, constraints: Constraints, waits: Spans) -> StepFunction:
        """Give the Cause that kept a ready job from starting, at each moment of `waits`.

        Time beside a free slot is PICKUP if the slot soon went to some job, and otherwise IDLE.
        """
        ledger = self._ledger
        pool = self._pool_causes(constraints.workers, constraints.background, constraints.gated)
        edges, causes = pool.edges, pool.values
        if holds := {key: ledger.holds[key] for key in constraints.holds}:
            # Drop time points outside `waits`, to keep the arrays small when pauses are many.
            kept = np.append(edges[waits.cover(edges)], edges[[0, -1]])
            edges = np.union1d(kept, edges_of(waits, *holds.values()))
            spare = {key: self._outrun(key, constraints.workers) for key in holds}
            edges = np.union1d(edges, edges_of(*spare.values()))
            causes = pool.at(edges[:-1])
            for key, spans in holds.items():  # Pauses come last, and so override limits.
                applies = (causes != Cause.NO_WORKER) | (key.cause is Cause.PAUSED)
                applies &= (causes != Cause.QUEUED) | ~spare[key].cover(edges[:-1])
                causes[spans.cover(edges[:-1]) & applies] = key.cause
        found = StepFunction(edges, causes)
        brief = np.diff(found.edges) <= (ledger.floor if ledger.recorded else ledger.floor / 4)
        found.values[brief & (found.values == Cause.IDLE)] = Cause.PICKUP
        return found

    def _find_outrun(self, key: HoldKey, workers: tuple[Worker, ...]) -> Spans:
        """Give the times at which a task ran under limits that allow more than the slots can do.

        Such a limit closes briefly after each start, which delays nothing while the slots are full.
        """
        attempts, rows, rules = (
            self._attempts,
            self.runs(*workers),
            self._ledger.limits.get(key.name),
        )
        if key.cause is not Cause.LIMIT or not rules or any(rule.costed for rule in rules):
            return Spans([], [])
        rows = rows[np.array([x.task == key.name for x in self._ledger.lines])[attempts.line[rows]]]
        start, end = attempts.start[rows], attempts.end[rows]
        allowed = min(
            slots_allowed(rule, np.sum(end - start) / max(1, len(rows))) for rule in rules
        )
        slots = sum(((w.since <= start) & (start <= w.until)) * (w.slots or 1) for w in workers)
        return Spans(start[allowed > MARGIN * slots], end[allowed > MARGIN * slots])

    def _find_pool_causes(
        self, workers: tuple[Worker, ...], background: bool, gated: str
    ) -> StepFunction:
        ledger, attempts = self._ledger, self._attempts
        each = [self._states(worker, background, gated) for worker in workers]
        states = [Spans.join(own[index] for own in each) for index in range(len(_STATES))]
        first, last = attempts.since.min() - 1, attempts.end.max() + 1
        edges = np.union1d(edges_of(*states), [first, np.clip(ledger.horizon, first, last), last])
        # A log file does not show when workers were up, so only a store can justify NO_WORKER.
        absent = Cause.NO_WORKER if ledger.recorded else Cause.IDLE
        causes = np.select([state.cover(edges[:-1]) for state in states], _STATES, absent)
        causes[(causes == Cause.IDLE) & (edges[:-1] < ledger.horizon)] = Cause.UNSEEN
        return StepFunction(edges, causes)

    def _find_states(self, worker: Worker, background: bool, gated: str) -> list[Spans]:
        """Give the times at which a worker was in each of six states.

        In order: a slot is free; only a reserved slot is free; slots are kept empty for a suspect;
        a slot is free, but the worker's `gate` condition stops it taking from queue `gated`; it is
        not so stopped; it is alive.
        """
        attempts, rows = self._attempts, self.runs(worker)
        life, never = Spans([worker.since], [worker.until]), Spans([], [])
        gate = self._ledger.holds.get(HoldKey(Cause.GATE, "queue", gated, worker.id), never)
        suspect = self._ledger.holds.get(HoldKey(Cause.SUSPECT, "queue", "", worker.id), never)
        running = Spans(attempts.start[rows], attempts.end[rows])
        edges = edges_of(life, gate, suspect, running)
        at, slots = edges[:-1], worker.slots or 1
        alive, closed, full = life.cover(at), gate.cover(at), running.depth(at) >= slots
        room = ~full & ~self._between_jobs(rows, at, full)
        barred = np.zeros(len(at), bool)
        if background and worker.reserve:
            low = rows[self._background[attempts.line[rows]]]
            in_use = Spans(attempts.start[low], attempts.end[low]).depth(at)
            barred = in_use >= slots - worker.reserve
        kept, free = suspect.cover(at), ~full & ~closed
        unused = (free & room & ~barred & ~kept, free & barred, free & kept, room & closed)
        states = (*unused, ~closed, alive)
        return [Spans.where(edges, alive & state) for state in states]

    def _between_jobs(self, rows: Ints, at: Floats, full: Bools) -> Bools:
        """Flag the times in `at` when a worker with a backlog was only between two jobs.

        Its slots look free then (with tiny jobs, nearly always), yet it cannot go any faster.
        """
        attempts, floor = self._attempts, self._ledger.floor
        rows = rows[np.argsort(attempts.start[rows], kind="stable")]
        starts = np.append(attempts.start[rows], np.inf)
        following = starts.searchsorted(at, "right")
        start, ready = starts[following], np.append(attempts.ready[rows], 0)[following]
        backlog = (start - ready > floor) | np.roll(full, 1)
        # Tiny jobs start in batches, so a long gap still counts if the average gap nearby is short.
        padded = np.pad(starts, _STRIDE, constant_values=(-np.inf, np.inf))
        pace = (padded[following + 2 * _STRIDE] - padded[following]) / (2 * _STRIDE)
        brief = np.minimum(start - at, pace) <= max(floor / 4, self._ledger.tick)
        return np.asarray(backlog & (ready <= at) & brief)

    def _infer_slots(self, worker: Worker) -> int:
        """Take the most jobs run at once for 1% of busy time. Rarer peaks are clock error."""
        rows = self.runs(worker)
        start = self._attempts.start[rows]
        running = Spans(start, np.maximum(self._attempts.end[rows] - self._ledger.tick, start))
        edges = edges_of(running)
        seconds = np.bincount(running.depth(edges[:-1]), np.diff(edges))[1:]
        at_least = np.cumsum(seconds[::-1])
        return max(1, int(np.count_nonzero(at_least > seconds.sum() / 100)))
