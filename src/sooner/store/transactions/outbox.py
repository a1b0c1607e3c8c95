"""Keeping jobs in step with a caller's transaction that is on another database.

Two databases cannot commit as one. So the jobs are stored just before the caller's commit, blocked
on its `confirmation`, and are confirmed just after it. If the caller dies in between, nobody knows
whether it committed. The jobs then neither run nor vanish: they fail, for a person to decide.

Several transactions may store one job, under the same `id`. Its `pending` counts them. The first to
commit confirms the job, and it is withdrawn only if all of them roll back.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

from sooner.core.attempts import Failure
from sooner.errors import StoreError
from sooner.store.engines.database import Database, Session, despite_deadlocks
from sooner.store.jobs import dependencies
from sooner.store.jobs.deletion import delete_unneeded
from sooner.store.jobs.locking import BATCH, Keys, locked
from sooner.store.vacuum.bookmarks import BLOCKED

log = logging.getLogger("sooner")

CONFIRM_SECONDS = 120.0  # this allows for a confirmation that waits a minute for a busy store

_NEVER_CONFIRMED = Failure(
    "Unconfirmed",
    "its caller was committing a transaction on another database, and never said whether that"
    " succeeded. If the transaction's data is there, retry the job; if not, delete it.",
).to_json()
_WITHDRAWN = Failure("Cancelled", "its caller's transaction was rolled back").to_json()

_UNCONFIRMED = """
    SELECT seq, fold_key, lock_key FROM sooner.job
    WHERE id {in :ids TEXT} AND blocked_by = 'confirmation' AND {filter state = 'blocked'}
    ORDER BY {sorted seq}
"""
_OVERDUE = f"""
    SELECT seq FROM {BLOCKED.live("'confirmation'")}
        AND enqueued_at < {{now}} - :seconds
    LIMIT :batch
"""
# A withdrawn job may have to stay for the sake of its dependents. If it kept its id, a repeat of
# the transaction would take it for its own job, which would then never run.
_FREE_IDS = """
    UPDATE sooner.job SET id = id || '-withdrawn-' || seq
    WHERE seq {in :seqs BIGINT} AND {filter state = 'cancelled'}
"""

Enqueue = Callable[["Outbox"], None]  # it passes the outbox to the store's `enqueue`


class Outbox:
    """The unconfirmed jobs of one commit. Async callers give a `run` that uses a thread."""

    def __init__(self, run: Callable[[Callable[[], None]], None] = lambda call: call()) -> None:
        self._run = run
        # For each database, how many times this transaction has enqueued each job id.
        self.stored: defaultdict[Database, Counter[str]] = defaultdict(Counter)

    def commit(
        self, enqueues: Iterable[Enqueue], commit: Callable[[], None], rollback: Callable[[], None]
    ) -> None:
        """Store the jobs as blocked, call `commit`, then unblock them; on failure, withdraw them.

        `rollback` must raise if the connection is lost, as the commit's outcome is then unknown.
        """
        try:
            self.store(enqueues)
        except BaseException:
            with suppress(Exception):
                rollback()
            self.withdraw()
            raise
        try:
            commit()
        except Exception:
            # If `rollback` raises, the commit may have succeeded, so the jobs are not withdrawn.
            with suppress(Exception):
                rollback()
                self.withdraw()
            raise
        self.confirm()

    def store(self, enqueues: Iterable[Enqueue]) -> None:
        for enqueue in enqueues:
            self._run(partial(enqueue, self))

    def confirm(self) -> None:
        self._settle(_confirm, "confirm the jobs of a transaction that has committed")

    def withdraw(self) -> None:
        self._settle(_withdraw, "withdraw the jobs of a transaction that was rolled back")

    def _settle(self, change: Callable[[Session, Counter[str]], None], purpose: str) -> None:
        """Apply `change` to the stored jobs. Only log errors: the user's transaction is over."""

        def settle(db: Database, ids: Counter[str]) -> None:
            try:
                with db.session() as session:
                    change(session, ids)
            except StoreError as error:
                named = ", ".join([*ids][:20])
                log.error("cannot %s, so they will fail: %s: %s", purpose, named, error)

        while self.stored:
            self._run(partial(settle, *self.stored.popitem()))


def fail_unconfirmed(session: Session) -> int:
    """Fail a batch of jobs whose enqueuer did not report its commit in time, and count them."""
    seqs = session.column(_OVERDUE, seconds=CONFIRM_SECONDS, batch=BATCH)
    return dependencies.end_waiting(
        session, seqs, "failed", lambda job: _NEVER_CONFIRMED if job.is_unconfirmed else None
    )


def _confirm(session: Session, ids: Counter[str]) -> None:
    rows = session.query(_UNCONFIRMED, ids=list(ids))
    despite_deadlocks(lambda _: dependencies.admit_stored(session, rows))


def _withdraw(session: Session, ids: Counter[str]) -> None:
    rows = session.query(_UNCONFIRMED, ids=list(ids))
    seqs, keys = [row[0] for row in rows], Keys.of(row[1:] for row in rows)
    with session.transaction(*keys.names):
        with locked(session, seqs, Keys(keys.folds)) as jobs:
            ours = [job for job in map(jobs.get, seqs) if job and job.is_unconfirmed]
            for job in ours:
                job.pending -= ids[job.id]
                if not job.pending:
                    job.end("cancelled", _WITHDRAWN)
        seqs = [job.seq for job in ours]
        delete_unneeded(session, seqs, ["cancelled"])
        session.query(_FREE_IDS, seqs=seqs)
    if linked := dependencies.ended_among(ours):  # tell their dependents before deleting them
        dependencies.propagate(session, linked)
        delete_unneeded(session, seqs, ["cancelled"])
