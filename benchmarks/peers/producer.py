"""The enqueuing side of a trial, run in a contender's environment: a JSON line in, a line out."""

import asyncio
import inspect
import json
import sys
import time
from collections.abc import Callable
from importlib import import_module
from typing import Any

CALLERS = 100  # coroutines that enqueue at once
BULK = 1000  # jobs in one call


async def call(function: Callable[..., Any], *arguments: object) -> Any:
    result = function(*arguments)
    return await result if inspect.iscoroutine(result) else result


class Producer:
    def __init__(self, app: Any) -> None:
        self._app = app

    async def fill(self, way: str, task: str, jobs: int, seconds: float) -> tuple[int, float]:
        """Enqueue until the jobs or the seconds run out, and return how many of each it took."""
        began, count = time.monotonic(), 0
        function = getattr(self._app, way)[task]
        step = BULK if way == "enqueue_many" else 1

        async def caller() -> None:
            nonlocal count
            while count < jobs and time.monotonic() < began + seconds:
                first, count = count, min(count + step, jobs)
                await call(function, first if step == 1 else [(n,) for n in range(first, count)])

        await asyncio.gather(*(caller() for _ in range(CALLERS if way == "aenqueue" else 1)))
        return count, time.monotonic() - began

    async def probe(self, task: str, number: int) -> float:
        """Enqueue one job, and return when the call began."""
        began = time.monotonic()
        await call(self._app.enqueue[task], number)
        return began

    async def send(self, task: str, numbers: list[int]) -> None:
        await call(self._app.enqueue_many[task], [(number,) for number in numbers])

    async def play(self, arrivals: list[tuple[float, str, float, float | None]]) -> list[float]:
        """Enqueue each job at its time. Return when the clock started, and the mean lateness.

        Calls overlap if they can, or a store that is slow to commit would slow the arrivals.
        """
        began, late = time.monotonic(), 0.0
        ways = self._app.enqueue | getattr(self._app, "aenqueue", {})

        async def send(at: float, task: str, *arguments: object) -> None:
            nonlocal late
            await call(ways[task], *arguments)
            late += time.monotonic() - began - at

        async with asyncio.TaskGroup() as calls:
            for number, (at, task, seconds, size) in enumerate(arrivals):
                await asyncio.sleep(began + at - time.monotonic())
                calls.create_task(send(at, task, number, seconds, size))
        return [began, late / len(arrivals)]

    async def unsettled(self) -> int:
        return await call(self._app.unsettled)


def main(module: str) -> None:
    replies, sys.stdout = sys.stdout, sys.stderr
    app = import_module(module)
    producer = Producer(app)
    with asyncio.Runner(loop_factory=getattr(app, "new_loop", None)) as runner:
        if hasattr(app, "connect"):
            runner.run(app.connect())
        for line in sys.stdin:
            method, *arguments = json.loads(line)
            reply = runner.run(getattr(producer, method)(*arguments))
            print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
