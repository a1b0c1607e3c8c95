"""Serves a site on a port of its own."""

import asyncio
import gc
import ipaddress
import os
import secrets
import signal
import socket
from collections.abc import Callable
from contextlib import closing
from typing import cast

import uvicorn

from sooner.client.app import App
from sooner.errors import InvalidInput
from sooner.web import connections
from sooner.web.site import Site
from sooner.worker import logs

MIN_EXPOSED_TOKEN = 16  # A token needs this many characters, as nothing slows down guessing.
GRACE = 5  # At shutdown, requests have this many seconds to end.


class _Server(uvicorn.Server):
    def __init__(self, site: Site, root_path: str) -> None:
        self._site = site
        config = uvicorn.Config(
            site,
            root_path=f"/{root_path.strip('/')}".rstrip("/"),
            interface="asgi3",
            lifespan="off",
            http=connections.TimedConnection,
            ws="none",
            log_config=None,
            log_level="warning",
            access_log=False,  # An access log would record the token in the sign-in link.
            server_header=False,
            timeout_keep_alive=connections.KEEP_ALIVE,
            timeout_graceful_shutdown=GRACE,
        )
        super().__init__(config)

    async def on_tick(self, counter: int) -> bool:
        if counter % 10 == 0:  # Uvicorn ticks ten times a second.
            for each in list(self.server_state.connections):
                cast(connections.TimedConnection, each).drop_if_overdue()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # Uvicorn waits for requests to end before it shuts the app down, so end long polls first.
        for server in self.servers:
            server.close()
        await asyncio.to_thread(self._site.close)
        await super().shutdown(sockets)


def run(
    app: App, host: str, port: int, root_path: str, say: Callable[[str], object], *, prune: bool
) -> None:
    """Serve until a signal. The token is printed only if this function generated it."""
    given = os.environ.get("SOONER_TOKEN", "").strip()
    token = given or secrets.token_hex(24)
    server = _Server(Site(app, token=token, prune=prune), root_path)
    logs.configure("text")
    connections.raise_descriptor_limit()
    # Uvicorn raises the signal again after it has stopped, and that must not kill the process.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server.handle_exit)
    with _listen(host, port) as listener, closing(app):
        host, port = listener.getsockname()[:2]
        exposed = not ipaddress.ip_address(host).is_loopback
        for variable in ("SOONER_TOKEN", "SOONER_VIEW_TOKEN") if exposed else ():
            if 0 < len(os.environ.get(variable, "").strip()) < MIN_EXPOSED_TOKEN:
                raise InvalidInput(
                    f"other machines can reach {host}, so ${variable} must have at least"
                    f" {MIN_EXPOSED_TOKEN} characters"
                )
        say(f"Serving {app.store.location}")
        if exposed:
            say("Other machines can reach this port, in plain HTTP: put a TLS proxy before it.")
        link = f"http://[{host}]:{port}/" if ":" in host else f"http://{host}:{port}/"
        say(
            f"Open {link} and sign in with $SOONER_TOKEN" if given else f"Open {link}?token={token}"
        )
        gc.freeze()  # Garbage collections then skip the objects that were made at import.
        server.run([listener])


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, TypeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise InvalidInput(
            f"cannot listen on {host}, port {port}: {cause}; choose with --host and --port"
        ) from None
    # A response is two writes, and the second must not wait for the first one's ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
