"""Choosing which child gets which job.

A worker's slots are split into one group for each of `--processes`. A group has one shared child,
which runs jobs side by side. A job that may have to be killed, or has `process=True`, runs in an
isolated child, and uses a slot of a group. The last jobs of a retiring child use such slots too.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

from sooner.core.attempts import Claim
from sooner.core.kinds import Kind
from sooner.dispatch.in_flight import ClaimBatch
from sooner.scheduling.planner import HORIZON, Capacity
from sooner.worker.process import Assignment, Child

MAX_PREFETCH = 1000  # The most tiny jobs to claim at once, however many children there are.

# This finds an isolated child, given a job's kind, a group, and how often its process has died.
Isolate = Callable[[Kind, int, int], Child | None]


class SlotAllocator:
    """The children's slots at one moment."""

    def __init__(self, children: Sequence[Child], slots: int, max_jobs: float, now: float) -> None:
        self._now = now
        self._max_jobs = max_jobs
        self._shared = [c for c in children if c.state == "serving" and not c.isolated]
        self.slots = dict.fromkeys(self._shared, slots)  # Less those used by other children, below.
        by_group = {child.group: child for child in self._shared}
        for child in children:
            if (shared := by_group.get(child.group, child)) is not child:
                self.slots[shared] -= child.slots_used

    def capacity(self) -> Capacity:
        capacity = Capacity(0)
        for child in self._shared:
            free, prefetching = max(0, self._free(child)), child.prefetching_until > self._now
            # A paused job resumes in its own child even if the child is full. Its free count is
            # then negative, and adding that keeps the worker as a whole within its slots.
            capacity.slots += free if child.prefetched_seconds else self._free(child)
            if free or prefetching:
                seconds = min(HORIZON, 2 * HORIZON - child.prefetched_seconds)
                capacity.prefetching |= prefetching
                capacity.prefetch_seconds += max(0.0, seconds)
                capacity.prefetch_jobs += int(
                    min(MAX_PREFETCH, self._max_jobs - child.taken - free)
                )
        capacity.slots = max(0, capacity.slots)
        capacity.prefetch_jobs = min(MAX_PREFETCH, capacity.prefetch_jobs)
        return capacity

    def allocate(
        self, batches: list[ClaimBatch], apart: Callable[[Kind], bool], isolate: Isolate, now: float
    ) -> dict[Child | None, Assignment]:
        """Return the jobs that each child gets, and under None those that found no place."""
        assignments: dict[Child | None, Assignment] = defaultdict(list)
        isolated: dict[str, Child | None] = {}  # Tiny jobs of one queue share an isolated child.

        def give(child: Child | None, batch: ClaimBatch, claims: list[Claim]) -> None:
            if child:
                child.add(batch, claims, now)
            assignments[child].append((batch, claims))

        # A job whose process died before is kept apart from ordinary jobs, in case it was to blame.
        for batch in batches:
            kind = batch.kind
            if not batch.tiny:
                deaths = batch.claims[0].crashes + batch.claims[0].losses
                if apart(kind):
                    child = self._isolated(isolate, kind)
                else:
                    child = self._isolated(isolate, kind, deaths) if deaths else self._emptiest()
                give(child, batch, batch.claims)
                continue
            claims = [] if apart(kind) else [c for c in batch.claims if not (c.crashes or c.losses)]
            if len(claims) < len(batch.claims):
                isolated[kind.queue] = isolated.get(kind.queue) or self._isolated(isolate, kind)
                rest = [c for c in batch.claims if c.crashes or c.losses or not claims]
                give(isolated[kind.queue], batch, rest)
            takers = [
                c for c in self._shared if self._free(c) > 0 or c.prefetching_until > self._now
            ]
            takers.sort(key=lambda child: (self._free(child) <= 0, child.prefetched_seconds))
            for index, child in enumerate(takers):
                allowed = self._max_jobs - child.taken
                if count := int(min(math.ceil(len(claims) / (len(takers) - index)), allowed)):
                    give(child, batch, claims[:count])
                    claims = claims[count:]
            if claims:
                give(None, batch, claims)
        return assignments

    def _free(self, child: Child) -> int:
        return int(min(self.slots[child] - child.slots_used, self._max_jobs - child.taken))

    def _emptiest(self) -> Child | None:
        """Return the child process with the most free slots, to spread jobs over the cores."""
        child = max(self._shared, key=self._free, default=None)
        return child if child is not None and self._free(child) > 0 else None

    def _isolated(self, isolate: Isolate, kind: Kind, deaths: int = 0) -> Child | None:
        shared = self._emptiest()
        child = shared and isolate(kind, shared.group, deaths)
        if shared and child:
            self.slots[shared] -= 1
        return child
