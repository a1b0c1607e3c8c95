"""Reads a ledger from a store: all of its history, its recent part, or one job's surroundings."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import chain
from math import inf, nan

import msgspec
import numpy as np

from sooner.core.kinds import Kind
from sooner.errors import InvalidInput
from sooner.insight.causes import Cause
from sooner.insight.report.ledger import Attempts, HoldKey, Ledger, LedgerEntry, LedgerLine, Worker
from sooner.insight.report.spans import Floats, Spans
from sooner.store import Store
from sooner.store.engines.database import Row, Session
from sooner.store.queries import history
from sooner.store.queries.history import Timing
from sooner.store.queries.present import HOLD_LAG

AROUND = 2000  # how many runs on each side of a job's start are read to explain its wait
_COLUMNS = (*LedgerEntry._fields, "retried", "blocked")
_BLOCKERS = np.array([nan, Cause.LOCK, Cause.DEPENDENCY])  # by `Timing.blocked`
_RENEWAL = 5.0  # seconds by which the record of a gate or a limit in force may be out of date
_HOLDS = {"paused": Cause.PAUSED, "gate": Cause.GATE, "limit": Cause.LIMIT}


def read_store(store: Store, *, since: float | None = None, limit: int | None = None) -> Ledger:
    """Read the jobs that had not finished before `since`, which is in epoch seconds.

    With `limit`, the time taken does not grow with the store: the window shrinks to hold that
    many finished jobs, and as many waiting ones are taken from the fronts of their lines.
    """
    if limit is not None and limit < 1:
        raise InvalidInput(f"the limit must be at least 1, got {limit}")
    with store.db.session() as session:
        reader, start, notes = _StoreReader(session), since or 0.0, []
        if limit is None:
            for page in history.pages(session, start):
                reader.add(page)
        else:
            waiting, more = history.waiting(session, limit)
            running = history.running(session)
            ended = history.ended(session, start, inf, limit)
            reader.add(_once(waiting, running, ended))
            if len(ended) == limit:
                start = Timing(*ended[-1]).finished_at or start
                notes.append(f"The window is cut to the last {limit:,} jobs that finished.")
            if more:
                notes.append("Of the jobs still waiting, only the first of each kind are counted.")
        ledger = reader.ledger(max(start, history.pruned_before(session) or 0))
        ledger.hogged = history.hogs(session, ledger.since)
    ledger.notes = notes
    if since is None and len(ledger.attempts.end):  # leave out idle time at the end
        ledger.until = float(ledger.attempts.end.max())
    return ledger


def read_around(session: Session, job: Timing) -> Ledger:
    """Read one job, and the runs that could have been in its way."""
    since, until = job.enqueued_at, job.started_at or job.finished_at or session.now()
    before = history.ended(session, since, until, AROUND)
    tried = history.tried(session, since, until, AROUND)
    running = history.running(session)
    after = history.ended(session, until, inf, AROUND, newest=False)
    horizon = history.pruned_before(session) or 0
    if AROUND in (len(after), len(tried)):  # a run that we did not read may have held a slot
        horizon = inf
    elif len(before) == AROUND:
        horizon = max(horizon, Timing(*before[-1]).finished_at or 0)
    reader = _StoreReader(session, keep=job.seq)
    reader.add(_once(before, tried, running, after, [job]))
    return reader.ledger(horizon, (since, until))


def _once(*results: Iterable[Row]) -> list[Row]:
    """Keep the latest row of a job that changed between two queries."""
    return list({row[0]: row for rows in results for row in rows}.values())


class _StoreReader:
    def __init__(self, session: Session, keep: int = 0) -> None:
        self._session = session
        self._keep = keep  # a job to read even if it is not yet due
        self._blocks = [np.empty((0, len(_COLUMNS)))]
        self._kinds: dict[int, Kind] = {}
        self._waiting = self._folds = 0

    def add(self, rows: list[Row]) -> None:
        now = self._session.now()
        table = np.fromiter(chain.from_iterable(rows), float).reshape(-1, len(Timing._fields))
        job = dict(zip(Timing._fields, table.T, strict=True))
        folded, unstarted = ~np.isnan(job["folded_into"]), np.isnan(job["started_at"])
        waiting = unstarted & np.isnan(job["finished_at"])
        early = waiting & (job["due_at"] > now) & (job["attempt"] == 0)
        kept = ~(folded | early) | (job["seq"] == self._keep)
        self._folds += int(folded.sum())
        self._waiting += int((waiting & kept).sum())
        self._name_kinds(job)

        latest = np.zeros((len(table), len(_COLUMNS)))
        latest[:, -2], latest[:, -1] = job["retried_at"], job["blocked"]
        latest[:, :-4] = np.column_stack(
            (
                job["seq"],
                job["kind"],
                job["enqueued_at"],
                job["due_at"],
                np.nan_to_num(job["ready_at"], nan=inf),
                job["started_at"],
                np.nan_to_num(job["finished_at"], nan=now),
                job["finished_at"] - job["started_at"] - np.nan_to_num(job["paused"]),
                job["size"],
                job["worker"],
            )
        )
        earlier = job["attempt"] - ~unstarted
        again = kept & (earlier > 0)
        self._blocks += [latest[kept], self._earlier(latest[again], earlier[again])]

    def _earlier(self, latest: Floats, counts: Floats) -> Floats:
        """Make an entry of each earlier attempt, from its job's latest one."""
        order = np.argsort(latest[:, 0])
        found = history.attempts(self._session, latest[order, 0].astype(int).tolist())
        columns = np.array(found, float).reshape(-1, 10).T
        seq, number, ready, start, end, worker, paused, deferred, retried, blocked = columns
        owner = order[latest[order, 0].searchsorted(seq)]
        entries = latest[owner]
        told = {"ready": ready, "start": start, "end": end, "run": end - start - paused}
        told |= {"worker": worker, "deferred": deferred, "retried": retried, "blocked": blocked}
        for name, values in told.items():
            entries[:, _COLUMNS.index(name)] = values
        return np.asarray(entries[number <= counts[owner]])  # not one that ended since we looked

    def _name_kinds(self, job: dict[str, Floats]) -> None:
        ids, rows = np.unique(job["kind"], return_index=True)
        new = [row for id_, row in zip(ids.tolist(), rows, strict=True) if id_ not in self._kinds]
        self._kinds |= history.kinds_of(self._session, job["seq"][new].astype(int).tolist())

    def ledger(self, horizon: float, span: tuple[float, float] | None = None) -> Ledger:
        """`span` is the time for which workers and holds are wanted, if not for every wait."""
        entries, self._blocks = np.concatenate(self._blocks), []
        blocked, now = _BLOCKERS[entries[:, -1].astype(int)], self._session.now()
        attempts = Attempts.of(entries[:, :-2], entries[:, -2], blocked)
        by_id = {
            id_: LedgerLine(
                kind.queue,
                kind.priority,
                kind.task,
                kind.label,
                str(kind.priority),
                tenant=kind.tenant,
                refused_by=kind.refused_by,
            )
            for id_, kind in self._kinds.items()
        }
        gone = LedgerLine("unknown", 0, "unknown", "", "0")  # pruned with its jobs while we read
        used, attempts.line = np.unique(attempts.line, return_inverse=True)
        first = float(attempts.since.min(initial=now))
        since, until = span or (first, now)
        workers = [_worker(row, now) for row in history.workers(self._session, since, until)]
        limits = history.limits(self._session, since, until)
        costed = any(rule.costed and rule.per_tenant for own in limits.values() for rule in own)
        return Ledger(
            lines=[by_id.get(kind, gone) for kind in used.tolist()],
            attempts=attempts,
            since=min(max(first, horizon), now),
            until=now,
            horizon=horizon,
            workers=workers,
            holds=_holds(history.holds(self._session, since - _RENEWAL, until), workers, now),
            limits=limits,
            costs=history.costs(self._session, attempts.job.tolist()) if costed else {},
            recorded=True,
            waiting=self._waiting,
            folds=self._folds,
        )


def _worker(row: Row, now: float) -> Worker:
    def names(text: str | None) -> frozenset[str] | None:
        return None if text is None else msgspec.json.decode(text, type=frozenset[str])

    id_, started, seen, stopping_at, alive, slots, reserve, queues, tasks, external, code = row
    return Worker(
        id=id_,
        since=started,
        until=max(started, stopping_at or (now if alive else seen)),
        slots=slots,
        reserve=reserve,
        queues=names(queues),
        tasks=names(tasks),
        code=code,
        external=external,
        seen=seen if alive else None,
    )


def _holds(rows: list[Row], workers: list[Worker], now: float) -> dict[HoldKey, Spans]:
    live = {worker.id: worker.seen for worker in workers if worker.seen is not None}
    spans: dict[HoldKey, list[tuple[float, float]]] = defaultdict(list)
    for reason, scope, name, worker, since, until in rows:
        # A hold that lasted until its worker's last renewal is taken to be still in force.
        if until is None or until >= live.get(worker, nan) - HOLD_LAG:
            until = now
        key = HoldKey(_HOLDS[reason], scope, name, worker if reason == "gate" else 0)
        spans[key].append((since, max(since, until)))
    return {key: Spans(*zip(*pairs, strict=True)) for key, pairs in spans.items()}
