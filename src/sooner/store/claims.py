"""The hot path: settle what has ended, look at what is next, and claim what the plan names."""

import math
import os
from collections.abc import Sequence
from itertools import starmap

from msgspec import Struct

from sooner.scheduling.kind import Kind
from sooner.store import kinds
from sooner.store.engines.database import Database, Row, Session
from sooner.store.engines.notifications import Notification
from sooner.store.folding import NEWEST_PAYLOAD
from sooner.store.kinds import kind_id
from sooner.store.outcomes import settle
from sooner.store.records import Claim, Key, Limit, Line, Outcome

UNTIL_FREED = math.inf
RATE_SLACK = 0.01  # seconds' worth of starts that a rate limit lets a late worker catch up on
GIVE_WAY = 0.005  # for another worker to take its turn under a limit

_LINES = "tenant TEXT, kind BIGINT, task TEXT, count INTEGER, ready_at FLOAT, seq BIGINT"
_FRONT = """
    FROM sooner.job
    WHERE state = 'ready' AND tenant = each.tenant AND kind = each.kind
        AND (ready_at, seq) >= (each.ready_at, each.seq)
        AND (expires_at IS NULL OR attempt > 0 OR expires_at > {now})
"""
_PEEK = f"""
    {{each {_LINES} | SELECT kind, ready_at, seq {_FRONT} ORDER BY ready_at, seq LIMIT each.count}}
"""
_CLAIM = f"""
    UPDATE sooner.job
    SET state = 'running', token = :token, worker = :worker, attempt = attempt + 1,
        started_at = {{now}}, lease_until = {{now}} + CAST(:lease AS FLOAT),
        limited = :limited
    WHERE {{unsynced}} AND {{address}} {{in {{each {_LINES} |
        SELECT {{address}} {_FRONT} AND task = each.task AND NOT EXISTS (
            SELECT 1 FROM sooner.hold
            WHERE until IS NULL AND hold.name = CASE scope WHEN 'queue' THEN queue ELSE task END
        )
        ORDER BY ready_at, seq LIMIT each.count {{skip locked}}
    }}}}
    RETURNING ready_at, seq, token, kind, id, attempt, failures, crashes, losses, enqueued_at,
        size, CAST(linked OR limited AS INTEGER), CASE WHEN fold_key IS NULL THEN payload END
"""
# The claim's own statement could not tell: it does not see a fold that commits as it runs.
_PAYLOADS = f"SELECT seq, {NEWEST_PAYLOAD} FROM sooner.job WHERE seq {{in :seqs BIGINT}}"
_EXTEND = """
    UPDATE sooner.job SET lease_until = {now} + :lease
    WHERE {unsynced} AND seq {in
        SELECT job.seq FROM {rows seq BIGINT, token BIGINT} AS claim
        JOIN sooner.job ON job.seq {is claim.seq}
        WHERE job.token = claim.token AND finished_at IS NULL %s
    }
    RETURNING seq, token, cancelling
"""
_RUNNING = "SELECT count(*) FROM sooner.job WHERE state = 'running' AND task = :task"
_RIVAL = """
    SELECT 1 FROM sooner.hold
    WHERE worker {in SELECT id FROM sooner.worker_session WHERE lease_until > {now}}
        AND worker <> :worker
        AND reason = 'limit' AND scope = 'task' AND name = :task AND until > {now} - 2
    LIMIT 1
"""
_MOVE_MARK = """
    INSERT INTO sooner.mark (name, at) VALUES (:name, :at)
    ON CONFLICT (name) DO UPDATE SET at = excluded.at
"""


class ClaimRequest(Struct):
    """What a worker wants to claim."""

    worker: int
    lines: list[Line] = []
    limited: dict[str, tuple[Limit, list[Line]]] = {}  # by task
    lease: float | None = None  # give each job a lease of its own, apart from the worker's
    polite: set[str] = set()  # limited tasks of which another worker that waits may go first


class Claimed(Struct):
    claims: list[Claim]  # each kind's oldest first
    limited: dict[str, float]  # tasks now at their limit, and until when: a time, or UNTIL_FREED


class Claims:
    def __init__(self, db: Database) -> None:
        self._db = db

    def settle(self, outcomes: Sequence[Outcome]) -> tuple[set[Key], Notification]:
        """Return the claims whose outcomes were accepted, and what those set in motion."""
        with self._db.session() as session:
            return settle(session, outcomes), session.notification

    def heads(self) -> dict[Kind, float]:
        with self._db.session() as session:
            return kinds.heads(session)

    def peek(self, lines: Sequence[Line]) -> list[tuple[int, float, int]]:
        """Return `kind_id, ready_at, seq` for the jobs at the front of these lines."""
        with self._db.session() as session:
            return session.query(_PEEK, each=_tuples(lines))

    def claim(self, order: ClaimRequest) -> Claimed:
        with self._db.session() as session, session.group(durable=False):
            done = Claimed(_claim(session, order, order.lines, limited=False), {})
            if order.limited:
                with session.transaction(*(f"limit {task}" for task in order.limited)):
                    for task in order.limited:
                        _claim_within_limit(session, order, task, done)
            return done

    def extend(self, keys: Sequence[Key], lease: float) -> dict[Key, bool]:
        """Renew jobs' own leases. For each claim that still holds, say if it was cancelled."""
        # One locked job must not cost the others their leases, so
        # it waits for a row only while it has no other.
        with self._db.session() as session, session.group(durable=False):
            rows = session.query(_EXTEND % "{skip locked}", rows=list(keys), lease=lease)
            for key in {*keys} - {row[:2] for row in rows}:
                rows += session.query(_EXTEND % "{for update}", rows=[key], lease=lease)
        return {(seq, token): bool(cancelling) for seq, token, cancelling in rows}


def _claim(
    session: Session, order: ClaimRequest, lines: list[Line], *, limited: bool
) -> list[Claim]:
    if not lines:
        return []
    rows = session.query(
        _CLAIM,
        each=_tuples(lines),
        token=int.from_bytes(os.urandom(8)) >> 1,
        worker=order.worker,
        lease=order.lease,
        limited=limited,
    )
    rows.sort()
    claims = list(starmap(Claim, rows))
    if primaries := [claim for claim in claims if not claim.payload]:
        payloads = session.mapping(_PAYLOADS, seqs=[claim.seq for claim in primaries])
        for claim in primaries:
            claim.payload = payloads[claim.seq]
    return claims


def _claim_within_limit(session: Session, order: ClaimRequest, task: str, done: Claimed) -> None:
    limit, lines = order.limited[task]
    now = session.now()
    if task in order.polite and session.query(_RIVAL, worker=order.worker, task=task):
        done.limited[task] = now + GIVE_WAY
        return
    slots = starts = math.inf
    if limit.concurrency is not None:
        slots = limit.concurrency - session.value(_RUNNING, task=task)
    if limit.rate is not None:
        mark = session.value("SELECT at FROM sooner.mark WHERE name = :name", name=f"rate {task}")
        next_start = max(mark + 1 / limit.rate, now - RATE_SLACK) if mark else now
        starts = math.floor((now - next_start) * limit.rate) + 1

    room, allowed = min(slots, starts), []
    for line in lines:
        if (count := int(min(line.count, room))) > 0:
            allowed.append(Line(line.kind, count, line.ready_at, line.seq))
            room -= count
    claims = _claim(session, order, allowed, limited=True)
    done.claims += claims

    if limit.rate is not None:
        next_start += len(claims) / limit.rate
        if claims:
            session.query(_MOVE_MARK, name=f"rate {task}", at=next_start - 1 / limit.rate)
        if len(claims) >= starts:
            done.limited[task] = next_start
    if len(claims) >= slots:
        done.limited[task] = UNTIL_FREED


def _tuples(lines: Sequence[Line]) -> list[Row]:
    return [
        (line.kind.tenant, kind_id(line.kind), line.kind.task, line.count, line.ready_at, line.seq)
        for line in lines
    ]
