"""A named limit, as users hold it: given to tasks, and changed while workers run."""

from collections import Counter
from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from sooner.client.job import running
from sooner.core import checks
from sooner.core.limits import LimitRule, TaskLimits
from sooner.core.options import limit_sizes
from sooner.errors import InvalidInput, SoonerError
from sooner.store import Store
from sooner.support.threads import in_thread, threaded

MAX_CHARGE = 1e15


class Owner(Protocol):
    """What a limit needs of its app."""

    @property
    def store(self) -> Store: ...

    def task_limits(self) -> TaskLimits: ...


class _Registered(NamedTuple):
    """The limits that workers have registered in a store, in place of their app."""

    store: Store
    known: TaskLimits

    def task_limits(self) -> TaskLimits:
        return self.known


class Limit:
    """What `app.limit()` returns. Give it to tasks with `@app.task(limits=[...])`."""

    def __init__(
        self, app: Callable[[], Owner], rule: LimitRule, cost: Callable[..., float] | None = None
    ) -> None:
        self._app = app  # a function, as Django makes its app only when it is first used
        self.name = rule.name
        self.rule = rule
        self.cost = cost

    @classmethod
    def named(cls, store: Store, name: str, known: TaskLimits) -> "Limit":
        """Find a limit by its name, for an operator who does not have the app's code."""
        rules = {rule.name: rule for own in known.values() for rule in own}
        if name not in rules:
            others = f"choose from {', '.join(sorted(rules)[:20])}"
            raise InvalidInput(
                f"there is no limit {name!r:.300}: "
                + (others if rules else "a limit is known once a worker with it has started")
            )
        return cls(lambda: _Registered(store, known), rules[name])

    def costing(self, cost: Callable[..., float]) -> "Limit":
        """Return this limit, with each job spending `cost(*its arguments)` of the rate, not 1."""
        if not callable(cost):
            raise InvalidInput(f"costing() takes a function of the task's arguments, got {cost!r}")
        if self.rule.rate is None:
            raise InvalidInput(f"limit {self.name!r} has no rate for a cost to be paid from")
        return Limit(self._app, replace(self.rule, costed=True), cost)

    def hold(self, seconds: checks.Seconds, *, tenant: checks.Tenant | None = None) -> None:
        """Let no job under this limit start for `seconds`. With `tenant`, stop only its jobs."""
        if tenant is not None and not self.rule.per_tenant:
            raise InvalidInput(f"limit {self.name!r} is not per_tenant, so hold it with no tenant")
        tenant = None if tenant is None else checks.tenant(tenant)
        self._app().store.limits.hold(self.name, checks.seconds(seconds, "a hold"), tenant)

    def set(
        self,
        *,
        tenant: checks.Tenant,
        rate: float | str | None = None,
        burst: float | None = None,
        concurrency: int | None = None,
    ) -> None:
        """Give a tenant its own sizes of a per-tenant limit. Those left out stay as they are."""
        sizes = limit_sizes(self.rule, {"rate": rate, "burst": burst, "concurrency": concurrency})
        self._app().store.limits.set(self.rule, self._own(tenant), sizes)

    def reset(self, *, tenant: checks.Tenant) -> bool:
        """Give a tenant the declared sizes again. False if it had none of its own."""
        return self._app().store.limits.set(self.rule, self._own(tenant), None)

    def charge(self, amount: float) -> None:
        """Add `amount` to what the current job has spent of the rate. It may be negative."""
        amount = checks.number(amount, "a charge", least=-MAX_CHARGE, most=MAX_CHARGE)
        if self.rule.rate is None:
            raise InvalidInput(f"limit {self.name!r} has no rate for a cost to be paid from")
        if (job := running.get(None)) is None:
            raise SoonerError(
                "charge() corrects a job's cost, and there is none here: enqueue the task,"
                " and in a test run it with sooner.testing.run_jobs"
            )
        if amount:
            app = self._app()
            # A batched call's charge is divided equally between its items.
            jobs = job.batch if job.batch and job not in job.batch else [job]
            payers = Counter(each.kind for each in jobs)
            for kind, items in payers.items():
                part = amount * items / payers.total()
                app.store.limits.charge(app.task_limits(), self.rule, kind, part)

    async def acharge(self, amount: float) -> None:
        await in_thread(partial(copy_context().run, self.charge, amount))

    def _own(self, tenant: checks.Tenant) -> str:
        if not self.rule.per_tenant:
            raise InvalidInput(
                f"limit {self.name!r} is not per_tenant: all tenants share it, by their weights"
            )
        return checks.tenant(tenant)

    ahold = threaded(hold)
    aset = threaded(set)
    areset = threaded(reset)

    def __repr__(self) -> str:
        return f"<Limit {self.name}>"
