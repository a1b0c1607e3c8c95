"""The options of tasks and of jobs: as users give them, and once checked."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime
from typing import Any, Self, cast

from msgspec import Struct
from msgspec.structs import replace

from sooner.client.job import Job
from sooner.core import checks, metadata, times
from sooner.core.options import JobOptions as JobOptions
from sooner.core.options import RetryOn as RetryOn
from sooner.core.options import RunOptions as RunOptions
from sooner.core.options import TaskConfig as TaskConfig
from sooner.core.options import TaskOptions as TaskOptions
from sooner.errors import InvalidInput

_TIMES = ("delay", "at", "debounce")  # a job has one of these at most


class Options(Struct, frozen=True):
    """The checked options of a job."""

    queue: str = "default"
    priority: int | None = None  # a flow's children then have its own, and other jobs 0
    label: str = ""
    delay: float | None = None
    at: datetime | float | None = None
    debounce: float | None = None
    max_debounce: float | None = None
    expires: float | None = None
    id: str | None = None
    after: tuple[str, ...] = ()
    even_if_failed: bool = False
    coalesce: str | None = None
    tenant: str | None = None
    lock: str | None = None
    meta: str | None = None  # as JSON
    connection: object = None
    size: float | None = None  # given over HTTP, in place of the task's hint

    @classmethod
    def of(cls, options: TaskOptions) -> Self:
        """Return what a task's options say of its jobs."""
        return cls().updated({key: value for key, value in options.items() if key in _FOR_JOBS})

    def updated(self, options: Mapping[str, object]) -> Self:
        return replace(self, **_checked(merged({}, options), _JOB_OPTIONS))

    def timing(self) -> tuple[float | None, float | None, float | None]:
        """Return a new job's `delay`, `at` and `slack`."""
        if self.debounce:
            longest = self.max_debounce or max(60.0, 10 * self.debounce)
            return min(self.debounce, longest), None, max(0.0, longest - self.debounce)
        delay, at = (self.delay, None) if self.at is None else times.due(self.at)
        return delay, at if delay else None, None


def checked_defaults(given: TaskOptions) -> TaskOptions:
    if not isinstance(given, Mapping) or "name" in given:
        raise InvalidInput(f"defaults= takes a dict of any task options but name, got {given!r}")
    # Every task reads them, and the first would use an iterator up.
    copy = {key: tuple(each) if isinstance(each, Iterator) else each for key, each in given.items()}
    defaults = cast(TaskOptions, copy)
    TaskConfig.of(defaults)
    Options.of(defaults)
    return defaults


def merged(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    """Add options to others. Any one way to give a job's time replaces the other ways."""
    given = [option for option in _TIMES if later.get(option) is not None]
    if len(given) > 1:
        raise InvalidInput(f"give {given[0]}= or {given[1]}=, not both")
    return {**earlier, **dict.fromkeys(_TIMES if given else ()), **later}


_Check = Callable[[Any], Any]


def _checked(options: Mapping[str, object], known: Mapping[str, _Check]) -> dict[str, Any]:
    if unknown := options.keys() - known.keys():
        raise InvalidInput(f"there is no option {unknown.pop()!r}: choose from {', '.join(known)}")
    return {option: known[option](value) for option, value in options.items()}


def _optional(check: _Check) -> _Check:
    return lambda value: None if value is None else check(value)


def _parents(after: object) -> tuple[str, ...]:
    jobs = after if isinstance(after, Iterable) and not isinstance(after, str) else [after]
    return tuple(job.id if isinstance(job, Job) else checks.name(job, "after") for job in jobs)


_FOR_JOBS = ("queue", "priority", "debounce", "max_debounce")
_JOB_OPTIONS: Mapping[str, _Check] = {
    "queue": lambda value: checks.name(value, "queue"),
    "priority": lambda value: checks.whole(value, "priority", -100, 100),
    "label": lambda value: checks.name(value, "label", empty=True),
    "delay": _optional(lambda value: checks.seconds(value, "delay")),
    "at": _optional(lambda value: times.when(value, "at")),
    "debounce": _optional(lambda value: checks.seconds(value, "debounce")),
    "max_debounce": _optional(lambda value: checks.seconds(value, "max_debounce", positive=True)),
    "expires": _optional(lambda value: checks.seconds(value, "expires", positive=True)),
    "id": _optional(lambda value: checks.name(value, "id")),
    "after": lambda value: () if value is None else _parents(value),
    "even_if_failed": bool,
    "coalesce": _optional(checks.key),
    "tenant": _optional(checks.tenant),
    "lock": _optional(checks.key),
    "meta": _optional(metadata.encode),
    "connection": lambda value: value,
}
