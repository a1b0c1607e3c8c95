"""The rows of a flow's journal."""

from operator import attrgetter
from typing import Literal

from msgspec import Struct

from sooner.store.engines.database import Session

# The last four are not calls: a timer of the event loop, the end of work that was handed to a
# thread, the moment at which the flow was told of a cancel, and its having cleaned up after an
# error of its own code.
EntryKind = Literal["step", "sleep", "receive", "join", "timer", "thread", "cancel", "clean-up"]

# An ending that is written in the user's transaction has a row of its own, under the call's key
# with this added. So Sooner's own writes never wait for that transaction.
COMMITTED = " committed"


class Entry(Struct, eq=False, gc=False):
    """One call that a flow has begun, and how it ended."""

    key: str
    kind: EntryKind
    name: str  # the step's; or the message's, and until one has come, each awaited name on a line
    number: int  # counts the flow's entries as they began; 0 if Sooner 0.2 wrote it
    attempt: int | None  # that last began it, or waited for it
    started_at: float
    arguments: str | None = None  # what tells it from other calls, such as its arguments' digests
    scope: str = ""  # the key of the step that it was called in, if any
    origin: str = ""  # stands for the call before it in its own branch
    until: float | None = None  # a wait's deadline
    finished_at: float | None = None
    result: str | None = None  # of a join that raised: the ids of the jobs that did not succeed
    error: str | None = None  # JSON with at least a `type`; if unfinished, that of its last try
    position: int | None = None  # in the order in which endings reached the flow
    awaitable: bool = False  # the call returned something to await
    interrupted: bool = False  # the flow cancelled the step as it ran
    outside: int = 0  # branches that were waiting for I/O outside steps as it reached the flow

    @property
    def finished(self) -> bool:
        return self.finished_at is not None


class Committed(Entry):
    """A loaded step whose ending was written in the user's transaction."""


COLUMNS = ", ".join(Entry.__struct_fields__)
TYPED_COLUMNS = """
    key TEXT, kind TEXT, name TEXT, number INTEGER, attempt INTEGER, started_at FLOAT,
    arguments TEXT, scope TEXT, origin TEXT, until FLOAT, finished_at FLOAT, result TEXT,
    error TEXT, position INTEGER, awaitable BOOLEAN, interrupted BOOLEAN, outside INTEGER
"""
_LOAD = f"SELECT {COLUMNS} FROM sooner.journal WHERE job = :seq"


def load(session: Session, seq: int) -> list[Entry]:
    """Return a job's entries in the order in which they began."""
    rows = session.query(_LOAD, seq=seq)
    entries = {row[0]: Entry(*row) for row in rows if not row[0].endswith(COMMITTED)}
    for row in rows if len(entries) < len(rows) else ():
        key = row[0].removesuffix(COMMITTED)
        if key not in entries or not entries[key].finished:
            entries[key] = Committed(key, *row[1:])
    return sorted(entries.values(), key=attrgetter("number", "started_at", "key"))
