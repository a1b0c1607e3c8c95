"""Works out how long Shaken Fist's deferrals lasted, from events that only count them.

Its dispatchers back off from 0.1 s, doubling to 15 s. Until August 2026, all but the network
dispatcher deferred for a flat 15 s. The waits in a log show which schedule was in force.
"""

from typing import NamedTuple

import numpy as np

from sooner.insight.report.spans import Bools, Floats

FLAT = 15.0
_CLOCK_ERROR = 1.0  # a wait is the difference between two machines' clocks


class Deferrals(NamedTuple):
    seconds: Floats
    # Positive: so much of `seconds` may have been queueing. Negative: so much more may be deferral.
    margin: Floats


def backoff(counts: Floats) -> Floats:
    doublings = np.minimum(counts, 8)
    return np.asarray(0.1 * (2**doublings - 1) + FLAT * (counts - doublings))


def infer(waits: Floats, counts: Floats, ends: Floats, poll: float, *, network: bool) -> Deferrals:
    """Time the deferrals of one class of queue. Each delivery may add one `poll` to a wait."""
    flat, doubling = FLAT * counts, backoff(counts)

    def share_explained(schedule: Floats, among: Bools) -> float:
        excess = (waits - schedule)[among]
        fits = (excess >= -_CLOCK_ERROR) & (excess <= poll * (counts[among] + 1))
        return float(fits.sum() / max(1, len(fits)))

    # A wait shorter than its flat deferrals rules that schedule out from then on.
    upgraded_at = -np.inf if network else ends[waits < flat - _CLOCK_ERROR].min(initial=np.inf)
    earlier = ends < upgraded_at
    is_flat = earlier & (share_explained(flat, earlier) >= 0.5)
    shown = share_explained(doubling, ~is_flat) >= 0.1
    margin = np.where(is_flat, flat - doubling, 0.0 if shown else -flat)
    return Deferrals(np.where(is_flat, flat, doubling), margin)
