"""Why one job waits, or waited."""

from collections import Counter

import numpy as np
from msgspec.structs import replace

from sooner.codec.secrets import masked
from sooner.core.attempts import DRAIN_SECONDS, Failure
from sooner.core.limits import EVERYONE
from sooner.core.records import AttemptRecord, Progress, State
from sooner.insight.causes import ADVICE, FAMILIES, Cause
from sooner.insight.explanation import RESUMED, Explanation, FlowState, TimelineEntry
from sooner.insight.forecast.forecasts import FINISHED, outlook
from sooner.insight.obstacles import lasting_obstacle, obstacle
from sooner.insight.report.attribution import Attribution
from sooner.insight.report.jobs import by_cause
from sooner.insight.report.spans import Ints
from sooner.insight.report.stored import read_around
from sooner.store import Store
from sooner.store.engines.database import Session
from sooner.store.queries import flows, job_detail
from sooner.store.queries.flows import Step
from sooner.store.queries.job_detail import JobDetail
from sooner.store.queries.present import Snapshot
from sooner.support.text import count, duration, quoted

MAX_SHOWN = 50  # this many of a flow's latest steps are read, and as many unread messages
_ABANDONED = "Its worker is gone. It goes back in line when another worker notices."
_DRAINING = (
    "A worker has claimed it, but not started it. It may have killed its earlier workers, so this "
    "one first waits up to {most:g} s for {jobs} to end."
)
_CANCELLING = " It was asked to stop, and ends as cancelled once it has cleaned up."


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
    if any(entry.ending in RESUMED for entry in timeline):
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
