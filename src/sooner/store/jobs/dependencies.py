"""Making jobs wait for other jobs: counting a new job's parents, and passing on a job's end.

A job with parents or keys is stored `blocked`. To *admit* it is to count its unfinished parents,
and to queue it if there are none. Each counted parent has an *open* edge to the job.

A job that others wait for is `linked`, and stays so after its end until all of them have been
told. That takes one short transaction for each batch, and any process can finish the work.
An edge is opened and closed only under the row locks of both of its jobs.
"""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from sooner.core.attempts import Failure
from sooner.core.records import State
from sooner.errors import Deadlock
from sooner.store.engines.database import Row, Session
from sooner.store.jobs.folding import place
from sooner.store.jobs.locking import BATCH, Keys, LockedJob, locked
from sooner.support.grouping import grouped

# Whoever ends a job tells this many batches of its dependents. Maintenance tells the rest.
PROMPT_BATCHES = 2

_PARENTS = """
    SELECT child, position, parent, strict FROM sooner.dependency
    WHERE child {in :seqs BIGINT} AND position >= 0
"""
_CHILDREN = """
    SELECT child, position, parent, strict,
        (SELECT fold_key FROM sooner.job WHERE seq = child),
        (SELECT lock_key FROM sooner.job WHERE seq = child),
        (SELECT state FROM sooner.job WHERE seq = parent)
    FROM sooner.dependency WHERE parent {in :seqs BIGINT} AND open LIMIT :batch
"""
_DESCENDANTS = """
    WITH RECURSIVE below (child, position, parent, strict) AS (
        SELECT child, position, parent, strict FROM sooner.dependency
        WHERE parent {in :seqs BIGINT} AND {filter strict AND open}
        UNION
        SELECT edge.child, edge.position, edge.parent, edge.strict
        FROM below JOIN sooner.dependency AS edge ON edge.parent {is below.child}
        WHERE {filter edge.strict AND edge.open}
    )
    SELECT * FROM below LIMIT :batch
"""
_SET_OPEN = """
    UPDATE sooner.dependency SET open = edge.open
    FROM {rows child BIGINT, position INTEGER, open BOOLEAN} AS edge
    WHERE dependency.child {is edge.child} AND dependency.position = edge.position
        AND dependency.open <> edge.open
    RETURNING 1
"""
_DUPLICATES = """
    SELECT seq FROM sooner.job
    WHERE folded_into {in :seqs BIGINT} AND finished_at IS NULL LIMIT :batch
"""
_ERRORS = "SELECT seq, error FROM sooner.job WHERE seq {in :seqs BIGINT}"
_ENDED = """
    SELECT seq, finished_at, fold_key, lock_key FROM sooner.job
    WHERE seq {in :seqs BIGINT} AND {filter linked AND finished_at IS NOT NULL}
"""

_FATES = {"failed": "failed", "cancelled": "was cancelled", "expired": "expired"}


class Edge(NamedTuple):
    child: int
    position: int
    parent: int
    strict: bool


class _Overtaken(Exception):
    """Another process has closed some of the same edges, so this batch must be rolled back."""


def parents_of(session: Session, seqs: list[int]) -> list[Edge]:
    return list(map(Edge._make, session.query(_PARENTS, seqs=seqs)))


def admit(session: Session, seqs: list[int], edges: list[Edge], keys: Keys) -> list[LockedJob]:
    """Count each new blocked job's unfinished parents, and queue it if nothing else blocks it."""
    with locked(session, {*seqs, *(edge.parent for edge in edges)}, keys) as jobs:
        admitted = [j for j in map(jobs.get, seqs) if j and j.waiting and not j.is_admitted]
        for job in admitted:
            job.pending, job.blocked_by, job.just_admitted = 0, "", True
        opened = []
        for edge in sorted(edges):
            if (child := jobs.get(edge.child)) and child.just_admitted:
                parent = jobs.get(edge.parent)
                if parent and parent.finished_at is None:
                    parent.linked, child.pending = True, child.pending + 1
                elif edge.strict and child.waiting and (not parent or parent.state != "succeeded"):
                    _cancel_dependent(child, parent)
                opened.append((*edge[:2], bool(parent and parent.finished_at is None)))
        if opened:
            session.query(_SET_OPEN, rows=opened)
        place(session, jobs.values(), keys)
    return admitted


def admit_all(session: Session, jobs: Sequence[Row], edges: list[Edge]) -> list[LockedJob]:
    """In batches, queue the new jobs that nothing blocks. Each is (seq, coalescing key, lock)."""
    by_child, admitted = grouped(sorted(edges), lambda edge: edge.child), []
    for start in range(0, len(jobs), BATCH):
        some = jobs[start : start + BATCH]
        seqs, keys = [job[0] for job in some], Keys.of(job[1:] for job in some)
        admitted += admit(session, seqs, [edge for seq in seqs for edge in by_child[seq]], keys)
    return admitted


def admit_stored(session: Session, jobs: Sequence[Row]) -> None:
    """Queue new, committed jobs that nothing blocks. If a parent failed, cancel dependents."""
    if jobs:
        admitted = admit_all(session, jobs, parents_of(session, [job[0] for job in jobs]))
        propagate(session, ended_among(admitted), PROMPT_BATCHES)


def end_waiting(
    session: Session, seqs: Collection[int], state: State, error: Callable[[LockedJob], str | None]
) -> int:
    """Give the final `state` to each waiting job for which `error` returns a text. Count them."""
    if not seqs:
        return 0
    with locked(session, seqs, Keys(Keys.read(session, seqs).folds)) as jobs:
        ended = {job: e for job in map(jobs.get, seqs) if job and job.waiting and (e := error(job))}
        for job, text in ended.items():
            job.end(state, text)
    propagate(session, ended_among(ended), PROMPT_BATCHES)
    return len(ended)


def ended_among(jobs: Iterable[LockedJob]) -> list[int]:
    """Return the row numbers of the finished jobs that other jobs may still be waiting for."""
    return [job.seq for job in jobs if job.linked and job.finished_at is not None]


def propagate(session: Session, seqs: list[int], batches: float = math.inf) -> list[int]:
    """Unblock or cancel the jobs that wait for the finished ones in `seqs`, and so on downwards.

    Stop after about `batches` * BATCH jobs have changed, and return the jobs still to be handled.
    """
    while seqs and batches > 0:
        changed = 0
        with suppress(_Overtaken, Deadlock), session.group(durable=False):
            jobs = _propagate(session, seqs[:BATCH])
            seqs, changed = ended_among(jobs) + seqs[BATCH:], len(jobs)
        batches -= max(changed / BATCH, 0.1)
    return seqs


def _propagate(session: Session, seqs: list[int]) -> list[LockedJob]:
    if not (ended := session.query(_ENDED, seqs=seqs)):
        return []
    seqs, keyed = [row[0] for row in ended], [row[0] for row in ended if row[2]]
    children = session.query(_CHILDREN, seqs=seqs, batch=BATCH)
    duplicates = session.column(_DUPLICATES, seqs=keyed, batch=BATCH) if keyed else []
    keys = Keys.of([*(row[2:] for row in ended), *(row[4:6] for row in children)])
    edges = [row[:4] for row in children]
    # A child that needed its parent to succeed is about to be cancelled, as are its own children.
    # Those generations are read now, or a long chain would take a transaction for each job.
    if cancelled := [row[0] for row in children if row[3] and row[6] != "succeeded"]:
        edges += session.query(_DESCENDANTS, seqs=cancelled, batch=BATCH)

    wanted = {*seqs, *duplicates, *(edge[0] for edge in edges)}
    with locked(session, wanted, keys, durable=False) as jobs:
        _release(session, jobs, set(map(Edge._make, edges)))
        _share_outcomes(session, jobs, duplicates)
        place(session, jobs.values(), keys)
        if len(children) < BATCH and len(duplicates) < BATCH:
            for seq, finished_at, *_ in ended:
                if seq in jobs and jobs[seq].finished_at == finished_at:  # not retried since
                    jobs[seq].linked = False
    return [job for job in jobs.values() if job.seq in wanted]


def _release(session: Session, jobs: dict[int, LockedJob], edges: Collection[Edge]) -> None:
    """Lower each child's count of unfinished parents, or cancel it if a required parent failed."""
    by_parent = grouped(sorted(edges), lambda edge: edge.parent)
    parents, closed = [job for job in jobs.values() if job.finished_at is not None], []
    for parent in parents:  # grows as we go: a cancelled child may have children of its own
        for edge in by_parent[parent.seq]:
            closed.append((*edge[:2], False))
            child = jobs.get(edge.child)
            if child and edge.position < 0:  # the "child" is a flow that waits for this job
                child.joining -= 1
                if child.suspended and child.waiting and child.has_joined:
                    child.resume()
            elif child and child.waiting and child.pending > 0:
                child.pending -= 1
                if edge.strict and parent.state != "succeeded":
                    _cancel_dependent(child, parent)
                    parents.append(child)
    if closed and len(session.query(_SET_OPEN, rows=closed)) < len(closed):
        raise _Overtaken


def _cancel_dependent(child: LockedJob, parent: LockedJob | None) -> None:
    cause = f"job {parent.id}, which {_FATES[parent.state]}" if parent else "a job that is gone"
    child.end("cancelled", Failure("DependencyFailed", f"it depends on {cause}").to_json())
    child.blocked_by = "parents"
    child.cancelled_by = (parent.cancelled_by or parent.seq) if parent else None


def _share_outcomes(session: Session, jobs: dict[int, LockedJob], duplicates: list[int]) -> None:
    """Copy to coalesced calls the final state and short error of the job that ran for them."""
    pairs = [
        (job, primary)
        for job in map(jobs.get, duplicates)
        if job and job.waiting
        if (primary := jobs.get(job.folded_into or 0)) and primary.finished_at is not None
    ]
    errors = session.mapping(_ERRORS, seqs={primary.seq for _, primary in pairs}) if pairs else {}
    briefs = {seq: whole.brief() for seq, e in errors.items() if (whole := Failure.from_json(e))}
    for job, primary in pairs:
        job.end(primary.state, briefs.get(primary.seq))
        job.finished_at = primary.finished_at
