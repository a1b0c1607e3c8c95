"""Recording how attempts ended. An outcome counts once, and only with the job's current token."""

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from operator import itemgetter

from msgspec.structs import replace

from sooner.core.attempts import Failure, Outcome, Stored, apply_counts
from sooner.core.kinds import Kind
from sooner.errors import StoreUnavailable
from sooner.store.engines.database import Session
from sooner.store.engines.notation import chunks
from sooner.store.flows.suspension import suspend
from sooner.store.jobs import kinds, notices, unserved
from sooner.store.jobs.dependencies import PROMPT_BATCHES, propagate
from sooner.store.jobs.folding import place
from sooner.store.jobs.locking import Keys, locked
from sooner.store.sharing.shares import announce

# A job that ends unstarted was cancelled after its claim.
_STATES = {"succeeded": "succeeded", "cancelled": "cancelled", "unstarted": "cancelled"}
_CANCELLED = {  # The message that a cancelled job gets, by how its attempt ended.
    "succeeded": "a cancel was requested as it ran, but the task returned:"
    " unless it checks for cancels, it ran to its end",
    "unstarted": "a caller withdrew it as it waited",
}

_COUNTS = "SELECT seq, failures, crashes, losses FROM sooner.job WHERE seq {in :seqs BIGINT}"
# A job keeps its token when it ends, and loses it when it is requeued. Neither this statement
# nor _REQUEUE filters on `state`, which would tempt PostgreSQL to search the index of running jobs.
_FINISH = """
    UPDATE sooner.job
    SET state = outcome.state, result = outcome.result, error = outcome.error,
        started_at = outcome.started_at, finished_at = outcome.finished_at,
        predicted = outcome.predicted, hogged = outcome.hogged, paused = outcome.paused
    FROM {rows
        seq BIGINT, token BIGINT, state TEXT, started_at FLOAT, finished_at FLOAT,
        result TEXT, error TEXT, predicted FLOAT, hogged FLOAT, paused FLOAT
    } AS outcome
    WHERE job.seq {is outcome.seq} AND job.token = outcome.token AND job.finished_at IS NULL
        AND (NOT cancelling OR outcome.state = 'cancelled' AND outcome.error IS NOT NULL)
    RETURNING job.seq, job.token, linked,
        CASE WHEN awaited THEN id END, CASE WHEN limited THEN task END,
        CASE WHEN limited THEN tenant END
"""
_KEEP_ATTEMPT = """
    INSERT INTO sooner.attempt (
        job, number, ready_at, started_at, finished_at, worker, ending, error, paused, retried_at,
        blocked_by
    )
    SELECT job.seq, attempt, ready_at, ended.started_at, ended.finished_at, worker, ending,
        ended.error, ended.paused, retried_at, blocked_by
    FROM {rows
        seq BIGINT, ending TEXT, started_at FLOAT, finished_at FLOAT, error TEXT, paused FLOAT
    } AS ended
    JOIN sooner.job ON job.seq {is ended.seq}
"""
# A job that is released keeps its place. One that failed or deferred goes to the back.
_REQUEUE = f"""
    UPDATE sooner.job
    SET state = CASE WHEN back.ending = 'suspended' THEN 'blocked'
            WHEN back.delay > 0 THEN 'scheduled' ELSE 'ready' END,
        suspended = FALSE,
        blocked_by = CASE WHEN back.ending = 'suspended' THEN 'suspension'
            WHEN back.ending = 'unstarted' AND back.delay = 0 THEN blocked_by ELSE '' END,
        ready_at = CASE WHEN back.ending IN ('failed', 'timeout', 'crashed', 'deferred')
            THEN {{now}} + back.delay ELSE ready_at END,
        attempt = attempt - CASE WHEN back.ending = 'unstarted' THEN 1 ELSE 0 END,
        failures = failures + CASE WHEN back.ending IN ('failed', 'timeout') THEN 1 ELSE 0 END,
        crashes = crashes + CASE WHEN back.ending = 'crashed' THEN 1 ELSE 0 END,
        losses = losses + CASE WHEN back.ending = 'lost' THEN 1 ELSE 0 END,
        error = coalesce(back.error, job.error),
        token = NULL, worker = NULL, started_at = NULL, lease_until = NULL
    FROM {{rows seq BIGINT, ending TEXT, delay FLOAT, error TEXT}} AS back
    WHERE job.seq {{is back.seq}}
    RETURNING state, ready_at, limited, {kinds.COLUMNS}
"""
_SPLIT = """
    UPDATE sooner.job SET split = nullif(next.split, 0), probe = nullif(next.probe, 0)
    FROM {rows seq BIGINT, split BIGINT, probe INTEGER} AS next WHERE job.seq {is next.seq}
"""


def settle(session: Session, outcomes: Sequence[Outcome]) -> Stored:
    """Store how attempts ended. Return, as stored, the outcomes whose claims were still valid.

    This decides whether a failed job is retried, and ends as cancelled a job cancelled mid-run.
    """
    accepted: Stored = {}
    linked: list[int] = []
    with session.group():
        for part in chunks([len(o.result or o.error or "") for o in outcomes]):
            some = _decide_retries(session, outcomes[part])
            before = len(accepted)
            linked += _finish(session, [o for o in some if o.retry_in is None], accepted)
            if len(accepted) - before < len(some):
                rest = [o for o in some if (o.seq, o.token) not in accepted]
                linked += _requeue_or_cancel(session, rest, accepted)
    if linked:
        with suppress(StoreUnavailable):  # If this fails, maintenance releases the dependents.
            if propagate(session, linked, PROMPT_BATCHES):
                session.notification.resync = True
    return accepted


def _decide_retries(session: Session, outcomes: Sequence[Outcome]) -> Sequence[Outcome]:
    """Decide retries from the jobs' failure counts. No lock: only this attempt changes them."""
    if not (asking := [outcome.seq for outcome in outcomes if outcome.policy]):
        return outcomes
    counts = {row[0]: row[1:] for row in session.query(_COUNTS, seqs=asking)}
    return [apply_counts(o, *counts[o.seq]) if o.seq in counts else o for o in outcomes]


def _finish(session: Session, outcomes: list[Outcome], accepted: Stored) -> list[int]:
    """Store final states, and add the outcomes to `accepted`. Return jobs that others wait for."""
    if not outcomes:
        return []
    rows = [
        (
            o.seq,
            o.token,
            _STATES.get(o.ending, "failed"),
            o.started_at,
            o.finished_at,
            o.result,
            o.error,
            o.predicted,
            o.hogged,
            o.paused,
        )
        for o in outcomes
    ]
    rows.sort(key=itemgetter(0))  # Every transaction locks jobs in this order.
    failing = {row[:2] for row in rows if row[2] == "failed"}
    with session.transaction() if failing else nullcontext():
        ended = session.query(_FINISH, rows=rows)
        if failing:
            notices.record(session, [row[0] for row in ended if row[:2] in failing])
    given = {(o.seq, o.token): o for o in outcomes}
    accepted |= given if len(ended) == len(given) else {row[:2]: given[row[:2]] for row in ended}
    session.notification.ended.update([row[3] for row in ended if row[3] is not None])
    session.notification.freed.update([row[4:] for row in ended if row[4] is not None])
    return [row[0] for row in ended if row[2]]


def _requeue_or_cancel(session: Session, outcomes: list[Outcome], accepted: Stored) -> list[int]:
    """Requeue jobs that are to run again, but end as cancelled any that was cancelled as it ran.

    A cancelled flow that was to run again is requeued with no delay, to run its clean-up steps.
    """
    by_claim = {(o.seq, o.token): o for o in reversed(outcomes)}
    seqs = [seq for seq, _ in by_claim]
    keys = Keys(Keys.read(session, seqs).folds)
    with locked(session, seqs, keys) as jobs:
        cancelled, again = [], []
        for job in jobs.values():
            if job.finished_at is None and (outcome := by_claim.get((job.seq, job.token or 0))):
                if job.cancelling and job.flow and outcome.retry_in is not None:
                    again.append(replace(outcome, retry_in=0.0))
                elif job.cancelling:
                    cancelled.append(_cancelled(outcome, job.now))
                elif outcome.retry_in is not None:
                    again.append(outcome)
        _requeue(session, again)
        accepted |= {(outcome.seq, outcome.token): outcome for outcome in again}
        if again and keys.folds:  # Merge with calls of the same coalescing key that came mid-run.
            with locked(session, (), keys) as primaries:
                place(session, primaries.values(), keys)
        return _finish(session, cancelled, accepted)


def _cancelled(outcome: Outcome, now: float) -> Outcome:
    times = (outcome.started_at or now, outcome.finished_at or now)
    error = Failure("Cancelled", _CANCELLED.get(outcome.ending, "a caller stopped it as it ran"))
    key, ran = (outcome.seq, outcome.token), outcome.ending != "unstarted"
    ended = Outcome(*key, "cancelled" if ran else "unstarted", *times, error=error.to_json())
    return replace(ended, cpu=outcome.cpu, hogged=outcome.hogged, paused=outcome.paused)


def _requeue(session: Session, outcomes: list[Outcome]) -> None:
    if refusals := [o for o in outcomes if o.ending == "unstarted" and o.error]:
        unserved.set_aside(session, refusals)
    if attempts := [o for o in outcomes if o.ending != "unstarted"]:
        rows = [(o.seq, o.ending, o.started_at, o.finished_at, o.error, o.paused) for o in attempts]
        session.query(_KEEP_ATTEMPT, rows=rows)
    if splits := [(o.seq, *o.split) for o in outcomes if o.split]:
        session.query(_SPLIT, rows=splits)
    if back := [(o.seq, o.ending, o.retry_in, o.error) for o in outcomes]:
        found = session.query(_REQUEUE, rows=back)
        requeued = [(row[0], row[1], row[2], Kind._make(row[3:])) for row in found]
        announce(session, ((state, kind, ready_at) for state, ready_at, _, kind in requeued))
        session.notification.freed.update((k.task, k.tenant) for _, _, held, k in requeued if held)
    if suspended := [o.seq for o in outcomes if o.ending == "suspended"]:
        suspend(session, suspended)
