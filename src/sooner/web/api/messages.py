"""What the HTTP API reads and writes. The docstrings and descriptions are its OpenAPI text."""

from datetime import datetime
from typing import Annotated, Any, Literal

from msgspec import Meta, Raw, Struct, field

from sooner.core.attempts import Key
from sooner.core.checks import MAX_NAME, MAX_SECONDS
from sooner.core.records import State

MAX_BATCH = 10_000
MAX_PULL = 1000
MAX_WAIT = 60
LEASE = 30.0

Name = Annotated[str, Meta(min_length=1, max_length=MAX_NAME)]
Tenant = Annotated[Name | int, Meta(description='Whose work it is. 17 and "17" are one tenant.')]
JobKey = Annotated[str, Meta(max_length=10_000)]  # longer than a name, as it may be a URL
Names = Annotated[list[Name], Meta(min_length=1, max_length=1000)]
Seconds = Annotated[float, Meta(ge=0, le=MAX_SECONDS)]
Wait = Annotated[float, Meta(ge=0, le=MAX_WAIT, description="Seconds to wait for, at most.")]
TargetWait = Annotated[float, Meta(ge=1, le=86400, description="Seconds that a job may wait.")]
Lease = Annotated[
    float,
    Meta(ge=0.1, le=86400, description="Seconds from now after which the job may be taken back."),
]
Token = Annotated[str, Meta(max_length=100, description="The attempt's token, from a pull.")]
RunTime = Annotated[
    Seconds | None, Meta(description="How long it ran. By default, the time since the pull.")
]
Arguments = Annotated[
    Raw, Meta(description="The task's arguments, by name.", extra_json_schema={"type": "object"})
]
Moment = Annotated[datetime, Meta(tz=True, description="With a zone. One in the past means now.")]


class _Request(Struct, forbid_unknown_fields=True, gc=False):
    pass


class Submission(_Request):
    """A job to store. Its queue and priority are by default those of its task."""

    task: Name
    arguments: Arguments = field(default_factory=lambda: Raw(b"{}"))
    id: Annotated[Name | None, Meta(description="Makes the submit safe to repeat.")] = None
    queue: Name | None = None
    priority: Annotated[int, Meta(ge=-100, le=100, description="Higher goes first.")] | None = None
    label: Annotated[
        str, Meta(max_length=MAX_NAME, description="Keeps a duration history of its own.")
    ] = ""
    size: Annotated[float, Meta(ge=0, description="A hint at the work, in any unit.")] | None = None
    delay: Seconds | None = None
    at: Moment | None = None
    debounce: Annotated[
        Seconds | None, Meta(description="Run this long after the last submit with one `coalesce`.")
    ] = None
    max_debounce: Annotated[
        Seconds | None, Meta(description="But at most this long after the first.")
    ] = None
    expires: Annotated[Seconds | None, Meta(description="From when it is first due.")] = None
    after: Annotated[
        tuple[Name, ...], Meta(max_length=MAX_BATCH, description="Jobs that must succeed first.")
    ] = ()
    even_if_failed: Annotated[bool, Meta(description="Run however those jobs end.")] = False
    coalesce: Annotated[JobKey | None, Meta(description="Waiting jobs with one key run once.")] = (
        None
    )
    tenant: Tenant | None = None
    lock: Annotated[
        JobKey | None, Meta(description="Jobs with one key run one at a time, in order.")
    ] = None
    costs: Annotated[
        dict[Name, Annotated[float, Meta(ge=0)]],
        Meta(max_length=100, description="By limit, if the server's app lacks the task."),
    ] = {}
    meta: Annotated[
        dict[str, Any] | None, Meta(description="Travels with the job, such as a `traceparent`.")
    ] = None


class NewTime(_Request):
    """When a job is to be due: `at` a time, or after a `delay`. With neither, now."""

    at: Moment | None = None
    delay: Seconds | None = None


class Submitted(Struct, gc=False, omit_defaults=True):
    id: str
    state: State
    existed: Annotated[bool, Meta(description="The `id` was taken, so nothing was added.")] = False


class Pull(_Request):
    """What a consumer can run. It must name its tasks, its queues, or both."""

    tasks: Names | None = None
    queues: Names | None = None
    max: Annotated[int, Meta(ge=1, le=MAX_PULL, description="The consumer's free slots.")] = 1
    wait: Wait = 20.0
    lease: Lease = LEASE


class Delivery(Struct, gc=False):
    """One attempt at a job. End it with an ack or a nack, or renew it, within its lease."""

    id: str
    token: Token
    task: str
    queue: str
    priority: int
    label: str
    tenant: Annotated[str, Meta(description="Empty if it has none.")]
    attempt: Annotated[int, Meta(description="1 for the first.")]
    predicted: Annotated[float | None, Meta(description="Its expected run time, in seconds.")]
    arguments: Arguments
    meta: Annotated[Raw, Meta(extra_json_schema={"type": "object"})]


class Ack(_Request):
    """The attempt succeeded."""

    token: Token
    result: Raw = field(default_factory=lambda: Raw(b"null"))
    seconds: RunTime = None


class ReportedError(_Request):
    """What went wrong. Very long text is cut."""

    type: Name = "Error"
    message: str = ""
    traceback: str = ""


class Nack(_Request):
    """The attempt failed, or put the job off, or never started. Only a failure spends a retry."""

    token: Token
    ending: Literal["failed", "deferred", "unstarted"] = "failed"
    error: ReportedError = field(default_factory=ReportedError)
    seconds: RunTime = None
    delay: Annotated[
        Seconds | None, Meta(description="Until the next attempt. A failure's default is backoff.")
    ] = None
    retries: Annotated[
        Annotated[int, Meta(ge=0, le=2**31 - 1)] | None,
        Meta(description="How many the job gets in all: by default its task's, else 3."),
    ] = None


class Renewal(_Request):
    """The attempt is still running."""

    token: Token
    lease: Lease = LEASE


ReceiptStatus = Literal["accepted", "repeated", "cancelled", "stale"]


class Receipt(Struct, gc=False):
    """`repeated`: this ack was recorded before. `cancelled`: renewed, but stop and nack.

    `stale`: the attempt is no longer the token's, and nothing was changed.
    """

    status: ReceiptStatus


class Message(_Request):
    """A value for the job's `receive(name)`."""

    name: Name
    value: Raw = field(default_factory=lambda: Raw(b"null"))


class SlotsNeeded(Struct):
    slots: int
    queues: dict[str, int]


class Changed(Struct):
    """`changed` is false if the job's state did not allow it."""

    changed: bool
    state: State


class JobFilter(_Request):
    """The unfinished jobs that meet every condition given. One name must be given."""

    tenant: Tenant | None = None
    task: Name | None = None
    queue: Name | None = None
    state: State | None = None


class Cancelled(Struct):
    cancelled: Annotated[int, Meta(description="How many, not counting their dependents.")]


class Target(_Request):
    """What to pause or resume. Give exactly one."""

    queue: Name | None = None
    task: Name | None = None
    tenant: Tenant | None = None


class Switched(Struct):
    changed: Annotated[bool, Meta(description="False if it was so already.")]


class Weight(_Request):
    """A tenant's slot time, relative to others that have work. The default is 1."""

    tenant: Tenant
    weight: Annotated[float, Meta(ge=0.001, le=1e6)]


class HoldRequest(_Request):
    """A time for which no job starts under a limit: one tenant's, or anyone's."""

    limit: Name
    seconds: Seconds
    tenant: Tenant | None = None


def format_token(seq: int, token: int) -> str:
    """As text: JavaScript's numbers would round it."""
    return f"{seq:x}.{token:x}"


def read_token(token: str) -> Key:
    """Text that was never a token becomes a key that no claim has."""
    seq, _, secret = token.partition(".")
    try:
        key = int(seq, 16), int(secret, 16)
    except ValueError:
        return 0, 0
    return (0, 0) if (key[0] | key[1]) >> 63 else key
