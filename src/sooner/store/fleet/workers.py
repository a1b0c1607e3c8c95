"""The register of workers: what each serves, its limits, and its row's lease."""

import secrets
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from sooner.core.attempts import Key
from sooner.core.limits import LimitRule
from sooner.core.records import BatchRule, Hold, WorkerRecord, WorkerSpec
from sooner.store.engines.database import Row, StorePart
from sooner.store.vacuum.bookmarks import RUNNING

_REGISTER = """
    INSERT INTO sooner.worker_session (
        id, system, name, queues, tasks, slots, reserve, policy, limits, code, batches,
        avoids, schedules, started_at, seen_at, lease_until
    ) VALUES (
        :id, :system, :name, :queues, :tasks, :slots, :reserve, :policy, :limits, :code, :batches,
        :avoids, :schedules, coalesce(:started_at, {now}), {now}, {now} + :lease
    )
    ON CONFLICT (id) DO UPDATE
    SET queues = excluded.queues, tasks = excluded.tasks, slots = excluded.slots,
        seen_at = excluded.seen_at, lease_until = excluded.lease_until
"""
_RENEW = """
    UPDATE sooner.worker_session
    SET seen_at = {now},
        lease_until = {now} + coalesce(CAST(:lease AS FLOAT), lease_until - seen_at)
    WHERE {current worker_session} AND id = :id AND {unsynced}
    RETURNING seen_at
"""
_NOTE_HOLDS = """
    INSERT INTO sooner.hold (reason, scope, name, since, until, worker)
    SELECT span.*, :id
    FROM {rows reason TEXT, scope TEXT, name TEXT, since FLOAT, until FLOAT} AS span
    WHERE {unsynced}
    ON CONFLICT (worker, reason, scope, name, since) DO UPDATE SET until = excluded.until
"""
_EXISTS = "SELECT 1 FROM sooner.worker_session WHERE id = :id"
_MARK_STOPPING = """
    UPDATE sooner.worker_session SET stopping_at = {now} WHERE {current worker_session} AND id = :id
"""
_HELD = f"SELECT seq, token, cancelling FROM sooner.job WHERE {RUNNING} AND worker = :id"
_ALIKE = """
    SELECT count(*) FROM sooner.worker_session
    WHERE lease_until > {now} AND stopping_at IS NULL AND (coalesce(queues, ''), code) = (
        SELECT coalesce(queues, ''), code FROM sooner.worker_session WHERE id = :id
    )
"""
_LIVE = """
    SELECT id, name, queues, tasks, slots, reserve, policy, limits, code, batches, avoids,
        started_at, seen_at, stopping_at
    FROM sooner.worker_session WHERE lease_until > {now} ORDER BY started_at
"""
# This looks one second further back, as a worker's stop is dated a little before it commits.
_DEPLOYED = """
    SELECT queues, tasks FROM sooner.worker_session
    WHERE lease_until + 1 > :since AND system IS NULL
    GROUP BY queues, tasks, limits HAVING min(started_at) > :since OR max(lease_until) <= :now
"""
_RUNNING = f"""
    SELECT worker, count(DISTINCT coalesce(batch, seq)) FROM sooner.job WHERE {RUNNING}
    GROUP BY worker
"""
# Only Python workers have `code`. The newest live worker's limits come last, and so win.
_DECLARED_LIMITS = """
    SELECT tasks, limits FROM sooner.worker_session WHERE code <> '' GROUP BY tasks, limits
    ORDER BY max(lease_until) > {now}, max(started_at)
"""

Names = tuple[str, ...] | None  # of queues or of tasks; None stands for all

decode_limits = msgspec.json.Decoder(dict[str, tuple[LimitRule, ...]] | None).decode


class ExternalWorker(NamedTuple):
    """A worker of another queue, such as Celery. It runs jobs before it can reach the store."""

    system: str
    id: int
    started_at: float


def new_id() -> int:
    """Return a random worker id. A serial id could be reused after a deletion or a restore."""
    return 1 + secrets.randbits(52)


class Workers(StorePart):
    def register(
        self, spec: WorkerSpec, lease: float, external: ExternalWorker | None = None
    ) -> int:
        """Add a worker and return its id. Update the row of a known `external` (Celery) worker."""
        system, worker, started_at = external or (None, new_id(), None)
        limits = msgspec.json.encode(spec.limits, order="sorted").decode()
        fields = msgspec.structs.asdict(spec) | {"limits": limits, "lease": lease}
        fields["batches"] = msgspec.json.encode(spec.batches).decode()
        self._db.query(_REGISTER, **fields, id=worker, system=system, started_at=started_at)
        return worker

    def limits(self) -> dict[str, tuple[LimitRule, ...]]:
        """Return each task's limits as its newest Python worker declared them; live workers win."""
        known: dict[str, tuple[LimitRule, ...]] = {}
        for tasks, limits in self._db.query(_DECLARED_LIMITS):
            known |= dict.fromkeys(_names(tasks) or (), ())
            known |= decode_limits(limits) or {}
        return {task: rules for task, rules in known.items() if rules}

    def deployed(self, since: float, now: float) -> list[tuple[Names, Names]]:
        """Return (queues, tasks) of each worker version that appeared or vanished after `since`.

        Workers are of one version if they have the same queues, tasks and limits.
        """
        rows = self._db.query(_DEPLOYED, since=since, now=now)
        return [(_names(queues), _names(tasks)) for queues, tasks in rows]

    def renew(self, worker: int, lease: float | None, holds: Sequence[Hold] = ()) -> float | None:
        """Extend the lease on all of a worker's jobs, or end it with 0. None keeps its length.

        Return the database's time, or None if the worker's row was deleted after a long absence.
        """
        with self._db.session() as session, session.group(durable=False):
            if holds:
                session.query(_NOTE_HOLDS, id=worker, rows=list(holds))
            now: float | None = session.value(_RENEW, id=worker, lease=lease)
            return now

    def alike(self, worker: int) -> int:
        """Count the live workers that have this one's queues and code, itself included."""
        return int(self._db.value(_ALIKE, id=worker))

    def exists(self, worker: int) -> bool:
        return bool(self._db.query(_EXISTS, id=worker))

    def mark_stopping(self, worker: int) -> None:
        """Record that a worker is shutting down and takes no more jobs, for operators to see."""
        self._db.query(_MARK_STOPPING, id=worker)

    def held(self, worker: int) -> dict[Key, bool]:
        """Return a worker's running jobs, and for each whether it has been cancelled."""
        rows = self._db.query(_HELD, id=worker)
        return {(seq, token): bool(cancelling) for seq, token, cancelling in rows}

    def live(self) -> list[WorkerRecord]:
        rows, running = self._db.query(_LIVE), self._db.mapping(_RUNNING)
        return [_record(row, running.get(row[0], 0)) for row in rows]


def _names(text: str | None) -> Names:
    return None if text is None else tuple(msgspec.json.decode(text))


def _record(row: Row, running: int) -> WorkerRecord:
    id_, name, queues, tasks, slots, reserve, policy, limits, code, batches, avoids = row[:-3]
    started, seen, stopping = row[-3:]
    spec = WorkerSpec(
        *(name, _names(queues), _names(tasks), slots, reserve, policy),
        limits=decode_limits(limits) or {},
        code=code,
        batches=msgspec.json.decode(batches, type=dict[str, BatchRule]),
        avoids=_names(avoids) or (),
    )
    return WorkerRecord(id_, spec, started, seen, running, stopping)
