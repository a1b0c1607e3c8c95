"""Reads requests' bodies within the limits, and writes answers and errors as JSON."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.responses import Response

from sooner.codec.secrets import masked
from sooner.codec.values import MAX_DEPTH
from sooner.errors import (
    IdConflict,
    InvalidInput,
    JobError,
    JobNotFound,
    QueueFull,
    SoonerError,
    StoreError,
)
from sooner.support.text import printable

MAX_BODY = 16 << 20


class Problem(Struct):
    error: Annotated[str, Meta(description="The kind of error, like `IdConflict`.")]
    message: str


class Malformed(InvalidInput):
    """The body is not JSON."""


class TooLarge(InvalidInput):
    """A body or a value is past its limit of size."""


class Unauthorized(SoonerError):
    """The request lacks the server's token."""


class Forbidden(SoonerError):
    """The form did not come from one of the dashboard's own pages."""


class NeedsFullToken(Forbidden):
    def __str__(self) -> str:
        return "the view token changes nothing and reads no job's data: this needs $SOONER_TOKEN"


class StaleToken(SoonerError):
    """The token's attempt has ended, or its lease ran out and the job was taken back."""


class TooManyPools(SoonerError):
    """Consumers are waiting on too many different sets of tasks and queues."""


_STATUSES: Mapping[type, int] = {
    Malformed: 400,
    Unauthorized: 401,
    Forbidden: 403,
    JobNotFound: 404,
    IdConflict: 409,
    JobError: 409,
    StaleToken: 409,
    TooLarge: 413,
    InvalidInput: 422,
    QueueFull: 429,
    TooManyPools: 429,
    StoreError: 503,
    SoonerError: 400,
}


def status_of(error: SoonerError) -> int:
    return next(_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES)


def answer(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(
        masked(msgspec.json.encode(value).decode()), status, headers, "application/json"
    )


def refusal(error: SoonerError) -> Response:
    status = status_of(error)
    retry = {"Retry-After": "1"} if status in (429, 503) else None
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else retry
    return answer(Problem(type(error).__name__, printable(str(error)[:2000])), status, headers)


async def read_body(request: Request, most: int = MAX_BODY) -> bytes:
    """Read a body of at most `most` bytes. A longer one is refused without reading it all."""
    size, chunks = 0, []
    if int(request.headers.get("content-length", 0)) <= most:
        async for chunk in request.stream():
            chunks.append(chunk)
            if (size := size + len(chunk)) > most:
                break
        else:
            return b"".join(chunks)
    raise TooLarge(f"the body is over the limit of {most:,} bytes: send less at a time")


def decode(data: bytes | msgspec.Raw, decoder: msgspec.json.Decoder[Any], what: str) -> Any:
    try:
        return decoder.decode(data)
    except msgspec.ValidationError as error:
        raise InvalidInput(f"cannot accept {what}: {error}") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise Malformed(f"cannot read {what}: {error}") from None
    except RecursionError:
        raise _too_deep(what) from None


_any = msgspec.json.Decoder()


def checked_text(value: msgspec.Raw, what: str, most: int) -> str:
    """Return a user's JSON as it was written, if its size and depth are within the limits."""
    if len(value) > most:
        raise TooLarge(
            f"cannot accept {what}: {len(value):,} bytes is over the limit of {most:,};"
            " pass a reference, or raise App(max_payload=...)"
        )
    level = [decode(value, _any, what)]
    text = str(value, "utf-8")
    # A value can be too deep only if it has over MAX_DEPTH brackets, so most need no walk.
    if text[0] != '"' and text.count("[") + text.count("{") > MAX_DEPTH:
        for _ in range(MAX_DEPTH + 1):
            inner = (item.values() if isinstance(item, dict) else item for item in level)
            level = [part for parts in inner for part in parts if isinstance(part, dict | list)]
        if level:
            raise _too_deep(what)
    return text


def _too_deep(what: str) -> InvalidInput:
    return InvalidInput(f"cannot accept {what}: it is nested more than {MAX_DEPTH} deep")
