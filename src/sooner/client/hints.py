"""Giving jobs the hints that workers have learned for tasks with `size="auto"`."""

import math
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import astuple

from sooner.codec.values import encode_arguments, is_model, parts_of, unset_fields
from sooner.core.records import NewJob
from sooner.errors import StoreError
from sooner.scheduling.auto import arguments
from sooner.scheduling.auto.arguments import (
    MAX_CATEGORY,
    MAX_ITEMS,
    MAX_KEYS,
    NOTHING,
    Path,
    Reading,
)
from sooner.scheduling.auto.recipe import Recipe, size_of
from sooner.store import Store

REFRESH_SECONDS = 2.0

_JSON = frozenset({str, int, float, bool, type(None), list, dict})


class Hints:
    """A producer's copy of the recipes."""

    def __init__(self) -> None:
        self._recipes: Mapping[str, Recipe] = {}
        self._fresh_until = -math.inf
        self.wanted = False  # whether this process has enqueued a job that may need them

    def give(self, job: NewJob, sent: Mapping[str, Any] | None) -> None:
        """Hint a job, with no I/O. `sent` is its arguments by name, if they are at hand."""
        self.wanted = True
        if recipe := self._recipes.get(job.kind.task):
            if sent is None:
                sent = arguments.parse(job.payload) if recipe.terms else {}
            job.kind = recipe.hinted(job.kind, partial(read, sent, len(job.payload)))
            job.size = size_of(job.kind)

    def refresh(self, store: Store, jobs: Iterable[NewJob] = ()) -> None:
        """Read the recipes if it is time to, and hint again those of `jobs` that they outdate."""
        if (now := time.monotonic()) < self._fresh_until:
            return
        self._fresh_until = now + REFRESH_SECONDS
        with suppress(StoreError):  # a job is better stored with no hints than not at all
            loaded, old = store.recipes.load(), self._recipes
            # An old one that is the same has the kinds that it made at hand.
            self._recipes = {t: old[t] if old.get(t) == new else new for t, new in loaded.items()}
        for job in jobs:
            recipe = self._recipes.get(job.kind.task)
            if recipe and recipe.outdates(job.kind):
                self.give(job, None)


def read(sent: Mapping[str, Any], size: int, path: Path) -> Reading:
    """Read what the learner will at `path` of the payload, without going through the payload."""
    if not path:
        return Reading(0, size, True)
    value: Any = sent.get(path[0])  # type: ignore[arg-type]
    for key in path[1:]:
        holder = value if type(value) in _JSON else _outermost_as_json(value)
        if type(holder) is dict and type(key) is str and len(holder) <= MAX_KEYS:
            value = holder.get(key)
        elif type(holder) is list and type(key) is int and key < len(holder) <= MAX_ITEMS:
            value = holder[key]
        else:
            return NOTHING
    if type(value) in _JSON:
        return arguments.read(value)
    if isinstance(value, bytes | bytearray) and len(value) > MAX_CATEGORY:
        return Reading(0, -(-len(value) // 3) * 4, True)  # as base64
    if isinstance(value, tuple | set | frozenset):
        return Reading(0, len(value), True)
    return arguments.read(_outermost_as_json(value))


def _outermost_as_json(value: Any) -> Any:
    """A record becomes a dict of its fields, which stay as they are."""
    kind = type(value)
    if isinstance(value, tuple):
        return list(value)
    if isinstance(value, msgspec.Struct):
        config = value.__struct_config__
        if not (config.array_like or config.omit_defaults or config.tag):
            return dict(zip(value.__struct_encode_fields__, astuple(value), strict=True))
    elif is_model(kind):
        if not kind.__pydantic_root_model__:
            unset = unset_fields(value)
            aliases = {name: field.serialization_alias for name, field in kind.model_fields.items()}
            return {aliases.get(name) or name: part for name, part in value if name not in unset}
    elif hasattr(kind, "__dataclass_fields__"):
        return parts_of(value)
    try:
        return msgspec.json.decode(encode_arguments(value))
    except (TypeError, ValueError, msgspec.MsgspecError):  # it is stored with type tags
        return None
