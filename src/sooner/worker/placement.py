"""Which jobs run in an isolated child, and which start-up hooks each child runs.

A queue's hook may load a model, so it runs only in the children that may get that queue's jobs.
"""

from sooner.client.app import App
from sooner.core.kinds import Kind
from sooner.core.records import WorkerSpec


class Placement:
    def __init__(self, app: App, spec: WorkerSpec) -> None:
        self._isolated_tasks = {
            name
            for name, task in app.tasks.items()
            if task.config.process or (task.config.timeout and not task.is_async)
        }
        self._startup_queues = {hook.queue for hook in app.startup_hooks}
        hooks = app.startup_hooks + app.shutdown_hooks
        self._hooked = {hook.queue for hook in hooks if hook.queue and spec.takes_queue(hook.queue)}
        homes = {name: task.defaults.get("queue", "default") for name, task in app.tasks.items()}
        # A shared child skips the hooks of a queue whose own tasks all run in isolated children.
        self._isolated_queues = self._hooked & {homes[name] for name in self._isolated_tasks}
        self._isolated_queues -= {homes[name] for name in homes.keys() - self._isolated_tasks}
        self.shared_queues = tuple(self._hooked - self._isolated_queues)

    def isolates(self, kind: Kind) -> bool:
        return kind.task in self._isolated_tasks or kind.queue in self._isolated_queues

    def queues_of(self, kind: Kind) -> tuple[str, ...]:
        """Return the queues whose hooks an isolated child runs, if it is for such jobs."""
        return (kind.queue,) if kind.queue in self._hooked else ()

    def keeps_idle(self, queues: tuple[str, ...]) -> bool:
        """Say whether to keep an idle isolated child, since a new one would run its hooks again."""
        return bool(self._isolated_tasks and self._startup_queues & {None, *queues})
