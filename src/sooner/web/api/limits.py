"""The limits that a server applies: its app's, and for other tasks those of the workers."""

from sooner.client.app import App
from sooner.scheduling.limits import LimitRule


def known_limits(app: App) -> dict[str, tuple[LimitRule, ...]]:
    registered = app.store.workers.limits()
    others = {task: rules for task, rules in registered.items() if task not in app.tasks}
    return others | app.task_limits()
