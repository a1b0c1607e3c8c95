"""Finding the front of each line (the ready jobs of one kind, in order) in a few index probes."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from msgspec.structs import astuple

from sooner.core.kinds import Kind
from sooner.core.records import Line
from sooner.store.engines.database import Row, Session
from sooner.store.jobs import kinds
from sooner.store.vacuum.bookmarks import NO_BOOKMARK, bookmarked_heads

# `FRONT` selects the ready, unexpired jobs of one kind, for each row of `{each LINES | ...}`.
LINES = "tenant TEXT, kind BIGINT, queue TEXT, task TEXT, count INTEGER, ready_at FLOAT, seq BIGINT"
FRONT = """
    FROM sooner.job
    WHERE state = 'ready' AND tenant = each.tenant AND kind = each.kind
        AND (ready_at, seq) >= (each.ready_at, each.seq)
        AND (expires_at IS NULL OR attempt > 0 OR expires_at > {now})
"""
CLAIMABLE = f"""
    {FRONT} AND task = each.task AND external IS NULL AND NOT EXISTS (
        SELECT 1 FROM sooner.hold
        WHERE until IS NULL AND hold.name = CASE scope
            WHEN 'queue' THEN each.queue WHEN 'task' THEN each.task ELSE each.tenant
        END
    )
"""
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
        WHERE {NO_BOOKMARK}
        UNION ALL
        SELECT {_FIRST % "tenant = last.tenant AND kind > last.kind"}
        FROM found JOIN sooner.job AS last ON last.seq {{is found.seq}}
    )
    SELECT {kinds.COLUMNS}, ready_at, {_FIRST % _SECOND} IS NOT NULL AS more
    FROM sooner.job AS head WHERE external IS NULL AND seq {{in
        SELECT seq FROM found
        {{postgres
            UNION ALL SELECT seq
            FROM {{rows name TEXT}} AS wanted, LATERAL ({bookmarked_heads("wanted.name")}) AS heads
        }}
    }}
"""


class LineHead(NamedTuple):
    ready_at: float  # of the line's oldest job
    more: bool  # the line has other jobs too


def line_rows(lines: Iterable[Line]) -> list[Row]:
    """Turn each request for ready jobs into a tuple of SQL parameters, in `LINES` order."""
    return [
        (kind.tenant, kinds.kind_id(kind), kind.queue, kind.task, count, ready_at, seq)
        for kind, count, ready_at, seq in map(astuple, lines)
    ]


def lines_of(session: Session, tenants: Collection[str]) -> dict[Kind, LineHead]:
    return by_kind(session.query(HEADS, rows=[(tenant,) for tenant in tenants]))


def by_kind(rows: Iterable[Row]) -> dict[Kind, LineHead]:
    return {Kind._make(row[:-2]): LineHead(row[-2], bool(row[-1])) for row in rows}
