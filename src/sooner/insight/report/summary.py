"""The report: a ledger's waits in tables, over time, and judged lane by lane."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from itertools import starmap
from typing import Any, TypeVar

import numpy as np
from msgspec import Struct
from msgspec.structs import asdict

from sooner.insight.causes import FAMILIES, Cause
from sooner.insight.report.attribution import Attribution, Occupant
from sooner.insight.report.classes import classes
from sooner.insight.report.jobs import JobWaits, Percentiles, by_cause, percentiles
from sooner.insight.report.ledger import Ledger, LedgerLine
from sooner.insight.report.spans import Ints, rows_by
from sooner.insight.report.verdicts import Verdict, judge
from sooner.support.text import duration

BUCKETS = 60
TOP_TENANTS = 10  # of those that ran most, and as many of those that waited most
Key = TypeVar("Key", bound=Hashable)


class Series(Struct):
    """The mean wait, by family of cause, of the jobs enqueued in each `step` from `since`."""

    since: float
    step: float
    jobs: list[int]
    seconds: dict[str, list[float]]


class WaitRow(Struct, kw_only=True):
    n: int
    wait: Percentiles
    deferred: int  # how many were ever put off
    never_deferred: Percentiles  # the waits of the others
    run: Percentiles
    causes: dict[str, float]  # seconds, of all n together


class QueueRow(WaitRow):
    queue: str  # the class
    lane: str


class TaskRow(WaitRow):
    task: str


class TenantRow(WaitRow):
    tenant: str  # empty for the jobs that have none
    slot_share: float  # of the time that all jobs ran in the window


class LaneRow(WaitRow):
    lane: str
    priority: int
    tasks: list[str]  # those that waited most come first
    verdict: Verdict
    evidence: str
    advice: str
    doubt: str | None  # why the question is open, if it is
    behind: list[Occupant]  # what ran while its worst waits were queued
    over_time: Series


class DeferralCost(Struct):
    queue: str  # the class
    deferrals: int
    seconds: float  # the median wait that one adds


class Load(Struct):
    jobs_per_second: float
    busy_slots: float  # means over the window
    slots: float
    inferred: bool  # `slots` is only the most that were seen in use


class Summary(Struct, kw_only=True):
    samples: int
    since: float
    until: float
    floor: float
    waiting: int  # samples whose wait is not over
    folds: int | None  # None for a log that does not record them
    skipped: int
    repeated: int
    notes: list[str]
    hogs: dict[str, float] = {}  # seconds for which each such task held a GIL or an event loop
    load: Load | None = None
    causes: dict[str, float] = {}
    deferral_costs: list[DeferralCost] = []
    by_queue: list[QueueRow] = []
    by_task: list[TaskRow] = []
    by_lane: list[LaneRow] = []
    tenants: int = 0  # how many there are
    by_tenant: list[TenantRow] = []  # the top ones, those that ran most first
    over_time: Series | None = None


def summarize(ledger: Ledger, groups: Mapping[str, str] | None = None) -> Summary:
    """Report on a ledger. `groups` maps shell patterns of queue names to names of classes."""
    hog_notes = starmap(_hog_note, list(ledger.hogs.items())[:5])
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
    for (queue, _, lane), chosen in _grouped(
        jobs, lambda line: (class_of[line.queue], -line.priority, line.lane)
    ):
        report.by_queue.append(QueueRow(queue, lane, **_row(jobs, chosen)))
    for task, chosen in _grouped(jobs, lambda line: line.task):
        report.by_task.append(TaskRow(task, **_row(jobs, chosen)))
    report.by_task.sort(key=lambda row: -sum(row.causes.values()))
    if tenants := {line.tenant for line in ledger.lines} - {""}:
        report.tenants, report.by_tenant = len(tenants), _top_tenants(jobs)
    for (rank, lane), chosen in _grouped(jobs, lambda line: (-line.priority, line.lane)):
        finding = asdict(judge(jobs, chosen, -rank, contended=contended))
        tasks, series = list(jobs.waits_by("task", chosen)), _series(jobs, chosen)
        report.by_lane.append(
            LaneRow(lane, -rank, tasks, over_time=series, **finding, **_row(jobs, chosen))
        )
    for queue, chosen in _grouped(jobs, lambda line: class_of[line.queue]):
        # What a deferral costs is not known while it may still be going on.
        if len(put_off := chosen[(jobs.deferrals[chosen] > 0) & jobs.started[chosen]]):
            each = percentiles(jobs.put_off[put_off] / jobs.deferrals[put_off]).p50 or 0
            count = int(jobs.deferrals[put_off].sum())
            report.deferral_costs.append(DeferralCost(queue, count, each))
    return report


def _hog_note(task: str, seconds: float) -> str:
    return (
        f"{task} held the GIL or blocked the event loop for {duration(seconds)}, which slows the "
        "other jobs in its process. Give it process=True."
    )


def _grouped(jobs: JobWaits, key: Callable[[LedgerLine], Key]) -> Iterator[tuple[Key, Ints]]:
    keys: list[Any] = [key(line) for line in jobs.attribution.ledger.lines]
    ordered = sorted(set(keys))
    place = {each: index for index, each in enumerate(ordered)}
    for index, chosen in rows_by(np.array([place[each] for each in keys])[jobs.line]).items():
        yield ordered[index], chosen


def _top_tenants(jobs: JobWaits) -> list[TenantRow]:
    ledger, attempts = jobs.attribution.ledger, jobs.attribution.ledger.attempts
    names = sorted({line.tenant for line in ledger.lines})
    numbers = {name: number for number, name in enumerate(names)}
    tenant_of = np.array([numbers[line.tenant] for line in ledger.lines])
    seconds = np.maximum(attempts.end - np.maximum(attempts.start, ledger.since), 0)
    seconds *= attempts.held()
    ran = np.bincount(tenant_of[attempts.line], seconds, len(names))
    waited = np.bincount(tenant_of[jobs.line], jobs.wait - jobs.put_off, len(names))
    top = np.union1d(np.argsort(-ran)[:TOP_TENANTS], np.argsort(-waited)[:TOP_TENANTS])
    return [
        TenantRow(
            names[each],
            round(float(ran[each] / (ran.sum() or 1)), 6),
            **_row(jobs, np.flatnonzero(tenant_of[jobs.line] == each)),
        )
        for each in sorted(top, key=lambda each: (-ran[each], -waited[each]))
    ]


def _row(jobs: JobWaits, chosen: Ints) -> dict[str, Any]:
    waits, never = jobs.wait[chosen], jobs.deferrals[chosen] == 0
    row = WaitRow(
        n=len(chosen),
        wait=percentiles(waits),
        deferred=int(np.count_nonzero(~never)),
        never_deferred=percentiles(waits[never]),
        run=percentiles(jobs.run[chosen]),
        causes=by_cause(np.array([part[chosen].sum() for part in jobs.parts])),
    )
    return asdict(row)


def _series(jobs: JobWaits, chosen: Ints) -> Series:
    ledger = jobs.attribution.ledger
    step = (ledger.until - ledger.since) / BUCKETS or 1
    # Jobs enqueued before the window fall in its first step.
    bucket = np.clip((jobs.enqueued[chosen] - ledger.since) / step, 0, BUCKETS - 1).astype(int)
    counts = np.bincount(bucket, minlength=BUCKETS)
    seconds = {}
    for family, causes in FAMILIES.items():
        totals = np.bincount(bucket, sum(jobs.parts[c][chosen] for c in causes), BUCKETS)
        seconds[family] = (totals / np.maximum(counts, 1)).round(6).tolist()
    return Series(ledger.since, step, counts.tolist(), seconds)


def _load(jobs: JobWaits) -> Load:
    ledger, slots = jobs.attribution.ledger, jobs.attribution.slots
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
