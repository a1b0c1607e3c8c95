"""Reading for a page that someone is waiting on: no call's time grows much with the store."""

import json
import re
import time
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from sooner.store.engines.database import Row, Session
from sooner.store.queries.jobs import where
from sooner.store.records import Failure, Selection, State

SEARCH_SECONDS = 0.08  # after which a search returns what it has, and where to go on from
FEW = 5000  # jobs of one state, up to which its index is a shorter way than the table
STRATUM = 800  # jobs sampled at each stride

_LISTINGS = """
    SELECT
        seq, job.id, task, queue, label, state, attempt, enqueued_at,
        started_at, finished_at, substr(payload, 1, 200), error
    FROM sooner.job
    WHERE seq {in :seqs BIGINT}
"""
_LATEST_FAILED = """
    SELECT seq FROM sooner.job WHERE state = 'failed' AND finished_at IS NOT NULL
    ORDER BY finished_at DESC LIMIT :limit
"""
_ENDS = """
    {each since FLOAT, until FLOAT |
        SELECT CAST(each.since AS FLOAT), count(*) FROM sooner.job
        WHERE state = :state AND finished_at >= each.since AND finished_at < each.until
    }
"""
_READY_SPANS = """
    SELECT seq, ready_at, coalesce(started_at, finished_at) FROM sooner.job
    WHERE seq {in :seqs BIGINT} AND state NOT IN ('scheduled', 'blocked') AND folded_into IS NULL
        AND coalesce(started_at, finished_at, :since) >= :since
"""
_FIRST_PARENTS = """
    SELECT id, state FROM sooner.dependency JOIN sooner.job ON seq {is parent}
    WHERE child = (SELECT seq FROM sooner.job WHERE id = :id) ORDER BY position LIMIT :limit
"""
_SEQS = "SELECT (SELECT min(seq) FROM sooner.job), (SELECT max(seq) FROM sooner.job)"


class Listing(Struct):
    """A job as a row of a list."""

    seq: int
    id: str
    task: str
    queue: str
    label: str
    state: State
    attempt: int
    enqueued_at: float
    started_at: float | None
    finished_at: float | None
    arguments: str  # their beginning
    error: Failure | None


class Found(Struct):
    jobs: list[Listing]
    before: int | None  # where to go on from; None if every job has been looked at


def search(
    session: Session, selection: Selection, text: str, *, limit: int, before: int | None = None
) -> Found:
    """Find the newest selected jobs whose id, task, label, arguments or error hold `text`."""
    if not text.isprintable():
        return Found([], None)
    condition, parameters = where(replace(selection, states=()))
    if text:
        mentions, patterns = _mentions(text)
        condition += f" AND ({mentions})"
        parameters |= patterns
    if selection.states:  # the concatenation keeps the planner off the state's index
        condition += " AND state || '' {in :states TEXT}"
        parameters["states"] = selection.states
    seqs: list[int] = []
    until = time.monotonic() + SEARCH_SECONDS
    for stretch, bounds, rest in _stretches(session, selection, before):
        sql = f"SELECT seq FROM sooner.job WHERE {stretch} AND {condition}"
        wanted = limit + 1 - len(seqs)
        seqs += session.column(
            f"{sql} ORDER BY seq DESC LIMIT :n", n=wanted, **parameters, **bounds
        )
        if len(seqs) > limit:
            return Found(_listings(session, seqs[:limit]), seqs[limit - 1])
        if rest and time.monotonic() > until:
            return Found(_listings(session, seqs), rest)
    return Found(_listings(session, seqs), None)


def _mentions(text: str) -> tuple[str, dict[str, str]]:
    """Arguments and errors are stored as JSON, whose writer may have escaped some of the text."""
    escaped = (json.dumps(text, ensure_ascii=only)[1:-1] for only in (False, True))
    patterns = {
        f"text{at}": "%" + re.sub(r"[\\%_]", r"\\\g<0>", spelling) + "%"
        for at, spelling in enumerate(dict.fromkeys((text, *escaped)))
    }

    def like(value: str, pattern: str = "text0") -> str:
        return rf"lower({value}) LIKE lower(:{pattern}) ESCAPE '\'"

    places = [like(column, pattern) for column in ("payload", "error") for pattern in patterns]
    return " OR ".join([*places, like("id"), like("task || ' ' || label")]), patterns


def _stretches(
    session: Session, selection: Selection, before: int | None
) -> Iterator[tuple[str, dict[str, Any], int | None]]:
    """Yield conditions that cover the jobs in order, each with the seq below which more lie."""
    [(first, last)] = session.query(_SEQS)
    if last is None:
        return
    before = min(before or last + 1, last + 1)
    if selection.states:
        in_state, _ = where(Selection(states=selection.states))
        seqs = session.column(f"SELECT seq FROM sooner.job WHERE {in_state} LIMIT {FEW}")
        if len(seqs) < FEW:
            yield "seq {in :seqs BIGINT}", {"seqs": [s for s in seqs if s < before]}, None
            return
    length = 100
    while before > first:
        low, began = before - length, time.monotonic()
        yield (
            "seq >= :low AND seq < :high",
            {"low": low, "high": before},
            low if low > first else None,
        )
        quick = time.monotonic() - began < SEARCH_SECONDS / 8  # rows may be a megabyte each
        before, length = low, min(2 * length, 20_000) if quick else max(100, length // 2)


def latest_failed(session: Session, limit: int) -> list[Listing]:
    return _listings(session, session.column(_LATEST_FAILED, limit=limit))


def first_parents(session: Session, job_id: str, limit: int) -> dict[str, State]:
    return session.mapping(_FIRST_PARENTS, id=job_id, limit=limit)


def _listings(session: Session, seqs: list[int]) -> list[Listing]:
    rows = {row[0]: row for row in session.query(_LISTINGS, seqs=seqs)}
    found: list[Row] = [
        (*rows[seq][:-1], Failure.from_json(rows[seq][-1])) for seq in seqs if seq in rows
    ]
    return [Listing(*fields) for fields in found]


def count_ends(session: Session, state: State, edges: Sequence[int]) -> list[int]:
    """Count the jobs that ended in a state between each two neighbouring times."""
    counts = session.mapping(_ENDS, state=state, each=list(pairwise(edges)))
    return [counts[since] for since in edges[:-1]]


def ready_spans(session: Session, since: float) -> list[tuple[float, float | None, int]]:
    """Sample when jobs were ready, if that was after `since`: from, until, and for how many jobs.

    The newest jobs are all read, and older ones at ever longer strides.
    """
    [(first, last)] = session.query(_SEQS)
    weights: dict[int, int] = {}
    stride = 1
    while last is not None and last >= first:
        end = max(first - 1, last - stride * STRATUM)
        weights |= {seq: min(stride, seq - end) for seq in range(last, end, -stride)}
        # Odd strides, so that a pattern of alternating tasks is sampled evenly.
        last, stride = end, 4 * stride + 1
    rows = session.query(_READY_SPANS, seqs=list(weights), since=since)
    return [(ready_at, until, weights[seq]) for seq, ready_at, until in rows]
