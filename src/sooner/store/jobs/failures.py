"""Grouping failed jobs by cause: their task, what their errors say, and where they were raised.

An operator retries or deletes a whole group at once. So a part of a message is ignored only if it
is plainly an id or a value. In doubt it is kept, which at worst makes two groups of one cause.
A job's `cause` is filled in after it has failed, so that recording an outcome costs no more.
"""

import hashlib
import re
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple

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

_PYTHON_FRAME = re.compile(r'File "([^"\n]*)", line (\d+), in (\S+)(?:\n[ |]* {4}(.*))?')
_OTHER_FRAME = re.compile(r"^[ \t]+at (.{1,200})", re.MULTILINE)  # JavaScript, Java and .NET
_LIBRARY = re.compile(r"^<|/(site|dist)-packages/|/lib/python3[\d.t]*/|/Lib/")
_SOONER = f"{Path(__file__).parents[2].as_posix()}/"
# An error's line in a traceback. Those of an exception group's members follow a bar.
_ERROR_LINE = re.compile(r"^(?: +\| )?([A-Za-z_][\w.]*(?:: .*)?)$", re.MULTILINE)
_STATUS = "|".join(str(status.value) for status in HTTPStatus if status >= 300)
# These parts of a message tell causes apart, though they look like ids.
_KEPT = (
    r"(?i:status|code|errno|error|signal|port|sqlstate)\W{1,4}[A-Z]{0,2}\d{1,5}\b",
    rf"(?i:http\S{{0,4}}|response|server|upstream|api):? (?:{_STATUS})\b",
    rf"(?:got|gave|said|with|is|was|a|[a-z]+ed) (?:{_STATUS})\b",
    rf"(?<![_.,#/-])(?<!\w )(?:{_STATUS})(?![\w-]|[.,]\d)",  # "(404)", but not "order 404"
    rf"(?:{_STATUS}) (?:[A-Z][A-Za-z]|error|response|status|from)",  # 404 Not Found
    r"(?:^|(?<=: ))[A-Z]{1,4}\d{2,5}\b",  # a message that begins with a code, such as E101
    r"""(?<=['"])[A-Za-z_]+\d\d?(?=['"])""",  # a key or a column, such as 'address2'
    r"[a-z]+://[\w.:@-]+",  # a URL, up to its path
)
# After these words, Python or a database quotes the data that it was given.
_BEFORE_DATA = (
    r"(?:invalid literal|invalid input syntax|could not convert)[^:\n]{0,60}:",
    r"Key \([^\n=]{1,200}=|row contains|parameters:|Duplicate entry",
)
_IGNORED = (
    r"(?<![\w.+-])[\w.+-]+@[\w.-]+",  # an email address
    r"""(?<![\w.~/-])(?:[\w.~-]*/[\w-]+[./]|/\w)[^\s'")]*""",  # a path
    r"[\da-f]{8}-[\da-f-]{27}|[a-f]{8,}\b",  # a UUID, or a hash
    r"(?<!_)[a-z]{2,5}_[a-z\d]*[A-Z][A-Za-z\d]{6,}",  # cus_NffrFeUfNVHib
    r"\d+ sub-exceptions?",  # the size of an exception group
    r"[^\W\d_]*\d[^\W_]*",  # a word with a digit in it
)
# A match begins only at the start of a word, so that a long word is not scanned from each letter.
_PARTICULAR = re.compile(
    rf"""(?<![^\W_])(?:(?P<kept>{"|".join(_KEPT)})(?:[/?][^\s'"]*)?"""
    rf"|(?P<before>{'|'.join(_BEFORE_DATA)})(?: '[^'\n]*'|.*)|{'|'.join(_IGNORED)})"
)


class Origin(NamedTuple):
    """The last line of the app's own code that an error passed through."""

    place: str = ""  # such as "shop.py:9 in charge"
    code: str = ""


def origin(task: str, error: Failure) -> Origin:
    if error.type == "Timeout":  # a timeout's traceback shows only where the job was stopped
        return Origin()
    frames = _PYTHON_FRAME.findall(error.traceback.replace("\\", "/"))
    if not frames:
        places = _OTHER_FRAME.findall(error.traceback)
        return Origin(next((p for p in places if not re.search("node_modules|node:", p)), ""))
    package = task.partition(".")[0]  # the app may itself be installed among the libraries

    def is_own(path: str) -> bool:
        installed = f"-packages/{package}/" in path or path.endswith(f"-packages/{package}.py")
        return installed or not (_LIBRARY.search(path) or path.startswith(_SOONER))

    path, line, function, code = next((f for f in reversed(frames) if is_own(f[0])), frames[-1])
    return Origin(f"{path.rpartition('/')[2]}:{line} in {function}", code)


def inner_errors(error: Failure) -> list[str]:
    """Return the first lines of the errors that this one was raised from, or that it groups."""
    own = f"{error}".splitlines()
    return [line for line in dict.fromkeys(_ERROR_LINE.findall(error.traceback)) if line not in own]


def gist(message: str) -> str:
    """Return a message with its ids, numbers, paths and addresses replaced by `*`."""
    masked = _PARTICULAR.sub(lambda match: match["kept"] or f"{match['before'] or ''}*", message)
    return re.sub(r"\*(?:[\s,:.'\"_-]*\*)+", "*", masked)  # lists of any length look the same


def cause_of(task: str, error: Failure | None) -> int:
    parts = [task]
    if error:
        place, code = origin(task, error)
        place = re.sub(r":(line )?\d+", "", place)  # an edit elsewhere in the file moves the line
        parts += [error.type, place, code, gist(error.message)]
        parts += sorted({gist(line) for line in inner_errors(error)})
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
