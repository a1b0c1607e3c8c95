"""Setting aside the jobs that no worker's code can run, and expiring them in the end.

A worker that does not understand a job's arguments refuses the job. Its code's fingerprint is then
added to the job's `refused_by`. The job stays ready, but workers with that code pass it over.
"""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from sooner.core.attempts import Failure, Outcome
from sooner.core.kinds import Kind
from sooner.core.records import NO_CODE, WorkerSpec
from sooner.store.engines.database import Database, Session
from sooner.store.jobs import dependencies, kinds
from sooner.store.jobs.lines import lines_of
from sooner.store.jobs.locking import BATCH, LockedJob
from sooner.store.sharing import shares
from sooner.support.text import duration

MAX_GAP = 600.0  # if two checks are more seconds apart, no worker was up in between

_REFUSED = f"""
    SELECT seq, code, {kinds.COLUMNS}
    FROM (SELECT id AS holder, code FROM sooner.worker_session) AS version
    JOIN sooner.job ON worker = holder WHERE seq {{in :seqs BIGINT}}
"""
_MOVE = """
    UPDATE sooner.job SET kind = new.kind, refused_by = new.refused_by
    FROM {rows seq BIGINT, kind BIGINT, refused_by TEXT} AS new WHERE job.seq {is new.seq}
"""
_TAKE_CLOCKS = "DELETE FROM sooner.unserved RETURNING queue, task, oldest, seconds, seen_at"
_SAVE_CLOCKS = """
    INSERT INTO sooner.unserved (queue, task, oldest, seconds, seen_at)
    SELECT * FROM {rows queue TEXT, task TEXT, oldest FLOAT, seconds FLOAT, seen_at FLOAT} AS clock
"""
_OVERDUE = """
    SELECT seq, error FROM sooner.job
    WHERE state = 'ready' AND tenant = :tenant AND kind = :kind AND ready_at <= :cutoff
        AND external IS NULL
    ORDER BY ready_at, seq LIMIT :batch
"""

_warned: set[tuple[str, str]] = set()  # the codes and tasks whose refusals the log has named


class Clock(NamedTuple):
    """How long the oldest job of a task in a queue has gone with no worker that can run it."""

    oldest: float  # when that job became ready
    seconds: float
    seen_at: float

    def advanced(self, oldest: float, now: float, *, running: bool) -> "Clock":
        """Return this count of waited seconds, plus the time since the last check if `running`.

        `oldest` is when the oldest job became ready. If that moves a minute on, subtract a minute.
        """
        gap = now - self.seen_at
        seconds = self.seconds + (gap if running and 0 < gap <= MAX_GAP else 0)
        seconds = max(0.0, seconds - (oldest - self.oldest)) if oldest >= self.oldest else 0.0
        return Clock(oldest, seconds, now)


def set_aside(session: Session, refusals: Sequence[Outcome]) -> None:
    """Mark each job with the code version that could not decode it, so that version skips it."""
    errors, moved = {outcome.seq: outcome.error for outcome in refusals}, []
    for seq, code, *names in session.query(_REFUSED, seqs=list(errors)):
        kind, code = Kind._make(names), code or NO_CODE
        kind = kind._replace(refused_by=" ".join(sorted({*kind.refused_by.split(), code})))
        moved.append((seq, kinds.kind_id(kind), kind.refused_by))
        if (code, kind.task) not in _warned:
            _warned.add((code, kind.task))
            logging.getLogger("sooner").warning(
                "a job of %s waits for a worker with other code or keys, as will any like it: %s",
                kind.task,
                refusal(errors[seq]),
            )
    if moved:
        session.query(_MOVE, rows=moved)


def expire(
    db: Database, workers: Sequence[WorkerSpec], paused: Collection[tuple[str, str]], limit: float
) -> Iterator[None]:
    """Expire jobs that no worker's code could run for `limit` seconds. Yield between batches.

    Time counts only while their queue is unpaused and has a Python worker: an outage expires none.
    """
    with db.session() as session:
        lines: defaultdict[tuple[str, str], dict[Kind, float]] = defaultdict(dict)
        stranded = set()
        for kind, oldest in _heads(session, workers).items():
            served = any(worker.serves(kind) for worker in workers)
            if kind.refused_by or not served:  # keep a rejected job's timer while new code tries it
                lines[kind.queue, kind.task][kind] = oldest
            staffed = any(w.code and w.takes_queue(kind.queue) for w in workers)
            names = {("queue", kind.queue), ("task", kind.task), ("tenant", kind.tenant)}
            if staffed and not served and names.isdisjoint(paused):
                stranded.add(kind)
        if not lines and not session.query("SELECT 1 FROM sooner.unserved LIMIT 1"):
            return
        with session.transaction("unserved"):
            now = session.now()
            before = {row[:2]: Clock(*row[2:]) for row in session.query(_TAKE_CLOCKS)}
            clocks = {}
            for key, heads in lines.items():
                oldest = min(heads.values())
                clock = before.get(key) or Clock(oldest, 0.0, now)
                clocks[key] = clock.advanced(oldest, now, running=not stranded.isdisjoint(heads))
            if clocks:
                session.query(_SAVE_CLOCKS, rows=[key + clock for key, clock in clocks.items()])
    for kind in stranded:
        clock = clocks[kind.queue, kind.task]
        while clock.seconds >= limit and _end_some(db, kind, clock, limit):
            yield


def _heads(session: Session, workers: Sequence[WorkerSpec]) -> dict[Kind, float]:
    """Return the oldest `ready_at` of each group of ready jobs (same queue, task, and so on).

    Leave out jobs that have a tenant, of which there may be many, if workers can run them all.
    """
    for group in shares.open_groups(session):
        if group.refused_by or not any(worker.serves(group) for worker in workers):
            return kinds.heads(session)
    return {kind: head.ready_at for kind, head in lines_of(session, [""]).items()}


def _end_some(db: Database, kind: Kind, clock: Clock, limit: float) -> int:
    def error(job: LockedJob) -> str | None:
        cause = f"no worker of queue {kind.queue!r} knew the task {kind.task}"
        if kind.refused_by:
            why = refusal(errors[job.seq])
            cause = "no worker understood the call" + (f" ({why})" if why else "")
        message = f"for {duration(limit)}, {cause}. Deploy code that takes it, and retry the job."
        return Failure("Unserved", message).to_json() if job.state == "ready" else None

    line = {"tenant": kind.tenant, "kind": kinds.kind_id(kind)}
    cutoff = clock.oldest + clock.seconds - limit
    with db.session() as session:
        errors = session.mapping(_OVERDUE, **line, cutoff=cutoff, batch=BATCH)
        return dependencies.end_waiting(session, errors, "expired", error)


def refusal(error: str | None) -> str | None:
    """Return why a worker could not decode a job's arguments, or None for any other error."""
    failure = Failure.from_json(error)
    return failure.message if failure and failure.type in ("NotUnderstood", "MissingKey") else None


def lacks_key(error: str | None) -> bool:
    return bool((failure := Failure.from_json(error)) and failure.type == "MissingKey")
