"""`@sooner.step`: a function whose result is stored with the job that calls it."""

import asyncio
import functools
import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ParamSpec, TypeVar, Unpack, overload

from sooner.client.control_flow import GiveUp
from sooner.client.job import running
from sooner.errors import InvalidInput, SoonerError
from sooner.flows.definition import Step, StepOptions
from sooner.flows.order.patches import patch_asyncio
from sooner.flows.step_call import StepCall

P = ParamSpec("P")
R = TypeVar("R")

Cancelled = asyncio.CancelledError  # sync flows get it too, so that one `except` serves both

# This variable is set in a process that runs jobs, and is inherited by processes that they start.
_RUNS_JOBS = "SOONER_RUNS_JOBS"


class NoJournal(SoonerError, GiveUp):
    """A job has called a step where nothing would store it."""


@overload
def step(function: Callable[P, R], /) -> Callable[P, R]: ...
@overload
def step(**options: Unpack[StepOptions]) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def step(function: Callable[..., Any] | None = None, /, **options: Unpack[StepOptions]) -> Any:
    """Store the function's result with the job that calls it, so that it is not run again.

    Outside a job it is a plain function. Give `name` its old name if you rename or move it.
    """
    if function is None:
        return functools.partial(step, **options)
    if not callable(function):
        raise InvalidInput(f"@step takes a function, got {function!r:.60}: use @step(name=...)")
    made = Step(function, options)

    # Not `async def`, so that a call is recorded when it is made, not when it is first awaited.
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        job = running.get(None)
        if job is not None and not job.host.forked:
            return StepCall(made, job, args, kwargs).make()
        if job is not None or _RUNS_JOBS in os.environ:
            raise NoJournal(
                f"the step {made.name} was called on a thread or in a process that has no job's"
                " journal, so a resume would run it again: use asyncio.to_thread, or"
                " contextvars.copy_context().run, or put the whole pool inside one step"
            )
        return function(*args, **kwargs)

    as_async = getattr(inspect, "markcoroutinefunction", None)  # new in Python 3.12
    return as_async(call) if made.is_async and as_async else call


@contextmanager
def running_jobs() -> Iterator[None]:
    """Prepare a process for jobs. In this block, a step with no current job raises NoJournal."""
    patch_asyncio()
    outermost, os.environ[_RUNS_JOBS] = _RUNS_JOBS not in os.environ, "1"
    try:
        yield
    finally:
        if outermost:
            os.environ.pop(_RUNS_JOBS, None)
