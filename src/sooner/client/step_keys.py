"""Naming each call of a step, so that a later run of its job finds it again.

In a job's own line of control, calls come in the same order on every run, so a call is known by
its name and its count. In a branch, which is another asyncio task or thread, the order depends on
timing. There a call is known by its arguments too, or else by the call that the branch made last.
"""

import hashlib
import sys
import threading
from collections import defaultdict
from contextlib import suppress
from contextvars import ContextVar
from itertools import count
from typing import Any, NamedTuple

import msgspec

from sooner.client.values import to_plain

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
NO_ARGUMENTS: Arguments = ((), {})


class Scope(NamedTuple):
    """The body of a task, or of a step, in which other steps are counted apart."""

    key: str
    line: object


scope: ContextVar[Scope | None] = ContextVar("sooner.step", default=None)
_previous: ContextVar[str] = ContextVar("sooner.previous_step", default="")


def current_line() -> object:
    """Return the asyncio task that is running, or else the thread's id."""
    asyncio = sys.modules.get("asyncio")
    on_loop = asyncio and asyncio._get_running_loop()
    return asyncio.current_task() if asyncio and on_loop else threading.get_ident()


class StepKeys:
    def __init__(self, line: object) -> None:
        self._top = Scope("", line)
        self._counts: defaultdict[str, count[int]] = defaultdict(count)

    def next(self, name: str, arguments: Arguments) -> str:
        outer, line = scope.get() or self._top
        branched = current_line() != line
        if branched:
            name = f"{name}({digest(arguments, _previous.get())})"
        name = f"{outer}/{name}" if outer else name
        key = f"{name}#{next(self._counts[name])}"
        if len(key) > 300:  # an index has room for only so much
            key = _hash(key.encode())
        if branched:
            _previous.set(key)
        return key


def digest(arguments: Arguments, otherwise: str = "") -> str:
    """Hash a call's arguments, and `otherwise` too unless they are all data that tells it apart."""
    opaque = [] if any(arguments) else [otherwise]

    def simplify(value: object) -> object:
        with suppress(TypeError):
            return getattr(value, "reference", None) or to_plain(value)
        opaque.append(otherwise)
        return type(value).__name__

    try:
        data = msgspec.msgpack.encode(arguments, enc_hook=simplify, order="deterministic")
    except (TypeError, ValueError, OverflowError, RecursionError):
        data, opaque = b"", [otherwise]
    return _hash(data + "".join(opaque[:1]).encode())


def _hash(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=12).hexdigest()
