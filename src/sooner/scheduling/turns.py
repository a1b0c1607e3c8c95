"""Whose turn it is at a scarce limit: by lane, then by weight. docs/scheduler.md has the proof.

These are the rules of `Lanes` and `Tenants`, for something whose price is known in advance. A price
is in seconds of the whole limit, so a job that costs 500 of a rate of 1,000 a second has the price
0.5. The store applies the rules under the limit's lock, and forecasts apply them too.
"""

from collections.abc import Collection, Iterable, Mapping

from msgspec import Struct, field

from sooner.core.kinds import Kind
from sooner.core.limits import LimitRule, TaskLimits
from sooner.scheduling.lanes import share_among

LEAST_SECONDS = 0.001  # a job counts as running for at least this long under a concurrency limit

Party = tuple[int, str]  # a priority and a tenant
Costs = Mapping[str, float]  # of one job, by limit; each is 1 if not given


class Usage(Struct, array_like=True):
    """What a party has had of some limits."""

    spent: float = 0.0  # its virtual time: the prices of its jobs, over its weight
    correction: float = 0.0  # what `Limit.charge` has added to the price of its next jobs
    weight: float = 1.0

    def after(self, price: float) -> float:
        return self.spent + max(0.0, price + self.correction) / self.weight

    def pay(self, price: float) -> None:
        self.spent, self.correction = self.after(price), min(0.0, price + self.correction)


class LaneUsage(Struct, array_like=True):
    floor: float  # the virtual time that a tenant is raised to when it begins to wait
    owed: float = 0.0  # the credit that the lane has earned while it waited behind a higher one
    untenanted: Usage = field(default_factory=Usage)


class Turns:
    def __init__(
        self, lanes: dict[int, LaneUsage], usage: dict[Party, Usage], lane_share: float
    ) -> None:
        self.lanes = lanes
        self._usage = usage
        self._lane_share = lane_share
        for (priority, _), own in sorted(usage.items(), key=lambda item: -item[1].spent):
            # What was spent before a lane had a floor, as under a limit's old name, is forgiven.
            lanes.setdefault(priority, LaneUsage(own.spent))

    def usage(self, party: Party) -> Usage:
        """Return a party's usage, raised to its lane's floor, since idle time earns nothing."""
        lane = self.lanes.get(party[0]) or self.lanes.setdefault(party[0], LaneUsage(0.0))
        own = self._usage.setdefault(party, Usage()) if party[1] else lane.untenanted
        own.spent = max(own.spent, lane.floor)
        return own

    def first(self, prices: Mapping[Party, float]) -> Party:
        """Say who goes next, given the price of each waiting party's next job.

        In a lane, it is the tenant that would have had least after its job. A lower lane goes ahead
        of the highest once it has earned the price of that job.
        """
        best: dict[int, Party] = {}
        for party in sorted(prices, key=lambda party: self.usage(party).after(prices[party])):
            best.setdefault(party[0], party)
        top, share = max(best), share_among(self._lane_share, len(best) - 1)
        owed = {party: self.lanes[lane].owed for lane, party in best.items() if lane < top}
        due = [party for party in owed if share and owed[party] >= (1 - share) * prices[party]]
        return max(due, key=owed.__getitem__) if due else best[top]

    def serve(self, party: Party, price: float, waiting: Collection[Party]) -> None:
        """Move the lanes' floor and credits for a job that starts. `waiting` includes `party`."""
        least = min(self.usage(each).spent for each in waiting if each[0] == party[0])
        _, *behind = sorted({priority for priority, _ in waiting}, reverse=True)
        for priority in behind:
            self.usage((priority, ""))
            self.lanes[priority].owed += price * share_among(self._lane_share, len(behind))
        lane = self.lanes[party[0]]
        lane.floor, lane.owed = least, max(0.0, lane.owed - price)
        self.usage(party).pay(price)


def party_of(kind: Kind) -> Party:
    return kind.priority, kind.tenant


def price_of(rules: Iterable[LimitRule], costs: Costs, seconds: float, slots: float) -> float:
    """Return a job's price: the most that it takes of any of `rules`, or of the fleet's `slots`.

    Slots count, or a tenant with long jobs could use its turns at a limit to fill every slot.
    """
    prices = [seconds / slots]
    for rule in rules:
        prices.append(costs.get(rule.name, 1.0) / rule.rate if rule.rate else 0.0)
        prices.append(max(seconds, LEAST_SECONDS) / rule.concurrency if rule.concurrency else 0.0)
    return max(prices)


class LimitGroup(Struct, frozen=True):
    """Tasks that are joined by limits which all tenants share. They have one set of accounts."""

    name: str  # the first of its limits' names
    tasks: frozenset[str]


def limit_groups(limits: TaskLimits) -> dict[str, LimitGroup]:
    """Return the group of each task that has a limit which all tenants share."""
    groups: list[tuple[set[str], set[str]]] = []  # the names of limits, and of tasks
    for task, rules in limits.items():
        if names := {rule.name for rule in rules if not rule.per_tenant}:
            joined = [group for group in groups if group[0] & names]
            groups = [group for group in groups if not group[0] & names]
            tasks = {task}.union(*(tasks for _, tasks in joined))
            groups.append((names.union(*(names for names, _ in joined)), tasks))
    named = (LimitGroup(min(names), frozenset(tasks)) for names, tasks in groups)
    return {task: group for group in named for task in group.tasks}
