"""Shares readings of the whole store among viewers, so that watching costs workers little."""

import asyncio
import math
import threading
import time
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from msgspec import Struct, field

from sooner import waits
from sooner.client.app import App
from sooner.core.limits import TaskLimits
from sooner.insight.schedules import ScheduleStatus, listed, statuses
from sooner.insight.status import Status, status
from sooner.store import Store
from sooner.store.fleet import counters
from sooner.store.queries.browsing import Traffic, traffic

T = TypeVar("T")

# A value is reused for ten times as long as it took to read, within these bounds in seconds.
FRESH, MAX_AGE = 1.0, 3.0


class _Cached(Struct):
    lock: threading.Lock = field(default_factory=threading.Lock)
    value: Any = None
    read_at: float = 0.0  # Both times are on the monotonic clock.
    fresh_until: float = -math.inf


class StoreCache:
    def __init__(self, app: App) -> None:
        self._app = app
        self._entries: dict[Hashable, _Cached] = {}

    async def status(self) -> Status:
        return await self._read("status", status)

    async def counters(self) -> counters.Totals:
        return await self._read("counters", lambda store: counters.read(store.db))

    async def traffic(self, window: int) -> Traffic:
        return await self._read(("traffic", window), lambda store: traffic(store.db, window))

    async def report(self, window: int, jobs: int = 3000) -> waits.Report:
        """Report on waits in the last `window` seconds, reading at most about `jobs` jobs."""
        return await self._read(
            ("report", window, jobs),
            lambda store: waits.report(store, since=store.db.now() - window, limit=jobs),
        )

    async def limits(self) -> TaskLimits:
        return await self._read("limits", lambda store: store.workers.limits())

    async def schedules(self, most: int) -> list[ScheduleStatus]:
        return await self._read(
            ("schedules", most), lambda store: statuses(store, listed(store, limit=most)[:most])
        )

    async def ping(self) -> None:
        await self._read("ping", lambda store: store.db.now())

    def age_of(self, value: object) -> float:
        """Return how many seconds ago a value from this cache was read from the store."""
        entries = list(self._entries.values())  # A view's thread may ask while the loop adds one.
        times = [entry.read_at for entry in entries if entry.value is value]
        return time.monotonic() - times[0] if times else MAX_AGE

    def forget(self) -> None:
        """Drop every value, so that a user who has just changed something sees the change."""
        self._entries = {}

    async def _read(self, key: Hashable, read: Callable[[Store], T]) -> T:
        entry = self._entries.setdefault(key, _Cached())

        def refresh() -> None:
            with entry.lock:
                if (start := time.monotonic()) >= entry.fresh_until:
                    entry.value, entry.read_at = read(self._app.store), start
                    took = time.monotonic() - start
                    entry.fresh_until = start + took + min(max(FRESH, 10 * took), MAX_AGE)

        if time.monotonic() >= entry.fresh_until:
            # Use asyncio's pool: job submissions use `in_thread`'s, and slow pages would block it.
            await asyncio.to_thread(refresh)
        value: T = entry.value
        return value
