"""A worker's liveness and readiness probes, over HTTP."""

import re
import socket
import threading
from collections.abc import Callable
from time import monotonic

from sooner.errors import InvalidInput
from sooner.store.engines.database import waiting_threads
from sooner.worker.dispatch_thread import DispatchThread
from sooner.worker.pool import ProcessPool

READY_SECONDS = 5.0  # the dispatch thread hears from the store at least once a second


class Health:
    """Each check returns what is wrong, or None."""

    def __init__(self, pool: ProcessPool, dispatch: DispatchThread, stuck_after: float) -> None:
        self._pool = pool
        self._dispatch = dispatch
        self._stuck_after = stuck_after
        self.supervised_at = monotonic()

    def stuck(self) -> str | None:
        """Find what a restart would mend, which an outage of the store is not."""
        since = monotonic() - self._stuck_after
        cause = self._pool.stuck_since(since)
        if self.supervised_at < since:
            cause = "the supervisor's loop has not come round"
        elif self._dispatch.looped_at < since and not _waits_for_store(self._dispatch):
            cause = "the dispatch thread has not come round"
        elif (cron := self._dispatch.cron).looped_at < since and not _waits_for_store(cron):
            cause = "the thread that ticks schedules has not come round"
        return cause and f"{cause} for {self._stuck_after:g} s"

    def unready(self) -> str | None:
        if self._dispatch.stopping:
            return "the worker is stopping"
        if not self._pool.staffed:
            return "no process has loaded the app"
        if monotonic() - self._dispatch.exchanged_at > READY_SECONDS:
            return self.stuck() or "the store is not answering"
        return self.stuck()


def _waits_for_store(thread: threading.Thread) -> bool:
    """Each call to the store has a deadline of its own, and several may run out in a row."""
    return thread.ident in waiting_threads


def serve(address: str, health: Health) -> None:
    """Answer /livez and /readyz at `[HOST:]PORT`, until the process ends."""
    from http.server import BaseHTTPRequestHandler
    from socketserver import ThreadingTCPServer

    found = re.fullmatch(r"(?:\[?(.+?)\]?:)?(\d{1,5})", address)
    if not found or not 0 < int(found[2]) < 65536:
        raise InvalidInput(f"--health takes PORT or HOST:PORT, like 0.0.0.0:8081, got {address!r}")
    host, port = found[1] or "127.0.0.1", int(found[2])
    checks: dict[str, Callable[[], str | None]] = {
        "/livez": health.stuck,
        "/readyz": health.unready,
    }

    class Handler(BaseHTTPRequestHandler):
        timeout = 5.0

        def do_GET(self) -> None:
            check = checks.get(self.path.partition("?")[0])
            problem = check() if check else "ask for /livez or /readyz"
            self.send_response(404 if not check else 503 if problem else 200)
            self.send_header("Content-Type", "text/plain; charset=utf-8")
            self.end_headers()
            self.wfile.write(f"{problem or 'ok'}\n".encode())

        def log_message(self, format: str, *args: object) -> None:
            pass

    class Server(ThreadingTCPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        allow_reuse_address = daemon_threads = True

    try:
        server = Server((host, port), Handler)
    except OSError as error:
        raise InvalidInput(f"--health cannot listen on {address}: {error}") from None
    threading.Thread(target=server.serve_forever, name="sooner-health", daemon=True).start()
