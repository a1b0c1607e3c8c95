"""Reading failed jobs by cause."""

from msgspec import Struct

from sooner.core.records import Selection
from sooner.store.engines.database import Session
from sooner.store.jobs.failures import origin
from sooner.store.queries.browsing import Listing, listings
from sooner.store.queries.jobs import where

EXAMPLES = 3

_COUNTS = "SELECT cause, count(*) FROM sooner.job WHERE {} GROUP BY cause"
_OF_CAUSE = "FROM sooner.job WHERE state = 'failed' AND cause = each.cause AND finished_at <= :now"
_LATEST = f"""
    {{each cause BIGINT | SELECT cause, seq {_OF_CAUSE} ORDER BY finished_at DESC LIMIT {EXAMPLES}}}
"""
_FIRST = f"""
    {{each cause BIGINT | SELECT cause, finished_at {_OF_CAUSE} ORDER BY finished_at LIMIT 1}}
"""
# The filter leaves the planner only the index of causes, which holds every column that is named.
_ALL = "state = 'failed' AND {filter finished_at <= :as_of}"


class Group(Struct):
    cause: int
    jobs: int
    first_at: float
    latest: list[Listing]
    place: str


class Failures(Struct):
    jobs: int
    ungrouped: int
    causes: int
    groups: list[Group]  # one page of them, the largest first


def by_cause(session: Session, selection: Selection, *, start: int, limit: int) -> Failures:
    """Group the failed jobs of a selection, which has an `as_of`."""
    condition, parameters = where(selection)
    if selection == Selection(states=("failed",), as_of=selection.as_of):
        condition = _ALL
    counts = session.mapping(_COUNTS.format(condition), **parameters)
    total, ungrouped = sum(counts.values()), counts.pop(None, 0)
    page = sorted(counts, key=lambda cause: (-counts[cause], cause))[start : start + limit]
    each = {"each": [(cause,) for cause in page], "now": selection.as_of}
    first = session.mapping(_FIRST, **each) if page else {}
    causes = {seq: cause for cause, seq in session.query(_LATEST, **each)} if page else {}
    latest: dict[int, list[Listing]] = {cause: [] for cause in page}
    for job in sorted(listings(session, list(causes)), key=lambda job: -(job.finished_at or 0)):
        if job.state == "failed":  # unless someone has just retried it
            latest[causes[job.seq]].append(job)
    groups = [
        Group(
            cause, counts[cause], first[cause], jobs, origin(jobs[0].error) if jobs[0].error else ""
        )
        for cause, jobs in latest.items()
        if jobs and cause in first
    ]
    return Failures(total, ungrouped, len(counts), groups)
