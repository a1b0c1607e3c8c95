"""Sets of time spans, as arrays: how many cover an instant, and for how long in all."""

from collections.abc import Iterable
from functools import cached_property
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

    def elapsed(self, times: Floats) -> Floats:
        """Add up the length of every span before each time."""
        return np.asarray(np.interp(times, *self._totals))

    @cached_property
    def _totals(self) -> tuple[Floats, Floats]:
        edges = edges_of(self) if len(self.starts) else np.zeros(1)
        return edges, np.append(0.0, np.cumsum(self.depth(edges[:-1]) * np.diff(edges)))


def edges_of(*many: Spans) -> Floats:
    """List, in order, every time at which one of the spans starts or ends."""
    return np.unique(np.concatenate([side for s in many for side in (s.starts, s.ends)]))
