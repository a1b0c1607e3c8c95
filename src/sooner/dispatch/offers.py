"""The jobs that a worker offers a scarce limit, in place of those that it picked by slot time."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

from sooner.core.attempts import Claim
from sooner.core.kinds import Kind
from sooner.core.records import WorkerSpec
from sooner.dispatch.periodic import Periodic
from sooner.dispatch.throttles import Throttles
from sooner.scheduling.division import Demand, Room
from sooner.scheduling.planner import Capacity, Pick, Planner
from sooner.scheduling.tenants import MAX_PASSES
from sooner.scheduling.turns import Party, limit_groups, party_of
from sooner.store import Store

COUNT_SECONDS = 2.0  # between counts of the fleet's slots
DEPTH = 4  # the offers hold about this many jobs for each job that was picked

_NOTHING = Demand()


class Offers:
    def __init__(
        self,
        store: Store,
        spec: WorkerSpec,
        lane_share: float,
        planner: Planner,
        throttles: Throttles,
    ) -> None:
        self._store = store
        self._groups = limit_groups(spec.limits)
        self._lane_share = lane_share
        self._planner = planner
        self._throttles = throttles
        self._counting = Periodic()
        self._slots = math.inf
        self._oldest: dict[Party, Kind] = {}  # as of the last plan that met a scarce limit
        self._passed = Counter[Party]()

    def beside(
        self, picks: list[Pick], capacity: Capacity, background: float, now: float
    ) -> Demand:
        """Return what goes to the store with a plan. `background` is as the plan was given it."""
        groups, planner = self._groups, self._planner
        if not (groups and (own := [p for p in picks if p.kind.task in groups and not p.resumes])):
            return _NOTHING
        demand = Demand(groups, lane_share=self._lane_share)
        demand.seconds = {pick.kind: pick.predicted for pick in own}
        demand.tiny = {pick.kind for pick in own if pick.tiny}
        picked = {groups[pick.kind.task] for pick in own}
        scarce = {task: self._throttles.scarce(task) for group in picked for task in group.tasks}
        demand.scarce = {name for names in scarce.values() for name in names}
        if demand.scarce:
            self._counting.run_if_due(self._count_slots, COUNT_SECONDS)
        demand.slots = self._slots

        since = {
            kind: head.oldest
            for kind, head in planner.heads.items()
            if scarce.get(kind.task) and planner.waiting(kind) and not head.throttled
        }
        since |= {pick.kind: pick.ready_at for pick in reversed(own) if scarce[pick.kind.task]}
        oldest: dict[object, Kind] = {}  # each party's line of each task that has waited longest
        self._oldest = {}
        for kind in sorted(since, key=since.__getitem__):
            oldest.setdefault((party_of(kind), kind.task), kind)
            self._oldest.setdefault(party_of(kind), kind)
        demand.overdue = {
            k for party, k in self._oldest.items() if self._passed[party] >= MAX_PASSES
        }
        if len(self._oldest) < 2 and not demand.overdue:
            return demand
        self._add_rooms(demand, picks, capacity.slots, background)
        for kind in oldest.values():
            demand.seconds[kind], prefetch = planner.cost(kind, now)
            jobs = demand.rooms[groups[kind.task]].jobs
            count = min(jobs, 1 + DEPTH * jobs // len(oldest))
            demand.offers.append(planner.line(kind, count))
            if count + sum(pick.count for pick in own if pick.kind == kind) <= prefetch:
                demand.tiny.add(kind)
        return demand

    def note_starts(self, won: Mapping[Kind, Sequence[Claim]]) -> None:
        """Count the jobs that have passed their party's oldest at a scarce limit.

        A policy lets short jobs pass for a share of slot time, which may be much more of a limit.
        """
        passed = Counter({party: self._passed[party] for party in self._oldest})
        for kind, claims in won.items():
            if kind.task in self._groups and party_of(kind) in passed:
                passed[party_of(kind)] += len(claims)
        self._passed = Counter({p: n for p, n in passed.items() if not won.get(self._oldest[p])})

    def _add_rooms(self, demand: Demand, picks: list[Pick], free: int, background: float) -> None:
        """Give each group of limits the jobs and slots that the plan gave its tasks."""
        for pick in picks:
            slots, low = min(free, pick.count), pick.count * (pick.kind.priority < 0)
            free, background = free - slots, background - low
            if not pick.resumes and (group := self._groups.get(pick.kind.task)):
                room = demand.rooms.setdefault(group, Room(0, 0, 0))
                room.jobs += pick.count
                room.slots += slots
                room.background += low
        next(iter(demand.rooms.values())).background += max(0.0, background)

    def _count_slots(self) -> None:
        specs = (worker.spec for worker in self._store.workers.live())
        slots = (spec.slots or math.inf for spec in specs if self._groups.keys() & spec.limits)
        self._slots = sum(slots) or math.inf


def stand_ins(picks: list[Pick], won: Mapping[Kind, Sequence[Claim]], demand: Demand) -> list[Pick]:
    """Return a pick for each offered job that was claimed."""
    if not demand.offers:
        return []
    extra = Counter({kind: len(claims) for kind, claims in won.items()})
    for pick in picks:
        extra[pick.kind] -= 0 if pick.resumes else pick.count
    return [
        Pick(kind, 1, demand.seconds[kind], kind in demand.tiny, 0.0, 0)
        for kind in extra.elements()
    ]
