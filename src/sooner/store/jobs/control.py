"""Doing what an operator asks: cancel, retry, reschedule, delete, pause and resume."""

from collections.abc import Callable, Collection
from functools import partial

from msgspec.structs import replace

from sooner.core.attempts import Failure
from sooner.core.records import RETRYABLE, STATES, Due, Scope, Selection, State
from sooner.store.engines.database import Session, StorePart, despite_deadlocks
from sooner.store.flows import joins, restarts
from sooner.store.jobs import dependencies, folding
from sooner.store.jobs.deletion import delete_unneeded
from sooner.store.jobs.lines import lines_of
from sooner.store.jobs.locking import BATCH, Keys, locked
from sooner.store.queries.jobs import where
from sooner.store.sharing.shares import announce

_CANCELLED = Failure("Cancelled", "a caller withdrew it as it waited").to_json()

_IDS = "SELECT seq, id FROM sooner.job"
_KEEP_LAST_ATTEMPT = """
    INSERT INTO sooner.attempt (
        job, number, ready_at, started_at, finished_at, worker, ending, error, paused, retried_at,
        blocked_by
    )
    SELECT seq, attempt, ready_at, started_at, finished_at, worker, state, error, paused,
        retried_at, blocked_by
    FROM sooner.job WHERE seq {in :seqs BIGINT} AND started_at IS NOT NULL
"""
_REVIVE = """
    UPDATE sooner.job
    SET state = 'blocked', blocked_by = 'admission', pending = 0,
        ready_at = CASE WHEN ready_at > {now} THEN ready_at ELSE {now} END,
        retried_at = {now}, failures = 0, crashes = 0, losses = 0,
        behind = lock_key IS NOT NULL, cancelled_by = NULL,
        cancelling = FALSE, started_at = NULL, finished_at = NULL, expires_at = NULL,
        token = NULL, worker = NULL, lease_until = NULL, paused = NULL, split = NULL, probe = NULL,
        folded_into = CASE WHEN seq {in :folded BIGINT} THEN folded_into END,
        error = NULL, cause = NULL, refused_by = ''
    WHERE seq {in :seqs BIGINT}
"""
_UNFINISHED = "SELECT seq FROM sooner.job WHERE seq {in :seqs BIGINT} AND finished_at IS NULL"
_PAUSE = """
    INSERT INTO sooner.hold (reason, scope, name, worker, since)
    VALUES ('paused', :scope, :name, 0, {now})
    ON CONFLICT DO NOTHING RETURNING 1
"""
_RESUME = """
    UPDATE sooner.hold SET until = {now} WHERE scope = :scope AND name = :name AND until IS NULL
    RETURNING 1
"""

_Change = Callable[[Session, list[int]], list[int]]  # given seqs, it returns those that it changed


class Control(StorePart):
    """Each method returns how many jobs it changed, or whether it changed anything."""

    def cancel(self, selection: Selection) -> int:
        """Cancel unfinished jobs, and the children of any that are flows.

        A running job ends only once it stops, and a started flow once its clean-up steps have run.
        """
        selected, states = self._select(selection), selection.states or STATES
        cancelled = self._in_batches(selected, partial(_cancel, states), newest_first=True)
        self._cancel_children(selected)
        return len(cancelled)

    def retry(self, selection: Selection, restart: bool = False) -> int:
        """Requeue failed, expired and cancelled jobs, and flows' child jobs in those states.

        A job whose scheduled time is still in the future waits until that time.
        With `restart`, a flow drops its stored steps and its children, and runs from the top.
        """
        states = tuple(s for s in selection.states or STATES if s in RETRYABLE)
        generations = [self._select(replace(selection, states=states)) if states else {}]
        if restart:
            self._cancel_children(generations[0])
        else:
            with self._db.session() as session:
                generations += joins.descendants(session, generations[0], to_retry=True)
        revived: set[int] = set()
        for generation in reversed(generations):  # children first, or their flow would fail again
            revived |= self._in_batches(generation, partial(_retry, restart))
        return len(revived & generations[0].keys())

    def reschedule(self, id_: str, due: Due) -> int:
        """Change when a waiting job is due. For a coalesced call, move the job that runs for it."""
        return len(self._in_batches(self._select(Selection(ids=(id_,))), partial(_reschedule, due)))

    def delete(self, selection: Selection) -> int:
        """Delete finished jobs, except those that a dependent still needs."""
        selected, states = self._select(selection, external=True), selection.states or STATES
        return len(self._in_batches(selected, partial(_delete, states), newest_first=True))

    def pause(self, scope: Scope, name: str) -> bool:
        return self._switch(_PAUSE, scope, name)

    def resume(self, scope: Scope, name: str) -> bool:
        return self._switch(_RESUME, scope, name)

    def paused(self) -> set[tuple[Scope, str]]:
        return set(self._db.query("SELECT scope, name FROM sooner.hold WHERE until IS NULL"))

    def _switch(self, sql: str, scope: Scope, name: str) -> bool:
        with self._db.transaction() as session:
            session.notification.resync = True
            if scope == "tenant":  # wake workers that stopped looking at this tenant while paused
                lines = lines_of(session, [name]).items()
                announce(session, (("ready", kind, head.ready_at) for kind, head in lines))
            return bool(session.query(sql, scope=scope, name=name))

    def _select(self, selection: Selection, *, external: bool = False) -> dict[int, str]:
        """Map the selected jobs' row numbers to their ids. `external` includes Celery's jobs."""
        condition, parameters = where(selection)
        condition += "" if external else " AND external IS NULL"
        return self._db.mapping(f"{_IDS} WHERE {condition}", **parameters)

    def _cancel_children(self, flows: Collection[int]) -> None:
        """Cancel descendants one level at a time, as a flow can add children until cancelled."""
        while flows:
            with self._db.session() as session:
                flows = children = next(joins.descendants(session, flows), {})
            self._in_batches(children, partial(_cancel, STATES), newest_first=True)

    def _in_batches(
        self, ids: dict[int, str], change: _Change, *, newest_first: bool = False
    ) -> set[int]:
        """Apply `change` in batches. `newest_first` changes a job after those that wait for it."""
        seqs, changed = sorted(ids, reverse=newest_first), set[int]()
        for start in range(0, len(seqs), BATCH):
            changed.update(self._change(ids, seqs[start : start + BATCH], change))
        return changed

    def _change(self, ids: dict[int, str], seqs: list[int], change: _Change) -> list[int]:
        def attempt(repeat: bool) -> list[int]:
            with self._db.session() as session:
                # Check the ids again: SQLite may have reused a deleted job's row number (`seq`).
                found = session.query(_IDS + " WHERE seq {in :seqs BIGINT}", seqs=seqs)
                return change(session, [seq for seq, id_ in found if id_ == ids[seq]])

        return despite_deadlocks(attempt)


def _cancel(states: Collection[State], session: Session, seqs: list[int]) -> list[int]:
    keys = Keys.read(session, seqs)
    with session.transaction(*keys.names):
        # Also lock the job that runs for each coalesced call, so it cannot start during the cancel.
        with locked(session, seqs, keys) as jobs:
            chosen = [jobs[seq] for seq in seqs if seq in jobs and jobs[seq].state in states]
            chosen = [job for job in chosen if job.finished_at is None]
            withdrawn = [job for job in chosen if job.waiting and not job.flow]
            for job in withdrawn:
                job.end("cancelled", _CANCELLED)
            for job in chosen:
                job.cancelling = job.finished_at is None
                session.notification.resync |= job.state == "running"
                if job.cancelling and (job.suspended or job.state == "scheduled"):
                    job.resume()
            folding.place(session, jobs.values(), Keys())
        if primaries := [j.seq for j in withdrawn if j.fold_key and j.linked]:
            folding.hand_over(session, primaries)  # calls coalesced into these must still run
        if keys.folds:
            with locked(session, (), keys) as jobs:
                folding.place(session, jobs.values(), keys)
    dependencies.propagate(session, dependencies.ended_among(withdrawn))
    return [job.seq for job in chosen]


def _retry(restart: bool, session: Session, seqs: list[int]) -> list[int]:
    dependencies.propagate(session, seqs)  # tell dependents that the jobs ended, before the retry
    keys, edges = Keys.read(session, seqs), dependencies.parents_of(session, seqs)
    wanted = {*seqs, *(edge.parent for edge in edges)}
    with session.transaction(*keys.names), locked(session, wanted, Keys(keys.folds)) as jobs:
        seqs = [seq for seq in seqs if seq in jobs and jobs[seq].state in RETRYABLE]
        session.query(_KEEP_LAST_ATTEMPT, seqs=seqs)
        # A retried flow keeps its arguments, so calls that were coalesced into it stay coalesced.
        ends = {(seq, jobs[seq].finished_at) for seq in seqs if jobs[seq].flow}
        folded = [seq for seq in seqs if (jobs[seq].folded_into, jobs[seq].finished_at) in ends]
        session.query(_REVIVE, seqs=seqs, folded=folded)
        if restart:
            restarts.forget(session, seqs)
        admitted = dependencies.admit(session, seqs, edges, keys)
    dependencies.propagate(session, dependencies.ended_among(admitted))
    return session.column(_UNFINISHED, seqs=seqs)  # omit any that a failed parent cancelled again


def _reschedule(due: Due, session: Session, seqs: list[int]) -> list[int]:
    with locked(session, seqs, Keys(Keys.read(session, seqs).folds)) as jobs:
        runs = [jobs.get(jobs[seq].folded_into or seq) for seq in seqs if seq in jobs]
        waiting = [job for job in runs if job and job.waiting and not job.suspended]
        for job in waiting:
            folding.reschedule(job, job.now + due.delay if due.at is None else due.at)
    return [job.seq for job in waiting]


def _delete(states: Collection[State], session: Session, seqs: list[int]) -> list[int]:
    dependencies.propagate(session, seqs)
    return delete_unneeded(session, seqs, states)
