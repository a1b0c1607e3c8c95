"""Named limits, for tasks that are declared before any backend exists."""

from typing import NamedTuple

from sooner.client.limits import Limit
from sooner.integrations.django.backend import backend_named
from sooner.store import Store


class _LazyBackend(NamedTuple):
    alias: str | None

    @property
    def store(self) -> Store:
        return backend_named(self.alias).app.store


def limit(
    name: str,
    *,
    concurrency: int | None = None,
    rate: float | str | None = None,
    burst: float | None = None,
    per_tenant: bool = False,
    backend: str | None = None,
) -> Limit:
    """Make a limit for `task_options(limits=[...])`. Its holds go to the store of `backend`."""
    return Limit.checked(_LazyBackend(backend), name, concurrency, rate, burst, per_tenant)
