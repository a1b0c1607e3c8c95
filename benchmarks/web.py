"""`sooner serve`: jobs through the HTTP API, and every page over a full store.

The clients run on the same machine, and their time counts. So they write HTTP by hand, on one
thread: with `http.client` they would use more CPU than the server does.
"""

import asyncio
import os
import random
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

import msgspec
import psutil
import uvloop

from benchmarks.harness.bench import Bench, Figures
from benchmarks.harness.history import insert_jobs
from sooner.core.attempts import Failure
from sooner.core.kinds import Kind
from sooner.core.records import WorkerSpec
from sooner.scheduling.history import History
from sooner.store import Store, open_store
from sooner.store.jobs import failures

TOKEN = secrets.token_hex(16)
TASKS = [f"shop.task_{n}" for n in range(24)]
PAGES = [
    *("/", "/?window=604800", "/waits", "/waits?window=604800", "/tasks", "/workers", "/failed"),
    *("/jobs", "/jobs?state=succeeded", "/jobs?state=ready", "/jobs?state=failed"),
    *("/jobs?task=shop.task_3", "/jobs?task=absent", "/jobs?text=absent"),
    *("/job?id=FIRST", "/job?id=LAST", "/metrics"),
    *("/confirm?action=delete&state=failed&cause=CAUSE", "/confirm?action=retry&id=FIRST"),
]
FLOW_PAGES = [
    *("/", "/flows", "/schedules", "/jobs?state=blocked", "/jobs?schedule=s1", "/job?id=FLOW"),
    *("/jobs?waiting_for=receive:approval", "/jobs?waiting_for=receive:absent", "/jobs?flow=FLOW"),
    *("/job?id=FLOW&start=5000", "/related?id=FLOW&relation=members"),
]
# These count every job that the action would change, so their time grows with the store.
WHOLE_STORE = ["/confirm?action=retry&state=failed", "/confirm?action=cancel&state=ready&text=77"]
MIXES = {  # ready jobs, failed jobs and tenants, as shares of all the jobs
    "succeeded": (0.01, 0.01, 0),
    "ready": (0.9, 0.01, 0),
    "failed": (0.01, 0.9, 0),
    "tenants": (0.9, 0.01, 0.1),
}
_A_CAUSE = "SELECT max(cause) FROM sooner.job WHERE state = 'failed'"
# The backlog becomes flows that wait for a message. The last of them has `:parts` steps, events and
# children, and there are as many schedules.
_PARTS = "FROM sooner.job WHERE seq <= :parts"
_MAKE_FLOWS = [
    """
    UPDATE sooner.job SET state = 'blocked', blocked_by = 'suspension', attempt = 1,
        flow_since = ready_at
    WHERE state = 'ready'
    """,
    """
    INSERT INTO sooner.journal (job, key, name, kind, attempt, started_at, number)
    SELECT seq, 'wait', 'approval', 'receive', 1, ready_at, :parts + 1
    FROM sooner.job WHERE state = 'blocked'
    """,
    f"""
    INSERT INTO sooner.journal
        (job, key, name, kind, attempt, started_at, finished_at, result, number)
    SELECT :flow, id, task, 'step', 1, started_at, finished_at, payload, seq {_PARTS}
    """,
    f"""
    INSERT INTO sooner.event (job, number, total, attempt, emitted_at, source, value)
    SELECT :flow, seq, 70 * seq, 1, started_at, '', payload {_PARTS}
    """,
    f"""
    INSERT INTO sooner.dependency (child, position, parent, strict, own)
    SELECT :flow, -seq, seq, FALSE, TRUE {_PARTS}
    """,
    f"""
    INSERT INTO sooner.schedule
        (name, expression, zone, task, next_at, set_at, version, options, payload, last_job)
    SELECT 's' || seq, '0 9 * * *', 'UTC', task, {{now}} + 3600, 0, 0, '', payload, id {_PARTS}
    """,
    "UPDATE sooner.job SET schedule = 's1' WHERE seq <= :parts",
]


class Client:
    def __init__(self, port: int) -> None:
        self._port = port

    async def __aenter__(self) -> Self:
        self._reader, self._writer = await asyncio.open_connection("127.0.0.1", self._port)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._writer.close()

    async def request(self, method: str, path: str, body: bytes = b"") -> bytes:
        head = f"{method} {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {TOKEN}\r\n"
        self._writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
        reply = await self._reader.readuntil(b"\r\n\r\n")
        length = int(reply.partition(b"content-length:")[2].partition(b"\r")[0])
        content = await self._reader.readexactly(length)
        assert reply[9:12] in (b"200", b"303"), (path, reply, content[-500:])
        return content

    async def post(self, path: str, body: object) -> Any:
        return msgspec.json.decode(await self.request("POST", path, msgspec.json.encode(body)))


Work = Callable[[Client, int], Awaitable[None]]


@contextmanager
def empty_store(bench: Bench) -> Iterator[str]:
    with (
        tempfile.TemporaryDirectory() as folder,
        bench.servers.store(bench.engine, Path(folder)) as url,
    ):
        yield url


@contextmanager
def serving(url: str) -> Iterator[tuple[int, psutil.Process]]:
    command = [sys.executable, "-m", "sooner", "serve", "--url", url, "--port", "0"]
    env = {**os.environ, "SOONER_TOKEN": TOKEN}
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=env, text=True, **output) as server:
        try:
            link = next(line.split()[1] for line in server.stdout if line.startswith("Open"))
            yield urlsplit(link).port, psutil.Process(server.pid)
        finally:
            server.terminate()


def submission(number: int) -> dict[str, object]:
    return {"task": TASKS[number % 4], "arguments": {"order": number, "note": "x" * 40}}


async def in_batches(batch: int, client: Client, jobs: int) -> None:
    for first in range(0, jobs, batch):
        numbers = range(first, min(first + batch, jobs))
        await client.post("/v1/jobs/batch", [*map(submission, numbers)])
    while jobs:
        pulled = await client.post("/v1/pull", {"queues": ["default"], "max": min(batch, jobs)})
        acks = [{"token": job["token"], "result": 1, "seconds": 0.001} for job in pulled]
        receipts = await client.post("/v1/ack/batch", acks)
        jobs -= receipts.count({"status": "accepted"})


async def one_by_one(client: Client, jobs: int) -> None:
    for number in range(jobs):
        await client.post("/v1/jobs", submission(number))
    for _ in range(jobs):
        [job] = await client.post("/v1/pull", {"queues": ["default"]})
        await client.post("/v1/ack", {"token": job["token"], "result": 1, "seconds": 0.001})


def _rate(bench: Bench, name: str, work: Work, clients: int, jobs: int) -> Figures:
    async def one(count: int) -> None:
        async with Client(port) as client:
            await work(client, count)

    async def all_(count: int) -> None:
        await asyncio.gather(*(one(count) for _ in range(clients)))

    each = bench.sized(jobs // clients)
    with empty_store(bench) as url, serving(url) as (port, server):
        uvloop.run(all_(2))
        began, cpu = time.perf_counter(), sum(server.cpu_times()[:2])
        uvloop.run(all_(each))
        seconds, cpu = time.perf_counter() - began, sum(server.cpu_times()[:2]) - cpu
        with closing(open_store(url)) as store:
            assert store.jobs.counts()["succeeded"] == (each + 2) * clients
    yield f"{name}, jobs/s", each * clients / seconds
    yield f"{name}, the server's CPU a job, µs", 1e6 * cpu / (each * clients)


def api(bench: Bench) -> Figures:
    """Jobs submitted, pulled and acked, one a request and in batches."""
    yield from _rate(bench, "1 a request, 16 clients", one_by_one, 16, 3200)
    yield from _rate(bench, "1 a request, 1 client", one_by_one, 1, 500)
    yield from _rate(bench, "1,000 a request, 1 client", partial(in_batches, 1000), 1, 12_000)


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


def pages(bench: Bench) -> Figures:
    """Every page with an empty cache, over 1,000,000 jobs of which most are in one state."""
    jobs = bench.sized(1_000_000)
    for mix, shares in MIXES.items():
        ready, failed, tenants = (round(jobs * share) for share in shares)
        with empty_store(bench) as url, closing(open_store(url)) as store:
            fill(store, jobs, ready, failed, tenants)
            while failures.group_some(store.db):  # as a worker would have by now
                pass
            yield from _time_pages(bench, url, store, mix, PAGES + WHOLE_STORE)


def flow_pages(bench: Bench) -> Figures:
    """The pages of flows and schedules, over 1,000,000 jobs of which 100,000 are waiting flows."""
    jobs = bench.sized(1_000_000)
    with empty_store(bench) as url, closing(open_store(url)) as store:
        fill(store, jobs, jobs // 10, jobs // 100, 0)
        with store.db.session() as session:
            for sql in _MAKE_FLOWS:
                session.query(sql, flow=jobs, parts=jobs // 100)
        yield from _time_pages(bench, url, store, "flows", FLOW_PAGES)


def _time_pages(bench: Bench, url: str, store: Store, mix: str, pages: list[str]) -> Figures:
    if bench.engine == "postgres":  # as autovacuum would have by now
        store.db.query("VACUUM ANALYZE sooner.job, sooner.journal, sooner.dependency")
    jobs, cause = bench.sized(1_000_000), store.db.value(_A_CAUSE)
    names = {"FIRST": 1, "LAST": jobs - 1, "FLOW": jobs - 1}

    async def time_all(port: int) -> list[tuple[str, float]]:
        times = []
        async with Client(port) as client:
            await client.request("GET", "/")  # the first request pays for imports
            for page in pages:
                path = page.replace("CAUSE", str(cause or 0))
                for name, number in names.items():
                    path = path.replace(name, f"{number:026x}")
                for worker in store.workers.live():  # with a silent one, nothing is forecast
                    store.workers.renew(worker.id, 3600)
                await client.request("POST", "/act", b"action=resume&queue=default")  # no cache
                began = time.perf_counter()
                await client.request("GET", path)
                times.append((f"{mix}: {page}, ms", 1000 * (time.perf_counter() - began)))
        return times

    with serving(url) as (port, _):
        yield from uvloop.run(time_all(port))


MEASURES = api, pages, flow_pages
