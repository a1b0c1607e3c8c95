"""Calling the store from async code, without blocking the loop."""

import os
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from concurrent.futures import Executor

T = TypeVar("T")


@cache
def _executor() -> "Executor":
    # Not the loop's default executor, which a task's own slow calls may fill.
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(thread_name_prefix="sooner-store")


os.register_at_fork(after_in_child=_executor.cache_clear)


async def in_thread(call: Callable[[], T]) -> T:
    import asyncio  # here, because a sync program should not pay to import it

    return await asyncio.get_running_loop().run_in_executor(_executor(), call)
