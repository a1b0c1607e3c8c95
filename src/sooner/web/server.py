"""Serving a site on a port of its own."""

import asyncio
import ipaddress
import os
import secrets
import socket
from collections.abc import Callable
from contextlib import closing, suppress

import uvicorn

from sooner.app import App
from sooner.errors import InvalidInput
from sooner.web.site import Site
from sooner.worker import logs

MIN_EXPOSED_TOKEN = 16  # characters, since nothing limits how fast others may guess
GRACE = 5  # seconds for requests to end at shutdown
KEEP_ALIVE = 75  # longer than common proxies and clients keep an idle connection


class _Server(uvicorn.Server):
    site: Site

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # The lifespan's shutdown comes only after requests end, and long polls would not.
        for server in self.servers:
            server.close()
        await asyncio.to_thread(self.site.close)
        await super().shutdown(sockets)


def run(app: App, host: str, port: int, say: Callable[[str], object], *, prune: bool) -> None:
    """Serve until a signal. A token is shown only if it was made here."""
    given = os.environ.get("SOONER_TOKEN", "").strip()
    token = given or secrets.token_hex(24)
    site = Site(app, token=token, prune=prune)
    logs.configure("text")
    with _listen(host, port) as listener, closing(app):
        address, port = listener.getsockname()[:2]
        exposed = not ipaddress.ip_address(address).is_loopback
        if exposed and len(token) < MIN_EXPOSED_TOKEN:
            raise InvalidInput(
                f"other machines can reach {host}, so $SOONER_TOKEN must have at least"
                f" {MIN_EXPOSED_TOKEN} characters"
            )
        link = f"http://[{host}]:{port}/" if ":" in host else f"http://{host}:{port}/"
        say(f"Serving {app.store.location}")
        if exposed:
            say("Other machines can reach this port, in plain HTTP: put a TLS proxy before it.")
        say(
            f"Open {link} and sign in with $SOONER_TOKEN" if given else f"Open {link}?token={token}"
        )
        config = uvicorn.Config(
            site,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="warning",
            access_log=False,  # which would also write down the link's token
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE,
            timeout_graceful_shutdown=GRACE,
        )
        server = _Server(config)
        server.site = site
        with suppress(KeyboardInterrupt):
            server.run([listener])


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, TypeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise InvalidInput(
            f"cannot listen on {host}, port {port}: {cause}; choose with --host and --port"
        ) from None
