"""Flows that 0.2 begins and today's code ends. It is copied into a project, beside `shop`.

Every run of a step makes a value of its own, so a repeat or a swap shows in what a flow sees.
"""

import asyncio
import contextvars
import dataclasses
import datetime
import decimal
import inspect
import json
import secrets
import threading
from concurrent.futures import ThreadPoolExecutor

from shop import HERE, app, note

import sooner

CASES = {}
ROUNDS = 3


def upgraded():
    return (HERE / "upgraded.allowed").exists()


def made(label):
    value = f"{label}:{secrets.token_hex(4)}"
    note(f"{sooner.current_job().id} made", value)
    return value


def saw(place, value):
    note(f"{sooner.current_job().id} saw", json.dumps([place, value]))
    return value


def case(body=None, **options):
    """Make a task of the body and some more rounds, each with a wait and an equal new step."""
    if body is None:
        return lambda body: case(body, **options)

    def flow(text: str = "") -> None:
        saw("body", body(*[text] * bool(text)))
        for number in range(ROUNDS):
            saw(f"message {number}", sooner.receive("go"))
            saw(f"round {number}", draw("a"))

    async def aflow() -> None:
        saw("body", await body())
        for number in range(ROUNDS):
            saw(f"message {number}", await sooner.areceive("go"))
            saw(f"round {number}", await adraw("a"))

    function = aflow if inspect.iscoroutinefunction(body) else flow
    CASES[body.__name__] = app.task(name=body.__name__, **{"retries": 0} | options)(function)
    return body


class Declined(Exception):
    def __init__(self, code):
        super().__init__(f"declined with {code}")
        self.code = code


@sooner.step
def draw(label, *others, **named) -> str:
    return made(label)


@sooner.step
async def adraw(label, seconds=0.0) -> str:
    await asyncio.sleep(seconds)
    return made(label)


@sooner.step
def decline() -> None:
    raise Declined(made("code"))


@sooner.step
def mended(label) -> str:
    if label == "a" and not upgraded():
        raise ConnectionError
    return made(label)


@sooner.step
async def amended(label) -> str:
    return mended.__wrapped__(label)


@app.task(retries=0)
def child(size: int) -> str:
    if size < 0:
        raise ValueError("no size")
    return "x" * size


@app.task
def late_child() -> str:
    return sooner.receive("end")


@sooner.step
def spawn(*sizes) -> list[sooner.Job[str]]:
    return child.enqueue_many([(size,) for size in sizes])


@case
def sleeping():
    first = saw("first", draw("a"))
    sooner.sleep(0)
    sooner.sleep(3600)
    return [first, draw("b")]


@case
def sleep_made_longer():
    sooner.sleep(3600 if upgraded() else 0)
    sooner.sleep(7200)
    return draw("b")


@case
def message_handed_over():
    return [saw("first", draw("a")), sooner.receive("early")]


@case
def message_in_the_mailbox():
    return [sooner.receive("end"), sooner.receive("early")]


@case
def timed_out():
    try:
        return sooner.receive("end", timeout=0)
    except TimeoutError:
        return [saw("first", draw("a")), sooner.receive("end")]


@case
def joined_small_and_large():
    return [[len(text) for text in sooner.join(spawn(size, 1))] for size in (2, 100_000)]


@sooner.step
def spawn_late() -> list[sooner.Job[str]]:
    return [child.enqueue(1), late_child.using(id="late child").enqueue()]


@case
def joining():
    return sooner.join(spawn_late())


@case
async def joined_twice():
    children = spawn(1)
    return [await sooner.ajoin(children), await adraw("a"), await sooner.ajoin(children)]


@case
def caught_failed_child():
    try:
        return sooner.join(spawn(1, -1))
    except sooner.JobFailed as error:
        return [error.error_type, draw("b")]


@case
def caught_exception():
    try:
        return decline()
    except Declined as error:
        return [error.code, str(error), draw("b")]


@case
def equal_calls():
    return [draw("a") for _ in range(12)]


@case
async def equal_calls_awaited_backwards():
    first, second = adraw("a"), adraw("a")
    return [await second, await first]


async def branch(label, seconds):
    return [await adraw(label, seconds), await adraw(f"{label}2")]


@case
async def distinct_branches():
    return await asyncio.gather(branch("b", 0.03), branch("c", 0), adraw("d"), adraw("d"))


async def equal_branch(name, late):
    await asyncio.sleep(0.05 * late)
    return saw(name, await adraw("b"))


@case
async def equal_branches():
    return await asyncio.gather(equal_branch("x", upgraded()), equal_branch("y", not upgraded()))


@case
async def branches_that_wait_alike():
    return await asyncio.gather(sooner.areceive("end"), sooner.areceive("end"))


@case
async def race():
    tasks = [asyncio.ensure_future(adraw(*call)) for call in (("slow", 7), ("fast", 0))]
    [winner], [loser] = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    loser.cancel()
    return [winner.result(), await adraw("b")]


COMPLETED = []


@sooner.step
async def adraw_in_turn(label, turn) -> str:
    while len(COMPLETED) < turn:
        await asyncio.sleep(0.001)
    await asyncio.sleep(0.002)  # so that no two are stored with the same time
    return made(label)


@case
async def order_of_completion():
    COMPLETED.clear()
    calls = [adraw_in_turn("b", 2), adraw_in_turn("c", 0), adraw_in_turn("d", 1)]
    for each in asyncio.as_completed(calls):
        COMPLETED.append(await each)
    return COMPLETED


@sooner.step
def outer(label) -> list[str]:
    return [saw(f"within {label}", draw("inner")), mended(label)]


@case
def nested():
    return [outer("b"), outer("c")]


@case
def nested_and_failed():
    first = [outer("b"), outer("a")]
    sooner.receive("end")
    return [first, outer("c")]


TRIES = []


@sooner.step(**{"retries": 1, "backoff": 0} if upgraded() else {})
def outer_with_retries() -> str:
    TRIES.append(value := saw("within", draw("inner")))
    if len(TRIES) < 2:
        raise ConnectionError
    return value


@case
def nested_and_given_retries():
    return outer_with_retries()


@case
async def in_threads():
    calls = [asyncio.to_thread(draw, "b"), asyncio.to_thread(draw, "c"), adraw("d")]
    return [await asyncio.gather(*calls), await asyncio.to_thread(draw, "e")]


@case
def pool_that_failed():
    last = threading.Event()

    def call(label):
        if label == "a" and not upgraded():
            last.wait()  # so that 0.2 stores the other calls, and nothing of this one
        value = saw(label, mended(label))
        if label == "d":
            last.set()
        return value

    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(contextvars.copy_context().run, call, label) for label in "abcd"]
    return [future.result() for future in futures]


class Account:
    def __init__(self, id):
        self.id, self.lock = id, threading.Lock()

    @sooner.step
    def charge(self, label) -> str:
        return made(f"{label}{self.id}")


@dataclasses.dataclass
class Point:
    x: int
    y: decimal.Decimal


@case
def methods_and_objects():
    data = [Point(1, decimal.Decimal("1.5")), datetime.date(2020, 1, 2), {2, 1}, {1: b"x"}]
    others = [draw("b", threading.Lock(), by=Account(3)), draw("c", *data), draw("d", 1 << 80)]
    return [Account(1).charge("b"), Account(2).charge("b"), *others, draw("e", spawn(1))]


@case
def long_arguments():
    numbers = list(range(5000))
    return [draw("b", "é" * 50_000), draw("c", numbers), draw("d", dict.fromkeys(numbers))]


@case
def changed_argument():
    return [saw("first", draw("b", upgraded())), draw("b", "other")]


@case
def reordered_calls():
    return {label: draw(label) for label in ("cb" if upgraded() else "bc")}


@case(coalesce=lambda text: "key")
def coalesced(text):
    return [text, draw(text)]


@case
def failed():
    return [saw("first", mended("b")), mended("a")]


@case(retries=1, backoff=3600)
def backing_off():
    return [saw("first", mended("b")), mended("a")]


@case(retries=1, backoff=3600)
async def branch_that_failed():
    return await asyncio.gather(amended("a"), amended("b"), adraw("c", 0.02))


@case
def cancelled():
    first = saw("first", draw("a"))
    try:
        sooner.receive("never")
    except sooner.Cancelled:
        saw("clean-up", draw(first))
        raise
