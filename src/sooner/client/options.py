"""The options of tasks and of jobs: as users give them, and once checked."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, Self, TypedDict

from msgspec import Struct
from msgspec.structs import replace

from sooner.client import checks, metadata
from sooner.client.checks import Seconds
from sooner.client.job import Job
from sooner.client.limits import OWN, Limit
from sooner.errors import InvalidInput
from sooner.scheduling.limits import LimitRule


class TaskOptions(TypedDict, total=False):
    name: str  # by default `module.function`
    queue: str
    priority: int  # -100 to 100, higher first
    retries: int  # attempts after the first
    backoff: Seconds  # before the first retry; it doubles each time
    timeout: Seconds | None
    # A hint at the work, from the task's arguments; or "auto", to learn which of them tell.
    size: Callable[..., float | None] | Literal["auto"] | None
    coalesce: Callable[..., object] | None  # a key, from the task's arguments
    concurrency: int | None  # across all workers
    rate: float | str | None  # starts a second across all workers, or like "100/m"
    limits: Iterable[Limit]  # from `app.limit()`
    tenant: (
        Callable[..., checks.Tenant | None] | None
    )  # whose work it is, from the task's arguments
    lock: Callable[..., object] | None  # a key, from the task's arguments


class JobOptions(TypedDict, total=False):
    queue: str
    priority: int
    label: str  # keeps a duration history of its own
    delay: Seconds | None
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
    timeout: float | None = None
    size: Callable[..., float | None] | Literal["auto"] | None = None
    coalesce: Callable[..., object] | None = None
    concurrency: int | None = None
    rate: float | None = None
    limits: tuple[Limit, ...] = ()
    tenant: Callable[..., object] | None = None
    lock: Callable[..., object] | None = None

    @classmethod
    def of(cls, options: TaskOptions) -> Self:
        given = _checked(options, dict.fromkeys(_NOT_CONFIG, str) | _CONFIG)
        return cls(**{key: value for key, value in given.items() if key in _CONFIG})

    def rules(self, task: str) -> tuple[LimitRule, ...]:
        """Return the task's limits. `concurrency=` and `rate=` make one of its own."""
        own = LimitRule(OWN + task, self.concurrency, self.rate)
        named = tuple(limit.rule for limit in self.limits)
        return (own, *named) if self.concurrency or self.rate else named


class Options(Struct, frozen=True):
    """The checked options of a job."""

    queue: str = "default"
    priority: int = 0
    label: str = ""
    delay: float | None = None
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

    def updated(self, options: Mapping[str, object]) -> Self:
        return replace(self, **_checked(options, _JOB_OPTIONS))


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
            " and size= also takes"
            f' "auto"; got {value!r}'
        )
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


_NOT_CONFIG = ("name", "queue", "priority")
_CONFIG: dict[str, _Check] = {
    "retries": lambda value: checks.whole(value, "retries", 0),
    "backoff": lambda value: checks.seconds(value, "backoff"),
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
    "priority": checks.priority,
    "label": lambda value: checks.name(value, "label", empty=True),
    "delay": _optional(lambda value: checks.seconds(value, "delay")),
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
