"""Writing made-up history straight into a store, for the measures that need a large one."""

from sooner.core.kinds import Kind
from sooner.store.engines.database import Row, Session
from sooner.store.jobs import kinds

_INSERT = f"""
    INSERT INTO sooner.job (
        id, state, enqueued_at, ready_at, started_at, finished_at, worker, attempt, error, payload,
        kind, {kinds.COLUMNS}
    )
    SELECT id, state, ready, ready, start, done, worker, attempt, error, payload, kind,
        {kinds.COLUMNS}
    FROM {{rows
        id TEXT, state TEXT, ready FLOAT, start FLOAT, done FLOAT, worker BIGINT, attempt INTEGER,
        error TEXT, payload TEXT, kind BIGINT, {kinds.TYPED_COLUMNS}
    }} AS new
"""


def insert_jobs(session: Session, rows: list[Row]) -> None:
    """A row is id, kind, state, ready, start, end, worker, attempt, error and payload."""
    session.query(_INSERT, rows=[_stored(*row) for row in rows])


def _stored(id_: str, kind: Kind, *rest: object) -> Row:
    return id_, *rest, kinds.kind_id(kind), *kind
