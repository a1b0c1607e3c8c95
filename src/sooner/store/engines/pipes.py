"""Waking other processes on one machine: each listener keeps a named pipe in a shared folder.

Pipes, unlike Unix sockets, have no limit on the length of their path, and unlike loopback ports
they reach a container that shares only the folder.
"""

import errno
import os
import select
import stat
from contextlib import suppress
from pathlib import Path

from sooner.store.engines.notifications import Listener, Topic

MAX_MESSAGE = select.PIPE_BUF  # the most that is written to a pipe in one piece


class PipeListener(Listener):
    def __init__(self, folder: Path, topic: Topic, mode: int) -> None:
        """`mode` is the store's, so that whoever can use that can wake us."""
        with suppress(FileExistsError):
            folder.mkdir()
            folder.chmod(folder.stat().st_mode & stat.S_ISGID | mode | (mode & 0o444) >> 2)
        self._path = folder / f"{topic}-{os.urandom(8).hex()}"
        # Senders remove a pipe that nobody reads, so it gets its name only once it is open.
        unnamed = self._path.with_name(f".{self._path.name}")
        os.mkfifo(unnamed)
        unnamed.chmod(mode)
        self._fd = os.open(unnamed, os.O_RDWR | os.O_NONBLOCK)
        unnamed.rename(self._path)

    def fileno(self) -> int:
        return self._fd

    def _receive(self) -> bytes:
        try:
            return os.read(self._fd, 1 << 17)
        except BlockingIOError:
            return b""

    def close(self) -> None:
        self._path.unlink(missing_ok=True)
        os.close(self._fd)


def send(folder: Path, topic: Topic, message: bytes) -> None:
    with suppress(OSError):
        for name in os.listdir(folder):  # noqa: PTH208  (pathlib would double an enqueue's cost)
            if name.startswith(topic):
                _write(f"{folder}/{name}", message + b"\n")


def _write(path: str, data: bytes) -> None:
    try:
        fd = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
        try:
            os.write(fd, data)
        finally:
            os.close(fd)
    except OSError as error:  # a full pipe is no loss: its reader is about to wake anyway
        if error.errno == errno.ENXIO:
            Path(path).unlink(missing_ok=True)
