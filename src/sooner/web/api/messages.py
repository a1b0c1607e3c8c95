"""What the HTTP API reads and writes. The docstrings and descriptions are its OpenAPI text."""

from typing import TYPE_CHECKING, Annotated, Literal

from msgspec import Meta, Raw, Struct, defstruct, field

from sooner.core.attempts import Key
from sooner.core.options import JOB_OPTIONS, JsonMoment, JsonName, JsonSeconds
from sooner.core.records import State

LEASE = 30.0

Tenant = Annotated[JsonName | int, Meta(description=JOB_OPTIONS["tenant"].about)]
Names = Annotated[list[JsonName], Meta(min_length=1, max_length=1000)]
Wait = Annotated[float, Meta(ge=0, le=60, description="Seconds to wait for, at most.")]
Lease = Annotated[
    float,
    Meta(ge=0.1, le=86400, description="Seconds from now after which the job may be taken back."),
]
Token = Annotated[str, Meta(max_length=100, description="The attempt's token, from a pull.")]
RunTime = Annotated[
    JsonSeconds | None, Meta(description="How long it ran. By default, the time since the pull.")
]
Arguments = Annotated[
    Raw, Meta(description="The task's arguments, by name.", extra_json_schema={"type": "object"})
]


class _Request(Struct, forbid_unknown_fields=True, gc=False):
    pass


class _Call(_Request):
    task: JsonName
    arguments: Arguments = field(default_factory=lambda: Raw(b"{}"))
    size: Annotated[float, Meta(ge=0, description="A hint at the work, in any unit.")] | None = None
    costs: Annotated[
        dict[JsonName, Annotated[float, Meta(ge=0)]],
        Meta(max_length=100, description="By limit, if the server's app lacks the task."),
    ] = {}


# A submission has a field for each job option that the table of options gives a JSON type.
OPTION_FIELDS = [
    (name, Annotated[option.json | None, Meta(description=option.about)], None)
    for name, option in JOB_OPTIONS.items()
    if option.json
]
if TYPE_CHECKING:
    Submission = _Call
else:
    Submission = defstruct("Submission", OPTION_FIELDS, bases=(_Call,), module=__name__)
    Submission.__doc__ = "A job to store. Its queue and priority are by default those of its task."


class NewTime(_Request):
    """When a job is to be due: `at` a time, or after a `delay`. With neither, now."""

    at: JsonMoment | None = None
    delay: JsonSeconds | None = None


class Submitted(Struct, gc=False, omit_defaults=True):
    id: str
    state: State
    existed: Annotated[bool, Meta(description="The `id` was taken, so nothing was added.")] = False


class Pull(_Request):
    """What a consumer can run. It must name its tasks, its queues, or both."""

    tasks: Names | None = None
    queues: Names | None = None
    max: Annotated[int, Meta(ge=1, le=1000, description="The consumer's free slots.")] = 1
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

    type: JsonName = "Error"
    message: str = ""
    traceback: str = ""


class Nack(_Request):
    """The attempt failed, was deferred, or never started. Only a failure uses up a retry."""

    token: Token
    ending: Literal["failed", "deferred", "unstarted"] = "failed"
    error: ReportedError = field(default_factory=ReportedError)
    seconds: RunTime = None
    delay: Annotated[
        JsonSeconds | None,
        Meta(description="Until the next attempt. A failure's default is backoff."),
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
    """What became of an ack, a nack or a renewal.

    `repeated` means that this ack was recorded before. `cancelled` means that the lease was renewed
    but the job should stop. `stale` means that the token holds no job, so nothing was changed.
    """

    status: ReceiptStatus


class Message(_Request):
    """A value for the job's `receive(name)`."""

    name: JsonName
    value: Raw = field(default_factory=lambda: Raw(b"null"))
    secret: Annotated[bool, Meta(description="Encrypt `value`, which must be a string.")] = False


class ScheduleName(_Request):
    name: str


class SlotsNeeded(Struct):
    slots: int
    queues: dict[str, int]


class Changed(Struct):
    """`changed` is false if the job's state did not allow the change."""

    changed: bool
    state: State


class Retried(Changed, omit_defaults=True):
    """`failed_flows` are the job's parent flows, which stay failed until they are retried too."""

    failed_flows: list[str] = []


class JobFilter(_Request):
    """The unfinished jobs that meet every condition. Give a tenant, a task or a queue."""

    tenant: Tenant | None = None
    task: JsonName | None = None
    queue: JsonName | None = None
    state: State | None = None


class Cancelled(Struct):
    cancelled: Annotated[int, Meta(description="How many, not counting their dependents.")]


class Target(_Request):
    """What to pause or resume. Give exactly one."""

    queue: JsonName | None = None
    task: JsonName | None = None
    tenant: Tenant | None = None


class Switched(Struct):
    changed: Annotated[bool, Meta(description="False if it was so already.")]


class Weight(_Request):
    """A tenant's slot time, relative to others that have work. The default is 1."""

    tenant: Tenant
    weight: Annotated[float, Meta(ge=0.001, le=1e6)]


class LimitOfTenant(_Request):
    """One tenant, under a per-tenant limit."""

    limit: JsonName
    tenant: Tenant


class LimitSizes(LimitOfTenant):
    """A tenant's own sizes of a per-tenant limit. Those left out stay as they are."""

    rate: Annotated[float | JsonName, Meta(description='A second, or like "100/m".')] | None = None
    burst: float | None = None
    concurrency: int | None = None


class HoldRequest(_Request):
    """How long to start no job that is subject to a limit, for one tenant or for all."""

    limit: JsonName
    seconds: JsonSeconds
    tenant: Tenant | None = None


def format_token(seq: int, token: int) -> str:
    """Join a job's row number and claim token as hex text, as JavaScript rounds large numbers."""
    return f"{seq:x}.{token:x}"


def read_token(token: str) -> Key:
    """Parse a token of the form HEX.HEX. Bad text gives (0, 0), which matches no claim."""
    seq, _, secret = token.partition(".")
    try:
        key = int(seq, 16), int(secret, 16)
    except ValueError:
        return 0, 0
    return (0, 0) if (key[0] | key[1]) >> 63 else key
