"""What goes into the store and what comes out of it."""

from typing import Literal, NamedTuple, get_args

import msgspec
from msgspec import Struct

from sooner.core.attempts import Ending, Failure
from sooner.core.kinds import Kind
from sooner.core.limits import LimitRule

State = Literal[
    "scheduled", "blocked", "ready", "running", "succeeded", "failed", "cancelled", "expired"
]
STATES: tuple[State, ...] = get_args(State)
FINAL_STATES: tuple[State, ...] = ("succeeded", "failed", "cancelled", "expired")
RETRYABLE: tuple[State, ...] = ("failed", "cancelled", "expired")

# What a blocked job waits for. Its row keeps the value once the job is ready, or has ended, so
# history knows what it waited for last. The value is empty if that was only the job's own time.
Blocker = Literal[
    "",
    "confirmation",  # word that its caller's transaction, on another database, has committed
    "admission",  # a worker has yet to count its parents and look at its keys
    "parents",  # the jobs that it was enqueued `after`
    "lock",  # an earlier job with the same `lock`
    "key",  # a run with the same coalescing key
    "fold",  # the job that it was folded into, which runs in its place
    "suspension",  # it is a flow, and waits for a message, other jobs or the end of a sleep
]


class Due(NamedTuple):
    """When a job may start: in `delay` seconds, or at `at` on the store's clock if that is set."""

    delay: float
    at: float | None = None


class NewJob(Struct, gc=False):
    id: str
    kind: Kind
    payload: str
    size: float | None = None
    delay: float | None = None
    expires: float | None = None
    coalesce: str | None = None
    after: tuple[str, ...] = ()
    strict: bool = True  # run only if every job in `after` succeeds
    lock: str | None = None  # the jobs of one key run one at a time, in order
    costs: str | None = None  # a JSON object: how much of each limit's rate it spends, if not 1
    meta: str | None = None  # the user's metadata, as a JSON object
    at: float | None = None  # when it is due, on the store's clock; `delay` is then an estimate
    slack: float | None = None  # if it is debounced, later calls may put it off by this long
    schedule: str | None = None  # the name of the schedule that made it
    series: str = ""  # `folding.assign_series` sets this suffix of the `fold_key` of a locked job
    unconfirmed: bool = False  # it is stored ahead of its caller's commit; see `outbox.py`
    named: bool = False  # the caller chose the id, so the job may exist already
    existed: bool = False  # the enqueue sets this if a job with that id was there already


def first_state(job: NewJob) -> State:
    """Return the state to insert a job in. One that may depend on others starts as `blocked`."""
    if job.after or job.coalesce is not None or job.lock is not None or job.unconfirmed:
        return "blocked"
    return "scheduled" if job.delay else "ready"


def fold_key(job: NewJob) -> str | None:
    """Return the key under which duplicate jobs merge into one, or None if this one never does."""
    if job.coalesce is None:
        return None
    kind = job.kind
    apart = (kind.tenant, job.lock) if kind.tenant or job.lock is not None else ()
    return msgspec.json.encode((kind.task, kind.queue, job.coalesce, *apart)).decode() + job.series


class Line(Struct, array_like=True, gc=False):
    """The `count` oldest ready jobs of a kind.

    The search starts at (`ready_at`, `seq`). That skips the index entries of jobs long gone,
    which PostgreSQL keeps until a vacuum, and for as long as any old snapshot is open.
    """

    kind: Kind
    count: int
    ready_at: float = 0.0
    seq: int = 0


class Progress(Struct, frozen=True):
    """What a job last reported."""

    fraction: float
    message: str


class JobRecord(Struct):
    id: str
    task: str
    queue: str
    priority: int
    label: str
    tenant: str
    lock: str | None
    state: State
    attempt: int
    enqueued_at: float
    ready_at: float
    started_at: float | None
    finished_at: float | None
    predicted: float | None
    folded_into: str | None
    external: str | None  # if Sooner only records the job, the system that runs it, such as Celery
    meta: msgspec.Raw
    arguments: msgspec.Raw
    result: msgspec.Raw
    error: Failure | None
    progress: Progress | None


class AttemptRecord(Struct):
    number: int
    ending: Ending
    ready_at: float
    started_at: float
    finished_at: float
    error: Failure | None


class Selection(Struct, frozen=True, kw_only=True):
    """The jobs that meet every condition given."""

    ids: tuple[str, ...] | None = None
    states: tuple[State, ...] = ()
    task: str | None = None
    queue: str | None = None
    label: str | None = None
    tenant: str | None = None
    cause: int | None = None  # the number that failures with one cause share; see `failures.py`
    text: str | None = None  # in a job's id, task, tenant, label, arguments or error
    schedule: str | None = None  # the schedule that made the jobs
    flow: str | None = None  # the id of a flow that enqueued or joined the jobs
    waiting_for: str | None = None  # of suspended flows: "sleep", "join", "receive[:NAME]"
    as_of: float | None = None  # leave out the jobs that came, or changed state, after this


class BatchRule(Struct, frozen=True):
    """Which jobs of a batched task may share a call."""

    max_size: int = 100
    max_wait: float = 0.05  # seconds for which a ready job waits for others
    max_bytes: int = 4 << 20  # of arguments, unless one job alone has more
    mix_tenants: bool = False


NO_CODE = "http"  # stands in a job's `refused_by` for consumers over HTTP, which have no `code`


class WorkerSpec(Struct, frozen=True):
    name: str
    queues: tuple[str, ...] | None = None  # None serves every queue
    tasks: tuple[str, ...] | None = None
    slots: int | None = None
    reserve: int = 0
    policy: str = "learned"
    limits: dict[str, tuple[LimitRule, ...]] = {}  # by task, for the tasks that have limits
    code: str = ""  # a fingerprint of its code, if it runs Python tasks
    batches: dict[str, BatchRule] = {}  # by task, for the batched tasks
    avoids: tuple[str, ...] = ()  # if `queues` is None: the dedicated queues, which it leaves alone
    schedules: tuple[str, ...] = ()  # the names of those that its code declares

    def takes_queue(self, queue: str) -> bool:
        return queue in self.queues if self.queues else queue not in self.avoids

    def serves(self, kind: Kind) -> bool:
        return (
            (kind.queue not in self.avoids if self.queues is None else kind.queue in self.queues)
            and (self.tasks is None or kind.task in self.tasks)
            and (self.code or NO_CODE) not in kind.refused_by
        )


class WorkerRecord(Struct):
    id: int
    spec: WorkerSpec
    started_at: float
    seen_at: float
    running: int
    stopping_at: float | None = None  # since when it has taken no new jobs


Scope = Literal["queue", "task", "tenant"]


class Hold(Struct, array_like=True):
    """A span in which a worker could not start the jobs of a queue or a task."""

    reason: Literal["gate", "limit", "suspect"]
    scope: Scope
    name: str
    since: float
    until: float


class Retention(Struct, frozen=True):
    """The age and number at which ended jobs are pruned. Failures have bounds of their own."""

    seconds: float = 7 * 86400.0
    jobs: int = 1_000_000
    unserved: float = 3 * 86400.0  # a job that no worker's code can take expires after this
    failed_seconds: float | None = None
    failed_jobs: int | None = None

    def bounds(self, state: State) -> tuple[float | None, int | None]:
        if state in ("failed", "expired"):
            return self.failed_seconds, self.failed_jobs
        return self.seconds, self.jobs
