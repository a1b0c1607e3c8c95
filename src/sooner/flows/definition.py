"""A step as it is declared: its name, its options, and which values tell its calls apart."""

import functools
import inspect
from collections.abc import Callable, Iterable
from copy import copy
from typing import Any, TypedDict

from sooner.client.job import running
from sooner.client.options import RetryOn, TaskConfig
from sooner.client.task import Task, name_of
from sooner.codec.codecs import Codec
from sooner.core import checks
from sooner.errors import InvalidArguments, InvalidInput
from sooner.flows.journal.arguments import Digests, UsedUp, captured_by


class StepOptions(TypedDict, total=False):
    name: str | None  # by default `module.function`
    key: Iterable[str] | None  # the parameters that tell its calls apart; by default, all
    retries: int  # before the flow sees its exception
    backoff: checks.Seconds
    max_backoff: checks.Seconds
    retry_on: RetryOn | None


class Step:
    def __init__(self, function: Callable[..., Any], options: StepOptions) -> None:
        given: dict[str, Any] = dict(options)
        name, key = given.pop("name", None), given.pop("key", None)
        self.name = name_of(function, in_class=True) if name is None else checks.name(name, "name")
        if unknown := given.keys() - StepOptions.__annotations__.keys():
            choices = ", ".join(StepOptions.__annotations__)
            raise InvalidInput(f"a step has no option {unknown.pop()!r}: choose from {choices}")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise InvalidInput(f"the step {self.name} is a generator, which cannot be stored")
        self.function = function
        self.is_async = inspect.iscoroutinefunction(function)
        self.config = TaskConfig.of({"retries": 0} | given)  # type: ignore[arg-type]
        self.codec = self.binder = Codec(function, self.name)
        captured = captured_by(function)
        self.keys = None if key is None else self._checked(key, captured)
        # What a flow's own closure captures is read at each call. Any other step's captured values
        # are like globals, which may be caches and counters, so they count as they first were.
        self.captures = bool(captured) and running.get(None) is not None
        self.constants = {} if self.captures else _as_they_are(self.name, captured)

    @staticmethod
    def of_task(task: Task[..., Any], enqueue: Callable[..., Any]) -> "Step":
        """Make a step that has a task's name and parameters, and returns the handle of its job."""
        made = copy(_enqueuing())
        made.name, made.function, made.binder = task.name, enqueue, task.codec
        made.is_async = inspect.iscoroutinefunction(enqueue)
        return made

    def _checked(self, key: Iterable[str], captured: Iterable[str]) -> tuple[str, ...]:
        names = [key] if isinstance(key, str) else list(key) if isinstance(key, Iterable) else [key]
        known = [*self.codec.signature.parameters, *captured]
        for name in names:
            if name not in known:
                raise InvalidInput(
                    f"key= takes names of parameters, and the step {self.name} has no {name!r:.60}"
                )
        return tuple(sorted(names))

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, object]:
        try:
            given = self.binder.by_name(args, kwargs)
        except InvalidArguments:  # a decorator may supply the rest; or else the call will say so
            given = {str(at): value for at, value in enumerate(args)} | kwargs
        return captured_by(self.function) | given if self.captures else given


@functools.cache
def _enqueuing() -> Step:
    return Step(lambda: None, {"name": "call"})


def _as_they_are(step: str, captured: dict[str, object]) -> dict[str, object]:
    constants: dict[str, object] = {}
    for name, value in captured.items():
        try:
            constants[name] = Digests().of(step, {name: value})
        except UsedUp:
            constants[name] = None
    return constants
