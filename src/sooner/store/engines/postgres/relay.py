"""Lending a worker's connections to its children, so that they open none of their own.

A child's session is a socket to the supervisor, where a thread runs each statement on the worker's
pool, as a pooler in transaction mode would. To open a session, the child makes a socket pair and
passes one end through the `door`, a socket that it has inherited. No other process can get in.
"""

import os
import pickle
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from typing import Any

import psycopg
from msgspec import Struct

from sooner.errors import StoreError, StoreUnavailable
from sooner.store.engines.database import Row
from sooner.store.engines.postgres.connection import SILENCE_SECONDS, Connection, Query

_HUNG_UP = (OSError, EOFError, pickle.UnpicklingError)


class _Link:
    def __init__(self, end: socket.socket) -> None:
        self.socket, self._reader = end, end.makefile("rb")

    def send(self, message: object) -> None:
        self.socket.sendall(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))

    def receive(self) -> Any:
        return pickle.load(self._reader)

    def close(self) -> None:
        self._reader.close()
        self.socket.close()


class RelayedConnection:
    """A child's stand-in for `Connection`. The supervisor's deadlines bound each of its waits."""

    begin = ("BEGIN",)

    def __init__(self, door: socket.socket) -> None:
        self._door = door
        self._link: _Link | None = None
        self._begin = ""  # the start of a transaction, to be sent with its first statement
        self._unanswered = False  # a call was interrupted, so the next reply would be that call's

    def script(self, text: str) -> None:
        if text == "ROLLBACK":  # the supervisor rolls back for any child that hangs up
            self.close()
        elif text.startswith("BEGIN"):
            self._begin = text
        else:
            self._call("script", text)

    def execute(self, queries: Sequence[Query]) -> list[list[Row]]:
        return self._call("execute", queries)

    def commit(self, queries: Sequence[Query], rank: int) -> list[list[Row]]:
        return self._call("commit", queries, rank)

    def post(self, queries: Sequence[Query]) -> None:
        with suppress(StoreError):
            self._call("post", queries)

    def usable(self) -> bool:
        return not (self._unanswered or self._begin)

    def close(self) -> None:
        if self._link:
            self._link.close()
        self._link, self._begin, self._unanswered = None, "", False

    def _call(self, *request: object) -> list[list[Row]]:
        try:
            if self._unanswered:
                raise EOFError
            self._unanswered, link = True, self._link or self._open()
            begin, self._begin = self._begin, ""
            link.send((begin, *request))
            reply: list[list[Row]] | Exception = [] if request[0] == "post" else link.receive()
        except _HUNG_UP as error:
            raise StoreUnavailable(
                "the worker took its connection to the store back from this process, which may"
                f" have stalled in a transaction for {SILENCE_SECONDS:g} s"
            ) from error
        self._unanswered = False
        if isinstance(reply, Exception):
            raise reply
        return reply

    def _open(self) -> _Link:
        ours, theirs = socket.socketpair()
        ours.settimeout(None)  # a task may have set a default
        self._link = _Link(ours)
        with theirs:
            socket.send_fds(self._door, [b"."], [theirs.fileno()])
        return self._link


class _Commit(Struct, eq=False):
    queries: Sequence[Query]
    rank: int
    reply: list[list[Row]] | Exception | None = None


class Relay:
    """The supervisor's side. It has threads of its own, so a slow store holds up no deadline.

    Children get one connection for transactions, where it waits for them, and one for statements,
    where it does not. So a child that stalls holds up neither claims nor others' steps.
    """

    def __init__(
        self,
        lend: Callable[[], AbstractContextManager[Connection]],
        explain: Callable[[psycopg.Error], StoreError],
        patience: float,
    ) -> None:
        self._lend, self._explain, self._patience = lend, explain, patience
        self._transactions, self._statements = threading.Lock(), threading.Lock()
        self._commits: list[_Commit] = []  # those that wait for the commit under way to end
        self._committing = False
        self._committed = threading.Condition()
        self._inside, self.door = socket.socketpair(type=socket.SOCK_DGRAM)
        for end in (self._inside, self.door):
            end.settimeout(None)
        threading.Thread(target=self._admit, name="sooner-relay", daemon=True).start()

    def _admit(self) -> None:
        while True:
            for fd in socket.recv_fds(self._inside, 1, 1)[1]:
                os.set_inheritable(fd, False)
                end = socket.socket(fileno=fd)
                end.settimeout(None)
                try:
                    threading.Thread(target=self._serve, args=(_Link(end),), daemon=True).start()
                except RuntimeError:  # there is no thread to be had, so the child sees an outage
                    end.shutdown(socket.SHUT_RDWR)

    def _serve(self, link: _Link) -> None:
        with closing(link), suppress(*_HUNG_UP):
            while True:
                begin, method, *arguments = link.receive()
                if begin:
                    try:
                        link.send(self._transact(link, begin, method, arguments))
                    except _HUNG_UP:
                        return None
                    except Exception as error:  # hang up, so that no more of it runs
                        return link.send(error)
                elif method == "commit":
                    link.send(self._commit(_Commit(*arguments)))
                elif method == "post":
                    self._run(method, *arguments)
                else:
                    link.send(self._run(method, *arguments))

    @contextmanager
    def _connection(self, turn: threading.Lock) -> Iterator[Connection]:
        if not turn.acquire(timeout=self._patience):
            raise StoreUnavailable("the worker's connections to its store are stuck or busy")
        try:
            with self._lend() as connection:
                yield connection
        except psycopg.Error as failure:
            raise self._explain(failure) from failure
        finally:
            turn.release()

    def _run(self, method: str, *arguments: object) -> Any:
        try:
            with self._connection(self._statements) as connection:
                return getattr(connection, method)(*arguments)
        except Exception as error:
            return error

    def _transact(self, link: _Link, begin: str, method: str, arguments: list[Any]) -> object:
        """Serve one transaction, from its first call to its end, and return the last reply."""
        with self._connection(self._transactions) as connection:
            link.socket.settimeout(SILENCE_SECONDS)
            try:
                connection.script(begin.replace("BEGIN", "; ".join(connection.begin), 1))
                reply = getattr(connection, method)(*arguments)
                while not connection.idle:
                    link.send(reply)
                    _, method, *arguments = link.receive()
                    reply = getattr(connection, method)(*arguments)
            finally:
                with suppress(psycopg.Error):
                    if not connection.idle:
                        connection.script("ROLLBACK")
        link.socket.settimeout(None)
        return reply

    def _commit(self, commit: _Commit) -> object:
        """Commit along with all the others that arrived while the last commit was under way."""
        with self._committed:
            self._commits.append(commit)
            while self._committing and commit.reply is None:
                self._committed.wait()
            if commit.reply is not None:
                return commit.reply
            group, self._commits, self._committing = self._commits, [], True
        try:
            self._commit_all(sorted(group, key=lambda each: each.rank))
        finally:
            with self._committed:
                self._committing = False
                self._committed.notify_all()
        return commit.reply

    def _commit_all(self, group: list[_Commit]) -> None:
        reply = self._run("commit", [query for each in group for query in each.queries])
        for each in group:
            if not isinstance(reply, Exception):
                each.reply, reply = reply[: len(each.queries)], reply[len(each.queries) :]
            elif isinstance(reply, StoreUnavailable) or len(group) == 1:
                each.reply = reply
            else:  # one of them was refused, and must not take the others with it
                self._commit_all([each])
