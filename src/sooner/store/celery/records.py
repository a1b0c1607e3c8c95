"""Writes Celery's tasks to the store, as ordinary rows that every report can read.

Their `external` column keeps Sooner's own workers and commands away from them.
"""

from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import astuple

from sooner.core.records import FINAL_STATES
from sooner.store.celery.events import CELERY, TaskDelivery, TaskEvent, merged
from sooner.store.engines.database import Database, Session
from sooner.store.engines.notation import columns
from sooner.store.jobs import kinds
from sooner.support.grouping import grouped

_MESSAGE = f"""
    kind BIGINT, {kinds.TYPED_COLUMNS}, size FLOAT, predicted FLOAT, expires_at FLOAT, payload TEXT
"""
_MESSAGE_NAMES = [name for name, _ in columns(_MESSAGE)]
_DELIVERY = """
    ready_at FLOAT, started_at FLOAT, finished_at FLOAT, worker BIGINT, ending TEXT, error TEXT
"""
_JOB_ROWS = f"""{{rows
    id TEXT, state TEXT, attempt INTEGER, enqueued_at FLOAT, due_at FLOAT, {_DELIVERY}, {_MESSAGE}
}} AS new"""
_WRITTEN = [
    *("state", "attempt", "enqueued_at", "due_at"),
    *("ready_at", "started_at", "finished_at", "worker", "error"),
    *_MESSAGE_NAMES,
]

_EXISTING = "SELECT id FROM sooner.job WHERE id {in :ids TEXT}"
_INSERT = f"""
    INSERT INTO sooner.job (id, external, {", ".join(_WRITTEN)})
    SELECT id, '{CELERY}', {", ".join(_WRITTEN)} FROM {_JOB_ROWS} WHERE TRUE
    ON CONFLICT (id) DO NOTHING RETURNING id
"""
_LOCK = f"""
    SELECT id, seq, enqueued_at, due_at, ready_at, started_at, finished_at, worker,
        CASE WHEN finished_at IS NOT NULL THEN state END, error, {", ".join(_MESSAGE_NAMES)}
    FROM sooner.job WHERE id {{in :ids TEXT}} AND external = '{CELERY}' ORDER BY id {{for update}}
"""
_UPDATE = f"""
    UPDATE sooner.job SET cause = NULL, {", ".join(f"{name} = new.{name}" for name in _WRITTEN)}
    FROM {_JOB_ROWS} WHERE job.id {{is new.id}}
"""
_ATTEMPTS = """
    SELECT job, ready_at, started_at, finished_at, worker, ending, error
    FROM sooner.attempt WHERE job {in :seqs BIGINT} ORDER BY job, number
"""
_DELETE_ATTEMPTS = "DELETE FROM sooner.attempt WHERE job {in :seqs BIGINT}"
_INSERT_ATTEMPTS = f"""
    INSERT INTO sooner.attempt
        (job, number, ready_at, started_at, finished_at, worker, ending, error)
    SELECT seq, number, new.ready_at, new.started_at, new.finished_at, new.worker, ending, new.error
    FROM {{rows id TEXT, number INTEGER, {_DELIVERY}}} AS new
    JOIN sooner.job ON job.id {{is new.id}}
"""


class _Job(Struct):
    sent: tuple[float, float | None]  # When the job's first message was sent, and when it was due.
    deliveries: list[TaskDelivery]
    message: Sequence[object]  # The columns of `_MESSAGE`, as the job's latest message has them.

    @classmethod
    def of(cls, event: TaskEvent) -> "_Job":
        sent_at, ready_at = event.sent_at, event.delivery.ready_at
        kind = (kinds.kind_id(event.kind), *event.kind)
        message = (*kind, event.size, event.predicted, event.expires_at, event.payload)
        return cls((sent_at, ready_at if ready_at > sent_at else None), [], message)

    def with_events(self, events: Iterable[TaskEvent]) -> "_Job":
        for event in events:
            other = self.of(event)
            self.deliveries = merged(self.deliveries, event.delivery)
            if other.sent[0] < self.sent[0]:
                self.sent = other.sent
            if self.deliveries[-1] is event.delivery:
                self.message = other.message
        return self

    def row(self, now: float) -> tuple[object, ...]:
        last = self.deliveries[-1]
        state: str
        if last.ending:
            state = last.ending if last.ending in FINAL_STATES else "failed"
        elif last.started_at is not None:
            state = "running"
        else:
            state = "scheduled" if last.ready_at > max(now, self.sent[0]) else "ready"
        attempt = len(self.deliveries) - (last.started_at is None)
        return (state, attempt, *self.sent, *astuple(last), *self.message)


def record(db: Database, events: Iterable[TaskEvent]) -> None:
    """Merge events into their jobs. It is safe to repeat, and to run in many processes at once.

    New rows and old ones are written in separate transactions, each in an order that all
    processes share, so that they cannot deadlock.
    """
    in_order = sorted(events, key=lambda event: (event.sent_at, event.id))
    by_job = grouped(in_order, lambda event: event.id)
    with db.session() as session, session.group():
        existing = set(session.column(_EXISTING, ids=list(by_job)))
        new = {
            id_: _Job.of(own[0]).with_events(own)
            for id_, own in by_job.items()
            if id_ not in existing
        }
        with session.transaction():
            inserted = _write(session, _INSERT, new)
            _write_attempts(session, {id_: new[id_] for id_ in inserted})
        if others := by_job.keys() - inserted:
            with session.transaction():
                jobs = _lock(session, others)
                jobs = {id_: job.with_events(by_job[id_]) for id_, job in jobs.items()}
                _write(session, _UPDATE, jobs)
                _write_attempts(session, jobs)


def _lock(session: Session, ids: set[str]) -> dict[str, _Job]:
    """Lock and read these jobs. Delete their attempt rows, which the caller must write again."""
    jobs, by_seq = {}, {}
    for id_, seq, enqueued_at, due_at, *rest in session.query(_LOCK, ids=ids):
        jobs[id_] = by_seq[seq] = _Job((enqueued_at, due_at), [TaskDelivery(*rest[:6])], rest[6:])
    if attempts := session.query(_ATTEMPTS, seqs=list(by_seq)):
        for seq, *delivery in attempts:
            by_seq[seq].deliveries.insert(-1, TaskDelivery(*delivery))
        session.query(_DELETE_ATTEMPTS, seqs={row[0] for row in attempts})
    return jobs


def _write(session: Session, statement: str, jobs: Mapping[str, _Job]) -> set[str]:
    if not jobs:
        return set()
    now = session.now()
    return set(session.column(statement, rows=[(id_, *job.row(now)) for id_, job in jobs.items()]))


def _write_attempts(session: Session, jobs: Mapping[str, _Job]) -> None:
    rows = [
        (id_, number, *astuple(delivery))
        for id_, job in jobs.items()
        for number, delivery in enumerate(job.deliveries[:-1], 1)
    ]
    if rows:
        session.query(_INSERT_ATTEMPTS, rows=rows)
