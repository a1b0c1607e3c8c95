"""The shop workload on plain Celery, on Celery with routing, and on Sooner, with the same slots.

    python -m benchmarks.celery_routing [--seconds 60] [--broker redis] [--seed 0]

Tasks sleep for their run times, and every run starts knowing nothing. Plain Celery has its default
settings, and routing those that docs/celery.md asks for.
"""

import argparse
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


def on_celery(trace: Trace, broker: str, routing: bool, options: argparse.Namespace) -> Score:
    with TemporaryDirectory(prefix=f"shop-{secrets.token_hex(4)}") as name:
        folder = Path(name)
        command = [sys.executable, "-m", __spec__.name, f"--seconds={options.seconds}"]
        command += [f"--seed={options.seed}", "--play", broker, name, "routing" * routing]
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


def show(name: str, score: Score, plain: Score | None = None) -> None:
    line = f"{name:<30}{score.mean:>9.3f} s{score.median:>9.3f} s{score.longest_wait:>12.2f} s"
    if plain:
        line += f"{score.mean / plain.mean:>11.2f}{score.longest_wait / plain.longest_wait:>11.2f}"
    print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=60, help="of each run; the shop has 300")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--broker", choices=BROKERS, action="append")
    parser.add_argument("--play", nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args()
    trace = shop(options.seconds, options.seed)
    if options.play:
        broker, folder, routing, part = options.play
        play(part, broker, Path(folder), bool(routing), trace)
        return

    print(f"{len(trace):,} jobs in {options.seconds:g} s on {SLOTS} slots; ratios are to plain")
    print(f"{'':<30}{'mean':>11}{'median':>11}{'longest wait':>14}{'x mean':>11}{'x wait':>11}")
    for name in options.broker or BROKERS:
        with BROKERS[name]() as broker:
            show(f"Celery on {name}", plain := on_celery(trace, broker.url, False, options))
            routed = on_celery(trace, broker.url, True, options)
        show(f"Celery on {name}, routing", routed, plain)
    schedule = replay(trace, Setup(SLOTS), Settings()).schedule
    show("Sooner on SQLite", Score.of(trace, schedule.starts, schedule.ends), plain)


if __name__ == "__main__":
    main()
