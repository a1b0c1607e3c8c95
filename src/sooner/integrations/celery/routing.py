"""Which messages to favour. Pure: time is passed in.

A broker's priorities never age, so nothing can be promoted once it is sent. What protects the
other tasks is that little is favoured, and that favouring stops when they have paid their share.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from sooner.core.kinds import Kind

SHARE = 0.4  # of a queue's work, and of its slots' time, that may be favoured
MOST_OVERTAKEN = 0.5  # of the slot time that passes while a job waits: that doubles its wait
GAIN = 2.0  # a kind is worth favouring if the jobs that it passes are this many times as long
BURST = 20  # how many favoured runs for each slot may come at once


class RecentRun(NamedTuple):
    kind: Kind
    ready_at: float
    started_at: float
    ended_at: float  # the present, if it is still running
    favoured: bool
    external: bool = True  # false for a job of Sooner's own in the same store


class RecentTraffic(NamedTuple):
    """What has lately arrived and run, and what waits."""

    now: float
    arrivals: dict[Kind, int]
    arrivals_since: float
    runs: list[RecentRun]
    runs_since: float
    oldest: dict[Kind, float]  # when the head of each waiting kind became ready


class Cut(NamedTuple):
    """A queue's kinds are favoured if their estimate is under `seconds`."""

    seconds: float
    slots: float

    @property
    def burst(self) -> float:
        return BURST * self.slots * self.seconds


def cuts(
    traffic: RecentTraffic, slots: Mapping[str, int], estimate: Callable[[Kind], float | None]
) -> dict[str, Cut]:
    """Cut each queue in `slots` that has something to favour now."""
    found = {}
    for queue, count in slots.items():
        cut = Cut(_shortest(traffic, queue, count, estimate), count)
        if cut.seconds and not _overdue(traffic, queue, cut):
            found[queue] = cut
    return found


def _shortest(
    traffic: RecentTraffic, queue: str, slots: int, estimate: Callable[[Kind], float | None]
) -> float:
    """Take kinds from the shortest up while they fit in the share, and cut just above the last."""
    kinds = sorted(
        (seconds, count)
        for kind, count in traffic.arrivals.items()
        if kind.queue == queue and not kind.priority and (seconds := estimate(kind))
    )
    work, jobs = sum(seconds * count for seconds, count in kinds), sum(n for _, n in kinds)
    room = SHARE * min(work, slots * (traffic.now - traffic.arrivals_since))
    last = 0.0
    for seconds, count in kinds:
        room, work, jobs = room - seconds * count, work - seconds * count, jobs - count
        if room < 0 or GAIN * seconds * jobs > work:
            # Midway between two kinds, so that neither crosses as its estimate drifts.
            return min(math.sqrt(last * seconds), GAIN * last)
        last = seconds
    return 0.0


def _overdue(traffic: RecentTraffic, queue: str, cut: Cut) -> bool:
    """Whether the oldest waiting job has lost its allowance to favoured ones that came later.

    This counts real running time, so it holds where estimates are wrong. It is a share and not
    an age, so a purged message, which seems to wait for ever, does not end routing.
    """
    heads = (at for kind, at in traffic.oldest.items() if kind.queue == queue and not kind.priority)
    oldest = min(heads, default=math.inf)
    since, used, overtaken = max(oldest, traffic.runs_since), 0.0, 0.0
    for kind, ready_at, started_at, ended_at, favoured, *_ in traffic.runs:
        if kind.queue == queue and ended_at > since:
            seconds = ended_at - max(started_at, since)
            used += seconds
            overtaken += seconds if favoured and ready_at > oldest else 0.0
    return overtaken > MOST_OVERTAKEN * used + cut.slots * cut.seconds


class Budget:
    """Keeps one producer's flood of short tasks from being favoured before a cut can react."""

    def __init__(self) -> None:
        self._paid_at = -math.inf  # when the slots' share will have covered all that was favoured

    def admits(self, seconds: float, cut: Cut, now: float) -> bool:
        rate = MOST_OVERTAKEN * cut.slots
        paid_at = max(self._paid_at, now) + seconds / rate
        if seconds >= cut.seconds or (paid_at - now) * rate > cut.burst:
            return False
        self._paid_at = paid_at
        return True
