"""The edges between a flow and the jobs that it enqueues or joins.

They are dependencies of the flow, at negative positions, so those jobs are kept for as long as it
may need them. An edge is open while the flow waits for it, and `job.joining` counts the open ones.
"""

from collections.abc import Collection, Iterator

import msgspec

from sooner.core.attempts import Claim
from sooner.core.records import RETRYABLE
from sooner.errors import InvalidInput
from sooner.store.engines.database import Session
from sooner.store.jobs.locking import BATCH, FIRST_FOR_LOCK, IS_PRIMARY, locked

MAX_DEPTH = 100  # a search for a deadlock follows a chain of at most this many waiting jobs

_ADD = """
    INSERT INTO sooner.dependency (child, position, parent, strict, own)
    SELECT :flow, coalesce((
        SELECT min(position) FROM sooner.dependency WHERE child = :flow AND position < 0
    ), 0) - row_number() OVER (ORDER BY {sorted seq}), seq, FALSE, :own
    FROM sooner.job WHERE %s
"""
_ADD_BY_ID, _ADD_BY_SEQ = _ADD % "id {in :ids TEXT}", _ADD % "seq {in :seqs BIGINT}"
_SEQS = "SELECT seq FROM sooner.job WHERE id {in :ids TEXT}"
_UNKEPT = f"""
    {_SEQS} AND NOT EXISTS (
        SELECT 1 FROM sooner.dependency
        WHERE parent {{is job.seq}} AND {{filter child = :flow AND position < 0}}
    )
"""
_OPEN = "SELECT parent FROM sooner.dependency WHERE child = :flow AND position < 0 AND open"
_OURS = "parent {in :seqs BIGINT} AND {filter child = :flow AND position < 0}"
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
    WHERE seq {in :seqs BIGINT} AND {filter finished_at IS NULL}
"""
_AWAITED = "SELECT parent FROM sooner.dependency WHERE child {in :seqs BIGINT} AND {filter open}"
_KEY_HOLDERS = f"""
    SELECT fold_key, seq FROM sooner.job
    WHERE fold_key {{in :keys TEXT}} AND {IS_PRIMARY}
        AND flow_since IS NOT NULL AND (state <> 'blocked' OR blocked_by = 'suspension')
"""
_DEPENDENTS_AHEAD = """
    {each name TEXT, seq BIGINT |
        SELECT seq FROM sooner.job
        WHERE lock_key = each.name AND folded_into IS NULL AND finished_at IS NULL
            AND seq < each.seq AND pending > 0
    }
"""


def adopt(flow: int, ids: Collection[str], session: Session) -> None:
    """Record the jobs that a step has just enqueued as its flow's own children."""
    session.query(_ADD_BY_ID, flow=flow, ids=list(ids), own=True)


def keep(session: Session, claim: Claim, ids: Collection[str]) -> None:
    """Make the flow depend on the jobs that it is about to join, so that they are not pruned."""
    _link(session, claim, sorted(session.column(_UNKEPT, flow=claim.seq, ids=list(ids))), set())


def watch(session: Session, claim: Claim, groups: Collection[Collection[str]]) -> None:
    """Make the flow wait for exactly these jobs, and raise if that would deadlock.

    Each group is the unfinished jobs of one `join`. The flow is not woken until as many jobs have
    ended as the smallest group has, since no join can be over before then.
    """
    wanted = set(session.column(_SEQS, ids=[id_ for group in groups for id_ in group]))
    left = max(0, len(wanted) - min(map(len, groups), default=0))
    session.query(_RESUME_AT, seq=claim.seq, token=claim.token, left=left)
    _link(session, claim, sorted(wanted ^ set(session.column(_OPEN, flow=claim.seq))), wanted)
    # Check after `_link` has committed, so that if two flows join each other at once, one sees it.
    if _waits_for_itself(session, claim.seq):
        raise InvalidInput(
            "cannot join a job that cannot end before this one has: it, or a job that it waits"
            " for, joins this job, or has its lock or its coalescing key"
        )


def descendants(
    session: Session, flows: Collection[int], *, to_retry: bool = False
) -> Iterator[dict[int, str]]:
    """Yield the jobs that these flows enqueued, as {row number: id}, one generation at a time.

    With `to_retry`, only children that did not succeed are followed. A child whose failure its flow
    has caught is left out too, since the flow has gone on without it.
    """
    while rows := session.query(_CHILDREN, seqs=list(flows)):
        if to_retry:
            lists = session.column(_CAUGHT, seqs=list(flows))
            caught = {id_ for ids in lists for id_ in msgspec.json.decode(ids)}
            rows = [row for row in rows if row[2] in RETRYABLE and row[1] not in caught]
        yield (flows := {seq: id_ for seq, id_, _ in rows})


def _link(session: Session, claim: Claim, seqs: list[int], awaited: set[int]) -> None:
    """Make the flow depend on each of these jobs. It waits only for unfinished `awaited` ones."""
    for start in range(0, len(seqs), BATCH):
        with locked(session, [claim.seq, *(batch := seqs[start : start + BATCH])]) as jobs:
            if (flow := jobs.get(claim.seq)) is None or flow.token != claim.token:
                return
            edges = session.mapping(_EDGES, flow=flow.seq, seqs=batch)
            if new := [s for s in batch if s in jobs and s not in edges]:
                session.query(_ADD_BY_SEQ, flow=flow.seq, seqs=new, own=False)
            pending = [s for s in batch if s in awaited and s in jobs and not jobs[s].finished_at]
            for seq in pending:
                jobs[seq].linked = True
            opened = [seq for seq in pending if not edges.get(seq)]
            closed = [seq for seq, is_open in edges.items() if is_open and seq not in awaited]
            for changed, is_open in ((opened, True), (closed, False)):
                if changed:
                    session.query(_SET, flow=flow.seq, seqs=changed, open=is_open)
            flow.joining += len(opened) - len(closed)


def _waits_for_itself(session: Session, flow: int) -> bool:
    if not session.value("SELECT linked FROM sooner.job WHERE seq = :flow", flow=flow):
        return False  # no job waits for this flow, so there is no cycle
    seqs, seen = {flow}, set[int]()
    for _ in range(MAX_DEPTH):
        seen |= seqs
        awaited = _awaited_by(session, seqs)
        if flow in awaited or not (seqs := awaited - seen):
            break
    return flow in awaited


def _awaited_by(session: Session, seqs: Collection[int]) -> set[int]:
    """Return the jobs that these wait for, by a dependency, by coalescing, or for a lock."""
    waiters = session.query(_WAITERS, seqs=list(seqs))
    awaited = {*session.column(_AWAITED, seqs=[row[0] for row in waiters])}
    awaited |= {row[1] for row in waiters if row[1]}
    # A job that was coalesced into another waits only for that one.
    waiters = [row for row in waiters if not row[1]]
    if keys := {row[2] for row in waiters} - {None}:
        holders = session.mapping(_KEY_HOLDERS, keys=list(keys))
        awaited |= {holders[key] for seq, _, key, _ in waiters if holders.get(key, seq) != seq}
    if last := {lock: seq for seq, _, _, lock in sorted(waiters) if lock is not None}:
        awaited.update(session.column(FIRST_FOR_LOCK, each=[(name,) for name in last]))
        awaited.update(session.column(_DEPENDENTS_AHEAD, each=list(last.items())))
    return awaited
