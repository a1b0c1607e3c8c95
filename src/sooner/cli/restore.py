"""`sooner restore`: put a backup in a SQLite store's place."""

from pathlib import Path

import click

from sooner.cli.common import url_option
from sooner.store import database_at
from sooner.store.engines.sqlite import backup
from sooner.support.text import count, printable


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@url_option
@click.option("--yes", is_flag=True, help="Do not ask first.")
def restore(file: Path, url: str, yes: bool) -> None:
    """Replace a SQLite store with the backup in FILE.

    Workers and producers can stay up. Jobs enqueued since the backup are lost, and jobs that were
    unfinished then run again.
    """
    database = database_at(url)
    if not yes and Path(database.location).exists():
        click.confirm(printable(f"Replace all that {database.location} holds?"), abort=True)
    jobs = backup.restore(file, database)
    click.echo(printable(f"Restored {count(jobs, 'job')} to {database.location}."))
