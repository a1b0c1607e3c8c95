"""A cache of what is read from the whole store, so that watching costs workers little."""

import asyncio
import math
import threading
import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np
from msgspec import Struct, field

from sooner import waits
from sooner.client.app import App
from sooner.errors import StoreError
from sooner.insight.status import Status, status
from sooner.store import Store
from sooner.store.fleet import counters
from sooner.store.fleet.schedules import ScheduleRow
from sooner.store.queries import browsing
from sooner.store.sharing.limits import TaskLimits

T = TypeVar("T")

FRESH = 1.0  # seconds for which a value is reused
COST_FACTOR = 10  # or this many times as long as it took to read, up to MAX_AGE
MAX_AGE = 3.0
SLOW = 0.05  # a value that took longer to read is served for GRACE more, as the next is read
GRACE = 3.0
BUCKETS = 60


class Traffic(Struct):
    """A window in BUCKETS parts: what ended in each, and how many jobs were ready at each edge."""

    edges: list[int]
    succeeded: list[int]
    failed: list[int]
    ready: list[float]
    sampled: bool  # `ready` is an estimate


class _Cached(Struct):
    lock: threading.Lock = field(default_factory=threading.Lock)
    value: Any = None
    read_at: float = 0.0  # all three on the monotonic clock
    fresh_until: float = -math.inf
    usable_until: float = -math.inf


class StoreCache:
    def __init__(self, app: App) -> None:
        self._app = app
        self._entries: dict[Hashable, _Cached] = {}

    async def status(self) -> Status:
        return await self._read("status", status)

    async def counters(self) -> counters.Totals:
        return await self._read("counters", lambda store: counters.read(store.db))

    async def traffic(self, window: int) -> Traffic:
        return await self._read(("traffic", window), lambda store: _traffic(store, window))

    async def report(self, window: int, jobs: int = 3000) -> waits.Report:
        """Report on the window, or on as much of it as holds about this many jobs."""
        return await self._read(
            ("report", window, jobs),
            lambda store: waits.report(store, since=_now(store) - window, limit=jobs),
        )

    async def limits(self) -> TaskLimits:
        return await self._read("limits", lambda store: store.workers.limits())

    async def schedules(self, most: int) -> list[ScheduleRow]:
        return await self._read(
            ("schedules", most), lambda store: store.schedules.page("", "", most)
        )

    async def ping(self) -> None:
        await self._read("ping", _now)

    def age_of(self, value: object) -> float:
        """Seconds since a value that has just been returned was read."""
        times = [entry.read_at for entry in self._entries.values() if entry.value is value]
        return time.monotonic() - times[0] if times else MAX_AGE + GRACE

    def forget(self) -> None:
        """Whoever has just changed something should see the change."""
        self._entries = {}

    async def _read(self, key: Hashable, read: Callable[[Store], T]) -> T:
        entry = self._entries.setdefault(key, _Cached())

        def refresh() -> None:
            with entry.lock:
                if (start := time.monotonic()) >= entry.fresh_until:
                    entry.value, entry.read_at = read(self._app.store), start
                    took = time.monotonic() - start
                    entry.fresh_until = start + took + min(max(FRESH, COST_FACTOR * took), MAX_AGE)
                    entry.usable_until = entry.fresh_until + GRACE * (took > SLOW)

        def refresh_ahead() -> None:
            with suppress(StoreError):  # whoever asks once the value has lapsed is told
                refresh()

        # Not on the store's own threads, where viewers would hold up submits.
        if (now := time.monotonic()) >= entry.usable_until:
            await asyncio.to_thread(refresh)
        elif now >= entry.fresh_until and not entry.lock.locked():
            asyncio.get_running_loop().run_in_executor(None, refresh_ahead)
        value: T = entry.value
        return value


def _now(store: Store) -> float:
    with store.db.session() as session:
        return session.now()


def _traffic(store: Store, window: int) -> Traffic:
    step = window // BUCKETS
    with store.db.session() as session:
        end = int(session.now())
        edges = list(range(end - window, end + 1, step))
        succeeded = browsing.count_ends(session, "succeeded", edges)
        failed = browsing.count_ends(session, "failed", edges)
        spans = browsing.ready_spans(session, edges[0])
    since, until, weight = np.array(spans, float).reshape(-1, 3).T
    at = np.array(edges)[:, None]
    ready = ((since <= at) & ~(until <= at)) @ weight  # `until` is NaN while a job still waits
    return Traffic(edges, succeeded, failed, ready.tolist(), sampled=bool((weight > 1).any()))
