"""The edges between a flow and the jobs that it enqueues or joins.

They are dependencies of the flow, at negative positions, so those jobs are kept for as long as it
may need them. An edge is open while the flow waits for it, and `job.joining` counts the open ones.
"""

from collections.abc import Collection, Sequence

from sooner.errors import InvalidInput
from sooner.store.engines.database import Session
from sooner.store.locking import BATCH, locked
from sooner.store.records import Claim, State

_ADD = """
    INSERT INTO sooner.dependency (child, position, parent, strict, own)
    SELECT :flow, coalesce((
        SELECT min(position) FROM sooner.dependency WHERE child = :flow AND position < 0
    ), 0) - new.number, new.parent, FALSE, :own
    FROM {rows number INTEGER, parent BIGINT} AS new
"""
_SEQS = "SELECT seq FROM sooner.job WHERE id {in :ids TEXT}"
_OPEN = "SELECT parent FROM sooner.dependency WHERE child = :flow AND position < 0 AND open"
# The sums keep an engine from reading all of the flow's edges for each batch.
_OURS = "parent {in :seqs BIGINT} AND child + 0 = :flow AND position + 0 < 0"
_EDGES = f"SELECT parent, open FROM sooner.dependency WHERE {_OURS}"
_SET = f"UPDATE sooner.dependency SET open = :open WHERE {_OURS}"
_CHILDREN = """
    SELECT seq, id, state, open FROM sooner.dependency JOIN sooner.job ON seq {is parent}
    WHERE child {in :seqs BIGINT} AND position < 0 AND own
"""


def adopt(flow: int, ids: Collection[str], session: Session) -> None:
    """Record the jobs that a step has just enqueued as its flow's own children."""
    _add(session, flow, sorted(session.column(_SEQS, ids=list(ids))), own=True)


def watch(session: Session, claim: Claim, ids: Collection[str]) -> None:
    """Open the flow's edges to those of these jobs that have not ended, and close its others."""
    wanted = set(session.column(_SEQS, ids=list(ids)))
    seqs = sorted(wanted ^ set(session.column(_OPEN, flow=claim.seq)))
    for start in range(0, len(seqs), BATCH):
        _watch(session, claim, seqs[start : start + BATCH], wanted)


def children(
    session: Session, flows: Collection[int], states: Collection[State], *, awaited_only: bool
) -> dict[int, str]:
    """Return the ids of these flows' own children in these states, by seq."""
    rows = session.query(_CHILDREN, seqs=list(flows))
    return {r[0]: r[1] for r in rows if r[2] in states and (r[3] or not awaited_only)}


def _watch(session: Session, claim: Claim, seqs: list[int], wanted: set[int]) -> None:
    with locked(session, [claim.seq, *seqs]) as jobs:
        if (flow := jobs.get(claim.seq)) is None or flow.token != claim.token:
            return
        pending = [jobs[s] for s in seqs if s in wanted and s in jobs and not jobs[s].finished_at]
        for job in pending:
            keys = {job.lock_key, job.fold_key} & {flow.lock_key, flow.fold_key} - {None}
            if job is flow or (keys and job.folded_into in (None, flow.seq)):
                raise InvalidInput(
                    f"cannot join job {job.id}, which cannot end before this job has:"
                    " it is this job, or has its lock or its coalescing key"
                )
            job.linked = True
        edges = session.mapping(_EDGES, flow=flow.seq, seqs=seqs)
        _add(session, flow.seq, [job.seq for job in pending if job.seq not in edges], own=False)
        opened = [job.seq for job in pending if not edges.get(job.seq)]
        closed = [seq for seq, is_open in edges.items() if is_open and seq not in wanted]
        for changed, is_open in ((opened, True), (closed, False)):
            if changed:
                session.query(_SET, flow=flow.seq, seqs=changed, open=is_open)
        flow.joining += len(opened) - len(closed)


def _add(session: Session, flow: int, seqs: Sequence[int], *, own: bool) -> None:
    if seqs:
        session.query(_ADD, flow=flow, own=own, rows=list(enumerate(seqs, 1)))
