"""What a running job reads and stores as it goes. Each write is fenced by its claim."""

from msgspec import Struct
from msgspec.structs import asdict, astuple, replace

from sooner.core.attempts import Claim
from sooner.core.records import Progress
from sooner.store.engines.database import Session, Statement, StorePart, in_session
from sooner.store.engines.notation import columns
from sooner.store.flows import entries, events, joins, messages
from sooner.store.flows.entries import COLUMNS, COMMITTED, TYPED_COLUMNS, Entry
from sooner.store.flows.events import EventRow
from sooner.store.flows.messages import Message
from sooner.store.jobs.folding import NEWEST_PAYLOAD

_CLAIMED = "FROM sooner.job WHERE seq = :seq AND token = :token AND finished_at IS NULL"
_FENCE = f"SELECT 1 {_CLAIMED} {{for update}}"
_CANCELLED = f"SELECT cancelling {_CLAIMED}"
_BEGIN = f"""
    UPDATE sooner.job
    SET flow_since = started_at,
        flow_payload = CASE WHEN fold_key IS NOT NULL THEN {NEWEST_PAYLOAD} END
    WHERE seq = :seq AND token = :token AND finished_at IS NULL AND flow_since IS NULL
"""
_RESET_RETRIES = """
    UPDATE sooner.job SET failures = 0, crashes = 0, losses = 0
    WHERE seq = :seq AND failures + crashes + losses > 0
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
_SAVE = f"""
    {_INSERT % "{for update}"}
    WHERE {_FOLLOWS} AND (:event = 0 OR {events.LAST_NUMBER} = :event)
    ON CONFLICT (job, key) DO UPDATE
    SET {", ".join(f"{name} = excluded.{name}" for name in _CHANGING)}
    WHERE journal.result IS NULL OR journal.error IS NOT NULL OR journal.result = excluded.result
    RETURNING 1
"""
_ADD_EVENTS = events.ADD % _FENCE
_LAST_EVENT = f"SELECT {events.LAST_NUMBER} {_CLAIMED}"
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
        """Store a flow's new data atomically. Entries and events need only one round trip."""
        with self._db.session() as session:
            if checkpoint.received or checkpoint.resets_retries:
                with session.transaction():
                    if not session.query(_FENCE, seq=claim.seq, token=claim.token):
                        raise ClaimLost
                    _write(session, claim, checkpoint)
            else:
                _write(session, claim, checkpoint)

    def save_with_children(self, claim: Claim, checkpoint: Checkpoint, session: Session) -> bool:
        """Store a step's result in the transaction that enqueues the jobs that the step made.

        Return False if an earlier try of this write was committed, so those jobs already exist.
        """
        step = {"seq": claim.seq, "token": claim.token, "key": checkpoint.entries[-1].key}
        claimed, repeated = session.queries([(_FENCE, step), (_RESULT, step)])
        if not claimed:
            raise ClaimLost
        _write(session, claim, checkpoint)
        return not repeated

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


def _write(session: Session, claim: Claim, checkpoint: Checkpoint) -> None:
    if checkpoint.resets_retries:
        session.query(_RESET_RETRIES, seq=claim.seq)
    saved, emitted = checkpoint.entries, checkpoint.events
    fence = {"seq": claim.seq, "token": claim.token, "follows": checkpoint.follows}
    statements: list[Statement] = [(_BEGIN, fence)] if checkpoint.begins else []
    if len(saved) == 1 and not emitted:
        one = (_ADD_ONE, fence | asdict(saved[0]))
        saved = [] if session.commit([*statements, one], claim.seq)[-1] else saved
    if emitted:
        statements.append((_ADD_EVENTS, fence | {"rows": emitted, "before": emitted[0].number - 1}))
    last = emitted[-1].number if emitted else 0
    if saved:
        save = (_SAVE, fence | {"rows": list(map(astuple, saved)), "event": last})
        if len(session.commit([*statements, save], claim.seq)[-1]) < len(saved):
            raise ClaimLost
    elif emitted and session.commit([*statements, (_LAST_EVENT, fence)], claim.seq)[-1] != [
        (last,)
    ]:
        raise ClaimLost
    if emitted:
        session.notification.emitted.add(claim.id)
    if checkpoint.received:
        messages.remove(session, checkpoint.received)
