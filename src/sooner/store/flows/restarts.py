"""Making a flow forget what it has done, so that it begins afresh."""

from sooner.store.engines.database import Session

_OF_JOBS = "{in :seqs BIGINT}"
# Events are kept, so that readers' numbers stay valid. They lose their source, or the restarted
# flow would take them for its own and not emit them again.
_FORGET = (
    f"DELETE FROM sooner.journal WHERE job {_OF_JOBS}",
    f"DELETE FROM sooner.message WHERE job {_OF_JOBS}",
    f"DELETE FROM sooner.progress WHERE job {_OF_JOBS}",
    f"DELETE FROM sooner.dependency WHERE child {_OF_JOBS} AND position < 0",
    f"UPDATE sooner.event SET source = '' WHERE job {_OF_JOBS}",
    f"""
        UPDATE sooner.job SET flow_since = NULL, flow_payload = NULL, joining = 0
        WHERE seq {_OF_JOBS} AND flow_since IS NOT NULL
    """,
)


def forget(session: Session, seqs: list[int]) -> None:
    for statement in _FORGET:
        session.query(statement, seqs=seqs)
