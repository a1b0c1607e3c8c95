"""Storing a step's exception as data, and restoring it for a resumed flow.

The exception keeps its arguments and attributes. Plain data and other exceptions come back as
they were, and a response, a request, a URL or a record as a stand-in that holds its public data.
Any other object may be a client with credentials, so only the names of its attributes are stored.

What is stored is a table, with one row for each object. A row has a form, a head that is plain
JSON, and named parts. A part is a small value, or else `[index]`, which points to another row.
"""

import dis
import inspect
import json
import re
from contextlib import suppress
from enum import Enum
from types import GetSetDescriptorType, MemberDescriptorType
from typing import Any, NamedTuple

from sooner.codec import secrets
from sooner.codec.codecs import ValueCodec
from sooner.flows.journal import stand_ins
from sooner.flows.journal.stand_ins import NotStored, StandIn, find_class, message_of, name_of

MAX_BYTES = 1_000_000
MAX_DEPTH = 50
_RESERVE = 100_000  # only small rows may use these bytes, so a body cannot crowd out a status

_PLAIN = ValueCodec()
_OMITTED = object()  # takes the place of a value that must not be stored
_CONTAINERS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_SECRET = re.compile(r"(?i)cookie|auth$|authoriz|passw|userinfo|api.?key|secret|token$")
_SECRET_HEADER = re.compile(r"(set-)?cookie2?|(proxy-)?authorization|x-api-key", re.I)
_SECRET_OF_ERRORS = {"auth", "cookies", "request_headers", "request_body"}
# The packages whose properties are known to do no I/O. No other property is run.
_CLIENTS = {"httpx", "requests", "aiohttp", "yarl", "psycopg", "psycopg2"}
_VALUES = re.compile("URL|Diagnostics?|ConnectionKey")  # those packages' data-only classes
_OF_REQUEST = {"method", "url", "real_url", "path_url"}

_Row = tuple[str, Any, dict[str, Any]]


class _Headers(NamedTuple):
    """Wraps an attribute that holds headers, for which each HTTP client has a class of its own."""

    held: Any


def encode(error: Exception) -> str:
    """Return a JSON object of at most about `MAX_BYTES`. This never raises, and does no I/O."""
    module, name = name_of(type(error))
    head = {"module": module, "type": name, "message": secrets.scrubbed(message_of(error))[:1000]}
    head = {k: v.encode(errors="replace").decode().replace("\0", "?") for k, v in head.items()}
    # `state` is JSON-encoded twice, as PostgreSQL's JSON refuses an escaped NUL or lone surrogate.
    state = _dumps(_table_of(error))
    if secrets.seen.get() and secrets.ciphers():
        # The exception may quote a secret. A resume must raise it unchanged, and know what to hide.
        quoted = [each.hex() for each in secrets.found_in(state)]
        return json.dumps(head | {"sealed": secrets.encrypt(_dumps([state, quoted]).encode())})
    return json.dumps(head | {"state": secrets.scrubbed(state)})


def decode(text: str) -> Exception:
    """Restore an exception, or raise `NotStored`. Nothing is imported, and no `__init__` is run."""
    stored = json.loads(text)
    name = stored["type"]
    if "sealed" in stored:
        stored["state"], quoted = json.loads(secrets.decrypt(stored["sealed"]))
        for each in quoted:
            secrets.remember(bytes.fromhex(each))
    try:
        if "parts" in stored:
            error: Exception = _decode_0_2(stored)
        else:
            error = _build(json.loads(stored["state"]), 0, name, {})
    except Exception:  # the exception's class has changed, or is a C type that cannot be built
        stand_ins.refuse(name)
    return error if issubclass(type(error), Exception) else stand_ins.refuse(name)


def _table_of(error: Exception) -> list[_Row | None]:
    """Flatten an exception and what it holds into rows, breadth first. A row too big is None."""
    values: list[Any] = [error]
    indexes: dict[object, int] = {id(error): 0}
    table: list[_Row | None] = []
    room = MAX_BYTES - 15_000  # the rest is for the class's name and the short message

    def refer(part: object) -> object:
        if _is_small(part):
            return part
        if (key := part if type(part) is str else id(part)) not in indexes:
            indexes[key] = len(values)
            values.append(part)
        return [indexes[key]]

    for value in values:  # this loop also visits the values that `refer` appends
        form, head, parts = "object", name_of(type(value)), dict[str, Any]()
        with suppress(Exception, NotStored):
            form, head, parts = _describe(value)
        longest = {name: p if _is_small(p) else [MAX_BYTES, None] for name, p in parts.items()}
        size = len(json.dumps(_dumps([form, head, longest])))
        if size > room - (_RESERVE if size > 5000 else 0):
            table.append(None)
        else:
            table.append((form, head, {name: refer(part) for name, part in parts.items()}))
            room -= size
    return table


def _describe(value: Any) -> _Row:
    kind = type(value)
    if any("__class__" in vars(base) for base in kind.__mro__[:-1]):
        raise TypeError("a lazy object may query a database as soon as `isinstance` looks at it")
    if kind is str:
        return "text", value, {}
    if kind is bytes:  # as text, so that a response's `text` and `content` are stored once
        return "bytes", None, {"text": value.decode(errors="surrogateescape")}
    if kind in _CONTAINERS.values():
        return kind.__name__, None, {str(at): item for at, item in enumerate(value)}
    if kind is dict:
        parts = {str(key): _unless_secret(key, part) for key, part in value.items()}
        return "dict", _PLAIN.encode(list(value)).decode(), parts
    if kind is _Headers:
        pairs = [(str(key), _unless_secret(key, part)) for key, part in value.held.items()]
        return "headers", name_of(type(value.held)), _parts(value.held, {"__pairs": pairs})
    if isinstance(value, BaseException):
        return _describe_error(value)
    if isinstance(value, Enum):
        return "enum", [name_of(kind), value.name], {}
    if (public := _public(value)) is None:
        with suppress(Exception):
            return "plain", _PLAIN.encode(value).decode(), {}
    elif _is_a_clients(kind) and not isinstance(value, tuple):
        public |= {"__text": str(value), "__truth": bool(value)}
    return "object", name_of(kind), _parts(value, public or {})


def _describe_error(error: Any) -> _Row:
    classes = [name_of(kind) for kind in type(error).__mro__ if kind is not stand_ins.Restored]
    held = _held(error, (MemberDescriptorType, GetSetDescriptorType))
    held |= dict.fromkeys(_SECRET_OF_ERRORS & held.keys(), _OMITTED)
    if isinstance(error, AttributeError):
        held["obj"] = _OMITTED  # `obj` can be anything, even settings that hold secrets
    if ["psycopg", "Error"] in classes:
        held["diag"] = error.diag
    if stand_ins.PYDANTIC in classes:
        held |= {"errors": error.errors(), "json": error.json()}
    held |= {name: getattr(error, name) for name in stand_ins.CHAIN}
    held["__text"] = message = message_of(error)
    return "error", [classes[:-1], message[:1000]], _parts(error, held)


def _parts(value: object, held: dict[str, Any]) -> dict[str, Any]:
    """Return what to store for an object: the attributes in `held`, and every attribute's name."""
    for name in held.keys() & {"headers", "hdrs"}:
        if hasattr(type(held[name]), "items") and type(held[name]) is not dict:
            held[name] = _Headers(held[name])
    return {"__names": " ".join(name for name in _dir(value) if name[:2] != "__")} | held


def _build(table: list[Any], index: int, path: str, built: dict[int, Any]) -> Any:
    """Rebuild one object of a stored exception. `path` names it, as in `HTTPError.url`."""

    def read(name: str, part: Any) -> Any:
        if type(part) is not list:
            return part
        if (at := part[0]) not in built:
            built[at] = StandIn(f"{path}.{name}")
            with suppress(Exception, NotStored):  # a part that fails stays a placeholder
                if path.count(".") < MAX_DEPTH:
                    built[at] = _build(table, at, f"{path}.{name}", built)
        return built[at]

    built.setdefault(index, StandIn(path))  # a placeholder, in case of a reference cycle
    form, head, stored = table[index]
    parts = {name: read(name, part) for name, part in stored.items()}
    match form:
        case "text":
            return head
        case "plain":
            return _PLAIN.decode(head.encode())
        case "bytes":
            return parts["text"].encode(errors="surrogateescape")
        case "enum":
            return find_class(*head[0]).__members__[head[1]]
        case "dict":
            return dict(zip(_PLAIN.decode(head.encode()), parts.values(), strict=True))
        case "error":
            names, message = parts.pop("__names").split(), parts.pop("__text")
            message = message if type(message) is str else head[1]
            return stand_ins.restore(head[0], message, names, parts)
        case "headers":
            return stand_ins.Headers(path, find_class(*head), parts)
        case "object":
            return StandIn(path, find_class(*head), parts)
    return _CONTAINERS[form](parts.values())


def _decode_0_2(stored: dict[str, Any]) -> Any:
    """Restore an exception that Sooner 0.2 stored, taking its attribute names from `__init__`."""
    args, state = _PLAIN.decode(stored["parts"].encode())
    classes = [[stored["module"], stored["type"]]]
    if stored["module"] == stand_ins.BOTOCORE:
        classes.append(["botocore.exceptions", "ClientError"])
    kinds = stand_ins.bases_for(classes)[0].__mro__
    inits = filter(inspect.isfunction, (vars(kind).get("__init__") for kind in kinds))
    codes = (code for init in inits for code in dis.get_instructions(init))
    names = [code.argval for code in codes if code.opname == "STORE_ATTR"]
    return stand_ins.restore(classes, None, names, {"args": tuple(args)} | state)


def _public(value: Any) -> dict[str, Any] | None:
    """Return the non-secret attributes of a request, response, URL or record; None for the rest."""
    kind, names = type(value), set(_dir(value))
    is_response = "headers" in names and not names.isdisjoint({"status", "status_code"})
    # Of an HTTP request, keep only the method and the URL: the rest may hold credentials.
    if not is_response and {"method", "url"} <= names:
        held = _held(value, object if _is_a_clients(kind) else MemberDescriptorType, _OF_REQUEST)
    elif _is_a_clients(kind) and (is_response or _VALUES.fullmatch(kind.__name__)):
        if getattr(value, "_content", None) is False:  # `requests` would fetch the body
            names -= {"content", "text"}
        # `apparent_encoding` is slow to read, and `raw` is deprecated.
        held = _held(value, object, names - {"apparent_encoding", "raw"})
    elif isinstance(value, tuple) and "_fields" in names:
        held = dict(zip(kind._fields, value, strict=True))
    elif is_response or names & {"__match_args__", "__dataclass_fields__", "model_fields_set"}:
        held = _held(value, MemberDescriptorType)
    else:
        return None
    if not is_response:  # any headers are then a request's, which may hold credentials
        held = {k: v for k, v in held.items() if "headers" not in k}
    return {k: v for k, v in held.items() if not k.startswith("_") and not _SECRET.search(k)}


def _held(value: object, through: Any, only: set[str] | None = None) -> dict[str, Any]:
    """Read an object's own attributes, and those behind descriptors of the types `through`."""
    held = dict(getattr(value, "__dict__", {}))
    for name in dir(type(value)):
        member = inspect.getattr_static(type(value), name, None)
        wanted = not name.startswith("__") if only is None else name in only and name[0] != "_"
        if wanted and isinstance(member, through) and not callable(member):
            with suppress(Exception, NotStored):
                held[name] = getattr(value, name)
    return {name: part for name, part in held.items() if only is None or name in only}


def _unless_secret(header: object, value: object) -> object:
    return _OMITTED if isinstance(header, str) and _SECRET_HEADER.fullmatch(header) else value


def _is_small(value: Any) -> bool:
    if type(value) is str:
        return len(value) < 100
    return (
        value is None or type(value) in (bool, float) or (type(value) is int and abs(value) < 1e18)
    )


def _is_a_clients(kind: type) -> bool:
    return name_of(kind)[0].partition(".")[0] in _CLIENTS


def _dir(value: object) -> list[str]:
    return sorted({*dir(type(value)), *getattr(value, "__dict__", ())})


def _dumps(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))
