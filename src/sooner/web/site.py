"""Every route, and who may use it."""

import asyncio
import os
from collections.abc import Callable
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Match, Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from sooner.client.app import App
from sooner.errors import InvalidInput, SoonerError, StoreError
from sooner.support.caching import cached_property
from sooner.web import metrics
from sooner.web.api import openapi
from sooner.web.api.broker import Broker
from sooner.web.api.openapi import Endpoint
from sooner.web.api.operations import Api
from sooner.web.auth import Guard, root
from sooner.web.cache import StoreCache
from sooner.web.dashboard.routes import Dashboard
from sooner.web.wire import Problem, answer, refusal

HEALTH_SECONDS = 5.0


class _Route(Route):
    """A route to a bare ASGI function, without the exception handlers that Starlette would add."""

    def __init__(self, method: str, path: str, app: ASGIApp) -> None:
        super().__init__(path, app, methods=[method])
        self.app = app
        self._under_id = method == "GET" and "{id:path}/" in path

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        # Starlette matches the decoded path, but `/v1/jobs/a%2Fsteps` names the job `a/steps`.
        path = (scope.get("raw_path") or b"") if self._under_id else b""
        if path and b"%2f" in path.partition(b"?")[0].rpartition(b"/")[2].lower():
            return Match.NONE, {}
        return super().matches(scope)


class Site:
    """An app's dashboard, HTTP API and metrics: an ASGI app to serve, or to mount at any path.

    The token is `token`, else $SOONER_TOKEN. Unless `prune` is false, finished jobs are pruned
    by the app's retention while consumers are pulling, as a worker would do.
    """

    def __init__(self, app: App, *, token: str | None = None, prune: bool = True) -> None:
        if (token := token or os.environ.get("SOONER_TOKEN")) is None:
            raise InvalidInput("the site needs a token: pass token=, or set $SOONER_TOKEN")
        self._app = app
        self._cache = StoreCache(app)
        self._broker = Broker(app, app.retention if prune else None)
        self._api = Api(app, self._broker, self._cache)
        self._metrics = metrics.Metrics()
        guard = Guard(token)
        self._dashboard = Dashboard(app, guard, self._cache)
        routes = [
            self._route(
                operation.method,
                operation.path.replace("{id}", "{id:path}"),
                operation.handler.__name__,
                openapi.endpoint(operation),
                guard.admit_client,
            )
            for operation in self._api.operations
        ]
        routes += [
            self._route("GET", "/health", "health", self._health, lambda _: None),
            self._route("GET", "/metrics", "metrics", self._scrape, guard.admit_reader),
            self._route("GET", "/openapi.json", "openapi", self._describe, guard.admit_reader),
            *self._dashboard.routes,
        ]
        self._router = Router(routes, redirect_slashes=False, default=self._nowhere)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._router(scope, receive, send)

    def close(self) -> None:
        """End long polls and streams, and save what was learned. Calling this is optional."""
        self._api.waits.close()
        self._broker.close()

    def _route(
        self, method: str, path: str, name: str, call: Endpoint, admit: Callable[[Request], None]
    ) -> Route:
        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            request = Request(scope, receive)
            try:
                admit(request)
                response = await call(request)
            except SoonerError as error:
                response = refusal(error)
            except ClientDisconnect:
                response = Response(status_code=400)
            self._metrics.requests[name, response.status_code] += 1
            await response(scope, receive, send)

        return _Route(method, path, guarded)

    async def _health(self, request: Request) -> Response:
        """Anyone may ask, so this says nothing of the store but whether it answers."""
        try:
            await asyncio.wait_for(self._cache.ping(), HEALTH_SECONDS)
        except (StoreError, TimeoutError):
            return answer({"status": "the store is unavailable"}, 503)
        return answer({"status": "ok"})

    async def _scrape(self, request: Request) -> Response:
        cache = self._cache
        status, report = await asyncio.gather(cache.status(), cache.report(metrics.WINDOW))
        totals = await cache.counters()
        text = self._metrics.text(status, report, totals)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    async def _describe(self, request: Request) -> Response:
        return answer({**self._document, "servers": [{"url": root(request) or "/"}]})

    @cached_property
    def _document(self) -> dict[str, Any]:
        return openapi.document(self._api.operations)

    async def _nowhere(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            return await send({"type": "websocket.close"})
        request = Request(scope)
        if "text/html" in request.headers.get("accept", ""):
            return await self._dashboard.not_found(request)(scope, receive, send)
        problem = Problem(
            "NotFound", "there is no such path: the API's are listed in /openapi.json"
        )
        return await answer(problem, 404)(scope, receive, send)
