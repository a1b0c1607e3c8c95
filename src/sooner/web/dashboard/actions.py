"""What the dashboard's buttons do, and what it says afterwards."""

from typing import cast

from starlette.datastructures import QueryParams

from sooner.client.app import App
from sooner.errors import InvalidInput
from sooner.store.records import Selection, State
from sooner.waits.tables import count

_DONE = {"retry": "Retried", "cancel": "Cancelled", "delete": "Deleted"}
_OBSTACLES = {
    "retry": "a job that they come after must be retried first, or they are Celery's",
    "cancel": "they are Celery's",
    "delete": "others still depend on them",
}
_SWITCHED = {"pause": "Paused. Jobs that are running will finish.", "resume": "Resumed."}


def selection(fields: QueryParams) -> Selection:
    return Selection(
        ids=tuple(fields.getlist("id")) or None,
        states=cast(tuple[State, ...], tuple(filter(None, fields.getlist("state")))),
        task=fields.get("task") or None,
        queue=fields.get("queue") or None,
        label=fields.get("label") or None,
    )


def act(app: App, form: QueryParams) -> dict[str, object]:
    """Do what the form asks, and return the query from which `notice` tells of it."""
    action, chosen = form.get("action", ""), selection(form)
    if action in _SWITCHED:
        getattr(app, action)(queue=chosen.queue, task=chosen.task)
        return {"did": action}
    if action not in _DONE or not (chosen.ids or chosen.states):
        raise InvalidInput("The form must name an action, and the jobs by id or by state.")
    return {"did": action, "count": getattr(app.store.control, action)(chosen)}


def notice(query: QueryParams) -> str:
    """Built from fixed words, so that a link cannot put its own in the dashboard's mouth."""
    action, changed = query.get("did", ""), query.get("count", "")[:12]
    if action not in _DONE or not changed.isdecimal():
        return _SWITCHED.get(action, "")
    if not int(changed):
        return f"Nothing was changed: the jobs have moved on, or {_OBSTACLES[action]}."
    later = " Any that is running ends once it has stopped." if action == "cancel" else ""
    return f"{_DONE[action]} {count(int(changed), 'job')}.{later}"
