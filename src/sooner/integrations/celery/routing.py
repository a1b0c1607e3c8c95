"""Chooses which messages to send at the higher priority. It does no I/O, and is given the time.

A broker's priorities never age, so a message cannot be promoted once it is sent. Ordinary tasks are
protected in two ways: only a part of the work is favoured, and favouring stops once a waiting task
has been overtaken too much.
"""

import math
import threading
from collections.abc import Callable, Iterable
from typing import NamedTuple

from sooner.core.kinds import Kind
from sooner.store.celery.traffic import RecentTraffic

SHARE = 0.4  # At most this much of a queue's work, and of its slots' time, is favoured.
MOST_OVERTAKEN = 0.5  # Favoured tasks may use this share of the slots while a job waits.
GAIN = 2.0  # A kind is worth favouring if the jobs that it passes are this many times as long.
BURST = 40  # For each slot, a producer may favour this many of the longest favoured runs at once.
TRUSTED_SECONDS = 10.0  # A producer favours nothing once the workers' choice is older than this.


class Favoured(NamedTuple):
    """A kind whose messages get the higher priority."""

    kind: Kind
    seconds: float  # The kind's estimated run time.
    slots: int  # The slots that serve the kind's queue.
    burst: float  # The seconds of that queue's work that a producer may favour at once.


def choose(
    traffic: RecentTraffic, queue: str, slots: int, estimate: Callable[[Kind], float | None]
) -> list[Favoured]:
    """Choose the job classes to prioritize: the shortest, up to SHARE of the queue's work."""
    kinds = sorted(
        (seconds, count, kind)
        for kind, count in traffic.arrivals.items()
        if kind.queue == queue and not kind.priority and (seconds := estimate(kind))
    )
    work, jobs = sum(seconds * n for seconds, n, _ in kinds), sum(n for _, n, _ in kinds)
    room = SHARE * min(work, slots * (traffic.now - traffic.arrivals_since))
    chosen: dict[Kind, float] = {}
    for seconds, count, kind in kinds:
        room, work, jobs = room - seconds * count, work - seconds * count, jobs - count
        if room < 0 or GAIN * seconds * jobs > work:
            break
        chosen[kind] = seconds
    one_round = slots * max(chosen.values(), default=0.0)
    if _excess(traffic, queue) > 2 * one_round:  # Prioritize nothing: the oldest job is starving.
        return []
    return [Favoured(kind, seconds, slots, BURST * one_round) for kind, seconds in chosen.items()]


def _excess(traffic: RecentTraffic, queue: str) -> float:
    """Return the slot time that prioritized tasks took from the oldest job, beyond their allowance.

    Tasks that overtook that job may use the fraction MOST_OVERTAKEN of the slot time spent while
    it waits. Real run times are counted, so wrong estimates do no harm. The allowance is a fraction
    and not a maximum wait, or a purged message, which seems to wait for ever, would exceed it.
    """
    heads = (at for kind, at in traffic.oldest.items() if kind.queue == queue and not kind.priority)
    oldest = min(heads, default=math.inf)
    since, used, overtaken = max(oldest, traffic.runs_since), 0.0, 0.0
    for run in traffic.runs:
        if run.kind.queue == queue and run.ended_at > since:
            seconds = run.ended_at - max(run.started_at, since)
            used += seconds
            overtaken += seconds if run.favoured and run.ready_at > oldest else 0.0
    return overtaken - MOST_OVERTAKEN * used


class Router:
    """Applies the workers' choice in one producer, so that a publish never reads the store."""

    def __init__(self) -> None:
        self.in_use = False  # Only a process that has routed a message needs the choice.
        self._favoured: dict[Kind, Favoured] = {}
        self._trusted_until = -math.inf
        # By queue, when the work that was favoured will be done, at its share of the slots.
        self._done_at: dict[str, float] = {}
        self._lock = threading.RLock()

    def follow(self, choice: Iterable[Favoured], now: float) -> None:
        self._favoured = {each.kind: each for each in choice}
        self._trusted_until = now + TRUSTED_SECONDS

    def favour(self, kind: Kind, now: float) -> float | None:
        """Return a message's estimated run time if it is to get the higher priority, else None.

        Such work is rate-limited here, as a flood can come before workers revise their choice.
        """
        self.in_use = True
        if (favoured := self._favoured.get(kind)) is None or now > self._trusted_until:
            return None
        rate = MOST_OVERTAKEN * favoured.slots
        with self._lock:
            done_at = max(self._done_at.get(kind.queue, now), now) + favoured.seconds / rate
            if (done_at - now) * rate > favoured.burst:
                return None
            self._done_at[kind.queue] = done_at
        return favoured.seconds
