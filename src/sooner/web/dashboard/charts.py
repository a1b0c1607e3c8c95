"""The dashboard's plots. Times are shown as ages, so that they need no time zone."""

from collections.abc import Sequence

from markupsafe import Markup

from sooner.insight.causes import FAMILIES, LABELS
from sooner.insight.explanation import TimelineEntry
from sooner.insight.report.summary import Series, TaskRow
from sooner.pages import plots, render
from sooner.pages.axes import SECONDS, Axis, Unit
from sooner.store.queries.browsing import Traffic
from sooner.web.dashboard import formatting

_AGO = Unit(lambda t: f"\N{MINUS SIGN}{formatting.span(-t)}" if t else "now", is_time=True)
_COUNT = Unit(formatting.compact)


def throughput(traffic: Traffic) -> Markup:
    step = traffic.edges[1] - traffic.edges[0]
    unit, seconds = ("second", 1) if max(traffic.succeeded) >= step else ("minute", 60)
    layers = {
        name: _twice([count * seconds / step for count in counts])
        for name, counts in (("succeeded", traffic.succeeded), ("failed", traffic.failed))
    }
    xs = _twice([edge - traffic.edges[-1] for edge in traffic.edges])[1:-1]
    return plots.areas(f"Jobs finished per {unit}", xs, layers, x=_AGO, y=_COUNT)


def backlog(traffic: Traffic) -> Markup:
    xs = [edge - traffic.edges[-1] for edge in traffic.edges]
    title = "Jobs ready to run" + (" (from a sample)" if traffic.sampled else "")
    return plots.areas(title, xs, {"ready": traffic.ready}, x=_AGO, y=_COUNT)


def waits_over_time(series: Series) -> Markup:
    buckets = len(series.jobs)
    xs = _twice([(at - buckets) * series.step for at in range(buckets + 1)])[1:-1]
    layers = {_name(family): _twice(series.seconds[family]) for family in _shown(series.seconds)}
    when = "when enqueued; the first step holds all earlier jobs"
    return plots.areas("Mean wait, by cause", xs, layers, x=_AGO, x_title=when)


def waits_by_task(rows: Sequence[TaskRow]) -> Markup:
    rows = sorted(rows, key=lambda row: -sum(row.causes.values()) / row.n)
    means = {
        family: [sum(row.causes.get(cause.key, 0) for cause in causes) / row.n for row in rows]
        for family, causes in FAMILIES.items()
    }
    layers = {_name(family): means[family] for family in _shown(means)}
    return plots.bars("Mean wait, by task", [row.task for row in rows], layers, stacked=True)


def timeline(entries: Sequence[TimelineEntry]) -> Markup:
    """Draw a job's history as one bar: waits split by cause, and runs. Tiny parts are widened."""
    names = [*FAMILIES, "running"]
    spans = []
    for entry in entries:
        for colour, causes in enumerate(FAMILIES.values()):
            keys = [cause.key for cause in causes if cause.key in entry.causes]
            spans += [(colour, LABELS[key], entry.causes[key]) for key in keys]
        if entry.run is not None:
            spans.append((names.index("running"), "running", entry.run))
    least = sum(seconds for _, _, seconds in spans) / 250 or 1
    axis = Axis(0, sum(max(seconds, least) for _, _, seconds in spans), SECONDS)
    parts, start = [], 0.0
    for colour, name, seconds in spans:
        length = max(seconds, least)
        parts.append((colour, axis.place(start), axis.place(length), name, seconds))
        start += length
    legend = [(colour, _name(names[colour])) for colour in sorted({span[0] for span in spans})]
    return Markup(render("web/dashboard/templates/timeline.html", parts=parts, legend=legend))


def _shown(seconds: dict[str, list[float]]) -> list[str]:
    return [family for family in FAMILIES if family != "unseen" or any(seconds[family])]


def _name(family: str) -> str:
    return "not seen" if family == "unseen" else LABELS.get(family, family)


def _twice(values: Sequence[float]) -> list[float]:
    """Repeat each value for both edges of its time bucket, so that it plots as a flat step."""
    return [value for value in values for _ in range(2)]
