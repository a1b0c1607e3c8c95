"""Values as people read them, in logs, tables and pages."""

import os
import re

_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_UNITS = (("d", 86400, 2), ("h", 3600, 2), ("min", 60, 2), ("s", 1, 1), ("ms", 1e-3, 1))


def printable(text: str, *, lines: bool = False) -> str:
    """Escape whatever a terminal would obey, so that users' text stays text."""
    kept = "\n\t" if lines else ""
    return _CONTROLS.sub(lambda m: m[0] if m[0] in kept else ascii(m[0])[1:-1], text)


def worker_command() -> str:
    """What to tell someone to run. A framework that wraps the CLI has a command of its own."""
    return os.environ.get("SOONER_WORKER_COMMAND", "sooner worker MODULE:APP")


def duration(seconds: float | None) -> str:
    """Spell a duration to about three digits: `35.2 ms`, `4.1 s`, `12 min`."""
    if seconds is None:
        return "-"
    for unit, size, least in _UNITS:
        if seconds >= size * least:
            return f"{float(f'{seconds / size:.3g}'):g} {unit}"
    return f"{seconds * 1e6:.0f} µs" if seconds else "0"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def limit_name(name: str) -> str:
    """A task's own `concurrency=` and `rate=` make a limit named "task NAME"."""
    return f"the limit of {name}" if name.startswith("task ") else f"limit {name!r}"


def progress(fraction: float, message: str) -> str:
    percent = f"{int(fraction * 100 + 1e-9)}%"  # never 100% before the end
    return f"{percent}: {message}" if message else percent
