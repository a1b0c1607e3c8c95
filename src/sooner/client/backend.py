"""What an app shares with its tasks and job handles: its store, and how to read what is in it."""

import math
import os
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from msgspec import Raw

from sooner.client.hooks import Hooks
from sooner.codec.calls import Codec
from sooner.codec.codecs import decode_untyped
from sooner.core.records import NewJob
from sooner.errors import StoreError
from sooner.scheduling.auto import arguments
from sooner.scheduling.auto.recipe import Recipe, size_of
from sooner.store import Store, open_database
from sooner.store.engines.database import Database

if TYPE_CHECKING:
    from sooner.client.watcher import Watcher

HINT_SECONDS = 2.0  # how long a producer trusts its copy of what workers have learned


class Backend:
    """Opens the store at its first use, and likewise starts the thread that waits for results."""

    def __init__(self, database: Database | None, max_payload: int) -> None:
        self.database = database
        self.max_payload = max_payload
        self.codecs: dict[str, Codec] = {}  # by task
        self.hooks = Hooks()
        # Default timeout of `result()` and `stream()`. Tests set one, as no worker runs there.
        self.patience: float | None = None
        self.hints = Hints()
        self._store: Store | None = None
        self._watcher: Watcher | None = None

    def use(self, database: Database | None) -> None:
        self.close()
        self.database, self._store, self._watcher = database, None, None
        self.hints = Hints()

    @property
    def store(self) -> Store:
        if self._store is None:
            if self.database is None:
                raise StoreError(
                    "this app is inside site-packages, which is no place for its data:"
                    " pass a URL to App(), or set $SOONER_URL"
                )
            self._store = open_database(self.database)
        return self._store

    @property
    def watcher(self) -> "Watcher":
        from sooner.client.watcher import Watcher

        if self._watcher is None or self._watcher.pid != os.getpid():
            self._watcher = Watcher(self.store)
        return self._watcher

    def decode_result(self, task: str, result: bytes | Raw) -> Any:
        codec = self.codecs.get(task)
        return codec.result.decode(result, strict=False) if codec else decode_untyped(result)

    def close(self) -> None:
        if self.database is not None:
            self.database.close()


class Hints:
    """A cache of recipes: rules, learned by workers, that predict run time from arguments."""

    def __init__(self) -> None:
        self._recipes: Mapping[str, Recipe] = {}
        self._fresh_until = -math.inf
        self.wanted = False  # whether this process has enqueued a job that may need a recipe

    def give(self, job: NewJob) -> None:
        """Label and size a job from its arguments, by a learned rule that predicts run time."""
        self.wanted = True
        if recipe := self._recipes.get(job.kind.task):
            payload = job.payload if recipe.terms else "{}"  # parse only what will be read
            job.kind = recipe.hinted(job.kind, arguments.reader(payload))
            job.size = size_of(job.kind)

    def refresh(self, store: Store, jobs: Iterable[NewJob] = ()) -> None:
        """Reload the recipes if our copy is stale, and apply any changed ones to `jobs`.

        A recipe is a learned rule that turns a job's arguments into hints of its run time.
        """
        if (now := time.monotonic()) < self._fresh_until:
            return
        self._fresh_until = now + HINT_SECONDS
        with suppress(StoreError):  # a job is better stored with no hints than not at all
            loaded, old = store.recipes.load(), self._recipes
            # Keep the old object for an unchanged recipe, because it has cached its results.
            self._recipes = {t: old[t] if old.get(t) == new else new for t, new in loaded.items()}
        for job in jobs:
            recipe = self._recipes.get(job.kind.task)
            if recipe and recipe.outdates(job.kind):
                self.give(job)
