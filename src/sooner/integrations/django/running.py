"""One attempt at a Django task: its context, its signals and its database connections."""

from __future__ import annotations

import os
import socket
import time
from functools import cache
from typing import Any

from asgiref.sync import SyncToAsync, ThreadSensitiveContext, sync_to_async
from django import db
from django.dispatch import Signal
from django.tasks import Task, TaskContext, TaskResultStatus
from django.tasks.backends.base import BaseTaskBackend
from django.tasks.signals import log_task_finished, log_task_started, task_finished, task_started

from sooner.client.context import current_job
from sooner.client.control_flow import Defer, GiveUp, failure_of
from sooner.client.retries import decide
from sooner.codec.values import encode
from sooner.core.options import TaskConfig
from sooner.errors import StoreUnavailable
from sooner.integrations.django import results
from sooner.integrations.django.results import Call

STORE_AWAY_SECONDS = 1.0


class InvalidResult(GiveUp, TypeError):
    """A task returned what cannot be stored. Running it again would only repeat its effects."""


class DjangoAttempt:
    def __init__(
        self, backend: BaseTaskBackend, declared: Task[..., Any], config: TaskConfig, call: Call
    ) -> None:
        self._sender = type(backend)
        self._declared = declared
        self._config = config
        self._job = job = current_job()
        task = results.as_enqueued(declared, backend.alias, call, job.priority)
        self._result = results.new_result(task, job.id, call, job.enqueued_at)
        self._kwargs = call.get("kwargs", {})
        self._args = call.get("args", [])

    def inline(self) -> Any:
        """Run on the caller's thread and connections, which a test's transaction needs."""
        self._start()
        try:
            value = self._storable(self._declared.call(*self._args, **self._kwargs))
        except BaseException as error:
            self._fail(error)
            raise
        return self._succeed(value)

    def on_thread(self) -> Any:
        """Run a sync task. Django's connections are recycled as they are around a web request."""
        db.close_old_connections()
        try:
            return self.inline()
        finally:
            db.reset_queries()
            db.close_old_connections()

    async def on_loop(self) -> Any:
        """Run an async task. Like an ASGI request, it gets its own thread if it uses the ORM."""
        async with ThreadSensitiveContext() as context:
            try:
                if self._job.attempt == 1 and _only_logs(task_started, log_task_started):
                    self._start()
                else:
                    await sync_to_async(self._start)()
                try:
                    value = self._storable(await self._declared.func(*self._args, **self._kwargs))
                except BaseException as error:
                    await sync_to_async(self._fail)(error)
                    raise
                if _only_logs(task_finished, log_task_finished):
                    return self._succeed(value)
                return await sync_to_async(self._succeed)(value)
            finally:
                if context in SyncToAsync.context_to_thread_executor:
                    await sync_to_async(db.connections.close_all)()

    def _start(self) -> None:
        job, now = self._job, results.moment(time.time())
        if job.attempt > 1:
            self._load_earlier_attempts()
        result = self._result
        results.update(
            result,
            status=TaskResultStatus.RUNNING,
            started_at=result.started_at or now,
            last_attempted_at=now,
            worker_ids=[*result.worker_ids[: job.attempt - 1], _worker_name()],
        )
        if self._declared.takes_context:
            self._args = [TaskContext(task_result=result), *self._args]
        task_started.send_robust(self._sender, task_result=result)

    def _load_earlier_attempts(self) -> None:
        """Read the errors and workers of earlier attempts. If the store is down, defer the job."""
        try:
            store, alias = self._job.backend.store, self._result.backend
            record = store.jobs.get(self._job.id)
            self._result = results.stored_result(store, record, self._declared, alias)
        except StoreUnavailable:
            raise Defer(STORE_AWAY_SECONDS) from None

    def _storable(self, value: object) -> Any:
        if value is None:
            return None
        try:
            value = results.as_json(value)
            size = len(encode(value))
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidResult(f"its result cannot be stored as JSON: {error}") from None
        if size > (most := self._job.backend.max_payload):
            raise InvalidResult(f"its result takes {size:,} bytes, and MAX_PAYLOAD is {most:,}")
        return value

    def _succeed(self, value: Any) -> Any:
        results.update(self._result, _return_value=value)
        self._finish(TaskResultStatus.SUCCESSFUL)
        return value

    def _fail(self, error: BaseException) -> None:
        """Signal a failure. Call this while handling `error`: receivers read `sys.exc_info()`."""
        host = self._job.host
        ending, retry_in = decide(host.verdict(error), self._config, host.claim.failures)
        if ending == "failed":
            self._result.errors.append(results.task_error(failure_of(error)))
        self._finish(TaskResultStatus.FAILED if retry_in is None else TaskResultStatus.READY)

    def _finish(self, status: TaskResultStatus) -> None:
        ended = None if status == TaskResultStatus.READY else time.time()
        results.update(self._result, status=status, finished_at=results.moment(ended))
        # A receiver's error must not turn work that is done into a failure, and so repeat it.
        task_finished.send_robust(self._sender, task_result=self._result)


def _only_logs(signal: Signal, djangos_own: object) -> bool:
    """Whether Django's own logger is the signal's only receiver. Others may block the loop."""
    return all(key[0] == id(djangos_own) for key, *_ in signal.receivers)


@cache
def _worker_name() -> str:
    return f"{socket.gethostname()}:{os.getppid()}"  # A worker is named for its supervisor.
