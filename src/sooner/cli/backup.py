"""`sooner backup`: a consistent copy of a SQLite store."""

from pathlib import Path

import click

from sooner.cli.common import url_option
from sooner.store import database_at
from sooner.store.engines.sqlite.backup import back_up
from sooner.support.text import count, printable


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@url_option
def backup(file: Path, url: str) -> None:
    """Back a SQLite store up to a new FILE.

    Workers and producers can stay up. FILE holds the whole store as it was at one instant.
    """
    jobs = back_up(database_at(url, create=False), file)
    click.echo(printable(f"Backed up {count(jobs, 'job')} to {file}."))
