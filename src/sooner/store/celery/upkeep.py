"""Ends the recorded jobs whose ends no Celery process will report, and prunes old ones.

These ends are only presumed. If a process reports the real end after all, it replaces them.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from sooner.core.attempts import EXPIRED
from sooner.core.records import Retention
from sooner.store.celery.events import CELERY, UNSEEN
from sooner.store.celery.traffic import heads, recent_runs
from sooner.store.engines.database import Database
from sooner.store.jobs import kinds
from sooner.store.maintenance import pruning

BATCH = 1000
GRACE = 60.0  # An event that is this many seconds late is presumed never to come.
EXPIRY_GRACE = 2.0  # A task may have started just before it expired, so its start gets this long.
PASSED_OVER = 3600.0  # A message is presumed purged once one of its kind, this much newer, has run.

_END_UNSEEN_RUNS = f"""
    UPDATE sooner.job SET state = 'failed', error = :error, finished_at = started_at
    WHERE seq {{in
        SELECT seq FROM sooner.job
        WHERE state = 'running' AND started_at < {{now}} - :grace AND external = '{CELERY}' AND CASE
            WHEN worker = :worker THEN NOT id {{in :active TEXT}}
            ELSE coalesce((SELECT lease_until FROM sooner.worker_session WHERE id = job.worker), 0)
                < {{now}} - :grace
        END
        LIMIT {BATCH} {{skip locked}}
    }}
"""
_LINE = f"state = 'ready' AND tenant = '' AND kind = each.kind AND external = '{CELERY}'"
_END_UNSEEN_WAITS = f"""
    UPDATE sooner.job SET state = 'expired', error = :error, finished_at = ready_at
    WHERE seq {{in {{each kind BIGINT, until FLOAT |
        SELECT seq FROM sooner.job WHERE {_LINE} AND ready_at < each.until
        LIMIT {BATCH} {{skip locked}}
    }}}}
    RETURNING 1
"""
_EXPIRING = f"""
    SELECT seq FROM sooner.job
    WHERE expires_at <= :cutoff AND attempt = 0 AND folded_into IS NULL AND finished_at IS NULL
    LIMIT {BATCH}
"""
# The index on `expires_at` leaves out retries, so look among each kind's 100 oldest ready jobs.
_EXPIRING_RETRIES = f"""
    SELECT seq FROM sooner.job WHERE expires_at <= :cutoff AND seq {{in {{each kind BIGINT |
        SELECT seq FROM sooner.job WHERE {_LINE} ORDER BY ready_at LIMIT 100
    }}}}
"""
_EXPIRE = f"""
    UPDATE sooner.job SET state = 'expired', error = :error,
        finished_at = CASE WHEN expires_at > enqueued_at THEN expires_at ELSE enqueued_at END
    WHERE seq {{in
        SELECT seq FROM sooner.job
        WHERE seq {{in :seqs BIGINT}} AND external = '{CELERY}' AND expires_at <= :cutoff
            AND started_at IS NULL AND finished_at IS NULL
        {{skip locked}}
    }}
    RETURNING 1
"""


def expire(db: Database) -> bool:
    """End a batch of tasks that are past their `expires`, and say if there were any.

    RabbitMQ drops such a message itself, so no worker ever sees it.
    """
    with db.session() as session:
        cutoff = session.now() - EXPIRY_GRACE
        seqs = session.column(_EXPIRING, cutoff=cutoff)
        if lines := [(kinds.kind_id(kind),) for kind in heads(session)]:
            seqs += session.column(_EXPIRING_RETRIES, each=lines, cutoff=cutoff)
        return bool(seqs and session.query(_EXPIRE, seqs=seqs, cutoff=cutoff, error=EXPIRED))


def end_unseen_runs(db: Database, worker: int, active: list[str]) -> None:
    """Fail the running jobs of dead workers, and those of `worker` that are not in `active`."""
    db.query(_END_UNSEEN_RUNS, error=UNSEEN, grace=GRACE, worker=worker, active=active)


def end_unseen_waits(db: Database, longest: float) -> bool:
    """Expire a batch of waiting Celery tasks that seem lost, and say if there were any.

    A task seems lost after `longest` seconds, or once a much newer one like it has succeeded.
    """
    with db.session() as session:
        runs = reversed(recent_runs(session, "succeeded"))
        passed = {run.kind: run.ready_at - PASSED_OVER for run in runs if run.external}
        horizon = session.now() - longest
        lines = [
            (kinds.kind_id(kind), until)
            for kind, oldest in heads(session).items()
            if oldest < (until := max(horizon, passed.get(kind, horizon)))
        ]
        return bool(lines and session.query(_END_UNSEEN_WAITS, error=UNSEEN, each=lines))


def clean(db: Database, retention: Retention) -> Iterator[None]:
    """Expire stale Celery tasks and delete old ones, yielding to the caller between batches."""
    while expire(db) or end_unseen_waits(db, retention.seconds):
        yield
    # Sooner cannot retry a Celery task, so failed ones are kept no longer than successful ones.
    retention = replace(retention, failed_seconds=retention.seconds, failed_jobs=retention.jobs)
    yield from pruning.prune(db, retention, only=CELERY)
