"""Piecing together a job that another queue runs, from what several processes saw of it.

Each sees a part of the job's life, and tells of it late and in any order.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from sooner.scheduling.kind import Kind
from sooner.store.records import Ending, Failure

MAX_ATTEMPTS = 100  # of one job; a task that polls by retrying has no end of them
UNSEEN = Failure("Unseen", "no end was recorded: it was purged, or its process died").to_json()
_SAME_TIME = 1e-5  # an engine may round the last digit


class Shift(NamedTuple):
    """One run of a worker. Its children can name it without knowing its row."""

    name: str
    since: int  # seconds since the epoch


class Run(Struct, frozen=True, gc=False):
    """One delivery of a message, as far as it was seen. `ready_at` tells the messages apart."""

    ready_at: float
    started_at: float | None = None
    finished_at: float | None = None
    worker: int | None = None
    ending: Ending | Literal["expired"] | None = None
    error: str | None = None

    def is_also(self, other: "Run") -> bool:
        """Two witnesses of one run differ a little on its start, but their times overlap."""
        if abs(self.ready_at - other.ready_at) > _SAME_TIME:
            return False
        if self.started_at is None or other.started_at is None:
            return True
        ends = (self.finished_at or self.started_at, other.finished_at or other.started_at)
        overlap = max(self.started_at, other.started_at) <= min(ends) + _SAME_TIME
        return overlap and self.worker == other.worker

    @property
    def progress(self) -> tuple[bool, bool, bool]:
        ended = self.ending is not None
        return ended and self.error != UNSEEN, self.started_at is not None, ended


class Sighting(Struct, gc=False):
    id: str
    kind: Kind
    sent_at: float
    run: Run
    shift: Shift | None = None
    size: float | None = None
    predicted: float | None = None  # set if the message was favoured, on this estimate
    payload: str = "{}"


def merged(runs: Sequence[Run], seen: Run) -> list[Run]:
    """Add what was seen to a job's runs. All but the last of those returned are over."""
    runs = list(runs)
    for at in reversed(range(len(runs))):
        if runs[at].is_also(seen):
            runs[at] = max(runs[at], seen, key=lambda run: run.progress)
            break
    else:
        runs.append(seen)
    runs.sort(key=lambda run: (round(run.ready_at, 4), run.started_at or math.inf))
    if runs[-1].ending == "interrupted":  # its message went back to the broker
        runs.append(Run(runs[-1].ready_at))
    earlier = [
        run if run.ending else replace(run, finished_at=run.started_at, ending="lost", error=UNSEEN)
        for run in runs[:-1]
        if run.started_at is not None
    ]
    return [*earlier[1 - MAX_ATTEMPTS :], runs[-1]]
