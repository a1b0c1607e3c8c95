"""Clients that open a connection and then keep the server waiting."""

import resource
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from urllib.parse import urlsplit

import pytest

from sooner.store import open_store
from sooner.web.connections import raise_descriptor_limit
from tests.servers import wait_for
from tests.web.serving import TOKEN, Client, command

POST = f"POST /v1/jobs HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {TOKEN}\r\n".encode()
STALLS = (b"", b"GET /health HTTP/1.1\r\nHo", POST + b"Content-Length: 99\r\n\r\n{")


def start(project, setup):
    """Start `sooner serve` in a process that has first run `setup`."""
    program = f"{setup}; import runpy; runpy.run_module('sooner', run_name='__main__')"
    return command(project, program=[sys.executable, "-B", "-c", program])


def stall(stack, link, count):
    clients = []
    for number in range(count):
        address = ("127.0.0.1", urlsplit(link).port)
        clients.append(stack.enter_context(socket.create_connection(address, timeout=60)))
        clients[-1].sendall(STALLS[number % len(STALLS)])
    return clients


def test_stalled_connections_cannot_use_up_the_descriptors(local):
    raise_descriptor_limit()
    if resource.getrlimit(resource.RLIMIT_NOFILE)[0] < 2048:
        pytest.skip("this process may not open 2,048 descriptors")
    server, link = start(
        local,
        "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024));"
        "import sooner.web.connections as c; c.REQUEST_SECONDS = 600",
    )
    with ExitStack() as stack, Client(link) as consumer, Client(link) as producer:
        poll = stack.enter_context(ThreadPoolExecutor()).submit(consumer.take)
        wait_for(open_store(local.url).workers.live)
        stall(stack, link, 1100)
        assert producer.submit() == poll.result()["id"]
    assert "Traceback" not in server.log


def test_a_stalled_request_is_dropped_and_a_long_poll_is_not(local):
    server, link = start(local, "import sooner.web.connections as c; c.REQUEST_SECONDS = 1")
    with ExitStack() as stack, Client(link) as consumer, Client(link) as producer:
        poll = stack.enter_context(ThreadPoolExecutor()).submit(consumer.take)
        wait_for(open_store(local.url).workers.live)
        for client in stall(stack, link, len(STALLS)):
            with suppress(ConnectionResetError):
                assert client.recv(1) == b""
        assert producer.submit() == poll.result()["id"]
    assert "Traceback" not in server.log
