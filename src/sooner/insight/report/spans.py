"""Time as arrays: spans that may overlap, and values that change in steps."""

from collections.abc import Iterable
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]


class Spans:
    """Half-open spans that may overlap. Which end belongs to which start does not matter."""

    def __init__(self, starts: ArrayLike, ends: ArrayLike) -> None:
        self.starts: Floats = np.sort(np.asarray(starts, float))
        self.ends: Floats = np.sort(np.asarray(ends, float))

    @classmethod
    def where(cls, edges: Floats, chosen: Bools) -> Self:
        """Join the chosen cells, of which cell i runs from `edges[i]` to `edges[i + 1]`."""
        change = np.diff(chosen.astype(np.int8), prepend=0, append=0)
        return cls(edges[change > 0], edges[change < 0])

    @classmethod
    def join(cls, many: Iterable[Self]) -> Self:
        parts = [cls([], []), *many]
        starts = np.concatenate([part.starts for part in parts])
        return cls(starts, np.concatenate([part.ends for part in parts]))

    def depth(self, times: Floats) -> Ints:
        """Count the spans that cover each time."""
        return self.starts.searchsorted(times, "right") - self.ends.searchsorted(times, "right")

    def cover(self, times: Floats) -> Bools:
        return self.depth(times) > 0


class StepFunction:
    """A value that is `values[i]` from `edges[i]` to `edges[i + 1]`."""

    def __init__(self, edges: Floats, values: Ints) -> None:
        changes = np.append(True, values[1:] != values[:-1])
        self.edges: Floats = edges[np.append(changes, True)]
        self.values: Ints = values[changes]

    def at(self, times: Floats) -> Ints:
        return self.values[self.edges[1:-1].searchsorted(times, "right")]

    def seconds(self, starts: Floats, ends: Floats) -> dict[int, Floats]:
        """Say for how long, from each start to its end, it had each value."""
        return {
            int(value): area(self.edges, self.values == value, starts, ends)
            for value in np.unique(self.values)
        }


def area(edges: Floats, heights: Ints | Bools | Floats, starts: Floats, ends: Floats) -> Floats:
    """Integrate, from each start to its end, what is `heights[i]` from edge i to the next."""
    totals = np.append(0.0, np.cumsum(heights * np.diff(edges)))
    return np.asarray(np.interp(ends, edges, totals) - np.interp(starts, edges, totals))


def edges_of(*many: Spans) -> Floats:
    """List, in order, every time at which one of the spans starts or ends."""
    return np.unique(np.concatenate([side for s in many for side in (s.starts, s.ends)]))


def rows_by(keys: Ints) -> dict[int, Ints]:
    """Map each key to the positions at which it stands."""
    order = np.argsort(keys, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)
    return {int(keys[rows[0]]): rows for rows in groups if len(rows)}
