"""What goes into each parcel of jobs.

To put another feature under test, add a task to `tasks.py` and a function to WORKLOADS. A task that
names its `limits` is audited for them. Any other promise needs a function in `audit.CHECKS`.
"""

import random
from typing import Any

import sooner
from tests.chaos import tasks

PARCEL = 50  # jobs


class Parcel:
    """The same jobs each time that it is packed, so it is safe to send again."""

    def __init__(self, producer: str, seed: int, index: int) -> None:
        self.producer, self.index = producer, index
        self.rng = random.Random(f"{seed} {producer} {index}")
        self.jobs: list[sooner.Job[Any]] = []
        self.earlier: list[str] = []  # a job of the last parcel, unless the store has lost it

    def add(self, task: sooner.Task, times: int = 1, key: str = "", **options: Any) -> None:
        for _ in range(times):
            call = tasks.Call(task.name, self.index * PARCEL + len(self.jobs), key)
            id, priority = f"{self.producer}-{call.number}", self.rng.choice([-1, 0, 0, 0, 1])
            self.jobs.append(task.using(id=id, priority=priority, **options).enqueue(call))


def plain(parcel: Parcel) -> None:
    parcel.add(tasks.slow)
    parcel.add(tasks.flaky)
    parcel.add(tasks.waiting, 2)
    parcel.add(tasks.delayed, delay=tasks.DELAY)
    parcel.add(tasks.tiny, 3)


def limits(parcel: Parcel) -> None:
    parcel.add(tasks.limited, 2)
    parcel.add(tasks.exclusive)
    parcel.add(tasks.rated, 15 if parcel.index == 0 else int(parcel.index % 10 == 0))


def tenants(parcel: Parcel) -> None:
    tenant = f"tenant {parcel.rng.randrange(3)}"
    parcel.add(tasks.tenanted, 2, tenant=tenant)
    parcel.add(tasks.tiny, 2, tenant=tenant)
    parcel.add(tasks.costly, 15 if parcel.index == 1 else int(parcel.index % 10 == 5), key=tenant)


def locks(parcel: Parcel) -> None:
    parcel.add(tasks.locking, 2, key=str(parcel.rng.randrange(3)))


def folds(parcel: Parcel, times: int = 3) -> None:
    parcel.add(tasks.folded, times, key=f"{parcel.producer} {parcel.rng.randrange(3)}")


def graphs(parcel: Parcel) -> None:
    """A parent in the last parcel may be ending just as its child is added."""
    parcel.add(tasks.joined, after=[*parcel.rng.sample(parcel.jobs, 3), *parcel.earlier])
    parcel.add(tasks.joined, 2, after=parcel.jobs[-1:])


def failures(parcel: Parcel) -> None:
    """Four of the five ways to fail; a strike loses a worker. No job may depend on these."""
    parcel.add(tasks.raising)
    parcel.add(tasks.overrunning)
    parcel.add(tasks.raising, after=parcel.jobs[0], expires=0.001)
    parcel.add(tasks.crashing, int(parcel.index % 100 == 0))


def batches(parcel: Parcel) -> None:
    """No job may depend on the bad item."""
    if parcel.index % 3 == 2:
        for number in range(12):
            key = "bad" if number == parcel.index % 12 else ""
            parcel.add(tasks.batched, key=key, tenant=f"tenant {number % 3}")


def flows(parcel: Parcel) -> None:
    """Each key is the seed of a random program."""
    rng = parcel.rng
    parcel.add(tasks.flow, key=str(rng.getrandbits(32)))
    for _ in range(2):
        parcel.add(tasks.aflow, key=str(rng.getrandbits(32)), tenant=f"tenant {rng.randrange(3)}")


WORKLOADS = [plain, limits, tenants, locks, folds, graphs, failures, batches, flows]
