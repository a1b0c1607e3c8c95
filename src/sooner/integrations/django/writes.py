"""Telling from Django's statements whether a transaction has written, if its database cannot."""

import re
from collections.abc import Callable
from typing import Any

from django.db.backends.signals import connection_created
from django.dispatch import receiver

_READ = re.compile(r"\W*(SELECT|WITH|SAVEPOINT|RELEASE|ROLLBACK|SET|SHOW|EXPLAIN|PRAGMA)\b", re.I)
_WRITE_WITHIN = re.compile(r"\b(INSERT INTO|DELETE FROM|UPDATE|FOR (KEY )?SHARE)\b", re.I)


def may_write(sql: str) -> bool:
    return not _READ.match(sql) or bool(_WRITE_WITHIN.search(sql))


@receiver(connection_created)
def watch_if_immediate(connection: Any, **_: object) -> None:
    """Track a SQLite connection's writes if it takes the write lock as soon as it begins.

    Other SQLite connections need no tracking: they hold the write lock only once they have written.
    """
    immediate = getattr(connection, "transaction_mode", None) in ("IMMEDIATE", "EXCLUSIVE")
    if immediate and _note_begin not in connection.execute_wrappers:
        connection.execute_wrappers.insert(0, _note_begin)  # Django pops others off the end


def _note_begin(execute: Callable[..., Any], sql: str, params: Any, many: Any, context: Any) -> Any:
    connection = context["connection"]
    if sql.startswith("BEGIN"):
        connection.sooner_changes_at_begin = connection.connection.total_changes
    elif not _READ.match(sql):  # `total_changes` would miss a statement such as CREATE TABLE
        connection.sooner_changes_at_begin = None
    return execute(sql, params, many, context)
