"""Policies side by side on one trace: what `--json` prints, and tables and pages show."""

from collections.abc import Callable, Sequence

import numpy as np
from msgspec import Struct

from sooner.traces.predictability import Predictability, predictability
from sooner.traces.scores import Score, Scorer, Timetable
from sooner.traces.trace import Trace


class Scenario(Struct):
    slots: int
    load: float | None
    policies: list[Score]  # FIFO first

    @property
    def compared(self) -> bool:
        return any(score.gate for score in self.policies)

    def score(self, policy: str) -> Score | None:
        return next((score for score in self.policies if score.policy == policy), None)


class Fidelity(Struct):
    """How far a replay strayed from its trace, and from the simulator."""

    simulated_mean: float  # the mean latency that the simulator gives
    producer_lag: float  # how late the producer was, on average; it counts as waiting
    pick_up: float  # how long a slot stood free while a job waited, for each job
    overrun: float  # the time that the jobs really ran, over the time that the trace gives them


class Comparison(Struct):
    """Times are seconds on the trace's clock."""

    source: str
    jobs: int
    keys: int
    lanes: int
    tenants: int  # 0 if the trace names none
    span: float
    tick: float  # what the arrivals seem to be rounded to; 0 if they do not
    short_up_to: float  # run times that part the jobs in thirds
    medium_up_to: float
    predictability: Predictability
    scenarios: list[Scenario]
    auto: bool  # whether hints were learned from the arguments
    notes: list[str]
    advice: list[str] = []
    replay: dict[str, Fidelity] = {}  # by policy


def compare(
    source: str,
    trace: Trace,
    slot_counts: Sequence[int],
    policies: Sequence[str],
    run: Callable[[int, str], Timetable],
) -> Comparison:
    """Score `run(slots, policy)` for every pair, keeping only one schedule in memory at a time."""
    scorer, scenarios = Scorer(trace), []
    for slots in sorted(slot_counts):
        scenario = Scenario(slots, trace.load(slots), [])
        for policy in sorted(policies, key=lambda name: name != "fifo"):
            score = scorer.score(policy, run(slots, policy), scenario.score("fifo"))
            scenario.policies.append(score)
        scenarios.append(scenario)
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
        short_up_to=scorer.short_up_to,
        medium_up_to=scorer.medium_up_to,
        predictability=predictability(trace.without_tenants()),
        scenarios=scenarios,
        auto=bool(trace.args),
        notes=notes,
    )
