"""Finding a tenant's lines of ready jobs: a few index probes for each, however long they are."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from sooner.core.kinds import Kind
from sooner.store.engines.database import Row, Session
from sooner.store.jobs import kinds

_FIRST = """(
    SELECT seq FROM sooner.job WHERE state = 'ready' AND %s
    ORDER BY tenant, kind, ready_at, seq LIMIT 1
)"""
_SECOND = """
    tenant = head.tenant AND kind = head.kind AND (ready_at, seq) > (head.ready_at, head.seq)
"""
HEADS = f"""
    WITH RECURSIVE found (seq) AS (
        SELECT {_FIRST % "tenant = wanted.name"} FROM {{rows name TEXT}} AS wanted
        UNION ALL
        SELECT {_FIRST % "tenant = last.tenant AND kind > last.kind"}
        FROM found JOIN sooner.job AS last ON last.seq {{is found.seq}}
    )
    SELECT {kinds.COLUMNS}, ready_at, {_FIRST % _SECOND} IS NOT NULL AS more
    FROM sooner.job AS head WHERE seq {{in SELECT seq FROM found}} AND external IS NULL
"""


class LineHead(NamedTuple):
    ready_at: float  # of the line's oldest job
    more: bool  # it has others


def lines_of(session: Session, tenants: Collection[str]) -> dict[Kind, LineHead]:
    return by_kind(session.query(HEADS, rows=[(tenant,) for tenant in tenants]))


def by_kind(rows: Iterable[Row]) -> dict[Kind, LineHead]:
    return {Kind._make(row[:-2]): LineHead(row[-2], bool(row[-1])) for row in rows}
