"""Between the store and whoever runs jobs: settle outcomes, and claim by the policy's plan.

It does not know what runs the jobs: child processes, a test, or consumers over HTTP. It is not
thread-safe. After a StoreError any method can simply be called again; nothing is lost.
"""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor

from msgspec.structs import replace

from sooner.dispatch.in_flight import ClaimBatch, Ended, InFlight
from sooner.dispatch.limit_sharing import LimitSharing
from sooner.dispatch.queue_cache import QueueCache
from sooner.dispatch.throttles import Throttles
from sooner.scheduling.estimator import Estimator
from sooner.scheduling.kind import Kind
from sooner.scheduling.planner import TINY, Capacity, Pick, Planner
from sooner.scheduling.policies import Settings, make_policy
from sooner.store import Store
from sooner.store.claims import ClaimRequest
from sooner.store.engines.notifications import Notification
from sooner.store.kinds import kind_id
from sooner.store.records import Claim, Key, Limit, Outcome, WorkerSpec

LEASE = 10.0
LOOKS = 3  # before a plan goes ahead on what it has seen
MAX_PAUSE = 0.05  # between claims that find their jobs locked


class Dispatcher:
    def __init__(
        self,
        store: Store,
        spec: WorkerSpec,
        settings: Settings,
        *,
        limits: Mapping[str, Limit] | None = None,
        one_by_one: Collection[str] = (),
        lease: float = LEASE,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """Jobs of the tasks in `one_by_one`, or under a limit, are claimed only for free slots."""
        self.store = store
        self._limits = limits or {}
        self.spec = replace(spec, limited=tuple(sorted(self._limits)))
        self.lease = lease
        self._one_by_one = {*one_by_one, *self._limits}
        self._clock = clock
        self.estimator = Estimator()
        policy = make_policy(settings, self.estimator)
        self.planner = Planner(policy, self.estimator, self._holdable)
        self.ledger = InFlight(policy, self.estimator)
        self.lookout = QueueCache(store, self.planner, spec.queues, self.now)
        self.holds = Throttles(self.planner, self.lookout.kinds_of, spec.tasks and set(spec.tasks))
        self._rations = LimitSharing(self.planner, self.lookout, self.holds, settings.lane_share)
        self.unsettled: Ended = {}
        # Settling waits for the disk, so a freed slot is best filled first. But not if the
        # outcomes may change what goes next, or if the store has just refused them.
        self.settle_first = False
        self._settler = ThreadPoolExecutor(1, "sooner-settle")
        self._settling: Future[tuple[set[Key], Notification]] | None = None
        self.next_due = math.inf  # when a scheduled job is due
        self._claim_at = math.inf
        self._pause = 0.0
        for kind, history in store.estimates.load().items():
            self.estimator.adopt(kind, history)
        self.id = 0  # until the first renewal or claim, which registers the worker
        with store.db.session() as session:
            self.offset = session.now() - clock()  # the store's clock, less our monotonic one

    def now(self) -> float:
        """The store's time, by our monotonic clock."""
        return self._clock() + self.offset

    @property
    def wake_at(self) -> float:
        """When `claim` may find more to do, even if there is no news and no job ends."""
        return min(self._claim_at, self.holds.next_lift)

    def renew(self, lease: float | None = None) -> float:
        """Extend the lease on every job held, and return the store's time."""
        before, workers = self._clock(), self.store.workers
        lease = self.lease if lease is None else lease
        while (now := workers.renew(self.id, lease, self.holds.spans(self.now()))) is None:
            self.id = workers.register(self.spec, lease)
        self.offset = min(max(self.offset, now - self._clock()), now - before)
        return now

    def hear(self, news: Notification) -> None:
        self.lookout.hear(news.ready)
        if news.due is not None:
            self.next_due = min(self.next_due, news.due)
        if news.freed:
            self.holds.lift(self.now(), news.freed)

    def throttle_new_kinds(self) -> None:
        self.holds.apply(self.lookout.new)
        self.lookout.new.clear()

    def report(self, outcomes: Iterable[Outcome]) -> None:
        """Free the slots of jobs that have ended. `settle` then records how."""
        for turn, group in self.ledger.close(outcomes, self.now()).items():
            self.unsettled.setdefault(turn, []).extend(group)
            self.settle_first |= turn.linked or any(_surprising(turn, each) for each in group)

    def begin_settling(self) -> None:
        """Settle while the caller claims, if the store can. Call `settle` before `report`."""
        if self.unsettled and self.store.db.many_writers:
            self._settling = self._settler.submit(self.store.claims.settle, self._outcomes())

    def settle(self) -> tuple[Ended, set[Key]]:
        """Return the outcomes that the store accepted, and the claims that it found stale."""
        outcomes, begun, self._settling = self._outcomes(), self._settling, None
        if not outcomes:
            return {}, set()
        self.settle_first = True
        accepted, news = begun.result() if begun else self.store.claims.settle(outcomes)
        ended, self.unsettled, self.settle_first = self.unsettled, {}, False
        stale: set[Key] = set()
        if len(accepted) < len(outcomes):
            stale = {(outcome.seq, outcome.token) for outcome in outcomes} - accepted
            for group in ended.values():
                group[:] = [o for o in group if (o.seq, o.token) in accepted]
        self.ledger.learn(ended)
        self.hear(news)
        return ended, stale

    def claim(self, room: Capacity, lease: float | None = None) -> list[ClaimBatch]:
        """Claim what goes next, in order. With a `lease`, each job gets one of its own."""
        self._claim_at = math.inf
        self.holds.lift(self.now())
        if not room.slots and not (room.brisk and room.hold_jobs):
            return []
        if not self.id:
            self.renew()
        self.throttle_new_kinds()
        self.ledger.age(self.now())
        background = math.inf
        if self.spec.reserve and self.spec.slots:
            background = self.spec.slots - self.spec.reserve - self.ledger.background
        with self._rations.lower_lanes_first() as rationed:
            for look in range(1, LOOKS + 1):
                self.lookout.refresh(room.slots)
                picks = self.planner.plan(self.now(), room, background, trusting=look == LOOKS)
                if picks or not self.planner.unsure:
                    break
        turns = self._claim(picks, lease) if picks else []
        if self.planner.unsure or turns or rationed:
            # Rows that someone else has locked stay in sight, and must not make us spin.
            self._pause = 0.0 if turns else min(MAX_PAUSE, 2 * self._pause + 0.0001)
            self._claim_at = self.now() + self._pause
        return turns

    def _outcomes(self) -> list[Outcome]:
        return [outcome for group in self.unsettled.values() for outcome in group]

    def _claim(self, picks: list[Pick], lease: float | None) -> list[ClaimBatch]:
        wanted: Counter[Kind] = Counter()
        for pick in picks:
            wanted[pick.kind] += pick.count
        # A worker that serves every queue can choose fairly among them by itself.
        order = ClaimRequest(
            self.id, lease=lease, polite=self._rations.won if self.spec.queues else set()
        )
        for kind, count in wanted.items():
            lines = order.lines
            if limit := self._limits.get(kind.task):
                lines = order.limited.setdefault(kind.task, (limit, []))[1]
            lines.append(self.lookout.by_kind[kind].line(count))
        try:
            claimed = self.store.claims.claim(order)
        except BaseException:
            self.planner.unsure.update(wanted)
            raise

        now = self.now()
        won: defaultdict[Kind, list[Claim]] = defaultdict(list)
        by_id = {kind_id(kind): kind for kind in wanted}
        for claim in claimed.claims:
            won[by_id[claim.kind_id]].append(claim)
        for task, until in claimed.limited.items():
            self.holds.limit(task, until, now)
            self._rations.claimed(task, [k for k in won if k.task == task for _ in won[k]])
        for kind, pick in {pick.kind: pick for pick in picks}.items():
            self.lookout.claimed(kind, count := wanted[kind])
            if len(won[kind]) < count or won[kind][-1].ready_at != pick.ready_at:
                self.planner.misled(kind, now)
        return self._deal(picks, won, now)

    def _deal(
        self, picks: list[Pick], won: Mapping[Kind, list[Claim]], now: float
    ) -> list[ClaimBatch]:
        """Put what was won in the order of the plan. Tiny jobs of one kind go as one string."""
        turns = []
        for pick in picks:
            line = won[pick.kind]
            count = len(line) if pick.tiny else 1
            if claims := line[:count]:
                del line[:count]
                predicted = pick.predicted if self.estimator.known(pick.kind) else None
                linked = any(claim.linked for claim in claims)
                turns.append(ClaimBatch(pick.kind, claims, predicted, pick.tiny, now, linked))
                self.ledger.open(turns[-1])
        return turns

    def _holdable(self, kind: Kind) -> bool:
        reserved_from = self.spec.reserve > 0 and kind.priority < 0
        return kind.task not in self._one_by_one and not reserved_from


def _surprising(turn: ClaimBatch, outcome: Outcome) -> bool:
    """Whether the job goes back in line, or has a lesson that the next pick should not miss."""
    seconds = outcome.finished_at - outcome.started_at
    return outcome.retry_in is not None or seconds > 4 * (turn.predicted or 0.0) + TINY
