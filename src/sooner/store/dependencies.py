"""Jobs that wait for other jobs. Everything here runs under the store's lock.

A job that has a dependent or a coalescing key is `linked`, and a linked job ends only under
that lock. So a child is either added before its parent ends, and released by that end, or added
after it, and sees it.
"""

from collections import Counter
from collections.abc import Iterable

from sooner.store.engines.database import Row, Session
from sooner.store.folding import place, share_outcomes
from sooner.store.records import Failure, State

_OPEN_EDGES = """
    UPDATE sooner.dependency SET open = TRUE WHERE child {in :seqs BIGINT}
    RETURNING child, parent
"""
# In the order in which outcomes lock them, which behind a pooler no pinned plan ensures.
_LINK_PARENTS = """
    UPDATE sooner.job SET linked = TRUE WHERE seq {in
        SELECT seq FROM sooner.job
        WHERE seq {in :seqs BIGINT} AND finished_at IS NULL AND NOT linked
        ORDER BY seq {for update}
    }
"""
_UNFINISHED = "SELECT seq FROM sooner.job WHERE seq {in :seqs BIGINT} AND finished_at IS NULL"
_ADD_BLOCKERS = """
    UPDATE sooner.job SET unmet = unmet + change.amount
    FROM {rows seq BIGINT, amount INTEGER} AS change
    WHERE job.seq {is change.seq} AND job.finished_at IS NULL
    RETURNING job.seq, unmet, fold_key
"""
_CLOSE_EDGES = """
    UPDATE sooner.dependency SET open = FALSE WHERE parent {in :seqs BIGINT} AND open
    RETURNING
        child,
        strict,
        (SELECT state FROM sooner.job WHERE seq = parent),
        (SELECT id FROM sooner.job WHERE seq = parent)
"""
# The CASE hides `open` from PostgreSQL. If it last saw the table empty, it would read the whole
# index of open edges for each generation.
_DESCENDANTS = """
    WITH RECURSIVE doomed (seq) AS (
        SELECT seq FROM sooner.job WHERE seq {in :seqs BIGINT}
        UNION
        SELECT child FROM doomed JOIN sooner.dependency ON parent {is doomed.seq}
        WHERE CASE WHEN strict THEN open END
    )
    SELECT child, (SELECT id FROM sooner.job WHERE seq = parent) FROM sooner.dependency
    WHERE parent {in SELECT seq FROM doomed} AND open AND strict
"""
_END = """
    UPDATE sooner.job SET state = :state, error = ending.error, finished_at = {now}
    FROM {rows seq BIGINT, error TEXT} AS ending
    WHERE job.seq {is ending.seq} AND job.finished_at IS NULL AND job.state <> 'running'
    RETURNING job.seq, linked, fold_key, CASE WHEN awaited THEN id END
"""

_FATES = {"failed": "failed", "cancelled": "was cancelled", "expired": "expired"}


def admit(session: Session, seqs: list[int]) -> None:
    """Count the parents of jobs that came in blocked, and let go those that have none left."""
    edges = session.query(_OPEN_EDGES, seqs=seqs)
    parents = sorted({parent for _, parent in edges})
    if parents:
        # This waits for a parent that is ending right now, without the lock.
        session.query(_LINK_PARENTS, seqs=parents)
        parents = sorted({*parents} - {*session.column(_UNFINISHED, seqs=parents)})
    counts = Counter(child for child, _ in edges)
    free = _add_blockers(session, [(seq, counts[seq] + 1) for seq in seqs])  # from -1
    _release(session, parents, free, keys=(), new=set(seqs))


def end_waiting(session: Session, errors: dict[int, Failure], state: State) -> int:
    """End the jobs that are not running, with all that follows, and count them."""
    ended = _end(session, errors, state)
    after_ends(session, ended)
    return len(ended)


def after_ends(session: Session, ended: list[Row], keys: Iterable[str] = ()) -> None:
    """Settle what waited for these jobs, whose rows start with `seq, linked, fold_key`."""
    seqs = [row[0] for row in ended if row[1]]
    if keyed := [row for row in ended if row[2] is not None]:
        seqs += share_outcomes(session, [row[0] for row in keyed])
    _release(session, seqs, [], {*keys, *(row[2] for row in keyed)}, new=set())


def _release(
    session: Session, parents: list[int], free: list[Row], keys: Iterable[str], new: set[int]
) -> None:
    """Take ended parents off their children's counts, and then the children that they doom."""
    while parents:
        met: Counter[int] = Counter()
        doomed: dict[int, Failure] = {}
        for child, strict, state, parent in session.query(_CLOSE_EDGES, seqs=parents):
            if state == "succeeded" or not strict:
                met[child] -= 1
            else:
                doomed[child] = _blame(parent, state)
        # All generations at once: a round trip for each would hold the lock for seconds.
        for child, parent in session.query(_DESCENDANTS, seqs=list(doomed)) if doomed else ():
            doomed.setdefault(child, _blame(parent, "cancelled"))
        parents = [row[0] for row in _end(session, doomed, "cancelled") if row[1]]
        free += _add_blockers(session, list(met.items()))
    keys = {*keys, *(key for _, _, key in free if key is not None)}
    place(session, [seq for seq, _, key in free if key is None], keys, new)


def _blame(parent: str, state: State | None) -> Failure:
    cause = f"job {parent}, which {_FATES[state]}" if state else "a job that is gone"
    return Failure("DependencyFailed", f"it depends on {cause}")


def _add_blockers(session: Session, changes: list[tuple[int, int]]) -> list[Row]:
    """Return the jobs that are left with none."""
    rows = session.query(_ADD_BLOCKERS, rows=changes) if changes else []
    return [row for row in rows if row[1] == 0]


def _end(session: Session, errors: dict[int, Failure], state: State) -> list[Row]:
    if not errors:
        return []
    rows = [(seq, error.to_json()) for seq, error in sorted(errors.items())]
    ended = session.query(_END, rows=rows, state=state)
    session.notification.ended.update(row[3] for row in ended if row[3] is not None)
    return ended
