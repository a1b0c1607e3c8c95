"""SQL that starts an index scan past the dead rows that an old transaction keeps from vacuum.

PostgreSQL cannot drop the index entry of a job that has left a state while any snapshot may still
see it there. A search for the first ready job would then read every job that has run since.

So while vacuum is held back, `upkeep.py` keeps a bookmark. It records the *front* of
each range of an index, which is where its first live row was, and which transactions it could not
see. Each row names the transaction that wrote it. A range therefore starts at its front, or at a
row that an unseen transaction wrote, whichever is first. That is exact: a late commit or a released
job is never missed, and an old bookmark is only slower. With no bookmark, a scan starts at the top.
"""

from typing import NamedTuple

FAR = 9 * 10**15  # beyond any time or `seq`

# A restore rewrites the row in another transaction. That voids it, as ids may now mean others.
BOOKMARK = """(
    SELECT * FROM (SELECT *, xmin AS writer FROM sooner.bookmark ORDER BY id DESC LIMIT 1) AS latest
    WHERE writer = CAST(written AS xid)
) AS bookmark"""
NO_BOOKMARK = f"{{either TRUE | NOT EXISTS (SELECT FROM {BOOKMARK})}}"


def _unseen(columns: str, rows: str) -> str:
    """Select those of `rows`, a table and its WHERE, whose writers `bookmark` could not see."""
    select = f"SELECT {columns} FROM {rows} AND written"
    return f"{select} >= bookmark.since UNION ALL {select} = ANY(bookmark.open)"


class Range(NamedTuple):
    """Rows that an index lists in the order of one column, perhaps for each key and kind."""

    name: str
    order: str
    rows: str  # a table and a WHERE that leads to that index
    recent: str  # the same rows, by way of an index on `written`
    key: str = "''"
    kind: str = "0"

    def front(self, key: str = "''", kind: str = "0") -> str:
        """Return SQL for a value of the ordering column that no live row lies before."""
        recent = f"{self.recent} AND {self.key} = {key} AND {self.kind} = {kind}"
        return f"""coalesce({{postgres (
            SELECT CAST(least({FAR}, (
                SELECT first FROM sooner.front WHERE front.bookmark = bookmark.id
                    AND front.name = '{self.name}' AND front.key = {key} AND front.kind = {kind}
            ), (
                SELECT min(at + 0) FROM ({_unseen(f"{self.order} AS at", recent)}) AS recent
            )) AS {self._type}) FROM {BOOKMARK}
        ),}} -{FAR}, 0)"""

    def live(self, key: str = "''", kind: str = "0", front: str = "") -> str:
        """Return the table and the WHERE that find the rows, starting at their front."""
        start = f"CAST({front} AS {self._type})" if front else self.front(key, kind)
        return f"""
            {self.rows} AND {self.key} = {key} AND {self.kind} = {kind} AND {self.order} >= {start}
        """

    def first(self, key: str = "''", kind: str = "0", front: str = "") -> str:
        """Return SQL for the ordering column of the first row, or NULL."""
        rows = self.live(key, kind, front)
        return f"(SELECT {self.order} FROM {rows} ORDER BY {self.order} LIMIT 1)"

    def fronts(self, key: str | None = None) -> str:
        """Return the table `known`: each `key` and `kind` that may have rows, and its `first`."""
        stored, recent = f"front.bookmark = bookmark.id AND front.name = '{self.name}'", self.recent
        if key:
            stored, recent = f"{stored} AND key = {key}", f"{recent} AND {self.key} = {key}"
        return f"""LATERAL (
            SELECT key, kind, min(first) AS first FROM (
                SELECT key, kind, first FROM sooner.front WHERE {stored}
                UNION ALL {_unseen(f"{self.key}, {self.kind}, {self.order}", recent)}
            ) AS known GROUP BY key, kind
        ) AS known"""

    @property
    def _type(self) -> str:
        return "FLOAT" if self.order.endswith("_at") else "BIGINT"


def _jobs(name: str, order: str, condition: str = "") -> Range:
    """Describe the waiting jobs that meet `condition`, or else those whose state is `name`."""
    # This must match the index `job_written`. The subquery keeps the planner from a state's own.
    recent = "sooner.job WHERE (finished_at IS NULL AND state <> 'running' OR linked) AND "
    recent += f"{{filter {condition}}}" if condition else f"state = (SELECT '{name}')"
    condition = condition or f"state = '{name}'"
    return Range(name, order, f"sooner.job WHERE {condition}", recent)


def _keyed(name: str, key: str, condition: str) -> Range:
    rows = f"sooner.job WHERE {key} IS NOT NULL AND finished_at IS NULL AND"
    return Range(name, "seq", f"{rows} {condition}", f"{rows} {{filter {condition}}}", key)


_ARRIVALS = "sooner.arrival WHERE TRUE"
_EXPIRING = "expires_at IS NOT NULL AND attempt = 0 AND folded_into IS NULL AND finished_at IS NULL"

RANGES = (
    READY := _jobs("ready", "ready_at")._replace(key="tenant", kind="kind"),
    SCHEDULED := _jobs("scheduled", "ready_at"),
    BLOCKED := _jobs("blocked", "seq")._replace(key="blocked_by"),
    EXPIRING := _jobs("expiring", "expires_at", _EXPIRING),
    ENDED := _jobs("ended", "seq", "linked AND finished_at IS NOT NULL"),
    HOLDERS := _keyed("holders", "lock_key", "folded_into IS NULL AND behind = FALSE"),
    BEHIND := _keyed("behind", "lock_key", "folded_into IS NULL AND behind = TRUE"),
    PRIMARIES := _keyed(
        "primaries", "fold_key", "folded_into IS NULL AND pending = 0 AND blocked_by <> 'admission'"
    ),
    ARRIVALS := Range("arrivals", "id", _ARRIVALS, _ARRIVALS),
)
UNADMITTED = BLOCKED.live("'admission'")

# A condition for `state = 'running'`. Running jobs end in any order, so they have no front. They
# are few, so the bookmark lists the transactions that wrote them.
_RUNNING = "SELECT ctid FROM sooner.job WHERE state = 'running' AND written"
RUNNING = f"""{{either state = 'running' | job.ctid {{in
    {_RUNNING} >= coalesce((SELECT since FROM {BOOKMARK}), '0')
    UNION ALL {_RUNNING} = ANY(CAST((SELECT running FROM {BOOKMARK}) AS xid8[]))
}}}}"""


def bookmarked_heads(tenant: str | None = None) -> str:
    """Return SQL for the `seq` of the first ready job of each tenant and kind.

    Those pairs are found from the vacuum bookmark, so it selects nothing until there is one.
    """
    return f"""
        SELECT head.seq FROM {BOOKMARK}, {READY.fronts(tenant)}, LATERAL (
            SELECT seq FROM {READY.live("known.key", "known.kind", "known.first")}
            ORDER BY ready_at, seq LIMIT 1
        ) AS head ORDER BY known.key, known.kind
    """
