"""Recording how attempts ended. Only the token of a job's present claim settles it, and once."""

from collections.abc import Sequence

from sooner.scheduling.kind import Kind
from sooner.store import kinds
from sooner.store.dependencies import after_ends
from sooner.store.engines.database import Row, Session
from sooner.store.records import Failure, Key, Outcome

CANCELLED = Failure("Cancelled", "a caller stopped it as it ran").to_json()

# A job keeps its token when it ends, and loses it when it goes back in line. Neither statement
# names the state, which would tempt PostgreSQL to search the index of running jobs.
_FINISH = """
    UPDATE sooner.job
    SET state = outcome.state, result = outcome.result, error = outcome.error,
        started_at = outcome.started_at, finished_at = outcome.finished_at,
        predicted = outcome.predicted
    FROM {rows
        seq BIGINT, token BIGINT, state TEXT, started_at FLOAT, finished_at FLOAT,
        result TEXT, error TEXT, predicted FLOAT
    } AS outcome
    WHERE job.seq {is outcome.seq} AND job.token = outcome.token AND job.finished_at IS NULL
        AND (:locked OR NOT linked)
    RETURNING job.seq, linked, fold_key, CASE WHEN awaited THEN id END, job.token
"""
_HELD = """
    SELECT seq, token, cancelling, linked, task FROM sooner.job
    WHERE seq {in :seqs BIGINT} AND finished_at IS NULL
    ORDER BY seq {for update}
"""
_KEEP_ATTEMPT = """
    INSERT INTO sooner.attempt
        (job, number, ready_at, started_at, finished_at, worker, ending, error)
    SELECT
        job.seq, attempt, ready_at, ended.started_at, ended.finished_at, worker, ending, ended.error
    FROM {rows seq BIGINT, ending TEXT, started_at FLOAT, finished_at FLOAT, error TEXT} AS ended
    JOIN sooner.job ON job.seq {is ended.seq}
"""
# A job that is handed back keeps its place. One that failed or deferred goes to the back.
_REQUEUE = (
    """
    UPDATE sooner.job
    SET state = CASE WHEN back.delay > 0 THEN 'scheduled' ELSE 'ready' END,
        ready_at = CASE WHEN back.ending IN ('failed', 'timeout', 'crashed', 'deferred')
            THEN {now} + back.delay ELSE ready_at END,
        attempt = attempt - CASE WHEN back.ending = 'unstarted' THEN 1 ELSE 0 END,
        failures = failures + CASE WHEN back.ending IN ('failed', 'timeout') THEN 1 ELSE 0 END,
        crashes = crashes + CASE WHEN back.ending IN ('crashed', 'lost') THEN 1 ELSE 0 END,
        error = coalesce(back.error, job.error),
        token = NULL, worker = NULL, started_at = NULL, lease_until = NULL
    FROM {rows seq BIGINT, ending TEXT, delay FLOAT, error TEXT} AS back
    WHERE job.seq {is back.seq}
    RETURNING state, ready_at, fold_key,
"""
    + kinds.COLUMNS
)


def settle(session: Session, outcomes: Sequence[Outcome]) -> set[Key]:
    """Apply the outcomes, and return the claims whose outcome was accepted."""
    final = [outcome for outcome in outcomes if outcome.retry_in is None]
    settled = {(row[0], row[4]) for row in _finish(session, final, locked=False)}
    if len(settled) < len(outcomes):
        with session.transaction():
            rest = [o for o in outcomes if (o.seq, o.token) not in settled]
            settled |= settle_locked(session, rest)
    return settled


def settle_locked(session: Session, outcomes: Sequence[Outcome]) -> set[Key]:
    """Settle, under the store's lock, the jobs that go back in line or that others wait for."""
    rows = session.query(_HELD, seqs=[outcome.seq for outcome in outcomes])
    held = {(row[0], row[1]): row for row in rows}
    final: list[Outcome] = []
    again: list[Outcome] = []
    for outcome in outcomes:
        if row := held.pop((outcome.seq, outcome.token), None):
            _, _, cancelling, linked, task = row
            if cancelling:
                final.append(_cancelled(outcome, session.now()))
            else:
                (final if outcome.retry_in is None else again).append(outcome)
            if linked:
                session.notification.freed.add(task)
    keys = _requeue(session, again)
    after_ends(session, _finish(session, final, locked=True), keys)
    return {(outcome.seq, outcome.token) for outcome in final + again}


def _cancelled(outcome: Outcome, now: float) -> Outcome:
    """Whoever cancelled the job was told that it would end so, however its attempt ended."""
    times = (outcome.started_at or now, outcome.finished_at or now)
    return Outcome(outcome.seq, outcome.token, "cancelled", *times, error=CANCELLED)


def _finish(session: Session, outcomes: list[Outcome], *, locked: bool) -> list[Row]:
    if not outcomes:
        return []
    rows = [
        (
            o.seq,
            o.token,
            o.ending if o.ending in ("succeeded", "cancelled") else "failed",
            o.started_at,
            o.finished_at,
            o.result,
            o.error,
            o.predicted,
        )
        for o in outcomes
    ]
    # Locking rows in one order everywhere keeps PostgreSQL out of deadlocks.
    rows.sort(key=lambda row: row[0])
    ended = session.query(_FINISH, rows=rows, locked=locked)
    session.notification.ended.update([row[3] for row in ended if row[3] is not None])
    return ended


def _requeue(session: Session, outcomes: list[Outcome]) -> set[str]:
    """Put the jobs back in line, and return their coalescing keys."""
    if not outcomes:
        return set()
    attempts = [o for o in outcomes if o.ending != "unstarted"]
    if attempts:
        rows = [(o.seq, o.ending, o.started_at, o.finished_at, o.error) for o in attempts]
        session.query(_KEEP_ATTEMPT, rows=rows)
    back = session.query(_REQUEUE, rows=[(o.seq, o.ending, o.retry_in, o.error) for o in outcomes])
    for state, ready_at, _, *names in back:
        session.notification.add_waiting(state, Kind._make(names), ready_at)
    return {row[2] for row in back if row[2] is not None}
