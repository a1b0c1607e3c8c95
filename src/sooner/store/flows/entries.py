"""The rows of a flow's journal."""

from operator import attrgetter
from typing import Literal

from msgspec import Struct

from sooner.store.engines.database import Row, Session

# The last four are not calls: an asyncio timer, the end of work that was handed to a thread, the
# moment at which the flow was told of a cancel, and a record that the flow ran clean-up steps after
# an error of its own code.
EntryKind = Literal["step", "sleep", "receive", "join", "timer", "thread", "cancel", "clean-up"]

# A step's result that is written in the user's transaction has a row of its own, under the call's
# key with this added. So Sooner's own writes never wait for that transaction.
COMMITTED = " committed"


class Entry(Struct, eq=False, gc=False):
    """One call that a flow has begun, and how it ended."""

    key: str
    kind: EntryKind
    name: str  # of the step or the message; an unfinished `receive_any` has one on each line
    number: int  # counts the flow's entries as they began; 0 if Sooner 0.2 wrote it
    attempt: int | None  # the job's last attempt that ran this call or waited for it
    started_at: float
    arguments: str | None = None  # what tells it from other calls, such as its arguments' digests
    scope: str = ""  # the key of the step that it was called in, if any
    origin: str = ""  # identifies the previous call of the same asyncio task or thread
    until: float | None = None  # a wait's deadline
    finished_at: float | None = None
    result: str | None = None  # JSON; a join that raised keeps the ids of its failed jobs here
    error: str | None = None  # JSON with at least a `type`; if unfinished, that of its last try
    position: int | None = None  # its place in the order in which the flow saw calls end
    made_after: int = 0  # the last `position` that the flow had seen when it made the call
    awaitable: bool = False  # the call returned something to await
    interrupted: bool = False  # the flow cancelled the step as it ran
    outside: int = 0  # tasks in I/O outside steps when this call ended; 1 on a sync job's thread

    @property
    def finished(self) -> bool:
        return self.finished_at is not None


class Committed(Entry):
    """A loaded step whose result was written in the user's transaction."""


COLUMNS = ", ".join(Entry.__struct_fields__)
TYPED_COLUMNS = """
    key TEXT, kind TEXT, name TEXT, number INTEGER, attempt INTEGER, started_at FLOAT,
    arguments TEXT, scope TEXT, origin TEXT, until FLOAT, finished_at FLOAT, result TEXT,
    error TEXT, position INTEGER, made_after INTEGER, awaitable BOOLEAN, interrupted BOOLEAN,
    outside INTEGER
"""
_LOAD = f"SELECT {COLUMNS} FROM sooner.journal WHERE job = :seq"


def load(session: Session, seq: int) -> list[Entry]:
    return of_rows(session.query(_LOAD, seq=seq))


def of_rows(rows: list[Row]) -> list[Entry]:
    """Return one entry for each step or wait, oldest first, merging a committed step's two rows."""
    entries = {row[0]: Entry(*row) for row in rows if not row[0].endswith(COMMITTED)}
    for row in rows:
        key = row[0].removesuffix(COMMITTED)
        if key not in entries or (key != row[0] and not entries[key].finished):
            entries[key] = Committed(key, *row[1:])
    return sorted(entries.values(), key=attrgetter("number", "started_at", "key"))
