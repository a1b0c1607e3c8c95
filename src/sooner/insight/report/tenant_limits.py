"""When tenants were at their own limits, worked out from their runs.

Workers record only the limits that hold everyone, since tenants are too many. Runs do not tell of
holds, so what is found here is the least that a tenant was held.
"""

from collections import defaultdict

import numpy as np

from sooner.core.limits import LimitRule
from sooner.insight.report.ledger import Ledger
from sooner.insight.report.spans import Bools, Floats, Ints, Spans, area, edges_of


def time_at_limit(ledger: Ledger) -> tuple[Bools, Floats]:
    """Say which attempts are under a per-tenant limit, and how long each waited at one."""
    attempts = ledger.attempts
    under, seconds = np.zeros(len(attempts.job), bool), np.zeros(len(attempts.job))
    rules = {rule.name: rule for own in ledger.limits.values() for rule in own if rule.per_tenant}
    if not rules:
        return under, seconds
    lines_of: defaultdict[str, list[int]] = defaultdict(list)
    numbers: dict[str, int] = {}
    tenant_of = np.array([numbers.setdefault(line.tenant, len(numbers)) for line in ledger.lines])
    for index, line in enumerate(ledger.lines):
        for rule in ledger.limits.get(line.task, ()):
            lines_of[rule.name].append(index)
    for name in rules.keys() & lines_of.keys():
        rows = np.flatnonzero(np.isin(attempts.line, lines_of[name]))
        waited = _waited(ledger, rules[name], rows, tenant_of[attempts.line[rows]])
        under[rows], seconds[rows] = True, np.maximum(seconds[rows], waited)
    return under, seconds


def _waited(ledger: Ledger, rule: LimitRule, rows: Ints, tenants: Ints) -> Floats:
    """Each tenant is given its own stretch of one time axis, so that one pass does them all."""
    attempts, ran = ledger.attempts, ledger.attempts.started[rows]
    if not ran.any():
        return np.zeros(len(rows))
    first = attempts.ready[rows].min()
    length = attempts.end[rows].max() - first + 1
    shift = tenants * length - first
    ready, start, end = (t[rows] + shift for t in (attempts.ready, attempts.start, attempts.end))
    running = Spans(start[ran], end[ran])
    order = np.argsort(start[ran])
    costs = [
        ledger.costs.get(job, {}).get(rule.name, 1.0)
        for job in attempts.job[rows][ran][order].tolist()
    ]
    spent = _spent(rule, start[ran][order], costs, length)
    edges = edges_of(running, spent)
    full = running.depth(edges[:-1]) >= (rule.concurrency or np.inf)
    return area(edges, full | spent.cover(edges[:-1]), ready, start)


def _spent(rule: LimitRule, starts: Floats, costs: list[float], length: float) -> Spans:
    """Give the times after these starts in which the rate had no room for another such job."""
    if not rule.rate:
        return Spans([], [])
    ends, paid_off, stretch = [], 0.0, -1.0
    for start, cost in zip(starts.tolist(), costs, strict=True):
        if stretch != (stretch := (start + 0.5) // length):
            paid_off = 0.0
        paid_off = max(paid_off, start) + cost / rule.rate
        opens = paid_off - max(0.0, (rule.burst or 0.0) - cost) / rule.rate
        ends.append(max(start, min(opens, (stretch + 1) * length - 1)))
    return Spans(starts, ends)
