"""Converting decoded data to an annotated type, where msgspec alone cannot.

msgspec cannot decode a union of several classes, a value with a type tag, or what holds either.
"""

import dataclasses
import inspect
import sys
import typing
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from enum import Enum
from functools import lru_cache, partial
from pathlib import PurePath
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

import msgspec

from sooner.codec import values
from sooner.codec.annotations import field_types, signature_of
from sooner.codec.secrets import Secret, is_secret
from sooner.codec.type_tags import CONTAINERS, SCALARS, Instance

MISFITS = (TypeError, ValueError, msgspec.ValidationError)

_ARRAYS = (list, *(kind for kind in CONTAINERS if not issubclass(kind, dict)))
_JSON = (str, int, float, NoneType, list, dict)
_SENDABLE = (*_JSON, *SCALARS, *CONTAINERS, Mapping, Enum, PurePath, memoryview, msgspec.Raw)
_QUALIFIERS = (Annotated, typing.Final, typing.Required, typing.NotRequired)

_field_types = lru_cache(maxsize=1024)(field_types)
_signature = lru_cache(maxsize=1024)(signature_of)


def decoder_for(type_: Any) -> msgspec.json.Decoder[Any] | None:
    """Return msgspec's decoder for a type, or None if msgspec does not support the type."""
    try:
        return msgspec.json.Decoder(type_, dec_hook=from_plain)
    except (TypeError, NameError, AttributeError, RecursionError):
        return None


def from_plain(type_: Any, data: Any) -> Any:
    """Build a `type_` from decoded JSON. This is msgspec's hook for types that it lacks."""
    kind = get_origin(type_) or type_
    if values.is_model(kind):
        try:
            text = values.encode(data)
        except TypeError:  # the data holds a decrypted secret
            return kind.model_validate(data)
        return kind.model_validate_json(text)
    if isinstance(data, kind):
        return data
    if is_secret(kind) and is_secret(type(data)):
        data = data.get_secret_value()
    if kind is Secret:
        return Secret(data)
    if values.is_handle(kind) and isinstance(data, str):
        return kind.from_reference(data)
    if hasattr(kind, "__get_pydantic_core_schema__"):
        return sys.modules["pydantic"].TypeAdapter(kind).validate_python(data)
    if values.is_numpy_scalar(kind) and not isinstance(data, list | dict | None):
        abstract = kind.__subclasses__()  # only abstract types like `np.floating` have subclasses
        return sys.modules["numpy"].array(data)[()] if abstract else kind(data)
    if issubclass(kind, (PurePath, *SCALARS)) and isinstance(data, str):
        return kind(data)
    if issubclass(kind, type(data)) and isinstance(data, str | int | float):
        return kind(data)
    raise TypeError(f"Expected `{kind.__name__}`, got `{type(data).__name__}`")


def convert(data: Any, type_: Any) -> Any:
    """Convert decoded data, recursively, to the annotation `type_`. Raise if any part misfits."""
    if get_origin(type_) is Annotated:
        value = convert(data, get_args(type_)[0])
        if limits := [each for each in get_args(type_) if isinstance(each, msgspec.Meta)]:
            msgspec.convert(value, Annotated[type(value), *limits])
        return value
    kind, arguments = _unpack(type_)
    if kind is Union:
        return _to_member(data, type_)
    if _is_record(kind) or (isinstance(data, Instance) and _is_class(kind, Enum)):
        return _to_instance(data, kind, arguments)
    if isinstance(data, Instance):
        for option in arguments if kind is Literal else ():
            if isinstance(option, Enum) and option.value == data.content:
                return option
        if kind is Any:
            raise TypeError(
                f"no annotation names its class, {data.cls}: annotate it, or convert it"
            )
        data = data.content  # such as a member of a StrEnum, where `str` is asked for
    if isinstance(data, dict) and (kind is Any or _takes(kind, data)):
        keys, items = (*arguments, Any, Any)[:2]
        mapping = {_to_key(key, keys): convert(part, items) for key, part in data.items()}
        return _container(kind, data)(mapping)
    if isinstance(data, _ARRAYS) and (kind is Any or _takes(kind, data)):
        fixed = kind is tuple and arguments and arguments[-1] is not ...
        if fixed and len(arguments) != len(data):
            raise ValueError(f"Expected {len(arguments)} items, got {len(data)}")
        types = arguments if fixed else [arguments[0] if arguments else Any] * len(data)
        return _container(kind, data)(map(convert, data, types))
    if kind is Any or type(data) is kind:
        return data
    if hasattr(kind, "__get_pydantic_core_schema__"):  # such as `AwareDatetime`
        return from_plain(kind, data)
    return msgspec.convert(data, type_, dec_hook=from_plain)


def _takes(kind: Any, data: Any) -> bool:
    """Say whether the container `data` may be converted to the class `kind`.

    A list can become any sequence or set, and a dict any mapping. Any other container was stored
    with its exact type, so it must be an instance of `kind` already.
    """
    if not isinstance(kind, type):
        return False
    if type(data) is list and issubclass(kind, (*_ARRAYS, typing.AbstractSet)):
        return True
    return isinstance(data, kind) or (type(data) is dict and issubclass(kind, Mapping))


def _container(kind: Any, data: Any) -> Callable[[Any], Any]:
    if isinstance(data, defaultdict):
        return partial(defaultdict, data.default_factory)
    if kind is Any or isinstance(data, kind):
        return type(data)
    if kind is defaultdict:
        raise TypeError("a defaultdict's factory must be a built-in type, such as list")
    return set if inspect.isabstract(kind) else typing.cast(Callable[[Any], Any], kind)


def _to_key(key: Any, type_: Any) -> Any:
    """Convert a dict's key. JSON has only text keys, so "7" is accepted where an int is wanted."""
    if type(key) is str and _unpack(type_)[0] in (int, float):
        return msgspec.convert(key, type_, strict=False)
    return convert(key, type_)


def _to_member(data: Any, union: Any) -> Any:
    """Convert to a member of a union, preferring the data's own type. Raise if two classes fit."""
    fits, errors = [], []
    for member in sorted(_members(union), key=lambda each: _unpack(each)[0] is not type(data)):
        try:
            value = convert(data, member)
        except MISFITS as error:
            errors.append(f"as {name_of(member)}, {error}")
            continue
        if type(value) is type(data) or type(value).__name__ == getattr(data, "cls", None):
            return value
        fits.append(value)
    if len(classes := {type(fit).__name__ for fit in fits if _is_record(type(fit))}) > 1:
        raise ValueError(f"it could be {' or '.join(sorted(classes))}")
    if not fits:
        raise ValueError("; ".join(errors))
    return fits[0]


def _members(type_: Any) -> list[Any]:
    kind, arguments = _unpack(type_)
    return [each for member in arguments for each in _members(member)] if kind is Union else [type_]


def _to_instance(data: Any, kind: Any, arguments: tuple[Any, ...]) -> Any:
    tagged = isinstance(data, Instance)
    if tagged and data.cls != kind.__name__:
        raise TypeError(f"it would arrive as {kind.__name__}, not {data.cls}")
    content = data.content if tagged else data
    if issubclass(kind, Enum):
        return kind(content)
    if values.is_model(kind):
        return _to_model(content, kind) if tagged else _none_dropped(from_plain(kind, data), data)
    # A struct's plain JSON may have renamed fields, which only msgspec knows how to match.
    if not tagged and issubclass(kind, msgspec.Struct) and decoder_for(kind):
        return _none_dropped(msgspec.convert(data, kind, dec_hook=from_plain), data)
    bound = dict(zip(getattr(kind, "__parameters__", ()), arguments, strict=False))
    types = {name: _substitute(each, bound) for name, each in _field_types(kind).items()}
    if issubclass(kind, tuple) and isinstance(content, list):
        names = kind._fields + tuple(range(len(content)))
        content = dict(zip(names, content, strict=False))
        types = dict.fromkeys(kind._fields, Any) | types
    if not isinstance(content, dict):
        raise TypeError(f"Expected `{kind.__name__}`, got `{type(content).__name__}`")
    _check_known(content, types)
    fields = {name: convert(part, types[name]) for name, part in content.items()}
    if missing := [name for name in getattr(kind, "__required_keys__", ()) if name not in fields]:
        raise ValueError(f"it lacks the field {min(missing)!r}")
    declared = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    late = {f.name: fields.pop(f.name) for f in declared if not f.init and f.name in fields}
    aliases = {field.name: field.alias for field in getattr(kind, "__attrs_attrs__", ())}
    value = kind(**{aliases.get(name, name): part for name, part in fields.items()})
    for name, part in late.items():
        object.__setattr__(value, name, part)
    return value


def _to_model(content: Any, model: Any) -> Any:
    """Build a pydantic model from `content`, which is keyed by field name and not by alias."""

    def field(name: str, data: Any) -> Any:
        type_ = getattr(model.model_fields.get(name), "annotation", Any)
        return convert(data, type_) if _holds_instance(data) else data

    if model.__pydantic_root_model__:
        return model.model_validate(field("root", content))
    if model.model_config.get("extra") != "allow":
        _check_known(content, model.model_fields)
    fields = {name: field(name, content[name]) for name in content}
    aliases = {k: values.aliases_of(f) for k, f in model.model_fields.items() if f.validation_alias}
    if aliases and "by_name" in _signature(model.model_validate).parameters:  # new in 2.11
        return model.model_validate(fields, by_alias=False, by_name=True)
    if not all(aliases.values()):
        raise TypeError(f"{model.__name__} has an AliasPath, which needs pydantic 2.11 here")
    return model.model_validate({aliases.get(name, [name])[0]: fields[name] for name in fields})


def _holds_instance(data: Any) -> bool:
    if isinstance(data, dict):
        data = [*data, *data.values()]
    return isinstance(data, Instance) or (
        isinstance(data, _ARRAYS) and any(map(_holds_instance, data))
    )


def _check_known(content: Mapping[str, Any], fields: Collection[str]) -> None:
    for name in content:
        if name not in fields:
            raise ValueError(f"it has an unknown field, {name!r}")


def _none_dropped(value: Any, data: Any) -> Any:
    if field := values.first_dropped(value, data):
        raise ValueError(f"it has an unknown field, {field}")
    return value


def _substitute(type_: Any, bound: Mapping[Any, Any]) -> Any:
    if isinstance(type_, TypeVar):
        return bound.get(type_, Any)
    parameters = getattr(type_, "__parameters__", ()) if get_origin(type_) else ()
    return type_[tuple(bound.get(each, Any) for each in parameters)] if parameters else type_


def _unpack(type_: Any) -> tuple[Any, tuple[Any, ...]]:
    """Return an annotation's class and its arguments, seeing through aliases and qualifiers."""
    kind, arguments = get_origin(type_) or type_, get_args(type_)
    # `ReadOnly` is matched by name, as before Python 3.13 it comes from typing_extensions.
    if arguments and (kind in _QUALIFIERS or getattr(kind, "_name", None) == "ReadOnly"):
        return _unpack(arguments[0])
    if isinstance(kind, typing.NewType):
        return _unpack(kind.__supertype__)
    if type(kind).__name__ == "TypeAliasType":
        bound = dict(zip(kind.__type_params__, arguments, strict=False))
        return _unpack(_substitute(kind.__value__, bound))
    if isinstance(kind, TypeVar):
        return _unpack(kind.__bound__ or Any)
    if kind is object or getattr(kind, "_is_protocol", False):
        return Any, ()
    return Union if kind is UnionType else NoneType if kind is None else kind, arguments


def _is_class(kind: Any, bases: type | tuple[type, ...]) -> bool:
    return isinstance(kind, type) and issubclass(kind, bases)


def _is_record(kind: Any) -> bool:
    signs = ("__dataclass_fields__", "__struct_fields__", "__attrs_attrs__", "__required_keys__")
    return isinstance(kind, type) and (
        values.is_model(kind) or any(hasattr(kind, sign) for sign in (*signs, "_fields"))
    )


def unsendable(type_: Any, depth: int = 0) -> str | None:
    """If no value of this type can be stored as JSON, name the class that is to blame."""
    kind, arguments = _unpack(type_)
    if depth > 5 or _is_record(kind):
        return None
    if kind is Union:
        found = [unsendable(member, depth + 1) for member in arguments]
        return found[0] if all(found) else None
    if kind is Callable:
        return "Callable"
    if kind in (list, set, frozenset, tuple, dict):
        return next(filter(None, (unsendable(each, depth + 1) for each in arguments)), None)
    sendable = (
        kind is Any
        or not isinstance(kind, type)
        or kind.__module__ == "collections.abc"
        or any(issubclass(kind, each) or issubclass(each, kind) for each in _SENDABLE)
        or hasattr(kind, "__get_pydantic_core_schema__")
        or values.is_numpy_scalar(kind)
        or values.is_array(kind)
    )
    return None if sendable else kind.__name__


def secret_names(name: str, type_: Any, seen: list[Any]) -> set[str]:
    """Find the JSON keys that hold secrets, in a value of this type that has the key `name`."""
    kind, arguments = _unpack(type_)
    if is_secret(kind):
        return {name}
    if (name, type_) in seen:  # a type may contain itself
        return set()
    seen.append((name, type_))
    parts = [(name, each) for each in arguments]
    if values.is_model(kind):
        for key, field in kind.model_fields.items():
            keys = key, field.alias, field.validation_alias
            parts += [(each, field.annotation) for each in keys if isinstance(each, str)]
    elif _is_record(kind):
        is_array = issubclass(kind, tuple)
        parts += [(name if is_array else key, each) for key, each in _field_types(kind).items()]
    return {found for part in parts for found in secret_names(*part, seen)}


def holds_records(type_: Any, depth: int = 0) -> bool:
    """Say whether a type may hold a class with fields. A recursive alias is assumed to."""
    kind, arguments = _unpack(type_)
    return depth > 5 or _is_record(kind) or any(holds_records(a, depth + 1) for a in arguments)


def shape(type_: Any, seen: list[Any]) -> object:
    """Describe a type down to its fields and enum members, which can change with no code edit."""
    if type_ in seen:  # a type may contain itself
        return seen.index(type_)
    seen.append(type_)
    kind, arguments = _unpack(type_)
    if kind is Literal or _is_class(kind, Enum):
        return [name_of(kind), *map(repr, arguments or kind)]
    parts = dict[Any, Any](enumerate(arguments))
    if values.is_model(kind):
        parts |= {name: field.annotation for name, field in kind.model_fields.items()}
    elif _is_record(kind):
        parts |= _field_types(kind)
    return [name_of(kind), {name: shape(each, seen) for name, each in parts.items()}]


def name_of(type_: Any) -> str:
    if _unpack(type_)[0] is Union and get_args(type_):
        return " | ".join(map(name_of, _members(type_)))
    return "None" if type_ is NoneType else getattr(type_, "__name__", type(type_).__name__)
