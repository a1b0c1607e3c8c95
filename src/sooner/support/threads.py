"""Calling the store on another thread, so that it blocks neither a loop nor a deadline."""

import os
import queue
import sys
import threading
from collections.abc import Callable, Coroutine
from functools import cache, partial, wraps
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

if TYPE_CHECKING:
    import asyncio
    from concurrent.futures import Executor

P = ParamSpec("P")
S = TypeVar("S")
T = TypeVar("T")


@cache
def _executor(most: int | None = None) -> "Executor":
    # Not the loop's default executor, which a task's own slow calls may fill.
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(most, thread_name_prefix="sooner-store")


os.register_at_fork(after_in_child=_executor.cache_clear)


async def in_thread(call: Callable[[], T]) -> T:
    import asyncio  # here, because a sync program should not pay to import it

    return await asyncio.get_running_loop().run_in_executor(_executor(), call)


def threaded(
    method: Callable[Concatenate[S, P], T],
) -> Callable[Concatenate[S, P], Coroutine[Any, Any, T]]:
    """Make the async twin of a blocking method, which calls it on another thread."""

    @wraps(method)
    async def twin(self: S, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await in_thread(partial(method, self, *args, **kwargs))

    twin.__name__ = f"a{method.__name__}"
    return twin


def in_background(call: Callable[[], None]) -> None:
    _executor().submit(call)


def in_own_thread(call: Callable[[], T]) -> "asyncio.Future[T]":
    """Start a call that may wait for other such calls, so that none may queue for a thread."""
    import asyncio

    return asyncio.get_running_loop().run_in_executor(_executor(sys.maxsize), call)


def within(seconds: float | None, call: Callable[[], T]) -> T:
    """Raise TimeoutError if `call` takes longer. It then runs on, but cannot delay an exit."""
    if seconds is None:
        return call()
    # Looked up now, as gevent may have patched the module since it was imported.
    answers: queue.SimpleQueue[T | Exception] = queue.SimpleQueue()

    def run() -> None:
        try:
            answers.put(call())
        except Exception as error:
            answers.put(error)

    threading.Thread(target=run, name="sooner-store", daemon=True).start()
    try:
        answer = answers.get(timeout=seconds)
    except queue.Empty:
        raise TimeoutError from None
    if isinstance(answer, Exception):
        raise answer
    return answer
