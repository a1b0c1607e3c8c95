"""Steps, run in this process."""

import asyncio
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from datetime import date

import pytest

import sooner
from sooner.core.records import Selection
from sooner.flows.journal import writer
from sooner.testing import run_jobs

on_sqlite = pytest.mark.parametrize("url", ["sqlite"], indirect=True)


@dataclass
class Draft:
    text: str
    due: date


class Row:
    """As an ORM's: not data, but with an id."""

    def __init__(self, name):
        self.id = name


def test_outside_a_job_a_step_is_a_plain_function_and_a_wait_is_an_error():
    @sooner.step
    async def double(n: int) -> int:
        return 2 * n

    assert asyncio.run(double(2)) == 4
    with pytest.raises(sooner.SoonerError, match="there is none here"):
        sooner.sleep(1)


def test_a_finished_step_is_not_run_again_and_comes_back_typed(app):
    calls = []

    @sooner.step
    def draft(n: int) -> Draft:
        calls.append(n)
        return Draft(f"draft {n}", date(2030, 1, n))

    @app.task(retries=1, backoff=0)
    def publish() -> list[Draft]:
        drafts = [draft(1), draft(2)]
        if sooner.current_job().attempt < 3:
            raise OSError
        return drafts

    job = publish.enqueue()
    run_jobs(app)
    assert job.refresh().state == "failed"
    job.retry()
    run_jobs(app)
    assert job.result(0) == [Draft("draft 1", date(2030, 1, 1)), Draft("draft 2", date(2030, 1, 2))]
    assert calls == [1, 2]


def test_each_new_step_gives_a_job_its_retries_back(app):
    calls = Counter()

    @sooner.step
    def flaky(n: int) -> int:
        calls[n] += 1
        if calls[n] == 1 or n == 3:
            raise OSError
        return n

    @app.task(retries=1, backoff=0)
    def work() -> int:
        return sum(map(flaky, range(4)))

    job = work.enqueue()
    run_jobs(app)
    assert job.refresh().state == "failed"
    assert calls == dict.fromkeys(range(4), 2)


@on_sqlite
def test_steps_can_be_added_removed_and_reordered_but_not_retyped(app):
    def named(name, value, type_=str):
        def function():
            return value

        function.__annotations__["return"] = type_
        return sooner.step(name=name, key=[])(function)

    code = [named("a", "old a"), named("b", "old b"), named("c", "old c")]

    @app.task
    def work() -> list[str]:
        try:
            values = [each() for each in code]
        except Exception:
            values = []
        sooner.receive("go")
        return values

    first, second = work.enqueue(), work.enqueue()
    run_jobs(app)
    code[:] = [named("new", "new"), named("c", "new c"), named("a", "new a")]
    first.send("go")
    run_jobs(app)
    assert first.result(0) == ["new", "old c", "old a"]
    code[:] = [named("a", 1, int)]
    second.send("go")
    run_jobs(app)
    with pytest.raises(
        sooner.JobFailed, match="step a has a stored result that must be int, got str"
    ):
        second.result(0)


def test_branches_keep_their_results_when_their_arguments_are_rows(embedded):
    @sooner.step
    async def load(row) -> int:
        return row.id

    async def branch(number: int) -> int:
        for _ in range(number if sooner.current_job().attempt == 1 else 3 - number):
            await asyncio.sleep(0)
        return await load(Row(number))

    @embedded.task
    async def work() -> list[int]:
        ids = await asyncio.gather(*map(branch, range(3)))
        await sooner.asleep(3600)
        return ids

    job = work.enqueue()
    run_jobs(embedded, fast_forward=True)
    assert job.result(0) == [0, 1, 2]


def test_branches_get_their_own_results_whatever_order_they_resume_in(app):
    calls = []

    @sooner.step
    async def fetch(n: int) -> int:
        await asyncio.sleep(0.02 * (3 - n))
        return n

    @sooner.step
    async def square(n: int) -> int:
        calls.append(n)
        return n * n

    @sooner.step
    async def ticket() -> int:
        calls.append(None)
        return len(calls)

    async def branch(n):
        return await square(await fetch(n)), await ticket()

    seen = []

    @app.task
    async def work() -> None:
        seen.append(await asyncio.gather(*map(branch, range(3)), fetch(1), fetch(2)))
        await sooner.asleep(60)

    work.enqueue()
    run_jobs(app, fast_forward=True)
    assert seen[0] == seen[1]
    assert [square for square, _ in seen[1][:3]] == [0, 1, 4]
    assert len(calls) == 6


@on_sqlite
@pytest.mark.parametrize("other", ["suspends", "raises"])
def test_a_running_step_is_stored_when_its_sibling_ends_the_run(app, other):
    calls = []

    @sooner.step
    async def pay() -> str:
        calls.append("pay")
        await asyncio.sleep(0.1)
        return "paid"

    async def sibling():
        if other == "suspends":
            await sooner.asleep(60)
        elif sooner.current_job().attempt == 1:
            raise OSError

    @app.task(retries=1)
    async def work() -> list:
        values = await asyncio.gather(sibling(), pay(), return_exceptions=other == "suspends")
        calls.append(values)
        return values

    job = work.enqueue()
    run_jobs(app, fast_forward=True)
    assert job.result(0) == [None, "paid"]
    assert calls == ["pay", [None, "paid"]]


def test_a_call_that_worked_after_an_exception_of_its_own_class_is_not_made_again(embedded):
    calls = []

    @sooner.step
    def pay(order: int) -> int:
        calls.append(order)
        if len(calls) < 3:

            class Local(ConnectionError): ...

            raise Local
        return len(calls)

    @embedded.task
    def work() -> int:
        receipt = None
        while not receipt:
            with suppress(ConnectionError):
                receipt = pay(7)
        sooner.sleep(60)
        return receipt

    job = work.enqueue()
    run_jobs(embedded, fast_forward=True)
    assert (job.result(0), calls) == (3, [7, 7, 7])


def test_a_call_that_was_tried_until_it_worked_is_not_tried_again(app):
    calls = []

    @sooner.step
    def pay(order: int) -> int:
        calls.append(order)
        if len(calls) < 3:
            raise ConnectionError
        return len(calls)

    @app.task(retries=1)
    def work() -> int:
        while True:
            try:
                receipt = pay(7)
                break
            except ConnectionError:
                sooner.sleep(5)
        if len(calls) == 3 and sooner.current_job().attempt == 3:
            raise OSError
        return receipt

    job = work.enqueue()
    run_jobs(app, fast_forward=True)
    assert (job.result(0), job.attempts, calls) == (3, 4, [7, 7, 7])


@on_sqlite
def test_a_step_within_a_step_is_stored_and_counted_apart(app):
    calls = []

    @sooner.step
    def inner(n: int) -> int:
        calls.append(n)
        return n

    @sooner.step
    def outer() -> int:
        n = inner(1)
        if sooner.current_job().attempt == 1:
            raise OSError
        return n

    @app.task(retries=1)
    def work() -> list[int]:
        values = [outer(), inner(2)]
        sooner.sleep(1)
        return values

    job = work.enqueue()
    run_jobs(app, fast_forward=True)
    assert (job.result(0), calls) == ([1, 2], [1, 2])


def test_a_run_that_has_lost_its_claim_stores_nothing_and_goes_no_further(app):
    passed = []

    @app.task
    def child() -> None: ...

    @sooner.step
    def work_on(spawns: bool) -> int:
        if (attempt := sooner.current_job().attempt) == 1:
            app.store.leases.rescue(1e12)
        if spawns:
            child.enqueue()
        return attempt

    @app.task
    def work(spawns: bool) -> int:
        passed.append(work_on(spawns))
        return passed[-1]

    jobs = work.enqueue_many([(False,), (True,)])
    run_jobs(app, fast_forward=True)
    assert [job.result(0) for job in jobs] == passed == [2, 2]
    assert app.store.jobs.count(Selection(task=child.name)) == 1


@on_sqlite
@pytest.mark.parametrize(
    ("limit", "value", "message"),
    [
        ("MAX_ENTRIES", "x", "at most 3 steps"),
        ("MAX_BYTES", "xx", "past their limit"),
        (None, object(), "cannot be encoded"),
        (None, "x" * (2 << 20), "the limit is"),
    ],
    ids=["steps", "bytes", "type", "size"],
)
def test_what_cannot_be_stored_fails_the_job_at_once(app, monkeypatch, limit, value, message):
    if limit:
        monkeypatch.setattr(writer, limit, 3)
    app.backend.max_payload = 1 << 20

    @sooner.step
    def make():
        return value

    @app.task(retries=5)
    def work() -> None:
        for _ in range(4):
            make()

    job = work.enqueue()
    run_jobs(app, fast_forward=True)
    with pytest.raises(sooner.JobFailed, match=message):
        job.result(0)
    assert job.attempts == 1


def test_the_last_progress_is_kept(app):
    @app.task
    async def work() -> None:
        for n in range(1, 10_001):
            sooner.current_job().report(n / 20_000, f"row {n}\0")
        with pytest.raises(sooner.InvalidInput, match="from 0 to 1"):
            sooner.current_job().report(50)

    job = work.enqueue()
    assert job.refresh().progress is None
    run_jobs(app)
    job.result(0)
    assert (job.progress.fraction, job.progress.message) == (0.5, "row 10000 ")


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
@pytest.mark.parametrize("key", [1, (1, 2)])
def test_branches_keep_their_results_when_their_arguments_have_keys_that_are_not_text(app, key):
    @sooner.step
    async def total(counts: dict) -> int:
        return sum(counts.values())

    async def branch(number: int) -> int:
        for _ in range(number if sooner.current_job().attempt == 1 else 3 - number):
            await asyncio.sleep(0)
        return await total({key: number})

    @app.task
    async def work() -> list[int]:
        totals = await asyncio.gather(*map(branch, range(3)))
        await sooner.asleep(3600)
        return totals

    job = work.enqueue()
    run_jobs(app, fast_forward=True)
    assert job.result(0) == [0, 1, 2]


@pytest.mark.parametrize(
    ("error", "attribute"),
    [
        (FileNotFoundError(2, "No such file", "a.txt"), "filename"),
        (UnicodeDecodeError("utf-8", b"\xff", 0, 1, "invalid start byte"), "reason"),
        (ImportError("it is missing", name="numpy"), "name"),
    ],
)
def test_a_built_in_exception_is_the_same_on_a_resume(embedded, error, attribute):
    @sooner.step
    def fail() -> None:
        raise error

    @embedded.task
    def work():
        try:
            fail()
        except type(error) as caught:
            sooner.sleep(3600)
            return [str(caught), getattr(caught, attribute)]

    job = work.enqueue()
    run_jobs(embedded, fast_forward=True)
    assert job.result(0) == [str(error), getattr(error, attribute)]
