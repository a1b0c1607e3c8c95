"""Following a SQLAlchemy transaction that is not on the store's database, savepoints and all.

A call shares the fate of a row written on the same connection. A session's own commit or rollback
says too little: the session may be inside a transaction that it did not begin.
"""

from collections.abc import Callable
from typing import Any

from sqlalchemy import TwoPhaseTransaction, event
from sqlalchemy.exc import DBAPIError

from sooner.errors import InvalidInput
from sooner.store.engines.callers.sqlstates import ABORTED, sqlstate_of

# Calls are kept on the object that they wait for, so that they are collected with it.
_PENDING = "_sooner_pending"


class Pending:
    """The calls that wait for one connection's commit."""

    def __init__(self) -> None:
        self._calls: list[Callable[[], None]] = []
        # How many calls there were at each open savepoint. One from before the first call has none.
        self._savepoints: list[int] = []

    def add(self, call: Callable[[], None]) -> None:
        self._calls.append(call)

    def begin_savepoint(self) -> None:
        self._savepoints.append(len(self._calls))

    def end_savepoint(self, *, kept: bool) -> None:
        first = self._savepoints.pop() if self._savepoints else 0
        if not kept:
            del self._calls[first:]

    def take(self) -> list[Callable[[], None]]:
        calls, self._calls, self._savepoints = self._calls, [], []
        return calls


def pending_of(connection: Any, session: Any) -> Pending:
    """`session` is the one that opened the connection, and so ends its transaction, or None."""
    if session is None and isinstance(connection.get_transaction(), TwoPhaseTransaction):
        raise InvalidInput(
            "connection= is in a two-phase transaction on another database than the store's, and"
            " Sooner cannot see that commit: use Session(twophase=True), or enqueue afterwards"
        )
    if not connection.in_transaction():
        connection.begin()  # as its first statement would; or a rollback would be no event
    if _PENDING not in vars(connection):
        setattr(connection, _PENDING, _follow_connection(connection, session))
    pending: Pending = getattr(connection, _PENDING)
    return pending


def _follow_connection(connection: Any, session: Any) -> Pending:
    pending = Pending()
    event.listen(connection, "savepoint", lambda *_: pending.begin_savepoint())
    event.listen(connection, "release_savepoint", lambda *_: pending.end_savepoint(kept=True))
    event.listen(connection, "rollback_savepoint", lambda *_: pending.end_savepoint(kept=False))
    event.listen(connection, "rollback", lambda _: pending.take())
    if session is None:
        event.listen(connection, "commit", lambda each: _commit(each, _kept(each, pending)))
        return pending
    if _PENDING not in vars(session):
        setattr(session, _PENDING, _follow_session(session))
    calls = getattr(session, _PENDING)
    event.listen(connection, "commit", lambda each: calls.extend(_kept(each, pending)))
    event.listen(connection, "commit_twophase", lambda *_: calls.extend(pending.take()))
    return pending


def _follow_session(session: Any) -> list[Callable[[], None]]:
    """Return a list for the calls to make if the commit that is under way succeeds."""
    calls: list[Callable[[], None]] = []
    committed = False

    @event.listens_for(session, "after_commit", insert=True)  # first, as another hook may raise
    def note_commit(_: Any) -> None:
        nonlocal committed
        committed = True

    # An error raised any earlier would leave the session unusable.
    @event.listens_for(session, "after_transaction_end", insert=True)
    def ended(*_: Any) -> None:
        nonlocal committed
        kept, committed = calls.copy() if committed else [], False
        calls.clear()
        _call_all(kept)

    return calls


def _kept(connection: Any, pending: Pending) -> list[Callable[[], None]]:
    """After a failed statement, PostgreSQL takes a commit for a rollback, and raises nothing."""
    if (calls := pending.take()) and connection.dialect.name == "postgresql":
        try:
            connection.exec_driver_sql("SELECT 1").close()
        except DBAPIError as error:
            if sqlstate_of(error) != ABORTED:
                raise
            return []
    return calls


def _commit(connection: Any, calls: list[Callable[[], None]]) -> None:
    """A connection has no event after its commit, so commit here, and leave it nothing to do."""
    if calls:
        dialect = connection.dialect
        base = dialect.loaded_dbapi.Error
        try:
            dialect.do_commit(connection.connection)
        except base as error:
            raise DBAPIError.instance(None, None, error, base, dialect=dialect) from error
        _call_all(calls)


def _call_all(calls: list[Callable[[], None]]) -> None:
    """One job that is refused must not cost the others."""
    errors = []
    for call in calls:
        try:
            call()
        except Exception as error:
            errors.append(error)
    if errors:
        errors[0].add_note(f"The transaction has committed; {len(errors)} enqueue(s) then failed.")
        raise errors[0]
