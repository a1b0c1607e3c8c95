"""Items in order of a key that changes."""

from bisect import bisect_left, insort
from typing import Any, Generic, TypeVar

from sooner.core.kinds import Kind

Item = TypeVar("Item", Kind, str)


class Ranking(Generic[Item]):
    """A sorted list, not a heap: it keeps no stale entries, and `order[1]` is the runner-up."""

    __slots__ = ("entries", "order")

    def __init__(self) -> None:
        self.order: list[tuple[float, Any, Item]] = []  # key, tie-break, item
        self.entries: dict[Item, tuple[float, Any, Item]] = {}

    def put(self, item: Item, key: float | None, tie: object = 0.0) -> None:
        """Rank the item by `key`, least first; None takes it out."""
        order = self.order
        old = self.entries.pop(item, None)
        if old is not None:
            del order[0 if order[0] is old else bisect_left(order, old)]
        if key is not None:
            entry = self.entries[item] = (key, tie, item)
            insort(order, entry)
