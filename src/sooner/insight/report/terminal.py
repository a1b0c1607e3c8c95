"""Writes a report as plain text, 80 columns wide."""

import textwrap
from collections.abc import Iterator

from sooner.insight.report.summary import Summary
from sooner.insight.report.tables import WAITS, WaitTable, facts, findings, tables, waits
from sooner.insight.report.verdicts import MEANINGS
from sooner.support.text import count, printable

WIDTH = 80
MAX_ROWS = 40


class Report(Summary):
    """A summary that prints as tables and verdicts."""

    def __str__(self) -> str:
        return _text(self)


def _text(report: Summary) -> str:
    if report.samples:
        blocks = [[labelled(name, text) for name, text in facts(report)]]
        blocks += [list(_table(table)) for table in tables(report)]
    else:
        skipped = f" ({count(report.skipped, 'line')} skipped)" if report.skipped else ""
        blocks = [[f"no samples{skipped}"]]
    for lane in report.by_lane:
        title = labelled("", f"Lane {lane.lane}: {lane.verdict} ({MEANINGS[lane.verdict]})", 0)
        blocks.append([title, *(labelled(f"  {name}", text) for name, text in findings(lane))])
    blocks.append([labelled("Note", note) for note in report.notes])
    return joined(blocks)


def joined(blocks: list[list[str]]) -> str:
    return "\n\n".join("\n".join(block) for block in blocks if block)


def labelled(name: str, text: str, indent: int = 11) -> str:
    return textwrap.fill(
        printable(text),
        WIDTH,
        initial_indent=name.ljust(indent),
        subsequent_indent=" " * indent,
        break_on_hyphens=False,
        break_long_words=False,
    )


def _table(table: WaitTable) -> Iterator[str]:
    """Yield a table's lines. A name that is too long for its column gets a line of its own."""
    rows = [("", ["", *["wait"] * 4, "run", "run"]), (table.title, ["n", *WAITS, *WAITS[:2]])]
    blank, group = [""] * 7, ""
    for names, row in table.rows[:MAX_ROWS]:
        indent = "  " * (len(names) - 1)
        if indent and group != (group := names[0]):
            rows.append((printable(group), blank))
        name = printable(names[-1])
        if table.keys[-1] == "lane" and name.lstrip("-").isdigit():
            name = f"lane {name}"
        rows.append((indent + name, [f"{row.n:,}", *waits(row.wait), *waits(row.run)[:2]]))
        if row.deferred:
            never = [f"{row.n - row.deferred:,}", *waits(row.never_deferred), "", ""]
            rows.append((f"{indent}  deferred", [f"{row.deferred:,}", *blank[1:]]))
            rows.append((f"{indent}  never deferred", never))
    rows = [(name, [cell.replace(" ", "") for cell in cells]) for name, cells in rows]
    widths = [max(7, *(len(cells[at]) + 1 for _, cells in rows)) for at in range(7)]
    room = WIDTH - sum(widths)
    for index, (name, cells) in enumerate(rows):
        if len(name) > room and any(cells):
            yield name
            name = ""
        yield (name.ljust(room) + "".join(map(str.rjust, cells, widths))).rstrip()
        if index == 1:
            yield "-" * WIDTH
    if len(table.rows) > MAX_ROWS:
        yield f"and {len(table.rows) - MAX_ROWS:,} more, which --json and --html list"
