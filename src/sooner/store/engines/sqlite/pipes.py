"""Waking other processes on one machine: each listener keeps a named pipe in a shared folder.

Pipes, unlike Unix sockets, have no limit on the length of their path, and unlike loopback ports
they reach a container that shares only the folder.
"""

import errno
import os
import select
import time
from contextlib import suppress
from pathlib import Path

from sooner.errors import StoreUnavailable
from sooner.store.engines.notifications import Listener, Notification, Topic
from sooner.store.engines.sqlite.files import Folder, match_permissions

MAX_MESSAGE = select.PIPE_BUF  # the most that is written to a pipe in one piece
CHECK_SECONDS = 0.05  # a listener checks this often that its pipe has not been deleted


class PipeListener(Listener):
    def __init__(self, folder: Path, topic: Topic, store: os.stat_result) -> None:
        """Make a named pipe with the database's owner and mode, so its users can write to it."""
        folder.mkdir(exist_ok=True)
        fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        match_permissions(fd, store)
        os.close(fd)
        self._path = folder / f"{topic}-{os.urandom(8).hex()}"
        # Senders delete a pipe that has no reader, so keep it under a hidden name until it is open.
        unnamed = self._path.with_name(f".{self._path.name}")
        os.mkfifo(unnamed)
        self._fd = os.open(unnamed, os.O_RDWR | os.O_NONBLOCK | os.O_NOFOLLOW)
        match_permissions(self._fd, store)
        unnamed.rename(self._path)
        self._check_at = 0.0

    def fileno(self) -> int:
        return self._fd

    def _receive(self) -> bytes:
        if time.monotonic() > self._check_at:
            self._check_at = time.monotonic() + CHECK_SECONDS
            if not os.access(self._path, os.F_OK):
                raise StoreUnavailable(f"{self._path.parent} was deleted, and will be made again")
        try:
            return os.read(self._fd, 1 << 17)
        except BlockingIOError:
            return b""

    def close(self) -> None:
        with suppress(OSError):
            self._path.unlink()
        os.close(self._fd)


class Sender:
    def __init__(self, folder: Path) -> None:
        self._folder = Folder(folder)
        self._names: list[str] = []

    def send(self, notification: Notification) -> OSError | None:
        """Write to the listeners of each topic. Return the error if one could not be reached."""
        if self._folder.changed():
            try:
                self._names = os.listdir(self._folder.path)  # noqa: PTH208
            except OSError as error:  # with no folder, there are no listeners
                self._names = []
                return error if isinstance(error, PermissionError) else None
        refusal = None
        for topic, message in notification.messages(MAX_MESSAGE) if self._names else ():
            for name in self._names:
                if name.startswith(topic):
                    refusal = _write(f"{self._folder.path}/{name}", message + b"\n") or refusal
        return refusal


def _write(path: str, data: bytes) -> OSError | None:
    try:
        fd = os.open(path, os.O_WRONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
        try:
            os.write(fd, data)
        finally:
            os.close(fd)
    except PermissionError as error:
        return error
    except OSError as error:  # a full pipe is no loss: its reader is about to wake anyway
        if error.errno == errno.ENXIO:  # its reader has died
            with suppress(OSError):
                Path(path).unlink()
    return None
