"""Reading the entries that Sooner 0.2 stored, which knew a call by its count.

It also kept one digest of all of a call's arguments. A step gets such an entry only if that digest
is its own, so the functions here must go on hashing exactly as 0.2 did.
"""

import hashlib
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from sooner.client.values import is_handle, is_model, to_plain
from sooner.flows.journal.arguments import row_id
from sooner.store.flows.entries import Entry

_NESTED = "0.2"  # as a scope: within a step that did not finish
_MAX_HASHED: dict[type, int] = {str: 20_000, bytes: 20_000}
_MAX_HASHED |= dict.fromkeys((list, tuple, dict, set, frozenset), 1000)


class Ambiguous(Exception):
    """Equal calls in several branches had different endings, and nothing says whose is whose."""


class OldEntries:
    def __init__(self, entries: list[Entry]) -> None:
        """Give the entries what they lack: a scope, and a place before all newer endings."""
        self._series: defaultdict[tuple[object, ...], deque[Entry]] = defaultdict(deque)
        keys = {entry.key for entry in entries}
        for entry in entries:
            outer = entry.key.rpartition(f"/{entry.name}")[0]
            if entry.kind == "step" and (outer or "#" not in entry.key):
                entry.scope = outer if outer in keys else _NESTED
            identity = {"step": (entry.arguments or "")[:24], "join": entry.key[5:]}.get(entry.kind)
            self._series[entry.scope, entry.kind, entry.name, identity].append(entry)
        ended = [e for e in entries if e.finished and not e.scope and e.position is None]
        for position, entry in enumerate(sorted(ended, key=_finished_at), -len(ended)):
            entry.position = position

    def take(self, call: Entry, digest: Callable[[], str] | None) -> Entry | None:
        if call.kind not in ("step", "sleep", "receive", "join"):
            return None
        series = self._series[call.scope and _NESTED, call.kind, call.name, digest and digest()]
        if not series:
            return None
        first = series.popleft()
        if any(_branch(other) != _branch(first) and _differ(other, first) for other in series):
            raise Ambiguous
        return first


def step_digest(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    def simplify(value: Any) -> object:
        if is_model(type(value)):
            return vars(value)
        with suppress(TypeError):
            if is_handle(type(value)):
                return value.reference
            return None if isinstance(value, Mapping) else to_plain(value)
        return row_id(value)

    samples = [*map(_sample, (*args, *(kwargs[key] for key in sorted(kwargs))))]
    try:
        return _hash((name, samples), simplify)
    except (TypeError, ValueError, OverflowError, RecursionError):
        return hashlib.blake2b(name.encode(), digest_size=12).hexdigest()


def join_digest(ids: list[str]) -> str:
    return _hash(((ids,), {}), str)


def _sample(value: Any) -> object:
    most = _MAX_HASHED.get(type(value))
    if most is None or len(value) <= most:
        return value
    return [len(value), value[:: len(value) // most] if isinstance(value, Sequence) else None]


def _hash(value: object, simplify: Callable[[object], object]) -> str:
    plain = msgspec.to_builtins(
        value, enc_hook=simplify, order="deterministic", builtin_types=[bytes]
    )
    return hashlib.blake2b(msgspec.msgpack.encode(plain), digest_size=12).hexdigest()


def _finished_at(entry: Entry) -> float:
    return entry.finished_at or 0.0


def _branch(entry: Entry) -> str:
    return entry.key.rpartition("#")[0]


def _differ(one: Entry, other: Entry) -> bool:
    return (one.result, one.error) != (other.result, other.error)
