"""`sooner backup`, `restore` and `copy`: commands that work on a whole store."""

from pathlib import Path

import click

from sooner.cli.common import url_option
from sooner.store import database_at
from sooner.store.engines.sqlite import backup as backups
from sooner.store.maintenance.copy import copy_store
from sooner.support.text import count, printable


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@url_option
def backup(file: Path, url: str) -> None:
    """Back up a SQLite store to a new FILE.

    Workers and producers can stay up. FILE holds the whole store as it was at one instant.
    """
    jobs = backups.back_up(database_at(url, create=False), file)
    click.echo(printable(f"Backed up {count(jobs, 'job')} to {file}."))


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@url_option
@click.option("--yes", is_flag=True, help="Do not ask first.")
def restore(file: Path, url: str, yes: bool) -> None:
    """Replace a SQLite store with the backup in FILE.

    Workers and producers can stay up. Jobs enqueued since the backup are lost, and jobs that were
    unfinished at the time of the backup run again.
    """
    database = database_at(url)
    if not yes and Path(database.location).exists():
        click.confirm(printable(f"Replace all that {database.location} holds?"), abort=True)
    jobs = backups.restore(file, database)
    click.echo(printable(f"Restored {count(jobs, 'job')} to {database.location}."))


@click.command()
@click.argument("source")
@click.argument("target")
def copy(source: str, target: str) -> None:
    """Copy a SQLite store to PostgreSQL.

    SOURCE is the SQLite file, and TARGET a postgresql:// URL whose store holds no jobs. The copy is
    all or nothing. It includes every job and its history, learned run times, pauses and when each
    cron schedule last fired. Stop SOURCE's workers and producers first. SOURCE is not changed.
    """
    jobs = copy_store(source, target)
    advice = f"Point every worker and producer there: a worker on {source} would rerun its jobs."
    click.echo(printable(f"Copied {jobs:,} job(s) to {database_at(target).location}. {advice}"))
