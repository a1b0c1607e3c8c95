"""What a queue really ran, from its store or its logs, as a trace."""

from collections.abc import Mapping
from contextlib import closing
from math import inf
from typing import Literal, NamedTuple

import numpy as np

from sooner.errors import InvalidInput
from sooner.insight.report.ledger import NOWHERE, Ledger
from sooner.insight.report.stored import read_store
from sooner.scheduling.auto.recipe import is_learned
from sooner.store import Store, open_store
from sooner.store.queries import history
from sooner.traces.trace import Recorder, Trace

MOST_ARGUMENTS = 256 << 20  # No more bytes of arguments than this are read from a store.

# Which jobs are read with their arguments. "all" is every job that the user gave no label, and
# "unhinted" is the jobs of tasks that never give a label or a size.
Auto = Literal["all", "unhinted"]


class Part(NamedTuple):
    """The time and the queues to take from a history."""

    since: float | None = None  # In seconds since the epoch.
    queues: tuple[str, ...] = ()  # If none is named, all are taken.


def read_history(url: str, part: Part, auto: Auto | None = None) -> Trace:
    with closing(open_store(url, create=False)) as store:
        try:
            ledger = read_store(store, since=part.since)
            return from_ledger(ledger, part, _arguments(store, ledger, part, auto) if auto else {})
        except InvalidInput as error:
            raise InvalidInput(f"cannot make a trace of {store.location}: {error}") from None


def _arguments(store: Store, ledger: Ledger, part: Part, auto: Auto) -> dict[int, str]:
    attempts, lines = ledger.attempts, ledger.lines
    if auto == "all":
        wanted = [not line.label or is_learned(line.label) for line in lines]
    else:
        sized = np.unique(attempts.line[~np.isnan(attempts.size)])
        hinted = {line.task for line in lines if line.label} | {lines[at].task for at in sized}
        wanted = [line.task not in hinted for line in lines]
    served = [not part.queues or line.queue in part.queues for line in lines]
    chosen = (np.array(wanted, bool) & np.array(served, bool))[attempts.line] & attempts.started
    with store.db.session() as session:
        return history.payloads(session, np.unique(attempts.job[chosen]).tolist(), MOST_ARGUMENTS)


def from_ledger(ledger: Ledger, part: Part, args: Mapping[int, str] = {}) -> Trace:
    """Turn a queue's history into a trace: each finished attempt is a job, arriving when ready."""
    attempts, lines, queues = ledger.attempts, ledger.lines, part.queues
    wanted = np.array([not queues or line.queue in queues for line in lines], bool)
    started = wanted[attempts.line] & attempts.started
    timed = started & (attempts.worker != NOWHERE) & (attempts.run >= 0)
    # Leave out attempts that were ready before `since`, or ended in a period since pruned. Only a
    # few of those survive, so they would stretch the trace and understate its load.
    early = timed & ((attempts.ready < (part.since or -inf)) | (attempts.end < ledger.horizon))
    ran = np.flatnonzero(timed & ~early)
    if not len(ran):
        where = f" on {', '.join(queues)}" if queues else ""
        when = " that arrived in that time" if part.since else ""
        why = f": {ledger.skipped:,} of its lines are no job events of Sooner or Shaken Fist"
        refusal = f"it tells of no finished run{where}{when}{why * bool(ledger.skipped)}"
        raise InvalidInput(" ".join([f"{refusal}.", *ledger.source_notes]))
    ran = ran[np.argsort(attempts.ready[ran], kind="stable")]
    keys = [f"{line.task}[{line.label}]" if line.label else line.task for line in lines]
    jobs = Recorder()
    columns = (attempts.ready, attempts.line, attempts.run, attempts.size, attempts.job)
    for ready, line, seconds, size, job in zip(*(each[ran].data for each in columns), strict=True):
        own = lines[line]
        key = own.task if job in args else keys[line]
        jobs.add(ready, key, seconds, size, own.priority, own.tenant, args.get(job, ""))
    if sum(map(len, args.values())) >= MOST_ARGUMENTS:
        jobs.notes.append(f"Only the arguments of the first {len(args):,} jobs were read.")
    used = {lines[line].queue for line in np.unique(attempts.line[ran])}
    jobs.notes += [f"No run was on {queue!r}." for queue in queues if queue not in used]
    if len(used) > 1:
        jobs.notes.append(f"The jobs of {len(used)} queues share the slots here.")
    left_out = {
        "Jobs left out, as they have not run yet": ledger.waiting,
        "Runs left out, as from before the history is whole": early.sum(),
        "Runs left out, as unfinished or with unknown times": started.sum() - timed.sum(),
        "Lines skipped, as they tell of no job": ledger.skipped,
    }
    jobs.notes += [f"{what}: {count:,}." for what, count in left_out.items() if count]
    jobs.notes += ledger.source_notes
    return jobs.trace()
