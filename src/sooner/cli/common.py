"""Options and output that the commands share."""

import functools
import inspect
import re
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from datetime import UTC, datetime
from typing import Any, Literal

import click
import msgspec

from sooner.codec.secrets import masked
from sooner.store import open_store
from sooner.support.text import UNIT_WORDS, UNITS, printable

Command = Callable[..., None]
Decorator = Callable[[Command], Command]

_SECONDS = {word: UNITS[unit] for word, unit in UNIT_WORDS.items()}
_SECONDS |= {"": 1, "m": 60, "d": 86400, "w": 7 * 86400}

url_option = click.option(
    "--url",
    envvar="SOONER_URL",
    default="sooner.db",
    help="The store: a SQLite file or a postgresql:// URL. [default: $SOONER_URL, else sooner.db]",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def bundled(name: str, make: Callable[..., object], *options: Decorator) -> Decorator:
    """Return a decorator that adds `options` to a command, and passes them as one argument.

    `make` is called with the values that its parameters name, and the command gets its result as
    `name`. For example, --queue and --task become one `Selection`. Bundles can be nested.
    """
    taken = list(inspect.signature(make).parameters)

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(*args: object, **values: object) -> None:
            bundle = make(**{key: values.pop(key) for key in taken})
            command(*args, **values, **{name: bundle})

        decorated: Command = run
        for option in reversed(options):
            decorated = option(decorated)
        return decorated

    return decorate


def seconds(text: str) -> float:
    """Read a duration such as 2, 0.5s or 6h."""
    found = re.fullmatch(r"(\d{0,9}\.\d+|\d{1,7}) *([a-z]*)", text.strip().lower())
    if not found or found[2] not in _SECONDS:
        raise click.BadParameter(f"give a duration such as 2, 0.5s or 50ms, not {text!r}")
    return float(found[1]) * _SECONDS[found[2]]


def _moment(text: str) -> float:
    """Read an age or an ISO 8601 time as seconds since the epoch. A time with no zone is UTC."""
    with suppress(click.BadParameter):
        return time.time() - seconds(text)
    with suppress(ValueError):
        at = datetime.fromisoformat(text)
        return at.replace(tzinfo=at.tzinfo or UTC).timestamp()
    raise click.BadParameter(
        f"give an age such as 90s, 15m, 6h or 2d, or a time such as 2026-08-23T08:00, not {text!r}"
    )


def since_option(meaning: str) -> Decorator:
    text = f"{meaning}: an age (15m, 6h, 2d) or a time (UTC)."
    return click.option("--since", metavar="WHEN", type=_moment, help=text)


def with_store(command: Command) -> Command:
    """Add --url, and pass the open store as the first argument. A missing store is an error."""

    @url_option
    @functools.wraps(command)
    def run(url: str, **options: Any) -> None:
        with closing(open_store(url, create=False)) as store:
            command(store, **options)

    return run


def print_json(value: object) -> None:
    click.echo(masked(msgspec.json.format(msgspec.json.encode(value)).decode()))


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
    for at, header in enumerate(headers):
        side: Literal["left", "right"] = "left" if at < left else "right"
        table.add_column(Text(header), justify=side, overflow="fold", no_wrap=at < whole)
    for row in rows:
        cells = (f"{cell:,}" if isinstance(cell, int) else str(cell) for cell in row)
        table.add_row(*(Text(printable(cell)) for cell in cells))
    console = Console()
    if not console.is_terminal:
        console.width = 1000  # A pipe or a file gets whole lines.
    if title:
        console.print(Text(printable(title), style="bold"))
    console.print(table)
    console.print()
