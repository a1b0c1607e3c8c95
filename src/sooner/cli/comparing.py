"""What `simulate`, `replay` and `demo` share: their options for output, and the output itself."""

import math
import shutil
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from sooner.cli.common import print_json, print_table
from sooner.support.text import duration, printable

if TYPE_CHECKING:
    from sooner.traces.comparison import Comparison
    from sooner.traces.tables import Table

MAX_SLOTS = 1_000_000


def positive(context: click.Context, option: click.Parameter, value: float | None) -> float | None:
    if value is not None and not (math.isfinite(value) and 1e-6 <= value <= 1e9):
        raise click.BadParameter(f"give a number from 0.000001 to 1e9, not {value}")
    return value


load_option = click.option(
    "--load",
    type=float,
    callback=positive,
    help="Stretch the arrivals so that the work fills this share of the slots' time, such as 0.9.",
)
size_option = click.option(
    "--size",
    type=click.Choice(["auto"]),
    help='Learn hints from the jobs\' arguments, as size="auto" does. A CSV file holds them in a '
    "column `args`.",
)
by_key_option = click.option("--by-key", is_flag=True, help="Group jobs by key, not by length.")


def scheduled_policy(named: Sequence[str], schedule: Path | None) -> str | None:
    """The policy whose start times are to be written."""
    if schedule and len(set(named)) > 1:
        raise click.UsageError("--schedule holds the start times of one policy: give one --policy")
    return next(iter(named), "learned") if schedule else None


def show(comparison: "Comparison", as_json: bool, html: Path | None, by_key: bool) -> None:
    from sooner.traces.advice import describe
    from sooner.traces.tables import tables

    save(comparison, html, by_key)
    if as_json:
        print_json(comparison)
        return
    facts = f"{comparison.jobs:,} jobs of {comparison.keys:,} keys in {duration(comparison.span)}."
    say(" ".join([f"Trace: {comparison.source}, {facts}", *comparison.notes]))
    for table in tables(comparison, by_key):
        show_table(table)
    say(describe(comparison.predictability))
    for advice in comparison.advice:
        say(advice, bold=True)


def save(comparison: "Comparison", html: Path | None, by_key: bool) -> None:
    if html:
        from sooner.traces.page import page

        html.write_text(page(comparison, by_key), encoding="utf-8")


def show_table(table: "Table") -> None:
    print_table(table.headers, table.rows, title=table.title, left=table.left)
    say(table.legend)


def say(paragraph: str, bold: bool = False, err: bool = False) -> None:
    width = min(shutil.get_terminal_size().columns, 100)
    lines = textwrap.fill(printable(paragraph), width, break_on_hyphens=False)
    click.secho(lines + "\n", bold=bold or None, err=err)
