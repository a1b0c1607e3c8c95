"""What stood between a ready job and a slot, at every moment of a ledger."""

from collections import defaultdict
from functools import cache
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from sooner.waits.causes import Cause
from sooner.waits.ledger import NOWHERE, HoldKey, Ledger, Line, Worker
from sooner.waits.spans import Bools, Floats, Ints, Spans, edges_of

_NONE = Spans([], [])
_TICK = 0.002  # logs round times to a millisecond, so one run can seem to overlap the next


class View(NamedTuple):
    """All that decides why a line's jobs wait. Most lines share one view, and so one answer."""

    workers: tuple[Worker, ...]
    background: bool  # reserved slots are closed to it
    queue: str | None  # named only if it was ever held
    task: str | None


class _Offer(NamedTuple):
    """When one or more workers had each thing to offer a job."""

    alive: Spans
    open: Spans  # not behind a gate
    free: Spans  # with a slot that the job could take
    reserved: Spans  # with a slot, but not for this lane
    gated: Spans  # with a slot behind a gate


class Slots:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._attempts = ledger.attempts
        self._runs = rows_by(ledger.attempts.worker)
        self._runs.pop(NOWHERE, None)
        self._priority = np.array([line.priority for line in ledger.lines], int)
        self._held = {(key.scope, key.name) for key in ledger.holds}
        self._offer = cache(self._find_offer)
        recorded = {worker.id for worker in ledger.workers}
        workers = [
            *ledger.workers,
            *(witnessed(ledger, w, rows) for w, rows in self._runs.items() if w not in recorded),
        ]
        self.inferred = any(worker.slots is None for worker in workers)
        self.workers = [replace(w, slots=w.slots or self._infer_slots(w)) for w in workers]

    def views(self) -> dict[View, list[int]]:
        """Group the ledger's lines by view."""
        alike: dict[Line, list[int]] = defaultdict(list)
        for index, line in enumerate(self._ledger.lines):
            alike[Line(line.queue, -(line.priority < 0), line.task, "", "")].append(index)
        views: dict[View, list[int]] = defaultdict(list)
        for line, indexes in alike.items():
            workers = tuple(worker for worker in self.workers if worker.serves(line))
            view = View(
                workers,
                line.priority < 0 and any(worker.reserve for worker in workers),
                line.queue if ("queue", line.queue) in self._held else None,
                line.task if ("task", line.task) in self._held else None,
            )
            views[view] += indexes
        return views

    def runs(self, *workers: Worker) -> Ints:
        """Give the attempts that used these workers' slots."""
        ids = {each for worker in workers for each in (worker.id, *worker.shares)}
        found = [self._runs[each] for each in ids if each in self._runs]
        return np.concatenate([np.empty(0, int), *found])

    def causes(self, view: View) -> dict[Cause, Spans]:
        """Split all time by why a ready job could not start. PICKUP means that it could."""
        ledger, attempts = self._ledger, self._attempts
        offers = [
            self._offer(w, view.background, view.queue if self._gate(w, view.queue) else None)
            for w in view.workers
        ]
        offer = _Offer(*(Spans.join(o[i] for o in offers) for i in range(len(_Offer._fields))))
        paused, gate, limit = (self._hold(view, c) for c in (Cause.PAUSED, Cause.GATE, Cause.LIMIT))
        first, last = attempts.ready.min() - 1, attempts.end.max() + 1
        unseen = Spans([first], [np.clip(ledger.horizon, first, last)])
        edges = edges_of(*offer, paused, gate, limit, unseen, Spans([first], [last]))
        at = edges[:-1]
        absent = ~offer.alive.cover(at)
        rules = [  # the first that applies wins
            (Cause.PAUSED, paused.cover(at)),
            (Cause.NO_WORKER, absent & ledger.recorded),
            (Cause.LIMIT, limit.cover(at)),
            (Cause.GATE, gate.cover(at) | ~(absent | offer.open.cover(at))),
            (Cause.UNSEEN, (free := offer.free.cover(at) | absent) & unseen.cover(at)),
            (Cause.PICKUP, free),
            (Cause.RESERVED, offer.reserved.cover(at)),
            (Cause.GATE, offer.gated.cover(at)),
        ]
        cells = np.select([when for _, when in rules], [c for c, _ in rules], Cause.QUEUED)
        return {Cause(c): Spans.where(edges, cells == c) for c in np.unique(cells)}

    def _hold(self, view: View, cause: Cause) -> Spans:
        names = (("queue", view.queue), ("task", view.task))
        keys = [HoldKey(cause, scope, name) for scope, name in names if name is not None]
        return Spans.join(self._ledger.holds.get(key, _NONE) for key in keys)

    def _gate(self, worker: Worker, queue: str | None) -> Spans | None:
        if queue is None:
            return None
        return self._ledger.holds.get(HoldKey(Cause.GATE, "queue", queue, worker.id))

    def _find_offer(self, worker: Worker, background: bool, queue: str | None) -> _Offer:
        attempts, rows = self._attempts, self.runs(worker)
        life, gate = Spans([worker.since], [worker.until]), self._gate(worker, queue) or _NONE
        running = Spans(attempts.start[rows], attempts.end[rows])
        edges = edges_of(life, gate, running)
        at, slots = edges[:-1], worker.slots or 1
        alive, closed = life.cover(at), gate.cover(at)
        full = running.depth(at) >= slots
        room = alive & ~full & ~self._turning_over(rows, at, full)
        barred = np.zeros(len(at), bool)
        if background and worker.reserve:
            low = rows[self._priority[attempts.line[rows]] < 0]
            barred = Spans(attempts.start[low], attempts.end[low]).depth(at) >= (
                slots - worker.reserve
            )
        usable = room & ~closed
        cells = (alive, alive & ~closed, usable & ~barred, usable & barred, room & closed)
        return _Offer(*(Spans.where(edges, chosen) for chosen in cells))

    def _turning_over(self, rows: Ints, at: Floats, full: Bools) -> Bools:
        """Find the moments between one job and the next, when a worker is working off a backlog.

        Its slots look free then, and with tiny jobs they nearly always do, but it is flat out.
        """
        attempts, floor = self._attempts, self._ledger.floor
        rows = rows[np.argsort(attempts.start[rows], kind="stable")]
        starts = np.append(attempts.start[rows], np.inf)
        following = starts.searchsorted(at, "right")
        start, ready = starts[following], np.append(attempts.ready[rows], 0)[following]
        backlog = (start - ready > floor) | np.roll(full, 1)
        return np.asarray(backlog & (ready <= at) & (start - at <= floor / 4))

    def _infer_slots(self, worker: Worker) -> int:
        """Take the most jobs that ran at once, leaving out the peaks that clock error makes."""
        rows = self.runs(worker)
        start = self._attempts.start[rows]
        running = Spans(start, np.maximum(self._attempts.end[rows] - _TICK, start))
        edges = edges_of(running)
        seconds = np.bincount(running.depth(edges[:-1]), np.diff(edges))[1:]
        at_least = np.cumsum(seconds[::-1])
        return max(1, int(np.count_nonzero(at_least > seconds.sum() / 100)))


def witnessed(ledger: Ledger, worker: int, rows: Ints) -> Worker:
    """Describe a worker of which nothing is known but these runs."""
    attempts = ledger.attempts
    queues = frozenset(ledger.lines[line].queue for line in np.unique(attempts.line[rows]))
    since, until = attempts.start[rows].min(), attempts.end[rows].max()
    return Worker(worker, float(since), float(until), queues=queues)


def rows_by(keys: Ints) -> dict[int, Ints]:
    """Map each key to the positions at which it stands."""
    order = np.argsort(keys, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)
    return {int(keys[rows[0]]): rows for rows in groups if len(rows)}
