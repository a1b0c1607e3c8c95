"""`sooner copy`: move from SQLite to PostgreSQL."""

import click

from sooner.store import database_at
from sooner.support.text import printable


@click.command()
@click.argument("source")
@click.argument("target")
def copy(source: str, target: str) -> None:
    """Copy a SQLite store to PostgreSQL.

    SOURCE is the SQLite file, and TARGET a postgresql:// URL whose store holds no jobs. Jobs in
    every state are copied, with their history, what was learned, pauses and cron's last ticks:
    all of it or nothing. Stop SOURCE's workers and producers first. It is left as it is.
    """
    from sooner.store.maintenance.copy import copy_store

    jobs = copy_store(source, target)
    click.echo(
        printable(
            f"Copied {jobs:,} job(s) to {database_at(target).location}. Point every worker and"
            f" producer there: a worker on {source} would run its unfinished jobs again."
        )
    )
