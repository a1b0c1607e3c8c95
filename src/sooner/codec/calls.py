"""A function's calls as JSON, with each argument encoded as its annotation says."""

import sys
import typing
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from inspect import BoundArguments, Parameter
from typing import Any

import msgspec
from msgspec import UNSET, Raw
from msgspec.structs import asdict

from sooner.codec import convert
from sooner.codec.annotations import Namespace, signature_of
from sooner.codec.codecs import TYPES, Unfit, ValueCodec
from sooner.codec.type_tags import Tag
from sooner.codec.values import encode, encode_arguments, first_change
from sooner.errors import InvalidArguments, InvalidInput
from sooner.support.caching import cached_property

_PLAIN = frozenset({int, float, str, bool, type(None)})
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class _Never:
    """A type that no JSON fits, so that decoding an argument as this type always fails."""


class Codec:
    """A function's arguments and result.

    Arguments are stored by name, so a stored job survives a reordered or a new optional parameter.
    """

    def __init__(self, function: Callable[..., Any], task: str) -> None:
        self._function = function
        self._task = task
        self._scope = Namespace.of_function(function)
        self._wrapped = hasattr(function, "__wrapped__")
        self.signature = signature_of(function)
        parameters = self._parameters = self.signature.parameters
        self._positional = [p.name for p in parameters.values() if p.kind in _POSITIONAL]
        self._defaults = {
            p.name: p.default for p in parameters.values() if p.default is not p.empty
        }
        self._required = [
            p.name for p in parameters.values() if p.default is p.empty and p.kind not in _VARIADIC
        ]
        # Most tasks can be called with keywords alone, which avoids the slow `Signature.bind`.
        self._by_keyword = all(
            p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) for p in parameters.values()
        )

    def check_signature(self) -> None:
        """Refuse a task if a required argument or its result has a type that cannot be stored."""
        needed = {
            f"parameter {name!r}": self._parameters[name].annotation for name in self._required
        }
        for what, annotation in (needed | {"result": self.signature.return_annotation}).items():
            with suppress(NameError):  # a `type` alias may name a class that is not defined yet
                if name := convert.unsendable(self._scope.resolve(annotation, importing=False)):
                    raise InvalidInput(
                        f"the {what} of {self._task} can never be sent, as a {name} cannot be"
                        " stored as JSON: use an id, plain data, a dataclass or a model"
                    )

    def by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        sent = dict(zip(self._positional, args, strict=False), **kwargs)
        # The count falls short if an argument has no parameter, or if one was given twice.
        if self._by_keyword and len(sent) == len(args) + len(kwargs):
            return sent
        return self._bind(args, kwargs)

    def encode(self, args: tuple[Any, ...], kwargs: dict[str, Any], most: int = sys.maxsize) -> str:
        """Return a call's payload, of at most `most` bytes, or raise `InvalidArguments`."""
        sent = self.by_name(args, kwargs)
        try:  # nearly every call is plain JSON, which is encoded and checked in one pass
            payload = encode_arguments(sent)
            arrived = self._plain_fields(payload)
            same = _PLAIN.issuperset(map(type, sent.values())) and sent == arrived
            same = same or not first_change(sent, arrived, -1)
        except Exception:
            self._bind(args, kwargs)  # this raises if an argument is missing or unknown
            same = False
        if not same:
            payload = self._encode_each(sent)
        if len(payload) > most:
            raise self._refusal(
                f"its arguments take {len(payload):,} bytes, and the limit is {most:,}; pass a"
                " reference, or raise App(max_payload=...)"
            )
        return payload.decode()

    def decode(self, payload: str) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the call, or raise `InvalidArguments` if any part of it is not understood.

        A decorated function gets its required arguments by position, as a decorator would expect.
        """
        fields = self._fields(payload)
        if self._by_keyword and not self._wrapped:
            return (), fields
        parameters = self._parameters.values()
        variadic = {p.kind: fields.pop(p.name, ()) for p in parameters if p.kind in _VARIADIC}
        rest = variadic.get(Parameter.VAR_POSITIONAL, ())
        args = [
            fields.pop(p.name, p.default)
            for p in parameters
            if p.kind in _POSITIONAL
            and (rest or p.kind is p.POSITIONAL_ONLY or p.default is p.empty)
        ]
        return (*args, *rest), fields | dict(variadic.get(Parameter.VAR_KEYWORD, ()))

    def bound(self, payload: str) -> BoundArguments:
        bound = BoundArguments(self.signature, self._fields(payload))
        bound.apply_defaults()
        return bound

    def arguments(self, payload: str) -> dict[str, Any]:
        return self.bound(payload).arguments

    def same(self, one: str, other: str) -> bool:
        """Say whether two payloads make the same call."""
        try:
            first, second = (self._defaults | self._fields(each) for each in (one, other))
        except InvalidArguments:
            return False
        return one == other or not first_change(first, second)

    def shape(self) -> object:
        """Describe the parameters and their types as data that is equal in every process."""
        with suppress(Exception):  # resolving an annotation runs the user's code
            types = {name: convert.shape(each.type, []) for name, each in self._arguments.items()}
            return self._required, types
        return list(self._parameters)

    def secrets(self) -> tuple[str, ...]:
        """Name the parameters, and their fields at any depth, that are meant to hold secrets."""
        names = set[str]()
        with suppress(Exception):  # resolving an annotation runs the user's code
            for name, codec in self._arguments.items():
                names |= convert.secret_names(name, codec.type, [])
        return tuple(sorted(names))

    def _fields(self, payload: str) -> dict[str, Any]:
        try:
            fields = self._plain_fields(payload)
            # The decoder silently drops unknown fields of, say, a dataclass. Re-encoding shows it.
            if not self._holds_records or encode(fields) == payload.encode():
                return fields
        except Exception:
            pass  # the slower path below decodes non-JSON types, and explains any error
        return self._decode_each(payload)

    def _plain_fields(self, payload: bytes | str) -> dict[str, Any]:
        fields = asdict(self._decoder.decode(payload))
        if self._by_keyword and not self._defaults:
            return fields
        return {name: value for name, value in fields.items() if value is not UNSET}

    def _encode_each(self, sent: dict[str, Any]) -> bytes:
        plain, tags = {}, {}
        for name, value in sent.items():
            try:
                text, tag, _ = self._arguments[name].split(value, f"argument {name!r}", strict=True)
            except Unfit as error:
                raise self._refusal(str(error)) from None
            plain[name] = Raw(text)
            if tag is not None:
                tags[name] = tag
        return encode(plain | {TYPES: tags} if tags else plain)

    def _decode_each(self, payload: str) -> dict[str, Any]:
        try:
            stored = msgspec.json.decode(payload, type=dict[str, Raw])
            tags = msgspec.json.decode(stored.pop(TYPES, b"{}"), type=dict[str, Tag])
        except (msgspec.DecodeError, RecursionError) as error:
            raise InvalidArguments(f"its arguments cannot be read: {error}") from None
        if unknown := [name for name in stored if name not in self._parameters]:
            raise InvalidArguments(f"it has an unknown argument, {unknown[0]!r:.100}")
        if missing := [name for name in self._required if name not in stored]:
            raise InvalidArguments(f"it lacks the required argument {missing[0]!r}")
        fields = {}
        for name in filter(stored.__contains__, self._parameters):
            try:
                fields[name] = self._arguments[name].join(stored[name], tags.get(name))
            except Unfit as error:
                raise InvalidArguments(f"argument {name!r}{error}") from None
        return fields

    # These are built at first use: an annotation may name a class that is defined below its task.

    @cached_property
    def _arguments(self) -> dict[str, ValueCodec]:
        parameters = signature_of(self._function).parameters
        return {name: ValueCodec(self._type(parameter)) for name, parameter in parameters.items()}

    @cached_property
    def _holds_records(self) -> bool:
        return any(codec.holds_records for codec in self._arguments.values())

    @cached_property
    def _decoder(self) -> msgspec.json.Decoder[Any]:
        """The fast decoder for all arguments at once. It fails on types that msgspec lacks."""
        fields: list[Any] = []
        for name, codec in self._arguments.items():
            type_ = _Never if codec.needs_tags else codec.type
            fields.append((name, type_) if name in self._required else (name, type_, UNSET))
        call = msgspec.defstruct("Arguments", fields, kw_only=True, forbid_unknown_fields=True)
        return msgspec.json.Decoder(call, dec_hook=convert.from_plain)

    @cached_property
    def result(self) -> ValueCodec:
        type_ = self._scope.resolve(signature_of(self._function).return_annotation)
        if typing.get_origin(type_) in (Coroutine, Awaitable):
            type_ = typing.get_args(type_)[-1]
        return ValueCodec(type_)

    def _type(self, parameter: Parameter) -> Any:
        type_ = self._scope.resolve(parameter.annotation)
        if parameter.kind is Parameter.VAR_POSITIONAL:
            return tuple[type_, ...]  # type: ignore[valid-type]
        if parameter.kind is Parameter.VAR_KEYWORD:
            unpacked = typing.get_origin(type_) is typing.Unpack
            return typing.get_args(type_)[0] if unpacked else dict[str, type_]  # type: ignore[valid-type]
        return type_ | None if parameter.default is None and type_ not in (Any, object) else type_

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        try:
            return dict(self.signature.bind(*args, **kwargs).arguments)
        except TypeError as error:
            raise self._refusal(str(error)) from None

    def _refusal(self, cause: str) -> InvalidArguments:
        return InvalidArguments(f"cannot enqueue {self._task}: {cause}")
