"""`sooner report`: where waiting time went, from the store or from logs."""

from contextlib import closing
from pathlib import Path

import click

from sooner.cli.common import json_option, moment, print_json, seconds, url_option
from sooner.cli.outputs import html_option
from sooner.store import open_store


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
    type=moment,
    help="Leave out jobs that finished before this: an age (15m, 6h, 2d) or a time (UTC).",
)
@click.option(
    "--floor",
    metavar="SECONDS",
    type=seconds,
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

        html.write_text(page(found, ", ".join(files) or store.location), encoding="utf-8")
    (print_json if as_json else click.echo)(found)
