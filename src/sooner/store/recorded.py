"""Jobs that another queue runs, kept as ordinary rows so that every report reads them.

Their ids and tasks start with RECORDED, and no worker claims them. Each sighting is merged with
its job's row.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import asdict, astuple, replace

from sooner.scheduling.kind import Kind
from sooner.store import Store, kinds
from sooner.store.engines.database import Session
from sooner.store.records import FINAL_STATES, RECORDED, Retention, WorkerSpec
from sooner.store.sightings import UNSEEN, Run, Shift, Sighting, merged
from sooner.store.workers import new_worker_id

BATCH = 1000
SAMPLE = 2000  # how many arrivals, and how many runs, stand for the present traffic
GRACE = 60.0  # how late a sighting may come before its absence means something
PASSED_OVER = 3600.0  # a message is gone if one sent this much later has been run

_OF_OURS = "external IS NOT NULL"
_JOBS = f"""
    SELECT id, {_OF_OURS}, seq, kind, {kinds.COLUMNS},
        size, predicted, payload, enqueued_at, due_at,
        ready_at, started_at, finished_at, worker,
        CASE WHEN finished_at IS NOT NULL THEN state END, error
    FROM sooner.job WHERE id {{in :ids TEXT}} {{for update}}
"""
_ATTEMPTS = """
    SELECT job, ready_at, started_at, finished_at, worker, ending, error
    FROM sooner.attempt WHERE job {in :seqs BIGINT} ORDER BY job, number
"""
_RUN = """
    ready_at FLOAT, started_at FLOAT, finished_at FLOAT, worker BIGINT, ending TEXT, error TEXT
"""
_TOLD = f"""{{rows
    id TEXT, state TEXT, attempt INTEGER, kind BIGINT, {kinds.TYPED_COLUMNS},
    size FLOAT, predicted FLOAT,
    payload TEXT, enqueued_at FLOAT, due_at FLOAT, {_RUN}
}} AS told"""
_NAMES = """
    state attempt kind queue priority task label size_bin tenant size predicted payload
    enqueued_at due_at ready_at started_at finished_at worker error
"""
# Not an upsert, which uses up a seq on PostgreSQL: reports take a gap in them for pruning.
_INSERT = f"""
    INSERT INTO sooner.job (id, external, {", ".join(_NAMES.split())})
    SELECT id, 'celery', {", ".join(_NAMES.split())} FROM {_TOLD}
"""
_UPDATE = f"""
    UPDATE sooner.job SET {", ".join(f"{name} = told.{name}" for name in _NAMES.split())}
    FROM {_TOLD} WHERE job.id {{is told.id}}
"""
_FORGET_ATTEMPTS = "DELETE FROM sooner.attempt WHERE job {in :seqs BIGINT}"
_KEEP_ATTEMPTS = f"""
    INSERT INTO sooner.attempt
        (job, number, ready_at, started_at, finished_at, worker, ending, error)
    SELECT seq, number, run.ready_at, run.started_at, run.finished_at, run.worker, ending, run.error
    FROM {{rows id TEXT, number INTEGER, {_RUN}}} AS run JOIN sooner.job ON job.id {{is run.id}}
"""
_FIND_WORKER = "SELECT id FROM sooner.worker_session WHERE name = :name AND started_at = :since"
_ADD_WORKER = f"""
    INSERT INTO sooner.worker_session
        (id, name, tasks, reserve, policy, started_at, seen_at, lease_until)
    VALUES (:id, :name, '[]', 0, '{RECORDED}', :since, :since, :since) RETURNING id
"""
_RENEW = """
    UPDATE sooner.worker_session
    SET queues = :queues, tasks = :tasks, slots = :slots, policy = :policy,
        seen_at = {now}, lease_until = {now} + :lease
    WHERE id = :id AND {unsynced} RETURNING 1
"""
_TAKE_TURN = """
    INSERT INTO sooner.mark (name, at) SELECT :name, {now} WHERE {unsynced}
    ON CONFLICT (name) DO UPDATE SET at = excluded.at WHERE abs(excluded.at - mark.at) >= :every
    RETURNING 1
"""
_END_UNSEEN_RUNS = f"""
    UPDATE sooner.job SET state = 'failed', error = :error, finished_at = started_at
    WHERE state = 'running' AND started_at < {{now}} - :grace AND {_OF_OURS} AND CASE
        WHEN worker = :worker THEN NOT id {{in :active TEXT}}
        ELSE coalesce((SELECT lease_until FROM sooner.worker_session WHERE id = job.worker), 0)
            < {{now}} - :grace
    END
"""
_RECENT = f"""
    SELECT ready_at, started_at, finished_at, predicted, external, {kinds.COLUMNS} FROM sooner.job
    WHERE state = :state AND finished_at >= :since ORDER BY finished_at DESC LIMIT :limit
"""
_RUNNING = f"""
    SELECT ready_at, started_at, {{now}}, predicted, external, {kinds.COLUMNS} FROM sooner.job
    WHERE state = 'running'
"""
_END_UNSEEN_WAITS = f"""
    UPDATE sooner.job SET state = 'expired', error = :error, finished_at = ready_at
    WHERE seq {{in {{each tenant TEXT, kind BIGINT, until FLOAT |
        SELECT seq FROM sooner.job
        WHERE state = 'ready' AND tenant = each.tenant AND kind = each.kind
            AND ready_at < each.until LIMIT {BATCH}
    }}}}
"""
_ARRIVALS = f"""
    SELECT count(*), min(enqueued_at), {kinds.COLUMNS} FROM (
        SELECT enqueued_at, external, {kinds.COLUMNS} FROM sooner.job ORDER BY seq DESC LIMIT :limit
    ) AS latest
    WHERE {_OF_OURS} GROUP BY {kinds.COLUMNS}
"""
_FIGURES = f"{RECORDED}figure "
_ITS_FIGURES = f"FROM sooner.mark WHERE substr(name, 1, {len(_FIGURES)}) = '{_FIGURES}'"
_POST = "INSERT INTO sooner.mark SELECT * FROM {rows name TEXT, at FLOAT} AS figure"
_CROWDED_OUT = """
    SELECT enqueued_at FROM sooner.job WHERE seq <= (SELECT max(seq) FROM sooner.job) - :jobs
    ORDER BY seq DESC LIMIT 1
"""
_PRUNE = f"""
    DELETE FROM sooner.job WHERE seq {{in
        SELECT seq FROM sooner.job WHERE %s AND {_OF_OURS} LIMIT {BATCH}
    }} RETURNING seq
"""
_STALE = [f"state = '{state}' AND finished_at < :horizon" for state in FINAL_STATES]
_STALE += [f"state = '{state}' AND ready_at < :horizon" for state in ("ready", "scheduled")]
_PRUNE_WORKERS = f"""
    DELETE FROM sooner.worker_session
    WHERE lease_until < :horizon AND substr(policy, 1, {len(RECORDED)}) = '{RECORDED}'
"""


class Traffic(NamedTuple):
    """What has lately arrived and run, and what waits."""

    now: float
    arrivals: dict[Kind, int]
    arrivals_since: float
    runs: list[tuple[Kind, float, float, float, bool]]  # ready, start, end, and if it was favoured
    runs_since: float
    oldest: dict[Kind, float]  # when the head of each waiting kind became ready


class _Job(Struct):
    seq: int | None
    about: tuple[object, ...]  # its kind, size, estimate and payload, from its latest message
    sent: tuple[float, float | None]  # when its first message was sent, and due
    runs: list[Run]


class Recorded:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._db = store.db
        self._workers: dict[Shift, int] = {}

    def record(self, sightings: Sequence[Sighting]) -> None:
        """Safe to repeat."""
        workers = {shift: self._worker(shift) for shift in {s.shift for s in sightings} if shift}
        with self._db.transaction() as session:
            jobs, foreign = _read(session, {seen.id for seen in sightings})
            repeated = [job.seq for job in jobs.values() if len(job.runs) > 1]
            for seen in (seen for seen in sightings if seen.id not in foreign):
                run = replace(seen.run, worker=workers[seen.shift]) if seen.shift else seen.run
                kind = (kinds.kind_id(seen.kind), *seen.kind)
                about = (*kind, seen.size, seen.predicted, seen.payload)
                sent = (seen.sent_at, run.ready_at if run.ready_at > seen.sent_at else None)
                job = jobs.setdefault(seen.id, _Job(None, about, sent, []))
                job.runs = merged(job.runs, run)
                job.sent = sent if sent[0] < job.sent[0] else job.sent
                job.about = about if job.runs[-1] is run else job.about
            if repeated:
                session.query(_FORGET_ATTEMPTS, seqs=repeated)
            _write(session, jobs)

    def renew(self, shift: Shift, spec: WorkerSpec, lease: float) -> None:
        """Say what a worker is like now. Its policy must start with RECORDED."""
        worker = self._worker(shift)
        with self._db.session() as session, session.group(durable=False):
            if not session.query(_RENEW, **asdict(spec), id=worker, lease=lease):
                del self._workers[shift]  # it was away for so long that it was pruned

    def take_turn(self, chore: str, every: float) -> bool:
        """Of all the processes that ask, say yes to one each `every` seconds."""
        with self._db.session() as session, session.group(durable=False):
            return bool(session.query(_TAKE_TURN, name=RECORDED + chore, every=every))

    def traffic(self) -> Traffic:
        with self._db.session() as session:
            now, arrivals = session.now(), session.query(_ARRIVALS, limit=SAMPLE)
            runs, since = session.query(_RUNNING), 0.0
            for state in ("succeeded", "failed"):
                ended = session.query(_RECENT, state=state, since=since, limit=SAMPLE)
                runs, since = runs + ended, ended[-1][2] if len(ended) == SAMPLE else since
            heads = kinds.heads(session)
        return Traffic(
            now,
            {Kind._make(names): count for count, _, *names in arrivals},
            min((row[1] for row in arrivals), default=now),
            [
                (Kind._make(names), ready, start, end, predicted is not None)
                for ready, start, end, predicted, external, *names in runs
                if external and start is not None
            ],
            since,
            {kind: at for kind, at in heads.items() if kind.task.startswith(RECORDED)},
        )

    def post(self, figures: Mapping[str, float]) -> None:
        """Replace the figures that one process works out for all."""
        with self._db.session() as session, session.group(durable=False), session.transaction():
            session.query(f"DELETE {_ITS_FIGURES}")
            rows = [(_FIGURES + name, value) for name, value in figures.items()]
            session.query(_POST, rows=[*rows, (_FIGURES, session.now())])

    def figures(self, max_age: float) -> dict[str, float]:
        with self._db.session() as session:
            posted, now = session.mapping(f"SELECT name, at {_ITS_FIGURES}"), session.now()
        if abs(now - posted.pop(_FIGURES, 0)) > max_age:
            return {}
        return {name.removeprefix(_FIGURES): value for name, value in posted.items()}

    def end_unseen(self, shift: Shift, active: Collection[str]) -> None:
        """End the jobs whose ends will not be told. One that is told after all replaces this."""
        worker = self._worker(shift)
        with self._db.session() as session:
            waiting = kinds.heads(session)
            runs = session.query(_RECENT, state="succeeded", since=0.0, limit=SAMPLE)
            latest = {Kind._make(row[5:]): row[0] for row in runs[::-1] if row[4]}
            each = [
                (kind.tenant, kinds.kind_id(kind), ready_at - PASSED_OVER)
                for kind, ready_at in latest.items()
                if kind in waiting
            ]
            with session.transaction():
                session.query(
                    _END_UNSEEN_RUNS, error=UNSEEN, grace=GRACE, worker=worker, active=list(active)
                )
                if each:
                    session.query(_END_UNSEEN_WAITS, error=UNSEEN, each=each)

    def prune(self, retention: Retention) -> bool:
        """Delete a batch of old jobs in each state, and say if there are more.

        Nobody will deal with a failed one here, so it goes like the rest. Sooner's own jobs stay.
        """
        with self._db.session() as session:
            crowded_out = session.value(_CROWDED_OUT, jobs=retention.jobs) or 0.0
            horizon, more = max(session.now() - retention.seconds, crowded_out), False
            for stale in _STALE:
                with session.transaction():
                    seqs = session.column(_PRUNE % stale, horizon=horizon)
                    session.query(_FORGET_ATTEMPTS, seqs=seqs)
                more = more or len(seqs) == BATCH
            session.query(_PRUNE_WORKERS, horizon=session.now() - retention.seconds)
        return more

    def _worker(self, shift: Shift) -> int:
        if shift not in self._workers:
            with self._db.transaction() as session:
                key = {"name": shift.name, "since": float(shift.since)}
                found = session.value(_FIND_WORKER, **key) or session.value(
                    _ADD_WORKER, **key, id=new_worker_id()
                )
            self._workers[shift] = found
        return self._workers[shift]


def _read(session: Session, ids: set[str]) -> tuple[dict[str, _Job], set[str]]:
    """Return the recorded jobs, and the ids that jobs of Sooner's own have taken."""
    rows = session.query(_JOBS, ids=ids)
    jobs = {row[0]: _Job(row[2], row[3:13], row[13:15], [Run(*row[15:])]) for row in rows if row[1]}
    by_seq = {job.seq: job for job in jobs.values()}
    for seq, *run in session.query(_ATTEMPTS, seqs=list(by_seq)) if jobs else ():
        by_seq[seq].runs.insert(-1, Run(*run))
    return jobs, {row[0] for row in rows if not row[1]}


def _write(session: Session, jobs: dict[str, _Job]) -> None:
    now = session.now()
    rows: dict[str, list[tuple[object, ...]]] = {_INSERT: [], _UPDATE: [], _KEEP_ATTEMPTS: []}
    for id_, job in jobs.items():
        *earlier, last = job.runs
        attempt = len(earlier) + (last.started_at is not None)
        row = (id_, _state(last, job.sent[0], now), attempt, *job.about, *job.sent, *astuple(last))
        rows[_INSERT if job.seq is None else _UPDATE].append(row)
        rows[_KEEP_ATTEMPTS] += [(id_, n, *astuple(run)) for n, run in enumerate(earlier, 1)]
    for statement, values in rows.items():
        if values:
            session.query(statement, rows=values)


def _state(run: Run, sent_at: float, now: float) -> str:
    if run.ending:
        return run.ending if run.ending in FINAL_STATES else "failed"
    if run.started_at is not None:
        return "running"
    return "scheduled" if run.ready_at > max(now, sent_at) else "ready"
