"""The slot time that a tenant has used at one priority, and the ordering of tenants by it."""

from collections.abc import Callable, Mapping
from itertools import count

from msgspec import Struct, field

from sooner.scheduling.fifo import Fifo
from sooner.scheduling.policy import Run
from sooner.scheduling.ranking import Ranking


class Unbilled(Struct, gc=False):
    """The part of a run that has not yet been added to its tenant's `Account.billed`."""

    since: float
    expected: float  # seconds, from `since`


class Account(Struct, eq=False):
    tenant: str
    policy: Fifo  # orders the tenant's own jobs
    billed: float  # its "virtual time": the slot seconds it has used, divided by `weight`
    weight: float = 1.0
    shared: bool = False  # `billed` comes from the store, which keeps it for the whole fleet
    passed: int = 0  # how often others went ahead of it while it was the least served
    runs: dict[Run, Unbilled] = field(default_factory=dict)
    # The next two are sums over `runs`, kept so that no pick has to walk them.
    expected: float = 0.0
    elapsed: float = 0.0  # as of `elapsed_at`
    elapsed_at: float = 0.0
    pending_jobs: int = 0  # taken by the plan that is being made
    pending_seconds: float = 0.0
    remote_jobs: int = 0  # running on other workers
    remote_seconds: float = 0.0

    @property
    def slots(self) -> int:
        return len(self.runs) + self.pending_jobs + self.remote_jobs

    def virtual_time(self, now: float) -> float:
        """Return the tenant's slot seconds so far, running jobs included, divided by its weight."""
        return self.billed + self._elapsed(now) / self.weight

    def committed(self, now: float) -> float:
        """Predict the tenant's slot seconds per unit of weight, once its current jobs end."""
        running = max(self.expected, self._elapsed(now)) if self.runs else 0.0
        return self.billed + (running + self.pending_seconds + self.remote_seconds) / self.weight

    def open(self, run: Run, part: Unbilled, now: float) -> None:
        self.elapsed, self.elapsed_at = self._elapsed(now) + (now - part.since), now
        self.expected += part.expected
        self.runs[run] = part

    def close(self, run: Run, now: float) -> Unbilled:
        elapsed, part = self._elapsed(now), self.runs.pop(run)
        self.elapsed, self.elapsed_at = elapsed - (now - part.since) if self.runs else 0.0, now
        self.expected = self.expected - part.expected if self.runs else 0.0
        return part

    def _elapsed(self, now: float) -> float:
        return self.elapsed + len(self.runs) * (now - self.elapsed_at)


Rank = tuple[float, float]  # a virtual time, and the seconds of the next job to break ties


class AccountOrder:
    """Accounts by a rank that grows as their jobs run. If a rank falls, call `put` again."""

    def __init__(self, accounts: Mapping[str, Account], rank: Callable[[Account], Rank]) -> None:
        self._accounts = accounts
        self._rank = rank
        self._ranking: Ranking[str] = Ranking()
        self._serials = count()  # of equal ranks, the one that was put first goes first

    def put(self, account: Account) -> None:
        time, seconds = self._rank(account)
        self._ranking.put(account.tenant, time, (seconds, next(self._serials)))

    def discard(self, account: Account) -> None:
        self._ranking.put(account.tenant, None)

    def least(self, allowed: Callable[[Account], bool] = lambda _: True) -> Account:
        """Return the lowest-ranked account that is `allowed`. At least one must be allowed."""
        index = 0
        while True:
            time, (seconds, _), tenant = self._ranking.order[index]
            account = self._accounts[tenant]
            if self._rank(account) > (time, seconds):
                self.put(account)
            elif allowed(account):
                return account
            else:
                index += 1
