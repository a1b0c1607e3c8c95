"""What keeps ready jobs from starting on this worker, and the record of when it did."""

import math
from collections.abc import Callable, Collection
from typing import Literal

from sooner.scheduling.kind import Kind
from sooner.store.records import Hold, Scope, WorkerSpec

SAME_SPAN = 0.05  # a limit that lets one job through and closes again has not really opened

_Cause = tuple[Literal["gate", "limit"], Scope, str]


class Throttles:
    def __init__(self, spec: WorkerSpec, on_change: Callable[[Scope, str], None]) -> None:
        self._spec = spec
        self._on_change = on_change
        self._paused: set[tuple[Scope, str]] = set()
        self._gated: Collection[str] = ()
        self._limited: dict[str, float] = {}  # until this time, or with inf until a job ends
        self._spans: dict[_Cause, Hold] = {}  # the latest of each cause; open while `until` is inf
        self._past: list[Hold] = []
        self.unrecorded = False  # a span has begun that `sooner why` cannot know of yet

    def at_limit(self, task: str) -> bool:
        return task in self._limited

    def closed(self, kind: Kind) -> bool:
        """Whether the kind is held by something that no running job's end will lift."""
        return (
            not self._spec.serves(kind)
            or kind.queue in self._gated
            or ("queue", kind.queue) in self._paused
            or ("task", kind.task) in self._paused
        )

    def throttled(self, kind: Kind) -> bool:
        return kind.task in self._limited or self.closed(kind)

    def set_paused(self, paused: set[tuple[Scope, str]]) -> None:
        changed, self._paused = paused ^ self._paused, paused
        for scope, name in changed:
            self._on_change(scope, name)

    def set_gated(self, queues: Collection[str], now: float) -> None:
        changed, self._gated = {*queues} ^ {*self._gated}, queues
        for queue in changed:
            self._switch(("gate", "queue", queue), queue in queues, now)

    def limit(self, task: str, until: float, now: float) -> None:
        self._limited[task] = until
        self._switch(("limit", "task", task), True, now)

    def lift(self, now: float, freed: Collection[str] = ()) -> None:
        """Lift the rate limits that are due, and the concurrency limits of `freed`."""
        for task, until in list(self._limited.items()):
            if until <= now or (until == math.inf and task in freed):
                del self._limited[task]
                self._switch(("limit", "task", task), False, now)

    def lift_all(self, now: float) -> None:
        """Ask the store again, in case a notification was lost or the clock has stepped."""
        self._limited = dict.fromkeys(self._limited, now)
        self.lift(now)

    @property
    def next_lift(self) -> float:
        return min(self._limited.values(), default=math.inf)

    def spans(self, now: float) -> list[Hold]:
        """Hand over the spans that have ended, and those that go on, as far as they have got."""
        spans, self._past, self.unrecorded = self._past, [], False
        for cause, span in list(self._spans.items()):
            spans.append(Hold(*cause, span.since, max(span.since, min(span.until, now))))
            if span.until < now - SAME_SPAN:
                del self._spans[cause]
        return spans

    def _switch(self, cause: _Cause, on: bool, now: float) -> None:
        span = self._spans.get(cause)
        if span is not None and span.until >= now - SAME_SPAN:
            span.until = math.inf if on else now
        elif on:
            self._past += [span] if span else []
            self._spans[cause], self.unrecorded = Hold(*cause, now, math.inf), True
        self._on_change(*cause[1:])
