"""Why one job waits, or waited."""

from typing import TYPE_CHECKING

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from sooner.errors import JobNotFound
from sooner.store import standing
from sooner.store.database import Session
from sooner.store.records import AttemptRecord, Failure, State
from sooner.store.standing import Standing
from sooner.text import duration
from sooner.waits.attribution import Attribution, Occupant
from sooner.waits.causes import Cause
from sooner.waits.jobs import by_cause
from sooner.waits.ledger import HoldKey, Line, Worker
from sooner.waits.outlook import Ahead, outlook, predictor
from sooner.waits.spans import Ints
from sooner.waits.stored import read_around

if TYPE_CHECKING:
    from sooner.store import Store


class Step(Struct):
    """A wait, and the attempt that ended it if one has."""

    since: float
    wait: float
    causes: dict[str, float]
    started_at: float | None
    run: float | None  # so far, if it is running
    ending: str | None
    error: str | None


class Explanation(Struct, kw_only=True):
    id: str
    task: str
    queue: str
    priority: int
    state: State
    at: float  # when this was true, on the store's clock
    summary: str
    cause: str | None = None  # why it is waiting now
    wait: float
    causes: dict[str, float]  # these add up to `wait`
    behind: list[Occupant]  # what ran while it was queued
    timeline: list[Step]
    predicted: float | None
    run: float | None  # of its last attempt, once that is over
    ahead: list[Ahead] = []
    estimated_start: float | None = None
    waiting_for: dict[str, State] = {}  # the first few jobs that block it
    folds: int  # how many other jobs this run stands for
    folded_into: str | None = None  # if set, the times are those of that job

    def __str__(self) -> str:
        from sooner.waits.terminal import explanation_text

        return explanation_text(self)


def why(store: "Store", job_id: str) -> Explanation:
    """Explain a job's wait: its causes so far and, if it still waits, when it should start."""
    with store.db.session() as session:
        job = standing.find(session, job_id)
    if job.folded_into is not None and job.state != "cancelled":
        survivor = why(store, job.folded_into)
        summary = f"It was folded into job {survivor.id}, which stands for it. {survivor.summary}"
        return replace(
            survivor, id=job.id, state=job.state, summary=summary, folded_into=survivor.id
        )

    kinds = {record.id: record for record in store.kinds.read()} if not job.finished_at else {}
    with store.db.session() as session:
        attribution = Attribution(read_around(session, job.seq))
        ledger = attribution.ledger
        rows = np.flatnonzero(ledger.attempts.job == job.seq)
        if not len(rows):
            raise JobNotFound(f"job {job_id!r} has just been pruned")
        job = standing.find(session, job_id)  # it may have moved on meanwhile
        timeline = _timeline(attribution, rows, job, standing.earlier_attempts(session, job))
        found = Explanation(
            id=job.id,
            task=job.task,
            queue=job.queue,
            priority=job.priority,
            state=job.state,
            at=ledger.until,
            summary="",
            wait=round(sum(step.wait for step in timeline), 6),
            causes=by_cause(attribution.parts[:, rows].sum(axis=1)),
            behind=attribution.occupants(rows)[:10],
            timeline=timeline,
            predicted=job.predicted if job.finished_at else predictor(kinds)(job.kind),
            run=timeline[-1].run if job.finished_at else None,
            folds=job.folds,
        )
        line = ledger.lines[ledger.attempts.line[rows[-1]]]
        live = [worker for worker in attribution.slots.workers if worker.until >= ledger.until]
        able = [worker for worker in live if worker.serves(line.queue) and worker.knows(line.task)]
        if job.state == "ready":
            cause = attribution.present_cause(rows[-1])
            found.summary = _ready(cause, job, line, live, attribution)
            if cause in (Cause.QUEUED, Cause.PICKUP):
                view = outlook(session, job, kinds, able, ledger)
                found.ahead = view.ahead
                if view.starts_in is not None:
                    found.estimated_start = found.at + view.starts_in
        elif job.state in ("scheduled", "blocked"):
            first = ledger.attempts.first[rows[-1]]
            cause = Cause.SCHEDULED if first else Cause(ledger.attempts.gap[rows[-1]])
            cause = _put_off(session, job, found, cause)
            if not able:
                found.summary += f" Besides, {_no_worker(line, live)}"
                found.estimated_start = None
        else:
            found.summary = _outcome(job, found)
            return found
    found.cause = cause.key
    return found


def _timeline(
    attribution: Attribution, rows: Ints, job: Standing, earlier: list[AttemptRecord]
) -> list[Step]:
    attempts = attribution.ledger.attempts
    endings: list[tuple[str | None, Failure | None]] = [(a.ending, a.error) for a in earlier]
    over = job.finished_at is not None
    failure = Failure.from_json(job.error) if over and job.state != "succeeded" else None
    endings.append((job.state if over else None, failure))
    steps = []
    for row, (ending, error) in zip(rows, endings, strict=False):
        since, start, end = (float(t[row]) for t in (attempts.since, attempts.start, attempts.end))
        began, run = (start, round(end - start, 6)) if attempts.started[row] else (None, None)
        causes = by_cause(attribution.parts[:, row])
        told = str(error) if error else None
        steps.append(Step(since, round(start - since, 6), causes, began, run, ending, told))
    return steps


def _outcome(job: Standing, found: Explanation) -> str:
    last, waited = found.timeline[-1], duration(found.wait)
    if job.state == "running":
        return f"It has been running for {duration(last.run)}, after a wait of {waited}."
    fate = "was cancelled" if job.state == "cancelled" else job.state
    cause = f" ({last.error})" if last.error else ""
    if last.run is None:
        return f"It {fate} after a wait of {waited}{cause}."
    return f"It {fate}{cause}. It waited {waited} and ran for {duration(last.run)}."


def _put_off(session: Session, job: Standing, found: Explanation, cause: Cause) -> Cause:
    if job.state == "scheduled":
        found.estimated_start = max(job.ready_at, found.at)
        reason = {
            Cause.DEFER: "It raised Defer",
            Cause.BACKOFF: "It is backing off after a failed attempt",
        }.get(cause, "It was enqueued with a delay")
        left = job.ready_at - found.at
        when = f"is due in {duration(left)}" if left > 0 else f"fell due {duration(-left)} ago"
        found.summary = f"{reason}, and {when}."
        return cause
    found.waiting_for = standing.blockers(session, job)
    if job.blockers > 0:
        jobs = "1 job" if job.blockers == 1 else f"{job.blockers:,} jobs"
        found.summary = f"It depends on {jobs} still to finish."
    elif job.blockers < 0:
        found.summary = "It was enqueued inside a transaction, and no worker has admitted it yet."
    else:
        found.summary = "A job with the same coalescing key is running, and it goes after that."
    return Cause.DEPENDENCY


def _ready(
    cause: Cause, job: Standing, line: Line, live: list[Worker], attribution: Attribution
) -> str:
    ledger = attribution.ledger
    slots = sum(worker.slots or 0 for worker in live if worker.serves(line.queue) and worker.knows(line.task))
    match cause:
        case Cause.PAUSED:
            pause = ledger.holds.get(HoldKey(cause, "queue", job.queue))
            by_queue = pause is not None and pause.ends[-1] >= ledger.until
            what = f"queue {job.queue!r}" if by_queue else f"task {job.task}"
            return f"It is held: {what} is paused. It can start once that is resumed."
        case Cause.NO_WORKER:
            return f"It is held: {_no_worker(line, live)}"
        case Cause.GATE:
            return f"It is held: the gate on queue {job.queue!r} is closed."
        case Cause.LIMIT:
            return f"It is held: {job.task} is at its concurrency or rate limit."
        case Cause.RESERVED:
            return "It is held: the free slots are reserved for lanes of priority 0 and above."
        case Cause.QUEUED:
            busy = "the one slot that can run it is" if slots == 1 else f"all {slots} slots are"
            return f"It is queued: {busy} busy."
        case Cause.IDLE:
            return "A slot seems to be free, yet its worker has not taken the job. Is it stuck?"
    return "A slot is free, and it is about to be picked up."


def _no_worker(line: Line, live: list[Worker]) -> str:
    if not live:
        return "no worker is running. Start one with `sooner worker MODULE:APP`."
    if not any(worker.queues is None or line.queue in worker.queues for worker in live):
        return f"no live worker serves queue {line.queue!r}. Start one that does."
    return (
        f"no live worker of queue {line.queue!r} knows the task {line.task}. "
        "Restart the workers with the code that defines it."
    )
