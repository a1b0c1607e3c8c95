"""Policies side by side on one trace: what `--json` prints, and tables and pages show."""

from collections.abc import Callable, Sequence
from itertools import product

import numpy as np
from msgspec import Struct

from sooner.traces.scores import Score, Timetable, score, thirds
from sooner.traces.trace import Trace

_RECENT = 20  # A run time is guessed from this many earlier ones, about as the estimator does.


class Predictability(Struct):
    """How much a trace's keys and size hints tell of its run times, whatever the policy."""

    explained: float | None  # The fraction of log run time's variance predicted; None if it is 0.
    typical_miss: float  # Half of the guesses are within this factor of the run time.
    first_seen: float  # The fraction of jobs with no earlier, similar job to guess from.


class Scenario(Struct):
    slots: int
    load: float | None
    policies: list[Score]  # FIFO's score comes first.

    def score(self, policy: str) -> Score | None:
        return next((each for each in self.policies if each.policy == policy), None)


class Fidelity(Struct):
    """How far a replay strayed from its trace, and from the simulator."""

    producer_lag: float  # How late the producer was on average. This counts as waiting.
    pick_up: float  # The slot time left idle while jobs waited, divided by the number of jobs.
    overrun: float  # The time that the jobs really ran, divided by the time in the trace.
    simulated_mean: float = 0.0  # The mean latency that the simulator gives.


class Comparison(Struct):
    """Every policy's scores on one trace, with advice. Times are seconds on the trace's clock."""

    source: str
    jobs: int
    keys: int
    lanes: int
    tenants: int  # This is 0 if the trace names no tenant.
    span: float
    tick: float  # What the arrivals seem to be rounded to, or 0.
    short_up_to: float  # These two run times divide the jobs into thirds.
    medium_up_to: float
    predictability: Predictability
    scenarios: list[Scenario]
    auto: bool  # Whether hints were learned from the arguments.
    notes: list[str]
    advice: list[str] = []
    replay: dict[str, Fidelity] = {}  # For a replay, this has an entry for each policy.


def compare(
    source: str,
    trace: Trace,
    slot_counts: Sequence[int],
    policies: Sequence[str],
    run: Callable[[int, str], Timetable],
) -> Comparison:
    """Score `run(slots, policy)` for every pair, keeping only one schedule in memory at a time."""
    scenarios = [Scenario(slots, trace.load(slots), []) for slots in sorted(slot_counts)]
    for each, policy in product(scenarios, sorted(policies, key=lambda name: name != "fifo")):
        each.policies.append(score(trace, policy, run(each.slots, policy), each.score("fifo")))
    short_up_to, medium_up_to = thirds(trace).tolist()
    notes, lanes = list(trace.notes), len(np.unique(trace.priorities))
    if lanes > 1:
        notes.append("The jobs have priorities, which fifo follows too.")
    tenants = len(trace.tenants) if any(trace.tenants) else 0
    if tenants > 1:
        notes.append(f"The jobs have {tenants:,} tenants, which fifo and oracle ignore here.")
    return Comparison(
        source=source,
        jobs=len(trace),
        keys=len(trace.keys),
        lanes=lanes,
        tenants=tenants,
        span=trace.span,
        tick=trace.tick,
        short_up_to=short_up_to,
        medium_up_to=medium_up_to,
        predictability=_predictability(trace.without_tenants()),
        scenarios=scenarios,
        auto=bool(trace.args),
        notes=notes,
    )


def _predictability(trace: Trace) -> Predictability:
    """Measure how well run times are predicted by earlier jobs of equal key, priority and size."""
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
