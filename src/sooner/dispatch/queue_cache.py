"""A worker's view of the store's lines, kept up to date with as few reads as will do."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping

from msgspec import Struct

from sooner.core.kinds import Kind
from sooner.core.records import Line, Scope
from sooner.scheduling.planner import Capacity, Pick, Planner
from sooner.scheduling.policy import Run
from sooner.store import Store
from sooner.store.jobs.kinds import kind_id
from sooner.store.jobs.lines import LineHead

FEW_KINDS = 16  # up to this many, reading all of them costs no more than reading one
DEPTH_ALONE = 32  # the least to read of a line that no other worker is moving
MAX_DEPTH = 2048
MAX_READS = 3  # before a plan goes ahead on what it has seen


class Cursor(Struct, eq=False, gc=False):
    """Where a kind's line is in the store."""

    kind: Kind
    floor: tuple[float, int] = (0.0, 0)  # nothing ready lies before this `ready_at` and `seq`
    depth: int = 2  # how many jobs to read; it follows how many were claimed

    def line(self, count: int) -> Line:
        return Line(self.kind, count, *self.floor)


class QueueCache:
    """The only user of its planner."""

    def __init__(
        self,
        store: Store,
        planner: Planner,
        queues: tuple[str, ...] | None,
        throttled: Callable[[Kind], bool],
        clock: Callable[[], float],
    ) -> None:
        self._store = store
        self._planner = planner
        self._queues = queues
        self._throttled = throttled
        self._clock = clock
        self._cursors: dict[Kind, Cursor] = {}
        self._groups: defaultdict[tuple[Scope, str], set[Kind]] = defaultdict(set)

    @property
    def stale(self) -> bool:
        return bool(self._planner.stale)

    @property
    def has_choice(self) -> bool:
        return len(self._cursors) > 1 or bool(self._planner.paused)

    def serves(self, kind: Kind) -> bool:
        return not self._queues or kind.queue in self._queues

    def any_waiting(self, kinds: Iterable[Kind]) -> bool:
        return any(kind in self._planner.heads or kind in self._planner.stale for kind in kinds)

    def waiting(self, task: str | None = None) -> dict[Kind, float]:
        """Return the kinds that have ready jobs, and when the oldest job of each became ready."""
        heads = self._planner.heads
        kinds = heads if task is None else self._groups.get(("task", task), ())
        return {kind: heads[kind].oldest for kind in kinds if kind in heads}

    def line(self, kind: Kind, count: int) -> Line:
        return self._cursors[kind].line(count)

    def on_notify(self, ready: Mapping[Kind, float]) -> None:
        """Tenants' lines come and go with the tenant window, so they are not taken from here."""
        for kind, ready_at in ready.items():
            if not kind.tenant and (cursor := self._cursor(kind)):
                cursor.floor = min(cursor.floor, (ready_at, 0))
                self._planner.arrived(kind, ready_at)

    def on_poll(self, lines: Mapping[Kind, LineHead]) -> None:
        """Take in all the lines with no tenant, which covers any job that sent no notification."""
        self.drop(self._groups.get(("tenant", ""), set()) - lines.keys())
        self.see(lines)

    def see(self, lines: Mapping[Kind, LineHead]) -> None:
        planner, now, moved = self._planner, self._clock(), []
        for kind, (ready_at, more) in lines.items():
            if cursor := self._cursor(kind):
                cursor.floor = (ready_at, 0)
                if more and (not (head := planner.heads.get(kind)) or head.ready[:1] != [ready_at]):
                    moved.append(kind)
                planner.see(kind, [ready_at], more, now)
        if len(moved) <= FEW_KINDS:  # of many, each is read only when a plan gets to it
            planner.invalidate(moved)

    def drop(self, kinds: Iterable[Kind]) -> None:
        for kind in kinds:
            self._planner.forget(kind)
            del self._cursors[kind]
            for group in _groups_of(kind):
                self._groups[group].remove(kind)
                if not self._groups[group]:
                    del self._groups[group]

    def set_paused(self, runs: Collection[Run]) -> None:
        self._planner.set_paused(runs)

    def on_throttle(self, scope: Scope, name: str) -> None:
        for kind in self._groups.get((scope, name), ()):
            self._planner.hide(kind, self._throttled(kind))

    def plan(
        self,
        capacity: Capacity,
        background: float,
        lanes: Mapping[str, int],
        others: Collection[Run],
    ) -> list[Pick]:
        """Choose what goes next. Of each task in `lanes`, only jobs of that priority may."""
        planner = self._planner
        for task, priority in lanes.items():
            for kind in self._groups.get(("task", task), ()):
                planner.hide(kind, kind.priority != priority or self._throttled(kind))
        try:
            for reads in range(1, MAX_READS + 1):
                self.read_stale(capacity.slots)
                picks = planner.plan(
                    self._clock(), capacity, background, others, final=reads == MAX_READS
                )
                if picks or not planner.stale:
                    break
            return picks
        finally:
            for task in lanes:
                self.on_throttle("task", task)

    def read_ahead(self) -> None:
        """Read what the next plan would have to, unless other workers may yet move it."""
        if self._planner.stale and not self._planner.contended(self._clock()):
            self.read_stale(1)

    def claimed(self, kind: Kind, count: int, *, as_planned: bool) -> None:
        cursor = self._cursors[kind]
        cursor.depth = min(MAX_DEPTH, max(2 * count + 1, cursor.depth * 3 // 4))
        self._planner.claimed(kind, count, self._clock(), as_planned=as_planned)

    def invalidate(self, kinds: Iterable[Kind]) -> None:
        # A kind whose only waiting job is paused has no line to read.
        self._planner.invalidate(kind for kind in kinds if kind in self._cursors)

    def _cursor(self, kind: Kind) -> Cursor | None:
        if cursor := self._cursors.get(kind):
            return cursor
        if not self.serves(kind):
            return None
        for group in _groups_of(kind):
            self._groups[group].add(kind)
        self._planner.hide(kind, self._throttled(kind))
        return self._cursors.setdefault(kind, Cursor(kind))

    def read_stale(self, slots: int) -> None:
        """Read the lines that the next plan may need."""
        planner, cursors = self._planner, self._cursors
        stale, contended = planner.stale, planner.contended(self._clock())
        few = planner.heads.keys() - stale if contended and len(planner.heads) <= FEW_KINDS else ()
        least = slots // max(1, len(stale) + len(few)) + (2 if contended else DEPTH_ALONE)
        self._read(
            {cursors[kind]: max(least, cursors[kind].depth) for kind in stale}
            | {cursors[kind]: least for kind in few}
        )

    def _read(self, depths: dict[Cursor, int]) -> None:
        if not depths:
            return
        rows = self._store.claims.peek([cursor.line(depth) for cursor, depth in depths.items()])
        rows.sort()
        by_id = {kind_id(cursor.kind): cursor for cursor in depths}
        found: dict[Cursor, list[float]] = {}
        last, ready = None, []
        for id_, ready_at, seq in rows:
            if id_ != last:
                last, ready = id_, found.setdefault(by_id[id_], [])
                by_id[id_].floor = (ready_at, seq)
            ready.append(ready_at)
        now = self._clock()
        for cursor, depth in depths.items():
            ready = found.get(cursor, [])
            self._planner.see(cursor.kind, ready, len(ready) == depth, now)


def _groups_of(kind: Kind) -> tuple[tuple[Scope, str], ...]:
    return ("queue", kind.queue), ("task", kind.task), ("tenant", kind.tenant)
