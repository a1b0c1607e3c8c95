"""Kinds in order of a key that changes."""

from bisect import bisect_left, insort

from sooner.scheduling.kind import Kind

Entry = tuple[float, float, Kind]  # key, tie-break, kind


class Ranking:
    """A sorted list, not a heap: it holds no dead entries, and the runner-up is in plain view."""

    __slots__ = ("entries", "order")

    def __init__(self) -> None:
        self.order: list[Entry] = []
        self.entries: dict[Kind, Entry] = {}

    def put(self, kind: Kind, key: float | None, tie: float = 0.0) -> None:
        """Rank the kind by `key`, least first; None takes it out."""
        order = self.order
        old = self.entries.pop(kind, None)
        if old is not None:
            del order[0 if order[0] is old else bisect_left(order, old)]
        if key is not None:
            entry = self.entries[kind] = (key, tie, kind)
            insort(order, entry)
