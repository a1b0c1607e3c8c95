"""Which child gets which job.

A seat is one share of a worker's slots, with one child that runs jobs side by side. A job that
may have to be killed runs alone, in a solo child, and borrows a slot from a seat. So do the last
jobs of a child that is retiring.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence

from sooner.dispatch.in_flight import ClaimBatch
from sooner.scheduling.planner import HAND_BACK, HORIZON, Capacity
from sooner.store.records import Claim
from sooner.worker.process import Child

MAX_HELD = 1000  # jobs in one plan, however many children there are

Share = list[tuple[ClaimBatch, list[Claim]]]
Solo = Callable[[int, int], Child | None]  # for a seat, and a job with so many crashes


class SlotAllocator:
    """The children's slots at one moment."""

    def __init__(self, children: Sequence[Child], slots: int, max_jobs: float, now: float) -> None:
        self._now = now
        self._max_jobs = max_jobs
        self.hosts = [c for c in children if c.ready_at and not c.solo and not c.retiring]
        self.slots = dict.fromkeys(self.hosts, slots)  # what each may use itself
        by_seat = {host.seat: host for host in self.hosts}
        for child in children:
            if (host := by_seat.get(child.seat, child)) is not child:
                self.slots[host] -= child.slots_used

    def room(self) -> Capacity:
        room = Capacity(0)
        for host in self.hosts:
            free, brisk = max(0, self._free(host)), host.brisk_until > self._now
            room.slots += free
            if free or brisk:
                room.brisk |= brisk
                room.hold_seconds += max(0.0, min(HORIZON, 2 * HORIZON - host.held_seconds))
                room.hold_jobs += int(min(MAX_HELD, self._max_jobs - host.taken - free))
        room.hold_jobs = min(MAX_HELD, room.hold_jobs)
        return room

    def share(
        self, turns: list[ClaimBatch], killable: Collection[str], solo: Solo
    ) -> tuple[dict[Child, Share], Share]:
        """Give out jobs that were claimed for `room`. Return the shares, and what is left."""
        shares: dict[Child, Share] = defaultdict(list)
        unplaced: Share = []
        suspects: Child | None = None

        def give(child: Child | None, turn: ClaimBatch, claims: list[Claim]) -> None:
            if child is None:
                unplaced.append((turn, claims))
            else:
                child.hold(turn, claims, self._now)
                shares[child].append((turn, claims))

        for turn in turns:
            # A job that was there when a process died runs apart, so it can take no others down.
            claims = [claim for claim in turn.claims if not claim.crashes]
            if not turn.tiny:
                if turn.kind.task in killable:
                    give(self._borrow(solo), turn, turn.claims)
                else:
                    crashes = turn.claims[0].crashes
                    give(
                        self._borrow(solo, crashes) if crashes else self._roomiest(),
                        turn,
                        turn.claims,
                    )
                continue
            if len(claims) < len(turn.claims):
                suspects = suspects or self._borrow(solo)
                give(suspects, turn, [claim for claim in turn.claims if claim.crashes])
            hosts = [h for h in self.hosts if self._free(h) > 0 or h.brisk_until > self._now]
            hosts.sort(key=lambda host: (self._free(host) <= 0, host.held_seconds))
            for index, host in enumerate(hosts):
                allowed = self._max_jobs - host.taken
                if count := int(min(math.ceil(len(claims) / (len(hosts) - index)), allowed)):
                    give(host, turn, claims[:count])
                    host.brisk_until, claims = self._now + HAND_BACK, claims[count:]
            if claims:
                give(None, turn, claims)
        return shares, unplaced

    def _free(self, host: Child) -> int:
        return int(min(self.slots[host] - len(host.jobs), self._max_jobs - host.taken))

    def _roomiest(self) -> Child | None:
        """Spreading jobs over the children spreads them over the cores."""
        host = max(self.hosts, key=self._free, default=None)
        return host if host is not None and self._free(host) > 0 else None

    def _borrow(self, solo: Solo, crashes: int = 0) -> Child | None:
        host = self._roomiest()
        child = host and solo(host.seat, crashes)
        if host and child:
            self.slots[host] -= 1
        return child
