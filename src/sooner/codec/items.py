"""The calls of a batched task. Its function takes and returns lists, but a job holds one item."""

from collections import abc
from collections.abc import Callable
from inspect import Parameter
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from sooner.codec.annotations import signature_of
from sooner.codec.calls import Codec
from sooner.codec.codecs import ValueCodec
from sooner.errors import InvalidInput
from sooner.support.caching import cached_property

_LISTS = (list, abc.Sequence, abc.Collection, abc.Iterable)


class ItemCodec(Codec):
    def __init__(self, function: Callable[..., Any], task: str) -> None:
        super().__init__(function, task)
        taken = [each.annotation for each in self._parameters.values()]
        if not (len(taken) == 1 and self._positional == self._required != []):
            raise InvalidInput(
                f"{task} is batched, so it must take one parameter, a list of items: for a job with"
                " several values, make the item a dataclass or a tuple"
            )
        given = self._scope.resolve(taken[0], importing=False)
        returned = self._scope.resolve(self.signature.return_annotation, importing=False)
        if _item(given) is None or not (returned is type(None) or _item(returned)):
            raise InvalidInput(
                f"{task} is batched, so it must take a list, and return a list or None: annotate it"
                " as in `def f(items: list[str]) -> list[int]`"
            )

    def _type(self, parameter: Parameter) -> Any:
        return _item(super()._type(parameter)) or Any

    @cached_property
    def result(self) -> ValueCodec:
        returned = self._scope.resolve(signature_of(self._function).return_annotation)
        item = _item(returned) or returned
        members = get_args(item) if get_origin(item) in (Union, UnionType) else (item,)
        values = [t for t in members if not (isinstance(t, type) and issubclass(t, BaseException))]
        return ValueCodec(Union[tuple(values or [None])])  # noqa: UP007


def _item(annotation: Any) -> Any:
    """Return the type of a list's items, or None if the annotation is not of a list."""
    origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if origin is Annotated:
        return _item(arguments[0])
    if origin in (*_LISTS, Any, object):
        return (arguments[0] or type(None)) if arguments else Any
    return None
