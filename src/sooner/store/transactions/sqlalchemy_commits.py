"""Storing jobs when a SQLAlchemy transaction on another database commits.

A job shares the fate of a row written on the same connection. A session's own commit or rollback
says too little: the session may be inside a transaction that it did not begin.
"""

from functools import partial
from typing import Any

from sqlalchemy import TwoPhaseTransaction, event
from sqlalchemy.exc import DBAPIError
from sqlalchemy.util import await_only

from sooner.errors import InvalidInput
from sooner.store.engines.callers.drivers import false_if_aborted
from sooner.store.transactions.outbox import Enqueue, Outbox
from sooner.support.threads import in_thread


def follow(enqueue: Enqueue, session: Any, connection: Any) -> bool:
    """Arrange to enqueue when the connection commits. Return False if it is in autocommit mode.

    `session` is the Session that opened the connection, if one did.
    """
    engines_own = connection.dialect._on_connect_isolation_level  # the engine's default (private)
    if connection.get_execution_options().get("isolation_level", engines_own) == "AUTOCOMMIT":
        return False
    two_phase = isinstance(connection.get_transaction(), TwoPhaseTransaction)
    if two_phase and session is None:
        raise InvalidInput(
            "connection= is in a two-phase transaction on another database than the store's, and"
            " Sooner cannot see that commit: use Session(twophase=True), or enqueue afterwards"
        )
    if not connection.in_transaction():
        connection.begin()  # outside a transaction, `rollback()` would send us no event
    if not hasattr(connection, "sooner_follower"):  # kept on the connection, to die with it
        connection.sooner_follower = _Follower(connection, session if two_phase else None)
    connection.sooner_follower.enqueues.append(enqueue)
    return True


class _Follower:
    """The enqueues that wait for one connection's commit."""

    def __init__(self, connection: Any, two_phase_session: Any) -> None:
        self.enqueues: list[Enqueue] = []
        # For each open savepoint that we saw begin, how many enqueues came before it.
        self._savepoints: list[int] = []
        event.listen(connection, "savepoint", self._begin_savepoint)
        event.listen(connection, "release_savepoint", partial(self._end_savepoint, True))
        event.listen(connection, "rollback_savepoint", partial(self._end_savepoint, False))
        event.listen(connection, "rollback", lambda _: self._take())
        event.listen(connection, "commit", self._commit)
        if two_phase_session is not None:
            outbox = _outbox_of_session(two_phase_session, connection)
            event.listen(connection, "prepare_twophase", lambda *_: outbox.store(self._take()))
            event.listen(connection, "rollback_twophase", lambda *_: outbox.withdraw())

    def _begin_savepoint(self, *_: object) -> None:
        self._savepoints.append(len(self.enqueues))

    def _end_savepoint(self, kept: bool, *_: object) -> None:
        first = self._savepoints.pop() if self._savepoints else 0
        if not kept:
            del self.enqueues[first:]

    def _take(self) -> list[Enqueue]:
        enqueues, self.enqueues, self._savepoints = self.enqueues, [], []
        return enqueues

    def _commit(self, connection: Any) -> None:
        """Commit the connection here, so as to release its jobs after: no later event exists."""
        if not (enqueues := self._take()) or not _can_commit(connection):
            return
        dialect, raw = connection.dialect, connection.connection
        base = dialect.loaded_dbapi.Error

        def rollback() -> None:
            dialect.do_rollback(raw)
            dialect.do_ping(raw.dbapi_connection)  # a rollback may hide a lost connection

        try:
            _outbox_for(connection).commit(enqueues, partial(dialect.do_commit, raw), rollback)
        except base as error:
            raise DBAPIError.instance(None, None, error, base, dialect=dialect) from error


def _can_commit(connection: Any) -> bool:
    """Say if COMMIT would commit. After a failed statement, PostgreSQL silently rolls it back."""
    if connection.dialect.name != "postgresql":
        return True
    return false_if_aborted(lambda: connection.exec_driver_sql("SELECT 1").scalar())


def _outbox_for(connection: Any) -> Outbox:
    is_async = connection.dialect.is_async
    return Outbox(lambda call: await_only(in_thread(call))) if is_async else Outbox()


def _outbox_of_session(session: Any, connection: Any) -> Outbox:
    """Return a two-phase session's pending jobs. Only a session sees that commit succeed."""
    if not hasattr(session, "sooner_outbox"):
        new = session.sooner_outbox = _outbox_for(connection)
        # This goes ahead of the session's other hooks, since one of them may raise.
        event.listen(session, "after_commit", lambda _: new.confirm(), insert=True)
        event.listen(session, "after_transaction_end", lambda *_: new.stored.clear())
    outbox: Outbox = session.sooner_outbox
    return outbox
