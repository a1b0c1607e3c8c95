"""Noticing that vacuum is held back, and then moving the bookmark and the generations on.

A few small tables have rows that every claim or heartbeat updates, and a lookup passes each old
version of its row. So their keys include a *generation*, which `notation.py` adds to statements.
Moving all the live rows to a new generation leaves the old versions where no lookup goes.
"""

from contextlib import suppress
from time import monotonic
from typing import NamedTuple

from sooner.errors import StoreUnavailable
from sooner.store.engines.database import Database, Session
from sooner.store.engines.notation import GENERATIONS
from sooner.store.vacuum.bookmarks import BOOKMARK, RANGES, RUNNING

HELD_SECONDS = 5.0  # vacuum counts as held back by a transaction that is this old
MOVE_SECONDS = 0.5  # the least time between bookmarks
FRONTS_A_SECOND = 500  # a bookmark with many fronts is kept longer, as it leaves dead rows itself
GENERATION_XIDS = 200  # a generation lasts for this many transactions, and ten more for each row

# A snapshot counts only in our database or on a standby, but a writer counts in any.
_OLDEST = """
    SELECT pg_snapshot_xmax(pg_current_snapshot())::text::bigint, age(id), kind, name, who, since
    FROM (
        SELECT id, CASE WHEN datid IS NULL THEN 'standby' ELSE 'session' END AS kind,
            pid::text AS name, concat_ws(', ', usename, nullif(application_name, '')) AS who,
            date_part('epoch', xact_start) AS since
        FROM pg_stat_activity, LATERAL (VALUES
            (backend_xid),
            (CASE WHEN datid IS NULL OR datname = current_database() THEN backend_xmin END)
        ) AS held (id)
        WHERE (usename IS NOT NULL OR datid IS NULL) AND coalesce(query, '') !~* '^\\s*vacuum'
        UNION ALL SELECT transaction, 'prepared', gid, owner::text, date_part('epoch', prepared)
        FROM pg_prepared_xacts
        UNION ALL SELECT xmin, 'slot', slot_name::text, '', NULL FROM pg_replication_slots
    ) AS holder WHERE id IS NOT NULL ORDER BY age(id) DESC, since LIMIT 1
"""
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
        SELECT id, since, open, held_since FROM {BOOKMARK}
        UNION ALL SELECT -1, '0', NULL, {{now}} - :held WHERE NOT EXISTS (SELECT FROM {BOOKMARK})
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
        held_since = (SELECT held_since FROM previous), set_at = {{now}},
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


class Holder(NamedTuple):
    """What holds vacuum back furthest."""

    next_xid: int
    behind: int  # by how many transactions
    kind: str  # session, standby, prepared or slot
    name: str  # a process id, or the name of the prepared transaction or the slot
    who: str  # its role and its application, as far as they are known
    since: float | None  # when it began. PostgreSQL hides this of other roles' sessions.


def oldest_holder(session: Session) -> Holder:
    """There always is one, since this statement has a snapshot itself."""
    return Holder._make(session.query(_OLDEST)[0])


def held_since(session: Session) -> float | None:
    """Return a time since which workers have found vacuum held back without a break, if they do."""
    since: float | None = session.value(f"SELECT held_since FROM {BOOKMARK}")
    return since


class DeadRows:
    """Every worker calls `step_past` about once a second. One at a time does the work."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self._check_at = 0.0
        self._next_xid = 0  # as of the last check
        self._oldest_xid: int | None = None  # set while vacuum is held back

    def step_past(self) -> None:
        if self._db.many_writers and monotonic() >= self._check_at:
            with self._db.session() as session:
                holder = oldest_holder(session)
                oldest = holder.next_xid - holder.behind
                self._oldest_xid = oldest if oldest < self._next_xid else None
                self._check_at, self._next_xid = monotonic() + HELD_SECONDS, holder.next_xid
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
                session.query(_MOVE, held=HELD_SECONDS, seconds=MOVE_SECONDS)
                next_xid = session.value("SELECT pg_current_xact_id()::text::bigint")
            ages = {"next": next_xid, "behind": next_xid - oldest_xid, "least": GENERATION_XIDS}
            tables = [(table,) for table in GENERATIONS]
            for name, number in session.query(_OLD_GENERATIONS, each=tables, **ages):
                # Writers queue behind this lock, so wait briefly, and try again next time.
                with suppress(StoreUnavailable), session.transaction():
                    session.query("SET LOCAL lock_timeout = 50")
                    session.query(f"LOCK TABLE sooner.{name} IN EXCLUSIVE MODE")
                    session.query(_NEXT_GENERATION % name, name=name, number=number, next=next_xid)
