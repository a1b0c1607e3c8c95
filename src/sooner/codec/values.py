"""Python values as plain JSON, and whether one came through unchanged."""

import dataclasses
import decimal
import sys
from collections import deque
from collections.abc import Mapping, Set
from contextlib import suppress
from datetime import date, datetime, time
from pathlib import PurePath
from typing import Any, Literal, get_origin

import msgspec

from sooner.codec.secrets import is_secret

MAX_DEPTH = 100

ATOMS = frozenset({int, str, bool, type(None)})
_BASES = frozenset({int, float, str, list, dict, tuple, date, datetime})
_KEYED = (Mapping, Set)
_SEQUENCES = (list, tuple, deque)
_REMEDY = "annotate it with its exact type, or convert it"


class Handle:
    """The base of `Job`, which is stored as its `to_reference()` and read by `from_reference()`."""

    __slots__ = ()
    id: str


def is_model(type_: Any) -> bool:
    """Say whether a type is a pydantic model, without importing pydantic."""
    return hasattr(type_, "model_validate_json")


def is_handle(type_: Any) -> bool:
    return isinstance(type_, type) and issubclass(type_, Handle)


def is_numpy_scalar(type_: Any) -> bool:
    numpy = sys.modules.get("numpy")
    if numpy is None or issubclass(type_, numpy.timedelta64):  # `item()` would drop its unit
        return False
    return issubclass(type_, (numpy.number, numpy.bool_, numpy.str_))


def is_array(type_: Any) -> bool:
    return type_ is getattr(sys.modules.get("numpy"), "ndarray", ...)


def zone_name(value: datetime | time) -> str | None:
    """Name a value's time zone, or return None if it has none or only a fixed offset."""
    zone = value.tzinfo
    if zone is None or zone.utcoffset(None) is not None:
        return None
    return str(getattr(zone, "key", None) or getattr(zone, "zone", zone))  # zoneinfo, or pytz


def to_plain(value: Any, exclude: dict[Any, Any] | None = None) -> Any:
    """Turn a value that msgspec cannot encode into built-in types that it can."""
    kind = type(value)
    if is_model(kind):
        return value.model_dump(mode="json", by_alias=True, round_trip=True, exclude=exclude)
    if is_handle(kind):
        return value.to_reference()
    if isinstance(value, PurePath):
        return str(value)
    if is_numpy_scalar(kind) and type(item := value.item()) in (bool, int, float, str):
        return item
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    if isinstance(value, Mapping | deque):
        return dict(value) if isinstance(value, Mapping) else list(value)
    if hasattr(kind, "__get_pydantic_core_schema__"):  # one of pydantic's types, such as a URL
        return sys.modules["pydantic"].TypeAdapter(kind).dump_python(value, mode="json")
    raise TypeError(f"{kind.__name__} is not a type that Sooner can send")


def holds_secret(value: Any) -> bool:
    if isinstance(value, list | tuple | set | frozenset):
        parts = list(value)
    elif is_model(type(value)):  # this is several times as fast as `parts_of`
        parts = [*vars(value).values(), *(value.__pydantic_extra__ or {}).values()]
    elif is_secret(type(value)):
        return True
    elif fields := parts_of(value):
        parts = [*fields, *fields.values()]
    else:
        return False
    return any(holds_secret(part) for part in parts if type(part) not in ATOMS)


def _to_json(value: Any, exclude: dict[Any, Any] | None = None) -> Any:
    """Refuse secrets, which only `flatten` may encode. A model's own serializer may reveal one."""
    if holds_secret(value):
        raise TypeError("a secret cannot be stored here")
    return to_plain(value, exclude)


def _to_argument(value: Any) -> Any:
    """Encode without a pydantic model's unset fields, so the task can still tell which were set."""
    return _to_json(value, _unset(value))


def _unset(value: Any) -> dict[Any, Any]:
    """Find the unset fields of the models in a value, in the form of pydantic's `exclude`."""
    if getattr(value, "__pydantic_root_model__", False):
        return _unset(value.root)
    parts = {} if type(value) in ATOMS else parts_of(value) or {}
    found: dict[Any, Any] = {key: inner for key, part in parts.items() if (inner := _unset(part))}
    return found | dict.fromkeys(unset_fields(value), True) if is_model(type(value)) else found


def unset_fields(value: Any) -> list[str]:
    """Name a model's fields that need not be stored, as they are unset and equal their defaults.

    A `Literal` field is always stored, because it may tell the members of a union apart.
    """
    return [
        name
        for name, field in getattr(type(value), "model_fields", {}).items()
        if name not in value.model_fields_set
        and get_origin(field.annotation) is not Literal
        and getattr(value, name, None) == field.default
    ]


encode = msgspec.json.Encoder(enc_hook=_to_json).encode
encode_arguments = msgspec.json.Encoder(enc_hook=_to_argument).encode


def _exactly(text: str) -> int | decimal.Decimal:
    number = decimal.Context(prec=len(text), traps=[]).create_decimal(text)
    return int(number) if number == number.to_integral_value() else number


def same_json(one: str, other: str) -> bool:
    """Compare two JSON texts. No number is rounded, and 10, 10.0 and 1e1 are the same."""
    decode = msgspec.json.Decoder(float_hook=_exactly).decode
    return one == other or not first_change(decode(one), decode(other))


def holds_nan(value: Any) -> bool:
    """Say whether a value holds a NaN or an infinity, which `encode` would write as null."""
    import json

    try:
        json.dumps(msgspec.to_builtins(value, enc_hook=to_plain, str_keys=True), allow_nan=False)
    except ValueError:
        return True
    return False


def first_change(sent: Any, arrived: Any, depth: int = 0, *, typed: bool = False) -> str | None:
    """Say where and how `arrived` differs from `sent`, in type or in value, if it does.

    These do not count: a numpy scalar that arrives as the equal Python value, an int as a float,
    and, if `typed` (the value was annotated), a subclass of a built-in type as that built-in type.
    """
    kind, other = type(sent), type(arrived)
    if kind is not other:
        if is_numpy_scalar(kind):
            kind = type(sent := sent.item())
            other = type(arrived := arrived.item()) if is_numpy_scalar(other) else other
        subclass = typed and other in _BASES and isinstance(sent, other)
        if not (kind is other or subclass or (kind, other) == (int, float)):
            return f" would arrive as {other.__name__}, not {kind.__name__}: {_REMEDY}"
    if (other is datetime or other is time) and (zone := zone_name(sent)):
        if zone == zone_name(arrived) and sent.isoformat() == arrived.isoformat():
            return None
        return f" would lose its time zone, {zone}: send a datetime with a ZoneInfo"
    if kind is not dict and is_array(kind):
        if sent.shape != arrived.shape:
            return f" would arrive with the shape {arrived.shape}, not {sent.shape}"
        return first_change(sent.tolist(), arrived.tolist(), depth)
    keyed = kind is dict or (kind is not list and isinstance(sent, _KEYED))
    if keyed and not ATOMS.issuperset(map(type, sent)):
        arrived_keys = {key: key for key in arrived}
        for key in sent:  # equal keys can differ, like one instant in two time zones
            if change := first_change(key, arrived_keys.get(key, key), depth + 1, typed=typed):
                return change
    parts = None if kind in ATOMS else parts_of(sent)
    if parts is None:
        same = sent == arrived or (sent != sent and arrived != arrived)  # or both are NaN
        return None if same else f" would arrive as {arrived!r:.60}, not {sent!r:.60}"
    if depth == MAX_DEPTH:
        return f" is nested more than {MAX_DEPTH} deep"
    others = parts_of(arrived) or {}
    if parts.keys() != others.keys():
        return f" would arrive with other keys: {_REMEDY}"
    for key, part in parts.items():
        if type(part) in ATOMS and type(part) is type(others[key]) and part == others[key]:
            continue
        if change := first_change(part, others[key], depth + 1, typed=typed):
            return change if " is nested" in change else f"[{key!r:.40}]{change}"
    return None


def first_dropped(value: Any, data: Any) -> str | None:
    """Name a field of the JSON `data` that was ignored when it was decoded as `value`."""
    if getattr(value, "__pydantic_root_model__", False):
        value = value.root
    pairs: Any = ()
    if type(data) is list and isinstance(value, list | tuple | Set | deque):
        pairs = zip(value, data, strict=False)
    elif type(data) is list and isinstance(value, msgspec.Struct):  # an `array_like` struct
        fields = msgspec.structs.astuple(value)
        data = data[value.__struct_config__.tag is not None :]
        if len(data) > len(fields):
            return f"number {len(fields) + 1}"
        pairs = zip(fields, data, strict=False)
    elif type(data) is dict and isinstance(value, Mapping) and len(value) == len(data):
        pairs = zip(value.values(), data.values(), strict=True)  # decoding may alter the keys
    elif type(data) is dict and (known := _by_stored_name(value)) is not None:
        unknown = [key for key in data if key not in known]
        if unknown and not _model_reads(value, data, unknown):
            return repr(unknown[0])
        pairs = ((known[key], part) for key, part in data.items() if key in known)
    found = (first_dropped(*pair) for pair in pairs if type(pair[1]) in (dict, list))
    return next(filter(None, found), None)


def _by_stored_name(value: Any) -> Mapping[Any, Any] | None:
    """Map each JSON key that an object's fields may be stored under, aliases too, to its value."""
    if isinstance(value, msgspec.Struct):
        names, parts = value.__struct_encode_fields__, msgspec.structs.astuple(value)
        return {value.__struct_config__.tag_field: None} | dict(zip(names, parts, strict=True))
    known = parts_of(value)
    if known is None or not is_model(type(value)):
        return known
    fields = type(value).model_fields.items()
    return {**known} | {key: known[name] for name, field in fields for key in aliases_of(field)}


def aliases_of(field: Any) -> list[str]:
    """List the aliases that pydantic reads a model's field from, except any `AliasPath`."""
    choices = getattr(field.validation_alias, "choices", [field.validation_alias])
    return [choice for choice in choices if isinstance(choice, str)]


def _model_reads(value: Any, data: dict[str, Any], keys: list[str]) -> bool:
    """Say whether a pydantic model reads these non-field `keys`, by an alias or a validator."""
    if not is_model(type(value)):
        return False
    with suppress(TypeError, ValueError):  # `extra` came with pydantic 2.12
        type(value).model_validate_json(encode(data), extra="forbid")
        return True
    return set(keys) <= set(value.model_dump(by_alias=True))


def parts_of(value: Any) -> Mapping[Any, Any] | None:
    """Return a container's items, or a record's fields. A set or a scalar has none."""
    if isinstance(value, dict):
        return value
    if isinstance(value, _SEQUENCES):
        return dict(enumerate(value))
    kind = type(value)
    if is_model(kind):
        return dict(iter(value))
    if hasattr(kind, "__dataclass_fields__"):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.asdict(value)
    if hasattr(kind, "__attrs_attrs__"):
        return {field.name: getattr(value, field.name) for field in value.__attrs_attrs__}
    return value if isinstance(value, Mapping) else None
