"""`sooner export`, and the options that say where a trace comes from: a file, or else a store."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import click

from sooner.cli.common import Decorator, bundled, since_option, url_option
from sooner.cli.outputs import open_output, trace_output_option
from sooner.errors import StoreError
from sooner.support.text import UNITS, printable
from sooner.traces.files import read_trace
from sooner.traces.formats.csv import write_csv
from sooner.traces.formats.history import Auto, Part, read_history
from sooner.traces.formats.layout import Layout
from sooner.traces.trace import Trace


class Source(NamedTuple):
    file: str | None
    layout: Layout
    url: str
    since: float | None
    queues: tuple[str, ...]

    @property
    def name(self) -> str:
        if self.file is None:
            return "the store's history"
        return "standard input" if self.file == "-" else Path(self.file).name

    def read(self, outputs: Iterable[Path | None], auto: Auto | None = None) -> Trace:
        """Read the trace; raise if it is also an output. `auto` picks whose arguments to read."""
        source = Path("/dev/stdin" if self.file == "-" else self.file or "")
        for path in filter(None, outputs):
            if path.is_file() and source.is_file() and path.samefile(source):
                raise click.UsageError(f"cannot write {path}: the jobs are read from it")
        if self.layout.arrival_column and self.layout.end_column:
            raise click.UsageError("give --arrival-column or --end-column, not both")
        part = Part(self.since, self.queues)
        if self.file is None:
            self.layout.refuse_for("a store's history")
            try:
                return read_history(self.url, part, auto)
            except StoreError as error:
                raise StoreError(f"{error}. To read a file instead, name it as TRACE") from error
        args = (self.layout.args_column or "args") if auto == "all" else None
        return read_trace(self.file, self.layout._replace(args_column=args), part)


def _column(role: str, text: str, multiple: bool = False) -> Decorator:
    return click.option(f"--{role}-column", metavar="NAME", multiple=multiple, help=text)


_layout_options = bundled(
    "layout",
    Layout,
    _column("arrival", "The CSV column of arrivals: numbers or dates."),
    _column("end", "The column of end times, if there is none of arrivals."),
    _column("duration", "The column of run times."),
    _column("key", "The column that says what a job is. Repeat it to join several.", multiple=True),
    _column("size", "The column of size hints; '' for none."),
    _column("priority", "The column of priorities; '' for none."),
    _column("tenant", "The column of tenants, which then share the slots; '' for none."),
    _column("step", "The column of run times between checkpoints; '' for none."),
    _column("args", "For --size auto, the column of arguments, each a JSON object."),
    click.option("--unit", type=click.Choice(UNITS), help="For columns whose names give no unit."),
    click.option("--arrival-unit", type=click.Choice(UNITS), help="If arrivals have another unit."),
    click.option("--decimal", type=click.Choice(".,"), help="If 1,234 could be read either way."),
    click.option("--date-order", type=click.Choice(["dmy", "mdy", "ymd"]), help="If in doubt."),
)
source_options = bundled(
    "source",
    Source,
    click.argument("file", metavar="[TRACE]", required=False),
    url_option,
    since_option("Take only the jobs of a store or a log that arrived after this"),
    click.option("--queue", "queues", multiple=True, help="Only this queue of a store or a log."),
    _layout_options,
)


@click.command()
@trace_output_option
@source_options
def export(source: Source, output: Path | None) -> None:
    """Write the store's history as a CSV trace.

    The CSV has each job's times, task name, label, size, priority and tenant, but no arguments or
    result. If TRACE is given, that file or log is converted instead.
    """
    trace = source.read([output])
    with open_output(output) as file:
        write_csv(trace, file)
    click.echo(printable(" ".join([f"Jobs exported: {len(trace):,}.", *trace.notes])), err=True)
