"""`sooner report`: where waiting time went, from the store or from logs."""

import re
import time
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import click

from sooner.cli.common import json_option, print_json, url_option
from sooner.cli.outputs import html_option
from sooner.store import open_store

_SECONDS = {"ms": 1e-3, "s": 1, "": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 604800}


def _duration(text: str) -> float | None:
    found = re.fullmatch(r"(\d{0,9}\.\d+|\d{1,7}) *([a-z]*)", text.strip().lower())
    return float(found[1]) * _SECONDS[found[2]] if found and found[2] in _SECONDS else None


def parse_since(context: click.Context, option: click.Parameter, text: str | None) -> float | None:
    """Turn an age or a date into seconds since the epoch."""
    if text is None:
        return None
    if (age := _duration(text)) is not None:
        return time.time() - age
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise click.BadParameter(
            f"give an age such as 90s, 15m, 6h or 2d, or a time such as 2026-08-23T08:00, "
            f"not {text!r}"
        ) from None
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


def _floor(context: click.Context, option: click.Parameter, text: str | None) -> float | None:
    if text is not None and _duration(text) is None:
        raise click.BadParameter(f"give a duration such as 2, 0.5s or 50ms, not {text!r}")
    return None if text is None else _duration(text)


def _groups(
    context: click.Context, option: click.Parameter, texts: tuple[str, ...]
) -> dict[str, str]:
    groups: dict[str, str] = {}
    for text in texts:
        name, _, pattern = text.partition("=")
        if not name:
            raise click.BadParameter(f"give NAME=PATTERN, such as 'gpu=gpu-*', not {text!r}")
        groups.setdefault(pattern or name, name)
    return groups


@click.command()
@click.argument("files", metavar="[FILE]...", nargs=-1)
@url_option
@click.option(
    "--since",
    metavar="WHEN",
    callback=parse_since,
    help="Leave out jobs that finished before this: an age (15m, 6h, 2d) or a time (UTC).",
)
@click.option(
    "--floor",
    metavar="SECONDS",
    callback=_floor,
    help="How long a free slot may take to pick a job up. [default: 0.1; 2 for Shaken Fist]",
)
@click.option(
    "--group",
    "groups",
    metavar="NAME=PATTERN",
    multiple=True,
    callback=_groups,
    help="Count the queues that match a shell pattern as one class. Repeatable.",
)
@json_option
@html_option
def report(
    files: tuple[str, ...],
    url: str,
    since: float | None,
    floor: float | None,
    groups: dict[str, str],
    as_json: bool,
    html: Path | None,
) -> None:
    """Show where waiting time went, with a verdict for each lane.

    Reads the store, or else each FILE: a log of `sooner worker --log-format json` or of Shaken
    Fist, plain or gzipped, or - for standard input.
    """
    from sooner import waits

    if files:
        found = waits.report_logs(files, since=since, floor=floor, groups=groups)
    else:
        with closing(open_store(url, create=False)) as store:
            found = waits.report(store, since=since, floor=floor, groups=groups)
    if html:
        from sooner.insight.report.page import page

        html.write_text(
            page(found, ", ".join(files) if files else store.location), encoding="utf-8"
        )
    (print_json if as_json else click.echo)(found)
