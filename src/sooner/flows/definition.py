"""A step as it is declared: its name, its options, and which values tell its calls apart."""

import functools
import inspect
from collections.abc import Callable, Iterable
from copy import copy
from typing import Any, TypedDict

from sooner.client.job import running
from sooner.client.task import Enqueuer, name_of
from sooner.codec.calls import Codec
from sooner.core import checks
from sooner.core.options import RetryOn, TaskConfig
from sooner.errors import InvalidArguments, InvalidInput
from sooner.flows.journal.arguments import Digests, UsedUp, captured_by


class StepOptions(TypedDict, total=False):
    name: str | None  # by default `module.function`
    key: Iterable[str] | None  # the parameters that tell its calls apart; by default, all
    retries: int  # how often to try again before the flow sees the step's exception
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
        self.codec = self.binder = Codec(function, self.name)  # `binder` maps arguments to names
        captured = captured_by(function)
        self.keys = None if key is None else self._checked(key, captured)
        # Closure values count as arguments. A step defined inside a job reads them at each call.
        # Any other step may capture caches or counters, so its values are hashed once, now.
        self.captures = bool(captured) and running.get(None) is not None
        self.constants = {} if self.captures else _digests_of(self.name, captured)

    @staticmethod
    def enqueuing(child: Enqueuer[..., Any], is_async: bool) -> "Step":
        """Make the step behind `task.call()`: it enqueues `child` and returns the job's handle."""
        made = copy(_untyped_step())
        made.name, made.binder, made.is_async = child.task.name, child.task.codec, is_async
        made.function = child.aenqueue if is_async else child.enqueue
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
        except InvalidArguments:  # a decorator may supply the missing arguments
            given = {str(at): value for at, value in enumerate(args)} | kwargs
        return captured_by(self.function) | given if self.captures else given


@functools.cache
def _untyped_step() -> Step:
    return Step(lambda: None, {"name": "call"})


def _digests_of(step: str, captured: dict[str, object]) -> dict[str, object]:
    constants: dict[str, object] = {}
    for name, value in captured.items():
        try:
            constants[name] = Digests(keyed=False).of(step, {name: value})
        except UsedUp:
            constants[name] = None
    return constants
