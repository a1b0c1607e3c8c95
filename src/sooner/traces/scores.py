"""Scores schedules of one trace against FIFO's, overall and for groups of its jobs."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from msgspec import Struct
from msgspec.structs import astuple
from numpy.typing import NDArray

from sooner.scheduling.auto.recipe import Recipe
from sooner.scheduling.policies import Settings
from sooner.traces.gate import WINDOWS, Gate, apply_gate
from sooner.traces.simulation.hinter import Hinter
from sooner.traces.simulation.simulator import simulate
from sooner.traces.simulation.steps import StepDurations
from sooner.traces.trace import Floats, Integers, Trace

MOST_KEYS = 20  # This many of the commonest keys get a group each, and the rest share one.
MOST_TENANTS = 10  # So do this many of the tenants that use the most slot time.

T = TypeVar("T", float, float | None)
_Groups = dict[str, NDArray[np.bool_]]


class Timetable(NamedTuple):
    """When each job of a trace started and ended, on the clock of its `arrivals`."""

    starts: Floats
    ends: Floats
    recipes: Mapping[str, Recipe] = {}  # What size="auto" had learned for each key by the end.
    paused: Floats | float = 0.0  # How long each job waited again after it gave way.


class Figures(Struct, Generic[T]):
    """Three figures of latency, which is wait plus run, and the longest wait."""

    mean: T
    median: T
    p99: T
    longest_wait: T


class GroupScore(Struct):
    jobs: int
    mean_run: float
    mean_wait: float
    seconds: Figures[float]
    vs_fifo: Figures[float | None] | None = None  # A ratio is None if only FIFO's figure is 0.


class Score(Struct):
    policy: str
    overall: GroupScore
    by_length: dict[str, GroupScore]
    by_key: dict[str, GroupScore]
    by_tenant: dict[str, GroupScore]  # This is empty if the trace names no tenant.
    mean_wait: float
    tenant_wait: float  # The mean of the tenants' mean waits.
    over_time: list[float | None]  # The mean latency of the jobs that arrive in each window.
    gate: Gate | None = None  # FIFO has none, nor has a policy that ran without FIFO.


def simulated(
    trace: Trace,
    slots: int,
    settings: Settings,
    progress: Callable[[int], None] | None = None,
    workers: int = 1,
) -> Timetable:
    """Simulate a trace. `fifo` is what the others are measured against, so it ignores tenants."""
    kinds, ids = (trace.without_tenants() if settings.policy == "fifo" else trace).kinds
    each = [kinds[place] for place in ids.data]
    arrivals, durations = trace.arrivals.tolist(), trace.durations.tolist()
    hinted = trace.args and settings.policy not in ("fifo", "oracle")
    hinter = Hinter(each, trace.args) if hinted else None
    steps = StepDurations(durations, trace.steps.tolist()) if trace.steps.any() else None
    run = partial(simulate, workers=workers, hinter=hinter, steps=steps)
    starts = np.array(run(arrivals, durations, each, slots, settings, progress))
    paused = np.array(steps.paused) if steps else 0.0
    ends = starts + trace.durations + paused
    return Timetable(starts, ends, hinter.recipes if hinter else {}, paused)


class Scorer:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        thirds = np.quantile(trace.durations, (1 / 3, 2 / 3), method="lower")
        self.short_up_to, self.medium_up_to = thirds.tolist()
        self._lengths = _groups(["short", "medium", "long"], thirds.searchsorted(trace.durations))
        commonest = np.argsort(-np.bincount(trace.key_ids), kind="stable").tolist()
        runs = np.bincount(trace.key_ids, trace.durations) / np.bincount(trace.key_ids)
        shown = sorted(commonest[:MOST_KEYS], key=runs.__getitem__)  # The quickest comes first.
        self._keys = _some_groups(trace.keys, trace.key_ids, shown, "(other keys)")
        self._tenants: _Groups = {}
        if any(trace.tenants):
            used = np.bincount(trace.tenant_ids, trace.durations)
            shown = np.argsort(-used, kind="stable")[:MOST_TENANTS].tolist()
            names = [name or "(no tenant)" for name in trace.tenants]
            self._tenants = _some_groups(names, trace.tenant_ids, shown, "(other tenants)")
        windows = (trace.arrivals / (trace.span or 1) * WINDOWS).astype(int)
        self._windows = np.minimum(windows, WINDOWS - 1)
        self._arrived = np.bincount(self._windows, minlength=WINDOWS)

    def score(self, policy: str, schedule: Timetable, fifo: Score | None) -> Score:
        waits = np.maximum(schedule.starts - self._trace.arrivals, 0) + schedule.paused
        latencies = np.maximum(schedule.ends - self._trace.arrivals, 0)

        def by(groups: _Groups, bases: Mapping[str, GroupScore]) -> dict[str, GroupScore]:
            return {
                name: _group(waits[jobs], latencies[jobs], bases.get(name))
                for name, jobs in groups.items()
            }

        totals = np.bincount(self._windows, latencies, WINDOWS)
        windows = zip(totals.tolist(), self._arrived.tolist(), strict=True)
        tenants = self._trace.tenant_ids
        score = Score(
            policy=policy,
            overall=_group(waits, latencies, fifo.overall if fifo else None),
            by_length=by(self._lengths, fifo.by_length if fifo else {}),
            by_key=by(self._keys, fifo.by_key if fifo else {}),
            by_tenant=by(self._tenants, fifo.by_tenant if fifo else {}),
            mean_wait=float(waits.mean()),
            tenant_wait=float(np.mean(np.bincount(tenants, waits) / np.bincount(tenants))),
            over_time=[total / jobs if jobs else None for total, jobs in windows],
        )
        longest = list(score.by_length.values())[-1]
        if fifo and score.overall.vs_fifo and longest.vs_fifo:
            base = self._arrived * np.array([mean or 0.0 for mean in fifo.over_time])
            costs = score.overall.vs_fifo.p99, longest.vs_fifo.longest_wait
            score.gate = apply_gate(np.asarray(totals, float), base, *costs)
        return score


def _groups(names: list[str], places: NDArray[np.intp]) -> _Groups:
    groups = {name: places == place for place, name in enumerate(names)}
    return {name: jobs for name, jobs in groups.items() if jobs.any()}


def _some_groups(names: list[str], ids: Integers, shown: list[int], rest: str) -> _Groups:
    """Make a group for each id in `shown`, and one named `rest` for all the others."""
    ranks = np.full(len(names), len(shown))
    ranks[shown] = np.arange(len(shown))
    return _groups([*(names[each] for each in shown), rest], ranks[ids])


def _group(waits: Floats, latencies: Floats, fifo: GroupScore | None) -> GroupScore:
    median, p99 = np.quantile(latencies, (0.5, 0.99), method="nearest")
    figures = Figures(*map(float, (latencies.mean(), median, p99, waits.max())))
    ratios = Figures(*map(_ratio, astuple(figures), astuple(fifo.seconds))) if fifo else None
    return GroupScore(
        len(waits), float((latencies - waits).mean()), float(waits.mean()), figures, ratios
    )


def _ratio(ours: float, fifo: float) -> float | None:
    return ours / fifo if fifo else None if ours else 1.0
