"""Sharing a lane's slot time between tenants, by weight. docs/scheduler.md has the proof."""

import math
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection

from sooner.core.kinds import Kind
from sooner.scheduling.accounts import Account, AccountOrder, Rank, Unbilled
from sooner.scheduling.estimator import Estimator
from sooner.scheduling.fifo import Fifo
from sooner.scheduling.policy import Policy, Run

IN_VIEW = 16  # how many tenants a worker reads from the store, beside those with running jobs
MAX_IDLE = 10_000  # accounts with nothing waiting or running; past this the oldest is dropped
MAX_PASSES = 16  # how often the least served tenant lets a shorter job go first
TOP_UP = 1.0  # a running job is billed in whole units of this many seconds, and the rest at its end
LEAST_CAP = 0.001  # estimates count for at most this many seconds, until a longer run is seen


class Tenants(Policy):
    """The least served tenant goes next, and its own policy says with which job.

    Another tenant goes first if it would be the less served after both had run their next job. It
    may not if it holds more slots, or has just had a turn while the least served holds none.
    Estimates only break near ties, since they are capped at the longest run seen.
    """

    def __init__(
        self,
        make: Callable[[], Fifo],
        estimator: Estimator,
        untenanted: Fifo,
        runs: Collection[Run],
    ) -> None:
        """Start sharing one priority level's slots between tenants.

        Its policy so far (`untenanted`) and its running jobs (`runs`) go to a tenant named "".
        """
        self._make = make
        self._estimate = estimator.estimate
        self.floor = 0.0  # a tenant that starts waiting counts as having used at least this
        self._cap = LEAST_CAP  # about the longest run seen; no estimate counts for more
        self._now = max((run.started_at for run in runs), default=0.0)
        self._accounts = {"": Account("", untenanted, 0.0)}
        self._idle: OrderedDict[Account, None] = OrderedDict()
        self._waiting: set[Account] = set()
        self._stale: dict[Account, None] = {}  # waiting tenants whose sort key is outdated
        self._served = AccountOrder(self._accounts, self._before_next_job)
        self._finishing = AccountOrder(self._accounts, self._after_next_job)
        self._least = self._accounts[""]  # the tenant that had used least, at the last pick
        self._latest = self._least  # the tenant that was last given a job
        self._pending: list[Account] = []  # tenants with jobs picked but not yet started
        self._elsewhere = [self._least]  # the tenants that may have jobs on other workers
        self._running: set[Account] = set()
        self._unreported: defaultdict[str, float] = defaultdict(float)
        for run in runs:
            self._least.open(run, Unbilled(run.started_at, 0.0), self._now)
        self._update(self._least)

    def waiting(self) -> bool:
        return bool(self._waiting)

    def oldest(self) -> float:
        return min(account.policy.oldest() for account in self._waiting)

    def set_head(self, kind: Kind, ready_at: float | None) -> None:
        account = self._account(kind.tenant)
        account.policy.set_head(kind, ready_at)
        self._update(account)

    def changed(self, kind: Kind) -> None:
        if (account := self._accounts.get(kind.tenant)) and account in self._waiting:
            account.policy.changed(kind)
            self._stale[account] = None

    def pick(self, now: float) -> Kind | None:
        if now != self._now:
            self._advance(now)
        if not self._waiting:
            return None
        for account in self._stale:
            self._served.put(account)
            self._finishing.put(account)
        self._stale.clear()
        least = self._least = self._served.least()
        if len(self._waiting) > 1 and least.passed < MAX_PASSES:
            return self._finishing.least(self._may_go).policy.pick(now)
        return least.policy.pick(now)

    def reach(self, kind: Kind) -> float:
        """Return the latest ready time of jobs that may be batched. Other tenants are ignored."""
        return self._accounts[kind.tenant].policy.reach(kind)

    def take(self, kind: Kind, count: int, head: float | None, now: float) -> int:
        account = self._accounts[kind.tenant]
        if count:
            self.floor = max(self.floor, self._least.virtual_time(now))
            self._least.passed += 1
            account.passed, self._latest = 0, account
            account.pending_jobs += count
            account.pending_seconds += count * min(self._estimate(kind, now), self._cap)
            self._pending.append(account)
        mark = account.policy.take(kind, count, head, now)
        self._update(account)
        return mark

    def rival(self, run: Run, now: float) -> Kind | None:
        own, kind = self._accounts[run.kind.tenant], self.pick(now)
        if kind is None or kind.tenant == own.tenant:
            return own.policy.rival(run, now)
        behind = self._accounts[kind.tenant].committed(now) < own.virtual_time(now)
        return kind if behind else own.policy.rival(run, now)

    def started(self, run: Run) -> None:
        now = run.started_at
        self._advance(now)
        account = self._account(run.kind.tenant)
        account.open(run, Unbilled(now, min(self._estimate(run.kind, now), self._cap)), now)
        account.policy.started(run)
        self._update(account)

    def stopped(self, run: Run, now: float, seconds: float) -> None:
        self._advance(now)
        account = self._accounts[run.kind.tenant]
        self._bill(account, seconds - (account.close(run, now).since - run.started_at))
        if not self._waiting and not account.runs and not account.shared:
            self.floor = max(self.floor, account.billed)  # nobody waited, so don't penalize it
        self._raise_cap(seconds)
        account.policy.stopped(run, now, seconds)
        self._update(account)

    def set_account(self, tenant: str, weight: float, virtual_time: float | None) -> None:
        account = self._account(tenant)
        account.weight = weight
        if virtual_time is not None:
            account.shared = True
            account.billed = virtual_time + self._unreported.get(tenant, 0.0) / weight
        self._update(account)

    def set_others(self, others: Collection[Run], own: Collection[Run], now: float) -> None:
        self._advance(now)
        theirs: dict[Account, list[Run]] = {account: [] for account in self._elsewhere}
        for run in others:
            self._raise_cap(now - run.started_at)
            if (account := self._accounts.get(run.kind.tenant)) and account in self._waiting:
                theirs.setdefault(account, []).append(run)
        self._elsewhere = [account for account, runs in theirs.items() if runs]
        for account, runs in theirs.items():
            account.policy.set_others(runs, account.runs, now)
            account.remote_jobs = len(runs)
            account.remote_seconds = sum(self._unbilled_elsewhere(run, now) for run in runs)
            if account in self._waiting:
                self._stale[account] = None

    def charges(self, now: float) -> dict[str, float]:
        """Return the slot seconds that each tenant has used since the last call."""
        for account in self._running:
            for run, part in list(account.runs.items()):
                if (due := (now - part.since) // TOP_UP * TOP_UP) > 0:
                    account.close(run, now)
                    self._bill(account, due)
                    account.open(run, Unbilled(part.since + due, max(0, part.expected - due)), now)
        charges, self._unreported = self._unreported, defaultdict(float)
        return charges

    def _may_go(self, account: Account) -> bool:
        least = self._least
        if account is least or least.slots:
            return account.slots <= least.slots
        return not account.slots and account is not self._latest

    def _before_next_job(self, account: Account) -> Rank:
        kind = account.policy.pick(now := self._now)
        return account.committed(now), math.inf if kind is None else self._estimate(kind, now)

    def _after_next_job(self, account: Account) -> Rank:
        time, seconds = self._before_next_job(account)
        return time + min(seconds, self._cap) / account.weight, seconds

    def _unbilled_elsewhere(self, run: Run, now: float) -> float:
        elapsed = max(0.0, now - run.started_at)
        expected = min(self._estimate(run.kind, now), self._cap)
        return max(expected, elapsed) - elapsed // TOP_UP * TOP_UP

    def _raise_cap(self, seconds: float) -> None:
        if seconds > 2 * self._cap:  # only on a doubling: a new cap can reorder every tenant
            self._cap = seconds

    def _bill(self, account: Account, seconds: float) -> None:
        account.billed += seconds / account.weight
        if account.shared:
            self._unreported[account.tenant] += seconds

    def _advance(self, now: float) -> None:
        """Set the time, and clear jobs picked earlier: they have started, or another worker won."""
        self._now = now
        for account in self._pending:
            account.pending_jobs, account.pending_seconds = 0, 0.0
            if account in self._waiting:
                self._stale[account] = None
        self._pending.clear()

    def _account(self, tenant: str) -> Account:
        account = self._accounts.get(tenant)
        if account is None:
            account = self._accounts[tenant] = Account(tenant, self._make(), self.floor)
        return account

    def _update(self, account: Account) -> None:
        """After a tenant's state changes, update the sets of waiting, running and idle tenants."""
        if account.policy.waiting():
            if account not in self._waiting and not account.shared:
                account.billed += max(0.0, self.floor - account.virtual_time(self._now))
            self._waiting.add(account)
            self._stale[account] = None
        elif account in self._waiting:
            self._waiting.remove(account)
            self._stale.pop(account, None)
            self._served.discard(account)
            self._finishing.discard(account)
        (self._running.add if account.runs else self._running.discard)(account)
        self._idle.pop(account, None)
        if account not in self._waiting and not account.runs:
            self._idle[account] = None
            if len(self._idle) > MAX_IDLE:
                del self._accounts[self._idle.popitem(last=False)[0].tenant]
