"""Scores schedules of one trace against FIFO's, overall and for groups of its jobs."""

from collections.abc import Mapping
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from msgspec import Struct
from msgspec.structs import astuple

from sooner.scheduling.auto.recipe import Recipe
from sooner.scheduling.policies import Settings
from sooner.traces.gate import WINDOWS, Gate, apply_gate
from sooner.traces.simulation.hinter import Hinter
from sooner.traces.simulation.simulator import simulate
from sooner.traces.simulation.steps import StepDurations
from sooner.traces.trace import Floats, Integers, Trace

MOST_KEYS = 20  # This many of the commonest keys get a group each, and the rest share one.
MOST_TENANTS = 10  # The same for tenants, of which those with the most slot time are shown.

T = TypeVar("T", float, float | None)
_Grouping = tuple[list[str], Integers]  # The groups' names, and the index of each job's group.


class Timetable(NamedTuple):
    """When each job of a trace started and ended, on the clock of its `arrivals`."""

    starts: Floats
    ends: Floats
    recipes: Mapping[str, Recipe] = {}  # How size="auto" predicted each key's run time at the end.
    paused: Floats | float = 0.0  # How long each job was paused to let other jobs run.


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
    gate: Gate | None = None  # The test against FIFO. None for FIFO, or if FIFO was not run.


def simulated(trace: Trace, slots: int, settings: Settings, workers: int = 1) -> Timetable:
    """Simulate a trace. The `fifo` policy is the baseline, so it gets no tenant fair sharing."""
    kinds, ids = (trace.without_tenants() if settings.policy == "fifo" else trace).kinds
    each = [kinds[place] for place in ids.data]
    arrivals, durations = trace.arrivals.tolist(), trace.durations.tolist()
    hinted = trace.args and settings.policy not in ("fifo", "oracle")
    hinter = Hinter(each, trace.args) if hinted else None
    steps = StepDurations(durations, trace.steps.tolist()) if trace.steps.any() else None
    starts = np.array(simulate(arrivals, durations, each, slots, settings, workers, hinter, steps))
    paused = np.array(steps.paused) if steps else 0.0
    ends = starts + trace.durations + paused
    return Timetable(starts, ends, hinter.recipes if hinter else {}, paused)


def score(trace: Trace, policy: str, timetable: Timetable, fifo: Score | None) -> Score:
    waits = np.maximum(timetable.starts - trace.arrivals, 0) + timetable.paused
    latencies = np.maximum(timetable.ends - trace.arrivals, 0)

    def by(grouping: _Grouping, bases: Mapping[str, GroupScore]) -> dict[str, GroupScore]:
        names, groups = grouping
        return {
            name: _group(waits[jobs], latencies[jobs], bases.get(name))
            for index, name in enumerate(names)
            if (jobs := groups == index).any()
        }

    lengths = ["short", "medium", "long"], thirds(trace).searchsorted(trace.durations)
    windows = np.minimum((trace.arrivals / (trace.span or 1) * WINDOWS).astype(int), WINDOWS - 1)
    arrived = np.bincount(windows, minlength=WINDOWS)
    totals = np.asarray(np.bincount(windows, latencies, WINDOWS), float)
    tenants = trace.tenant_ids
    ours = Score(
        policy=policy,
        overall=_group(waits, latencies, fifo.overall if fifo else None),
        by_length=by(lengths, fifo.by_length if fifo else {}),
        by_key=by(_keys(trace), fifo.by_key if fifo else {}),
        by_tenant=by(_tenants(trace), fifo.by_tenant if fifo else {}) if any(trace.tenants) else {},
        mean_wait=float(waits.mean()),
        tenant_wait=float(np.mean(np.bincount(tenants, waits) / np.bincount(tenants))),
        over_time=[float(totals[at] / jobs) if jobs else None for at, jobs in enumerate(arrived)],
    )
    longest = list(ours.by_length.values())[-1]
    if fifo and ours.overall.vs_fifo and longest.vs_fifo:
        base = arrived * np.array([mean or 0.0 for mean in fifo.over_time])
        ours.gate = apply_gate(totals, base, ours.overall.vs_fifo.p99, longest.vs_fifo.longest_wait)
    return ours


def thirds(trace: Trace) -> Floats:
    """Return the two run times that divide the jobs into short, medium and long ones."""
    return np.quantile(trace.durations, (1 / 3, 2 / 3), method="lower")


def _keys(trace: Trace) -> _Grouping:
    """Group jobs by key: the commonest keys by rising mean run time, then all others as one."""
    jobs, work = np.bincount(trace.key_ids), np.bincount(trace.key_ids, trace.durations)
    commonest = np.argsort(-jobs, kind="stable")[:MOST_KEYS].tolist()
    shown = sorted(commonest, key=lambda key: work[key] / jobs[key])
    return _grouping(trace.keys, trace.key_ids, shown, "(other keys)")


def _tenants(trace: Trace) -> _Grouping:
    busiest = np.argsort(-np.bincount(trace.tenant_ids, trace.durations), kind="stable")
    names = [name or "(no tenant)" for name in trace.tenants]
    return _grouping(names, trace.tenant_ids, busiest[:MOST_TENANTS].tolist(), "(other tenants)")


def _grouping(names: list[str], ids: Integers, shown: list[int], rest: str) -> _Grouping:
    """Make a group for each id in `shown`, and one named `rest` for all the others."""
    groups = np.full(len(names), len(shown))
    groups[shown] = np.arange(len(shown))
    return [*(names[each] for each in shown), rest], groups[ids]


def _group(waits: Floats, latencies: Floats, fifo: GroupScore | None) -> GroupScore:
    median, p99 = np.quantile(latencies, (0.5, 0.99), method="nearest")
    figures = Figures(*map(float, (latencies.mean(), median, p99, waits.max())))
    ratios = Figures(*map(_ratio, astuple(figures), astuple(fifo.seconds))) if fifo else None
    mean_run = float((latencies - waits).mean())
    return GroupScore(len(waits), mean_run, float(waits.mean()), figures, ratios)


def _ratio(ours: float, fifo: float) -> float | None:
    return ours / fifo if fifo else None if ours else 1.0
