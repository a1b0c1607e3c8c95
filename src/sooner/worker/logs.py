"""Where a worker's log goes: text on stderr or JSON on stdout, through a bounded buffer."""

import atexit
import logging
import os
import reprlib
import select
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import copy
from datetime import UTC, datetime
from functools import cache

import msgspec

from sooner.client.job import running
from sooner.codec import secrets
from sooner.support.text import printable

log = logging.getLogger("sooner")

STDOUT, STDERR = 1, 2
MAX_BUFFERED = 8 << 20  # Each stream buffers this many bytes, and then drops lines.
EXIT_PATIENCE = 0.25  # At exit, we give up on a reader that takes this long over one write.
CHUNK = 1 << 16
_NOT_EXTRA = {*vars(logging.makeLogRecord({})), "message", "asctime", "sooner_job", "sooner_task"}


def _name_job(record: logging.LogRecord) -> bool:
    """Add `sooner_job` and `sooner_task` to a record, so that any format can use them."""
    job = running.get(None)
    vars(record).setdefault("sooner_job", job.id if job else "")
    vars(record).setdefault("sooner_task", job.task if job else "")
    return True


def _hide_secrets(record: logging.LogRecord) -> bool:
    if secrets.seen.get():
        with suppress(Exception):  # The handler reports a record that cannot be formatted.
            record.msg, record.args = record.getMessage(), None
        if record.exc_info and not record.exc_text:
            record.exc_text = logging.Formatter().formatException(record.exc_info)
        for name in {"msg", "exc_text", *vars(record).keys() - _NOT_EXTRA}:
            if isinstance(text := getattr(record, name), str):
                setattr(record, name, secrets.scrubbed(text))
    return True


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        when = self.formatTime(record, "%Y-%m-%d %H:%M:%S")
        source = "" if record.name in ("sooner", "sooner.jobs") else f"{record.name}: "
        return f"{when} {record.levelname:7} {_tag(record)}{source}{record.message}"

    def format(self, record: logging.LogRecord) -> str:
        # Later lines are indented, so that text in a job's error cannot forge a line of the log.
        return printable(super().format(record), lines=True).replace("\n", "\n    ")


class _Tagged(logging.Formatter):
    """The app's own text format, with the job at the start of the message."""

    def __init__(self, own: logging.Formatter) -> None:
        self._own = own

    def format(self, record: logging.LogRecord) -> str:
        if tag := _tag(record):
            record = copy(record)
            record.msg, record.args = tag + record.getMessage(), None
        return self._own.format(record)


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        event: dict[str, object] = {
            "ts": datetime.fromtimestamp(record.created, UTC),
            "event": "log",
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": printable(super().format(record), lines=True),
        }
        if job := vars(record).get("sooner_job"):
            event |= {"job_id": job, "task": vars(record)["sooner_task"]}
        if record.exc_text:
            event["traceback"] = printable(record.exc_text, lines=True)
        for key, value in vars(record).items():
            if key not in _NOT_EXTRA:
                name = printable(str(key))
                event[f"extra_{name}" if name in event else name] = _as_json(value)
        return msgspec.json.encode(event).decode()


def _tag(record: logging.LogRecord) -> str:
    fields = vars(record)
    return "[{sooner_task} {sooner_job}] ".format_map(fields) if fields.get("sooner_job") else ""


def _as_json(value: object) -> object:
    """Encode a log record's `extra=` value as JSON, or else as a repr, so the line is not lost."""
    try:
        return msgspec.Raw(msgspec.json.encode(value, enc_hook=repr))
    except Exception:
        return printable(reprlib.repr(value))


class LogBuffer:
    """A stream that a thread writes out, so that a reader who stops reading blocks no writer."""

    def __init__(self, fd: int) -> None:
        self.patience = 0.0  # How long a writer waits for its line to go out.
        self._fd = fd
        self._pid = os.getpid()
        self._changed = threading.Condition()
        self._pending: deque[bytes] = deque()
        self._size = 0
        self._dropped = 0  # How many lines were dropped since the last warning.
        self._moved_at = 0.0  # When the present write began.
        threading.Thread(target=self._run, name="sooner-log", daemon=True).start()
        atexit.register(self.drain, EXIT_PATIENCE)

    def write(self, text: str) -> None:
        self.put(text.encode(errors="backslashreplace"))

    def put(self, data: bytes) -> None:
        if os.getpid() != self._pid:  # A forked process has no writer thread, so write directly.
            return self._send(data)
        with self._changed:
            if self._size > MAX_BUFFERED:
                self._dropped += data.count(b"\n")
                return None
            if not self._pending:
                self._moved_at = time.monotonic()
            self._pending.append(data)
            self._size += len(data)
            self._changed.notify_all()
        return self.drain(self.patience, time.monotonic() + self.patience)

    def drain(self, patience: float, until: float = float("inf")) -> None:
        """Wait for the buffer to empty. Give up at `until`, or if one write takes `patience`."""
        with self._changed:
            while self._pending and os.getpid() == self._pid:
                if (left := min(self._moved_at + patience, until) - time.monotonic()) <= 0:
                    return
                self._changed.wait(left)

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._pending)
            self._send(self._pending[0])
            with self._changed:
                self._size -= len(self._pending.popleft())
                self._changed.notify_all()
                dropped = 0 if self._pending else self._dropped
                self._dropped -= dropped
            if dropped:
                log.warning("dropped %d line(s) of this log while nothing read it", dropped)

    def _send(self, data: bytes) -> None:
        rest = memoryview(data)
        with suppress(OSError):  # The reader may have closed its end.
            while rest:
                try:
                    rest = rest[os.write(self._fd, rest[:CHUNK]) :]
                except BlockingIOError:
                    select.select([], [self._fd], [])
                self._moved_at = time.monotonic()


buffer_for = cache(LogBuffer)


def configure(log_format: str, *, patience: float = 0.0) -> None:
    """Set up logging. Call this after importing the app, so that the app's own text format stays.

    Every handler that writes to a standard stream, the app's too, is made to write to a buffer.
    """
    as_json = log_format == "json"
    own = logging.StreamHandler(sys.stdout if as_json else sys.stderr)
    own.setFormatter(_Json() if as_json else _Text())
    logging.basicConfig(level=logging.INFO, handlers=[own], force=as_json)
    log.setLevel(log.level or logging.INFO)
    log.disabled = logging.getLogger("sooner.jobs").disabled = False
    streams = {sys.__stdout__: STDOUT, sys.__stderr__: STDERR}
    for logger in [logging.root, *logging.root.manager.loggerDict.values()]:
        for handler in getattr(logger, "handlers", ()):
            handler.addFilter(_name_job)
            handler.addFilter(_hide_secrets)
            given = handler.formatter or logging.Formatter()
            plain = isinstance(handler, logging.StreamHandler) and type(given) is logging.Formatter
            if plain and "sooner_job" not in (given._fmt or ""):
                handler.setFormatter(_Tagged(given))
            stream = vars(handler).get("stream")
            if isinstance(handler, logging.StreamHandler) and stream and stream in streams:
                buffer = buffer_for(streams[stream])
                buffer.patience = patience
                handler.setStream(buffer)


def drain() -> None:
    """Write out what is buffered, before an exit that skips `atexit`."""
    for fd in (STDOUT, STDERR):
        buffer_for(fd).drain(EXIT_PATIENCE)


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Log and end the process if the block raises, so that its jobs are not held for ever."""
    try:
        yield
    except BaseException:
        try:
            log.exception("a worker process cannot go on")
        finally:
            os._exit(1)
