"""Messages to jobs. One stays in its job's mailbox until the journal has it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from sooner.errors import InvalidInput, JobError, JobNotFound
from sooner.store.engines.database import Session
from sooner.store.jobs.locking import locked

MAX_MESSAGES = 100_000  # one job's mailbox takes at most this many
MAX_BYTES = 64 << 20

# The run of a coalesced job stands for its duplicates, so it gets their messages too.
MAILBOX = """
    message.job {{in SELECT CAST({0} AS BIGINT) UNION ALL
        SELECT seq FROM sooner.job AS duplicate WHERE duplicate.folded_into = {0}}}
"""
_RECIPIENT = """
    SELECT CASE WHEN finished_at IS NULL THEN coalesce(folded_into, seq) ELSE seq END
    FROM sooner.job WHERE id = :id AND external IS NULL
"""
_AWAITED = """
    SELECT name FROM sooner.journal
    WHERE job = :seq AND finished_at IS NULL AND attempt = :attempt AND kind = 'receive'
"""
_LAST = "SELECT number, total FROM sooner.message WHERE job = :seq ORDER BY number DESC LIMIT 1"
_KEEP = """
    INSERT INTO sooner.message (job, number, total, sent_at, name, value)
    VALUES (:seq, :number, :total, {now}, :name, :value)
"""
_OLDEST = f"""
    {{each name TEXT, count INTEGER |
        SELECT sent_at, job, number, name, value FROM sooner.message
        WHERE {MAILBOX.format(":seq")} AND name = each.name ORDER BY job, number LIMIT each.count
    }}
"""
# If a write is repeated after its reply was lost, a newer message may have taken the same number.
_REMOVE = "DELETE FROM sooner.message WHERE job = :job AND number = :number AND sent_at = :sent_at"


class Message(NamedTuple):
    sent_at: float
    job: int
    number: int
    name: str
    value: str


def send(session: Session, job_id: str, name: str, value: str) -> None:
    seq = job_id.isprintable() and session.value(_RECIPIENT, id=job_id)
    with locked(session, [seq] if seq else []) as jobs:
        if (job := jobs.get(seq)) is None:
            raise JobNotFound.of(job_id)
        if job.finished_at is not None:
            raise JobError(f"cannot send {name!r} to job {job_id}: it has ended as {job.state}")
        [(number, total)] = session.query(_LAST, seq=seq) or [(0, 0)]
        number, total = number + 1, total + len(value.encode())
        if number > MAX_MESSAGES or total > MAX_BYTES:
            raise InvalidInput(
                f"cannot send {name!r} to job {job_id}: a job takes at most {MAX_MESSAGES:,}"
                f" messages, of {MAX_BYTES >> 20} MB in all"
            )
        session.query(_KEEP, seq=seq, name=name, value=value, number=number, total=total)
        awaited = session.column(_AWAITED, seq=seq, attempt=job.attempt) if job.suspended else []
        if any(name in names.split("\n") for names in awaited):
            job.resume()


def oldest(session: Session, seq: int, wanted: Mapping[str, int]) -> list[Message]:
    """Return a job's oldest `wanted[name]` messages of each name, without deleting them."""
    return list(map(Message._make, session.query(_OLDEST, seq=seq, each=list(wanted.items()))))


def remove(session: Session, received: Sequence[Message]) -> None:
    keys = [{"job": each.job, "number": each.number, "sent_at": each.sent_at} for each in received]
    session.queries([(_REMOVE, key) for key in keys])
