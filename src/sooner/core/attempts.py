"""One attempt at a job: the claim that begins it, and the outcome that ends it."""

import random
import reprlib
import traceback
from typing import Literal, NamedTuple, Self

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from sooner.codec.secrets import scrubbed
from sooner.core.kinds import Kind
from sooner.support.backoff import doubled

Ending = Literal[
    "succeeded",
    "failed",  # The task raised.
    "timeout",
    "crashed",  # The process that was running the job died.
    "lost",  # The job's worker died, or its lease ran out.
    "deferred",
    "cancelled",
    "interrupted",  # The job's worker stopped it, so that it can run elsewhere.
    "suspended",  # A flow reached a sleep, a receive or a join.
    "yielded",  # A flow left a stopping worker between two steps.
    "split",  # A call with several jobs failed, and it is not yet known which is to blame.
    "unstarted",  # The job was handed back unrun. An error says why the worker refused it.
]
StopReason = Literal["timeout", "cancelled"]

Key = tuple[int, int]  # A job's seq and a token, which together name one claim.

MAX_ERROR_TEXT = 20_000
MAX_CRASHES = 4
# A job fails once it has been lost with this many workers. It is seldom to blame, so the limit is
# generous: it is for a job that takes down a whole machine. MAX_CRASHES covers killing one process.
MAX_LOST = 10
SUSPECT_LOSSES = 2  # A job that has been lost this often may be what kills its workers.
# A suspect waits this long for the worker's other jobs to end, and then starts beside those that
# are left. One of them might never end, and no other job starts while the suspect waits.
DRAIN_SECONDS = 60.0

_jitter = random.Random()  # The global generator belongs to the user, who may have seeded it.


class Failure(Struct, frozen=True):
    """Why an attempt or a job did not succeed."""

    type: str
    message: str
    traceback: str = ""

    @classmethod
    def of(cls, error: BaseException) -> Self:
        try:
            report = traceback.TracebackException.from_exception(error)
            message, lines = str(report), list(report.format())
        except Exception:  # Formatting runs the user's code, such as a `__getattr__`.
            message, lines = reprlib.repr(error.args), traceback.format_tb(error.__traceback__)
        return cls(type_name(error), _storable(message), _storable("".join(lines)))

    @classmethod
    def from_json(cls, text: str | None) -> Self | None:
        return None if text is None else msgspec.json.decode(text, type=cls)

    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()

    def brief(self) -> str:
        """Return this failure as JSON, cut short enough to be copied to thousands of jobs."""
        return Failure(self.type, self.message[:500], self.traceback[-1000:]).to_json()

    def __str__(self) -> str:
        return f"{self.type}: {self.message}" if self.message else self.type


EXPIRED = Failure("Expired", "it did not start in time").to_json()


def type_name(error: BaseException) -> str:
    module, name = type(error).__module__, type(error).__qualname__
    return name if module == "builtins" else f"{module}.{name}"


def _storable(text: str) -> str:
    text = scrubbed(text)
    if len(text) > MAX_ERROR_TEXT:
        text = f"{text[: MAX_ERROR_TEXT // 2]}\n[...]\n{text[-MAX_ERROR_TEXT // 2 :]}"
    return text.encode(errors="backslashreplace").decode()


class Claim(Struct, array_like=True, gc=False):
    """A job that a worker holds, with the token that proves it."""

    ready_at: float
    seq: int
    token: int
    kind_id: int
    id: str
    attempt: int
    failures: int
    crashes: int
    losses: int
    enqueued_at: float
    size: float | None
    linked: int  # This is 1 if the job's end may let other jobs start.
    payload: str
    meta: str | None = None
    flow: int = 0  # This is 1 for a job with stored steps, and 2 if it has also been cancelled.
    batch: "Batch | None" = None  # If this is set, the claim stands for a call of a batched task.

    @property
    def key(self) -> Key:
        return self.seq, self.token

    @property
    def is_flow(self) -> bool:
        return self.flow > 0

    @property
    def cleans_up(self) -> bool:
        """Whether it is a cancelled flow, which runs only for its clean-up steps."""
        return self.flow == 2


class Split(NamedTuple):
    """How a job of a batched task is called next. The default is with any others."""

    group: int = 0  # After a failed call, only jobs of the same group share a call.
    probe: int = 0  # If this is n, one job of the group is called alone, and is the nth to be.


class Batch(Struct, array_like=True, gc=False):
    """The jobs that were claimed for one call of a batched task."""

    called: list[tuple[Kind, Claim]]
    waiting: list[tuple[Kind, Claim]]  # These only wait for the result of a probe.
    split: Split

    @property
    def claimed(self) -> list[tuple[Kind, Claim]]:
        return self.called + self.waiting


class RetryPolicy(Struct, frozen=True, array_like=True):
    """How many times a job or a step may be run again, and how long it waits each time."""

    retries: int
    backoff: float = 0.0
    max_backoff: float = 0.0
    delay: float | None = None  # An exact wait, which replaces the backoff.

    def retry_in(self, spent: int) -> float | None:
        """Return the wait before the next attempt, or None if all retries are already `spent`."""
        if spent >= self.retries:
            return None
        longest = doubled(self.backoff, spent, self.max_backoff)
        return _jitter.uniform(longest / 2, longest) if self.delay is None else self.delay


class Outcome(Struct, array_like=True, gc=False):
    """How an attempt ended. The job runs again in `retry_in` seconds, or never if that is None.

    An outcome with a `policy` only asks for a retry. The store grants or refuses that by the
    counts in the job's row, and returns the outcome with the `retry_in` that it stored.
    """

    seq: int
    token: int
    ending: Ending
    started_at: float = 0.0
    finished_at: float = 0.0
    result: str | None = None
    error: str | None = None
    retry_in: float | None = None
    policy: RetryPolicy | None = None
    predicted: float | None = None
    cpu: float | None = None  # Seconds of CPU time, which is not measured for a tiny job.
    hogged: float | None = None  # Seconds for which it kept a shared GIL or event loop to itself.
    paused: float | None = None  # Seconds of the run in which it had lent its slot.
    reported: float | None = None  # The run time that a consumer over HTTP measured for itself.
    split: Split | None = None  # For a batched job. None leaves it as it is.
    # The next two are for a batched call. Its jobs end as it did, unless they are in `jobs`.
    jobs: "list[Outcome] | None" = None
    for_all: bool = False  # The error is about the whole call, so no job is to blame for it.


Stored = dict[Key, Outcome]  # The outcomes that the store accepted, as it recorded them.


def apply_counts(outcome: Outcome, failures: int, crashes: int, losses: int) -> Outcome:
    """Grant or refuse the retry that an outcome asks for, given how its job has ended before."""
    counts = {"failed": failures, "timeout": failures, "crashed": crashes, "lost": losses}
    if outcome.policy is None or outcome.retry_in is None or outcome.ending not in counts:
        return outcome
    decided = replace(outcome, retry_in=outcome.policy.retry_in(counts[outcome.ending]))
    error = Failure.from_json(outcome.error)
    if error and outcome.ending == "lost" and decided.retry_in is None:
        message = f"{error.message}; that makes {losses + 1} attempts lost"
        decided.error = replace(error, message=message).to_json()
    return decided


def max_crowd(slots: int, losses: int) -> int:
    """Return how many jobs a worker may hold while one of them is a suspect with these `losses`.

    With 16 slots that is 4 jobs after two losses, and the suspect alone after three.
    """
    return max(1, slots >> 2 * (1 + losses - SUSPECT_LOSSES))


def unstarted(seq: int, token: int) -> Outcome:
    return Outcome(seq, token, "unstarted", retry_in=0.0)


def lost(key: Key, start: float, end: float, cause: str) -> Outcome:
    error = Failure("WorkerLost", cause).to_json()
    return Outcome(*key, "lost", start, end, None, error, 0.0, RetryPolicy(MAX_LOST - 1))


def crashed(key: Key, start: float, end: float, cause: str, *, alone: bool) -> Outcome:
    """Build a crash outcome. Retries are capped only if the job was `alone` in its process.

    A job that shared the process may not have caused the crash.
    """
    policy = RetryPolicy(MAX_CRASHES - 1) if alone else None
    error = Failure("Crashed", cause).to_json()
    return Outcome(*key, "crashed", start, end, None, error, 0.0, policy)
