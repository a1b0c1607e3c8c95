"""Opens a trace file, plain or gzipped, and tells its format from its first lines."""

import re
import shutil
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

from sooner.errors import InvalidInput
from sooner.insight.logs.reader import read_logs
from sooner.support.reading import blaming, lines, open_bytes, open_text
from sooner.traces.formats.csv import find_header, read_csv
from sooner.traces.formats.history import Part, from_ledger
from sooner.traces.formats.layout import Layout
from sooner.traces.formats.swf import is_swf, read_swf
from sooner.traces.trace import Trace

_HEAD_LINES = 200  # a header or an SWF record must be among these
_NOISE_LINES = 100_000  # and a log's first event among these
_HEAD_WIDTH = 4096
_EVENT = re.compile(r'\{\s*"\w')
_ARRAY = re.compile(r'\s*\[\s*\{\s*"')


def read_trace(source: str | Path, layout: Layout | None = None, part: Part | None = None) -> Trace:
    """Read CSV, Standard Workload Format or a JSON log. `-` is standard input."""
    layout, part = layout or Layout(), part or Part()
    with blaming(source):
        if source != "-" and Path(source).is_file():
            return _read(Path(source), layout, part)
        with TemporaryDirectory(prefix="sooner-") as folder:  # a pipe cannot be read twice
            copy = Path(folder, "trace")
            with open_bytes(source) as pipe, copy.open("wb") as file:
                shutil.copyfileobj(pipe, file)
            return _read(copy, layout, part)


def _read(path: Path, layout: Layout, part: Part) -> Trace:
    # Keys only have to differ from one another, so bytes that are not UTF-8 do no harm.
    with open_text(path, errors="backslashreplace") as file:
        if _ARRAY.match(file.read(_HEAD_WIDTH)):  # which may be one very long line
            return _read_log(path, layout, part)
        file.seek(0)
        head = [line[:_HEAD_WIDTH] for line in islice(lines(file), _HEAD_LINES)]
        file.seek(0)
        if not "".join(head).strip():
            raise InvalidInput("it is empty")
        try:
            header = None if is_swf(head) else find_header(head, layout)
        except InvalidInput:
            noise = islice(lines(file), _NOISE_LINES)
            if any(line.rstrip().endswith("}") and _EVENT.search(line) for line in noise):
                return _read_log(path, layout, part)
            if "".join(head).lstrip().startswith(("[", "{")):
                raise InvalidInput(
                    "a JSON trace is a log: one event on each line, or one array of events"
                ) from None
            raise
        if part != Part():
            raise InvalidInput("--since and --queue select from a store or a log; this is neither")
        if header:
            return read_csv(lines(file), header, layout)
        layout.refuse_for("Standard Workload Format")
        return read_swf(lines(file))


def _read_log(path: Path, layout: Layout, part: Part) -> Trace:
    layout.refuse_for("a JSON log")
    try:
        ledger = read_logs([path], since=part.since)
    except InvalidInput as error:  # the caller names the source, of which `path` may be a copy
        raise InvalidInput(str(error).removeprefix(f"cannot read {path}: ")) from None
    return from_ledger(ledger, part)
