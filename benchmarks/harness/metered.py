"""The app of `benchmarks.limits`."""

import asyncio

import sooner
from benchmarks.harness import stamps

RATE, BURST = 10_000, 3000
SLOW_RATE, LARGE = 1500, 6400

app = sooner.App()
tokens = app.limit("tokens", rate=RATE, burst=BURST)
slow = app.limit("slow", rate=SLOW_RATE, burst=LARGE)


@app.task(name="ask", limits=[tokens.costing(lambda number, cost: cost)])
def ask(number: int, cost: int) -> None:
    stamps.mark(number)


@app.task(name="ask_slowly", limits=[slow.costing(lambda number, cost: cost)])
def ask_slowly(number: int, cost: int) -> None:
    stamps.mark(number)


@app.task(name="linger")
async def linger(number: int) -> None:
    stamps.mark(number)
    await asyncio.sleep(3600)
