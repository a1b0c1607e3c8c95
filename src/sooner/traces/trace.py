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
_INSTANT = 1e-12  # seconds


@dataclass(frozen=True)
class Trace:
    """Columns with one entry a job, in order of arrival. Times are seconds."""

    arrivals: Floats  # from 0
    durations: Floats
    key_ids: Integers  # places in `keys`
    sizes: Floats  # NaN where a job has no size hint
    steps: Floats  # the run time between a job's checkpoints; 0 if it has none
    priorities: Integers
    tenant_ids: Integers  # places in `tenants`
    rows: Integers  # each job's 0-based data row in its source
    keys: list[str]
    tenants: list[str]  # "" for the jobs that name none
    origin: float  # the first arrival, on the source's own clock
    notes: tuple[str, ...] = ()  # what the user should know of how it was read
    # To be run under size="auto": each job's arguments as JSON, or "" to leave its hints alone.
    args: Sequence[str] = ()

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

    def without_tenants(self) -> "Trace":
        if not any(self.tenants):
            return self
        return replace(self, tenant_ids=np.zeros_like(self.tenant_ids), tenants=[""])

    @cached_property
    def kinds(self) -> tuple[list[Kind], Integers]:
        """The kinds, in which a key stands for a task, and each job's place among them."""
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


class Names:
    """A column of names that repeat, each kept once."""

    def __init__(self) -> None:
        self._places = array("q")
        self._names: dict[str, int] = {}

    def append(self, name: str) -> None:
        self._places.append(self._names.setdefault(name, len(self._names)))

    def merged(self) -> tuple[list[str], Integers]:
        """The names, and each row's place among them. Spellings that look alike are one name."""
        ids: dict[str, int] = {}
        spellings = (unicodedata.normalize("NFC", name.strip()) for name in self._names)
        merged = np.array([ids.setdefault(name, len(ids)) for name in spellings])
        return list(ids), merged[np.asarray(self._places)]


class Recorder:
    """Gathers jobs in any order, in a few dozen bytes each, and makes a trace of them."""

    def __init__(self) -> None:
        self.arrivals = array("d")
        self.notes: list[str] = []
        self._durations, self._sizes, self._steps = array("d"), array("d"), array("d")
        self._priorities, self._rows = array("q"), array("q")
        self._keys, self._tenants = Names(), Names()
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
            self._args[len(self.arrivals)], size = args, None
        self.arrivals.append(arrival)
        self._durations.append(seconds)
        self._steps.append(step)
        self._keys.append(key)
        self._tenants.append(tenant)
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
        (keys, key_ids), (tenants, tenant_ids) = self._keys.merged(), self._tenants.merged()
        order = np.argsort(self.arrivals, kind="stable")
        origin = self.arrivals[order[0]]
        return Trace(
            arrivals=np.asarray(self.arrivals)[order] - origin,
            durations=np.asarray(self._durations)[order],
            key_ids=key_ids[order],
            sizes=np.asarray(self._sizes)[order],
            steps=np.asarray(self._steps)[order],
            priorities=np.asarray(self._priorities)[order],
            tenant_ids=tenant_ids[order],
            rows=np.asarray(self._rows)[order],
            keys=keys,
            tenants=tenants,
            origin=origin,
            notes=tuple(self.notes),
            args=[self._args.get(at, "") for at in order.data] if self._args else (),
        )
