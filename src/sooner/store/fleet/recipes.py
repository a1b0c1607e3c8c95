"""Recipes, the learned rules that predict run time from arguments, and the jobs behind them."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import msgspec

from sooner.core.kinds import Kind
from sooner.scheduling.auto.recipe import Recipe, size_of
from sooner.scheduling.history import History
from sooner.store.engines.database import StorePart, in_session
from sooner.store.fleet.estimates import Estimates
from sooner.store.jobs import kinds
from sooner.store.jobs.kinds import kind_id
from sooner.store.queries.history import payloads
from sooner.store.sharing.shares import announce

# A lease is free once it has ended. One that ends impossibly far ahead is free too, because the
# clock must have been set back since it was taken.
_FREE = """(
    recipe.learner = :learner OR recipe.lease_until NOT BETWEEN {now} AND {now} + 2 * :seconds
)"""
_TAKEN = f"SELECT task FROM sooner.recipe WHERE NOT {_FREE}"
_LEASE = f"""
    INSERT INTO sooner.recipe
    SELECT task, '{{}}', :learner, {{now}} + :seconds FROM {{rows task TEXT}} AS new WHERE TRUE
    ON CONFLICT (task) DO UPDATE SET learner = excluded.learner, lease_until = excluded.lease_until
    WHERE {_FREE}
    RETURNING task, recipe
"""
_SAVE = "UPDATE sooner.recipe SET recipe = :recipe WHERE task = :task AND learner = :learner"
_DROP_HISTORIES = """
    DELETE FROM sooner.estimate WHERE kind {in
        SELECT kind FROM sooner.estimate
        WHERE task = :task AND label LIKE 'auto-_-___' AND substr(label, 1, length(:kept)) <> :kept
        {skip locked}
    }
"""
_SUCCEEDED = f"""
    SELECT seq, finished_at - started_at - coalesce(paused, 0), {kinds.COLUMNS} FROM sooner.job
    WHERE state = 'succeeded' AND finished_at > :since AND finished_at <= :until AND task = :task
        AND folded_into IS NULL AND finished_at >= started_at
    ORDER BY finished_at DESC LIMIT :limit
"""
_LATEST = (
    "SELECT max(finished_at) FROM sooner.job WHERE state = 'succeeded' AND finished_at IS NOT NULL"
)
_FIRST = """
    SELECT seq FROM sooner.job WHERE state = 'ready' AND tenant = :tenant AND kind = :kind
    ORDER BY ready_at, seq LIMIT :limit
"""
_MOVE = """
    UPDATE sooner.job
    SET kind = new.kind, label = new.label, size_bin = new.size_bin, size = new.size
    FROM {rows seq BIGINT, kind BIGINT, label TEXT, size_bin INTEGER, size FLOAT} AS new
    WHERE job.seq {is new.seq} AND job.seq {in
        SELECT seq FROM sooner.job
        WHERE seq {in :seqs BIGINT} AND {filter state = 'ready' AND kind = :kind} {skip locked}
    }
    RETURNING job.seq, ready_at
"""

_recipe = msgspec.json.Decoder(Recipe)


class Sample(NamedTuple):
    """A job that succeeded."""

    seq: int
    seconds: float
    kind: Kind


class Recipes(StorePart):
    payloads = in_session(payloads)

    def load(self) -> dict[str, Recipe]:
        """Return each `size="auto"` task's learned rule for predicting run time from arguments."""
        rows = self._db.query("SELECT task, recipe FROM sooner.recipe")
        return {task: _recipe.decode(recipe) for task, recipe in rows}

    def forget(self, tasks: Collection[str]) -> None:
        """Delete the learned run-time predictors of `tasks`, which no longer have `size="auto"`."""
        if gone := list(self.load().keys() & tasks):
            self._db.query("DELETE FROM sooner.recipe WHERE task {in :gone TEXT}", gone=gone)

    def lease(self, tasks: Collection[str], learner: int, seconds: float) -> dict[str, Recipe]:
        """Take or renew the sole right to learn each task's run-time predictor (its recipe).

        Skip tasks that another worker has leased, and return the stored predictors of the rest.
        """
        with self._db.session() as session:
            taken = session.column(_TAKEN, learner=learner, seconds=seconds)
            if not (free := [(task,) for task in sorted(tasks) if task not in taken]):
                return {}
            with session.group(durable=False):
                rows = session.query(_LEASE, rows=free, learner=learner, seconds=seconds)
        return {task: _recipe.decode(recipe) for task, recipe in rows}

    def release(self, learner: int) -> None:
        self._db.query("UPDATE sooner.recipe SET lease_until = 0 WHERE learner = :id", id=learner)

    def save(self, task: str, learner: int, recipe: Recipe) -> None:
        """Store a task's run-time predictor, unless another worker has taken over learning it."""
        text = msgspec.json.encode(recipe).decode()
        self._db.query(_SAVE, task=task, learner=learner, recipe=text)

    def seed(self, task: str, old: Recipe, histories: Mapping[Kind, History]) -> None:
        """Store run-time histories for the job classes that a task's newly learned rule defines.

        Delete the histories of classes from earlier rules, except `old`, the rule being replaced.
        """
        self._db.query(_DROP_HISTORIES, task=task, kept=old.prefix)
        if histories:
            Estimates(self._db).save(histories)

    def succeeded(self, task: str, since: float, limit: int) -> tuple[list[Sample], float]:
        """Return the last jobs that succeeded after `since`, in order, and the next `since`."""
        with self._db.session() as session:
            # Cap at the present: if the clock was set back, the newest `finished_at` is ahead.
            until = min(session.value(_LATEST) or 0.0, session.now() + 1)
            rows = session.query(_SUCCEEDED, task=task, since=since, until=until, limit=limit)
        return [Sample(row[0], row[1], Kind._make(row[2:])) for row in reversed(rows)], until

    def front(self, kind: Kind, limit: int, budget: int) -> dict[int, str]:
        """Return the oldest ready jobs' arguments by row number, up to `budget` bytes in all."""
        seqs = self._db.column(_FIRST, tenant=kind.tenant, kind=kind_id(kind), limit=limit)
        return self.payloads(seqs, budget)

    def move(self, old: Kind, moves: Mapping[int, Kind]) -> None:
        """Give a new label and size class to jobs still ready under `old`, keeping `ready_at`."""
        hints = {k: (kind_id(k), k.label, k.size_bin, size_of(k)) for k in set(moves.values())}
        with self._db.session() as session, session.transaction():
            rows = [(seq, *hints[kind]) for seq, kind in moves.items()]
            moved = session.query(_MOVE, rows=rows, seqs=list(moves), kind=kind_id(old))
            announce(session, (("ready", moves[seq], ready_at) for seq, ready_at in moved))
