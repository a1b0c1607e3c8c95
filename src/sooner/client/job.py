"""A caller's handle on one job."""

from collections.abc import AsyncGenerator, Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from time import monotonic
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, cast

from msgspec import Raw
from msgspec.structs import replace

from sooner.client.backend import Backend
from sooner.codec import type_tags
from sooner.codec.codecs import MESSAGES, decode_untyped, unwrap
from sooner.codec.secrets import masked
from sooner.codec.values import Handle
from sooner.core import checks
from sooner.core.attempts import Failure
from sooner.core.records import FINAL_STATES, JobRecord, Progress, Selection, State
from sooner.errors import InvalidInput, JobCancelled, JobError, JobExpired, JobFailed, JobNotFound
from sooner.support.threads import in_thread, threaded, within

if TYPE_CHECKING:
    from sooner.client.stream import EventReader
    from sooner.insight.forecast.forecasts import Forecast
    from sooner.store.queries.flows import Event, Step
    from sooner.waits import Explanation

R_co = TypeVar("R_co", covariant=True)

READ_SECONDS = 0.5  # a read of the store may run this long past a timeout, even one of 0

running: ContextVar[Any] = ContextVar("sooner.current_job")  # what `current_job()` returns


class Job(Handle, Generic[R_co]):
    """One call of a task. Its attributes do no I/O: they are as of the last read of the store."""

    attempts = 0
    error: Failure | None = None  # why the job, or its latest attempt, did not succeed
    progress: Progress | None = None  # what the job last reported
    existed = False  # the enqueue found its `id` taken by this job, and added nothing
    _record: JobRecord | None = None

    def __init__(
        self,
        backend: Backend,
        id: str,
        task: str,
        state: State,
        tenant: str = "",
        repeatable: bool = False,
    ) -> None:
        self._backend = backend
        self.id = id
        self.task = task
        self.state = state
        self.tenant = tenant or None
        # Whether a replayed flow would get this same job again. `sooner.join` requires that.
        self.repeatable = repeatable

    @classmethod
    def of(cls, backend: Backend, record: JobRecord) -> Self:
        return cls(backend, record.id, record.task, record.state, repeatable=True)._update(record)

    @classmethod
    def from_reference(cls, reference: str) -> Self:
        id_, task = reference.split("\n")
        return cls(_backend_of_handles(), id_, task, "ready", repeatable=True)

    @property
    def reference(self) -> str:
        """The text that stands for this handle in the stored result of a step."""
        return f"{self.id}\n{self.task}"

    def to_reference(self) -> str:
        """Return the text to store in a step's result, by which a resumed flow finds this job."""
        _backend_of_handles()
        self.repeatable = True
        return self.reference

    def refresh(self) -> Self:
        return self._update(self._read())

    def result(self, timeout: checks.Seconds | None = None) -> R_co:
        """Wait for the job to end, and return what its task returned.

        Raises JobFailed, JobCancelled or JobExpired if it ended so, and TimeoutError if it has
        not ended in time. The timeout holds even if the store does not answer.
        """
        seconds = self._checked_timeout(timeout)
        with self._deadline(seconds) as left:
            if not self._has_succeeded():
                self._update(within(left(READ_SECONDS), self._read))
            if self.state not in FINAL_STATES and seconds != 0:
                with self._backend.watcher.watch(self.id) as end:
                    try:
                        self._update(end.result(left(0)))
                    except TimeoutError:
                        self._update(within(READ_SECONDS, self._read))
        return self.outcome(seconds)

    async def aresult(self, timeout: checks.Seconds | None = None) -> R_co:
        from asyncio import wait_for, wrap_future

        seconds = self._checked_timeout(timeout)
        with self._deadline(seconds) as left:
            if not self._has_succeeded():
                self._update(await wait_for(in_thread(self._read), left(READ_SECONDS)))
            if self.state not in FINAL_STATES and seconds != 0:
                with self._backend.watcher.watch(self.id) as end:
                    try:
                        self._update(await wait_for(wrap_future(end), left(0)))
                    except TimeoutError:
                        self._update(await wait_for(in_thread(self._read), READ_SECONDS))
        return self.outcome(seconds)

    def cancel(self) -> bool:
        """Cancel the job, and return False if it had ended already.

        A running job ends as `cancelled` once it has stopped, and a flow once it has cleaned up.
        """
        cancelled = self._backend.store.control.cancel(Selection(ids=(self.id,)))
        with suppress(JobNotFound):
            self.refresh()
        return bool(cancelled)

    def retry(self, *, restart: bool = False) -> bool:
        """Run a failed, expired or cancelled job again.

        A flow goes on from its stored steps, unless `restart` makes it forget them. Return False if
        the job is in another state, or depends on a job that is in one of these three.
        """
        revived = self._backend.store.control.retry(Selection(ids=(self.id,)), restart=restart)
        self.refresh()
        return bool(revived)

    def send(self, name: str, value: object = None) -> None:
        """Store a message for the job's `receive(name)`. Raises JobError if the job has ended."""
        checks.name(name, "a message's name")
        text = MESSAGES.encode(value, f"the message {name!r}", self._backend.max_payload)
        self._backend.store.journals.send(self.id, name, text.decode())

    def reschedule(self, at: checks.When = 0) -> bool:
        """Make a waiting job due at another time: an aware datetime, or seconds from now.

        This also ends a deferral or a backoff. Return False if the job is running, has ended, or
        is in a wait of its own, such as `sooner.sleep`.
        """
        due = checks.due(checks.when(at, "reschedule"))
        moved = self._backend.store.control.reschedule(self.id, due)
        self.refresh()
        return bool(moved)

    def steps(self) -> "list[Step]":
        """List a flow's steps and waits in the order they began, and then its unread messages."""
        from sooner.store.queries import flows

        with handles_of(self._backend), self._backend.store.db.session() as session:
            steps = flows.steps(session, self.id, decode_untyped)
            rows = flows.children(session, self.id)
        children: list[Job[Any]] = [Job(self._backend, *row) for row in rows]
        handles = {child.reference: child for child in children}
        for step in steps if handles else ():
            step.value = _with_handles(step.value, handles) if step.kind == "step" else step.value
        return steps

    def stream(
        self, after: int = 0, *, timeout: checks.Seconds | None = None
    ) -> "Generator[Event, None, None]":
        """Yield the job's emitted events that are numbered above `after`, until the job ends.

        Raises TimeoutError if it has not ended in time, once the events so far have been yielded.
        """
        return self._reader(after, timeout).events()

    def astream(
        self, after: int = 0, *, timeout: checks.Seconds | None = None
    ) -> "AsyncGenerator[Event, None]":
        return self._reader(after, timeout).aevents()

    def why(self) -> "Explanation":
        """Explain why the job is waiting, or where its time went. Print it, or read its fields."""
        from sooner.waits import why  # here, because it is slow to import

        return why(self._backend.store, self.id)

    def forecast(self) -> "Forecast":
        """Say when the job should start and end, in seconds from now, where that can be known."""
        from sooner.insight.forecast.forecasts import forecast

        return forecast(self._backend.store, self.id)

    arefresh = threaded(refresh)
    acancel = threaded(cancel)
    aretry = threaded(retry)
    asend = threaded(send)
    areschedule = threaded(reschedule)
    asteps = threaded(steps)
    awhy = threaded(why)
    aforecast = threaded(forecast)

    def _reader(self, after: int, timeout: checks.Seconds | None) -> "EventReader":
        from sooner.client.stream import EventReader

        after, seconds = checks.whole(after, "after", 0), self._checked_timeout(timeout)
        return EventReader(self._backend.watcher, self.id, after, decode_untyped, seconds)

    def _read(self) -> JobRecord:
        return self._backend.store.jobs.get(self.id)

    def _update(self, record: JobRecord) -> Self:
        self._record, self.state, self.tenant = record, record.state, record.tenant or None
        self.attempts, self.error, self.progress = record.attempt, record.error, record.progress
        return self

    def _checked_timeout(self, timeout: checks.Seconds | None) -> float | None:
        if timeout is not None:
            return checks.seconds(timeout, "timeout")
        if self.state not in FINAL_STATES and running.get(None) is not None:
            raise InvalidInput(
                "a task cannot wait for a job without a timeout, since such tasks could take"
                " every slot: use sooner.join, enqueue the rest of its work with after=,"
                " or give timeout="
            )
        return self._backend.patience

    def _has_succeeded(self) -> bool:
        """Say whether the last read found success, the only state that a retry cannot change."""
        return self._record is not None and self._record.state == "succeeded"

    def outcome(self, waited: float | None) -> R_co:
        """Return the result as last read, or raise why there is none."""
        assert self._record is not None
        job, error = f"job {self.id} ({self.task})", self.error or Failure("", "")
        match self.state:
            case "succeeded" if self.error:
                raise JobError(f"{job} succeeded, but {error.message}")
            case "succeeded":
                return cast(R_co, self._backend.decode_result(self.task, self._record.result))
            case "failed":
                remote = f"\n\n{error.traceback.rstrip()}" if error.traceback else ""
                raise JobFailed(f"{job} failed: {error}{remote}", error.type, error.traceback)
            case "cancelled":
                raise JobCancelled(f"{job} was cancelled: {error.message}")
            case "expired":
                raise JobExpired(f"{job} expired: {error.message}")
        hint = (
            "in a test, call run_jobs(app) first" if self._backend.patience else "see `sooner why`"
        )
        raise TimeoutError(f"{job} is still {self.state} after {waited:g} s: {hint}")

    @contextmanager
    def _deadline(self, seconds: float | None) -> Iterator[Callable[[float], float | None]]:
        """Yield a function that returns what is left of `seconds`, plus the margin it is given."""
        end = monotonic() + (seconds or 0)
        try:
            yield lambda margin: None if seconds is None else max(0.0, end - monotonic()) + margin
        except TimeoutError:
            cause = f"the store did not say in {seconds:g} s whether job {self.id} has ended"
            raise TimeoutError(cause) from None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Job) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"<Job {self.id} {self.task} {self.state}>"


def with_plain_result(record: JobRecord) -> JobRecord:
    """Return the record for display. Its result is bare JSON, or null if the job has an error."""
    lock = record.lock and masked(record.lock)
    arguments = Raw(masked(str(record.arguments, "utf-8")))
    result = Raw(b"null") if record.error else plain(record.result)
    return replace(record, lock=lock, arguments=arguments, result=result)


def plain(stored: bytes | Raw) -> Raw:
    """Return a stored value as bare JSON, without its secrets or the note of its Python types."""
    return Raw(masked(str(unwrap(stored)[0], "utf-8")))


def _with_handles(value: Any, handles: dict[str, Job[Any]]) -> Any:
    """In a step's result, replace each string that refers to a child job with that `Job`.

    A step annotated to return a `Job` stores only the string, with nothing to mark it as a job.
    """
    if type(value) in (list, tuple):
        return type(value)(_with_handles(each, handles) for each in value)
    if type(value) is dict:
        return {key: _with_handles(each, handles) for key, each in value.items()}
    return handles.get(value, value) if isinstance(value, str) else value


_handles: ContextVar[Backend | None] = ContextVar("sooner.handles", default=None)
type_tags.PARSERS["Job"] = Job.from_reference


@contextmanager
def handles_of(backend: Backend) -> Iterator[None]:
    """Allow `Job` objects to be encoded within the block, and bind decoded ones to `backend`."""
    before = _handles.set(backend)
    try:
        yield
    finally:
        _handles.reset(before)


def _backend_of_handles() -> Backend:
    if (backend := _handles.get()) is None:
        raise TypeError("only a step can return a Job: use its id")
    return backend
