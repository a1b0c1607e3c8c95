"""The app under test. Each run leaves receipts in a file, and returns its last to the store."""

import asyncio
import os
import secrets
import time
from functools import cache
from pathlib import Path

import msgspec
from msgspec import Struct

import sooner
from tests.chaos import clock
from tests.flows.programs import Note, Run, generate

CONCURRENCY = 3
RATE = 20.0
COST = 5
DELAY = 0.3
FLOWS = ("flow", "aflow")
DOOMED = ("raising", "overrunning", "crashing", "stuck")  # tasks that never succeed

clock.follow()
app = sooner.App()


class Call(Struct, array_like=True):
    task: str  # the one that the producer meant
    number: int
    key: str = ""


class Receipt(Struct, array_like=True):
    nonce: str
    job: str
    task: str  # the one that ran
    call: Call
    attempt: int
    worker: int  # the supervisor's process id
    started_at: float  # by the true clock
    finished_at: float
    parents: list[str | None]  # their nonces, as this run saw them
    limits: dict[str, int]  # what it took a share of, and how many may do so at once


class Noted(Struct, array_like=True):
    job: str
    at: float  # by the true clock
    note: Note


@cache
def _appending(file: str) -> int:
    return os.open(file, os.O_WRONLY | os.O_APPEND)


def _work(
    task: str,
    call: Call,
    seconds: float = 0.0,
    parents: list[str | None] | None = None,
    limits: dict[str, int] | None = None,
    job: sooner.CurrentJob | None = None,
) -> Receipt:
    """A run under `limits` goes on while the file `linger` exists, so that a fault can catch it.

    A run of `long` goes on while `stay` exists.
    """
    job, now, nonce = job or sooner.current_job(), clock.true_time(), secrets.token_hex(6)
    run = Receipt(
        nonce, job.id, task, call, job.attempt, os.getppid(), now, now, parents or [], limits or {}
    )
    while True:
        if seconds:
            time.sleep(seconds)
        run.finished_at = clock.true_time()
        os.write(_appending("effects"), msgspec.json.encode(run) + b"\n")
        if not ((limits and Path("linger").exists()) or (task == "long" and Path("stay").exists())):
            return run
        seconds = 0.1


@app.task(name="tiny")
def tiny(call: Call) -> Receipt:
    return _work("tiny", call)


@app.task(name="slow")
def slow(call: Call) -> Receipt:
    """A second run is still going when a frozen worker wakes and reports on the first."""
    return _work("slow", call, 0.1 if sooner.current_job().attempt == 1 else 0.5)


@app.task(name="waiting", queue="gated", timeout=600)
async def waiting(call: Call) -> Receipt:
    await asyncio.sleep(0.005)
    return _work("waiting", call)


@app.task(name="flaky", backoff=0.05)
def flaky(call: Call) -> Receipt:
    if sooner.current_job().attempt == 1:
        raise ValueError("the first attempt fails") if call.number % 2 else sooner.Defer(0.05)
    return _work("flaky", call)


@app.task(name="delayed")
def delayed(call: Call) -> Receipt:
    return _work("delayed", call)


@app.task(name="joined", retries=20, backoff=0.1)  # it reads the store, which may be away
def joined(call: Call) -> Receipt:
    parents = sooner.current_job().parents()
    seen = [parent.result().nonce if parent.state == "succeeded" else None for parent in parents]
    return _work("joined", call, parents=seen)


@app.task(name="folded", coalesce=lambda call: call.key)
def folded(call: Call) -> Receipt:
    return _work("folded", call, 0.02, limits={f"key {call.key}": 1})


@app.task(name="limited", concurrency=CONCURRENCY)
def limited(call: Call) -> Receipt:
    return _work("limited", call, 0.01, limits={"limited": CONCURRENCY})


@app.task(name="exclusive", concurrency=1, timeout=100)  # less than a step of the clock
def exclusive(call: Call) -> Receipt:
    return _work("exclusive", call, limits={"exclusive": 1})


@app.task(name="tenanted", limits=[app.limit("crm", concurrency=1, per_tenant=True)])
def tenanted(call: Call) -> Receipt:
    return _work("tenanted", call, 0.005, limits={f"crm {sooner.current_job().tenant}": 1})


@app.task(name="locking", lock=lambda call: call.key)
def locking(call: Call) -> Receipt:
    return _work("locking", call, 0.005, limits={f"lock {call.key}": 1})


@app.batched(name="batched", max_size=8, concurrency=2, mix_tenants=True, retries=1, backoff=0.05)
def batched(calls: list[Call]) -> list[Receipt]:
    """A call with a bad item raises. The receipt of its last job stands for its concurrency."""
    if any(call.key == "bad" for call in calls):
        raise ValueError("a bad item")
    *others, (last, job) = zip(calls, sooner.current_job().batch, strict=True)
    receipts = [_work("batched", call, job=own) for call, own in others]
    return [*receipts, _work("batched", last, 0.005, limits={"batched": 2}, job=job)]


@app.task(name="child")
def child(flow: str, path: str) -> Receipt:
    return _work("child", Call("child", 0, f"{flow} {path}"))


def _run(call: Call, is_async: bool) -> Run:
    """A flow's program is made from its call's key, so the audit can make it again."""
    job = sooner.current_job().id

    def write(note: Note) -> None:
        line = msgspec.json.encode(Noted(job, clock.true_time(), note))
        os.write(_appending("notes"), line + b"\n")

    return Run(app, generate(call.key, is_async), child, write)


@app.task(name="flow", retries=0)
def flow(call: Call) -> Receipt:
    _run(call, False).main()
    return _work("flow", call)


@app.task(name="aflow", retries=0)
async def aflow(call: Call) -> Receipt:
    await _run(call, True).amain()
    return _work("aflow", call)


tokens = app.limit("tokens", rate=RATE * COST, burst=2 * COST, per_tenant=True)


@app.task(name="costly", limits=[tokens.costing(lambda call: COST)], tenant=lambda call: call.key)
def costly(call: Call) -> Receipt:
    return _work("costly", call)


@app.task(name="rated", rate=RATE)
def rated(call: Call) -> Receipt:
    return _work("rated", call)


@app.task(name="raising", retries=1, backoff=0.05)
def raising(call: Call) -> None:
    raise ValueError("every attempt fails")


@app.task(name="overrunning", retries=0, timeout=0.01)
async def overrunning(call: Call) -> None:
    await asyncio.sleep(600)


@app.task(name="crashing", timeout=100)  # which gives it a process of its own
def crashing(call: Call) -> None:
    os._exit(1)


@app.task(name="long")
def long() -> Receipt:
    return _work("long", Call("long", 0))


@app.task(name="stuck")
def stuck() -> None:
    time.sleep(600)


@app.on_failure
def hear(job: sooner.FailedJob) -> None:
    time.sleep(0.1)  # long enough for some kills to land here
    with Path("failures").open("a") as file:
        file.write(f"{job.id} {job.error.type}\n")


@app.cron("* * * * * *", name="tick")
def tick() -> Receipt:
    return _work("tick", Call("tick", 0))


@app.gate("gated")
def flapping() -> bool:
    return time.time() % 2 < 1.5
