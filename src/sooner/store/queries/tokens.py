"""Reading claims by their tokens, for a server that may not be the one that made them."""

from collections.abc import Collection

from msgspec import Struct

from sooner.core.attempts import Key
from sooner.core.kinds import Kind
from sooner.core.records import State
from sooner.store.engines.database import Session
from sooner.store.jobs import kinds

_CLAIMS = f"""
    SELECT seq, token, state, ready_at, started_at, finished_at, {kinds.COLUMNS}
    FROM sooner.job WHERE seq {{in :seqs BIGINT}}
"""


class StoredClaim(Struct, gc=False):
    """A claim that still holds, or whose attempt ended its job."""

    kind: Kind
    state: State
    ready_at: float
    started_at: float
    finished_at: float | None


def read_claims(session: Session, keys: Collection[Key]) -> dict[Key, StoredClaim]:
    rows = session.query(_CLAIMS, seqs=[seq for seq, _ in keys]) if keys else []
    return {row[:2]: StoredClaim(Kind(*row[6:]), *row[2:6]) for row in rows if row[:2] in keys}
