"""Running an app's jobs inside a test: the real store, codec and scheduler, and no worker."""

import asyncio
import secrets
from collections.abc import Iterator
from contextlib import closing, contextmanager
from contextvars import copy_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from sooner.client.app import App
from sooner.client.job import Job
from sooner.dispatch.dispatcher import Dispatcher
from sooner.errors import SoonerError
from sooner.scheduling.planner import Capacity
from sooner.scheduling.policies import Settings
from sooner.store.records import Failure, Outcome, WorkerSpec, unstarted
from sooner.worker.attempt import Attempt

__all__ = ["arun_jobs", "run_jobs", "temporary_store"]

MAX_ATTEMPTS = 1000  # of one job, so that a task that always defers fails its test
_LEASE = 86400.0  # a test may sit in a debugger


@contextmanager
def temporary_store(app: App) -> Iterator[App]:
    """Give the app an empty store for the length of a `with` block."""
    before = app.database
    with TemporaryDirectory(prefix="sooner-") as folder:
        app.use(Path(folder) / "sooner.db")
        try:
            yield app
        finally:
            app.use(before)


def run_jobs(app: App, *, fast_forward: bool = False) -> list[Job[Any]]:
    """Run the ready jobs, and those that they make ready, one at a time, and return them.

    With `fast_forward`, delays, backoffs and deferrals are skipped. Pauses hold. Timeouts, limits,
    gates, cron and hooks are a worker's business, and do not apply.
    """
    runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)  # leaves the thread's own alone
    with closing(_Drain(app, fast_forward)) as drain, closing(runner) as loop:
        while attempt := drain.next():
            if attempt.task.is_async and _on_a_loop():
                drain.settle(unstarted(attempt.claim.seq, attempt.claim.token))
                raise SoonerError("run_jobs cannot run an async task here: await arun_jobs(app)")
            if attempt.task.is_async:
                drain.settle(loop.run(attempt.arun(), context=copy_context()))
            else:
                drain.settle(copy_context().run(attempt.run))
        return drain.jobs()


async def arun_jobs(app: App, *, fast_forward: bool = False) -> list[Job[Any]]:
    """As `run_jobs`, with async tasks on the caller's loop and sync ones on a thread."""
    loop = asyncio.get_running_loop()
    with closing(_Drain(app, fast_forward)) as drain:
        while attempt := drain.next():
            run = attempt.arun() if attempt.task.is_async else asyncio.to_thread(attempt.run, loop)
            # An attempt never raises, so awaiting it directly would swallow our own cancellation.
            async with asyncio.TaskGroup() as group:
                outcome = group.create_task(run)
            drain.settle(outcome.result())
        return drain.jobs()


def _on_a_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


class _Drain:
    def __init__(self, app: App, fast_forward: bool) -> None:
        self._app = app
        self._fast_forward = fast_forward
        code = secrets.token_hex(5)  # a test may change its tasks between two calls
        spec = WorkerSpec("test", tasks=tuple(app.tasks), slots=1, policy="fifo", code=code)
        self._dispatcher = Dispatcher(app.store, spec, Settings("fifo"), lease=_LEASE)
        self._ids: dict[str, None] = {}
        self._running = ""

    def next(self) -> Attempt | None:
        while True:
            self._dispatcher.refresh()
            if batches := self._dispatcher.claim(Capacity(slots=1)):
                break
            if not (self._fast_forward and self._app.store.maintenance.fast_forward()):
                return None
        [batch] = batches
        [claim] = batch.claims
        self._running = claim.id
        attempt = Attempt(self._app.tasks[batch.kind.task], batch.kind, claim, None, batch.offset)
        if claim.attempt > MAX_ATTEMPTS:
            raise SoonerError(f"job {claim.id} ({batch.kind.task}) has run {MAX_ATTEMPTS} times")
        return attempt

    def settle(self, outcome: Outcome) -> None:
        if outcome.ending != "unstarted":
            self._ids[self._running] = None
        self._dispatcher.report([outcome])
        self._dispatcher.settle()
        if (error := Failure.from_json(outcome.error)) and error.type == "KeyboardInterrupt":
            raise KeyboardInterrupt

    def jobs(self) -> list[Job[Any]]:
        records = {record.id: record for record in self._app.store.jobs.get_many(self._ids)}
        return [Job.of(self._app.backend, records[id_]) for id_ in self._ids if id_ in records]

    def close(self) -> None:
        self._dispatcher.close()
