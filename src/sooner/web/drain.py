"""How long the ready jobs should take, if no more arrive."""

from collections import Counter, defaultdict

from sooner.client.app import App
from sooner.scheduling.planner import OVERHEAD
from sooner.status import KindStatus, Status, WorkerStatus


def drain_seconds(status: Status, app: App) -> float | None:
    """The slowest of: all the work on all its slots, each queue on its own, each task's limit.

    Jobs that are paused or that no worker serves are left out. None means that nothing can be
    said: all that is ready is of that sort, or no job has run yet.
    """
    paused = {queue.name for queue in status.queues if queue.paused or not queue.workers}
    stuck = {*status.paused_tasks, *status.unserved}
    ready = [kind for kind in status.kinds if kind.ready]
    moving = [kind for kind in ready if kind.queue not in paused and kind.task not in stuck]
    if not moving or any(kind.estimate is None for kind in moving):
        return None if ready else 0.0

    by_queue: defaultdict[str, float] = defaultdict(float)
    by_task: defaultdict[str, float] = defaultdict(float)
    jobs: Counter[str] = Counter()
    for kind in moving:
        by_queue[kind.queue] += _work(kind)
        by_task[kind.task] += _work(kind)
        jobs[kind.task] += kind.ready
    times = [sum(by_queue.values()) / _slots(status.workers, set(by_queue))]
    times += [work / _slots(status.workers, {queue}) for queue, work in by_queue.items()]
    for name in by_task.keys() & app.tasks.keys():
        rules = app.tasks[name].config
        times.append(by_task[name] / rules.concurrency if rules.concurrency else 0.0)
        times.append(jobs[name] / rules.rate if rules.rate else 0.0)
    return max(times)


def _work(kind: KindStatus) -> float:
    return kind.ready * ((kind.estimate or 0.0) + OVERHEAD)


def _slots(workers: list[WorkerStatus], queues: set[str]) -> int:
    """Consumers over HTTP have as many slots as they hold jobs."""
    serving = [w for w in workers if w.queues is None or not queues.isdisjoint(w.queues)]
    return sum(worker.slots or worker.running or 1 for worker in serving)
