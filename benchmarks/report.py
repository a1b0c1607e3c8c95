"""Times reports and explanations over a long history and a long backlog.

    python -m benchmarks.report [--jobs N] [--url postgresql://...]

Without --url it measures a log and a SQLite file. A URL must name an empty store, which it fills.
"""

import argparse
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
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path

from benchmarks.harness.history import insert_jobs
from sooner import App, waits
from sooner.scheduling.history import History
from sooner.scheduling.kind import Kind
from sooner.store import Store
from sooner.store.records import NewJob, WorkerSpec

WORKERS, SLOTS = 4, 2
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


def fill(store: Store, jobs: int) -> None:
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


def command(name: str, *arguments: object, beside: Callable[[], object] | None = None) -> None:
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
    print(
        f"{name}: {time.perf_counter() - began:.1f} s, {usage.ru_utime + usage.ru_stime:.1f} s of "
        f"CPU, {usage.ru_maxrss / (2**20 if sys.platform == 'darwin' else 2**10):.0f} MB"
        + (f"; slowest job meanwhile, enqueue to result, {slowest * 1e3:.0f} ms" if beside else "")
    )


def timed(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def median(name: str, call: Callable[[], object]) -> None:
    print(f"{name}: {statistics.median(timed(call) for _ in range(5)) * 1e3:.0f} ms")


def measure_store(url: str, jobs: int) -> None:
    app.use(url)
    store = app.store
    if waits.report(store, limit=1).samples:
        sys.exit("the store must be empty")
    fill(store, jobs)
    line = ["-m", "sooner", "worker", "benchmarks.report:app", "--queue", "pings", "--url", url]
    with subprocess.Popen([sys.executable, *line], stderr=subprocess.DEVNULL) as worker:
        try:
            ping.enqueue().result(60)
            command("store", "--url", url, beside=lambda: ping.enqueue().result(60))
        finally:
            worker.terminate()
    median("newest 5,000", lambda: waits.report(store, limit=5000))
    median("why, finished long ago", lambda: waits.why(store, f"{jobs // 2:032x}"))
    for first in range(0, jobs, 10_000):
        numbers = range(first, min(first + 10_000, jobs))
        store.enqueue([NewJob(f"late-{n}", KINDS[n % len(KINDS)], "[]") for n in numbers])
    with store.db.session() as session:  # fill every slot, so that the backlog is queued
        session.query(
            "UPDATE sooner.job SET state = 'running', attempt = 1, started_at = ready_at,"
            " worker = 1 + seq % :workers WHERE id {in :ids TEXT}",
            workers=WORKERS,
            ids=[f"late-{n}" for n in range(WORKERS * SLOTS)],
        )
    last = f"late-{(jobs - 1) // 3 * 3}"  # in the lowest lane
    assert waits.why(store, last).estimated_start
    median("newest 5,000, with as long a backlog", lambda: waits.report(store, limit=5000))
    median("why, last in that backlog", lambda: waits.why(store, last))
    store.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1_000_000)
    parser.add_argument("--url")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if not options.url:
            own, shakenfist = Path(folder, "own.log"), Path(folder, "shakenfist.log")
            write_logs(options.jobs, own, shakenfist)
            command("Sooner's log", own)
            command("Shaken Fist's log", shakenfist)
        measure_store(options.url or f"{folder}/sooner.db", options.jobs)


if __name__ == "__main__":
    main()
