"""Digests of a call's arguments, which are the same in every process.

Data counts by its content. Anything else, such as a client or an ORM's row, counts by its type
and by its `pk` or `id`. The digest of an argument that holds a secret is encrypted.
"""

import hashlib
import inspect
import io
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, MappingView, Set
from contextlib import suppress
from functools import partial
from typing import Any
from uuid import UUID

import msgspec

from sooner.codec import secrets, type_tags, values
from sooner.store.flows.entries import Entry

# A list or str this long has its hash state cached, in case the next call appends to it.
LONG_LIST = 8
LONG_TEXT = 4096

UNKEYED = "?"  # starts a digest from which a secret was left out

_has_secret = secrets.COMPARABLE.search
_UNPACKABLE = (TypeError, ValueError, OverflowError, RecursionError)


class UsedUp(Exception):
    """An argument is an iterator, which the step would change by reading it."""


class Digests:
    """One run's digests. A flow often passes a growing history, so only what is new is hashed."""

    def __init__(self, *, keyed: bool = True) -> None:
        self.keyed = keyed  # if false, or if there is no key, a secret counts only by its type
        # By step and parameter: a copy of the last long value, and the state of its hash.
        self._hashed: dict[tuple[str, str], tuple[Any, Any]] = {}

    def resume(self, stored: Iterable[Entry]) -> None:
        """Make stored digests match this run's. Raise `MissingKey` if one has an unknown key."""
        for entry in stored:
            if entry.kind == "step" and entry.arguments:
                entry.arguments = secrets.rekeyed(entry.arguments)
                self.keyed &= f"={UNKEYED}" not in entry.arguments

    def of(self, step: str, arguments: Mapping[str, object]) -> str:
        """Return `name=digest` for each argument, in the order of their names."""
        names = sorted(arguments)
        return " ".join([f"{name}={self._one((step, name), arguments[name])}" for name in names])

    def _one(self, parameter: tuple[str, str], value: Any) -> str:
        kind = type(value)
        if kind is not list and kind is not str:
            tag = "" if kind.__module__ == "builtins" else kind.__name__
            packed = tag.encode() + _pack(value)
            return self._of_secret(packed) if _has_secret(packed) else short_hash(packed)
        long = len(value) >= (LONG_LIST if kind is list else LONG_TEXT)
        known: Any
        state: Any
        known, state = self._hashed.pop(parameter, (None, None)) if long else (None, None)
        if type(known) is not kind or not _starts_with(value, known):
            known, state = value[:0], hashlib.sha256(kind.__name__.encode())
        rest = value[len(known) :]
        packed = _pack_items(rest) if kind is list else rest.encode(errors="surrogatepass")
        if kind is list and _has_secret(packed):
            return self._of_secret(_pack(value))
        state.update(packed)
        digest: str = state.hexdigest()[:20]
        if long and kind is str:
            self._hashed[parameter] = value, state
        elif long and (copy := _plain_copy(rest)) is not None:
            known.extend(copy)
            self._hashed[parameter] = known, state
        return digest

    def _of_secret(self, packed: bytes) -> str:
        if self.keyed and secrets.ciphers():
            return secrets.digest(packed)
        return UNKEYED + short_hash(secrets.COMPARABLE.sub(b"", packed))


def only(digests: str, names: Collection[str]) -> str:
    """Filter a string of space-separated `name=digest` pairs down to these names."""
    return " ".join(each for each in digests.split() if each.rpartition("=")[0] in names)


def differing(one: str, other: str) -> list[str]:
    """Name the arguments in which two calls differ."""
    return sorted({each.rpartition("=")[0] for each in {*one.split()} ^ {*other.split()}})


def captured_by(function: Callable[..., Any]) -> dict[str, object]:
    """Return the values bound into a function: a closure's, a partial's, or a method's self."""
    found: dict[str, object] = {}
    if hasattr(function, "__wrapped__"):
        function = inspect.unwrap(function, stop=inspect.ismethod)
    if isinstance(function, partial):
        return {"args": function.args, **function.keywords, **captured_by(function.func)}
    if inspect.ismethod(function):
        found["self"] = function.__self__
    for index, cell in enumerate(getattr(function, "__closure__", None) or ()):
        with suppress(ValueError):  # the variable has no value yet
            found[function.__code__.co_freevars[index]] = cell.cell_contents
    return found


def short_hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:20]


def row_id(value: Any) -> object:
    for name in ("pk", "id"):
        with suppress(Exception):  # the attribute may be a property that raises
            if isinstance(found := getattr(value, name), int | str | UUID):
                return found
    return None


def _starts_with(value: Any, start: Any) -> bool:
    try:
        return bool(value.startswith(start) if type(value) is str else value[: len(start)] == start)
    except Exception:  # `==` may run a user's `__eq__`, which can raise anything
        return False


def _plain_copy(items: list[object]) -> list[object] | None:
    """Return a deep copy, if the items are plain enough for `==` to show any change in them."""
    with suppress(*_UNPACKABLE):
        copy: list[object] = msgspec.to_builtins(items)
        if copy == items:
            return copy
    return None


def _pack_items(items: list[object]) -> bytes:
    """Encode items with no list header, so that hashing a list in parts gives the same digest."""
    with suppress(*_UNPACKABLE):
        header = 1 if len(items) < 16 else 3 if len(items) < 1 << 16 else 5
        return _encode(items)[header:]
    return b"".join(map(_pack, items))


def _pack(value: Any, within: tuple[int, ...] = ()) -> bytes:
    """Encode a value for hashing. If the encoder refuses it, as for a cycle, encode each part."""
    if id(value) in within or hasattr(type(value), "_sa_class_manager"):
        return _encode(_not_data(value))  # reading a SQLAlchemy row's fields could run queries
    with suppress(*_UNPACKABLE):
        return _encode(value)
    within = (*within, id(value))
    if isinstance(value, Set):
        parts: Iterable[bytes] = sorted(_pack(each, within) for each in value)
    elif (items := values.parts_of(value)) is not None and len(within) <= values.MAX_DEPTH:
        parts = sorted(_pack(key) + _pack(part, within) for key, part in items.items())
    else:
        parts = [(hex(value) if isinstance(value, int) else ascii(value)).encode()]
    return _encode(list(parts))


def _simplify(value: Any) -> object:
    kind = type(value)
    if values.is_handle(kind):
        return value.reference
    if secrets.is_secret(kind) and isinstance(held := value.get_secret_value(), str | bytes):
        return secrets.comparable(held)
    if values.is_model(kind):
        return dict(iter(value))
    if values.is_array(kind):
        return [value.shape, value.tolist() if value.dtype.hasobject else value.tobytes()]
    if isinstance(value, (*type_tags.SCALARS, range)):
        return str(value)
    if isinstance(value, io.StringIO | io.BytesIO) and not value.closed:
        return value.getvalue()
    if isinstance(value, MappingView):
        return list(value)  # type: ignore[call-overload]
    if kind.__module__ in ("builtins", "itertools") and isinstance(value, Iterator):
        raise UsedUp
    # Only the standard library's mappings are read, since reading any other may do I/O.
    if not isinstance(value, Mapping) or kind.__module__ in ("builtins", "collections"):
        with suppress(TypeError):
            return values.to_plain(value)
    return _not_data(value)


def _not_data(value: Any) -> object:
    named = inspect.isroutine(value) or inspect.isclass(value)
    return [type(value).__name__, value.__qualname__ if named else row_id(value)]


_encode = msgspec.msgpack.Encoder(enc_hook=_simplify, order="deterministic").encode
