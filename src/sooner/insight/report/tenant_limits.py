"""Works out from tenants' runs when they were at their own limits.

Tenants are too many for workers to record when each was at a limit. Runs do not show a call of
`Limit.hold`, which closes a limit for a time, so the times found here are lower bounds.
"""

import numpy as np

from sooner.core.limits import LimitRule
from sooner.insight.report.ledger import Ledger
from sooner.insight.report.spans import Bools, Floats, Ints, Spans, area, edges_of, ranks


def time_at_limit(ledger: Ledger) -> tuple[Bools, Floats]:
    """Return which attempts have a per-tenant limit, and the seconds that it blocked each."""
    attempts = ledger.attempts
    under, seconds = np.zeros(len(attempts.job), bool), np.zeros(len(attempts.job))
    rules = {rule.name: rule for own in ledger.limits.values() for rule in own if rule.per_tenant}
    for name, rule in rules.items():
        tasks = {task for task, own in ledger.limits.items() if name in (r.name for r in own)}
        plans: dict[LimitRule, int] = {}  # tenants that have the same sizes are done together
        of_lines = [
            plans.setdefault(ledger.own_limits.get((name, line.tenant), rule), len(plans))
            if line.task in tasks
            else -1
            for line in ledger.lines
        ]
        of_attempts = np.array(of_lines)[attempts.line]
        for plan, number in plans.items():
            rows = np.flatnonzero(of_attempts == number)
            under[rows] = True
            if attempts.started[rows].any():
                seconds[rows] = np.maximum(seconds[rows], _waited(ledger, plan, rows))
    return under, seconds


def _waited(ledger: Ledger, rule: LimitRule, rows: Ints) -> Floats:
    """Give the seconds for which each of these attempts waited while its tenant was at the limit.

    Each tenant's times are shifted to a range of their own, so that one pass does all tenants.
    """
    attempts, ran = ledger.attempts, np.flatnonzero(ledger.attempts.started[rows])
    tenants = ranks([line.tenant for line in ledger.lines])[1][attempts.line[rows]]
    first = attempts.ready[rows].min()
    length = attempts.end[rows].max() - first + 1
    shift = tenants * length - first
    ready, start, end = (t[rows] + shift for t in (attempts.ready, attempts.start, attempts.end))
    ran = ran[np.argsort(start[ran])]
    opens = start[ran]  # For each start, this becomes when the rate limit next allows a job.
    # The jobs of a batched call start at the same instant. All but the first ride with it.
    batched = np.array([line.task in ledger.max_waits for line in ledger.lines])
    rides = batched[attempts.line[rows[ran]]] & (np.diff(opens, prepend=-1) == 0)
    if rule.rate:
        paid_off = call_cost = 0.0
        range_ends = ((tenants[ran] + 1) * length - 1).tolist()
        for at, job in enumerate(attempts.job[rows[ran]].tolist()):
            cost = ledger.costs.get(job, {}).get(rule.name, 0.0 if rides[at] else 1.0)
            call_cost = cost + (call_cost if rides[at] else 0.0)
            same_tenant = at and range_ends[at] == range_ends[at - 1]
            paid_off = max(paid_off if same_tenant else 0.0, opens[at]) + cost / rule.rate
            spare = max(0.0, (rule.burst or 0.0) - call_cost) / rule.rate
            opens[at] = max(opens[at], min(paid_off - spare, range_ends[at]))
    running, spent = Spans(start[ran[~rides]], end[ran[~rides]]), Spans(start[ran], opens)
    edges = edges_of(running, spent)
    full = running.depth(edges[:-1]) >= (rule.concurrency or np.inf)
    return area(edges, full | spent.cover(edges[:-1]), ready, start)
