"""Calling the store on another thread, so that it blocks neither a loop nor a deadline."""

import os
import sys
import threading
from collections.abc import Callable, Coroutine
from functools import cache, partial, wraps
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

if TYPE_CHECKING:
    import asyncio
    from concurrent.futures import Executor, Future

P = ParamSpec("P")
S = TypeVar("S")
T = TypeVar("T")


@cache
def _executor(most: int | None = None) -> "Executor":
    # We do not use the loop's default executor, because a task's own slow calls may fill that.
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(most, thread_name_prefix="sooner-store")


os.register_at_fork(after_in_child=_executor.cache_clear)


async def in_thread(call: Callable[[], T]) -> T:
    import asyncio  # It is imported here, so that a sync program does not pay for it.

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


def in_background(call: Callable[[], None]) -> "Future[None]":
    return _executor().submit(call)


def in_own_thread(call: Callable[[], T]) -> "asyncio.Future[T]":
    """Run `call` on an unbounded pool, as calls that wait for each other deadlock a full one."""
    import asyncio

    return asyncio.get_running_loop().run_in_executor(_executor(sys.maxsize), call)


def within(seconds: float | None, call: Callable[[], T]) -> T:
    """Return `call()`, or raise TimeoutError after `seconds` and leave it running on a thread."""
    if seconds is None:
        return call()
    from concurrent.futures import Future

    answer: Future[T] = Future()

    def run() -> None:
        try:
            answer.set_result(call())
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=run, name="sooner-store", daemon=True).start()
    return answer.result(seconds)
