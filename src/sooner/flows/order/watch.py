"""Running one flow's callbacks, and watching its tasks, on a loop that other jobs share.

A flow's reaction to an ending can take several turns of the loop. If I/O woke a branch half-way
through it, no resume could repeat that. So callbacks that the flow has not caused itself wait until
the reaction is over.

asyncio has no public way to ask which callbacks, timers and tasks belong to whom. So this module
wraps three methods of the loop while it runs a flow, and reads private attributes.
"""

import asyncio
import heapq
import inspect
import math
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import Context, copy_context
from functools import partial
from typing import Any

from sooner.client.context import CurrentJob
from sooner.client.job import running
from sooner.flows.journal.arguments import Digests, UsedUp, short_hash
from sooner.flows.order.calls import Calls, current_step, origin
from sooner.flows.order.pending import Wait
from sooner.store.flows.entries import Entry

Task = asyncio.Task[Any]
Future = asyncio.Future[Any]

MAX_SPINS = 1000  # turns of the loop after which a flow that spins on `sleep(0)` counts as idle

_PRIMITIVES = ("asyncio.locks", "asyncio.queues")
_WAITING_FOR_TASKS = ("sleep", "_wait", "_cancel_and_wait", "__aexit__", "_aexit")
# These functions of asyncio and anyio start no timer if a timeout's deadline has already passed.
_DEADLINE_CHECKS = ("Timeout.reschedule", "Timeout._reschedule", "CancelScope._timeout")
_watches: dict[asyncio.AbstractEventLoop, dict[CurrentJob | None, "Watch"]] = {}


class Timer(Wait):
    """A timer that the flow's code has started. A resume fires it in the stored order."""

    def __init__(self, entry: Entry, handle: Any, watch: "Watch", sleeper: str) -> None:
        super().__init__(entry)
        self._handle, self._watch = handle, watch
        self.when: float = handle.when() - watch.clock_lead()  # by the loop's real clock
        self.sleeper = sleeper  # identifies the task, if it began this sleep before the first step

    def cancelled(self) -> bool:
        return bool(self._handle.cancelled())

    def fire(self) -> None:
        """Run the timer's callback. If that is early, as on a resume, advance the flow's clock.

        The clock must move because anyio ignores a timer whose deadline has not been reached.
        """
        watch = self._watch
        watch.ahead = max(watch.ahead, self._handle.when() - watch.true_time())
        if not self.cancelled():
            owner: Any = getattr(self._handle._callback, "__self__", None)
            if isinstance(owner, asyncio.Timeout):
                watch.timed_out[vars(owner)["_task"]] = self.entry.arguments or ""
            watch.firing = True
            self._handle._run()  # this logs an exception, and does not raise it
            watch.firing = False

    def release(self) -> None:
        if not self.cancelled():
            self._handle._loop.call_at(self.when, self.fire, context=Context())


class ThreadEnd(Wait):
    """A thread has finished work for the flow. Its callbacks wait for their place in the order."""

    def __init__(self, entry: Entry, future: object) -> None:
        super().__init__(entry)
        self.future = future
        self.handles: list[Any] = []

    def fire(self) -> None:
        for handle in self.handles:
            handle._loop.call_soon(handle._callback, *handle._args, context=handle._context)

    release = fire


class Watch:
    """This calls `on_wait` for each timer or thread's end, and `on_idle` when the flow is idle.

    It calls `on_drop` for a thread's end when the task that awaits it is cancelled.
    """

    def __init__(
        self,
        loop: Any,
        calls: Calls,
        on_wait: Callable[[Timer | ThreadEnd], None],
        on_drop: Callable[[Entry], None],
        on_idle: Callable[[], None],
    ) -> None:
        self._loop, self._calls = loop, calls
        self._on_wait, self._on_drop, self._on_idle = on_wait, on_drop, on_idle
        self._counts: Counter[object] = Counter()
        self._moving: set[Task] = set()  # the tasks that have run since the flow was last idle
        self._ignored: set[Task] = set()
        self._isolated: dict[object, float] = {}  # when each task with no subtasks was made
        self._last_thread: ThreadEnd | None = None
        self._ready: deque[Any] = deque()  # the callbacks that the flow is now working through
        self._woken: deque[Any] = deque()  # callbacks from outside, as by I/O, which wait for those
        self._spins = 0  # turns of the loop since the flow was last idle
        self._is_looking = self._is_running = False
        self.main: Task | None = None
        self.tasks: set[Task] = set()
        self.in_call: set[Task] = set()  # the tasks that are in a step or a wait
        self.outside: set[Task] = set()  # the tasks that wait for a thread or for I/O outside steps
        self.in_io: set[Task] = set()  # the tasks in `outside` that wait for I/O, not a thread
        self.timed_out: dict[object, str] = {}  # each task's last timeout that ran out
        self.true_time: Callable[[], float] = partial(type(loop).time, loop)
        self.ahead = 0.0  # how far the flow's `loop.time()` is ahead of the real clock
        self.firing = self.has_waited_outside = False

    def start(self) -> None:
        """Take over the tasks and timers that the job started before it was known to be a flow."""
        loop, run = self._loop, self._calls.run
        contexts = dict(self._tasks_so_far())
        tasks = sorted(contexts, key=lambda task: (age(task), _arguments_if_named(task)))
        mains = (task for task in tasks if task is run.main or task.get_coro() is run.coroutine)
        self.main = next(mains, tasks[0] if tasks else None)
        if self.main:
            self.tasks.add(self.main)
            for task in tasks[0 if self.main is run.main else tasks.index(self.main) :]:
                self._saw(task, contexts[task])
            # Only a task that is unstarted, or awaits a lock or a queue, surely has no subtasks.
            self._isolated = {t: 0 for t in self.tasks - {self.main} if self._is_queueing(t)}
        if loop not in _watches:
            _wrap(loop)
        _watches.setdefault(loop, {})[self._calls.job] = self
        timers = [h for h in loop._scheduled if self._owns(h._context) and not h.cancelled()]
        for handle in timers:
            handle._scheduled = False
        if timers:
            loop._scheduled[:] = [handle for handle in loop._scheduled if handle._scheduled]
            heapq.heapify(loop._scheduled)
        for at, handle in enumerate(list(loop._ready)):  # timers that were about to fire
            is_timer = isinstance(handle, asyncio.TimerHandle) and not handle.cancelled()
            if is_timer and self._owns(handle._context):
                loop._ready[at] = asyncio.Handle(int, (), loop, Context())
                timers.append(handle)
        for handle in sorted(timers):
            # Identify an `asyncio.sleep` by its task's context, where `_saw` has just put an id.
            is_sleep = getattr(handle._callback, "__name__", "") == "_set_result_unless_cancelled"
            if woken := is_sleep and handle._args[0]._callbacks:
                self.take_timer(handle, context := woken[0][1], context.get(origin, ""))
            else:
                self.take_timer(handle, handle._context)

    def stop(self) -> None:
        self._loop._ready.extend(self._ready + self._woken)
        self._ready.clear()
        self._woken.clear()
        watches = _watches.get(self._loop, {})
        if watches.pop(self._calls.job, None) and not watches:
            del _watches[self._loop], self._loop.call_soon, self._loop.call_at, self._loop.time

    def look(self) -> None:
        """Schedule the flow's ready callbacks, and a call of `on_idle` once there are none left."""
        if not self._is_looking:
            self._is_looking = True
            self._loop.call_soon(self._look, context=Context())

    def clock_lead(self) -> float:
        is_flows = self.ahead and (self.firing or asyncio.current_task(self._loop))
        return self.ahead if is_flows else 0.0

    def isolated_since(self) -> float:
        """Return the logical time of the current task's creation; infinity if it has subtasks."""
        return self._isolated.get(asyncio.current_task(self._loop), math.inf)

    def frames(self, task: Task) -> list[Any]:
        run = self._calls.run
        return _frames_of(run.coroutine if task is run.main else task.get_coro())

    @contextmanager
    def calling(self) -> Iterator[None]:
        """Mark the current task as being inside a step or a wait, for the length of the block."""
        task = asyncio.current_task()
        assert task
        self.in_call.add(task)
        self.outside.discard(task)
        self.in_io.discard(task)
        try:
            yield
        finally:
            self.in_call.discard(task)
            self._moving.add(task)

    def origins_outside(self) -> set[str]:
        """For each task that awaits I/O or a thread outside any step, return its last call's id."""
        waiters: list[Any] = [task._fut_waiter for task in self.outside]  # type: ignore[attr-defined]
        return {
            context.get(origin, "")
            for waiter in waiters
            for callback, context in waiter._callbacks or ()
            if getattr(callback, "__self__", None) in self.outside
        }

    def ignore_outside(self) -> None:
        """Treat the tasks that now wait outside steps as background work, which will never end."""
        self._ignored |= self.outside
        self.outside.clear()
        self.in_io.clear()

    def take_timer(self, handle: Any, context: Context, sleeper: str = "") -> None:
        name = getattr(handle._callback, "__qualname__", "")
        entry = self._calls.find("timer", name, self._identify(context, name))
        self._on_wait(Timer(entry, handle, self, sleeper))

    def take_thread_end(self, handle: Any) -> None:
        """Delay a finished thread's callback. All callbacks of one future share a journal entry."""
        if not self._last_thread or self._last_thread.future is not handle._args[0]:
            task = getattr(handle._callback, "__self__", None)
            task = task if task in self.tasks else None
            entry = self._calls.find("thread", "", self._identify(handle._context, "thread", task))
            self._last_thread = ThreadEnd(entry, handle._args[0])
            self._on_wait(self._last_thread)
        self._last_thread.handles.append(handle)
        _if_cancelled(handle, partial(self._on_drop, self._last_thread.entry))
        # Check again the tasks that were waiting for threads, since one thread has ended.
        self._moving |= self.outside - self.in_io

    def schedule(self, handle: Any) -> None:
        if isinstance(task := getattr(handle._callback, "__self__", None), asyncio.Task):
            self._saw(task, handle._context)
        if self._is_running:
            self._ready.append(handle)
        else:
            self._woken.append(handle)
            _if_cancelled(handle, partial(self._wake_now, handle))
        self.look()

    def _wake_now(self, handle: Any) -> None:
        if self._is_running and handle in self._woken:
            self._woken.remove(handle)
            self._ready.append(handle)

    def _look(self) -> None:
        """Run one round of the flow's callbacks, as the loop would, or report that it is idle."""
        self._is_looking, self._is_running = False, True
        try:
            self._spins = (self._spins + 1) % MAX_SPINS if self._ready or self._woken else 0
            if not self._spins:
                self._find_tasks_outside()
                self._on_idle()
            if not (self._ready and self._spins):
                self._ready += self._woken
                self._woken.clear()
            if self._ready:
                self.look()
            for _ in range(len(self._ready)):
                if self._ready and not (handle := self._ready.popleft()).cancelled():
                    handle._run()
        finally:
            self._is_running = False

    def _find_tasks_outside(self) -> None:
        while self._moving:
            task = self._moving.pop()
            self.outside.discard(task)
            self.in_io.discard(task)
            if task.done():
                self.tasks.discard(task)
                self.timed_out.pop(task, None)
                self._isolated.pop(task, None)
            elif not (task in self.in_call or task in self._ignored):
                for future in self._awaited_outside(task):
                    self.outside.add(task)
                    self.has_waited_outside = True
                    if not _is_a_threads(future):
                        self.in_io.add(task)

    def _saw(self, task: Task, context: Context) -> None:
        self._moving.add(task)
        if task not in self.tasks:
            self.tasks.add(task)
            self._isolated[task] = self._calls.reactions.tick()
            self._isolated.pop(asyncio.current_task(self._loop), None)
            branch = self._identify(context, getattr(task.get_coro(), "__qualname__", ""))
            if task is asyncio.current_task(self._loop):
                origin.set(branch)
            else:
                with suppress(RuntimeError):  # the context is the parent's, and is in use
                    context.run(origin.set, branch)

    def _identify(self, context: Context, name: str, task: Any = None) -> str:
        """Make an id for a timer, thread or task from the last call made and a count since then.

        The id must be the same in every run. So the count restarts after a timeout or a cancel,
        before which I/O may get further in one run than in another.
        """
        task = task or asyncio.current_task(self._loop)
        since = self.timed_out.get(task), bool(task and task.cancelling())
        self._counts[series := (context.get(origin, ""), since, name)] += 1
        return short_hash(repr((series, self._counts[series])).encode())

    def _owns(self, context: Context) -> bool:
        return context.get(running) is self._calls.job and context.get(current_step) is None

    def _tasks_so_far(self) -> Iterator[tuple[Task, Context]]:
        """Yield the job's tasks and their contexts, which Python 3.11 shows only in callbacks."""
        callbacks = [(handle._callback, handle._context) for handle in list(self._loop._ready)]
        for each in asyncio.all_tasks(self._loop):
            callbacks += getattr(each._fut_waiter, "_callbacks", None) or ()  # type: ignore[attr-defined]
        for callback, context in callbacks:
            task = getattr(callback, "__self__", None)
            if isinstance(task, asyncio.Task) and self._owns(context):
                yield task, context
        if (task := asyncio.current_task(self._loop)) and running.get(None) is self._calls.job:
            yield task, copy_context()

    def _is_queueing(self, task: Task) -> bool:
        work = task.get_coro()
        if inspect.iscoroutine(work) and inspect.getcoroutinestate(work) == inspect.CORO_CREATED:
            return True
        return any(_module(frame) in _PRIMITIVES for frame in self.frames(task))

    def _awaited_outside(self, task: Any) -> list[Future]:
        """Return the futures that a task waits for and that the flow's own code will not finish."""
        waiter = task._fut_waiter
        if not (frames := self.frames(task)) or waiter is None or waiter.done():
            return []
        module, function, awaited = _module(frames[-1]), frames[-1].f_code.co_name, [waiter]
        if module in _PRIMITIVES:
            # A lock or a queue in a local variable is the flow's own. Any other may be shared.
            primitive = next(f for f in frames if _module(f) in _PRIMITIVES).f_locals["self"]
            is_own = any(
                frame.f_code.co_name == "_wait_for_one"  # `as_completed` has a queue of its own
                or any(value is primitive for value in frame.f_locals.values())
                for frame in frames
                if _module(frame) not in _PRIMITIVES
            )
            return [] if is_own else awaited
        if module.startswith("asyncio.") and function in _WAITING_FOR_TASKS:
            awaited = frames[-1].f_locals.get("fs", ())
        elif module == "asyncio.tasks" and function == "wait_for":
            awaited = [frames[-1].f_locals["fut"]]
        return list(self._foreign(awaited))

    def _foreign(self, futures: Iterable[Future]) -> Iterator[Future]:
        for future in futures:
            if not (future.done() or future in self.tasks):
                gathered = getattr(future, "_children", None)
                yield from [future] if gathered is None else self._foreign(gathered)


def watch_of(loop: Any, context: Context | None = None) -> Watch | None:
    """Return the `Watch` of the flow that a context belongs to, or None if it is inside a step."""
    context = copy_context() if context is None else context
    watch = _watches[loop].get(context.get(running)) if loop in _watches else None
    return watch if watch and context.get(current_step) is None else None


def age(future: object) -> tuple[int, str]:
    """Return a sort key for tasks by name, such that `Task-9` comes before `Task-10`."""
    name = future.get_name() if isinstance(future, asyncio.Task) else ""
    return len(name), name


def _wrap(loop: Any) -> None:
    plain_call_soon, plain_call_at, plain_time = loop.call_soon, loop.call_at, loop.time

    def call_soon(callback: Any, *args: Any, context: Context | None = None) -> Any:
        context = copy_context() if context is None else context
        if (watch := watch_of(loop, context)) is None:
            return plain_call_soon(callback, *args, context=context)
        handle = asyncio.Handle(callback, args, loop, context)
        from_thread = sys._getframe(1).f_code.co_name == "_copy_future_state"
        if from_thread and getattr(callback, "__name__", "") != "_call_check_cancel":
            watch.take_thread_end(handle)
        else:
            watch.schedule(handle)
        return handle

    def call_at(when: float, callback: Any, *args: Any, context: Context | None = None) -> Any:
        context = copy_context() if context is None else context
        if watch := watch_of(loop, context):
            handle = asyncio.TimerHandle(when, callback, args, loop, context)
            watch.take_timer(handle, context)
            return handle
        return plain_call_at(when, callback, *args, context=context)

    def time() -> float:
        if (watch := watch_of(loop)) is None:
            return float(plain_time())
        # A slow run may find a timeout's deadline already passed, and a fast one not. Say that it
        # has not, so that asyncio always starts a timer, which a resume can replay in order.
        if not watch.firing and sys._getframe(1).f_code.co_qualname in _DEADLINE_CHECKS:
            return -math.inf
        return float(plain_time() + watch.clock_lead())

    loop.call_soon, loop.call_at, loop.time = call_soon, call_at, time


def _if_cancelled(held: Any, wake: Callable[[], object]) -> None:
    """Call `wake` if the task whose wake-up is being held back is cancelled meanwhile.

    In a run whose I/O or thread is slower, the cancel wakes the task at once. So it must here.
    """

    def cancel(msg: object = None) -> bool:
        wake()
        return False  # as any finished future would

    if future := getattr(getattr(held._callback, "__self__", None), "_fut_waiter", None):
        future.cancel = cancel


def _module(frame: Any) -> str:
    return str(frame.f_globals.get("__name__", ""))


def _frames_of(coroutine: Any) -> list[Any]:
    """Return the frames of a suspended coroutine and of those that it awaits, outermost first."""
    frames = []
    while frame := getattr(coroutine, "cr_frame", None) or getattr(coroutine, "gi_frame", None):
        frames.append(frame)
        coroutine = getattr(coroutine, "cr_await", None) or getattr(coroutine, "gi_yieldfrom", None)
    return frames


def _is_a_threads(future: Any) -> bool:
    names = (getattr(callback, "__name__", "") for callback, _ in future._callbacks or ())
    return "_call_check_cancel" in names  # `wrap_future` adds this callback


def _arguments_if_named(task: Task) -> list[str]:
    """Hash a named task's arguments, to tell apart tasks that anyio names after one function."""
    digests = []
    for frame in () if task.get_name().startswith("Task-") else _frames_of(task.get_coro()):
        if _module(frame).partition(".")[0] not in ("asyncio", "anyio"):
            names, _, _, values = inspect.getargvalues(frame)
            with suppress(UsedUp):
                digests.append(Digests().of("", {name: values.get(name) for name in names}))
    return digests
