"""Grouping failed jobs by cause: their task, their error's type and gist, and where it was raised.

A job's `cause` is filled in after it has failed, so that recording an outcome costs no more.
"""

import hashlib
import re

from sooner.core.attempts import Failure
from sooner.store.engines.database import Database
from sooner.store.jobs.locking import BATCH

_UNGROUPED = """
    SELECT seq, attempt, task, error FROM sooner.job WHERE state = 'failed' AND cause IS NULL
    ORDER BY cause DESC, finished_at DESC LIMIT :limit
"""
# A job may have been retried since it was read, and may even have failed again.
_GROUP = """
    UPDATE sooner.job SET cause = failure.cause
    FROM {rows seq BIGINT, attempt INTEGER, cause BIGINT} AS failure
    WHERE job.seq {is failure.seq} AND job.attempt = failure.attempt AND {unsynced} AND {filter
        state = 'failed'
        AND job.seq {in SELECT seq FROM sooner.job WHERE seq {in :seqs BIGINT} {skip locked}}
    }
    RETURNING job.seq
"""

_PYTHON_FRAME = re.compile(r'File "(?:[^"\n]*[/\\])?([^"/\\\n]*)", line (\d+), in (\S+)')
_OTHER_FRAME = re.compile(r"^[ \t]+at (.{1,200})", re.MULTILINE)  # JavaScript, Java and .NET
# This matches the parts of a message that differ from job to job, such as ids and quoted values.
# A status code or the name of a setting, such as 'PAYMENT_URL', tells causes apart, and is `kept`.
_PARTICULAR = re.compile(
    r"""
    (?P<kept> (?i:\b(?:http|status|code|errno)\W{1,3}\d{1,3}\b) | (['"])[A-Z][A-Z_]+\2 )
    | (?<!\w)'[^'\n]*' | "[^"\n]*"
    | (?<![\w.+/-]) (?: [\w.+/-]*[\d@/][\w.+@/?&=%-]* | [a-f]{8,}\b | [a-z]{2,5}_[a-z]*[A-Z]\w{6,} )
    """,
    re.VERBOSE,
)


def origin(error: Failure) -> str:
    """Return where the error was raised, or an empty string if its traceback does not say."""
    if error.type == "Timeout":  # a timeout's traceback shows only where the job was stopped
        return ""
    if frames := _PYTHON_FRAME.findall(error.traceback):
        return "{}:{} in {}".format(*frames[-1])
    return frame[1] if (frame := _OTHER_FRAME.search(error.traceback)) else ""


def gist(message: str) -> str:
    """Return a message with its ids, numbers, addresses and quoted values replaced by `*`."""
    masked = _PARTICULAR.sub(lambda match: match["kept"] or "*", message[:500])
    return re.sub(r"\*(?:[\s,:]*\*)+", "*", masked)  # so that lists of any length look the same


def cause_of(task: str, error: Failure | None) -> int:
    parts = (task, error.type, origin(error), gist(error.message)) if error else (task,)
    return int.from_bytes(hashlib.blake2b(ascii(parts).encode(), digest_size=6).digest()) + 1


def group_some(db: Database) -> bool:
    """Store a hash of task and error on a batch of failed jobs. Say whether more may be left."""
    with db.session() as session:
        rows = session.query(_UNGROUPED, limit=BATCH)
        causes = [
            (seq, attempt, cause_of(task, Failure.from_json(error)))
            for seq, attempt, task, error in rows
        ]
        if not causes:
            return False
        with session.group(durable=False):
            grouped = session.query(_GROUP, rows=causes, seqs=[row[0] for row in rows])
    return len(rows) == BATCH and bool(grouped)
