"""Enqueueing a task by its name, with what workers have registered of it."""

import logging
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import lru_cache
from inspect import Parameter, Signature
from time import monotonic
from typing import Any, Unpack

from sooner.client.job import Job
from sooner.client.options import JobOptions, Options, merged
from sooner.client.producer import Producer
from sooner.client.task import Enqueuer, Task
from sooner.codec.codecs import Codec
from sooner.errors import InvalidArguments, InvalidInput
from sooner.store.fleet.registry import TaskSpec
from sooner.support.threads import in_thread

log = logging.getLogger("sooner")

FRESH_SECONDS = 1.0

_kind: Any = type(Parameter.KEYWORD_ONLY)
_Calls = Iterable[tuple[Any, ...] | dict[str, Any]]


def spec_of(task: Task[..., Any]) -> TaskSpec:
    options, config = task.options, task.config
    computed = [o for o in ("tenant", "lock", "coalesce", "size") if callable(getattr(config, o))]
    computed += ["cost"] * any(limit.cost for limit in config.limits)
    parameters = tuple(
        (each.name, int(each.kind), each.default is not each.empty)
        for each in task.codec.signature.parameters.values()
    )
    defaults = (options.queue, options.priority or 0, options.debounce, options.max_debounce)
    return TaskSpec(*defaults, parameters, tuple(computed))


class Directory:
    """Finds a task among the app's own, or else makes a stub of it from the store's registry."""

    def __init__(self, producer: Producer, tasks: Mapping[str, Task[..., Any]]) -> None:
        self._producer = producer
        self._tasks = tasks
        self._read: tuple[object, float, dict[str, TaskSpec | None]] = (None, 0.0, {})
        self._task_for = lru_cache(1000)(self._make_task)

    def knows(self, names: Iterable[str]) -> bool:
        """Whether these can be looked up with no I/O."""
        specs = self._fresh()
        return all(name in self._tasks or name in specs for name in names)

    def load(self, names: Collection[str]) -> dict[str, TaskSpec | None]:
        """Return the specs of those that the app lacks: None if no worker has registered one."""
        specs, wanted = self._fresh(), {name for name in names if name not in self._tasks}
        if missing := wanted - specs.keys():
            specs.update(
                dict.fromkeys(missing) | self._producer.backend.store.registry.load(missing)
            )
        return {name: specs[name] for name in wanted}

    def enqueuer(self, name: str, given: Mapping[str, Any]) -> Enqueuer[..., Any]:
        if task := self._tasks.get(name):
            return task.using(**given)
        spec = self.load([name])[name]
        if spec is None and "queue" not in given:
            _warn_once(
                f"no worker has registered {name} in this store, so its jobs go to the queue"
                " 'default' unchecked: check the name, start its worker, or give queue="
            )
        if spec and "cost" in spec.computed:
            raise InvalidInput(
                f"cannot enqueue {name} by name: a limit works out its cost from its arguments,"
                " which needs its code; import the task, or submit it over HTTP with `costs`"
            )
        return Enqueuer(self._task_for(name, spec), options_for(name, spec, given))

    def task(self, name: str) -> Task[..., Any]:
        if name in self._tasks:
            return self._tasks[name]
        if (spec := self.load([name])[name]) is None:
            _warn_once(f"no worker has registered {name}: its schedules wait for one that has it")
        return self._task_for(name, spec)

    def _fresh(self) -> dict[str, TaskSpec | None]:
        database, until, _ = self._read
        if database is not self._producer.backend.database or monotonic() >= until:
            self._read = (self._producer.backend.database, monotonic() + FRESH_SECONDS, {})
        return self._read[2]

    def _make_task(self, name: str, spec: TaskSpec | None) -> Task[..., Any]:
        stub = _stub(spec.parameters if spec else ())
        task: Task[..., Any] = Task(self._producer, stub, {"name": name})
        task.options = _defaults(spec)
        if spec is None:
            task.codec = _KeywordCodec(name)
        return task


class _KeywordCodec(Codec):
    """For a task whose parameters are not known: each call is taken as its own signature."""

    def __init__(self, task: str) -> None:
        super().__init__(_stub(()), task)

    def encode(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes:
        if args:
            raise InvalidArguments(
                f"cannot enqueue {self._task}: no worker has registered its parameters, so give"
                " its arguments by name"
            )
        return _keyword_codec(self._task, tuple(kwargs)).encode(args, kwargs)


@lru_cache(1000)
def _keyword_codec(task: str, names: tuple[str, ...]) -> Codec:
    try:
        return Codec(_stub((name, Parameter.KEYWORD_ONLY, False) for name in names), task)
    except ValueError as error:
        raise InvalidArguments(f"cannot enqueue {task}: {error}") from None


def _stub(parameters: Iterable[tuple[str, int, bool]]) -> Callable[[], None]:
    def stub() -> None: ...

    vars(stub)["__signature__"] = Signature(
        [
            Parameter(name, _kind(kind), default=None if optional else Parameter.empty)
            for name, kind, optional in parameters
        ]
    )
    return stub


def options_for(name: str, spec: TaskSpec | None, given: Mapping[str, Any]) -> Options:
    """The task's functions cannot be called here, and a job must not lose its tenant or lock."""
    for option in spec.computed if spec else ():
        if option in given or option == "cost":
            continue
        cause = f"{name} works out its {option} from its arguments, which needs its code"
        if option in ("tenant", "lock"):
            raise InvalidInput(f"cannot enqueue by name: {cause}; give {option}= with the job")
        _warn_once(f"{cause}; a job that is enqueued by name {_WITHOUT[option]}")
    return _defaults(spec).updated(given)


_WITHOUT = {
    "coalesce": "is not coalesced, unless it is given coalesce=",
    "size": "has no size hint",
}


def _defaults(spec: TaskSpec | None) -> Options:
    if spec is None:
        return Options()
    return Options(
        spec.queue, spec.priority or None, debounce=spec.debounce, max_debounce=spec.max_debounce
    )


@lru_cache(1000)
def _warn_once(message: str) -> None:
    log.warning("%s", message)


class RemoteTask:
    """A task that is known by its name. It is looked up at each enqueue, and never before."""

    def __init__(self, directory: Directory, name: str, given: Mapping[str, Any]) -> None:
        self._directory = directory
        self._given = given
        self.name = name

    def using(self, **options: Unpack[JobOptions]) -> "RemoteTask":
        return RemoteTask(self._directory, self.name, merged(self._given, options))

    def resolve(self) -> Enqueuer[..., Any]:
        return self._directory.enqueuer(self.name, self._given)

    async def aresolve(self) -> Enqueuer[..., Any]:
        known = self._directory.knows([self.name])
        return self.resolve() if known else await in_thread(self.resolve)

    def for_schedule(self) -> Enqueuer[..., Any]:
        """A schedule's jobs are built by workers, which can call the task's own functions."""
        return self._directory.task(self.name).using(**self._given)

    def stored_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[str, str, str]:
        return self.for_schedule().stored_call(args, kwargs)

    def enqueue(self, /, *args: Any, **kwargs: Any) -> Job[Any]:
        return self.resolve().enqueue(*args, **kwargs)

    async def aenqueue(self, /, *args: Any, **kwargs: Any) -> Job[Any]:
        return await (await self.aresolve()).aenqueue(*args, **kwargs)

    def enqueue_many(self, calls: _Calls) -> list[Job[Any]]:
        return self.resolve().enqueue_many(calls)

    async def aenqueue_many(self, calls: _Calls) -> list[Job[Any]]:
        return await (await self.aresolve()).aenqueue_many(calls)

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.resolve().call(*args, **kwargs)

    async def acall(self, /, *args: Any, **kwargs: Any) -> Any:
        return await (await self.aresolve()).acall(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<RemoteTask {self.name}>"
