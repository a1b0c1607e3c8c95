"""The options of tasks and of jobs: as users give them, and once checked."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime
from typing import Any, Literal, Self, TypedDict, cast

from msgspec import Struct
from msgspec.structs import replace

from sooner.client.job import Job
from sooner.client.limits import OWN, Limit
from sooner.core import checks, metadata, times
from sooner.core.checks import Seconds
from sooner.core.limits import LimitRule
from sooner.errors import InvalidInput

RetryOn = type[BaseException] | Iterable[type[BaseException]] | Callable[[Any], object]

_TIMES = ("delay", "at", "debounce")  # a job has one of these at most


class RunOptions(TypedDict, total=False):
    """The options that a Django task takes too."""

    retries: int  # attempts after the first
    backoff: Seconds  # before the first retry; it doubles each time
    max_backoff: Seconds | None  # by default an hour, or `backoff` if that is longer
    retry_on: RetryOn | None  # the exceptions worth a retry, or a test of one; by default, all
    timeout: Seconds | None
    process: bool  # run it on the main thread of a process that runs nothing else meanwhile
    # A hint at the work, from the task's arguments; or "auto", to learn a hint from them.
    size: Callable[..., float | None] | Literal["auto"] | None
    coalesce: Callable[..., object] | None  # a key, from the task's arguments
    concurrency: int | None  # across all workers
    rate: float | str | None  # starts a second across all workers, or like "100/m"
    limits: Iterable[Limit]  # from `app.limit()`
    tenant: Callable[..., checks.Tenant | None] | None  # whose work it is, from the arguments
    lock: Callable[..., object] | None  # a key, from the task's arguments


class TaskOptions(RunOptions, total=False):
    name: str  # by default `module.function`
    queue: str
    priority: int  # -100 to 100, higher first
    debounce: Seconds | None
    max_debounce: Seconds | None


class JobOptions(TypedDict, total=False):
    queue: str
    priority: int
    label: str  # keeps a duration history of its own
    delay: Seconds | None
    at: times.When | None  # an aware datetime, or seconds from now
    debounce: Seconds | None  # run this long after the last of the jobs with one `coalesce` key
    max_debounce: Seconds | None  # but at most this long after the first
    expires: Seconds | None  # from when the job is first due
    id: str | None  # makes the enqueue safe to repeat
    after: Job[Any] | str | Iterable[Job[Any] | str] | None
    even_if_failed: bool  # run however the jobs in `after` end
    coalesce: str | None
    tenant: checks.Tenant | None  # tenants share slot time
    lock: str | None  # the jobs of one key run one at a time, in order
    meta: Mapping[str, Any] | None  # travels with the job, and on to those that it enqueues
    connection: object  # a session or a connection, whose transaction the enqueue joins


class TaskConfig(Struct, frozen=True):
    """How a task's jobs are run."""

    retries: int = 3
    backoff: float = 1.0
    max_backoff: float | None = None
    retry_on: Callable[[BaseException], object] | None = None
    timeout: float | None = None
    process: bool = False
    size: Callable[..., float | None] | Literal["auto"] | None = None
    coalesce: Callable[..., object] | None = None
    concurrency: int | None = None
    rate: float | None = None
    limits: tuple[Limit, ...] = ()
    tenant: Callable[..., object] | None = None
    lock: Callable[..., object] | None = None

    @classmethod
    def of(cls, options: TaskOptions) -> Self:
        given = _checked(options, dict.fromkeys(("name", *_FOR_JOBS), str) | _CONFIG)
        return cls(**{key: value for key, value in given.items() if key in _CONFIG})

    @property
    def killable(self) -> bool:
        """Whether a sync job has a process to itself, which is killed to stop it."""
        return bool(self.timeout or self.process)

    def rules(self, task: str) -> tuple[LimitRule, ...]:
        """Return the task's limits. `concurrency=` and `rate=` make one of its own."""
        own = LimitRule(OWN + task, self.concurrency, self.rate)
        named = tuple(limit.rule for limit in self.limits)
        return (own, *named) if self.concurrency or self.rate else named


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


def _function(value: object) -> object:
    if not callable(value):
        raise InvalidInput(
            "on a task, size=, coalesce=, tenant= and lock= take a function of its arguments,"
            f' and size= also takes "auto"; got {value!r}'
        )
    return value


def _retry_on(value: object) -> Callable[[BaseException], object]:
    if callable(value) and not isinstance(value, type) and not inspect.iscoroutinefunction(value):
        return value
    classes: Any = tuple(value) if isinstance(value, Iterable) else (value,)
    if not all(isinstance(each, type) and issubclass(each, BaseException) for each in classes):
        raise InvalidInput(
            f"retry_on= takes exception classes, or a plain function of an exception, got {value!r}"
        )
    return lambda error: isinstance(error, classes)


def _flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise InvalidInput(f"process= takes True or False, got {value!r}")
    return value


def _limits(value: object) -> tuple[Limit, ...]:
    given = tuple(value) if isinstance(value, Iterable) else (value,)
    if not all(isinstance(limit, Limit) for limit in given):
        raise InvalidInput(f"limits= takes a list of what app.limit() returns, got {value!r}")
    if len({limit.name for limit in given}) < len(given):
        raise InvalidInput(f"limits= names a limit twice: {value!r}")
    return given


def _parents(after: object) -> tuple[str, ...]:
    jobs = after if isinstance(after, Iterable) and not isinstance(after, str) else [after]
    return tuple(job.id if isinstance(job, Job) else checks.name(job, "after") for job in jobs)


_FOR_JOBS = ("queue", "priority", "debounce", "max_debounce")
_CONFIG: dict[str, _Check] = {
    "retries": lambda value: checks.whole(value, "retries", 0),
    "backoff": lambda value: checks.seconds(value, "backoff"),
    "max_backoff": _optional(lambda value: checks.seconds(value, "max_backoff")),
    "retry_on": _optional(_retry_on),
    "process": _flag,
    "timeout": _optional(lambda value: checks.seconds(value, "timeout", positive=True)),
    "size": _optional(lambda value: value if value == "auto" else _function(value)),
    "coalesce": _optional(_function),
    "concurrency": _optional(lambda value: checks.whole(value, "concurrency", 1)),
    "rate": _optional(checks.rate),
    "limits": _limits,
    "tenant": _optional(_function),
    "lock": _optional(_function),
}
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
