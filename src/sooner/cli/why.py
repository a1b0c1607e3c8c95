"""`sooner why`: why one job waits, or waited."""

import click

from sooner.cli.common import json_option, print_json, with_store
from sooner.store import Store


@click.command()
@click.argument("job")
@with_store
@json_option
def why(store: Store, job: str, as_json: bool) -> None:
    """Explain why a job is waiting, or where its time went.

    JOB is its id, as `sooner jobs` lists it.
    """
    from sooner import waits

    (print_json if as_json else click.echo)(waits.why(store, job))
