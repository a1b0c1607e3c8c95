"""Reads failed jobs, grouped by cause."""

from itertools import chain

from msgspec import Struct

from sooner.core.records import Selection
from sooner.store.engines.database import Session
from sooner.store.queries.browsing import Listing, listings
from sooner.store.queries.jobs import where

EXAMPLES, SAMPLE = 3, 20  # A group shows up to 3 different messages, from its latest 20 jobs.

_GROUPS = """
    SELECT cause, count(*), min(finished_at),
        CAST(sum(count(*)) OVER () AS BIGINT), CAST(sum(count(cause)) OVER () AS BIGINT),
        count(cause) OVER ()
    FROM sooner.job WHERE %s GROUP BY cause ORDER BY cause IS NULL, count(*) DESC, cause LIMIT :n
"""
# The filter leaves the planner only the index of causes, which holds every column that is named.
_ALL = "state = 'failed' AND {filter finished_at <= :as_of}"
_LATEST = """
    {each cause BIGINT |
        SELECT cause, seq, substr(error, 1, 400) FROM sooner.job
        WHERE %s AND cause = each.cause ORDER BY finished_at DESC LIMIT :sample
    }
"""


class Group(Struct):
    cause: int
    jobs: int
    first_at: float
    latest: list[Listing]  # The latest job with each message, the newest first.
    all_messages: bool  # If false, its other jobs may differ from these in ids and values.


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
    rows = session.query(_GROUPS % condition, **parameters, n=start + limit)
    page = [row for row in rows[start:] if row[0] is not None]
    messages: dict[int, dict[str, int]] = {row[0]: {} for row in page}
    each = [(cause,) for cause in messages]
    sample = session.query(_LATEST % condition, **parameters, each=each, sample=SAMPLE)
    for cause, seq, error in sample:
        messages[cause].setdefault((error or "").partition('","traceback":"')[0], seq)
    shown = {cause: list(seqs.values())[:EXAMPLES] for cause, seqs in messages.items()}
    examples = listings(session, list(chain.from_iterable(shown.values())))
    groups = []
    for cause, jobs, first_at, *_ in page:
        # A job that someone has retried since the last query is no longer failed.
        if latest := [job for job in examples if job.seq in shown[cause] and job.state == "failed"]:
            latest.sort(key=lambda job: job.finished_at or 0, reverse=True)
            whole = len(messages[cause]) <= EXAMPLES and jobs <= SAMPLE
            groups.append(Group(cause, jobs, first_at, latest, whole))
    total, grouped, causes = rows[0][3:] if rows else (0, 0, 0)
    return Failures(total, total - grouped, causes, groups)
