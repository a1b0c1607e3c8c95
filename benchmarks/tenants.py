"""Sharing between tenants, beside two common rules. Each trace needs a `tenant` column.

Figures are ratios to FIFO's, and do not depend on the machine.
"""

import heapq
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from benchmarks.harness.bench import Bench, Figures, storeless
from sooner.scheduling.policies import Settings
from sooner.traces.scores import simulated
from sooner.traces.trace import Floats, Trace

SLOTS, LOAD = 16, 0.9

# From a tenant's running jobs and the number of its last turn, a rank: the least goes next.
Rule = Callable[[int, int], tuple[int, int]]
RULES: dict[str, Rule] = {
    "round robin": lambda running, turn: (0, turn),
    "fewest running": lambda running, turn: (running, turn),
}


def by_rule(trace: Trace, slots: int, rule: Rule) -> Floats:
    """Start times if each tenant's jobs go in order, and a tenant joins at the back of the ring."""
    arrivals, tenants = trace.arrivals.tolist(), trace.tenant_ids.tolist()
    starts = np.empty(len(trace))
    lines: defaultdict[int, deque[int]] = defaultdict(deque)
    turns: dict[int, int] = {}
    running: Counter[int] = Counter()
    ends: list[tuple[float, int]] = []
    now, arrived = 0.0, 0
    for started in range(len(trace)):
        now = max(now, ends[0][0] if len(ends) == slots else 0, 0 if lines else arrivals[arrived])
        while ends and ends[0][0] <= now:
            running[heapq.heappop(ends)[1]] -= 1
        while arrived < len(trace) and arrivals[arrived] <= now:
            if tenants[arrived] not in lines:
                turns[tenants[arrived]] = started + arrived
            lines[tenants[arrived]].append(arrived)
            arrived += 1
        tenant = min(lines, key=lambda each: rule(running[each], turns[each]))
        row = lines[tenant].popleft()
        if not lines[tenant]:
            del lines[tenant]
        starts[row], turns[tenant] = now, started + arrived
        running[tenant] += 1
        heapq.heappush(ends, (now + trace.durations[row], tenant))
    return starts


def _means(trace: Trace, starts: Floats) -> Floats:
    """The mean of the tenants' mean waits, and the mean latency of all jobs."""
    waits, tenants = starts - trace.arrivals, trace.tenant_ids
    by_tenant = np.bincount(tenants, waits) / np.bincount(tenants)
    return np.array([by_tenant.mean(), (waits + trace.durations).mean()])


def _shop_with_tenants(bench: Bench) -> Trace:
    """Give each of the shop's jobs to one of 20 tenants, of whom the first has half."""
    trace = bench.shop()
    owners = np.minimum(np.random.default_rng(0).geometric(0.5, len(trace)), 20)
    names, ids = np.unique(owners, return_inverse=True)
    return replace(trace, tenants=[*map(str, names)], tenant_ids=ids)


@storeless
def rules(bench: Bench) -> Figures:
    """Tenants' waits under Sooner, round robin and fewest running, simulated."""
    ratios = defaultdict(list)
    for name, trace in (bench.traces() or {"shop": _shop_with_tenants(bench)}).items():
        trace = trace.at_load(LOAD, SLOTS)
        fifo = _means(trace, simulated(trace, SLOTS, Settings("fifo")).starts)
        schedules = {
            "Sooner": simulated(trace, SLOTS, Settings()).starts,
            "one-slot workers": simulated(trace, SLOTS, Settings(), workers=SLOTS).starts,
            **{rule: by_rule(trace, SLOTS, rank) for rule, rank in RULES.items()},
        }
        for rule, starts in schedules.items():
            for what, ratio in zip(("wait", "latency"), _means(trace, starts) / fifo, strict=True):
                ratios[f"{rule}, {what}"].append(ratio)
                yield f"{name}: {rule}, {what}", ratio
    for what, each in ratios.items():
        yield f"geometric mean: {what}", np.exp(np.log(each).mean())


MEASURES = (rules,)
