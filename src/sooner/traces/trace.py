"""A trace: when each job arrived, what it was and how long it ran."""

import math
import unicodedata
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from sooner.errors import InvalidInput
from sooner.scheduling.kind import Kind, size_bin

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]

MAX_JOBS = 20_000_000
_INSTANT = 1e-12  # seconds


@dataclass(frozen=True)
class Trace:
    """Columns with one entry a job, in order of arrival. Times are seconds."""

    arrivals: Floats  # from 0
    durations: Floats
    key_ids: Integers  # places in `keys`
    sizes: Floats  # NaN where a job has no size hint
    priorities: Integers
    rows: Integers  # each job's 0-based data row in its source
    keys: list[str]
    origin: float  # the first arrival, on the source's own clock
    notes: tuple[str, ...] = ()  # what the user should know of how it was read

    def __len__(self) -> int:
        return len(self.arrivals)

    @property
    def span(self) -> float:
        return float(self.arrivals[-1])

    def load(self, slots: int) -> float | None:
        """Work offered over the slots' time, or None if all jobs arrive at once."""
        return float(self.durations.sum()) / (slots * self.span) if self.span >= _INSTANT else None

    @property
    def tick(self) -> float:
        """The least gap between arrivals if most are equal, as rounded times are; else 0."""
        gaps = np.diff(self.arrivals)
        steps = gaps[gaps > 0]
        return float(steps.min()) if 0 < len(steps) < len(gaps) / 2 else 0.0

    def at_load(self, load: float, slots: int) -> "Trace":
        """The same jobs, with their arrivals stretched to offer `load` to `slots` slots."""
        offered = self.load(slots)
        if not offered:
            raise InvalidInput("cannot set the load: the jobs all arrive at once, or take no time")
        return replace(self, arrivals=self.arrivals * (offered / load))

    @cached_property
    def kinds(self) -> tuple[list[Kind], Integers]:
        """The kinds, in which a key stands for a task, and each job's place among them."""
        places: dict[tuple[int, int, int], int] = {}
        bins = map(size_bin, self.hints())
        jobs = zip(self.key_ids.data, self.priorities.data, bins, strict=True)
        ids = np.fromiter((places.setdefault(job, len(places)) for job in jobs), np.int64)
        return [Kind("default", lane, self.keys[key], "", bin) for key, lane, bin in places], ids

    def hints(self) -> Iterator[float | None]:
        return (None if math.isnan(size) else size for size in self.sizes.data)


class Recorder:
    """Gathers jobs in any order, in a few dozen bytes each, and makes a trace of them."""

    def __init__(self) -> None:
        self.arrivals = array("d")
        self.notes: list[str] = []
        self._durations, self._sizes = array("d"), array("d")
        self._key_ids, self._priorities, self._rows = array("q"), array("q"), array("q")
        self._keys: dict[str, int] = {}
        self._row = 0

    def add(
        self, arrival: float, key: str, seconds: float, size: float | None = None, priority: int = 0
    ) -> None:
        self.arrivals.append(arrival)
        self._durations.append(seconds)
        self._key_ids.append(self._keys.setdefault(key, len(self._keys)))
        self._sizes.append(math.nan if size is None or size < 0 else size)
        self._priorities.append(priority)
        self._rows.append(self._row)
        self.skip()

    def skip(self) -> None:
        """Pass a data row that holds no job, so that later rows keep their numbers."""
        self._row += 1
        if self._row > MAX_JOBS:
            raise InvalidInput(f"a trace holds at most {MAX_JOBS:,} jobs; take a shorter period")

    def trace(self) -> Trace:
        if not self.arrivals:
            raise InvalidInput(" ".join(["it holds no jobs.", *self.notes]))
        ids: dict[str, int] = {}  # spellings of a key that look alike are one key
        merged = [
            ids.setdefault(unicodedata.normalize("NFC", key.strip()), len(ids))
            for key in self._keys
        ]
        order = np.argsort(self.arrivals, kind="stable")
        origin = self.arrivals[order[0]]
        return Trace(
            arrivals=np.asarray(self.arrivals)[order] - origin,
            durations=np.asarray(self._durations)[order],
            key_ids=np.array(merged)[np.asarray(self._key_ids)[order]],
            sizes=np.asarray(self._sizes)[order],
            priorities=np.asarray(self._priorities)[order],
            rows=np.asarray(self._rows)[order],
            keys=list(ids),
            origin=origin,
            notes=tuple(self.notes),
        )
