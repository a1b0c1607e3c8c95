"""A worker's view of the store's lines, kept up to date with as few reads as will do."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from msgspec import Struct

from sooner.scheduling.estimator import Estimator
from sooner.scheduling.kind import Kind
from sooner.scheduling.planner import Planner
from sooner.store import Store
from sooner.store.records import RECORDED, Line, Scope

FEW_KINDS = 16  # up to this many, looking at all of them costs no more than looking at one
DEPTH_ALONE = 32  # the least to look at in a line that no other worker is moving
MAX_DEPTH = 2048


class Cursor(Struct, eq=False, gc=False):
    """Where a kind's line is in the store."""

    id: int
    kind: Kind
    floor: tuple[float, int] = (0.0, 0)  # nothing ready lies before this `ready_at` and `seq`
    depth: int = 2  # how many jobs to look at; it follows how many were claimed

    def line(self, count: int) -> Line:
        return Line(self.id, count, *self.floor)


class QueueCache:
    def __init__(
        self,
        store: Store,
        planner: Planner,
        estimator: Estimator,
        queues: tuple[str, ...] | None,
        clock: Callable[[], float],
    ) -> None:
        self._store = store
        self._planner = planner
        self._estimator = estimator
        self._queues = queues
        self._clock = clock
        self._last_id = 0
        self._groups: defaultdict[tuple[Scope, str], set[Kind]] = defaultdict(set)
        self.by_id: dict[int, Cursor] = {}
        self.by_kind: dict[Kind, Cursor] = {}
        self.behind = False  # there is news of a kind that `discover` has not seen

    def kinds_of(self, scope: Scope, name: str) -> Iterable[Kind]:
        return self._groups.get((scope, name), ())

    def discover(self) -> list[Kind]:
        """Read and return the kinds that are new in this worker's queues."""
        found = []
        for record in self._store.kinds.read(after_id=self._last_id):
            kind, self._last_id = record.kind, record.id
            served = self._queues is None or kind.queue in self._queues
            if served and not kind.task.startswith(RECORDED):
                if forgotten := self.by_kind.get(kind):
                    del self.by_id[forgotten.id]
                self.by_id[record.id] = self.by_kind[kind] = Cursor(record.id, kind)
                self._groups["queue", kind.queue].add(kind)
                self._groups["task", kind.task].add(kind)
                if record.history:
                    self._estimator.adopt(kind, record.history)
                found.append(kind)
        self._planner.unsure.update(found)
        self.behind = False
        return found

    def hear(self, ready: dict[int, float]) -> None:
        for id_, ready_at in ready.items():
            if place := self.by_id.get(id_):
                place.floor = min(place.floor, (ready_at, 0))
                front = self._planner.fronts.get(place.kind)
                if front and front.ready and ready_at >= front.ready[-1]:
                    front.more = True  # no need to look before the jobs ahead have gone
                else:
                    self._planner.unsure.add(place.kind)
            elif id_ > self._last_id:
                self.behind = True

    def claimed(self, kind: Kind, count: int) -> None:
        place = self.by_kind[kind]
        place.depth = min(MAX_DEPTH, max(2 * count + 1, place.depth * 3 // 4))
        front = self._planner.fronts.get(kind)
        if front and front.more and len(front.ready) <= count:
            self._planner.unsure.add(kind)

    def refresh(self, slots: int) -> None:
        """Look at the lines that the next plan may need."""
        planner = self._planner
        deep = planner.unsure
        wary = self._clock() < planner.wary_until
        few = planner.fronts.keys() - deep if wary and len(planner.fronts) <= FEW_KINDS else ()
        least = slots // max(1, len(deep) + len(few)) + (2 if wary else DEPTH_ALONE)
        self._look(
            {self.by_kind[kind]: max(least, self.by_kind[kind].depth) for kind in deep}
            | {self.by_kind[kind]: least for kind in few}
        )
        planner.unsure.clear()

    def scan(self) -> None:
        """Look at every line from its very start, for any job whose news was lost."""
        for place in self.by_id.values():
            place.floor = (0.0, 0)
        self._look(dict.fromkeys(self.by_id.values(), 2))

    def _look(self, depths: dict[Cursor, int]) -> None:
        if not depths:
            return
        rows = self._store.claims.peek([place.line(depth) for place, depth in depths.items()])
        rows.sort()
        fronts: dict[int, list[float]] = {}
        last, ready = None, []
        for id_, ready_at, seq in rows:
            if id_ != last:
                last, ready = id_, fronts.setdefault(id_, [])
                self.by_id[id_].floor = (ready_at, seq)
            ready.append(ready_at)
        now = self._clock()
        for place, depth in depths.items():
            ready = fronts.get(place.id, [])
            self._planner.see(place.kind, ready, len(ready) == depth, now)
