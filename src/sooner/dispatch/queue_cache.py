"""A worker's view of the store's lines, kept up to date with as few reads as will do."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from msgspec import Struct

from sooner.scheduling.kind import Kind
from sooner.scheduling.planner import Planner
from sooner.store import Store
from sooner.store.kinds import kind_id
from sooner.store.records import RECORDED, Line, Scope

FEW_KINDS = 16  # up to this many, looking at all of them costs no more than looking at one
DEPTH_ALONE = 32  # the least to look at in a line that no other worker is moving
MAX_DEPTH = 2048


class Cursor(Struct, eq=False, gc=False):
    """Where a kind's line is in the store."""

    kind: Kind
    floor: tuple[float, int] = (0.0, 0)  # nothing ready lies before this `ready_at` and `seq`
    depth: int = 2  # how many jobs to look at; it follows how many were claimed

    def line(self, count: int) -> Line:
        return Line(self.kind, count, *self.floor)


class QueueCache:
    def __init__(
        self,
        store: Store,
        planner: Planner,
        queues: tuple[str, ...] | None,
        clock: Callable[[], float],
    ) -> None:
        self._store = store
        self._planner = planner
        self._queues = queues
        self._clock = clock
        self._groups: defaultdict[tuple[Scope, str], set[Kind]] = defaultdict(set)
        self.by_kind: dict[Kind, Cursor] = {}
        self.new: list[Kind] = []  # for the caller to take, and to tell the throttles of

    def kinds_of(self, scope: Scope, name: str) -> Iterable[Kind]:
        return self._groups.get((scope, name), ())

    @property
    def by_id(self) -> dict[str, None]:
        """The queues that are served, of those with running jobs."""
        return dict.fromkeys(self._queues or self._store.jobs.running_kinds())

    def serves(self, kind: Kind) -> bool:
        served = self._queues is None or kind.queue in self._queues
        return served and not kind.task.startswith(RECORDED)

    def hear(self, ready: dict[Kind, float]) -> None:
        for kind, ready_at in ready.items():
            if cursor := self.by_kind.get(kind) or self._add(kind):
                cursor.floor = min(cursor.floor, (ready_at, 0))
                front = self._planner.fronts.get(kind)
                if front and front.ready and ready_at >= front.ready[-1]:
                    front.more = True  # no need to look before the jobs ahead have gone
                else:
                    self._planner.unsure.add(kind)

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
        """Find every line's real head, for any job whose notification was lost."""
        heads, planner = self._store.claims.heads(), self._planner
        for kind in self.by_kind.keys() - heads.keys():
            planner.see(kind, [], False, self._clock())
            planner.unsure.discard(kind)
            self._groups["queue", kind.queue].discard(kind)
            self._groups["task", kind.task].discard(kind)
            del self.by_kind[kind]
        moved = []
        for kind, ready_at in heads.items():
            if cursor := self.by_kind.get(kind) or self._add(kind):
                cursor.floor = (ready_at, 0)
                front = planner.fronts.get(kind)
                if front and front.ready[:1] == [ready_at]:
                    front.more = True
                else:
                    moved.append(cursor)
        self._look(dict.fromkeys(moved, 2))

    def _add(self, kind: Kind) -> Cursor | None:
        if not self.serves(kind):
            return None
        self._groups["queue", kind.queue].add(kind)
        self._groups["task", kind.task].add(kind)
        self.new.append(kind)
        return self.by_kind.setdefault(kind, Cursor(kind))

    def _look(self, depths: dict[Cursor, int]) -> None:
        if not depths:
            return
        rows = self._store.claims.peek([cursor.line(depth) for cursor, depth in depths.items()])
        rows.sort()
        by_id = {kind_id(cursor.kind): cursor for cursor in depths}
        fronts: dict[Cursor, list[float]] = {}
        last, ready = None, []
        for id_, ready_at, seq in rows:
            if id_ != last:
                last, ready = id_, fronts.setdefault(by_id[id_], [])
                by_id[id_].floor = (ready_at, seq)
            ready.append(ready_at)
        now = self._clock()
        for cursor, depth in depths.items():
            ready = fronts.get(cursor, [])
            self._planner.see(cursor.kind, ready, len(ready) == depth, now)
