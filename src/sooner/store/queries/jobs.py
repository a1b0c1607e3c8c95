"""Reads jobs by id or by a selection, for handles, the CLI and the API."""

from collections.abc import Collection
from typing import Any, get_args

from msgspec import Raw

from sooner.core.attempts import Failure
from sooner.core.records import (
    FINAL_STATES,
    STATES,
    AttemptRecord,
    Blocker,
    JobRecord,
    Progress,
    Selection,
    State,
)
from sooner.errors import InvalidInput, JobNotFound
from sooner.store.engines.database import Row, StorePart
from sooner.store.jobs.folding import NEWEST_CALL
from sooner.store.queries.searching import mentions
from sooner.store.vacuum.bookmarks import BLOCKED, RUNNING, SCHEDULED

# A folded job's result or error is stored only on the job that ran in its place.
_SHARED = "sooner.job AS ran WHERE ran.seq = job.folded_into AND ran.finished_at = job.finished_at"
_RECORDS = f"""
    SELECT
        job.id, task, queue, priority, label, tenant, lock_key, state, attempt,
        enqueued_at, ready_at, started_at, finished_at, predicted,
        (SELECT id FROM sooner.job AS ran WHERE ran.seq = job.folded_into),
        external, meta, payload,
        coalesce(result, (SELECT result FROM {_SHARED})),
        coalesce((SELECT error FROM {_SHARED}), error),
        progress.fraction, progress.message
    FROM sooner.job
    LEFT JOIN sooner.progress ON progress.job {{is coalesce(job.folded_into, job.seq)}}
"""
_ATTEMPTS = """
    SELECT number, ending, ready_at, started_at, finished_at, error FROM sooner.attempt
    WHERE job = (SELECT seq FROM sooner.job WHERE id = :id) ORDER BY number
"""
_WORKERS = """
    SELECT number, name FROM (
        SELECT number, worker FROM sooner.attempt
        WHERE job = (SELECT seq FROM sooner.job WHERE id = :id)
        UNION ALL SELECT attempt, worker FROM sooner.job WHERE id = :id
    ) AS run JOIN sooner.worker_session AS worker ON worker.id {is run.worker}
"""
_PARENTS = f"""
    SELECT (SELECT id FROM sooner.job WHERE seq = parent) FROM sooner.dependency
    WHERE child = (SELECT {NEWEST_CALL} FROM sooner.job WHERE id = :id) AND position >= 0
    ORDER BY position
"""
# Locked rows are skipped, so that a waiter never holds up a worker. It asks for those again later.
_AWAIT = """
    UPDATE sooner.job SET awaited = TRUE
    WHERE {unsynced} AND seq {in
        SELECT seq FROM sooner.job WHERE id {in :ids TEXT} AND finished_at IS NULL {skip locked}
    }
    RETURNING id
"""
_TASKS = "SELECT name FROM sooner.task UNION SELECT task FROM sooner.counter ORDER BY 1 LIMIT 1000"
_OF_FLOW = """
    seq {in
        SELECT parent FROM sooner.dependency WHERE position < 0 AND child {in
            SELECT coalesce(folded_into, seq) FROM sooner.job WHERE id {in :flow TEXT}
        }
    }
"""
SUSPENDED = "(state = 'blocked' OR state = 'scheduled') AND blocked_by = 'suspension'"
# A wait for one of several messages has a name on each line.
_WAITS_FOR = f"""
    {SUSPENDED} AND EXISTS (
        SELECT 1 FROM sooner.journal AS wait
        WHERE wait.job {{is job.seq}} AND wait.attempt = job.attempt AND wait.finished_at IS NULL
            AND wait.kind = :wait
            AND replace('\n' || wait.name || '\n', :line, '') <> '\n' || wait.name || '\n'
    )
"""
# Each condition says that a job has been in its state since `:as_of`. The condition for no
# particular state says only that the job existed then.
_WAITING_SINCE = """
    enqueued_at <= :as_of AND (attempt = 0 OR NOT EXISTS (
        SELECT 1 FROM sooner.attempt WHERE attempt.job = seq AND attempt.finished_at > :as_of
    ))
"""
_UNCHANGED: dict[State | None, str] = {
    None: "enqueued_at <= :as_of",
    "scheduled": _WAITING_SINCE,
    "blocked": _WAITING_SINCE,
    "ready": "ready_at <= :as_of",
    "running": "started_at <= :as_of",
}
# `status` repeats these counts, so they start past dead rows.
_BLOCKED = (BLOCKED.live(f"'{blocker}'") for blocker in get_args(Blocker))
_COUNTS = {
    "running": f"SELECT count(*) FROM sooner.job WHERE {RUNNING}",
    "scheduled": f"SELECT count(*) FROM {SCHEDULED.live()}",
    "blocked": "SELECT " + " + ".join(f"(SELECT count(*) FROM {rows})" for rows in _BLOCKED),
}


class Jobs(StorePart):
    def get(self, job_id: str) -> JobRecord:
        if records := self.get_many([job_id]):
            return records[0]
        raise JobNotFound.of(job_id)

    def get_many(self, ids: Collection[str]) -> list[JobRecord]:
        rows = self._db.query(_RECORDS + "WHERE job.id {in :ids TEXT}", ids=_storable(ids))
        return [_record(row) for row in rows]

    def find(self, selection: Selection, *, limit: int, offset: int = 0) -> list[JobRecord]:
        """Return the newest jobs selected, or the last to finish if one final state is selected."""
        condition, parameters = where(selection)
        finished = len(selection.states) == 1 and selection.states[0] in FINAL_STATES
        order = "ORDER BY finished_at DESC" if finished else "ORDER BY seq DESC"
        page = f"SELECT seq FROM sooner.job WHERE {condition} {order} LIMIT :limit OFFSET :offset"
        sql = f"{_RECORDS} WHERE seq {{in {page}}} {order}"
        return list(map(_record, self._db.query(sql, **parameters, limit=limit, offset=offset)))

    def count(self, selection: Selection) -> int:
        condition, parameters = where(selection)
        sql = f"SELECT count(*) FROM sooner.job WHERE {condition}"
        if len(selection.states) == 1 and selection == Selection(states=selection.states):
            sql = _COUNTS.get(selection.states[0], sql)
        return int(self._db.value(sql, **parameters))

    def counts(self) -> dict[State, int]:
        return {state: self.count(Selection(states=(state,))) for state in STATES}

    def tasks(self) -> list[str]:
        """Name the tasks that a worker has registered or run, whatever came of their jobs."""
        return self._db.column(_TASKS)

    def running_queues(self) -> set[str]:
        sql = f"SELECT DISTINCT queue FROM sooner.job WHERE {RUNNING} AND external IS NULL"
        return set(self._db.column(sql))

    def attempts(self, job_id: str) -> list[AttemptRecord]:
        """Return a job's earlier attempts. Its latest attempt is stored in the job's own row."""
        rows = self._db.query(_ATTEMPTS, id=job_id)
        decoded: list[Row] = [(*row[:-1], Failure.from_json(row[-1])) for row in rows]
        return [AttemptRecord(*row) for row in decoded]

    def workers(self, job_id: str) -> dict[int, str]:
        """Name the worker of each attempt, by its number, unless that worker has been pruned."""
        return dict(self._db.query(_WORKERS, id=job_id))

    def parents(self, job_id: str) -> list[JobRecord]:
        """Return the jobs that this job, or the newest job merged into it, depends on."""
        ids = [id_ for id_ in self._db.column(_PARENTS, id=job_id) if id_]
        records = {record.id: record for record in self.get_many(ids)}
        return [records[id_] for id_ in ids if id_ in records]

    def announce_ends(self, ids: Collection[str]) -> set[str]:
        """Flag these jobs to send a notification when they end, and return the ids flagged."""
        with self._db.session() as session, session.group(durable=False):
            return set(session.column(_AWAIT, ids=list(ids)))

    def states(self, ids: Collection[str]) -> dict[str, State]:
        sql = "SELECT id, state FROM sooner.job WHERE id {in :ids TEXT}"
        return self._db.mapping(sql, ids=list(ids))

    def unfinished(self, ids: Collection[str]) -> set[str]:
        sql = "SELECT id FROM sooner.job WHERE id {in :ids TEXT} AND finished_at IS NULL"
        return set(self._db.column(sql, ids=list(ids)))


def where(selection: Selection) -> tuple[str, dict[str, Any]]:
    """Turn a selection into a condition on `sooner.job`, and its parameters."""
    conditions = ["TRUE"]
    parameters: dict[str, Any] = {}
    if selection.ids is not None:
        conditions.append("id {in :ids TEXT}")
        parameters["ids"] = _storable(selection.ids)
    if selection.states:
        if unknown := set(selection.states) - set(STATES):
            raise InvalidInput(f"no such state {unknown.pop()!r}: choose from {', '.join(STATES)}")
        # The states are spelled out, so that the planner can see which partial index fits. It
        # must not, if another index finds far fewer jobs.
        states = " OR ".join(f"state = '{state}'" for state in selection.states)
        few = selection.ids is not None or selection.flow or selection.schedule
        conditions.append(f"{{filter {states}}}" if few else f"({states})")
        if set(selection.states) <= set(FINAL_STATES):
            conditions.append("finished_at IS NOT NULL")
    if (tenant := selection.tenant) is not None and _storable([tenant]):
        # The tenant index omits '', and returns rows in order only for `=`, not for `IN`.
        conditions.append("tenant = :tenant AND tenant <> ''" if tenant else "tenant = :tenant")
        parameters["tenant"] = tenant
    elif tenant:
        conditions.append("FALSE")
    for column in ("task", "queue", "label"):
        if (value := getattr(selection, column)) is not None:
            parameters[column] = _storable([value])
            conditions.append(f"{column} {{in :{column} TEXT}}")
    if selection.cause is not None:
        conditions.append("cause = :cause")
        parameters["cause"] = selection.cause
    if (name := selection.schedule) is not None:
        conditions.append("schedule = :schedule")
        parameters["schedule"] = name if name.isprintable() else ""
    if selection.flow is not None:
        conditions.append(_OF_FLOW)
        parameters["flow"] = _storable([selection.flow])
    if selection.waiting_for is not None:
        conditions.append(_WAITS_FOR)
        parameters |= _wait(selection.waiting_for)
    if selection.text is not None:
        conditions.append(f"({mentions(selection.text, parameters)})")
    if selection.as_of is not None:
        unchanged = (_UNCHANGED.get(state, "finished_at <= :as_of") for state in selection.states)
        conditions.append(f"({' OR '.join(unchanged) or _UNCHANGED[None]})")
        parameters["as_of"] = selection.as_of
    return " AND ".join(conditions), parameters


def _wait(waiting_for: str) -> dict[str, str]:
    """Return the parameters of `_WAITS_FOR`. With no message named, any line matches."""
    kind, colon, name = waiting_for.partition(":")
    if kind in ("sleep", "join", "receive") and not colon:
        return {"wait": kind, "line": "\n"}
    if kind == "receive" and name and name.isprintable():
        return {"wait": kind, "line": f"\n{name}\n"}
    raise InvalidInput(
        f"a flow waits for sleep, join, receive or receive:NAME, not {waiting_for!r}"
    )


def _storable(names: Collection[str]) -> list[str]:
    """Drop unprintable names. No job has one, and PostgreSQL refuses to compare some of them."""
    return [name for name in names if name.isprintable()]


def _record(row: Row) -> JobRecord:
    *fields, meta, payload, result, error, fraction, message = row
    fields += Raw(meta or "{}"), Raw(payload), Raw(result or "null"), Failure.from_json(error)
    fields.append(None if fraction is None else Progress(fraction, message))
    return JobRecord(*fields)
