"""The jobs that a worker holds, and the slot time that they use."""

from collections import defaultdict, deque
from collections.abc import Iterable

from msgspec import Struct

from sooner.scheduling.estimator import Estimator
from sooner.scheduling.kind import Kind
from sooner.scheduling.planner import HAND_BACK, OVERHEAD
from sooner.scheduling.policy import Policy, Run
from sooner.store.records import Claim, Key, Outcome


class ClaimBatch(Struct, eq=False, gc=False):
    """Jobs of one kind that go next: one for a free slot, or a string of tiny ones."""

    kind: Kind
    claims: list[Claim]
    predicted: float | None
    tiny: bool
    at: float
    linked: bool = False  # the end of one of them may let other jobs start
    left: int = 0

    def claim(self, seq: int) -> Claim:
        return next(claim for claim in self.claims if claim.seq == seq)


Ended = dict[ClaimBatch, list[Outcome]]


class InFlight:
    """Tells the policy and the estimator of each start and end, and of tiny jobs in bulk."""

    def __init__(self, policy: Policy, estimator: Estimator) -> None:
        self._policy = policy
        self._estimator = estimator
        self._runs: dict[Key, Run] = {}
        self._strings: deque[ClaimBatch] = deque()
        self.held: dict[Key, ClaimBatch] = {}
        self.background = 0  # running jobs of negative priority

    def open(self, turn: ClaimBatch) -> None:
        turn.left = len(turn.claims)
        for claim in turn.claims:
            self.held[claim.seq, claim.token] = turn
        if turn.tiny:
            self._strings.append(turn)
        else:
            self._start(turn, turn.at)

    def age(self, now: float) -> None:
        """A tiny job that has neither ended nor come back by now is running, and is not tiny."""
        while self._strings and (
            not self._strings[0].left or self._strings[0].at < now - HAND_BACK
        ):
            if (turn := self._strings.popleft()).left:
                self._start(turn, now)

    def close(self, outcomes: Iterable[Outcome], now: float) -> Ended:
        """Free the slots of these jobs, and return the outcomes of those that were held."""
        ended: Ended = defaultdict(list)
        for outcome in outcomes:
            if turn := self.held.pop((outcome.seq, outcome.token), None):
                ended[turn].append(outcome)
        for turn, group in ended.items():
            turn.left -= len(group)
            unseen = 0.0
            for outcome in group:
                seconds = outcome.finished_at - outcome.started_at + OVERHEAD
                if self._runs and (run := self._runs.pop((outcome.seq, outcome.token), None)):
                    self.background -= run.kind.priority < 0
                    self._estimator.stopped(run)
                    self._policy.stopped(run, now, seconds)
                else:
                    unseen += seconds
            if unseen:
                run = Run(turn.kind, turn.claims[-1].ready_at, now)
                self._policy.started(run)
                self._policy.stopped(run, now, unseen)
        return ended

    def learn(self, ended: Ended) -> None:
        """Learn from outcomes that the store has accepted, which it does only once."""
        runs: defaultdict[Kind, list[float]] = defaultdict(list)
        for turn, group in ended.items():
            seconds = runs[turn.kind]
            for outcome in group:
                if outcome.ending == "succeeded":
                    seconds.append(outcome.finished_at - outcome.started_at)
                elif outcome.ending in ("timeout", "crashed", "lost"):
                    self._estimator.learn_bound(turn.kind, outcome.finished_at - outcome.started_at)
        for kind, seconds in runs.items():
            self._estimator.learn(kind, seconds)

    def _start(self, turn: ClaimBatch, now: float) -> None:
        for claim in turn.claims:
            if (key := (claim.seq, claim.token)) in self.held:
                run = self._runs[key] = Run(turn.kind, claim.ready_at, now)
                self.background += turn.kind.priority < 0
                self._estimator.started(run)
                self._policy.started(run)
