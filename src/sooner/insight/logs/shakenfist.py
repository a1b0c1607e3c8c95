"""How Shaken Fist's queue works: what its queues' names mean, and how long it defers a job."""

import re
from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from sooner.insight.report.classes import UUID
from sooner.insight.report.ledger import LedgerLine, Worker
from sooner.insight.report.spans import Bools, Floats

FLOOR = 2.0  # An idle dispatcher polls this often, so picking a job up can take this long.
_FLAT_DELAY = 15.0
_CLOCK_ERROR = 1.0  # A wait is the difference between two machines' clocks, which may disagree.
_LANES = {
    "user_waiting": 20,
    "user_facing": 10,
    "user_facing_high_io": 5,
    "background": -10,
    "background_high_io": -20,
}
_ANY, _NODE = "any-node", "per-node (cluster op)"
_NETWORK_NODE, _NETWORK = "networknode", "per-node (network)"


class QueueName(NamedTuple):
    group: str
    lane: str
    dispatcher: str  # A node has a dispatcher for each family, with slots of its own.


@lru_cache(maxsize=4096)
def parse(name: str) -> QueueName:
    """Parse a queue's name, which has the form `<target>-<family>-<lane>`."""
    dispatcher, _, lane = name.rpartition("-")
    target, _, family = dispatcher.rpartition("-")
    if not (target and lane and (family in ("network", "clusteroperation") or lane in _LANES)):
        return QueueName("unknown", "unknown", name)
    group = "unknown"
    if family == "network":
        group = _NETWORK
    elif family == "clusteroperation":
        on_node = _NODE if re.fullmatch(UUID, target, re.IGNORECASE) else group
        group = {"networknode": _NETWORK_NODE, "any": _ANY}.get(target, on_node)
    return QueueName(group, lane, dispatcher)


@lru_cache(maxsize=4096)
def line(name: str, operation: str) -> LedgerLine:
    queue = parse(name)
    return LedgerLine(name, _LANES.get(queue.lane, 0), operation, "", queue.lane, queue.group)


def workers(
    lines: list[LedgerLine], ids: Mapping[str, int], since: float, until: float
) -> list[Worker]:
    """Make a worker of each dispatcher. Any node may serve an `any` queue; no event says which."""
    served: dict[int, set[str]] = defaultdict(set)
    groups: dict[int, str] = {}
    for each in lines:
        if each.group:
            worker = ids[parse(each.queue).dispatcher]
            served[worker].add(each.queue)
            groups[worker] = each.group
    nodes = tuple(worker for worker, group in groups.items() if group == _NODE)
    return [
        Worker(w, since, until, queues=frozenset(queues), shares=nodes * (groups[w] == _ANY))
        for w, queues in served.items()
    ]


def notes(lines: list[LedgerLine]) -> list[str]:
    if {_ANY, _NODE} <= {each.group for each in lines}:
        return [
            "Events do not say which node ran an any-node job, so a node that was busy with one "
            "looks as if it had a free slot."
        ]
    return []


def infer_deferrals(
    group: str, waits: Floats, counts: Floats, ends: Floats, poll: float
) -> tuple[Floats, Floats]:
    """Estimate how long the jobs of one class of queue were deferred, from how often they were.

    The delay starts at 0.1 s and doubles up to 15 s. Until August 2026, it was a flat 15 s on all
    but the network queues. The waits show which applied, if each delivery may add one `poll`.

    Return each job's seconds, and their margin of error. A positive margin says how many of the
    seconds may have been queueing, and a negative one how many more may have been deferral.
    """
    doublings = np.minimum(counts, 8)
    flat, doubling = _FLAT_DELAY * counts, 0.1 * (2**doublings - 1)
    doubling += _FLAT_DELAY * (counts - doublings)

    def explained(schedule: Floats, among: Bools) -> float:
        excess = (waits - schedule)[among]
        fits = (excess >= -_CLOCK_ERROR) & (excess <= poll * (counts[among] + 1))
        return float(fits.sum() / max(1, len(fits)))

    # Once a wait is shorter than flat delays would make it, those are ruled out from then on.
    upgraded_at = ends[waits < flat - _CLOCK_ERROR].min(initial=np.inf)
    earlier = (ends < upgraded_at) & (group not in (_NETWORK_NODE, _NETWORK))
    is_flat = earlier & (explained(flat, earlier) >= 0.5)
    shown = explained(doubling, ~is_flat) >= 0.1
    margins = np.where(is_flat, flat - doubling, 0.0 if shown else -flat)
    return np.where(is_flat, flat, doubling), margins
