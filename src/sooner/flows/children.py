"""`task.call()`: a step that enqueues one child, and a join of it."""

from typing import Any

from sooner.client.job import Job
from sooner.client.task import Enqueuer
from sooner.flows.definition import Step
from sooner.flows.step_call import StepCall
from sooner.flows.waits import ajoin, join, open_flow


def call(child: Enqueuer[..., Any], args: Any, kwargs: Any, *, is_async: bool) -> Any:
    job = open_flow("call").calls.job

    def enqueue(*args: Any, **kwargs: Any) -> Job[Any]:
        return child.enqueue(*args, **kwargs)

    async def aenqueue(*args: Any, **kwargs: Any) -> Job[Any]:
        return await child.aenqueue(*args, **kwargs)

    async def awaited() -> Any:
        return (await ajoin([await StepCall(step, job, args, kwargs).make()]))[0]

    step = Step.of_task(child.task, aenqueue if is_async else enqueue)
    return awaited() if is_async else join([StepCall(step, job, args, kwargs).make()])[0]
