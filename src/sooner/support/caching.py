"""A cached property that takes no lock.

On Python 3.11, `functools.cached_property` holds one lock for all instances of a class while it
computes a value. A body that waits for a connection or an import then blocks every other
instance, which can deadlock. Later Pythons take no lock, so this module can go with 3.11.
"""

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING or sys.version_info >= (3, 12):
    from functools import cached_property
else:

    class cached_property:
        def __init__(self, compute):
            self._compute = compute
            self.__doc__ = compute.__doc__

        def __set_name__(self, owner, name):
            self._name = name

        def __get__(self, instance, owner=None):
            if instance is None:
                return self
            return vars(instance).setdefault(self._name, self._compute(instance))


__all__ = ["cached_property"]
