"""A named limit, as users hold it: given to tasks, and changed while workers run."""

from collections.abc import Callable, Mapping, Sequence

from msgspec.structs import replace

from sooner.core import checks
from sooner.core.limits import LimitRule
from sooner.errors import InvalidInput
from sooner.store import Store
from sooner.support.threads import threaded


class Limit:
    """What `app.limit()` returns. Give it to tasks with `@app.task(limits=[...])`."""

    def __init__(
        self, store: Callable[[], Store], rule: LimitRule, cost: Callable[..., float] | None = None
    ) -> None:
        self._store = store  # a function, so that the store is not opened until `hold` needs it
        self.name = rule.name
        self.rule = rule
        self.cost = cost

    @classmethod
    def named(cls, store: Store, name: str, known: Mapping[str, Sequence[LimitRule]]) -> "Limit":
        """Find a limit by its name, for an operator who does not have the app's code."""
        rules = {rule.name: rule for own in known.values() for rule in own}
        if name not in rules:
            others = f"choose from {', '.join(sorted(rules)[:20])}"
            raise InvalidInput(
                f"there is no limit {name!r:.300}: "
                + (others if rules else "a limit is known once a worker with it has started")
            )
        return cls(lambda: store, rules[name])

    def costing(self, cost: Callable[..., float]) -> "Limit":
        """Return this limit, with each job spending `cost(*its arguments)` of the rate, not 1."""
        if not callable(cost):
            raise InvalidInput(f"costing() takes a function of the task's arguments, got {cost!r}")
        if self.rule.rate is None:
            raise InvalidInput(f"limit {self.name!r} has no rate for a cost to be paid from")
        return Limit(self._store, replace(self.rule, costed=True), cost)

    def hold(self, seconds: checks.Seconds, *, tenant: checks.Tenant | None = None) -> None:
        """Let no job under this limit start for `seconds`. With `tenant`, stop only its jobs."""
        if tenant is not None and not self.rule.per_tenant:
            raise InvalidInput(f"limit {self.name!r} is not per_tenant, so hold it with no tenant")
        tenant = None if tenant is None else checks.tenant(tenant)
        self._store().limits.hold(self.name, checks.seconds(seconds, "a hold"), tenant)

    ahold = threaded(hold)

    def __repr__(self) -> str:
        return f"<Limit {self.name}>"
