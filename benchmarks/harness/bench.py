"""What a measure is: a function of a `Bench` that yields named figures."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.harness.trial import Servers
from sooner.traces.files import read_trace
from sooner.traces.formats.layout import Layout
from sooner.traces.shop import shop
from sooner.traces.trace import Trace

ENGINES = ("sqlite", "postgres")


@dataclass(frozen=True)
class Bench:
    servers: Servers
    engine: str
    size: float
    trace_files: Sequence[Path]
    label_column: str | None
    peers: Sequence[str]  # the names of the contenders that may be installed and run

    def sized(self, count: int) -> int:
        return max(2, round(count * self.size))

    def sizes(self, *counts: int) -> list[int]:
        return sorted(set(map(self.sized, counts)))

    def shop(self, seconds: float = 300) -> Trace:
        return shop(max(1.0, seconds * self.size))

    def traces(self) -> dict[str, Trace]:
        layout = Layout(key_column=(self.label_column,) if self.label_column else ())
        return {path.name.split(".")[0]: read_trace(path, layout) for path in self.trace_files}


Figures = Iterator[tuple[str, float]]  # what was measured, with its unit, and the value
Measure = Callable[[Bench], Figures]


def on(*engines: str) -> Callable[[Measure], Measure]:
    """Run a measure on these stores or brokers, in place of SQLite and PostgreSQL."""

    def restrict(measure: Measure) -> Measure:
        measure.engines = engines
        return measure

    return restrict


storeless = on("")


def timed(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def median_and_p99(what: str, seconds: Sequence[float]) -> Figures:
    median, tail = 1000 * np.quantile(seconds, [0.5, 0.99])
    yield f"{what}, median ms", median
    yield f"{what}, p99 ms", tail
