"""Tests whether a policy is clearly better than FIFO, at a cost that can be borne.

The test comes from the Harbinger broker, which calls it the gate. It is unrelated to `@app.gate`.
"""

import numpy as np
from msgspec import Struct

from sooner.traces.trace import Floats

WINDOWS = 28
LEAST_GAIN = 0.15
MOST_COST = 2.0
_BLOCK = 4  # Neighbouring windows share a backlog, so this many are resampled together.
_RESAMPLES = 2000


class Gate(Struct):
    """The change in mean latency (-0.25 is a quarter less), its 95% interval and the result."""

    change: float
    low: float
    high: float
    passed: bool
    failures: list[str]


def apply_gate(ours: Floats, fifo: Floats, p99: float | None, long_wait: float | None) -> Gate:
    """Test if a policy clearly beats FIFO, given each one's summed latency in each time slice.

    `p99` is the policy's p99 latency divided by FIFO's. `long_wait` is the same ratio for the
    longest wait of a long job. A ratio is None if FIFO's figure is 0 and the policy's is not.
    """
    change = float(_change(ours, fifo))
    blocks = (_RESAMPLES, WINDOWS // _BLOCK, 1)
    firsts = np.random.default_rng(0).integers(WINDOWS - _BLOCK + 1, size=blocks)
    drawn = (firsts + np.arange(_BLOCK)).reshape(_RESAMPLES, WINDOWS)
    low, high = np.quantile(_change(ours[drawn], fifo[drawn]), (0.025, 0.975)).tolist()
    tests = {
        f"gain under {LEAST_GAIN:.0%}": change <= -LEAST_GAIN,
        "gain may be chance": high < 0 or change > -LEAST_GAIN,
        f"p99 over {MOST_COST:g}x": p99 is not None and p99 <= MOST_COST,
        f"long jobs wait over {MOST_COST:g}x": long_wait is not None and long_wait <= MOST_COST,
    }
    failures = [failure for failure, met in tests.items() if not met]
    return Gate(change, low, high, not failures, failures)


def _change(ours: Floats, fifo: Floats) -> Floats:
    total, base = ours.sum(axis=-1), fifo.sum(axis=-1)
    return np.asarray((total - base) / np.where(base > 0, base, np.inf))
