"""Storing a job if and only if the Django transaction that enqueued it commits.

A store in Django's own PostgreSQL database takes the job inside the transaction. Any other store
takes it just before the commit, through an `Outbox`, and runs it once the commit is confirmed.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from django.db import connections, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.tasks import TaskResult
from django.tasks.exceptions import InvalidTaskBackend
from django.tasks.signals import task_enqueued

from sooner.client.producer import InsertBatch, Producer
from sooner.integrations.django.bridge import Bridge
from sooner.integrations.django.config import under_test
from sooner.store.transactions.outbox import Outbox

_ABORTED = 3  # libpq's state for a transaction in which a statement has failed


class PendingJob:
    """One enqueue. It is also the `on_commit` hook that sends `task_enqueued`.

    A TestCase never commits, so there the hook stores the job too, if the test runs it.
    """

    def __init__(
        self, sender: type, bridge: Bridge, batch: InsertBatch, result: TaskResult[..., Any]
    ) -> None:
        self.bridge = bridge
        self.producer = bridge.app.producer
        self.result = result
        self.stored = False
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
            if getattr(commit := connection.commit, "func", None) is not _commit_with_jobs:
                vars(connection)["commit"] = partial(_commit_with_jobs, connection, commit)
        if connection.in_atomic_block:
            hooks: list[Any] = connection.run_on_commit
            hooks.append((_SavepointsSoFar(connection), self, False))
        else:  # with autocommit off, Django has no commit hook, so announce the job now
            self()

    def __call__(self) -> None:
        self.send()
        if not self._announced:
            self._announced = True
            task_enqueued.send(self._sender, task_result=self.result)

    def batch(self) -> InsertBatch:
        if run_after := self.result.task.run_after:
            self._batch.jobs[0].delay = max(0.0, run_after.timestamp() - time.time())
        return self._batch

    def send(self) -> None:
        if not self.stored:
            self.producer.send(self.batch())
            self.stored = True

    def _store_within(self, connection: BaseDatabaseWrapper) -> None:
        connection.validate_no_broken_transaction()
        connection.ensure_connection()
        self._batch.connection = connection.connection
        # A failed statement aborts the transaction. Django must know, or it would report a commit.
        with transaction.mark_for_rollback_on_error(connection.alias):
            self.send()


def awaiting_commit(bridge: Bridge) -> list[PendingJob]:
    """Return the enqueues of this thread's open transaction that no rollback has dropped."""
    hooks = (hook for _, hook, *_ in connections[bridge.config.database].run_on_commit)
    return [hook for hook in hooks if isinstance(hook, PendingJob) and hook.bridge is bridge]


class _SavepointsSoFar:
    """The set of all savepoints made so far. Django drops our hook on a rollback to any of them.

    The set that `on_commit` would use has only those of `atomic()`, and not those made by hand.
    """

    def __init__(self, connection: BaseDatabaseWrapper) -> None:
        self._last = connection.savepoint_state

    def __contains__(self, sid: str) -> bool:
        number = sid.rpartition("_x")[2]  # Django names them s<thread>_x<counter>
        return number.isdecimal() and int(number) <= self._last


def _commit_with_jobs(connection: BaseDatabaseWrapper, commit: Callable[[], None]) -> None:
    """Commit, and store the transaction's jobs first. Django has no hook for before a commit."""
    hooks = (hook for _, hook, *_ in connection.run_on_commit)
    jobs = [hook for hook in hooks if isinstance(hook, PendingJob) and not hook.stored]
    if connection.vendor == "postgresql" and jobs and _is_aborted(connection):
        for job in jobs:  # drop them, and keep their hooks from storing them
            job.stored = True
        jobs = []
    # Inside a flow's step or `app.batch()`, `send` below passes jobs to that block to store later.
    ours = [job for job in jobs if not ((block := job.producer.block.get()) and block.open)]
    if enqueues := [partial(_store, producer, ours) for producer in {job.producer for job in ours}]:
        Outbox().commit(enqueues, commit, connection.rollback)
    else:
        commit()
    for job in ours:
        job.stored = True
    for job in jobs:  # send the rest here, as Django skips later `on_commit` hooks if one raises
        job.send()


def _is_aborted(connection: BaseDatabaseWrapper) -> bool:
    """Say if a statement has failed. PostgreSQL then turns COMMIT into a rollback, silently."""
    return bool(connection.connection.info.transaction_status == _ABORTED)


def _store(producer: Producer, jobs: list[PendingJob], outbox: Outbox) -> None:
    batches = [job.batch() for job in jobs if job.producer is producer]
    producer.store(InsertBatch.joined(batches), outbox=outbox)


def _refuse_unseen_commit(connection: BaseDatabaseWrapper) -> None:
    """With autocommit off, a commit may bypass Django, and the job would never be stored."""
    if not (connection.in_atomic_block and connection.commit_on_exit) and not under_test():
        raise InvalidTaskBackend(
            f"database {connection.alias!r} has autocommit off, so Django cannot tell Sooner of a"
            " commit: turn it on, or keep the store in that database, on PostgreSQL"
        )


def _in_transaction(connection: BaseDatabaseWrapper) -> bool:
    """Say whether a transaction is open, without connecting as `get_autocommit` would."""
    opened = connection.connection is not None
    autocommit = connection.autocommit if opened else connection.settings_dict["AUTOCOMMIT"]
    return connection.in_atomic_block or not autocommit
