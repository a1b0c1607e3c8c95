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

from sooner.codec.values import is_handle, is_model, to_plain
from sooner.flows.journal.arguments import row_id
from sooner.store.flows.entries import Entry

_NESTED = "0.2"  # as a scope: within a step that did not finish
_MAX_HASHED: dict[type, int] = {str: 20_000, bytes: 20_000}
_MAX_HASHED |= dict.fromkeys((list, tuple, dict, set, frozenset), 1000)

_Series = tuple[str, str, str, str | None]  # a scope, a kind, a name and a digest


class Ambiguous(Exception):
    """Equal calls in several branches had different endings, and nothing says whose is whose."""


class OldEntries:
    def __init__(self, entries: list[Entry]) -> None:
        """Give the entries what they lack: a scope, and a place before all newer endings."""
        keys, by_series = {entry.key for entry in entries}, defaultdict[_Series, list[Entry]](list)
        for entry in entries:
            outer = entry.key.rpartition(f"/{entry.name}")[0]
            if entry.kind == "step" and not entry.scope and (outer or "#" not in entry.key):
                entry.scope = outer if outer in keys else _NESTED
            by_series[_series_of(entry)].append(entry)
        self._series = {series: deque(_in_order(each)) for series, each in by_series.items()}
        self._ambiguous = {series for series, each in by_series.items() if _is_ambiguous(each)}
        ended = [e for e in entries if e.finished and not e.scope and not _placed_anew(e)]
        for position, entry in enumerate(sorted(ended, key=_finished_at), -len(ended)):
            entry.position = position

    def take(self, call: Entry, digest: Callable[[], str] | None) -> Entry | None:
        """An entry of an unfinished step gets the call's scope, which the caller has to store."""
        if call.kind not in ("step", "sleep", "receive", "join"):
            return None
        if call.kind == "sleep" and call.arguments != call.origin:  # it prolongs another sleep
            return None
        identity = digest and digest()
        for scope in (call.scope, call.scope and _NESTED):
            if entries := self._series.get(series := (scope, call.kind, call.name, identity)):
                if series in self._ambiguous:
                    raise Ambiguous
                entries[0].scope = call.scope
                return entries.popleft()
        return None

    def put_back(self, entry: Entry) -> None:
        self._series.setdefault(_series_of(entry), deque()).append(entry)


def is_from_a_branch(entry: Entry) -> bool:
    """Whether 0.2 stored it for another thread or asyncio task than the job's own."""
    return not entry.number and _branch(entry).endswith(")")


def raised_before(entry: Entry, attempt: int) -> bool:
    """Whether it is an exception that 0.2 left stored, as it undid one only once a retry began."""
    return not entry.number and entry.error is not None and entry.attempt != attempt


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


def _series_of(entry: Entry) -> _Series:
    identity = {"step": (entry.arguments or "")[:24], "join": entry.key[5:]}.get(entry.kind)
    return entry.scope, entry.kind, entry.name, identity


def _placed_anew(entry: Entry) -> bool:
    return entry.position is not None and entry.position > 0


def _in_order(entries: list[Entry]) -> list[Entry]:
    """Sort one branch's calls as they were made. They came as they started, which may differ."""
    counts = {entry: entry.key.rpartition("#")[2] for entry in entries}
    if len({*map(_branch, entries)}) == 1 and all(map(str.isdecimal, counts.values())):
        return sorted(entries, key=lambda entry: int(counts[entry]))
    return entries


def _is_ambiguous(entries: list[Entry]) -> bool:
    """A key does not say which branch made a call, so any two from branches may be of two."""
    if any(map(_placed_anew, entries)):  # a run has passed this check, and the order is stored
        return False
    mixed = len({*map(_branch, entries)}) > 1 or any(map(is_from_a_branch, entries))
    return mixed and len({(entry.result, entry.error) for entry in entries}) > 1
