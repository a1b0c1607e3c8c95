"""A cached property that takes no lock.

On Python 3.11, `functools.cached_property` holds one lock for all instances of a class while it
computes a value. A body that waits for a connection or an import then blocks every other
instance, which can deadlock. Later Pythons take no lock, so this module can go with 3.11.
"""

from collections.abc import Callable
from typing import Any, Generic, TypeVar, cast

T = TypeVar("T")


class cached_property(Generic[T]):
    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute

    def __get__(self, instance: object, owner: object = None) -> T:
        if instance is None:
            return cast(T, self)
        return cast(T, vars(instance).setdefault(self._compute.__name__, self._compute(instance)))
