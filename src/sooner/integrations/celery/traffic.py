"""The store's side of routing: reading recent traffic, and sharing the cuts made from it."""

from collections.abc import Mapping

import msgspec

from sooner.core.kinds import Kind
from sooner.integrations.celery.events import CELERY, PREFIX
from sooner.integrations.celery.routing import Cut, RecentRun, RecentTraffic
from sooner.store.engines.database import Database, Session
from sooner.store.jobs import kinds

SAMPLE = 2000  # how many arrivals, and how many runs, represent the present traffic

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
_SAVE_CUTS = f"""
    INSERT INTO sooner.shared_value (name, value, saved_at)
    SELECT '{PREFIX}cuts', :cuts, {{now}} WHERE {{unsynced}}
    ON CONFLICT (name) DO UPDATE SET value = excluded.value, saved_at = excluded.saved_at
"""
_LOAD_CUTS = f"""
    SELECT value FROM sooner.shared_value
    WHERE name = '{PREFIX}cuts' AND abs({{now}} - saved_at) <= :max_age
"""


def recent_runs(session: Session, state: str, since: float = 0.0) -> list[RecentRun]:
    """Return the jobs that are running, or the latest to end in `state`, newest first."""
    rows = session.query(_RUNNING if state == "running" else _ENDED, state=state, since=since)
    return [
        RecentRun(Kind._make(names), ready, start, end, predicted is not None, external == CELERY)
        for ready, start, end, predicted, external, *names in rows
    ]


def heads(session: Session) -> dict[Kind, float]:
    """Return Celery's waiting kinds, and when the oldest task of each became ready."""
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


def save_cuts(db: Database, cuts: Mapping[str, Cut]) -> None:
    with db.session() as session, session.group(durable=False):
        session.query(_SAVE_CUTS, cuts=msgspec.json.encode(cuts).decode())


def load_cuts(db: Database, max_age: float) -> dict[str, Cut]:
    with db.session() as session:
        text = session.value(_LOAD_CUTS, max_age=max_age)
    return msgspec.json.decode(text or "{}", type=dict[str, Cut])
