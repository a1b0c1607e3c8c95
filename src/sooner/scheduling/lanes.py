"""Higher priorities go first, but each lower one (a "lane") gets a fraction of the slot time."""

import math
from bisect import insort
from collections.abc import Callable, Collection

from msgspec import Struct, field

from sooner.core.kinds import Kind
from sooner.scheduling.estimator import Estimator
from sooner.scheduling.fifo import Fifo
from sooner.scheduling.policy import Policy, Run
from sooner.scheduling.tenants import Tenants


class Lane(Struct, eq=False):
    priority: int
    policy: Fifo | Tenants
    waiting: bool = False
    runs: set[Run] = field(default_factory=set)
    remote: int = 0  # how many of its jobs other workers run
    granted: set[Run] = field(default_factory=set)  # runs that started while a higher lane waited
    owed: float = 0.0  # its credit in seconds of slot time; negative for an overdraft
    taken: float = 0.0  # the predicted seconds of the jobs that the present plan has granted it

    def spend(self, granted: float, unopposed: float) -> None:
        """Deduct slot seconds from this priority level's credit, `owed`.

        `granted` seconds were taken while a higher priority waited, and may make it negative.
        `unopposed` seconds kept no higher priority waiting, and can only bring it down to zero.
        """
        self.owed -= granted
        if self.owed > 0:
            self.owed = max(0.0, self.owed - unopposed)


def share_among(share: float, lanes: int) -> float:
    """Return the fraction that each of `lanes` lower priority levels gets while they wait.

    Each gets `share`, unless their total would exceed both one half and `share`.
    """
    return min(share, max(0.5, share) / max(1, lanes))


class Lanes(Policy):
    """One policy for each priority.

    A lane that waits behind a higher one earns `share` of all slot time, and spends that on runs
    of its own. Credit lapses when it stops waiting; an overdraft does not.

    To schedule with other workers, call `set_account`, `set_head` and then `set_others` before each
    plan, store each job's mark with its claim, and add `charges` to the store's accounts.
    """

    def __init__(self, policy: Callable[[], Fifo], estimator: Estimator, share: float) -> None:
        self._policy = policy
        self._estimator = estimator
        self._share = share
        self._lanes: dict[int, Lane] = {}
        self._waiting: list[Lane] = []  # highest first
        # Only these lanes' credit changes: they wait behind another, or still have an overdraft.
        self._balances: set[Lane] = set()
        self._running = 0
        self._remote = 0
        self._now = 0.0
        estimator.subscribe(self._changed)

    def set_head(self, kind: Kind, ready_at: float | None) -> None:
        lane = self._lane(kind.priority)
        (self._tenants(lane) if kind.tenant else lane.policy).set_head(kind, ready_at)
        if lane.waiting != lane.policy.waiting():
            self._toggle_waiting(lane)

    def set_account(
        self, priority: int, tenant: str, weight: float, virtual_time: float | None = None
    ) -> None:
        """Set a tenant's weight at a priority, and any stored usage (slot seconds over weight)."""
        self._tenants(self._lane(priority)).set_account(tenant, weight, virtual_time)

    def set_others(self, runs: Collection[Run], now: float) -> None:
        """Tell each priority level which of its jobs other workers run. Pass none if unknown."""
        if runs or self._remote:
            self._remote = len(runs)
            for lane in self._lanes.values():
                others = [run for run in runs if run.kind.priority == lane.priority]
                lane.remote = len(others)
                lane.policy.set_others(others, lane.runs, now)

    def charges(self, now: float) -> dict[tuple[int, str], float]:
        """Return the slot seconds used since the last call, by priority and tenant.

        This covers only tenants whose usage is kept in the store. Call it at least once a second.
        """
        return {
            (lane.priority, tenant): seconds
            for lane in self._lanes.values()
            if isinstance(lane.policy, Tenants)
            for tenant, seconds in lane.policy.charges(now).items()
        }

    def floor(self, priority: int) -> float:
        """Return the least slot usage that a tenant is counted as having when it begins to wait."""
        policy = self._lane(priority).policy
        return policy.floor if isinstance(policy, Tenants) else 0.0

    def pick(self, now: float, background: bool = True) -> Kind | None:
        """Choose which kind of job starts next. Skip negative priorities unless `background`."""
        waiting = self._waiting
        self._advance(now)
        if not background:
            waiting = [lane for lane in waiting if lane.priority >= 0]
        if len(waiting) > 1:
            return self._choose(waiting, now).policy.pick(now)
        return waiting[0].policy.pick(now) if waiting else None

    def reach(self, kind: Kind) -> float:
        lane = self._lanes[kind.priority]
        return -math.inf if self._behind(lane) else lane.policy.reach(kind)

    def take(self, kind: Kind, count: int, head: float | None, now: float) -> int:
        lane = self._lanes[kind.priority]
        if self._balances and self._behind(lane):
            known = self._estimator.known(kind)
            lane.taken += count * self._estimator.estimate(kind, now) if known else math.inf
        mark = lane.policy.take(kind, count, head, now)
        if head is None and not lane.policy.waiting():
            self._toggle_waiting(lane)
        return mark

    def rival(self, run: Run, now: float) -> Kind | None:
        lane = self._lanes[run.kind.priority]
        self._advance(now)
        if self._behind(lane) and not (run in lane.granted and lane.owed > 0):
            return self._waiting[0].policy.pick(now)
        return lane.policy.rival(run, now)

    def started(self, run: Run) -> None:
        lane = self._lane(run.kind.priority)
        self._advance(run.started_at)
        if self._behind(lane):
            lane.granted.add(run)
            self._balances.add(lane)
        lane.runs.add(run)
        self._running += 1
        lane.policy.started(run)

    def stopped(self, run: Run, now: float, seconds: float) -> None:
        lane = self._lanes[run.kind.priority]
        self._advance(now)
        # `_advance` counted the run by the clock. Correct the credits for its measured `seconds`.
        if self._balances and (unseen := seconds - (now - run.started_at)):
            self._earn(unseen)
            if lane in self._balances:
                lane.spend(*((unseen, 0.0) if run in lane.granted else (0.0, unseen)))
            self._lapse()
        lane.granted.discard(run)
        lane.runs.remove(run)
        self._running -= 1
        lane.policy.stopped(run, now, seconds)

    def _choose(self, waiting: list[Lane], now: float) -> Lane:
        # However much time a lower priority is owed, cap it at its fraction of slots, rounded up.
        most = (1 + self._running + self._remote) * share_among(self._share, len(waiting) - 1)
        owed = (lane for lane in waiting[1:] if lane.owed > lane.taken)
        due = [lane for lane in owed if len(lane.runs) + lane.remote < most]
        return max(due, key=lambda lane: lane.owed) if due else waiting[0]

    def _advance(self, now: float) -> None:
        """Update the slot time owed to each lower priority level, by what it earned and used."""
        passed, self._now = now - self._now, now
        if passed and self._balances:
            self._earn(passed * self._running)
            for lane in self._balances:
                lane.taken = 0.0
                granted = len(lane.granted)
                lane.spend(passed * granted, passed * (len(lane.runs) - granted))
            self._lapse()

    def _earn(self, seconds: float) -> None:
        earned = seconds * share_among(self._share, len(self._waiting) - 1)
        for lane in self._balances:
            lane.owed += earned

    def _lapse(self) -> None:
        for lane in self._balances.difference(self._waiting[1:]):
            if lane.owed >= 0:
                lane.owed = 0.0
                if not lane.granted and not lane.taken:
                    self._balances.remove(lane)

    def _behind(self, lane: Lane) -> bool:
        return bool(self._waiting) and self._waiting[0].priority > lane.priority

    def _toggle_waiting(self, lane: Lane) -> None:
        """Record that a priority level now has waiting jobs, or no longer has any."""
        lane.waiting = not lane.waiting
        if lane.waiting:
            insort(self._waiting, lane, key=lambda lane: -lane.priority)
            self._balances.update(self._waiting[1:])
        else:
            self._waiting.remove(lane)

    def _changed(self, kind: Kind) -> None:
        if lane := self._lanes.get(kind.priority):
            lane.policy.changed(kind)

    def _lane(self, priority: int) -> Lane:
        lanes = self._lanes
        return lanes.get(priority) or lanes.setdefault(priority, Lane(priority, self._policy()))

    def _tenants(self, lane: Lane) -> Tenants:
        """Wrap a priority level's policy in `Tenants` only when needed, as that adds overhead."""
        if not isinstance(lane.policy, Tenants):
            lane.policy = Tenants(self._policy, self._estimator, lane.policy, lane.runs)
        return lane.policy


class StaticLanes(Lanes):
    """The `static` policy: strict priorities, raised by one for each `aging` seconds of wait."""

    def __init__(self, estimator: Estimator, aging: float) -> None:
        super().__init__(Fifo, estimator, share=0.0)
        self._aging = aging or math.inf

    def _choose(self, waiting: list[Lane], now: float) -> Lane:
        def rank(lane: Lane) -> tuple[float, float]:
            waited = max(0.0, now - lane.policy.oldest())
            return lane.priority + waited // self._aging, waited

        return max(waiting, key=rank)
