"""Diagnoses a lane (a priority level): why its worst waits were long, and what to do."""

from typing import Literal

import numpy as np
from msgspec import Struct

from sooner.insight.causes import ADVICE, DEFERRED, FAMILIES, HELD, LABELS, TABLE, Cause
from sooner.insight.report.attribution import Occupant
from sooner.insight.report.jobs import JobWaits, percentiles
from sooner.insight.report.spans import Floats, Ints, Spans, edges_of
from sooner.support.text import duration

Verdict = Literal["none", "deferred", "bursty", "saturated", "starved", "held"]

ENOUGH = 20  # With fewer samples than this, the p90 is one of the two longest waits.
_STARVING = 2 / 3  # A lane is starved if higher lanes took this share of the slots' time.
_HOGGING = 0.25  # Tasks that keep the GIL for this share of the slots' time are what to fix.
# Waits came in bursts if jobs were in line for under this share of the window, and each time for
# under this many seconds.
_BURSTY, _BRIEF = 0.25, 60.0

MEANINGS = {
    "none": "nothing to fix",
    "deferred": "its jobs were put off",
    "held": "its jobs were ready, but kept from starting",
    "bursty": "short bursts of work, with time to spare between them",
    "saturated": "more work than the workers could do",
    "starved": "higher lanes took the slots",
}


class Finding(Struct):
    verdict: Verdict
    evidence: str
    advice: str = ""
    doubt: str | None = None  # Why the verdict may be wrong, if it may.
    behind: list[Occupant] = []


def judge(jobs: JobWaits, lane: Ints, priority: int, *, contended: bool) -> Finding:
    """Find why one priority level's jobs waited: pick-up, deferral, pauses and limits, or load.

    `lane` indexes that level's jobs. `contended` says whether any job at all queued for a slot.
    """
    waits, floor = jobs.wait[lane], jobs.ledger.floor
    if _within_floor(waits, floor):
        evidence = f"Its p90 wait, {_p90(waits)}, is within the pick-up floor of {duration(floor)}."
        finding = Finding("none", evidence)
        if not contended:
            finding.doubt = "no lane had to compete for slots, so this says nothing of load"
    else:
        worst = _worst(lane, waits)
        finding = _deferred(jobs, lane, worst) or _kept_waiting(jobs, lane, priority)
        guessed = jobs.attribution.guessed[jobs.rows(worst)].sum() / jobs.wait[worst].sum()
        if guessed > 0.4:
            finding.doubt = (
                f"the log does not time its deferrals, and {guessed:.0%} of the worst waits may or "
                "may not be deferral"
            )
            finding.advice = ADVICE["fuller_log"]
    if len(lane) < ENOUGH:
        finding.doubt = f"too few samples ({len(lane)}; a verdict needs {ENOUGH})"
    return finding


def _within_floor(waits: Floats, floor: float) -> bool:
    """Say if the p90 wait and the mean excess over `floor` are both at most `floor` seconds.

    The p90 alone would hide one stuck machine among many.
    """
    excess = float(np.maximum(waits - floor, 0).sum())
    return (percentiles(waits).p90 or 0) <= floor and excess <= floor * len(waits)


def _worst(lane: Ints, waits: Floats) -> Ints:
    """Pick the tenth of the jobs with the longest waits."""
    return lane[np.argsort(waits, kind="stable")[round(0.9 * (len(lane) - 1)) :]]


def _p90(waits: Floats) -> str:
    return duration(percentiles(waits).p90)


def _greatest(seconds: Floats, family: slice) -> Cause:
    return max(tuple(Cause)[family], key=lambda cause: seconds[cause])


def _deferred(jobs: JobWaits, lane: Ints, worst: Ints) -> Finding | None:
    """Return a `deferred` finding if time spent not yet ready explains these jobs' long waits."""
    seconds, floor = jobs.parts[:, worst].sum(axis=1), jobs.ledger.floor
    never, once_due = lane[jobs.deferrals[lane] == 0], jobs.wait[lane] - jobs.put_off[lane]
    mostly = seconds[DEFERRED].sum() > (seconds.sum() - seconds[Cause.PICKUP]) / 2
    # A few jobs deferred for a day must not hide that all the others wait for minutes.
    others_prompt = _within_floor(jobs.wait[never], 2 * floor)
    explained = (mostly and others_prompt) or _within_floor(once_due, floor)
    if len(never) == len(lane) or not explained:
        return None
    cause = _greatest(seconds, DEFERRED)
    rest = (
        f"Without them its p90 wait falls from {_p90(jobs.wait[lane])} to {_p90(jobs.wait[never])}."
        if len(never)
        else f"Once due, their p90 wait is {_p90(once_due)}."
    )
    evidence = (
        f"{len(lane) - len(never):,} of {len(lane):,} jobs were put off, and {LABELS[cause.key]} "
        f"is {seconds[cause] / seconds.sum():.0%} of the worst waits. {rest}"
    )
    advice = TABLE[cause.key].advice
    if cause is Cause.SCHEDULED and not jobs.ledger.recorded:  # In logs, may be a dependency.
        advice = ADVICE["delay_or_parents"]
    return Finding("deferred", evidence, advice)


def _kept_waiting(jobs: JobWaits, lane: Ints, priority: int) -> Finding:
    """Explain why one priority level's jobs (`lane`) waited after they were ready to run."""
    worst = _worst(lane, jobs.wait[lane] - jobs.put_off[lane])
    seconds = jobs.parts[:, worst].sum(axis=1)
    once_due = " once due" if seconds[DEFERRED].any() else ""
    seconds[DEFERRED] = 0
    mean = duration(seconds.sum() / len(worst))
    opening = f"Its worst waits average {mean}{once_due}{_where(jobs, lane, worst)}."
    shares = seconds / (seconds.sum() or 1)
    held, queued, unseen = shares[HELD].sum(), shares[Cause.QUEUED], shares[Cause.UNSEEN]
    if unseen > 0.9:
        evidence = f"{opening} The log shows nothing running for {unseen:.0%} of that time."
        finding = Finding("held", evidence, TABLE["unseen"].advice)
    elif held + queued < 0.1:
        finding = Finding("none", f"{opening} That is pick-up, over several attempts.")
    elif held >= queued:
        finding = _held(jobs, shares, opening)
    else:
        if held >= 0.1:
            opening += f" {_name_holds(shares)}"
        evidence = f"{opening} The workers were busy for {queued:.0%} of it"
        finding = _queued(jobs, jobs.rows(worst), priority, evidence)
    if jobs.ledger.tick > 1:
        finding.doubt = "every time in the log is a whole minute, too coarse to show a free slot"
    if unseen > 0.5:
        finding.doubt = f"the log does not cover {unseen:.0%} of the worst waits"
    return finding


def _held(jobs: JobWaits, shares: Floats, opening: str) -> Finding:
    hold, slots, how = _greatest(shares, HELD), jobs.attribution.slots, _name_holds(shares)
    if hold is Cause.IDLE:
        how = f"Slots stood free for {shares[hold]:.0%} of that time, and no record says why."
        if slots.inferred:
            how += " The slots are counted by how many jobs ran at once at other times."
    finding = Finding("held", f"{opening} {how}", TABLE[hold.key].advice)
    if (incomplete := jobs.ledger.incomplete / len(jobs.wait)) > 0.05:
        finding.doubt = f"{incomplete:.0%} of the samples do not tell their run or deferrals"
    elif any(worker.shares for worker in slots.workers):
        finding.doubt = "a slot that looks free may have been running an any-node job"
    return finding


def _name_holds(shares: Floats) -> str:
    holds = sorted((c for c in FAMILIES["held"] if shares[c] >= 0.02), key=lambda c: -shares[c])
    named = [LABELS[c.key] + (f" {shares[c]:.0%}" if len(holds) > 1 else "") for c in holds]
    return f"They were held for {shares[HELD].sum():.0%} of that time ({', '.join(named)})."


def _where(jobs: JobWaits, lane: Ints, worst: Ints) -> str:
    """Name the queue with over half the `worst` jobs' waiting, if `lane` has several queues."""
    if len(jobs.waits_by("queue", lane)) == 1:
        return ""
    seconds = jobs.waits_by("queue", worst)
    queue = next(iter(seconds))
    return f", mostly on queue {queue}" if seconds[queue] > sum(seconds.values()) / 2 else ""


def _queued(jobs: JobWaits, rows: Ints, priority: int, evidence: str) -> Finding:
    """Explain waits for busy workers, by what ran meanwhile and by how long the lines lasted."""
    ledger, behind = jobs.ledger, jobs.attribution.occupants(rows)
    higher = sum(each.share for each in behind if each.priority > priority)
    lower = sum(each.share for each in behind if each.priority < priority)
    own = sum(each.share for each in behind if each.priority == priority)
    shares = {"this lane's own work": own, "higher lanes": higher, "lower lanes": lower}
    split = {who: f"{who} ({share:.0%})" for who, share in shares.items() if share >= 0.005}
    if behind:
        evidence += f", with {' and '.join(split.values() if len(split) > 1 else split)}"
        evidence += f": {name_occupants(behind, priority)}"
    hogs = [each for each in behind[:10] if each.task in ledger.hogs]
    verdict: Verdict = "starved" if higher >= _STARVING else "saturated"
    mostly_empty, lines = jobs.attribution.occupancy(rows) < 0.5, _lines(jobs, priority)
    in_line = lines.sum() / ((ledger.until - ledger.since) or 1)
    if sum(each.share for each in hogs) >= _HOGGING:
        tasks = " and ".join(dict.fromkeys(each.task for each in hogs[:3]))
        advice = ADVICE["hogs"].format(tasks=tasks)
    elif own >= _STARVING and in_line < _BURSTY and lines.max(initial=0) < _BRIEF:
        verdict, advice = "bursty", ADVICE["bursts"]
        evidence += f". Its jobs were in line for only {in_line:.1%} of the window"
    elif mostly_empty:
        advice = TABLE["other_jobs"].advice
    elif higher >= _STARVING:
        advice = ADVICE["starved"]
        slots = jobs.attribution.slots  # Only Sooner's own workers have --lane-share.
        if not slots.inferred and not all(worker.external for worker in slots.workers):
            advice += ADVICE["lane_share"]
    elif lower > own + higher:
        advice = ADVICE["lower_lanes"]
    else:
        advice = TABLE["queued"].advice + ADVICE["own_lane"] * (higher < 0.1)
    finding = Finding(verdict, f"{evidence}.", advice, behind=behind[:10])
    if not ledger.recorded and mostly_empty:
        finding.doubt = (
            "jobs started back to back but left most slots empty, and a log does not tell a "
            "worker at its top speed from a rate limit"
        )
    return finding


def _lines(jobs: JobWaits, priority: int) -> Floats:
    """Give the length of each period in which some job of this priority was ready and waiting."""
    attempts = jobs.ledger.attempts
    own = np.array([line.priority == priority for line in jobs.ledger.lines])[attempts.line]
    edges = edges_of(waits := Spans(attempts.ready[own], attempts.start[own]))
    periods = Spans.where(edges, waits.cover(edges[:-1]))
    return periods.ends - periods.starts


def name_occupants(behind: list[Occupant], priority: int) -> str:
    """Name up to three tasks that used most slot time, with their priority if not `priority`."""
    named = [each for each in behind[:3] if each.share >= 0.02 or each is behind[0]]
    return ", ".join(
        each.task
        + (f" in lane {each.lane}" if each.priority != priority else "")
        + (f" ({each.share:.0%})" if each.share < 0.995 else "")
        for each in named
    )
