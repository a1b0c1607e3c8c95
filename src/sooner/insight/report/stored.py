"""Reads a ledger from a store: all of its history, its recent part, or one job's surroundings."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import chain
from math import inf, nan
from typing import Any

import msgspec
import numpy as np

from sooner.errors import InvalidInput
from sooner.insight.causes import TABLE, Cause
from sooner.insight.report.ledger import ENDINGS, Attempts, HoldKey, Ledger, LedgerLine, Worker
from sooner.insight.report.spans import Columns, Floats, Spans, columns
from sooner.store import Store
from sooner.store.engines.database import Row, Session
from sooner.store.queries import history
from sooner.store.queries.history import Timing
from sooner.store.queries.present import HOLD_LAG
from sooner.store.sharing.limits import with_own_sizes

AROUND = 2000  # To explain a job's wait, this many runs are read on each side of its start.
_BLOCKERS = np.array([TABLE[name].cause if name else nan for name in history.BLOCKERS])


def read_store(store: Store, *, since: float | None = None, limit: int | None = None) -> Ledger:
    """Read the jobs that had not finished before `since`, which is in epoch seconds.

    With `limit`, the cost does not grow with the store: only the last `limit` finished jobs are
    read, and about as many waiting jobs, taking the oldest of each task, tenant and so on.
    """
    if limit is not None and limit < 1:
        raise InvalidInput(f"the limit must be at least 1, got {limit}")
    with store.db.session() as session:
        start, notes = since or 0.0, []
        rows: Iterable[Row] = history.timings(session, start)
        if limit is not None:
            waiting, more = history.waiting(session, limit)
            running, ended = history.running(session), history.ended(session, start, inf, limit)
            rows = _once(waiting, running, ended)
            if len(ended) == limit:
                start = Timing(*ended[-1]).finished_at or start
                notes.append(f"The window is cut to the last {limit:,} jobs that finished.")
            if more:
                notes.append("Of the jobs still waiting, only the first of each kind are counted.")
        ledger = _ledger(session, rows, start)
        ledger.hogged, ledger.notes = history.hogs(session, ledger.since), notes
    if since is None and len(ledger.attempts.end):  # Idle time after the last job is left out.
        ledger.until = float(ledger.attempts.end.max())
    return ledger


def read_around(session: Session, job: Timing) -> Ledger:
    """Read one job, and the other jobs' runs that may have filled the slots while it waited."""
    since, until = job.enqueued_at, job.started_at or job.finished_at or session.now()
    before = history.ended(session, since, until, AROUND)
    tried = history.tried(session, since, until, AROUND)
    running = history.running(session)
    after = history.ended(session, until, inf, AROUND, newest=False)
    horizon = 0.0
    if AROUND in (len(after), len(tried)):  # Some runs went unread, so trust no free slot.
        horizon = inf
    elif len(before) == AROUND:
        horizon = Timing(*before[-1]).finished_at or 0.0
    rows = _once(before, tried, running, after, [job])
    return _ledger(session, rows, horizon, keep=job.seq, span=(since, until))


def _once(*results: Iterable[Row]) -> Iterable[Row]:
    """Merge query results into one row per job. If a job appears twice, its later row wins."""
    return {row[0]: row for rows in results for row in rows}.values()


def _ledger(
    session: Session,
    rows: Iterable[Row],
    horizon: float,
    keep: int = 0,
    span: tuple[float, float] | None = None,
) -> Ledger:
    """Build the record of attempts, workers and pauses that a report needs, from job rows.

    Jobs merged into others or not yet due are left out, except the one whose `seq` is `keep`.
    Workers, pauses and limits are read for `span`, by default from the earliest wait until now.
    """
    job = columns(np.fromiter(chain.from_iterable(rows), float), Timing._fields)
    now, folded = session.now(), ~np.isnan(job["folded_into"])
    waiting = np.isnan(job["started_at"]) & np.isnan(job["finished_at"])
    early = waiting & (job["due_at"] > now) & (job["attempt"] == 0)
    kept = ~(folded | early) | (job["seq"] == keep)
    job = {name: column[kept] for name, column in job.items()}
    job["line"], lines = _lines(session, job)
    attempts = Attempts.of(_entries(session, job, now))

    horizon = max(horizon, history.pruned_before(session) or 0)
    first = float(attempts.since.min(initial=now))
    since, until = span or (first, now)
    limits = history.limits(session, since, until)
    costed = any(rule.costed and rule.per_tenant for own in limits.values() for rule in own)
    of_tenants = {
        r.key(line.tenant): r for line in lines for r in limits.get(line.task, ()) if r.per_tenant
    }
    holds: dict[HoldKey, list[Row]] = defaultdict(list)
    for reason, scope, name, worker, *times in history.holds(session, since, until, HOLD_LAG):
        holds[HoldKey(Cause[reason.upper()], scope, name, worker)].append((times[0], max(times)))
    return Ledger(
        lines=lines,
        attempts=attempts,
        since=min(max(first, horizon), now),
        until=now,
        horizon=horizon,
        workers=[_worker(*row) for row in history.workers(session, since, until)],
        holds={key: Spans(*zip(*pairs, strict=True)) for key, pairs in holds.items()},
        limits=limits,
        own_limits=with_own_sizes(session, of_tenants) if of_tenants else {},
        costs=history.costs(session, attempts.job.tolist()) if costed else {},
        max_waits=history.max_waits(session, since, until),
        recorded=True,
        waiting=int((waiting & kept).sum()),
        folds=int(folded.sum()),
    )


def _lines(session: Session, job: Columns) -> tuple[Floats, list[LedgerLine]]:
    """Group jobs by queue, task, tenant, etc. Return each job's group index, and the groups."""
    ids, numbers = np.unique(job["kind"], return_inverse=True)
    newest = np.zeros(len(ids), int)  # Name each group from its newest job: it is pruned last.
    newest[numbers] = job["seq"]
    named = {
        id_: LedgerLine(
            k.queue, k.priority, k.task, k.label, str(k.priority), "", k.tenant, k.refused_by
        )
        for id_, k in history.kinds_of(session, newest.tolist()).items()
    }
    pruned = LedgerLine("unknown", 0, "unknown", "", "0")
    return numbers.astype(float), [named.get(int(id_), pruned) for id_ in ids.tolist()]


def _entries(session: Session, job: Columns, now: float) -> Columns:
    """Make a table with a row per attempt, from the jobs' rows and their earlier attempts."""
    counts = job["attempt"] - ~np.isnan(job["started_at"])
    again = np.flatnonzero(counts > 0)
    wanted = np.column_stack((again, job["seq"][again], counts[again]))
    found = history.attempts(session, wanted.astype(int).tolist())
    earlier = columns([row[:-1] for row in found], (*history.ATTEMPT_COLUMNS, "blocked", "at"))
    owners = earlier.pop("at").astype(int)
    for name, column in job.items():  # Columns that attempt rows lack are copied from the job.
        job[name] = np.append(column, earlier.get(name, column[owners]))
    zeros, endings = np.zeros(len(job["seq"])), [ENDINGS.get(row[-1], nan) for row in found]
    return job | {
        "job": job["seq"],
        "ready_at": np.nan_to_num(job["ready_at"], nan=inf),
        "finished_at": np.nan_to_num(job["finished_at"], nan=now),
        "run": job["finished_at"] - job["started_at"] - np.nan_to_num(job["paused"]),
        "ending": np.append(np.full(len(counts), nan), endings),
        "blocked": _BLOCKERS[job["blocked"].astype(int)],
        "unlisted": zeros,
        "margin": zeros,
    }


def _worker(id_: int, since: float, until: float, *rest: Any) -> Worker:
    slots, reserve, queues, tasks, external, code, avoids = rest
    queues, tasks = (text and frozenset(msgspec.json.decode(text)) for text in (queues, tasks))
    worker = Worker(id_, since, max(since, until), slots, reserve, queues, tasks, external, code)
    return msgspec.structs.replace(worker, avoids=frozenset(msgspec.json.decode(avoids)))
