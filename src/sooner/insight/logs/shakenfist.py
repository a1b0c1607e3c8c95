"""The job queue of Shaken Fist, a VM manager: what queue names mean, and how long jobs defer."""

import re
from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache

import numpy as np

from sooner.insight.report.classes import UUID
from sooner.insight.report.ledger import Ledger, LedgerLine, Worker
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


@lru_cache(maxsize=4096)
def parse(queue: str, operation: str) -> tuple[LedgerLine, str]:
    """Parse a logged queue name, `<target>-<family>-<lane>`, whose last part sets the priority.

    Return the attributes by which a report groups the job, and the name of its worker, or
    "dispatcher". Each machine runs one dispatcher for each family, with slots of its own.
    """
    dispatcher, _, lane = queue.rpartition("-")
    target, _, family = dispatcher.rpartition("-")
    group = "unknown"
    if not (target and lane and (family in ("network", "clusteroperation") or lane in _LANES)):
        lane, dispatcher = "unknown", queue
    elif family == "network":
        group = _NETWORK
    elif family == "clusteroperation":
        on_node = _NODE if re.fullmatch(UUID, target, re.IGNORECASE) else group
        group = {"networknode": _NETWORK_NODE, "any": _ANY}.get(target, on_node)
    return LedgerLine(queue, _LANES.get(lane, 0), operation, "", lane, group), dispatcher


def add_workers(ledger: Ledger, ids: Mapping[str, int]) -> None:
    """Add a `Worker` to `ledger` for each dispatcher (worker process) that the queue names imply.

    The log does not say which machine ran an `any` queue's job, so that queue uses all their slots.
    """
    served: dict[tuple[int, str], set[str]] = defaultdict(set)
    for line in ledger.lines:
        if line.group:
            served[ids[parse(line.queue, line.task)[1]], line.group].add(line.queue)
    nodes = tuple(worker for worker, group in served if group == _NODE)
    if nodes and any(group == _ANY for _, group in served):
        ledger.notes.append(
            "Events do not say which node ran an any-node job, so a node that was busy with one "
            "looks as if it had a free slot."
        )
    window = (ledger.since, ledger.until)
    ledger.workers += [
        Worker(worker, *window, queues=frozenset(queues), shares=nodes if group == _ANY else ())
        for (worker, group), queues in served.items()
    ]


def infer_deferrals(
    group: str, waits: Floats, counts: Floats, ends: Floats, poll: float
) -> tuple[Floats, Floats]:
    """Estimate how long each job spent deferred, from its number of deferrals in `counts`.

    The logged system's delay doubles from 0.1 s to 15 s. Until August 2026 it was a flat 15 s,
    except on network queues. We see which fits `waits`, allowing `poll` seconds for each pick-up.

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

    # The first wait too short for flat 15 s delays shows that the system was upgraded by then.
    upgraded_at = ends[waits < flat - _CLOCK_ERROR].min(initial=np.inf)
    earlier = (ends < upgraded_at) & (group not in (_NETWORK_NODE, _NETWORK))
    is_flat = earlier & (explained(flat, earlier) >= 0.5)
    shown = explained(doubling, ~is_flat) >= 0.1
    margins = np.where(is_flat, flat - doubling, 0.0 if shown else -flat)
    return np.where(is_flat, flat, doubling), margins
