"""The run-time histories that all workers share."""

import heapq
from collections import defaultdict
from collections.abc import Mapping

import msgspec

from sooner.core.kinds import Kind
from sooner.scheduling.history import History
from sooner.store.engines.database import Row, Session, StorePart
from sooner.store.fleet import counters
from sooner.store.jobs import kinds
from sooner.store.jobs.kinds import kind_id

MAX_HISTORIES = 20_000  # past this, those that have gone longest without a run are dropped
MAX_SAVED = 500  # the most kinds in one save; those that took the least time are left out

# This statement creates the missing rows and locks the others, in the order given.
_LOCK = f"""
    INSERT INTO sooner.estimate
    SELECT new.*, '', {{now}} FROM {{rows kind BIGINT, {kinds.TYPED_COLUMNS}}} AS new WHERE TRUE
    ON CONFLICT (kind) DO UPDATE SET saved_at = excluded.saved_at
    RETURNING kind, history
"""
_SAVE = """
    UPDATE sooner.estimate SET history = saved.history
    FROM {rows kind BIGINT, history TEXT} AS saved WHERE estimate.kind {is saved.kind}
"""
_LOAD = f"SELECT {kinds.COLUMNS}, history FROM sooner.estimate WHERE saved_at >= :since"
_LOAD_LATEST = f"""
    SELECT {kinds.COLUMNS}, history FROM sooner.estimate WHERE tenant = ''
    UNION ALL SELECT * FROM (
        SELECT {kinds.COLUMNS}, history FROM sooner.estimate WHERE tenant <> ''
        ORDER BY saved_at DESC LIMIT :tenants
    ) AS newest
"""
_TOTALS = "SELECT task, value FROM sooner.counter WHERE name = :name"
_DROP_OLDEST = """
    DELETE FROM sooner.estimate WHERE kind {in
        SELECT kind FROM sooner.estimate
        WHERE saved_at < (
            SELECT saved_at FROM sooner.estimate ORDER BY saved_at DESC LIMIT 1 OFFSET :keep - 1
        )
        LIMIT :batch {skip locked}
    }
    RETURNING 1
"""

_history = msgspec.json.Decoder(History)


class Estimates(StorePart):
    def load(self, since: float = 0.0) -> dict[Kind, History]:
        """Return the records of job run times that workers have saved since this time."""
        return _histories(self._db.query(_LOAD, since=since))

    def load_latest(self, tenants: int) -> dict[Kind, History]:
        """Return all run-time histories with no tenant, and the newest `tenants` of the others."""
        return _histories(self._db.query(_LOAD_LATEST, tenants=tenants))

    def save(
        self, samples: Mapping[Kind, History], counts: Mapping[tuple[str, str], float] | None = None
    ) -> None:
        """Append run times to the stored histories. Add them and `counts` to the tasks' totals."""
        kept = heapq.nlargest(MAX_SAVED, samples, key=lambda kind: samples[kind].seconds)
        by_id = {kind_id(kind): kind for kind in kept}
        totals = defaultdict(float, counts or {})
        for kind, history in samples.items():
            totals[kind.task, "succeeded"] += history.runs
        with self._db.session() as session, session.transaction():
            rows = []
            for id_, old in session.query(_LOCK, rows=[(n, *by_id[n]) for n in sorted(by_id)]):
                new = samples[by_id[id_]]
                whole = _history.decode(old).followed_by(new) if old else new
                rows.append((id_, msgspec.json.encode(whole).decode()))
            session.query(_SAVE, rows=rows)
            counters.add(session, totals)

    def totals(self, name: str) -> dict[str, float]:
        """Return one counter, such as `succeeded`, for each task."""
        return dict(self._db.query(_TOTALS, name=name))


def _histories(rows: list[Row]) -> dict[Kind, History]:
    return {Kind._make(row[:-1]): _history.decode(row[-1]) for row in rows}


def drop_oldest(session: Session, batch: int) -> int:
    return len(session.query(_DROP_OLDEST, keep=MAX_HISTORIES, batch=batch))
