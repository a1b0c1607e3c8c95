"""A job's stored steps, as one run of it reads them and adds to them."""

import inspect
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial, reduce
from typing import Any, TypeVar

import msgspec

from sooner.backoff import doubled
from sooner.client.codec import Unfit, ValueCodec
from sooner.client.producer import InsertBatch, Producer
from sooner.client.step_finder import StepFinder
from sooner.client.step_keys import CallOrder
from sooner.client.values import encode
from sooner.errors import StoreUnavailable
from sooner.store import joins, steps
from sooner.store.records import Claim, Failure
from sooner.store.steps import StepRecord

T = TypeVar("T")

_PLAIN = ValueCodec()


class OverLimit(Exception):
    """The job has stored all that one job may."""


class Journal:
    """Its calls block, and wait out an outage: the work that they store has been done."""

    def __init__(self, producer: Producer, claim: Claim) -> None:
        self._producer = producer
        self._store = producer.backend.store.steps
        self._claim = claim
        stored = retrying(partial(self._store.load, claim))
        self.records = {record.key: record for record in stored}
        self.order = CallOrder(stored)
        lost = {r.key for r in stored if r.error and decode_exception(r.error) is None}
        self._diverged = bool(lost) or any(record.diverged for record in stored)
        # A call that was tried until it worked is left out, so that it finds the try that did.
        findable = (r for r in stored if r.key not in lost or r.attempt is not None)
        self.finder = StepFinder(findable if self._diverged else ())
        self.resumed = bool(stored)
        self._bytes = sum(map(_size, stored))
        self._lock = threading.Lock()
        self._unsaved: dict[str, StepRecord] = {}
        self.advanced = False  # this run has finished something new

    def check_step_limit(self, name: str) -> None:
        if len(self.records) >= steps.MAX_STEPS:
            raise OverLimit(
                f"{name} cannot start, as a job may have at most {steps.MAX_STEPS:,} steps and"
                " waits: make each step do more, or enqueue the rest as another job"
            )

    def save_later(self, record: StepRecord) -> None:
        """Store a record, such as of an exception, with the next write, if the run makes one."""
        self._add(record)
        with self._lock:
            self._unsaved[record.key] = record

    def save(self, record: StepRecord, jobs: InsertBatch | None = None) -> None:
        """Store a finished step together with the jobs that it enqueued."""
        self._add(record)
        records = [*self._take_unsaved(), record]
        if jobs and jobs.jobs:
            retrying(partial(self._save_with, records, jobs))
        else:
            retrying(partial(self._store.save, self._claim, records, first=not self.advanced))
        self.advanced = True

    def poll(self, wait: StepRecord) -> StepRecord:
        wait = retrying(partial(self._store.poll, self._claim, [*self._take_unsaved(), wait]))
        self._add(wait)
        self.advanced |= wait.succeeded
        return wait

    def check_not_undone(self) -> None:
        """A restore can take checkpoints back from under a run, which then has to replay."""
        stored = {r.key for r in retrying(partial(self._store.load, self._claim)) if r.succeeded}
        if any(r.succeeded and r.key not in stored for r in list(self.records.values())):
            raise steps.ClaimLost

    def flush(self) -> None:
        if records := self._take_unsaved():
            retrying(partial(self._store.save, self._claim, records, first=True))

    def _save_with(self, records: list[StepRecord], batch: InsertBatch) -> None:
        self._producer.store(
            batch,
            only_if=partial(self._store.save_before_jobs, self._claim, records),
            then=partial(joins.adopt, self._claim.seq),
        )

    def _take_unsaved(self) -> list[StepRecord]:
        with self._lock:
            unsaved, self._unsaved = self._unsaved, {}
        return list(unsaved.values())

    def _add(self, record: StepRecord) -> None:
        record.diverged = self._diverged
        with self._lock:
            self._bytes += _size(record) - _size(self.records.get(record.key))
            self.records[record.key] = record
        if self._bytes > steps.MAX_BYTES:
            raise OverLimit(
                f"{record.name} would take the job's stored steps past their limit of"
                f" {steps.MAX_BYTES >> 20} MB: return a reference to the data instead"
            )


def retrying(call: Callable[[], T]) -> T:
    """Repeat a call until the store answers. A worker whose lease runs out stops its jobs."""
    failures = 0
    while True:
        with suppress(StoreUnavailable):
            return call()
        time.sleep(doubled(0.02, failures, 1.0))
        failures += 1


def encode_exception(error: Exception) -> str:
    """Keep its class, and whatever of its arguments and attributes is plain data."""
    kind = type(error)
    args = list(error.args) if _is_plain(error.args) else [Failure.of(error).message]
    # Slots, and such as an OSError's `filename`, are not in `vars`.
    slots = [name for name, _ in inspect.getmembers_static(kind, inspect.ismemberdescriptor)]
    held = {name: value for name in slots if (value := getattr(error, name, None)) is not None}
    state = {name: value for name, value in (held | vars(error)).items() if _is_plain(value)}
    parts = _PLAIN.encode([args, state]).decode()
    return encode({"module": kind.__module__, "type": kind.__qualname__, "parts": parts}).decode()


def decode_exception(text: str) -> Exception | None:
    """Return None if its class is gone. Nothing is imported, and no `__init__` is run."""
    stored = msgspec.json.decode(text)
    args, state = _PLAIN.decode(stored["parts"].encode())
    with suppress(KeyError, AttributeError, TypeError):
        kind: Any = reduce(getattr, stored["type"].split("."), sys.modules[stored["module"]])
        if issubclass(kind, Exception):
            error: Exception = kind.__new__(kind, *args)
            error.args = tuple(args)
            for name, value in state.items():
                with suppress(AttributeError):  # it is read-only
                    object.__setattr__(error, name, value)
            return error
    return None


def _is_plain(value: object) -> bool:
    with suppress(Unfit):
        return len(_PLAIN.encode(value)) < 50_000
    return False


def _size(record: StepRecord | None) -> int:
    text = (record and (record.result or record.error)) or ""
    return len(text) if text.isascii() else len(text.encode())
