"""Claiming jobs: ask the policy what goes next, and take that from the store within its limits."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from sooner.backoff import Backoff
from sooner.dispatch.in_flight import MAX_BYTES
from sooner.dispatch.limit_sharing import LimitSharing
from sooner.dispatch.queue_cache import QueueCache
from sooner.dispatch.throttles import Throttles
from sooner.scheduling.kind import Kind
from sooner.scheduling.planner import Capacity, Pick
from sooner.store import Store
from sooner.store.claims import Claimed, ClaimRequest
from sooner.store.kinds import kind_id
from sooner.store.records import Claim, Limit, unstarted


class Claimer:
    def __init__(
        self,
        store: Store,
        cache: QueueCache,
        throttles: Throttles,
        limits: Mapping[str, Limit],
        lane_share: float,
        now: Callable[[], float],
    ) -> None:
        self._store = store
        self._cache = cache
        self._throttles = throttles
        self._limits = limits
        self._now = now
        self._sharing = LimitSharing(cache.waiting, throttles, lane_share)
        self._max_jobs = MAX_BYTES  # that would fit in one claim, going by the last
        self._backoff = Backoff(0.0001, 0.05)  # rows that another has locked must not make us spin
        self.wake_at = math.inf  # when another claim may find more, on the monotonic clock

    def claim(
        self, request: ClaimRequest, capacity: Capacity, background: float, *, polite: bool
    ) -> list[tuple[Pick, list[Claim]]]:
        """Return what was won, in the order of the plan. Tiny jobs of one kind stay together.

        A `polite` worker lets others that wait take turns under a limit.
        """
        if capacity.slots + capacity.prefetch_jobs > (most := self._max_jobs):
            slots = min(capacity.slots, most)
            capacity = replace(capacity, slots=slots, prefetch_jobs=most - slots)
        lanes = self._sharing.lanes_due()
        picks = self._cache.plan(capacity, background, lanes)
        request.polite = self._sharing.won if polite else set()
        won = self._take(request, picks) if picks else {}
        dealt = []
        for pick in picks:
            line = won[pick.kind]
            if claims := line[: len(line) if pick.tiny else 1]:
                del line[: len(claims)]
                dealt.append((pick, claims))
        self.wake_at = math.inf
        if dealt or self._cache.stale or lanes:
            self._backoff.reset() if dealt else self._backoff.failed()
            self.wake_at = self._backoff.until
        return dealt

    def _take(self, request: ClaimRequest, picks: list[Pick]) -> Mapping[Kind, list[Claim]]:
        wanted: Counter[Kind] = Counter()
        for pick in picks:
            wanted[pick.kind] += pick.count
        for kind, count in wanted.items():
            lines = request.lines
            if limit := self._limits.get(kind.task):
                lines = request.limited.setdefault(kind.task, (limit, []))[1]
            lines.append(self._cache.line(kind, count))
        try:
            claimed = self._store.claims.claim(request)
            self._release_over_budget(claimed)
        except BaseException:
            self._cache.invalidate(wanted)
            raise

        won: defaultdict[Kind, list[Claim]] = defaultdict(list)
        by_id = {kind_id(kind): kind for kind in wanted}
        for claim in claimed.claims:
            won[by_id[claim.kind_id]].append(claim)
        for task, until in claimed.limited.items():
            self._throttles.limit(task, until, self._now())
            self._sharing.claimed(task, [k for k in won if k.task == task for _ in won[k]])
        for kind, last in {pick.kind: pick for pick in picks}.items():
            as_planned = len(won[kind]) == wanted[kind] and won[kind][-1].ready_at == last.ready_at
            self._cache.claimed(kind, wanted[kind], as_planned=as_planned)
        return won

    def _release_over_budget(self, claimed: Claimed) -> None:
        if claimed.over_budget:
            outcomes = [unstarted(claim.seq, claim.token) for claim in claimed.over_budget]
            self._cache.on_notify(self._store.claims.settle(outcomes)[1].ready)
        if claimed.claims:
            self._max_jobs = max(1, MAX_BYTES * len(claimed.claims) // max(1, claimed.bytes))
