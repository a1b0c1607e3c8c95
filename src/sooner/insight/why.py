"""Why one job waits, or waited."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from sooner.codec.secrets import masked
from sooner.core.attempts import DRAIN_SECONDS, Failure
from sooner.core.limits import EVERYONE
from sooner.core.records import AttemptRecord, Progress, State
from sooner.insight.causes import ADVICE, FAMILIES, Cause
from sooner.insight.forecast.forecasts import FINISHED, Ahead, Forecast, outlook
from sooner.insight.obstacles import lasting_obstacle, obstacle
from sooner.insight.report.attribution import Attribution, Occupant
from sooner.insight.report.jobs import by_cause
from sooner.insight.report.spans import Ints
from sooner.insight.report.stored import read_around
from sooner.insight.report.tables import moment, shares
from sooner.insight.report.terminal import joined, labelled
from sooner.insight.report.verdicts import name_occupants
from sooner.store import Store
from sooner.store.engines.database import Session
from sooner.store.queries import flows, job_detail
from sooner.store.queries.flows import Child, Children, Step
from sooner.store.queries.job_detail import JobDetail
from sooner.store.queries.present import Snapshot
from sooner.support.text import count, duration, one_line, progress, quoted

MAX_SHOWN = 50  # this many of a flow's latest steps are read, and as many unread messages
MAX_PRINTED = 20  # the text has this many of the latest steps, and as many attempts
_RESUMED = ("suspended", "yielded")  # after these endings, a flow goes on where it left off
_ABANDONED = "Its worker is gone. It goes back in line when another worker notices."
_DRAINING = (
    "A worker has claimed it, but not started it. It may have killed its earlier workers, so this "
    "one first waits up to {most:g} s for {jobs} to end."
)
_CANCELLING = " It was asked to stop, and ends as cancelled once it has cleaned up."


class TimelineEntry(Struct):
    """A wait, and the attempt that ended it if one has."""

    since: float
    wait: float
    causes: dict[str, float]
    started_at: float | None
    run: float | None  # the seconds so far, if it is running; None if its worker is gone
    ending: str | None
    error: str | None
    gave_way: float = 0.0  # seconds paused so other jobs had its slot; neither wait nor run


class FlowState(Struct):
    steps: list[Step] = []  # its latest steps, oldest first, without their values
    total: int = 0  # how many steps and waits it has begun
    messages: list[Step] = []  # the first messages that it has not received, without their values
    unread: int = 0  # how many messages it has not received
    progress: Progress | None = None
    suspended: bool = False
    joining: int = 0  # how many unfinished jobs it waits for
    deadline: float | None = None  # while suspended: when a timer such as asyncio.timeout is due
    children: Children | None = None

    @property
    def progress_text(self) -> str:
        return progress(self.progress.fraction, self.progress.message) if self.progress else ""

    @property
    def unread_text(self) -> str:
        return flows.unread_text(self.messages, self.unread)


class Explanation(Struct, kw_only=True):
    id: str
    task: str
    queue: str
    priority: int
    tenant: str | None
    lock: str | None
    state: State
    cancelling: bool = False  # it was cancelled, and has yet to stop or to clean up
    at: float  # when this explanation was made, on the store's clock
    summary: str = ""
    cause: str | None = None  # why it is waiting now
    limit: str | None = None  # the limit that it is waiting for now
    wait: float
    causes: dict[str, float]  # these add up to `wait`
    behind: list[Occupant]  # what ran while it was queued
    timeline: list[TimelineEntry]
    predicted: float | None
    run: float | None = None  # this is `run_so_far` once the job is over, and None until then
    ahead: list[Ahead] = []
    forecast: Forecast
    estimated_start: float | None = None  # the forecast's start, on the store's clock
    waiting_for: dict[str, State] = {}  # the first few jobs that block it, or fill its limit
    flow: FlowState | None = None  # its steps, waits and progress, if it has any
    folds: int  # how many other jobs were merged into this one, and share its run
    folded_into: str | None = None  # the job that runs in its place, whose times these are

    @property
    def runs(self) -> list[TimelineEntry]:
        """List the started attempts that count as run time: the last, or for a flow all of them."""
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
    kind, state = job.row.kind, job.row.state
    if job.folded_into is not None and state != "cancelled":
        primary = why(store, job.folded_into)
        summary = f"It was folded into job {primary.id}, which stands for it. {primary.summary}"
        if job.timing.finished_at is not None and primary.state != state:
            summary = (
                f"It {state} with job {primary.id}, into which it was folded. "
                "That job has since been retried without it; the times below are that job's."
            )
        return replace(primary, id=job.id, state=state, summary=summary, folded_into=primary.id)

    seen = Snapshot(store, kind) if job.timing.finished_at is None else None
    coming = outlook(store, seen, job) if seen else FINISHED
    earlier = store.jobs.attempts(job.id)
    with store.db.session() as session:
        attribution = Attribution(read_around(session, job.timing))
        flow = _flow(session, job)
    rows = np.flatnonzero(attribution.ledger.attempts.job == job.timing.seq)
    timeline = _timeline(attribution, rows, job, earlier)
    found = Explanation(
        id=job.id,
        task=kind.task,
        queue=kind.queue,
        priority=kind.priority,
        tenant=kind.tenant or None,
        lock=job.lock and masked(job.lock),
        state=state,
        cancelling=bool(job.cancelling and seen),
        at=attribution.ledger.until,
        wait=round(sum(entry.wait for entry in timeline), 6),
        causes=by_cause(attribution.parts[:, rows].sum(axis=1)),
        behind=attribution.occupants(rows)[:10],
        timeline=timeline,
        predicted=coming.predicted if seen else job.predicted,
        ahead=coming.ahead,
        forecast=coming.forecast,
        flow=flow,
        folds=job.folds,
    )
    if any(entry.ending in _RESUMED for entry in timeline):
        found.predicted = None  # predictions are per attempt, and this job ran in several parts
    if state == "running" and coming.forecast.status == "held":
        timeline[-1].run, found.summary = None, _ABANDONED
    elif seen and (others := seen.draining_for(job.id)):
        timeline[-1].started_at = timeline[-1].run = None
        found.summary = _DRAINING.format(jobs=count(others, "other job"), most=DRAIN_SECONDS)
    elif seen and state != "running":
        _explain_wait(store, seen, job, found)
    else:
        found.run = None if seen else found.run_so_far
        found.summary = _outcome(found)
        if seen and seen.states.get(job.timing.worker or 0) == "silent":
            found.summary += f" But its worker is not answering. {ADVICE['silent']}"
    return found


def _explain_wait(store: Store, seen: Snapshot, job: JobDetail, found: Explanation) -> None:
    """Fill in `found` with why the job waits now, which jobs block it, and its likely start."""
    first, lasting = obstacle(seen, job.row), lasting_obstacle(seen, job.row)
    cause = first.row.cause
    found.cause, found.limit = cause.key, first.limit
    with store.db.session() as session:
        found.waiting_for = job_detail.blockers(session, job) or _filling(seen, job, first.limit)
    opening = "".join(f"it is {name}: " for name in ("held", "queued") if cause in FAMILIES[name])
    told = opening + first.sentence
    if cause is Cause.LOCK:
        holders = (f", which job {id_} holds ({state})" for id_, state in found.waiting_for.items())
        told += f" {quoted(found.lock or '')}{''.join(holders)}."
    elif job.row.deferred_by == "parents":
        told += f", of which {job.pending:,} must still finish."
    elif cause is Cause.SUSPENDED and found.flow:
        told += f".{_waits_text(found.flow, found.at)}"
    elif first.limit:
        told += f".{_limits_order(store, seen, job, first.limit)}"
    elif cause is Cause.QUEUED:
        told += f".{_tenants_share(store, seen, job)}"
    else:
        told += f". {first.advice}" if first == lasting else "."
    found.summary = told[0].upper() + told[1:] + _CANCELLING * found.cancelling
    if lasting and lasting != first:
        found.summary += f" Besides, {lasting.sentence}. {lasting.advice}"
    if (start := found.forecast.start) is not None:
        found.estimated_start = found.at + start


def _filling(seen: Snapshot, job: JobDetail, limit: str | None) -> dict[str, State]:
    """Name a few of the running jobs that use up concurrency limit `limit`, if it is full."""
    kind = job.row.kind
    for rule in seen.limits.get(kind.task, ()):
        if rule.name == limit and (
            most := seen.allowances[rule.key(kind.tenant)].limit.concurrency
        ):
            tasks = {task for task, own in seen.limits.items() if any(r.name == limit for r in own)}
            sharing = (claim for claim in seen.claims if claim.kind.task in tasks)
            ids = [c.id for c in sharing if rule.key(c.kind.tenant) == rule.key(kind.tenant)]
            if len(ids) >= most:
                return dict.fromkeys(ids[: job_detail.MAX_NAMED], "running")
    return {}


def _limits_order(store: Store, seen: Snapshot, job: JobDetail, limit: str) -> str:
    """Say how `limit` is divided, if other priorities or tenants wait for it too."""
    kind, key = job.row.kind, (limit, EVERYONE)
    tasks = {task for task, own in seen.limits.items() if key in (each.key("") for each in own)}
    others = [other for other in seen.lines if other.task in tasks]
    told = ""
    if (top := max((other.priority for other in others), default=kind.priority)) > kind.priority:
        told += f" Jobs of priority {top} go first, but for the share of each lower priority."
    if any(other.priority == kind.priority and other.tenant != kind.tenant for other in others):
        weight = store.shares.weights([kind.tenant]).get(kind.tenant, 1)
        who = f"tenant {kind.tenant!r} has" if kind.tenant else "jobs with no tenant have"
        told += f" Tenants share this limit by weight, and {who} weight {weight:g}."
    return told


def _tenants_share(store: Store, seen: Snapshot, job: JobDetail) -> str:
    """Say how many of the queue's running jobs are this job's tenant's; "" if none has a tenant."""
    queue, tenant = job.row.kind.queue, job.row.kind.tenant
    running = Counter(run.kind.tenant for run in seen.running if run.kind.queue == queue)
    if not tenant and not any(running):
        return ""
    weight = store.shares.weights([tenant]).get(tenant, 1)
    who = f"tenant {tenant!r}, of weight {weight:g}, has" if tenant else "those with none have"
    total, own = running.total(), running.pop(tenant, 0)
    told = f" Tenants share slot time: {who} {own:,} of the {count(total, 'running job')}"
    if most := max(filter(None, running), key=running.__getitem__, default=None):
        told += f", and {most!r} has {running[most]:,}"
    outranked = any(k.queue == queue and k.priority > job.row.kind.priority for k in seen.lines)
    return f"{told}." + " Jobs of a higher priority go first, whatever their tenant." * outranked


def _flow(session: Session, job: JobDetail) -> FlowState | None:
    reported = None if job.fraction is None else Progress(job.fraction, job.message)
    messages, unread = flows.first_unread(session, job.timing.seq, MAX_SHOWN)
    steps, total = flows.latest_calls(session, job.timing.seq, MAX_SHOWN)
    if not (steps or messages or reported):
        return None
    deadline = job_detail.open_waits(session, job).get("timer")
    suspended = job.row.deferred_by == "suspension"
    found = FlowState(steps, total, messages, unread, reported, suspended, job.joining, deadline)
    return replace(found, children=flows.sum_up_children(session, job.timing.seq))


def _waits_text(flow: FlowState, now: float) -> str:
    """Say what a suspended flow waits for, in sentences that each begin with a space."""

    def told(wait: Step) -> str:
        left = None if wait.until is None else duration(max(0.0, wait.until - now))
        if wait.kind == "sleep":
            return f"a sleep that ends in {left}"
        if wait.kind == "join":
            return f"{count(flow.joining, 'job')} still to finish"
        return f"the message {wait.names}" + (f", which times out in {left}" if left else "")

    waits = dict.fromkeys(told(step) for step in flow.steps if step.state == "waiting")
    said = f" It waits for {' and '.join(list(waits)[:3])}." if waits else ""
    if flow.deadline is not None:
        said += f" Its own code has set a deadline in {duration(max(0.0, flow.deadline - now))}."
    return said


def _timeline(
    attribution: Attribution, rows: Ints, job: JobDetail, earlier: list[AttemptRecord]
) -> list[TimelineEntry]:
    """Describe each of the job's attempts (`rows`): its wait, its run, and how it ended."""
    # Ignore attempts that ended after `job` was read, so that the timeline agrees with `job`.
    settled = job.timing.attempt - (job.timing.started_at is not None)
    last = job.row.state if job.timing.finished_at is not None else None
    failure = Failure.from_json(job.row.error) if last not in (None, "succeeded") else None
    endings = [*((a.ending, a.error) for a in earlier if a.number <= settled), (last, failure)]
    attempts, entries = attribution.ledger.attempts, []
    # A batched job is accounted part of its call's time, but has run for all of it.
    pauses = (attempts.paused(rows) * (not job.batched)).round(6).tolist()
    for row, lent, (ending, failure) in zip(rows, pauses, endings, strict=False):
        since, start, end = (float(t[row]) for t in (attempts.since, attempts.start, attempts.end))
        wait, causes = round(start - since, 6), by_cause(attribution.parts[:, row])
        error = str(failure) if failure else None
        entry = TimelineEntry(since, wait, causes, None, None, ending, error, lent)
        if attempts.started[row]:
            entry.started_at, entry.run = start, round(end - start - lent, 6)
        entries.append(entry)
    return entries


def _outcome(found: Explanation) -> str:
    last, waited = found.timeline[-1], duration(found.wait)
    lent = f" It gave way to other jobs for {duration(found.gave_way)}." if found.gave_way else ""
    if found.state == "running":
        ran = f"It has been running for {duration(found.run_so_far)}, after a wait of {waited}."
        return ran + lent + _CANCELLING * found.cancelling
    fate: str = "was cancelled" if found.state == "cancelled" else found.state
    cause = f" ({quoted(last.error.splitlines()[0])})" if last.error else ""
    steps = found.flow.steps if found.flow and found.state == "failed" else []
    if ended_in := [step.title for step in steps if step.error and step.finished_at is None]:
        fate += f" at {ended_in[-1]}"
    if found.run is None:
        return f"It {fate} after a wait of {waited}{cause}."
    it = "In all it" if found.flow and found.flow.total else "It"
    return f"It {fate}{cause}. {it} waited {waited} and ran for {duration(found.run)}.{lent}"


def _text(found: Explanation) -> str:
    title = f"Job {found.id}: {found.task}, queue {found.queue}, lane {found.priority}"
    title += f", tenant {found.tenant}" if found.tenant else ""
    flow = found.flow or FlowState()
    told = {"Waited": f"{duration(found.wait)}: {shares(found.causes)}" if found.causes else ""}
    told["Progress"], told["Messages"] = flow.progress_text, flow.unread_text
    told |= _children_text(flow.children) if flow.children else {}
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
            list(_steps_text(flow, found.at)),
            list(_timeline_text(found.timeline)),
        ]
    )


def _children_text(children: Children) -> dict[str, str]:
    def named(child: Child) -> str:
        return f"{child.id} ({child.task}, {child.state}, {duration(child.seconds)})"

    return {
        "Children": ", ".join(f"{jobs:,} {state}" for state, jobs in children.states.items()),
        "Failed": ", ".join(map(named, children.failed)),
        "Slowest": named(children.slowest) if children.slowest else "",
    }


def _steps_text(flow: FlowState, now: float) -> Iterator[str]:
    if steps := flow.steps[-MAX_PRINTED:]:
        yield "Steps" + (f", the last {len(steps)} of {flow.total:,}" * (flow.total > len(steps)))
    for step in steps:
        seconds = step.seconds(now)
        usual = {"succeeded": "took", "waiting": "has waited", "running": "has run for"}
        how = f"{usual.get(step.state, f'{step.outcome} after')} {duration(seconds)}"
        told = step.title if step.kind == "cancel" else f"{step.title} {how}"
        told = f"{step.title}: {step.outcome}" if seconds is None else told
        yield labelled(moment(step.started_at, "%H:%M:%S"), told, 14)


def _timeline_text(entries: Sequence[TimelineEntry]) -> Iterator[str]:
    def event(at: float, text: str) -> str:
        return labelled(f"{moment(at, '%H:%M:%S')}.{int(at % 1 * 1000):03}", text, 14)

    skipped = max(0, len(entries) - MAX_PRINTED)
    after = f", after {count(skipped, 'earlier attempt')}" if skipped else ""
    yield f"Timeline, from {moment(entries[skipped].since, '%Y-%m-%d')} (UTC){after}"
    for number, entry in enumerate(entries[skipped:], skipped + 1):
        opening = "enqueued; " if number == 1 else ""
        verb = "has waited" if entry.started_at is None and not entry.ending else "waited"
        causes = f": {shares(entry.causes)}" if entry.causes and len(entries) > 1 else ""
        yield event(entry.since, f"{opening}{verb} {duration(entry.wait)}{causes}")
        is_last = number == len(entries)  # the summary above the timeline shows the last error
        error = "" if is_last else one_line(entry.error or "")
        ending = f"{entry.ending} ({error})" if error else entry.ending
        if entry.started_at is not None:
            resumed = number > 1 and entries[number - 2].ending in _RESUMED
            subject = "resumed and" if resumed else f"attempt {number}"
            going = "lost its worker" if entry.run is None else "is running"
            lent = f", and gave way for {duration(entry.gave_way)}" if entry.gave_way else ""
            ran = f"ran {duration(entry.run)}{lent}: {ending}" if ending else going
            yield event(entry.started_at, f"{subject} {ran}")
        elif ending:
            yield event(entry.since + entry.wait, ending)
