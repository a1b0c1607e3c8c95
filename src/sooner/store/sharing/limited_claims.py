"""Keeping a claim within its limits."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import chain, islice, repeat

from msgspec.structs import replace

from sooner.core.attempts import Claim
from sooner.core.kinds import Kind
from sooner.core.limits import Allowance, LimitKey, LimitRule, TaskLimits
from sooner.core.records import Line
from sooner.scheduling.division import Candidate, Demand, Division, Ledger, Room
from sooner.scheduling.turns import Costs, Turns, party_of, price_of
from sooner.store.engines.database import Session, Statement
from sooner.store.jobs.batches import Call
from sooner.store.jobs.kinds import kind_id
from sooner.store.jobs.lines import FRONT, LINES, line_rows
from sooner.store.sharing.limits import (
    NEWEST_COSTS,
    decode_costs,
    locks_on,
    pay,
    read_standing,
    save_ledger,
    with_own_sizes,
)
from sooner.store.sharing.usage import read_usage, write_usage
from sooner.support.grouping import grouped

# The row locks keep a newer call, with another cost, from being folded in before the claim.
_COSTS = f"""
    {{each {LINES} |
        SELECT kind, ready_at, seq, {NEWEST_COSTS} {FRONT}
        ORDER BY ready_at, seq LIMIT each.count {{skip locked}}
    }}
"""


def claim_within(
    session: Session,
    limits: TaskLimits,
    picks: Sequence[Line],
    demand: Demand,
    form: Callable[[list[Line], Mapping[LimitKey, Allowance]], Mapping[Kind, Sequence[Call]]],
    claim: Callable[[list[Line], bool], list[Claim]],
) -> tuple[list[Claim], dict[LimitKey, float]]:
    """Claim as many of the picked and offered jobs as their rate and concurrency limits allow.

    `form` gives the calls of batched tasks, each of which counts as one job. `claim` is told if
    a concurrency limit counts the jobs. Also return when each used-up limit will next have room;
    infinity means when a job ends.
    """
    lines = {line.kind: replace(line, count=0) for line in (*picks, *demand.offers)}
    for line in (*picks, *demand.offers):
        lines[line.kind].count += line.count
    keys = {kind: [limit.key(kind.tenant) for limit in limits[kind.task]] for kind in lines}
    order = sorted((*picks, *demand.offers), key=lambda line: line.kind not in demand.overdue)
    wanted = grouped(order, lambda line: demand.groups.get(line.kind.task))
    groups = [group for group in wanted if group]
    with session.transaction(*locks_on(chain(*keys.values()), groups)):
        now, allowances, paid, others, ledgers = read_standing(session, limits, keys, groups)
        # An offer may be out of date, and so is read even if its jobs carry no costs.
        read = [n for k, n in lines.items() if demand.offers or _costed(limits[k.task])]
        calls = form(list(lines.values()), allowances)
        read = [line for line in read if line.kind not in calls]
        costs = _read_costs(session, read) if read else {}
        costs |= {k: {call.jobs[0].seq: call.costs() for call in calls[k]} for k in calls}
        division, writes = Division(allowances, now), list[Statement]()
        for group, own in wanted.items():
            ledger, turns = ledgers[group] if group else Ledger(), None
            for name in {name for n in own for name, _ in keys[n.kind]} & {*demand.scarce}:
                ledger.found_scarce(name, now)
            jobs = list(_candidates(own, limits, costs, calls, demand, ledger.scarce))
            if group and ledger.scarce:
                parties = {party_of(n.kind) for n in ledger.bids}.union(*(n.parts for n in jobs))
                turns = Turns(ledger.lanes, read_usage(session, group, parties), demand.lane_share)
            room = (group and demand.rooms.get(group)) or Room(len(jobs), len(jobs), math.inf)
            division.run(jobs, room, ledger, turns)
            if group and turns:
                served = {
                    party for job in jobs if job.kind in division.granted for party in job.parts
                }
                writes += write_usage(group, {party: turns.usage(party) for party in served})
        granted = [replace(lines[kind], count=count) for kind, count in division.granted.items()]
        claims = claim(granted, any(each.limit.concurrency for each in allowances.values()))

        by_id = {kind_id(kind): kind for kind in division.granted}
        for each in claims:
            kind = by_id[each.kind_id]
            cost = costs[kind].get(each.seq, {}) if kind in costs else {}
            for key in keys[kind]:
                allowances[key].take(cost.get(key[0], 1.0))
                paid.add(key)
        writes += [
            save_ledger(g, ledger, bool(claims)) for g, ledger in ledgers.items() if ledger.scarce
        ]
        if writes := pay({key: allowances[key] for key in paid}) + writes:
            session.queries(writes)
    # Report all tenants at their concurrency limit, or the worker must try hundreds one by one.
    full = _at_concurrency(session, others) if others and division.refused else []
    return claims, dict.fromkeys(full, math.inf) | division.closed()


def _at_concurrency(session: Session, allowances: Mapping[LimitKey, Allowance]) -> list[LimitKey]:
    rules = {key: allowance.limit for key, allowance in allowances.items()}
    rules |= with_own_sizes(session, rules)
    return [
        k for k, rule in rules.items() if allowances[k].running >= (rule.concurrency or math.inf)
    ]


def _costed(rules: Sequence[LimitRule]) -> bool:
    return any(rule.costed for rule in rules)


def _read_costs(session: Session, lines: list[Line]) -> dict[Kind, dict[int, Costs]]:
    """Lock the oldest ready jobs of each of `lines`, and return what each costs its rate limits.

    Each line's start (`ready_at`, `seq`) is set to its first locked job, for the claim to use.
    """
    by_id = {kind_id(line.kind): line for line in lines}
    costs: dict[Kind, dict[int, Costs]] = {line.kind: {} for line in lines}
    for id_, ready_at, seq, text in sorted(session.query(_COSTS, each=line_rows(lines))):
        if not costs[(line := by_id[id_]).kind]:
            line.ready_at, line.seq = ready_at, seq
        costs[line.kind][seq] = decode_costs(text) if text else {}
    return costs


def _candidates(
    lines: Sequence[Line],
    limits: TaskLimits,
    costs: Mapping[Kind, Mapping[int, Costs]],
    calls: Mapping[Kind, Sequence[Call]],
    demand: Demand,
    scarce: Collection[str],
) -> Iterator[Candidate]:
    """Yield the jobs of `lines` in order, each with its costs, and its price at `scarce` limits."""
    ahead = {kind: iter(by_seq.values()) for kind, by_seq in costs.items()}
    batches = {kind: iter(each) for kind, each in calls.items()}
    left = Counter[Kind]()
    for line in lines:
        left[line.kind] += line.count
    for kind, count in ((line.kind, line.count) for line in lines):
        rules, seconds = limits[kind.task], demand.seconds.get(kind, 0.0)
        priced = [n for n in rules if not n.per_tenant and (n.name in scarce or not scarce)]
        for cost in islice(ahead.get(kind) or repeat({}), count):
            left[kind] -= 1
            parts = next(batches[kind]).parts() if kind in batches else {kind.tenant: 1.0}
            job = Candidate(
                kind,
                {rule.key(kind.tenant): cost.get(rule.name, 1.0) for rule in rules},
                price_of(priced, cost, seconds, demand.slots) if priced else 0.0,
                {(kind.priority, tenant): part for tenant, part in parts.items()},
                tiny=kind in demand.tiny,
            )
            yield job
            if demand.offers and not left[kind]:
                yield job._replace(unread=True)
