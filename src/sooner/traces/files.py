"""Opens a trace file, plain or gzipped, and tells its format from its first lines."""

import re
from itertools import chain, islice
from pathlib import Path

from sooner.errors import InvalidInput
from sooner.insight.logs.reader import LogReader
from sooner.support.reading import name_of, open_lines
from sooner.traces.formats.csv import read_csv
from sooner.traces.formats.history import Part, from_ledger
from sooner.traces.formats.layout import Layout, find_header
from sooner.traces.formats.swf import is_swf, read_swf
from sooner.traces.trace import Trace

_HEAD_LINES = 200  # A CSV header or an SWF record must be among a file's first so many lines.
_NOISE_LINES = 100_000  # A log's first event must be among these.
_HEAD_WIDTH = 4096
_EVENT = re.compile(r'\{\s*"[^"]')  # JSON in a CSV cell has its quotes doubled.


def read_trace(source: str | Path, layout: Layout | None = None, part: Part | None = None) -> Trace:
    """Read CSV, Standard Workload Format or a JSON log. `-` is standard input."""
    layout, part = layout or Layout(), part or Part()
    with open_lines(source) as rest:
        seen = list(islice(rest, _HEAD_LINES))
        head, lines = [line[:_HEAD_WIDTH] for line in seen], chain(seen, rest)
        if not "".join(head).strip():
            raise InvalidInput("it is empty")
        try:
            header = None if is_swf(head) else find_header(head, layout)
        except InvalidInput:
            if not any(map(_is_event, seen)):
                seen += islice(rest, _NOISE_LINES)
            if any(map(_is_event, seen)):
                layout.refuse_for("a JSON log")
                log = LogReader(part.since)
                log.read(name_of(source), lines)
                return from_ledger(log.ledger(), part)
            if "".join(head).lstrip().startswith(("[", "{")):
                raise InvalidInput(
                    "a JSON trace is a log: one event on each line, or one array of events"
                ) from None
            raise
        if part != Part():
            raise InvalidInput("--since and --queue select from a store or a log; this is neither")
        if header:
            return read_csv(lines, header)
        layout.refuse_for("Standard Workload Format")
        return read_swf(lines)


def _is_event(line: str) -> bool:
    return line.rstrip().endswith("}") and _EVENT.search(line) is not None
