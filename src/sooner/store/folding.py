"""Putting unblocked jobs in line, with those of one coalescing key folded into one.

Everything here runs under the store's lock. For each key, at most one job runs and at most one
waits: the survivor. The others are `blocked` on it, and end as it does. A claim gives the
survivor the arguments of the newest of them.
"""

from collections import defaultdict
from collections.abc import Collection

from msgspec import Struct

from sooner.scheduling.kind import Kind
from sooner.store import kinds
from sooner.store.engines.database import Session
from sooner.store.kinds import kind_id
from sooner.store.records import State

# A job that has started can no longer expire, and so neither can one that stands for it.
_COLUMNS = f"""
    seq, state, ready_at, CASE WHEN attempt = 0 THEN expires_at END, failures, fold_key, {{now}},
    {kinds.COLUMNS}
"""
_UNBLOCKED = f"SELECT {_COLUMNS} FROM sooner.job WHERE seq {{in :seqs BIGINT}}"
# The job of a key that runs, and the one that waits. This is the condition of their index.
IS_TWIN = "fold_key IS NOT NULL AND folded_into IS NULL AND unmet = 0 AND finished_at IS NULL"
# The row locks keep a worker from claiming a survivor while a newer job is folded into it.
_TWINS = f"""
    SELECT {_COLUMNS} FROM sooner.job WHERE fold_key {{in :keys TEXT}} AND {IS_TWIN} {{for update}}
"""
_PLACE = """
    UPDATE sooner.job
    SET state = placed.state, kind = placed.kind, ready_at = placed.ready_at,
        expires_at = placed.expires_at, failures = placed.failures,
        priority = placed.priority, size_bin = placed.size_bin,
        due_at = CASE WHEN due_at > placed.ready_at THEN placed.ready_at ELSE due_at END
    FROM {rows
        seq BIGINT, state TEXT, kind BIGINT, priority INTEGER, size_bin INTEGER,
        ready_at FLOAT, expires_at FLOAT, failures INTEGER
    } AS placed
    WHERE job.seq {is placed.seq}
"""
_FOLD = """
    UPDATE sooner.job SET state = 'blocked', folded_into = fold.survivor
    FROM {rows seq BIGINT, survivor BIGINT} AS fold
    WHERE job.seq {is fold.seq}
"""
_FOLDED = """
    SELECT seq, folded_into FROM sooner.job
    WHERE folded_into {in :seqs BIGINT} AND finished_at IS NULL
"""
_UNFOLD = """
    UPDATE sooner.job SET folded_into = NULL
    WHERE finished_at IS NULL AND folded_into {in
        SELECT seq FROM sooner.job WHERE seq {in :seqs BIGINT} AND state <> 'running'
    }
"""
# The job whose arguments, and so whose parents, a run of `job` is given. A cancel that
# comes once it has started changes neither.
NEWEST_CALL = """
    coalesce((
        SELECT seq FROM sooner.job AS folded
        WHERE folded.folded_into = job.seq
            AND (folded.state <> 'cancelled' OR folded.finished_at > job.started_at)
        ORDER BY folded.seq DESC LIMIT 1
    ), job.seq)
"""
_NEWEST = f"""
    SELECT seq, (SELECT payload FROM sooner.job AS newest WHERE newest.seq = {NEWEST_CALL})
    FROM sooner.job WHERE seq {{in :seqs BIGINT}}
"""
_SHARE = """
    UPDATE sooner.job
    SET (state, result, error, finished_at) = (
        SELECT state, result, error, finished_at
        FROM sooner.job AS survivor WHERE survivor.seq = job.folded_into
    )
    WHERE folded_into {in :seqs BIGINT} AND finished_at IS NULL
    RETURNING seq, CASE WHEN awaited THEN id END
"""


class _Job(Struct):
    seq: int
    state: State
    ready_at: float
    expires_at: float | None
    failures: int
    fold_key: str | None
    now: float
    kind: Kind


def place(session: Session, seqs: Collection[int], keys: Collection[str], new: set[int]) -> None:
    """Put in line these jobs, which have no key, and the jobs of these keys. Safe to repeat.

    The jobs in `new` were blocked only until they were looked at, and keep their age.
    """
    groups: defaultdict[object, list[_Job]] = defaultdict(list)
    rows = session.query(_UNBLOCKED, seqs=list(seqs)) if seqs else []
    rows += session.query(_TWINS, keys=list(keys)) if keys else []
    for row in sorted(rows):
        job = _Job(*row[:7], Kind._make(row[7:]))  # type: ignore[call-arg]
        groups[job.fold_key or job.seq].append(job)

    placed, folds = [], []
    for group in groups.values():
        if waiting := [job for job in group if job.state != "running"]:
            survivor = _merge(waiting, new, behind_a_run=len(waiting) < len(group))
            folds += [(job.seq, survivor.seq) for job in waiting[1:]]
            placed.append(
                (
                    survivor.seq,
                    survivor.state,
                    kind_id(survivor.kind),
                    survivor.kind.priority,
                    survivor.kind.size_bin,
                    survivor.ready_at,
                    survivor.expires_at,
                    survivor.failures,
                )
            )
            session.notification.add_waiting(survivor.state, survivor.kind, survivor.ready_at)
    if folds:
        heirs = dict(folds)  # a job that is folded takes along those that were folded into it
        folds += [(seq, heirs[old]) for seq, old in session.query(_FOLDED, seqs=list(heirs))]
        session.query(_FOLD, rows=folds)
    if placed:
        session.query(_PLACE, rows=placed)


def _merge(twins: list[_Job], new: set[int], *, behind_a_run: bool) -> _Job:
    """The oldest survives, with the earliest due time and the highest priority of them all."""
    now = twins[0].now
    # A job's age counts from when nothing blocked it any more.
    ready_at = min(
        job.ready_at
        if job.state != "blocked" or job.seq in new or behind_a_run
        else max(job.ready_at, now)
        for job in twins
    )
    urgent = max(twins, key=lambda job: (job.kind.priority, job.seq))
    expiries = [job.expires_at for job in twins if job.expires_at is not None]
    return _Job(
        seq=twins[0].seq,
        state="blocked" if behind_a_run else "scheduled" if ready_at > now else "ready",
        kind=urgent.kind._replace(label=twins[0].kind.label),
        ready_at=ready_at,
        expires_at=max(expiries) if len(expiries) == len(twins) else None,
        failures=min(job.failures for job in twins),  # new arguments get retries of their own
        fold_key=urgent.fold_key,
        now=now,
    )


def newest_payloads(session: Session, survivors: list[int]) -> dict[int, str]:
    """Return the arguments that these jobs, just claimed, are to run with. It needs no lock.

    The claim's own statement could not tell: it does not see a fold that commits as it runs.
    """
    return session.mapping(_NEWEST, seqs=survivors)


def unfold(session: Session, survivors: list[int]) -> None:
    """Let go of the jobs that were folded into those of these that wait. `place` must follow."""
    session.query(_UNFOLD, seqs=survivors)


def share_outcomes(session: Session, survivors: list[int]) -> list[int]:
    """End the jobs that were folded into these, and return them."""
    ended = session.query(_SHARE, seqs=survivors)
    session.notification.ended.update(id_ for _, id_ in ended if id_ is not None)
    return [seq for seq, _ in ended]
