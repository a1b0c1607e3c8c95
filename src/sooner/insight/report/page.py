"""Writes a report as one self-contained HTML page."""

from collections.abc import Iterator

from markupsafe import Markup

from sooner.insight.causes import LABELS
from sooner.insight.report.summary import Series, Summary
from sooner.insight.report.tables import WAITS, WaitTable, facts, findings, tables, waits
from sooner.insight.report.verdicts import MEANINGS
from sooner.pages import plots, render
from sooner.pages.axes import utc
from sooner.support.text import printable

HEADERS = ("n", "deferred", *(f"wait {name}" for name in WAITS), "run p50", "run p90")
TONES = {"none": "good", "deferred": "muted", "bursty": "muted", "held": "warn"}
TONES |= {"saturated": "bad", "starved": "bad"}


def plot(title: str, series: Series) -> Markup:
    """Plot mean wait by cause, flat across each time bucket, so that empty buckets show as gaps."""
    steps = range(len(series.jobs))
    xs = [series.since + (step + side) * series.step for step in steps for side in (0, 1)]
    layers = {
        LABELS.get(family, family): [value for value in values for _ in range(2)]
        for family, values in series.seconds.items()
        if family != "unseen" or any(values)
    }
    unit = utc(xs[-1] - xs[0])
    return plots.areas(title, xs, layers, x=unit, x_title="when the jobs were enqueued (UTC)")


def _rows(table: WaitTable) -> Iterator[tuple[str, ...]]:
    for names, row in table.rows:
        counts = (f"{row.n:,}", f"{row.deferred:,}")
        yield (*map(printable, names), *counts, *waits(row.wait), *waits(row.run)[:2])
        if row.deferred:
            title = (*[""] * (len(names) - 1), "\N{EM SPACE}never deferred")
            yield (*title, f"{row.n - row.deferred:,}", "", *waits(row.never_deferred), "", "")


def page(report: Summary, source: str) -> str:
    grids = [(table.title, table.keys, _rows(table)) for table in tables(report)]
    return render(
        "insight/report/page.html",
        report=report,
        source=source,
        facts=facts(report),
        findings=findings,
        grids=grids,
        headers=HEADERS,
        meanings=MEANINGS,
        plot=plot,
        tones=TONES,
    )
