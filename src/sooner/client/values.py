"""Python values as JSON, and whether one came through unchanged."""

import dataclasses
import decimal
from collections.abc import Mapping, Set
from datetime import datetime
from pathlib import PurePath
from typing import Any, Literal, get_origin

import msgspec

MAX_DEPTH = 100

_ATOMS = frozenset({int, str, bool, type(None)})
_BASES = frozenset({int, float, str, list, dict})
_REMEDY = "annotate it with its exact type, or convert it"


def _to_plain(value: Any, exclude: dict[Any, Any] | None = None) -> Any:
    if hasattr(value, "model_dump"):  # pydantic, which need not be installed
        return value.model_dump(mode="json", by_alias=True, round_trip=True, exclude=exclude)
    if isinstance(value, PurePath):
        return str(value)
    raise TypeError(f"{type(value).__name__} is not a type that Sooner can send")


def _to_argument(value: Any) -> Any:
    """A model's unset fields must arrive unset: code that applies a patch tells them apart."""
    return _to_plain(value, _unset(value))


def _unset(value: Any) -> dict[Any, Any]:
    """Find, at any depth, the fields that their defaults will restore. A union's tag must stay."""
    if getattr(value, "__pydantic_root_model__", False):
        return _unset(value.root)
    parts = {} if type(value) in _ATOMS else _parts(value) or {}
    found: dict[Any, Any] = {key: inner for key, part in parts.items() if (inner := _unset(part))}
    for name, field in getattr(type(value), "model_fields", {}).items():
        tag = get_origin(field.annotation) is Literal
        if name not in value.model_fields_set and not tag and parts.get(name) == field.default:
            found[name] = True
    return found


def _from_plain(type_: Any, value: Any) -> Any:
    if hasattr(type_, "model_validate_json"):
        return type_.model_validate_json(encode(value))
    if isinstance(type_, type) and issubclass(type_, PurePath):
        return type_(value)
    if type_ is object:
        return value
    raise TypeError(f"{getattr(type_, '__name__', type_)} is not a type that Sooner can send")


encode = msgspec.json.Encoder(enc_hook=_to_plain).encode
encode_arguments = msgspec.json.Encoder(enc_hook=_to_argument).encode


def decoder_for(type_: Any) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(type_, dec_hook=_from_plain)


def _exactly(text: str) -> int | decimal.Decimal:
    number = decimal.Context(prec=len(text), traps=[]).create_decimal(text)
    return int(number) if number == number.to_integral_value() else number


# Numbers keep all of their digits, and none of their spelling: 10.0 and 1e1 are both 10.
decode_exactly = msgspec.json.Decoder(float_hook=_exactly).decode


def same_json(one: str, other: str) -> bool:
    return one == other or not first_change(decode_exactly(one), decode_exactly(other))


def holds_nan(value: Any) -> bool:
    """Whether there is a NaN or an infinity in it, which `encode` would write as null."""
    import json

    try:
        json.dumps(msgspec.to_builtins(value, enc_hook=_to_plain, str_keys=True), allow_nan=False)
    except ValueError:
        return True
    return False


def first_change(sent: Any, arrived: Any, depth: int = 0, *, typed: bool = False) -> str | None:
    """Say where and how `arrived` differs from `sent`, in type or in value, if it does.

    Where an annotation has asked for a built-in type, an instance of a subclass may become one.
    """
    kind, other = type(sent), type(arrived)
    widened = (kind, other) == (int, float) or (
        typed and other in _BASES and isinstance(sent, other)
    )
    if kind is not other and not widened:
        return f" would arrive as {other.__name__}, not {kind.__name__}: {_REMEDY}"
    if kind is datetime and sent.tzinfo and sent.tzinfo.utcoffset(None) is None:
        return (
            f" would lose its time zone, {sent.tzinfo}: send it in UTC, and the zone's name apart"
        )
    for key in sent if isinstance(sent, Mapping | Set) else ():
        if type(key) not in _ATOMS and (change := first_change(key, key, depth + 1)):
            return change  # such as a time in a named zone, which equals itself in UTC
    parts = None if kind in _ATOMS else _parts(sent)
    if parts is None:
        return None if sent == arrived else f" would arrive as {arrived!r:.60}, not {sent!r:.60}"
    if depth == MAX_DEPTH:
        return f" is nested more than {MAX_DEPTH} deep"
    others = _parts(arrived) or {}
    if parts.keys() != others.keys():
        return f" would arrive with other keys: {_REMEDY}"
    for key, part in parts.items():
        if type(part) in _ATOMS and type(part) is type(others[key]) and part == others[key]:
            continue
        if change := first_change(part, others[key], depth + 1, typed=typed):
            return change if " is nested" in change else f"[{key!r:.40}]{change}"
    return None


def _parts(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.asdict(value)
    return dict(value) if hasattr(value, "model_dump") else None
