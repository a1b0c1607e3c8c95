"""Which stored result a call gets, and which calls are refused."""

import asyncio
import contextvars
import functools
import io
import multiprocessing
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import date
from pathlib import Path

import numpy
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sooner
from sooner.testing import run_jobs


@dataclass
class Approve:
    order: object


@dataclass
class Reject:
    order: object


class Model(pydantic.BaseModel):
    name: str


class Row:
    """As an ORM's: not data, but with an id."""

    def __init__(self, name):
        self.id = name


def deploy(app, before, after, **options):
    """Suspend a flow at the end of `before`, and resume it with `after` as its code."""
    code = [before]

    @app.task(name="flow", **options)
    def flow():
        value = code[0]()
        sooner.receive("go")
        return value

    job = flow.enqueue()
    run_jobs(app)
    code[0] = after
    job.send("go")
    run_jobs(app)
    return job.refresh()


@pytest.fixture
def llm():
    def llm(prompt):
        calls.append(prompt)
        return f"answer to {prompt}"

    calls = llm.calls = []
    return llm


def test_a_reworded_call_never_gets_the_result_of_one_that_was_dropped(app, llm):
    ask = sooner.step(llm)
    job = deploy(app, lambda: [ask("private notes"), ask("draft reply")], lambda: [ask("a reply")])
    assert job.error.type == "StepChanged"
    assert all(part in job.error.message for part in ("llm", "'prompt'", "key=", "restart=True"))
    assert llm.calls == ["private notes", "draft reply"]


def test_calls_can_be_dropped_reordered_and_added_at_the_end(app, llm):
    ask, other = sooner.step(llm), sooner.step(name="other")(llm)
    job = deploy(
        app,
        lambda: [other("x"), ask("a"), ask("b")],
        lambda: [ask("b"), ask(prompt="a"), ask("c")],
    )
    assert job.result(0) == ["answer to b", "answer to a", "answer to c"]
    assert llm.calls == ["x", "a", "b", "c"]


def test_a_list_that_is_read_outside_a_step_skips_no_item(app):
    unbilled, billed = list(range(10)), []

    @sooner.step
    def bill(order: int) -> None:
        billed.append(order)
        unbilled.remove(order)

    @app.task
    def work() -> None:
        for order in list(unbilled):
            bill(order)
            if order == 3:
                sooner.sleep(60)

    job = work.enqueue()
    run_jobs(app, fast_forward=True)
    assert (job.refresh().state, billed) == ("failed", [0, 1, 2, 3])
    assert job.error.type == "StepChanged"


def test_adding_a_key_and_retrying_mends_a_flow_and_a_new_key_runs(app):
    calls = []

    def charge(order: int, note: str) -> str:
        calls.append(order)
        return note

    steps = [sooner.step(charge)]
    job = deploy(
        app,
        lambda: [steps[0](1, "monday"), steps[0](2, "monday")],
        lambda: [steps[0](3, "tuesday"), steps[0](1, "tuesday")],
    )
    assert job.error.type == "StepChanged"
    steps[0] = sooner.step(key=["order"])(charge)
    job.retry()
    run_jobs(app)
    assert (job.result(0), calls) == (["tuesday", "monday"], [1, 2, 3])


def test_a_key_must_name_parameters():
    with pytest.raises(sooner.InvalidInput, match="has no 'ordr'"):
        sooner.step(name="charge", key=["ordr"])(lambda order: None)


@pytest.mark.parametrize(
    "make",
    [
        lambda name: Model(name=name),
        Row,
        lambda name: [Row(name)],
        lambda name: "x" * 50_000 + name + "x" * 50_000,
        lambda name: [0] * 5000 + [name] + [0] * 5000,
        lambda name: {(1, 2): name, 3: 2**80},
        lambda name: {name, 1, None},
        lambda name: numpy.array([ord(name)]),
        lambda name: {name: 1}.keys(),
        lambda name: {"a": Approve, "b": Reject}[name](date(2030, 1, 1)),
    ],
)
def test_calls_are_told_apart_whatever_their_arguments_are(embedded, make):
    tickets = iter(range(9))
    use = sooner.step(name="use")(lambda value: next(tickets))
    job = deploy(
        embedded, lambda: [use(make(n)) for n in "ab"], lambda: [use(make(n)) for n in "ba"]
    )
    assert job.result(0) == [1, 0]


def test_a_closures_captured_values_are_arguments(embedded):
    def greet_all(users):
        greetings = []
        for user in users:

            @sooner.step
            def greet():
                return f"hello {user}"  # noqa: B023

            greetings.append(greet())
        return greetings

    job = deploy(embedded, lambda: greet_all("ab"), lambda: greet_all("ba"))
    assert job.result(0) == ["hello b", "hello a"]


items = st.one_of(
    st.text(max_size=3), st.integers(), st.dictionaries(st.text(max_size=1), st.none())
)


@given(st.lists(st.lists(items, max_size=12), max_size=6))
def test_a_growing_history_has_the_digest_that_it_would_have_by_itself(additions):
    from sooner.flows.journal.arguments import Digests

    digests, history = Digests(), []
    for more in additions:
        for each in history[:1]:
            if isinstance(each, dict):
                each[str(len(history))] = None
        history += more
        arguments = {"history": history, "text": "x" * 5000 + repr(history)}
        assert digests.of("llm", arguments) == Digests().of("llm", arguments)


def test_a_resume_hashes_each_turn_of_a_history_once(embedded, monkeypatch):
    from sooner.flows.journal import arguments

    packed, pack = [], arguments._pack_items
    monkeypatch.setattr(arguments, "_pack_items", lambda new: packed.append(len(new)) or pack(new))
    llm = sooner.step(name="llm")(lambda history: "reply")

    @embedded.task
    def chat() -> int:
        history = []
        for _ in range(100):
            history.append({"role": "user", "content": sooner.receive("say")})
            history.append({"role": "assistant", "content": llm(history)})
        sooner.receive("end")
        return len(history)

    job = chat.enqueue()
    for _ in range(100):
        job.send("say", "hello")
    run_jobs(embedded)
    packed.clear()
    job.send("end")
    run_jobs(embedded)
    assert job.result(0) == 200
    assert sum(packed) < 250


@pytest.mark.parametrize("is_async", [False, True])
def test_a_suspended_run_lets_go_of_its_locals_at_once(embedded, is_async):
    import gc
    import weakref

    rows = []

    def hold():
        rows.append(weakref.ref(row := Row(1)))
        return row

    def work() -> None:
        row = hold()
        sooner.receive("go")
        del row

    async def awork() -> None:
        row = hold()
        await sooner.areceive("go")
        del row

    embedded.task(awork if is_async else work).enqueue()
    gc.disable()
    try:
        run_jobs(embedded)
        assert rows[0]() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("finished", [False, True])
def test_a_sleep_never_ends_sooner_than_the_code_now_asks(app, finished):
    lengths = [0.05]

    @app.task
    def work() -> None:
        for seconds in lengths:
            sooner.sleep(seconds)
        sooner.receive("go")

    job = work.enqueue()
    run_jobs(app)
    time.sleep(0.06)
    if finished:
        run_jobs(app)
    lengths.insert(0, 3600)
    job.send("go")
    run_jobs(app)
    time.sleep(0.06)
    run_jobs(app)
    assert job.refresh().state == "scheduled"
    run_jobs(app, fast_forward=True)
    assert job.result(0) is None


def test_the_first_run_gets_a_result_as_a_resume_will(embedded):
    seen = []

    @sooner.step
    def price() -> float:
        return 1

    @embedded.task
    def work() -> None:
        seen.append(repr(price()))

    work.enqueue()
    run_jobs(embedded, resume_every_step=True)
    assert seen == ["1.0", "1.0"]


def test_a_dataclass_result_needs_its_annotation(embedded):
    @embedded.task
    def work() -> None:
        sooner.step(name="make")(lambda: Approve(1))()

    job = work.enqueue()
    run_jobs(embedded)
    assert job.refresh().error.type == "InvalidResult"
    assert "annotate" in job.error.message
    assert "needs a return annotation" in (Path(__file__).parents[2] / "docs/steps.md").read_text()


def test_a_step_is_async_if_what_it_returns_is(app):
    calls = []

    def blocking(function):
        return functools.wraps(function)(lambda *args: asyncio.run(function(*args)))

    def logged(function):
        return functools.wraps(function)(lambda *args: function(*args))

    async def double(n: int) -> int:
        calls.append(n)
        return 2 * n

    plain = sooner.step(name="plain")(blocking(double))
    awaited = sooner.step(name="awaited")(logged(double))

    @app.task
    def work() -> int:
        return plain(1)

    @app.task
    async def awork() -> list[int]:
        return await asyncio.gather(awaited(2), awaited(3))

    jobs = work.enqueue(), awork.enqueue()
    run_jobs(app, resume_every_step=True)
    assert ([job.result(0) for job in jobs], sorted(calls)) == ([2, [4, 6]], [1, 2, 3])


@sooner.step
def extend(rows) -> None:
    rows.append(1)


@sooner.step
def total(numbers) -> int:
    return sum(numbers)


def on_a_bare_thread():
    with ThreadPoolExecutor() as pool:
        pool.submit(total, [1]).result()


def in_a_process():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        pool.apply(exec, ["import sooner; sooner.step(name='total')(sum)([1])"])


def through_a_closure():
    rows = []
    sooner.step(name="add")(lambda: rows.append(1))()


def twice_at_once():
    both = threading.Barrier(2)

    @sooner.step
    def create() -> None:
        with pytest.raises(threading.BrokenBarrierError):
            both.wait(20)

    def branch():
        try:
            create()
        finally:
            both.abort()

    with ThreadPoolExecutor() as pool:
        list(
            pool.map(
                lambda context: context.run(branch), [contextvars.copy_context() for _ in "ab"]
            )
        )


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (lambda: extend([]), "changed its argument 'rows'"),
        (lambda: sooner.step(name="write")(lambda out: out.write("x"))(io.StringIO()), "changed"),
        (through_a_closure, "changed its argument 'rows'"),
        (lambda: total(iter([1])), "was given an iterator"),
        (on_a_bare_thread, "has no job's journal"),
        (in_a_process, "has no job's journal"),
        (twice_at_once, "on two threads with equal arguments"),
    ],
)
def test_what_a_resume_could_not_repeat_is_refused_on_the_first_run(embedded, code, message):
    job = embedded.task(name="work")(lambda: code()).enqueue()
    run_jobs(embedded, fast_forward=True)
    assert (job.refresh().state, job.attempts) == ("failed", 1)
    assert message in job.error.message
    assert total([1, 2]) == 3
