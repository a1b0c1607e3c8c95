"""How much a trace's keys and size hints tell of its run times, whatever the policy."""

import numpy as np
from msgspec import Struct

from sooner.traces.trace import Trace

_RECENT = 20  # runs, about as far back as the estimator looks


class Predictability(Struct):
    explained: float | None  # of the variance of log run time; None if all jobs take the same
    typical_miss: float  # half of the guesses are within this factor of the run time
    first_seen: float  # the share of jobs that are the first of their kind


def predictability(trace: Trace) -> Predictability:
    """Guess each job from the earlier ones of its kind, so that unique keys explain nothing."""
    least = trace.durations[trace.durations > 0].min(initial=1.0)
    _, kinds = trace.kinds
    order = np.argsort(kinds, kind="stable")
    logs = np.log(np.maximum(trace.durations[order], least))
    logs -= logs.mean()
    places = np.arange(len(trace))
    earlier = np.minimum(places - np.searchsorted(kinds[order], kinds[order]), _RECENT)
    before = np.cumsum(logs) - logs
    misses = logs - (before - before[places - earlier]) / np.maximum(earlier, 1)
    variance = logs.var()
    return Predictability(
        explained=max(0.0, float(1 - np.mean(misses**2) / variance)) if variance > 1e-12 else None,
        typical_miss=float(np.exp(np.median(np.abs(misses)))),
        first_seen=float(np.mean(earlier == 0)),
    )
