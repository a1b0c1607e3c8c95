"""A registered function, and the ways to enqueue it."""

import functools
import inspect
import os
import sys
import time
from collections.abc import Callable, Coroutine, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar, Unpack

import msgspec
from msgspec.structs import replace

from sooner.client.context import job_for
from sooner.client.job import Job, running
from sooner.client.producer import InsertBatch, Producer
from sooner.codec.calls import Codec
from sooner.codec.items import ItemCodec
from sooner.codec.secrets import MissingKey, compared
from sooner.core import checks, metadata
from sooner.core.kinds import Kind, size_bin
from sooner.core.options import (
    FOR_ONE_JOB,
    JOB_OPTIONS,
    JobOptions,
    Options,
    TaskConfig,
    TaskOptions,
    checked_costs,
    job_defaults,
    merged,
)
from sooner.core.records import BatchRule, NewJob, first_state
from sooner.errors import InvalidArguments, InvalidInput

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")

Call = tuple[tuple[Any, ...], dict[str, Any]]
Calls = Iterable[tuple[Any, ...] | dict[str, Any]]

_JOB_FIELDS = frozenset(NewJob.__struct_fields__) - {"at"}  # `at` is set by `_template_now`


class Enqueuer(Generic[P, R]):
    """A task together with the checked options that `using` has `given` for its jobs.

    They override the task's defaults. For a task known only by name, the caller passes those in.
    """

    name: str
    producer: Producer

    def __init__(self, task: "Task[P, R]", given: Options, defaults: Options | None = None) -> None:
        self.task, self.name, self.producer, self.given = task, task.name, task.producer, given
        self.options = merged(defaults or task.defaults, given)
        self._template = _template(task.name, self.options)

    def using(self, **options: Unpack[JobOptions]) -> "Enqueuer[P, R]":
        """Return the same task with other options. This one is unchanged."""
        return Enqueuer(self.task, merged(self.given, JOB_OPTIONS.check(options)))

    def enqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Job[R]:
        """Store a job, durably, and return its handle."""
        calls = [(args, kwargs)]
        return self.producer.send(self._resolve(calls).pack(calls))[0]

    async def aenqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Job[R]:
        calls = [(args, kwargs)]
        return (await self.producer.asend((await self._aresolve(calls)).pack(calls)))[0]

    def enqueue_many(self, calls: Calls) -> list[Job[R]]:
        """Store a job for each tuple of arguments or dict of keywords: all of them, or none."""
        listed = self._listed(calls)
        return self.producer.send(self._resolve(listed).pack(listed))

    async def aenqueue_many(self, calls: Calls) -> list[Job[R]]:
        listed = self._listed(calls)
        return await self.producer.asend((await self._aresolve(listed)).pack(listed))

    def call(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """In a flow, enqueue one child, wait for it without a slot, and return its result."""
        child = self._resolve([(args, kwargs)])
        result: R = job_for("call").host.call(child, args, kwargs, is_async=False)
        return result

    async def acall(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        child = await self._aresolve([(args, kwargs)])
        result: R = await job_for("acall").host.call(child, args, kwargs, is_async=True)
        return result

    def stored_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[str, str, str]:
        """Check a call for a schedule, and return its task's name, its payload and its options.

        An option that equals the task's own is kept too, because the task may change.
        """
        given = dict(self.given)
        for name in FOR_ONE_JOB:
            if given.pop(name, None) not in (None, ()):
                raise InvalidInput(f"a schedule makes many jobs, so it takes no {name}=")
        payload = self.task.codec.encode(args, kwargs, self.producer.backend.max_payload)
        return self.name, payload, msgspec.json.encode(given).decode()

    def pack(self, calls: Sequence[Call]) -> InsertBatch:
        encode, most = self.task.codec.encode, self.producer.backend.max_payload
        return self.pack_encoded([encode(*call, most) for call in calls], derive=self.task.derives)

    def pack_encoded(self, payloads: Sequence[str], *, derive: bool = False) -> InsertBatch:
        """Make a job, and the caller's `Job` handle, from each encoded call. Nothing is stored.

        With `derive`, the task's own functions, such as `size=`, are called on the arguments.
        """
        template, backend, parent = self._template, self.producer.backend, running.get(None)
        if parent or "at" in self.options:
            template = self._template_now(parent)
        hinted = self.task.config.size == "auto" and template.size is None
        ids = [template.id] if template.named else _new_ids(len(payloads))
        pairs = zip(ids, payloads, strict=True)
        jobs = [replace(template, id=id_, payload=payload) for id_, payload in pairs]
        for job in jobs:
            if hinted:
                backend.hints.give(job)
            if derive:
                self.task.derive(job)
            if job.slack is not None and job.coalesce is None:  # debounced jobs need a key
                job.coalesce = _call_key(job.payload)
            if parent and parent.tenant and not job.kind.tenant:
                job.kind = job.kind._replace(tenant=parent.tenant)
            if backend.hooks.on_enqueue:
                backend.hooks.stamp(job)
        handles: list[Job[Any]] = [
            Job(backend, job.id, self.name, first_state(job), job.kind.tenant, job.named)
            for job in jobs
        ]
        return InsertBatch(jobs, handles, self.options.get("connection"))

    def _template_now(self, parent: Any) -> NewJob:
        """Copy the template job, adding its due time and what it inherits from `parent`."""
        job = replace(self._template)
        if (at := self.options.get("at")) is not None:
            due = checks.due(at)
            job.delay, job.at = due.delay, due.at if due.delay else None
        if parent and parent.meta:
            job.meta = metadata.encode(parent.meta | metadata.decode(job.meta))
        if parent and self.options.get("priority") is None and self.producer.in_step():
            job.kind = job.kind._replace(priority=parent.priority)
        return job

    def _resolve(self, calls: Sequence[Call]) -> "Enqueuer[P, R]":
        """Return the enqueuer for these calls. `RemoteTask` overrides this to look its task up."""
        return self

    async def _aresolve(self, calls: Sequence[Call]) -> "Enqueuer[P, R]":
        return self

    def _listed(self, items: Iterable[object]) -> list[Call]:
        refusal = f"cannot enqueue {self.name}: enqueue_many"
        if self.given.get("id") is not None:
            raise InvalidInput(f"{refusal} cannot give one id to many jobs; use app.batch()")
        calls: list[Call] = []
        none: dict[str, Any] = {}
        for item in items:
            if isinstance(item, tuple):
                calls.append((item, none))
            elif isinstance(item, dict) and all(isinstance(key, str) for key in item):
                calls.append(((), item))
            else:
                raise InvalidArguments(
                    f"{refusal} takes a tuple of arguments or a dict of keywords for each job,"
                    f" got {type(item).__name__}; write one argument as (value,)"
                )
        return calls


class Task(Enqueuer[P, R]):
    """A function that workers can run. Calling it still just calls the function."""

    defaults: Options  # its jobs have these options unless `using` overrides them
    batch: BatchRule | None = None

    def __init__(
        self,
        producer: Producer,
        function: Callable[P, Any],
        options: TaskOptions,
        codec: Codec | None = None,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self.producer = producer
        self.function = function
        name = options.get("name")
        self.name = name_of(function) if name is None else checks.name(name, "name")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise InvalidInput(f"{self.name} is a generator, so calling it would run nothing")
        self.is_async = inspect.iscoroutinefunction(function)
        self.config, self.defaults = TaskConfig.of(options), job_defaults(options)
        self.derives = bool(self.config.computed)
        self.codec = codec or Codec(function, self.name)
        self.codec.check_signature()
        super().__init__(self, {})

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        result: R = self.function(*args, **kwargs)
        return result

    def pack_stored(self, payload: str, options: str) -> InsertBatch:
        """Make a job from a schedule's stored call. `options` override the task's current ones."""
        enqueuer = Enqueuer(self, msgspec.json.decode(options))
        try:
            call = self.codec.decode(payload)
        except (InvalidArguments, MissingKey):  # the job waits for a worker that can read it
            return enqueuer.pack_encoded([payload])
        return enqueuer.pack([call])

    def derive(self, job: NewJob) -> None:
        """Fill in the options that the task works out from a job's arguments."""
        config, bound = self.config, self.codec.bound(job.payload)
        args, kwargs = bound.args, bound.kwargs

        def call(option: str, function: Callable[..., Any], check: Callable[[Any], Any]) -> Any:
            try:
                value = function(*args, **kwargs)
                return None if value is None else check(value)
            except Exception as error:
                raise InvalidArguments(
                    f"cannot enqueue {self.name}: its {option} function failed: {error}"
                ) from error

        if callable(config.size) and job.size is None:
            job.size = call("size=", config.size, checks.size)
            job.kind = job.kind._replace(size_bin=size_bin(job.size))
        if config.tenant and not job.kind.tenant:
            job.kind = job.kind._replace(tenant=call("tenant=", config.tenant, checks.tenant) or "")
        if config.coalesce and job.coalesce is None:
            job.coalesce = call("coalesce=", config.coalesce, checks.key)
        if config.lock and job.lock is None:
            job.lock = call("lock=", config.lock, checks.key)
        if costs := {
            limit.rule: call("cost", limit.cost, lambda cost: cost)
            for limit in config.limits
            if limit.cost
        }:
            job.costs = checked_costs(self.name, costs)

    def __repr__(self) -> str:
        return f"<Task {self.name}>"


class AsyncTask(Task[P, R]):
    """A task made from `async def`. It tells a type checker that a call returns a coroutine."""

    if TYPE_CHECKING:

        def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, R]: ...  # type: ignore[override]


class BatchedTask(Task[[T], R]):
    """A task whose function takes a list. Each job is one item, and has that item's result."""

    def __init__(
        self,
        producer: Producer,
        function: Callable[..., Any],
        options: TaskOptions,
        rule: BatchRule,
    ) -> None:
        name = options.get("name") or name_of(function)
        super().__init__(producer, function, options, ItemCodec(function, name))
        self.batch = rule
        if self.config.size:
            raise InvalidInput(
                f"{name} is batched, so it takes no size=: its run time is learned from the"
                " number of items"
            )
        if rule.mix_tenants and any(limit.rule.per_tenant for limit in self.config.limits):
            raise InvalidInput(
                f"{name} has mix_tenants=True, so a call belongs to no one tenant, and it cannot"
                " have a per_tenant limit"
            )

    if TYPE_CHECKING:

        def __call__(self, items: list[T], /) -> Any: ...  # type: ignore[override]


def _template(task: str, options: Options) -> NewJob:
    """Make a job with its options but no id or payload. Each enqueue copies it, to save time."""
    given = {name: value for name, value in options.items() if value is not None}
    kind = Kind(
        given.get("queue", "default"),
        given.get("priority", 0),
        task,
        given.get("label", ""),
        size_bin(given.get("size")),
        given.get("tenant", ""),
    )
    job = NewJob("", kind, "", named="id" in given, strict=not given.get("even_if_failed"))
    for name in given.keys() & _JOB_FIELDS:
        setattr(job, name, given[name])
    if debounce := options.get("debounce"):
        longest = options.get("max_debounce") or max(60.0, 10 * debounce)
        job.delay, job.slack = min(debounce, longest), max(0.0, longest - debounce)
    return job


def _call_key(payload: str) -> str:
    """Make a key that is equal for calls with equal arguments, in any order. Floats stay exact."""
    arguments = msgspec.json.Decoder(float_hook=msgspec.Raw).decode(compared(payload))
    return checks.key(msgspec.json.encode(arguments, order="sorted").decode())


def _new_ids(count: int) -> list[str]:
    """Return random ids that start with the time, so that inserts go to the end of the index."""
    millisecond = f"{time.time_ns() // 1_000_000:011x}"
    noise = os.urandom(8 * count).hex()
    return sorted([millisecond + noise[at : at + 15] for at in range(0, 16 * count, 16)])


def name_of(function: Callable[..., Any], *, in_class: bool = False) -> str:
    """Name a task `module.function`, the same whether its module is imported or run."""
    if not getattr(function, "__name__", "").isidentifier():
        raise InvalidInput(f"{function!r} has no name of its own: give it one with name=")
    name = function.__module__
    if name in ("__main__", "__mp_main__"):
        module = sys.modules[name]
        if module.__spec__ is not None:
            name = module.__spec__.name
        elif file := getattr(module, "__file__", None):
            path = Path(file).resolve()
            name = path.stem
            while ((path := path.parent) / "__init__.py").exists():
                name = f"{path.name}.{name}"
    own = function.__qualname__.rpartition("<locals>.")[2] if in_class else function.__name__
    return f"{name}.{own}"
