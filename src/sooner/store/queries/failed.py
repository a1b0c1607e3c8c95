"""Reads failed jobs, grouped by cause."""

from msgspec import Struct

from sooner.core.records import Selection
from sooner.store.engines.database import Session
from sooner.store.jobs.failures import origin
from sooner.store.queries.browsing import Listing, listings
from sooner.store.queries.jobs import where

_GROUPS = "SELECT cause, count(*), min(finished_at) FROM sooner.job WHERE %s GROUP BY cause"
# The filter leaves the planner only the index of causes, which holds every column that is named.
_ALL = "state = 'failed' AND {filter finished_at <= :as_of}"
_LATEST = """
    {each cause BIGINT |
        SELECT seq, cause FROM sooner.job
        WHERE state = 'failed' AND cause = each.cause AND finished_at <= :as_of
        ORDER BY finished_at DESC LIMIT 3
    }
"""


class Group(Struct):
    cause: int
    jobs: int
    first_at: float
    latest: list[Listing]
    place: str  # The line of code that raised the latest job's error.


class Failures(Struct):
    jobs: int
    ungrouped: int  # This many jobs have not been given a cause yet.
    causes: int
    groups: list[Group]  # One page of the groups, the largest first.


def by_cause(session: Session, selection: Selection, *, start: int, limit: int) -> Failures:
    """Group the selected failed jobs by cause of failure. `selection.as_of` must be set."""
    condition, parameters = where(selection)
    if selection == Selection(states=("failed",), as_of=selection.as_of):
        condition = _ALL
    rows = session.query(_GROUPS % condition, **parameters)
    causes = sorted((row for row in rows if row[0] is not None), key=lambda row: (-row[1], row[0]))
    page = causes[start : start + limit]
    cause_of = session.mapping(_LATEST, each=[row[:1] for row in page], as_of=selection.as_of)
    # A job that someone has retried since the last query is no longer failed.
    examples = [job for job in listings(session, list(cause_of)) if job.state == "failed"]
    examples.sort(key=lambda job: job.finished_at or 0, reverse=True)
    groups = []
    for cause, jobs, first_at in page:
        if latest := [job for job in examples if cause_of[job.seq] == cause]:
            place = origin(latest[0].task, latest[0].error).place if latest[0].error else ""
            groups.append(Group(cause, jobs, first_at, latest, place))
    total = sum(row[1] for row in rows)
    return Failures(total, total - sum(row[1] for row in causes), len(causes), groups)
