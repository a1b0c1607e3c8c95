"""Reads each operation's signature, both to call it for a request and to describe it."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from importlib.metadata import version
from typing import Any, get_type_hints

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from sooner.codec.values import MAX_DEPTH
from sooner.errors import InvalidInput
from sooner.support.threads import in_thread
from sooner.web.api.events import EventStream
from sooner.web.api.operations import Operation
from sooner.web.viewers import redacted
from sooner.web.wire import MAX_BODY, NeedsFullToken, Problem, answer, decode, read_body

Endpoint = Callable[[Request], Awaitable[Response]]

_REFUSALS = {
    400: "The body is not JSON.",
    401: "The server's token is missing or wrong.",
    403: "The view token may not do this.",
    404: "There is no such job.",
    409: "The attempt's token is stale, or the id belongs to another job.",
    413: "The body, the arguments or the result is too large.",
    422: "A value is of the wrong type, out of range or nested too deeply.",
    429: "The queue is full, or the server has too many different pulls waiting.",
    503: "The store is unavailable. The call may have taken effect.",
}
_STREAMED: dict[str, Any] = {
    "200": {"description": "Server-sent events.", "content": {EventStream.media_type: {}}},
    "204": {"description": "The job has ended, and has no more events."},
}
_hints = partial(get_type_hints, include_extras=True)


def endpoint(handler: Callable[..., Any], admit: Callable[[Request], bool]) -> Endpoint:
    """Serve an operation. `admit` refuses a request, or says whether it is a viewer's."""
    hints = _hints(handler)
    in_query, awaits = _in_query(hints), inspect.iscoroutinefunction(handler)
    decoder = msgspec.json.Decoder(hints["body"]) if "body" in hints else None

    async def call(request: Request) -> Response:
        if (viewer := admit(request)) and hints["return"] is EventStream:
            raise NeedsFullToken
        arguments = dict(request.path_params)
        if decoder:
            arguments["body"] = decode(await read_body(request), decoder, "the body")
        if "request" in hints:
            arguments["request"] = request
        for name, text in request.query_params.multi_items() if in_query else ():
            # Ignoring a misspelt or repeated filter would return more jobs than were asked for.
            if name not in in_query or name in arguments:
                takes = f"the query takes {', '.join(in_query)}, each at most once"
                raise InvalidInput(f"cannot accept {name!r}: {takes}")
            try:
                arguments[name] = msgspec.convert(text, hints[name], strict=False)
            except msgspec.ValidationError as error:
                raise InvalidInput(f"cannot accept `{name}`: {error}") from None
        result = await (handler(**arguments) if awaits else in_thread(lambda: handler(**arguments)))
        if viewer:
            result = await asyncio.to_thread(redacted, result)
        return result if isinstance(result, EventStream) else answer(result)

    return call


def document(operations: Sequence[Operation], base_url: str) -> dict[str, Any]:
    hints = [hint for each in operations for hint in _hints(each.handler).values()]
    types = [hint for hint in (*hints, Problem) if hint not in (Request, EventStream)]
    schemas, components = msgspec.json.schema_components(
        types, ref_template="#/components/schemas/{name}"
    )
    schema_of = dict(zip(types, schemas, strict=True))
    paths: dict[str, Any] = {}
    for operation in operations:
        methods = paths.setdefault(operation.path, {})
        methods[operation.method.lower()] = _describe(operation, schema_of)
    about = (
        "Submit and run jobs from any language. Times are seconds, and moments are seconds since"
        f" the epoch. A body may hold {MAX_BODY >> 20} MiB, and a value may nest {MAX_DEPTH} deep."
    )
    return {
        "openapi": "3.1.0",
        "info": {"title": "Sooner", "version": version("sooner"), "description": about},
        "servers": [{"url": base_url}],
        "security": [{"token": []}],
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _describe(operation: Operation, schema_of: dict[Any, Any]) -> dict[str, Any]:
    def json(type_: Any) -> dict[str, Any]:
        return {"content": {"application/json": {"schema": schema_of[type_]}}}

    hints = _hints(operation.handler)
    refusals = {401, 403, 503, *operation.refusals}
    described: dict[str, Any] = {
        "operationId": operation.handler.__name__,
        "description": inspect.getdoc(operation.handler),
        "parameters": [
            {"name": name, "in": place, "required": place == "path", "schema": schema_of[type_]}
            for name, place in ({"id": "path"} | dict.fromkeys(_in_query(hints), "query")).items()
            if (type_ := hints.get(name))
        ],
    }
    if _in_query(hints):
        refusals.add(422)
    if "body" in hints:
        refusals |= {400, 413, 422}
        described["requestBody"] = {"required": True, **json(hints["body"])}
    if hints["return"] is EventStream:
        resumed = {"name": "Last-Event-ID", "in": "header", "schema": schema_of[hints["after"]]}
        described["parameters"].append(resumed)
        answers = _STREAMED
    else:
        answers = {"200": {"description": "Done.", **json(hints["return"])}}
    described["responses"] = answers | {
        str(code): {"description": _REFUSALS[code], **json(Problem)} for code in sorted(refusals)
    }
    return described


def _in_query(hints: dict[str, Any]) -> list[str]:
    return [name for name in hints if name not in ("body", "id", "request", "return")]
