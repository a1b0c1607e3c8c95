"""Messages to jobs. They are sent, taken and looked for only under their job's row lock."""

from sooner.errors import InvalidInput, JobError, JobNotFound
from sooner.store.engines.database import Row, Session
from sooner.store.locking import locked

MAX_MESSAGES = 100_000  # kept for one job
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
# Handing a message straight to a suspended `receive` saves the resumed job a commit.
_DELIVER = """
    UPDATE sooner.step SET result = :value, finished_at = {now}
    WHERE job = :seq AND key = (
        SELECT key FROM sooner.step
        WHERE job = :seq AND finished_at IS NULL AND attempt = :attempt
            AND kind = 'receive' AND name = :name AND (until IS NULL OR until > {now})
        ORDER BY started_at, key LIMIT 1
    )
    RETURNING 1
"""
_LAST = "SELECT number, total FROM sooner.message WHERE job = :seq ORDER BY number DESC LIMIT 1"
_KEEP = """
    INSERT INTO sooner.message (job, number, total, sent_at, name, value)
    VALUES (:seq, :number, :total, {now}, :name, :value)
"""
_OLDEST = f"""
    SELECT job, number FROM sooner.message
    WHERE {MAILBOX.format(":seq")} AND name = :name AND sent_at <= coalesce(:until, sent_at)
    ORDER BY job, number LIMIT 1
"""
_TAKE = "DELETE FROM sooner.message WHERE job = :job AND number = :number RETURNING value"
_FORWARD = """
    UPDATE sooner.message
    SET job = heir.target, number = number + heir.last_number, total = total + heir.last_total
    FROM (
        SELECT source, target,
            coalesce(max(own.number), 0) AS last_number, coalesce(max(own.total), 0) AS last_total
        FROM {rows source BIGINT, target BIGINT} AS pair
        LEFT JOIN sooner.message AS own ON own.job {is pair.target}
        GROUP BY source, target
    ) AS heir
    WHERE message.job {is heir.source}
"""


def send(session: Session, job_id: str, name: str, value: str) -> None:
    seq = job_id.isprintable() and session.value(_RECIPIENT, id=job_id)
    with locked(session, [seq] if seq else []) as jobs:
        if (job := jobs.get(seq)) is None:
            raise JobNotFound(f"there is no job {job_id!r}: it never existed, or it was pruned")
        if job.finished_at is not None:
            raise JobError(f"cannot send {name!r} to job {job_id}: it has ended as {job.state}")
        message = {"seq": seq, "name": name, "value": value}
        if job.suspended and session.query(_DELIVER, **message, attempt=job.attempt):
            job.resume()
            return
        [(number, total)] = session.query(_LAST, seq=seq) or [(0, 0)]
        number, total = number + 1, total + len(value.encode())
        if number > MAX_MESSAGES or total > MAX_BYTES:
            raise InvalidInput(
                f"cannot send {name!r} to job {job_id}: a job takes at most {MAX_MESSAGES:,}"
                f" messages, of {MAX_BYTES >> 20} MB in all"
            )
        session.query(_KEEP, **message, number=number, total=total)


def take(session: Session, seq: int, name: str, until: float | None) -> str | None:
    """Remove and return the oldest message of this name, if one was sent in time."""
    for job, number in session.query(_OLDEST, seq=seq, name=name, until=until):
        return str(session.value(_TAKE, job=job, number=number))
    return None


def forward(session: Session, heirs: list[Row]) -> None:
    """In each pair of seqs, put the first job's messages behind the second's own."""
    session.query(_FORWARD, rows=heirs)
