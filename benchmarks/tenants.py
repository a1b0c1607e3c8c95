"""Sharing between tenants beside two common rules: python benchmarks/tenants.py TRACE...

Each trace needs a `tenant` column. Figures are ratios to FIFO's, and do not depend on the machine.
"""

import argparse
import heapq
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from pathlib import Path

import numpy as np

from sooner.scheduling.policies import Settings
from sooner.traces.files import read_trace
from sooner.traces.formats.layout import Layout
from sooner.traces.scores import simulated
from sooner.traces.trace import Floats, Trace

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


def figures(trace: Trace, starts: Floats) -> Floats:
    """The mean of the tenants' mean waits, and the mean latency of all jobs."""
    waits, tenants = starts - trace.arrivals, trace.tenant_ids
    by_tenant = np.bincount(tenants, waits) / np.bincount(tenants)
    return np.array([by_tenant.mean(), (waits + trace.durations).mean()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="+", type=Path)
    parser.add_argument("--slots", type=int, default=16)
    parser.add_argument("--load", type=float, default=0.9)
    parser.add_argument("--key-column", action="append", default=[])
    options = parser.parse_args()
    slots, rows = options.slots, []
    print("tenant wait and latency under: learned, on one-slot workers,", ", ".join(RULES))
    for path in options.traces:
        trace = read_trace(path, Layout(key_column=tuple(options.key_column)))
        trace = trace.at_load(options.load, slots)
        fifo = figures(trace, simulated(trace, slots, Settings("fifo")).starts)
        schedules = [simulated(trace, slots, Settings(), workers=n).starts for n in (1, slots)]
        schedules += [by_rule(trace, slots, rule) for rule in RULES.values()]
        rows.append(np.concatenate([figures(trace, starts) / fifo for starts in schedules]))
        print(f"{path.name:24}{len(trace.tenants):6}", *(f"{x:6.3f}" for x in rows[-1]), flush=True)
    print(f"{'geometric mean':30}", *(f"{x:6.3f}" for x in np.exp(np.log(rows).mean(axis=0))))


if __name__ == "__main__":
    main()
