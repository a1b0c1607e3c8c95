"""Higher priorities first, and a share of slot time for the lanes that wait behind them."""

import math
from collections.abc import Callable

from msgspec import Struct, field

from sooner.scheduling.estimator import Estimator
from sooner.scheduling.fifo import Fifo
from sooner.scheduling.kind import Kind
from sooner.scheduling.policy import Policy, Run


class Lane(Struct, eq=False):
    priority: int
    policy: Fifo
    running: int = 0
    granted: set[Run] = field(default_factory=set)  # runs that started while a higher lane waited
    owed: float = 0.0  # slot time; negative once it has had more than its share
    taken: float = 0.0  # predicted time of the jobs granted at this instant

    def spend(self, granted: float, unopposed: float) -> None:
        """Time in slots that no higher lane wanted uses up credit, but runs up no overdraft."""
        self.owed -= granted
        if self.owed > 0:
            self.owed = max(0.0, self.owed - unopposed)


class Lanes(Policy):
    """One policy for each priority.

    A lane that waits behind a higher one earns `share` of all slot time, and spends that on runs
    of its own. Credit lapses when it stops waiting; an overdraft does not.
    """

    def __init__(self, policy: Callable[[int], Fifo], estimator: Estimator, share: float) -> None:
        self._policy = policy
        self._estimator = estimator
        self._share = share
        self._lanes: dict[int, Lane] = {}  # highest first
        self._only: Lane | None = None  # most workers only ever see one lane, and keep no account
        self._now = -math.inf

    def set_head(self, kind: Kind, ready_at: float | None) -> None:
        lane = self._lanes.get(kind.priority) or self._open(kind.priority)
        lane.policy.set_head(kind, ready_at)

    def pick(self, now: float, background: bool = True) -> Kind | None:
        """With `background` false, negative priorities are left out."""
        lane = self._only
        if lane is not None:
            return lane.policy.pick(now) if background or lane.priority >= 0 else None
        self._advance(now)
        waiting = [lane for lane in self._waiting() if background or lane.priority >= 0]
        return self._choose(waiting, now).policy.pick(now) if waiting else None

    def reach(self, kind: Kind) -> float:
        lane = self._lanes[kind.priority]
        return -math.inf if self._behind(lane) else lane.policy.reach(kind)

    def take(self, kind: Kind, count: int, head: float | None, now: float) -> None:
        lane = self._lanes[kind.priority]
        if self._only is None and self._behind(lane):
            known = self._estimator.known(kind)
            lane.taken += count * self._estimator.estimate(kind, now) if known else math.inf
        lane.policy.take(kind, count, head, now)

    def started(self, run: Run) -> None:
        lane = self._lanes.get(run.kind.priority) or self._open(run.kind.priority)
        if self._only is None:
            self._advance(run.started_at)
            if self._behind(lane):
                lane.granted.add(run)
        lane.running += 1
        lane.policy.started(run)

    def stopped(self, run: Run, now: float, seconds: float) -> None:
        lane = self._lanes[run.kind.priority]
        if self._only is None:
            self._advance(now)
            if unseen := seconds - (now - run.started_at):
                self._earn(unseen)
                lane.spend(*((unseen, 0.0) if run in lane.granted else (0.0, unseen)))
                self._lapse()
            lane.granted.discard(run)
        lane.running -= 1
        lane.policy.stopped(run, now, seconds)

    def _choose(self, waiting: list[Lane], now: float) -> Lane:
        # However much it is owed, a lane holds no more than its share of the slots, rounded up.
        slots = 1 + sum(lane.running for lane in self._lanes.values())
        most = slots * self._share_among(len(waiting) - 1)
        due = [lane for lane in waiting[1:] if lane.owed > lane.taken and lane.running < most]
        return max(due, key=lambda lane: lane.owed, default=waiting[0])

    def _share_among(self, lanes: int) -> float:
        """Many lower lanes split half of the time, so as not to starve the highest."""
        return min(self._share, max(0.5, self._share) / max(1, lanes))

    def _advance(self, now: float) -> None:
        if now != self._now:
            passed = now - self._now if self._now > -math.inf else 0.0
            self._now = now
            self._earn(passed * sum(lane.running for lane in self._lanes.values()))
            for lane in self._lanes.values():
                lane.taken = 0.0
                granted = len(lane.granted)
                lane.spend(passed * granted, passed * (lane.running - granted))
            self._lapse()

    def _earn(self, seconds: float) -> None:
        earned = seconds * self._share_among(len(self._waiting()) - 1)
        for lane in self._lanes.values():
            lane.owed += earned

    def _lapse(self) -> None:
        behind = self._waiting()[1:]
        for lane in self._lanes.values():
            if lane.owed > 0 and lane not in behind:
                lane.owed = 0.0

    def _waiting(self) -> list[Lane]:
        return [lane for lane in self._lanes.values() if lane.policy.heads.order]

    def _behind(self, lane: Lane) -> bool:
        return any(other.priority > lane.priority for other in self._waiting())

    def _open(self, priority: int) -> Lane:
        lane = Lane(priority, self._policy(priority))
        self._lanes = dict(sorted({**self._lanes, priority: lane}.items(), reverse=True))
        self._only = lane if len(self._lanes) == 1 else None
        return lane


class StaticLanes(Lanes):
    """Harbinger's `static`: strict priorities, raised by one for each `aging` seconds of wait."""

    def __init__(self, estimator: Estimator, aging: float) -> None:
        super().__init__(lambda priority: Fifo(), estimator, share=0.0)
        self._aging = aging or math.inf

    def _choose(self, waiting: list[Lane], now: float) -> Lane:
        def rank(lane: Lane) -> tuple[float, float]:
            waited = max(0.0, now - lane.policy.heads.order[0][0])
            return lane.priority + waited // self._aging, waited

        return max(waiting, key=rank)
