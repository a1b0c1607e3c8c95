"""The register of kinds, and what has been learned about each."""

import time
from collections.abc import Collection, Iterable, Mapping

import msgspec
from msgspec import Struct

from sooner.scheduling.estimator import Estimator, History
from sooner.scheduling.kind import Kind
from sooner.store.engines.database import Database, Row, Session

MAX_KINDS = 10_000
REMEMBER_SECONDS = 3600.0  # how long a process trusts an id; far less than FORGET_SECONDS
FORGET_SECONDS = 86400.0

_ROWS = "{rows queue TEXT, priority INTEGER, task TEXT, label TEXT, size_bin INTEGER}"
_COLUMNS = "id, queue, priority, task, label, size_bin"

_TOUCH = f"""
    UPDATE sooner.kind SET used_at = {{now}}
    WHERE (queue, priority, task, label, size_bin) IN (SELECT * FROM {_ROWS} AS wanted)
    RETURNING {_COLUMNS}
"""
_ADD = f"""
    INSERT INTO sooner.kind (queue, priority, task, label, size_bin, used_at)
    SELECT wanted.*, {{now}} FROM {_ROWS} AS wanted WHERE TRUE
    ON CONFLICT (queue, priority, task, label, size_bin) DO UPDATE SET used_at = excluded.used_at
    RETURNING {_COLUMNS}
"""
_TEACH = """
    UPDATE sooner.kind SET history = taught.history, taught_at = {now}
    FROM {rows id BIGINT, history TEXT} AS taught
    WHERE kind.id {is taught.id}
"""
# The last id stays, or SQLite would give it out again.
_FORGET = """
    DELETE FROM sooner.kind
    WHERE id {in
        SELECT id FROM sooner.kind WHERE used_at < {now} - :idle
        EXCEPT SELECT max(id) FROM sooner.kind
        EXCEPT SELECT kind FROM sooner.job
    }
"""

_history = msgspec.json.Decoder(History)


class KindRecord(Struct):
    id: int
    kind: Kind
    history: History | None


class Kinds:
    def __init__(self, db: Database) -> None:
        self._db = db
        self._ids: dict[Kind, int] = {}
        self._unlabelled: set[Kind] = set()
        self._trusted_until = 0.0

    def ids(self, kinds: set[Kind]) -> tuple[Mapping[Kind, int], Collection[Kind]]:
        """Return each kind's id, and the kinds that share their task's unlabelled one.

        Labels come from users, so past MAX_KINDS a new label gets no kind of its own.
        """
        if time.time() > self._trusted_until or len(self._ids) > 4 * MAX_KINDS:
            self._ids, self._unlabelled = {}, set()
            self._trusted_until = time.time() + REMEMBER_SECONDS
        ids, unlabelled = self._ids, self._unlabelled
        if missing := [kind for kind in kinds if kind not in ids]:
            with self._db.transaction() as session:
                found = _by_kind(session.query(_TOUCH, rows=missing))
                new = sorted(kind for kind in missing if kind not in found)
                room = max(0, MAX_KINDS - session.value("SELECT count(*) FROM sooner.kind"))
                shared = {kind: kind._replace(label="") for kind in new[room:] if kind.label}
                found |= _by_kind(session.query(_ADD, rows={shared.get(k, k) for k in new}))
            unlabelled.update(shared)
            ids.update(found | {kind: found[plain] for kind, plain in shared.items()})
        return ids, unlabelled

    def read(self, *, after_id: int = 0, taught_since: float | None = None) -> list[KindRecord]:
        """Kinds are added under the lock, so none appears below an id that has been read."""
        taught = "" if taught_since is None else "AND taught_at >= :since"
        with self._db.session() as session:
            rows = session.query(
                f"SELECT {_COLUMNS}, history FROM sooner.kind WHERE id > :id {taught} ORDER BY id",
                id=after_id,
                since=taught_since,
            )
        return [
            KindRecord(row[0], Kind(*row[1:6]), _history.decode(row[6]) if row[6] else None)
            for row in rows
        ]

    def teach(self, lessons: Mapping[int, History]) -> None:
        """Append what one worker has learned to the histories that all share."""
        with self._db.transaction() as session:
            rows = session.query(
                "SELECT id, history FROM sooner.kind WHERE id {in :ids BIGINT}", ids=list(lessons)
            )
            merged = [
                (id_, _history.decode(old).followed_by(lessons[id_]) if old else lessons[id_])
                for id_, old in rows
            ]
            session.query(
                _TEACH, rows=[(id_, msgspec.json.encode(new).decode()) for id_, new in merged]
            )


def estimator_of(records: Iterable[KindRecord]) -> Estimator:
    """Return an estimator that knows what a worker that started now would."""
    estimator = Estimator()
    for record in records:
        if record.history:
            estimator.adopt(record.kind, record.history)
    return estimator


def forget_unused(session: Session) -> None:
    """Make room for new kinds, once room is short, by dropping those that nothing uses."""
    [(count, idlest)] = session.query("SELECT count(*), min(used_at) FROM sooner.kind")
    if count > MAX_KINDS // 2 and idlest < session.now() - FORGET_SECONDS:
        with session.transaction():
            session.query(_FORGET, idle=FORGET_SECONDS)


def _by_kind(rows: list[Row]) -> dict[Kind, int]:
    return {Kind(*row[1:]): row[0] for row in rows}
