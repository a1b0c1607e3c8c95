"""What an operator does: cancel, retry, delete, pause and resume."""

from collections.abc import Callable

from sooner.store import dependencies, folding
from sooner.store.engines.database import Database, Session
from sooner.store.pruning import delete_unneeded
from sooner.store.queries.jobs import where
from sooner.store.records import STATES, Failure, Scope, Selection

BATCH = 1000  # jobs to a transaction, so that workers get the lock in between

_CANCELLED = Failure("Cancelled", "a caller withdrew it as it waited")

_SELECT = "SELECT seq, enqueued_at FROM sooner.job WHERE "
# Another queue would not obey a cancel or a retry of the jobs that it only records here.
_OURS = " AND external IS NULL"
_RECHECK = "SELECT seq, enqueued_at, state FROM sooner.job WHERE seq {in :seqs BIGINT}"
# With their survivors, so that a run starts either before a cancel or after it.
_LOCK = """
    SELECT seq FROM sooner.job WHERE seq {in
        SELECT seq FROM sooner.job WHERE seq {in :seqs BIGINT}
        UNION SELECT folded_into FROM sooner.job WHERE seq {in :seqs BIGINT}
    }
    ORDER BY seq {for update}
"""
_STOP_RUNNING = """
    UPDATE sooner.job SET cancelling = TRUE, linked = TRUE
    WHERE seq {in :seqs BIGINT} AND finished_at IS NULL
    RETURNING seq
"""
_RETRYABLE = "seq {in :seqs BIGINT} AND state IN ('failed', 'expired', 'cancelled')"
_KEEP_LAST_ATTEMPT = f"""
    INSERT INTO sooner.attempt
        (job, number, ready_at, started_at, finished_at, worker, ending, error)
    SELECT seq, attempt, ready_at, started_at, finished_at, worker, state, error
    FROM sooner.job WHERE {_RETRYABLE} AND started_at IS NOT NULL
"""
_REVIVE = f"""
    UPDATE sooner.job
    SET state = 'blocked', unmet = -1, ready_at = {{now}}, failures = 0, crashes = 0,
        cancelling = FALSE, started_at = NULL, finished_at = NULL, expires_at = NULL,
        token = NULL, worker = NULL, lease_until = NULL, folded_into = NULL, error = NULL,
        due_at = CASE WHEN due_at > {{now}} THEN {{now}} ELSE due_at END
    WHERE {_RETRYABLE}
    RETURNING seq
"""
_UNFINISHED = "SELECT 1 FROM sooner.job WHERE seq {in :seqs BIGINT} AND finished_at IS NULL"
_PAUSE = """
    INSERT INTO sooner.hold (reason, scope, name, worker, since)
    VALUES ('paused', :scope, :name, 0, {now})
    ON CONFLICT DO NOTHING RETURNING 1
"""
_RESUME = """
    UPDATE sooner.hold SET until = {now} WHERE scope = :scope AND name = :name AND until IS NULL
    RETURNING 1
"""


class Control:
    """Each method returns how many jobs it changed, or whether it changed anything."""

    def __init__(self, db: Database) -> None:
        self._db = db

    def cancel(self, selection: Selection) -> int:
        """Cancel unfinished jobs. One that is running ends as cancelled once it has stopped."""
        return self._in_batches(selection, _cancel, only=_OURS, newest_first=True)

    def retry(self, selection: Selection) -> int:
        """Give failed, expired and cancelled jobs a fresh start, with all their retries."""
        return self._in_batches(selection, _retry, only=_OURS, newest_first=False)

    def delete(self, selection: Selection) -> int:
        """Delete finished jobs, except those that a dependent still needs."""
        return self._in_batches(selection, delete_unneeded, newest_first=True)

    def pause(self, scope: Scope, name: str) -> bool:
        return self._switch(_PAUSE, scope, name)

    def resume(self, scope: Scope, name: str) -> bool:
        return self._switch(_RESUME, scope, name)

    def paused(self) -> set[tuple[Scope, str]]:
        with self._db.session() as session:
            return set(session.query("SELECT scope, name FROM sooner.hold WHERE until IS NULL"))

    def _switch(self, sql: str, scope: Scope, name: str) -> bool:
        with self._db.session() as session:
            session.notification.look = True
            return bool(session.query(sql, scope=scope, name=name))

    def _in_batches(
        self,
        selection: Selection,
        change: Callable[[Session, list[int]], int],
        *,
        only: str = "",
        newest_first: bool,
    ) -> int:
        """A parent is older than its children, and a survivor than the jobs folded into it."""
        condition, parameters = where(selection)
        with self._db.session() as session:
            selected = session.mapping(_SELECT + condition + only, **parameters)
        seqs = sorted(selected, reverse=newest_first)
        changed = 0
        for start in range(0, len(seqs), BATCH):
            with self._db.transaction() as session:
                # By now a job may have moved on, and SQLite may have given a pruned one's seq away.
                still = [
                    seq
                    for seq, at, state in session.query(_RECHECK, seqs=seqs[start : start + BATCH])
                    if at == selected[seq] and state in (selection.states or STATES)
                ]
                changed += change(session, still)
        return changed


def _cancel(session: Session, seqs: list[int]) -> int:
    # In one pass and in order, as outcomes do. Two passes could deadlock with a worker.
    session.query(_LOCK, seqs=seqs)
    folding.unfold(session, seqs)  # other callers still want their run
    ended = dependencies.end_waiting(session, dict.fromkeys(seqs, _CANCELLED), "cancelled")
    stopping = session.query(_STOP_RUNNING, seqs=seqs)
    session.notification.look = bool(stopping)
    return ended + len(stopping)


def _retry(session: Session, seqs: list[int]) -> int:
    # Only what is finished now: a job that fails as we go has no place in the second statement.
    seqs = session.column(f"SELECT seq FROM sooner.job WHERE {_RETRYABLE}", seqs=seqs)
    session.query(_KEEP_LAST_ATTEMPT, seqs=seqs)
    revived = session.column(_REVIVE, seqs=seqs)
    dependencies.admit(session, revived)
    return len(session.query(_UNFINISHED, seqs=revived))  # a failed parent ends them again
