"""Claiming jobs: read the lines, plan what goes next, and take that from the store."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress

from msgspec.structs import replace

from sooner.core.attempts import Claim, Key, unstarted
from sooner.core.kinds import Kind
from sooner.core.records import WorkerSpec
from sooner.dispatch.in_flight import MAX_BYTES, ByBatch, ClaimBatch, InFlight
from sooner.dispatch.offers import Offers, stand_ins
from sooner.dispatch.session import WorkerSession
from sooner.dispatch.tenant_window import TenantWindow
from sooner.dispatch.throttles import Throttles
from sooner.errors import StoreError
from sooner.scheduling.division import Demand
from sooner.scheduling.estimator import Estimator
from sooner.scheduling.planner import Capacity, Pick, Planner
from sooner.scheduling.policies import Settings, make_policy
from sooner.scheduling.policy import Run
from sooner.scheduling.yielding import gives_way
from sooner.store import Store
from sooner.store.engines.notifications import Notification
from sooner.store.jobs.claims import ClaimRequest, Poll
from sooner.store.jobs.kinds import kind_id
from sooner.store.sharing.limits import Released
from sooner.support.backoff import Backoff

ALONE_SECONDS = 0.15  # between queries for other workers' jobs, if the last found none
TRUST_FACTOR = 5  # if it found some, its result is reused for this many times its duration
MAX_PLANS = 16  # the most plans in one claim, while each finds only blocked tenants
FEW_SLOTS = 8  # a plan at a scarce limit is for this many, plus twice what the last claim got
MAX_READS = 3  # the most rereads of waiting jobs, before a plan uses what it has
MAX_JOBS_PER_SLOT = 4  # running or paused, since a paused job keeps its thread or its process


class Claimer:
    def __init__(
        self,
        store: Store,
        spec: WorkerSpec,
        settings: Settings,
        session: WorkerSession,
        estimator: Estimator,
        no_prefetch: Collection[str],
    ) -> None:
        self._store = store
        self._spec = spec
        self._session = session
        self._estimator = estimator
        self._no_prefetch = {*no_prefetch, *spec.batches}
        self._mixed = {
            task: rule.max_size for task, rule in spec.batches.items() if rule.mix_tenants
        }
        self._policy = policy = make_policy(settings, estimator)
        self.in_flight = InFlight(policy, estimator)
        self.throttles: Throttles = Throttles(
            spec, session.now, lambda names: self._planner.recheck(names)
        )
        self._planner = Planner(policy, estimator, self.throttles.throttled, self._max_prefetch)
        self.tenants = TenantWindow(
            store.shares, spec.queues or (), policy, self._planner, self.throttles, session.now
        )
        self._offers = Offers(store, spec, settings.lane_share, self._planner, self.throttles)
        self._max_jobs = MAX_BYTES  # how many jobs would fit in one claim, going by the last claim
        self._last_won = 0  # how many jobs the last claim got
        self._backoff = Backoff(0.0001, 0.05)  # between claims that find only locked rows
        self._others: list[Run] = []  # the jobs that other workers run
        self._others_until = 0.0  # when to read those again, on the monotonic clock
        self.again_at = math.inf  # when another claim may find more, on the monotonic clock

    def waiting(self) -> dict[Kind, float]:
        """Return each kind of job known to be waiting, with when its oldest job became ready."""
        heads = self._planner.heads
        return {kind: head.oldest for kind, head in heads.items() if head.ready or head.more}

    def on_notify(self, notification: Notification) -> None:
        for kind, ready_at in notification.ready.items():
            if self.throttles.in_queues(kind):
                if self.throttles.closed:
                    self.throttles.arrived(kind)
                if kind.tenant:  # a tenant's jobs are read only when it is among the least served
                    self.tenants.outdate()
                else:
                    self._planner.arrived(kind, ready_at)
        if notification.reopened:
            self.tenants.outdate()
        if notification.freed or notification.resync:
            self.throttles.open_limits(math.inf if notification.resync else 0.0, notification.freed)

    def on_poll(self, poll: Poll) -> None:
        planner = self._planner
        lines = {kind: head for kind, head in poll.lines.items() if self.throttles.in_queues(kind)}
        planner.forget([kind for kind in planner.heads if not kind.tenant and kind not in lines])
        planner.see_first_jobs(lines, self._session.now())
        if poll.tenants:
            self.tenants.outdate()

    def set_paused(self, keys: Collection[Key]) -> None:
        self.in_flight.set_paused(keys, self._session.now())
        self._planner.set_paused(self.in_flight.paused.values())

    def claim(self, capacity: Capacity, lease: float | None) -> list[ClaimBatch]:
        """Choose and claim jobs, and return them in starting order. This may resume paused jobs."""
        if capacity.slots + capacity.prefetch_jobs > (most := self._max_jobs):
            slots = min(capacity.slots, most)
            capacity = replace(capacity, slots=slots, prefetch_jobs=most - slots)
        if self.throttles.any_scarce:  # most of a plan for hundreds of free slots would be refused
            capacity = replace(capacity, slots=min(capacity.slots, FEW_SLOTS + 2 * self._last_won))
        self.in_flight.age(self._session.clock(), self._session.now())
        others = self._running_elsewhere() if capacity.slots else []
        throttles, tenants, filling = self.throttles, self.tenants, self._planner.filling
        if filling:
            self._planner.set_filling({}, self._session.now())
        seats = capacity.slots + max(self._mixed.values(), default=0)  # for as many tenants
        for _ in range(MAX_PLANS):
            tenants.refresh(seats, [*self.in_flight.runs.values(), *others])
            picks, closed = self._plan(capacity, others), len(throttles.closed)
            hidden = len(filling)
            demand = self._offers.beside(picks, capacity, self._background(), self._session.now())
            taken = self._take([pick for pick in picks if not pick.resumes], demand, lease)
            if demand.scarce:
                self._offers.note_starts(taken)
            batches = self._start(picks + stand_ins(picks, taken, demand), taken)
            tenants.served(pick.kind for pick in picks)
            won = batches or any(pick.resumes for pick in picks)
            # Trying again may load other tenants, in place of those whose jobs cannot start.
            more = tenants.unfinished or (tenants.active and len(throttles.closed) > closed)
            more = more or len(filling) > hidden
            if won or not more:
                break
        self._last_won = sum([len(batch.claims) for batch in batches])
        if throttles.closed and self._last_won < capacity.slots:
            throttles.left_slots_free()
        if won or more:
            self._backoff.reset()
        elif self._planner.stale:
            self._backoff.failed()
        self.again_at = self._backoff.until if won or more or self._planner.stale else math.inf
        if filling:
            self.again_at = min(self.again_at, min(filling.values()) - self._session.offset)
        return batches

    def read_ahead(self) -> None:
        """While all slots are busy, query for waiting jobs, so that the next claim is quicker."""
        self.tenants.find_groups()
        if self._session.now() >= self._planner.contended_until:
            self._read_stale(1)
        if not self._others:
            self._running_elsewhere(early=ALONE_SECONDS / 2)

    def to_give_way(self, stepping: Collection[Key]) -> set[Key]:
        """Return the jobs in `stepping` that should pause to give their slot to a shorter job.

        One pause is enough, so once one job has paused, the caller withdraws the other requests.
        """
        in_flight, policy, now = self.in_flight, self._policy, self._session.now()
        runs = in_flight.runs
        if len(runs) + len(in_flight.paused) >= MAX_JOBS_PER_SLOT * (self._spec.slots or 0):
            return set()
        in_flight.age(self._session.clock(), now)
        others = self._running_elsewhere()
        self.tenants.refresh(1, [*runs.values(), *others])
        policy.set_others(others, now)
        # Skip jobs that resumed without a free slot: they may hold a lock that others need.
        keys = (runs.keys() & stepping) - in_flight.overdue
        self._read_stale(1)
        keys = {key for key in keys if gives_way(policy, self._estimator, runs[key], now)}
        # Check again with fresh data, as another worker may have claimed the shorter jobs.
        self._planner.invalidate(filter(None, (policy.rival(runs[key], now) for key in keys)))
        self._read_stale(1)
        return {key for key in keys if gives_way(policy, self._estimator, runs[key], now)}

    def refund(self, ended: ByBatch) -> None:
        """Refund slow rate limits, such as one start a day, for jobs claimed but never started."""
        limits, now = self._spec.limits, self._session.clock()
        released = [
            Released(batch.kind, seqs, now - batch.claimed_at)
            for batch, outcomes in ended.items()
            if any(limit.slow for limit in limits.get(batch.kind.task, ()))
            for seq in (outcome.seq for outcome in outcomes if outcome.ending == "unstarted")
            if (seqs := [seq] if batch.paid_for is None else batch.paid_for.get(seq))
        ]
        if released:
            with suppress(StoreError):  # to try again might give it back twice
                self.tenants.flush()  # first, or it would re-block the tenants that we unblock
                self.on_notify(self._store.limits.refund(limits, released))

    def _max_prefetch(self, kind: Kind) -> float:
        if kind.task in self._no_prefetch or (self._spec.reserve > 0 and kind.priority < 0):
            return 0
        limits = self._spec.limits.get(kind.task, ())
        return min((limit.max_prefetch for limit in limits), default=math.inf)

    def _running_elsewhere(self, early: float = 0.0) -> list[Run]:
        """Return other workers' running jobs, cached, so that all workers schedule as if one."""
        if not (len(self._planner.heads) > 1 or self._planner.paused or self.tenants.active):
            return []  # there is nothing to choose between
        session = self._session
        if (start := session.clock()) >= self._others_until - early:
            self._others = self._store.claims.running_elsewhere(session.worker, self._spec.queues)
            trusted = TRUST_FACTOR * (session.clock() - start) if self._others else ALONE_SECONDS
            self._others_until = start + trusted
        return self._others

    def _read_stale(self, slots: int) -> None:
        if lines := self._planner.to_read(slots, self._session.now()):
            fronts, now = self._store.claims.peek(lines), self._session.now()
            for line, (ready, seq) in zip(lines, fronts, strict=True):
                self._planner.see(line.kind, ready, len(ready) == line.count, now, seq)

    def _background(self) -> float:
        """Return how many more slots negative priorities may take."""
        if not (self._spec.reserve and self._spec.slots):
            return math.inf
        running = sum(run.kind.priority < 0 for run in self.in_flight.runs.values())
        return self._spec.slots - self._spec.reserve - running

    def _plan(self, capacity: Capacity, others: list[Run]) -> list[Pick]:
        background = self._background()
        for reads in range(1, MAX_READS + 1):
            self._read_stale(capacity.slots)
            self._policy.set_others(others, now := self._session.now())
            picks = self._planner.plan(now, capacity, background, final=reads == MAX_READS)
            if picks or not self._planner.stale:
                break
        return picks

    def _take(
        self, picks: list[Pick], demand: Demand, lease: float | None
    ) -> Mapping[Kind, list[Claim]]:
        """Claim the chosen jobs in the store, and update our cache of waiting jobs and limits."""
        won: dict[Kind, list[Claim]] = defaultdict(list)
        if not picks:
            return won
        planner, throttles, limits = self._planner, self.throttles, self._spec.limits
        wanted: Counter[Kind] = Counter()
        for pick in picks:
            wanted[pick.kind] += pick.count
        offered = {line.kind for line in demand.offers}
        request = ClaimRequest(
            self._session.worker,
            lines=[planner.line(kind, n) for kind, n in wanted.items() if kind.task not in limits],
            limited=[planner.line(p.kind, p.count) for p in picks if p.kind.task in limits],
            limits=limits,
            marks=dict.fromkeys(offered - demand.tiny, 0)
            | {pick.kind: pick.mark for pick in picks if not pick.tiny},
            lease=lease,
            demand=demand,
            max_bytes=MAX_BYTES,
            batches=self._spec.batches,
        )
        if mixed := self._mixed and self._mixed.keys() & {
            kind.task for kind in (*wanted, *offered)
        }:
            free = (
                k for k, head in planner.heads.items() if k.task in mixed and not head.throttled
            )
            request.mixable = [planner.line(kind, 1) for kind in free]
        try:
            claimed = self._store.claims.claim(request)
            if released := [unstarted(*claim.key) for claim in claimed.over_budget]:
                self.on_notify(self._store.claims.settle(released)[1])
        except BaseException:
            planner.invalidate({*wanted, *offered})
            raise
        if claimed.claims:
            self._max_jobs = max(1, MAX_BYTES * len(claimed.claims) // max(1, claimed.bytes))

        by_id = {kind_id(kind): kind for kind in (*wanted, *offered)}
        for claim in claimed.claims:
            won[by_id[claim.kind_id]].append(claim)
        now = self._session.now()
        for kind, last in {pick.kind: pick for pick in picks}.items():
            as_planned = len(won[kind]) == wanted[kind] and won[kind][-1].ready_at == last.ready_at
            as_planned |= kind.task in self._spec.batches  # a plan does not know a call's size
            planner.claimed(kind, len(won[kind]), now, as_planned=as_planned)
        planner.invalidate(won.keys() - wanted.keys())
        if self._spec.batches:
            calls = (claim.batch for claim in claimed.claims if claim.batch)
            planner.invalidate({kind for call in calls for kind, _ in call.claimed})
            planner.invalidate(kind for kind in wanted if kind.task in self._spec.batches)
            planner.set_filling(claimed.filling, now)
        throttles.close_limits(claimed.limited)
        return won

    def _start(self, picks: list[Pick], won: Mapping[Kind, list[Claim]]) -> list[ClaimBatch]:
        """Record claimed jobs as started. Return a batch per job, or per kind of very short job."""
        batches, at, offset = [], self._session.clock(), self._session.offset
        for pick in picks:
            if pick.resumes:
                self.in_flight.resume(pick.resumes, at + offset, pick.mark)
            elif line := won[pick.kind]:
                claims = line[: len(line) if pick.tiny else 1]
                del line[: len(claims)]
                predicted = pick.predicted if self._estimator.known(pick.kind) else None
                if predicted is not None and (call := claims[0].batch):
                    predicted = self._estimator.call_seconds(pick.kind, len(call.called))
                linked = any(claim.linked for claim in claims)
                batch = ClaimBatch(pick.kind, claims, predicted, pick.tiny, at, offset, linked)
                self.in_flight.add(batch, pick.mark)
                batches.append(batch)
        return batches
