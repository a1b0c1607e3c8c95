"""A real server on a free port: in a thread of the test, or as the command."""

import re
import sys
import threading
from contextlib import contextmanager

import httpx
import uvicorn

from tests.project import Worker
from tests.servers import wait_for

TOKEN = "a-token-for-tests"


class Client(httpx.Client):
    """Two threads must not start requests on one at once: each may close the other's socket."""

    def __init__(self, base_url, token=TOKEN):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        super().__init__(
            base_url=base_url, headers=headers, timeout=90, trust_env=False, verify=False
        )

    def call(self, path, body=None, expect=200, **fields):
        response = self.post(f"/v1/{path}", json=fields if body is None else body)
        assert response.status_code == expect, response.text
        return response.json()

    def submit(self, task="remote", **fields):
        return self.call("jobs", task=task, **fields)["id"]

    def pull(self, **fields):
        return self.call("pull", {"queues": ["default"], "wait": 0, **fields})

    def take(self, **fields):
        [job] = self.pull(wait=60, **fields)
        return job

    def job(self, id_, **query):
        return self.get(f"/v1/jobs/{id_}", params=query).raise_for_status().json()


@contextmanager
def in_thread(asgi, **options):
    """Serve an ASGI app, and yield its address."""
    # By default, it may close an idle connection just as a client reuses it.
    config = uvicorn.Config(
        asgi, port=0, log_config=None, lifespan="off", ws="none", timeout_keep_alive=600, **options
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        wait_for(lambda: server.started)
        yield f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}"
    finally:
        server.should_exit = server.force_exit = True
        thread.join()


def command(project, *arguments, token=TOKEN, program=(sys.executable, "-B", "-m", "sooner")):
    """Start `sooner serve`, and return the process and the link that it printed."""
    line = [*program, "serve", "--port", "0", *map(str, arguments)]
    log = project.folder / f"server-{len(project.workers)}.log"
    server = Worker(line, log, cwd=project.folder, env={**project.env, "SOONER_TOKEN": token})
    project.workers.append(server)
    wait_for(lambda: "Open " in server.log or server.poll() is not None, 90)
    assert server.poll() is None, server.log
    return server, re.search(r"Open (\S+)", server.log)[1]
