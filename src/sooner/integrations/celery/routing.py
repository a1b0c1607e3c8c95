"""Chooses which messages to send at the higher priority. It does no I/O, and is given the time.

A broker's priorities never age, so a message cannot be promoted once it is sent. Ordinary tasks are
protected in two ways: only a part of the work is favoured, and favouring stops once a waiting task
has been overtaken too much.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from sooner.core.kinds import Kind
from sooner.store.celery.traffic import RecentTraffic

SHARE = 0.4  # At most this much of a queue's work, and of its slots' time, is favoured.
MOST_OVERTAKEN = 0.5  # Favoured tasks may use this share of the slots while a job waits.
GAIN = 2.0  # A kind is worth favouring if the jobs that it passes are this many times as long.
BURST = 20  # A producer may favour this many runs for each slot at once.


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
    """Return a `Cut` for each queue in `slots` that has kinds to favour now."""
    found = {}
    for queue, count in slots.items():
        cut = Cut(_shortest(traffic, queue, count, estimate), count)
        if cut.seconds and not _overdue(traffic, queue, cut):
            found[queue] = cut
    return found


def _shortest(
    traffic: RecentTraffic, queue: str, slots: int, estimate: Callable[[Kind], float | None]
) -> float:
    """Return the run time under which kinds are favoured: the shortest that fit in SHARE."""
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
            # The cut lies midway between two kinds, so that neither drifts across it.
            return min(math.sqrt(last * seconds), GAIN * last)
        last = seconds
    return 0.0


def _overdue(traffic: RecentTraffic, queue: str, cut: Cut) -> bool:
    """Whether later, favoured tasks have had too much slot time while the oldest job waited.

    This counts real running time, so it works even where estimates are wrong. It limits a share and
    not an age, so that a purged message, which seems to wait for ever, does not end routing.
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
    """Limits the rate at which one producer favours work, since a flood can outrun the next cut."""

    def __init__(self) -> None:
        self._paid_at = -math.inf  # When the favoured work will be done, at its share of the slots.

    def admits(self, seconds: float, cut: Cut, now: float) -> bool:
        rate = MOST_OVERTAKEN * cut.slots
        paid_at = max(self._paid_at, now) + seconds / rate
        if seconds >= cut.seconds or (paid_at - now) * rate > cut.burst:
            return False
        self._paid_at = paid_at
        return True
