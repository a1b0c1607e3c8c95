"""Reading a job's steps, its unread messages and its events, for those outside the job."""

from collections.abc import Callable, Collection
from typing import Any, Literal, NamedTuple

from msgspec import Raw, Struct, json

from sooner.core.attempts import Failure
from sooner.core.records import FINAL_STATES, STATES, State
from sooner.errors import JobNotFound
from sooner.store.engines.database import Row, Session
from sooner.store.flows import entries
from sooner.store.flows.entries import COLUMNS, COMMITTED, Entry
from sooner.store.flows.messages import MAILBOX
from sooner.store.queries.present import ABANDONED

PAGE_EVENTS = 1000
PAGE_BYTES = 1 << 20  # besides the page's first event
MAX_LISTED = 20_000  # characters; a list of a few steps has TOO_LONG in place of a longer value
TOO_LONG = Raw(b'"(too long to list)"')

StepKind = Literal["step", "sleep", "receive", "join", "cancel", "message"]
StepState = Literal[
    "running",
    "waiting",
    "succeeded",
    "raised",
    "timed out",
    "cancelled",
    "cut off",  # by a crash, a timeout or the loss of its worker
    "unfinished",  # no outcome is stored, and the reason is unknown
    "unread",
    "never received",
]
Decode = Callable[[bytes], Any]

_HIDDEN = ("timer", "thread", "clean-up")
# A coalesced duplicate shows the events of the job that runs for it, unless it was cancelled alone.
_HEADS = """
    SELECT asked.id, asked.state, coalesce(ran.id, asked.id), coalesce(ran.seq, asked.seq),
        (SELECT coalesce(max(number), 0) FROM sooner.event WHERE job = coalesce(ran.seq, asked.seq))
    FROM sooner.job AS asked LEFT JOIN sooner.job AS ran ON ran.seq {is asked.folded_into}
        AND (asked.state <> 'cancelled' OR ran.finished_at = asked.finished_at)
    WHERE asked.id {in :ids TEXT}
"""
_EVENTS = """
    SELECT number, value, step, call, attempt, replaces, emitted_at FROM sooner.event
    WHERE job = :seq AND number > :after AND number <= :last
        AND total - (SELECT total FROM sooner.event WHERE job = :seq AND number = :after + 1)
            <= :bytes
    ORDER BY number
"""
_RUN = f"""
    SELECT attempt, state,
        state = 'ready' OR blocked_by = 'suspension' AND state IN ('blocked', 'scheduled'),
        state = 'running' AND {ABANDONED}
    FROM sooner.job WHERE seq = :seq
"""
_PRUNED = (0, "cancelled", False, False)  # `_RUN`'s row for a job that has just been pruned
_STOPPED = """
    SELECT number FROM sooner.attempt
    WHERE job = :seq AND ending IN ('timeout', 'crashed', 'lost', 'interrupted')
"""
# A committed step has two rows, of which this has one.
_SHOWN = f"""
    FROM sooner.journal WHERE job = :seq AND kind NOT IN {_HIDDEN} AND (
        key NOT LIKE :committed OR NOT EXISTS (
            SELECT 1 FROM sooner.journal AS begun WHERE begun.job = :seq
                AND begun.key = substr(journal.key, 1, length(journal.key) - {len(COMMITTED)})
        )
    )
"""
# The calls that the flow is in, or that ended it, are chosen first, however long ago they began.
_LATEST = f"""
    SELECT key {_SHOWN}
    ORDER BY CASE WHEN finished_at IS NOT NULL OR coalesce(attempt, 0) <> :attempt THEN 2
            WHEN kind = 'step' AND error IS NULL THEN 1 ELSE 0 END,
        number DESC, started_at DESC
    LIMIT :limit OFFSET :start
"""
_UNLESS_LONG = "CASE WHEN length(substr({0}, 1, :most + 1)) > :most THEN '' ELSE {0} END"
_OF_KEYS = f"""
    SELECT {COLUMNS.replace("result", _UNLESS_LONG.format("result"))} FROM sooner.journal
    WHERE job = :seq AND key {{in :keys TEXT}}
"""
_OF_FLOW = """
    FROM sooner.dependency JOIN sooner.job ON seq {is parent} WHERE child = :seq AND position < 0
"""
_CHILDREN = f"SELECT id, task, state {_OF_FLOW}"
_BY_STATE = f"SELECT state, count(*) {_OF_FLOW} GROUP BY state"
_TOOK = "coalesce(finished_at, {now}) - coalesce(flow_since, started_at)"
_TIMED = f"SELECT id, task, state, {_TOOK} {_OF_FLOW}"
_FAILED = f"{_TIMED} AND {{filter state = 'failed'}} ORDER BY finished_at LIMIT 5"
_SLOWEST = f"{_TIMED} AND {_TOOK} IS NOT NULL ORDER BY 4 DESC LIMIT 1"
_MAILBOX = f"FROM sooner.message WHERE {MAILBOX.format(':seq')}"
_MESSAGES = f"SELECT name, sent_at, %s {_MAILBOX} ORDER BY sent_at, job, number"


class Step(Struct):
    """A call that a flow has begun, or a message that it has not received."""

    number: int | None  # as an event's `call`; None for a message, and if Sooner 0.2 stored it
    kind: StepKind
    name: str  # of the step or the message; an unfinished `receive_any` has one on each line
    state: StepState
    started_at: float  # or when a message was sent
    finished_at: float | None = None
    until: float | None = None  # the end of a sleep, or the timeout of a receive
    value: Any = None  # the result, or the message
    error: Failure | None = None
    jobs: list[str] = []  # for a join with no `value`: the jobs that failed, or else all of them

    @property
    def names(self) -> str:
        return " or ".join(map(repr, self.name.split("\n")))

    @property
    def title(self) -> str:
        if self.kind in ("receive", "message"):
            return f"{self.kind} {self.names}"
        return {"step": self.name, "cancel": "told of the cancel"}.get(self.kind, self.kind)

    @property
    def outcome(self) -> str:
        return f"raised {self.error.type}" if self.error and self.state == "raised" else self.state

    def seconds(self, now: float) -> float | None:
        end = now if self.state in ("running", "waiting") else self.finished_at
        return None if end is None else max(0.0, end - self.started_at)


class Event(Struct):
    """A value that a job has emitted."""

    number: int  # from 1, with no gaps
    value: Any
    step: str | None  # the name of the step that emitted it
    call: int | None  # and that call's `number` among the job's steps
    attempt: int
    replaces: int | None  # the step was run again: drop its earlier events from this number on
    emitted_at: float


class Child(Struct):
    id: str
    task: str
    state: State
    seconds: float | None  # from its start to its end, or until now


class Children(Struct):
    """The jobs that a flow has enqueued or joined."""

    states: dict[State, int]
    failed: list[Child]  # the first few to fail
    slowest: Child | None


class Head(NamedTuple):
    """How far a job has come. All of an ended job's events are stored."""

    state: State
    run_id: str  # of the job that runs for it, which is usually itself
    run_seq: int
    last_event: int

    @property
    def ended(self) -> bool:
        return self.state in FINAL_STATES


class _Run(NamedTuple):
    attempt: int
    ended: bool
    running: bool
    resumes: bool  # it is suspended or ready to resume, rather than in a retry's backoff
    stopped: set[int]  # attempts that were ended from outside


def heads(session: Session, ids: Collection[str]) -> dict[str, Head]:
    rows = session.query(_HEADS, ids=[id_ for id_ in ids if id_.isprintable()])
    return {row[0]: Head(*row[1:]) for row in rows}


def head(session: Session, job_id: str) -> Head:
    if found := heads(session, [job_id]).get(job_id):
        return found
    raise JobNotFound.of(job_id)


def events(session: Session, head: Head, after: int, decode: Decode, limit: int = 0) -> list[Event]:
    """Return a page of a job's emitted events, starting after event number `after`."""
    if (last := min(head.last_event, after + (limit or PAGE_EVENTS))) <= after:
        return []
    rows = session.query(_EVENTS, seq=head.run_seq, after=after, last=last, bytes=PAGE_BYTES)
    return [Event(number, decode(value.encode()), *rest) for number, value, *rest in rows]


def steps(session: Session, job_id: str, decode: Decode) -> list[Step]:
    """Return a job's steps and waits in the order they began, and then its unread messages."""
    seq = head(session, job_id).run_seq
    run = _run(session, seq)
    # Read the messages first, so that one which is being received shows twice and is not missed.
    unread = [
        Step(None, "message", name, _unread(run), sent_at, value=decode(value.encode()))
        for name, sent_at, value in session.query(_MESSAGES % "value", seq=seq)
    ]
    calls = entries.load(session, seq)
    return [_step(entry, run, decode) for entry in calls if entry.kind not in _HIDDEN] + unread


def children(session: Session, job_id: str) -> list[Row]:
    """Return the id, task and state of the jobs that a flow has enqueued or joined."""
    return session.query(_CHILDREN, seq=head(session, job_id).run_seq)


def sum_up_children(session: Session, seq: int) -> Children | None:
    if not (counts := session.mapping(_BY_STATE, seq=seq)):
        return None
    failed = session.query(_FAILED, seq=seq) if "failed" in counts else []
    slowest = next((Child(*row) for row in session.query(_SLOWEST, seq=seq)), None)
    states = {state: counts[state] for state in STATES if state in counts}
    return Children(states, [Child(*row) for row in failed], slowest)


def latest_calls(
    session: Session, seq: int, limit: int, start: int = 0, decode: Decode | None = None
) -> tuple[list[Step], int]:
    """Return a page of a job's latest calls, and how many it has. Values need `decode`."""
    names: dict[str, Any] = {"seq": seq, "committed": f"%{COMMITTED}"}
    if not (total := session.value(f"SELECT count(*) {_SHOWN}", **names)):
        return [], 0
    run = _run(session, seq)
    keys = session.column(_LATEST, **names, attempt=run.attempt, limit=limit, start=start)
    keys += [key + COMMITTED for key in keys]
    rows = session.query(_OF_KEYS, seq=seq, keys=keys, most=MAX_LISTED if decode else 0)
    return [_step(entry, run, decode) for entry in entries.of_rows(rows)], total


def first_unread(
    session: Session, seq: int, limit: int, decode: Decode | None = None
) -> tuple[list[Step], int]:
    """Return a job's first few unread messages, and how many it has. Values need `decode`."""
    if not (total := session.value(f"SELECT count(*) {_MAILBOX}", seq=seq)):
        return [], 0
    state, found = _unread(_run(session, seq)), []
    sql = _MESSAGES % _UNLESS_LONG.format("value") + " LIMIT :limit"
    most = MAX_LISTED if decode else 0
    for name, sent_at, text in session.query(sql, seq=seq, limit=limit, most=most):
        value = decode and (decode(text.encode()) if text else TOO_LONG)
        found.append(Step(None, "message", name, state, sent_at, value=value))
    return found, total


def unread_text(first: list[Step], total: int) -> str:
    names = list(dict.fromkeys(step.names for step in first))
    more = ", ..." if len(names) > 5 or total > len(first) else ""
    return f"{total:,} {first[0].state}: {', '.join(names[:5])}{more}" if first else ""


def _run(session: Session, seq: int) -> _Run:
    [(attempt, state, resumes, abandoned)] = session.query(_RUN, seq=seq) or [_PRUNED]
    stopped = {*session.column(_STOPPED, seq=seq), *([attempt] if abandoned else [])}
    running = state == "running" and not abandoned
    return _Run(attempt, state in FINAL_STATES, running, resumes, stopped)


def _unread(run: _Run) -> StepState:
    return "never received" if run.ended else "unread"


def _state(entry: Entry, run: _Run) -> StepState:
    if entry.finished:
        if entry.result is not None and not entry.error:
            return "succeeded"
        if entry.error or entry.kind == "receive":  # Sooner 0.2 stored no error for a timeout
            return _failure(entry)
        return "cancelled" if entry.interrupted else "succeeded"
    if entry.attempt == run.attempt and not run.ended:
        if entry.kind == "step" and run.running:
            return "running"
        if entry.kind != "step" and (run.running or run.resumes):
            return "waiting"
    if entry.error:  # the call's error ended an attempt, and a retry will make the call again
        return _failure(entry)
    return "cut off" if entry.kind == "step" and entry.attempt in run.stopped else "unfinished"


def _failure(entry: Entry) -> StepState:
    type_ = json.decode(entry.error)["type"] if entry.error else "TimeoutError"
    return "timed out" if (entry.kind, type_) == ("receive", "TimeoutError") else "raised"


def _step(entry: Entry, run: _Run, decode: Decode | None) -> Step:
    kind: Any = entry.kind
    times = entry.started_at, entry.finished_at, entry.until
    step = Step(entry.number or None, kind, entry.name, _state(entry, run), *times)
    if entry.error:
        error = json.decode(entry.error)
        module = error.get("module", "builtins")
        name = error["type"] if module == "builtins" else f"{module}.{error['type']}"
        step.error = Failure(name, error.get("message", ""))
    if decode is None or entry.result is None:
        return step
    if not entry.result:
        step.value = TOO_LONG
    elif kind != "join":
        step.value = decode(entry.result.encode())
    elif isinstance(listed := json.decode(entry.result), dict):
        step.jobs = listed["ids"]
    elif entry.error:
        step.jobs = listed
    else:
        step.value = [decode(text.encode()) for text in listed]
    return step
