"""What has been learned about each task, gathered from its kinds."""

from itertools import groupby

from msgspec import Struct

from sooner.insight.status import KindStatus, Status, mean_by_runs
from sooner.web.dashboard.formatting import compact


class TaskStatus(Struct):
    name: str
    kinds: list[KindStatus]
    ready: int
    oldest_wait: float | None
    runs: int
    estimate: float | None  # this and `error` are its kinds' means, weighted by their runs
    error: float | None
    paused: bool
    unserved: bool
    follows: str | None  # what its run time follows, if it has size="auto"

    def busiest(self, most: int, start: int = 0) -> list[tuple[str, KindStatus]]:
        """The kinds with the most jobs, in their own order, each named by what sets it apart."""
        queues, lanes = {k.queue for k in self.kinds}, {k.priority for k in self.kinds}
        ranked = sorted(enumerate(self.kinds), key=lambda pair: -pair[1].runs - pair[1].ready)
        named = []
        for _, kind in sorted(ranked[start : start + most]):
            parts = [
                f"queue {kind.queue}" if len(queues) > 1 else "",
                f"priority {kind.priority}" if len(lanes) > 1 else "",
                kind.label,
                "size {}\N{EN DASH}{}".format(*map(compact, kind.sizes)) if kind.sizes else "",
            ]
            named.append((", ".join(filter(None, parts)) or "no label or size", kind))
        return named


def by_task(status: Status) -> list[TaskStatus]:
    tasks = {name: list(kinds) for name, kinds in groupby(status.kinds, lambda kind: kind.task)}
    paused = set(status.paused_tasks)
    tasks |= {name: [] for name in status.tasks if name not in tasks}
    return [
        TaskStatus(
            name=name,
            kinds=kinds,
            ready=sum(kind.ready for kind in kinds),
            oldest_wait=max((kind.oldest_wait for kind in kinds if kind.oldest_wait), default=None),
            runs=sum(kind.runs for kind in kinds),
            estimate=mean_by_runs([(kind.estimate, kind.runs) for kind in kinds]),
            error=mean_by_runs([(kind.error, kind.runs) for kind in kinds]),
            paused=name in paused,
            unserved=name in status.unserved,
            follows=status.follows.get(name),
        )
        for name, kinds in sorted(tasks.items())
    ]
