"""A registered function, and the ways to enqueue it."""

import functools
import inspect
import sys
from collections.abc import Callable, Coroutine, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar, Unpack, cast

import msgspec

from sooner.client.context import job_for
from sooner.client.job import Job
from sooner.client.options import JobOptions, Options, TaskConfig, TaskOptions, merged
from sooner.client.producer import InsertBatch, Producer
from sooner.codec.codecs import Codec
from sooner.core import checks
from sooner.core.kinds import size_bin
from sooner.core.records import NewJob
from sooner.errors import InvalidArguments, InvalidInput

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")

_Call = tuple[tuple[Any, ...], dict[str, Any]]


class Enqueuer(Generic[P, R]):
    """A task together with the options that its jobs get."""

    def __init__(self, task: "Task[P, R]", options: Options, given: tuple[str, ...] = ()) -> None:
        self.task = task
        self.options = options
        self.given = given  # the names of those that `using` has set

    def using(self, **options: Unpack[JobOptions]) -> "Enqueuer[P, R]":
        """Return the same task with other options. This one is unchanged."""
        return Enqueuer(self.task, self.options.updated(options), (*self.given, *options))

    def enqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Job[R]:
        """Store a job, durably, and return its handle."""
        batch = self.pack([(args, kwargs)])
        self.task.producer.send(batch)
        return batch.handles[0]

    async def aenqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Job[R]:
        batch = self.pack([(args, kwargs)])
        await self.task.producer.asend(batch)
        return batch.handles[0]

    def enqueue_many(self, calls: Iterable[tuple[Any, ...] | dict[str, Any]]) -> list[Job[R]]:
        """Store a job for each tuple of arguments or dict of keywords: all of them, or none."""
        batch = self.pack(self._calls(calls))
        self.task.producer.send(batch)
        return batch.handles

    async def aenqueue_many(
        self, calls: Iterable[tuple[Any, ...] | dict[str, Any]]
    ) -> list[Job[R]]:
        batch = self.pack(self._calls(calls))
        await self.task.producer.asend(batch)
        return batch.handles

    def call(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """In a flow, enqueue one child, wait for it without a slot, and return its result."""
        result: R = job_for("call").host.call(self, args, kwargs, is_async=False)
        return result

    async def acall(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        result: R = await job_for("acall").host.call(self, args, kwargs, is_async=True)
        return result

    def stored_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[str, str, str]:
        """Check a call for a schedule. Return its task's name, its payload and its options."""
        task, own = self.task, msgspec.structs.asdict(self.task.options)
        once = ("id", "after", "at", "connection")
        given = {
            key: value
            for key, value in msgspec.structs.asdict(self.options).items()
            if value != own[key] or (key in self.given and key not in once)
        }
        if refused := [option for option in once if option in given]:
            raise InvalidInput(f"a schedule makes many jobs, so it takes no {refused[0]}=")
        payload = task.codec.encode(args, kwargs)
        task.producer.build(
            task.name, Options(), [payload] * (len(payload) > task.producer.backend.max_payload)
        )
        return task.name, payload.decode(), msgspec.json.encode(given).decode()

    def _calls(self, items: Iterable[object]) -> list[_Call]:
        refusal = f"cannot enqueue {self.task.name}: enqueue_many"
        if self.options.id is not None:
            raise InvalidInput(f"{refusal} cannot give one id to many jobs; use app.batch()")
        calls: list[_Call] = []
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

    def pack(self, calls: list[_Call]) -> InsertBatch:
        """Encode calls as jobs, which are not stored yet."""
        task = self.task
        encode = task.codec.encode
        payloads = [encode(args, kwargs) for args, kwargs in calls]
        derive = task.derive if task.derives else None
        auto = [task.codec.by_name(*call) for call in calls] if task.config.size == "auto" else ()
        return task.producer.build(task.name, self.options, payloads, derive, auto)


class Task(Enqueuer[P, R]):
    """A function that workers can run. Calling it still just calls the function."""

    def __init__(
        self, producer: Producer, function: Callable[P, Any], options: TaskOptions
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self.producer = producer
        self.function = function
        name = options.get("name")
        self.name = name_of(function) if name is None else checks.name(name, "name")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise InvalidInput(f"{self.name} is a generator, so calling it would run nothing")
        self.is_async = inspect.iscoroutinefunction(function)
        self.config = config = TaskConfig.of(options)
        self._costed = [cast(Any, limit) for limit in config.limits if limit.cost]
        functions = (config.size, config.coalesce, config.tenant, config.lock)
        self.derives = bool(self._costed) or any(map(callable, functions))
        self.codec = Codec(function, self.name)
        self.codec.check_signature()
        self.read_arguments: Callable[[str], dict[str, Any]] = self._arguments
        super().__init__(self, Options.of(options))

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        result: R = self.function(*args, **kwargs)
        return result

    def pack_stored(self, payload: str, options: str) -> InsertBatch:
        """Make a job of what `stored_call` returned, over the options that the task has now."""
        merge = msgspec.structs.replace(self.options, **merged({}, msgspec.json.decode(options)))
        try:
            call = self.codec.decode(payload)
        except InvalidArguments:  # like any such job, it waits for code that understands it
            return self.producer.build(self.name, merge, [payload.encode()])
        return Enqueuer(self, merge).pack([call])

    def _arguments(self, payload: str) -> dict[str, Any]:
        args, kwargs = self.codec.whole_call(payload)
        return arguments_of(self.codec.signature, args, kwargs)

    def derive(self, job: NewJob) -> None:
        """Fill in the options that the task works out from a job's arguments."""
        config, (args, kwargs) = self.config, self.codec.whole_call(job.payload)

        def call(
            option: str, function: Callable[..., Any] | None, check: Callable[[Any], T]
        ) -> T | None:
            try:
                value = function(*args, **kwargs) if function else None
                return None if value is None else check(value)
            except Exception as error:
                raise InvalidArguments(
                    f"cannot enqueue {self.name}: its {option} function failed: {error}"
                ) from error

        if callable(config.size) and job.size is None:
            job.size = call("size=", config.size, checks.size)
            job.kind = job.kind._replace(size_bin=size_bin(job.size))
        if not job.kind.tenant and (tenant := call("tenant=", config.tenant, checks.tenant)):
            job.kind = job.kind._replace(tenant=tenant)
        if job.coalesce is None:
            job.coalesce = call("coalesce=", config.coalesce, checks.key)
        if job.lock is None:
            job.lock = call("lock=", config.lock, checks.key)
        if self._costed:
            costs = {
                limit.name: limit.check_cost(self.name, call("cost", limit.cost, lambda cost: cost))
                for limit in self._costed
            }
            job.costs = msgspec.json.encode(costs).decode()

    def __repr__(self) -> str:
        return f"<Task {self.name}>"


class AsyncTask(Task[P, R]):
    """A task made from `async def`. It differs only to a type checker."""

    if TYPE_CHECKING:

        def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, R]: ...  # type: ignore[override]


def arguments_of(
    signature: inspect.Signature, args: Iterable[Any], kwargs: dict[str, Any]
) -> dict[str, Any]:
    bound = signature.bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments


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
