"""Noticing that vacuum is held back, and then moving the bookmark and the generations on.

A few small tables have rows that every claim or heartbeat updates, and a lookup passes each old
version of its row. So their keys include a *generation*, which `notation.py` adds to statements.
Moving all the live rows to a new generation leaves the old versions where no lookup goes.
"""

import random
from contextlib import suppress
from time import monotonic
from typing import NamedTuple

from sooner.errors import StoreUnavailable
from sooner.store.engines.database import Database
from sooner.store.engines.notation import GENERATIONS
from sooner.store.vacuum.bookmarks import BOOKMARK, RANGES, RUNNING

HELD_SECONDS = 5.0  # vacuum counts as held back by a transaction that is this old
NOTABLE_XIDS = 20  # `status` names no transaction that fewer than this many have followed
MOVE_SECONDS = 0.5  # the least time between bookmarks
FRONTS_A_SECOND = 500  # a bookmark with many fronts is kept longer, as it leaves dead rows itself
GENERATION_XIDS = 200  # a generation lasts for this many transactions, and ten more for each row

# A snapshot counts only in our database or on a standby, but a writer counts in any. Every newer
# snapshot shares the oldest writer's id, so a writer comes first. This finds at least itself.
_OLDEST = r"""
    SELECT next_xid, behind, kind, name, who, since FROM (
        SELECT id, wrote, CASE WHEN datid IS NULL THEN 'standby' ELSE 'session' END AS kind,
            pid::text AS name, concat_ws(', ', usename, nullif(application_name, '')) AS who,
            date_part('epoch', xact_start) AS since
        FROM pg_stat_activity,
            LATERAL (VALUES (backend_xid, TRUE), (backend_xmin, FALSE)) AS held (id, wrote)
        WHERE (wrote OR datid IS NULL OR datname = current_database())
            AND usename IS NOT NULL AND coalesce(query, '') !~* '^\s*vacuum'
        UNION ALL
        SELECT transaction, TRUE, 'prepared', gid, owner::text, date_part('epoch', prepared)
        FROM pg_prepared_xacts
        UNION ALL SELECT xmin, FALSE, 'slot', slot_name::text, '', NULL FROM pg_replication_slots
    ) AS holder, pg_snapshot_xmax(pg_current_snapshot()) AS next,
        LATERAL (SELECT next::text::bigint AS next_xid, age(id) - age(xid(next)) AS behind) AS ages
    WHERE id IS NOT NULL ORDER BY behind DESC, wrote DESC, since LIMIT 1
"""
_HELD_SINCE = f"SELECT held_since FROM {BOOKMARK} WHERE oldest = :oldest"
_IS_DUE = f"SELECT NOT EXISTS (SELECT FROM {BOOKMARK} WHERE {{now}} BETWEEN set_at AND due_at)"
_LAST = "(SELECT max(id) FROM sooner.bookmark)"
_FRONTS = " UNION ALL ".join(
    f"""
    SELECT '{each.name}' AS name, known.key, known.kind,
        {each.first("known.key", "known.kind", "known.first")} AS first
    FROM previous AS bookmark, {each.fronts()}
    """
    for each in RANGES
)
# This is one statement, so that the fronts are those of the snapshot that it records. If there is
# no valid bookmark to start from, every row counts as unseen.
_MOVE = f"""
    WITH previous AS (
        SELECT id, since, open FROM {BOOKMARK}
        UNION ALL SELECT -1, '0', NULL WHERE NOT EXISTS (SELECT FROM {BOOKMARK})
    ), found AS MATERIALIZED ({_FRONTS}), added AS (
        INSERT INTO sooner.front
        SELECT {_LAST} + 1, * FROM found WHERE first IS NOT NULL RETURNING 1
    ), dropped AS (
        DELETE FROM sooner.front WHERE bookmark = {_LAST}
    ), seen AS (
        SELECT pg_snapshot_xmax(taken) AS since, ARRAY(SELECT pg_snapshot_xip(taken)) AS open
        FROM pg_current_snapshot() AS taken
    )
    UPDATE sooner.bookmark AS moved
    SET id = moved.id + 1, written = pg_current_xact_id(), since = seen.since, open = seen.open,
        running = ARRAY(
            SELECT written FROM sooner.job WHERE {RUNNING} UNION SELECT unnest(seen.open)
        ),
        oldest = :oldest, held_since = CASE WHEN oldest = :oldest THEN held_since ELSE {{now}} END,
        set_at = {{now}},
        due_at = {{now}} + greatest(:seconds, (SELECT count(*) FROM added) / {FRONTS_A_SECOND})
    FROM seen WHERE moved.id = {_LAST} AND {{unsynced}}
"""
_DROP = f"""
    UPDATE sooner.bookmark SET written = NULL
    WHERE id = (SELECT id FROM {BOOKMARK} WHERE {{now}} NOT BETWEEN set_at AND set_at + :seconds)
"""
_OLD_GENERATIONS = """
    {each name TEXT |
        SELECT name, number FROM (
            SELECT * FROM sooner.generation WHERE name = each.name ORDER BY number DESC LIMIT 1
        ) AS latest, pg_class
        WHERE pg_class.oid = CAST('sooner.' || name AS regclass)
            AND least(abs(:next - began), :behind) > :least + 10 * greatest(0, reltuples)
    }
"""
_NEXT_GENERATION = """
    WITH next AS (
        UPDATE sooner.generation SET number = number + 1, began = :next
        WHERE name = :name AND number = :number AND {unsynced} RETURNING number
    )
    UPDATE sooner.%s SET generation = next.number FROM next WHERE generation + 0 = :number
"""


class OldTransaction(NamedTuple):
    """What has held vacuum back for longest."""

    kind: str  # session, standby, prepared or slot
    name: str  # a process id, or the name of the prepared transaction or the replication slot
    who: str  # its role and its application, as far as they are known
    seconds: float  # for at least this long


def old_transaction(db: Database) -> OldTransaction | None:
    if not db.many_writers:
        return None
    with db.session() as session:
        next_xid, behind, kind, name, who, since = session.query(_OLDEST)[0]
        if behind < NOTABLE_XIDS:
            return None
        # PostgreSQL hides when another role's transaction began, but workers have timed it.
        since = since or session.value(_HELD_SINCE, oldest=next_xid - behind)
        return OldTransaction(kind, name, who, session.now() - since) if since else None


class DeadRows:
    """Every worker calls `step_past` about once a second. One at a time does the work."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self._check_at, self._checks = 0.0, 0
        self._next_xid = 0  # as of the last check
        self._oldest_xid: int | None = None  # set while vacuum is held back

    def step_past(self, spacing: float = 1.0) -> None:
        """Check on vacuum, and act if it is held back. A fleet's workers give a wider `spacing`."""
        if self._db.many_writers and monotonic() >= self._check_at:
            with self._db.session() as session:
                next_xid, behind, *_ = session.query(_OLDEST)[0]
                oldest = next_xid - behind
                self._oldest_xid = oldest if oldest < self._next_xid else None
                self._checks, self._next_xid = self._checks + 1, next_xid
                # It takes two checks to find a transaction old, so they come in pairs.
                soon = self._checks % 2 or self._oldest_xid is not None
                gap = 1 if soon else random.uniform(1, 2 * spacing - 1)
                self._check_at = monotonic() + gap * HELD_SECONDS
                if self._oldest_xid is None:  # wait, as other workers may just have noticed it
                    session.query(_DROP, seconds=HELD_SECONDS)
        if self._oldest_xid is not None:
            self.move_on(self._oldest_xid)

    def move_on(self, oldest_xid: int) -> None:
        """Write a new bookmark and start new generations, if they are due."""
        with self._db.session() as session:
            if not session.value(_IS_DUE):
                return
            with session.transaction():
                turn = "SELECT pg_try_advisory_xact_lock('sooner.bookmark'::regclass::oid::int, 0)"
                if not session.value(turn):
                    return
                session.query(_MOVE, oldest=oldest_xid, seconds=MOVE_SECONDS)
                next_xid = session.value("SELECT pg_current_xact_id()::text::bigint")
            ages = {"next": next_xid, "behind": next_xid - oldest_xid, "least": GENERATION_XIDS}
            tables = [(table,) for table in GENERATIONS]
            for name, number in session.query(_OLD_GENERATIONS, each=tables, **ages):
                # Writers queue behind this lock, so wait briefly, and try again next time.
                with suppress(StoreUnavailable), session.transaction():
                    session.query("SET LOCAL lock_timeout = 50")
                    session.query(f"LOCK TABLE sooner.{name} IN EXCLUSIVE MODE")
                    session.query(_NEXT_GENERATION % name, name=name, number=number, next=next_xid)
