"""Flows: the cost of a step, a message, a join and an event."""

import json
import random
import statistics
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks.harness import flows
from benchmarks.harness.bench import Bench, Figures, median_and_p99
from benchmarks.harness.solo import Solo
from benchmarks.harness.trial import ROOT, Trial
from benchmarks.peers.contenders import CONTENDERS


@contextmanager
def _worker(bench: Bench, slots: int) -> Iterator[Solo]:
    with Solo(bench, 1, "app", flows) as trial:
        trial.work(f"--processes 1 --slots {slots}")
        trial.finish(flows.short.enqueue())
        yield trial


def _counts(bench: Bench) -> tuple[int, int]:
    """Return how many steps and messages to time. On SQLite, DBOS takes a second a message."""
    return bench.sized(2000), bench.sized(10 if bench.engine == "sqlite" else 40)


def _one_flow(bench: Bench) -> Figures:
    steps, messages = _counts(bench)
    with _worker(bench, 4) as trial:
        yield "steps/s", steps / trial.finish(flows.count.enqueue(steps))
        jobs, delays = flows.listen.enqueue_many([()] * messages), []
        trial.wait(lambda: jobs[-1].refresh().state == "blocked")
        for job in jobs:
            time.sleep(random.uniform(0.02, 0.1))
            sent_at = time.time()
            job.send("go")
            time.sleep(0.05)  # as DBOS's caller does, between its looks for the result
            delays.append(trial.finish(job) - sent_at)
        yield "message to next line, median ms", 1000 * statistics.median(delays)


def beside_dbos(bench: Bench) -> Figures:
    """Steps a second, and from a message to the next line. --only may leave DBOS out."""
    ours = dict(_one_flow(bench))
    yield from ours.items()
    dbos = next(each for each in CONTENDERS if each.name == f"dbos-{bench.engine}")
    if dbos.name not in bench.peers:
        return
    dbos.install()
    steps, messages = _counts(bench)
    with Trial(bench.servers, bench.engine, 1) as trial:
        script = ROOT / "benchmarks/harness/dbos_flows.py"
        command = [dbos.python, "-P", script, trial.url, str(steps), str(messages)]
        theirs = json.loads(subprocess.check_output(command).splitlines()[-1])
    yield "DBOS: steps/s", steps / theirs["seconds"]
    yield "DBOS: message to next line, median ms", 1000 * statistics.median(theirs["delays"])
    yield "steps/s over DBOS's", ours["steps/s"] * theirs["seconds"] / steps


def many_flows(bench: Bench) -> Figures:
    """Steps a second of 32 flows at once in two processes, and the worker's connections."""
    count = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()"
    with Solo(bench, 1, "app", flows) as trial:
        trial.work("--processes 2 --slots 16")
        db = trial.app.store.db
        for name, task, size in (("empty", flows.count, 300), ("enqueuing", flows.spawn, 30)):
            steps, began, most = bench.sized(size), time.monotonic(), 0
            jobs = task.enqueue_many([(steps,)] * 32)
            while trial.count("ready", "running"):
                if db.on_server:  # less this process's one connection
                    most = max(most, db.value(f"{count} AND backend_type = 'client backend'") - 1)
                time.sleep(0.02)
            seconds = time.monotonic() - began
            assert all(job.refresh().state == "succeeded" for job in jobs)
            yield f"{name} steps/s", 32 * steps / seconds
            if db.on_server:
                yield f"{name} steps, most connections seen", most


def join(bench: Bench) -> Figures:
    """A parent joins its children on one slot."""
    with _worker(bench, 1) as trial:
        for count in bench.sizes(1000, 10_000):
            began = time.monotonic()
            assert trial.finish(flows.parent.enqueue(count)) == sum(range(count))
            yield f"{count:,} children, s", time.monotonic() - began


def events(bench: Bench) -> Figures:
    """The time from an emit to a reader in another process, at 1,000 events a second."""
    with _worker(bench, 1):
        job = flows.talk.enqueue(bench.sized(10_000), 1000)
        yield from median_and_p99("emit to reader", [time.time() - e.value for e in job.stream()])


def conversation(bench: Bench) -> Figures:
    """A worker's CPU for a chat with replies of 1 kB, where each step gets the whole history."""
    for turns in bench.sizes(60, 600):
        for pace in ("answered at once", "resumed for each"):
            with _worker(bench, 1) as trial:
                before, job = trial.cpu_seconds(), flows.chat.enqueue(turns)
                answers = job.stream()
                for _ in range(turns):
                    while pace == "resumed for each" and job.refresh().state != "blocked":
                        time.sleep(0.002)
                    job.send("say", "hello")
                    next(answers)
                trial.finish(job)
                yield f"{turns} turns {pace}, s of CPU", trial.cpu_seconds() - before


MEASURES = beside_dbos, many_flows, join, events, conversation
