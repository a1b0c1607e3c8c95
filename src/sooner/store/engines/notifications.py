"""What one process tells the others, so that nobody has to poll.

A notification is only a hint. It can be lost, so whoever listens also polls from time to time.
"""

import os
import time
from abc import ABC, abstractmethod
from binascii import a2b_base64, b2a_base64
from collections.abc import Callable
from typing import Literal

from msgspec import DecodeError, Struct, msgpack

from sooner.core.kinds import Kind
from sooner.core.limits import EVERYONE
from sooner.errors import StoreError, StoreUnavailable

POLL_SECONDS = 0.1
RETRY_SECONDS = 30.0

Topic = Literal["work", "ends"]  # workers listen for work, and those who await results for ends


class Notification(Struct, omit_defaults=True):
    ready: dict[Kind, float] = {}  # kinds with new ready jobs, and the earliest ready_at of those
    due: float | None = None  # a job was scheduled for this time
    freed: set[tuple[str, str]] = set()  # jobs of these tasks and tenants made room under a limit
    resync: bool = False  # something else has changed, or more than fits in a message
    reopened: bool = False  # some tenants' limits have opened
    ended: set[str] = set()  # the jobs with these ids have ended, and someone awaits them
    emitted: set[str] = set()  # the jobs with these ids have new events

    def add_due(self, at: float) -> None:
        self.due = at if self.due is None else min(at, self.due)

    def add_waiting(self, state: str, kind: Kind, ready_at: float) -> None:
        if state == "ready":
            self.ready[kind] = min(ready_at, self.ready.get(kind, ready_at))
        elif state == "scheduled":
            self.add_due(ready_at)

    def messages(self, most_bytes: int) -> list[tuple[Topic, bytes]]:
        """Encode each topic's news. A message that is too long becomes "reread the database"."""
        parts: dict[Topic, bytes] = {}
        if self.ready or self.due is not None or self.freed or self.resync or self.reopened:
            freed = self.freed if len(self.freed) < 10 else {(t, EVERYONE) for t, _ in self.freed}
            work = Notification(self.ready, self.due, freed, self.resync, self.reopened)
            parts["work"] = _encode(work)
        if self.ended or self.emitted:
            parts["ends"] = _encode(Notification(ended=self.ended, emitted=self.emitted))
        return [(to, data if len(data) < most_bytes else _RESYNC) for to, data in parts.items()]


def _encode(notification: Notification) -> bytes:
    """Encode as one line of base64 msgpack. JSON would not do, as a dict here has tuple keys."""
    return b2a_base64(msgpack.encode(notification), newline=False)


_RESYNC = _encode(Notification(resync=True))
_decoder = msgpack.Decoder(Notification)


class Listener(ABC):
    """A subscription to one topic. Its file descriptor turns readable when a message arrives."""

    poll_seconds = 1.0  # its owner reads the store this often, even if no message comes

    @abstractmethod
    def fileno(self) -> int: ...

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _receive(self) -> bytes:
        """Return the messages that have arrived, one a line, without waiting for any."""

    def catch_up(self) -> None:  # noqa: B027
        """Wait until every message that was sent before now can be read."""

    def mute(self, muted: bool) -> None:  # noqa: B027
        """Stop receiving messages, or start again. Those sent in between are lost."""

    def read(self) -> list[Notification]:
        lines = self._receive().split()
        try:
            return [_decoder.decode(a2b_base64(line)) for line in lines]
        except (DecodeError, ValueError):  # a message is cut short, or from another Sooner version
            return [Notification(resync=True)]


class PollingListener(Listener):
    """A listener that receives nothing, and has its owner poll often instead.

    It tries `subscribe` now and then. Once that works, a read raises, so the owner listens anew.
    """

    poll_seconds = POLL_SECONDS

    def __init__(self, subscribe: Callable[[], Listener] | None = None) -> None:
        self._subscribe = subscribe
        self._retry_at = time.monotonic() + RETRY_SECONDS
        self._pipe = os.pipe()

    def fileno(self) -> int:
        return self._pipe[0]

    def _receive(self) -> bytes:
        if not self._subscribe or time.monotonic() <= self._retry_at:
            return b""
        self._retry_at = time.monotonic() + RETRY_SECONDS
        try:
            self._subscribe().close()
        except StoreError:
            return b""
        raise StoreUnavailable("reconnecting to the store, whose notifications work again")

    def close(self) -> None:
        for fd in self._pipe:
            os.close(fd)
