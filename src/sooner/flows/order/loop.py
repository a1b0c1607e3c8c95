"""Watching one flow's tasks on an event loop that it shares with other jobs.

asyncio has no public way to ask which callbacks, timers and tasks belong to whom. So this module
wraps three methods of the loop while it runs a flow, and reads private attributes.
"""

import asyncio
import concurrent.futures
import heapq
import inspect
import math
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import Context, copy_context
from functools import cache, partial, wraps
from time import monotonic
from typing import Any, Protocol

from sooner.client.context import CurrentJob
from sooner.client.job import running
from sooner.flows.journal.arguments import Digests, UsedUp, short_hash
from sooner.flows.order.branches import current_step, frames_of, origin
from sooner.flows.order.sets import age

Task = asyncio.Task[Any]
Future = asyncio.Future[Any]

MAX_EARLY_TURNS = 20  # of the loop, by which a job that is always ready can put off its timeout

_PRIMITIVES = ("asyncio.locks", "asyncio.queues")
_WAITING_FOR_TASKS = ("sleep", "_wait", "_cancel_and_wait", "__aexit__", "_aexit")
# These expire a timeout without any timer if they find that its deadline has passed.
_DEADLINE_CHECKS = ("Timeout.reschedule", "Timeout._reschedule", "CancelScope._timeout")
_watches: dict[asyncio.AbstractEventLoop, dict[CurrentJob | None, "Watch"]] = {}


class Listener(Protocol):
    def on_move(self) -> None:
        """Some of the flow's code is about to run."""

    def on_timer(self, timer: "Timer", asleep: str | None) -> None:
        """The flow has started a timer, which fires only when it is told to.

        `asleep` is the origin of a branch that began this sleep before the flow's first call.
        """

    def on_thread(self, end: "ThreadEnd") -> None:
        """A thread has done the flow's work, and the flow hears of it only when it is told to."""


class Timer:
    def __init__(self, handle: Any, name: str, identity: str, watch: "Watch") -> None:
        self._handle, self._watch = handle, watch
        self.name, self.identity = name, identity
        self.due_at: float = handle.when() - watch.clock_lead()  # by the loop's true clock
        self.cancelled: Callable[[], bool] = handle.cancelled

    def fire(self) -> None:
        """On a replay it fires early, so the flow's clock is put forward: anyio checks it."""
        watch = self._watch
        watch.ahead = max(watch.ahead, self._handle.when() - watch.true_time())
        watch.firing = True
        try:
            if not self.cancelled():
                owner: Any = getattr(self._handle._callback, "__self__", None)
                if isinstance(owner, asyncio.Timeout):
                    watch.timed_out[vars(owner)["_task"]] = self.identity
                self._handle._run()
        finally:
            watch.firing = False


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
        self.timed_out: dict[object, str] = {}  # by task: the last timeout that ran out in it
        self._last_thread: tuple[object, ThreadEnd] | None = None
        self.main: Task | None = None
        self.tasks: set[Task] = set()
        self.in_call: set[Task] = set()  # those that are in a step or a wait
        self.outside: set[Task] = set()  # those that wait for something other than the flow
        self.in_io: set[Task] = set()  # those of them whose wait, unlike a thread's, takes no turn
        self._leaves: dict[Task, float] = {}  # those that have started no task, and since when
        self.true_time: Callable[[], float] = partial(type(loop).time, loop)
        self.ahead = 0.0  # of the true clock, as the flow's own code reads it
        self.firing = False
        self.has_waited_outside = False
        self.moved = True  # since this was last set to False

    def start(self) -> None:
        loop, host = self._loop, self._job.host
        contexts = dict(self._tasks_so_far())
        tasks = sorted(contexts, key=lambda task: (age(task), _arguments_if_named(task)))
        mains = (task for task in tasks if task is host.main or task.get_coro() is host.coroutine)
        self.main = next(mains, tasks[0] if tasks else None)
        if self.main:
            self.tasks.add(self.main)
            for task in tasks[0 if self.main is host.main else tasks.index(self.main) :]:
                self._saw(task, contexts[task])
            # Of these, only one that has yet to start, or is queueing, is known to be a leaf.
            self._leaves = {task: 0.0 for task in self._leaves if self._is_queueing(task)}
        timers = [h for h in loop._scheduled if self._owns(h._context) and not h.cancelled()]
        for handle in timers:
            handle._scheduled = False
        if timers:
            loop._scheduled[:] = [handle for handle in loop._scheduled if handle._scheduled]
            heapq.heapify(loop._scheduled)
        for at, handle in enumerate(list(loop._ready)):  # those that were about to fire
            is_timer = isinstance(handle, asyncio.TimerHandle) and not handle.cancelled()
            if is_timer and self._owns(handle._context):
                loop._ready[at] = asyncio.Handle(int, (), loop, Context())
                timers.append(handle)
        for handle in sorted(timers):
            # A sleep belongs to the branch that it wakes, which has only now got its origin.
            is_sleep = getattr(handle._callback, "__name__", "") == "_set_result_unless_cancelled"
            woken = handle._args[0]._callbacks if is_sleep else None
            context = woken[0][1] if woken else handle._context
            self.take_timer(handle, context, early_sleep=bool(woken))
        if loop not in _watches:
            _wrap(loop, _watches.setdefault(loop, {}))
        _watches[loop][self._job] = self

    def stop(self) -> None:
        watches = _watches.get(self._loop, {})
        if watches.pop(self._job, None) and not watches:
            del _watches[self._loop], self._loop.call_soon, self._loop.call_at, self._loop.time

    def clock_lead(self) -> float:
        own = self.ahead and (self.firing or asyncio.current_task(self._loop))
        return self.ahead if own and current_step.get() is None else 0.0

    def leaf_since(self) -> float:
        """Return since when the current task has been one that can hear of no other's exception."""
        return self._leaves.get(asyncio.current_task(self._loop), math.inf)  # type: ignore[arg-type]

    def _is_queueing(self, task: Task) -> bool:
        work = task.get_coro()
        if inspect.iscoroutine(work) and inspect.getcoroutinestate(work) == inspect.CORO_CREATED:
            return True
        return any(each.f_globals.get("__name__") in _PRIMITIVES for each in self.frames(task))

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
        self.in_io.discard(task)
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
            self.in_io.discard(task)
            if task.done():
                self.tasks.discard(task)
                self.timed_out.pop(task, None)
                self._leaves.pop(task, None)
            elif not (task in self.in_call or task in self._ignored):
                for future in self._awaited_outside(task):
                    self.outside.add(task)
                    self.has_waited_outside = True
                    if not _is_a_threads(future):
                        self.in_io.add(task)

    def origins_outside(self) -> set[str]:
        """Return what stands for the last call of each task that waits outside."""
        waiters: list[Any] = [task._fut_waiter for task in self.outside]  # type: ignore[attr-defined]
        return {
            context.get(origin, "")
            for waiter in waiters
            for callback, context in waiter._callbacks or ()
            if getattr(callback, "__self__", None) in self.outside
        }

    def ignore_outside(self) -> None:
        """Take the tasks that wait outside for background work, which will not end."""
        self._ignored |= self.outside
        self.outside.clear()
        self.in_io.clear()

    def take_timer(self, handle: Any, context: Context, *, early_sleep: bool = False) -> None:
        name = getattr(handle._callback, "__qualname__", "")
        timer = Timer(handle, name, self._next(context, name), self)
        self._listener.on_timer(timer, context.get(origin, "") if early_sleep else None)

    def take_thread_end(self, handle: Any) -> None:
        """A future's callbacks are scheduled one after another, and are held back together."""
        if not self._last_thread or self._last_thread[0] is not handle._args[0]:
            identity = self._next(
                handle._context, "thread", getattr(handle._callback, "__self__", 0)
            )
            self._last_thread = handle._args[0], ThreadEnd(identity)
            self._listener.on_thread(self._last_thread[1])
        self._last_thread[1].handles.append(handle)
        self._moving |= self.outside - self.in_io  # one of them now waits only for its turn

    def scheduled(self, callback: object, context: Context) -> None:
        if isinstance(task := getattr(callback, "__self__", None), asyncio.Task):
            self._saw(task, context)
        self.moved = True
        self._listener.on_move()

    def _saw(self, task: Task, context: Context) -> None:
        self._moving.add(task)
        if task not in self.tasks:
            self.tasks.add(task)
            self._leaves[task] = monotonic()
            self._leaves.pop(asyncio.current_task(self._loop), None)  # type: ignore[arg-type]
            branch = self._next(context, getattr(task.get_coro(), "__qualname__", ""))
            if task is asyncio.current_task(self._loop):
                origin.set(branch)
            else:
                with suppress(RuntimeError):  # it shares its context with the task that made it
                    context.run(origin.set, branch)

    def _next(self, context: Context, name: str, task: object = None) -> str:
        """Identify something by the call before it in its branch, and by its count since then.

        The count starts afresh after a timeout, before which I/O may get further in one run.
        """
        since = self.timed_out.get(task or asyncio.current_task(self._loop), "")
        self._counts[series := (context.get(origin, "") + since, name)] += 1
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

    def _awaited_outside(self, task: Any) -> list[Future]:
        if not (frames := self.frames(task)) or task._fut_waiter is None:
            return []
        if task._fut_waiter.done():  # a thread's, whose end is held back
            return []
        inner, awaited = frames[-1], [task._fut_waiter]
        if (module := inner.f_globals.get("__name__", "")) in _PRIMITIVES:
            # A lock or a queue in a local variable is the flow's own. Any other may be shared.
            outermost = next(f for f in frames if f.f_globals.get("__name__") in _PRIMITIVES)
            primitive = outermost.f_locals["self"]  # a queue's `join` waits for an event within it
            is_own = any(
                frame.f_code.co_name == "_wait_for_one"  # of `as_completed`
                or any(value is primitive for value in frame.f_locals.values())
                for frame in frames
                if frame.f_globals.get("__name__") not in _PRIMITIVES
            )
            return [] if is_own else awaited
        if module.startswith("asyncio.") and inner.f_code.co_name in _WAITING_FOR_TASKS:
            awaited = inner.f_locals.get("fs", ())
        elif module == "asyncio.tasks" and inner.f_code.co_name == "wait_for":
            awaited = [inner.f_locals["fut"]]
        return list(self._foreign(awaited))

    def _foreign(self, futures: Iterable[Future]) -> Iterator[Future]:
        for future in futures:
            if not (future.done() or future in self.tasks):
                gathered = getattr(future, "_children", None)
                yield from [future] if gathered is None else self._foreign(gathered)


def _is_a_threads(future: Any) -> bool:
    names = (getattr(callback, "__name__", "") for callback, _ in future._callbacks or ())
    return "_call_check_cancel" in names  # which `wrap_future` adds


def _arguments_if_named(task: Task) -> list[str]:
    """A name hides a task's age, and anyio gives one name to all the tasks of a function."""
    digests = []
    for frame in () if task.get_name().startswith("Task-") else frames_of(task.get_coro()):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("asyncio", "anyio"):
            names, _, _, values = inspect.getargvalues(frame)
            with suppress(UsedUp):
                digests.append(Digests().of("", {name: values.get(name) for name in names}))
    return digests


@cache
def hold_early_timeouts() -> None:
    """Let a job's timeout run out only once the job has nothing ready to run, as a flow's does.

    On a busy loop, one could else fire before the flow's first call, in one run and not another.
    """
    plain = vars(asyncio.Timeout)["_on_timeout"]

    @wraps(plain)
    def on_timeout(timeout: Any) -> None:
        loop: Any = asyncio.get_running_loop()
        job, turns = running.get(None), vars(timeout).get("_sooner_turns", 0)
        if watch := _watches.get(loop, {}).get(job):  # it was already due at the flow's first call
            is_early = not watch.firing and current_step.get() is None
        else:
            ready = list(getattr(loop, "_ready", ())) if job and turns < MAX_EARLY_TURNS else []
            is_early = any(_is_work_of(job, each) for each in ready)
        if is_early:
            timeout._sooner_turns = turns + 1
            timeout._timeout_handler = loop.call_at(timeout.when(), timeout._on_timeout)
        else:
            plain(timeout)

    asyncio.Timeout._on_timeout = on_timeout  # type: ignore[attr-defined]


@cache
def always_wait_for_threads() -> None:
    """Have a job wait even for a thread that is done at once, as it must before Python 3.14.

    On a resume a thread's steps are stored, so it would else come back before its turn.
    """
    futures: Any = asyncio.futures
    plain = futures.wrap_future

    @wraps(plain)
    def wrap_future(source: Any, *, loop: Any = None) -> Any:
        future = plain(source, loop=loop)
        if future is source or not future.done() or running.get(None) is None:
            return future
        relay: concurrent.futures.Future[Any] = concurrent.futures.Future()
        finish = futures._set_concurrent_future_state
        future.get_loop().call_soon(finish, relay, future, context=Context())
        return plain(relay, loop=loop)

    futures.wrap_future = wrap_future


def _is_work_of(job: CurrentJob | None, handle: Any) -> bool:
    return handle._context.get(running) is job and not isinstance(handle, asyncio.TimerHandle)


def _wrap(loop: Any, watches: dict[CurrentJob | None, Watch]) -> None:
    plain_call_soon, plain_call_at, plain_time = loop.call_soon, loop.call_at, loop.time

    def call_soon(callback: Any, *args: Any, context: Context | None = None) -> Any:
        context = copy_context() if context is None else context
        if (watch := watches.get(context.get(running))) and context.get(current_step) is None:
            from_thread = sys._getframe(1).f_code.co_name == "_copy_future_state"
            if from_thread and getattr(callback, "__name__", "") != "_call_check_cancel":
                watch.take_thread_end(handle := asyncio.Handle(callback, args, loop, context))
                return handle
            watch.scheduled(callback, context)
        return plain_call_soon(callback, *args, context=context)

    def call_at(when: float, callback: Any, *args: Any, context: Context | None = None) -> Any:
        context = copy_context() if context is None else context
        if (watch := watches.get(context.get(running))) and context.get(current_step) is None:
            handle = asyncio.TimerHandle(when, callback, args, loop, context)
            watch.take_timer(handle, context)
            return handle
        return plain_call_at(when, callback, *args, context=context)

    def time() -> float:
        if (watch := watches.get(running.get(None))) is None or current_step.get():
            return float(plain_time())
        # A stalled process may find a deadline passed in one run and not in another. Answer that
        # it has not, so that the timeout always starts a timer and expires in its turn.
        if not watch.firing and sys._getframe(1).f_code.co_qualname in _DEADLINE_CHECKS:
            return -math.inf
        return float(plain_time() + watch.clock_lead())

    loop.call_soon, loop.call_at, loop.time = call_soon, call_at, time
