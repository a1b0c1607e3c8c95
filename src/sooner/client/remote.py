"""Enqueueing a task by its name, with what workers have registered of it."""

import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache, partial
from inspect import Parameter, Signature
from time import monotonic
from typing import Any, Unpack

from sooner.client.producer import Producer
from sooner.client.task import Call, Enqueuer, Task
from sooner.codec.values import holds_secret, parts_of
from sooner.core.options import JOB_OPTIONS, JobOptions, Options, merged
from sooner.errors import InvalidArguments, InvalidInput
from sooner.store.fleet.registry import TaskSpec
from sooner.support.threads import in_thread

log = logging.getLogger("sooner")

FRESH_SECONDS = 1.0  # how long a producer trusts what it has read from the registry

# Enqueueing by name cannot call a task's `coalesce=` or `size=` function. These end the warning.
_WITHOUT = {
    "coalesce": "is not coalesced, unless it is given coalesce=",
    "size": "has no size hint",
}


def spec_of(task: Task[..., Any]) -> TaskSpec:
    parameters = tuple(
        (each.name, int(each.kind), each.default is not each.empty)
        for each in task.codec.signature.parameters.values()
    )
    return TaskSpec(task.defaults, parameters, task.config.computed, task.codec.secrets())


class Directory:
    """Finds a task among the app's own, or else makes a stub of it from the store's registry."""

    def __init__(self, producer: Producer, tasks: Mapping[str, Task[..., Any]]) -> None:
        self.producer = producer
        self._tasks = tasks
        self._read: tuple[object, float, dict[str, TaskSpec | None]] = (None, 0.0, {})
        self._stub = lru_cache(1000)(partial(_stub, producer))

    def knows(self, names: Iterable[str]) -> bool:
        """Say whether all of these tasks can be looked up with no I/O."""
        specs = self._fresh()
        return all(name in self._tasks or name in specs for name in names)

    def load(self, names: Collection[str]) -> dict[str, TaskSpec | None]:
        """Fetch what workers have registered for each task that this app lacks, or None."""
        specs, wanted = self._fresh(), {name for name in names if name not in self._tasks}
        if missing := wanted - specs.keys():
            specs.update(
                dict.fromkeys(missing) | self.producer.backend.store.registry.load(missing)
            )
        return {name: specs[name] for name in wanted}

    def enqueuer(
        self, name: str, spec: TaskSpec | None, given: Options, calls: Sequence[Call] = ()
    ) -> Enqueuer[..., Any]:
        """Return an enqueuer for the app's task, or else for a stub of it.

        The stub of a task that no worker has registered takes whatever keywords `calls` give.
        """
        if task := self._tasks.get(name):
            return Enqueuer(task, given)
        if spec:
            stub = self._stub(name, spec.parameters)
            for call in calls if spec.secrets else ():
                check_secrets(name, spec, stub.codec.by_name(*call))
            return Enqueuer(stub, given, spec.options)
        if any(args for args, _ in calls):
            raise InvalidArguments(
                f"cannot enqueue {name}: no worker has registered its parameters, so give its"
                " arguments by name"
            )
        keywords = dict.fromkeys(key for _, kwargs in calls for key in kwargs)
        parameters = tuple((key, Parameter.KEYWORD_ONLY, True) for key in keywords)
        return Enqueuer(self._stub(name, parameters), given)

    def _fresh(self) -> dict[str, TaskSpec | None]:
        database, until, _ = self._read
        if database is not self.producer.backend.database or monotonic() >= until:
            self._read = (self.producer.backend.database, monotonic() + FRESH_SECONDS, {})
        return self._read[2]


class RemoteTask(Enqueuer[..., Any]):
    """A task that is known by its name. It is looked up at each enqueue, and never before."""

    def __init__(self, directory: Directory, name: str, given: Options) -> None:
        self._directory = directory
        self.name, self.producer, self.given = name, directory.producer, given

    def using(self, **options: Unpack[JobOptions]) -> "RemoteTask":
        given = merged(self.given, JOB_OPTIONS.check(options))
        return RemoteTask(self._directory, self.name, given)

    def stored_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[str, str, str]:
        """Encode a call for a schedule. Workers, which have the code, compute its options later."""
        name, specs = self.name, self._directory.load([self.name])
        if specs == {name: None}:
            _warn_once(f"no worker has registered {name}: its schedules wait for one that has it")
        enqueuer = self._directory.enqueuer(name, specs.get(name), self.given, [(args, kwargs)])
        return enqueuer.stored_call(args, kwargs)

    def _resolve(self, calls: Sequence[Call]) -> Enqueuer[..., Any]:
        name, specs = self.name, self._directory.load([self.name])
        if spec := specs.get(name):
            check_computed(name, spec, self.given)
        elif specs and "queue" not in self.given:
            _warn_once(
                f"no worker has registered {name} in this store, so its jobs go to the queue"
                " 'default' unchecked: check the name, start its worker, or give queue="
            )
        return self._directory.enqueuer(name, spec, self.given, calls)

    async def _aresolve(self, calls: Sequence[Call]) -> Enqueuer[..., Any]:
        resolve = partial(self._resolve, calls)
        return resolve() if self._directory.knows([self.name]) else await in_thread(resolve)

    def __repr__(self) -> str:
        return f"<RemoteTask {self.name}>"


def check_computed(name: str, spec: TaskSpec, given: Options) -> None:
    """Check a job enqueued by name, where the task's option functions cannot be called.

    A computed tenant, lock or cost must be in `given`. A missing `coalesce` or `size` only warns.
    """
    if "cost" in spec.computed and "costs" not in given:
        raise InvalidInput(
            f"cannot enqueue {name} by name: a limit works out its cost from its arguments,"
            " which needs its code; import the task, or submit it over HTTP with `costs`"
        )
    for option in spec.computed:
        if option in given or option == "cost":
            continue
        cause = f"{name} works out its {option} from its arguments, which needs its code"
        if option not in _WITHOUT:
            raise InvalidInput(f"cannot enqueue by name: {cause}; give {option}= with the job")
        _warn_once(f"{cause}; a job that is enqueued by name {_WITHOUT[option]}")


def check_secrets(name: str, spec: TaskSpec, arguments: object) -> None:
    """Refuse plain data where the task expects a secret, as it would be stored unencrypted."""
    for key, value in (parts_of(arguments) or {}).items():
        if key in spec.secrets and value and not holds_secret(value):
            raise InvalidArguments(
                f"cannot enqueue {name} by name: {key!r} is a secret, so give it as"
                " a sooner.Secret, or over HTTP to a server that has the task's code"
            )
        check_secrets(name, spec, value)


def _stub(
    producer: Producer, name: str, parameters: Iterable[tuple[str, Any, bool]]
) -> Task[..., Any]:
    """Make a task that has these parameters and no code, so that it can only be enqueued."""

    def stub() -> None: ...

    try:
        vars(stub)["__signature__"] = Signature(
            [
                Parameter(key, kind, default=None if optional else Parameter.empty)
                for key, kind, optional in parameters
            ]
        )
    except ValueError as error:
        raise InvalidArguments(f"cannot enqueue {name}: {error}") from None
    # The real task may have size="auto". If it does not, setting that here has no effect.
    return Task(producer, stub, {"name": name, "size": "auto"})


@lru_cache(1000)
def _warn_once(message: str) -> None:
    log.warning("%s", message)
