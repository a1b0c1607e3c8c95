"""What workers say of their tasks, for producers that cannot import them."""

from collections.abc import Collection, Mapping

import msgspec
from msgspec import Struct

from sooner.store.engines.database import Database

_SAVE = """
    INSERT INTO sooner.task SELECT * FROM {rows name TEXT, spec TEXT} AS new WHERE TRUE
    ON CONFLICT (name) DO UPDATE SET spec = excluded.spec WHERE task.spec <> excluded.spec
"""
_LOAD = "SELECT name, spec FROM sooner.task WHERE name {in :names TEXT}"


class TaskSpec(Struct, frozen=True):
    queue: str
    priority: int
    debounce: float | None
    max_debounce: float | None
    parameters: tuple[tuple[str, int, bool], ...]  # name, `Parameter.kind`, whether it is optional
    computed: tuple[str, ...]  # the options that it works out from a job's arguments


class Registry:
    """The worker that started last has the last word."""

    def __init__(self, db: Database) -> None:
        self._db = db

    def save(self, specs: Mapping[str, TaskSpec]) -> None:
        rows = [(name, msgspec.json.encode(specs[name]).decode()) for name in sorted(specs)]
        with self._db.session() as session:
            session.query(_SAVE, rows=rows)

    def load(self, names: Collection[str]) -> dict[str, TaskSpec]:
        with self._db.session() as session:
            rows = session.query(_LOAD, names=list(names))
        return {name: msgspec.json.decode(spec, type=TaskSpec) for name, spec in rows}
