"""The dashboard's routes: signing in, showing pages and taking their forms."""

import asyncio
import base64
import hashlib
import re
import sys
from collections.abc import Mapping
from functools import partial
from urllib.parse import quote_plus, urlencode

import msgspec
from markupsafe import Markup
from starlette.datastructures import QueryParams
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.routing import Route

from sooner.client.app import App
from sooner.client.job import plain
from sooner.codec.codecs import unwrap
from sooner.codec.secrets import masked
from sooner.errors import SoonerError, StoreUnavailable
from sooner.pages import prose, render
from sooner.store.queries import flows
from sooner.support.text import worker_command
from sooner.web.api.openapi import Endpoint
from sooner.web.auth import Guard, root
from sooner.web.cache import StoreCache
from sooner.web.dashboard import actions, charts, formatting, views
from sooner.web.viewers import redacted_fields
from sooner.web.wire import Unauthorized, read_body, status_of

MAX_FORM = 1 << 20  # bytes
MAX_SIGN_IN = 1 << 15  # this is smaller, as anyone may send it, and parsing holds up the loop
PAGE_SECONDS = 10.0  # after this long, a page says that the store is not answering
REMEMBERED = 256  # the outcomes of this many forms are kept, in case one is sent twice

# Every page has these inline, so that the sign-in page needs no route that is open to all.
_STYLE = Markup(render("pages/style.css") + render("web/dashboard/templates/dashboard.css"))
_SCRIPT = Markup(render("web/dashboard/templates/dashboard.js"))


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


_HEADERS = {
    "Content-Security-Policy": (
        f"default-src 'none'; style-src {_hash(_STYLE)}; script-src {_hash(_SCRIPT)};"
        " img-src data:; connect-src 'self'; form-action 'self'; base-uri 'none';"
        " frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


class Dashboard:
    def __init__(self, app: App, guard: Guard, cache: StoreCache) -> None:
        self._app = app
        self._guard = guard
        self._cache = cache
        self._actions: dict[str, asyncio.Task[str | None]] = {}
        forms = {"sign-in": self._sign_in, "sign-out": self._sign_out, "act": self._act}
        self.routes = [
            *(self._route("GET", path, partial(self._show, path)) for path in views.BY_PATH),
            self._route("GET", "value", self._value),
            *(self._route("POST", path, call) for path, call in forms.items()),
        ]

    def not_found(self, request: Request) -> Response:
        context = {"message": "there is no page at this address.", "code": 404}
        response = self._page(request, "problem", context, 404)
        response.headers.update(_HEADERS)
        return response

    def _route(self, method: str, path: str, call: Endpoint) -> Route:
        async def explained(request: Request) -> Response:
            try:
                response = await call(request)
            except Unauthorized:
                back = _here(request, path) if method == "GET" else ""
                response = self._ask_token(request, back, wrong="token" in request.query_params)
            except SoonerError as error:
                context = {"message": str(error), "code": status_of(error), "acted": path == "act"}
                context["here"] = getattr(request.state, "back", "")
                response = self._page(request, "problem", context, status_of(error))
            except ClientDisconnect:
                response = Response(status_code=400)
            response.headers.update(_HEADERS)
            return response

        return Route(f"/{path}", explained, methods=[method])

    async def _show(self, path: str, request: Request) -> Response:
        view, query, here = views.BY_PATH[path], request.query_params, _here(request, path)
        if self._guard.is_token(token := query.get("token", "")):
            return self._welcome(request, here, token)
        if self._guard.is_viewer(request) and "text" in query:
            return _redirect(request, _search_by_name(path, query))
        viewer = self._guard.admit_viewer(request)
        try:
            context = await asyncio.wait_for(view(self._app, self._cache, query), PAGE_SECONDS)
        except TimeoutError:
            raise StoreUnavailable(f"it gave no answer within {PAGE_SECONDS:g} s.") from None
        if isinstance(context, str):
            return _redirect(request, context)
        if viewer:
            context = await asyncio.to_thread(redacted_fields, context) | {"viewer": True}
        context |= views.choices(query) | {"here": here, "store": self._app.store.location}
        context["flash"] = actions.flash(query.get("did", ""))
        return await asyncio.to_thread(self._page, request, view.__name__, context)

    async def _value(self, request: Request) -> Response:
        """Serve the whole of a job's arguments, result or steps, which may not fit its page."""
        self._guard.admit_operator(request)
        id_, part = (request.query_params.get(name, "") for name in ("id", "part"))
        whole = await asyncio.to_thread(self._whole, id_, part)
        return Response(masked(whole.decode()), media_type="text/plain")

    def _whole(self, job_id: str, part: str) -> bytes:
        if part == "steps":
            with self._app.store.db.session() as session:
                return msgspec.json.format(msgspec.json.encode(flows.steps(session, job_id, plain)))
        job = self._app.store.jobs.get(job_id)
        return bytes({"result": unwrap(job.result)[0], "meta": job.meta}.get(part, job.arguments))

    async def _sign_in(self, request: Request) -> Response:
        form = QueryParams(await read_body(request, MAX_SIGN_IN))
        if self._guard.is_token(token := form.get("token", "")):
            return self._welcome(request, self._back(form), token)
        return self._ask_token(request, self._back(form), wrong=True)

    async def _sign_out(self, request: Request) -> Response:
        self._guard.is_viewer(request)  # Either token may sign out.
        await self._trusted_form(request)
        response = _redirect(request, "")
        self._guard.sign_out(request, response)
        return response

    async def _act(self, request: Request) -> Response:
        self._guard.admit_operator(request)
        form = await self._trusted_form(request)
        request.state.back = back = self._back(form)  # for the page that tells of an error
        did = await self._act_once(form)
        if did is None:
            asked = [pair for pair in form.multi_items() if pair[0] in ("action", *actions.FIELDS)]
            return _redirect(request, f"confirm?{urlencode([*asked, ('back', back)])}")
        self._cache.forget()
        if did.startswith("delete") and back.startswith("job?"):
            back = "jobs"
        return _redirect(request, f"{back}{'&' if '?' in back else '?'}did={did}")

    async def _act_once(self, form: QueryParams) -> str | None:
        """Run a form's action once. After a double click, both requests get the first's outcome.

        Acting again would report that nothing changed, and the browser shows the second response.
        """
        key = hashlib.sha256(str(form).encode()).hexdigest()
        if (task := self._actions.get(key)) is None:
            task = asyncio.create_task(asyncio.to_thread(actions.act, self._app, form))
            if "as_of" in form:
                self._actions = dict(list(self._actions.items())[-REMEMBERED:]) | {key: task}
        did = None
        try:
            did = await asyncio.shield(task)
        finally:
            if did is None and task.done():
                self._actions.pop(key, None)
        return did

    async def _trusted_form(self, request: Request) -> QueryParams:
        form = QueryParams(await read_body(request, MAX_FORM))
        self._guard.admit_form(request, form.get("proof", ""))
        return form

    def _back(self, form: QueryParams) -> str:
        """Return the page to go back to after a form. It is always one of our own pages."""
        back = form.get("back", "")
        own = back.partition("?")[0] in views.BY_PATH and re.fullmatch(r"[!-~]{0,8000}", back)
        return back if own else ""

    def _welcome(self, request: Request, target: str, token: str) -> Response:
        response = _redirect(request, target)
        self._guard.sign_in(request, response, token)
        return response

    def _ask_token(self, request: Request, back: str, wrong: bool) -> Response:
        response = self._page(request, "sign_in", {"here": back, "wrong": wrong}, 401)
        response.headers["WWW-Authenticate"] = "Bearer"
        return response

    def _page(
        self, request: Request, name: str, context: Mapping[str, object], status: int = 200
    ) -> Response:
        reference = _reference(self._app)
        common = {
            **dict.fromkeys(("here", "flash", "now", "live", "acted", "viewer")),
            "age": 0,
            "page": name,
            "fmt": formatting,
            "charts": charts,
            "link": partial(formatting.link, root(request)),
            "style": _STYLE,
            "script": _SCRIPT,
            "proof": self._guard.proof(request),
            "prose": lambda text: prose(text.replace("MODULE:APP", reference)),
            "command": worker_command().replace("MODULE:APP", reference),
        }
        html = render(f"web/dashboard/templates/{name}.html", **{**common, **context})
        return HTMLResponse(html, status)


def _reference(app: App) -> str:
    """Find the app's MODULE:APP, such as `shop:app`, in the modules that define its tasks."""
    for module in dict.fromkeys(task.function.__module__ for task in app.tasks.values()):
        for name, value in getattr(sys.modules.get(module), "__dict__", {}).items():
            if value is app and module != "__main__":
                return f"{module}:{name}"
    return "MODULE:APP"


def _here(request: Request, path: str) -> str:
    """Return the page's relative URL, without the one-time parameters `token` and `did`."""
    kept = [pair for pair in request.query_params.multi_items() if pair[0] not in ("token", "did")]
    return f"{path}?{urlencode(kept)}" if kept else path


def _search_by_name(path: str, query: QueryParams) -> str:
    """Return the page that answers a viewer's search, which finds only a job's id or a task."""
    if text := query["text"].strip():
        return f"{'tasks?task' if path == 'tasks' else 'job?id'}={quote_plus(text)}"
    return f"{path}?{urlencode([pair for pair in query.multi_items() if pair[0] != 'text'])}"


def _redirect(request: Request, target: str) -> Response:
    return RedirectResponse(f"{root(request)}/{target}", 303)
