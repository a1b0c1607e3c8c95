"""A job's metadata: a small JSON object that travels beside its arguments."""

import math
from collections.abc import Mapping
from typing import Any

import msgspec

from sooner.errors import InvalidInput

MAX_BYTES = 16 << 10  # twice the size that W3C's `baggage` header may have
MAX_DEPTH = 16


def encode(meta: object, option: str = "meta") -> str | None:
    """Return metadata as JSON, or None if it is empty. Only JSON's own values are accepted."""
    if not isinstance(meta, Mapping):
        raise InvalidInput(f"{option} must be a dict, got {type(meta).__name__}")
    if not meta:
        return None
    try:
        data = msgspec.json.encode(meta := dict(meta))
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise InvalidInput(f"{option} must hold only JSON values: {error}") from None
    if len(data) > MAX_BYTES:
        raise InvalidInput(f"{option} takes {len(data):,} bytes, and the limit is {MAX_BYTES:,}")
    _check(meta, option, MAX_DEPTH)
    return data.decode()


def decode(text: str | None) -> dict[str, Any]:
    return msgspec.json.decode(text) if text else {}


def _check(value: object, path: str, depth: int) -> None:
    if depth < 0:
        raise InvalidInput(f"meta is nested more than {MAX_DEPTH} deep: pass it as an argument")
    if isinstance(value, dict):
        for key, item in value.items():
            if not isinstance(key, str):
                raise InvalidInput(f"the keys of {path} must be str, got {key!r}")
            _check(item, f"{path}[{key!r}]", depth - 1)
    elif isinstance(value, list | tuple):
        for at, item in enumerate(value):
            _check(item, f"{path}[{at}]", depth - 1)
    elif not isinstance(value, str | int | None) and not (
        isinstance(value, float) and math.isfinite(value)
    ):
        raise InvalidInput(f"{path} is no JSON value, but {value!r}: convert it, say with str()")
