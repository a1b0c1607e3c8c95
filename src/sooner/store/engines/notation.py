"""The notation that lets each statement be written once for both engines.

Tables are `sooner.job`, parameters are `:name`, and a list parameter travels as one JSON text.

    {now}                       the store's clock
    {postgres SQL}              statements of a migration that only PostgreSQL needs
    {rows a BIGINT, b TEXT}     a table made from the list of tuples in `:rows`
    {in :seqs BIGINT}           membership of a list parameter
    {in SELECT ...}             membership of a subquery that is run first, and once
    {is other.column}           equality that must be met by an index lookup on the left side
    {each a BIGINT | SELECT ... each.a ...}     the SELECT, once for each tuple in `:each`
    {stamped INSERT ...}        the INSERT, returning {now}, and if the engine can, only once
    {address}                   the quickest way to find a row again, within one statement
    {for update} {skip locked}  row locks, where the engine has them
    {for key share}             keep rows from being deleted, and from nothing else
    {for delete}                lock rows to delete them, skipping those that are locked or kept
    {try lock sooner.job}       try a transaction-level advisory lock, and say if it was free
    {unsynced}                  true; a crash may undo the statement's transaction
    {synced}                    true; takes that back, on a server that can crash alone
    {serial} {key}              column types
    {churning}                  vacuum options; only the first migration uses it
"""

import re
from bisect import bisect
from collections.abc import Callable, Iterable, Mapping
from itertools import accumulate

import msgspec

Macros = Mapping[str, Callable[[str], str]]

CHUNK_ROWS = 10_000
CHUNK_BYTES = 8 << 20

_LISTS = (list, tuple, set)
_INNERMOST = re.compile(r"\{(\w+)\s*([^{}]*)\}")
PARAMETER = re.compile(r"(?<![:\w]):([a-z_]\w*)")


def expand(sql: str, macros: Macros) -> str:
    count = 1
    while count:
        sql, count = _INNERMOST.subn(lambda match: macros[match[1]](match[2]), sql)
    return sql


def columns(declaration: str) -> list[tuple[str, str]]:
    """Split `a BIGINT, b TEXT` into names and types."""
    pairs = (column.split(maxsplit=1) for column in declaration.split(","))
    return [(name, type_.strip()) for name, type_ in pairs]


def number_parameters(sql: str, mark: str) -> tuple[str, list[str]]:
    """Replace named parameters with numbered ones, and return the names in order."""
    names = list(dict.fromkeys(PARAMETER.findall(sql)))
    return PARAMETER.sub(lambda match: f"{mark}{names.index(match[1]) + 1}", sql), names


def bindable(value: object) -> object:
    return msgspec.json.encode(value).decode() if isinstance(value, _LISTS) else value


def chunks(sizes: Iterable[int]) -> list[slice]:
    """Cut a list of rows of these sizes into statements that an engine will take."""
    offsets = [0, *accumulate(sizes)]
    slices, start, count = [], 0, len(offsets) - 1
    while start < count:
        stop = min(count, start + CHUNK_ROWS, bisect(offsets, offsets[start] + CHUNK_BYTES))
        slices.append(slice(start, stop))
        start = stop
    return slices
