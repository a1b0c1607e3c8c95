"""Queueing unblocked jobs, and merging ("folding") those that share a coalescing key.

For each key, at most one job runs and at most one waits. Each of those is a *primary*. The other
jobs of the key are its *duplicates*: they are `blocked`, and end as the primary does.

- A primary runs with the arguments of its newest duplicate.
- A job that is not yet due is left `scheduled`, and folds only when it is due.
- A debounced duplicate delays the primary, but never past the `latest_at` of any of them.
- A flow counts as running from its first step to its end, as its stored steps suit only the
  arguments that it began with.
"""

import math
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress

from msgspec.structs import replace

from sooner.codec import secrets
from sooner.core.records import NewJob, fold_key
from sooner.store.engines.database import Session
from sooner.store.jobs.locking import FIRST_FOR_LOCK, IS_PRIMARY, Keys, LockedJob

_PRIMARY = f"SELECT 1 FROM sooner.job WHERE fold_key = :key AND {IS_PRIMARY} LIMIT 1"
_MOVE_DUPLICATES = """
    UPDATE sooner.job SET folded_into = merged.target
    FROM {rows source BIGINT, target BIGINT} AS merged
    WHERE job.folded_into {is merged.source} AND job.finished_at IS NULL
"""
# `_fold` takes only minima and maxima over its jobs, such as the highest priority. So it gives the
# same result if it sees just the duplicate that comes first in each of these orders.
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
# A new job takes the series of the last job queued for its lock, if their coalescing keys match.
# Otherwise it starts a series that is named after that last job, so racing producers agree on it.
_SERIES = """
    {each position INTEGER, name TEXT, prefix TEXT |
        SELECT each.position, CASE WHEN substr(fold_key, 1, length(each.prefix)) = each.prefix
            THEN substr(fold_key, length(each.prefix) + 1)
            ELSE seq || '/' || coalesce(retried_at, 0) END
        FROM sooner.job WHERE lock_key = each.name AND folded_into IS NULL AND finished_at IS NULL
        ORDER BY behind DESC, seq DESC LIMIT 1
    }
"""
# This is the seq of the job whose arguments and parents a run of `job` uses: its newest duplicate,
# or else itself. A cancelled duplicate counts only if the run had started before the cancel.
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


def keep_old_digests(session: Session, jobs: Sequence[NewJob]) -> None:
    """Let a lock or a coalescing key that was made from a secret outlast a rotation of keys.

    Such a name is a digest, which differs for each of $SOONER_KEYS. A new job takes the digest that
    an unfinished job already has, and otherwise that of the newest key.
    """
    for job in jobs:
        if locks := _digests(job.lock):
            held = (lock for lock in locks if session.query(FIRST_FOR_LOCK, each=[(lock,)]))
            job.lock = next(held, locks[0])
        if keys := _digests(job.coalesce):
            named = {key: fold_key(replace(job, coalesce=key)) for key in keys}
            job.coalesce = next((k for k in keys if session.query(_PRIMARY, key=named[k])), keys[0])


def _digests(name: str | None) -> list[str]:
    """List a name's digest under each key, or nothing if there is no choice to make."""
    if name and secrets.SEALED.fullmatch(name):
        with suppress(secrets.MissingKey):
            found = [secrets.rekeyed(name, key_id) for key_id in secrets.ciphers()]
            return found if found != [name] else []
    return []


def assign_series(session: Session, jobs: Sequence[NewJob]) -> None:
    """Set `series`, a suffix to the coalescing key, on jobs that have both a lock and such a key.

    Only consecutive jobs of a lock get the same suffix, so merging never reorders them: in upsert,
    delete, upsert, the two upserts stay apart. A job with parents or a delay cannot merge yet, so
    it gets a new suffix too; otherwise a later job could merge into an earlier one, and pass it.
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
    """Queue the jobs that nothing blocks now, merging those of one coalescing key. Idempotent."""
    by_key: defaultdict[str, list[LockedJob]] = defaultdict(list)
    for job in jobs:
        if job.is_admitted and not (job.pending or job.finished_at or job.folded_into):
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
    """For each cancelled job, make the oldest call that was coalesced into it run in its stead.

    The few calls that decide the successor's start time and priority are detached, and the caller
    must merge them again with `place`. The other calls are just pointed at the successor.
    """
    rows = session.query(_DECISIVE, each=[(seq,) for seq in primaries])
    if successors := [row[:2] for row in rows if row[1]]:
        session.query(_UNFOLD, seqs={seq for row in rows if row[1] for seq in row[1:]})
        session.query(_MOVE_DUPLICATES, rows=successors)
        session.query(_FORWARD_MESSAGES, rows=successors)


def reschedule(job: LockedJob, due: float) -> None:
    """Make a waiting job due at `due` and shift its expiry, unless it was due and still is."""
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
    """Merge `duplicates` into `primary`, which runs for all, at the highest of their priorities."""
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
    # If any of the jobs has started or has no expiry, the primary cannot expire.
    expiries = [job.expires_at for job in jobs if job.expires_at is not None and not job.attempt]
    primary.expires_at = max(expiries) if len(expiries) == len(jobs) else None
    # The newest job's arguments are used, so copy its list of code versions that rejected them.
    primary.kind = urgent.kind._replace(
        label=primary.kind.label, refused_by=jobs[-1].kind.refused_by
    )
    primary.failures = min(job.failures for job in jobs)  # so new arguments get all their retries
    primary.linked = True
    if blocked:
        primary.state, primary.ready_at = "blocked", ready_at
    else:
        _line_up(primary, ready_at)
    for job in duplicates:
        job.state, job.folded_into, job.behind = "blocked", primary.seq, job.lock_key is not None


def _is_for_later(job: LockedJob) -> bool:
    """Whether the caller asked for a start time still ahead. Debounce and backoff do not count."""
    return job.ready_at > job.now and job.latest_at is None and not job.attempt


def _waits_for_others(job: LockedJob) -> bool:
    """Whether the job is blocked by other jobs. A flow suspended at a wait does not count."""
    return job.state == "blocked" and not job.suspended


def _in_line_from(job: LockedJob) -> float:
    """Return the `ready_at` to give a job. If it has been blocked, that is no earlier than now."""
    was_blocked = job.state == "blocked" and not job.just_admitted
    return max(job.ready_at, job.now) if was_blocked else job.ready_at


def _line_up(job: LockedJob, ready_at: float) -> None:
    job.state, job.ready_at = "ready", ready_at
    if ready_at > job.now:
        job.state, job.blocked_by = "scheduled", ""
