"""A producer that can be killed at any moment. Its successor repeats the parcel that was in hand.

python -m benchmarks.chaos.producer NAME SEED, in the run's folder.
"""

import os
import random
import sys
import time
from itertools import count
from pathlib import Path
from typing import Any

import sooner
from benchmarks.chaos import tasks

PARCEL = 50  # jobs


def acknowledged(folder: Path, name: str) -> list[list[str]]:
    """Return the ids in each parcel whose enqueue has returned."""
    path = folder / f"{name}.acknowledged"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [line.split() for line in lines]


def send(name: str, seed: int, parcel: int) -> list[sooner.Job[Any]]:
    rng = random.Random(f"{seed} {name} {parcel}")
    numbers = count(parcel * PARCEL)
    jobs: list[sooner.Job[Any]] = []

    def add(task: sooner.Task[[int], Any], times: int = 1, **options: Any) -> None:
        for _ in range(times):
            number = next(numbers)
            priority = rng.choice([-1, 0, 0, 0, 1])
            jobs.append(
                task.using(id=f"{name}-{number}", priority=priority, **options).enqueue(number)
            )

    with tasks.app.batch():
        add(tasks.slow)
        add(tasks.flaky)
        add(tasks.waiting, 2)
        add(tasks.delayed, delay=tasks.DELAY)
        add(tasks.limited, 2)
        add(tasks.rated, 20 if parcel == 0 else int(parcel % 10 == 0))
        add(tasks.folded, 3, coalesce=f"{name} {rng.randrange(3)}")
        add(tasks.tiny, 3)
        # A parent in the last parcel may be ending just as its child is added.
        earlier = [f"{name}-{(parcel - 1) * PARCEL + rng.randrange(10)}"] if parcel else []
        add(tasks.joined, after=[*rng.sample(jobs, 3), *earlier])
        add(tasks.joined, 2, after=jobs[-1:])
    add(tasks.folded, coalesce=f"{name} {rng.randrange(3)}")
    # These have no id of ours, so a repeat of the parcel adds others.
    return jobs + tasks.tiny.enqueue_many([(next(numbers),) for _ in range(PARCEL - len(jobs))])


def main(name: str, seed: int) -> None:
    path, done = Path(f"{name}.acknowledged"), acknowledged(Path(), name)
    with path.open("a", buffering=1) as log:
        log.truncate(sum(len(" ".join(ids)) + 1 for ids in done))  # a kill can tear a line
        parcel, parent = len(done), os.getppid()
        while os.getppid() == parent:
            if parcel >= int(Path("allowance").read_text()):
                time.sleep(0.02)
                continue
            try:
                jobs = send(name, seed, parcel)
            except sooner.StoreUnavailable:
                time.sleep(0.05)
            else:
                log.write(" ".join(job.id for job in jobs) + "\n")
                parcel += 1


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
