"""Taking a flow off its slot until one of its waits is over."""

from collections.abc import Sequence

from sooner.store.engines.database import Session
from sooner.store.locking import locked
from sooner.store.messages import MAILBOX

_WAITS = f"""
    {{each seq BIGINT, attempt INTEGER |
        SELECT job, kind, until, kind = 'receive' AND EXISTS (
            SELECT 1 FROM sooner.message
            WHERE {MAILBOX.format("each.seq")} AND message.name = step.name
        )
        FROM sooner.step WHERE job = each.seq AND finished_at IS NULL AND attempt = each.attempt
    }}
"""


def suspend(session: Session, seqs: Sequence[int]) -> None:
    """Say when the flows that this transaction has just blocked are to resume.

    A message or a child's end that came since the job last looked is seen here, under its lock.
    Any later one finds it suspended, and wakes it.
    """
    with locked(session, seqs) as jobs:
        waits: dict[int, list[float | None]] = {seq: [] for seq in seqs}
        each = [(job.seq, job.attempt) for job in jobs.values()]
        for seq, kind, until, has_message in session.query(_WAITS, each=each):
            over = has_message or (kind == "join" and not jobs[seq].joining)
            waits[seq].append(jobs[seq].now if over else until)
        for job in jobs.values():
            due = min(filter(None, waits[job.seq]), default=None if waits[job.seq] else job.now)
            job.suspended = True
            if due is not None and due <= job.now:
                job.resume()
            elif due is not None:
                job.state, job.ready_at = "scheduled", due
