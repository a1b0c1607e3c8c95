"""Type tags: what a value's JSON leaves out, such as a tuple, a time zone or a union's member.

Tags are kept beside the JSON and never inside it, so no dict of a user's can be taken for one.
A tag names a type from the fixed tables here, or a class that an annotation must also name.
"""

import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import partial
from importlib import import_module
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from pathlib import Path, PosixPath, PurePosixPath
from typing import Annotated, Any
from uuid import UUID

import msgspec
from msgspec import Struct

from sooner.codec import secrets, values

_BY_MSGSPEC = (UUID, Decimal, date, time, timedelta, bytes, bytearray)
_BY_STR = (PosixPath, PurePosixPath, IPv4Address, IPv4Network, IPv6Address, IPv6Network, complex)
SCALARS = (datetime, *_BY_MSGSPEC, *_BY_STR)
CONTAINERS = (tuple, set, frozenset, deque, OrderedDict, Counter)
_FACTORIES = {kind: f"defaultdict({kind.__name__})" for kind in (int, float, str, list, dict, set)}

PARSERS: dict[str, Callable[[Any], Any]] = {
    **{kind.__name__: partial(msgspec.convert, type=kind) for kind in _BY_MSGSPEC},
    **{kind.__name__: kind for kind in (*_BY_STR, *CONTAINERS, float)},
    **{name: partial(defaultdict, kind) for kind, name in _FACTORIES.items()},
    "datetime": datetime.fromisoformat,
    "Path": Path,
    "Secret": lambda text: secrets.Secret(secrets.unseal(text)),
    "SecretStr": lambda text: import_module("pydantic").SecretStr(secrets.unseal(text)),
    "SecretBytes": lambda text: import_module("pydantic").SecretBytes(secrets.unseal(text)),
}


_Dtype = Annotated[str, msgspec.Meta(pattern=r"^(bool|str|(u?int|float)[0-9]{1,2})$")]


class Node(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """The tag of a value that needs more than a type's name."""

    type: str = ""
    cls: str = msgspec.field(default="", name="class")
    zone: str = ""
    dtype: _Dtype = ""  # set if the value is a numpy array
    items: dict[str, "str | Node"] = {}  # the tags of its items, by key or by index
    keys: dict[str, tuple[Any, "str | Node | None"]] = {}  # each non-str key's JSON and tag


Tag = str | Node | None


class Instance(Struct, eq=False):
    """An object as its class's name and its content, until an annotation supplies the class."""

    cls: str
    content: Any


def flatten(value: Any, *, classes: bool = True, depth: int = 0) -> tuple[Any, Tag]:
    """Split a value into JSON data and a tag, which records the Python types that JSON loses.

    For example, `(1, 2)` gives `[1, 2]` and "tuple". Without `classes`, an instance of a user's
    class becomes plain JSON with no tag.
    """
    kind = type(value)
    if kind in values.ATOMS:
        return value, None
    if kind is float:
        return (value, None) if math.isfinite(value) else (str(value), "float")
    if isinstance(value, datetime):
        zone = values.zone_name(value)
        return value.isoformat(), Node("datetime", zone=zone) if zone else "datetime"
    if kind in SCALARS:
        plain = msgspec.to_builtins(value, enc_hook=str)
        return plain, "Path" if kind is PosixPath else kind.__name__
    if values.is_handle(kind):
        return value.to_reference(), "Job"
    if secrets.is_secret(kind):
        names = (base.__name__ for base in kind.__mro__ if base.__name__ in PARSERS)
        return secrets.seal(value.get_secret_value()), next(names, "Secret")
    if depth > values.MAX_DEPTH:
        raise RecursionError
    inner = partial(flatten, classes=classes, depth=depth + 1)
    node = Node(kind.__name__ if kind in CONTAINERS else "")
    if kind is defaultdict:
        node.type = _FACTORIES.get(value.default_factory, "")
    elif values.is_array(kind) and value.dtype.kind in "biufU":
        plain, tag = inner(value.tolist())
        return plain, msgspec.structs.replace(
            _node(tag), dtype="str" if value.dtype.kind == "U" else value.dtype.name
        )
    if (content := _content(value)) is not value:
        if not classes:
            if values.holds_secret(content):
                return flatten(content, classes=False, depth=depth)
            if values.holds_nan(value):
                raise ValueError(f"a {kind.__name__} in it holds NaN or infinity")
            return msgspec.json.decode(values.encode(value)), None
        plain, tag = flatten(content, depth=depth)
        return plain, msgspec.structs.replace(_node(tag), cls=kind.__name__)
    if isinstance(value, Mapping):
        plain = {}
        for key, part in value.items():
            name = key if type(key) is str else _name_key(*inner(key), node)
            if name in plain:
                raise ValueError(f"two of its keys are both written {name!r}")
            plain[name], tag = inner(part)
            if tag:
                node.items[name] = tag
    elif isinstance(value, list | tuple | set | frozenset | deque):
        pairs = [inner(part) for part in value]
        plain = [part for part, _ in pairs]
        node.items = {str(at): tag for at, (_, tag) in enumerate(pairs) if tag}
    else:
        return inner(values.to_plain(value))
    return plain, node if node.items or node.keys else node.type or None


def _node(tag: Tag) -> Node:
    return tag if isinstance(tag, Node) else Node(tag or "")


def _content(value: Any) -> Any:
    """Return what an instance of a user's class holds, and any other value as it is."""
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, tuple):
        return list(value) if hasattr(value, "_fields") else value
    if getattr(value, "__pydantic_root_model__", False):
        return value.root
    if isinstance(value, Mapping | list | deque) or (fields := values.parts_of(value)) is None:
        return value
    declared = getattr(type(value), "model_fields", {})
    unsent = {*values.unset_fields(value), *(name for name in declared if declared[name].exclude)}
    return {k: v for k, v in fields.items() if k not in unsent and v is not msgspec.UNSET}


def _name_key(plain: Any, tag: Tag, node: Node) -> str:
    """Return the text that stands for a dict's non-str key, and record the real key in `node`."""
    name = plain if type(plain) is str else msgspec.json.encode(plain).decode()
    node.keys[name] = plain, tag
    return name


def revive(plain: Any, tag: Tag) -> Any:
    """Restore to JSON data the Python types that `tag` records, such as tuples and datetimes.

    An object of a user's class becomes an `Instance`, which holds its class's name and its content.
    """
    if tag is None:
        return plain
    node = _node(tag)
    if isinstance(plain, dict):
        plain = {
            revive(*node.keys.get(name, (name, None))): revive(part, node.items.get(name))
            for name, part in plain.items()
        }
    elif node.items:
        plain = [revive(part, node.items.get(str(at))) for at, part in enumerate(plain)]
    if node.type:
        if node.type not in PARSERS:
            raise ValueError(f"it is of an unknown type, {node.type!r:.60}")
        plain = PARSERS[node.type](plain)
    if node.dtype:
        import numpy

        plain = numpy.array(plain, node.dtype)
    if node.zone:
        plain = _in_zone(plain, node.zone)
    return Instance(node.cls, plain) if node.cls else plain


def _in_zone(moment: datetime, name: str) -> datetime:
    """Give a datetime the named zone. A local time that daylight saving skips is kept as it is."""
    from zoneinfo import ZoneInfo

    try:
        zone = ZoneInfo(name)
    except (KeyError, OSError, ValueError):
        raise ValueError(f"its time zone, {name!r:.60}, is unknown: use a ZoneInfo") from None
    readings = (moment.replace(tzinfo=zone, fold=fold) for fold in (0, 1))
    same = (each for each in readings if each.utcoffset() == moment.utcoffset())
    return next(same, None) or moment.astimezone(zone)
