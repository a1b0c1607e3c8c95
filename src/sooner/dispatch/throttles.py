"""What keeps ready jobs from starting on this worker, and the record of when it did."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Literal

from sooner.core.kinds import Kind
from sooner.core.limits import EVERYONE, LimitKey
from sooner.core.records import Hold, Scope, WorkerSpec

SAME_SPAN = 0.05  # a limit that lets one job through and closes again has not really opened

_Cause = tuple[Literal["gate", "limit"], Scope, str]


class Throttles:
    def __init__(self, spec: WorkerSpec, on_change: Callable[[Scope, str], None]) -> None:
        self._spec = spec
        self._on_change = on_change
        self._paused: set[tuple[Scope, str]] = set()
        self._gated: Collection[str] = ()
        self._skipped: Collection[str] = ()
        self.limited: dict[LimitKey, float] = {}  # until this time, or with inf until a job ends
        self.tasks_of: defaultdict[str, list[str]] = defaultdict(list)  # by limit
        for task, limits in spec.limits.items():
            for limit in limits:
                self.tasks_of[limit.name].append(task)
        self._spans: dict[_Cause, Hold] = {}  # the latest of each cause; open while `until` is inf
        self._past: list[Hold] = []
        self.unrecorded = False  # there is a change that `sooner why` cannot know of yet

    def paused(self, tenant: str) -> bool:
        return ("tenant", tenant) in self._paused

    def closed(self, kind: Kind) -> bool:
        """Whether the kind is held by something that no running job's end will lift."""
        return (
            not self._spec.serves(kind)
            or kind.queue in self._gated
            or ("queue", kind.queue) in self._paused
            or ("task", kind.task) in self._paused
            or ("tenant", kind.tenant) in self._paused
        )

    def throttled(self, kind: Kind) -> bool:
        at_limit = self.limited and self._at_limit(kind.task, kind.tenant)
        return bool(at_limit) or kind.task in self._skipped or self.closed(kind)

    def throttled_for_all(self, group: Kind) -> bool:
        """Whether no tenant's jobs of this task, queue and lane can start."""
        return self.throttled(group._replace(tenant=EVERYONE))

    def set_paused(self, paused: set[tuple[Scope, str]]) -> None:
        changed, self._paused = paused ^ self._paused, paused
        for scope, name in changed:
            self._on_change(scope, name)

    def set_gated(self, queues: Collection[str], now: float) -> None:
        changed, self._gated = {*queues} ^ {*self._gated}, queues
        for queue in changed:
            self._record(("gate", "queue", queue), queue in queues, now)
            self.unrecorded = True
            self._on_change("queue", queue)

    def set_skipped(self, tasks: Collection[str]) -> None:
        changed, self._skipped = {*tasks} ^ {*self._skipped}, tasks
        for task in changed:
            self._on_change("task", task)

    def limit(self, key: LimitKey, until: float, now: float) -> None:
        self.limited[key] = until
        self._limit_changed(key, now)

    def lift(self, now: float) -> None:
        """Lift the rate limits and the holds that are due."""
        self._lift([key for key, until in self.limited.items() if until <= now], now)

    def lift_freed(self, freed: Collection[tuple[str, str]], now: float) -> None:
        """Lift the concurrency limits of these tasks and tenants. EVERYONE stands for any."""
        limits = self._spec.limits
        keys: set[LimitKey] = set()
        for task, tenant in freed:
            for limit in limits.get(task, ()):
                if tenant == EVERYONE:
                    keys.update(key for key in self.limited if key[0] == limit.name)
                keys.add(limit.key(tenant))
        self._lift([key for key in keys if self.limited.get(key) == math.inf], now)

    def lift_all(self, now: float) -> None:
        """Ask the store again, in case a notification was lost or the clock has stepped."""
        self._lift(list(self.limited), now)

    @property
    def next_lift(self) -> float:
        return min(self.limited.values(), default=math.inf)

    def spans(self, now: float) -> list[Hold]:
        """Hand over the spans that have ended, and those that go on, as far as they have got."""
        spans, self._past, self.unrecorded = self._past, [], False
        for cause, span in list(self._spans.items()):
            spans.append(Hold(*cause, span.since, max(span.since, min(span.until, now))))
            if span.until < now - SAME_SPAN:
                del self._spans[cause]
        return spans

    def _at_limit(self, task: str, tenant: str) -> bool:
        return any(limit.key(tenant) in self.limited for limit in self._spec.limits.get(task, ()))

    def _lift(self, keys: list[LimitKey], now: float) -> None:
        for key in keys:
            del self.limited[key]
            self._limit_changed(key, now)

    def _limit_changed(self, key: LimitKey, now: float) -> None:
        """Spans are kept only of limits that hold everyone: tenants are too many."""
        name, tenant = key
        if tenant != EVERYONE:
            self._on_change("tenant", tenant)
            return
        for task in self.tasks_of[name]:
            self._record(("limit", "task", task), self._at_limit(task, EVERYONE), now)
            self._on_change("task", task)

    def _record(self, cause: _Cause, on: bool, now: float) -> None:
        span = self._spans.get(cause)
        if span is not None and span.until >= now - SAME_SPAN:
            span.until = math.inf if on else now
        elif on:
            self._past += [span] if span else []
            self._spans[cause], self.unrecorded = Hold(*cause, now, math.inf), True
