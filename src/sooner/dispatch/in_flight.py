"""The jobs that a worker holds, and the slot time that they use."""

from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable

from msgspec import Struct
from msgspec.structs import replace

from sooner.core.attempts import Claim, Key, Outcome
from sooner.core.batches import job_outcomes
from sooner.core.kinds import Kind
from sooner.dispatch.statistics import run_seconds
from sooner.scheduling.estimator import Estimator
from sooner.scheduling.planner import OVERHEAD, RELEASE_AFTER
from sooner.scheduling.policy import Policy, Run
from sooner.store.engines.database import Database
from sooner.store.flows.pauses import set_marks
from sooner.support.grouping import grouped

MAX_BYTES = 8 << 20  # of arguments in one claim, unless its first job alone has more


class ClaimBatch(Struct, eq=False, gc=False):
    """Jobs of one kind that go next: one for a free slot, or several tiny ones."""

    kind: Kind
    claims: list[Claim]
    predicted: float | None
    tiny: bool
    claimed_at: float  # on the monotonic clock
    offset: float  # the store's clock, less the monotonic one
    linked: bool = False  # the end of one of these jobs may let other jobs start
    # For jobs of a batched call that has ended: if it never started, its first job has the `seq`
    # of each job that it paid its limits for. Otherwise this is empty.
    paid_for: dict[int, list[int]] | None = None

    def claim(self, seq: int) -> Claim:
        return next(claim for claim in self.claims if claim.seq == seq)

    def keys(self, key: Key) -> list[Key]:
        """Return the claims that `key` stands for: its own, or all those of a batched call."""
        call = self.claims[0].batch
        return [claim.key for _, claim in call.claimed] if call else [key]

    def per_job(self, outcomes: list[Outcome]) -> "ByBatch":
        """Turn the outcome of a batched call into those of its jobs. Others stay as they are."""
        if not (call := self.claims[0].batch):
            return {self: outcomes}
        by_seq = {outcome.seq: outcome for outcome in job_outcomes(call, outcomes[0])}
        called = [claim.seq for _, claim in call.called]
        paid_for = {called[0]: called} if outcomes[0].ending == "unstarted" else {}
        ended: ByBatch = {}
        for kind, jobs in grouped(call.claimed, lambda job: job[0]).items():
            own = replace(self, kind=kind, claims=[claim for _, claim in jobs], paid_for=paid_for)
            ended[own] = [by_seq[each.seq] for each in own.claims]
        return ended

    def waits(self, outcomes: list[Outcome]) -> list[float]:
        ready = {claim.seq: claim.ready_at for claim in self.claims}
        return [outcome.started_at - ready[outcome.seq] for outcome in outcomes]


ByBatch = dict[ClaimBatch, list[Outcome]]


class InFlight:
    """Tells the policy and the estimator of each start and end, and of tiny jobs in bulk."""

    def __init__(self, policy: Policy, estimator: Estimator) -> None:
        self._policy = policy
        self._estimator = estimator
        self._tiny: deque[ClaimBatch] = deque()  # the batches that `age` has yet to look at
        self._marks: dict[Key, int | None] = {}  # unsaved changes to `Run.mark`; None if paused
        self.jobs: dict[Key, ClaimBatch] = {}
        self.runs: dict[Key, Run] = {}  # running jobs, except the very short ones
        self.paused: dict[Key, Run] = {}  # paused jobs, each with the `Run` it will resume as
        self.overdue: set[Key] = set()  # jobs that resumed with no free slot, until one frees

    def add(self, batch: ClaimBatch, mark: int) -> None:
        for claim in batch.claims:
            self.jobs[claim.seq, claim.token] = batch
        if batch.tiny:
            self._tiny.append(batch)
        else:
            [claim], now = batch.claims, batch.claimed_at + batch.offset
            self._started(claim.key, Run(batch.kind, claim.ready_at, now, mark))

    def age(self, monotonic: float, now: float) -> None:
        """Count as running any job that was expected to be very short but is still held by now."""
        aged = []
        while self._tiny and self._tiny[0].claimed_at < monotonic - RELEASE_AFTER:
            aged.append(self._tiny.popleft())
        held = set(self.jobs.values()) if aged else set()
        for batch in filter(held.__contains__, aged):
            for claim in batch.claims:
                if claim.key in self.jobs:
                    self._count_as_running(claim, now)

    def remove(self, outcomes: Iterable[Outcome], now: float) -> ByBatch:
        """Free the slots of these jobs, and return the outcomes of those that were in flight."""
        ended: ByBatch = defaultdict(list)
        for outcome in outcomes:
            if batch := self.jobs.pop((outcome.seq, outcome.token), None):
                ended[batch].append(outcome)
        for batch, group in ended.items():
            in_bulk = 0.0
            for outcome in group:
                seconds = run_seconds(outcome) + OVERHEAD
                if call := batch.claims[0].batch:  # each tenant pays for its part of the call
                    parts = Counter(kind for kind, _ in call.called)
                    for kind in parts.keys() - {batch.kind}:
                        self._charge(Run(kind, now, now), seconds * parts[kind] / parts.total())
                    seconds *= parts[batch.kind] / parts.total()
                if self.paused and (run := self.paused.get((outcome.seq, outcome.token))):
                    self.resume(run, now)
                if self.runs and (run := self.runs.pop((outcome.seq, outcome.token), None)):
                    self._stopped(run, now, max(0.0, seconds - run.earlier))
                else:
                    in_bulk += seconds
            if in_bulk:
                self.overdue.clear()
                self._charge(Run(batch.kind, batch.claims[-1].ready_at, now), in_bulk)
        return ended

    def set_paused(self, keys: Collection[Key], now: float) -> None:
        for key in keys:
            if key in self.jobs and key not in self.paused:
                self._count_as_running(self.jobs[key].claim(key[0]), now)
                run = self.runs.pop(key)
                self._stopped(run, now, now - run.started_at)
                self.paused[key], self._marks[key] = run.rest(now), None
                self._estimator.paused(self.paused[key])
        for key in self.paused.keys() - keys:
            self.resume(self.paused[key], now)
            self.overdue.add(key)

    def resume(self, run: Run, now: float, mark: int = 0) -> None:
        key = next(key for key, paused in self.paused.items() if paused is run)
        del self.paused[key]
        run.started_at, run.mark, self._marks[key] = now, mark, mark
        self._started(key, run)

    def write_marks(self, db: Database) -> None:
        """Tell other workers which jobs have paused or resumed, so that they count slots right."""
        if marks := self._marks:
            written = set_marks(db, marks)
            self._marks = {key: marks[key] for key in marks.keys() - written if key in self.jobs}

    def _charge(self, run: Run, seconds: float) -> None:
        self._policy.started(run)
        self._policy.stopped(run, run.started_at, seconds)

    def _count_as_running(self, claim: Claim, now: float) -> None:
        if (key := claim.key) not in self.runs and key not in self.paused:
            self._started(key, Run(self.jobs[key].kind, claim.ready_at, now))

    def _started(self, key: Key, run: Run) -> None:
        self.runs[key] = run
        self._estimator.started(run)
        self._policy.started(run)

    def _stopped(self, run: Run, now: float, seconds: float) -> None:
        self.overdue.clear()
        self._estimator.stopped(run)
        self._policy.stopped(run, now, seconds)
