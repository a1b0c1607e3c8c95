"""Words a report's facts and tables, for the terminal and the page alike."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from sooner.insight.causes import LABELS
from sooner.insight.report.jobs import Percentiles
from sooner.insight.report.summary import LaneRow, Summary, WaitRow
from sooner.support.text import count, duration

WAITS = ("p50", "p90", "p99", "max")
NO_TENANT = "(none)"


class WaitTable(NamedTuple):
    title: str
    keys: tuple[str, ...]
    rows: Sequence[tuple[tuple[str, ...], WaitRow]]


def tables(report: Summary) -> list[WaitTable]:
    by_queue = [((row.queue, row.lane), row) for row in report.by_queue]
    by_tenant = [((row.tenant or NO_TENANT,), row) for row in report.by_tenant]
    return [
        WaitTable("By queue and lane", ("queue", "lane"), by_queue),
        WaitTable("By task", ("task",), [((row.task,), row) for row in report.by_task]),
        WaitTable("By lane", ("lane",), [((row.lane,), row) for row in report.by_lane]),
        *([WaitTable("Top tenants", ("tenant",), by_tenant)] if by_tenant else []),
    ]


def waits(values: Percentiles) -> list[str]:
    return [duration(getattr(values, name)) for name in WAITS]


def moment(seconds: float, pattern: str = "%Y-%m-%d %H:%M:%S") -> str:
    return time.strftime(pattern, time.gmtime(seconds))


def shares(causes: dict[str, float]) -> str:
    total = sum(causes.values())
    named = [(LABELS[key], seconds / total) for key, seconds in causes.items()]
    return ", ".join(f"{label} {share:.0%}" for label, share in named if share >= 0.005)


def findings(lane: LaneRow) -> list[tuple[str, str]]:
    """List the (heading, text) pairs that the report prints for one priority level."""
    more = f" and {len(lane.tasks) - 3} more" if len(lane.tasks) > 3 else ""
    priority = f", with priority {lane.priority}" if lane.lane == str(lane.priority) else ""
    listed = {
        "Jobs": f"{lane.n:,} of {', '.join(lane.tasks[:3])}{more}{priority}",
        "Evidence": lane.evidence,
        "To do": lane.advice,
        "Caution": f"The question is open: {lane.doubt}." if lane.doubt else "",
    }
    return [(name, text) for name, text in listed.items() if text]


def _tenants(report: Summary) -> str:
    most = [row for row in report.by_tenant[:5] if row.slot_share >= 0.005]
    used = ", ".join(f"{row.tenant or NO_TENANT} {row.slot_share:.0%}" for row in most)
    return f"{report.tenants:,}{used and f'; slot time went to {used}'}" if report.tenants else ""


def facts(report: Summary) -> list[tuple[str, str]]:
    """List the report's overall (heading, text) pairs, leaving out those with no text."""
    samples = [count(report.samples, "job")]
    if report.folds is not None:
        samples.append(count(report.folds, "fold"))
    extras = {"still waiting": report.waiting, "repeats dropped": report.repeated}
    samples += [f"{number:,} {what}" for what, number in extras.items() if number]
    if report.skipped:
        samples.append(f"{count(report.skipped, 'other line')} skipped")
    window = load = ""
    if report.until > report.since and report.load:
        length = duration(report.until - report.since)
        window = f"{moment(report.since)} to {moment(report.until)} UTC ({length})"
        rate, busy, slots = report.load.jobs_per_second, report.load.busy_slots, report.load.slots
        pace = f"{rate:,.1f} jobs a second" if rate >= 1 else f"{rate * 60:.3g} jobs a minute"
        least = "at least " if report.load.inferred else ""
        load = f"{pace}; {busy:.2f} of {least}{round(slots, 1):g} slots busy on average"
    costs = [
        f"{duration(cost.seconds)} each in {cost.queue} ({cost.deferrals:,} seen)"
        for cost in report.deferral_costs
    ]
    deferred = any(lane.deferred for lane in report.by_lane)
    listed = {
        "Window": window,
        "Samples": ", ".join(samples),
        "Load": load,
        "Tenants": _tenants(report),
        "Floor": f"a wait of up to {duration(report.floor)} beside a free slot is only pick-up",
        "Deferrals": "; ".join(costs) or ("none over yet" if deferred else "none"),
        "Causes": shares(report.causes),
    }
    return [(name, text) for name, text in listed.items() if text]
