"""`sooner export`: the store's history, or any trace that Sooner reads, as a CSV trace."""

from pathlib import Path

import click

from sooner.cli.outputs import open_output, trace_output_option
from sooner.cli.trace_options import Source, trace_options
from sooner.support.text import printable


@click.command()
@trace_output_option
@trace_options
def export(source: Source, output: Path | None) -> None:
    """Write the store's history as a CSV trace.

    It holds times, task names, labels, sizes, priorities and tenants, but no arguments or results.
    With TRACE, it converts that file or log instead.
    """
    from sooner.traces.formats.csv import write_csv

    source.protect(output)
    trace = source.read()
    with open_output(output) as file:
        write_csv(trace, file)
    click.echo(printable(" ".join([f"Jobs exported: {len(trace):,}.", *trace.notes])), err=True)
