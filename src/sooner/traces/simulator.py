"""Run the live policy objects over a trace, on a virtual clock."""

import math
from array import array
from collections.abc import Callable, Mapping, Sequence
from heapq import heappop, heappush, heapreplace

from sooner.errors import InvalidInput
from sooner.scheduling.estimator import Estimator
from sooner.scheduling.kind import Kind
from sooner.scheduling.policies import Settings, make_policy
from sooner.scheduling.policy import Policy, Run
from sooner.traces.fleet import Fleet
from sooner.traces.hinter import Hinter

PROGRESS_EVERY = 10_000
MAX_FLEET_SLOTS = 2000  # a pick reads every job that the other workers run


def simulate(
    arrivals: Sequence[float],
    durations: Sequence[float],
    kinds: Sequence[Kind],
    slots: int,
    settings: Settings,
    progress: Callable[[int], None] | None = None,
    *,
    workers: int | Sequence[int] = 1,
    weights: Mapping[str, float] | None = None,
    hinter: Hinter | None = None,
) -> list[float]:
    """Return each job's start time. Times are seconds, and `arrivals` is sorted.

    `progress` is called now and then with the number of jobs started so far. `workers` is how
    many split the slots, or the slots of each. `weights` are those of tenants. A `hinter` gives
    each job its kind as it arrives, and again if its task gets a new recipe while it waits.
    """
    if slots < 1:
        raise InvalidInput(f"slots must be at least 1, got {slots}")
    if settings.policy == "oracle":
        return _oracle(arrivals, durations, kinds, slots, progress)
    estimator = Estimator()
    policy = _policy(settings, estimator, _split(slots, workers), weights or {}, kinds)
    total = len(arrivals)
    ready = _strictly_increasing(arrivals)
    starts = [0.0] * total
    # Each kind's line is a linked list of rows, from `first` through `behind` to `last`.
    first: dict[Kind, int] = {}
    last: dict[Kind, int] = {}
    behind = array("q", bytes(8 * total))
    running: list[tuple[float, int, Run]] = []
    arrived = 0
    now = -math.inf

    def line_up(row: int) -> None:
        kind = hinter.kind(row) if hinter else kinds[row]
        if kind in first:
            behind[last[kind]] = row
        else:
            first[kind] = row
            policy.set_head(kind, ready[row])
        last[kind] = row

    def line_up_again(task: str) -> None:
        rows = []
        for kind in [kind for kind in first if kind.task == task]:
            policy.set_head(kind, None)
            del last[kind]
            rows.append(first.pop(kind))
            while following := behind[rows[-1]]:
                behind[rows[-1]] = 0
                rows.append(following)
        for row in sorted(rows):
            line_up(row)

    for started in range(total):
        if progress and not started % PROGRESS_EVERY:
            progress(started)
        if len(running) == slots:
            now = running[0][0]
        if arrived == started and arrivals[arrived] > now:
            now = arrivals[arrived]
        while running and running[0][0] <= now:
            end, row, run = heappop(running)
            policy.stopped(run, end, end - run.started_at)
            estimator.stopped(run)
            estimator.learn(run.kind, (durations[row],))
            if hinter and hinter.learn(row, durations[row], estimator):
                line_up_again(run.kind.task)
        while arrived < total and arrivals[arrived] <= now:
            line_up(arrived)
            arrived += 1

        picked = policy.pick(now)
        assert picked is not None
        row = first[picked]
        if following := behind[row]:
            first[picked] = following
            policy.take(picked, 1, ready[following], now)
        else:
            del first[picked], last[picked]
            policy.take(picked, 1, None, now)
        run = Run(picked, ready[row], now)
        estimator.started(run)
        policy.started(run)
        starts[row] = now
        heappush(running, (now + durations[row], row, run))

    if progress:
        progress(total)
    return starts


def _split(slots: int, workers: int | Sequence[int]) -> Sequence[int]:
    if not isinstance(workers, int):
        return workers
    if not 1 <= workers <= slots:
        raise InvalidInput(f"cannot split {slots} slots over {workers} workers: each needs a slot")
    if workers > 1 and slots > MAX_FLEET_SLOTS:
        raise InvalidInput(f"several workers can be simulated on up to {MAX_FLEET_SLOTS:,} slots")
    return [len(range(worker, slots, workers)) for worker in range(workers)]


def _policy(
    settings: Settings,
    estimator: Estimator,
    slots: Sequence[int],
    weights: Mapping[str, float],
    kinds: Sequence[Kind],
) -> Policy:
    if len(slots) > 1:
        return Fleet([make_policy(settings, estimator) for _ in slots], slots, weights)
    policy = make_policy(settings, estimator)
    for priority in {kind.priority for kind in kinds} if weights else ():
        for tenant, weight in weights.items():
            policy.set_account(priority, tenant, weight)
    return policy


def _oracle(
    arrivals: Sequence[float],
    durations: Sequence[float],
    kinds: Sequence[Kind],
    slots: int,
    progress: Callable[[int], None] | None,
) -> list[float]:
    """Shortest job first in the highest lane. It picks jobs, not kinds, so it is no `Policy`."""
    total = len(arrivals)
    starts = [0.0] * total
    free_at = [-math.inf] * min(slots, total)
    waiting: list[tuple[int, float, int]] = []
    arrived = 0
    now = -math.inf
    for started in range(total):
        if progress and not started % PROGRESS_EVERY:
            progress(started)
        now = max(now, free_at[0], now if waiting else arrivals[arrived])
        while arrived < total and arrivals[arrived] <= now:
            heappush(waiting, (-kinds[arrived].priority, durations[arrived], arrived))
            arrived += 1
        _, duration, row = heappop(waiting)
        starts[row] = now
        heapreplace(free_at, now + duration)
    if progress:
        progress(total)
    return starts


def _strictly_increasing(arrivals: Sequence[float]) -> Sequence[float]:
    """Part equal arrivals by the least step, so that a policy sees them in row order."""
    ready = array("d", arrivals)
    previous = -math.inf
    for row, arrival in enumerate(ready):
        if arrival > previous:
            previous = arrival
        else:
            previous = ready[row] = math.nextafter(previous, math.inf)
    return ready
