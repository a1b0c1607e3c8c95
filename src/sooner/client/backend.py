"""What an app shares with its tasks and job handles: its store, and how to read what is in it."""

import os
from typing import TYPE_CHECKING, Any

from msgspec import Raw

from sooner.client.hints import Hints
from sooner.client.hooks import Hooks
from sooner.codec.codecs import Codec, decode_untyped
from sooner.errors import StoreError
from sooner.store import Store, open_database
from sooner.store.engines.database import Database

if TYPE_CHECKING:
    from sooner.client.watcher import Watcher


class Backend:
    """Nothing is opened until first use."""

    def __init__(self, database: Database | None, max_payload: int) -> None:
        self.database = database
        self.max_payload = max_payload
        self.codecs: dict[str, Codec] = {}  # by task
        self.hooks = Hooks()
        self.patience: float | None = None  # a test's store has no worker, so no wait is endless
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
