"""Reads jobs for the dashboard's pages, in a time that hardly grows with the store."""

import re
import time
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from sooner.core.attempts import Failure
from sooner.core.records import Blocker, Selection, State
from sooner.store.engines.database import Database, Session
from sooner.store.jobs.folding import NEWEST_CALL
from sooner.store.queries import history
from sooner.store.queries.backlog import probes
from sooner.store.queries.jobs import where
from sooner.store.queries.present import ABANDONED
from sooner.store.queries.searching import spellings
from sooner.store.queries.waiting import waits_of

SEARCH_SECONDS = 0.08  # After this long, a search returns what it has and where to go on from.
FEW = 5000  # If fewer jobs are in a state, a search finds them by its index and scans nothing.
CONTEXT = 40  # This many characters are shown on each side of a match.
BUCKETS = 60

_LISTINGS = f"""
    SELECT
        seq, external, id, task, queue, tenant, label, state,
        CASE WHEN state = 'running' AND {ABANDONED} THEN 'abandoned'
            WHEN cancelling AND finished_at IS NULL THEN 'cancelling'
            WHEN blocked_by = 'suspension' AND state IN ('blocked', 'scheduled') THEN 'suspended'
            ELSE state END,
        attempt, enqueued_at, ready_at, started_at, finished_at, paused, substr(payload, 1, 200),
        (SELECT fraction FROM sooner.progress WHERE progress.job = seq),
        CASE WHEN state = 'blocked' THEN blocked_by ELSE '' END,
        (SELECT name FROM sooner.worker_session WHERE id = job.worker AND job.state = 'running'),
        error
    FROM sooner.job WHERE seq {{in :seqs BIGINT}}
"""
_PAYLOADS = "SELECT seq, payload FROM sooner.job WHERE seq {in :seqs BIGINT}"
_WORST_FIRST = """
    (
        SELECT CASE state WHEN 'failed' THEN 0 WHEN 'expired' THEN 1 WHEN 'running' THEN 2
            WHEN 'succeeded' THEN 4 ELSE 3 END
        FROM sooner.job WHERE seq = parent
    ), parent
"""
# For each relation, this has the SQL that selects the relatives' seqs, and their order.
RELATIONS = {
    "parents": ("parent FROM sooner.dependency WHERE child = :seq AND position >= 0", "position"),
    "children": ("child FROM sooner.dependency WHERE parent = :seq AND position >= 0", "child"),
    "members": ("parent FROM sooner.dependency WHERE child = :seq AND position < 0", _WORST_FIRST),
    "flows": ("child FROM sooner.dependency WHERE parent = :seq AND position < 0", "child"),
    "folded": ("seq FROM sooner.job WHERE folded_into = :seq", "seq DESC"),
}
_CALL = f"""
    SELECT (SELECT id FROM sooner.job AS newest WHERE newest.seq = {NEWEST_CALL})
    FROM sooner.job WHERE id = :id
"""
_ENDS = """
    {each since FLOAT, until FLOAT |
        SELECT CAST(each.since AS FLOAT), count(*) FROM sooner.job
        WHERE state = :state AND finished_at >= each.since AND finished_at < each.until
    }
"""
_READY_SPANS = """
    SELECT seq, ready_at, coalesce(started_at, finished_at, :never) FROM sooner.job
    WHERE seq {in :seqs BIGINT} AND state NOT IN ('scheduled', 'blocked') AND folded_into IS NULL
        AND coalesce(started_at, finished_at, :since) >= :since
"""


class Traffic(Struct):
    """The jobs that ended in each part of a window, and those that were ready at each edge."""

    edges: list[int]
    succeeded: list[int]
    failed: list[int]
    ready: list[int]
    sampled: bool  # The counts in `ready` are estimates.


class Match(Struct):
    """Where a search found its text."""

    before: str
    text: str
    after: str


class Listing(Struct):
    """A job as a row of a list."""

    seq: int
    external: str | None
    id: str
    task: str
    queue: str
    tenant: str
    label: str
    state: State
    shown_state: str  # This may also be `suspended`, `cancelling`, or `abandoned` by a dead worker.
    attempt: int
    enqueued_at: float
    ready_at: float
    started_at: float | None
    finished_at: float | None
    paused: float | None
    arguments: str  # Only the beginning of their JSON.
    progress: float | None
    blocked_by: Blocker
    worker: str | None  # The name of the worker that is running it.
    error: Failure | None
    waits: list[str] = []  # What it waits for, if it is a suspended flow.
    match: Match | None = None


class Found(Struct):
    jobs: list[Listing]
    before: int | None  # The search goes on below this seq. It is None once every job is searched.


class Relatives(Struct):
    jobs: list[Listing]  # One page of the relatives.
    total: int


def search(
    session: Session, selection: Selection, *, limit: int, before: int | None = None
) -> Found:
    """Find the newest selected jobs, or as many of them as can be found in SEARCH_SECONDS."""
    condition, parameters = where(selection)
    # The search scans ranges of row ids (`seq`), so stop the SQL planner using a state's index.
    condition = re.sub(r"state = '\w+'", r"{filter \g<0>}", condition)
    seqs: list[int] = []
    until, rest = time.monotonic() + SEARCH_SECONDS, None
    for within, bounds, rest in _ranges(session, selection, before):
        sql = f"SELECT seq FROM sooner.job WHERE {within} AND {condition} ORDER BY seq DESC"
        seqs += session.column(f"{sql} LIMIT :n", n=limit + 1 - len(seqs), **parameters, **bounds)
        if len(seqs) > limit or (rest and time.monotonic() > until):
            break
    jobs = listings(session, seqs[:limit])
    if selection.text and jobs:
        _mark_matches(session, jobs, selection.text)
    return Found(jobs, seqs[limit - 1] if len(seqs) > limit else rest)


def _mark_matches(session: Session, jobs: list[Listing], text: str) -> None:
    pattern = re.compile("|".join(map(re.escape, spellings(text))), re.IGNORECASE)
    payloads = session.mapping(_PAYLOADS, seqs=[job.seq for job in jobs])
    for job in jobs:
        error = f"{job.error} {job.error.traceback}" if job.error else ""
        texts = (payloads.get(job.seq, ""), f"{error} {job.id}")
        if found := next(filter(None, map(pattern.search, texts)), None):
            start, end = found.span()
            parts = (slice(max(0, start - CONTEXT), start), slice(end, end + CONTEXT))
            before, after = (re.sub(r"\s+", " ", found.string[part]) for part in parts)
            job.match = Match(before, found[0], after)


def _ranges(
    session: Session, selection: Selection, before: int | None
) -> Iterator[tuple[str, dict[str, Any], int | None]]:
    """Yield (SQL condition, parameters, `before` to resume at) per chunk of jobs, newest first."""
    stored = history.seq_range(session)
    first, before = stored.start, min(before or stored.stop, stored.stop)
    states = selection.states or (("blocked", "scheduled") if selection.waiting_for else ())
    narrowest = Selection(ids=selection.ids, flow=selection.flow, schedule=selection.schedule)
    # One statement for several states could use none of their indexes.
    by_state = [Selection(states=(state,)) for state in states]
    for parts in filter(None, ([narrowest] if narrowest != Selection() else [], by_state)):
        seqs = [seq for part in parts for seq in _first_few(session, part)]
        if len(seqs) < FEW:
            yield "seq {in :seqs BIGINT}", {"seqs": [s for s in seqs if s < before]}, None
            return
    length = 100
    while before > first:
        low, began = before - length, time.monotonic()
        rest = low if low > first else None
        yield "seq >= :low AND seq < :high", {"low": low, "high": before}, rest
        # A row may hold a megabyte, so the ranges grow only while they are quick to search.
        quick = time.monotonic() - began < SEARCH_SECONDS / 8
        before, length = low, min(2 * length, 20_000) if quick else max(100, length // 2)


def _first_few(session: Session, selection: Selection) -> list[int]:
    condition, parameters = where(selection)
    return session.column(f"SELECT seq FROM sooner.job WHERE {condition} LIMIT {FEW}", **parameters)


def listings(session: Session, seqs: list[int]) -> list[Listing]:
    rows = {row[0]: row for row in session.query(_LISTINGS, seqs=seqs)} if seqs else {}
    found: list[Any] = [
        (*rows[seq][:-1], Failure.from_json(rows[seq][-1])) for seq in seqs if seq in rows
    ]
    jobs = [Listing(*fields) for fields in found]
    waits = waits_of(session, [(j.seq, j.attempt) for j in jobs if j.shown_state == "suspended"])
    return [replace(job, waits=waits.get(job.seq, [])) for job in jobs]


def relatives(session: Session, seq: int, relation: str, *, start: int, limit: int) -> Relatives:
    seqs, order = RELATIONS[relation]
    total = session.value(f"SELECT count(*) FROM (SELECT {seqs}) AS relative", seq=seq)
    sql = f"SELECT {seqs} ORDER BY {order} LIMIT :limit OFFSET :start"
    page = session.column(sql, seq=seq, limit=limit, start=start) if total else []
    return Relatives(listings(session, page), total)


def newest_call(session: Session, job_id: str) -> str:
    """Return the id of the newest job merged into this one, whose arguments it uses, or its own."""
    return str(session.value(_CALL, id=job_id) or job_id)


def traffic(db: Database, window: int) -> Traffic:
    """Count successes, failures and (by sampling) ready jobs, over the last `window` seconds."""
    with db.session() as session:
        now = int(session.now())
        edges = list(range(now - window, now + 1, window // BUCKETS))
        succeeded, failed = (
            [n for _, n in sorted(session.query(_ENDS, state=state, each=list(pairwise(edges))))]
            for state in ("succeeded", "failed")
        )
        weights = dict(probes(history.seq_range(session)))
        spans = session.query(_READY_SPANS, seqs=list(weights), since=edges[0], never=now + 1.0)
    ready = [sum(weights[seq] for seq, since, until in spans if since <= t < until) for t in edges]
    return Traffic(edges, succeeded, failed, ready, any(weights[span[0]] > 1 for span in spans))
