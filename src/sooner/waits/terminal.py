"""Reports and explanations as plain text, 80 columns wide."""

import textwrap
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from sooner.text import count, duration, printable
from sooner.waits.causes import LABELS
from sooner.waits.summary import Report
from sooner.waits.tables import WAITS, WaitTable, facts, findings, moment, tables, waits
from sooner.waits.verdicts import MEANINGS, name_occupants

if TYPE_CHECKING:
    from sooner.waits.explanation import Explanation, Step

WIDTH = 80
MAX_ROWS = 40
MAX_STEPS = 20


def report_text(report: Report) -> str:
    if report.samples:
        blocks = [[_labelled(name, text) for name, text in facts(report)]]
        blocks += [list(_table(table)) for table in tables(report)]
    else:
        skipped = f" ({count(report.skipped, 'line')} skipped)" if report.skipped else ""
        blocks = [[f"no samples{skipped}"]]
    for lane in report.by_lane:
        title = _labelled("", f"Lane {lane.lane}: {lane.verdict} ({MEANINGS[lane.verdict]})", 0)
        blocks.append([title, *(_labelled(f"  {name}", text) for name, text in findings(lane))])
    blocks.append([_labelled("Note", note) for note in report.notes])
    return _joined(blocks)


def _joined(blocks: list[list[str]]) -> str:
    return "\n\n".join("\n".join(block) for block in blocks if block)


def _labelled(name: str, text: str, indent: int = 11) -> str:
    return textwrap.fill(
        printable(text),
        WIDTH,
        initial_indent=name.ljust(indent),
        subsequent_indent=" " * indent,
        break_on_hyphens=False,
        break_long_words=False,
    )


def _table(table: WaitTable) -> Iterator[str]:
    """Jobs never deferred get a line of their own where they differ, and so does a long name."""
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


def explanation_text(found: "Explanation") -> str:
    title = f"Job {found.id}: {found.task}, queue {found.queue}, lane {found.priority}"
    told = {"Waited": f"{duration(found.wait)}: {_parts(found.causes)}" if found.causes else ""}
    told["Behind"] = name_occupants(found.behind, found.priority)
    told["Blocked by"] = ", ".join(f"{id_} ({state})" for id_, state in found.waiting_for.items())
    if found.ahead:
        named = [
            f"{each.jobs:,} of {each.task} in lane {each.lane}"
            + (f" ({duration(each.seconds)} of work)" if each.seconds else "")
            for each in found.ahead[:3]
        ]
        total = count(sum(each.jobs for each in found.ahead), "job")
        told["Ahead"] = named[0] if len(named) == 1 else f"{total}, chiefly {', '.join(named)}"
    if found.estimated_start is not None:
        left = found.estimated_start - found.at
        when = f"in about {duration(left)}, at {moment(found.estimated_start)} UTC"
        told["Start"] = when if left > 0 else "at any moment"
    elif found.cause == "queued":
        told["Start"] = "no estimate until some job has finished"
    predicted = f"predicted {duration(found.predicted)}" if found.predicted else "no prediction"
    if found.run is not None:
        told["Run"] = f"{duration(found.run)}; {predicted}"
    elif found.predicted:
        told["Run"] = predicted
    if found.folds:
        told["Folds"] = f"this run also stands for {count(found.folds, 'other job')}"
    return _joined(
        [
            [_labelled("", title, 0), _labelled("", found.summary, 0)],
            [_labelled(name, text) for name, text in told.items() if text],
            list(_timeline(found.timeline)),
        ]
    )


def _parts(causes: dict[str, float]) -> str:
    """Name the causes that took a hundredth or more."""
    chief = {
        key: seconds for key, seconds in causes.items() if seconds >= sum(causes.values()) / 100
    }
    return ", ".join(
        LABELS[key] + (f" {duration(seconds)}" if len(chief) > 1 else "")
        for key, seconds in chief.items()
    )


def _timeline(steps: Sequence["Step"]) -> Iterator[str]:
    def event(at: float, text: str) -> str:
        return _labelled(f"{moment(at, '%H:%M:%S')}.{int(at % 1 * 1000):03}", text, 14)

    yield f"Timeline, from {moment(steps[0].since, '%Y-%m-%d')} (UTC)"
    for number, step in enumerate(steps, 1):
        if 1 < number <= len(steps) - MAX_STEPS:
            if number == 2:
                yield _labelled("...", count(len(steps) - MAX_STEPS - 1, "more attempt"), 14)
            continue
        opening = "enqueued; " if number == 1 else ""
        verb = "has waited" if step.started_at is None and not step.ending else "waited"
        causes = f": {_parts(step.causes)}" if step.causes and len(steps) > 1 else ""
        yield event(step.since, f"{opening}{verb} {duration(step.wait)}{causes}")
        retold = number == len(steps)  # the summary has the last error
        ending = f"{step.ending} ({step.error})" if step.error and not retold else step.ending
        if step.started_at is not None:
            ran = f"ran {duration(step.run)}: {ending}" if ending else "is running"
            yield event(step.started_at, f"attempt {number} {ran}")
        elif ending:
            yield event(step.since + step.wait, ending)
