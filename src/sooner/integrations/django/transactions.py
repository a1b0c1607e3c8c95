"""Storing a job if and only if the Django transaction that enqueued it commits.

A store in Django's own PostgreSQL database takes the job inside the transaction. Any other
takes it just after the commit. Django drops the remaining `on_commit` hooks once one raises, so
the hooks that store jobs go ahead of all others.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from django.db import connections, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.tasks import TaskResult
from django.tasks.exceptions import InvalidTaskBackend
from django.tasks.signals import task_enqueued

from sooner.client.producer import InsertBatch
from sooner.integrations.django.bridge import Bridge
from sooner.integrations.django.config import under_test
from sooner.integrations.django.inline import StoreOnCommit, following

log = logging.getLogger("sooner.django")


class PendingJob:
    """One enqueue. It is also the `on_commit` hook that sends `task_enqueued`."""

    def __init__(
        self, sender: type, bridge: Bridge, batch: InsertBatch, result: TaskResult[..., Any]
    ) -> None:
        self.bridge = bridge
        self.result = result
        self.stored = False
        self.error: Exception | None = None  # why it could not be stored after the commit
        self._sender = sender
        self._batch = batch
        self._announced = False

    def submit(self) -> None:
        connection = connections[self.bridge.config.database]
        if not _in_transaction(connection):
            self()
            return
        if self.bridge.joins:
            self._store_within(connection)
        else:
            _refuse_unseen_commit(connection)
            _store_on_commit(connection, self)
        if connection.in_atomic_block:
            hook = StoreOnCommit(self) if following(connection) else self
            _add_hook(connection, len(connection.run_on_commit), hook)
        else:  # with autocommit off, Django does not see the commit, so the signal cannot wait
            self()

    def __call__(self) -> None:
        if self.error:
            raise self.error
        if not self.stored:
            self.send()
            self.stored = True
        if not self._announced:
            self._announced = True
            task_enqueued.send(self._sender, task_result=self.result)

    def send(self) -> None:
        if run_after := self.result.task.run_after:
            self._batch.jobs[0].delay = max(0.0, run_after.timestamp() - time.time())
        self.bridge.app.producer.send(self._batch)

    def _store_within(self, connection: BaseDatabaseWrapper) -> None:
        connection.validate_no_broken_transaction()
        connection.ensure_connection()
        self._batch.connection = connection.connection
        # A failed statement aborts the transaction. Django must know, or it would report a commit.
        with transaction.mark_for_rollback_on_error(connection.alias):
            self.send()
        self.stored = True


def awaiting_commit(bridge: Bridge) -> list[PendingJob]:
    """Return the enqueues of this thread's open transaction that no rollback has dropped."""
    added = (hook for _, hook, *_ in connections[bridge.config.database].run_on_commit)
    hooks = (hook.call if isinstance(hook, StoreOnCommit) else hook for hook in added)
    return [hook for hook in hooks if isinstance(hook, PendingJob) and hook.bridge is bridge]


class _Outbox:
    """A transaction's jobs, and the hook that stores them with one commit for each store."""

    def __init__(self) -> None:
        self.jobs: list[PendingJob] = []  # newest first

    def __call__(self) -> None:
        for bridge in dict.fromkeys(job.bridge for job in self.jobs):
            jobs = [job for job in reversed(self.jobs) if job.bridge is bridge and not job.stored]
            failure = None
            try:
                with bridge.app.batch():
                    for job in jobs:
                        job.send()
            except Exception as error:
                # Raising here would cancel the application's hooks. The job's own hook raises it.
                failure = error
                named = ", ".join(f"{j.result.id} ({j.result.task.module_path})" for j in jobs[:20])
                log.error("cannot store %d committed job(s): %s: %s", len(jobs), named, error)
            for job in jobs:
                job.stored, job.error = failure is None, failure


@dataclass
class _AddToOutbox:
    """A hook of its own for each job, so that Django drops it with its savepoint."""

    outbox: _Outbox
    job: PendingJob

    def __call__(self) -> None:
        self.outbox.jobs.append(self.job)


class _SavepointsSoFar:
    """The savepoints made before now, a rollback to any of which undoes what is done now.

    Django's own set has only those of `atomic()`, and misses those made by hand.
    """

    def __init__(self, connection: BaseDatabaseWrapper) -> None:
        self._last = connection.savepoint_state

    def __contains__(self, sid: str) -> bool:
        number = sid.rpartition("_x")[2]  # Django names them s<thread>_x<counter>
        return number.isdecimal() and int(number) <= self._last


def _store_on_commit(connection: BaseDatabaseWrapper, job: PendingJob) -> None:
    # A TestCase never commits, and its captureOnCommitCallbacks() needs hooks to keep their places.
    if not connection.atomic_blocks or connection.atomic_blocks[0]._from_testcase:  # type: ignore[attr-defined]
        return
    if following(connection):  # which counts on the places too, and stores the job itself
        return
    first = connection.run_on_commit[0][1] if connection.run_on_commit else None
    if isinstance(first, _AddToOutbox):
        outbox = first.outbox
    else:  # a rollback that drops this hook drops every later job too
        _add_hook(connection, 0, outbox := _Outbox())
    _add_hook(connection, 0, _AddToOutbox(outbox, job))


def _add_hook(connection: BaseDatabaseWrapper, position: int, hook: Callable[[], None]) -> None:
    hooks: list[Any] = connection.run_on_commit
    hooks.insert(position, (_SavepointsSoFar(connection), hook, False))


def _refuse_unseen_commit(connection: BaseDatabaseWrapper) -> None:
    """With autocommit off, Django may never run the hook that would store the job."""
    if not (connection.in_atomic_block and connection.commit_on_exit) and not under_test():
        raise InvalidTaskBackend(
            f"database {connection.alias!r} has autocommit off, so Django cannot tell Sooner of a"
            " commit: turn it on, or keep the store in that database, on PostgreSQL"
        )


def _in_transaction(connection: BaseDatabaseWrapper) -> bool:
    """Unlike `get_autocommit`, this opens no connection."""
    if (follower := following(connection)) and follower.is_tests_own:
        return False
    opened = connection.connection is not None
    autocommit = connection.autocommit if opened else connection.settings_dict["AUTOCOMMIT"]
    return connection.in_atomic_block or not autocommit
