"""Store a step's exception as data, and restore it for a resumed flow.

The exception keeps its arguments and attributes. Plain data and other exceptions come back as
they were, and a response, a request, a URL or a record as a stand-in that holds its public data.
Any other object may be a client with credentials, so only the names of its attributes are stored.
"""

import dis
import inspect
import json
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from types import BuiltinFunctionType, GetSetDescriptorType, MemberDescriptorType
from typing import Any

from sooner.codec.codecs import ValueCodec
from sooner.flows.journal import stand_ins
from sooner.flows.journal.stand_ins import (
    Headers,
    NotStored,
    StandIn,
    find_class,
    find_classes,
    refuse,
)

__all__ = ["NotStored", "decode", "encode"]

MAX_BYTES = 1_000_000
MAX_DEPTH = 50
_RESERVE = 100_000  # kept for small values, so that a body cannot crowd out a status

_PLAIN = ValueCodec()
_CONTAINERS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_SECRET = re.compile(r"(?i)cookie|auth$|authoriz|passw|userinfo|api.?key|secret|token$")
_SECRET_HEADER = re.compile(r"(set-)?cookie2?|(proxy-)?authorization|x-api-key", re.I)
_UNSTORED = {"auth", "cookies", "request_headers", "request_body"}  # of an exception's own
# The packages whose properties are known to do no I/O. No other property is run.
_CLIENTS = {"httpx", "requests", "aiohttp", "yarl", "psycopg", "psycopg2"}
_VALUES = re.compile("URL|Diagnostics?|ConnectionKey")  # their classes that only hold data
_OF_REQUEST = {"method", "url", "real_url", "path_url"}
_PYDANTIC = ["pydantic_core._pydantic_core", "ValidationError"]


def encode(error: Exception) -> str:
    """Return a JSON object of at most about `MAX_BYTES`. This never raises, and does no I/O."""
    module, name = _name(type(error))
    head = {"module": module, "type": name, "message": _message(error)[:1000]}
    head = {k: v.encode(errors="replace").decode().replace("\0", "?") for k, v in head.items()}
    writer = _Writer()
    # JSON inside a JSON string, since PostgreSQL refuses even an escaped NUL or lone surrogate.
    return json.dumps(head | {"state": _dumps([writer.write(error), writer.table])})


def decode(text: str) -> Exception:
    """Restore an exception, or raise `NotStored`. Nothing is imported, and no `__init__` is run."""
    stored = json.loads(text)
    name = stored["type"]
    try:
        if "parts" in stored:
            error: Exception = _decode_0_2(stored)
        else:
            root, table = json.loads(stored["state"])
            error = _Reader(table).read(root, name)
    except Exception:  # its class has changed, or is a native one that cannot be made
        refuse(name)
    return error if issubclass(type(error), Exception) else refuse(name)


class _Writer:
    """Writes a value as itself, or as `[index]` into a table that holds each object once."""

    def __init__(self) -> None:
        self.table: list[Any] = []
        self._room = MAX_BYTES - 15_000  # the rest is for the class's name and the short message
        self._depth = 0
        self._written: dict[int, tuple[Any, object]] = {}  # holds objects, so ids stay theirs
        self._texts: dict[str, Any] = {}

    def write(self, value: Any, name: str = "") -> Any:
        if (key := id(value)) not in self._written:
            self._written[key] = [], value  # an object that holds itself finds this
            self._depth += 1
            try:
                is_text = type(value) is str
                written = self._whole(value) if is_text else self._add(self._describe(value, name))
            except (Exception, NotStored):
                written = self._omit(value)
            self._depth -= 1
            self._written[key] = written, value
        return self._written[key][0]

    def _omit(self, value: object) -> Any:
        with suppress(Exception):
            return self._add(["omitted", _name(type(value)), self._names(value)])
        return []

    def _add(self, entry: Any) -> Any:
        size = len(json.dumps(_dumps(entry)))
        if size < 12 and type(entry) is not list:
            return entry
        # An exception is added after its parts, so some room is kept for those still open.
        kept = 0 if type(entry) is list and entry[0] == "error" else _RESERVE // 4
        if size > self._room - (_RESERVE if size > 5000 else kept):
            raise OverflowError
        self._room -= size
        self.table.append(entry)
        return [len(self.table) - 1]

    def _names(self, value: object) -> Any:
        if _is_proxy(value):
            return None
        return self._whole(" ".join(name for name in _dir(value) if not name.startswith("__")))

    def _describe(self, value: Any, name: str) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, float):
            return value
        if self._depth > MAX_DEPTH or self._room < _RESERVE // 4 or _is_proxy(value):
            raise OverflowError
        if kind is bytes:  # as text, so that a response's `text` and `content` are stored once
            return ["bytes", self._whole(value.decode(errors="surrogateescape"))]
        if kind in _CONTAINERS.values():
            return [kind.__name__, self._each(value)]
        if isinstance(value, BaseException):
            return self._exception(value)
        if isinstance(value, Enum):
            return ["enum", _name(kind), value.name]
        if kind is dict or (name in ("headers", "hdrs") and hasattr(kind, "items")):
            pairs = [(k if kind is dict else str(k), v) for k, v in value.items()]
            hidden = {k for k, _ in pairs if type(k) is str and _SECRET_HEADER.fullmatch(k)}
            items = self._each([x for k, v in pairs for x in (k, object() if k in hidden else v)])
            if kind is dict and not hidden:
                return ["dict", items]
            return ["headers", _name(kind), self._names(value), items]
        if (public := _public(value)) is not None:
            known = _package(kind) in _CLIENTS and not isinstance(value, tuple)
            shown = [self.write(str(value)), bool(value)] if known else [None, None]
            return ["object", _name(kind), self._names(value), self._fields(public), *shown]
        return ["plain", _PLAIN.encode(value).decode()]

    def _exception(self, error: Any) -> Any:
        try:
            message = self._whole(_message(error))
        except OverflowError:
            message = self._whole(_message(error)[:1000])
        held = _held(error, (MemberDescriptorType, GetSetDescriptorType))
        classes = [_name(kind) for kind in type(error).__mro__ if kind is not stand_ins.Restored]
        held |= dict.fromkeys(_UNSTORED & held.keys(), object())
        if isinstance(error, AttributeError):
            held["obj"] = object()  # it can be anything at all, such as the program's settings
        if ["psycopg", "Error"] in classes:
            held["diag"] = error.diag
        if _PYDANTIC in classes:
            held |= {"errors": error.errors(), "json": error.json()}
        names, fields = self._names(error), self._fields(held)
        chain = [self.write(error.__cause__), self.write(error.__context__)]
        return ["error", classes[:-1], message, names, fields, chain, error.__suppress_context__]

    def _fields(self, held: dict[str, Any]) -> dict[str, Any]:
        return {name: self.write(value, name) for name, value in held.items()}

    def _each(self, values: Any) -> list[Any]:
        if len(values) * 4 > self._room:
            raise OverflowError
        written = []
        for value in values:
            if self._room < _RESERVE and len(values) > 100:
                raise OverflowError
            written.append(self.write(value))
        return written

    def _whole(self, text: str) -> Any:
        """Write a string that its holder is useless without."""
        if text not in self._texts:
            self._texts[text] = self._add(text)
        return self._texts[text]


class _Reader:
    def __init__(self, table: list[Any]) -> None:
        self._table = table
        self._read: dict[int, Any] = {}

    def read(self, written: Any, path: str) -> Any:
        if type(written) is not list:
            return written
        if not written:
            return StandIn(path)
        if (index := written[0]) not in self._read:
            self._read[index] = self._build(self._table[index], path)
        return self._read[index]

    def _part(self, written: Any, path: str) -> Any:
        """A part whose class is gone is a loss only to a flow that reads it."""
        with suppress(Exception, NotStored):
            return self.read(written, path)
        return StandIn(path)

    def _build(self, entry: Any, path: str) -> Any:
        match entry:
            case ["plain", text]:
                return _PLAIN.decode(text.encode())
            case ["bytes", text]:
                return self.read(text, path).encode(errors="surrogateescape")
            case ["enum", kind, member]:
                return find_class(*kind).__members__[member]
            case ["dict", items]:
                return dict(self._pairs(items, path))
            case [container, items]:
                parts = (self._part(item, f"{path}[{at}]") for at, item in enumerate(items))
                return _CONTAINERS[container](parts)
            case ["error", classes, message, names, fields, chain, suppressed]:
                held = {name: self._part(v, f"{path}.{name}") for name, v in fields.items()}
                message, names = self.read(message, path), self.read(names, path).split()
                unloaded = classes[0][0] not in sys.modules
                error = _restore(classes, str(message), names, held, unloaded)
                for name, link in zip(("__cause__", "__context__"), chain, strict=True):
                    other = self._part(link, f"{path}.{name}")
                    lost = NotStored(f"{path}.{name} was not stored")
                    object.__setattr__(error, name, lost if type(other) is StandIn else other)
                object.__setattr__(error, "__suppress_context__", suppressed)
                return error
            case [form, kind, names, *rest]:
                names = names and self.read(names, path).split()
                value = (Headers if form == "headers" else StandIn)(path, find_class(*kind), names)
                if type(value) is Headers:
                    value._pairs = list(self._pairs(rest[0], path))
                elif form == "object":
                    held = {name: self._part(v, f"{path}.{name}") for name, v in rest[0].items()}
                    vars(value).update({k: v for k, v in held.items() if not _is_lost(v)})
                    value._is_stored = True
                    value._text, value._truth = self.read(rest[1], path), rest[2]
                return value
        return entry

    def _pairs(self, items: list[Any], path: str) -> Iterator[tuple[Any, Any]]:
        for written, value in zip(items[::2], items[1::2], strict=True):
            key = self.read(written, path)
            yield key, self._part(value, f"{path}[{key!r}]")


def _restore(
    classes: list[list[str]], message: str | None, names: list[str], held: dict[str, Any], lax: bool
) -> Any:
    """Make an instance of the exception's own class, or of a subclass if that would differ."""
    module, name = classes[0]
    bases = _bases(classes, lax)
    members: dict[str, Any] = {}
    if _PYDANTIC in classes:
        members = _pydantic_methods(name, held.pop("errors"), held.pop("json"))
    error = _instance(bases[0], held)
    for key in {*names, *held} - {*members}:
        value: Any = held.get(key)
        if key not in held:
            if not any(key in vars(kind) for base in bases for kind in base.__mro__):
                members[key] = stand_ins.absent(f"{name}.{key}")
        elif _is_lost(value) and not re.match("_[^_]", key):  # a private one refuses when used
            members[key] = stand_ins.absent(f"{name}.{key}")
        elif key != "args" and not _holds(error, key, value):
            members[key] = staticmethod(value)  # a descriptor that returns any value as it is
    if not members and len(bases) == 1 and _name(bases[0]) == classes[0]:
        with suppress(Exception, NotStored):
            if repr(error) and message in (None, str(error)) and module != stand_ins.BOTOCORE:
                return error
    members["_stored_message"] = _message(error) if message is None else message
    return _instance(stand_ins.subclass(module, name, bases, members), held)


def _bases(classes: list[list[str]], lax: bool) -> list[type]:
    module, name = classes[0]
    if found := find_class(module, name):
        return [found]
    # A class that only the step's own code makes need not exist on a resume. Nor need one
    # whose module only the step imports. The flow can have named only their bases.
    if not (
        lax or "<locals>" in name or module == stand_ins.BOTOCORE or find_classes(module, name)
    ):
        raise NotStored(
            f"cannot raise a step's {name} again, as {module} is not imported or no longer has that"
            " class: import it where the flow is defined, or catch the exception inside the step"
            " and return plain data"
        )
    kinds = [kind for each in classes for kind in find_classes(*each)]
    inherited = {base for kind in kinds for base in kind.__mro__[1:]}
    return [kind for kind in dict.fromkeys(kinds) if kind not in inherited]


def _instance(kind: Any, held: dict[str, Any]) -> Any:
    native = kind
    while type(vars(native).get("__new__")) is not BuiltinFunctionType:
        native = native.__base__
    needs: list[Any] = []
    if native is BaseExceptionGroup:
        needs = [held["message"], held["exceptions"]]
    elif _name(native) == _PYDANTIC:
        needs = [held["title"], []]
    error = native.__new__(kind, *needs)
    for name, value in held.items():
        slot = inspect.getattr_static(kind, name, None)
        if type(slot) not in (MemberDescriptorType, GetSetDescriptorType):
            vars(error)[name] = value
        elif not _is_lost(value) or name.startswith("_"):
            # An OSError whose `filename` is set to None prints it, so leave what is already right.
            with suppress(AttributeError, TypeError):  # it is read-only
                if not _holds(error, name, value):
                    object.__setattr__(error, name, value)
    return error


def _pydantic_methods(name: str, errors: Any, text: Any) -> dict[str, Any]:
    """A ValidationError keeps its data in native code, where only its methods reach."""

    def listed(_: object, **options: bool) -> list[dict[str, Any]]:
        keys = {"url": "include_url", "ctx": "include_context", "input": "include_input"}
        return [{k: v for k, v in e.items() if options.get(keys.get(k, ""), True)} for e in errors]

    def as_json(_: object, **options: object) -> str:
        return refuse(f"{name}.json() with options") if options else str(text)

    return {"errors": listed, "error_count": lambda _: len(errors), "json": as_json}


def _decode_0_2(stored: dict[str, Any]) -> Any:
    """Version 0.2 did not list what it left out, so take that from what `__init__` assigns."""
    args, state = _PLAIN.decode(stored["parts"].encode())
    classes = [[stored["module"], stored["type"]]]
    if stored["module"] == stand_ins.BOTOCORE:
        classes.append(["botocore.exceptions", "ClientError"])
    kinds = _bases(classes, lax=False)[0].__mro__
    inits = filter(inspect.isfunction, (vars(kind).get("__init__") for kind in kinds))
    codes = (code for init in inits for code in dis.get_instructions(init))
    names = [code.argval for code in codes if code.opname == "STORE_ATTR"]
    return _restore(classes, None, names, {"args": tuple(args)} | state, lax=False)


def _public(value: Any) -> dict[str, Any] | None:
    """Return the data for an object's stand-in, or None if it is not to have one."""
    kind, names = type(value), set(_dir(value))
    is_response = "headers" in names and not names.isdisjoint({"status", "status_code"})
    if not is_response and {"method", "url"} <= names:  # a request: the rest holds credentials
        through = object if _package(kind) in _CLIENTS else MemberDescriptorType
        held = _held(value, through, _OF_REQUEST)
    elif _package(kind) in _CLIENTS and (is_response or _VALUES.fullmatch(kind.__name__)):
        if getattr(value, "_content", None) is False:  # `requests` would fetch the body
            names -= {"content", "text"}
        held = _held(value, object, names - {"apparent_encoding", "raw"})  # slow; deprecated
    elif isinstance(value, tuple) and "_fields" in names:
        held = dict(zip(kind._fields, value, strict=True))
    elif is_response or not names.isdisjoint({"__match_args__", "__dataclass_fields__"}):
        held = _held(value, MemberDescriptorType)
    elif "__pydantic_fields_set__" in names:
        held = vars(value)
    else:
        return None
    if not is_response:  # then its headers are for a request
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


def _holds(error: object, name: str, value: object) -> bool:
    with suppress(Exception, NotStored):
        found = object.__getattribute__(error, name)
        return found is value or (type(found) is type(value) and bool(found == value))
    return False


def _is_lost(value: object) -> bool:
    return type(value) is StandIn and not value._is_stored


def _is_proxy(value: object) -> bool:
    """A lazy object may query a database as soon as `isinstance` looks at it."""
    return any("__class__" in vars(kind) for kind in type(value).__mro__[:-1])


def _dir(value: object) -> list[str]:
    return sorted({*dir(type(value)), *getattr(value, "__dict__", ())})


def _name(kind: type) -> list[str]:
    return [str(kind.__module__), kind.__qualname__]


def _package(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def _message(error: BaseException) -> str:
    with suppress(Exception, NotStored):
        return str.__str__(str(error))
    return "<exception str() failed>"


def _dumps(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))
