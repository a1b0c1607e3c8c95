"""The options of tasks and of jobs, each declared once.

The TypedDicts here are the table. A row gives an option's type for users, its check, its column if
it is stored as it is, and its text in the OpenAPI document if HTTP offers it. `using()`,
`App(defaults=)`, Django's `task_options()`, the HTTP API, stored schedules, the registry of tasks
and the store's insert all read the table. A job option's checked value goes into the field of
`NewJob` that has the same name.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime
from functools import partial
from types import NoneType
from typing import Annotated, Any, Literal, NamedTuple, Protocol, Self, TypedDict, cast, get_args

from msgspec import Meta, Struct, json

from sooner.codec.values import Handle
from sooner.core import checks, metadata
from sooner.core.checks import MAX_NAME, MAX_SECONDS, Seconds
from sooner.core.limits import LimitRule
from sooner.core.records import BatchRule
from sooner.errors import InvalidInput
from sooner.support.caching import cached_property

MAX_BATCH = 10_000  # jobs in one HTTP request
OWN_LIMIT = "task "  # starts the name of the limit that a task's `concurrency=` and `rate=` make
TIMES = ("delay", "at", "debounce")  # the ways to say when a job is due; it has one at most
FOR_ONE_JOB = ("id", "after", "at", "connection")  # options that a schedule cannot repeat

Options = Mapping[str, Any]  # checked values, by name; an option that was not given is absent
RetryOn = type[BaseException] | Iterable[type[BaseException]] | Callable[[Any], object]
FromArguments = Callable[..., object]

# The types of options as JSON, with the bounds that the OpenAPI document shows.
JsonName = Annotated[str, Meta(min_length=1, max_length=MAX_NAME)]
JsonSeconds = Annotated[float, Meta(ge=0, le=MAX_SECONDS)]
JsonMoment = Annotated[datetime, Meta(tz=True)]


class Option(NamedTuple):
    check: Callable[[Any, str], Any]  # takes a value and the option's name; returns what to keep
    json: Any = None  # its type in an HTTP submission; with none, HTTP does not offer it
    column: str = ""  # the SQL type of the job's column of this name, if that stores it unchanged
    about: str = ""
    optional: bool = False  # whether None may be given, to unset the option


class SharedLimit(Protocol):
    """A `sooner.Limit`, which is defined in a layer above this one."""

    rule: LimitRule
    cost: Callable[..., float] | None


def _function(value: object, option: str) -> object:
    if not callable(value) and not (option == "size" and value == "auto"):
        raise InvalidInput(
            "on a task, size=, coalesce=, tenant= and lock= take a function of its arguments,"
            f' and size= also takes "auto"; got {value!r}'
        )
    return value


def _retry_on(value: object, option: str) -> Callable[[BaseException], object]:
    if callable(value) and not isinstance(value, type) and not inspect.iscoroutinefunction(value):
        return value
    classes = _several(value)
    if not all(isinstance(each, type) and issubclass(each, BaseException) for each in classes):
        raise InvalidInput(
            f"{option}= takes exception classes, or a plain function of an exception, got {value!r}"
        )
    return lambda error: isinstance(error, classes)


def _flag(value: object, option: str) -> bool:
    if not isinstance(value, bool):
        raise InvalidInput(f"{option}= takes True or False, got {value!r}")
    return value


def _limits(value: object, option: str) -> tuple[SharedLimit, ...]:
    limits = _several(value)
    if not all(isinstance(getattr(limit, "rule", None), LimitRule) for limit in limits):
        raise InvalidInput(f"{option}= takes a list of what app.limit() returns, got {value!r}")
    if len({limit.rule.name for limit in limits}) < len(limits):
        raise InvalidInput(f"{option}= names a limit twice: {value!r}")
    return limits


def _parents(value: object, option: str) -> tuple[str, ...]:
    return tuple(
        job.id if isinstance(job, Handle) else checks.name(job, option) for job in _several(value)
    )


def _several(value: object) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)


_NAME = Option(checks.name, JsonName)
_LABEL = Option(partial(checks.name, empty=True), Annotated[str, Meta(max_length=MAX_NAME)])
_KEY = Option(checks.key, Annotated[str, Meta(max_length=10_000)])  # a key may be as long as a URL
_TENANT = Option(checks.tenant, JsonName | int)
_SECONDS = Option(checks.seconds, JsonSeconds)
_POSITIVE = Option(partial(checks.seconds, positive=True), JsonSeconds)
_COUNT = Option(partial(checks.whole, least=1))
_MOMENT = Option(checks.when, JsonMoment)
_PRIORITY = Option(
    partial(checks.whole, least=-100, most=100), Annotated[int, Meta(ge=-100, le=100)]
)
_JOBS = Option(_parents, Annotated[tuple[JsonName, ...], Meta(max_length=MAX_BATCH)])
_TRUTH = Option(lambda value, _: bool(value), bool)
_META = Option(metadata.encode, dict[str, Any], column="TEXT")


class RunOptions(TypedDict, total=False):
    """How a task's jobs are run. These are the options that a Django task takes too."""

    retries: Annotated[int, Option(partial(checks.whole, least=0))]
    backoff: Annotated[Seconds, _SECONDS]
    max_backoff: Annotated[Seconds | None, _SECONDS]
    retry_on: Annotated[RetryOn | None, Option(_retry_on)]
    timeout: Annotated[Seconds | None, _POSITIVE]
    process: Annotated[bool, Option(_flag)]
    concurrency: Annotated[int | None, _COUNT]
    rate: Annotated[float | str | None, Option(checks.rate)]
    limits: Annotated[Iterable[SharedLimit], Option(_limits)]
    size: Annotated[Callable[..., float | None] | Literal["auto"] | None, Option(_function)]
    coalesce: Annotated[FromArguments | None, Option(_function)]
    tenant: Annotated[Callable[..., checks.Tenant | None] | None, Option(_function)]
    lock: Annotated[FromArguments | None, Option(_function)]


class DefaultOptions(TypedDict, total=False):
    """The options of a job for which its task can give a default."""

    queue: Annotated[str, _NAME, "Which workers may take it."]
    priority: Annotated[int, _PRIORITY, "Higher goes first."]
    debounce: Annotated[Seconds | None, _SECONDS, "Run this long after the last job of its key."]
    max_debounce: Annotated[Seconds | None, _POSITIVE, "But at most this long after the first."]


class TaskOptions(RunOptions, DefaultOptions, total=False):
    name: Annotated[str | None, _NAME]  # by default `module.function`


class BatchOptions(TaskOptions, total=False):
    max_size: Annotated[int, Option(partial(checks.whole, least=1, most=MAX_BATCH))]
    max_wait: Annotated[Seconds, _SECONDS]
    max_bytes: Annotated[int, Option(partial(checks.whole, least=1, most=64 << 20))]
    mix_tenants: Annotated[bool, Option(_flag)]


class JobOptions(DefaultOptions, total=False):
    label: Annotated[str, _LABEL, "Keeps a duration history of its own."]
    delay: Annotated[Seconds | None, _SECONDS, "Until it is due."]
    at: Annotated[checks.When | None, _MOMENT, "With a zone. One in the past means now."]
    expires: Annotated[Seconds | None, _POSITIVE, "From when it is first due."]
    id: Annotated[str | None, _NAME, "Makes the submit safe to repeat."]
    after: Annotated[Handle | str | Iterable[Handle | str] | None, _JOBS, "Jobs to succeed first."]
    even_if_failed: Annotated[bool, _TRUTH, "Run however those jobs end."]
    coalesce: Annotated[str | None, _KEY, "Waiting jobs with one key run once."]
    tenant: Annotated[checks.Tenant | None, _TENANT, 'Whose work it is. 17 and "17" are the same.']
    lock: Annotated[str | None, _KEY, "Jobs with one key run one at a time, in order."]
    meta: Annotated[Mapping[str, Any] | None, _META, "Travels with the job, like a `traceparent`."]
    connection: Annotated[object, Option(lambda value, _: value)]  # the caller's, to enqueue in


class LimitOptions(TypedDict, total=False):
    concurrency: Annotated[int | None, _COUNT]
    rate: Annotated[float | str | None, Option(checks.rate_parts)]
    burst: Annotated[float | None, Option(partial(checks.number, least=1))]
    per_tenant: Annotated[bool, _TRUTH]


class Table(dict[str, Option]):
    """The rows of one of the TypedDicts above, by name."""

    def __init__(self, declared: type) -> None:
        for name, row in declared.__annotations__.items():
            type_, option, *about = get_args(row)
            self[name] = option._replace(about="".join(about), optional=NoneType in get_args(type_))

    def check(self, given: Mapping[str, object]) -> dict[str, Any]:
        """Return the checked values, or raise `InvalidInput` with the name of a bad one."""
        checked = {}
        for name in given:
            if name not in self:
                raise InvalidInput(f"there is no option {name!r}: choose from {', '.join(self)}")
            option, value = self[name], given[name]
            checked[name] = None if value is None and option.optional else option.check(value, name)
        return checked


TASK_OPTIONS, JOB_OPTIONS, _LIMIT_OPTIONS = map(Table, (TaskOptions, JobOptions, LimitOptions))
COLUMNS = {name: option.column for name, option in JOB_OPTIONS.items() if option.column}


class TaskConfig(Struct, frozen=True, dict=True):
    """A task's `RunOptions`, checked and with their defaults."""

    retries: int = 3  # attempts after the first
    backoff: float = 1.0  # seconds before the first retry; it doubles each time
    max_backoff: float | None = None  # None means an hour, or `backoff` if that is longer
    retry_on: Callable[[BaseException], object] | None = None  # None retries every error
    timeout: float | None = None
    process: bool = False  # run it on the main thread of a process that runs nothing else meanwhile
    concurrency: int | None = None  # across all workers
    rate: float | None = None  # starts per second, across all workers
    limits: tuple[SharedLimit, ...] = ()
    size: FromArguments | Literal["auto"] | None = None
    coalesce: FromArguments | None = None
    tenant: FromArguments | None = None
    lock: FromArguments | None = None

    @classmethod
    def of(cls, options: TaskOptions) -> Self:
        checked = TASK_OPTIONS.check(options)
        return cls(**{name: checked[name] for name in cls.__struct_fields__ if name in checked})

    @cached_property
    def killable(self) -> bool:
        """Whether a sync job has a process to itself, which is killed to stop it."""
        return bool(self.timeout or self.process)

    @property
    def computed(self) -> tuple[str, ...]:
        """List the options, such as "lock", that the task computes from each job's arguments."""
        names = [n for n in ("tenant", "lock", "coalesce", "size") if callable(getattr(self, n))]
        return (*names, "cost") if any(limit.cost for limit in self.limits) else tuple(names)

    def rules(self, task: str) -> tuple[LimitRule, ...]:
        """Return the task's shared limits, plus its own if it sets `concurrency` or `rate`."""
        own = LimitRule(OWN_LIMIT + task, self.concurrency, self.rate)
        named = tuple(limit.rule for limit in self.limits)
        return (own, *named) if self.concurrency or self.rate else named


def batch_rule(options: BatchOptions) -> tuple[BatchRule, TaskOptions]:
    """Check a batched task's options. Return its rule, and the options that any task takes."""
    rest = dict(options)
    own = {name: rest.pop(name) for name in BatchRule.__struct_fields__ if name in rest}
    return BatchRule(**Table(BatchOptions).check(own)), reusable(rest)


def job_defaults(options: Mapping[str, object]) -> Options:
    """Pick out of a task's options those that are defaults for its jobs, such as `queue`."""
    inherited = DefaultOptions.__annotations__
    return JOB_OPTIONS.check({name: options[name] for name in options if name in inherited})


def app_defaults(given: TaskOptions) -> TaskOptions:
    """Check `App(defaults=)` at once, but return it as given, for each task to add to."""
    if not isinstance(given, Mapping) or "name" in given:
        raise InvalidInput(f"defaults= takes a dict of any task options but name, got {given!r}")
    return reusable(given)


def reusable(given: Mapping[str, object]) -> TaskOptions:
    """Check a task's options for later use. Iterators become tuples, as a check exhausts them."""
    copy = {key: tuple(each) if isinstance(each, Iterator) else each for key, each in given.items()}
    TASK_OPTIONS.check(copy)
    return cast(TaskOptions, copy)


def limit_rule(name: str, options: LimitOptions) -> LimitRule:
    if checks.name(name, "a limit's name").startswith(OWN_LIMIT):
        raise InvalidInput(f"a limit's name cannot start with {OWN_LIMIT!r}, got {name!r}")
    checked = _LIMIT_OPTIONS.check(options)
    (amount, seconds), burst = checked.pop("rate", None) or (0.0, 1.0), checked.get("burst")
    if burst and not amount:
        raise InvalidInput(f"limit {name!r} has a burst, so it needs a rate")
    return LimitRule(name, rate=amount / seconds or None, most=burst or max(1.0, amount), **checked)


def limit_sizes(rule: LimitRule, options: LimitOptions) -> dict[str, float]:
    """Check what a tenant is to have of its own under `rule`. Leave out whatever is None."""
    sizes = {name: size for name, size in _LIMIT_OPTIONS.check(options).items() if size is not None}
    if not sizes:
        raise InvalidInput(f"give the tenant a rate, a burst or a concurrency under {rule.name!r}")
    if "rate" in sizes:
        sizes["rate"] = checks.rate(options["rate"])
    elif "burst" in sizes and not rule.rate:
        raise InvalidInput(f"limit {rule.name!r} has no rate, so give a rate with the burst")
    return sizes


def checked_costs(task: str, costs: Mapping[LimitRule, object]) -> str:
    """Check a job's cost under each rate limit, and return the costs as JSON, by limit name."""
    amounts = {}
    for rule, cost in costs.items():
        what = f"cannot enqueue {task}: its cost under limit {rule.name!r}"
        amounts[rule.name] = amount = checks.number(cost, what, least=0)
        if rule.most and amount > rule.most:
            raise InvalidInput(
                f"cannot enqueue {task}: it costs {amount:,.15g}, and limit {rule.name!r} never"
                f" allows more than {rule.most:,.15g} at once; split the job, or raise the limit's"
                " burst"
            )
    return json.encode(amounts).decode()


def merged(earlier: Options, later: Options) -> dict[str, Any]:
    """Override options with later ones. A later `at`, say, also drops an earlier `delay`."""
    timed = [name for name in TIMES if name in later and later[name] is not None]
    if len(timed) > 1:
        raise InvalidInput(f"give {timed[0]}= or {timed[1]}=, not both")
    if timed:
        earlier = {name: value for name, value in earlier.items() if name not in TIMES}
    return {**earlier, **later}
