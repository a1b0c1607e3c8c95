"""The header that carries what a producer knew of a message to the worker that runs it."""

import time
from collections.abc import Mapping
from typing import Annotated, Any, Self

import msgspec
from celery.utils.time import maybe_iso8601, maybe_make_aware
from msgspec import Meta, Struct

from sooner.core.checks import MAX_NAME
from sooner.core.kinds import Kind, size_bin
from sooner.store.celery.events import PREFIX, TaskDelivery, TaskEvent
from sooner.support.text import printable

HEADER = "sooner"

Headers = Mapping[str, Any]


class Stamp(Struct, omit_defaults=True, gc=False):
    """Sooner's header on a Celery message, sent as JSON text. Never rename a field: it is sent."""

    sent_at: float
    ready_at: float
    queue: str
    lane: Annotated[int, Meta(ge=-255, le=255)] = 0
    label: str = ""
    size: float | None = None
    asked: int | None = None  # The priority that the user set, if any.
    given: int = 0  # The priority that the message was sent with.
    predicted: float | None = None  # The estimated run time, if it got the higher priority.
    worker: int | None = None  # The worker that receives the message adds its own id.

    @classmethod
    def new(cls, headers: Headers, queue: str) -> Self:
        now = time.time()
        return cls(now, max(now, _timestamp(headers.get("eta")) or now), queue)

    @classmethod
    def of(cls, headers: Headers) -> Self | None:
        try:
            return msgspec.json.decode(headers[HEADER], type=cls)
        except (KeyError, TypeError, msgspec.DecodeError):
            return None

    def text(self) -> str:
        return msgspec.json.encode(self).decode()

    def kind(self, task: str) -> Kind:
        label, size = storable(self.label), size_bin(self.size)
        return Kind(storable(self.queue), self.lane, prefixed(task), label, size)

    def event(self, task: str, headers: Headers, run: TaskDelivery, arguments: bool) -> TaskEvent:
        """Build the event to store for this message, with the task's arguments if `arguments`."""
        id_, kind = job_id(headers), self.kind(task)
        event = TaskEvent(id_, kind, self.sent_at, run, self.size, self.predicted)
        event.expires_at = _timestamp(headers.get("expires"))
        if arguments:  # They are kept as Celery logs them, so `argsrepr` hides a secret here too.
            shown = {key: printable(str(headers.get(f"{key}repr"))) for key in ("args", "kwargs")}
            event.payload = msgspec.json.encode(shown).decode()
        return event


def _timestamp(text: str | None) -> float | None:
    return float(maybe_make_aware(maybe_iso8601(text)).timestamp()) if text else None


def job_id(headers: Headers) -> str:
    """Return a Celery task's job id. `Task.replace` reuses the task id, so the depth is added."""
    nesting = headers.get("replaced_task_nesting")
    return prefixed(f"{headers['id']}/{nesting}" if nesting else headers["id"])


def prefixed(name: object) -> str:
    return storable(f"{PREFIX}{name}")


def storable(name: str) -> str:
    """Escape and shorten a name, since Celery allows any text and the store does not."""
    return (name if name.isprintable() else printable(name))[:MAX_NAME]
