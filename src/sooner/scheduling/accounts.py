"""A tenant's use of slot time in one lane, and a heap of such accounts."""

from collections.abc import Callable
from heapq import heapify, heappop, heappush
from itertools import count

from msgspec import Struct, field

from sooner.scheduling.fifo import Fifo
from sooner.scheduling.policy import Run


class Unbilled(Struct, gc=False):
    """The part of a run that is not yet in its tenant's virtual time."""

    since: float
    expected: float  # seconds, from `since`


class Account(Struct, eq=False):
    tenant: str
    policy: Fifo  # orders the tenant's own jobs
    billed: float  # virtual time: seconds of slot time over the weight
    weight: float = 1.0
    shared: bool = False  # the store keeps `billed`, for the whole fleet
    waiting: bool = False
    passed: int = 0  # how often others went ahead of it while it was the least served
    runs: dict[Run, Unbilled] = field(default_factory=dict)
    # Sums over `runs`, so that no pick has to walk them.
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
        """Real running time over the weight. No estimate is in it."""
        return self.billed + self._elapsed(now) / self.weight

    def committed(self, now: float) -> float:
        """What the virtual time is expected to be once its running jobs have ended."""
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


Key = tuple[float, float]  # a virtual time, and a tie-break


class AccountHeap:
    """Accounts by a key that grows unannounced as their jobs run. A fall needs a `put`."""

    def __init__(self, key: Callable[[Account, float], Key]) -> None:
        self._key = key
        self._heap: list[tuple[Key, int, Account]] = []
        self._live: dict[Account, int] = {}  # the serial of each account's valid entry
        self._serials = count()

    def put(self, account: Account, now: float) -> None:
        serial = self._live[account] = next(self._serials)
        heappush(self._heap, (self._key(account, now), serial, account))
        if len(self._heap) > 2 * len(self._live) + 64:
            self._heap = [entry for entry in self._heap if self._live.get(entry[2]) == entry[1]]
            heapify(self._heap)

    def discard(self, account: Account) -> None:
        self._live.pop(account, None)

    def least(self, now: float) -> Account:
        while True:
            ranked, serial, account = self._heap[0]
            if self._live.get(account) != serial:
                heappop(self._heap)
            elif self._key(account, now) <= ranked:
                return account
            else:
                self.put(account, now)

    def least_where(self, allowed: Callable[[Account], bool], now: float) -> Account:
        """The least account that is `allowed`. There must be one."""
        skipped = []
        while not allowed(account := self.least(now)):
            skipped.append(heappop(self._heap))
        for entry in skipped:
            heappush(self._heap, entry)
        return account
