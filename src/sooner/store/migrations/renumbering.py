"""Before migration 2: work out the hash that replaces each serial kind id of version 1."""

import msgspec

from sooner.core.kinds import Kind
from sooner.store.engines.database import Session
from sooner.store.engines.notation import chunks
from sooner.store.jobs.kinds import kind_id

_CREATE = """
    CREATE TABLE sooner.renumbered (old BIGINT, own TEXT, id BIGINT, label TEXT, runs BIGINT)
"""
# In version 1, a job could have a label of its own that was not its kind's.
_KINDS = """
    SELECT id, own, queue, priority, task, coalesce(own, label), size_bin, history
    FROM sooner.kind JOIN (
        SELECT id AS old, CAST(NULL AS TEXT) AS own FROM sooner.kind
        UNION SELECT kind, label FROM sooner.job WHERE label IS NOT NULL
    ) AS used ON old = id
"""
_INSERT = """
    INSERT INTO sooner.renumbered
    SELECT * FROM {rows old BIGINT, own TEXT, id BIGINT, label TEXT, runs BIGINT} AS new
"""


def renumber_kinds(session: Session) -> None:
    rows = []
    for old, own, *names, history in session.query(_KINDS):
        kind = Kind(*names)
        runs = msgspec.json.decode(history)["runs"] if history else 0
        rows.append((old, own, kind_id(kind), kind.label, runs))
    session.query(_CREATE)
    for part in chunks(len(row[3]) for row in rows):
        session.query(_INSERT, rows=rows[part])
