"""`sooner why` and `sooner report`: why one job waits, and where all the waiting time went."""

from contextlib import closing
from pathlib import Path

import click

from sooner import waits
from sooner.cli.common import json_option, print_json, seconds, since_option, url_option, with_store
from sooner.cli.outputs import html_option
from sooner.store import Store, open_store


@click.command()
@click.argument("job")
@with_store
@json_option
def why(store: Store, job: str, as_json: bool) -> None:
    """Explain why a job is waiting, or where its time went.

    JOB is the job's id, as `sooner jobs` lists it.
    """
    (print_json if as_json else click.echo)(waits.why(store, job))


def _group(text: str) -> tuple[str, str]:
    """Parse NAME=PATTERN into (pattern, name). A bare NAME is used as the pattern too."""
    name, _, pattern = text.partition("=")
    if not name:
        raise click.BadParameter(f"give NAME=PATTERN, such as 'gpu=gpu-*', not {text!r}")
    return pattern or name, name


@click.command()
@click.argument("files", metavar="[FILE]...", nargs=-1)
@url_option
@since_option("Leave out jobs that finished before this")
@click.option(
    "--floor",
    metavar="SECONDS",
    type=seconds,
    help="How long a free slot may take to pick a job up. [default: 0.1; 2 for Shaken Fist]",
)
@click.option(
    "--group",
    metavar="NAME=PATTERN",
    multiple=True,
    type=_group,
    help="Count the queues that match a shell pattern as one class. Repeatable.",
)
@json_option
@html_option
def report(
    files: tuple[str, ...],
    url: str,
    since: float | None,
    floor: float | None,
    group: tuple[tuple[str, str], ...],
    as_json: bool,
    html: Path | None,
) -> None:
    """Show why jobs waited, with a diagnosis, such as "starved", for each priority level.

    Reads the store, or else each FILE: a log from `sooner worker --log-format json` or from the
    cloud platform Shaken Fist, plain or gzipped, or - for standard input.
    """
    groups: dict[str, str] = {}
    for pattern, name in group:
        groups.setdefault(pattern, name)
    if files:
        found = waits.report_logs(files, since=since, floor=floor, groups=groups)
    else:
        with closing(open_store(url, create=False)) as store:
            found = waits.report(store, since=since, floor=floor, groups=groups)
    if html:
        from sooner.insight.report.page import page

        html.write_text(page(found, ", ".join(files) or store.location), encoding="utf-8")
    (print_json if as_json else click.echo)(found)
