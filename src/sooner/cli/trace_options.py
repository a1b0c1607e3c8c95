"""The options that say where a trace comes from: a file, or else the store's own history."""

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import click

from sooner.cli.common import Decorator, bundled, moment, url_option
from sooner.errors import StoreError
from sooner.support.text import UNITS
from sooner.traces.formats.layout import Layout

if TYPE_CHECKING:
    from sooner.traces.formats.history import Auto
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

    def read(self, auto: "Auto | None" = None) -> "Trace":
        """Read the trace. `auto` says which jobs' arguments to read: a file gives all or none."""
        from sooner.traces.files import read_trace
        from sooner.traces.formats.history import Part, read_history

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

    def protect(self, *outputs: Path | None) -> None:
        """Refuse to write over the file that is read."""
        source = Path("/dev/stdin" if self.file == "-" else self.file or "")
        for path in filter(None, outputs):
            if path.is_file() and source.is_file() and path.samefile(source):
                raise click.UsageError(f"cannot write {path}: the jobs are read from it")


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
    click.option(
        "--date-order", type=click.Choice(["dmy", "mdy", "ymd"]), help="If 03/04 could be."
    ),
)
trace_options = bundled(
    "source",
    Source,
    click.argument("file", metavar="[TRACE]", required=False),
    url_option,
    click.option(
        "--since",
        metavar="WHEN",
        type=moment,
        help="Take only the recent jobs of a store or a log: an age (15m, 6h, 2d) or a UTC time.",
    ),
    click.option(
        "--queue",
        "queues",
        metavar="NAME",
        multiple=True,
        help="Take only this queue's jobs from a store or a log.",
    ),
    _layout_options,
)
