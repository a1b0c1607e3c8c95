"""Several simulated workers, which know of each other only what a store would tell them."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Mapping, Sequence

from sooner.core.kinds import Kind
from sooner.errors import InvalidInput
from sooner.scheduling.lanes import Lanes
from sooner.scheduling.policy import Policy, Run
from sooner.scheduling.ranking import Ranking
from sooner.scheduling.tenants import IN_VIEW, TOP_UP

MAX_FLEET_SLOTS = 2000  # Each pick reads every job that the other workers run, so more is slow.

LaneTenant = tuple[int, str]


def split_slots(slots: int, workers: int) -> list[int]:
    """Divide `slots` among `workers` as evenly as possible: 7 over 3 gives [3, 2, 2]."""
    if workers > slots:
        raise InvalidInput(f"cannot split {slots} slots over {workers} workers: each needs a slot")
    return [len(range(worker, slots, workers)) for worker in range(workers)]


class Fleet(Policy):
    """Several workers that act as one policy. The one whose slot was freed first picks next."""

    def __init__(
        self, workers: Sequence[Lanes], slots: Sequence[int], weights: Mapping[str, float]
    ) -> None:
        if sum(slots) > MAX_FLEET_SLOTS:
            raise InvalidInput(f"--workers can be simulated on up to {MAX_FLEET_SLOTS:,} slots")
        self._weights = weights
        # One item per free slot, naming the worker that owns it. At first the workers alternate.
        seats = sorted((turn, at) for at, count in enumerate(slots) for turn in range(count))
        self._free = deque(workers[at] for _, at in seats)
        self._views: dict[Lanes, dict[Kind, float]] = {worker: {} for worker in workers}
        self._running: dict[Run, Lanes] = {}
        self._top_up_at = -math.inf
        # The fields below are what a store would hold. A tenant's virtual time is its slot time
        # divided by its weight, and is kept only while the tenant has work.
        self._heads: dict[LaneTenant, dict[Kind, float]] = {}
        self._busy: Counter[LaneTenant] = Counter()
        self._virtual: dict[LaneTenant, float] = {}
        self._waiting: defaultdict[int, Ranking[str]] = defaultdict(Ranking)
        self._floors: defaultdict[int, float] = defaultdict(float)
        self._has_tenants = False

    def set_head(self, kind: Kind, ready_at: float | None) -> None:
        key = kind.priority, kind.tenant
        self._has_tenants |= bool(kind.tenant)
        if key not in self._heads:
            self._heads[key] = {}
            self._virtual[key] = max(self._virtual.get(key, 0.0), self._floors[kind.priority])
        if ready_at is not None:
            self._heads[key][kind] = ready_at
        else:
            del self._heads[key][kind]
            if not self._heads[key]:
                del self._heads[key]
        self._rank(key)

    def pick(self, now: float) -> Kind | None:
        worker = self._free[0]
        self._show(worker, now)
        return worker.pick(now)

    def rival(self, run: Run, now: float) -> Kind | None:
        worker = self._running[run]
        self._show(worker, now)
        return worker.rival(run, now)

    def take(self, kind: Kind, count: int, head: float | None, now: float) -> int:
        worker, lane = self._free[0], kind.priority
        mark = worker.take(kind, count, head, now)
        self._floors[lane] = max(self._floors[lane], worker.floor(lane))
        if head is None:
            del self._views[worker][kind]
        else:
            self._views[worker][kind] = head
        self.set_head(kind, head)
        return mark

    def started(self, run: Run) -> None:
        worker = self._running[run] = self._free.popleft()
        self._busy[run.kind.priority, run.kind.tenant] += 1
        worker.started(run)

    def stopped(self, run: Run, now: float, seconds: float) -> None:
        worker, key = self._running.pop(run), (run.kind.priority, run.kind.tenant)
        worker.stopped(run, now, seconds)
        self._charge(worker, now)
        self._free.append(worker)
        self._busy[key] -= 1
        if not self._busy[key]:
            del self._busy[key]
            if key not in self._heads:
                del self._virtual[key]

    def _show(self, worker: Lanes, now: float) -> None:
        """Update a worker with what it would read in a store: waiting jobs and others' runs."""
        if self._has_tenants and now >= self._top_up_at:
            self._top_up_at = now + TOP_UP
            for each in self._views:
                self._charge(each, now)
        view: dict[Kind, float] = {}
        for lane, waiting in self._waiting.items():
            for virtual, _, tenant in waiting.order[: IN_VIEW + len(self._busy)]:
                view |= self._heads[lane, tenant]
                if self._has_tenants:
                    worker.set_account(lane, tenant, self._weights.get(tenant, 1.0), virtual)
        old, self._views[worker] = self._views[worker], view
        for kind, head in view.items():
            if old.pop(kind, None) != head:
                worker.set_head(kind, head)
        for kind in old:
            worker.set_head(kind, None)
        worker.set_others([run for run, by in self._running.items() if by is not worker], now)

    def _charge(self, worker: Lanes, now: float) -> None:
        for key, seconds in worker.charges(now).items():
            self._virtual[key] += seconds / self._weights.get(key[1], 1.0)
            self._rank(key)

    def _rank(self, key: LaneTenant) -> None:
        lane, tenant = key
        heads = self._heads.get(key)
        oldest = min(heads.values()) if heads else 0.0
        self._waiting[lane].put(tenant, self._virtual[key] if heads else None, oldest)
