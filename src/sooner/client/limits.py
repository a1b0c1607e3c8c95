"""Named limits, which any tasks can share."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Protocol, Self

from msgspec.structs import replace

from sooner.core import checks
from sooner.core.limits import LimitRule
from sooner.core.options import OWN_LIMIT
from sooner.errors import InvalidInput
from sooner.store import Store
from sooner.support.threads import in_thread


class HasStore(Protocol):
    @property
    def store(self) -> Store: ...


class Limit:
    """What `app.limit()` returns. Give it to tasks with `@app.task(limits=[...])`."""

    def __init__(
        self, backend: HasStore, rule: LimitRule, cost: Callable[..., float] | None = None
    ) -> None:
        self._backend = backend
        self.name = rule.name
        self.rule = rule
        self.cost = cost

    @classmethod
    def checked(
        cls,
        backend: HasStore,
        name: str,
        concurrency: int | None,
        rate: float | str | None,
        burst: float | None,
        per_tenant: bool,
    ) -> Self:
        if checks.name(name, "a limit's name").startswith(OWN_LIMIT):
            raise InvalidInput(f"a limit's name cannot start with {OWN_LIMIT!r}, got {name!r}")
        if burst is not None and rate is None:
            raise InvalidInput(f"limit {name!r} has a burst, so it needs a rate")
        amount, seconds = (0.0, 1.0) if rate is None else checks.rate_parts(rate)
        rule = LimitRule(
            name,
            None if concurrency is None else checks.whole(concurrency, "concurrency", 1),
            amount / seconds or None,
            None if burst is None else checks.number(burst, "burst", least=1),
            bool(per_tenant),
        )
        return cls(backend, replace(rule, most=rule.burst or max(1.0, amount)))

    @classmethod
    def named(cls, backend: HasStore, name: str, known: Mapping[str, Sequence[LimitRule]]) -> Self:
        """Find a limit by its name, for an operator who does not have the app's code."""
        rules = {rule.name: rule for own in known.values() for rule in own}
        if name not in rules:
            others = f"choose from {', '.join(sorted(rules)[:20])}"
            raise InvalidInput(
                f"there is no limit {name!r:.300}: "
                + (others if rules else "a limit is known once a worker with it has started")
            )
        return cls(backend, rules[name])

    def costing(self, cost: Callable[..., float]) -> "Limit":
        """Return this limit, with each job spending `cost(*its arguments)` of the rate, not 1."""
        if not callable(cost):
            raise InvalidInput(f"costing() takes a function of the task's arguments, got {cost!r}")
        if self.rule.rate is None:
            raise InvalidInput(f"limit {self.name!r} has no rate for a cost to be paid from")
        return Limit(self._backend, replace(self.rule, costed=True), cost)

    def check_cost(self, task: str, cost: object) -> float:
        refusal = f"cannot enqueue {task}"
        amount = checks.number(cost, f"{refusal}: its cost under limit {self.name!r}", least=0)
        if (most := self.rule.most) and amount > most:
            raise InvalidInput(
                f"{refusal}: it costs {amount:,.15g}, and limit {self.name!r} never allows more"
                f" than {most:,.15g} at once; split the job, or raise the limit's burst"
            )
        return amount

    def hold(self, seconds: checks.Seconds, *, tenant: checks.Tenant | None = None) -> None:
        """Start no job under this limit for a time, as after a 429: one tenant's, or anyone's."""
        if tenant is not None and not self.rule.per_tenant:
            raise InvalidInput(f"limit {self.name!r} is not per_tenant, so hold it with no tenant")
        tenant = None if tenant is None else checks.tenant(tenant)
        self._backend.store.limits.hold(self.name, checks.seconds(seconds, "a hold"), tenant)

    async def ahold(self, seconds: checks.Seconds, *, tenant: checks.Tenant | None = None) -> None:
        await in_thread(partial(self.hold, seconds, tenant=tenant))

    def __repr__(self) -> str:
        return f"<Limit {self.name}>"
