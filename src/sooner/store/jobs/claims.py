"""The hot path: record how attempts ended, look at the next jobs, and claim the chosen ones."""

import math
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate, groupby, starmap
from operator import itemgetter

from msgspec import Struct, field

from sooner.core.attempts import Claim, Key, Outcome, Stored
from sooner.core.kinds import Kind
from sooner.core.limits import LimitKey, TaskLimits
from sooner.core.records import BatchRule, Line
from sooner.scheduling.division import Demand
from sooner.scheduling.policy import Run
from sooner.store.engines.database import Session, StorePart, in_session
from sooner.store.engines.notifications import Notification
from sooner.store.jobs import kinds
from sooner.store.jobs.batches import Batcher
from sooner.store.jobs.folding import NEWEST_CALL, NEWEST_PAYLOAD
from sooner.store.jobs.kinds import kind_id
from sooner.store.jobs.lines import CLAIMABLE, FRONT, HEADS, LINES, LineHead, by_kind, line_rows
from sooner.store.jobs.outcomes import settle
from sooner.store.sharing import shares
from sooner.store.sharing.limited_claims import claim_within
from sooner.store.vacuum.bookmarks import READY, RUNNING, SCHEDULED, UNADMITTED

# A worker that has only just heard of a line has no cursor for it yet.
_START = f"coalesce(nullif(each.ready_at, 0), {READY.front('each.tenant', 'each.kind')})"
_PEEK = f"""
    {{each {LINES} |
        SELECT kind, ready_at, seq {FRONT.replace("each.ready_at", _START)}
        ORDER BY ready_at, seq LIMIT each.count
    }}
"""
# A claim under a lock, a coalescing key or a concurrency limit waits for the disk. If a crash undid
# it, the jobs that it keeps out would start beside it.
_START = """
    UPDATE sooner.job
    SET state = 'running', worker = :worker, attempt = attempt + 1, token = CASE
            WHEN fold_key IS NULL AND lock_key IS NULL THEN CAST(:token AS BIGINT)
            WHEN {synced} THEN :token
        END,
        started_at = {now}, lease_until = {now} + CAST(:lease AS FLOAT), limited = :limited
"""
_SYNC = "CASE WHEN :limited THEN {synced} ELSE {unsynced} END"
_CLAIMED = """
    RETURNING ready_at, seq, token, kind, id, attempt, failures, crashes, losses, enqueued_at, size,
        CAST(linked AS INTEGER),
        CASE WHEN fold_key IS NULL AND octet_length(payload) <= :max_each THEN payload END, meta,
        CASE WHEN flow_since IS NULL THEN 0 WHEN cancelling THEN 2 ELSE 1 END
"""
_CLAIM = f"""
    {_START}, batch = NULL, overtook = CASE WHEN :mixed THEN (
            SELECT CASE WHEN count(*) = 0 THEN CAST(:mark AS INTEGER) ELSE max(other.mark) END
            FROM {{rows kind BIGINT, mark INTEGER}} AS other WHERE other.kind = job.kind
        ) ELSE :mark END
    WHERE {_SYNC} AND {{address}} {{in {{each {LINES} |
        SELECT {{address}} {CLAIMABLE} ORDER BY ready_at, seq LIMIT each.count {{skip locked}}
    }}}}
    {_CLAIMED}
"""
_CLAIM_CALLS = f"""
    {_START}, batch = chosen.leader, overtook = chosen.mark
    FROM {{rows member BIGINT, leader BIGINT, mark INTEGER}} AS chosen
    WHERE {_SYNC} AND job.seq {{is chosen.member}}
    {_CLAIMED}
"""
_SIZES = f"SELECT seq, octet_length({NEWEST_PAYLOAD}) FROM sooner.job WHERE seq {{in :seqs BIGINT}}"
_POLL = f"""
    SELECT timers.*, heads.* FROM (
        SELECT {SCHEDULED.first()} AS due,
            {shares.NEXT_OPENING} AS opening,
            (SELECT seq FROM {UNADMITTED} ORDER BY seq LIMIT 1) IS NOT NULL AS unadmitted,
            {shares.HAS_ARRIVALS} OR {shares.HAS_OPEN} AS tenants
    ) AS timers LEFT JOIN ({HEADS}) AS heads ON TRUE
"""
# A worker refills a slot before it stores the last outcome, so it can show more jobs than slots.
# The excess is taken from its overtakers: counting one too many would give a slot to a long job.
_ELSEWHERE = f"""
    SELECT ready_at, started_at, overtook, {kinds.COLUMNS} FROM (
        SELECT ready_at, started_at, overtook, {kinds.COLUMNS}, worker,
            row_number() OVER (PARTITION BY worker ORDER BY overtook, started_at DESC) AS slot
        FROM sooner.job WHERE {RUNNING} AND overtook IS NOT NULL AND worker <> :worker
    ) AS run
    WHERE (:everywhere OR queue {{in :queues TEXT}}) AND (
        slot = 1
        OR slot <= coalesce((SELECT slots FROM sooner.worker_session WHERE id = run.worker), slot)
    )
"""
# `_CLAIM` returns no arguments for a large job. Nor does it for a coalesced one, as it cannot see a
# newer call that is merged in while the statement runs. This reads the arguments afterwards.
_PAYLOADS = f"""
    SELECT claimed.seq, claimed.token, coalesce(claimed.flow_payload, payload), meta
    FROM (
        SELECT seq, token, flow_payload, {NEWEST_CALL} AS newest
        FROM sooner.job WHERE seq {{in :seqs BIGINT}}
    ) AS claimed
    JOIN sooner.job ON job.seq {{is claimed.newest}}
"""
_EXTEND = """
    UPDATE sooner.job SET lease_until = {now} + :lease
    WHERE {unsynced} AND seq {in
        SELECT job.seq FROM {rows seq BIGINT, token BIGINT} AS claim
        JOIN sooner.job ON job.seq {is claim.seq}
        WHERE job.token = claim.token AND finished_at IS NULL %s
    }
    RETURNING seq, token, cancelling
"""


class ClaimRequest(Struct):
    """What a worker wants to claim."""

    worker: int
    lines: list[Line] = []  # of the tasks that have no limits
    limited: list[Line] = []  # of the other tasks, in the order of the plan
    limits: TaskLimits = {}
    marks: dict[Kind, int] = {}  # values for the `overtook` column, from `Policy.take`
    lease: float | None = None  # give each job a lease of its own, apart from the worker's
    demand: Demand = field(default_factory=Demand)
    max_bytes: int = 1 << 30  # of arguments, unless the first job alone has more
    batches: dict[str, BatchRule] = {}  # by task; the lines of these tasks count calls
    mixable: list[Line] = []  # whose jobs may fill up other tenants' calls


class Claimed(Struct):
    claims: list[Claim]  # the oldest first
    limited: dict[LimitKey, float]  # when each used-up limit has room again; inf: at a job's end
    over_budget: list[Claim] = []  # claimed, but not read: the caller must release these
    bytes: int = 0  # of the arguments in `claims`
    filling: dict[Kind, float] = {}  # until when each batched line waits for more jobs


class Poll(Struct):
    """The state of the store, for a worker that may have missed a notification."""

    lines: dict[Kind, LineHead]  # the oldest ready job of each kind that has no tenant
    due: float  # when a scheduled job is next due, or a tenant's limit opens
    unadmitted: bool  # a job from a caller's transaction is blocked until maintenance checks it
    tenants: bool  # some tenant has ready jobs


class _RollBack(Exception):
    pass


class Claims(StorePart):
    heads = in_session(kinds.heads)

    def settle(self, outcomes: Sequence[Outcome]) -> tuple[Stored, Notification]:
        """Store how attempts ended. Return the outcomes accepted, and the news sent to others."""
        with self._db.session() as session:
            return settle(session, outcomes), session.notification

    def dry_run(self, outcome: Outcome) -> None:
        """Raise any error that storing this outcome would raise, but roll the write back."""
        with suppress(_RollBack), self._db.transaction() as session:
            settle(session, [outcome])
            raise _RollBack

    def poll(self) -> Poll:
        rows = self._db.query(_POLL, rows=[("",)])
        *times, unadmitted, tenants = rows[0][:4]
        heads = by_kind(row[4:] for row in rows if row[4] is not None)
        return Poll(heads, min(at or math.inf for at in times), bool(unadmitted), bool(tenants))

    def running_elsewhere(self, worker: int, queues: Sequence[str] | None) -> list[Run]:
        """Return other workers' running jobs in these queues, except those expected to be tiny."""
        rows = self._db.query(_ELSEWHERE, worker=worker, everywhere=not queues, queues=queues or ())
        return [Run(Kind._make(row[3:]), *row[:3]) for row in rows]

    def peek(self, lines: Sequence[Line]) -> list[tuple[list[float], int]]:
        """For each of `lines`, return when its oldest jobs became ready, and the first's `seq`."""
        fronts = {}
        rows = sorted(self._db.query(_PEEK, each=line_rows(lines)))
        for kind, [*front] in groupby(rows, itemgetter(0)):
            fronts[kind] = [row[1] for row in front], front[0][2]
        return [fronts.get(kind_id(line.kind), ([], 0)) for line in lines]

    def claim(self, request: ClaimRequest) -> Claimed:
        with self._db.session() as session, session.group(durable=False):
            done = Claimed(_claim(session, request, request.lines, False), {})
            batcher = Batcher(session, request.batches, request.limits, request.mixable)
            if batched := [line for line in request.lines if line.kind.task in request.batches]:
                with session.transaction(*(f"batch {line.kind.task}" for line in batched)):
                    batcher.form(batched, {})
                    done.claims += _claim_calls(session, request, batcher, batched, False)

            def claim(lines: list[Line], counted: bool) -> list[Claim]:
                calls = _claim_calls(session, request, batcher, lines, counted)
                return _claim(session, request, lines, counted) + calls

            if request.limited:
                wanted = request.limits, request.limited, request.demand
                more, done.limited = claim_within(session, *wanted, batcher.form, claim)
                done.claims += more
            _load_payloads(session, done, request.max_bytes)
            done.filling = batcher.filling
            return done

    def extend(self, keys: Sequence[Key], lease: float) -> dict[Key, bool]:
        """Renew these jobs' leases. Map each claim still valid to whether its job is cancelled."""
        # Skip locked rows at first: while we waited for one, the other leases could run out.
        with self._db.session() as session, session.group(durable=False):
            rows = session.query(_EXTEND % "{skip locked}", rows=list(keys), lease=lease)
            for key in {*keys} - {row[:2] for row in rows}:
                rows += session.query(_EXTEND % "{for update}", rows=[key], lease=lease)
        return {(seq, token): bool(cancelling) for seq, token, cancelling in rows}


def _claim(
    session: Session, request: ClaimRequest, lines: list[Line], limited: bool
) -> list[Claim]:
    if not (lines := [line for line in lines if line.kind.task not in request.batches]):
        return []
    # Each job searches the list of marks, so the list leaves out the commonest.
    marks = [request.marks.get(line.kind) for line in lines]
    usual = max(set(marks), key=marks.count)
    others = [(kind_id(n.kind), m) for n, m in zip(lines, marks, strict=True) if m != usual]
    return _start(
        session,
        _CLAIM,
        request,
        limited=limited,
        each=line_rows(lines),
        mark=usual,
        mixed=bool(others),
        rows=others,
        max_each=request.max_bytes // max(1, sum(line.count for line in lines)),
    )


def _claim_calls(
    session: Session, request: ClaimRequest, batcher: Batcher, lines: list[Line], limited: bool
) -> list[Claim]:
    """Claim the first `count` calls that were formed for each line, within the request's bytes."""
    calls = [(n.kind, call) for n in lines for call in batcher.calls.get(n.kind, [])[: n.count]]
    totals = accumulate(sum(job.bytes for job in call.jobs) for _, call in calls)
    if not (calls := calls[: max(1, sum(total <= request.max_bytes for total in totals))]):
        return []
    rows = [
        (job.seq, call.jobs[0].seq, request.marks.get(kind, 0) if job is call.jobs[0] else None)
        for kind, call in calls
        for job in (*call.jobs, *call.waiting)
    ]
    found = _start(session, _CLAIM_CALLS, request, limited=limited, rows=rows, max_each=1 << 30)
    _load_payloads(session, Claimed(found, {}), sys.maxsize)
    claims = {claim.seq: claim for claim in found}
    return [call.claim(kind, claims) for kind, call in calls]


def _start(session: Session, sql: str, request: ClaimRequest, **more: object) -> list[Claim]:
    token = int.from_bytes(os.urandom(8)) >> 1
    rows = session.query(sql, token=token, worker=request.worker, lease=request.lease, **more)
    rows.sort()
    return list(starmap(Claim, rows))


def _load_payloads(session: Session, done: Claimed, max_bytes: int) -> None:
    """Read the arguments that claimed jobs lack. Jobs past `max_bytes` go to `done.over_budget`.

    A claim is dropped if its row is gone or has another token, as after restoring a backup.
    """
    missing = [claim.seq for claim in done.claims if not claim.payload]
    if missing and len(done.claims) > 1:
        sizes = session.mapping(_SIZES, seqs=missing)
        totals = accumulate(sizes.get(c.seq) or len(c.payload or "") for c in done.claims)
        count = max(1, sum(total <= max_bytes for total in totals))
        done.claims, done.over_budget = done.claims[:count], done.claims[count:]
    if missing and (unread := [claim for claim in done.claims if not claim.payload]):
        rows = session.query(_PAYLOADS, seqs=[claim.seq for claim in unread])
        calls = {row[:2]: row[2:] for row in rows}
        for claim in unread:
            claim.payload, claim.meta = calls.get((claim.seq, claim.token), ("", None))
        done.claims = [claim for claim in done.claims if claim.payload]
    done.bytes = sum([len(claim.payload) for claim in done.claims])
