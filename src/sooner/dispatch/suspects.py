"""Keeping a job that may take its whole worker down away from other jobs.

Nobody can tell which of a dead worker's jobs killed it, so each that has been lost more than once
is a suspect. Every further loss leaves a suspect fewer neighbours, until it runs alone. From then
on, only the job that is to blame is lost again.
"""

import logging
import math
from collections.abc import Callable, Collection

from msgspec.structs import replace

from sooner.core.attempts import DRAIN_SECONDS, SUSPECT_LOSSES, Key, Outcome, max_crowd, unstarted
from sooner.dispatch.in_flight import ClaimBatch
from sooner.scheduling.planner import Capacity

log = logging.getLogger("sooner")


class Suspects:
    def __init__(self, slots: int | None, in_hand: Callable[[], Collection[Key]]) -> None:
        """`in_hand` returns the jobs that would be lost if this worker died now."""
        self._slots = slots
        self._in_hand = in_hand
        self._claim_size = math.inf  # The next claim is this small, as more suspects may follow.
        self._start_by = 0.0
        self.crowds: dict[Key, int] = {}  # How many jobs each suspect lets the worker hold.
        self.waiting: list[ClaimBatch] = []  # These are claimed, and wait for other jobs to end.

    def narrow(self, capacity: Capacity) -> Capacity:
        """Return as much of `capacity` as the suspects in hand allow a claim to use."""
        room = min(self._room(), self._claim_size)
        return capacity if room == math.inf else Capacity(int(max(0, min(capacity.slots, room))))

    def screen(
        self, batches: list[ClaimBatch], now: float
    ) -> tuple[list[ClaimBatch], list[Outcome]]:
        """Return the claimed jobs that start now, and outcomes for those that go back in line.

        If there are suspects among them, the first few are kept `waiting`, and no job starts.
        """
        self._claim_size = math.inf
        found = [
            (b, claim) for b in batches for claim in b.claims if claim.losses >= SUSPECT_LOSSES
        ]
        if not (found and self._slots):
            return batches, []
        claimed = [claim.key for batch in batches for claim in batch.claims]
        self._claim_size = max_crowd(self._slots, max(claim.losses for _, claim in found))
        others = len(self._in_hand()) - len(claimed)
        for batch, claim in found[: max(1, self._claim_size - others)]:
            crowd = self.crowds[claim.key] = max_crowd(self._slots, claim.losses)
            self.waiting.append(replace(batch, claims=[claim]))
            company = "alone" if crowd == 1 else f"beside at most {crowd - 1} other(s)"
            message = "job %s (%s) has been lost with %d workers, so it runs %s"
            log.getChild("jobs").warning(message, claim.id, batch.kind.task, claim.losses, company)
        self._start_by = now + DRAIN_SECONDS
        return [], [unstarted(*key) for key in claimed if key not in self.crowds]

    def start(self, now: float) -> list[ClaimBatch]:
        """Return the waiting suspects, once enough other jobs have ended."""
        if self._room() < 0 and now < self._start_by:
            return []
        batches, self.waiting = self.waiting, []
        return batches

    def hand_back(self) -> list[Outcome]:
        batches, self.waiting = self.waiting, []
        return [unstarted(*batch.claims[0].key) for batch in batches]

    def _room(self) -> float:
        """Return how many more jobs the worker may hold, which is negative if it has too many."""
        if not self.crowds:
            return math.inf
        jobs = self._in_hand()
        self.crowds = {key: crowd for key, crowd in self.crowds.items() if key in jobs}
        return min(self.crowds.values(), default=math.inf) - len(jobs)
