"""The app under test. Each result says which run made it, so that the audit can tell runs apart."""

import asyncio
import os
import secrets
import time
from functools import cache

from msgspec import Struct

import sooner

CONCURRENCY = 3
RATE = 20.0
DELAY = 0.3

app = sooner.App()


class Receipt(Struct, array_like=True):
    nonce: str
    job: str
    number: int
    attempt: int
    worker: int  # the supervisor's process id
    started_at: float
    finished_at: float
    parents: list[str | None]  # their nonces, as this run saw them


@cache
def _effects() -> int:
    return os.open("effects", os.O_WRONLY | os.O_APPEND)


def _work(number: int, seconds: float = 0.0, parents: list[str | None] | None = None) -> Receipt:
    job, worker, started_at = sooner.current_job(), os.getppid(), time.time()
    if seconds:
        time.sleep(seconds)
    os.write(_effects(), f"{job.id}\n".encode())
    nonce = secrets.token_hex(6)
    return Receipt(
        nonce, job.id, number, job.attempt, worker, started_at, time.time(), parents or []
    )


@app.task(name="tiny")
def tiny(number: int) -> Receipt:
    return _work(number)


@app.task(name="slow")
def slow(number: int) -> Receipt:
    """A second run is still going when a frozen worker wakes and reports on the first."""
    return _work(number, 0.1 if sooner.current_job().attempt == 1 else 0.5)


@app.task(name="waiting", queue="gated", timeout=600)
async def waiting(number: int) -> Receipt:
    await asyncio.sleep(0.005)
    return _work(number)


@app.task(name="flaky", backoff=0.05)
def flaky(number: int) -> Receipt:
    if sooner.current_job().attempt == 1:
        raise ValueError("the first attempt fails") if number % 2 else sooner.Defer(0.05)
    return _work(number)


@app.task(name="delayed")
def delayed(number: int) -> Receipt:
    return _work(number)


@app.task(name="joined", retries=20, backoff=0.1)  # it reads the store, which may be away
def joined(number: int) -> Receipt:
    parents = sooner.current_job().parents()
    seen = [parent.result().nonce if parent.state == "succeeded" else None for parent in parents]
    return _work(number, parents=seen)


@app.task(name="folded")
def folded(number: int) -> Receipt:
    return _work(number, 0.02)


@app.task(name="limited", concurrency=CONCURRENCY)
def limited(number: int) -> Receipt:
    return _work(number, 0.01)


@app.task(name="rated", rate=RATE)
def rated(number: int) -> Receipt:
    return _work(number)


@app.cron("* * * * * *", name="tick")
def tick() -> Receipt:
    return _work(0)


@app.gate("gated")
def flapping() -> bool:
    return time.time() % 2 < 1.5
