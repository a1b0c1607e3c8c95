"""What Shaken Fist's queue names mean: classes, lanes and workers."""

import re
from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from sooner.insight.report.classes import UUID
from sooner.insight.report.ledger import LedgerLine, Worker

FLOOR = 2.0  # an idle dispatcher polls this often
_LANES = {
    "user_waiting": 20,
    "user_facing": 10,
    "user_facing_high_io": 5,
    "background": -10,
    "background_high_io": -20,
}
_ANY, _NODE = "any-node", "per-node (cluster op)"
_NETWORK_NODE, _NETWORK = "networknode", "per-node (network)"
NETWORK_CLASSES = (_NETWORK_NODE, _NETWORK)


class QueueName(NamedTuple):
    group: str
    lane: str
    dispatcher: str  # a node has one for each family, with slots of its own


@lru_cache(maxsize=4096)
def parse(name: str) -> QueueName:
    """Read `<target>-<family>-<lane>`."""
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
