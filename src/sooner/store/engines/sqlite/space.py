"""Leaving room on the disk to delete jobs, which SQLite cannot do without writing to its log.

The store stops growing a little before the disk is full, and takes no new jobs a little before
that, since running or cancelling a job makes its row longer. In case something else fills the disk,
a file beside the store holds some space, and is given up when that is needed.
"""

import math
import os
import resource
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from sooner.store.engines.sqlite.files import match_permissions

MARGIN = 16 << 20  # enough for the log of a thousand deletions


class DiskSpace(NamedTuple):
    most_bytes: float  # the database may grow to this size
    headroom: float  # new jobs must leave this many of those bytes unused
    plenty: bool  # there is so much room that the next write need not measure again
    tight: bool  # the log must be checkpointed and cut back, as little room is left


def make_room(path: str) -> DiskSpace:
    """Say how far the database may grow. Also grow or delete a file that holds spare space."""
    reserve = Path(f"{path}-reserve")
    disk = os.statvfs(path)
    if not disk.f_blocks:  # this file system does not report its size
        return DiskSpace(math.inf, 0, plenty=True, tight=False)
    free, margin = _free_and_margin(disk)
    store, log, held = _size(Path(path)), _size(Path(f"{path}-wal")), _size(reserve)

    if free < margin:
        free_reserve(path)
    elif held < min(margin, 2 * (store + log)) and free > 2 * margin:
        with suppress(OSError):
            _grow(reserve, min(margin, 4 * (store + log)) - held, Path(path).stat())

    # Count the write-ahead log's bytes too, so that a checkpoint does not change the result.
    most = float(max(0, free + held + store + log - 2 * margin))
    tight = most - store - log < 4 * margin and (log > margin / 4 or free < margin)
    if (limit := resource.getrlimit(resource.RLIMIT_FSIZE)[0]) != resource.RLIM_INFINITY:
        most, tight = min(most, limit // 2), tight or log > limit // 4
    plenty = most - store - log > 4 * MARGIN
    return DiskSpace(most, min(margin / 2, most / 8), plenty, tight)


def free_reserve(path: str) -> None:
    """Delete our spare-space file if the disk is nearly full: SQLite needs room even to read."""
    with suppress(OSError):
        free, margin = _free_and_margin(os.statvfs(path))
        if free < margin // 2:
            Path(f"{path}-reserve").unlink()


def _free_and_margin(disk: os.statvfs_result) -> tuple[int, int]:
    free = disk.f_bavail if os.geteuid() else disk.f_bfree
    return disk.f_frsize * free, min(MARGIN, disk.f_frsize * disk.f_blocks // 8)


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def _grow(reserve: Path, more: int, store: os.stat_result) -> None:
    fd = os.open(reserve, os.O_CREAT | os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW, 0o600)
    try:
        match_permissions(fd, store)
        os.write(fd, bytes(more))
    finally:
        os.close(fd)
