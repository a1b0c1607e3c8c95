"""Admits a client that sends the token, or a browser that has signed in with it.

A browser's cookie is derived from the token and is not the token, because cookies also go to the
host's other ports. The cookie opens pages, and forms that carry a CSRF token. The API ignores it.
"""

import hmac
import time
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import Response

from sooner.errors import InvalidInput
from sooner.web.wire import Forbidden, Unauthorized

SESSION_SECONDS = 14 * 86400


class Guard:
    def __init__(self, token: str) -> None:
        if not token or not all("!" <= letter <= "~" for letter in token):
            raise InvalidInput(
                "the web token must be ASCII letters, digits or punctuation, with no spaces:"
                " set $SOONER_TOKEN to something like the output of `openssl rand -hex 24`"
            )
        self._token = token

    def is_token(self, text: str) -> bool:
        return _same(text.strip(), self._token)

    def admit_client(self, request: Request) -> None:
        if not self._bears_token(request):
            raise Unauthorized("send the server's token as `Authorization: Bearer TOKEN`")

    def admit_reader(self, request: Request) -> None:
        if not self._session(request):
            self.admit_client(request)

    def admit_form(self, request: Request, proof: str) -> None:
        if not self._bears_token(request) and not _same(proof, self.proof(request)):
            raise Forbidden("This form did not come from the dashboard. Reload it and try again.")

    def proof(self, request: Request) -> str:
        """Return the CSRF token for a form. Another site can post a form, but not read this."""
        return self._sign(f"form {self._session(request)}")

    def sign_in(self, request: Request, response: Response) -> None:
        until = f"{int(time.time()) + SESSION_SECONDS:x}"
        self._set(request, response, f"{until}.{self._sign(f'session {until}')}", SESSION_SECONDS)

    def sign_out(self, request: Request, response: Response) -> None:
        self._set(request, response, "", 0)

    def _bears_token(self, request: Request) -> bool:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        return scheme.lower() == "bearer" and self.is_token(token)

    def _session(self, request: Request) -> str | None:
        cookie = request.cookies.get(_cookie_name(request), "")
        until, _, signature = cookie.partition(".")
        valid = _same(signature, self._sign(f"session {until}")) and int(until, 16) > time.time()
        return cookie if valid else None

    def _sign(self, text: str) -> str:
        return hmac.new(self._token.encode(), ascii(text).encode(), "sha256").hexdigest()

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


def _same(given: str, expected: str) -> bool:
    return given.isascii() and hmac.compare_digest(given, expected)
