"""Builds the report of waits: in tables, over time, and diagnosed for each priority level."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import asdict

from sooner.insight.causes import FAMILIES, Cause
from sooner.insight.report.attribution import Attribution, Occupant
from sooner.insight.report.classes import classes
from sooner.insight.report.jobs import JobWaits, Percentiles, by_cause, percentiles
from sooner.insight.report.ledger import Ledger
from sooner.insight.report.spans import Ints, ranks
from sooner.insight.report.verdicts import Verdict, judge
from sooner.support.text import duration

BUCKETS = 60
TOP_TENANTS = 10  # A report lists this many tenants that ran most, and as many that waited most.


class Series(Struct):
    """The mean wait, by family of cause, of the jobs enqueued in each `step` from `since`."""

    since: float
    step: float
    jobs: list[int]
    seconds: dict[str, list[float]]


class WaitRow(Struct, kw_only=True):
    n: int
    wait: Percentiles
    deferred: int  # This many of the n jobs were ever put off.
    never_deferred: Percentiles  # The waits of the other jobs.
    run: Percentiles
    causes: dict[str, float]  # The seconds that the n jobs together waited for each cause.


class QueueRow(WaitRow):
    queue: str  # The name of a class of queues.
    lane: str


class TaskRow(WaitRow):
    task: str


class TenantRow(WaitRow):
    tenant: str  # This is empty for the jobs that have no tenant.
    slot_share: float  # The tenant's share of all running time in the window.


class LaneRow(WaitRow):
    lane: str
    priority: int
    tasks: list[str]  # The tasks that waited most come first.
    verdict: Verdict
    evidence: str
    advice: str
    doubt: str | None  # Why the verdict may be wrong, if it may.
    behind: list[Occupant]  # What ran while the lane's worst waits were queued.
    over_time: Series


class DeferralCost(Struct):
    queue: str  # The name of a class of queues.
    deferrals: int
    seconds: float  # The median wait that one deferral adds.


class Load(Struct):
    jobs_per_second: float
    busy_slots: float  # This and `slots` are means over the window.
    slots: float
    inferred: bool  # `slots` is not on record, and is only the most that were seen in use.


class Summary(Struct, kw_only=True):
    samples: int
    since: float
    until: float
    floor: float
    waiting: int  # This many of the samples are still waiting.
    folds: int | None  # Jobs merged into others; None for a log that does not record that.
    skipped: int
    repeated: int
    notes: list[str]
    hogs: dict[str, float] = {}  # For how long each task kept a GIL or an event loop to itself.
    load: Load | None = None
    causes: dict[str, float] = {}
    deferral_costs: list[DeferralCost] = []
    by_queue: list[QueueRow] = []
    by_task: list[TaskRow] = []
    by_lane: list[LaneRow] = []
    tenants: int = 0
    by_tenant: list[TenantRow] = []  # Only the top tenants are listed, by running time.
    over_time: Series | None = None


def summarize(ledger: Ledger, groups: Mapping[str, str] | None = None) -> Summary:
    """Summarize the jobs' waits. `groups` maps queue-name globs to names to report them under."""
    hog_notes = (
        f"{task} held the GIL or blocked the event loop for {duration(seconds)}, which slows the "
        "other jobs in its process. Give it process=True."
        for task, seconds in list(ledger.hogs.items())[:5]
    )
    report = Summary(
        samples=int(ledger.attempts.first.sum()),
        since=ledger.since,
        until=ledger.until,
        floor=ledger.floor,
        waiting=ledger.waiting,
        folds=ledger.folds,
        skipped=ledger.skipped,
        repeated=ledger.repeated,
        notes=[*ledger.source_notes, *ledger.notes, *hog_notes],
        hogs=ledger.hogs,
    )
    if not report.samples:
        return report
    jobs = JobWaits(Attribution(ledger))
    class_of = classes(ledger.lines, groups or {})
    contended = bool((jobs.parts[Cause.QUEUED] > ledger.floor).any())
    report.load = _load(jobs)
    report.causes = by_cause(jobs.parts.sum(axis=1))
    report.over_time = _series(jobs, np.arange(report.samples))
    by_queue = jobs.grouped(lambda line: (class_of[line.queue], -line.priority, line.lane))
    report.by_queue = [QueueRow(key[0], key[2], **_row(jobs, own)) for key, own in by_queue]
    by_task = [TaskRow(task, **_row(jobs, own)) for task, own in jobs.grouped(lambda x: x.task)]
    report.by_task = sorted(by_task, key=lambda row: -sum(row.causes.values()))
    if tenants := {line.tenant for line in ledger.lines} - {""}:
        report.tenants, report.by_tenant = len(tenants), _top_tenants(jobs)
    for (rank, lane), own in jobs.grouped(lambda line: (-line.priority, line.lane)):
        fields = _row(jobs, own) | asdict(judge(jobs, own, -rank, contended=contended))
        tasks = list(jobs.waits_by("task", own))
        report.by_lane.append(LaneRow(lane, -rank, tasks, over_time=_series(jobs, own), **fields))
    for queue, own in jobs.grouped(lambda line: class_of[line.queue]):
        # Skip jobs that are still waiting, since their last deferral may not be over.
        if len(put_off := own[(jobs.deferrals[own] > 0) & jobs.last_started[own]]):
            each = percentiles(jobs.put_off[put_off] / jobs.deferrals[put_off]).p50 or 0
            count = int(jobs.deferrals[put_off].sum())
            report.deferral_costs.append(DeferralCost(queue, count, each))
    return report


def _top_tenants(jobs: JobWaits) -> list[TenantRow]:
    attempts = jobs.ledger.attempts
    names, tenant_of = ranks([line.tenant for line in jobs.ledger.lines])
    seconds = np.maximum(attempts.end - np.maximum(attempts.start, jobs.ledger.since), 0)
    ran = np.bincount(tenant_of[attempts.line], seconds * attempts.held(), len(names))
    waited = np.bincount(tenant_of[jobs.line], jobs.wait - jobs.put_off, len(names))
    top = np.union1d(np.argsort(-ran)[:TOP_TENANTS], np.argsort(-waited)[:TOP_TENANTS])
    shares = (ran / (ran.sum() or 1)).round(6).tolist()
    return [
        TenantRow(names[n], shares[n], **_row(jobs, np.flatnonzero(tenant_of[jobs.line] == n)))
        for n in sorted(top, key=lambda n: (-ran[n], -waited[n]))
    ]


def _row(jobs: JobWaits, chosen: Ints) -> dict[str, Any]:
    waits, never = jobs.wait[chosen], jobs.deferrals[chosen] == 0
    return {
        "n": len(chosen),
        "wait": percentiles(waits),
        "deferred": int(np.count_nonzero(~never)),
        "never_deferred": percentiles(waits[never]),
        "run": percentiles(jobs.run[chosen]),
        "causes": by_cause(np.array([part[chosen].sum() for part in jobs.parts])),
    }


def _series(jobs: JobWaits, chosen: Ints) -> Series:
    ledger = jobs.ledger
    step = (ledger.until - ledger.since) / BUCKETS or 1
    # Jobs enqueued before `ledger.since` go in the first bucket.
    bucket = np.clip((jobs.enqueued[chosen] - ledger.since) / step, 0, BUCKETS - 1).astype(int)
    counts = np.bincount(bucket, minlength=BUCKETS)
    seconds = {}
    for family, causes in FAMILIES.items():
        totals = np.bincount(bucket, sum(jobs.parts[c][chosen] for c in causes), BUCKETS)
        seconds[family] = (totals / np.maximum(counts, 1)).round(6).tolist()
    return Series(ledger.since, step, counts.tolist(), seconds)


def _load(jobs: JobWaits) -> Load:
    ledger, slots = jobs.ledger, jobs.attribution.slots
    attempts, length = ledger.attempts, (ledger.until - ledger.since) or np.inf

    def share(since: Any, until: Any) -> Any:
        window = (ledger.since, ledger.until)
        return (np.clip(until, *window) - np.clip(since, *window)) / length

    workers = [worker for worker in slots.workers if not worker.shares]
    return Load(
        jobs_per_second=float(np.count_nonzero(~np.isnan(jobs.run)) / length),
        busy_slots=float((share(attempts.start, attempts.end) * attempts.held()).sum()),
        slots=float(sum(share(w.since, w.until) * w.slots for w in workers)),
        inferred=slots.inferred,
    )
