"""Limits, chains and folds, where two workers or several producers take turns at a lock."""

import time
from collections.abc import Callable

from benchmarks.harness import apps
from benchmarks.harness.bench import Bench, Figures
from benchmarks.harness.solo import Solo
from sooner import Job

CHAINS = 100
PRODUCERS = 8


def _drain(bench: Bench, jobs: int, fill: Callable[[Solo], None]) -> Figures:
    with Solo(bench, bench.sized(jobs)) as trial:
        fill(trial)
        yield "jobs/s", trial.run_all(workers=2)


def plain(bench: Bench) -> Figures:
    """Two workers drain plain jobs."""
    return _drain(bench, 40_000, Solo.fill)


def limited(bench: Bench) -> Figures:
    """Two workers drain jobs under a limit of 1,000 at once."""
    return _drain(bench, 8_000, lambda trial: trial.fill(apps.loosely_limited))


def chains(bench: Bench) -> Figures:
    """Two workers drain 100 independent chains."""

    def fill(trial: Solo) -> None:
        jobs: list[Job[None]] = []
        with trial.app.batch():
            for number in range(len(trial.stamps)):
                parent = jobs[-CHAINS] if number >= CHAINS else None
                jobs.append(apps.mark.using(after=parent).enqueue(number))

    return _drain(bench, 5_000, fill)


def folds(bench: Bench) -> Figures:
    """Eight producers enqueue single jobs over 100 coalescing keys."""
    each = bench.sized(400)
    with Solo(bench, PRODUCERS * each + 1) as trial:
        trial.work(workers=2)
        command = "-m benchmarks.harness.folding_producer"
        producers = [trial.spawn(f"{command} {n * each} {each}") for n in range(PRODUCERS)]
        trial.wait(lambda: len([*trial.folder.glob("ready-*")]) == PRODUCERS)
        began = time.monotonic()
        (trial.folder / "go").touch()
        if any(producer.wait() for producer in producers):
            raise trial.failure("a producer failed")
        yield "enqueues/s", PRODUCERS * each / (float(trial.stamps[:-1].max()) - began)


MEASURES = plain, limited, chains, folds
