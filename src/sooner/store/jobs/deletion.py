"""Deleting finished jobs, with all their rows, unless another job still needs them."""

from collections import defaultdict
from collections.abc import Collection

from sooner.core.records import State
from sooner.store.engines.database import Session

# `_NEEDED` cannot see a child that is still in a caller's transaction. That transaction has locked
# the parent, though, so the parent is skipped here.
_FINISHED = """
    SELECT seq, state FROM sooner.job
    WHERE seq {in :seqs BIGINT} AND {filter finished_at IS NOT NULL AND NOT linked} {for delete}
"""
# A dependent needs its parents until it has succeeded, as a retry reads them again. A flow needs
# its children for as long. A duplicate needs the job that holds its result.
_NEEDED = """
    SELECT parent, child, state FROM sooner.dependency JOIN sooner.job ON seq {is child}
    WHERE parent {in :seqs BIGINT} AND state <> 'succeeded'
    UNION ALL
    SELECT folded_into, seq, state FROM sooner.job
    WHERE folded_into {in :seqs BIGINT} AND state = 'succeeded'
"""
# The tables that hold a job's rows, each with the column that has its seq.
_PARTS = {"job": "seq", "dependency": "child"}
_PARTS |= dict.fromkeys(("attempt", "journal", "message", "progress", "event"), "job")


def delete_unneeded(
    session: Session, seqs: Collection[int], states: Collection[State], *, pruning: bool = False
) -> list[int]:
    """Delete those of `seqs` that ended in `states` and that no job still needs. Return them."""
    with session.transaction():
        ended = {seq for seq, state in session.query(_FINISHED, seqs=seqs) if state in states}
        deleted = ended - still_needed(session, ended, pruning=pruning)
        for table, column in _PARTS.items():
            sql = f"DELETE FROM sooner.{table} WHERE {column} {{in :seqs BIGINT}}"
            session.query(sql, seqs=deleted)
    return list(deleted)


def still_needed(session: Session, seqs: set[int], *, pruning: bool = False) -> set[int]:
    """Return the jobs that must stay if all the others of `seqs` are deleted.

    A cancelled job counts as needing its parents only when `pruning`, not in a manual delete.
    """
    needs: defaultdict[int, set[int]] = defaultdict(set)
    for parent, child, state in session.query(_NEEDED, seqs=seqs):
        if pruning or state != "cancelled":
            needs[child].add(parent)
    staying, needed = [child for child in needs if child not in seqs], set[int]()
    for child in staying:  # grows as we go: a parent that is kept keeps its own parents too
        staying += needs[child] - needed
        needed |= needs[child]
    return needed
