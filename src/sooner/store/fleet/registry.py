"""What workers say of their tasks, for producers that cannot import them."""

from collections.abc import Collection, Mapping
from typing import Any

import msgspec
from msgspec import Struct

from sooner.store.engines.database import StorePart

_SAVE = """
    INSERT INTO sooner.task SELECT * FROM {rows name TEXT, spec TEXT} AS new WHERE TRUE
    ON CONFLICT (name) DO UPDATE SET spec = excluded.spec WHERE task.spec <> excluded.spec
"""
_LOAD = "SELECT name, spec FROM sooner.task WHERE name {in :names TEXT}"


class TaskSpec(Struct, frozen=True):
    """What a producer needs to know of a task. It is stored as one flat JSON object."""

    options: Mapping[str, Any]  # the defaults that the task gives its jobs
    parameters: tuple[tuple[str, int, bool], ...]  # name, `Parameter.kind`, whether it is optional
    computed: tuple[str, ...]  # the options that the task works out from a job's arguments
    secrets: tuple[str, ...] = ()  # the parameters and fields that are meant to hold secrets


class Registry(StorePart):
    """Each task has one entry, which the worker that started last has written."""

    def save(self, specs: Mapping[str, TaskSpec]) -> None:
        self._db.query(_SAVE, rows=[(name, _encode(specs[name])) for name in sorted(specs)])

    def load(self, names: Collection[str]) -> dict[str, TaskSpec]:
        return {name: _decode(spec) for name, spec in self._db.query(_LOAD, names=list(names))}


def _encode(spec: TaskSpec) -> str:
    fields = {**spec.options, "parameters": spec.parameters, "computed": spec.computed}
    return msgspec.json.encode(fields | {"secrets": spec.secrets}).decode()


def _decode(text: str) -> TaskSpec:
    options = msgspec.json.decode(text)
    parameters, computed = options.pop("parameters"), options.pop("computed")
    secrets = options.pop("secrets", ())
    # Version 0.2 stored 0 for a task with no priority, whose job takes that of its flow.
    options["priority"] = options.get("priority") or None
    return TaskSpec(options, tuple(map(tuple, parameters)), tuple(computed), tuple(secrets))
