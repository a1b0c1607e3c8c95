"""Objects and classes that take the place of those which a step's exception had when it ran.

Each answers as the original did, or raises `NotStored`. None gives a different answer quietly.
"""

import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn
from weakref import WeakSet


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
    """Holds what was stored of an object. `_names` are all that it had, or None if unknown."""

    _is_stored = False  # if not, it only fills a place, such as in an exception's `args`
    _text: str | None = None
    _truth: bool | None = None

    def __init__(self, path: str, kind: Any = None, names: list[str] | None = None) -> None:
        self._path, self._kind, self._names = path, kind, names

    @property  # type: ignore[misc]
    def __class__(self) -> Any:  # for `isinstance`
        return self._kind or type(self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or (self._names is not None and name not in self._names):
            raise AttributeError(f"{self._path} has no attribute {name!r}")
        if name == "close":
            return lambda: None
        if name == "json" and self._text and self._kind:  # the client's own parser, and its errors
            return partial(self._kind.json, self)
        refuse(f"{self._path}.{name}")

    def _refuse(self, *_: object) -> NoReturn:
        refuse(self._path)

    __call__ = __enter__ = __exit__ = __int__ = __float__ = __bytes__ = __fspath__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = __add__ = __radd__ = __truediv__ = _refuse
    __reduce_ex__ = _refuse  # a copy would be made as an empty object of the original's class

    def __getitem__(self, key: Any) -> Any:
        self._refuse()

    def __len__(self) -> int:
        self._refuse()

    def __bool__(self) -> bool:
        if self._truth is not None:
            return self._truth
        can_be_false = hasattr(self._kind, "__bool__") or hasattr(self._kind, "__len__")
        return self._refuse() if self._kind is None or can_be_false else True

    def __str__(self) -> str:
        return self._refuse() if self._text is None else self._text

    def __repr__(self) -> str:
        return self._text or f"<stand-in for {self._path}>"

    def __eq__(self, other: object) -> bool:
        if other is self or other is None:
            return other is self
        if self.__class__.__name__ == "URL" and isinstance(other, str | self.__class__):
            return bool(self._kind(str(self)) == other)
        return self._refuse()

    def __hash__(self) -> int:
        return hash(self._text)


class Headers(StandIn, Mapping[str, Any]):
    """Headers, in any case. A credential is there by name, with a `StandIn` for its value."""

    _pairs: list[tuple[str, Any]]

    def __getitem__(self, key: str) -> Any:
        for name, value in self._pairs:
            if name.lower() == key.lower():
                return value._refuse() if type(value) is StandIn else value
        if "get_payload" in (self._names or ()):  # urllib's headers are an email message
            return None
        raise KeyError(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def items(self) -> Any:
        return [(name, self[name] if type(v) is StandIn else v) for name, v in self._pairs]

    def __contains__(self, key: object) -> bool:
        return str(key).lower() in map(str.lower, self)

    def __iter__(self) -> Iterator[str]:
        return (name for name, _ in self._pairs)

    def __len__(self) -> int:
        return len(self._pairs)

    def __bool__(self) -> bool:
        return bool(self._pairs)

    def __str__(self) -> str:
        return repr(dict(self._pairs))


class Restored:
    """The first base of a class that is made for one exception, when its own class will not do."""

    __slots__ = ()
    _stored_message: str

    def __init_subclass__(cls) -> None:
        """Keep the other bases' hooks from running: they may register it, or want arguments."""

    def __str__(self) -> str:
        return self._stored_message

    def __repr__(self) -> str:
        with suppress(Exception, NotStored):
            return super().__repr__()
        return f"{type(self).__name__}({self._stored_message!r})"


def absent(path: str) -> property:
    def read(_: object) -> None:
        # Formatting must not fail, and it reads such attributes as an AttributeError's `obj`.
        if sys._getframe(1).f_globals.get("__name__") != "traceback":
            refuse(path)

    return property(read)


def find_class(module: str, name: str) -> Any:
    """Look in `vars`, because a module's `__getattr__` may import."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else None


def find_classes(module: str, name: str) -> list[type]:
    """A class that no module holds may exist many times, as each call of a function makes one."""
    if found := find_class(module, name):
        return [found]
    kinds: list[type] = [BaseException]
    seen: set[int] = set()
    for kind in kinds:
        children: list[type] = type.__subclasses__(kind)
        kinds += [each for each in children if id(each) not in seen]
        seen.update(map(id, children))
    named = (k for k in reversed(kinds) if (k.__module__, k.__qualname__) == (module, name))
    return [kind for kind in named if not issubclass(kind, Restored)]


def subclass(module: str, name: str, bases: list[type], members: dict[str, Any]) -> Any:
    """Make a class of the original's name, which an `except` for any of `bases` catches."""
    members = members | {"__module__": module, "__qualname__": name}
    make = partial(type, name.rpartition(".")[2])
    if module != BOTOCORE:
        with suppress(TypeError):  # two classes that both have slots cannot be combined
            return make((Restored, *bases), members)
        return make((Restored, bases[0]), members)
    with _lock:
        base = find_class("botocore.exceptions", "ClientError")
        base.__init_subclass__ = classmethod(_adopt)
        _botocore_errors.add(kind := make((Restored, base), members))
        for each in find_classes(module, name):
            _adopt(each)
        return kind


# A botocore session makes its error classes when `client.exceptions` is first read. On a resume
# that is in the `except` clause, after the error was raised. So each becomes a base as it is made.
BOTOCORE = "botocore.errorfactory"
_botocore_errors: WeakSet[type] = WeakSet()
_lock = threading.RLock()


def _adopt(new: type) -> None:
    with _lock:
        for kind in list(_botocore_errors) if new.__module__ == BOTOCORE else ():
            if kind.__name__ == new.__name__ and not issubclass(kind, new):
                kind.__bases__ = (Restored, new, *kind.__bases__[1:])
