"""Opens a trace file, plain or gzipped, and tells its format from its first lines."""

import gzip
import re
import shutil
import sys
import zlib
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TextIO

from sooner.errors import InvalidInput
from sooner.traces.csv_format import find_header, read_csv
from sooner.traces.history import Part, from_ledger
from sooner.traces.layout import Layout
from sooner.traces.swf_format import is_swf, read_swf
from sooner.traces.trace import Trace
from sooner.waits.events import MAX_LINE
from sooner.waits.logs import read_logs

_HEAD_LINES = 200  # a header or an SWF record must be among these
_NOISE_LINES = 100_000  # and a log's first event among these
_HEAD_WIDTH = 4096
_EVENT = re.compile(r'\{\s*"\w')
_ARRAY = re.compile(r'\s*\[\s*\{\s*"')


def read_trace(source: str | Path, layout: Layout | None = None, part: Part | None = None) -> Trace:
    """Read CSV, Standard Workload Format or a JSON log. `-` is standard input."""
    name = "standard input" if source == "-" else str(source)
    layout, part = layout or Layout(), part or Part()
    try:
        if source != "-" and Path(source).is_file():
            return _read(Path(source), layout, part)
        with TemporaryDirectory(prefix="sooner-") as folder:  # a pipe cannot be read twice
            copy = Path(folder, "trace")
            with (
                nullcontext(sys.stdin.buffer) if source == "-" else Path(source).open("rb") as pipe,
                copy.open("wb") as file,
            ):
                shutil.copyfileobj(pipe, file)
            return _read(copy, layout, part)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InvalidInput(f"cannot read {name}: its gzip data is damaged: {error}") from None
    except OSError as error:
        raise InvalidInput(f"cannot read {name}: {error.strerror}") from None
    except InvalidInput as error:
        raise InvalidInput(f"cannot read {name}: {error}") from None


def _read(path: Path, layout: Layout, part: Part) -> Trace:
    with _open(path) as file:
        if _ARRAY.match(file.read(_HEAD_WIDTH)):  # which may be one very long line
            return _read_log(path, layout, part)
        file.seek(0)
        head = [line[:_HEAD_WIDTH] for line in islice(_lines(file), _HEAD_LINES)]
        file.seek(0)
        if not "".join(head).strip():
            raise InvalidInput("it is empty")
        try:
            header = None if is_swf(head) else find_header(head, layout)
        except InvalidInput:
            lines = islice(_lines(file), _NOISE_LINES)
            if any(line.rstrip().endswith("}") and _EVENT.search(line) for line in lines):
                return _read_log(path, layout, part)
            if "".join(head).lstrip().startswith(("[", "{")):
                raise InvalidInput(
                    "a JSON trace is a log: one event on each line, or one array of events"
                ) from None
            raise
        if part != Part():
            raise InvalidInput("--since and --queue select from a store or a log; this is neither")
        if header:
            return read_csv(_lines(file), header, layout)
        layout.refuse_for("Standard Workload Format")
        return read_swf(_lines(file))


def _read_log(path: Path, layout: Layout, part: Part) -> Trace:
    layout.refuse_for("a JSON log")
    try:
        ledger = read_logs([path], since=part.since)
    except InvalidInput as error:  # the caller names the source, of which `path` may be a copy
        raise InvalidInput(str(error).removeprefix(f"cannot read {path}: ")) from None
    return from_ledger(ledger, part)


def _open(path: Path) -> TextIO:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    # Keys only have to differ from one another, so bytes that are not UTF-8 do no harm.
    opener = gzip.open if zipped else open
    text: TextIO = opener(path, "rt", encoding="utf-8-sig", errors="backslashreplace")
    return text


def _lines(file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(partial(file.readline, MAX_LINE), ""), 1):
        if len(line) >= MAX_LINE:
            raise InvalidInput(f"line {number} is over {MAX_LINE:,} characters long")
        yield line.removeprefix("\ufeff")  # each of several joined files may have had one
