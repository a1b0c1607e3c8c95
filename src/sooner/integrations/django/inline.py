"""Making a job's transactions in a test count as they would in production.

A test has a store of its own, which no transaction of Django's reaches. And a TestCase never
commits: it makes the job's transactions savepoints of one that has usually written already.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from django.db import connections

from sooner.integrations.django.writes import may_write, watch_if_immediate
from sooner.store.engines.callers.open_transactions import OpenTransaction, of_django


@dataclass
class StoreOnCommit:
    """An `on_commit` hook of Sooner's, which runs in a TestCase too."""

    call: Callable[[], None]

    def __call__(self) -> None:
        self.call()


class InlineTransactions:
    """Follows one connection for the length of one attempt."""

    def __init__(self, connection: Any, *, holds_store: bool) -> None:
        self._connection = connection
        self._holds_store = holds_store  # whether the store is in this database in production
        self._tests_blocks = len(connection.atomic_blocks)
        self._other_hooks = len(connection.run_on_commit)  # how many hooks are not this job's
        self._wrote = False

    @property
    def is_tests_own(self) -> bool:
        """Whether a transaction is open only because the test has opened it."""
        return 0 < len(self._connection.atomic_blocks) <= self._tests_blocks

    def __call__(self, connection: Any) -> list[OpenTransaction]:
        """List the job's open transactions as `of_django` would, ignoring the test's own."""
        if not self._tests_blocks:
            found = of_django(connection)
        elif self.is_tests_own or connection.needs_rollback:
            found = []
        else:
            wrote = self._wrote or len(connection.run_on_commit) > self._other_hooks
            found = [OpenTransaction("Django", connection.connection)] if wrote else []
        for each in found:
            each.on_commit = self._on_commit if self._holds_store else None
        return found

    def _on_commit(self, call: Callable[[], None]) -> None:
        if self._connection.in_atomic_block:
            self._connection.on_commit(StoreOnCommit(call))
        else:  # with autocommit off, Django does not see the commit
            call()

    def observe(self, execute: Callable[..., Any], sql: object, *rest: Any) -> Any:
        result, text = execute(sql, *rest), str(sql)
        if not self.is_tests_own:
            self._wrote |= may_write(text)
        elif not text.startswith("ROLLBACK"):  # after a rollback, Django is about to drop the hooks
            self.commit()
        return result

    def commit(self) -> None:
        """Do what Sooner would have done when the job's outermost block ended."""
        if not self.is_tests_own:
            return
        hooks, first = self._connection.run_on_commit, self._other_hooks
        ours = [hook for _, hook, *_ in hooks[first:] if isinstance(hook, StoreOnCommit)]
        hooks[first:] = [each for each in hooks[first:] if not isinstance(each[1], StoreOnCommit)]
        self._wrote, self._other_hooks = False, len(hooks)
        for hook in ours:
            hook()


def following(connection: object) -> InlineTransactions | None:
    return getattr(connection, "sooner_transactions", None)


@contextmanager
def as_in_production(holds_store: Callable[[str], bool]) -> Iterator[None]:
    """Follow a job's transactions. `holds_store(alias)` says if the real store is in there."""
    with ExitStack() as stack:
        for connection in connections.all():
            if following(connection):  # this job was run by another, which follows it already
                continue
            watch_if_immediate(connection)  # it may have been opened before Sooner was imported
            follower = InlineTransactions(connection, holds_store=holds_store(connection.alias))
            vars(connection)["sooner_transactions"] = follower
            stack.callback(vars(connection).pop, "sooner_transactions")
            stack.callback(follower.commit)  # for a block that made no savepoint
            stack.enter_context(connection.execute_wrapper(follower.observe))
        yield
