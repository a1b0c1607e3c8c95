"""Taking a flow off its slot until one of its waits is over."""

from collections.abc import Sequence

from sooner.store.engines.database import Session
from sooner.store.flows import messages
from sooner.store.jobs.locking import locked

_WAITS = """
    {each seq BIGINT, attempt INTEGER |
        SELECT job, kind, name, until FROM sooner.journal
        WHERE job = each.seq AND finished_at IS NULL AND attempt = each.attempt AND kind <> 'step'
    }
"""


def suspend(session: Session, seqs: Sequence[int]) -> None:
    """Set when the flows that this transaction has just suspended are to resume.

    A message, a child's end or a cancel may have come since a flow last checked. Such an event is
    seen here, under the flow's row lock. Any later one finds the flow suspended, and wakes it.
    """
    with locked(session, seqs) as jobs:
        waits: dict[int, list[float | None]] = {seq: [] for seq in seqs}
        each = [(job.seq, job.attempt) for job in jobs.values()]
        for seq, kind, name, until in session.query(_WAITS, each=each):
            over = kind == "join" and jobs[seq].has_joined
            if kind == "receive":
                over = bool(messages.oldest(session, seq, dict.fromkeys(name.split("\n"), 1)))
            waits[seq].append(jobs[seq].now if over else until)
        for job in jobs.values():
            due = min(filter(None, waits[job.seq]), default=None if waits[job.seq] else job.now)
            job.blocked_by = "suspension"
            if job.cancelling or (due is not None and due <= job.now):
                job.resume()
            elif due is not None:
                job.state, job.ready_at = "scheduled", due
