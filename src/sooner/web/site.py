"""The ASGI app, which lists every route and says who may use it."""

import asyncio
import os
from collections import Counter
from functools import partial

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Match, Route, Router
from starlette.types import Receive, Scope, Send

from sooner.client.app import App
from sooner.errors import InvalidInput, SoonerError, StoreError
from sooner.web import metrics
from sooner.web.api.broker import Broker
from sooner.web.api.openapi import Endpoint, document, endpoint
from sooner.web.api.operations import Api
from sooner.web.auth import Guard, root
from sooner.web.cache import StoreCache
from sooner.web.dashboard.routes import Dashboard
from sooner.web.wire import Problem, answer, refusal

HEALTH_SECONDS = 5.0


class _Route(Route):
    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        # Starlette matches the decoded path, but `/v1/jobs/a%2Fsteps` asks for the job `a/steps`,
        # and not for the steps of the job `a`.
        if "{id:path}/" in self.path and scope.get("method") != "POST":
            path = (scope.get("raw_path") or b"").partition(b"?")[0]
            if b"%2f" in path.rpartition(b"/")[2].lower():
                return Match.NONE, {}
        return super().matches(scope)


class Site:
    """An app's dashboard, HTTP API and metrics: an ASGI app to serve, or to mount at any path.

    The token is `token`, else $SOONER_TOKEN. A second one that can only look is `view_token`,
    else $SOONER_VIEW_TOKEN. Unless `prune` is false, finished jobs are pruned by the app's
    retention while consumers are pulling, as a worker would do.
    """

    def __init__(
        self,
        app: App,
        *,
        token: str | None = None,
        view_token: str | None = None,
        prune: bool = True,
    ) -> None:
        if (token := token or os.environ.get("SOONER_TOKEN")) is None:
            raise InvalidInput("the site needs a token: pass token=, or set $SOONER_TOKEN")
        self._cache = StoreCache(app)
        self._broker = Broker(app, app.retention if prune else None)
        self._api = Api(app, self._broker, self._cache)
        self._requests: Counter[tuple[str, int]] = Counter()  # Keyed by operation and status code.
        guard = self._guard = Guard(
            token, view_token or os.environ.get("SOONER_VIEW_TOKEN", "").strip()
        )
        admit_client = partial(guard.admit_viewer, cookie=False)
        self._dashboard = Dashboard(app, guard, self._cache)
        routes = [
            self._route(method, path, handler.__name__, endpoint(handler, admit_client))
            for method, path, handler, _ in self._api.operations
        ]
        routes += [
            self._route("GET", "/health", "health", self._health),
            self._route("GET", "/metrics", "metrics", self._scrape),
            self._route("GET", "/openapi.json", "openapi", self._describe),
            *self._dashboard.routes,
        ]
        self._router = Router(routes, redirect_slashes=False, default=self._not_found)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._router(scope, receive, send)

    def close(self) -> None:
        """End long polls and streams, and save the learned run times. Calling this is optional."""
        self._broker.close()

    def _route(self, method: str, path: str, name: str, call: Endpoint) -> Route:
        async def guarded(request: Request) -> Response:
            try:
                response = await call(request)
            except SoonerError as error:
                response = refusal(error)
            except ClientDisconnect:
                response = Response(status_code=400)
            self._requests[name, response.status_code] += 1
            return response

        return _Route(path.replace("{id}", "{id:path}"), guarded, methods=[method])

    async def _health(self, request: Request) -> Response:
        """Say only whether the store answers, because this route needs no token."""
        try:
            await asyncio.wait_for(self._cache.ping(), HEALTH_SECONDS)
        except (StoreError, TimeoutError):
            return answer({"status": "the store is unavailable"}, 503)
        return answer({"status": "ok"})

    async def _scrape(self, request: Request) -> Response:
        self._guard.is_viewer(request)  # Either token may read this: it has only names and numbers.
        cache = self._cache
        status, report = await asyncio.gather(cache.status(), cache.report(metrics.WINDOW))
        text = metrics.text(status, report, await cache.counters(), self._requests)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    async def _describe(self, request: Request) -> Response:
        self._guard.is_viewer(request)
        return answer(await asyncio.to_thread(document, self._api.operations, root(request) or "/"))

    async def _not_found(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            return await send({"type": "websocket.close"})
        request = Request(scope)
        if "text/html" in request.headers.get("accept", ""):
            return await self._dashboard.not_found(request)(scope, receive, send)
        message = "there is no such path: the API's are listed in /openapi.json"
        return await answer(Problem("NotFound", message), 404)(scope, receive, send)
