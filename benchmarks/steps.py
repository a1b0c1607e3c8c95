"""Steps: their cost beside DBOS, flows at scale, and short jobs beside long stepped ones."""

import json
import logging
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import psutil

from benchmarks.harness import flows
from benchmarks.harness.console import describe_machine, figure, one_of, parser_for, print_table
from benchmarks.peers.contenders import CONTENDERS
from sooner.core.records import Selection
from tests.servers import Postgres, wait_for

ENGINES = ("sqlite", "postgres")
ROOT = Path(__file__).parent.parent

Figures = dict[str, float]


@contextmanager
def database(engine: str) -> Iterator[str]:
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        yield stack.enter_context(Postgres()).url if engine == "postgres" else f"{folder}/flows.db"


@contextmanager
def worker(engine: str, slots: int) -> Iterator[psutil.Process]:
    with database(engine) as url, closing(flows.app):
        flows.app.use(url)
        command = [sys.executable, "-m", "sooner", "worker", "benchmarks.harness.flows:app"]
        command += ["--url", url, "--processes", "1", "--slots", str(slots)]
        first = flows.short.enqueue()
        with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.DEVNULL) as process:
            try:
                first.result(60)
                yield psutil.Process(process.pid)
            finally:
                process.send_signal(signal.SIGTERM)


def cpu_seconds(supervisor: psutil.Process) -> float:
    processes = [supervisor, *supervisor.children(recursive=True)]
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def beside_dbos(engine: str, scale: float) -> Figures:
    """Steps a second in one flow, and the time from a message to the flow's next line."""
    steps, messages = int(2000 * scale), int((10 if engine == "sqlite" else 40) * scale)
    with worker(engine, 4):
        seconds = flows.count.enqueue(steps).result()
        jobs, delays = flows.listen.enqueue_many([()] * messages), []
        wait_for(lambda: jobs[-1].refresh().state == "blocked")
        for job in jobs:
            time.sleep(random.uniform(0.02, 0.1))
            sent_at = time.time()
            job.send("go")
            time.sleep(0.05)  # as DBOS's caller does, between its looks for the result
            delays.append(job.result() - sent_at)
    dbos = next(each for each in CONTENDERS if each.name == f"dbos-{engine}")
    dbos.install()
    with database(engine) as url:
        script = ROOT / "benchmarks/harness/dbos_flows.py"
        command = [dbos.python, "-P", script, url, str(steps), str(messages)]
        theirs = json.loads(subprocess.check_output(command).splitlines()[-1])
    return {
        "steps a second": steps / seconds,
        "steps a second, DBOS": steps / theirs["seconds"],
        "message to next line, median ms": 1000 * statistics.median(delays),
        "message to next line, median ms, DBOS": 1000 * statistics.median(theirs["delays"]),
    }


def join(engine: str, scale: float) -> Figures:
    """A parent that joins its children on one slot."""
    figures = {}
    with worker(engine, 1):
        for count in (int(1000 * scale), int(10_000 * scale)):
            began = time.monotonic()
            assert flows.parent.enqueue(count).result() == sum(range(count))
            figures[f"seconds to join {count:,} children"] = time.monotonic() - began
    return figures


def linear(engine: str, scale: float) -> Figures:
    """A job of many steps on one slot, with a short job always waiting for it."""
    figures = {}
    with worker(engine, 1):
        for count in (int(2500 * scale), int(10_000 * scale)):
            began, job, shorts = time.monotonic(), flows.count.enqueue(count), 0
            while job.refresh().state != "succeeded":
                flows.short.enqueue().result()
                shorts += 1
            figures[f"seconds for {count:,} steps"] = time.monotonic() - began
            figures[f"short jobs run beside {count:,} steps"] = shorts
    return figures


def idle(engine: str, scale: float) -> Figures:
    """The CPU that a worker uses while flows wait, half for a message and half for a time."""
    count, seconds = int(100_000 * scale), 10
    with worker(engine, 4) as supervisor:
        flows.listen.enqueue_many([(86400 if n % 2 else None,) for n in range(count)])
        busy = Selection(states=("ready", "running"))
        wait_for(lambda: not flows.app.store.jobs.find(busy, limit=1), 3600, every=1)
        time.sleep(3)
        before = cpu_seconds(supervisor)
        time.sleep(seconds)
        used = cpu_seconds(supervisor) - before
    return {f"% of a core with {count:,} flows waiting": 100 * used / seconds}


def giving_way(engine: str, scale: float) -> Figures:
    """Jobs of 10 ms, five a second, while each of four slots has a 30 s job of 0.5 s steps."""
    steps = int(60 * scale)
    with worker(engine, 4):
        longs, shorts = flows.long.enqueue_many([(steps,)] * 4), []
        wait_for(lambda: longs[-1].refresh().state == "running")
        while all(job.refresh().state != "succeeded" for job in longs):
            shorts.append(flows.brief.enqueue())
            time.sleep(random.expovariate(5))
        for job in longs + shorts:
            job.result()
        store = flows.app.store.jobs
        waits = [r.started_at - r.enqueued_at for r in store.get_many([j.id for j in shorts])]
        spans = [r.finished_at - r.enqueued_at for r in store.get_many([j.id for j in longs])]
    explained = steps * flows.STEP + len(shorts) * flows.BRIEF / len(longs)
    return {
        "short job's wait, median s": statistics.median(waits),
        "short job's wait, p99 s": statistics.quantiles(waits, n=100, method="inclusive")[-1],
        "slowest long job, over its work and its share of theirs": max(spans) / explained,
    }


def events(engine: str, scale: float) -> Figures:
    """The time from an emit to a reader in another process, at 1,000 events a second."""
    with worker(engine, 1):
        job = flows.talk.enqueue(int(10_000 * scale), 1000)
        delays = [1000 * (time.time() - event.value) for event in job.stream()]
    return {
        "emit to reader, median ms": statistics.median(delays),
        "emit to reader, p99 ms": statistics.quantiles(delays, n=100, method="inclusive")[-1],
    }


def conversation(engine: str, scale: float) -> Figures:
    """A worker's CPU for a chat with replies of 1 kB, where each step gets the whole history."""
    figures = {}
    for turns in (int(60 * scale), int(600 * scale)):
        for pace in ("answered at once", "resumed for each"):
            with worker(engine, 1) as supervisor:
                before, job = cpu_seconds(supervisor), flows.chat.enqueue(turns)
                answers = job.stream()
                for _ in range(turns):
                    while pace == "resumed for each" and job.refresh().state != "blocked":
                        time.sleep(0.002)
                    job.send("say", "hello")
                    next(answers)
                job.result()
                figures[f"CPU s, {turns} turns {pace}"] = cpu_seconds(supervisor) - before
    return figures


MEASURES = {
    each.__name__: each
    for each in (beside_dbos, join, linear, idle, giving_way, events, conversation)
}


def main() -> None:
    parser = parser_for(__doc__, MEASURES)
    parser.add_argument("--engine", type=one_of(ENGINES), action="append")
    options = parser.parse_args()
    engines = options.engine or ENGINES
    logging.getLogger("sooner").setLevel(logging.ERROR)
    describe_machine(engines)
    for name in options.measures or MEASURES:
        results = [MEASURES[name](engine, options.size) for engine in engines]
        rows = [[label, *(figure(each[label]) for each in results)] for label in results[0]]
        print_table([name, *engines], rows)


if __name__ == "__main__":
    main()
