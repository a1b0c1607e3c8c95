"""A trace: when each job arrived, what it was and how long it ran."""

import math
import unicodedata
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from sooner.core.kinds import Kind, size_bin
from sooner.errors import InvalidInput
from sooner.support.caching import cached_property

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]

MAX_JOBS = 20_000_000
_INSTANT = 1e-12  # Jobs that all come within this many seconds arrive at once.


@dataclass(frozen=True)
class Trace:
    """A workload as columns, with an entry for each job in order of arrival. Times are seconds."""

    arrivals: Floats  # The first is 0.
    durations: Floats
    sizes: Floats  # A job with no size hint has NaN.
    steps: Floats  # The run time of each of a job's steps, or 0 if the job has no steps.
    key_ids: Integers  # These are indexes into `keys`.
    priorities: Integers
    tenant_ids: Integers  # These are indexes into `tenants`.
    rows: Integers  # Each job's data row in its source, counted from 0.
    keys: list[str]
    tenants: list[str]  # Jobs that name no tenant have the tenant "".
    origin: float  # The time of the first arrival, on the source's own clock.
    notes: tuple[str, ...] = ()  # What the user should know of how the trace was read.
    # Each job's arguments as JSON, for size="auto" to learn from. A job with "" keeps its hints.
    args: Sequence[str] = ()

    def __len__(self) -> int:
        return len(self.arrivals)

    @property
    def span(self) -> float:
        return float(self.arrivals[-1])

    def load(self, slots: int) -> float | None:
        """Return total run time over available slot time, or None if all jobs arrive at once."""
        return float(self.durations.sum()) / (slots * self.span) if self.span >= _INSTANT else None

    @property
    def tick(self) -> float:
        """Guess the unit that arrival times were rounded to. Return 0 unless most are tied."""
        gaps = np.diff(self.arrivals)
        apart = gaps[gaps > 0]
        return float(apart.min()) if 0 < len(apart) < len(gaps) / 2 else 0.0

    def at_load(self, load: float, slots: int) -> "Trace":
        """Return the same jobs, with arrival times scaled to give `slots` a utilization `load`."""
        offered = self.load(slots)
        if not offered:
            raise InvalidInput("cannot set the load: the jobs all arrive at once, or take no time")
        return replace(self, arrivals=self.arrivals * (offered / load))

    def without_tenants(self) -> "Trace":
        if not any(self.tenants):
            return self
        return replace(self, tenant_ids=np.zeros_like(self.tenant_ids), tenants=[""])

    @cached_property
    def kinds(self) -> tuple[list[Kind], Integers]:
        """The distinct (key, priority, size class, tenant) `Kind`s, and each job's index there."""
        places: dict[tuple[int, int, int, int], int] = {}
        bins = map(size_bin, self.hints())
        jobs = zip(self.key_ids.data, self.priorities.data, bins, self.tenant_ids.data, strict=True)
        ids = np.fromiter((places.setdefault(job, len(places)) for job in jobs), np.int64)
        kinds = [
            Kind("default", lane, self.keys[key], "", bin, self.tenants[tenant])
            for key, lane, bin, tenant in places
        ]
        return kinds, ids

    def hints(self) -> Iterator[float | None]:
        return (None if math.isnan(size) else size for size in self.sizes.data)


class Recorder:
    """Gathers jobs in any order, in 64 bytes each, and makes a trace of them."""

    def __init__(self) -> None:
        self.notes: list[str] = []
        self._jobs = array("d")  # Each job has eight numbers, in the order of `Trace`'s columns.
        self._keys: dict[str, int] = {}
        self._tenants: dict[str, int] = {}
        self._args: dict[int, str] = {}
        self._row = 0

    def add(
        self,
        arrival: float,
        key: str,
        seconds: float,
        size: float | None = None,
        priority: int = 0,
        tenant: str = "",
        args: str = "",
        step: float = 0.0,
    ) -> None:
        if args:
            self._args[self._row] = args
        if args or size is None or size < 0:
            size = math.nan
        key_id, tenant_id = _number(key, self._keys), _number(tenant, self._tenants)
        self._jobs.fromlist([arrival, seconds, size, step, key_id, priority, tenant_id, self._row])
        self.skip()

    def skip(self) -> None:
        """Skip a data row that holds no job, so that later rows keep their numbers."""
        self._row += 1
        if self._row > MAX_JOBS:
            raise InvalidInput(f"a trace holds at most {MAX_JOBS:,} jobs; take a shorter period")

    def trace(self, offsets: Floats | float = 0.0) -> Trace:
        """Build a `Trace` of the recorded jobs, sorted by arrival time plus `offsets`."""
        if not self._jobs:
            raise InvalidInput(" ".join(["it holds no jobs.", *self.notes]))
        columns = np.frombuffer(self._jobs).reshape(-1, 8).T
        arrivals = columns[0] + offsets
        order, origin = np.argsort(arrivals, kind="stable"), float(arrivals.min())
        durations, sizes, steps = (column[order] for column in columns[1:4])
        key_ids, priorities, tenant_ids, rows = (c[order].astype(np.int64) for c in columns[4:])
        return Trace(
            *(arrivals[order] - origin, durations, sizes, steps),
            *(key_ids, priorities, tenant_ids, rows),
            keys=list(self._keys),
            tenants=list(self._tenants),
            origin=origin,
            notes=tuple(self.notes),
            args=[self._args.get(row, "") for row in rows.data] if self._args else (),
        )


def _number(name: str, numbers: dict[str, int]) -> int:
    """Return a name's id, or assign the next. Outer spaces and Unicode form are ignored."""
    return numbers.setdefault(unicodedata.normalize("NFC", name.strip()), len(numbers))
