"""One attempt at a job: the claim that begins it, and the outcome that ends it."""

import reprlib
import traceback
from typing import Literal, Self

import msgspec
from msgspec import Struct

Ending = Literal[
    "succeeded",
    "failed",  # the task raised
    "timeout",
    "crashed",  # the job had a process to itself, and that process died
    "lost",  # its worker died or its lease ran out, for all we know through no fault of the job
    "deferred",
    "cancelled",
    "interrupted",  # stopped by its worker, to run elsewhere
    "suspended",  # it reached a sleep, a receive or a join
    "yielded",  # it left a stopping worker between two steps
    "unstarted",  # claimed and handed back; not an attempt. With an error, it was refused
]

Key = tuple[int, int]  # a job's seq and a token: one claim on one job

MAX_ERROR_TEXT = 20_000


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
        except Exception:  # formatting runs the user's code, such as a `__getattr__`
            message, lines = reprlib.repr(error.args), traceback.format_tb(error.__traceback__)
        module, name = type(error).__module__, type(error).__qualname__
        return cls(
            name if module == "builtins" else f"{module}.{name}",
            _storable(message),
            _storable("".join(lines)),
        )

    @classmethod
    def from_json(cls, text: str | None) -> Self | None:
        return None if text is None else msgspec.json.decode(text, type=cls)

    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()

    def brief(self) -> str:
        """As JSON, cut to a size that can be copied to thousands of jobs."""
        return Failure(self.type, self.message[:500], self.traceback[-1000:]).to_json()

    def __str__(self) -> str:
        return f"{self.type}: {self.message}" if self.message else self.type


def _storable(text: str) -> str:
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
    linked: int  # 1 if its end may let other jobs start
    payload: str
    meta: str | None = None
    flow: int = 0  # 1 if it has a journal, and 2 if it has also been cancelled

    @property
    def is_flow(self) -> bool:
        return self.flow > 0

    @property
    def cleans_up(self) -> bool:
        """Whether it is a cancelled flow, which runs only for its clean-up steps."""
        return self.flow == 2


class Outcome(Struct, array_like=True, gc=False):
    """How an attempt ended. The job runs again in `retry_in` seconds, or never if that is None."""

    seq: int
    token: int
    ending: Ending
    started_at: float = 0.0
    finished_at: float = 0.0
    result: str | None = None
    error: str | None = None
    retry_in: float | None = None
    predicted: float | None = None
    cpu: float | None = None  # seconds; not measured for a tiny job
    hogged: float | None = None  # seconds for which it held a shared process's GIL or event loop
    paused: float | None = None  # seconds, between its start and its end, in which it lent its slot


Stored = dict[Key, Outcome]  # by claim: its outcome as the store recorded it


def unstarted(seq: int, token: int) -> Outcome:
    return Outcome(seq, token, "unstarted", retry_in=0.0)
