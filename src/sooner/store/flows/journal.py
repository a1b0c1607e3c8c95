"""What a running job reads and stores as it goes. Each write is fenced by its claim."""

from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import asdict, astuple, replace

from sooner.core.attempts import Claim
from sooner.core.records import Progress
from sooner.store.engines.database import Row, Session, Statement, StorePart, in_session
from sooner.store.engines.notation import columns
from sooner.store.flows import entries, events, joins, messages
from sooner.store.flows.entries import COLUMNS, COMMITTED, TYPED_COLUMNS, Entry
from sooner.store.flows.events import EventRow
from sooner.store.flows.messages import Message
from sooner.store.jobs.folding import NEWEST_PAYLOAD

_CLAIMED = "FROM sooner.job WHERE seq = :seq AND token = :token AND finished_at IS NULL"
_FENCE = f"SELECT cancelling {_CLAIMED} {{for update}}"
_CANCELLED = f"SELECT cancelling {_CLAIMED}"
_BEGIN = f"""
    UPDATE sooner.job
    SET flow_since = started_at,
        flow_payload = CASE WHEN fold_key IS NOT NULL THEN {NEWEST_PAYLOAD} END
    WHERE seq = :seq AND token = :token AND finished_at IS NULL AND flow_since IS NULL
"""
_RESET_RETRIES = """
    UPDATE sooner.job SET failures = 0, crashes = 0, losses = 0
    WHERE seq = :seq AND token = :token AND finished_at IS NULL AND failures + crashes + losses > 0
"""
_INSERT = f"""
    INSERT INTO sooner.journal (job, {COLUMNS})
    SELECT claimed.seq, new.*
    FROM (SELECT seq {_CLAIMED} %s) AS claimed, {{rows {TYPED_COLUMNS}}} AS new
"""
_CHANGING = [n for n in Entry.__struct_fields__ if n not in ("key", "kind", "number")]
# A database restore can undo a run's earlier writes while its claim stays valid, or bring back
# another run's results. So a write is refused if the last one is gone, or if it changes a result.
_FOLLOWS = """(
    CAST(:follows AS TEXT) IS NULL OR EXISTS (
        SELECT 1 FROM sooner.journal
        WHERE job = :seq AND key = :follows AND {filter finished_at IS NOT NULL}
    )
)"""
_HAS_EVENTS = f"(:event = 0 OR {events.LAST_NUMBER} = :event)"
_SAVE = f"""
    {_INSERT % "{for update}"}
    WHERE {_FOLLOWS} AND {_HAS_EVENTS}
    ON CONFLICT (job, key) DO UPDATE
    SET {", ".join(f"{name} = excluded.{name}" for name in _CHANGING)}
    WHERE journal.result IS NULL OR journal.error IS NOT NULL OR journal.result = excluded.result
    RETURNING 1
"""
_ADD_EVENTS = events.ADD % _FENCE
_CONFIRM = f"SELECT 1 {_CLAIMED} AND {_HAS_EVENTS}"
# Most checkpoints are one new entry, and a list would cost the server more to read than to store.
_ADD_ONE = f"""
    INSERT INTO sooner.journal (job, {COLUMNS})
    SELECT seq, {", ".join(f"CAST(:{name} AS {type_})" for name, type_ in columns(TYPED_COLUMNS))}
    FROM (SELECT seq {_CLAIMED} {{for update}}) AS claimed WHERE {_FOLLOWS}
    ON CONFLICT DO NOTHING RETURNING 1
"""
# This statement does not lock the job, since the user's transaction would keep that lock. If two
# attempts store the same step, the second finds the first one's row, and is rolled back.
_SAVE_ONCE = f"{_INSERT % ''} WHERE TRUE ON CONFLICT DO NOTHING RETURNING 1"
_RESULT = """
    SELECT 1 FROM sooner.journal WHERE job = :seq AND key = :key AND {filter result IS NOT NULL}
"""
_REPORT = f"""
    INSERT INTO sooner.progress (job, fraction, message)
    SELECT seq, CAST(:fraction AS FLOAT), CAST(:message AS TEXT) {_CLAIMED} AND {{unsynced}}
    ON CONFLICT (job) DO UPDATE SET fraction = excluded.fraction, message = excluded.message
"""


class Checkpoint(Struct):
    """What one write stores. No entry is stored without the events that came before it."""

    entries: list[Entry]
    received: list[Message] = []  # to be deleted from the mailbox
    events: list[EventRow] = []
    follows: str | None = None  # the key of this run's last stored result, which must still exist
    begins: bool = False  # the job is a flow from now on
    resets_retries: bool = False


class Saved(NamedTuple):
    is_new: bool  # False if an earlier try of this write was committed, with the step's jobs
    cancelling: bool  # the flow was cancelled before those jobs existed, so they were missed


class ClaimLost(Exception):
    """The job is no longer this run's, so nothing was stored."""


class Journals(StorePart):
    """Every write but `save_once` and `send` can be repeated, in case its reply was lost."""

    load = in_session(entries.load)
    emitted = in_session(events.emitted)
    keep = in_session(joins.keep)
    watch = in_session(joins.watch)
    send = in_session(messages.send)
    messages = in_session(messages.oldest)

    def save(self, claim: Claim, checkpoint: Checkpoint) -> None:
        """Store a flow's new data atomically. Only a received message adds round trips."""
        with self._db.session() as session:
            if checkpoint.received:
                with session.transaction():
                    _write(session, claim, checkpoint)
                    messages.remove(session, checkpoint.received)
            elif not _add_one(session, claim, checkpoint):
                _write(session, claim, checkpoint)

    def save_with_children(self, claim: Claim, checkpoint: Checkpoint, session: Session) -> Saved:
        """Store a step's result in the transaction that enqueues the jobs that the step made."""
        step = {"seq": claim.seq, "token": claim.token, "key": checkpoint.entries[-1].key}
        answers = _write(session, claim, checkpoint, (_FENCE, step), (_RESULT, step))
        [(cancelling,)], stored_before = answers[:2]
        return Saved(not stored_before, bool(cancelling))

    def save_once(self, claim: Claim, entry: Entry, session: Session) -> bool:
        """Store a step's result in the user's transaction, which holds the step's own writes."""
        rows = [astuple(replace(entry, key=entry.key + COMMITTED))]
        if not session.query(_SAVE_ONCE, seq=claim.seq, token=claim.token, rows=rows):
            raise ClaimLost
        return True

    def cancelled(self, claim: Claim) -> bool:
        return bool(self._db.value(_CANCELLED, seq=claim.seq, token=claim.token))

    def report(self, claim: Claim, progress: Progress) -> None:
        fraction, message = astuple(progress)
        with self._db.session() as session, session.group(durable=False):
            session.query(
                _REPORT, seq=claim.seq, token=claim.token, fraction=fraction, message=message
            )


def _add_one(session: Session, claim: Claim, checkpoint: Checkpoint) -> bool:
    """Store a checkpoint that is one new entry and nothing else. Say whether it was that."""
    if len(checkpoint.entries) != 1 or checkpoint.events or checkpoint.resets_retries:
        return False
    values = asdict(checkpoint.entries[0])
    values.update(seq=claim.seq, token=claim.token, follows=checkpoint.follows)
    begin = [(_BEGIN, values)] if checkpoint.begins else []
    return bool(session.commit([*begin, (_ADD_ONE, values)], claim.seq)[-1])


def _write(
    session: Session, claim: Claim, checkpoint: Checkpoint, *first: Statement
) -> list[list[Row]]:
    """Run `first` and then store a checkpoint, in one round trip. Return each statement's rows."""
    saved, emitted, statements = checkpoint.entries, checkpoint.events, list(first)
    fence = {"seq": claim.seq, "token": claim.token, "follows": checkpoint.follows}
    fence["event"] = emitted[-1].number if emitted else 0
    if checkpoint.resets_retries:
        statements.append((_RESET_RETRIES, fence))
    if checkpoint.begins:
        statements.append((_BEGIN, fence))
    if emitted:
        statements.append((_ADD_EVENTS, fence | {"rows": emitted, "before": emitted[0].number - 1}))
        session.notification.emitted.add(claim.id)
    statements.append((_SAVE if saved else _CONFIRM, fence | {"rows": list(map(astuple, saved))}))
    answers = session.commit(statements, claim.seq)
    if len(answers[-1]) < max(1, len(saved)):
        raise ClaimLost
    return answers
