"""Adding jobs: all or none of a list, once each, in the caller's transaction if there is one."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress

from sooner.core.records import NewJob, State, first_state, fold_key
from sooner.errors import IdConflict, JobNotFound, StoreUnavailable
from sooner.store.engines.database import Session, StorePart, despite_deadlocks
from sooner.store.jobs import dependencies
from sooner.store.jobs.dependencies import Edge
from sooner.store.jobs.folding import assign_series, keep_old_digests
from sooner.store.jobs.inserts import insert
from sooner.store.jobs.locking import BATCH, IS_PRIMARY, Keys
from sooner.store.transactions.outbox import Outbox

# Given a task's name and two payloads, this says whether they hold the same arguments.
SameArguments = Callable[[str, str, str], bool]

_LOOK_UP = """
    SELECT id, state, task, payload, blocked_by = 'confirmation'
    FROM sooner.job WHERE id {in :ids TEXT}
"""
# A job that another transaction has stored ahead of its commit must now outlive that one's
# rollback. So count this transaction too or, if this enqueue awaits no commit, confirm the job.
_JOIN_UNCONFIRMED = """
    UPDATE sooner.job
    SET pending = CASE WHEN :unconfirmed THEN pending + 1 ELSE 0 END,
        blocked_by = CASE WHEN :unconfirmed THEN blocked_by ELSE 'admission' END
    WHERE id {in :ids TEXT} AND blocked_by = 'confirmation' AND {filter state = 'blocked'}
"""
# The lock keeps a parent from being pruned before its child commits, and blocks nothing else.
_PARENTS = "SELECT id, seq FROM sooner.job WHERE id {in :ids TEXT} {for key share}"
_PRIMARY_STATES = f"SELECT state FROM sooner.job WHERE fold_key {{in :keys TEXT}} AND {IS_PRIMARY}"
# Of the jobs that share a coalescing key or a lock, at most one becomes ready.
_READY_ON_COMMIT = f"""
    SELECT DISTINCT coalesce(fold_key, lock_key, id) FROM sooner.job AS new
    WHERE state = 'blocked' AND blocked_by = 'confirmation'
        AND {{filter queue = :queue}} AND {{filter ready_at <= {{now}}}}
        AND NOT EXISTS (SELECT 1 FROM sooner.dependency WHERE child = new.seq)
        AND NOT EXISTS (
            SELECT 1 FROM sooner.job
            WHERE fold_key = new.fold_key AND {IS_PRIMARY} AND {{filter state = 'ready'}}
        )
"""
_LINK = """
    INSERT INTO sooner.dependency (child, position, parent, strict)
    SELECT * FROM {rows child BIGINT, position INTEGER, parent BIGINT, strict BOOLEAN} AS edge
"""


class Inserter(StorePart):
    def __call__(
        self,
        jobs: Sequence[NewJob],
        *,
        connection: object = None,
        same: SameArguments = lambda task, one, other: one == other,
        only_if: Callable[[Session], bool] | None = None,
        then: Callable[[list[str], Session], None] | None = None,
        outbox: Outbox | None = None,
    ) -> dict[str, State]:
        """Store the jobs. Return the states of those that existed or were checked for blockers.

        `only_if` runs first in the same transaction; if it returns False, nothing is stored. `then`
        runs after the insert, with the new jobs' ids. With an `outbox`, the jobs stay blocked until
        the caller's transaction on another database has committed.
        """
        for job in jobs if outbox else ():
            job.unconfirmed = True
        # Jobs whose id the caller chose, or that may wait for others, need more than one INSERT.
        special = [job for job in jobs if job.named or first_state(job) == "blocked"]

        def add(repeat: bool) -> dict[str, State]:
            opened = self._db.session() if connection is None else self._db.borrow(connection)
            with opened as session:
                if jobs and not (special or only_if or then):
                    insert(session, jobs)
                    return {}
                keep_old_digests(session, special)
                assign_series(session, special)
                locks = _keys_to_lock(special) if special and connection is None else ()
                with session.transaction(*locks):
                    if any(job.named for job in special):  # an open transaction may hold an id
                        session.limit_lock_waits()
                    if repeat:  # after a deadlock, take a lock so that repeats run one at a time
                        session.query("SELECT {take_turns sooner.job}")
                    if (only_if and not only_if(session)) or not jobs:
                        return {}
                    added: dict[str, int] = dict(insert(session, jobs, if_new=bool(special)))
                    if then:
                        then(list(added) if special else [job.id for job in jobs], session)
                    if not special:
                        return {}
                    repeats, blocked = _sort_out(special, added)
                    states = _look_up(session, repeats, added, same) if repeats else {}
                    edges = _add_edges(session, blocked, added)
                    if connection is not None or outbox:  # unblocked after the caller's commit
                        return states
                    # Check and unblock only BATCH jobs here, so as not to lock parents for long.
                    # But if any job coalesces, do all: none may run before its duplicates merge.
                    rows = [(added[job.id], fold_key(job), job.lock) for job in blocked]
                    first = len(rows) if any(row[1] for row in rows) else BATCH
                    admitted = dependencies.admit_all(session, rows[:first], edges)
                with suppress(StoreUnavailable):  # on failure, a worker unblocks the rest later
                    dependencies.admit_stored(session, rows[first:])
                    dependencies.propagate(session, dependencies.ended_among(admitted))
            return states | {job.id: job.state for job in admitted}

        states = despite_deadlocks(add) if connection is None else add(False)
        if outbox:
            outbox.stored[self._db].update({job.id for job in jobs})
        return states

    def ready_primaries(self, jobs: Sequence[NewJob]) -> int:
        """Count the stored, ready jobs that have the same coalescing key as one of `jobs`."""
        if not (keys := {fold_key(job) for job in jobs if job.coalesce is not None}):
            return 0
        return self._db.column(_PRIMARY_STATES, keys=keys).count("ready")

    def ready_on_commit(self, queue: str) -> set[str]:
        """Name the jobs that will be ready once their callers' commits are confirmed.

        A job is named by its coalescing key, or else by its lock, or else by its id.
        """
        return set(self._db.column(_READY_ON_COMMIT, queue=queue))


def _keys_to_lock(jobs: list[NewJob]) -> frozenset[str]:
    """Return the jobs' coalescing and `lock=` keys, to be locked as the transaction begins.

    Return none if the insert may be slow: the list is long, or a chosen id may be locked elsewhere.
    """
    if len(jobs) > BATCH or any(job.named for job in jobs):
        return frozenset()
    return Keys.of((fold_key(job), job.lock) for job in jobs).names


def _look_up(
    session: Session, repeats: list[NewJob], added: Collection[str], same: SameArguments
) -> dict[str, State]:
    """Return the states of jobs whose ids already exist. Raise if task or arguments differ."""
    ids = {job.id for job in repeats}
    stored = {row[0]: row for row in session.query(_LOOK_UP, ids=ids)}
    if unconfirmed := [id_ for id_, row in stored.items() if row[4] and id_ not in added]:
        session.query(_JOIN_UNCONFIRMED, ids=unconfirmed, unconfirmed=repeats[0].unconfirmed)
        stored = {row[0]: row for row in session.query(_LOOK_UP, ids=ids)}  # some may be gone now
    for job in repeats:
        if job.id not in stored:
            raise IdConflict(f"job {job.id!r} was pruned as it was enqueued again; try once more")
        task, payload = stored[job.id][2:4]
        if task != job.kind.task or not same(task, payload, job.payload):
            what = "other arguments" if task == job.kind.task else f"task {task}"
            raise IdConflict(
                f"cannot enqueue {job.kind.task}: id {job.id!r} belongs to a job with {what}"
            )
    for job in repeats:
        job.existed = True
    return {id_: row[1] for id_, row in stored.items()}


def _sort_out(jobs: list[NewJob], added: dict[str, int]) -> tuple[list[NewJob], list[NewJob]]:
    """Return two lists: the jobs whose ids already existed, and the new jobs stored as blocked."""
    repeats, blocked, seen = [], [], set()
    for job in jobs:
        if job.id not in added or job.id in seen:
            repeats.append(job)
        elif first_state(job) == "blocked":
            blocked.append(job)
        seen.add(job.id)
    return repeats, blocked


def _add_edges(session: Session, jobs: list[NewJob], added: dict[str, int]) -> list[Edge]:
    parents = {parent for job in jobs for parent in job.after}
    if not parents:
        return []
    seqs = session.mapping(_PARENTS, ids=parents)
    edges = []
    for job in jobs:
        for position, parent in enumerate(job.after):
            # A parent comes before its child, even within one list, so there can be no cycle.
            if parent not in seqs or (parent in added and added[parent] >= added[job.id]):
                raise JobNotFound(f"cannot enqueue {job.kind.task}: after= names no job {parent!r}")
            edges.append(Edge(added[job.id], position, seqs[parent], job.strict))
    session.query(_LINK, rows=edges)
    return edges
