"""A child's entry point, which loads the app, runs its hooks and reads from the supervisor."""

import asyncio
import fcntl
import gc
import inspect
import io
import logging
import os
import select
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextvars import copy_context
from functools import partial

from sooner.flows.step import running_jobs
from sooner.worker import logs
from sooner.worker.child.channel import Channel, ChildSetup, Quit, ToChild
from sooner.worker.child.executor import Executor
from sooner.worker.loading import load_app, refuse_green_threads

LOG_PATIENCE = 0.05  # A job waits this long for a log line to go out, in case it crashes next.


def main(channel_fd: int, lifeline_fd: int) -> None:
    for fd in (channel_fd, lifeline_fd):
        os.set_inheritable(fd, False)
    _die_with_supervisor(lifeline_fd)
    _leave_signals_to_supervisor()
    gc.freeze()  # Later garbage collections, even at exit, then skip Sooner's own modules.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # A kill must not lose what tasks printed.
    # The socket gets a copy of the descriptor. The original stays open until the process exits, so
    # the supervisor cannot see the channel close, and kill us, before we have an exit status.
    channel: Channel[ToChild] = Channel(socket.socket(fileno=os.dup(channel_fd)), ToChild)
    setup, *early = _receive(channel, None)
    assert isinstance(setup, ChildSetup)
    sys.path[:] = setup.path
    if setup.relay:  # This comes first, as importing the app may use its store.
        from sooner.store.engines.postgres.engine import use_relay

        use_relay(*setup.relay)
    app = load_app(setup.app, setup.url)
    logs.configure(setup.log_format, patience=LOG_PATIENCE)
    if missing := set(setup.tasks) - app.tasks.keys():
        sys.exit(f"{setup.app} no longer has the task {missing.pop()}: restart the worker")

    if sys.version_info < (3, 14):
        # Undo any policy, such as uvloop's, under which asyncio's loop cannot start subprocesses.
        asyncio.set_event_loop_policy(None)
    # Hooks and jobs share one loop and one context. Sync hooks run with the loop stopped.
    # The loop is asyncio's own, whatever the app has installed, because flows watch its timers.
    with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
        asyncio.set_event_loop(runner.get_loop())
        context = copy_context()

        def run(step: Callable[[], object]) -> None:
            if inspect.iscoroutine(result := context.run(step)):
                runner.run(result, context=context)

        queues = (None, *setup.queues)
        for hook in [each.call for each in app.startup_hooks if each.queue in queues]:
            run(hook)
        refuse_green_threads()
        # A job's subtask may stop the loop by raising SystemExit. Closing the loop would then fail
        # every other job, so the process exits at once, and they all run again.
        with logs.exit_on_error(), running_jobs():
            executor = context.run(Executor, app, channel.send, setup, runner.get_loop())
            reader = partial(_read_channel, channel, executor, early)
            threading.Thread(target=reader, name="sooner-channel", daemon=True).start()
            executor.loop.serve()
        for hook in [each.call for each in reversed(app.shutdown_hooks) if each.queue in queues]:
            try:
                run(hook)
            except Exception:
                logging.getLogger("sooner").exception("a shutdown hook failed")


def _read_channel(channel: Channel[ToChild], executor: Executor, messages: list[ToChild]) -> None:
    with logs.exit_on_error():
        while True:
            for message in messages:
                if isinstance(message, Quit):
                    return executor.quit()
                executor.handle(message)
            messages = _receive(channel, executor.tick())


def _receive(channel: Channel[ToChild], timeout: float | None) -> list[ToChild]:
    poll = select.poll()
    poll.register(channel.socket, select.POLLIN)
    while poll.poll(None if timeout is None else timeout * 1000):
        if messages := channel.receive():
            return messages
        if channel.closed:  # The supervisor is gone, so other workers will take over our jobs.
            os.killpg(0, signal.SIGKILL)
    return []


def _die_with_supervisor(lifeline_fd: int) -> None:
    """Have the kernel kill our process group once the supervisor's end of this pipe closes.

    That works even if a job holds the GIL, but only on Linux. Elsewhere we kill the group ourselves
    when we see the supervisor's socket close.
    """
    if hasattr(fcntl, "F_SETSIG"):
        fcntl.fcntl(lifeline_fd, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline_fd, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline_fd, fcntl.F_SETFL, os.O_ASYNC)


def _leave_signals_to_supervisor() -> None:
    """Ignore TERM and INT, which a service manager sends to every process of a unit.

    A handler is used in place of SIG_IGN, which the processes that a job starts would inherit.
    """
    stops = (signal.SIGTERM, signal.SIGINT)
    for number in stops:
        signal.signal(number, lambda *_: None)
    os.register_at_fork(after_in_child=lambda: [signal.signal(n, signal.SIG_DFL) for n in stops])


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
