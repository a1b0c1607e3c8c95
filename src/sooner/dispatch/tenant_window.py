"""The few tenants that a worker chooses between: those that the fleet has served least."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping

from msgspec import Struct

from sooner.core.kinds import Kind
from sooner.dispatch.queue_cache import QueueCache
from sooner.dispatch.throttles import Throttles
from sooner.scheduling.lanes import Lanes
from sooner.scheduling.policy import Run
from sooner.scheduling.tenants import IN_VIEW, TOP_UP
from sooner.store.jobs.kinds import kind_id
from sooner.store.sharing.shares import (
    IDLE_SECONDS,
    Charge,
    Closing,
    LaneAccount,
    Share,
    Shares,
    Usage,
    group_of,
)

MAX_WINDOW = 600  # tenants of one lane, beside those with running jobs
ARRIVAL_BATCHES = 5  # taken in before one plan; maintenance takes the rest
MAX_REMEMBERED = 20_000

LaneTenant = tuple[int, str]
_ShareKey = tuple[str, int]  # a tenant and a group's id


class _Seen(Struct, gc=False):
    """A share in the window, and the lines that it had at this version."""

    version: int
    group: Kind
    kinds: list[Kind]


class TenantWindow:
    """Keeps the queue cache's lines and the policy's accounts in step with the store's shares."""

    def __init__(
        self,
        shares: Shares,
        queues: Collection[str],
        policy: Lanes,
        cache: QueueCache,
        throttles: Throttles,
        now: Callable[[], float],
    ) -> None:
        self._shares = shares
        self._queues = queues
        self._policy = policy
        self._cache = cache
        self._throttles = throttles
        self._now = now
        self._groups: dict[int, Kind] = {}  # that have open shares, by id
        self._seen: dict[_ShareKey, _Seen] = {}
        self._limited: dict[tuple[str, str], float] = {}  # by tenant and task: until when to close
        self._least: dict[LaneTenant, float] = {}  # what a charge first raises an account to
        self._unwritten: Counter[LaneTenant] = Counter()
        self._turnover = 0  # shares that the last plan served, or that were then closed
        self.outdated = False  # there may be arrivals, or groups that have opened

    @property
    def groups(self) -> Collection[Kind]:
        return self._groups.values()

    @property
    def active(self) -> bool:
        return bool(self.outdated or self._groups or self._seen)

    @property
    def unfinished(self) -> bool:
        """Whether another refresh may bring other tenants into view."""
        return self.outdated or bool(self._closings())

    def waiting(self) -> list[Kind]:
        """Return the groups in which some tenant has ready jobs, if only behind a limit."""
        groups = self._shares.open_groups(ARRIVAL_BATCHES) + self._shares.limited_groups()
        return list(filter(self._cache.serves, groups))

    def on_notify(self, ready: Iterable[Kind]) -> None:
        self.outdated |= any(kind.tenant and self._cache.serves(kind) for kind in ready)

    def served(self, kinds: Iterable[Kind]) -> None:
        self._turnover = len({kind.tenant for kind in kinds}) if self._seen else 0

    def limit(self, tenant: str, tasks: Collection[str], until: float) -> None:
        """Put a tenant's shares of these tasks out of every worker's sight until then."""
        for task in tasks:
            self._limited[tenant, task] = max(until, self._limited.get((tenant, task), 0.0))

    def find_groups(self) -> None:
        if self.outdated:
            found = self._shares.open_groups(ARRIVAL_BATCHES)
            self._groups = {kind_id(g): g for g in found if self._cache.serves(g)}
            self.outdated = False

    def refresh(self, slots: int, own: Iterable[Run], others: Iterable[Run]) -> None:
        """Bring into view enough tenants for the next plan, given the fleet's running jobs."""
        self.find_groups()
        if not self.active:
            return
        usage = self._usage()
        self._close()
        throttled = self._throttles.throttled_for_all
        groups = {id_: group for id_, group in self._groups.items() if not throttled(group)}
        busy = Counter((run.kind.priority, run.kind.tenant) for run in (*own, *others))
        occupied = max(len(busy), len(self._throttles.limited))
        count = IN_VIEW + occupied + min(max(slots, 2 * self._turnover), MAX_WINDOW)
        shares: list[Share] = []
        lanes: Mapping[int, LaneAccount] = {}
        if groups or usage:
            shares, lanes = self._shares.window(groups.values(), count, self._queues, usage)
            self._unwritten.clear()
        for empty in {*groups} - {share.group_id for share in shares}:
            del self._groups[empty]
        shares = self._first(shares, count)
        self._set_accounts(shares, lanes, busy)
        self._set_lines(shares)

    def flush(self) -> None:
        """Write the slot time that has been used, and close the shares that have nothing to run."""
        if usage := self._usage():
            self._shares.charge(self._queues, usage)
            self._unwritten.clear()
        self._close()

    def _usage(self) -> Usage | None:
        """Return the slot time that the store has yet to be told of."""
        self._unwritten.update(self._policy.charges(self._now()))
        charges = [
            Charge(tenant, lane, self._least.get((lane, tenant), 0.0), seconds)
            for (lane, tenant), seconds in self._unwritten.items()
        ]
        floors = {lane: self._policy.floor(lane) for lane, _ in self._unwritten}
        return Usage(charges, floors) if charges else None

    def _close(self) -> None:
        if closings := self._closings():
            self._shares.close(closings)
            self._turnover = max(self._turnover, len(closings))
            for each in closings:
                self._cache.drop(self._seen.pop(each[:2]).kinds)
        self._limited.clear()

    def _closings(self) -> list[Closing]:
        closings, idle_until = [], self._now() + IDLE_SECONDS
        for key, seen in self._seen.items():
            if self._throttles.paused(key[0]) or not self._cache.any_waiting(seen.kinds):
                closings.append(Closing(*key, seen.version, "idle", idle_until))
            elif until := self._limited.get((key[0], seen.group.task)):
                closings.append(Closing(*key, seen.version, "limited", until))
        return closings

    def _first(self, shares: list[Share], count: int) -> list[Share]:
        """Keep the shares of each lane's first `count` tenants."""
        if len(shares) <= count:
            return shares
        lanes: defaultdict[int, set[str]] = defaultdict(set)
        for share in shares:
            if len(tenants := lanes[self._groups[share.group_id].priority]) < count:
                tenants.add(share.tenant)
        return [s for s in shares if s.tenant in lanes[self._groups[s.group_id].priority]]

    def _set_accounts(
        self, shares: list[Share], lanes: Mapping[int, LaneAccount], busy: Mapping[LaneTenant, int]
    ) -> None:
        """A tenant that has been idle, paused or limited is raised to the floor: it banks nothing.

        One with running jobs may lag the floor by the time that those have yet to be charged.
        """
        accounts = {
            (self._groups[s.group_id].priority, s.tenant): (s.weight, s.used) for s in shares[::-1]
        }
        priorities = {lane for lane, _ in accounts}
        accounts |= {(lane, ""): (1.0, lanes[lane].untenanted) for lane in priorities}
        if len(self._least) > MAX_REMEMBERED:
            self._least = dict(list(self._least.items())[MAX_REMEMBERED // 2 :])
        for key, (weight, used) in accounts.items():
            least = lanes[key[0]].floor - 2 * TOP_UP * busy.get(key, 0) / weight
            self._least.pop(key, None)
            self._least[key] = least
            self._policy.set_account(*key, weight, max(used, least))

    def _set_lines(self, shares: list[Share]) -> None:
        current = {(share.tenant, share.group_id): share.version for share in shares}
        for key in self._seen.keys() - current.keys():
            self._cache.drop(self._seen.pop(key).kinds)
        changed = [
            key
            for key, version in current.items()
            if key not in self._seen or self._seen[key].version != version
        ]
        if not changed:
            return
        lines = self._shares.lines({tenant for tenant, _ in changed})
        found: dict[_ShareKey, list[Kind]] = {key: [] for key in changed}
        for kind in lines:
            if (kinds := found.get((kind.tenant, kind_id(group_of(kind))))) is not None:
                kinds.append(kind)
        for key, kinds in found.items():
            if old := self._seen.get(key):
                self._cache.drop({*old.kinds} - {*kinds})
            self._seen[key] = _Seen(current[key], self._groups[key[1]], kinds)
        self._cache.see({kind: lines[kind] for kinds in found.values() for kind in kinds})
