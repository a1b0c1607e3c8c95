"""An API that refuses calls over its limits gets none to refuse."""

import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

RATE, BURST, AT_ONCE = 100, 20, 2

TASKS = f"""
    import http.client

    rate = app.limit("rate", rate="{RATE}/s", burst={BURST // 2})
    account = app.limit("account", concurrency={AT_ONCE}, per_tenant=True)

    @app.task(tenant=lambda port, name: name, limits=[rate, account], backoff=0.01)
    def call(port: int, name: str):
        connection = http.client.HTTPConnection("127.0.0.1", port)
        connection.request("GET", f"/{{name}}")
        status = connection.getresponse().status
        connection.close()
        assert status == 200
"""


class Api(ThreadingHTTPServer):
    """A token bucket for everyone, and a cap on each account's calls at once.

    Its bucket is the queue's plus one for each slot, since calls that started apart may arrive
    together.
    """

    request_queue_size = 200

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.lock, self.active, self.answers = threading.Lock(), Counter(), Counter()
        self.tokens, self.filled_at = BURST, time.monotonic()

    def admit(self, account):
        with self.lock:
            now = time.monotonic()
            self.tokens = min(BURST, self.tokens + RATE * (now - self.filled_at))
            self.filled_at = now
            admitted = self.tokens >= 1 and self.active[account] < AT_ONCE
            self.tokens -= admitted
            self.active[account] += admitted
            self.answers[200 if admitted else 429] += 1
            return admitted


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if admitted := self.server.admit(self.path):
            time.sleep(0.01)
            with self.server.lock:
                self.server.active[self.path] -= 1
        self.send_response(200 if admitted else 429)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def api():
    with Api() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_139_calls_take_139_attempts_and_meet_no_refusal(project, api):
    shop = project.tasks(TASKS)
    project.worker("--slots", 5), project.worker("--slots", 5)
    names = ["big"] * 40 + [f"small{number % 9}" for number in range(99)]
    jobs = shop.call.enqueue_many([(api.server_port, name) for name in names])
    for job in jobs:
        job.result(60)
    assert sum(job.attempts for job in jobs) == 139
    assert api.answers == {200: 139}
