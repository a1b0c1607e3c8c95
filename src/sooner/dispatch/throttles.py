"""What keeps ready jobs from starting on this worker: pauses, gates and closed limits."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Literal

from sooner.core.kinds import Kind
from sooner.core.limits import EVERYONE, LimitKey
from sooner.core.records import Hold, Scope, WorkerSpec
from sooner.scheduling.division import SCARCE_SECONDS

SAME_SPAN = 0.05  # a limit that closes again within this many seconds is recorded as never open
ASK_AGAIN = 0.05  # the least time between two claims that new jobs prompt at a closed limit

_Cause = tuple[Literal["gate", "limit", "suspect"], Scope, str]


class Throttles:
    def __init__(
        self,
        spec: WorkerSpec,
        now: Callable[[], float],
        on_change: Callable[[set[str]], None],
    ) -> None:
        """`on_change` gets the queues, tasks and tenants whose throttling may have changed."""
        self._spec = spec
        self._now = now
        self._on_change = on_change
        self._tasks_of: defaultdict[str, set[str]] = defaultdict(set)  # by limit
        for task, limits in spec.limits.items():
            for limit in limits:
                self._tasks_of[limit.name].add(task)
        self._gated: set[str] = set()
        self._skipped: set[str] = set()
        self._beside_suspect = False
        self._costed = {each.name for own in spec.limits.values() for each in own if each.costed}
        self._scarce: dict[str, float] = {}  # by shared limit: until when it counts as scarce
        self._closed_at = 0.0  # when a claim last found a limit closed
        self._spans: dict[_Cause, Hold] = {}  # each cause's latest blockage; inf if it is ongoing
        self._past_spans: list[Hold] = []
        self.paused: set[tuple[Scope, str]] = set()
        self.closed: dict[LimitKey, float] = {}  # exhausted limits: reopening time, or inf if full
        self.unrecorded = False  # a blockage began, or a queue's gate changed, since `take_spans`

    def in_queues(self, kind: Kind) -> bool:
        return self._spec.takes_queue(kind.queue)

    def excluded(self, kind: Kind) -> bool:
        """Say whether these jobs are barred here by a pause, a closed queue or worker settings.

        Unlike a full concurrency limit, none of those is lifted by another job's ending.
        """
        return (
            not self._spec.serves(kind)
            or kind.queue in self._gated
            or ("queue", kind.queue) in self.paused
            or ("task", kind.task) in self.paused
            or ("tenant", kind.tenant) in self.paused
        )

    def throttled(self, kind: Kind) -> bool:
        for limit in self._spec.limits.get(kind.task, ()):
            if limit.key(kind.tenant) in self.closed:
                return True
        return kind.task in self._skipped or self.excluded(kind)

    def set_paused(self, paused: set[tuple[Scope, str]]) -> None:
        changed, self.paused = paused ^ self.paused, paused
        self._on_change({name for _, name in changed})

    def set_unavailable(self, gated: set[str], skipped: set[str]) -> None:
        """Set the queues that a user's check has closed, and the tasks that lack a process."""
        queues, tasks = gated ^ self._gated, skipped ^ self._skipped
        self._gated, self._skipped = gated, skipped
        for queue in queues:
            self._record(("gate", "queue", queue), queue in gated)
            self.unrecorded = True
        self._on_change(queues | tasks)

    def set_beside_suspect(self, beside: bool) -> None:
        """Record whether the worker keeps slots empty for a suspect. That holds up every queue."""
        if beside != self._beside_suspect:
            self._beside_suspect, self.unrecorded = beside, True
            self._record(("suspect", "queue", ""), beside)

    def close_limits(self, closed: Mapping[LimitKey, float]) -> None:
        self.closed.update(closed)
        self._closed_at = self._now() if closed else self._closed_at
        self._limits_changed(closed)

    def open_limits(self, by: float, freed: Collection[tuple[str, str]] = ()) -> None:
        """Unblock limits whose wait ends by the time `by`, and those that may have new room.

        `freed` has the task and tenant of each job that made room. EVERYONE stands for any tenant.
        """
        room = {each.key(who) for task, who in freed for each in self._spec.limits.get(task, ())}
        opened = [
            key
            for key, until in self.closed.items()
            if until <= by or key in room or (until == math.inf and (key[0], EVERYONE) in room)
        ]
        self._open(opened)

    def tenant_opens_at(self, kind: Kind) -> float:
        """Return when this tenant's own timed limits on the task (such as rates) end; 0 if none."""
        limits = self._spec.limits.get(kind.task, ())
        times = (self.closed.get((limit.name, kind.tenant), 0.0) for limit in limits)
        return max((at for at in times if at < math.inf), default=0.0)

    def forget_tenants(self) -> None:
        """Drop per-tenant timed blocks, such as spent rates. They are many, and also stored."""
        timed = (key for key, until in self.closed.items() if until < math.inf)
        self._open([key for key in timed if key[1] not in (EVERYONE, "")])

    def arrived(self, kind: Kind) -> None:
        """Ask a limit with costs again soon: a new job may go before the one that it waits for."""
        for limit in self._spec.limits.get(kind.task, ()):
            if limit.name in self._costed and (key := (limit.name, EVERYONE)) in self.closed:
                self.closed[key] = min(self.closed[key], self._closed_at + ASK_AGAIN)

    def left_slots_free(self) -> None:
        """Note that a claim filled fewer slots than it could, so that closed limits are scarce."""
        names = (name for name, who in self.closed if who == EVERYONE)
        self._scarce |= dict.fromkeys(names, self._now() + SCARCE_SECONDS)

    @property
    def any_scarce(self) -> bool:
        return bool(self._scarce) and max(self._scarce.values()) > self._now()

    def scarce(self, task: str) -> list[str]:
        """Return the task's shared limits for which this worker's slots have lately stood free."""
        limits, now = self._spec.limits.get(task, ()), self._now()
        return [limit.name for limit in limits if self._scarce.get(limit.name, 0.0) > now]

    def take_spans(self) -> list[Hold]:
        """Return the periods in which queues or tasks were blocked, to help explain waits."""
        now, spans, self._past_spans, self.unrecorded = self._now(), self._past_spans, [], False
        for cause, span in list(self._spans.items()):
            spans.append(Hold(*cause, span.since, max(span.since, min(span.until, now))))
            if span.until < now - SAME_SPAN:
                del self._spans[cause]
        return spans

    def _open(self, keys: list[LimitKey]) -> None:
        for key in keys:
            del self.closed[key]
        self._limits_changed(keys)

    def _limits_changed(self, keys: Collection[LimitKey]) -> None:
        """Report that these limits became blocked or unblocked.

        Blocked periods are recorded only for limits that all tenants share, as tenants are many.
        """
        tasks = {task for name, who in keys if who == EVERYONE for task in self._tasks_of[name]}
        for task in tasks:
            closed = any((each.name, EVERYONE) in self.closed for each in self._spec.limits[task])
            self._record(("limit", "task", task), closed)
        self._on_change(tasks | {tenant for _, tenant in keys})

    def _record(self, cause: _Cause, closed: bool) -> None:
        span, now = self._spans.get(cause), self._now()
        if span is not None and span.until >= now - SAME_SPAN:
            span.until = math.inf if closed else now
        elif closed:
            self._past_spans += [span] if span else []
            self._spans[cause], self.unrecorded = Hold(*cause, now, math.inf), True
