"""Following a SQLAlchemy transaction that is not on the store's database, savepoints and all."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from sqlalchemy import event
from sqlalchemy.exc import DBAPIError


class Pending:
    """The calls that wait for one session's or connection's commit."""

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


_pending: WeakKeyDictionary[Any, Pending] = WeakKeyDictionary()


def pending_of(target: Any, *, is_session: bool) -> Pending:
    if not target.in_transaction():
        target.begin()  # as its first statement would; or a rollback would be no event
    if target not in _pending:
        _pending[target] = Pending()
        (_follow_session if is_session else _follow_connection)(target, _pending[target])
    return _pending[target]


def _follow_session(session: Any, pending: Pending) -> None:
    committed = False

    @event.listens_for(session, "after_transaction_create")
    def began(_: Any, transaction: Any) -> None:
        if transaction.nested:
            pending.begin_savepoint()

    @event.listens_for(session, "after_commit", insert=True)  # first, as another hook may raise
    def note_commit(_: Any) -> None:
        nonlocal committed
        committed = True

    # An error raised any earlier would leave the session unusable.
    @event.listens_for(session, "after_transaction_end", insert=True)
    def ended(_: Any, transaction: Any) -> None:
        nonlocal committed
        kept, committed = committed, False
        if transaction.nested:
            pending.end_savepoint(kept=kept)
        elif transaction.parent is None:
            calls = pending.take()
            _call_all(calls if kept else [])


def _follow_connection(connection: Any, pending: Pending) -> None:
    event.listen(connection, "savepoint", lambda *_: pending.begin_savepoint())
    event.listen(connection, "release_savepoint", lambda *_: pending.end_savepoint(kept=True))
    event.listen(connection, "rollback_savepoint", lambda *_: pending.end_savepoint(kept=False))
    event.listen(connection, "rollback", lambda _: pending.take())

    # A connection has no event after its commit, so this one commits, and leaves it nothing to do.
    @event.listens_for(connection, "commit")
    def commit(connection: Any) -> None:
        if calls := pending.take():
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
