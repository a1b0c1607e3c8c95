"""Which tenants have jobs waiting, and how much slot time each has had.

A group is one task at one queue and priority. A share is one tenant's waiting jobs of one group.
Workers read the open shares that have used least, by index, so nothing looks at every tenant.

Whatever makes a tenant's job ready only inserts an arrival, which locks nothing. Workers turn
arrivals into shares. Each arrival gives its share a new version, so that a worker which has found
the share empty cannot close it over a job that it has not seen. Versions are random: a count would
come round again after a restore.
"""

import secrets
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import NamedTuple

from sooner.core.kinds import Kind
from sooner.store.engines.database import Row, Session, Statement, StorePart, in_session
from sooner.store.jobs.kinds import kind_id
from sooner.store.jobs.lines import lines_of
from sooner.store.vacuum.bookmarks import ARRIVALS

BATCH = 2000
IDLE_SECONDS = 60.0  # an empty share is kept this long, so that its virtual time is not forgotten

_GROUP = "queue, priority, task, refused_by"
_TYPED = "tenant TEXT, group_id BIGINT, queue TEXT, priority INTEGER, task TEXT, refused_by TEXT"
_ARRIVE = f"""
    INSERT INTO sooner.arrival (tenant, group_id, {_GROUP}, since)
    SELECT * FROM {{rows {_TYPED}, since FLOAT}} AS new
"""
HAS_ARRIVALS = f"{ARRIVALS.first()} IS NOT NULL"
HAS_OPEN = "(SELECT min(group_id) FROM sooner.share WHERE state = 'open') IS NOT NULL"
NEXT_OPENING = "(SELECT min(until) FROM sooner.share WHERE state = 'limited')"
_TAKE_ARRIVALS = f"""
    DELETE FROM sooner.arrival
    WHERE id {{in SELECT id FROM {ARRIVALS.live()} ORDER BY id LIMIT :batch {{for update}}}}
        AND {{unsynced}}
    RETURNING tenant, group_id, {_GROUP}, since
"""
_OPEN = f"""
    INSERT INTO sooner.share (tenant, group_id, {_GROUP}, since, version, used)
    SELECT new.*, CAST(:version AS BIGINT), coalesce((
        SELECT max(used) FROM sooner.share
        WHERE tenant = new.tenant AND queue = new.queue AND priority = new.priority
    ), 0)
    FROM {{rows {_TYPED}, since FLOAT}} AS new WHERE TRUE
    ON CONFLICT (tenant, group_id) DO UPDATE SET version = excluded.version,
        since = CASE share.state WHEN 'idle' THEN excluded.since ELSE share.since END,
        state = CASE share.state WHEN 'idle' THEN 'open' ELSE share.state END
"""
_GROUPS = f"""
    WITH RECURSIVE found (id) AS (
        SELECT (SELECT min(group_id) FROM sooner.share WHERE state = 'open')
        UNION ALL
        SELECT (SELECT min(group_id) FROM sooner.share WHERE state = 'open' AND group_id > id)
        FROM found WHERE id IS NOT NULL
    )
    SELECT {_GROUP} FROM sooner.share WHERE {{address}} {{in
        SELECT (
            SELECT {{address}} FROM sooner.share WHERE state = 'open' AND group_id = id
            ORDER BY used, since LIMIT 1
        ) FROM found
    }}
"""
_LEAST = """
    {each group_id BIGINT, count INTEGER |
        SELECT used, since, tenant, group_id, version,
            coalesce((SELECT weight FROM sooner.tenant WHERE name = share.tenant), 1)
        FROM sooner.share WHERE state = 'open' AND group_id = each.group_id
        ORDER BY %s, since LIMIT each.count
    }
"""
_LEAST_SERVED, _LEAST_SPENT = _LEAST % "used", _LEAST % "spent"
_CHARGE = """
    UPDATE sooner.share
    SET used = CASE WHEN used > charge.raised THEN used ELSE charge.raised END
        + charge.seconds / coalesce((SELECT weight FROM sooner.tenant WHERE name = share.tenant), 1)
    FROM {rows tenant TEXT, priority INTEGER, raised FLOAT, seconds FLOAT} AS charge
    WHERE share.tenant {is charge.tenant} AND share.priority = charge.priority
        AND (:everywhere OR queue {in :queues TEXT}) AND {unsynced}
"""
_MOVED = "{rows priority INTEGER, reached FLOAT, raised FLOAT, seconds FLOAT} AS moved"
_MOVE_LANES = f"""
    INSERT INTO sooner.lane (queues, priority, floor, untenanted)
    SELECT :queues, priority, reached, raised + seconds FROM {_MOVED} WHERE {{unsynced}}
    ON CONFLICT (queues, priority) DO UPDATE
    SET floor = CASE WHEN lane.floor > excluded.floor THEN lane.floor ELSE excluded.floor END,
        untenanted = (
            SELECT CASE WHEN lane.untenanted > raised THEN lane.untenanted ELSE raised END + seconds
            FROM {_MOVED} WHERE moved.priority = lane.priority
        )
"""
_LANES = "SELECT priority, floor, untenanted FROM sooner.lane WHERE queues = :queues"
_FLOORS = "SELECT queues, priority, floor FROM sooner.lane"
_CLOSE = """
    UPDATE sooner.share SET state = closed.state, until = closed.until
    FROM {rows tenant TEXT, group_id BIGINT, version BIGINT, state TEXT, until FLOAT} AS closed
    WHERE share.tenant {is closed.tenant} AND share.group_id = closed.group_id
        AND (share.version = closed.version OR closed.state = 'limited') AND {unsynced}
"""
_DUE = """
    SELECT {address} FROM sooner.share WHERE %s AND until <= :until
    ORDER BY until LIMIT :batch {skip locked}
"""
_LIMITED = "state = 'limited' AND (:every_task OR task {in :tasks TEXT})"
_REOPEN = f"""
    UPDATE sooner.share SET state = 'open'
    WHERE {{unsynced}} AND {{address}} {{in {_DUE % _LIMITED}}} RETURNING 1
"""
_DROP_IDLE = f"""
    DELETE FROM sooner.share WHERE {{address}} {{in {_DUE % "state = 'idle'"}}}
    RETURNING tenant, group_id
"""
_PAUSED = "SELECT name FROM sooner.hold WHERE scope = 'tenant' AND until IS NULL"
_LIMITED_GROUPS = f"""
    SELECT {_GROUP}
    FROM (SELECT DISTINCT group_id, {_GROUP} FROM sooner.share WHERE state = 'limited') AS found
    WHERE EXISTS (
        SELECT 1 FROM sooner.share
        WHERE state = 'limited' AND group_id = found.group_id AND tenant NOT IN ({_PAUSED})
            AND (
                SELECT seq FROM sooner.job WHERE state = 'ready' AND tenant = share.tenant
                    AND task = share.task AND queue = share.queue LIMIT 1
            ) IS NOT NULL
    )
"""
# Raising a tenant's weight resets `used`, or time charged at the old weight would hold it back.
_RESET_USED = """
    UPDATE sooner.share SET used = 0, spent = 0 WHERE {current share} AND tenant = :name
        AND :weight > coalesce((SELECT weight FROM sooner.tenant WHERE name = :name), 1)
"""
_SET_WEIGHT = """
    INSERT INTO sooner.tenant VALUES (:name, :weight)
    ON CONFLICT (name) DO UPDATE SET weight = excluded.weight
"""

ShareKey = tuple[str, int, int]  # a tenant, the id of a group, and a version


class Share(NamedTuple):
    used: float  # the tenant's virtual time: its slot seconds over its weight
    since: float  # when it began to wait
    tenant: str
    group_id: int
    version: int
    weight: float


class Charge(NamedTuple):
    tenant: str
    priority: int
    least: float  # the tenant's virtual time is raised to this before `seconds` are added
    seconds: float
    floor: float  # the `LaneAccount.floor` that this priority level has reached


class LaneAccount(NamedTuple):
    floor: float = 0.0  # the virtual time that a tenant is raised to when it begins to wait
    untenanted: float = 0.0  # the virtual time of the jobs that name no tenant


def group_of(kind: Kind) -> Kind:
    return Kind(kind.queue, kind.priority, kind.task, refused_by=kind.refused_by)


def share_of(kind: Kind) -> tuple[str, int]:
    return kind.tenant, kind_id(group_of(kind))


def announce(session: Session, waiting: Iterable[tuple[str, Kind, float]]) -> None:
    """Tell workers of waiting jobs, each given as (state, kind, `ready_at`).

    Call this in the transaction that writes the jobs: it also records which tenants now have work.
    """
    arrivals: dict[tuple[str, Kind], float] = {}
    for state, kind, ready_at in waiting:
        session.notification.add_waiting(state, kind, ready_at)
        if kind.tenant and state == "ready":
            arrivals.setdefault((kind.tenant, group_of(kind)), ready_at)
    if arrivals:
        rows = [
            (tenant, kind_id(group), *group[:3], group.refused_by, since)
            for (tenant, group), since in arrivals.items()
        ]
        session.query(_ARRIVE, rows=rows)


def take_arrivals(session: Session) -> int:
    """Consume a batch of "this tenant has new jobs" rows, marking each as waiting. Count them."""
    if not session.value(f"SELECT {HAS_ARRIVALS}"):
        return 0
    with session.group(durable=False), session.transaction():
        if arrivals := session.query(_TAKE_ARRIVALS, batch=BATCH):
            earliest = {row[:2]: row for row in sorted(arrivals, reverse=True)}
            session.query(_OPEN, rows=sorted(earliest.values()), version=secrets.randbits(52))
    return len(arrivals)


def open_groups(session: Session) -> list[Kind]:
    return _groups(session.query(_GROUPS))


def reopen(session: Session, until: float, tasks: Collection[str] | None = None) -> int:
    """Let a batch of tenants compete again whose limits have room by `until`. Count the rows."""
    which = {"every_task": tasks is None, "tasks": list(tasks or ())}
    return len(session.query(_REOPEN, until=until, batch=BATCH, **which))


def drop_idle(session: Session, batch: int) -> int:
    """Delete a batch of long-idle tenants' usage rows. Tell workers if any has jobs after all."""
    with session.transaction():
        dropped = session.query(_DROP_IDLE, until=session.now(), batch=batch)
        _announce_waiting(session, dropped)
    return len(dropped)


def _announce_waiting(session: Session, shares: Collection[tuple[str, int]]) -> None:
    """Tell workers of ready jobs in these (tenant, task group) pairs, except paused tenants'."""
    wanted = set(shares)
    lines = lines_of(session, {tenant for tenant, _ in wanted}) if wanted else {}
    if kinds := [kind for kind in lines if share_of(kind) in wanted]:
        sql = _PAUSED + " AND name {in :names TEXT}"
        paused = set(session.column(sql, names={kind.tenant for kind in kinds}))
        free = (kind for kind in kinds if kind.tenant not in paused)
        announce(session, (("ready", kind, lines[kind].ready_at) for kind in free))


class Shares(StorePart):
    """A pool is the workers that serve the same queues. It has a `LaneAccount` per priority."""

    lines = in_session(lines_of)

    def set_weight(self, tenant: str, weight: float) -> None:
        with self._db.session() as session:
            session.query(_RESET_USED, name=tenant, weight=float(weight))
            if weight == 1:
                session.query("DELETE FROM sooner.tenant WHERE name = :name", name=tenant)
            else:
                session.query(_SET_WEIGHT, name=tenant, weight=float(weight))

    def weights(self, tenants: Collection[str]) -> dict[str, float]:
        """Return the weights of those tenants whose weight is not 1."""
        sql = "SELECT name, weight FROM sooner.tenant WHERE name {in :names TEXT}"
        return dict(self._db.query(sql, names=list(tenants)))

    def open_groups(self, batches: int) -> list[Kind]:
        """Note tenants' new jobs, then return each (queue, priority, task) with tenants waiting."""
        with self._db.session() as session:
            for _ in range(batches):
                if take_arrivals(session) < BATCH:
                    break
            return open_groups(session)

    def waiting_groups(self) -> list[Kind]:
        """Return each (queue, priority, task) with tenants' ready jobs, even if a limit is full."""
        return self.open_groups(1) + _groups(self._db.query(_LIMITED_GROUPS))

    def level(self, queues: Collection[str]) -> None:
        """Give all sets of workers that serve any of `queues` the highest `floor` among them.

        The floor is the slot time that a newly waiting tenant counts as having used. The least used
        tenant goes first, so workers with a lower floor would put every new tenant first.
        """
        with self._db.session() as session:
            pools, floors = {_pool_of(queues)}, dict[int, float]()
            for pool, lane, floor in session.query(_FLOORS):
                if not (pool and queues) or not {*pool.split("\t")}.isdisjoint(queues):
                    pools.add(pool)
                    floors[lane] = max(floor, floors.get(lane, 0.0))
            rows = [(lane, floors[lane], 0, 0) for lane in sorted(floors)]
            for pool in pools if rows else ():
                session.query(_MOVE_LANES, queues=pool, rows=rows)

    def reopen_all(self, tasks: Collection[str] | None) -> None:
        """Let tenants that a limit stopped try `tasks` (None: all) again, as after a deploy."""
        with self._db.session() as session:
            while reopen(session, sys.float_info.max, tasks) == BATCH:
                pass

    def least_served(self, groups: Collection[int], count: int) -> list[Share]:
        """For each task group, return the `count` waiting tenants that have had least slot time."""
        return self.window(groups, count, (), ())[0]

    def least_spent(self, groups: Collection[int], count: int) -> list[Share]:
        """Like `least_served`, but by what the tenants have had of their tasks' shared limits."""
        rows = self._db.query(_LEAST_SPENT, each=[(group, count) for group in groups])
        return [*map(Share._make, rows)]

    def window(
        self,
        groups: Collection[int],
        count: int,
        queues: Collection[str],
        charges: Sequence[Charge],
    ) -> tuple[list[Share], dict[int, LaneAccount]]:
        """Add `charges` to tenants' used slot time, and read the result in the same round trip.

        Return each group's `count` least served waiting tenants, and usage figures by priority.
        """
        if not (groups or charges):
            return [], {}
        each, pool = [(group, count) for group in groups], _pool_of(queues)
        reads: list[Statement] = [(_LEAST_SERVED, {"each": each}), (_LANES, {"queues": pool})]
        with (
            self._db.session() as session,
            session.group(durable=False) if charges else nullcontext(),
        ):
            *_, shares, lanes = session.queries(_charging(queues, charges) + reads)
        return [*map(Share._make, sorted(shares))], {row[0]: LaneAccount(*row[1:]) for row in lanes}

    def close(self, shares: Mapping[ShareKey, float | None], now: float) -> None:
        """Stop offering these tenants' tasks to workers: until the given time, or if None, as idle.

        Recheck the idle ones for ready jobs, as a crash may have undone claims or a pause ended.
        """
        rows = [
            (*key, "limited", until) if until else (*key, "idle", now + IDLE_SECONDS)
            for key, until in sorted(shares.items())
        ]
        with self._db.session() as session, session.group(durable=False):
            session.query(_CLOSE, rows=rows)
            _announce_waiting(session, [key[:2] for key, until in shares.items() if not until])
            if times := [until for until in shares.values() if until]:
                session.notification.add_due(min(times))


def _charging(queues: Collection[str], charges: Sequence[Charge]) -> list[Statement]:
    if not charges:
        return []
    floors = {each.priority: each.floor for each in charges}
    untenanted = {each.priority: (each.least, each.seconds) for each in charges if not each.tenant}
    lanes = [(lane, floors[lane], *untenanted.get(lane, (0, 0))) for lane in sorted(floors)]
    named = sorted(each[:4] for each in charges if each.tenant)
    return [
        (_CHARGE, {"rows": named, "everywhere": not queues, "queues": list(queues)}),
        (_MOVE_LANES, {"queues": _pool_of(queues), "rows": lanes}),
    ]


def _groups(rows: list[Row]) -> list[Kind]:
    return [Kind(queue, lane, task, refused_by=refused) for queue, lane, task, refused in rows]


def _pool_of(queues: Collection[str]) -> str:
    return "\t".join(sorted(queues))
