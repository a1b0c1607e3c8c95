"""A cached property is computed once, and never waits for another instance's."""

import threading
from concurrent.futures import ThreadPoolExecutor

from sooner.support.caching import cached_property


class Lazy:
    def __init__(self, compute):
        self._compute = compute

    @cached_property
    def value(self):
        return self._compute()


def test_a_value_is_computed_once():
    lazy = Lazy(object)
    assert lazy.value is lazy.value


def test_two_instances_compute_their_values_at_once():
    both = threading.Barrier(2, timeout=10)
    with ThreadPoolExecutor(2) as threads:
        assert set(threads.map(lambda _: Lazy(both.wait).value, range(2))) == {0, 1}
