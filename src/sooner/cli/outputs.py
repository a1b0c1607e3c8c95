"""Options that name a file to write. They are checked before a long run begins."""

import gzip
from contextlib import suppress
from pathlib import Path
from typing import IO, Literal

import click

_CSV = (".csv", ".csv.gz")


class Output(click.Path):
    """An output path. An existing file is replaced only if its suffix or first text fits `kind`.

    A slip such as `--html *.log` would otherwise destroy the first log.
    """

    def __init__(self, kind: str, endings: tuple[str, ...], start: str, dash: bool = False) -> None:
        super().__init__(dir_okay=False, writable=True, allow_dash=dash, path_type=Path)
        self._kind, self._endings, self._start = kind, endings, start

    def convert(  # type: ignore[override]
        self, value: str, param: click.Parameter | None, ctx: click.Context | None
    ) -> Path:
        path = Path(str(super().convert(value, param, ctx)))
        if value == "-" and not self.allow_dash:
            self.fail("give a file: standard output has the results")
        if not path.parent.is_dir():
            self.fail(f"{path.parent} is not a folder")
        if value != "-" and path.is_file() and not path.name.lower().endswith(self._endings):
            with suppress(OSError, EOFError, UnicodeError), open_output(path, "rt") as file:
                if self._start.startswith(file.read(len(self._start))):
                    return path
            self.fail(f"{path} exists, and is not {self._kind}")
        return path


def open_output(path: Path | None, mode: Literal["rt", "wt"] = "wt") -> IO[str]:
    """Open a file, gzipped if its name says so. None and `-` mean standard output."""
    if path and path.suffix == ".gz":
        return gzip.open(path, mode, encoding="utf-8")
    return click.open_file(path or "-", mode, encoding="utf-8")


html_option = click.option(
    "--html",
    type=Output("an HTML page", (".html", ".htm"), "<!doctype html>"),
    help="Also write a page with plots to this file.",
)
schedule_option = click.option(
    "--schedule",
    type=Output("a CSV file", _CSV, "row,start_ms"),
    help="Write one policy's start times to this file: row,start_ms.",
)
trace_output_option = click.option(
    "--output",
    "-o",
    type=Output("a CSV file", _CSV, "arrival_ms,", dash=True),
    help="Write to this file, gzipped if it ends in .gz. [default: standard output]",
)
