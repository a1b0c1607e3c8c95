"""Users' files as lines of text: plain or gzipped, and named in whatever goes wrong."""

import gzip
import io
import sys
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from os import PathLike
from pathlib import Path
from typing import BinaryIO, TextIO, cast

from sooner.errors import InvalidInput

MAX_LINE = 2**24  # characters

Source = str | PathLike[str]  # a path, or `-` for standard input


def name_of(source: Source) -> str:
    return "standard input" if source == "-" else str(source)


@contextmanager
def blaming(source: Source) -> Iterator[None]:
    """Say which file it was that could not be read."""
    failed = f"cannot read {name_of(source)}"
    try:
        yield
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InvalidInput(f"{failed}: its gzip data is damaged: {error}") from None
    except OSError as error:
        raise InvalidInput(f"{failed}: {error.strerror}") from None
    except InvalidInput as error:
        raise InvalidInput(f"{failed}: {error}") from None


def open_bytes(source: Source) -> AbstractContextManager[BinaryIO]:
    if source != "-":
        return Path(source).open("rb")
    if sys.stdin is None:
        raise InvalidInput("it is closed")
    return nullcontext(sys.stdin.buffer)


@contextmanager
def open_text(source: Source, errors: str) -> "Iterator[io.TextIOWrapper[io.BufferedReader]]":
    with open_bytes(source) as file, ExitStack() as stack:
        buffered = io.BufferedReader(cast(io.RawIOBase, file))
        stack.callback(buffered.detach)  # standard input is not ours to close
        magic = buffered.peek(2)[:2]
        if magic in (b"\xff\xfe", b"\xfe\xff"):
            raise InvalidInput("it is UTF-16, not UTF-8: save it as UTF-8")
        stream = gzip.GzipFile(fileobj=buffered) if magic == b"\x1f\x8b" else buffered
        text = io.TextIOWrapper(cast(io.BufferedReader, stream), "utf-8-sig", errors)
        stack.callback(text.detach)
        yield text


def lines(file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(partial(file.readline, MAX_LINE), ""), 1):
        if len(line) >= MAX_LINE:
            raise InvalidInput(
                f"line {number} is over {MAX_LINE:,} characters long: put one record on each line"
            )
        yield line.removeprefix("\ufeff")  # each of several joined files may have had one
