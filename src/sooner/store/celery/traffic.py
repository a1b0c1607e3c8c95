"""What routing reads from the store, and the values that Celery's processes pass to each other."""

from typing import NamedTuple

from sooner.core.kinds import Kind
from sooner.store.celery.events import CELERY, PREFIX
from sooner.store.engines.database import Database, Session
from sooner.store.jobs import kinds

SAMPLE = 2000  # The latest so many arrivals, and so many runs, stand for the present traffic.

_RUN = f"ready_at, started_at, coalesce(finished_at, {{now}}), predicted, external, {kinds.COLUMNS}"
_RUNNING = f"SELECT {_RUN} FROM sooner.job WHERE state = 'running'"
_ENDED = f"""
    SELECT {_RUN} FROM sooner.job
    WHERE state = :state AND finished_at >= :since ORDER BY finished_at DESC LIMIT {SAMPLE}
"""
_ARRIVALS = f"""
    SELECT count(*), min(enqueued_at), {kinds.COLUMNS} FROM (
        SELECT enqueued_at, external, {kinds.COLUMNS} FROM sooner.job
        ORDER BY seq DESC LIMIT {SAMPLE}
    ) AS latest
    WHERE external = '{CELERY}' GROUP BY {kinds.COLUMNS}
"""
_SAVE = """
    INSERT INTO sooner.shared_value (name, value, saved_at)
    SELECT :name, :value, {now} WHERE {unsynced}
    ON CONFLICT (name) DO UPDATE SET value = excluded.value, saved_at = excluded.saved_at
    WHERE abs(excluded.saved_at - shared_value.saved_at) >= :min_age
    RETURNING 1
"""
_LOAD = """
    SELECT value FROM sooner.shared_value WHERE name = :name AND abs({now} - saved_at) <= :max_age
"""


class RecentRun(NamedTuple):
    kind: Kind
    ready_at: float
    started_at: float
    ended_at: float  # For a job that is still running, this is the present.
    favoured: bool
    external: bool = True  # A job of Sooner's own, in the same store, has False.


class RecentTraffic(NamedTuple):
    """What has lately arrived and run, and what waits."""

    now: float
    arrivals: dict[Kind, int]
    arrivals_since: float
    runs: list[RecentRun]
    runs_since: float
    oldest: dict[Kind, float]  # When the oldest waiting task of each kind became ready.


def recent_runs(session: Session, state: str, since: float = 0.0) -> list[RecentRun]:
    """Return the jobs that are running, or the latest to end in `state`, newest first."""
    rows = session.query(_RUNNING if state == "running" else _ENDED, state=state, since=since)
    return [
        RecentRun(Kind._make(names), ready, start, end, predicted is not None, external == CELERY)
        for ready, start, end, predicted, external, *names in rows
    ]


def heads(session: Session) -> dict[Kind, float]:
    """Return the oldest `ready_at` in each group (queue, task, ...) of waiting Celery tasks."""
    return {kind: at for kind, at in kinds.heads(session).items() if kind.task.startswith(PREFIX)}


def read_traffic(db: Database) -> RecentTraffic:
    with db.session() as session:
        now, arrivals = session.now(), session.query(_ARRIVALS)
        runs, since = recent_runs(session, "running"), 0.0
        for state in ("succeeded", "failed"):
            ended = recent_runs(session, state, since)
            runs, since = runs + ended, ended[-1].ended_at if len(ended) == SAMPLE else since
        return RecentTraffic(
            now=now,
            arrivals={Kind._make(names): count for count, _, *names in arrivals},
            arrivals_since=min((row[1] for row in arrivals), default=now),
            runs=[run for run in runs if run.external and run.started_at is not None],
            runs_since=since,
            oldest=heads(session),
        )


def save(db: Database, name: str, value: str, min_age: float = 0.0) -> bool:
    """Store a value unless `name` was saved under `min_age` seconds ago. Say if it was stored."""
    with db.session() as session, session.group(durable=False):
        return bool(session.query(_SAVE, name=PREFIX + name, value=value, min_age=min_age))


def load(db: Database, name: str, max_age: float) -> str | None:
    value: str | None = db.value(_LOAD, name=PREFIX + name, max_age=max_age)
    return value


def take_turn(db: Database, name: str, every: float) -> bool:
    """Of all the processes that ask, return True to one each `every` seconds."""
    return save(db, name, "", min_age=every)
