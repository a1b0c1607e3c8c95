"""Taking back the jobs of workers that have stopped renewing their leases.

A wall clock can jump, so a lease is judged not by its date but by how long this process has watched
it go unrenewed. The lease's own worker has counted at least as long, so it stops its jobs first.
"""

import logging
import math
from time import monotonic
from typing import NamedTuple

from sooner.store import Store
from sooner.store.fleet.leases import LEASE, LeaseRecord

log = logging.getLogger("sooner")

MARGIN = 1.1  # a lease must go unrenewed for this many times its length, to give its worker time
MAX_GRACE = 300.0  # the most extra time that HTTP consumers get after an outage or a clock step


class _Watch(NamedTuple):
    lease: LeaseRecord
    silent: float  # seconds for which it has been seen to go unrenewed


class Rescuer:
    def __init__(self, store: Store, interval: float) -> None:
        self._leases = store.leases
        self._interval = interval
        self._watches: dict[int, _Watch] = {}
        self._checked_at = -math.inf
        self._offset = math.inf  # the store's clock less the monotonic one, at the last check
        # Until this time, jobs leased to HTTP consumers are not taken back, even if overdue.
        self._grace_until = 0.0

    def run(self) -> int:
        """Take back jobs whose leases have run out, and count them. Call it every `interval`."""
        before = monotonic()
        leases, now = self._leases.in_use()
        after = monotonic()
        # Cap the time since the last check: an outage that stopped us also stopped lease renewals.
        gap, self._checked_at = before - self._checked_at, after
        watched = min(gap, 2 * self._interval)
        jumped, self._offset = now - after - self._offset, now - before
        away = gap + after - before  # an outage may also have held up this very call
        if away > 5 * self._interval or jumped > self._interval:
            # Consumers could not renew during an outage, so they get as long again to do so.
            outage = away if away < math.inf else 0.0
            grace = min(max(jumped, outage, 2.5 * self._interval), MAX_GRACE)
            self._grace_until = max(self._grace_until, after + grace)
        self._watches = {each.worker: self._watch(each, watched, now) for each in leases}
        if not leases:
            return 0
        dead = [id_ for id_, w in self._watches.items() if w.silent >= MARGIN * w.lease.seconds]
        if count := self._leases.rescue(dead, now if after >= self._grace_until else 0.0):
            log.warning(
                "took back %d job(s) whose worker had died, or whose lease had run out", count
            )
        return count

    def _watch(self, lease: LeaseRecord, watched: float, now: float) -> _Watch:
        if (old := self._watches.get(lease.worker)) is None:
            # A lease's date counts for a few seconds at most, as the clock may have jumped.
            overdue = max(0.0, now - max(lease.renewals))
            return _Watch(lease, min(overdue, lease.seconds / 2, LEASE / 2))
        return _Watch(lease, old.silent + watched if old.lease.renewals == lease.renewals else 0.0)
