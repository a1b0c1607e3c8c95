"""Objects and classes that take the place of those which a step's exception had when it ran.

Each answers as the original did, or raises `NotStored`. None gives a different answer quietly.
"""

import inspect
import re
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import BuiltinFunctionType, GetSetDescriptorType, MemberDescriptorType
from typing import Any, NoReturn
from weakref import WeakSet

CHAIN = ("__cause__", "__context__", "__suppress_context__")
PYDANTIC = ["pydantic_core._pydantic_core", "ValidationError"]
BOTOCORE = "botocore.errorfactory"

_botocore_errors: WeakSet[type] = WeakSet()  # the classes that `_subclass` has made for botocore
_botocore_lock = threading.RLock()


class NotStored(BaseException):
    """A resumed flow read a part of a step's exception that was not stored.

    It is no `Exception`, so that neither `except Exception` nor `hasattr` can lead the flow down
    another path than it took on its first run.
    """


def refuse(path: str) -> NoReturn:
    raise NotStored(
        f"cannot read {path} in a resumed flow, as it was not stored with the step's exception:"
        " read it inside the step and return it, or raise an exception that holds plain data"
    )


class StandIn:
    """Holds the stored parts of an object. With none, it only fills a place, as in `args`."""

    def __init__(self, path: str, kind: Any = None, parts: Mapping[str, Any] = {}) -> None:
        self._path, self._kind, self._parts = path, kind, parts
        self._text: str | None = parts.get("__text")

    @property  # type: ignore[misc]
    def __class__(self) -> Any:  # `isinstance` reads this
        return self._kind or type(self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or (self._parts and name not in self._parts["__names"].split()):
            raise AttributeError(f"{self._path} has no attribute {name!r}")
        if name in self._parts and not _is_omitted(self._parts[name]):
            return self._parts[name]
        if name == "close":
            return lambda: None
        if name == "json" and self._text and self._kind:  # the HTTP library parses the stored body
            return partial(self._kind.json, self)
        refuse(f"{self._path}.{name}")

    def _refuse(self, *_: object) -> Any:
        refuse(self._path)

    __getitem__: Any = _refuse
    __len__: Any = _refuse
    __call__ = __enter__ = __exit__ = __int__ = __float__ = __bytes__ = __fspath__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = __add__ = __radd__ = __truediv__ = _refuse
    __reduce_ex__ = _refuse  # a copy would be made as an empty object of the original's class

    def __bool__(self) -> bool:
        can_be_false = hasattr(self._kind, "__bool__") or hasattr(self._kind, "__len__")
        if "__truth" not in self._parts and (self._kind is None or can_be_false):
            refuse(self._path)
        return bool(self._parts.get("__truth", True))

    def __str__(self) -> str:
        return refuse(self._path) if self._text is None else self._text

    def __repr__(self) -> str:
        return self._text or f"<stand-in for {self._path}>"

    def __eq__(self, other: object) -> bool:
        if other is self or other is None:
            return other is self
        if self.__class__.__name__ == "URL" and isinstance(other, str | self.__class__):
            return bool(self._kind(str(self)) == other)
        refuse(self._path)

    def __hash__(self) -> int:
        return hash(self._text)


class Headers(StandIn, Mapping[str, Any]):
    """Headers, whose names match in any case. A credential is there by name, but has no value."""

    def __getitem__(self, key: str) -> Any:
        for name, value in self._parts["__pairs"]:
            if name.lower() == key.lower():
                return refuse(f"{self._path}[{key!r}]") if _is_omitted(value) else value
        if "get_payload" in self._parts["__names"]:  # urllib's headers are an email message
            return None
        raise KeyError(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def items(self) -> Any:
        return [(name, self[name] if _is_omitted(v) else v) for name, v in self._parts["__pairs"]]

    def __contains__(self, key: object) -> bool:
        return str(key).lower() in map(str.lower, self)

    def __iter__(self) -> Iterator[str]:
        return (name for name, _ in self._parts["__pairs"])

    def __len__(self) -> int:
        return len(self._parts["__pairs"])

    def __bool__(self) -> bool:
        return len(self) > 0

    def __str__(self) -> str:
        return repr(dict(self._parts["__pairs"]))


class Restored:
    """The first base of a class that is made for one exception, when its own class will not do."""

    __slots__ = ()
    _stored_message: str

    def __init_subclass__(cls) -> None:
        """Skip the other bases' hooks, which may register the subclass or require arguments."""

    def __str__(self) -> str:
        return self._stored_message

    def __repr__(self) -> str:
        with suppress(Exception, NotStored):
            return super().__repr__()
        return f"{type(self).__name__}({self._stored_message!r})"


def restore(
    classes: list[list[str]], message: str | None, names: list[str], held: dict[str, Any]
) -> Any:
    """Rebuild a stored exception. Use a subclass if its own class cannot act as the original did.

    `classes` names its class and all the bases. `names` are all its attributes, stored or not.
    """
    module, name = classes[0]
    bases = bases_for(classes, or_ancestors=module not in sys.modules)
    members: dict[str, Any] = {}
    if PYDANTIC in classes:
        members = _pydantic_methods(name, held.pop("errors"), held.pop("json"))
    for key in CHAIN:
        if _is_omitted(held.get(key)):  # Python accepts only an exception as a cause
            held[key] = NotStored(f"{name}.{key} was not stored")
    error = _instance(bases[0], held)
    for key in {*names, *held} - {*members, *CHAIN}:
        if key not in held:
            if not any(key in vars(kind) for base in bases for kind in base.__mro__):
                members[key] = _absent(f"{name}.{key}")
        # Reading an unstored attribute raises. A private one keeps its placeholder instead.
        elif _is_omitted(held[key]) and not re.match("_[^_]", key):
            members[key] = _absent(f"{name}.{key}")
        elif key != "args" and not _holds(error, key, held[key]):
            members[key] = staticmethod(held[key])  # a descriptor that returns any value as it is
    if not members and len(bases) == 1 and name_of(bases[0]) == classes[0]:
        with suppress(Exception, NotStored):
            if repr(error) and message in (None, str(error)) and module != BOTOCORE:
                return error
    members["_stored_message"] = message_of(error) if message is None else message
    return _instance(_subclass(module, name, bases, members), held)


def bases_for(classes: list[list[str]], *, or_ancestors: bool = False) -> list[type]:
    """Return the base classes for a rebuilt exception, given the names of its class and ancestors.

    If only the step defines or imports that class, the flow can catch only its ancestors.
    """
    module, name = classes[0]
    if found := find_class(module, name):
        return [found]
    if not (or_ancestors or "<locals>" in name or module == BOTOCORE or _find_all(module, name)):
        raise NotStored(
            f"cannot raise a step's {name} again, as {module} is not imported or no longer has that"
            " class: import it where the flow is defined, or catch the exception inside the step"
            " and return plain data"
        )
    kinds = [kind for each in classes for kind in _find_all(*each)]
    inherited = {base for kind in kinds for base in kind.__mro__[1:]}
    return [kind for kind in dict.fromkeys(kinds) if kind not in inherited]


def find_class(module: str, name: str) -> Any:
    """Return a class by name, or None. This reads `vars`, as a module's `getattr` may import."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else None


def name_of(kind: type) -> list[str]:
    return [str(kind.__module__), kind.__qualname__]


def message_of(error: BaseException) -> str:
    with suppress(Exception, NotStored):
        return str.__str__(str(error))
    return "<exception str() failed>"


def _find_all(module: str, name: str) -> list[type]:
    """Return every exception class of this name. One defined in a function can exist many times."""
    if found := find_class(module, name):
        return [found]
    kinds: list[type] = [BaseException]
    for kind in kinds:  # this loop also visits what it appends
        kinds += type.__subclasses__(kind)
    named = (kind for kind in reversed(kinds) if name_of(kind) == [module, name])
    return [kind for kind in dict.fromkeys(named) if not issubclass(kind, Restored)]


def _instance(kind: Any, held: dict[str, Any]) -> Any:
    """Make an exception with these attributes, and run none of its class's Python code."""
    native = kind
    while type(vars(native).get("__new__")) is not BuiltinFunctionType:
        native = native.__base__
    needs: list[Any] = []
    if native is BaseExceptionGroup:
        needs = [held["message"], held["exceptions"]]
    elif name_of(native) == PYDANTIC:
        needs = [held["title"], []]
    error = native.__new__(kind, *needs)
    for name, value in held.items():
        slot = inspect.getattr_static(kind, name, None)
        if type(slot) not in (MemberDescriptorType, GetSetDescriptorType):
            vars(error)[name] = value
        elif not _is_omitted(value) or name.startswith("_"):
            # Set only what differs: an OSError prints its `filename` once set, even to None.
            with suppress(AttributeError, TypeError):  # the attribute is read-only
                if not _holds(error, name, value):
                    object.__setattr__(error, name, value)
    return error


def _subclass(module: str, name: str, bases: list[type], members: dict[str, Any]) -> Any:
    """Make an exception class with this module and name, which inherits from `bases`."""
    members = members | {"__module__": module, "__qualname__": name}
    make = partial(type, name.rpartition(".")[2])
    if module != BOTOCORE:
        with suppress(TypeError):  # two classes that both have slots cannot be combined
            return make((Restored, *bases), members)
        return make((Restored, bases[0]), members)
    with _botocore_lock:
        base = find_class("botocore.exceptions", "ClientError")
        base.__init_subclass__ = classmethod(_add_as_base)
        _botocore_errors.add(kind := make((Restored, base), members))
        for each in _find_all(module, name):
            _add_as_base(each)
        return kind


def _add_as_base(new: type) -> None:
    """Let `except client.exceptions.NoSuchKey` catch a restored error of botocore's.

    botocore makes that class only when the `except` clause reads it, after the error was raised.
    """
    with _botocore_lock:
        for kind in list(_botocore_errors) if new.__module__ == BOTOCORE else ():
            if kind.__name__ == new.__name__ and not issubclass(kind, new):
                kind.__bases__ = (Restored, new, *kind.__bases__[1:])


def _pydantic_methods(name: str, errors: Any, text: Any) -> dict[str, Any]:
    """Replace the methods of a ValidationError, as they read data that only native code can set."""

    def listed(_: object, **options: bool) -> list[dict[str, Any]]:
        keys = {"url": "include_url", "ctx": "include_context", "input": "include_input"}
        return [{k: v for k, v in e.items() if options.get(keys.get(k, ""), True)} for e in errors]

    def as_json(_: object, **options: object) -> str:
        return refuse(f"{name}.json() with options") if options else str(text)

    return {"errors": listed, "error_count": lambda _: len(errors), "json": as_json}


def _absent(path: str) -> property:
    def read(_: object) -> None:
        # Printing a traceback must not fail, and it reads attributes such as AttributeError.obj.
        if sys._getframe(1).f_globals.get("__name__") != "traceback":
            refuse(path)

    return property(read)


def _holds(error: object, name: str, value: object) -> bool:
    with suppress(Exception, NotStored):
        found = object.__getattribute__(error, name)
        return found is value or (type(found) is type(value) and bool(found == value))
    return False


def _is_omitted(value: object) -> bool:
    return type(value) is StandIn and value._parts.keys() <= {"__names"}
