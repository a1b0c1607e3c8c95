"""Three changes to asyncio, each of which removes a difference between two runs of one flow.

They must act before a job is known to be a flow. Code outside any job is not affected.
"""

import asyncio
import concurrent.futures
import sys
from collections.abc import Iterable, Iterator
from contextvars import Context
from functools import cache, wraps
from typing import Any

from sooner.client.job import running
from sooner.flows.order.watch import age, watch_of

MAX_DEFERRALS = 20  # the most turns of the loop by which a busy job can put off its timeout

_on_timeout = vars(asyncio.Timeout)["_on_timeout"]
_wrap_future = asyncio.futures.wrap_future


@cache
def patch_asyncio() -> None:
    vars(asyncio.tasks)["set"] = _ordered_set
    asyncio.Timeout._on_timeout = _expire_when_idle  # type: ignore[attr-defined]
    vars(asyncio.futures)["wrap_future"] = _wrap_as_unfinished


class _Tasks(set[Any]):
    def __iter__(self) -> Iterator[Any]:
        return iter(sorted(super().__iter__(), key=age))

    def pop(self) -> Any:
        self.remove(oldest := min(super().__iter__(), key=age, default=None))
        return oldest


def _ordered_set(items: Iterable[Any] = (), /) -> Iterable[Any]:
    """Replace `set` in `as_completed` and `wait`, since a set orders tasks by their addresses."""
    if (job := running.get(None)) is not None:
        caller = sys._getframe(1).f_code.co_qualname
        if caller in ("as_completed", "_AsCompletedIterator.__init__"):
            return dict.fromkeys(items)
        if caller == "_wait" and job.host.is_flow:
            return _Tasks(items)
    return set(items)


@wraps(_on_timeout)
def _expire_when_idle(timeout: Any) -> None:
    """Expire an `asyncio.timeout` only once its job has no callbacks ready to run.

    Otherwise, on a busy loop, it could expire before the first step in one run but not in another.
    """
    loop: Any = asyncio.get_running_loop()
    job, deferrals = running.get(None), vars(timeout).get("_sooner_deferrals", 0)
    # In a flow, a timeout may expire only through a timer that Sooner fires, in replay order.
    if watch := watch_of(loop):
        defer = not watch.firing
    else:
        ready = list(getattr(loop, "_ready", ())) if job and deferrals < MAX_DEFERRALS else []
        work = (handle for handle in ready if not isinstance(handle, asyncio.TimerHandle))
        defer = any(handle._context.get(running) is job for handle in work)
    if defer:
        timeout._sooner_deferrals = deferrals + 1
        timeout._timeout_handler = loop.call_at(timeout.when(), timeout._on_timeout)
    else:
        _on_timeout(timeout)


@wraps(_wrap_future)
def _wrap_as_unfinished(source: Any, *, loop: Any = None) -> Any:
    """Wrap a thread's future so that a job awaiting it always yields, which Python 3.14 may skip.

    On a resume a thread's steps return at once, so its result could arrive out of the stored order.
    """
    future = _wrap_future(source, loop=loop)
    if future is source or not future.done() or running.get(None) is None:
        return future
    relay: concurrent.futures.Future[Any] = concurrent.futures.Future()
    finish = vars(asyncio.futures)["_set_concurrent_future_state"]
    future.get_loop().call_soon(finish, relay, future, context=Context())
    return _wrap_future(relay, loop=loop)
