"""The file that a worker keeps locked while it lives, so that its death need not be waited out.

The kernel drops the lock when the worker dies, and on Linux kills its children at the same moment.
A file that is there and unlocked therefore proves that its worker's jobs have stopped. A missing
file proves nothing, since the worker may be on another machine. Nor does a closed connection, since
a proxy or a failover closes those of live workers too.
"""

import fcntl
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

from sooner.store.engines.database import Database

STALE_SECONDS = 86400.0


class LeaseFile:
    def __init__(self, db: Database, worker: int) -> None:
        self.path = Path(f"{_prefix(db)}{worker}")
        self._fd: int | None = None

    def lock(self) -> None:
        """Create the file and hold its lock. A worker that cannot do so goes without a file."""
        try:
            self._fd = os.open(self.path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o644)
            fcntl.flock(self._fd, fcntl.LOCK_EX)
        except OSError:
            self.remove()

    def remove(self) -> None:
        with suppress(OSError):
            self.path.unlink()
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None

    def touched_at(self) -> float:
        return _modified_at(self.path)

    def proves_death(self) -> bool:
        return sys.platform == "linux" and _is_unlocked(self.path)


def remove_stale(db: Database) -> None:
    """Remove the old files of workers that were killed while idle, which no rescue removes."""
    prefix = Path(_prefix(db))
    with suppress(OSError):
        for path in prefix.parent.iterdir():
            ours = path.name.startswith(prefix.name) and path.name[len(prefix.name) :].isdigit()
            if ours and _modified_at(path) < time.time() - STALE_SECONDS and _is_unlocked(path):
                with suppress(OSError):
                    path.unlink()


def _prefix(db: Database) -> str:
    """A pod's containers share /dev/shm, and it outlasts their restarts."""
    return "/dev/shm/sooner-lease-" if db.many_writers else f"{db.location}-lease-"


def _modified_at(path: Path) -> float:
    with suppress(OSError):
        return path.stat().st_mtime
    return 0.0


def _is_unlocked(path: Path) -> bool:
    with suppress(OSError):
        fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
        finally:
            os.close(fd)
        return True
    return False
