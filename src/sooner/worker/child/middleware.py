"""Running an app's middleware around one attempt. Either of the two may be sync or async."""

import asyncio
import logging
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, AsyncExitStack, ExitStack, contextmanager
from contextvars import Context, copy_context
from typing import Any

from msgspec import Struct, field

from sooner.client.context import CurrentJob
from sooner.client.control_flow import ControlFlow, unwrapped
from sooner.client.hooks import Middleware, name_of

log = logging.getLogger("sooner")

Announce = Callable[[BaseException | None], None]  # Given an error or None, it sets `job.outcome`.


def enter(job: CurrentJob, announce: Announce, loop: asyncio.AbstractEventLoop | None) -> ExitStack:
    """Run each middleware up to its `yield`, for a sync task. Leaving the stack runs the rest."""
    with ExitStack() as stack:
        for each in job.backend.hooks.middleware:
            manager = _OnLoop(each.manager(job), loop) if each.is_async else each.manager(job)
            stack.enter_context(_Layer(each, manager, announce))
        return stack.pop_all()


async def aenter(job: CurrentJob, announce: Announce) -> AsyncExitStack:
    async with AsyncExitStack() as stack:
        for each in job.backend.hooks.middleware:
            layer = _Layer(each, each.manager(job), announce)
            await stack.enter_async_context(layer) if each.is_async else stack.enter_context(layer)
        return stack.pop_all()


class _Layer(Struct):
    """One middleware, which can neither swallow an exception nor turn control flow into one."""

    middleware: Middleware
    manager: Any
    announce: Announce
    pid: int = field(default_factory=os.getpid)

    def __enter__(self) -> None:
        self.manager.__enter__()

    async def __aenter__(self) -> None:
        await self.manager.__aenter__()

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if os.getpid() == self.pid:  # A process forked by the task must not run middleware's exit.
            with self._leaving(error) as exc_info:
                self.manager.__exit__(*exc_info)

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        with self._leaving(error) as exc_info:
            await self.manager.__aexit__(*exc_info)

    @contextmanager
    def _leaving(self, error: BaseException | None) -> Iterator[tuple[Any, Any, Any]]:
        """Yield the exc_info to throw into the middleware, and filter what that raises back."""
        self.announce(error)
        if error is None:
            yield None, None, None
            return
        traceback, given = error.__traceback__, unwrapped(error)
        try:
            yield type(given), given, given.__traceback__
        except BaseException as raised:
            # Middleware may replace a Defer, Retry or GiveUp only with another ControlFlow. It
            # cannot replace the BaseException that suspends a flow.
            replaces = isinstance(raised, ControlFlow) and isinstance(given, Exception)
            if replaces or not isinstance(given, ControlFlow):
                raise
            names = name_of(self.middleware.hook), type(given).__name__
            log.warning("%s raised while handling %s, which stands", *names, exc_info=raised)
        error.__traceback__ = traceback  # This drops the middleware's frames from it.


class _OnLoop:
    """Keeps async middleware open in one asyncio task, while a thread runs the job.

    The context variables that the middleware sets are copied to that thread.
    """

    def __init__(
        self, manager: AbstractAsyncContextManager[None], loop: asyncio.AbstractEventLoop | None
    ) -> None:
        self._manager = manager
        self._loop = loop
        self._entered: Future[Context] = Future()
        self._ended: Future[tuple[Any, ...]] = Future()
        self._left: Future[None] = Future()

    def __enter__(self) -> None:
        if self._loop:
            asyncio.run_coroutine_threadsafe(self._keep_open(), self._loop)
        else:
            run = (asyncio.run, self._keep_open())
            threading.Thread(target=copy_context().run, args=run, daemon=True).start()
        self._tokens = [name.set(value) for name, value in self._entered.result().items()]

    def __exit__(self, *exc_info: object) -> None:
        for token in self._tokens:
            token.var.reset(token)
        self._ended.set_result(exc_info)
        self._left.result()

    async def _keep_open(self) -> None:
        try:
            await self._manager.__aenter__()
            self._entered.set_result(copy_context())
            await self._manager.__aexit__(*await asyncio.wrap_future(self._ended))
            self._left.set_result(None)
        except BaseException as error:  # If SystemExit escaped, it would stop the loop.
            (self._left if self._entered.done() else self._entered).set_exception(error)
