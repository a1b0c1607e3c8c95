"""Reports and explanations over a long history and a long backlog."""

import heapq
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path

from benchmarks.harness.bench import Bench, Figures, storeless, timed
from benchmarks.harness.history import insert_jobs
from benchmarks.harness.trial import Trial
from sooner import App, waits
from sooner.core.kinds import Kind
from sooner.core.records import WorkerSpec
from sooner.scheduling.history import History
from sooner.store import Store, open_store

JOBS, WORKERS, SLOTS = 1_000_000, 4, 2
KINDS = [Kind("default", 10 * (n % 3 - 1), f"shop.task_{n}") for n in range(24)]
app = App(keep_jobs=10**9)


@app.task(name="ping", queue="pings")
def ping() -> None:
    """What a real worker runs during a report, to show that the report does not stall it."""


def history(jobs: int) -> Iterator[tuple[str, Kind, float, float, float, int]]:
    """Yield id, kind, ready, start, end and worker of jobs that keep the slots 95% busy."""
    rng, rate = random.Random(1), 0.95 * WORKERS * SLOTS / 0.1
    now = time.time() - 1.02 * jobs / rate - 60
    free = [(now, slot % WORKERS) for slot in range(WORKERS * SLOTS)]
    for number in range(jobs):
        now += rng.expovariate(rate)
        start = max(now + 0.001, free[0][0])
        end = start + rng.expovariate(10)
        _, worker = heapq.heapreplace(free, (end, free[0][1]))
        yield f"{number:032x}", rng.choice(KINDS), now, start, end, worker


def write_logs(jobs: int, own: Path, shakenfist: Path) -> None:
    with own.open("w") as ours, shakenfist.open("w") as theirs:
        for id_, kind, ready, start, end, worker in history(jobs):
            ts = datetime.fromtimestamp(end, UTC).isoformat(timespec="milliseconds")
            event = {"ts": ts, "event": "attempt", "id": id_, **kind._asdict(), "size": None}
            event |= {"attempt": 1, "outcome": "succeeded", "final": True, "enqueued_at": ready}
            event |= {"ready_at": ready, "started_at": start, "run_seconds": end - start}
            event |= {"predicted_seconds": 0.1, "worker": f"w{worker}", "slots": SLOTS}
            print(json.dumps(event), file=ours)
            queue = f"{worker:08}-0000-0000-0000-000000000000-clusteroperation-background"
            times = {"seconds": round(end - start, 4), "wait_seconds": round(start - ready, 4)}
            extra = {**times, "defer_count": 0, "queue_name": queue}
            event = {"ts": ts, "message": "execution duration", "extra": extra, "node_op": id_}
            print("node-a sf-queues[412]:", json.dumps(event), file=theirs)


def fill(store: Store, jobs: int) -> list[int]:
    """Store a history, and return the workers that made it."""
    store.estimates.save({kind: History(20, 0, 20, 2 + n / 10) for n, kind in enumerate(KINDS)})
    workers = [store.workers.register(WorkerSpec("w", slots=SLOTS), 3600) for _ in range(WORKERS)]
    rows = (
        (id_, kind, "succeeded", *times, workers[w], 1, None, "[]")
        for id_, kind, *times, w in history(jobs)
    )
    with store.db.session() as session:
        session.query("UPDATE sooner.worker_session SET started_at = 0")
        while page := list(islice(rows, 10_000)):
            insert_jobs(session, page)
    return workers


def command(what: str, *arguments: object, beside: Callable[[], object] | None = None) -> Figures:
    """Time `sooner report`, and the slowest call of `beside` that is made meanwhile."""
    line = [sys.executable, "-m", "sooner", "report", *map(str, arguments)]
    began, slowest = time.perf_counter(), 0.0
    child = subprocess.Popen(line, stdout=subprocess.DEVNULL)
    while not (ended := os.wait4(child.pid, os.WNOHANG))[0]:
        if beside:
            slowest = max(slowest, timed(beside))
        time.sleep(0.02)
    _, child.returncode, usage = ended
    assert child.returncode == 0
    yield f"{what}, s", time.perf_counter() - began
    yield f"{what}, MB", usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    if beside:
        yield "slowest job meanwhile, enqueue to result, ms", 1000 * slowest


def median(call: Callable[[], object]) -> float:
    return 1000 * statistics.median(timed(call) for _ in range(5))


@storeless
def logs(bench: Bench) -> Figures:
    """A report over a log of 1,000,000 jobs."""
    with tempfile.TemporaryDirectory() as folder:
        own, shakenfist = Path(folder, "own.log"), Path(folder, "shakenfist.log")
        write_logs(bench.sized(JOBS), own, shakenfist)
        yield from command("Sooner's log", own)
        yield from command("Shaken Fist's log", shakenfist)


def finished(bench: Bench) -> Figures:
    """A report over 1,000,000 finished jobs, beside a worker."""
    jobs = bench.sized(JOBS)
    with Trial(bench.servers, bench.engine, 1) as trial, closing(app):
        app.use(trial.url)
        fill(app.store, jobs)
        trial.start_worker("-m sooner worker benchmarks.report:app --queue pings")
        ping.enqueue().result(60)
        yield from command("report", "--url", trial.url, beside=lambda: ping.enqueue().result(60))
        yield "newest 5,000, ms", median(lambda: waits.report(app.store, limit=5000))
        yield (
            "why, finished long ago, ms",
            median(lambda: waits.why(app.store, f"{jobs // 2:032x}")),
        )


def waiting(bench: Bench) -> Figures:
    """A report with 1,000,000 jobs waiting behind full slots."""
    return _backlog(bench, 0)


def tenants(bench: Bench) -> Figures:
    """The same, with ten jobs to a tenant."""
    return _backlog(bench, bench.sized(JOBS // 10))


def _backlog(bench: Bench, tenants: int) -> Figures:
    jobs, now = bench.sized(JOBS), time.time()
    kinds = [KINDS[n % len(KINDS)]._replace(tenant=f"t{n}") for n in range(tenants)] or KINDS

    def row(n: int) -> tuple[object, ...]:
        job, ready = (f"late-{n:07}", kinds[n % len(kinds)]), now - (jobs - n) / 1e4
        if n < WORKERS * SLOTS:
            return *job, "running", ready, ready, None, workers[n % WORKERS], 1, None, "[]"
        return *job, "ready", ready, None, None, None, 0, None, "[]"

    with Trial(bench.servers, bench.engine, 1) as trial, closing(open_store(trial.url)) as store:
        workers = fill(store, jobs // 100)
        with store.db.session() as session:
            for first in range(0, jobs, 10_000):
                insert_jobs(session, [*map(row, range(first, min(first + 10_000, jobs)))])
        yield from command("report", "--url", trial.url)
        yield "newest 5,000, ms", median(lambda: waits.report(store, limit=5000))
        yield (
            "why, last in the backlog, ms",
            median(lambda: waits.why(store, f"late-{jobs - 1:07}")),
        )


MEASURES = logs, finished, waiting, tenants
