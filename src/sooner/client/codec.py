"""A task's arguments and result as JSON, typed by its signature.

Arguments are stored by name, so a stored job survives a reordered or a new optional parameter.
They are decoded again at enqueue, and refused unless they come back as they were sent.
"""

import inspect
import re
import typing
from collections.abc import Callable, Coroutine
from functools import cached_property
from inspect import Parameter
from types import SimpleNamespace
from typing import Any

import msgspec
from msgspec import UNSET
from msgspec.structs import asdict

from sooner.client.values import decoder_for, encode, encode_arguments, first_change, holds_nan
from sooner.errors import InvalidArguments

_PLAIN = frozenset({int, float, str, bool, type(None)})
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class Codec:
    def __init__(self, function: Callable[..., Any], task: str) -> None:
        self._function = function
        self._task = task
        self._unresolved = ""
        self._wrapped = hasattr(function, "__wrapped__")
        self._signature = inspect.signature(function)
        parameters = self._parameters = self._signature.parameters
        self._positional = [p.name for p in parameters.values() if p.kind in _POSITIONAL]
        self._defaults = {
            p.name: p.default for p in parameters.values() if p.default is not p.empty
        }
        # Nearly every task can be called with keywords alone, which needs no binding.
        self._by_keyword = all(
            p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) for p in parameters.values()
        )

    def encode(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes:
        sent = dict(zip(self._positional, args, strict=False), **kwargs)
        if not self._by_keyword or len(sent) != len(args) + len(kwargs):
            sent = self._bind(args, kwargs)
        try:
            payload = encode_arguments(sent)
            arrived = self._fields(payload)
        except Exception as error:  # decoding runs the user's code, such as a `__post_init__`
            self._bind(args, kwargs)
            raise self._refusal(self._explain(sent, error)) from None
        if not (_PLAIN.issuperset(map(type, sent.values())) and sent == arrived):
            for name, value in sent.items():
                if first_change(value, arrived[name]):
                    typed = self._type(name) is not Any
                    if change := first_change(value, arrived[name], typed=typed):
                        raise self._refusal(f"argument {name!r}{change}{self._unresolved}")
        return payload

    def decode(self, payload: str) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Decorators see the usual call: required arguments by position, and no defaults."""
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

    def whole_call(self, payload: str) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Decode with the defaults filled in, and by position wherever that is allowed."""
        bound = inspect.BoundArguments(self._signature, self._fields(payload))
        bound.apply_defaults()
        return bound.args, bound.kwargs

    def same(self, one: str, other: str) -> bool:
        """Say whether two payloads make the same call."""
        try:
            first, second = (self._defaults | self._fields(each) for each in (one, other))
        except msgspec.DecodeError:
            return False
        return one == other or not first_change(first, second)

    def decode_result(self, result: bytes | msgspec.Raw) -> Any:
        """Decode by the return annotation. A value that belies it is returned as plain JSON."""
        try:
            return self._result_decoder.decode(result)
        except (msgspec.ValidationError, TypeError, NameError, AttributeError):
            return msgspec.json.decode(result)

    def result_change(self, value: object, result: bytes) -> str | None:
        """Say how a result would differ for its caller. With no annotation it is plain JSON."""
        if b"null" in result and holds_nan(value):
            return " holds NaN or infinity, which JSON cannot"
        if self._signature.return_annotation in (Parameter.empty, Any, "Any"):
            return None
        return first_change(value, self.decode_result(result), typed=True)

    def _fields(self, payload: bytes | str) -> dict[str, Any]:
        fields = asdict(self._decoder.decode(payload))
        if self._by_keyword and not self._defaults:
            return fields
        return {name: value for name, value in fields.items() if value is not UNSET}

    @cached_property
    def _decoder(self) -> msgspec.json.Decoder[Any]:
        # Built at first use: an annotation may name a class that is defined below its task.
        fields: list[Any] = []
        for name, parameter in self._parameters.items():
            optional = name in self._defaults or parameter.kind in _VARIADIC
            fields.append((name, self._type(name), UNSET) if optional else (name, self._type(name)))
        return decoder_for(
            msgspec.defstruct("Arguments", fields, kw_only=True, forbid_unknown_fields=True)
        )

    @cached_property
    def _result_decoder(self) -> msgspec.json.Decoder[Any]:
        annotation = self._resolve(self._signature.return_annotation)
        if typing.get_origin(annotation) is Coroutine:
            annotation = typing.get_args(annotation)[2]
        return decoder_for(annotation)

    def _type(self, name: str) -> Any:
        parameter = self._parameters[name]
        type_ = self._resolve(parameter.annotation)
        if parameter.kind is Parameter.VAR_POSITIONAL:
            return tuple[type_, ...]  # type: ignore[valid-type]
        if parameter.kind is Parameter.VAR_KEYWORD:
            return dict[str, type_]  # type: ignore[valid-type]
        return type_ | None if parameter.default is None and type_ is not Any else type_

    def _resolve(self, annotation: Any) -> Any:
        """An annotation that only a type checker can resolve is as good as none."""
        if annotation is Parameter.empty or annotation is object:
            return Any
        scope = getattr(inspect.unwrap(self._function), "__globals__", {})
        holder = SimpleNamespace(__annotations__={"value": annotation})
        try:
            return typing.get_type_hints(holder, scope, include_extras=True)["value"]
        except (NameError, AttributeError) as error:
            self._unresolved = f" (and import {error.name} outside of TYPE_CHECKING)"
            return Any

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        try:
            return dict(self._signature.bind(*args, **kwargs).arguments)
        except TypeError as error:
            raise self._refusal(str(error)) from None

    def _explain(self, sent: dict[str, Any], error: Exception) -> str:
        """Find the argument at fault, by trying each alone."""
        for name in self._parameters:
            try:
                decoder = decoder_for(self._type(name))
            except (TypeError, NameError, AttributeError) as cause:
                return f"the type of parameter {name!r} cannot be sent: {cause}"
            if name not in sent:
                continue
            try:
                decoder.decode(encode_arguments(sent[name]))
            except msgspec.ValidationError as cause:
                if found := re.fullmatch(r"Expected `([^`]*)`, got `[^`]*`", str(cause)):
                    wanted = self._type(name)
                    wanted = wanted.__name__ if isinstance(wanted, type) else found[1]
                    return f"argument {name!r} must be {wanted}, got {_describe(sent[name])}"
                return f"argument {name!r} does not fit its type: {cause}"
            except RecursionError:
                return f"argument {name!r} is nested too deeply, or holds itself"
            except Exception as cause:
                return f"argument {name!r} cannot be encoded: {cause}"
        return str(error)

    def _refusal(self, cause: str) -> InvalidArguments:
        return InvalidArguments(f"cannot enqueue {self._task}: {cause}")


def _describe(value: object) -> str:
    unwritable = isinstance(value, float) and encode(value) == b"null"
    return f"{value}, which JSON cannot hold" if unwritable else type(value).__name__
