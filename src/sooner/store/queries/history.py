"""Reads what happened, for reports and explanations. Each statement is its own short read."""

from collections import Counter
from collections.abc import Iterator
from operator import itemgetter
from typing import Any, NamedTuple, get_args

import msgspec

from sooner.core.kinds import Kind
from sooner.core.limits import LimitRule
from sooner.core.records import FINAL_STATES, BatchRule, Blocker
from sooner.store.engines.database import Row, Session
from sooner.store.fleet.workers import decode_limits
from sooner.store.jobs import kinds
from sooner.store.vacuum.bookmarks import READY, RUNNING

PAGE = 20_000
BLOCKERS = get_args(Blocker)


class Timing(NamedTuple):
    """The columns of a job's row. All are numbers or NULL, so that they load as one array."""

    seq: int
    kind: int
    enqueued_at: float
    due_at: float | None
    ready_at: float | None  # This is NULL while the job is blocked, and if it was folded.
    started_at: float | None
    finished_at: float | None
    size: float | None
    worker: int | None
    attempt: int
    folded_into: int | None
    paused: float | None  # Seconds that the attempt was paused so other jobs had its slot.
    retried_at: float | None  # The job was last retried by hand then.
    blocked: int  # The position in BLOCKERS of what blocked the job last.


_NUMBERED = " ".join(f"WHEN '{name}' THEN {number}" for number, name in enumerate(BLOCKERS))
TIMING_COLUMNS = f"""
    seq, kind, enqueued_at, due_at,
    CASE WHEN state <> 'blocked' AND folded_into IS NULL THEN ready_at END,
    started_at, finished_at, size, worker, attempt, folded_into, paused, retried_at,
    CASE blocked_by {_NUMBERED} END
"""
_TIMINGS = f"SELECT {TIMING_COLUMNS} FROM sooner.job"
_PAGE = f"""
    {_TIMINGS} WHERE seq > :after AND seq <= :last AND coalesce(finished_at, :since) >= :since
    ORDER BY seq LIMIT {PAGE}
"""
_ENDED = "WHERE state = :state AND finished_at >= :since AND finished_at <= :until"
_FRONT = f"""
    {{each tenant TEXT, kind BIGINT, count INTEGER |
        SELECT {TIMING_COLUMNS} FROM {READY.live("each.tenant", "each.kind")}
        ORDER BY ready_at, seq LIMIT each.count
    }}
"""
ATTEMPT_COLUMNS = ("ready_at", "started_at", "finished_at", "worker", "paused", "retried_at")
_ATTEMPTS = f"""
    SELECT {", ".join(ATTEMPT_COLUMNS)}, CASE blocked_by {_NUMBERED} END, position, ending
    FROM {{rows position INTEGER, seq BIGINT, most INTEGER}} AS wanted
    JOIN sooner.attempt ON job {{is wanted.seq}} AND number <= most
"""
_TRIED = f"""
    {_TIMINGS} WHERE seq {{in
        SELECT job FROM sooner.attempt WHERE finished_at >= :since AND started_at <= :until
        ORDER BY finished_at DESC LIMIT :limit
    }}
"""
_SESSIONS = """
    FROM sooner.worker_session
    WHERE (seen_at >= :since OR lease_until > {now}) AND started_at <= :until
"""
_WORKERS = f"""
    SELECT id, started_at,
        coalesce(stopping_at, CASE WHEN lease_until > {{now}} THEN {{now}} ELSE seen_at END),
        slots, reserve, queues, tasks, system, code, avoids
    {_SESSIONS}
"""
_LIMITS = f"SELECT limits {_SESSIONS} GROUP BY limits ORDER BY max(started_at)"
_BATCHES = f"SELECT batches {_SESSIONS} GROUP BY batches ORDER BY max(started_at)"
# A worker extends its record of a closed gate or limit each time it renews its lease, so a record
# that reaches a live worker's last renewal is still in force. It may be up to 5 s old.
_HOLDS = """
    SELECT reason, scope, hold.name, CASE reason WHEN 'limit' THEN 0 ELSE worker END, since,
        CASE WHEN until IS NULL OR lease_until > {now} AND until >= seen_at - :lag THEN {now}
            ELSE until END
    FROM sooner.hold LEFT JOIN sooner.worker_session AS holder ON holder.id {is hold.worker}
    WHERE (until IS NULL OR until >= :since - 5.0) AND since <= :until
"""
_HOGS = """
    SELECT task, sum(hogged) FROM sooner.job
    WHERE hogged IS NOT NULL AND finished_at >= :since GROUP BY task
"""
_SEQS = "SELECT (SELECT min(seq) FROM sooner.job), (SELECT max(seq) FROM sooner.job)"
# Pruning takes the oldest jobs first, so a gap among the first 1,000 seqs shows that it has begun.
_PRUNED_BEFORE = """
    SELECT CASE WHEN count(*) < 1000 AND count(*) < (SELECT max(seq) FROM sooner.job)
    THEN (
        SELECT min(finished_at) FROM sooner.job
        WHERE state = 'succeeded' AND finished_at IS NOT NULL
    ) END FROM sooner.job WHERE seq <= 1000
"""


def seq_range(session: Session) -> range:
    """Return the range of row ids (`seq`) from the oldest job to the newest."""
    [(first, last)] = session.query(_SEQS)
    return range(first, last + 1) if last else range(0)


def timings(session: Session, since: float) -> Iterator[Row]:
    """Yield the timings of the jobs that had not finished before `since`."""
    after, last = 0, seq_range(session).stop - 1
    while rows := session.query(_PAGE, after=after, last=last, since=since):
        after = rows[-1][0]
        yield from rows


def ended(
    session: Session, since: float, until: float, limit: int, *, newest: bool = True
) -> list[Row]:
    """Return the last `limit` jobs to end from `since` to `until`; the first if not `newest`."""
    order = "DESC" if newest else "ASC"
    sql = f"{_TIMINGS} {_ENDED} ORDER BY finished_at {order} LIMIT :limit"
    rows: list[Row] = []
    for state in FINAL_STATES:
        rows += session.query(sql, state=state, since=since, until=until, limit=limit)
    return sorted(rows, key=itemgetter(Timing._fields.index("finished_at")), reverse=newest)[:limit]


def hogs(session: Session, since: float) -> dict[str, float]:
    return session.mapping(_HOGS, since=since)


def tried(session: Session, since: float, until: float, limit: int) -> list[Row]:
    """Return the jobs of the last `limit` superseded attempts that ran from `since` to `until`."""
    return session.query(_TRIED, since=since, until=until, limit=limit)


def running(session: Session) -> list[Row]:
    return session.query(f"{_TIMINGS} WHERE {RUNNING}")


def waiting(session: Session, limit: int) -> tuple[list[Row], bool]:
    """Return the timings of about `limit` waiting jobs, and whether there may be more."""
    lines = kinds.heads(session, most := limit // 4 + 1)
    count = max(1, limit // (len(lines) + 2))
    each = [(kind.tenant, kinds.kind_id(kind), count) for kind in lines]
    rows = session.query(_FRONT, each=each) if each else []
    full = len(lines) == most or count in Counter(row[1] for row in rows).values()
    for state, index in (("blocked", "blocked_by, seq"), ("scheduled", "ready_at")):
        sql = f"{_TIMINGS} WHERE state = '{state}' ORDER BY {index} LIMIT :count"
        found = session.query(sql, count=count)
        rows, full = rows + found, full or len(found) == count
    return rows, full


def attempts(session: Session, wanted: list[list[int]]) -> list[Row]:
    """Return jobs' earlier attempts, with the columns of `_ATTEMPTS`.

    Each item of `wanted` is [a number to echo in the result, a job's row id, the highest attempt
    number to read]. That maximum leaves out attempts that ended after the job's row was read.
    """
    return _in_pages(session, _ATTEMPTS, "rows", wanted)


def costs(session: Session, seqs: list[int]) -> dict[int, dict[str, float]]:
    """Map each job's row id to how many units of each rate limit it uses, if it says."""
    sql = "SELECT seq, costs FROM sooner.job WHERE seq {in :seqs BIGINT} AND costs IS NOT NULL"
    return {seq: msgspec.json.decode(text) for seq, text in _in_pages(session, sql, "seqs", seqs)}


def _in_pages(session: Session, sql: str, parameter: str, values: list[Any]) -> list[Row]:
    parts = (values[at : at + PAGE] for at in range(0, len(values), PAGE))
    return [row for part in parts for row in session.query(sql, **{parameter: part})]


def kinds_of(session: Session, seqs: list[int]) -> dict[int, Kind]:
    """Map the `kind` id of each of these jobs to the queue, task and so on that it stands for."""
    sql = f"SELECT kind, {kinds.COLUMNS} FROM sooner.job WHERE seq {{in :seqs BIGINT}}"
    return {row[0]: Kind._make(row[1:]) for row in _in_pages(session, sql, "seqs", seqs)}


def payloads(session: Session, seqs: list[int], budget: int) -> dict[int, str]:
    """Read the arguments of these jobs, in the order given, until they fill `budget` bytes."""
    where = "FROM sooner.job WHERE seq {in :seqs BIGINT} AND external IS NULL"
    found = _in_pages(session, f"SELECT seq, octet_length(payload) {where}", "seqs", seqs)
    sizes: dict[int, int] = dict(found)
    chosen = []
    for seq in seqs:
        if budget > 0 and seq in sizes:
            chosen.append(seq)
            budget -= sizes[seq]
    return dict(_in_pages(session, f"SELECT seq, payload {where}", "seqs", chosen))


def workers(session: Session, since: float, until: float) -> list[Row]:
    return session.query(_WORKERS, since=since, until=until)


def limits(session: Session, since: float, until: float) -> dict[str, tuple[LimitRule, ...]]:
    """Return each task's limits, as set by its newest worker alive from `since` to `until`."""
    texts = session.column(_LIMITS, since=since, until=until)
    return {task: own for text in texts for task, own in (decode_limits(text) or {}).items()}


def max_waits(session: Session, since: float, until: float) -> dict[str, float]:
    """Return each batched task's `max_wait`, from the same workers as `limits` reads."""
    texts = session.column(_BATCHES, since=since, until=until)
    rules = (msgspec.json.decode(text, type=dict[str, BatchRule]) for text in texts)
    return {task: rule.max_wait for own in rules for task, rule in own.items()}


def holds(session: Session, since: float, until: float, lag: float) -> list[Row]:
    return session.query(_HOLDS, since=since, until=until, lag=lag)


def pruned_before(session: Session) -> float | None:
    """If old jobs have been pruned, return the time from which job history is complete."""
    pruned: float | None = session.value(_PRUNED_BEFORE)
    return pruned
