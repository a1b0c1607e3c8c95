"""Keeping a step and its writes together.

If a step were stored while its writes were uncommitted, a rollback would undo them and no resume
would repeat them. So its result is written in the same transaction, or the step is refused.
"""

import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache, partial
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any

from sooner.client.backend import Backend
from sooner.client.transactions import on_own_thread
from sooner.store.engines.callers.drivers import Driver, Wait
from sooner.store.engines.callers.open_transactions import (
    Busy,
    Finder,
    OnCommit,
    OpenTransaction,
    finder_for,
    of_django,
    transactions_of,
)

Save = Callable[[Driver | OnCommit], None]

_PLAIN = frozenset({type(None), bool, int, float, str, bytes, list, tuple, dict, set, FunctionType})


class Uncommitted(Exception):
    """A step cannot be stored with its writes. The message follows the step's name."""


def connections_of(values: Iterable[object]) -> list[OpenTransaction]:
    """Return the open transactions of these values, of their attributes, and of Django.

    Call this in the step's own thread or task, as Django and scoped sessions are local to those.
    """
    found: list[OpenTransaction] = []
    for value in values:
        kind: Any = type(value)
        if kind not in _PLAIN:
            found += _search_of(kind)(value)
    if django := sys.modules.get("django.db"):
        # Django has no connections until its settings are read, and reading them here may fail.
        handler = getattr(django, "connections", None)
        if handler is not None and "settings" in vars(handler):
            for wrapper in handler.all(initialized_only=True):
                if (inner := wrapper.connection) is not None:
                    found = [each for each in found if each.connection is not inner]
                    # The test helper `run_jobs` sets this, to leave out the test's own transaction.
                    found += getattr(wrapper, "sooner_transactions", of_django)(wrapper)
    # Keep one transaction for each connection, preferring one that is known to have written.
    found.sort(key=lambda each: each.written)
    return [*{id(each.connection): each for each in found}.values()]


@lru_cache(maxsize=1024)
def _search_of(kind: type) -> Finder:
    """Make a function that finds open transactions in a value of this type, running no property."""
    if find := finder_for(kind):
        return find
    if issubclass(kind, type | ModuleType):
        return lambda _: []
    members = [member for base in kind.__mro__ for member in vars(base).values()]
    slots = [member for member in members if type(member) is MemberDescriptorType]
    has_dict, named_tuple = kind.__dictoffset__, issubclass(kind, tuple)
    named_tuple = named_tuple and hasattr(kind, "_fields")

    def search(value: Any) -> list[OpenTransaction]:
        attributes = [*value] if named_tuple else []
        if has_dict:
            with suppress(AttributeError, TypeError):
                attributes += object.__getattribute__(value, "__dict__").values()
        for slot in slots:
            with suppress(AttributeError):  # the slot has no value
                attributes.append(slot.__get__(value))
        return [t for each in attributes if type(each) not in _PLAIN for t in transactions_of(each)]

    return search


def save_within(backend: Backend, connections: list[OpenTransaction], save: Save) -> bool:
    """Call `save` in the transaction that has uncommitted writes. False if none has any."""
    # A sync step cannot have run a statement on an async connection.
    usable = [each for each in connections if each.written or not each.is_async]
    return _save(backend, usable, save, None)


async def asave_within(backend: Backend, connections: list[OpenTransaction], save: Save) -> bool:
    for each in connections:
        # Check SQLite for writes on this thread: that cannot block, and no other thread may do it.
        each.written = each.written or (not each.remote and each.has_writes(None))
    if not (left := [each for each in connections if each.written or each.remote]):
        return False
    work: Callable[[Wait], bool] = partial(_save, backend, left, save)
    return await on_own_thread(work)


def _save(
    backend: Backend, connections: list[OpenTransaction], save: Save, wait: Wait | None
) -> bool:
    for each in connections:
        if each.driver and each.is_async:
            each.driver.wait = wait
    try:
        written = [each for each in connections if each.written or each.has_writes(wait)]
    except Busy as busy:
        raise Uncommitted(
            f"returned while its {busy} connection was busy in a transaction that may have"
            " uncommitted writes: give a stream or a copy a connection that no step is given"
        ) from None
    if not written:
        return False
    first = written[0]
    if len(written) > 1:
        libraries = ", ".join(each.library for each in written)
        what = f"{len(written)} of its connections ({libraries})"
        advice = "commit all but one inside the step"
    elif first.on_commit:
        save(first.on_commit)
        return True
    elif first.is_async and wait is None:
        what, advice = f"its async {first.library} session", "make the step async"
    elif first.driver and backend.store.db.reaches(first.driver):
        save(first.driver)
        return True
    else:
        what = f"its {first.library} connection"
        advice = "commit inside the step, or keep the store in the same PostgreSQL database"
    raise Uncommitted(
        f"returned while {what} had uncommitted writes, which a rollback would undo while the"
        f" step stayed stored: {advice}"
    )
