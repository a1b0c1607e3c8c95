"""A producer that can be killed at any moment. Its successor repeats the parcel that was in hand.

python -m tests.chaos.producer NAME SEED, in the run's folder.
"""

import os
import sys
import time
from pathlib import Path

import msgspec
from msgspec import Struct

import sooner
from tests.chaos import tasks
from tests.chaos.clock import true_time
from tests.chaos.workloads import PARCEL, WORKLOADS, Parcel, folds


class Acknowledgement(Struct, array_like=True):
    sent_at: float
    returned_at: float
    ids: list[str]


def acknowledged(folder: Path, name: str) -> list[Acknowledgement]:
    """Return each parcel whose enqueue has returned."""
    path = folder / f"{name}.acknowledged"
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    return [msgspec.json.decode(line, type=Acknowledgement) for line in lines]


def send(parcel: Parcel) -> list[str]:
    with tasks.app.batch():
        for workload in WORKLOADS:
            workload(parcel)
    folds(parcel, 1)
    # These have no id of ours, so a repeat of the parcel adds others.
    numbers = range(parcel.index * PARCEL + len(parcel.jobs), (parcel.index + 1) * PARCEL)
    rest = tasks.tiny.enqueue_many([(tasks.Call("tiny", number),) for number in numbers])
    return [job.id for job in parcel.jobs + rest]


def main(name: str, seed: int) -> None:
    with Path(f"{name}.acknowledged").open("a+b", buffering=0) as log:
        log.seek(0)
        log.truncate(log.read().rfind(b"\n") + 1)  # a kill can tear a line
        index, parent, forgotten = len(acknowledged(Path(), name)), os.getppid(), -1
        while os.getppid() == parent:
            if index >= int(Path("allowance").read_text()):
                time.sleep(0.02)
                continue
            parcel, sent_at = Parcel(name, seed, index), true_time()
            earlier = f"{name}-{(index - 1) * PARCEL + parcel.rng.randrange(10)}"
            parcel.earlier = [earlier] if index and forgotten != index else []
            try:
                ids = send(parcel)
            except sooner.StoreUnavailable:
                time.sleep(0.05)
            except sooner.JobNotFound:  # the audit says whether a restore can explain that
                forgotten = index
            else:
                log.write(msgspec.json.encode(Acknowledgement(sent_at, true_time(), ids)) + b"\n")
                index += 1


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
