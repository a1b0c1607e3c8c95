"""Keeping a SQLite store's files safe from other code in the same process that opens them.

SQLite takes POSIX locks, and a process loses those when it closes *any* descriptor of the file, as
it does when it zips the folder or reads the store with `sqlite3`. Others would then delete the
write-ahead log under it, or write at the same time. To prevent both, Sooner takes further locks, of
kinds that last until its own descriptor is closed.
"""

import fcntl
import os
import stat
import struct
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

# SQLite locks these bytes (a start and a length) of each file while a connection is open.
_IN_USE = {"": (0x40000002, 510), "-shm": (128, 1)}
# Changes this close together may get the same timestamp, which is kept in ticks or whole seconds.
TICK_SECONDS, COARSE_TICK_SECONDS = 0.025, 2.5

# Closing a descriptor drops SQLite's locks too, so these stay open while a path has a connection.
_descriptors: dict[str, dict[int, int]] = {}  # by path, and then by inode
_connections: dict[str, int] = {}
_registry = threading.RLock()  # re-entrant, as the garbage collector may close a connection


def create(path: Path) -> None:
    """Create an empty file if there is none, for its owner and (umask allowing) its group only."""
    with _registry, suppress(FileExistsError):
        fd = os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o660)
        try:
            if os.geteuid() == 0:  # as root, give it to the folder's owner, who could not open it
                with suppress(OSError):
                    os.fchown(fd, (folder := path.parent.stat()).st_uid, folder.st_gid)
        finally:
            os.close(fd)


def match_permissions(fd: int, store: os.stat_result) -> None:
    """Give a file or a folder the store's owner and mode, as far as this user is allowed to."""
    mode, present = store.st_mode & 0o666, os.fstat(fd).st_mode
    if stat.S_ISDIR(present):
        mode |= (mode & 0o444) >> 2 | present & stat.S_ISGID
    with suppress(OSError):
        os.fchown(fd, store.st_uid if os.geteuid() == 0 else -1, store.st_gid)
    with suppress(OSError):
        os.fchmod(fd, mode)


class Folder:
    """Tells by one `stat` whether a name in a folder may have come, gone or been replaced.

    That is far cheaper than a `stat` of the -wal file. Once its times have been read, Linux gives
    the next write a new timestamp, and the next commit has more to flush.
    """

    def __init__(self, path: Path) -> None:
        self.path = str(path)
        self._seen: object = None

    def changed(self) -> bool:
        """Say no only if nothing has changed since the last yes. Say yes at least once a second."""
        now, before = time.time(), self._seen
        try:
            found = os.stat(self.path)  # noqa: PTH116
        except OSError as error:
            self._seen = (int(now), error.errno)
        else:
            tick = TICK_SECONDS if found.st_ctime % 1 else COARSE_TICK_SECONDS
            settled = now > found.st_ctime + tick
            self._seen = (int(now), found.st_ino, found.st_ctime_ns) if settled else None
        return self._seen is None or self._seen != before


class Files:
    """One connection's locks on the files. Make it before connecting, and call `protect` after."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._log = -1
        self.inodes: dict[str, int] = {}
        with _registry:
            _connections[path] = _connections.get(path, 0) + 1

    def protect(self) -> None:
        store = Path(self._path).stat()
        self._log = os.open(f"{self._path}-wal", os.O_RDONLY | os.O_NOFOLLOW)
        match_permissions(self._log, store)
        self.inodes["-wal"] = os.fstat(self._log).st_ino
        with _registry:
            descriptors = _descriptors.setdefault(self._path, {})
            for suffix, span in _IN_USE.items():
                path = Path(self._path + suffix)
                inode = self.inodes[suffix] = path.stat().st_ino
                if inode not in descriptors:
                    descriptors[inode] = os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
                _lock(descriptors[inode], fcntl.F_RDLCK, *span)
            match_permissions(descriptors[self.inodes["-shm"]], store)

    def gone(self) -> list[str]:
        """Return the suffixes ("", "-wal", "-shm") of files deleted or replaced since we opened."""
        return [end for end, inode in self.inodes.items() if inode_of(self._path + end) != inode]

    def try_lock(self) -> bool:
        """Try to become the only writer, by a flock on the -wal file, which SQLite never locks."""
        try:
            fcntl.flock(self._log, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def unlock(self) -> None:
        fcntl.flock(self._log, fcntl.LOCK_UN)

    def release(self, disconnect: Callable[[], None]) -> None:
        with _registry:
            _connections[self._path] -= 1
            descriptors = {}
            if not _connections[self._path]:
                del _connections[self._path]
                descriptors = _descriptors.pop(self._path, {})
            for fd in descriptors.values():
                _lock(fd, fcntl.F_UNLCK, 0, 0)  # our locks would block SQLite's final checkpoint
            try:
                disconnect()
            finally:
                for fd in {*descriptors.values(), self._log} - {-1}:
                    os.close(fd)


def inode_of(path: str) -> int | None:
    try:
        return os.stat(path).st_ino  # noqa: PTH116  (pathlib would cost more than the call)
    except FileNotFoundError:
        return None


def _lock(fd: int, kind: int, start: int, length: int) -> None:
    if sys.platform == "linux":
        fcntl.fcntl(fd, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", kind, 0, start, length, 0))
