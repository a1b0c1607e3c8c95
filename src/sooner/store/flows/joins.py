"""The edges between a flow and the jobs that it enqueues or joins.

They are dependencies of the flow, at negative positions, so those jobs are kept for as long as it
may need them. An edge is open while the flow waits for it, and `job.joining` counts the open ones.
"""

from collections.abc import Collection, Sequence

import msgspec

from sooner.core.attempts import Claim
from sooner.core.records import RETRYABLE, State
from sooner.errors import InvalidInput
from sooner.store.engines.database import Session
from sooner.store.jobs.locking import BATCH, FIRST_FOR_LOCK, IS_PRIMARY, locked

MAX_DEPTH = 100  # jobs that wait in turn, through which a deadlock is looked for

_ADD = """
    INSERT INTO sooner.dependency (child, position, parent, strict, own)
    SELECT :flow, coalesce((
        SELECT min(position) FROM sooner.dependency WHERE child = :flow AND position < 0
    ), 0) - new.number, new.parent, FALSE, :own
    FROM {rows number INTEGER, parent BIGINT} AS new
"""
_SEQS = "SELECT seq FROM sooner.job WHERE id {in :ids TEXT}"
_UNKEPT = f"""
    {_SEQS} AND NOT EXISTS (
        SELECT 1 FROM sooner.dependency
        WHERE parent {{is job.seq}} AND child + 0 = :flow AND position + 0 < 0
    )
"""
_OPEN = "SELECT parent FROM sooner.dependency WHERE child = :flow AND position < 0 AND open"
# The sums keep an engine from reading all of the flow's edges for each batch.
_OURS = "parent {in :seqs BIGINT} AND child + 0 = :flow AND position + 0 < 0"
_EDGES = f"SELECT parent, open FROM sooner.dependency WHERE {_OURS}"
_SET = f"UPDATE sooner.dependency SET open = :open WHERE {_OURS}"
_CHILDREN = """
    SELECT seq, id, state FROM sooner.dependency JOIN sooner.job ON seq {is parent}
    WHERE child {in :seqs BIGINT} AND position < 0 AND own
"""
_CAUGHT = """
    SELECT result FROM sooner.journal
    WHERE job {in :seqs BIGINT} AND kind = 'join' AND error IS NOT NULL AND result IS NOT NULL
"""
_RESUME_AT = """
    UPDATE sooner.job SET resume_at_joining = :left
    WHERE seq = :seq AND token = :token AND resume_at_joining <> :left
"""
_WAITERS = """
    SELECT seq, folded_into, fold_key, CASE WHEN behind THEN lock_key END FROM sooner.job
    WHERE seq {in :seqs BIGINT} AND CASE WHEN finished_at IS NULL THEN TRUE END
"""
_AWAITED = """
    SELECT parent FROM sooner.dependency
    WHERE child {in :seqs BIGINT} AND CASE WHEN open THEN TRUE END
"""
_KEY_HOLDERS = f"""
    SELECT fold_key, seq FROM sooner.job
    WHERE fold_key {{in :keys TEXT}} AND {IS_PRIMARY}
        AND flow_since IS NOT NULL AND (state <> 'blocked' OR suspended)
"""
_DEPENDENTS_AHEAD = """
    {each name TEXT, seq BIGINT |
        SELECT seq FROM sooner.job
        WHERE lock_key = each.name AND folded_into IS NULL AND finished_at IS NULL
            AND seq < each.seq AND unmet > 0
    }
"""


def adopt(flow: int, ids: Collection[str], session: Session) -> None:
    """Record the jobs that a step has just enqueued as its flow's own children."""
    _add(session, flow, sorted(session.column(_SEQS, ids=list(ids))), own=True)


def keep(session: Session, claim: Claim, ids: Collection[str]) -> None:
    """Keep jobs that the flow is about to join from being pruned, as its own children are."""
    seqs = sorted(session.column(_UNKEPT, flow=claim.seq, ids=list(ids)))
    for start in range(0, len(seqs), BATCH):
        with locked(session, [claim.seq, *(batch := seqs[start : start + BATCH])]) as jobs:
            if claim.seq in jobs:
                edges = session.mapping(_EDGES, flow=claim.seq, seqs=batch)
                new = [seq for seq in batch if seq in jobs and seq not in edges]
                _add(session, claim.seq, new, own=False)


def watch(session: Session, claim: Claim, groups: Collection[Collection[str]]) -> None:
    """Open the flow's edges to the unfinished jobs of each of its joins, and close its others.

    No join can be over until as many have ended as the smallest group holds.
    """
    wanted = set(session.column(_SEQS, ids=[id_ for group in groups for id_ in group]))
    left = max(0, len(wanted) - min(map(len, groups), default=0))
    session.query(_RESUME_AT, seq=claim.seq, token=claim.token, left=left)
    seqs = sorted(wanted ^ set(session.column(_OPEN, flow=claim.seq)))
    for start in range(0, len(seqs), BATCH):
        _watch(session, claim, seqs[start : start + BATCH], wanted)
    # After the commits above, so that of two flows that close a circle at once, one sees it.
    if _waits_for_itself(session, claim.seq):
        raise InvalidInput(
            "cannot join a job that cannot end before this one has: it, or a job that it waits"
            " for, joins this job, or has its lock or its coalescing key"
        )


def children(session: Session, flows: Collection[int], states: Collection[State]) -> dict[int, str]:
    """Return the ids of these flows' own children in these states, by seq."""
    rows = session.query(_CHILDREN, seqs=list(flows))
    return {seq: id_ for seq, id_, state in rows if state in states}


def children_to_retry(session: Session, flows: Collection[int]) -> dict[int, str]:
    """A child whose failure its flow has caught is left out: the flow has gone on without it."""
    found = children(session, flows, RETRYABLE)
    lists = session.column(_CAUGHT, seqs=list(flows)) if found else []
    caught = {id_ for ids in lists for id_ in msgspec.json.decode(ids)}
    return {seq: id_ for seq, id_ in found.items() if id_ not in caught}


def _watch(session: Session, claim: Claim, seqs: list[int], wanted: set[int]) -> None:
    with locked(session, [claim.seq, *seqs]) as jobs:
        if (flow := jobs.get(claim.seq)) is None or flow.token != claim.token:
            return
        pending = [jobs[s] for s in seqs if s in wanted and s in jobs and not jobs[s].finished_at]
        for job in pending:
            job.linked = True
        edges = session.mapping(_EDGES, flow=flow.seq, seqs=seqs)
        _add(session, flow.seq, [job.seq for job in pending if job.seq not in edges], own=False)
        opened = [job.seq for job in pending if not edges.get(job.seq)]
        closed = [seq for seq, is_open in edges.items() if is_open and seq not in wanted]
        for changed, is_open in ((opened, True), (closed, False)):
            if changed:
                session.query(_SET, flow=flow.seq, seqs=changed, open=is_open)
        flow.joining += len(opened) - len(closed)


def _waits_for_itself(session: Session, flow: int) -> bool:
    if not session.value("SELECT linked FROM sooner.job WHERE seq = :flow", flow=flow):
        return False  # nothing waits for it
    seqs, seen = {flow}, set[int]()
    for _ in range(MAX_DEPTH):
        seen |= seqs
        awaited = _awaited_by(session, seqs)
        if flow in awaited or not (seqs := awaited - seen):
            break
    return flow in awaited


def _awaited_by(session: Session, seqs: Collection[int]) -> set[int]:
    """Return the jobs that these wait for: by an edge, as duplicates, or for a key or a lock."""
    waiters = session.query(_WAITERS, seqs=list(seqs))
    awaited = {*session.column(_AWAITED, seqs=[row[0] for row in waiters])}
    awaited |= {row[1] for row in waiters if row[1]}
    waiters = [row for row in waiters if not row[1]]  # a duplicate waits only for its primary
    if keys := {row[2] for row in waiters} - {None}:
        holders = session.mapping(_KEY_HOLDERS, keys=list(keys))
        awaited |= {holders[key] for seq, _, key, _ in waiters if holders.get(key, seq) != seq}
    if last := {lock: seq for seq, _, _, lock in sorted(waiters) if lock is not None}:
        awaited.update(session.column(FIRST_FOR_LOCK, each=[(name,) for name in last]))
        awaited.update(session.column(_DEPENDENTS_AHEAD, each=list(last.items())))
    return awaited


def _add(session: Session, flow: int, seqs: Sequence[int], *, own: bool) -> None:
    if seqs:
        session.query(_ADD, flow=flow, own=own, rows=list(enumerate(seqs, 1)))
