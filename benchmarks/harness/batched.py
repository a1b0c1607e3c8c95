"""The app whose batched tasks are measured."""

import time
from pathlib import Path

import sooner
from benchmarks.harness import stamps

CALL_SECONDS, ITEM_SECONDS = 0.05, 0.0002
SIZE, TOKENS, TOKENS_A_SECOND = 64, 10, 10_000

app = sooner.App()
tokens = app.limit("tokens", rate=TOKENS_A_SECOND, burst=2 * SIZE * TOKENS)


@app.batched(max_size=SIZE)
def together(numbers: list[int]) -> list[int]:
    time.sleep(CALL_SECONDS + ITEM_SECONDS * len(numbers))
    return _marked(numbers)


@app.task
def alone(number: int) -> int:
    return together([number])[0]


@app.batched(max_size=SIZE, limits=[tokens.costing(lambda number: TOKENS)])
def limited(numbers: list[int]) -> list[int]:
    with Path("calls").open("a") as calls:
        print(len(numbers), file=calls)
    return together(numbers)


@app.batched(max_size=100, max_wait=0.05)
def empty(numbers: list[int]) -> list[int]:
    return _marked(numbers)


def _marked(numbers: list[int]) -> list[int]:
    for number in numbers:
        stamps.mark(number)
    return numbers
