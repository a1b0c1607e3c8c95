"""Finds the JSON events in a log file."""

import gzip
import io
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, cast

import msgspec

from sooner.errors import InvalidInput

MAX_LINE = 2**24  # characters
_OBJECT = re.compile(r'\{\s*"')
_decode = msgspec.json.Decoder().decode

Event = dict[str, Any]
Source = str | PathLike[str]


def read_lines(source: Source) -> Iterator[str]:
    with ExitStack() as stack:
        file = sys.stdin.buffer if source == "-" else stack.enter_context(Path(source).open("rb"))
        buffered = io.BufferedReader(cast(io.RawIOBase, file))
        stack.callback(buffered.detach)  # standard input is not ours to close
        magic = buffered.peek(2)[:2]
        if magic in (b"\xff\xfe", b"\xfe\xff"):
            raise InvalidInput(f"cannot read {source}: it is UTF-16; save it as UTF-8")
        stream = gzip.GzipFile(fileobj=buffered) if magic == b"\x1f\x8b" else buffered
        text = io.TextIOWrapper(stream, "utf-8", errors="replace")
        stack.callback(text.detach)
        try:
            for line in iter(partial(text.readline, MAX_LINE), ""):
                if len(line) == MAX_LINE:
                    raise InvalidInput(
                        f"cannot read {source}: a line is over {MAX_LINE:,} characters; "
                        "a log has one JSON object on each line"
                    )
                yield line
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise InvalidInput(f"cannot read {source}: its gzip data is damaged: {error}") from None


def find_event(line: str) -> Event | None:
    """Find the JSON object that ends a line, after any journal prefix or label set."""
    position = 0
    for _ in range(4):  # a prefix has few braces, and a broken line must not cost many passes
        if not (found := _OBJECT.search(line, position)):
            break
        try:
            event: Event = _decode(line[found.start() :])
        except (msgspec.DecodeError, RecursionError):
            position = found.end()
        else:
            return event
    return None
