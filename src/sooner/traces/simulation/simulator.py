"""Runs the live policy objects over a trace, on a virtual clock."""

import math
from collections.abc import Mapping, Sequence
from heapq import heappop, heappush, heapreplace

from sooner.core.kinds import Kind
from sooner.scheduling.estimator import Estimator
from sooner.scheduling.policies import Settings, make_policy
from sooner.scheduling.policy import Run
from sooner.scheduling.yielding import gives_way
from sooner.traces.simulation.fleet import Fleet, split_slots
from sooner.traces.simulation.hinter import Hinter
from sooner.traces.simulation.lines import Lines
from sooner.traces.simulation.steps import StepDurations


def simulate(
    arrivals: Sequence[float],
    durations: Sequence[float],
    kinds: Sequence[Kind],
    slots: int,
    settings: Settings,
    workers: int | Sequence[int] = 1,
    hinter: Hinter | None = None,
    steps: StepDurations | None = None,
    weights: Mapping[str, float] | None = None,
) -> list[float]:
    """Simulate scheduling, and return each job's start time in seconds. `arrivals` is sorted.

    `workers` is how many workers split the slots, or a list of the slots of each. `weights` are
    the tenants' relative shares of slot time. A `hinter` classes each job by its arguments when it
    arrives, and reclasses waiting jobs when it learns a new rule. With `steps`, a job can be paused
    between two steps to let another run, and `steps.paused` records for how long.
    """
    split = split_slots(slots, workers) if isinstance(workers, int) else workers
    if settings.policy == "oracle":
        return _oracle(arrivals, durations, kinds, slots)
    estimator = Estimator()
    policies, weights = [make_policy(settings, estimator) for _ in split], weights or {}
    policy = Fleet(policies, split, weights) if len(split) > 1 else policies[0]
    for priority in {kind.priority for kind in kinds} if weights and len(split) == 1 else ():
        for tenant, weight in weights.items():
            policies[0].set_account(priority, tenant, weight)
    total = len(arrivals)
    lines = Lines(policy, arrivals)
    waiting = lines.rows
    kind_of = hinter.kind if hinter else kinds.__getitem__
    starts = [0.0] * total
    running: list[tuple[float, int, Run]] = []  # A heap, by when each job's present step ends.
    checkpoints: list[tuple[int, Run]] = []  # The jobs that end a step at this instant.
    paused: dict[int, Run] = {}
    arrived = 0
    now = -math.inf

    def stop(row: int, run: Run, at: float) -> None:
        policy.stopped(run, at, at - run.started_at)
        estimator.stopped(run)
        seconds = durations[row]
        estimator.learn(run.kind, (seconds,))
        if hinter and hinter.learn(row, seconds, estimator):
            for each in lines.remove(run.kind.task):
                lines.add(paused[each].kind if each in paused else kind_of(each), each)

    while waiting or arrived < total:
        if len(running) == slots:
            now = running[0][0]
        elif not waiting and arrivals[arrived] > now:
            now = arrivals[arrived]
        while running and running[0][0] <= now:
            at, row, run = heappop(running)
            if not steps or not steps.left[row]:
                stop(row, run, at)
            elif at < now:
                heappush(running, (steps.begin(row, at), row, run))
            else:
                checkpoints.append((row, run))
        while arrived < total and arrivals[arrived] <= now:
            lines.add(kind_of(arrived), arrived)
            arrived += 1
        while steps and checkpoints:
            full = len(running) + len(checkpoints) == slots
            row, run = checkpoints.pop()
            if full and waiting and gives_way(policy, estimator, run, now):
                policy.stopped(run, now, now - run.started_at)
                estimator.stopped(run)
                paused[row], steps.yielded_at[row] = run.rest(now), now
                estimator.paused(paused[row])
                lines.add(run.kind, row)
            else:
                heappush(running, (steps.begin(row, now), row, run))
        if waiting and len(running) < slots:
            row, run = lines.take(now)
            estimator.started(run)
            policy.started(run)
            if row in paused:
                run.earlier = paused.pop(row).earlier
            else:
                starts[row] = now
            heappush(running, (steps.begin(row, now) if steps else now + durations[row], row, run))
    return starts


def _oracle(
    arrivals: Sequence[float], durations: Sequence[float], kinds: Sequence[Kind], slots: int
) -> list[float]:
    """Return start times under an ideal scheduler: highest priority first, then shortest job.

    This is not a `Policy`, because a policy chooses among classes of jobs, not single jobs.
    """
    total = len(arrivals)
    starts = [0.0] * total
    free_at = [-math.inf] * min(slots, total)
    waiting: list[tuple[int, float, int]] = []
    arrived = 0
    now = -math.inf
    for _ in range(total):
        now = max(now, free_at[0], now if waiting else arrivals[arrived])
        while arrived < total and arrivals[arrived] <= now:
            heappush(waiting, (-kinds[arrived].priority, durations[arrived], arrived))
            arrived += 1
        _, duration, row = heappop(waiting)
        starts[row] = now
        heapreplace(free_at, now + duration)
    return starts
