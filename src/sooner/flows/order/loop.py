"""Watching one flow's tasks on an event loop that it shares with other jobs.

asyncio has no public way to ask which callbacks, timers and tasks belong to whom. So this module,
and no other, wraps two methods of the loop while it runs a flow, and reads private attributes.
"""

import asyncio
import heapq
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import Context, copy_context
from typing import Any, Protocol

from sooner.client.context import CurrentJob
from sooner.client.job import running
from sooner.flows.journal.arguments import short_hash
from sooner.flows.order.branches import current_step, frames_of, origin

Task = asyncio.Task[Any]
Future = asyncio.Future[Any]

_PRIMITIVES = ("asyncio.locks", "asyncio.queues")
_WAITING_FOR_TASKS = ("sleep", "_wait", "_cancel_and_wait", "__aexit__", "_aexit")
_watches: dict[asyncio.AbstractEventLoop, dict[CurrentJob, "Watch"]] = {}


class Listener(Protocol):
    def on_move(self) -> None:
        """Some of the flow's code is about to run."""

    def on_timer(self, timer: "Timer") -> None:
        """The flow has started a timer, which fires only when it is told to."""

    def on_thread(self, end: "ThreadEnd") -> None:
        """A thread has done the flow's work, and the flow hears of it only when it is told to."""


class Timer:
    def __init__(self, handle: Any, name: str, identity: str) -> None:
        self._handle = handle
        self.name, self.identity = name, identity
        self.when: float = handle.when()
        self.cancelled: Callable[[], bool] = handle.cancelled

    def fire(self) -> None:
        """On a replay it fires early. anyio's then reads the clock, which must agree."""
        loop = self._handle._loop
        loop.time = lambda: max(self.when, type(loop).time(loop))
        try:
            if not self.cancelled():
                self._handle._run()
        finally:
            del loop.time


class ThreadEnd:
    def __init__(self, identity: str) -> None:
        self.identity = identity
        self.handles: list[Any] = []

    def cancelled(self) -> bool:
        """Whether the task that waits for it has been cancelled since."""
        tasks = (getattr(handle._callback, "__self__", None) for handle in self.handles)
        return any(getattr(task, "_must_cancel", False) for task in tasks)

    def fire(self) -> None:
        for handle in self.handles:
            handle._loop.call_soon(handle._callback, *handle._args, context=handle._context)


class Watch:
    """A job is not known to be a flow until its first call, so this takes over what has begun."""

    def __init__(self, loop: Any, job: CurrentJob, listener: Listener) -> None:
        self._loop = loop
        self._job = job
        self._listener = listener
        self._counts: Counter[tuple[str, str]] = Counter()
        self._moving: set[Task] = set()
        self._ignored: set[Task] = set()
        self._last_thread: tuple[object, ThreadEnd] | None = None
        self.main: Task | None = None
        self.tasks: set[Task] = set()
        self.in_call: set[Task] = set()  # those that are in a step or a wait
        self.outside: set[Task] = set()  # those that wait for something other than the flow
        self.moved = True  # since this was last set to False

    def start(self) -> None:
        loop, host = self._loop, self._job.host
        contexts = dict(self._tasks_so_far())
        tasks = sorted(contexts, key=lambda task: (len(name := task.get_name()), name))
        mains = (task for task in tasks if task is host.main or task.get_coro() is host.coroutine)
        self.main = next(mains, tasks[0] if tasks else None)
        if self.main:
            self.tasks.add(self.main)
            for task in tasks[0 if self.main is host.main else tasks.index(self.main) :]:
                self._saw(task, contexts[task])
        timers = [h for h in loop._scheduled if self._owns(h._context) and not h.cancelled()]
        for handle in timers:
            handle._scheduled = False
        if timers:
            loop._scheduled[:] = [handle for handle in loop._scheduled if handle._scheduled]
            heapq.heapify(loop._scheduled)
        for handle in sorted(timers):
            self.take_timer(handle)
        if loop not in _watches:
            _wrap(loop, _watches.setdefault(loop, {}))
        _watches[loop][self._job] = self

    def stop(self) -> None:
        watches = _watches.get(self._loop, {})
        if watches.pop(self._job, None) and not watches:
            del _watches[self._loop], self._loop.call_soon, self._loop.call_at

    def frames(self, task: Task) -> list[Any]:
        host = self._job.host
        return frames_of(host.coroutine if task is host.main else task.get_coro())

    @contextmanager
    def calling(self) -> Iterator[None]:
        """Keep the current task from counting as outside, whatever its step waits for."""
        task = asyncio.current_task()
        assert task
        self.in_call.add(task)
        self.outside.discard(task)
        try:
            yield
        finally:
            self.in_call.discard(task)
            self._moving.add(task)

    def settle(self) -> None:
        """Once nothing is about to run, see what the tasks that have moved are waiting for."""
        while self._moving:
            task = self._moving.pop()
            self.outside.discard(task)
            if task.done():
                self.tasks.discard(task)
            elif not (task in self.in_call or task in self._ignored) and self._waits_outside(task):
                self.outside.add(task)

    def ignore_outside(self) -> None:
        """Take the tasks that wait outside for background work, which will not end."""
        self._ignored |= self.outside
        self.outside.clear()

    def take_timer(self, handle: Any) -> None:
        name = getattr(handle._callback, "__qualname__", "")
        self._listener.on_timer(Timer(handle, name, self._next(handle._context, name)))

    def take_thread_end(self, handle: Any) -> None:
        """A future's callbacks are scheduled one after another, and are held back together."""
        if not self._last_thread or self._last_thread[0] is not handle._args[0]:
            self._last_thread = handle._args[0], ThreadEnd(self._next(handle._context, "thread"))
            self._listener.on_thread(self._last_thread[1])
        self._last_thread[1].handles.append(handle)

    def scheduled(self, callback: object, context: Context) -> None:
        if isinstance(task := getattr(callback, "__self__", None), asyncio.Task):
            self._saw(task, context)
        self.moved = True
        self._listener.on_move()

    def _saw(self, task: Task, context: Context) -> None:
        self._moving.add(task)
        if task not in self.tasks:
            self.tasks.add(task)
            branch = self._next(context, getattr(task.get_coro(), "__qualname__", ""))
            if task is asyncio.current_task(self._loop):
                origin.set(branch)
            else:
                with suppress(RuntimeError):  # it shares its context with the task that made it
                    context.run(origin.set, branch)

    def _next(self, context: Context, name: str) -> str:
        """Identify something by the call before it in its branch, and by its count since then."""
        self._counts[series := (context.get(origin, ""), name)] += 1
        return short_hash(repr((series, self._counts[series])).encode())

    def _owns(self, context: Context) -> bool:
        return context.get(running) is self._job and context.get(current_step) is None

    def _tasks_so_far(self) -> Iterator[tuple[Task, Context]]:
        """Before Python 3.12, a task's context is found only beside the callback that wakes it."""
        callbacks = [(handle._callback, handle._context) for handle in list(self._loop._ready)]
        for each in asyncio.all_tasks(self._loop):
            callbacks += getattr(each._fut_waiter, "_callbacks", None) or ()  # type: ignore[attr-defined]
        for callback, context in callbacks:
            task = getattr(callback, "__self__", None)
            if isinstance(task, asyncio.Task) and self._owns(context):
                yield task, context
        if (task := asyncio.current_task(self._loop)) and running.get(None) is self._job:
            yield task, copy_context()

    def _waits_outside(self, task: Any) -> bool:
        if not (frames := self.frames(task)) or task._fut_waiter is None:
            return False
        inner, awaited = frames[-1], [task._fut_waiter]
        if (module := inner.f_globals.get("__name__", "")) in _PRIMITIVES:
            # A lock or a queue in a local variable is the flow's own. Any other may be shared.
            primitive = inner.f_locals["self"]
            return not any(
                frame.f_code.co_name == "_wait_for_one"  # of `as_completed`
                or any(value is primitive for value in frame.f_locals.values())
                for frame in frames
                if frame.f_globals.get("__name__") not in _PRIMITIVES
            )
        if module.startswith("asyncio.") and inner.f_code.co_name in _WAITING_FOR_TASKS:
            awaited = inner.f_locals.get("fs", ())
        elif module == "asyncio.tasks" and inner.f_code.co_name == "wait_for":
            awaited = [inner.f_locals["fut"]]
        return any(map(self._is_foreign, awaited))

    def _is_foreign(self, future: Future) -> bool:
        if future.done() or future in self.tasks:
            return False
        gathered = getattr(future, "_children", None)
        return gathered is None or any(map(self._is_foreign, gathered))


def _wrap(loop: Any, watches: dict[CurrentJob, Watch]) -> None:
    plain_call_soon, plain_call_at = loop.call_soon, loop.call_at

    def call_soon(callback: Any, *args: Any, context: Context | None = None) -> Any:
        context = copy_context() if context is None else context
        if (watch := watches.get(context.get(running))) and context.get(current_step) is None:  # type: ignore[arg-type]
            if sys._getframe(1).f_code.co_name == "_copy_future_state":  # from a thread's future
                watch.take_thread_end(handle := asyncio.Handle(callback, args, loop, context))
                return handle
            watch.scheduled(callback, context)
        return plain_call_soon(callback, *args, context=context)

    def call_at(when: float, callback: Any, *args: Any, context: Context | None = None) -> Any:
        context = copy_context() if context is None else context
        if (watch := watches.get(context.get(running))) and context.get(current_step) is None:  # type: ignore[arg-type]
            watch.take_timer(handle := asyncio.TimerHandle(when, callback, args, loop, context))
            return handle
        return plain_call_at(when, callback, *args, context=context)

    loop.call_soon, loop.call_at = call_soon, call_at
