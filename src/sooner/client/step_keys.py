"""Naming each call of a step, so that a later run of its job finds it again.

In a job's own line of control, calls come in the same order on every run, so a call is known by
its name and its count. In a branch, which is another asyncio task or thread, the order depends on
timing. There a call is known by its arguments too, or else by the call that the branch made last.
"""

import hashlib
import sys
import threading
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from contextvars import ContextVar
from itertools import count
from pathlib import PurePath
from typing import Any, NamedTuple

import msgspec

from sooner.client.values import to_plain
from sooner.store.steps import StepRecord

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
NO_ARGUMENTS: Arguments = ((), {})
MAX_HASHED = 1000  # items; a longer argument counts only by its length in a `signature`


class Scope(NamedTuple):
    """The body of a task, or of a step, in which other steps are counted apart."""

    key: str
    line: object


scope: ContextVar[Scope | None] = ContextVar("sooner.step", default=None)
_previous: ContextVar[str] = ContextVar("sooner.previous_step", default="")
_SIZED = (str, bytes, list, tuple, dict, set, frozenset)
_SIGNER = msgspec.msgpack.Encoder(
    enc_hook=lambda value: str(value) if isinstance(value, PurePath) else None,
    order="deterministic",
)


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


class CallOrder:
    """Notices that calls of a step have changed places, so that one got another's result.

    Other arguments prove nothing, as they may hold the time. The arguments of another stored call,
    which has not come in its own place, do.
    """

    def __init__(self, stored: Iterable[StepRecord]) -> None:
        self._awaited = {record.arguments for record in stored}
        self._early: dict[str, str] = {}  # signatures that came out of place, and their steps
        self._mismatched: set[str] = set()  # steps of which a call got a result for other arguments

    def note(self, name: str, signature: str, record: StepRecord | None) -> None:
        if record and record.arguments == signature:
            self._awaited.discard(signature)
            self._early.pop(signature, None)
            return
        if record:
            self._mismatched.add(name)
        if signature in self._awaited:
            self._early[signature] = name

    def problem(self) -> str | None:
        for name in self._mismatched.intersection([*self._early.values()]):
            return (
                f"the calls of the step {name} came in another order than before, so one would get"
                " another's result. Keep their order fixed, as by sorting a set, and enqueue the"
                " job again"
            )
        return None


def signature_of(name: str, arguments: Arguments) -> str:
    """Hash a call cheaply, however large its arguments, and without running any of their code."""
    args, kwargs = arguments
    values = [
        len(value) if type(value) in _SIZED and len(value) > MAX_HASHED else value
        for value in (*args, *(kwargs[key] for key in sorted(kwargs)))
    ]
    try:
        return _hash(_SIGNER.encode((name, values)))
    except (TypeError, ValueError, OverflowError, RecursionError):
        return _hash(name.encode())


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
