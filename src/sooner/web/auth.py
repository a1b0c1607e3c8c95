"""Admits a client that sends the token, or a browser that has signed in with it.

A browser's cookie is derived from the token and is not the token, because cookies also go to the
host's other ports. The cookie opens pages, and forms that carry a CSRF token. The API ignores it.

The view token is refused everywhere, except where a route calls `admit_viewer`.
"""

import hmac
import time
from contextlib import suppress
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import Response

from sooner.errors import InvalidInput
from sooner.web import viewers
from sooner.web.wire import Forbidden, NeedsFullToken, Unauthorized

SESSION_SECONDS = 14 * 86400


class Guard:
    def __init__(self, token: str, view_token: str | None) -> None:
        self._token = _checked(token, "$SOONER_TOKEN")
        self._tokens = (
            [token, _checked(view_token, "$SOONER_VIEW_TOKEN")] if view_token else [token]
        )
        if view_token == token:
            raise InvalidInput("$SOONER_VIEW_TOKEN must differ from $SOONER_TOKEN")

    def is_token(self, text: str) -> bool:
        return any(_same(text.strip(), token) for token in self._tokens)

    def is_viewer(self, request: Request, *, cookie: bool = True) -> bool:
        """Say whether a request has only the view token. Raise if it has neither token."""
        token = self._bearer(request) or (cookie and self._signer(request))
        if not token:
            raise Unauthorized("send the server's token as `Authorization: Bearer TOKEN`")
        return token != self._token

    def admit_operator(self, request: Request, *, cookie: bool = True) -> None:
        if self.is_viewer(request, cookie=cookie):
            raise NeedsFullToken

    def admit_viewer(self, request: Request, *, cookie: bool = True) -> bool:
        """Admit either token. If this returns True, the caller must redact what it answers."""
        viewer = self.is_viewer(request, cookie=cookie)
        looks = request.method in ("GET", "HEAD")
        if viewer and not (looks and viewers.PARAMETERS.issuperset(request.query_params)):
            raise NeedsFullToken
        return viewer

    def admit_form(self, request: Request, proof: str) -> None:
        if not self._bearer(request) and not _same(proof, self.proof(request)):
            raise Forbidden("This form did not come from the dashboard. Reload it and try again.")

    def proof(self, request: Request) -> str:
        """Return the CSRF token for a form. Another site can post a form, but not read this."""
        return _sign(self._token, f"form {request.cookies.get(_cookie_name(request))}")

    def sign_in(self, request: Request, response: Response, token: str) -> None:
        until = f"{int(time.time()) + SESSION_SECONDS:x}"
        signature = _sign(token.strip(), f"session {until}")
        self._set(request, response, f"{until}.{signature}", SESSION_SECONDS)

    def sign_out(self, request: Request, response: Response) -> None:
        self._set(request, response, "", 0)

    def _bearer(self, request: Request) -> str | None:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        return token.strip() if scheme.lower() == "bearer" and self.is_token(token) else None

    def _signer(self, request: Request) -> str | None:
        """Return the token that signed the request's cookie, unless the cookie has expired."""
        until, _, signature = request.cookies.get(_cookie_name(request), "").partition(".")
        for token in self._tokens:
            if _same(signature, _sign(token, f"session {until}")):
                with suppress(ValueError):  # Whoever has a token can sign any text with it.
                    return token if int(until, 16) > time.time() else None
        return None

    def _set(self, request: Request, response: Response, value: str, seconds: int) -> None:
        response.set_cookie(
            _cookie_name(request),
            value,
            max_age=seconds,
            path=root(request) or "/",
            secure=request.scope["scheme"] == "https",
            httponly=True,
            samesite="lax",
        )


def root(request: Request) -> str:
    """Return the path under which the site is mounted, with no slash at its end."""
    return quote(request.scope.get("root_path", "").rstrip("/"))


def _cookie_name(request: Request) -> str:
    """Put the port in the cookie's name, so two servers on one host keep separate sessions."""
    port = request.headers.get("host", "").rpartition(":")[2]
    return f"sooner-{port}" if port.isascii() and port.isdigit() else "sooner"


def _checked(token: str, variable: str) -> str:
    if not token or not all("!" <= letter <= "~" for letter in token):
        raise InvalidInput(
            "a web token must be ASCII letters, digits or punctuation, with no spaces:"
            f" set {variable} to something like the output of `openssl rand -hex 24`"
        )
    return token


def _sign(token: str, text: str) -> str:
    return hmac.new(token.encode(), ascii(text).encode(), "sha256").hexdigest()


def _same(given: str, expected: str) -> bool:
    return given.isascii() and hmac.compare_digest(given, expected)
