"""A worker's liveness and readiness probes, over HTTP."""

import re
import socket
import threading
from time import monotonic

from sooner.errors import InvalidInput
from sooner.store.engines.database import waiting_threads
from sooner.worker.dispatch_thread import DispatchThread
from sooner.worker.pool import ProcessPool

READY_SECONDS = 5.0  # A healthy dispatch thread hears from the store at least once a second.


def stuck(pool: ProcessPool, dispatch: DispatchThread, seconds: float) -> str | None:
    """Name a part of the worker that has been stuck for `seconds`, except on a store call."""
    since, cron = monotonic() - seconds, dispatch.cron
    cause = pool.stuck_since(since)
    # Any thread's wait for the store excuses the dispatch thread, which may be waiting for it.
    if dispatch.looped_at < since and not waiting_threads:
        cause = "the dispatch thread has not come round"
    elif cron.looped_at < since and cron.ident not in waiting_threads:
        cause = "the thread that ticks schedules has not come round"
    return cause and f"{cause} for {seconds:g} s"


def unready(pool: ProcessPool, dispatch: DispatchThread, seconds: float) -> str | None:
    if dispatch.stopping:
        return "the worker is stopping"
    if not pool.staffed:
        return "no process has loaded the app"
    silent = monotonic() - dispatch.exchanged_at > READY_SECONDS
    return stuck(pool, dispatch, seconds) or ("the store is not answering" if silent else None)


def serve(address: str, pool: ProcessPool, dispatch: DispatchThread, stuck_after: float) -> None:
    """Answer /livez and /readyz at `[HOST:]PORT`, until the process ends."""
    from http.server import BaseHTTPRequestHandler
    from socketserver import ThreadingTCPServer

    found = re.fullmatch(r"(?:\[?(.+?)\]?:)?(\d{1,5})", address)
    if not found or not 0 < int(found[2]) < 65536:
        raise InvalidInput(f"--health takes PORT or HOST:PORT, like 0.0.0.0:8081, got {address!r}")
    host, port = found[1] or "127.0.0.1", int(found[2])

    class Handler(BaseHTTPRequestHandler):
        timeout = 5.0

        def do_GET(self) -> None:
            check = {"/livez": stuck, "/readyz": unready}.get(self.path.partition("?")[0])
            problem = check(pool, dispatch, stuck_after) if check else "ask for /livez or /readyz"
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
