"""Telling other workers which of a worker's flows have lent their slots."""

from collections.abc import Mapping

from sooner.core.attempts import Key
from sooner.store.engines.database import Database

# Other workers count a running job as holding a slot only while its `overtook` is not NULL.
_MARK = """
    UPDATE sooner.job SET overtook = changed.mark
    FROM {rows job_seq BIGINT, job_token BIGINT, mark INTEGER} AS changed
    WHERE seq {is changed.job_seq} AND token = changed.job_token AND {unsynced} AND seq {in
        SELECT seq FROM sooner.job WHERE seq {in :seqs BIGINT} AND state = 'running' {skip locked}
    }
    RETURNING seq, token
"""


def set_marks(db: Database, marks: Mapping[Key, int | None]) -> set[Key]:
    """Tell other workers which jobs hold a slot: a paused job's value in `marks` is None.

    Return the jobs that were updated. Locked rows are skipped.
    """
    rows = [(*key, mark) for key, mark in marks.items()]
    with db.session() as session, session.group(durable=False):
        marked = session.query(_MARK, rows=rows, seqs=[seq for seq, _ in marks])
    return {(seq, token) for seq, token in marked}
