"""Adding jobs: all or none of a list, once each, in the caller's transaction if there is one."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from itertools import groupby

from sooner.core.records import NewJob, State, first_state, fold_key
from sooner.errors import Deadlock, IdConflict, JobNotFound, StoreUnavailable
from sooner.store.engines.database import Database, Session
from sooner.store.engines.notation import chunks
from sooner.store.jobs import dependencies
from sooner.store.jobs.dependencies import Edge
from sooner.store.jobs.folding import assign_series
from sooner.store.jobs.inserts import insert
from sooner.store.jobs.locking import BATCH, IS_PRIMARY, Keys, LockedJob

TURN_PATIENCE_SECONDS = 30.0  # PostgreSQL undoes about one deadlocked list a second
TURN_POLL_SECONDS = 0.05
ROW_BYTES = 250  # about what a job takes in the store, apart from its arguments

SameArguments = Callable[[str, str, str], bool]  # a task's name, and two payloads

_LOOK_UP = "SELECT id, state, task, payload FROM sooner.job WHERE id {in :ids TEXT}"
# The lock keeps a parent from being pruned before its child commits, and holds up nothing else.
_PARENTS = "SELECT id, seq FROM sooner.job WHERE id {in :ids TEXT} {for key share}"
_PRIMARY_STATES = f"SELECT state FROM sooner.job WHERE fold_key {{in :keys TEXT}} AND {IS_PRIMARY}"
_LINK = """
    INSERT INTO sooner.dependency (child, position, parent, strict)
    SELECT * FROM {rows child BIGINT, position INTEGER, parent BIGINT, strict BOOLEAN} AS edge
"""


class _NotOurTurn(Exception):
    """Another list that deadlocked is being repeated."""


class Inserter:
    def __init__(self, db: Database) -> None:
        self._db = db

    def __call__(
        self,
        jobs: Sequence[NewJob],
        *,
        connection: object = None,
        same: SameArguments = lambda task, one, other: one == other,
        only_if: Callable[[Session], bool] | None = None,
        then: Callable[[list[str], Session], None] | None = None,
    ) -> dict[str, State]:
        """Store the jobs, and return the state of each whose state may not be `first_state`.

        `only_if` runs first in the same transaction, and can call the enqueue off. `then` runs
        after the insert, with the ids of the jobs that were added.
        """
        # Lists that give the same ids in another order can deadlock. Sorting them would prevent
        # it, but a list's order is its jobs' order. A caller's transaction is its own to repeat.
        add = partial(self._add, jobs, connection, same, only_if, then)
        if connection is None:
            with suppress(Deadlock):
                return add()
            # Repeats take turns, or they would meet again. The one whose turn it is may be waiting
            # for a caller's transaction, so the rest hold no connection and do not wait for ever.
            deadline = time.monotonic() + TURN_PATIENCE_SECONDS
            while time.monotonic() < deadline:
                with suppress(Deadlock, _NotOurTurn):
                    return add(in_turn=True)
                time.sleep(TURN_POLL_SECONDS)
        return add()

    def _add(
        self,
        jobs: Sequence[NewJob],
        connection: object,
        same: SameArguments,
        only_if: Callable[[Session], bool] | None,
        then: Callable[[list[str], Session], None] | None,
        *,
        in_turn: bool = False,
    ) -> dict[str, State]:
        opened = self._db.session() if connection is None else self._db.borrow(connection)
        distinct = {job.kind for job in jobs}
        special = [job for job in jobs if job.named or first_state(job) == "blocked"]
        named = any(job.named for job in special)
        parts = chunks(sizes := [len(job.payload) + len(job.meta or "") for job in jobs])
        atomic = special or only_if or len(parts) > 1 or any(kind.tenant for kind in distinct)
        # An insert with an id may wait for a caller's transaction, so it must hold no lock by then.
        # Nor may a long one, which would keep workers from those keys all the while.
        prompt = connection is None and len(jobs) <= BATCH
        lock = prompt and not named
        with opened as session, _begin(session, special, lock=lock) if atomic else nullcontext():
            if in_turn and not session.value("SELECT {try lock sooner.job}"):
                raise _NotOurTurn
            if (only_if and not only_if(session)) or not jobs:
                return {}
            session.check_room(sum(sizes) + ROW_BYTES * len(jobs))
            added: dict[str, int] = {}
            for part in parts:
                mixed = len(distinct) > 1
                added.update(insert(session, jobs[part], mixed=mixed, if_new=bool(special)))
            if then:
                then(list(added) if special else [job.id for job in jobs], session)
            if not special:
                return {}
            repeats, blocked = _sort_out(special, added)
            states = self._look_up(session, repeats, same)
            for job in repeats:
                job.existed = True
            edges = _add_edges(session, blocked, added)
            if connection is not None or not blocked:  # a worker admits a caller's, once committed
                return states
            # A long list must not keep its parents locked. But its duplicates fold before any runs.
            steps = _admissions(blocked, added, edges)
            at_once = len(steps) if any(job.coalesce is not None for job in blocked) else 1
            admitted = [job for step in steps[:at_once] for job in step(session)]
        states |= {job.id: job.state for job in admitted}
        if steps[at_once:] or dependencies.ended_among(admitted):
            # The jobs are stored, and any worker can finish this.
            with suppress(StoreUnavailable), self._db.session() as session:
                admitted += [job for step in steps[at_once:] for job in step(session)]
                states |= {job.id: job.state for job in admitted}
                if doomed := dependencies.ended_among(admitted):  # by a parent that had failed
                    dependencies.propagate(session, doomed)
                    states |= session.mapping(_LOOK_UP, ids=[job.id for job in blocked])
        return states

    def ready_primaries(self, jobs: Sequence[NewJob]) -> int:
        """Count the ready jobs that these would fold into."""
        if not (keys := {fold_key(job) for job in jobs if job.coalesce is not None}):
            return 0
        with self._db.session() as session:
            return session.column(_PRIMARY_STATES, keys=keys).count("ready")

    def _look_up(
        self, session: Session, repeats: list[NewJob], same: SameArguments
    ) -> dict[str, State]:
        """Return these jobs' states, once sure that each id which was taken is the same call's."""
        ids = {job.id for job in repeats}
        stored = {row[0]: row for row in session.query(_LOOK_UP, ids=ids)} if ids else {}
        for job in repeats:
            if job.id not in stored:
                raise IdConflict(
                    f"job {job.id!r} was pruned as it was enqueued again; try once more"
                )
            _, _, task, payload = stored[job.id]
            if task != job.kind.task or not same(task, payload, job.payload):
                what = "other arguments" if task == job.kind.task else f"task {task}"
                raise IdConflict(
                    f"cannot enqueue {job.kind.task}: id {job.id!r} belongs to a job with {what}"
                )
        return {id_: row[1] for id_, row in stored.items()}


def _begin(
    session: Session, special: list[NewJob], *, lock: bool
) -> AbstractContextManager[object]:
    assign_series(session, special)  # first, as the keys to lock depend on it
    return session.transaction(*(_keys(special).names if lock and special else ()))


def _sort_out(jobs: list[NewJob], added: dict[str, int]) -> tuple[list[NewJob], list[NewJob]]:
    """Return the jobs whose ids were taken, and the new ones that came in blocked."""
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


def _admissions(
    jobs: list[NewJob], added: dict[str, int], edges: list[Edge]
) -> list[Callable[[Session], list[LockedJob]]]:
    """Return calls that admit these jobs, a batch each."""
    by_child = {child: [*own] for child, own in groupby(edges, lambda edge: edge.child)}
    steps: list[Callable[[Session], list[LockedJob]]] = []
    for start in range(0, len(jobs), BATCH):
        some = jobs[start : start + BATCH]
        seqs = [added[job.id] for job in some]
        parents = [edge for seq in seqs for edge in by_child.get(seq, ())]
        steps.append(partial(dependencies.admit, seqs=seqs, edges=parents, keys=_keys(some)))
    return steps


def _keys(jobs: list[NewJob]) -> Keys:
    return Keys.of((fold_key(job), job.lock) for job in jobs)
