"""Making a job's transactions behave in a test as they would in production.

Two things differ in a test. Its store is a temporary file, which is in no transaction of Django's.
And a TestCase keeps a transaction open around the job, so nothing that the job does would commit.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from django.db import connections

from sooner.integrations.django.config import BackendOptions, would_be_within
from sooner.integrations.django.writes import may_write, watch_if_immediate
from sooner.store.engines.callers.open_transactions import Finder, OpenTransaction, of_django

_SAVEPOINT = "sooner_job"


@contextmanager
def as_in_production(config: BackendOptions) -> Iterator[None]:
    """Make Django's transactions behave, for one attempt in a test, as they do in production.

    Each connection gets `sooner_transactions`, which a flow's steps call to list open transactions.
    """
    with ExitStack() as stack:
        for connection in connections.all():
            if "sooner_transactions" in vars(connection):  # a job around this one has patched it
                continue
            watch_if_immediate(connection)  # it may have been opened before Sooner was imported
            find: Finder = of_django
            if connection.in_atomic_block:
                find = stack.enter_context(_transaction_hidden(connection))
            if would_be_within(config, connection.alias):
                find = partial(_as_if_on_the_store, find)
            stack.enter_context(_patched(connection, sooner_transactions=find))
        yield


def _as_if_on_the_store(find: Finder, connection: Any) -> list[OpenTransaction]:
    """List open transactions, each with an `on_commit` hook for saving a flow step's result.

    This mimics production, where the result is written inside the transaction itself.
    """
    found = find(connection)
    for each in found:
        # With autocommit off, Django does not see the commit, so the step is stored at once.
        each.on_commit = connection.on_commit if connection.in_atomic_block else lambda call: call()
    return found


@contextmanager
def _transaction_hidden(connection: Any) -> Iterator[Finder]:
    """Make Django believe that no transaction is open, and give it a savepoint when it begins one.

    This yields a function that lists the job's open transaction if the job has written in it. It
    judges by the SQL sent since the job's BEGIN, as the database would count the test's writes too.
    """
    wrote = False

    def set_autocommit(on: bool = False) -> None:
        nonlocal wrote
        if not on:
            connection._savepoint(_SAVEPOINT)
            wrote = False

    def observe(execute: Callable[..., Any], sql: object, *rest: Any) -> Any:
        nonlocal wrote
        wrote |= may_write(str(sql))
        return execute(sql, *rest)

    def find(_: Any) -> list[OpenTransaction]:
        is_open = not connection.autocommit and not connection.needs_rollback
        written = is_open and (wrote or connection.run_on_commit)
        return [OpenTransaction("Django", connection.connection)] if written else []

    hidden = _patched(
        connection,
        autocommit=True,
        in_atomic_block=False,
        atomic_blocks=[],
        savepoint_ids=[],
        run_on_commit=[],
        close=lambda: None,  # closing would end the test's transaction
        _set_autocommit=set_autocommit,
        _start_transaction_under_autocommit=set_autocommit,
        _commit=partial(connection._savepoint_commit, _SAVEPOINT),
        _rollback=partial(connection._savepoint_rollback, _SAVEPOINT),
    )
    with hidden, connection.execute_wrapper(observe):
        yield find


@contextmanager
def _patched(connection: Any, **attributes: object) -> Iterator[None]:
    own = vars(connection)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)
