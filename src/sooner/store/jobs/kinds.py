"""How a job's `Kind` (queue, priority, task and so on) is stored: as columns, and as a hash."""

import hashlib
import sys
from functools import lru_cache

import msgspec

from sooner.core.kinds import Kind
from sooner.store.engines.database import Session
from sooner.store.vacuum.bookmarks import NO_BOOKMARK, bookmarked_heads

COLUMNS = "queue, priority, task, label, size_bin, tenant, refused_by"  # in Kind's order
TYPED_COLUMNS = """
    queue TEXT, priority INTEGER, task TEXT, label TEXT, size_bin INTEGER, tenant TEXT,
    refused_by TEXT
"""

_FIRST = "SELECT seq FROM sooner.job WHERE state = 'ready' %s ORDER BY tenant, kind, ready_at, seq"
# This finds each kind's oldest ready job with one index probe, however many jobs are ready.
_HEADS = f"""
    WITH RECURSIVE head (seq, number) AS (
        SELECT ({_FIRST % ""} LIMIT 1), 1 WHERE {NO_BOOKMARK}
        UNION ALL
        SELECT ({_FIRST % "AND (tenant, kind) >= (last.tenant, last.kind + 1)"} LIMIT 1), number + 1
        FROM head JOIN sooner.job AS last ON last.seq {{is head.seq}} WHERE number < :limit
    )
    SELECT {COLUMNS}, ready_at FROM sooner.job WHERE seq {{in
        SELECT seq FROM head {{postgres UNION ALL ({bookmarked_heads()} LIMIT :limit)}}
    }}
"""


@lru_cache(maxsize=4096)
def kind_id(kind: Kind) -> int:
    """Hash `kind` to an id that is the same in every process. Its 53 bits fit in a float."""
    return int.from_bytes(hashlib.blake2b(msgspec.json.encode(kind), digest_size=7).digest()) >> 3


def heads(session: Session, limit: int = sys.maxsize) -> dict[Kind, float]:
    """Group ready jobs by `Kind` (queue, task, ...), and return each group's oldest `ready_at`."""
    return {Kind._make(row[:-1]): row[-1] for row in session.query(_HEADS, limit=limit)}
