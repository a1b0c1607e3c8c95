"""Putting unblocked jobs in line, with those of one coalescing key folded into one.

For each key, at most one job runs and at most one waits: the primary. Its duplicates are
`blocked` on it, and end as it does. A claim gives the primary the arguments of the newest of them.
A call that is not yet due stays out of all this, and is admitted again when it is.
A debounced duplicate puts the primary off, but never past the `latest_at` of any of them.
A flow counts as running from its first step to its end, since its steps go with its arguments.
"""

import math
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence

from sooner.core.records import NewJob, fold_key
from sooner.store.engines.database import Session
from sooner.store.jobs.locking import Keys, LockedJob

_MOVE_DUPLICATES = """
    UPDATE sooner.job SET folded_into = merged.target
    FROM {rows source BIGINT, target BIGINT} AS merged
    WHERE job.folded_into {is merged.source} AND job.finished_at IS NULL
"""
# `_fold` takes the least or the greatest of each of its jobs' values. So it need not see every
# duplicate: the first in each of these orders are enough to give the same result.
_IS_DEBOUNCED = "(latest_at IS NOT NULL AND attempt = 0)"
_ORDERS = (
    "seq",
    "seq DESC",
    "priority DESC, seq DESC",
    "failures",
    "(expires_at IS NOT NULL AND attempt = 0), expires_at DESC",
    f"{_IS_DEBOUNCED}, ready_at",
    f"{_IS_DEBOUNCED} DESC, latest_at",
    f"{_IS_DEBOUNCED} DESC, seq DESC",
)
_FIRST_BY = """(
    SELECT seq FROM sooner.job WHERE folded_into = each.seq AND finished_at IS NULL
    ORDER BY %s LIMIT 1
)"""
_DECISIVE = f"""
    {{each seq BIGINT | SELECT each.seq, {", ".join(_FIRST_BY % order for order in _ORDERS)}}}
"""
# For each pair of jobs, move the source's messages to the target, after those that it has.
_FORWARD_MESSAGES = """
    UPDATE sooner.message
    SET job = move.target, number = number + move.last_number, total = total + move.last_total
    FROM (
        SELECT source, target,
            coalesce(max(own.number), 0) AS last_number, coalesce(max(own.total), 0) AS last_total
        FROM {rows source BIGINT, target BIGINT} AS pair
        LEFT JOIN sooner.message AS own ON own.job {is pair.target}
        GROUP BY source, target
    ) AS move
    WHERE message.job {is move.source}
"""
_UNFOLD = """
    UPDATE sooner.job
    SET folded_into = NULL, linked = TRUE, blocked_by = CASE WHEN behind THEN 'lock' ELSE 'key' END
    WHERE seq {in :seqs BIGINT}
"""
# A job that joins a lock's line takes the series of the last job in that line, if their keys are
# the same. Otherwise it starts a series named after that job, so racing producers agree on it.
_SERIES = """
    {each position INTEGER, name TEXT, prefix TEXT |
        SELECT each.position, CASE WHEN substr(fold_key, 1, length(each.prefix)) = each.prefix
            THEN substr(fold_key, length(each.prefix) + 1)
            ELSE seq || '/' || coalesce(retried_at, 0) END
        FROM sooner.job WHERE lock_key = each.name AND folded_into IS NULL AND finished_at IS NULL
        ORDER BY behind DESC, seq DESC LIMIT 1
    }
"""
# A run of `job` gets the arguments and the parents of this job: its newest duplicate, or itself.
# A duplicate that is cancelled after the run has started still counts.
NEWEST_CALL = """
    coalesce((
        SELECT seq FROM sooner.job AS folded
        WHERE folded.folded_into = job.seq
            AND (folded.state <> 'cancelled'
                OR folded.finished_at > coalesce(job.flow_since, job.started_at))
        ORDER BY folded.seq DESC LIMIT 1
    ), job.seq)
"""
NEWEST_PAYLOAD = f"""
    coalesce(
        job.flow_payload,
        (SELECT payload FROM sooner.job AS newest WHERE newest.seq = {NEWEST_CALL})
    )
"""


def assign_series(session: Session, jobs: Sequence[NewJob]) -> None:
    """Give jobs of one coalescing key the same series only if they are neighbours under a lock.

    Jobs of two series never fold, so none passes another job of its lock: in upsert, delete,
    upsert, the two upserts stay apart. A job that cannot fold yet, as it has parents or a delay,
    begins a series too. Otherwise a later job would fold past it into an earlier one.
    """
    last: dict[str, NewJob] = {}
    firsts, followers = [], []
    for position, job in enumerate(jobs):
        if job.lock is None:
            continue
        before, last[job.lock] = last.get(job.lock), job
        if job.coalesce is None:
            continue
        job.series = ""
        if job.after or (job.delay and job.slack is None):
            job.series = os.urandom(8).hex()
        elif before is None:
            firsts.append((position, job.lock, fold_key(job)))
        elif (fold_key(before) or "").startswith(fold_key(job) or ""):
            followers.append((job, before))
        else:
            job.series = os.urandom(8).hex()
    for position, series in session.query(_SERIES, each=firsts) if firsts else ():
        jobs[position].series = series
    for job, before in followers:
        job.series = before.series


def place(session: Session, jobs: Iterable[LockedJob], keys: Keys) -> None:
    """Put in line those of these jobs that nothing blocks any more. It is safe to repeat this."""
    by_key: defaultdict[str, list[LockedJob]] = defaultdict(list)
    for job in jobs:
        if job.is_admitted and not (job.unmet or job.finished_at or job.folded_into):
            if job.fold_key is None and _waits_for_others(job) and not job.behind:
                _line_up(job, _in_line_from(job))
            elif job.fold_key and (job.fold_key in keys.folds or job.lock_key in keys.locks):
                if _is_for_later(job):
                    job.state, job.blocked_by = "scheduled", "admission"
                else:
                    by_key[job.fold_key].append(job)

    merged = []
    for group in by_key.values():
        retried = [job for job in group if job.flow and _waits_for_others(job)]
        waiting = [job for job in group if job.waiting and not job.flow]
        has_run = len(retried) + len(waiting) < len(group)
        if not has_run and (first := next((job for job in retried if not job.behind), None)):
            _line_up(first, _in_line_from(first))
            has_run = first.linked = True
        if waiting:
            primary, *duplicates = waiting
            _fold(primary, duplicates, behind_a_run=has_run)
            merged += [(job.seq, primary.seq) for job in duplicates if job.linked]
    if merged:
        session.query(_MOVE_DUPLICATES, rows=merged)


def hand_over(session: Session, primaries: list[int]) -> None:
    """Pass each cancelled primary's run to its oldest duplicate. `place` must follow.

    The few duplicates that decide the new primary's time and priority are unfolded, for `place`
    to fold again. All the others are simply pointed at the new primary.
    """
    rows = session.query(_DECISIVE, each=[(seq,) for seq in primaries])
    if successors := [row[:2] for row in rows if row[1]]:
        session.query(_UNFOLD, seqs={seq for row in rows if row[1] for seq in row[1:]})
        session.query(_MOVE_DUPLICATES, rows=successors)
        session.query(_FORWARD_MESSAGES, rows=successors)


def reschedule(job: LockedJob, due: float) -> None:
    """Move a waiting job's time, and its expiry with it. One that is due keeps its place."""
    if max(due, job.ready_at) > job.now:
        due = max(due, job.now)
        if job.expires_at is not None:
            job.expires_at += due - job.ready_at
        if job.state == "blocked" or not job.is_admitted:
            job.ready_at = due
        else:
            _line_up(job, due)
    job.latest_at = None


def _fold(primary: LockedJob, duplicates: list[LockedJob], *, behind_a_run: bool) -> None:
    """Make `primary` stand for its duplicates too, with the highest priority of them all."""
    jobs = [primary, *duplicates]
    primary.behind = all(job.behind for job in jobs)
    blocked = behind_a_run or primary.behind
    ready_at, latest_at = math.inf, math.inf
    for job in jobs:
        due = job.ready_at if blocked else _in_line_from(job)
        debounced = job.latest_at is not None and not job.attempt
        latest_at = min(latest_at, max(due, job.latest_at or due) if debounced else due)
        ready_at = min(due, latest_at if debounced else ready_at)
    if primary.latest_at is not None:
        primary.latest_at = latest_at
    urgent = max(jobs, key=lambda job: (job.kind.priority, job.seq))
    # A job that has started can no longer expire, and so neither can one that stands for it.
    expiries = [job.expires_at for job in jobs if job.expires_at is not None and not job.attempt]
    primary.expires_at = max(expiries) if len(expiries) == len(jobs) else None
    # It runs with the newest arguments, so only a refusal of those still holds.
    primary.kind = urgent.kind._replace(
        label=primary.kind.label, refused_by=jobs[-1].kind.refused_by
    )
    primary.failures = min(job.failures for job in jobs)  # new arguments get retries of their own
    primary.linked = True
    if blocked:
        primary.state, primary.ready_at = "blocked", ready_at
    else:
        _line_up(primary, ready_at)
    for job in duplicates:
        job.state, job.folded_into, job.behind = "blocked", primary.seq, job.lock_key is not None


def _is_for_later(job: LockedJob) -> bool:
    """Whether its caller gave it a time that has not come. A debounce or a backoff is not one."""
    return job.ready_at > job.now and job.latest_at is None and not job.attempt


def _waits_for_others(job: LockedJob) -> bool:
    """Whether other jobs block it, and not a wait of its own."""
    return job.state == "blocked" and not job.suspended


def _in_line_from(job: LockedJob) -> float:
    """Return when a job's wait in line begins, which is when nothing blocked it any more."""
    was_blocked = job.state == "blocked" and not job.just_admitted
    return max(job.ready_at, job.now) if was_blocked else job.ready_at


def _line_up(job: LockedJob, ready_at: float) -> None:
    job.state, job.ready_at = "ready", ready_at
    if ready_at > job.now:
        job.state, job.blocked_by = "scheduled", ""
