"""Array tools for time: spans that may overlap, and values that change in steps."""

from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]
Columns = dict[str, Floats]


class Spans:
    """Half-open spans of time that may overlap. Which end belongs to which start is not kept."""

    def __init__(self, starts: ArrayLike, ends: ArrayLike) -> None:
        self.starts: Floats = np.sort(np.asarray(starts, float))
        self.ends: Floats = np.sort(np.asarray(ends, float))

    @classmethod
    def where(cls, edges: Floats, chosen: Bools) -> Self:
        """Make spans that cover the time from `edges[i]` to `edges[i + 1]` for each chosen i."""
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
    """A value that is `values[i]` from `edges[i]` to `edges[i + 1]`. Equal neighbours merge."""

    def __init__(self, edges: Floats, values: Ints) -> None:
        changes = np.append(True, values[1:] != values[:-1])
        self.edges: Floats = edges[np.append(changes, True)]
        self.values: Ints = values[changes]

    def at(self, times: Floats) -> Ints:
        return self.values[self.edges[1:-1].searchsorted(times, "right")]

    def seconds_at(self, value: int, starts: Floats, ends: Floats) -> Floats:
        """Say for how long the function had this value, between each start and its end."""
        return area(self.edges, self.values == value, starts, ends)


def area(edges: Floats, heights: Ints | Bools | Floats, starts: Floats, ends: Floats) -> Floats:
    """Integrate, from each start to its end, a curve that is `heights[i]` after `edges[i]`."""
    totals = np.append(0.0, np.cumsum(heights * np.diff(edges)))
    return np.asarray(np.interp(ends, edges, totals) - np.interp(starts, edges, totals))


def edges_of(*many: Spans) -> Floats:
    """List, in order, every time at which one of the spans starts or ends."""
    return np.unique(np.concatenate([side for s in many for side in (s.starts, s.ends)]))


def rows_by(keys: Ints) -> dict[int, Ints]:
    """Map each key to its positions in the array. For [7, 5, 7], that is {5: [1], 7: [0, 2]}."""
    order = np.argsort(keys, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)
    return {int(keys[rows[0]]): rows for rows in groups if len(rows)}


def ranks(keys: Sequence[Any]) -> tuple[list[Any], Ints]:
    """Return the distinct keys in order, and the position of each given key among those."""
    ordered = sorted(set(keys))
    position = {key: index for index, key in enumerate(ordered)}
    return ordered, np.array([position[key] for key in keys])


def columns(rows: ArrayLike, names: Sequence[str]) -> Columns:
    """Turn rows of numbers into an array for each name. None becomes NaN."""
    return dict(zip(names, np.asarray(rows, float).reshape(-1, len(names)).T, strict=True))
