"""Why one job waits, or waited."""

import shlex
from collections.abc import Iterator, Sequence

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from sooner.core.attempts import Failure
from sooner.core.records import AttemptRecord, State
from sooner.insight.forecast.forecasts import Ahead, Forecast, outlook
from sooner.insight.report.attribution import Attribution, Occupant
from sooner.insight.report.causes import LABELS, Cause
from sooner.insight.report.jobs import by_cause
from sooner.insight.report.ledger import Ledger, Worker
from sooner.insight.report.spans import Ints
from sooner.insight.report.stored import read_around
from sooner.insight.report.tables import moment
from sooner.insight.report.terminal import joined, labelled
from sooner.insight.report.verdicts import name_occupants
from sooner.insight.why import flows
from sooner.insight.why.flows import FlowState
from sooner.insight.why.sharing import at_limit, tenants_share
from sooner.store import Store
from sooner.store.jobs.unserved import refusal
from sooner.store.queries import job_detail
from sooner.store.queries.job_detail import JobDetail
from sooner.support.text import count, duration, limit_name, worker_command

MAX_ENTRIES = 20  # of a timeline that are printed
_SILENT = 3.0  # seconds: a worker renews its lease more often than this
_RESUMED = ("suspended", "yielded")  # endings after which a flow goes on
_ABANDONED = "Its worker is gone. It goes back in line when another worker notices."
_CANCELLING = " It was asked to stop, and ends as cancelled once it has cleaned up."


class TimelineEntry(Struct):
    """A wait, and the attempt that ended it if one has."""

    since: float
    wait: float
    causes: dict[str, float]
    started_at: float | None
    run: float | None  # so far, if it is running; None if its worker is gone
    ending: str | None
    error: str | None
    gave_way: float = 0.0  # seconds in which it lent its slot: neither wait nor run


class Explanation(Struct, kw_only=True):
    id: str
    task: str
    queue: str
    priority: int
    tenant: str | None
    lock: str | None
    state: State
    cancelling: bool = False  # it was cancelled, and has yet to stop or to clean up
    at: float  # when this was true, on the store's clock
    summary: str = ""
    cause: str | None = None  # why it is waiting now
    limit: str | None = None  # the one that is closed to it now
    wait: float
    causes: dict[str, float]  # these add up to `wait`
    behind: list[Occupant]  # what ran while it was queued
    timeline: list[TimelineEntry]
    predicted: float | None
    run: float | None  # `run_so_far`, once the job is over
    ahead: list[Ahead] = []
    forecast: Forecast
    estimated_start: float | None = None  # the forecast's start, on the store's clock
    waiting_for: dict[str, State] = {}  # the first few jobs that block it, or fill its limit
    flow: FlowState | None = None  # its steps, waits and progress, if it has any
    folds: int  # how many other jobs this run stands for
    folded_into: str | None = None  # if set, the times are those of that job

    @property
    def runs(self) -> list[TimelineEntry]:
        """The last attempt, if it has started; for a flow, all that have, as each goes on."""
        entries = self.timeline if self.flow and self.flow.total else self.timeline[-1:]
        return [entry for entry in entries if entry.started_at is not None]

    @property
    def run_so_far(self) -> float | None:
        timed = [entry.run for entry in self.runs if entry.run is not None]
        return round(sum(timed), 6) if timed else None

    @property
    def gave_way(self) -> float:
        return sum(entry.gave_way for entry in self.runs)

    def __str__(self) -> str:
        return _text(self)


def why(store: Store, job_id: str) -> Explanation:
    """Explain a job's wait: its causes so far and, if it still waits, when it should start."""
    with store.db.session() as session:
        job = job_detail.find(session, job_id)
    if job.folded_into is not None and job.state != "cancelled":
        primary = why(store, job.folded_into)
        summary = f"It was folded into job {primary.id}, which stands for it. {primary.summary}"
        if job.timing.finished_at is not None and primary.state != job.state:
            summary = (
                f"It {job.state} with job {primary.id}, into which it was folded. "
                "That job has since been retried without it; the times below are that job's."
            )
        return replace(primary, id=job.id, state=job.state, summary=summary, folded_into=primary.id)

    over = job.timing.finished_at is not None
    coming, earlier = outlook(store, job), store.jobs.attempts(job.id)
    with store.db.session() as session:
        attribution = Attribution(read_around(session, job.timing))
        ledger, attempts = attribution.ledger, attribution.ledger.attempts
        rows = np.flatnonzero(attempts.job == job.timing.seq)
        timeline = _timeline(attribution, rows, job, earlier)
        found = Explanation(
            id=job.id,
            task=job.task,
            queue=job.queue,
            priority=job.priority,
            tenant=job.tenant or None,
            lock=job.lock,
            state=job.state,
            cancelling=bool(job.cancelling) and not over,
            at=ledger.until,
            wait=round(sum(entry.wait for entry in timeline), 6),
            causes=by_cause(attribution.parts[:, rows].sum(axis=1)),
            behind=attribution.occupants(rows)[:10],
            timeline=timeline,
            predicted=job.predicted if over else coming.predicted,
            ahead=coming.ahead,
            forecast=coming.forecast,
            run=None,
            flow=flows.read(session, job.timing.seq),
            folds=job.folds,
        )
        if over:
            found.run = found.run_so_far
        if any(entry.ending in _RESUMED for entry in timeline):
            found.predicted = None  # it is of one attempt, which is only a part of this run
        if job.state == "running" and coming.forecast.status == "held":
            timeline[-1].run = None
            return replace(found, summary=_ABANDONED)
        if over or job.state == "running":
            return replace(found, summary=_outcome(found))

        able = [
            w for w in _live(ledger) if w.serves(job.queue) and w.knows(job.task, job.refused_by)
        ]
        if job.state == "ready":
            cause = attribution.present_cause(int(rows[-1]))
            found.summary = _ready(cause, job, able, ledger)
            stopped = cause in (Cause.PAUSED, Cause.NO_WORKER, Cause.GATE)
            if not stopped and (limit := at_limit(store, job, ledger.limits)):
                cause, (found.limit, found.summary, found.waiting_for) = Cause.LIMIT, limit
            elif cause in (Cause.LIMIT, Cause.IDLE) and (rules := ledger.limits.get(job.task)):
                # A busy limit is often caught open, between one start and the next.
                names = " or ".join(limit_name(rule.name) for rule in rules)
                own = any(rule.per_tenant for rule in rules) and _just_ran(ledger, job.tenant)
                if cause is Cause.LIMIT or own:
                    cause, found.summary = Cause.LIMIT, f"It is held: it is in line for {names}."
            elif cause is Cause.QUEUED:
                found.summary += tenants_share(store, job)
        elif found.flow and found.flow.suspended:
            cause, found.summary = Cause.SUSPENDED, flows.summary(found.flow, found.at)
            found.waiting_for = job_detail.joined(session, job)
        elif job.state == "scheduled":
            cause = Cause.SCHEDULED if attempts.first[rows[-1]] else Cause(attempts.gap[rows[-1]])
            found.summary = _scheduled(cause, job.ready_at - found.at)
        else:
            cause = Cause.LOCK if job.behind and not job.unmet else Cause.DEPENDENCY
            found.waiting_for = job_detail.blockers(session, job)
            found.summary = _blocked(job, found.waiting_for)
    found.summary += _CANCELLING * found.cancelling
    if job.state != "ready" and (obstacle := _obstacle(job, able, ledger)):
        found.summary += f" Besides, {obstacle}"
    if (start := coming.forecast.start) is not None:
        found.estimated_start = found.at + start
    return replace(found, cause=cause.key)


def _timeline(
    attribution: Attribution, rows: Ints, job: JobDetail, earlier: list[AttemptRecord]
) -> list[TimelineEntry]:
    attempts = attribution.ledger.attempts
    settled = job.timing.attempt - (job.timing.started_at is not None)  # when its row was read
    endings: list[tuple[str | None, Failure | None]]
    endings = [(a.ending, a.error) for a in earlier if a.number <= settled]
    over = job.timing.finished_at is not None
    failure = Failure.from_json(job.error) if over and job.state != "succeeded" else None
    endings.append((job.state if over else None, failure))
    entries = []
    pauses = attempts.paused(rows).round(6).tolist()
    for row, lent, (ending, error) in zip(rows, pauses, endings, strict=False):
        since, start, end = (float(t[row]) for t in (attempts.since, attempts.start, attempts.end))
        began, run = (
            (start, round(end - start - lent, 6)) if attempts.started[row] else (None, None)
        )
        causes = by_cause(attribution.parts[:, row])
        told = str(error) if error else None
        entries.append(
            TimelineEntry(since, round(start - since, 6), causes, began, run, ending, told, lent)
        )
    return entries


def _outcome(found: Explanation) -> str:
    last, waited = found.timeline[-1], duration(found.wait)
    lent = f" It gave way to other jobs for {duration(found.gave_way)}." if found.gave_way else ""
    if found.state == "running":
        ran = f"It has been running for {duration(found.run_so_far)}, after a wait of {waited}."
        return ran + lent + _CANCELLING * found.cancelling
    fate = "was cancelled" if found.state == "cancelled" else found.state
    cause = f" ({last.error.splitlines()[0]})" if last.error else ""
    if found.run is None:
        return f"It {fate} after a wait of {waited}{cause}."
    it = "In all it" if found.flow and found.flow.total else "It"
    return f"It {fate}{cause}. {it} waited {waited} and ran for {duration(found.run)}.{lent}"


def _scheduled(cause: Cause, left: float) -> str:
    reason = {
        Cause.DEFER: "It raised Defer",
        Cause.BACKOFF: "It is backing off after a failed attempt",
    }.get(cause, "It was enqueued with a delay")
    when = f"is due in {duration(left)}" if left > 0 else f"fell due {duration(-left)} ago"
    return f"{reason}, and {when}."


def _blocked(job: JobDetail, blockers: dict[str, State]) -> str:
    if job.unmet > 0:
        return f"It depends on {count(job.unmet, 'job')} still to finish."
    if job.unmet < 0:
        return "It was enqueued inside a transaction, and no worker has admitted it yet."
    if job.behind:
        holder = "".join(f", which job {id_} holds ({state})" for id_, state in blockers.items())
        return f"It waits its turn for the lock {job.lock!r}{holder}."
    return "A job with the same coalescing key is running, and it goes after that."


def _ready(cause: Cause, job: JobDetail, able: list[Worker], ledger: Ledger) -> str:
    if obstacle := _obstacle(job, able, ledger):
        return f"It is held: {obstacle}"
    slots = sum(worker.slots or 1 for worker in able)
    busy = f"all {slots} slots that can run it are" if slots > 1 else "the slot that can run it is"
    told = {
        Cause.GATE: f"It is held: the gate on queue {job.queue!r} is closed.",
        Cause.LIMIT: f"It is held: {job.task} is at its concurrency or rate limit.",
        Cause.RESERVED: "It is held: --reserve keeps the free slots for priority 0 and above.",
        Cause.QUEUED: f"It is queued: {busy} busy.",
        Cause.IDLE: "It is held: a slot seems to be free, yet no worker has taken it. One may be "
        "shutting down, or stuck.",
    }.get(cause, "A slot is free, and it is about to be picked up.")
    if (silence := ledger.until - max(worker.seen or 0 for worker in able)) > _SILENT:
        told += f" No worker that can run it has been heard from for {duration(silence)}."
    return told


def _obstacle(job: JobDetail, able: list[Worker], ledger: Ledger) -> str | None:
    """Name what will keep the job from starting until someone acts."""
    for key in ledger.holds_now(job.queue, job.task, job.tenant):
        if key.cause is Cause.PAUSED:
            command = f"sooner jobs resume --{key.scope} {shlex.quote(key.name)}"
            return f"{key.scope} {key.name!r} is paused. Undo that with `{command}`."
    if able:
        return None
    if job.external:
        return (
            f"no {job.external.title()} worker is known to serve queue {job.queue!r} and its task."
        )
    if not (live := _live(ledger)):
        return f"no worker is running. Start one with `{worker_command()}`."
    if not any(worker.serves(job.queue) for worker in live):
        return f"no live worker serves queue {job.queue!r}. Start one that does."
    if any(w.serves(job.queue) and w.knows(job.task) for w in live):
        cause = refusal(job.error)
        return (
            f"no live worker understands this call{f', as {cause}' if cause else ''}. It runs once"
            " a worker has the code that made it, or else expires."
        )
    return (
        f"no live worker of queue {job.queue!r} knows the task {job.task}. "
        "Restart the workers with the code that defines it."
    )


def _just_ran(ledger: Ledger, tenant: str) -> bool:
    attempts = ledger.attempts
    recent = attempts.line[attempts.started & (attempts.end > ledger.until - 1)]
    return any(ledger.lines[line].tenant == tenant for line in np.unique(recent))


def _live(ledger: Ledger) -> list[Worker]:
    return [worker for worker in ledger.workers if worker.seen is not None]


def _text(found: Explanation) -> str:
    title = f"Job {found.id}: {found.task}, queue {found.queue}, lane {found.priority}"
    title += f", tenant {found.tenant}" if found.tenant else ""
    told = {"Waited": f"{duration(found.wait)}: {_parts(found.causes)}" if found.causes else ""}
    if found.flow and found.flow.progress:
        told["Progress"] = found.flow.progress_text
    told["Messages"] = found.flow.unread_text if found.flow else ""
    told["Behind"] = name_occupants(found.behind, found.priority)
    told["Blocked by"] = ", ".join(f"{id_} ({state})" for id_, state in found.waiting_for.items())
    if found.ahead:
        named = [
            f"{each.jobs:,} of {each.task} in lane {each.lane}"
            + (f" ({duration(each.seconds)} of work)" if each.seconds else "")
            for each in found.ahead[:3]
        ]
        total = count(sum(each.jobs for each in found.ahead), "job")
        told["Ahead"] = named[0] if len(named) == 1 else f"{total}, chiefly {', '.join(named)}"
    if found.estimated_start is not None:
        left = found.estimated_start - found.at
        when = f"in about {duration(left)}, at {moment(found.estimated_start)} UTC"
        if (latest := found.forecast.latest) and latest > left:
            when += f"; very likely within {duration(latest)}"
        told["Start"] = when if left > 0 else "at any moment"
    elif found.state == "ready" and found.forecast.status == "unknown":
        told["Start"] = f"unknown: {found.forecast.reason}"
    predicted = f"predicted {duration(found.predicted)}" if found.predicted else "no prediction"
    if found.run is not None:
        told["Run"] = f"{duration(found.run)}; {predicted}"
    elif found.predicted:
        told["Run"] = predicted
    if found.folds:
        told["Folds"] = f"this run also stands for {count(found.folds, 'other job')}"
    return joined(
        [
            [labelled("", title, 0), labelled("", found.summary, 0)],
            [labelled(name, text) for name, text in told.items() if text],
            list(flows.lines(found.flow, found.at)) if found.flow else [],
            list(_timeline_text(found.timeline)),
        ]
    )


def _parts(causes: dict[str, float]) -> str:
    """Name the causes that took a hundredth or more."""
    chief = {
        key: seconds for key, seconds in causes.items() if seconds >= sum(causes.values()) / 100
    }
    return ", ".join(
        LABELS[key] + (f" {duration(seconds)}" if len(chief) > 1 else "")
        for key, seconds in chief.items()
    )


def _timeline_text(entries: Sequence[TimelineEntry]) -> Iterator[str]:
    def event(at: float, text: str) -> str:
        return labelled(f"{moment(at, '%H:%M:%S')}.{int(at % 1 * 1000):03}", text, 14)

    yield f"Timeline, from {moment(entries[0].since, '%Y-%m-%d')} (UTC)"
    for number, entry in enumerate(entries, 1):
        if 1 < number <= len(entries) - MAX_ENTRIES:
            if number == 2:
                yield labelled("...", count(len(entries) - MAX_ENTRIES - 1, "more attempt"), 14)
            continue
        opening = "enqueued; " if number == 1 else ""
        verb = "has waited" if entry.started_at is None and not entry.ending else "waited"
        causes = f": {_parts(entry.causes)}" if entry.causes and len(entries) > 1 else ""
        yield event(entry.since, f"{opening}{verb} {duration(entry.wait)}{causes}")
        retold = number == len(entries)  # the summary has the last error
        ending = f"{entry.ending} ({entry.error})" if entry.error and not retold else entry.ending
        if entry.started_at is not None:
            going = "lost its worker" if entry.run is None else "is running"
            lent = f", and gave way for {duration(entry.gave_way)}" if entry.gave_way else ""
            ran = f"ran {duration(entry.run)}{lent}: {ending}" if ending else going
            resumed = number > 1 and entries[number - 2].ending in _RESUMED
            yield event(
                entry.started_at, f"{'resumed and' if resumed else f'attempt {number}'} {ran}"
            )
        elif ending:
            yield event(entry.since + entry.wait, ending)
