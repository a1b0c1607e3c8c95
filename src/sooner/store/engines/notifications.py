"""What one process tells the others, so that nobody has to poll.

A notification is only a hint. It can be lost, so whoever listens also polls from time to time.
"""

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import asdict

from sooner.core.kinds import Kind
from sooner.core.limits import EVERYONE
from sooner.errors import StoreUnavailable

Topic = Literal["work", "ends"]


class _News(Struct, omit_defaults=True, kw_only=True):
    due: float | None = None  # a job was scheduled for this time
    freed: set[tuple[str, str]] = set()  # jobs of these tasks and tenants made room under a limit
    ended: set[str] = set()  # the jobs with these ids have ended, and someone awaits them
    emitted: set[str] = set()  # the jobs with these ids have new events
    resync: bool = False  # something else has changed, or more than fits in a message
    reopened: bool = False  # some tenants' limits have opened


class _Json(_News):
    ready: list[tuple[Kind, float]] = []  # pairs, since a key in JSON cannot be a kind


class Notification(_News):
    ready: dict[Kind, float] = {}  # kinds with new ready jobs, and the earliest ready_at of those

    def add_due(self, at: float) -> None:
        self.due = at if self.due is None else min(at, self.due)

    def add_waiting(self, state: str, kind: Kind, ready_at: float) -> None:
        if state == "ready":
            self.ready[kind] = min(ready_at, self.ready.get(kind, ready_at))
        elif state == "scheduled":
            self.add_due(ready_at)

    def messages(self, most_bytes: int) -> list[tuple[Topic, bytes]]:
        """Encode a message for each topic that has news. One that is too long becomes `resync`."""
        parts: list[tuple[Topic, _Json]] = []
        if self.ready or self.due is not None or self.freed or self.resync or self.reopened:
            work = _Json([*self.ready.items()], due=self.due, freed=self.freed)
            work.resync, work.reopened = self.resync, self.reopened
            if self.freed and len(self.freed) >= 10:
                work.freed = {(task, EVERYONE) for task, _ in self.freed}
            parts.append(("work", work))
        if self.ended or self.emitted:
            parts.append(("ends", _Json(ended=self.ended, emitted=self.emitted)))
        encoded = [(topic, msgspec.json.encode(message)) for topic, message in parts]
        return [(topic, data if len(data) < most_bytes else _RESYNC) for topic, data in encoded]


_RESYNC = msgspec.json.encode(_Json(resync=True))
_decoder = msgspec.json.Decoder(_Json)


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

    def read(self) -> list[Notification]:
        try:
            messages = _decoder.decode_lines(self._receive())
        except msgspec.DecodeError:
            return [Notification(resync=True)]
        fields = map(asdict, messages)
        return [Notification(dict(each.pop("ready")), **each) for each in fields]


POLL_SECONDS = 0.1
RETRY_SECONDS = 30.0


class PollingListener(Listener):
    """A stand-in that receives nothing, so that its owner polls.

    Once `can_subscribe` returns True, a read raises, which makes the owner subscribe again.
    """

    poll_seconds = POLL_SECONDS

    def __init__(self, can_subscribe: Callable[[], bool] = lambda: False) -> None:
        self._can_subscribe = can_subscribe
        self._retry_at = time.monotonic() + RETRY_SECONDS
        self._pipe = os.pipe()

    def fileno(self) -> int:
        return self._pipe[0]

    def _receive(self) -> bytes:
        if time.monotonic() > self._retry_at:
            self._retry_at = time.monotonic() + RETRY_SECONDS
            if self._can_subscribe():
                raise StoreUnavailable("reconnecting to the store, whose notifications work again")
        return b""

    def close(self) -> None:
        for fd in self._pipe:
            os.close(fd)
