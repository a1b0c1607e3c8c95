"""Turning a policy's picks into a plan of claims, from what is known of each line's head.

A line is the ready jobs of one kind, oldest first. Its head is the first few, cached here.

A prefetch buffer undoes scheduling. So beyond its free slots, a worker claims only jobs that are
known to be tiny, only a few milliseconds' worth, and only to follow other tiny jobs.
"""

import heapq
import math
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Mapping

from msgspec import Struct

from sooner.core.kinds import Kind
from sooner.core.records import Line
from sooner.scheduling.estimator import Estimator
from sooner.scheduling.lanes import Lanes
from sooner.scheduling.policy import Run

HORIZON = 0.005  # seconds of predicted work in one plan; a process holds at most two plans
RELEASE_AFTER = 0.025  # a prefetched job that has not started by then goes back in line
TINY = 0.002  # the longest predicted run of a job that may be prefetched
OVERHEAD = 5e-6  # seconds that a job costs a slot, besides its own run
FRESH = 0.005  # for how long a head is trusted while other workers claim from the same lines
CONTENTION_SECONDS = 10.0  # for how long other workers are assumed to, once a claim has shown it
FEW_LINES = 16  # reading this many lines costs little more than reading one
DEPTH_ALONE = 32  # the fewest jobs to read of a line that no other worker claims from
MAX_DEPTH = 2048


class Capacity(Struct):
    """What a worker can take on."""

    slots: int  # that are free
    prefetch_seconds: float = 0.0  # of tiny jobs, beyond those that fill the free slots
    prefetch_jobs: int = 0
    prefetching: bool = False  # a tiny job is running, so a slot is about to come free


class Pick(Struct, gc=False):
    """The next job of a kind, or the next few if they are tiny."""

    kind: Kind
    count: int
    predicted: float
    tiny: bool
    ready_at: float  # of the last of these jobs, unless another worker claims them first
    mark: int  # what `Policy.take` returned
    resumes: Run | None = None  # a paused job to resume, in place of a job from the store


class Head(Struct, gc=False):
    """All that a worker remembers of one kind's line."""

    throttled: bool  # its jobs cannot start here now, so the policy is not told of them
    ready: list[float] = []  # when each of the first jobs became ready
    more: bool = False  # the line may go on past the jobs in `ready`
    oldest: float = 0.0  # the first of `ready`, or the last one taken if that list has run out
    seen_at: float = 0.0
    cursor: tuple[float, int] = (0.0, 0)  # no ready job lies before this `ready_at` and `seq`
    depth: int = 2  # how many jobs to read next time: about twice as many as were last claimed


class Planner:
    """Keeps the head of each line, tells the policy of it, and says which lines to read again."""

    def __init__(
        self,
        policy: Lanes,
        estimator: Estimator,
        throttled: Callable[[Kind], bool],
        max_prefetch: Callable[[Kind], float],
    ) -> None:
        """`max_prefetch(kind)` caps how many very short jobs are claimed ahead of a free slot."""
        self._policy = policy
        self._estimator = estimator
        self._throttled = throttled
        self._max_prefetch = max_prefetch
        self.contended_until = -math.inf  # other workers claim from the same lines until then
        self.heads: dict[Kind, Head] = {}
        self.stale: set[Kind] = set()  # the lines to read again before the next plan
        self.paused: dict[Kind, list[Run]] = {}  # this worker's paused jobs, oldest first
        self.filling: dict[Kind, float] = {}  # until when each batched line waits for more jobs

    def waiting(self, kind: Kind) -> bool:
        """Say whether jobs of this kind may be ready: some are cached, or more may be unread."""
        head = self.heads[kind]
        return bool(head.ready) or head.more or kind in self.stale

    def line(self, kind: Kind, count: int) -> Line:
        return Line(kind, count, *self.heads[kind].cursor)

    def to_read(self, slots: int, now: float) -> list[Line]:
        """Return which kinds of job to read again from the store, and how many jobs of each.

        These are the stale kinds, plus the longest-waiting ones if other workers compete for jobs.
        """
        kinds, least = set(self.stale), DEPTH_ALONE
        if kinds and now < self.contended_until:
            heads, least = self.heads, 2
            shown = (kind for kind, head in heads.items() if head.ready and not head.throttled)
            oldest = heapq.nsmallest(FEW_LINES, shown, lambda k: (-k.priority, heads[k].oldest))
            kinds.update(oldest)
        least += slots // max(1, len(kinds))
        return [self.line(kind, max(least, self.heads[kind].depth)) for kind in kinds]

    def see(self, kind: Kind, ready: list[float], more: bool, now: float, seq: int = 0) -> None:
        """Cache when the oldest waiting jobs of `kind` became ready. `seq` is the first's id."""
        head = self._head(kind)
        self.stale.discard(kind)
        if ready:
            head.oldest, head.cursor = ready[0], (ready[0], seq)
        if not more or head.ready[: len(ready)] != ready:  # keep a longer list that agrees
            head.ready = ready
        head.more, head.seen_at = more, now
        self._show(kind)

    def see_first_jobs(self, lines: Mapping[Kind, tuple[float, bool]], now: float) -> None:
        """Cache, for each kind of job, when its oldest became ready and whether more wait."""
        for kind, (ready_at, more) in lines.items():
            self.filling.pop(kind, None)
            self.see(kind, [ready_at], more, now)
        shallow = [k for k, (_, more) in lines.items() if more and len(self.heads[k].ready) == 1]
        # With many kinds, or other workers taking their jobs, read more of one when it is picked.
        if len(shallow) <= FEW_LINES and now >= self.contended_until:
            self.stale.update(shallow)

    def arrived(self, kind: Kind, ready_at: float) -> None:
        head = self._head(kind)
        head.cursor = min(head.cursor, (ready_at, 0))
        if self.filling.pop(kind, None):
            self._show(kind)
        if head.ready and ready_at >= head.ready[-1]:
            head.more = True  # no need to query for this job until the older ones are claimed
        else:
            self.stale.add(kind)

    def invalidate(self, kinds: Iterable[Kind]) -> None:
        self.stale.update(kind for kind in kinds if kind in self.heads)

    def forget(self, kinds: Iterable[Kind]) -> None:
        for kind in kinds:
            del self.heads[kind]
            self.filling.pop(kind, None)
            self.stale.discard(kind)
            self._show(kind)

    def claimed(self, kind: Kind, count: int, now: float, *, as_planned: bool) -> None:
        """Record that `count` jobs were claimed. If not `as_planned`, assume contention."""
        head = self.heads[kind]
        head.depth = min(MAX_DEPTH, max(2 * count + 1, head.depth * 3 // 4))
        if not as_planned:
            self.contended_until = now + CONTENTION_SECONDS
        if not as_planned or (head.more and len(head.ready) <= count):
            self.stale.add(kind)

    def set_filling(self, filling: Mapping[Kind, float], now: float) -> None:
        """Hide these lines until the given times, or a new job. Show those whose time has come."""
        due = [kind for kind, until in self.filling.items() if until <= now]
        for kind in due:
            del self.filling[kind]
        self.filling |= filling
        for kind in (*due, *filling):
            self._show(kind)

    def recheck(self, names: Collection[str]) -> None:
        """Recompute whether the waiting jobs of these queues, tasks or tenants are throttled."""
        for kind, head in self.heads.items() if names else ():
            named = kind.task in names or kind.queue in names or kind.tenant in names
            if named and head.throttled != self._throttled(kind):
                head.throttled = not head.throttled
                self._show(kind)

    def set_paused(self, runs: Collection[Run]) -> None:
        """Queue paused jobs ahead of others of their kind. Being claimed, they escape throttles."""
        old, self.paused = self.paused, {}
        for run in sorted(runs, key=lambda run: run.ready_at):
            self.paused.setdefault(run.kind, []).append(run)
        for kind in old | self.paused:
            self._show(kind)

    def plan(self, now: float, capacity: Capacity, background: float, *, final: bool) -> list[Pick]:
        """Choose jobs to claim for `capacity`, stopping early if the store must be read again.

        At most `background` of the free slots go to negative priorities. If `final`, the cached
        lists of waiting jobs are used however old they are.
        """
        policy = self._policy
        slots, seconds = capacity.slots, capacity.prefetch_seconds
        spare, prefetching = capacity.prefetch_jobs, capacity.prefetching
        picks: list[Pick] = []
        costs: dict[Kind, tuple[float, float]] = {}  # (run seconds, prefetches left) by kind
        run_out: list[Kind] = []  # kinds with more jobs waiting than this plan can take
        while (slots or (prefetching and spare)) and (kind := policy.pick(now, background > 0)):
            predicted, most = costs.get(kind) or costs.setdefault(kind, self.cost(kind, now))
            tiny = most > 0 and kind not in self.paused
            if not tiny and (not slots or run_out):
                break  # no slot is free, or a job of a `run_out` kind might deserve it more
            if kind in self.paused:
                slots, background = slots - 1, background - (kind.priority < 0)
                picks.append(self._resume(kind, now))
                continue
            head = self.heads[kind]
            if tiny:
                cost = predicted + OVERHEAD
                in_turn = max(1, bisect_right(head.ready, policy.reach(kind)))
                room = slots + min(spare, int(seconds / cost))
                count = int(min(in_turn, len(head.ready), room, most))
                if not count and head.ready:
                    break
                costs[kind] = predicted, most - count
                extra = max(0, count - slots)
                slots, spare, seconds = slots - count + extra, spare - extra, seconds - extra * cost
                prefetching = prefetching or count > 0
            elif not final and head.seen_at + FRESH < now < self.contended_until:
                self.stale.add(kind)
                break
            else:
                count = min(1, len(head.ready))
                slots -= count
            if kind.priority < 0:
                background -= count
            if count:
                ready_at = head.ready[count - 1]
                head.oldest = head.ready[min(count, len(head.ready) - 1)]
                del head.ready[:count]
            # A line whose known jobs are all picked stays in view, so that other lines go on until
            # it is next in turn. Only then must the plan stop, for it to be read again.
            goes_on = head.ready and count != most if tiny else head.ready or (count and head.more)
            mark = policy.take(kind, count, head.oldest if goes_on else None, now)
            if count:
                picks.append(Pick(kind, count, predicted, tiny, ready_at, mark))
            if not goes_on and (head.ready or head.more):
                run_out.append(kind)
        for kind in run_out:
            self._show(kind)
        self.stale.update(run_out)
        return picks

    def _head(self, kind: Kind) -> Head:
        return self.heads.get(kind) or self.heads.setdefault(kind, Head(self._throttled(kind)))

    def _first(self, kind: Kind) -> float | None:
        """Return when the kind's next job became ready, or None if it has none that can start."""
        if paused := self.paused.get(kind):
            return paused[0].ready_at
        head = None if kind in self.filling else self.heads.get(kind)
        return head.oldest if head and (head.ready or head.more) and not head.throttled else None

    def _show(self, kind: Kind) -> None:
        self._policy.set_head(kind, self._first(kind))

    def _resume(self, kind: Kind, now: float) -> Pick:
        run = self.paused[kind].pop(0)
        if not self.paused[kind]:
            del self.paused[kind]
        mark = self._policy.take(kind, 1, self._first(kind), now)
        return Pick(kind, 1, 0.0, False, run.ready_at, mark, run)

    def cost(self, kind: Kind, now: float) -> tuple[float, float]:
        """Return a job's predicted seconds, and how many like it may be prefetched (0 if slow)."""
        predicted = self._estimator.estimate(kind, now)
        tiny = predicted <= TINY and self._estimator.known(kind)
        return predicted, self._max_prefetch(kind) if tiny else 0
