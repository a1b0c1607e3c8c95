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

_NESTED = "0.2"  # the scope of a nested step whose outer step did not finish, so was not stored
_MAX_HASHED: dict[type, int] = {str: 20_000, bytes: 20_000}
_MAX_HASHED |= dict.fromkeys((list, tuple, dict, set, frozenset), 1000)

_Series = tuple[str, str, str, str | None]  # a scope, a kind, a name and a digest


class Ambiguous(Exception):
    """Equal calls in several branches had different endings. The message follows a call's name."""


class OldEntries:
    def __init__(self, entries: list[Entry]) -> None:
        """Infer what Sooner 0.2 did not store: each call's outer step, and the finishing order."""
        keys, by_series = {entry.key for entry in entries}, defaultdict[_Series, list[Entry]](list)
        for entry in entries:
            outer = entry.key.rpartition(f"/{entry.name}")[0]
            if entry.kind == "step" and not entry.scope and (outer or "#" not in entry.key):
                entry.scope = outer if outer in keys else _NESTED
            by_series[_series_of(entry)].append(entry)
        self._series = {series: deque(_in_order(each)) for series, each in by_series.items()}
        self._ambiguous = {series for series, each in by_series.items() if _is_ambiguous(each)}
        ended = [e for e in entries if e.finished and not e.scope and not _has_new_position(e)]
        for position, entry in enumerate(sorted(ended, key=_finished_at), -len(ended)):
            entry.position = position

    def take(self, call: Entry, digest: Callable[[], str] | None) -> Entry | None:
        """Return what Sooner 0.2 stored for a call. The caller must save the `scope` set on it."""
        if not self._series or call.kind not in ("step", "sleep", "receive", "join"):
            return None
        if call.kind == "sleep" and call.arguments != call.origin:  # 0.2 never extended a sleep
            return None
        identity = digest and digest()
        for scope in (call.scope, call.scope and _NESTED):
            if entries := self._series.get(series := (scope, call.kind, call.name, identity)):
                if series in self._ambiguous:
                    raise Ambiguous(
                        "was called with equal arguments in several branches under Sooner 0.2,"
                        " which did not store whose result is whose"
                    )
                entries[0].scope = call.scope
                return entries.popleft()
        return None

    def give_back(self, entry: Entry) -> None:
        self._series.setdefault(_series_of(entry), deque()).appendleft(entry)


def is_from_a_branch(entry: Entry) -> bool:
    """Whether Sooner 0.2 stored this call for a thread or asyncio task that the job started."""
    return not entry.number and _branch(entry).endswith(")")


def raised_before(entry: Entry, attempt: int) -> bool:
    """Whether this call raised in an earlier attempt, under Sooner 0.2, which kept the error."""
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


def _has_new_position(entry: Entry) -> bool:
    return entry.position is not None and entry.position > 0


def _in_order(entries: list[Entry]) -> list[Entry]:
    """Sort one thread's or task's calls by the `#count` in their keys, as times may mislead."""
    counts = {entry: entry.key.rpartition("#")[2] for entry in entries}
    if len({*map(_branch, entries)}) == 1 and all(map(str.isdecimal, counts.values())):
        return sorted(entries, key=lambda entry: int(counts[entry]))
    return entries


def _is_ambiguous(entries: list[Entry]) -> bool:
    """Whether these equal calls ended differently, and may be from different threads or tasks."""
    if any(map(_has_new_position, entries)):  # a run on a newer Sooner has stored their order
        return False
    mixed = len({*map(_branch, entries)}) > 1 or any(map(is_from_a_branch, entries))
    return mixed and len({(entry.result, entry.error) for entry in entries}) > 1
