"""Keeping claims within their limits, under a lock for each limit and tenant."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from copy import copy
from itertools import chain, islice, repeat
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from sooner.core.attempts import Claim
from sooner.core.kinds import Kind
from sooner.core.limits import EVERYONE, Allowance, LimitKey, LimitRule
from sooner.core.records import Line
from sooner.store.engines.database import Session, Statement, StorePart
from sooner.store.engines.notifications import Notification
from sooner.store.jobs.folding import NEWEST_CALL
from sooner.store.jobs.kinds import kind_id
from sooner.store.jobs.lines import FRONT, LINES, line_rows

TaskLimits = Mapping[str, Sequence[LimitRule]]  # by task
Costs = Mapping[str, float]  # of one job, by limit

_BUCKETS = """
    SELECT bucket.name, bucket.tenant, debt, paid_at, held_until
    FROM {rows name TEXT, tenant TEXT} AS wanted
    JOIN sooner.bucket ON bucket.tenant {is wanted.tenant} AND bucket.name = wanted.name
"""
_RUNNING = """
    SELECT task, tenant, count(*) FROM sooner.job
    WHERE state = 'running' AND task {in :tasks TEXT} GROUP BY task, tenant
"""
_NEWEST_COSTS = f"(SELECT costs FROM sooner.job AS newest WHERE newest.seq = {NEWEST_CALL})"
_COSTS_OF = f"SELECT seq, {_NEWEST_COSTS} FROM sooner.job WHERE seq {{in :seqs BIGINT}}"
# The row locks keep a newer call, with another cost, from being folded in before the claim.
_COSTS = f"""
    {{each {LINES} |
        SELECT kind, ready_at, seq, {_NEWEST_COSTS} {FRONT}
        ORDER BY ready_at, seq LIMIT each.count {{skip locked}}
    }}
"""
_PAY = """
    INSERT INTO sooner.bucket (name, tenant, debt, paid_at, full_at)
    SELECT * FROM {rows name TEXT, tenant TEXT, debt FLOAT, paid_at FLOAT, full_at FLOAT} AS paid
    WHERE TRUE ON CONFLICT (tenant, name)
    DO UPDATE SET debt = excluded.debt, paid_at = excluded.paid_at, full_at = excluded.full_at
"""
_HOLD = """
    INSERT INTO sooner.bucket (name, tenant, held_until) VALUES (:name, :tenant, {now} + :seconds)
    ON CONFLICT (tenant, name) DO UPDATE SET held_until = excluded.held_until
    WHERE excluded.held_until > bucket.held_until
"""
_REFUND = """
    UPDATE sooner.bucket SET debt = debt - back.amount
    FROM {rows name TEXT, tenant TEXT, amount FLOAT} AS back
    WHERE bucket.tenant {is back.tenant} AND bucket.name = back.name
"""
_REOPEN = """
    UPDATE sooner.share SET state = 'open' WHERE tenant {in :tenants TEXT} AND state = 'limited'
"""
_DROP_FULL = """
    DELETE FROM sooner.bucket WHERE {address} {in
        SELECT {address} FROM sooner.bucket WHERE full_at < {now} AND held_until < {now}
        LIMIT :batch {skip locked}
    }
    RETURNING 1
"""

_decode_costs = msgspec.json.Decoder(dict[str, float]).decode


class _Standing(NamedTuple):
    allowances: dict[LimitKey, Allowance]  # for the kinds that were asked about
    misdated: set[LimitKey]  # buckets paid "in the future", as the clock has been set back
    full: list[LimitKey]  # other tenants that are at the concurrency of one of the same limits


class Released(NamedTuple):
    """A job that was claimed, and then requeued without having started."""

    kind: Kind
    seq: int
    seconds: float  # since it was claimed


class Limits(StorePart):
    def hold(self, name: str, seconds: float, tenant: str | None = None) -> None:
        """Stop jobs under the limit `name` from starting for `seconds`, or keep a longer stop."""
        key = name, EVERYONE if tenant is None else tenant
        with self._db.transaction(_lock(key)) as session:
            session.query(_HOLD, name=name, tenant=key[1], seconds=float(seconds))

    def refund(self, limits: TaskLimits, jobs: Sequence[Released]) -> Notification:
        """Give back the rate-limit tokens of jobs that were claimed but never started.

        Tokens that have refilled since the claim are not given twice. Fast limits are skipped.
        """
        slow = [(job, limit) for job in jobs for limit in limits[job.kind.task] if limit.slow]
        amounts: defaultdict[LimitKey, float] = defaultdict(float)
        locks = (_lock(limit.key(job.kind.tenant)) for job, limit in slow)
        with self._db.transaction(*locks) as session:
            costs = session.mapping(_COSTS_OF, seqs=[job.seq for job in jobs])
            for job, limit in slow:
                cost = _decode_costs(costs.get(job.seq) or "{}").get(limit.name, 1.0)
                paid_off = job.seconds * (limit.rate or 0.0)
                amounts[limit.key(job.kind.tenant)] += max(0.0, cost - paid_off)
            session.query(_REFUND, rows=[(*key, amount) for key, amount in amounts.items()])
            session.query(_REOPEN, tenants={job.kind.tenant for job in jobs})
            session.notification.reopened = session.notification.resync = True
            return session.notification

    def allowances(self, limits: TaskLimits, kinds: Collection[Kind]) -> dict[LimitKey, Allowance]:
        """Return how much room is left in each rate or concurrency limit on these jobs."""
        with self._db.session() as session:
            return _read(session, limits, kinds).allowances


def claim_within(
    session: Session,
    limits: TaskLimits,
    picks: Sequence[Line],
    claim: Callable[[list[Line]], list[Claim]],
) -> tuple[list[Claim], dict[LimitKey, float]]:
    """Claim as many of the wanted jobs, in order, as their rate and concurrency limits allow.

    Also return when each used-up limit will next have room; infinity means when a job ends.
    """
    keys = {
        kind: [limit.key(kind.tenant) for limit in limits[kind.task]]
        for kind in dict.fromkeys(pick.kind for pick in picks)
    }
    with session.transaction(*(_lock(key) for each in keys.values() for key in each)):
        allowances, misdated, full = _read(session, limits, keys)
        lines = {pick.kind: replace(pick, count=0) for pick in picks}
        for pick in picks:
            lines[pick.kind].count += pick.count
        costed = [line for k, line in lines.items() if any(n.costed for n in limits[k.task])]
        costs = _read_costs(session, costed) if costed else {}
        granted, refused = _grant(picks, keys, costs, {k: copy(a) for k, a in allowances.items()})
        claims = claim([replace(lines[kind], count=count) for kind, count in granted.items()])

        paid, by_id = misdated, {kind_id(kind): kind for kind in granted}
        for each in claims:
            kind = by_id[each.kind_id]
            cost = costs[kind].get(each.seq, {}) if kind in costs else {}
            for key in keys[kind]:
                allowances[key].take(cost.get(key[0], 1.0))
                paid.add(key)
        buckets = [
            (*key, a.debt, a.now, a.now + a.debt / a.limit.rate + 1)
            for key, a in sorted(allowances.items())
            if key in paid and a.limit.rate
        ]
        if buckets:
            session.query(_PAY, rows=buckets)
    opening = ((key, a.opens_at(refused.get(key, 1.0)), a.now) for key, a in allowances.items())
    # Report all tenants at their concurrency limit, or the worker must try hundreds one by one.
    closed = dict.fromkeys(full if refused else (), math.inf)
    return claims, closed | {key: at for key, at, now in opening if at > now}


def drop_full_buckets(session: Session, batch: int) -> int:
    """Delete a batch of rate limits' full token buckets, since a missing row counts as full."""
    return len(session.query(_DROP_FULL, batch=batch))


def _lock(key: LimitKey) -> str:
    return f"limit {key}"


def _read(session: Session, limits: TaskLimits, kinds: Iterable[Kind]) -> _Standing:
    """Read the token buckets and running-job counts of the limits on `kinds`, in one round trip."""
    rules = {limit.key(kind.tenant): limit for kind in kinds for limit in limits.get(kind.task, ())}
    names = {name for name, _ in rules}
    wanted = [*{*rules, *((name, EVERYONE) for name in names)}]
    tasks = [t for t in limits if any(n.concurrency and n.name in names for n in limits[t])]
    counting: list[Statement] = [(_RUNNING, {"tasks": tasks})] if tasks else []
    [(now,)], buckets, *running = session.queries(
        [("SELECT {now}", {}), (_BUCKETS, {"rows": wanted}), *counting]
    )
    allowances = {key: Allowance(limit, now) for key, limit in rules.items()}
    held: dict[str, float] = {}  # by limit: until when it is paused for all tenants at once
    misdated = set()
    for name, tenant, debt, paid_at, held_until in buckets:
        if tenant == EVERYONE:
            held[name] = held_until
        if allowance := allowances.get((name, tenant)):
            allowance.refill(debt, paid_at)
            allowance.held_until = held_until
            if paid_at > now:
                misdated.add((name, tenant))
    for (name, _), allowance in allowances.items() if held else ():
        allowance.held_until = max(allowance.held_until, held.get(name, 0.0))

    room: dict[LimitKey, int] = {}
    for task, tenant, count in chain(*running):
        for limit in limits[task]:
            if allowance := allowances.get(key := limit.key(tenant)):
                allowance.running += count
            elif limit.concurrency and limit.name in names:
                room[key] = room.get(key, limit.concurrency) - count
    return _Standing(allowances, misdated, [key for key in room if room[key] <= 0])


def _read_costs(session: Session, lines: list[Line]) -> dict[Kind, dict[int, Costs]]:
    """Lock the oldest ready jobs of each of `lines`, and return what each costs its rate limits.

    Each line's start (`ready_at`, `seq`) is set to its first locked job, for the claim to use.
    """
    by_id = {kind_id(line.kind): line for line in lines}
    costs: dict[Kind, dict[int, Costs]] = {line.kind: {} for line in lines}
    for id_, ready_at, seq, text in sorted(session.query(_COSTS, each=line_rows(lines))):
        if not costs[(line := by_id[id_]).kind]:
            line.ready_at, line.seq = ready_at, seq
        costs[line.kind][seq] = _decode_costs(text) if text else {}
    return costs


def _grant(
    picks: Sequence[Line],
    keys: Mapping[Kind, list[LimitKey]],
    costs: Mapping[Kind, Mapping[int, Costs]],
    allowances: Mapping[LimitKey, Allowance],
) -> tuple[Counter[Kind], dict[LimitKey, float]]:
    """Count how many of the picked jobs fit their limits. Also return the cost each limit refused.

    Once a limit refuses a job it refuses all later ones, or cheap jobs would starve costly ones.
    """
    granted: Counter[Kind] = Counter()
    refused: dict[LimitKey, float] = {}
    ahead = {kind: iter(by_seq.values()) for kind, by_seq in costs.items()}
    for pick in picks:
        kind, own = pick.kind, keys[pick.kind]
        for cost in islice(ahead.get(kind) or repeat({}), pick.count):
            for key in own:
                allowance = allowances[key]
                if allowance.opens_at(cost.get(key[0], 1.0)) > allowance.now:
                    refused.setdefault(key, cost.get(key[0], 1.0))
            if not refused.keys().isdisjoint(own):
                break
            for key in own:
                allowances[key].take(cost.get(key[0], 1.0))
            granted[kind] += 1
    return granted, refused
