"""Values as the dashboard's templates show them."""

import math
from collections.abc import Sequence
from decimal import Decimal
from urllib.parse import urlencode

import msgspec

from sooner.core.attempts import Failure
from sooner.insight.causes import LABELS, TABLE
from sooner.insight.report.page import TONES
from sooner.insight.report.summary import LaneRow
from sooner.insight.report.tables import moment, shares
from sooner.insight.report.verdicts import MEANINGS
from sooner.insight.schedules import missed_ticks
from sooner.insight.status import KindStatus
from sooner.scheduling.auto.recipe import label_name
from sooner.store.jobs.failures import inner_errors, origin
from sooner.store.queries.browsing import Listing
from sooner.support.text import count, duration, one_line, printable

__all__ = [
    "LABELS",
    "MEANINGS",
    "TONES",
    "count",
    "inner_errors",
    "label_name",
    "missed_ticks",
    "moment",
    "origin",
    "shares",
]

MAX_SHOWN = 20_000  # a job's page shows this many bytes of its arguments, and of its result
RELATIONS = {
    "parents": "Jobs that it comes after",
    "children": "Jobs that come after it",
    "members": "Jobs that it enqueued or joined",
    "flows": "Jobs that enqueued or joined it",
    "folded": "Jobs that were folded into it",
}


def link(root: str, path: str = "", /, **query: object) -> str:
    given = {name: value for name, value in query.items() if value}
    return f"{root}/{path}?{urlencode(given)}" if given else f"{root}/{path}"


def number(value: float) -> str:
    return f"{value:,.0f}"


def compact(value: float) -> str:
    if value >= 10**15:
        return f"{Decimal(value):.2e}"  # Decimal, as the int may be too large for a float
    for unit, size in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if value >= size:
            return f"{float(f'{value / size:.3g}'):g}{unit}"
    return f"{value:.3g}"


def due(at: float, now: float) -> str:
    when = f"in {duration(at - now)}" if at > now else ago(now - at)
    return f"{when}, at {moment(at)} UTC"


def ago(seconds: float) -> str:
    """Say how long ago something was, in coarse units so that a live page does not flicker."""
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f} {unit} ago"
    return f"{seconds:.0f} s ago" if seconds >= 2 else "just now"


def span(seconds: float) -> str:
    return {60.0: "1 min", 3600.0: "1 h", 86400.0: "1 d"}.get(seconds) or duration(seconds)


def line(error: Failure | str | None, length: int = 200) -> str:
    text = str(error or "")
    return one_line(text[:length]) + "…" * (len(text) > length)


def awaited(wait: str) -> str:
    """Put a value of `Selection.waiting_for` into words."""
    kind, _, name = wait.partition(":")
    message = f"the message {name!r}" if name else "a message"
    return {"sleep": "the end of a sleep", "join": "other jobs"}.get(kind, message)


def why_blocked(job: Listing) -> str:
    if job.waits:
        return f"Waits for {', '.join(map(awaited, job.waits))}"
    return TABLE[job.blocked_by].sentence.capitalize() if job.blocked_by else ""


def brief(value: object) -> str:
    return printable(msgspec.json.encode(value).decode(errors="ignore"))


def json(given: object) -> str:
    value = given if isinstance(given, bytes) else msgspec.json.encode(given)
    if len(value) <= MAX_SHOWN:
        return printable(msgspec.json.format(value).decode(), lines=True)
    start = value[:MAX_SHOWN].decode(errors="ignore")
    return f"{printable(start, lines=True)}\n… and {len(value) - MAX_SHOWN:,} bytes more"


def trace(error: Failure) -> str:
    """Return the traceback, preceded by the error unless the traceback has its message already."""
    whole = error.traceback if error.message in error.traceback else f"{error}\n\n{error.traceback}"
    return printable(whole.strip() or str(error), lines=True)


def some(names: Sequence[str] | None, noun: str) -> str:
    if names is None:
        return "all"
    return ", ".join(names) if len(names) < 4 else count(len(names), noun)


def log_place(seconds: float) -> float:
    """Say where a run time falls, in percent, on a logarithmic scale from 1 ms to 100 s."""
    return round(min(100, max(2, (math.log10(max(seconds, 1e-9)) + 3) / 5 * 100)), 1)


def worst_first(lanes: list[LaneRow]) -> list[LaneRow]:
    order = ("starved", "saturated", "held", "bursty", "deferred", "none")
    return sorted(lanes, key=lambda lane: order.index(lane.verdict))


def busiest(kinds: list[KindStatus], start: int, most: int) -> list[tuple[str, KindStatus]]:
    """Return a page of a task's job classes, ranked by job count, each with a display name."""
    queues, lanes = {kind.queue for kind in kinds}, {kind.priority for kind in kinds}
    ranked = sorted(enumerate(kinds), key=lambda pair: -pair[1].runs - pair[1].ready)
    named = []
    for _, kind in sorted(ranked[start : start + most]):
        parts = [
            f"queue {kind.queue}" if len(queues) > 1 else "",
            f"priority {kind.priority}" if len(lanes) > 1 else "",
            label_name(kind.label),
            "size {}\N{EN DASH}{}".format(*map(compact, kind.sizes)) if kind.sizes else "",
        ]
        named.append((", ".join(filter(None, parts)) or "no label or size", kind))
    return named
