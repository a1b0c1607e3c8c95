"""Storing what a job emits."""

from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from sooner.store.engines.database import Session

_LAST = "SELECT number, total FROM sooner.event WHERE job = :seq ORDER BY number DESC LIMIT 1"
_OF_SOURCES = """
    SELECT source, number, replaces, value FROM sooner.event
    WHERE job = :seq AND source {in :sources TEXT} ORDER BY {sorted number}
"""
LAST_NUMBER = f"coalesce((SELECT number FROM ({_LAST}) AS last), 0)"
# This stores nothing if the events are there already, or if a restore has lost those before them.
# Its `%s` is for the query that finds the job, if it is still claimed.
ADD = f"""
    INSERT INTO sooner.event
        (job, number, total, attempt, emitted_at, source, step, call, replaces, value)
    SELECT CAST(:seq AS BIGINT), new.* FROM {{rows
        number INTEGER, total INTEGER, attempt INTEGER, emitted_at FLOAT,
        source TEXT, step TEXT, call INTEGER, replaces INTEGER, value TEXT
    }} AS new
    WHERE {LAST_NUMBER} = :before AND EXISTS (%s)
    ON CONFLICT DO NOTHING
"""


class EventRow(NamedTuple):
    """A row of `sooner.event`, whose columns the migration describes."""

    number: int
    total: int
    attempt: int
    emitted_at: float
    source: str
    step: str | None
    call: int | None
    replaces: int | None
    value: str


Emitted = tuple[tuple[int, int], dict[str, list[tuple[int, str]]]]


def emitted(session: Session, seq: int, sources: Collection[str]) -> Emitted:
    """Return a job's event count and bytes, and the events of `sources` that were not replaced."""
    [(last, total)] = session.query(_LAST, seq=seq) or [(0, 0)]
    standing: defaultdict[str, list[tuple[int, str]]] = defaultdict(list)
    for source, number, replaces, value in session.query(_OF_SOURCES, seq=seq, sources=[*sources]):
        while replaces and standing[source] and standing[source][-1][0] >= replaces:
            standing[source].pop()
        standing[source].append((number, value))
    return (last, total), standing
