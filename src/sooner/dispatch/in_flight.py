"""The jobs that a worker holds, and the slot time that they use."""

from collections import defaultdict, deque
from collections.abc import Collection, Iterable

from msgspec import Struct

from sooner.core.attempts import Claim, Key, Outcome
from sooner.core.kinds import Kind
from sooner.dispatch.statistics import Statistics, run_seconds
from sooner.scheduling.planner import OVERHEAD, RELEASE_AFTER
from sooner.scheduling.policy import Policy, Run

MAX_BYTES = 8 << 20  # of arguments in one claim, unless its first job alone has more


class ClaimBatch(Struct, eq=False, gc=False):
    """Jobs of one kind that go next: one for a free slot, or several tiny ones."""

    kind: Kind
    claims: list[Claim]
    predicted: float | None
    tiny: bool
    claimed_at: float  # on the monotonic clock
    offset: float  # from that clock to the store's
    linked: bool = False  # the end of one of them may let other jobs start
    mark: int = 0
    left: int = 0

    def claim(self, seq: int) -> Claim:
        return next(claim for claim in self.claims if claim.seq == seq)

    def waits(self, outcomes: list[Outcome]) -> list[float]:
        """How long each was ready before it started. A consumer over HTTP reports no start."""
        ready = {claim.seq: claim.ready_at for claim in self.claims}
        claimed_at = self.claimed_at + self.offset
        return [(outcome.started_at or claimed_at) - ready[outcome.seq] for outcome in outcomes]


ByBatch = dict[ClaimBatch, list[Outcome]]


class InFlight:
    """Tells the policy and the statistics of each start and end, and of tiny jobs in bulk."""

    def __init__(self, policy: Policy, statistics: Statistics) -> None:
        self._policy = policy
        self._statistics = statistics
        self._tiny: deque[ClaimBatch] = deque()
        self.jobs: dict[Key, ClaimBatch] = {}
        self.runs: dict[Key, Run] = {}  # those of them that are neither tiny nor paused
        self.paused: dict[Key, Run] = {}  # each with the run that it is waiting to begin
        self.overdue: set[Key] = set()  # that went on without a slot; until another job leaves one
        self.marks: dict[Key, int | None] = {}  # changed by pauses, and not yet in the store
        self.background = 0  # running jobs of negative priority

    def add(self, batch: ClaimBatch) -> None:
        batch.left = len(batch.claims)
        for claim in batch.claims:
            self.jobs[claim.seq, claim.token] = batch
        if batch.tiny:
            self._tiny.append(batch)
        else:
            self._start(batch, batch.claimed_at + batch.offset)

    def age(self, monotonic: float, now: float) -> None:
        """A tiny job that has neither ended nor been released by now is running, and not tiny."""
        tiny = self._tiny
        while tiny and (not tiny[0].left or tiny[0].claimed_at < monotonic - RELEASE_AFTER):
            if (batch := tiny.popleft()).left:
                self._start(batch, now)

    def remove(self, outcomes: Iterable[Outcome], now: float) -> ByBatch:
        """Free the slots of these jobs, and return the outcomes of those that were in flight."""
        ended: ByBatch = defaultdict(list)
        for outcome in outcomes:
            if batch := self.jobs.pop((outcome.seq, outcome.token), None):
                ended[batch].append(outcome)
        for batch, group in ended.items():
            batch.left -= len(group)
            in_bulk = 0.0
            for outcome in group:
                seconds = run_seconds(outcome) + OVERHEAD
                if self.paused and (outcome.seq, outcome.token) in self.paused:
                    self.resume((outcome.seq, outcome.token), now)
                if self.runs and (run := self.runs.pop((outcome.seq, outcome.token), None)):
                    self._stopped(run, now, max(0.0, seconds - run.earlier))
                else:
                    in_bulk += seconds
            if in_bulk:
                self.overdue.clear()
                run = Run(batch.kind, batch.claims[-1].ready_at, now)
                self._policy.started(run)
                self._policy.stopped(run, now, in_bulk)
        return ended

    def set_paused(self, keys: Collection[Key], now: float) -> None:
        for key in keys:
            if key in self.jobs and key not in self.paused:
                if key not in self.runs:  # it was taken for a tiny job
                    batch = self.jobs[key]
                    self._started(key, Run(batch.kind, batch.claim(key[0]).ready_at, now))
                run = self.runs.pop(key)
                self._stopped(run, now, now - run.started_at)
                self.paused[key], self.marks[key] = run.rest(now), None
                self._statistics.paused(self.paused[key])
        for key in self.paused.keys() - keys:
            self.resume(key, now)
            self.overdue.add(key)

    def resume(self, key: Key, now: float, mark: int = 0) -> None:
        run = self.paused.pop(key)
        run.started_at, run.mark = now, mark
        self.marks[key] = mark
        self._started(key, run)

    def _start(self, batch: ClaimBatch, now: float) -> None:
        for claim in batch.claims:
            key = claim.seq, claim.token
            if key in self.jobs and key not in self.runs and key not in self.paused:
                self._started(key, Run(batch.kind, claim.ready_at, now, batch.mark))

    def _started(self, key: Key, run: Run) -> None:
        self.runs[key] = run
        self.background += run.kind.priority < 0
        self._statistics.started(run)
        self._policy.started(run)

    def _stopped(self, run: Run, now: float, seconds: float) -> None:
        self.overdue.clear()
        self.background -= run.kind.priority < 0
        self._statistics.stopped(run)
        self._policy.stopped(run, now, seconds)
