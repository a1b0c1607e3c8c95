"""Times `sooner serve`: jobs through the HTTP API, and every page over a full store.

    python benchmarks/web.py [api|pages] [--jobs N] [--stored N] [--url postgresql://...]

Without --url it uses SQLite files. With one, it makes schemas of its own there and drops them.
The client runs on the same machine, and its time counts.
"""

import argparse
import os
import random
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from typing import Any
from urllib.parse import urlsplit

import msgspec
import psutil

from benchmarks.harness.history import insert_jobs
from sooner.scheduling.history import History
from sooner.scheduling.kind import Kind
from sooner.store import Store, failures, open_store
from sooner.store.records import Failure, WorkerSpec

TOKEN = secrets.token_hex(16)
TASKS = [f"shop.task_{n}" for n in range(24)]
PAGES = [
    *("/", "/?window=604800", "/waits", "/waits?window=604800", "/tasks", "/workers", "/failed"),
    *("/jobs", "/jobs?state=succeeded", "/jobs?state=ready", "/jobs?state=failed"),
    *("/jobs?task=shop.task_3", "/jobs?task=absent", "/jobs?text=absent"),
    *("/job?id=FIRST", "/job?id=LAST", "/metrics"),
]


class Client:
    def __init__(self, port: int) -> None:
        self._connection = HTTPConnection("127.0.0.1", port)

    def request(self, method: str, path: str, body: bytes | None = None) -> bytes:
        self._connection.request(method, path, body, {"Authorization": f"Bearer {TOKEN}"})
        response = self._connection.getresponse()
        content = response.read()
        assert response.status in (200, 303), (path, response.status, content[-500:])
        return content

    def post(self, path: str, body: object) -> Any:
        return msgspec.json.decode(self.request("POST", path, msgspec.json.encode(body)))


@contextmanager
def empty_store(url: str | None) -> Iterator[tuple[str, Store]]:
    schema = f"benchmark_{secrets.token_hex(4)}"
    with tempfile.TemporaryDirectory() as folder:
        own = f"{url}{'&' if '?' in url else '?'}schema={schema}" if url else f"{folder}/sooner.db"
        with closing(open_store(own)) as store:
            try:
                yield own, store
            finally:
                if url:
                    with store.db.session() as session:
                        session.query(f"DROP SCHEMA {schema} CASCADE")


@contextmanager
def serving(url: str) -> Iterator[tuple[int, psutil.Process]]:
    command = [sys.executable, "-m", "sooner", "serve", "--url", url, "--port", "0"]
    env = {**os.environ, "SOONER_TOKEN": TOKEN}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as server:
        try:
            link = next(line.split()[1] for line in server.stdout if line.startswith("Open"))
            Client(urlsplit(link).port).request("GET", "/health")
            yield urlsplit(link).port, psutil.Process(server.pid)
        finally:
            server.terminate()


def submission(number: int) -> dict[str, object]:
    return {"task": TASKS[number % 4], "arguments": {"order": number, "note": "x" * 40}}


def in_batches(port: int, jobs: int, batch: int) -> None:
    client, left = Client(port), jobs
    for first in range(0, jobs, batch):
        client.post("/v1/jobs/batch", [*map(submission, range(first, min(first + batch, jobs)))])
    while left:
        pulled = client.post("/v1/pull", {"queues": ["default"], "max": min(batch, left)})
        acks = [{"token": job["token"], "result": 1, "seconds": 0.001} for job in pulled]
        left -= len(client.post("/v1/ack/batch", acks))


def one_by_one(port: int, jobs: int, _: int) -> None:
    client = Client(port)
    for number in range(jobs):
        client.post("/v1/jobs", submission(number))
    for _ in range(jobs):
        [job] = client.post("/v1/pull", {"queues": ["default"]})
        client.post("/v1/ack", {"token": job["token"], "result": 1, "seconds": 0.001})


def measure_api(url: str | None, jobs: int) -> None:
    print("Jobs submitted, pulled and acked")
    for batch, clients in (100, 1), (100, 4), (1000, 1), (1, 1), (1, 16):
        each = (jobs if batch > 1 else jobs // 25) // clients
        work = in_batches if batch > 1 else one_by_one
        with empty_store(url) as (own, store), serving(own) as (port, server):
            began, cpu = time.perf_counter(), sum(server.cpu_times()[:2])
            with ThreadPoolExecutor(clients) as threads:
                for done in [threads.submit(work, port, each, batch) for _ in range(clients)]:
                    done.result()
            seconds, cpu = time.perf_counter() - began, sum(server.cpu_times()[:2]) - cpu
            total = store.jobs.counts()["succeeded"]
        assert total == each * clients
        print(
            f"  {batch:4} a request, {clients:2} client(s): {total / seconds:7,.0f} a second"
            f" ({cpu / total * 1e6:.0f} µs of the server's CPU each)"
        )


def fill(store: Store, jobs: int, ready: int, failed: int, tenants: int) -> None:
    """A history of 100 jobs a second, of which some failed in 40 ways, and then a backlog."""
    rng, now = random.Random(1), time.time()
    kinds = [Kind("default", 10 * (n % 3 - 1), task) for n, task in enumerate(TASKS)]
    store.estimates.save({kind: History(20, 0, 20, 1 + n / 10) for n, kind in enumerate(kinds, 1)})
    worker = store.workers.register(WorkerSpec("worker", slots=8), 3600)
    errors = [
        Failure("ValueError", "no such order", f'  File "shop.py", line {n}, in f\n' * 8).to_json()
        for n in range(40)
    ]

    def row(number: int) -> tuple[object, ...]:
        payload = msgspec.json.encode(submission(number)["arguments"]).decode()
        kind = rng.choice(kinds)
        if tenants:  # each has jobs of one task
            kind = kinds[number % tenants % len(kinds)]._replace(tenant=f"t{number % tenants}")
        job, left = (f"{number:026x}", kind), jobs - ready - number
        if left <= 0:
            return *job, "ready", now - (jobs - number) / 1e4, None, None, None, 0, None, payload
        start = now - 1 - left / 100
        times = (start - rng.expovariate(5), start, start + rng.uniform(0, 0.15))
        error = rng.choice(errors) if rng.random() * (jobs - ready) < failed else None
        return *job, "failed" if error else "succeeded", *times, worker, 1, error, payload

    with store.db.session() as session:
        session.query("UPDATE sooner.worker_session SET started_at = 0")
        for first in range(0, jobs, 10_000):
            insert_jobs(session, [*map(row, range(first, min(first + 10_000, jobs)))])
        if ready:  # fill every slot, so that the backlog is queued
            session.query(
                "UPDATE sooner.job SET state = 'running', attempt = 1, started_at = {now},"
                " worker = :worker WHERE seq > :seq AND seq <= :seq + 8",
                worker=worker,
                seq=jobs - ready,
            )


def measure_pages(url: str | None, jobs: int, ready: int, failed: int, tenants: int) -> None:
    print(f"Pages with {jobs:,} jobs: {ready:,} ready, {failed:,} failed, {tenants:,} tenants")
    with empty_store(url) as (own, store):
        fill(store, jobs, ready, failed, tenants)
        while failures.group_some(store.db):  # as a worker would have by now
            pass
        if url:  # as autovacuum would have by now
            with store.db.session() as session:
                session.query("VACUUM ANALYZE sooner.job")
        time_pages(own, jobs)


def time_pages(url: str, jobs: int) -> None:
    with serving(url) as (port, _):
        client = Client(port)
        for page in PAGES:
            path = page.replace("FIRST", f"{1:026x}").replace("LAST", f"{jobs - 1:026x}")
            times = []
            for _ in range(5):
                client.request("POST", "/act", b"action=resume&queue=default")  # empties the cache
                began = time.perf_counter()
                client.request("GET", path)
                times.append((time.perf_counter() - began) * 1e3)
            print(f"  {page:26} median {statistics.median(times):4.0f} ms, most {max(times):4.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=["api", "pages"])
    parser.add_argument("--jobs", type=int, default=100_000, help="to send through the API")
    parser.add_argument("--stored", type=int, default=1_000_000, help="jobs behind the pages")
    parser.add_argument("--url")
    options = parser.parse_args()
    if options.part != "pages":
        measure_api(options.url, options.jobs)
    if options.part != "api":
        few, most = options.stored // 100, options.stored * 9 // 10
        for mix in (few, few, 0), (most, few, 0), (few, most, 0), (most, few, options.stored // 10):
            measure_pages(options.url, options.stored, *mix)


if __name__ == "__main__":
    main()
