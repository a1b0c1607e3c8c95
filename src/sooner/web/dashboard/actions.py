"""What the dashboard's buttons do, what it warns of first, and what it says afterwards.

A form names its jobs by a selection, and by `as_of`, the time at which the page counted them. So
the form leaves alone a job that came to match later, and one that it has already changed once.
"""

import re
from functools import partial
from typing import NamedTuple, cast, get_args

from msgspec import Raw
from starlette.datastructures import QueryParams

from sooner.client.app import App
from sooner.codec.codecs import message_from_json
from sooner.core import checks
from sooner.core.records import Selection, State
from sooner.errors import InvalidInput
from sooner.store.queries.effects import Action, Effect, effect_of
from sooner.support.text import count
from sooner.web.wire import checked_text

_NAMES = ("task", "queue", "tenant", "label", "schedule", "flow", "waiting_for", "text")
FILTERS = ("state", "cause", *_NAMES)
FIELDS = ("id", "as_of", *FILTERS)

_CAUSE, _TIME = re.compile(r"[0-9]{0,18}"), re.compile(r"([0-9]{1,12}(\.[0-9]+)?)?")
_DONE = {"retry": "Retried", "restart": "Restarted", "cancel": "Cancelled", "delete": "Deleted"}
_WHY_LEFT = {
    "retry": "had moved on, or a job that they come after must be retried first",
    "restart": "had moved on, or a job that they come after must be retried first",
    "cancel": "had finished or moved on",
    "delete": "had moved on, or other jobs still depend on them",
}
_RESTART = "Stored results and unread messages are dropped, and every step runs again."
_FLOW_TOO = "A flow goes on only if it is retried too, which retries all its failed children."
_NOTICES = {"send": "Sent the message.", "run": "A worker that has its task will enqueue the job."}


class Flash(NamedTuple):
    text: str
    tone: str  # the style of the notice: "done" or "partly"


def selection(fields: QueryParams) -> Selection:
    cause, as_of = fields.get("cause", ""), fields.get("as_of", "")
    if not (_CAUSE.fullmatch(cause) and _TIME.fullmatch(as_of)):
        raise InvalidInput("the address is damaged: its `cause` and `as_of` must be numbers.")
    return Selection(
        ids=tuple(fields.getlist("id")) or None,
        states=cast(tuple[State, ...], tuple(filter(None, fields.getlist("state")))),
        cause=int(cause) if cause else None,
        as_of=float(as_of) if as_of else None,
        **{name: fields.get(name) or None for name in _NAMES},
    )


def number(fields: QueryParams, name: str) -> int:
    return int(text) if re.fullmatch(r"[0-9]{1,15}", text := fields.get(name, "")) else 0


def read(form: QueryParams) -> tuple[Action, Selection]:
    action, chosen = form.get("action", ""), selection(form)
    if action not in get_args(Action) or not (chosen.ids or chosen.states):
        raise InvalidInput("the form must name an action, and the jobs by id or by state.")
    return cast(Action, action), chosen


def act(app: App, form: QueryParams) -> str | None:
    """Do what the form asks, and return a summary code, or None if the user must confirm first."""
    if (switch := form.get("action")) in ("pause", "resume"):
        scopes = {name: form[name] for name in ("queue", "task", "tenant") if form.get(name)}
        getattr(app, switch)(**scopes)
        return switch
    if switch == "weigh":
        try:
            weight = float(form.get("weight", ""))
        except ValueError:
            raise InvalidInput("a weight must be a number, such as 2 or 0.5.") from None
        app.set_weight(form.get("tenant", ""), weight)
        return switch
    if switch == "run":
        app.store.schedules.run_now(form.get("schedule", ""))
        return switch
    if switch == "send":
        name = checks.name(form.get("name", ""), "a message's name")
        value = Raw(form.get("value", "").strip() or "null")
        text = checked_text(value, "the message's value as JSON", app.backend.max_payload)
        stored = message_from_json(text, secret="secret" in form)
        app.store.journals.send(form.get("id", ""), name, stored)
        return switch
    return _change_jobs(app, form)


def _change_jobs(app: App, form: QueryParams) -> str | None:
    action, chosen = read(form)
    if not (chosen.ids or chosen.cause or "confirmed" in form):
        return None  # The page that asks will count them, which takes long in a large store.
    with app.store.db.session() as session:
        effect = effect_of(session, action, chosen)
    counted = number(form, "count") or len(chosen.ids or ())
    if "confirmed" in form:
        must_ask = effect.dependents > number(form, "confirmed")
    else:
        others = effect.dependents or effect.released or effect.members or effect.flow_ids
        must_ask = action in ("delete", "restart") or bool(others)
    if effect.jobs > counted or ((effect.jobs or effect.needed) and must_ask):
        return None
    control = app.store.control
    restart = partial(control.retry, restart=True)
    change = restart if action == "restart" else getattr(control, action)
    changed = change(chosen) if effect.jobs else 0
    dependents = effect.dependents if changed and action == "cancel" else 0
    if "dependents" in form and action in ("retry", "restart"):
        dependents = control.retry(Selection(ids=(*effect.dependent_ids, *effect.flow_ids)))
    changed = min(changed, effect.jobs)  # a second cancel of a running job changes nothing
    return f"{action}.{counted}.{changed}.{min(effect.running, changed)}.{dependents}"


def warnings(action: Action, effect: Effect) -> list[str]:
    """Return warnings about the action's side effects, such as cancelling dependent jobs."""
    again = "This failure cancelled {}, which a retry alone does not bring back."
    on_dependents = {
        "cancel": "This also cancels {}.",
        "delete": "After this, {} that ended as cancelled can never be retried.",
    }
    on_members = "This also retries {} that steps enqueued.", "unsuccessful job"
    if action == "restart":
        on_members = "This cancels {} that steps enqueued.", "unfinished job"
    counts = [
        (effect.dependents, on_dependents.get(action, again), "dependent job"),
        (len(effect.flow_ids), f"This leaves {{}} failed. {_FLOW_TOO}", "parent flow"),
        (effect.members, *on_members),
        (effect.released, "This lets go of {} set to run however these end.", "job"),
        (effect.running, "{} will be asked to stop, and may still finish.", "started job"),
        (effect.needed, "This leaves out {} that other jobs still need.", "selected job"),
    ]
    said = [text.format(count(jobs, noun)) for jobs, text, noun in counts if jobs]
    return [_RESTART, *said] if action == "restart" else said


def flash(did: str) -> Flash | None:
    """Turn an action's summary code, such as "retry.5.3.0.0", into a notice for the user.

    The code comes from the URL, so only fixed words are shown: a crafted link cannot add text.
    Pausing and setting a weight get no notice, since the page itself shows the new state.
    """
    if did in _NOTICES:
        return Flash(_NOTICES[did], "done")
    if not re.fullmatch(r"(retry|restart|cancel|delete)(\.[0-9]{1,15}){4}", did):
        return None
    action, *numbers = did.split(".")
    counted, changed, running, dependents = map(int, numbers)
    if not changed:
        return Flash(f"Nothing was changed: the jobs {_WHY_LEFT[action]}.", "partly")
    told = [f"{_DONE[action]} {count(changed - running, 'job')}."] if changed > running else []
    if running:
        told.append(f"Asked {count(running, 'started job')} to stop.")
    if dependents:
        verb = "This also cancels" if action == "cancel" else "Retried"
        told.append(f"{verb} {count(dependents, 'dependent job')}.")
    if changed < counted:
        told.append(f"Left {counted - changed:,} alone: they {_WHY_LEFT[action]}.")
    return Flash(" ".join(told), "done" if changed >= counted else "partly")
