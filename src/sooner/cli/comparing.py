"""The options and the output that `simulate`, `replay` and `demo` share."""

import shutil
import sys
import textwrap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import click

from sooner.cli.common import bundled, json_option, print_json, print_table
from sooner.cli.outputs import html_option, open_output, schedule_option
from sooner.cli.policy_options import policy_options
from sooner.cli.trace_options import Source, trace_options
from sooner.scheduling.policies import Settings
from sooner.support.text import printable

if TYPE_CHECKING:
    from sooner.traces.comparison import Comparison
    from sooner.traces.formats.history import Auto
    from sooner.traces.scores import Timetable
    from sooner.traces.trace import Trace


def positive(text: str) -> float:
    if not 1e-6 <= (value := click.FLOAT(text)) <= 1e9:
        raise click.BadParameter(f"give a number from 0.000001 to 1e9, not {value}")
    return float(value)


class Request(NamedTuple):
    """What the user asks of `simulate` or `replay`, apart from the slots."""

    source: Source
    named: tuple[str, ...]  # The policies that --policy named.
    tuning: Settings
    load: float | None
    size: str | None
    by_key: bool
    as_json: bool
    html: Path | None
    schedule: Path | None

    def trace(self, slots: int, auto: "Auto | None" = None) -> "Trace":
        """Read the trace. Without --size, `auto` says which jobs' arguments to read."""
        if self.schedule and len(set(self.named)) > 1:
            raise click.UsageError("--schedule holds one policy's start times: give one --policy")
        self.source.protect(self.html, self.schedule)
        trace = self.source.read("all" if self.size else auto)
        return trace.at_load(self.load, slots) if self.load else trace

    def save_schedule(self, policy: str, trace: "Trace", timetable: "Timetable") -> None:
        """Write a run's start times, if --schedule asks for those of its policy."""
        from sooner.traces.formats.csv import write_schedule

        if self.schedule and policy in (self.named or ["learned"]):
            with open_output(self.schedule) as file:
                write_schedule(trace, timetable.starts, file)


# The command has a --policy option of its own, called `named`.
request_options = bundled(
    "request",
    Request,
    click.option(
        "--load",
        type=positive,
        metavar="FLOAT",
        help="Stretch the arrivals so that the work fills this share of the slots' time, like 0.9.",
    ),
    click.option(
        "--size",
        type=click.Choice(["auto"]),
        help='Learn hints from the jobs\' arguments, as size="auto" does. A CSV file holds them '
        "in a column `args`.",
    ),
    click.option("--by-key", is_flag=True, help="Group jobs by key, not by length."),
    json_option,
    html_option,
    schedule_option,
    policy_options,
    trace_options,
)


def show(
    comparison: "Comparison", as_json: bool, html: Path | None, by_key: bool, brief: bool = False
) -> None:
    """Print a comparison, and write its page. If `brief`, print only its first table and advice."""
    from sooner.traces.advice import introduce, on_predictability
    from sooner.traces.page import page
    from sooner.traces.tables import tables

    if html:
        html.write_text(page(comparison, by_key), encoding="utf-8")
    if as_json:
        print_json(comparison)
        return
    if not brief:
        say(introduce(comparison))
    for table in list(tables(comparison, by_key))[: 1 if brief else None]:
        print_table(table.headers, table.rows, title=table.title, left=table.left)
        say(table.legend)
    if not brief:
        say(on_predictability(comparison.predictability))
    for advice in comparison.advice:
        say(advice, bold=True)


def say(paragraph: str, bold: bool = False, err: bool = False) -> None:
    width = min(shutil.get_terminal_size().columns, 100)
    lines = textwrap.fill(printable(paragraph), width, break_on_hyphens=False)
    click.secho(lines + "\n", bold=bold or None, err=err)


@contextmanager
def progress(titles: Sequence[str], total: int) -> Iterator[list[Callable[[int], None]]]:
    """Show a bar for each title in a terminal, and give functions that take the jobs done."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TimeElapsedColumn

    count = "{task.completed:>7,} of {task.total:,} jobs"
    columns = "{task.description}", BarColumn(), count, TimeElapsedColumn()
    console = Console(stderr=True, quiet=not sys.stderr.isatty())
    with Progress(*columns, console=console, transient=True, refresh_per_second=5) as bars:
        tasks = [bars.add_task(title, total=total) for title in titles]
        yield [partial(lambda task, done: bars.update(task, completed=done), t) for t in tasks]
