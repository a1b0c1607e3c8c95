"""What a queue really ran, from its store or its logs, as a trace."""

from contextlib import closing
from math import inf
from typing import NamedTuple

import numpy as np

from sooner.errors import InvalidInput
from sooner.store import open_store
from sooner.traces.trace import Recorder, Trace
from sooner.waits.ledger import NOWHERE, Ledger
from sooner.waits.stored import read_store


class Part(NamedTuple):
    """The time and the queues to take from a history."""

    since: float | None = None  # epoch seconds
    queues: tuple[str, ...] = ()  # all, if none is named


def read_history(url: str, part: Part) -> Trace:
    with closing(open_store(url, create=False)) as store:
        try:
            return from_ledger(read_store(store, since=part.since), part)
        except InvalidInput as error:
            raise InvalidInput(f"cannot make a trace of {store.location}: {error}") from None


def from_ledger(ledger: Ledger, part: Part) -> Trace:
    """Each finished attempt is a job, since each took a slot. It arrives when it became ready."""
    attempts, lines, queues = ledger.attempts, ledger.lines, part.queues
    wanted = np.array([not queues or line.queue in queues for line in lines], bool)
    started = wanted[attempts.line] & attempts.started
    timed = started & (attempts.worker != NOWHERE) & (attempts.run >= 0)
    # Few runs survive from before the window or the pruning horizon: they would understate load.
    early = timed & ((attempts.ready < (part.since or -inf)) | (attempts.end < ledger.horizon))
    ran = np.flatnonzero(timed & ~early)
    if not len(ran):
        where = f" on {', '.join(queues)}" if queues else ""
        when = " that arrived in that time" if part.since else ""
        why = f": {ledger.skipped:,} of its lines are no job events of Sooner or Shaken Fist"
        raise InvalidInput(f"it tells of no finished run{where}{when}{why * bool(ledger.skipped)}")
    ran = ran[np.argsort(attempts.ready[ran], kind="stable")]
    keys = [f"{line.task}[{line.label}]" if line.label else line.task for line in lines]
    jobs = Recorder()
    columns = (attempts.ready, attempts.line, attempts.run, attempts.size)
    for ready, line, seconds, size in zip(*(each[ran].data for each in columns), strict=True):
        jobs.add(ready, keys[line], seconds, size, lines[line].priority)
    used = {lines[line].queue for line in np.unique(attempts.line[ran])}
    jobs.notes += [f"No run was on {queue!r}." for queue in queues if queue not in used]
    if len(used) > 1:
        jobs.notes.append(f"The jobs of {len(used)} queues share the slots here.")
    if ledger.waiting:
        jobs.notes.append(f"Jobs left out, as they have not run yet: {ledger.waiting:,}.")
    if early.any():
        jobs.notes.append(f"Runs left out, as from before the history is whole: {early.sum():,}.")
    if untimed := started.sum() - timed.sum():
        jobs.notes.append(f"Runs left out, as unfinished or with unknown times: {untimed:,}.")
    if ledger.skipped:
        jobs.notes.append(f"Lines skipped, as they tell of no job: {ledger.skipped:,}.")
    return jobs.trace()
