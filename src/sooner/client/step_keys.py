"""Naming each call of a step, so that a later run of its job finds it again.

In the job's main branch, calls come in the same order on every run, so a call is known by its name
and its count. In any other branch, which is another asyncio task or thread, the order depends on
timing. There a call is known by its arguments too, or else by the call that the branch made last.
"""

import hashlib
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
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
MAX_HASHED = 1000  # items; a longer argument counts only by its length in a `quick_digest`


class Scope(NamedTuple):
    """The body of a task, or of a step, in which other steps are counted apart."""

    key: str
    branch: object


scope: ContextVar[Scope | None] = ContextVar("sooner.step", default=None)
_previous: ContextVar[str] = ContextVar("sooner.previous_step", default="")
_SIZED = (str, bytes, list, tuple, dict, set, frozenset)
_UNPACKABLE = (TypeError, ValueError, OverflowError, RecursionError)


def current_branch() -> object:
    """Return the asyncio task that is running, or else the thread's id."""
    asyncio = sys.modules.get("asyncio")
    on_loop = asyncio and asyncio._get_running_loop()
    return asyncio.current_task() if asyncio and on_loop else threading.get_ident()


class StepKeys:
    def __init__(self, branch: object) -> None:
        self._top = Scope("", branch)
        self._counts: defaultdict[str, count[int]] = defaultdict(count)

    def next(self, name: str, arguments: Arguments) -> str:
        outer, branch = scope.get() or self._top
        branched = current_branch() != branch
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

    Changed arguments alone prove nothing, as they may hold the time. A swap is certain when they
    are those of another stored call, which has not come in its own place.
    """

    def __init__(self, stored: Iterable[StepRecord]) -> None:
        self._awaited = {record.arguments for record in stored}
        self._early: dict[str, str] = {}  # digests that came out of place, and their steps
        self._mismatched: set[str] = set()  # steps of which a call got a result for other arguments

    def note(self, name: str, arguments: str, record: StepRecord | None) -> None:
        if record and record.arguments == arguments:
            self._awaited.discard(arguments)
            self._early.pop(arguments, None)
            return
        if record:
            self._mismatched.add(name)
        if arguments in self._awaited:
            self._early[arguments] = name

    def problem(self) -> str | None:
        for name in self._mismatched.intersection([*self._early.values()]):
            return (
                f"the calls of the step {name} came in another order than before, so one would get"
                " another's result. Keep their order fixed, as by sorting a set, and enqueue the"
                " job again"
            )
        return None


def quick_digest(name: str, arguments: Arguments) -> str:
    """Hash a call cheaply, however large its arguments, and without running any of their code."""
    args, kwargs = arguments
    values = [
        len(value) if type(value) in _SIZED and len(value) > MAX_HASHED else value
        for value in (*args, *(kwargs[key] for key in sorted(kwargs)))
    ]
    try:
        return _hash(_pack((name, values), lambda v: str(v) if isinstance(v, PurePath) else None))
    except _UNPACKABLE:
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
        data = _pack(arguments, simplify)
    except _UNPACKABLE:
        data, opaque = b"", [otherwise]
    return _hash(data + "".join(opaque[:1]).encode())


def _pack(value: object, simplify: Callable[[object], object]) -> bytes:
    """Encode alike in every process. The encoder itself sorts only dicts whose keys are text."""
    return msgspec.msgpack.encode(
        msgspec.to_builtins(value, enc_hook=simplify, order="deterministic", builtin_types=[bytes])
    )


def _hash(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=12).hexdigest()
