"""Reads a user's file, plain or gzipped, as lines of text, and names the file in any error."""

import gzip
import io
import re
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import msgspec

from sooner.errors import InvalidInput

MAX_LINE = 2**24  # This and MAX_ARRAY are in characters.
MAX_ARRAY = 2**28
_ARRAY = re.compile(rb'(\xef\xbb\xbf)?\s*\[\s*\{\s*"')

Source = str | PathLike[str]  # A source is a path, or `-` for standard input.


def name_of(source: Source) -> str:
    return "standard input" if source == "-" else str(source)


@contextmanager
def open_lines(source: Source) -> Iterator[Iterator[str]]:
    """Give a file's lines. If the file is one JSON array of objects, each object is a line.

    An `InvalidInput` that the block raises gets the file's name too.
    """
    failed = f"cannot read {name_of(source)}"
    try:
        with ExitStack() as stack:
            if source != "-":
                raw: Any = stack.enter_context(Path(source).open("rb"))
            elif (raw := sys.stdin and sys.stdin.buffer) is None:
                raise InvalidInput("it is closed")
            file: Any = io.BufferedReader(raw)
            stack.callback(file.detach)  # Standard input must stay open.
            if file.peek(2).startswith((b"\xff\xfe", b"\xfe\xff")):
                raise InvalidInput("it is UTF-16, not UTF-8: save it as UTF-8")
            if file.peek(2).startswith(b"\x1f\x8b"):
                file = gzip.GzipFile(fileobj=file)
            # Escape invalid UTF-8, so that two names which differ only there remain distinct.
            text = io.TextIOWrapper(file, "utf-8-sig", "backslashreplace")
            stack.callback(text.detach)
            yield iter(_elements(text) if _ARRAY.match(file.peek(64)) else _lines(text))
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InvalidInput(f"{failed}: its gzip data is damaged: {error}") from None
    except OSError as error:
        raise InvalidInput(f"{failed}: {error.strerror}") from None
    except InvalidInput as error:
        raise InvalidInput(f"{failed}: {error}") from None


def _elements(file: io.TextIOBase) -> Iterable[str]:
    if len(text := file.read(MAX_ARRAY)) == MAX_ARRAY:
        raise InvalidInput(
            f"its JSON array is over {MAX_ARRAY:,} characters; "
            "put one object on each line, as `jq -c '.[]'` does"
        )
    try:
        elements = msgspec.json.decode(text, type=list[msgspec.Raw])
    except (msgspec.DecodeError, RecursionError):  # A log's first line may only look like an array.
        return io.StringIO(text)
    return (str(element, "utf-8").replace("\n", " ") for element in elements)


def _lines(file: io.TextIOBase) -> Iterator[str]:
    for number, line in enumerate(iter(partial(file.readline, MAX_LINE), ""), 1):
        if len(line) >= MAX_LINE:
            raise InvalidInput(
                f"line {number} is over {MAX_LINE:,} characters long: put one record on each line"
            )
        yield line.removeprefix("\ufeff")  # In joined files, each part may have a byte order mark.
