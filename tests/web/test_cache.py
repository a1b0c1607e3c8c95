"""The readings of the store that viewers share."""

import asyncio

from sooner.web.cache import MAX_AGE, StoreCache


def test_a_thread_can_ask_for_an_age_while_the_loop_adds_a_reading(app):
    cache = StoreCache(app)

    class Interrupted:
        """An entry that, when it is looked at, lets another request in, as a thread switch does."""

        @property
        def value(self):
            asyncio.run(cache.ping())

    cache._entries["status"] = Interrupted()
    assert cache.age_of(object()) == MAX_AGE
