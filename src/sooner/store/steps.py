"""What a running job stores as it goes: steps, waits and progress, each fenced by its claim."""

from collections.abc import Collection, Sequence
from itertools import compress
from typing import Literal

from msgspec import Struct
from msgspec.structs import astuple, replace

from sooner.store import joins, messages
from sooner.store.engines.database import Database, Session
from sooner.store.records import Claim, Progress

MAX_STEPS = 100_000  # for each job, its waits included
MAX_BYTES = 64 << 20  # of results, for each job

StepKind = Literal["step", "sleep", "receive", "join"]

_COLUMNS = """
    key, name, kind, attempt, started_at, finished_at, until, result, error, arguments, path,
    diverged
"""
_CLAIMED = "FROM sooner.job WHERE seq = :seq AND token = :token AND finished_at IS NULL"
_FENCE = f"SELECT cancelling, {{now}} {_CLAIMED} {{for update}}"
_BEGIN = "UPDATE sooner.job SET flow_since = started_at WHERE seq = :seq AND flow_since IS NULL"
_FORGIVE = """
    UPDATE sooner.job SET failures = 0, crashes = 0, losses = 0
    WHERE seq = :seq AND failures + crashes + losses > 0
"""
_SAVE = f"""
    INSERT INTO sooner.step (job, {_COLUMNS})
    SELECT claimed.seq, new.* FROM (SELECT seq {_CLAIMED} {{for update}}) AS claimed, {{rows
        key TEXT, name TEXT, kind TEXT, attempt INTEGER, started_at FLOAT, finished_at FLOAT,
        until FLOAT, result TEXT, error TEXT, arguments TEXT, path BIGINT, diverged BOOLEAN
    }} AS new WHERE TRUE
    ON CONFLICT (job, key) DO UPDATE
    SET attempt = excluded.attempt, started_at = excluded.started_at, until = excluded.until,
        finished_at = excluded.finished_at, result = excluded.result, error = excluded.error,
        arguments = excluded.arguments, path = excluded.path, diverged = excluded.diverged
    RETURNING 1
"""
_LOAD = f"""
    SELECT error IS NOT NULL AND attempt <= (
        SELECT coalesce(max(number), 0) FROM sooner.attempt
        WHERE job = :seq AND ending IN ('failed', 'timeout', 'cancelled', 'deferred')
    ), {_COLUMNS}
    FROM sooner.step WHERE job = :seq
"""
_FINISHED = f"""
    SELECT {_COLUMNS} FROM sooner.step
    WHERE job = :seq AND key = :key AND finished_at IS NOT NULL AND error IS NULL
"""
_REPORT = f"""
    INSERT INTO sooner.progress (job, fraction, message)
    SELECT seq, CAST(:fraction AS FLOAT), CAST(:message AS TEXT) {_CLAIMED} AND {{unsynced}}
    ON CONFLICT (job) DO UPDATE SET fraction = excluded.fraction, message = excluded.message
"""


class StepRecord(Struct, gc=False):
    """A row of `sooner.step`. The columns are described in the migration."""

    key: str
    name: str
    kind: StepKind
    attempt: int | None
    started_at: float
    finished_at: float | None = None
    until: float | None = None
    result: str | None = None
    error: str | None = None
    arguments: str | None = None
    path: int = 0
    diverged: bool = False

    @property
    def succeeded(self) -> bool:
        return self.finished_at is not None and self.error is None

    @property
    def retried(self) -> bool:
        """Whether it is a step that raised before a retry, and so is to run again."""
        return self.kind == "step" and self.finished_at is None


class ClaimLost(Exception):
    """The job is no longer this run's, so nothing was stored."""


class Steps:
    """Every write can be repeated, in case its reply was lost."""

    def __init__(self, db: Database) -> None:
        self._db = db

    def load(self, claim: Claim) -> list[StepRecord]:
        """A step's exception is raised again on a resume, but a retry finds the step unfinished."""
        with self._db.session() as session:
            rows = session.query(_LOAD, seq=claim.seq)
        records = [StepRecord(*row[1:]) for row in rows]
        for record in compress(records, (row[0] for row in rows)):
            record.finished_at, record.error, record.diverged = None, None, True
        return records

    def save(self, claim: Claim, records: Sequence[StepRecord], *, first: bool) -> None:
        """After the `first` checkpoint of a run, each is one statement."""
        with self._db.session() as session:
            if first:
                with session.transaction():
                    _fence(session, claim)
                    _checkpoint(session, claim, records)
            else:
                _save(session, claim, records)

    def save_before_jobs(
        self, claim: Claim, records: Sequence[StepRecord], session: Session
    ) -> bool:
        """Checkpoint in the transaction of a step's enqueue, and say if that is still to do."""
        if _fence(session, claim)[0]:
            raise ClaimLost  # a cancelled job must not start children that nothing would cancel
        for row in session.query(_FINISHED, seq=claim.seq, key=records[-1].key):
            if StepRecord(*row).result != records[-1].result:
                raise ClaimLost  # a restore has brought back another run of it
            return False
        _checkpoint(session, claim, records)
        return True

    def poll(self, claim: Claim, records: Sequence[StepRecord]) -> StepRecord:
        """Finish the wait that is the last of these records if it is over, or else note it."""
        *others, wait = records
        with self._db.transaction() as session:
            _, now = _fence(session, claim)
            if finished := session.query(_FINISHED, seq=claim.seq, key=wait.key):
                return StepRecord(*finished[0])
            wait = replace(wait, attempt=claim.attempt)
            if wait.kind == "receive":
                wait.result = messages.take(session, claim.seq, wait.name, wait.until)
            if wait.result is not None:
                wait.finished_at = max(now, wait.started_at)
            elif wait.until is not None and wait.until <= now:
                wait.finished_at = max(wait.until, wait.started_at)
            _checkpoint(session, claim, [*others, wait])
        return wait

    def keep(self, claim: Claim, ids: Collection[str]) -> None:
        with self._db.session() as session:
            joins.keep(session, claim, ids)

    def watch(self, claim: Claim, ids: Collection[str]) -> bool:
        """Have the job woken once these have ended, and say whether it has been cancelled."""
        with self._db.session() as session:
            joins.watch(session, claim, ids)
            return _fence(session, claim)[0]

    def report(self, claim: Claim, progress: Progress) -> None:
        fraction, message = astuple(progress)
        with self._db.session() as session, session.group(durable=False):
            session.query(
                _REPORT, seq=claim.seq, token=claim.token, fraction=fraction, message=message
            )

    def send(self, job_id: str, name: str, value: str) -> None:
        with self._db.session() as session:
            messages.send(session, job_id, name, value)


def _fence(session: Session, claim: Claim) -> tuple[bool, float]:
    """Lock the job, and return whether it has been cancelled, and the time."""
    if not (rows := session.query(_FENCE, seq=claim.seq, token=claim.token)):
        raise ClaimLost
    return bool(rows[0][0]), rows[0][1]


def _checkpoint(session: Session, claim: Claim, records: Sequence[StepRecord]) -> None:
    """A job that gets further has all its retries again, or a long one would run out of them."""
    if claim.failures + claim.crashes + claim.losses and records[-1].succeeded:
        session.query(_FORGIVE, seq=claim.seq)
    session.query(_BEGIN, seq=claim.seq)
    _save(session, claim, records)


def _save(session: Session, claim: Claim, records: Sequence[StepRecord]) -> None:
    rows = [astuple(record) for record in {each.key: each for each in records}.values()]
    if not session.query(_SAVE, seq=claim.seq, token=claim.token, rows=rows):
        raise ClaimLost
