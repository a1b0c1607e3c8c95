"""The notation that lets each statement be written once for both engines.

Tables are `sooner.job`, parameters are `:name`, and a list parameter travels as one JSON text.
Whatever the engines spell differently, and every trick that steers a planner, is a `{macro ...}`.
`_MACROS` explains each of them.
"""

import re
from bisect import bisect
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import msgspec

CHUNK_ROWS = 10_000
CHUNK_BYTES = 8 << 20
PARAMETER = re.compile(r"(?<![:\w]):([a-z_]\w*)")

_LISTS = (list, tuple, set)
# On PostgreSQL the keys of these tables include a `generation`. `vacuum/upkeep.py` says why.
GENERATIONS = ("share", "lane", "bucket", "worker_session", "estimate", "counter")
_TABLE = rf"sooner\.({'|'.join(GENERATIONS)})\b(?: AS (\w+))?"
_INNERMOST = re.compile(r"\{((\w+)\s*([^{}]*))\}")
# `pg_restore` adds primary keys last. The clock names one, so any statement that reads the time
# fails until a restore is over, and no new job can take the seq of one that is being restored.
_CLOCK = """
    CASE WHEN 'sooner.job_pkey'::regclass IS NOT NULL
    THEN date_part('epoch', pg_catalog.statement_timestamp()) END
"""
_SET_SYNC = "set_config('synchronous_commit', '%s', true)"


class _Macro(NamedTuple):
    """Its SQL on each engine: a text in which `%s` is the macro's argument, or a function of it."""

    sqlite: str | Callable[[str], str]
    postgres: str | Callable[[str], str]


def columns(declaration: str) -> list[tuple[str, str]]:
    """Split `a BIGINT, b TEXT` into names and types."""
    pairs = (column.split(maxsplit=1) for column in declaration.split(","))
    return [(name, type_.strip()) for name, type_ in pairs]


def _sqlite_rows(declaration: str) -> str:
    fields = (f"value ->> {at} AS {name}" for at, (name, _) in enumerate(columns(declaration)))
    return f"(SELECT {', '.join(fields)} FROM jsonb_each(:rows))"


def _postgres_rows(declaration: str, parameter: str = ":rows") -> str:
    numbered = enumerate(columns(declaration))
    fields = (f"(value ->> {at})::{type_} AS {name}" for at, (name, type_) in numbered)
    return f"(SELECT {', '.join(fields)} FROM jsonb_array_elements({parameter}::jsonb))"


def _sqlite_in(source: str) -> str:
    if source.startswith(":"):
        source = f"SELECT value FROM json_each({source.split()[0]})"
    return f"IN ({source})"


def _postgres_in(source: str) -> str:
    if source.startswith(":"):
        parameter, type_ = source.split()
        source = f"SELECT value::{type_} FROM jsonb_array_elements_text({parameter}::jsonb)"
    return f"= ANY(ARRAY({source}))"


def _sqlite_each(source: str) -> str:
    """Rewrite `each.name` as parameters. SQLite lacks LATERAL, so the SELECT is run per row."""
    declaration, select = source.split("|", 1)
    for at, (name, _) in enumerate(columns(declaration)):
        select = select.replace(f"each.{name}", f":each_{at}")
    return select


def _postgres_each(source: str) -> str:
    declaration, select = source.split("|", 1)
    tuples = _postgres_rows(declaration, ":each")
    return f"SELECT found.* FROM {tuples} each, LATERAL ({select}) found"


def _generation(table: str) -> str:
    rows = f"sooner.generation WHERE generation.name = '{table}'"
    return f"(SELECT number FROM {rows} ORDER BY number DESC LIMIT 1)"


def _past_dead_rows(sql: str) -> str:
    """Add what `vacuum/` relies on, so that no statement can forget it."""
    tables = {alias or table: table for table, alias in re.findall(_TABLE, sql)}

    def read(match: re.Match[str]) -> str:
        table, alias = match.groups()
        rows = f"SELECT *, ctid FROM sooner.{table} WHERE {{current {table}}}"
        return f"FROM ({rows}) AS {alias or table}"

    def join(match: re.Match[str]) -> str:
        name, column, other = match.groups()
        if name not in tables:
            return match[0]
        # Naming the other side keeps the planner from scanning this table by generation alone. It
        # may skip an {is} that follows the generation in a key, but not a BETWEEN.
        current = f"CASE WHEN {other} IS NOT NULL THEN {_generation(tables[name])} END"
        between = f"{name}.{column} BETWEEN {other} AND {other}"
        return f"{name}.generation = {current} AND {between} AND {match[0]}"

    sql = re.sub(r"UPDATE sooner\.job\s+SET", r"\g<0> written = DEFAULT,", sql)
    sql = re.sub(rf"(?s)INSERT INTO {_TABLE}.*?ON CONFLICT \(", r"\g<0>generation, ", sql)
    sql = re.sub(rf"(?<!DELETE )FROM {_TABLE}", read, sql)
    return re.sub(r"(\w+)\.(\w+) \{is ([^{}]+)\}", join, sql)


def _any(source: str) -> str:
    column, rest = source.split(maxsplit=1)
    return f"(SELECT min({column}) {rest}) IS NOT NULL"


_MACROS = {
    # {now} is the store's clock. The subquery makes PostgreSQL read it once, not for each row.
    "now": _Macro(":store_now", f"(SELECT {_CLOCK})"),
    # {stamped INSERT ...} is the INSERT, returning {now} once. On SQLite the engine adds the row.
    "stamped": _Macro("%s", f"WITH inserted AS (%s) SELECT {_CLOCK}"),
    # {rows a BIGINT, b TEXT} is a table made from the list of tuples in `:rows`.
    "rows": _Macro(_sqlite_rows, _postgres_rows),
    # {each a BIGINT | SELECT ... each.a ...} is the SELECT, run for each tuple in `:each`.
    "each": _Macro(_sqlite_each, _postgres_each),
    # {address} is the quickest way to find a row again, within one statement.
    "address": _Macro("rowid", "ctid"),
    # {either a | b} is `a` on SQLite and `b` on PostgreSQL.
    "either": _Macro(lambda both: both.split("|")[0], lambda both: both.split("|")[1]),
    # {current share} is true of every row. An UPDATE or a DELETE in one of GENERATIONS needs it to
    # use the key, unless it has an {is}.
    "current": _Macro("TRUE", lambda table: f"{table}.generation = {_generation(table)}"),
    #
    # The next five steer the planners. A queue's tables swing between empty and huge, and a plan
    # that was chosen while a table was empty must still be quick when it is full.
    #
    # {in :seqs BIGINT} tests membership of a list, and {in SELECT ...} of a subquery. The list is
    # made first, and once, and its members are then looked up in an index on the left side.
    "in": _Macro(_sqlite_in, _postgres_in),
    # {is other.column} is an equality that must be met by an index lookup on its left side.
    # PostgreSQL can neither hash nor merge this form, so it cannot read a whole table for the join.
    "is": _Macro("= %s", "= ANY(ARRAY[%s])"),
    # {filter condition} only tests the rows that the other conditions have found. A planner cannot
    # see into it, and so cannot choose to walk an index that fits it, such as that of ready jobs.
    "filter": _Macro("CASE WHEN %s THEN TRUE END", "CASE WHEN %s THEN TRUE END"),
    # ORDER BY {sorted number} sorts the rows that were found, and walks no index in that order.
    "sorted": _Macro("%s + 0", "%s + 0"),
    # {any column FROM ...} says whether there is such a row, by one probe of the column's index.
    # For EXISTS, PostgreSQL may choose a scan, which has to pass over every dead row.
    "any": _Macro(_any, _any),
    #
    # SQLite has one writer at a time, and so needs none of these locks.
    #
    # {for update} locks rows, and {skip locked} does so too, but leaves out those that are locked.
    "for update": _Macro("", "FOR NO KEY UPDATE"),
    "skip locked": _Macro("", "FOR NO KEY UPDATE SKIP LOCKED"),
    # {for key share} keeps rows from being deleted, but lets others update them.
    "for key share": _Macro("", "FOR KEY SHARE"),
    # {for delete} locks rows in order to delete them, and leaves out those that have any lock.
    "for delete": _Macro("", "FOR UPDATE SKIP LOCKED"),
    # {take_turns sooner.job} waits for a transaction-level advisory lock named after the table.
    "take_turns": _Macro("TRUE", "pg_advisory_xact_lock('%s'::regclass::oid::int, 0) IS NULL"),
    # {unsynced} lets the transaction commit without waiting for the disk, so a crash may undo it.
    # {synced} makes it wait again. Both are always true, so that they can stand in a WHERE.
    "unsynced": _Macro("TRUE", f"(SELECT {_SET_SYNC % 'off'}) IS NOT NULL"),
    "synced": _Macro("TRUE", f"{_SET_SYNC % 'on'} IS NOT NULL"),
    #
    # Migrations use these: two column types, vacuum's options, and SQL for PostgreSQL alone.
    "serial": _Macro("INTEGER PRIMARY KEY", "BIGINT GENERATED BY DEFAULT AS IDENTITY PRIMARY KEY"),
    "key": _Macro("TEXT", 'TEXT COLLATE "C"'),
    "churning": _Macro("", "WITH (autovacuum_vacuum_cost_delay = 0)"),
    "postgres": _Macro("", "%s"),
}


def _expand(sql: str, engine: str) -> str:
    def spell(match: re.Match[str]) -> str:
        whole, name, argument = match.groups()
        text = getattr(_MACROS.get(whole) or _MACROS[name], engine)
        return str(text(argument) if callable(text) else text.replace("%s", argument))

    count = 1
    while count:
        sql, count = _INNERMOST.subn(spell, sql)
    return sql


def _number_parameters(sql: str, prefix: str) -> tuple[str, list[str]]:
    """Replace named parameters with numbered ones, and return the names in order."""
    names = list(dict.fromkeys(PARAMETER.findall(sql)))
    return PARAMETER.sub(lambda match: f"{prefix}{names.index(match[1]) + 1}", sql), names


@lru_cache(maxsize=512)
def for_sqlite(sql: str) -> tuple[str, list[str], bool, bool]:
    """Return the statement's text and parameters' names, and if it writes, and is {stamped}."""
    text, names = _number_parameters(_expand(sql, "sqlite").replace("sooner.", ""), "?")
    return text, names, bool(re.search(r"\b(INSERT|UPDATE|DELETE)\b", text)), "{stamped" in sql


@lru_cache(maxsize=512)
def for_postgres(sql: str, schema: str, *, migration: bool = False) -> str:
    """Return the statement's text, with its parameters still named."""
    if sql.lstrip().startswith("INSERT"):  # inline the clock: a subquery is slower to plan
        sql = sql.replace("{now}", _CLOCK)
    if not migration:
        sql = _past_dead_rows(sql)
    return re.sub(r"\bsooner\.", f'"{schema}".', _expand(sql, "postgres"))


@lru_cache(maxsize=512)
def for_libpq(sql: str, schema: str) -> tuple[bytes, list[str]]:
    """Return the statement's text with numbered parameters, and their names."""
    text, names = _number_parameters(for_postgres(sql, schema), "$")
    return text.encode(), names


def bindable(value: object) -> object:
    return msgspec.json.encode(value).decode() if isinstance(value, _LISTS) else value


def bound(names: list[str], parameters: Mapping[str, Any]) -> list[Any]:
    values = map(parameters.__getitem__, names)
    return [bindable(value) if isinstance(value, _LISTS) else value for value in values]


def chunks(sizes: Iterable[int]) -> list[slice]:
    """Given each row's size in bytes, return slices of rows small enough for one statement each."""
    offsets = [0, *accumulate(sizes)]
    slices, start, count = [], 0, len(offsets) - 1
    while start < count:
        stop = min(count, start + CHUNK_ROWS, bisect(offsets, offsets[start] + CHUNK_BYTES))
        slices.append(slice(start, stop))
        start = stop
    return slices
