"""Running an app's jobs inside a test: the real store, codec and scheduler, and no worker."""

import asyncio
import inspect
import math
import secrets
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from contextvars import copy_context
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

from msgspec.structs import replace

from sooner.client.app import App
from sooner.client.control_flow import ControlFlow, cause_of, unwrapped
from sooner.client.hooks import OutgoingJob
from sooner.client.job import Job, running
from sooner.core import checks
from sooner.core.attempts import Failure, Outcome, unstarted
from sooner.core.records import WorkerSpec
from sooner.dispatch.dispatcher import Dispatcher
from sooner.dispatch.services import failure_notifier
from sooner.dispatch.services.scheduler import declared
from sooner.errors import JobFailed, SoonerError
from sooner.flows.step import running_jobs
from sooner.scheduling.planner import Capacity
from sooner.scheduling.policies import Settings
from sooner.store import create_temporary
from sooner.store.jobs.notices import Notice
from sooner.worker.child.attempt import Attempt
from sooner.worker.child.batch import BatchAttempt, Item

__all__ = ["arun_jobs", "run_jobs", "temporary_store"]

# A job and the chain of jobs that enqueued it may run this often in all. A job that enqueues itself
# for ever then fails its test, where it would have hung.
MAX_ATTEMPTS = 1000
# In a temporary store, `result()` with no timeout raises a hint after this long. It does not raise
# at once, because another thread may be running the jobs.
PATIENCE_SECONDS = 3.0
_LEASE = 86400.0  # It is long because a test may sit in a debugger.


@contextmanager
def temporary_store(app: App) -> Iterator[App]:
    """Give the app an empty store for the length of a `with` block."""
    before, patience = app.database, app.backend.patience
    with TemporaryDirectory(prefix="sooner-") as folder:
        create_temporary(path := f"{folder}/sooner.db")
        app.use(path)
        app.backend.patience = PATIENCE_SECONDS
        try:
            yield app
        finally:
            app.backend.patience = patience
            app.use(before)


def run_jobs(
    app: App,
    *,
    fast_forward: bool | checks.Seconds = False,
    raise_errors: bool = False,
    resume_every_step: bool = False,
) -> list[Job[Any]]:
    """Run the ready jobs, and those that they make ready, one at a time, and return them.

    With `fast_forward`, delays, backoffs, deferrals and sleeps are skipped, and a `receive` with a
    timeout and no message times out. Give it seconds to skip that much time, and no more.

    With `raise_errors`, the first error that this call would not retry is raised, once it is
    recorded. With `resume_every_step`, a flow starts again from its top after each step, as it
    would after a crash there.

    Paused jobs do not run. Timeouts, limits, `app.gate` checks, cron and start-up hooks apply only
    in a real worker.
    """
    drain = _Drain(app, fast_forward, raise_errors, resume_every_step)
    # Given a factory, the runner does not replace the thread's own event loop.
    runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
    with closing(drain), closing(runner) as loop, running_jobs():
        while work := drain.next():
            if _on_a_loop() and drain.put_back_if_async(work):
                raise SoonerError("run_jobs cannot run async code here: await arun_jobs(app)")
            if isinstance(work, Notice):
                with drain.calling_hook(work) as hook:
                    if inspect.iscoroutine(call := hook()):
                        loop.run(call)
            elif work.task.is_async:
                drain.settle(work, loop.run(work.arun(), context=copy_context()))
            else:
                drain.settle(work, copy_context().run(work.run))
        return drain.jobs()


async def arun_jobs(
    app: App,
    *,
    fast_forward: bool | checks.Seconds = False,
    raise_errors: bool = False,
    resume_every_step: bool = False,
) -> list[Job[Any]]:
    """As `run_jobs`, with async tasks on the caller's loop and sync ones on a thread."""
    loop = asyncio.get_running_loop()
    drain = _Drain(app, fast_forward, raise_errors, resume_every_step)
    with closing(drain), running_jobs():
        while work := drain.next():
            if isinstance(work, Notice):
                with drain.calling_hook(work) as hook:
                    if inspect.isawaitable(call := await asyncio.to_thread(hook)):
                        await call
                continue
            run = work.arun() if work.task.is_async else asyncio.to_thread(work.run, loop)
            # An attempt never raises, so awaiting it directly would swallow our own cancellation.
            async with asyncio.TaskGroup() as group:
                outcome = group.create_task(run)
            drain.settle(work, outcome.result())
        return drain.jobs()


def _on_a_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


class _Attempt(Attempt):
    """Keeps the live exception, of which an outcome has only the text."""

    error: BaseException | None = None

    def failed(self, error: BaseException) -> Outcome:
        self.error = error
        return super().failed(error)


_Work = _Attempt | BatchAttempt


class _Drain:
    """One call of `run_jobs`: it claims each job in turn, and stores how that ended."""

    def __init__(self, app: App, skip: bool | checks.Seconds, raises: bool, resumes: bool) -> None:
        self._app = app
        self._fast_forward = bool(skip)
        self._to_skip = math.inf if skip is True else checks.seconds(skip or 0, "fast_forward")
        self._raise_errors = raises
        self._resume_every_step = resumes
        self._attempts: Counter[str] = Counter()  # Runs of each job and of its ancestors.
        self._ids: dict[str, None] = {}  # The jobs that have run, in order.
        self._error: BaseException | None = None  # It is raised once the failure hooks have run.
        self._hooks = app.backend.hooks.on_failure
        self._notices: list[Notice] = []
        if self._hooks:
            app.store.notices.listen()
        self._dispatcher = self._new_dispatcher()
        app.backend.hooks.on_enqueue.append(self._pass_count_on)

    def _new_dispatcher(self) -> Dispatcher:
        self._tasks = tuple(self._app.tasks)
        code = secrets.token_hex(5)  # Pose as a new code version, as a test may change its tasks.
        spec = WorkerSpec("test", tasks=self._tasks, slots=1, policy="fifo", code=code)
        batches = {
            task: replace(rule, max_wait=0) for task, rule in self._app.task_batches().items()
        }
        # The newest worker says which schedules the code declares, though this one ticks none.
        spec = replace(spec, batches=batches, schedules=tuple(sorted(declared(self._app))))
        return Dispatcher(self._app.store, spec, Settings("fifo"), lease=_LEASE)

    def _pass_count_on(self, job: OutgoingJob) -> None:
        if parent := running.get(None):
            self._attempts[job.id] = self._attempts[parent.id] + 1

    def next(self) -> _Work | Notice | None:
        """Return a failure to pass to an `on_failure` hook, else a job to run, else None."""
        while True:
            if tuple(self._app.tasks) != self._tasks:  # Django adds a task at its first enqueue.
                self._dispatcher.close()
                self._dispatcher = self._new_dispatcher()
            self._dispatcher.refresh()
            if self._hooks and not self._notices:
                room = dict.fromkeys(self._hooks, 1)
                self._notices = self._app.store.notices.claim(room, (), _LEASE, patience=0.0)
            if self._notices:
                return self._notices.pop(0)
            if self._error is not None:
                raise self._error
            if batches := self._dispatcher.claim(Capacity(slots=1)):
                break
            maintenance = self._app.store.maintenance
            if not self._to_skip or (skipped := maintenance.fast_forward(self._to_skip)) is None:
                return None
            self._to_skip -= skipped
        [batch] = batches
        [claim] = batch.claims
        make = BatchAttempt if claim.batch else _Attempt
        attempt = make(self._app.tasks[batch.kind.task], batch.kind, claim, None, batch.offset)
        attempt.job.host.resume_every_step = self._resume_every_step
        attempt.job.host.fast_forward = self._fast_forward
        if self._attempts[claim.id] >= MAX_ATTEMPTS:
            raise SoonerError(
                f"job {claim.id} ({batch.kind.task}) and the jobs that led to it have run"
                f" {MAX_ATTEMPTS} times: if that is meant to go on, give fast_forward= in seconds"
            )
        return attempt

    def put_back_if_async(self, work: _Work | Notice) -> bool:
        if isinstance(work, Notice):
            if is_async := inspect.iscoroutinefunction(self._hooks[work.hook]):
                self._app.store.notices.postpone({work: 0.0})
        elif is_async := work.task.is_async:
            self.settle(work, unstarted(*work.claim.key))
        return is_async

    @contextmanager
    def calling_hook(self, notice: Notice) -> Iterator[Callable[[], object]]:
        """Yield a call of the `on_failure` hook. If the hook raises, a test does not retry it."""
        try:
            yield partial(self._hooks[notice.hook], failure_notifier.failed_job(notice))
        except Exception:
            if self._raise_errors:
                raise
            failure_notifier.log_error(notice)
        finally:
            self._app.store.notices.delete([notice])

    def settle(self, work: _Work, outcome: Outcome) -> None:
        self._dispatcher.report([outcome])
        accepted = self._dispatcher.settle().accepted.values()
        # The store has decided whether each job runs again.
        stored = {each.seq: each for group in accepted for each in group}
        for attempt in work.items if isinstance(work, BatchAttempt) else [work]:
            self._note(attempt, stored.get(attempt.claim.seq, outcome))

    def _note(self, attempt: _Attempt | Item, outcome: Outcome) -> None:
        if outcome.ending != "unstarted":
            self._ids[attempt.claim.id] = None
        self._attempts[attempt.claim.id] += outcome.ending != "yielded"
        if (error := Failure.from_json(outcome.error)) and error.type == "KeyboardInterrupt":
            raise KeyboardInterrupt
        if not self._raise_errors or outcome.ending != "failed":
            return
        raised = attempt.error and unwrapped(attempt.error)
        asked = isinstance(raised, ControlFlow)
        skips = self._fast_forward and (outcome.retry_in or 0.0) <= self._to_skip
        if outcome.retry_in is not None and (skips or asked):
            return
        self._error = raised and cause_of(raised)
        # If Sooner itself failed a flow, the exception only unwound it, so use the stored error.
        if error and attempt.job.host.flow and not isinstance(raised, Exception):
            self._error = JobFailed(f"job {attempt.claim.id} failed: {error}", error.type)

    def jobs(self) -> list[Job[Any]]:
        records = {record.id: record for record in self._app.store.jobs.get_many(self._ids)}
        return [Job.of(self._app.backend, records[id_]) for id_ in self._ids if id_ in records]

    def close(self) -> None:
        self._app.backend.hooks.on_enqueue.remove(self._pass_count_on)
        self._dispatcher.close()
