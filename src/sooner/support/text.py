"""Values as people read and write them, in logs, tables, pages and files."""

import os
import re

_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_SPELLED = (("d", 86400, 2), ("h", 3600, 2), ("min", 60, 2), ("s", 1, 1), ("ms", 1e-3, 1))

HIDDEN = "[hidden]"
UNITS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0, "min": 60.0, "h": 3600.0, "d": 86400.0}
UNIT_WORDS = {
    word: unit
    for unit, words in {
        "ns": "ns nanos nanoseconds",
        "us": "us μs usec micros microseconds",
        "ms": "ms msec millis milliseconds",
        "s": "s sec secs seconds",
        "min": "min mins minutes",
        "h": "h hours",
        "d": "days",
    }.items()
    for word in words.split()
}


def printable(text: str, *, lines: bool = False) -> str:
    """Escape control characters, so that users' text cannot send commands to a terminal."""
    kept = "\n\t" if lines else ""
    return _CONTROLS.sub(lambda m: m[0] if m[0] in kept else ascii(m[0])[1:-1], text)


def one_line(text: str) -> str:
    """Fit text such as an error's message on one line, with a space for each line break."""
    return printable(re.sub(r"[ \t\r\n]+", " ", text).strip())


def quoted(text: str) -> str:
    """Mark text from a job, such as its error, inside a sentence that the view token may read."""
    return "“" + text.replace("”", '"') + "”"


def without_quotes(sentence: str) -> str:
    return re.sub("“[^”]*”?", HIDDEN, sentence)


def excerpt(text: str, length: int = 60) -> str:
    return repr(text[:length]) + "..." * (len(text) > length) if text.strip() else "nothing"


def worker_command() -> str:
    """Return the command that starts a worker. A framework that wraps the CLI sets its own."""
    return os.environ.get("SOONER_WORKER_COMMAND", "sooner worker MODULE:APP")


def duration(seconds: float | None) -> str:
    """Spell a duration to about three digits: `35.2 ms`, `4.1 s`, `12 min`."""
    if seconds is None:
        return "-"
    for unit, size, least in _SPELLED:
        if seconds >= size * least:
            return f"{float(f'{seconds / size:.3g}'):g} {unit}"
    return f"{seconds * 1e6:.0f} µs" if seconds else "0"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def limit_name(name: str) -> str:
    """Name a limit in a sentence. A task's own limit is stored under the name "task NAME"."""
    return f"the limit of {name}" if name.startswith("task ") else f"limit {name!r}"


def progress(fraction: float, message: str) -> str:
    percent = f"{int(fraction * 100 + 1e-9)}%"  # Rounding down never shows 100% before the end.
    return f"{percent}: {message}" if message else percent
