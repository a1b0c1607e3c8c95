"""The shared notation in SQLite's own SQL."""

import re
from functools import lru_cache

from sooner.store.engines.notation import Macros, columns, expand, number_parameters


def _rows(declaration: str) -> str:
    fields = (f"value ->> {at} AS {name}" for at, (name, _) in enumerate(columns(declaration)))
    return f"(SELECT {', '.join(fields)} FROM jsonb_each(:rows))"


def _in(source: str) -> str:
    if source.startswith(":"):
        source = f"SELECT value FROM json_each({source.split()[0]})"
    return f"IN ({source})"


def _each(source: str) -> str:
    declaration, select = source.split("|", 1)
    for at, (name, _) in enumerate(columns(declaration)):
        select = select.replace(f"each.{name}", f":each_{at}")
    return select


_MACROS: Macros = {
    "now": lambda _: ":store_now",
    "stamped": lambda insert: f"{insert} RETURNING :store_now",
    "address": lambda _: "rowid",
    "rows": _rows,
    "in": _in,
    "is": lambda other: f"= {other}",
    "each": _each,
    "for": lambda _: "",
    "skip": lambda _: "",
    "try": lambda _: "TRUE",
    "unsynced": lambda _: "TRUE",
    "synced": lambda _: "TRUE",
    "serial": lambda _: "INTEGER PRIMARY KEY",
    "key": lambda _: "TEXT",
    "churning": lambda _: "",
    "postgres": lambda _: "",
}


@lru_cache(maxsize=512)
def render(sql: str) -> tuple[str, list[str], bool]:
    """Return the text, its parameters' names, and whether it writes."""
    text, names = number_parameters(expand(sql, _MACROS).replace("sooner.", ""), "?")
    return text, names, bool(re.search(r"\b(INSERT|UPDATE|DELETE)\b", text))
