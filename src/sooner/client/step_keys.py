"""Naming each call of a step, so that a later run of its job finds it again.

In the job's main branch, calls come in the same order on every run, so a call is known by its name
and its count. In any other branch, which is another asyncio task or thread, the order depends on
timing. There a call is known by its arguments too, or else by the call that the branch made last.
"""

import hashlib
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from itertools import count
from typing import Any, NamedTuple
from uuid import UUID

import msgspec
from msgspec.structs import replace

from sooner.client.values import is_handle, is_model, to_plain
from sooner.store.steps import StepRecord

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
NO_ARGUMENTS: Arguments = ((), {})
# By type, about how many of an argument's items a `quick_digest` reads.
MAX_HASHED: dict[type, int] = {str: 20_000, bytes: 20_000}
MAX_HASHED |= dict.fromkeys((list, tuple, dict, set, frozenset), 1000)


class Scope(NamedTuple):
    """The body of a task, or of a step, in which other steps are counted apart."""

    key: str
    branch: object
    path: int = 0  # of the step's own call

    @contextmanager
    def entered(self) -> Iterator[None]:
        outer = scope.set(self)
        try:
            yield
        finally:
            scope.reset(outer)


scope: ContextVar[Scope | None] = ContextVar("sooner.step", default=None)
_previous: ContextVar[str] = ContextVar("sooner.previous_step", default="")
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
        self._raised: defaultdict[str, int] = defaultdict(int)  # by scope

    def path(self) -> int:
        """Stand for the calls that have raised before the next one, in whatever order."""
        outer = scope.get() or self._top
        return (
            outer.path ^ self._raised.get(outer.key, 0) if current_branch() == outer.branch else 0
        )

    def note_raised(self, key: str) -> None:
        self._raised[(scope.get() or self._top).key] ^= int(_hash(key.encode())[:15], 16)

    def next(self, name: str, arguments: Arguments) -> str:
        outer, branch, _ = scope.get() or self._top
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
    are those of another stored call, which has not come in its own place. That may show only in a
    later run, so a record also keeps the first other arguments that got its result.
    """

    def __init__(self, stored: Iterable[StepRecord]) -> None:
        self._awaited = {each for r in stored if not r.retried for each in digests_of(r)}
        self._early: dict[str, str] = {}  # digests that came out of place, and their steps
        self._mismatched: set[str] = set()  # steps of which a call got a result for other arguments

    def note(self, name: str, arguments: str, record: StepRecord | None) -> StepRecord | None:
        """Return the record as it must be stored from now on, if this call changes it."""
        known = digests_of(record)
        if record and known != [arguments]:
            self._mismatched.add(name)
        if arguments in known:
            self._awaited.discard(arguments)
            self._early.pop(arguments, None)
            return None
        if arguments in self._awaited:
            self._early[arguments] = name
        if record and len(known) == 1:
            return replace(record, arguments=f"{record.arguments} {arguments}")
        return None

    def varies(self, name: str) -> bool:
        return name in self._mismatched

    def problem(self) -> str | None:
        for name in self._mismatched.intersection([*self._early.values()]):
            return (
                f"the calls of the step {name} came in another order than before, so one would get"
                " another's result. Keep their order fixed, as by sorting a set, and enqueue the"
                " job again"
            )
        return None


def digests_of(record: StepRecord | None) -> list[str]:
    return record.arguments.split() if record and record.arguments else []


def quick_digest(name: str, arguments: Arguments) -> str:
    """Hash a call cheaply, however large its arguments."""

    def simplify(value: object) -> object:
        if is_model(type(value)):
            return vars(value)
        with suppress(TypeError):  # a mapping may read its items from anywhere
            return None if isinstance(value, Mapping) else _plain(value)
        return _row_id(value)

    args, kwargs = arguments
    values = [*map(_sample, (*args, *(kwargs[key] for key in sorted(kwargs))))]
    try:
        return _hash(_pack((name, values), simplify))
    except _UNPACKABLE:
        return _hash(name.encode())


def digest(arguments: Arguments, otherwise: str = "") -> str:
    """Hash a call's arguments, and `otherwise` too unless they are all data that tells it apart."""
    opaque = [] if any(arguments) else [otherwise]

    def simplify(value: object) -> object:
        with suppress(TypeError):
            return _plain(value)
        opaque.append(otherwise)
        return [type(value).__name__, _row_id(value)]

    try:
        data = _pack(arguments, simplify)
    except _UNPACKABLE:
        data, opaque = b"", [otherwise]
    return _hash(data + "".join(opaque[:1]).encode())


def _sample(value: Any) -> object:
    """Stand in for a long argument by its length and, if it has an order, by a spread of it."""
    most = MAX_HASHED.get(type(value))
    if most is None or len(value) <= most:
        return value
    return [len(value), value[:: len(value) // most] if isinstance(value, Sequence) else None]


def _plain(value: Any) -> object:
    return value.reference if is_handle(type(value)) else to_plain(value)


def _row_id(value: Any) -> object:
    """Tell apart objects that are not data, such as an ORM's rows, by their `pk` or `id`."""
    for name in ("pk", "id"):
        with suppress(Exception):  # it may be a property
            if isinstance(found := getattr(value, name), int | str | UUID):
                return found
    return None


def _pack(value: object, simplify: Callable[[object], object]) -> bytes:
    """Encode alike in every process. The encoder itself sorts only dicts whose keys are text."""
    return msgspec.msgpack.encode(
        msgspec.to_builtins(value, enc_hook=simplify, order="deterministic", builtin_types=[bytes])
    )


def _hash(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=12).hexdigest()
