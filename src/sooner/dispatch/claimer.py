"""Claiming jobs: ask the policy what goes next, and take that from the store within its limits."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping

from msgspec.structs import replace

from sooner.core.attempts import Claim, unstarted
from sooner.core.kinds import Kind
from sooner.core.limits import EVERYONE, LimitKey
from sooner.core.records import WorkerSpec
from sooner.dispatch.in_flight import MAX_BYTES
from sooner.dispatch.limit_sharing import LimitSharing
from sooner.dispatch.queue_cache import QueueCache
from sooner.dispatch.tenant_window import TenantWindow
from sooner.dispatch.throttles import Throttles
from sooner.scheduling.planner import Capacity, Pick
from sooner.scheduling.policy import Run
from sooner.store import Store
from sooner.store.jobs.claims import Claimed, ClaimRequest
from sooner.store.jobs.kinds import kind_id
from sooner.support.backoff import Backoff

ALONE_SECONDS = 0.15  # between reads of what other workers run, while they run nothing
TRUST_FACTOR = 5  # otherwise, a read is trusted for this many times as long as it took
MAX_PLANS = 16  # in one claim, while each finds only tenants that have nothing to start


class Claimer:
    def __init__(
        self,
        store: Store,
        spec: WorkerSpec,
        cache: QueueCache,
        tenants: TenantWindow,
        throttles: Throttles,
        lane_share: float,
        now: Callable[[], float],
    ) -> None:
        self._store = store
        self._spec = spec
        self._cache = cache
        self._tenants = tenants
        self._throttles = throttles
        self._now = now
        self._sharing = LimitSharing(cache.waiting, throttles, lane_share)
        self._max_jobs = MAX_BYTES  # that would fit in one claim, going by the last
        self._backoff = Backoff(0.0001, 0.05)  # rows that another has locked must not make us spin
        self._others: list[Run] = []
        self._others_read = (0.0, 0.0)  # when, and until when that will do
        self.wake_at = math.inf  # when another claim may find more, on the monotonic clock

    def claim(
        self, request: ClaimRequest, capacity: Capacity, background: float, own: Collection[Run]
    ) -> list[tuple[Pick, list[Claim]]]:
        """Return what was won, in the order of the plan. Tiny jobs of one kind stay together.

        A pick that resumes a paused job comes with no claims.
        """
        if capacity.slots + capacity.prefetch_jobs > (most := self._max_jobs):
            slots = min(capacity.slots, most)
            capacity = replace(capacity, slots=slots, prefetch_jobs=most - slots)
        others = self._running_elsewhere(request.worker) if capacity.slots else []
        for _ in range(MAX_PLANS):
            self._tenants.refresh(capacity.slots, own, others)
            lanes, limited = self._sharing.lanes_due(), len(self._throttles.limited)
            picks = self._cache.plan(capacity, background, lanes, others)
            new = [pick for pick in picks if not pick.resumes]
            dealt = _deal(picks, self._take(request, new) if new else {})
            self._tenants.served(pick.kind for pick in picks)
            more_tenants = self._tenants.unfinished or (
                self._tenants.active and len(self._throttles.limited) > limited
            )
            if dealt or not more_tenants:
                break
        self.wake_at = math.inf
        if dealt or more_tenants:
            self._backoff.reset()
            self.wake_at = self._backoff.until
        elif self._cache.stale or lanes:
            self._backoff.failed()
            self.wake_at = self._backoff.until
        return dealt

    def read_ahead(self, worker: int) -> None:
        """While no slot is free, do the reads that would else come between two jobs."""
        self._tenants.find_groups()
        self._cache.read_ahead()
        if not self._others:
            self._running_elsewhere(worker, early=ALONE_SECONDS / 2)

    def survey(self, worker: int, own: Collection[Run]) -> list[Run]:
        """Bring tenants into view as a claim would, and return what other workers run."""
        others = self._running_elsewhere(worker)
        self._tenants.refresh(1, own, others)
        return others

    def _running_elsewhere(self, worker: int, early: float = 0.0) -> list[Run]:
        """The policy counts other workers' jobs as its own, so the fleet picks as one would."""
        if not (self._cache.has_choice or self._tenants.active):
            return []
        if not self._others_read[0] <= (now := self._now()) < self._others_read[1] - early:
            self._others = self._store.claims.running_elsewhere(worker, self._spec.queues)
            trusted = TRUST_FACTOR * (self._now() - now) if self._others else ALONE_SECONDS
            self._others_read = now, now + trusted
        return self._others

    def _take(self, request: ClaimRequest, picks: list[Pick]) -> Mapping[Kind, list[Claim]]:
        wanted: Counter[Kind] = Counter()
        limits = request.limits = self._spec.limits
        request.limited, request.marks = [], {}
        for pick in picks:
            wanted[pick.kind] += pick.count
            if pick.kind.task in limits:
                request.limited.append(self._cache.line(pick.kind, pick.count))
            if not pick.tiny:
                request.marks[pick.kind] = pick.mark
        request.lines = [self._cache.line(k, n) for k, n in wanted.items() if k.task not in limits]
        # A worker that serves every queue can choose fairly among them by itself.
        request.polite = self._sharing.won if self._spec.queues else set()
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
        for key, until in claimed.limited.items():
            self._reached(key, until, won)
        for kind, last in {pick.kind: pick for pick in picks}.items():
            as_planned = len(won[kind]) == wanted[kind] and won[kind][-1].ready_at == last.ready_at
            self._cache.claimed(kind, len(won[kind]), as_planned=as_planned)
        return won

    def _reached(self, key: LimitKey, until: float, won: Mapping[Kind, list[Claim]]) -> None:
        """Tenants that wait for a time may be very many, so the store keeps those."""
        name, tenant = key
        if tenant not in (EVERYONE, "") and until < math.inf:
            self._tenants.limit(tenant, self._throttles.tasks_of[name], until)
            return
        self._throttles.limit(key, until, self._now())
        if tenant == EVERYONE:
            self._sharing.claimed(name, [kind for kind in won for _ in won[kind]])

    def _release_over_budget(self, claimed: Claimed) -> None:
        if claimed.over_budget:
            outcomes = [unstarted(claim.seq, claim.token) for claim in claimed.over_budget]
            ready = self._store.claims.settle(outcomes)[1].ready
            self._cache.on_notify(ready)
            self._tenants.on_notify(ready)
        if claimed.claims:
            self._max_jobs = max(1, MAX_BYTES * len(claimed.claims) // max(1, claimed.bytes))


def _deal(picks: list[Pick], won: Mapping[Kind, list[Claim]]) -> list[tuple[Pick, list[Claim]]]:
    dealt: list[tuple[Pick, list[Claim]]] = []
    for pick in picks:
        if pick.resumes:
            dealt.append((pick, []))
            continue
        line = won[pick.kind]
        if claims := line[: len(line) if pick.tiny else 1]:
            del line[: len(claims)]
            dealt.append((pick, claims))
    return dealt
