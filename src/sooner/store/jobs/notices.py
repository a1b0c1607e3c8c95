"""Keeping a notice of each job that has failed or expired, until `on_failure` hooks have run.

A notice is written in the transaction that ends its job, and is a copy, so that retrying or
deleting the job loses nothing. A worker turns it into one for each of its hooks, and deletes each
of those once its hook has returned.
"""

from collections.abc import Collection

from msgspec import Struct

from sooner.core.records import State
from sooner.store.engines.database import Session, StorePart

KEEP_SECONDS = 7 * 86400.0  # with no worker to take them, notices last this long
ADDRESSED = 200  # one transaction copies at most this many new notices, as each may be 40 KB

_DETAILS = "job, task, queue, tenant, state, attempts, folded_into, error, meta"
_RECORD = f"""
    INSERT INTO sooner.failure_notice (hook, due_at, failed_at, {_DETAILS})
    SELECT '', {{now}}, {{now}}, id, task, queue, tenant, state, attempt,
        (SELECT id FROM sooner.job AS ran WHERE ran.seq = job.folded_into), error, meta
    FROM sooner.job WHERE seq {{in :seqs BIGINT}} AND external IS NULL AND EXISTS (
        SELECT 1 FROM sooner.mark WHERE name = 'on_failure' AND at > {{now}} - CAST(:keep AS FLOAT)
    )
"""
# A coalesced run counts once: its duplicates are left out, as they are when it succeeds.
_COUNT = """
    INSERT INTO sooner.counter
    SELECT task, 'failed', count(*), {now} FROM sooner.job
    WHERE seq {in :seqs BIGINT} AND {filter folded_into IS NULL}
    GROUP BY task ORDER BY task
    ON CONFLICT (task, name) DO UPDATE SET value = counter.value + excluded.value
"""
_LISTEN = """
    INSERT INTO sooner.mark (name, at) VALUES ('on_failure', {now})
    ON CONFLICT (name) DO UPDATE SET at = excluded.at
"""
_DUE = """
    SELECT id FROM sooner.failure_notice
    WHERE hook = :hook AND due_at <= {now}
        AND (task {in :tasks TEXT} OR due_at <= {now} - CAST(:patience AS FLOAT))
    ORDER BY due_at LIMIT :limit
"""
_TAKE_NEW = f"""
    DELETE FROM sooner.failure_notice WHERE id {{in {_DUE} {{skip locked}}}}
    RETURNING failed_at, {_DETAILS}
"""
_ADDRESS = f"""
    INSERT INTO sooner.failure_notice (hook, due_at, failed_at, {_DETAILS})
    SELECT hook, failed_at, failed_at, {_DETAILS} FROM {{rows
        hook TEXT, failed_at FLOAT, job TEXT, task TEXT, queue TEXT, tenant TEXT, state TEXT,
        attempts INTEGER, folded_into TEXT, error TEXT, meta TEXT
    }} AS notice
"""
# The lease grows with each try, so that a hook which kills its worker is tried ever more rarely.
_CLAIM = f"""
    UPDATE sooner.failure_notice
    SET tries = tries + 1, due_at = {{now}} + CAST(:lease AS FLOAT) + tries * tries
    WHERE id {{in {_DUE} {{skip locked}}}}
    RETURNING id, tries, hook, {_DETAILS}
"""
_POSTPONE = """
    UPDATE sooner.failure_notice SET due_at = {now} + later.seconds
    FROM {rows id BIGINT, tries INTEGER, seconds FLOAT} AS later
    WHERE failure_notice.id {is later.id} AND failure_notice.tries = later.tries
"""
# The id alone is not enough to name a notice, since SQLite reuses the id of a deleted row.
_DELETE = """
    DELETE FROM sooner.failure_notice WHERE id {in
        SELECT notice.id FROM {rows id BIGINT, hook TEXT, job TEXT, attempts INTEGER} AS heard
        JOIN sooner.failure_notice AS notice ON notice.id {is heard.id}
        WHERE notice.hook = heard.hook AND notice.job = heard.job
            AND notice.attempts = heard.attempts
    }
"""
_DROP_OLD = """
    DELETE FROM sooner.failure_notice WHERE id {in
        SELECT id FROM sooner.failure_notice WHERE failed_at < {now} - CAST(:keep AS FLOAT)
        LIMIT :batch {skip locked}
    }
    RETURNING 1
"""


class Notice(Struct, frozen=True):
    id: int
    tries: int
    hook: str
    job: str
    task: str
    queue: str
    tenant: str
    state: State
    attempts: int
    folded_into: str | None
    error: str | None
    meta: str | None


class Notices(StorePart):
    def listen(self) -> None:
        """Record that an `on_failure` hook exists. Until then, failures are not saved for hooks."""
        self._db.query(_LISTEN)

    def claim(
        self, room: dict[str, int], tasks: Collection[str], lease: float, patience: float
    ) -> list[Notice]:
        """Lease up to `room[hook]` records of failed jobs (notices) for each `on_failure` hook.

        If a notice's task is not in `tasks`, take it only after `patience` seconds, so that a
        worker which knows the task has the first chance.
        """
        due = {"tasks": list(tasks), "patience": patience}
        with self._db.session() as session:
            # Reading first keeps an idle worker from taking SQLite's write lock.
            if session.query(_DUE, hook="", limit=1, **due):
                with session.transaction():
                    new = session.query(_TAKE_NEW, hook="", limit=ADDRESSED, **due)
                    session.query(_ADDRESS, rows=[(hook, *row) for row in new for hook in room])
            return [
                Notice(*row)
                for hook, limit in room.items()
                if limit > 0 and session.query(_DUE, hook=hook, limit=1, **due)
                for row in session.query(_CLAIM, hook=hook, limit=limit, lease=lease, **due)
            ]

    def postpone(self, delays: dict[Notice, float]) -> None:
        self._db.query(_POSTPONE, rows=[(n.id, n.tries, delay) for n, delay in delays.items()])

    def delete(self, heard: Collection[Notice]) -> None:
        self._db.query(_DELETE, rows=[(n.id, n.hook, n.job, n.attempts) for n in heard])


def record(session: Session, seqs: list[int]) -> None:
    """Count these failed jobs, and copy them for any `on_failure` hooks. Needs a transaction."""
    session.query(_RECORD, seqs=seqs, keep=KEEP_SECONDS)
    session.query(_COUNT, seqs=seqs)


def drop_old(session: Session, batch: int) -> int:
    return len(session.query(_DROP_OLD, keep=KEEP_SECONDS, batch=batch))
