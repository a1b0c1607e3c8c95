"""Waking a thread that waits on file descriptors."""

import select
import socket
import time
from contextlib import suppress
from typing import Protocol

MAX_WAIT = 3600.0


class Readable(Protocol):
    def fileno(self) -> int: ...


class Waker:
    """A socket pair. Any thread may call `wake`; a wake that comes before `wait` is not lost."""

    def __init__(self) -> None:
        self._reader, self.writer = socket.socketpair()
        self.writer.setblocking(False)

    def wake(self) -> None:
        with suppress(OSError):  # A full socket has a wake pending, and a closed one has no waiter.
            self.writer.send(b".")

    def wait(self, until: float, *readable: Readable | None) -> None:
        """Block until `wake` is called, one of `readable` has data, or monotonic time `until`."""
        self.poll(until, {each.fileno(): select.POLLIN for each in readable if each})

    def poll(self, until: float, events: dict[int, int]) -> list[int]:
        """Wait for a wake, the time `until`, or `events` (fd: poll mask). Return the ready fds."""
        poll, own = select.poll(), self._reader.fileno()
        poll.register(own, select.POLLIN)
        for fd, mask in events.items():
            poll.register(fd, mask)
        seconds = min(max(0.0, until - time.monotonic()), MAX_WAIT)
        ready = [fd for fd, _ in poll.poll(seconds * 1000)]
        if own in ready:
            self._reader.recv(4096)
            ready.remove(own)
        return ready

    def close(self) -> None:
        self._reader.close()
        self.writer.close()
