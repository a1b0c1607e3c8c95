"""Branches, races, pools and timeouts come out the same on a resume."""

import asyncio
import itertools
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from contextvars import copy_context
from threading import Event

import anyio
import pytest

import sooner
from sooner.flows.order import turns
from sooner.testing import run_jobs
from tests.flows.clock import skip


def resumed(app, code):
    """Run async code in a flow that is then resumed, and return what it gave, twice alike."""
    seen = []

    @app.task(name="flow", retries=0)
    async def flow() -> None:
        seen.append(await code())
        await sooner.asleep(3600)

    job = flow.enqueue()
    run_jobs(app, fast_forward=True)
    job.result(0)
    assert len(seen) > 1
    assert seen == [seen[0]] * len(seen)
    return seen[0]


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


def test_equal_calls_in_two_branches_keep_their_own_results(app):
    grants, machines = [], itertools.count()

    @sooner.step
    async def check(user: str) -> None:
        await until(lambda: user == "second" or grants)

    @sooner.step
    async def create(size: str) -> int:
        return next(machines)

    @sooner.step
    async def grant(user: str, machine: int) -> None:
        grants.append((user, machine))

    async def provide(user):
        await check(user)
        await grant(user, machine := await create("small"))
        return machine

    assert resumed(app, lambda: asyncio.gather(provide("first"), provide("second"))) == [1, 0]
    assert grants == [("second", 0), ("first", 1)]


async def with_timeout(work):
    async with asyncio.timeout(60):
        return await work()


async def with_anyio(work):
    with anyio.fail_after(60):
        return await work()


@pytest.mark.parametrize(
    "bounded", [with_timeout, with_anyio, lambda work: asyncio.wait_for(work(), 60)]
)
def test_a_call_that_timed_out_times_out_again_without_running(app, bounded):
    started = []

    @sooner.step
    async def pay(provider: str) -> str:
        started.append(provider)
        if started == ["primary"]:
            skip(60)
            await asyncio.Event().wait()
        return provider

    async def code():
        try:
            paid = await bounded(lambda: pay("primary"))
        except TimeoutError:
            paid = await pay("backup")
        return paid, await pay("later")

    assert resumed(app, code) == ("backup", "later")
    assert started == ["primary", "backup", "later"]


@pytest.mark.parametrize("on_threads", [False, True])
def test_the_first_of_two_steps_stays_the_first(app, on_threads):
    booked, first_is_booked = [], Event()

    def quote(airline: str) -> str:
        assert airline == "fast" or first_is_booked.wait(30)
        return airline

    async def aquote(airline: str) -> str:
        return await asyncio.to_thread(quote, airline)

    @sooner.step
    async def book(airline: str) -> None:
        booked.append(airline)
        first_is_booked.set()

    ask, aask = sooner.step(quote), sooner.step(aquote)

    async def code():
        calls = [asyncio.to_thread(ask, a) if on_threads else aask(a) for a in ("slow", "fast")]
        quotes = asyncio.as_completed([asyncio.ensure_future(call) for call in calls])
        await book(first := await next(quotes))
        return first, await next(quotes)

    assert resumed(app, code) == ("fast", "slow")
    assert booked == ["fast"]


def test_the_first_of_two_threads_of_a_sync_flow_stays_the_first(app, monkeypatch):
    seen, one_has_come = [], Event()
    # A thread's turn is timed, so stop its clock until the flow has seen which thread came first.
    monkeypatch.setattr(turns, "monotonic", lambda: len(seen))

    @sooner.step
    def quote(airline: str) -> str:
        assert airline == "fast" or one_has_come.wait(30)
        return airline

    @app.task
    def work() -> None:
        with ThreadPoolExecutor() as pool:
            calls = [pool.submit(copy_context().run, quote, a) for a in ("slow", "fast")]
            seen.append(next(as_completed(calls)).result())
            one_has_come.set()
        sooner.sleep(3600)

    work.enqueue()
    run_jobs(app, fast_forward=True)
    assert seen == ["fast", "fast"]


@pytest.mark.parametrize("timer", [sooner.asleep, asyncio.sleep])
@pytest.mark.parametrize("in_time", [False, True])
def test_a_race_of_a_message_and_a_sleep_keeps_its_winner(app, timer, in_time):
    winners = []

    @app.task
    async def work() -> list:
        message = asyncio.ensure_future(sooner.areceive("go"))
        sleep = asyncio.ensure_future(timer(3600))
        await asyncio.wait([message, sleep], return_when=asyncio.FIRST_COMPLETED)
        winners.append("message" if message.done() else "sleep")
        message.cancel()
        sleep.cancel()
        return [await sooner.areceive("go"), await sooner.areceive("end")]

    job = work.enqueue()
    run_jobs(app, fast_forward=not in_time)
    for name, value in [("go", 1), ("go", 2), ("end", 3)]:
        job.send(name, value)
        run_jobs(app)
    assert job.result(0) == [2 if in_time else 1, 3]
    assert set(winners) == {"message" if in_time else "sleep"}


def test_a_timeout_around_a_receive_ends(app):
    async def code():
        with suppress(TimeoutError):
            return await asyncio.wait_for(sooner.areceive("go"), 3600)
        return "timed out"

    assert resumed(app, code) == "timed out"


class Client:
    pass


@pytest.mark.parametrize("last_step_raises", [False, True])
def test_a_pool_sends_each_item_once(app, last_step_raises):
    sent = Counter()

    @sooner.step
    async def send(client: Client, to: int) -> None:
        await asyncio.sleep(to % 3 / 1000)
        sent[to] += 1

    @sooner.step
    async def finish() -> None:
        assert not last_step_raises

    @app.task(retries=3)
    async def work() -> None:
        items, client = list(range(100)), Client()

        async def drain():
            while items:
                await send(client, items.pop())

        await asyncio.gather(*(drain() for _ in range(4)))
        await finish()
        await sooner.asleep(3600)

    job = work.enqueue()
    run_jobs(app, fast_forward=True)
    assert sent == dict.fromkeys(range(100), 1)
    assert (job.refresh().state, job.attempts) == (
        ("failed", 4) if last_step_raises else ("succeeded", 2)
    )


@pytest.mark.parametrize("change", ["add", "remove"])
def test_a_step_can_be_added_to_or_removed_from_each_branch(app, change):
    calls, audited = [], [change == "remove"]

    def named(name):
        async def function(n: int) -> int:
            calls.append((name, n))
            await asyncio.sleep((3 - n) / 200)
            return n

        return sooner.step(name=name)(function)

    audit, fetch = named("audit"), named("fetch")

    async def branch(n):
        if audited[0]:
            await audit(n)
        return await fetch(n)

    @app.task
    async def work() -> list[int]:
        values = await asyncio.gather(*map(branch, range(3)))
        await sooner.areceive("go")
        await sooner.asleep(3600)
        return values

    job = work.enqueue()
    run_jobs(app)
    audited[0] = not audited[0]
    job.send("go")
    run_jobs(app, fast_forward=True)
    assert job.result(0) == [0, 1, 2]
    assert sorted(calls) == [(name, n) for name in ("audit", "fetch") for n in range(3)]


@pytest.mark.parametrize("stall", [None, "at the first call", "before any has woken"])
def test_branches_that_sleep_before_the_first_call_may_wake_in_any_order(embedded, stall):
    ended = []

    @sooner.step
    async def fetch(n: int) -> int:
        await asyncio.sleep(0.03)
        return n

    async def branch(n, order):
        await asyncio.sleep(0.005 * (1 + order.index(n)))
        if n == 3 and stall == "at the first call":
            time.sleep(0.03)  # the other timers are then overdue, and its step must wait
        ended.append(await fetch(n))

    async def code():
        ended.clear()
        order = [3, 1, 0, 2] if sooner.current_job().attempt == 1 else [0, 2, 1, 3]
        branches = asyncio.gather(*(branch(n, order) for n in range(4)))
        await asyncio.sleep(0)
        if order[0] == 3 and stall == "before any has woken":
            time.sleep(0.03)  # all wake at once, so the journal gets no timer
        await branches
        return list(ended)

    assert sorted(resumed(embedded, code)) == [0, 1, 2, 3]


@pytest.mark.parametrize("depth", [1, 3])
@pytest.mark.parametrize("slow_attempt", [1, 2])
def test_a_timeout_that_is_due_before_the_first_call_comes_out_the_same(
    embedded, depth, slow_attempt
):
    calls = []

    @sooner.step
    async def pay(provider: str) -> str:
        calls.append(provider)
        return provider

    async def nested(depth):
        return (await asyncio.gather(nested(depth - 1)))[0] if depth else await pay("primary")

    async def code():
        try:
            async with asyncio.timeout(0.2):
                time.sleep(0.21 * (sooner.current_job().attempt == slow_attempt))  # a busy loop
                return await nested(depth)
        except TimeoutError:
            return await pay("backup")

    assert calls.count(resumed(embedded, code)) == 1
    assert calls.count("primary") <= 1


def test_a_thread_that_is_done_at_once_on_a_resume_still_waits_its_turn(embedded):
    class AtOnce(ThreadPoolExecutor):
        def submit(self, *call):
            future = super().submit(*call)
            if sooner.current_job().attempt > 1:
                future.exception()
            return future

    ended, fast_has_ended = [], Event()
    slow = sooner.step(name="slow")(lambda: fast_has_ended.wait(30))

    @sooner.step
    async def fast() -> None: ...

    async def on_a_thread(pool):
        await asyncio.get_running_loop().run_in_executor(pool, copy_context().run, slow)
        ended.append("slow")

    async def on_the_loop():
        await fast()
        ended.append("fast")
        fast_has_ended.set()

    async def code():
        ended.clear()
        with AtOnce() as pool:
            await asyncio.gather(on_the_loop(), on_a_thread(pool))
        return list(ended)

    assert resumed(embedded, code) == ["fast", "slow"]


def test_an_event_after_a_timeout_is_not_repeated_when_a_resume_gets_further_inside_it(app):
    runs = itertools.count()

    @sooner.step
    async def pay(provider: str) -> None:
        pass

    @app.task(retries=0)
    async def flow() -> None:
        await pay("first")
        with suppress(TimeoutError):
            async with asyncio.timeout(0.01):
                if next(runs) == 0:
                    await asyncio.Future()  # I/O that hangs only once
                await pay("card")
        sooner.current_job().emit("late")
        await pay("other")
        await pay("card")
        await sooner.asleep(3600)

    job = flow.enqueue()
    run_jobs(app, fast_forward=True)
    job.result(0)
    assert next(runs) > 1
    assert [event.value for event in job.stream()] == ["late"]
