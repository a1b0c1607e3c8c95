"""A PostgreSQL like one that users have: a flush takes 2 ms, and a round trip 1 ms more.

The server sleeps before each flush, and a proxy on the loopback holds every packet back. The proxy
is a process of its own, so that no benchmark's interpreter lock adds to the delay.
"""

import select
import socket
import statistics
import subprocess
import sys
import time
import timeit
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psycopg

FLUSH = 0.002
ROUND_TRIP = 0.001
_OVERSLEEP = 0.00006  # by which Linux lets a timer be late


@contextmanager
def distant(url: str, port: int) -> Iterator[str]:
    """Slow this server's flushes down, and yield a URL that reaches it through the proxy."""
    with psycopg.connect(url, autocommit=True) as admin:
        admin.execute(f"ALTER SYSTEM SET commit_delay = {round(1e6 * FLUSH)}")
        admin.execute("ALTER SYSTEM SET commit_siblings = 0")
        admin.execute("SELECT pg_reload_conf()")
    with socket.create_server(("127.0.0.1", 0)) as server:
        command = [sys.executable, "-P", __file__, str(server.fileno()), str(port)]
        with subprocess.Popen(command, pass_fds=[server.fileno()]) as proxy:
            try:
                far = url.replace(f":{port}/", f":{server.getsockname()[1]}/")
                _describe(far)
                yield far
            finally:
                proxy.kill()


def _describe(url: str) -> None:
    with psycopg.connect(url, autocommit=True) as connection:

        def milliseconds(sql: str) -> float:
            times = timeit.repeat(lambda: connection.execute(sql), number=1, repeat=51)
            return 1000 * statistics.median(times)

        connection.execute("CREATE TABLE probe ()")
        read, write = milliseconds("SELECT"), milliseconds("INSERT INTO probe DEFAULT VALUES")
    print(f"PostgreSQL is distant: {read:.2f} ms an empty query, {write:.2f} ms a synced insert")


def _relay(server: socket.socket, port: int) -> None:
    peers: dict[socket.socket, socket.socket] = {}
    held: deque[tuple[float, socket.socket, bytes]] = deque()  # until when, for whom, and what
    while True:
        timeout = max(0.0, held[0][0] - time.monotonic()) if held else None
        # Only select() takes a timeout finer than a millisecond.
        for source in select.select([server, *peers], [], [], timeout)[0]:
            if source is server:
                near, far = server.accept()[0], socket.create_connection(("127.0.0.1", port))
                peers |= {near: far, far: near}
                for each in (near, far):
                    each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                continue
            data = b""
            with suppress(OSError):
                data = source.recv(1 << 18)
            target = peers[source] if data else peers.pop(source)
            held.append((time.monotonic() + ROUND_TRIP / 2 - _OVERSLEEP, target, data))
        while held and held[0][0] <= time.monotonic():
            _, target, data = held.popleft()
            with suppress(OSError):
                target.sendall(data) if data else target.shutdown(socket.SHUT_WR)


if __name__ == "__main__":
    _relay(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]))
