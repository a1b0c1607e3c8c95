"""Options and output that the commands share."""

import functools
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

import click
import msgspec

from sooner.store import open_store
from sooner.support.text import printable

url_option = click.option(
    "--url",
    envvar="SOONER_URL",
    default="sooner.db",
    help="The store: a SQLite file or a postgresql:// URL. [default: $SOONER_URL, else sooner.db]",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def with_store(command: Callable[..., None]) -> Callable[..., None]:
    """Add --url, and pass the open store as the first argument. It never creates one."""

    @url_option
    @functools.wraps(command)
    def run(url: str, **options: Any) -> None:
        with closing(open_store(url, create=False)) as store:
            command(store, **options)

    return run


def print_json(value: object) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(value)))


def print_table(
    headers: Sequence[str],
    rows: Sequence[Sequence[object]],
    *,
    title: str = "",
    left: int = 1,
    whole: int = 0,
) -> None:
    """Print a table, if it has rows. Its first `left` columns are text, and the others figures.

    The first `whole` columns are never wrapped, so that they can be copied.
    """
    if not rows:
        return
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, header in enumerate(headers):
        table.add_column(
            Text(header),
            justify="left" if index < left else "right",
            overflow="fold",
            no_wrap=index < whole,
        )
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    console = Console()
    if not console.is_terminal:
        console.width = 1000  # a pipe or a file gets whole lines
    if title:
        console.print(Text(printable(title), style="bold"))
    console.print(table)
    console.print()
