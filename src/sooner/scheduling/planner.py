"""Turning a policy's picks into claims: by time, not by count.

A prefetch buffer undoes scheduling. So beyond its free slots, a worker claims only jobs that are
known to be tiny, only a few milliseconds' worth, and only to follow other tiny jobs.
"""

import heapq
import math
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable

from msgspec import Struct

from sooner.core.kinds import Kind
from sooner.scheduling.estimator import Estimator
from sooner.scheduling.lanes import Lanes
from sooner.scheduling.policy import Run

HORIZON = 0.005  # of predicted work in one plan; a process holds at most two plans
RELEASE_AFTER = 0.025  # a prefetched job that has not started by then goes back in line
TINY = 0.002  # the longest job that may be prefetched
OVERHEAD = 5e-6  # what a job costs a slot, besides its own run
FRESH = 0.005  # for how long a head can be trusted, while other workers claim from its line too
CONTENTION_SECONDS = 10.0  # for how long we assume that they do, after a claim that shows it


class Capacity(Struct):
    """What a worker can take on."""

    slots: int  # free ones
    prefetch_seconds: float = 0.0  # of tiny jobs, beyond those
    prefetch_jobs: int = 0
    prefetching: bool = False  # a tiny job is under way, so a slot is about to come free


class Pick(Struct, gc=False):
    kind: Kind
    count: int
    predicted: float
    tiny: bool
    ready_at: float  # of the last of its jobs, unless another worker has been there first
    mark: int  # the policy's, for other workers to see
    resumes: Run | None = None  # a paused job, in place of one from the store


class Head(Struct, gc=False):
    """When the first jobs of a line became ready."""

    ready: list[float]
    more: bool  # the line may go on past these
    seen_at: float
    oldest: float  # if `ready` has run out, the earliest that the real head can be


class Planner:
    """Owns what is known of each line's head. Its public fields are for others only to read."""

    def __init__(
        self, policy: Lanes, estimator: Estimator, max_prefetch: Callable[[Kind], float]
    ) -> None:
        """`max_prefetch` says how many of a kind's jobs one plan may prefetch, if they are tiny."""
        self._policy = policy
        self._estimator = estimator
        self._max_prefetch = max_prefetch
        self._hidden: set[Kind] = set()
        self._contended_until = -math.inf
        self.heads: dict[Kind, Head] = {}  # of the kinds that have jobs waiting
        self.stale: set[Kind] = set()  # kinds to read again before the next plan
        self.paused: dict[Kind, list[Run]] = {}  # this worker's paused jobs, oldest first

    def contended(self, now: float) -> bool:
        return now < self._contended_until

    def see(self, kind: Kind, ready: list[float], more: bool, now: float) -> None:
        """Note what a read of the line found."""
        self.stale.discard(kind)
        old = self.heads.get(kind)
        if not ready:
            if old is not None:
                del self.heads[kind]
                self._show(kind)
            return
        if more and old is not None and old.ready[: len(ready)] == ready:
            old.more, old.seen_at = True, now  # a short read confirms a longer one
            return
        self.heads[kind] = Head(ready, more, now, ready[0])
        if kind not in self._hidden:
            self._show(kind)

    def forget(self, kind: Kind) -> None:
        self.see(kind, [], False, 0.0)
        self._hidden.discard(kind)

    def arrived(self, kind: Kind, ready_at: float) -> None:
        head = self.heads.get(kind)
        if head and head.ready and ready_at >= head.ready[-1]:
            head.more = True  # no need to read the line before the jobs ahead have gone
        else:
            self.stale.add(kind)

    def invalidate(self, kinds: Iterable[Kind]) -> None:
        self.stale.update(kinds)

    def claimed(self, kind: Kind, count: int, now: float, *, as_planned: bool) -> None:
        head = self.heads.get(kind)
        if not as_planned:
            self._contended_until = now + CONTENTION_SECONDS
        if not as_planned or (head and head.more and len(head.ready) <= count):
            self.stale.add(kind)

    def hide(self, kind: Kind, hidden: bool) -> None:
        """Keep a kind that cannot run out of the policy's sight, so that it holds up nothing."""
        if hidden != (kind in self._hidden):
            (self._hidden.add if hidden else self._hidden.discard)(kind)
            if kind in self.heads:
                self._show(kind)

    def set_paused(self, runs: Collection[Run]) -> None:
        """Put these jobs ahead of their lines. They have been claimed, so nothing hides them."""
        if runs or self.paused:
            old, self.paused = self.paused, {}
            for run in sorted(runs, key=lambda run: run.ready_at):
                self.paused.setdefault(run.kind, []).append(run)
            for kind in old | self.paused:
                self._show(kind)

    def plan(
        self,
        now: float,
        capacity: Capacity,
        background: float = math.inf,
        others: Collection[Run] = (),
        *,
        final: bool = False,
    ) -> list[Pick]:
        """Fill the capacity, or as much of it as can be filled without reading the lines again.

        At most `background` of the free slots go to negative priorities. A `final` plan trusts
        heads however old they are.
        """
        policy, heads = self._policy, self.heads
        slots, seconds = capacity.slots, capacity.prefetch_seconds
        spare, prefetching = capacity.prefetch_jobs, capacity.prefetching
        policy.set_others(others, now)
        picks: list[Pick] = []
        costs: dict[Kind, tuple[float, float]] = {}  # and how many more may be prefetched
        run_out: list[Kind] = []
        while (slots or (prefetching and spare)) and (kind := policy.pick(now, background > 0)):
            if kind in self.paused:
                if not slots or run_out:
                    break
                slots, background = slots - 1, background - (kind.priority < 0)
                picks.append(self._resume(kind, now))
                continue
            head = heads[kind]
            predicted, most = costs.get(kind) or costs.setdefault(kind, self._cost(kind, now))
            if tiny := most > 0:
                cost = predicted + OVERHEAD
                in_turn = max(1, bisect_right(head.ready, policy.reach(kind)))
                count = min(in_turn, len(head.ready), slots + min(spare, int(seconds / cost)))
                count = int(min(count, most))
                costs[kind] = predicted, most - count
                if not count and head.ready:
                    break
                extra = max(0, count - slots)
                slots, spare, seconds = slots - count + extra, spare - extra, seconds - extra * cost
                prefetching = prefetching or count > 0
            elif not slots or run_out:
                break  # a line that has run out of sight might have gone first
            elif not final and head.seen_at + FRESH < now < self._contended_until:
                self._invalidate_oldest(kind)
                break
            else:
                count = min(1, len(head.ready))
                slots -= count
            if kind.priority < 0:
                background -= count
            ready_at = head.ready[count - 1] if count else 0.0
            mark = self._take(kind, head, count, now, last=count == most > 0)
            if count:
                picks.append(Pick(kind, count, predicted, tiny, ready_at, mark))
            if kind in heads and (not head.ready or count == most > 0):
                run_out.append(kind)
        for kind in run_out:
            policy.set_head(kind, heads[kind].oldest)
        self.stale.update(run_out)
        return picks

    def _first(self, kind: Kind) -> float | None:
        """When the job that would go next became ready, if the kind has one that can."""
        if paused := self.paused.get(kind):
            return paused[0].ready_at
        head = self.heads.get(kind)
        return head.oldest if head and kind not in self._hidden else None

    def _show(self, kind: Kind) -> None:
        self._policy.set_head(kind, self._first(kind))

    def _resume(self, kind: Kind, now: float) -> Pick:
        run = self.paused[kind].pop(0)
        if not self.paused[kind]:
            del self.paused[kind]
        mark = self._policy.take(kind, 1, self._first(kind), now)
        return Pick(kind, 1, 0.0, False, run.ready_at, mark, run)

    def _cost(self, kind: Kind, now: float) -> tuple[float, float]:
        predicted = self._estimator.estimate(kind, now)
        tiny = predicted <= TINY and self._estimator.known(kind)
        return predicted, self._max_prefetch(kind) if tiny else 0

    def _take(self, kind: Kind, head: Head, count: int, now: float, *, last: bool) -> int:
        """With `last`, the policy sees no more of the line in this plan. Return its mark."""
        if count:
            head.oldest = head.ready[min(count, len(head.ready) - 1)]
            del head.ready[:count]
        if not head.ready and not head.more:
            del self.heads[kind]
        return self._policy.take(kind, count, head.oldest if head.ready and not last else None, now)

    def _invalidate_oldest(self, kind: Kind) -> None:
        """Another worker may have moved this head, and then the next oldest ones too."""
        lane = (k for k in self.heads if k.priority == kind.priority and k not in self._hidden)
        self.stale.add(kind)
        self.stale.update(heapq.nsmallest(16, lane, key=lambda other: self.heads[other].oldest))
