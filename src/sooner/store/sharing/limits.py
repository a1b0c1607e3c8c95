"""Reading and changing what is used of limits, under a lock for each limit and tenant."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import repeat
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from sooner.core.kinds import Kind
from sooner.core.limits import EVERYONE, Allowance, LimitKey, LimitRule, TaskLimits
from sooner.scheduling.division import Ledger
from sooner.scheduling.policies import Settings
from sooner.scheduling.turns import LimitGroup, Turns, limit_groups, party_of
from sooner.store.engines.database import Row, Session, Statement, StorePart
from sooner.store.engines.notifications import Notification
from sooner.store.jobs.folding import NEWEST_CALL
from sooner.store.sharing.usage import read_usage, write_usage
from sooner.store.vacuum.bookmarks import RUNNING
from sooner.support.grouping import grouped

SIZES = "concurrency", "rate", "burst"  # what a tenant may have of its own under a limit

_BUCKETS = """
    SELECT bucket.name, bucket.tenant, debt, largest, paid_at, held_until, ledger
    FROM {rows name TEXT, tenant TEXT} AS wanted
    JOIN sooner.bucket ON bucket.tenant {is wanted.tenant} AND bucket.name = wanted.name
"""
_OWN_RULES = """
    SELECT own.name, own.tenant, concurrency, rate, burst
    FROM {rows name TEXT, tenant TEXT} AS wanted
    JOIN sooner.tenant_limit AS own ON own.tenant {is wanted.tenant} AND own.name = wanted.name
"""
_SET = """
    INSERT INTO sooner.tenant_limit (name, tenant, concurrency, rate, burst)
    VALUES (:name, :tenant, :concurrency, :rate, :burst)
"""
_RESET = "DELETE FROM sooner.tenant_limit WHERE tenant = :tenant AND name = :name RETURNING 1"
_RUNNING = f"""
    SELECT task, tenant, count(DISTINCT coalesce(batch, seq)) FROM sooner.job
    WHERE {RUNNING} AND task {{in :tasks TEXT}} GROUP BY task, tenant
"""
NEWEST_COSTS = f"(SELECT costs FROM sooner.job AS newest WHERE newest.seq = {NEWEST_CALL})"
_COSTS_OF = f"SELECT seq, {NEWEST_COSTS} FROM sooner.job WHERE seq {{in :seqs BIGINT}}"
_PAY = """
    INSERT INTO sooner.bucket (name, tenant, debt, largest, paid_at, full_at)
    SELECT * FROM {rows
        name TEXT, tenant TEXT, debt FLOAT, largest FLOAT, paid_at FLOAT, full_at FLOAT
    } AS paid
    WHERE TRUE ON CONFLICT (tenant, name) DO UPDATE SET debt = excluded.debt,
        largest = excluded.largest, paid_at = excluded.paid_at, full_at = excluded.full_at
"""
# If no job was claimed, nothing in the transaction is worth a wait for the disk.
_SAVE_LEDGER = """
    INSERT INTO sooner.bucket (name, tenant, ledger)
    SELECT :name, :tenant, :ledger WHERE CASE WHEN :claimed THEN TRUE ELSE {unsynced} END
    ON CONFLICT (tenant, name) DO UPDATE SET ledger = excluded.ledger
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
    UPDATE sooner.share SET state = 'open'
    WHERE {current share} AND tenant {in :tenants TEXT} AND state = 'limited'
    RETURNING 1
"""
_DROP_FULL = """
    DELETE FROM sooner.bucket WHERE {address} {in
        SELECT {address} FROM sooner.bucket
        WHERE full_at < {now} AND held_until < {now} AND ledger IS NULL
        LIMIT :batch {skip locked}
    }
    RETURNING 1
"""

decode_costs = msgspec.json.Decoder(dict[str, float]).decode
_decode_ledger = msgspec.json.Decoder(Ledger).decode


class Standing(NamedTuple):
    now: float
    allowances: dict[LimitKey, Allowance]  # for the kinds that were asked about
    misdated: set[LimitKey]  # buckets paid "in the future", as the clock has been set back
    others: dict[LimitKey, Allowance]  # other tenants that run jobs under the same limits
    ledgers: dict[LimitGroup, Ledger]


class Released(NamedTuple):
    """A job or a batched call that was claimed, and then requeued without having started."""

    kind: Kind
    seqs: list[int]
    seconds: float  # since it was claimed


class Limits(StorePart):
    def hold(self, name: str, seconds: float, tenant: str | None = None) -> None:
        """Stop jobs under the limit `name` from starting for `seconds`, or keep a longer stop."""
        key = name, EVERYONE if tenant is None else tenant
        with self._db.transaction(_lock(key)) as session:
            session.query(_HOLD, name=name, tenant=key[1], seconds=float(seconds))

    def set(self, rule: LimitRule, tenant: str, sizes: Mapping[str, float] | None) -> bool:
        """Give a tenant its own `sizes` of a limit, or with None drop them. Say if it had any.

        What the tenant has spent stays spent, and is paid off at the old rate up to now.
        """
        key = rule.key(tenant)
        with self._db.transaction(_lock(key)) as session:
            allowance = _allowance(session, rule, tenant)
            rows = session.query(_OWN_RULES, rows=[key])
            session.query(_RESET, name=rule.name, tenant=tenant)
            own = dict(zip(SIZES, rows[0][2:] if rows else repeat(None), strict=False))
            if sizes is not None:
                session.query(_SET, name=rule.name, tenant=tenant, **own | dict(sizes))
            allowance.limit = rule if sizes is None else _resized(allowance.limit, sizes)
            session.queries([*pay({key: allowance}), (_REOPEN, {"tenants": [tenant]})])
            session.notification.reopened = session.notification.resync = True
        return bool(rows)

    def of_tenant(self, rule: LimitRule, tenant: str) -> LimitRule:
        with self._db.session() as session:
            return _allowance(session, rule, tenant).limit

    def charge(self, limits: TaskLimits, rule: LimitRule, kind: Kind, amount: float) -> None:
        """Add `amount`, which may be negative, to what a running job has spent of a rate."""
        key = rule.key(kind.tenant)
        group = None if rule.per_tenant else limit_groups(limits).get(kind.task)
        groups = [group] if group else []
        with self._db.transaction(*locks_on([key], groups)) as session:
            standing = read_standing(session, {kind.task: [rule]}, [kind], groups)
            allowance = standing.allowances[key]
            allowance.debt = max(0.0, max(0.0, allowance.debt) + amount)
            writes = pay({key: allowance})
            if group and rule.rate and rule.name in (ledger := standing.ledgers[group]).scarce:
                party = party_of(kind)
                usage = Turns(ledger.lanes, read_usage(session, group, [party]), 0.0).usage(party)
                usage.correction += amount / rule.rate
                writes += [*write_usage(group, {party: usage}), save_ledger(group, ledger, True)]
            session.queries(writes)
            if amount < 0:
                session.notification.freed.add((kind.task, kind.tenant))
                if rule.per_tenant:
                    reopened = session.query(_REOPEN, tenants=[kind.tenant])
                    session.notification.reopened = bool(reopened)

    def refund(self, limits: TaskLimits, jobs: Sequence[Released]) -> Notification:
        """Give back the rate-limit tokens of jobs that were claimed but never started.

        Tokens that have refilled since the claim are not given twice. Fast limits are skipped.
        """
        slow = [(job, limit) for job in jobs for limit in limits[job.kind.task] if limit.slow]
        amounts: defaultdict[LimitKey, float] = defaultdict(float)
        locks = (_lock(limit.key(job.kind.tenant)) for job, limit in slow)
        with self._db.transaction(*locks) as session:
            texts = session.mapping(_COSTS_OF, seqs=[seq for job in jobs for seq in job.seqs])
            for job, limit in slow:
                costs = (decode_costs(texts.get(seq) or "{}") for seq in job.seqs)
                cost = sum([each[limit.name] for each in costs if limit.name in each] or [1.0])
                paid_off = job.seconds * (limit.rate or 0.0)
                amounts[limit.key(job.kind.tenant)] += max(0.0, cost - paid_off)
            session.query(_REFUND, rows=[(*key, amount) for key, amount in amounts.items()])
            session.query(_REOPEN, tenants={job.kind.tenant for job in jobs})
            session.notification.reopened = session.notification.resync = True
            return session.notification

    def turns(self, limits: TaskLimits, kinds: Collection[Kind]) -> dict[LimitGroup, Turns]:
        """Return what these jobs' priorities and tenants have had of their shared limits."""
        groups = limit_groups(limits)
        wanted = grouped((k for k in kinds if k.task in groups), lambda kind: groups[kind.task])
        found = {}
        with self._db.session() as session:
            for group, ledger in read_standing(session, limits, (), wanted).ledgers.items():
                usage = read_usage(session, group, set(map(party_of, wanted[group])))
                found[group] = Turns(ledger.lanes, usage, Settings().lane_share)
        return found

    def allowances(self, limits: TaskLimits, kinds: Collection[Kind]) -> dict[LimitKey, Allowance]:
        """Return how much room is left in each rate or concurrency limit on these jobs."""
        with self._db.session() as session:
            return read_standing(session, limits, kinds).allowances


def drop_full_buckets(session: Session, batch: int) -> int:
    """Delete a batch of rate limits' full token buckets, since a missing row counts as full."""
    return len(session.query(_DROP_FULL, batch=batch))


def _lock(key: LimitKey) -> str:
    return f"limit {key}"


def locks_on(keys: Iterable[LimitKey], groups: Iterable[LimitGroup]) -> set[str]:
    return {*map(_lock, keys), *(_lock((group.name, EVERYONE)) for group in groups)}


def _allowance(session: Session, rule: LimitRule, tenant: str) -> Allowance:
    standing = read_standing(session, {"": [rule]}, [Kind("", 0, "", tenant=tenant)])
    return standing.allowances[rule.key(tenant)]


def with_own_sizes(
    session: Session, rules: Mapping[LimitKey, LimitRule]
) -> dict[LimitKey, LimitRule]:
    """Return those of `rules` for which the tenant has sizes of its own, with those sizes."""
    return _own_rules(rules, session.query(_OWN_RULES, rows=list(rules)))


def _own_rules(
    rules: Mapping[LimitKey, LimitRule], rows: Iterable[Row]
) -> dict[LimitKey, LimitRule]:
    return {
        row[:2]: _resized(rules[row[:2]], dict(zip(SIZES, row[2:], strict=True))) for row in rows
    }


def _resized(rule: LimitRule, sizes: Mapping[str, float | None]) -> LimitRule:
    own = replace(rule, **{name: size for name, size in sizes.items() if size is not None})
    scaled = rule.most and rule.rate and own.rate and rule.most * (own.rate / rule.rate)
    return replace(own, most=own.burst or scaled or rule.most)


def pay(allowances: Mapping[LimitKey, Allowance]) -> list[Statement]:
    rows = [
        (*key, each.debt, each.largest, each.now, each.now + each.debt / each.limit.rate + 1)
        for key, each in sorted(allowances.items())
        if each.limit.rate
    ]
    return [(_PAY, {"rows": rows})] if rows else []


def save_ledger(group: LimitGroup, ledger: Ledger, claimed: bool) -> Statement:
    text = msgspec.json.encode(ledger).decode()
    return _SAVE_LEDGER, {
        "name": group.name,
        "tenant": EVERYONE,
        "ledger": text,
        "claimed": claimed,
    }


def read_standing(
    session: Session, limits: TaskLimits, kinds: Iterable[Kind], groups: Collection[LimitGroup] = ()
) -> Standing:
    """Read the buckets and running-job counts of the limits on `kinds`, and `groups`' ledgers.

    That is one round trip, or two for a tenant with a concurrency where the limit declares none.
    """
    rules = {limit.key(kind.tenant): limit for kind in kinds for limit in limits.get(kind.task, ())}
    names = {name for name, _ in rules}
    wanted = [*{*rules, *((name, EVERYONE) for name in names.union(g.name for g in groups))}]
    reads: dict[str, Mapping[str, object]] = {"SELECT {now}": {}, _BUCKETS: {"rows": wanted}}
    if tenants := [key for key in rules if key[1] != EVERYONE]:
        reads[_OWN_RULES] = {"rows": tenants}
    if counted := _counted_tasks(limits, rules.values()):
        reads[_RUNNING] = {"tasks": counted}
    found = dict(zip(reads, session.queries(list(reads.items())), strict=True))
    rules |= _own_rules(rules, found.get(_OWN_RULES, ()))
    if _OWN_RULES in found and (more := _counted_tasks(limits, rules.values())) != counted:
        found[_RUNNING] = session.query(_RUNNING, tasks=more)

    [(now,)] = found["SELECT {now}"]
    allowances = {key: Allowance(limit, now) for key, limit in rules.items()}
    held: dict[str, float] = {}  # by limit: until when it is paused for all tenants at once
    misdated, texts = set(), {}
    for name, tenant, debt, largest, paid_at, held_until, ledger in found[_BUCKETS]:
        if tenant == EVERYONE:
            held[name], texts[name] = held_until, ledger
        if allowance := allowances.get((name, tenant)):
            allowance.held_until, allowance.largest = held_until, largest
            allowance.refill(debt, paid_at)
            if paid_at > now:
                misdated.add((name, tenant))
    ledgers = {group: _decode_ledger(texts.get(group.name) or "{}") for group in groups}
    for ledger in ledgers.values():
        ledger.expire(now)
    for (name, _), allowance in allowances.items() if held else ():
        allowance.held_until = max(allowance.held_until, held.get(name, 0.0))

    others: dict[LimitKey, Allowance] = {}
    for task, tenant, count in found.get(_RUNNING, ()):
        for limit in limits[task]:
            if allowance := allowances.get(key := limit.key(tenant)):
                allowance.running += count
            elif limit.name in names:
                others.setdefault(key, Allowance(limit, now)).running += count
    return Standing(now, allowances, misdated, others, ledgers)


def _counted_tasks(limits: TaskLimits, rules: Iterable[LimitRule]) -> list[str]:
    """Return the tasks whose running jobs count towards the concurrency of any of `rules`."""
    names = {rule.name for rule in rules if rule.concurrency}
    return [task for task in limits if any(rule.name in names for rule in limits[task])]
