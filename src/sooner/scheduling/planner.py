"""Turning a policy's picks into claims: by time, not by count.

A prefetch buffer undoes scheduling. So beyond its free slots, a worker claims only jobs that are
known to be tiny, only a few milliseconds' worth, and only to follow other tiny jobs.
"""

import heapq
import math
from bisect import bisect_right
from collections.abc import Callable

from msgspec import Struct

from sooner.scheduling.estimator import Estimator
from sooner.scheduling.kind import Kind
from sooner.scheduling.lanes import Lanes

HORIZON = 0.005  # of predicted work in one plan; a process holds at most two plans
HAND_BACK = 0.025  # after which a held job that has not started goes back in line
TINY = 0.002  # the longest job that may be held
OVERHEAD = 20e-6  # what a job costs a slot, besides its own run
FRESH = 0.005  # for how long a look at a line can be trusted, while others claim from it too
WARY = 10.0  # for how long we take it that they do, after a line was not as we had seen it


class Capacity(Struct):
    """What a worker can take on."""

    slots: int  # free ones
    hold_seconds: float = 0.0  # of tiny jobs, beyond those
    hold_jobs: int = 0
    brisk: bool = False  # a tiny job is under way, so a slot is about to come free


class Pick(Struct, gc=False):
    kind: Kind
    count: int
    predicted: float
    tiny: bool
    ready_at: float  # of the last of its jobs, unless another worker has been there first


class Head(Struct, gc=False):
    """When the first jobs of a line became ready."""

    ready: list[float]
    more: bool  # the line may go on past these
    seen_at: float
    head: float  # if `ready` has run out, the earliest that the real head can be


class Planner:
    def __init__(
        self, policy: Lanes, estimator: Estimator, holdable: Callable[[Kind], bool]
    ) -> None:
        self._policy = policy
        self._estimator = estimator
        self._holdable = holdable
        self._hidden: set[Kind] = set()
        self.fronts: dict[Kind, Head] = {}  # of the kinds that have jobs waiting
        self.unsure: set[Kind] = set()  # kinds to look at before the next plan
        self.wary_until = -math.inf

    def see(self, kind: Kind, ready: list[float], more: bool, now: float) -> None:
        old = self.fronts.get(kind)
        if not ready:
            if old is not None:
                del self.fronts[kind]
                self._policy.set_head(kind, None)
            return
        if more and old is not None and old.ready[: len(ready)] == ready:
            old.more, old.seen_at = True, now  # a short look confirms a longer one
            return
        self.fronts[kind] = Head(ready, more, now, ready[0])
        if kind not in self._hidden:
            self._policy.set_head(kind, ready[0])

    def misled(self, kind: Kind, now: float) -> None:
        """Note that a claim did not get the jobs that were planned for."""
        self.unsure.add(kind)
        self.wary_until = now + WARY

    def hide(self, kind: Kind, hidden: bool) -> None:
        """Keep a kind that cannot run out of the policy's sight, so that it holds up nothing."""
        if hidden != (kind in self._hidden):
            (self._hidden.add if hidden else self._hidden.discard)(kind)
            if front := self.fronts.get(kind):
                self._policy.set_head(kind, None if hidden else front.head)

    def visible(self) -> list[Kind]:
        return [kind for kind in self.fronts if kind not in self._hidden]

    def plan(
        self, now: float, room: Capacity, background: float = math.inf, *, trusting: bool = False
    ) -> list[Pick]:
        """Fill the room, or as much of it as can be filled without another look at the lines.

        At most `background` of the free slots go to negative priorities.
        """
        policy, fronts = self._policy, self.fronts
        slots, seconds, spare, brisk = room.slots, room.hold_seconds, room.hold_jobs, room.brisk
        picks: list[Pick] = []
        costs: dict[Kind, tuple[float, bool]] = {}
        run_out: list[Kind] = []
        while (slots or (brisk and spare)) and (kind := policy.pick(now, background > 0)):
            front = fronts[kind]
            predicted, tiny = costs.get(kind) or costs.setdefault(kind, self._cost(kind, now))
            if tiny:
                cost = predicted + OVERHEAD
                in_turn = max(1, bisect_right(front.ready, policy.reach(kind)))
                count = min(in_turn, len(front.ready), slots + min(spare, int(seconds / cost)))
                if not count and front.ready:
                    break
                held = max(0, count - slots)
                slots, spare, seconds = slots - count + held, spare - held, seconds - held * cost
                brisk = brisk or count > 0
            elif not slots or run_out:
                break  # a line that has run out of sight might have gone first
            elif not trusting and front.seen_at + FRESH < now < self.wary_until:
                self._doubt(kind)
                break
            else:
                count = min(1, len(front.ready))
                slots -= count
            if kind.priority < 0:
                background -= count
            if count:
                picks.append(Pick(kind, count, predicted, tiny, front.ready[count - 1]))
            if self._take(kind, front, count, now):
                run_out.append(kind)
        for kind in run_out:
            policy.set_head(kind, fronts[kind].head)
        self.unsure.update(run_out)
        return picks

    def _cost(self, kind: Kind, now: float) -> tuple[float, bool]:
        predicted = self._estimator.estimate(kind, now)
        return predicted, predicted <= TINY and self._estimator.known(kind) and self._holdable(kind)

    def _take(self, kind: Kind, front: Head, count: int, now: float) -> bool:
        """Return True if the line goes on out of sight."""
        if count:
            front.head = front.ready[min(count, len(front.ready) - 1)]
            del front.ready[:count]
        self._policy.take(kind, count, front.head if front.ready else None, now)
        if not front.ready and not front.more:
            del self.fronts[kind]
        return not front.ready and front.more

    def _doubt(self, kind: Kind) -> None:
        """Another worker may have moved this head, and then the next oldest ones too."""
        lane = (other for other in self.visible() if other.priority == kind.priority)
        self.unsure.add(kind)
        self.unsure.update(heapq.nsmallest(16, lane, key=lambda other: self.fronts[other].head))
