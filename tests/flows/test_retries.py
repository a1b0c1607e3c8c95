"""What a retry runs again, and what it leaves as the flow saw it."""

import asyncio
import threading
from collections import Counter
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest
import requests

import sooner
from sooner.testing import run_jobs


@pytest.fixture
def shop():
    """Steps that note their calls. Each fails as many times as `failures` says."""

    class Shop:
        calls, failures = [], Counter()

    def named(name):
        def function() -> str:
            Shop.calls.append(name)
            if Shop.calls.count(name) <= Shop.failures[name]:
                raise ConnectionError(name)
            return name

        return staticmethod(sooner.step(name=name)(function))

    Shop.reserve, Shop.charge, Shop.release = map(named, ("reserve", "charge", "release"))
    return Shop


@pytest.mark.parametrize("failing", ["step", "own code"])
def test_a_flow_that_has_reacted_to_an_error_fails_until_it_is_restarted(app, shop, failing):
    shop.failures["charge"] = failing == "step"

    @app.task(retries=3)
    def sell() -> str:
        shop.reserve()
        try:
            if failing == "own code" and sooner.current_job().attempt == 1:
                raise ConnectionError
            return shop.charge()
        except ConnectionError:
            shop.release()
            raise

    job = sell.enqueue()
    run_jobs(app, fast_forward=True)
    assert (job.refresh().state, job.attempts, job.error.type) == ("failed", 1, "ConnectionError")
    job.retry()
    run_jobs(app, fast_forward=True)
    assert job.refresh().state == "failed"
    assert "restart=True" in job.error.message
    assert shop.calls[-1] == "release"
    job.retry(restart=True)
    run_jobs(app)
    assert (job.result(0), shop.calls[-3:]) == ("charge", ["release", "reserve", "charge"])


def test_a_steps_own_retries_come_before_the_flow_sees_anything(app):
    calls = []

    @sooner.step(retries=2, retry_on=ConnectionError)
    def charge(error: str) -> int:
        calls.append(error)
        if error != "twice" or calls.count(error) < 3:
            raise ValueError if error == "other" else ConnectionError
        return len(calls)

    @app.task(retries=0)
    def sell() -> int:
        for error in ("always", "other"):
            with suppress(ConnectionError, ValueError):
                charge(error)
        return charge("twice")

    job = sell.enqueue()
    run_jobs(app, fast_forward=True, resume_every_step=True)
    assert (job.result(0), Counter(calls)) == (7, {"always": 3, "other": 1, "twice": 3})


@pytest.mark.parametrize("failing", ["step", "child"])
def test_a_caught_exception_stays_through_retries(app, shop, failing):
    shop.failures.update(charge=1, release=1)
    child = app.task(name="child", retries=0)(lambda: shop.charge())

    @app.task(retries=0)
    def sell() -> list[str]:
        try:
            paid = shop.charge() if failing == "step" else child.call()
        except (ConnectionError, sooner.JobFailed):
            paid = shop.reserve()
        return [paid, shop.release()]

    job = sell.enqueue()
    run_jobs(app)
    job.retry()
    run_jobs(app)
    assert job.result(0) == ["reserve", "release"]
    assert shop.calls == ["charge", "reserve", "release", "release"]


@pytest.mark.parametrize("raised", [sooner.Retry, sooner.Defer, ValueError])
def test_an_exception_that_is_turned_into_another_is_retried(embedded, shop, raised):
    shop.failures["charge"] = 1

    @embedded.task
    def sell() -> str:
        try:
            return shop.charge()
        except ConnectionError:
            raise raised(1)  # noqa: B904

    job = sell.enqueue()
    run_jobs(embedded, fast_forward=True)
    assert job.result(0) == "charge"


@pytest.mark.parametrize("cause", ["timeout", "sibling", "own code"])
def test_a_step_that_was_cancelled_as_the_attempt_failed_runs_again(embedded, cause):
    def first():
        return sooner.current_job().attempt == 1

    @sooner.step
    async def slow() -> str:
        await asyncio.sleep(3600 * first())
        return "done"

    @sooner.step
    async def flaky() -> None:
        assert not (first() and cause == "sibling")

    @embedded.task(retries=1)
    async def work() -> str:
        async with asyncio.timeout(None) as timeout, asyncio.TaskGroup() as group:
            task = group.create_task(slow())
            await group.create_task(flaky())
            assert not (first() and cause == "own code")
            if first() and cause == "timeout":
                timeout.reschedule(0)
        return task.result()

    job = work.enqueue()
    run_jobs(embedded, fast_forward=True)
    assert (job.result(0), job.attempts) == ("done", 2)


def test_a_step_with_a_new_key_in_each_attempt_runs_out_of_retries(embedded):
    note = sooner.step(name="note", key=["n"])(lambda n: None)

    @embedded.task(retries=2)
    def work() -> None:
        note(sooner.current_job().attempt)
        raise OSError

    job = work.enqueue()
    run_jobs(embedded, fast_forward=True)
    assert (job.refresh().state, job.attempts) == ("failed", 3)


def test_a_step_that_is_run_again_does_not_undo_what_it_reacted_to(embedded, shop):
    shop.failures["charge"] = 1

    @sooner.step(retries=1)
    def sell() -> str:
        shop.reserve()
        try:
            return shop.charge()
        except ConnectionError:
            shop.release()
            raise

    job = embedded.task(name="work")(lambda: sell()).enqueue()
    run_jobs(embedded, fast_forward=True)
    assert (job.refresh().state, shop.calls) == ("failed", ["reserve", "charge", "release"])


@pytest.mark.parametrize("retried", ["all", "newest first"])
def test_a_retried_flow_keeps_the_arguments_that_it_was_coalesced_with(app, retried):
    from sooner.core.records import Selection

    published, down = [], [True]
    build = sooner.step(name="build")(lambda version: f"image {version}")

    @sooner.step
    def publish(version: int, image: str) -> None:
        assert not down
        published.append((version, image))

    @app.task(retries=0, coalesce=lambda version: "release")
    def release(version: int) -> None:
        publish(version, build(version))

    jobs = [release.enqueue(version) for version in (1, 2, 3)]
    run_jobs(app)
    down.clear()
    if retried == "all":
        app.store.control.retry(Selection())
    else:
        jobs[2].retry()
        jobs[0].retry()
    run_jobs(app)
    assert published == [(3, "image 3")] * (1 if retried == "all" else 2)
    assert jobs[0].result(0) is jobs[2].result(0) is None


@pytest.fixture
def busy_once():
    statuses = [200, 429]

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(statuses.pop())
            self.send_header("Retry-After", "30")
            self.end_headers()

        def log_message(self, *_): ...

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("make", [httpx.Client, requests.Session])
def test_a_flow_can_read_the_response_of_a_caught_error_on_a_resume(app, busy_once, make):
    @sooner.step
    def fetch(client) -> int:
        (response := client.get(busy_once)).raise_for_status()
        return response.status_code

    @app.task(retries=0)
    def work() -> int:
        with closing(make()) as client:
            while True:
                try:
                    return fetch(client)
                except (httpx.HTTPStatusError, requests.HTTPError) as error:
                    assert error.response.status_code == 429
                    sooner.sleep(int(error.response.headers["retry-after"]))

    job = work.enqueue()
    run_jobs(app, fast_forward=True)
    assert job.result(0) == 200


def test_reading_what_was_not_stored_of_an_exception_says_so(embedded):
    @sooner.step
    def fail() -> None:
        error = OSError()
        error.lock = threading.Lock()
        raise error

    @embedded.task
    def work() -> None:
        try:
            fail()
        except OSError as error:
            error.lock.acquire()
            sooner.sleep(60)

    job = work.enqueue()
    run_jobs(embedded, fast_forward=True)
    assert (job.refresh().error.type, "lock" in job.error.message) == ("StepChanged", True)


@pytest.mark.parametrize("reacts", [None, "in its branch", "in the task"])
def test_the_next_call_in_a_pool_is_no_reaction_to_a_failure(embedded, reacts):
    calls = Counter()
    release = sooner.step(name="release")(lambda: None)

    @sooner.step
    async def send(n: int) -> int:
        calls[n] += 1
        await asyncio.sleep(0.05 * (n == 2))  # so that it ends after the call that follows 3
        assert (n, calls[n]) != (3, 1)
        return n

    @embedded.task(retries=1)
    async def work() -> list[int]:
        room = asyncio.Semaphore(2)

        async def pooled(n):
            async with room:
                try:
                    return await send(n)
                except AssertionError as error:
                    failure = error
                if reacts == "in its branch":
                    release()
                raise failure

        values = await asyncio.gather(*map(pooled, range(8)), return_exceptions=bool(reacts))
        if reacts == "in the task":
            release()
        if reacts:
            raise values[3]
        return values

    job = work.enqueue()
    run_jobs(embedded, fast_forward=True)
    if reacts:
        assert (job.refresh().state, job.attempts) == ("failed", 1)
    else:
        assert (job.result(0), calls) == (list(range(8)), dict.fromkeys(range(8), 1) | {3: 2})
