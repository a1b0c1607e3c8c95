"""The hot path: settle what has ended, look at what is next, and claim what the plan names."""

import math
import os
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate, starmap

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
        SELECT {{address}} {_FRONT} AND task = each.task AND external IS NULL AND NOT EXISTS (
            SELECT 1 FROM sooner.hold
            WHERE until IS NULL AND hold.name = CASE scope WHEN 'queue' THEN queue ELSE task END
        )
        ORDER BY ready_at, seq LIMIT each.count {{skip locked}}
    }}}}
    RETURNING ready_at, seq, token, kind, id, attempt, failures, crashes, losses, enqueued_at, size,
        CAST(linked OR limited AS INTEGER),
        CASE WHEN fold_key IS NULL AND octet_length(payload) <= :share THEN payload END
"""
_SIZES = f"SELECT seq, octet_length({NEWEST_PAYLOAD}) FROM sooner.job WHERE seq {{in :seqs BIGINT}}"
_POLL = f"""
    SELECT due, unadmitted, heads.* FROM (
        SELECT (SELECT min(ready_at) FROM sooner.job WHERE state = 'scheduled') AS due,
            EXISTS (SELECT 1 FROM sooner.job WHERE state = 'blocked' AND unmet = -1) AS unadmitted
    ) AS timers LEFT JOIN ({kinds._HEADS} AND external IS NULL) AS heads ON TRUE
"""
# For a job that is large or coalesced: a claim does not see a fold that commits as it runs.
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
    max_bytes: int = 1 << 30  # of arguments, unless the first job alone has more


class Claimed(Struct):
    claims: list[Claim]  # each kind's oldest first
    limited: dict[str, float]  # tasks now at their limit, and until when: a time, or UNTIL_FREED
    over_budget: list[Claim] = []  # claimed, but not read: the caller must release these
    bytes: int = 0  # of the arguments in `claims`


class _RollBack(Exception):
    pass


class Claims:
    def __init__(self, db: Database) -> None:
        self._db = db

    def settle(self, outcomes: Sequence[Outcome]) -> tuple[set[Key], Notification]:
        """Return the claims whose outcomes were accepted, and what those set in motion."""
        with self._db.session() as session:
            return settle(session, outcomes), session.notification

    def rehearse(self, outcome: Outcome) -> None:
        """Raise whatever settling this outcome would, and change nothing."""
        with suppress(_RollBack), self._db.transaction() as session:
            settle(session, [outcome])
            raise _RollBack

    def heads(self) -> dict[Kind, float]:
        with self._db.session() as session:
            return kinds.heads(session)

    def poll(self) -> tuple[dict[Kind, float], float | None, bool]:
        """Return the heads of our own lines, the next due time, and if any job awaits admission."""
        with self._db.session() as session:
            rows = session.query(_POLL)
        heads = {Kind._make(row[2:-1]): row[-1] for row in rows if row[-1] is not None}
        return heads, rows[0][0], bool(rows[0][1])

    def peek(self, lines: Sequence[Line]) -> list[tuple[int, float, int]]:
        """Return `kind_id, ready_at, seq` for the jobs at the front of these lines."""
        with self._db.session() as session:
            return session.query(_PEEK, each=_tuples(lines))

    def claim(self, request: ClaimRequest) -> Claimed:
        with self._db.session() as session, session.group(durable=False):
            done = Claimed(_claim(session, request, request.lines, limited=False), {})
            if request.limited:
                with session.transaction(*(f"limit {task}" for task in request.limited)):
                    for task in request.limited:
                        _claim_within_limit(session, request, task, done)
            _load_payloads(session, done, request.max_bytes)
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
    session: Session, request: ClaimRequest, lines: list[Line], *, limited: bool
) -> list[Claim]:
    if not lines:
        return []
    rows = session.query(
        _CLAIM,
        each=_tuples(lines),
        token=int.from_bytes(os.urandom(8)) >> 1,
        worker=request.worker,
        lease=request.lease,
        limited=limited,
        share=request.max_bytes // max(1, sum(line.count for line in lines)),
    )
    rows.sort()
    return list(starmap(Claim, rows))


def _load_payloads(session: Session, done: Claimed, max_bytes: int) -> None:
    """Read the arguments that the claim left out, as far as the budget goes."""
    missing = [claim.seq for claim in done.claims if not claim.payload]
    if missing and len(done.claims) > 1:
        sizes = session.mapping(_SIZES, seqs=missing)
        totals = accumulate(sizes.get(claim.seq) or len(claim.payload) for claim in done.claims)
        count = max(1, sum(total <= max_bytes for total in totals))
        done.claims, done.over_budget = done.claims[:count], done.claims[count:]
    if unread := [claim for claim in done.claims if not claim.payload] if missing else []:
        payloads = session.mapping(_PAYLOADS, seqs=[claim.seq for claim in unread])
        for claim in unread:
            claim.payload = payloads[claim.seq]
    done.bytes = sum([len(claim.payload) for claim in done.claims])


def _claim_within_limit(session: Session, request: ClaimRequest, task: str, done: Claimed) -> None:
    limit, lines = request.limited[task]
    now = session.now()
    if task in request.polite and session.query(_RIVAL, worker=request.worker, task=task):
        done.limited[task] = now + GIVE_WAY
        return
    slots = starts = math.inf
    if limit.concurrency is not None:
        slots = limit.concurrency - session.value(_RUNNING, task=task)
    if limit.rate is not None:
        mark = session.value("SELECT at FROM sooner.mark WHERE name = :name", name=f"rate {task}")
        if mark and mark > now:  # the clock has stepped back
            session.query(_MOVE_MARK, name=f"rate {task}", at=(mark := now))
        next_start = max(mark + 1 / limit.rate, now - RATE_SLACK) if mark else now
        starts = math.floor((now - next_start) * limit.rate) + 1

    room, allowed = min(slots, starts), []
    for line in lines:
        if (count := int(min(line.count, room))) > 0:
            allowed.append(Line(line.kind, count, line.ready_at, line.seq))
            room -= count
    claims = _claim(session, request, allowed, limited=True)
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
