"""The shop workload on plain Celery, on Celery with routing, and on Sooner, with the same slots.

Tasks sleep for their run times, and every run starts knowing nothing. Plain Celery has its default
settings, and routing those that docs/celery.md asks for. Celery's worker and its producer are this
module, run as a program.
"""

import os
import secrets
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
from celery import Celery

from benchmarks.harness.bench import Bench, Figures, on
from sooner.integrations.celery import install
from sooner.scheduling.policies import Settings
from sooner.traces.replay import Setup, replay
from sooner.traces.shop import SLOTS, shop
from sooner.traces.trace import Trace
from tests.brokers import RabbitMQ, Redis
from tests.project import Worker
from tests.servers import wait_for

BROKERS = {"redis": Redis, "rabbitmq": RabbitMQ}
ROOT = Path(__file__).parent.parent


class Score(NamedTuple):
    mean: float
    median: float
    longest_wait: float

    @classmethod
    def of(cls, trace: Trace, starts: np.ndarray, ends: np.ndarray) -> "Score":
        latencies = ends - trace.arrivals
        return cls(latencies.mean(), np.median(latencies), (starts - trace.arrivals).max())


def celery_app(broker: str, folder: Path, routing: bool, keys: list[str]) -> Celery:
    app = Celery("shop", broker=broker)
    app.conf.task_default_queue = folder.name

    def run(row: int, seconds: float, size: float | None) -> None:
        start = time.time()
        time.sleep(seconds)
        with (folder / "runs").open("a") as file:
            file.write(f"{row} {start} {time.time()}\n")

    for key in keys:
        app.task(name=key, shared=False)(run)
    if routing:
        app.conf.worker_prefetch_multiplier = 1
        if broker.startswith("amqp"):
            app.conf.task_queue_max_priority = 9
        sizes = dict.fromkeys(keys, lambda row, seconds, size: size)
        install(app, folder / "sooner.db", mode="routing", sizes=sizes)
    return app


def play(part: str, broker: str, folder: Path, routing: bool, trace: Trace) -> None:
    """Be the worker, or else the producer, which sends each job at its time whatever happens."""
    app = celery_app(broker, folder, routing, trace.keys)
    if part == "worker":
        app.worker_main(["worker", f"--concurrency={SLOTS}", "--without-mingle", "-l", "warning"])
    began = time.time() + 0.5
    (folder / "began").write_text(str(began))
    jobs = zip(trace.arrivals, trace.key_ids, trace.durations.data, trace.hints(), strict=True)
    for row, (arrival, key, seconds, size) in enumerate(jobs):
        time.sleep(max(0.0, began + arrival - time.time()))
        app.tasks[trace.keys[key]].delay(row, seconds, size)


def on_celery(seconds: float, broker: str, routing: bool) -> Score:
    trace = shop(seconds)
    with TemporaryDirectory(prefix=f"shop-{secrets.token_hex(4)}") as name:
        folder = Path(name)
        command = [sys.executable, "-m", __name__, str(seconds), broker, name, "routing" * routing]
        env = {**os.environ, "C_FORCE_ROOT": "1"}
        worker = Worker([*command, "worker"], folder / "log", cwd=ROOT, env=env)
        try:
            with closing(Celery(broker=broker)) as remote:
                wait_for(lambda: remote.control.ping(timeout=0.5, limit=1), 120)
            subprocess.run([*command, "producer"], cwd=ROOT, check=True)
            runs = folder / "runs"
            wait_for(lambda: runs.read_text().count("\n") >= len(trace), 600, every=0.5)
        finally:
            worker.destroy()
        rows, starts, ends = np.loadtxt(runs).T
        order, began = np.argsort(rows), float((folder / "began").read_text())
    assert np.array_equal(rows[order], np.arange(len(trace))), "a job was lost or ran twice"
    return Score.of(trace, starts[order] - began, ends[order] - began)


@on("redis", "rabbitmq")
def shop_workload(bench: Bench) -> Figures:
    """60 s of the shop on plain Celery, on Celery with routing, and on Sooner with SQLite."""
    seconds = max(0.5, 60 * bench.size)
    with BROKERS[bench.engine]() as broker:
        scores = {
            "plain Celery": on_celery(seconds, broker.url, False),
            "with routing": on_celery(seconds, broker.url, True),
        }
    trace = shop(seconds)
    schedule = replay(trace, Setup(SLOTS), Settings()).schedule
    scores["Sooner"] = Score.of(trace, schedule.starts, schedule.ends)
    for name, score in scores.items():
        yield f"{name}, mean latency, s", score.mean
        yield f"{name}, median latency, s", score.median
        yield f"{name}, longest wait, s", score.longest_wait


MEASURES = (shop_workload,)

if __name__ == "__main__":
    seconds, broker, folder, routing, part = sys.argv[1:]
    play(part, broker, Path(folder), bool(routing), shop(float(seconds)))
