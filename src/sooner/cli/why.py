"""`sooner why`: why one job waits, or waited."""

from contextlib import closing

import click

from sooner.cli.common import json_option, print_json, url_option


@click.command()
@click.argument("job")
@url_option
@json_option
def why(job: str, url: str, as_json: bool) -> None:
    """Explain why a job is waiting, or where its time went.

    JOB is its id, as `sooner jobs` lists it.
    """
    from sooner import waits
    from sooner.store import open_store

    with closing(open_store(url, create=False)) as store:
        explanation = waits.why(store, job)
    (print_json if as_json else click.echo)(explanation)
