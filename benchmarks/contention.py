"""Limits, chains and folds with two workers, beside another installation of Sooner.

    python -m benchmarks.contention --against /path/to/another/venv/bin/python

The two take turns, and each figure is the median of its rounds.
"""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import apsw
import numpy as np
import psycopg

from benchmarks.harness.console import describe_machine, figure, parser_for, print_table
from benchmarks.harness.trial import Servers, Trial

APP = "benchmarks.harness.contended"
PRODUCERS = 8

Start = Callable[[int], Trial]  # for so many jobs, before `--size`


def _call(trial: Trial, arguments: str) -> None:
    if trial.spawn(f"-m {APP} {arguments}").wait():
        raise trial.failure(f"{arguments} failed")


def _work(trial: Trial, workers: int) -> None:
    for _ in range(workers):
        trial.start_worker(f"-m sooner worker {APP}:app")
    trial.wait(lambda: (trial.folder / "log").read_text().count("slot(s)") >= workers, 0.02)


def _drain(start: Start, shape: str, jobs: int, workers: int = 2) -> float:
    with start(jobs) as trial:
        _call(trial, f"fill {shape} {len(trial.stamps)}")
        _work(trial, workers)
        on_sqlite = trial.engine == "sqlite"
        store = apsw.Connection(trial.url) if on_sqlite else psycopg.connect(trial.url)
        trial.callback(store.close)
        sql = f"SELECT 1 FROM {'' if on_sqlite else 'sooner.'}job WHERE state = 'running' LIMIT 1"
        _call(trial, "resume")
        return trial.drain(lambda: len(store.execute(sql).fetchall()))


def plain(start: Start) -> float:
    """No-op jobs a second."""
    return _drain(start, "plain", 40_000)


def alone(start: Start) -> float:
    """No-op jobs a second, on one worker."""
    return _drain(start, "plain", 60_000, workers=1)


def limited(start: Start) -> float:
    """Jobs a second, under a limit of 1,000 at once."""
    return _drain(start, "limited", 8_000)


def chains(start: Start) -> float:
    """Jobs a second, in 100 independent chains."""
    return _drain(start, "chains", 5_000)


def folds(start: Start) -> float:
    """Single enqueues a second, from 8 producers over 100 coalescing keys."""
    with start(3_201) as trial:
        _work(trial, 2)
        each = (len(trial.stamps) - 1) // PRODUCERS
        producers = [trial.spawn(f"-m {APP} fold {n * each} {each}") for n in range(PRODUCERS)]
        trial.wait(lambda: len([*trial.folder.glob("ready-*")]) == PRODUCERS)
        began = time.monotonic()
        (trial.folder / "go").touch()
        if any(producer.wait() for producer in producers):
            raise trial.failure("a producer failed")
        return PRODUCERS * each / (float(trial.stamps[:-1].max()) - began)


def pick_up(start: Start) -> float:
    """Milliseconds from enqueue to start, on one idle worker."""
    with start(100) as trial:
        _work(trial, 1)
        _call(trial, f"pick-up {len(trial.stamps)}")
        return 1000 * float(np.median(trial.stamps))


def _trial(servers: Servers, engine: str, python: Path, size: float, jobs: int) -> Trial:
    return Trial(servers, engine, round(jobs * size), python)


def main() -> None:
    measures = {each.__name__: each for each in (plain, alone, limited, chains, folds, pick_up)}
    parser = parser_for(__doc__, measures)
    parser.add_argument("--against", type=Path, help="the Python of the other installation")
    parser.add_argument("--store", choices=("sqlite", "postgres"), default="postgres")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    describe_machine([options.store])
    pythons, rows = [Path(sys.executable), *filter(None, [options.against])], []
    with Servers() as servers:
        starts = [partial(_trial, servers, options.store, each, options.size) for each in pythons]
        for name in options.measures:
            rounds = [[measures[name](start) for start in starts] for _ in range(options.rounds)]
            columns = list(zip(*rounds, strict=True))
            medians = list(map(statistics.median, columns))
            cells = [
                f"{figure(median)} ({figure(min(each))} to {figure(max(each))})"
                for median, each in zip(medians, columns, strict=True)
            ]
            rows.append((name, *cells, *(f"{medians[0] / other:.2f}x" for other in medians[1:])))
    print_table(("Measure", "This", "The other", "Ratio")[: len(rows[0])], rows)


if __name__ == "__main__":
    main()
