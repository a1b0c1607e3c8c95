"""The few tenants that a worker chooses between: those that have used the least slot time.

A group is one task in one queue and priority. A share is one tenant's waiting jobs of a group.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping

from sooner.core.kinds import Kind
from sooner.core.limits import EVERYONE
from sooner.dispatch.throttles import Throttles
from sooner.scheduling.lanes import Lanes
from sooner.scheduling.planner import Planner
from sooner.scheduling.policy import Run
from sooner.scheduling.tenants import IN_VIEW, TOP_UP
from sooner.store.jobs.kinds import kind_id
from sooner.store.sharing.shares import Charge, LaneAccount, ShareKey, Shares, share_of

MAX_WINDOW = 600  # the most tenants of one lane to read because the last claim served many
ARRIVAL_BATCHES = 5  # how many batches of arrivals a claim takes in; maintenance takes the rest

LaneTenant = tuple[int, str]


class TenantWindow:
    """Gives the planner the lines of the least served tenants, and the policy their accounts."""

    def __init__(
        self,
        shares: Shares,
        queues: Collection[str],
        policy: Lanes,
        planner: Planner,
        throttles: Throttles,
        now: Callable[[], float],
    ) -> None:
        self._shares = shares
        self._queues = queues
        self._policy = policy
        self._planner = planner
        self._throttles = throttles
        self._now = now
        self._in_view: dict[ShareKey, list[Kind]] = {}  # the shares loaded, with their jobs' kinds
        self._least: dict[LaneTenant, float] = {}  # the minimum usage to store for each tenant
        self._turnover = 0  # how many tenants the last claim served or dropped; sizes the next read
        self._outdated = False  # the store may have waiting tasks that `groups` lacks
        self.groups: dict[int, Kind] = {}  # by id: the tasks for which some tenant has jobs waiting

    @property
    def active(self) -> bool:
        return bool(self._outdated or self.groups or self._in_view)

    @property
    def unfinished(self) -> bool:
        """Whether calling `refresh` again may load other tenants that have waiting jobs."""
        return self._outdated or bool(self._to_close())

    def outdate(self) -> None:
        self._outdated = True

    def served(self, kinds: Iterable[Kind]) -> None:
        self._turnover = len({kind.tenant for kind in kinds}) if self._in_view else 0

    def find_groups(self) -> None:
        if self._outdated:
            found = self._shares.open_groups(ARRIVAL_BATCHES)
            self.groups = {kind_id(each): each for each in found if self._throttles.in_queues(each)}
            self._outdated = False

    def refresh(self, slots: int, running: Iterable[Run]) -> None:
        """Load enough of the least served tenants to fill `slots`. `running` covers all workers."""
        self.find_groups()
        if not self.active:
            return
        self._close()
        groups = {
            id_: group
            for id_, group in self.groups.items()
            if not self._throttles.throttled(group._replace(tenant=EVERYONE))
        }
        busy = Counter((run.kind.priority, run.kind.tenant) for run in running)
        occupied = max(len(busy), len(self._throttles.closed)) + len(self._planner.filling)
        count = IN_VIEW + occupied + max(slots, min(2 * self._turnover, MAX_WINDOW))
        found, lanes = self._shares.window(groups, count, self._queues, self._charges())
        for empty in groups.keys() - {share.group_id for share in found}:
            del self.groups[empty]

        # The query gave up to `count` tenants per task. Keep only the first `count` per priority.
        accounts: defaultdict[int, dict[str, tuple[float, float]]] = defaultdict(dict)
        kept: list[ShareKey] = []
        for used, _, tenant, group, version, weight in found:
            if tenant in (lane := accounts[groups[group].priority]) or len(lane) < count:
                lane.setdefault(tenant, (weight, used))
                kept.append((tenant, group, version))
        # At a scarce limit, tenants that have had least of it go next, whatever their slot time.
        crowded = groups if any(len(lane) >= count for lane in accounts.values()) else ()
        if scarce := [id_ for id_ in crowded if self._throttles.scarce(groups[id_].task)]:
            for used, _, tenant, group, version, weight in self._shares.least_spent(
                scarce, IN_VIEW
            ):
                accounts[groups[group].priority].setdefault(tenant, (weight, used))
                kept.append((tenant, group, version))
        self._set_lines(list({key[:2]: key for key in kept}.values()))
        self._least = {key: least for key, least in self._least.items() if key in busy}
        for priority, lane in accounts.items():
            self._set_accounts(priority, lane, lanes.get(priority, LaneAccount()), busy)

    def flush(self) -> None:
        """Save tenants' slot usage, and tell the store which tenants have no job that can start."""
        self._shares.window((), 0, self._queues, self._charges())
        self._close()

    def _charges(self) -> list[Charge]:
        """Return and reset tenants' unsaved slot usage. If saving it then fails, it is dropped."""
        policy = self._policy
        return [
            Charge(tenant, lane, self._least.get((lane, tenant), 0.0), seconds, policy.floor(lane))
            for (lane, tenant), seconds in policy.charges(self._now()).items()
        ]

    def _close(self) -> None:
        if closing := self._to_close():
            self._shares.close(closing, self._now())
            self._turnover = max(self._turnover, len(closing))
            self._planner.forget(kind for share in closing for kind in self._in_view.pop(share))
        self._throttles.forget_tenants()

    def _to_close(self) -> dict[ShareKey, float | None]:
        """Find the tenants' job groups that can start nothing now, each with a time to try again.

        The time is when its rate limit reopens, or None if it is empty or its tenant is paused.
        """
        closing: dict[ShareKey, float | None] = {}
        throttles, waiting = self._throttles, self._planner.waiting
        for share, kinds in self._in_view.items():
            if ("tenant", share[0]) in throttles.paused or not any(map(waiting, kinds)):
                closing[share] = None
            elif throttles.closed and (opens_at := throttles.tenant_opens_at(kinds[0])):
                closing[share] = opens_at
        return closing

    def _set_accounts(
        self,
        priority: int,
        tenants: Mapping[str, tuple[float, float]],
        lane: LaneAccount,
        busy: Counter[LaneTenant],
    ) -> None:
        """Give the policy each tenant's weight and slot usage, counting at least `lane.floor`.

        That minimum stops an idle tenant from saving up credit. A tenant with running jobs may stay
        below it by the time that those jobs have used but not yet been charged for.
        """
        for tenant, (weight, used) in {**tenants, "": (1.0, lane.untenanted)}.items():
            least = lane.floor - 2 * TOP_UP * busy[priority, tenant] / weight
            self._least[priority, tenant] = least
            self._policy.set_account(priority, tenant, weight, max(used, least))

    def _set_lines(self, shares: list[ShareKey]) -> None:
        """Track only these tenants' job groups. Read the oldest jobs of new or changed ones."""
        old = self._in_view
        new: dict[tuple[str, int], list[Kind]] = {s[:2]: [] for s in shares if s not in old}
        lines = self._shares.lines({tenant for tenant, _ in new}) if new else {}
        lines = {kind: head for kind, head in lines.items() if share_of(kind) in new}
        for kind in lines:
            new[share_of(kind)].append(kind)
        self._in_view = {key: old.pop(key) if key in old else new[key[:2]] for key in shares}
        self._planner.forget(kind for kinds in old.values() for kind in kinds if kind not in lines)
        self._planner.see_first_jobs(lines, self._now())
