"""Judges a lane: why its worst waits were long, on what evidence, and what to do."""

from typing import Literal

import numpy as np
from msgspec import Struct

from sooner.insight.causes import DEFERRED, HELD, LABELS, TABLE, Cause
from sooner.insight.report.attribution import Occupant
from sooner.insight.report.jobs import JobWaits, percentiles
from sooner.insight.report.spans import Floats, Ints
from sooner.support.text import duration

Verdict = Literal["none", "deferred", "saturated", "starved", "held"]

ENOUGH = 20  # samples; with fewer, the p90 is one of the two longest waits
_STARVING = 2 / 3  # of the slots' time: if higher lanes take less, a lane is slow but not starved
_HOGGING = 0.25  # of the slots' time: the others' runs are long because of it

MEANINGS = {
    "none": "nothing to fix",
    "deferred": "its jobs were put off",
    "held": "its jobs were ready, but kept from starting",
    "saturated": "more work than slots",
    "starved": "higher lanes took the slots",
}
_DELAY_OR_DEPENDENCY = "Shorten the delay asked for at enqueue, or speed up these jobs' parents."


class Finding(Struct):
    verdict: Verdict
    evidence: str
    advice: str = ""
    doubt: str | None = None  # why the question is open, if it is
    behind: list[Occupant] = []


def judge(jobs: JobWaits, lane: Ints, priority: int, *, contended: bool) -> Finding:
    """Rule causes out in turn: the floor, deferral, holds, the lane's own load, other lanes."""
    floor = jobs.attribution.ledger.floor
    if _within_floor(jobs.wait[lane], floor):
        finding = Finding(
            "none",
            f"Its p90 wait, {_p90(jobs.wait[lane])}, is within the pick-up floor of "
            f"{duration(floor)}.",
        )
        if not contended:
            finding.doubt = "no lane had to compete for slots, so this says nothing of load"
    else:
        finding = _deferred(jobs, lane, floor) or _kept_waiting(jobs, lane, priority)
        _doubt_guessed_deferrals(jobs, lane, finding)
    if len(lane) < ENOUGH:
        finding.doubt = f"too few samples ({len(lane)}; a verdict needs {ENOUGH})"
    return finding


def _doubt_guessed_deferrals(jobs: JobWaits, lane: Ints, finding: Finding) -> None:
    worst = _worst(lane, jobs.wait[lane])
    share = jobs.attribution.guessed[jobs.rows(worst)].sum() / jobs.wait[worst].sum()
    if share > 0.4:
        finding.doubt = (
            f"the log does not time its deferrals, and {share:.0%} of the worst waits may or may "
            "not be deferral"
        )
        finding.advice = "Report on a log that also has the `Execution deferred` events."


def _within_floor(waits: Floats, floor: float) -> bool:
    """Check the mean excess too, since a percentile would hide one stuck node among many."""
    return (percentiles(waits).p90 or 0) <= floor and bool(
        np.maximum(waits - floor, 0).sum() <= floor * len(waits)
    )


def _worst(lane: Ints, waits: Floats) -> Ints:
    return lane[np.argsort(waits, kind="stable")[round(0.9 * (len(lane) - 1)) :]]


def _p90(waits: Floats) -> str:
    return duration(percentiles(waits).p90)


def _greatest(seconds: Floats, family: slice) -> Cause:
    return max(tuple(Cause)[family], key=lambda cause: seconds[cause])


def _deferred(jobs: JobWaits, lane: Ints, floor: float) -> Finding | None:
    seconds = jobs.parts[:, _worst(lane, jobs.wait[lane])].sum(axis=1)
    never = lane[jobs.deferrals[lane] == 0]
    once_due = jobs.wait[lane] - jobs.put_off[lane]
    mostly = seconds[DEFERRED].sum() > (seconds.sum() - seconds[Cause.PICKUP]) / 2
    # A few jobs put off for a day must not hide that all the others wait for minutes.
    if not (mostly and _within_floor(jobs.wait[never], 2 * floor)) and not _within_floor(
        once_due, floor
    ):
        return None
    if len(never) == len(lane):
        return None
    cause, recorded = _greatest(seconds, DEFERRED), jobs.attribution.ledger.recorded
    rest = (
        f"Without them its p90 wait falls from {_p90(jobs.wait[lane])} to {_p90(jobs.wait[never])}."
        if len(never)
        else f"Once due, their p90 wait is {_p90(once_due)}."
    )
    return Finding(
        "deferred",
        f"{len(lane) - len(never):,} of {len(lane):,} jobs were put off, and {LABELS[cause.key]} "
        f"is {seconds[cause] / seconds.sum():.0%} of the worst waits. {rest}",
        TABLE[cause.key].advice
        if cause is not Cause.SCHEDULED or recorded
        else _DELAY_OR_DEPENDENCY,
    )


def _kept_waiting(jobs: JobWaits, lane: Ints, priority: int) -> Finding:
    worst = _worst(lane, jobs.wait[lane] - jobs.put_off[lane])
    seconds = jobs.parts[:, worst].sum(axis=1)
    mean = duration((seconds.sum() - seconds[DEFERRED].sum()) / len(worst))
    opening = f"Its worst waits average {mean}{' once due' if seconds[DEFERRED].any() else ''}"
    seconds[DEFERRED] = 0
    shares = seconds / (seconds.sum() or 1)
    held, queued, unseen = shares[HELD].sum(), shares[Cause.QUEUED], shares[Cause.UNSEEN]
    hold = _greatest(seconds, HELD)
    opening += f"{_where(jobs, lane, worst)}."
    if unseen > 0.9:
        finding = Finding(
            "held",
            f"{opening} The log shows nothing running for {unseen:.0%} of that time.",
            "Check that a worker was up then, or report on a log that starts earlier.",
        )
    elif held + queued < 0.1:
        finding = Finding("none", f"{opening} That is pick-up, over several attempts.")
    elif held >= queued:
        how = (
            f"Slots stood free for {shares[hold]:.0%} of that time, and no record says why."
            if hold is Cause.IDLE
            else _held(shares)
        )
        if hold is Cause.IDLE and jobs.attribution.slots.inferred:
            how += " The slots are counted by how many jobs ran at once at other times."
        finding = Finding("held", f"{opening} {how}", TABLE[hold.key].advice)
        if (incomplete := jobs.attribution.ledger.incomplete) > 0.05:
            finding.doubt = f"{incomplete:.0%} of the samples do not tell their run or deferrals"
        elif any(worker.shares for worker in jobs.attribution.slots.workers):
            finding.doubt = "a slot that looks free may have been running an any-node job"
    else:
        if held >= 0.1:
            opening += f" {_held(shares)}"
        evidence = f"{opening} The slots were busy for {queued:.0%} of it"
        finding = _queued(jobs.attribution.occupants(jobs.rows(worst)), priority, evidence)
        hogs = [each for each in finding.behind if each.task in jobs.attribution.ledger.hogs]
        if sum(each.share for each in hogs) >= _HOGGING:
            finding.advice = (
                f"Give {' and '.join(dict.fromkeys(each.task for each in hogs[:3]))} process=True, "
                "on a machine with cores to spare. Jobs that hold the GIL or block the event loop "
                "run one at a time in a process, whatever its --slots."
            )
        elif finding.verdict == "starved" and _on_own_workers(jobs, worst):
            finding.advice += " A worker's --lane-share sets the time that lower lanes get."
        attribution = jobs.attribution
        if not attribution.ledger.recorded and attribution.occupancy(jobs.rows(worst)) < 0.5:
            finding.doubt = (
                "jobs started back to back but left most slots empty, and a log does not tell a "
                "worker at its top speed from a rate limit"
            )
    if jobs.attribution.ledger.tick > 1:
        finding.doubt = "every time in the log is a whole minute, too coarse to show a free slot"
    if unseen > 0.5:
        finding.doubt = f"the log does not cover {unseen:.0%} of the worst waits"
    return finding


def _on_own_workers(jobs: JobWaits, chosen: Ints) -> bool:
    workers = jobs.attribution.workers_of(jobs.rows(chosen))
    return not jobs.attribution.slots.inferred and not all(worker.external for worker in workers)


def _held(shares: Floats) -> str:
    holds = [cause for cause in tuple(Cause)[HELD] if shares[cause] >= 0.02]
    named = [
        LABELS[cause.key] + (f" {shares[cause]:.0%}" if len(holds) > 1 else "")
        for cause in sorted(holds, key=lambda cause: -shares[cause])
    ]
    return f"They were held for {shares[HELD].sum():.0%} of that time ({', '.join(named)})."


def _where(jobs: JobWaits, lane: Ints, worst: Ints) -> str:
    """Name the queue to look at, if the lane has several and one stands out."""
    if len(jobs.waits_by("queue", lane)) == 1:
        return ""
    seconds = jobs.waits_by("queue", worst)
    queue = next(iter(seconds))
    return f", mostly on queue {queue}" if seconds[queue] > sum(seconds.values()) / 2 else ""


def _queued(behind: list[Occupant], priority: int, evidence: str) -> Finding:
    higher = sum(each.share for each in behind if each.priority > priority)
    lower = sum(each.share for each in behind if each.priority < priority)
    own = sum(each.share for each in behind if each.priority == priority)
    shares = {"this lane's own work": own, "higher lanes": higher, "lower lanes": lower}
    split = {who: f"{who} ({share:.0%})" for who, share in shares.items() if share >= 0.005}
    if behind:
        evidence += f", with {' and '.join(split.values() if len(split) > 1 else split)}"
        evidence += f": {name_occupants(behind, priority)}"
    finding = Finding("saturated", f"{evidence}.", behind=behind[:10])
    if higher >= _STARVING:
        finding.verdict = "starved"
        finding.advice = "Add slots, raise its priority, or give it a queue and workers of its own."
    elif lower > own + higher:
        finding.advice = (
            "Lower lanes' jobs fill the slots. Reserve some for this lane, or add more."
        )
    else:
        finding.advice = TABLE["queued"].advice
        if higher < 0.1:
            finding.advice += " A higher priority will not help."
    return finding


def name_occupants(behind: list[Occupant], priority: int) -> str:
    """Name the tasks that took most, and their lanes where those are not `priority`."""
    named = [each for each in behind[:3] if each.share >= 0.02 or each is behind[0]]
    return ", ".join(
        each.task
        + (f" in lane {each.lane}" if each.priority != priority else "")
        + (f" ({each.share:.0%})" if each.share < 0.995 else "")
        for each in named
    )
