"""Sleeps, messages and children, run in this process."""

import asyncio
import contextlib
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from decimal import Decimal

import pytest

import sooner
from sooner.core.records import Retention, Selection
from sooner.flows import waits
from sooner.flows.flow import Flow
from sooner.flows.order import sequencer
from sooner.testing import run_jobs

on_sqlite = pytest.mark.parametrize("url", ["sqlite"], indirect=True)


@dataclass
class Approval:
    by: str
    budget: Decimal


def prune(app):
    list(app.store.maintenance.prune(Retention(seconds=1e-6)))


def test_a_suspension_cannot_be_swallowed_and_is_no_failure(app):
    @app.task(retries=0)
    def work() -> str:
        with contextlib.suppress(BaseException):
            sooner.sleep(3600)
            return "slept"
        return "swallowed"

    job = work.enqueue()
    run_jobs(app)
    assert (job.refresh().state, job.error) == ("scheduled", None)
    run_jobs(app, fast_forward=True)
    assert job.result(0) == "slept"
    assert [(a.ending, a.error) for a in app.store.jobs.attempts(job.id)] == [("suspended", None)]


def test_messages_are_received_in_order_whenever_they_were_sent(app):
    @app.task
    async def work() -> list:
        approval = await sooner.areceive("ok", type=Approval)
        return [approval.budget, *[await sooner.areceive("n") for _ in range(3)]]

    job = work.using(tenant="acme").enqueue()
    job.send("n", (1, 2))
    run_jobs(app)
    assert job.refresh().state == "blocked"
    job.send("n", None)
    assert job.refresh().state == "blocked"
    job.send("ok", Approval("ana", Decimal("1.50")))
    run_jobs(app)
    asyncio.run(job.asend("n", 3))
    run_jobs(app)
    assert job.result(0) == [Decimal("1.50"), (1, 2), None, 3]
    with pytest.raises(sooner.JobError, match="has ended as succeeded"):
        job.send("n")


def test_a_message_of_the_wrong_type_fails_its_call_and_a_retry_takes_the_next(app):
    @app.task(retries=0)
    def work() -> list:
        try:
            first = sooner.receive("ok", type=bool)
        except sooner.InvalidInput as error:
            first = str(error)
        return [first, sooner.receive("ok", type=bool)]

    job = work.enqueue()
    for value in ("yes", "yes", True):
        job.send("ok", value)
    run_jobs(app, resume_every_step=True)
    with pytest.raises(sooner.JobFailed, match="the message 'ok' must be bool"):
        job.result(0)
    job.retry()
    run_jobs(app, resume_every_step=True)
    assert job.result(0) == ["the message 'ok' must be bool, got str", True]
    assert [step.state for step in job.steps()] == ["raised", "succeeded"]


def test_a_message_that_races_the_suspension_wakes_the_job(app, monkeypatch):
    @app.task
    def work() -> int:
        return sooner.receive("n")

    job, conclude = work.enqueue(), Flow.conclude

    def send_first(flow, outcome, error):
        if error:
            job.send("n", 7)
        return conclude(flow, outcome, error)

    monkeypatch.setattr(Flow, "conclude", send_first)
    run_jobs(app)
    assert job.result(0) == 7


def test_a_timeout_stays_one_and_a_late_message_goes_to_the_next_receive(app):
    @app.task
    def work() -> list:
        try:
            first = sooner.receive("n", timeout=3600)
        except TimeoutError:
            first = "timed out"
        return [first, sooner.receive("n")]

    job = work.enqueue()
    run_jobs(app, fast_forward=True)
    job.send("n", "late")
    run_jobs(app)
    assert job.result(0) == ["timed out", "late"]


@pytest.fixture
def family(app):
    """A flow over a flow over leaves, of which those in `broken` fail."""

    class Family:
        runs, broken = Counter(), set()

    @app.task(retries=0)
    def leaf(n: int) -> int:
        Family.runs[n] += 1
        if n in Family.broken:
            raise ValueError(f"leaf {n}")
        return sooner.receive("n") if n < 0 else n

    @sooner.step
    def split(numbers: list[int]) -> list[sooner.Job[int]]:
        return leaf.enqueue_many([(n,) for n in numbers])

    @app.task
    async def branch(numbers: list[int]) -> list[int]:
        return await sooner.ajoin(split(numbers))

    @sooner.step
    def grow(numbers):
        return {"branch": branch.enqueue(numbers), "aside": leaf.using(delay=3600).enqueue(99)}

    @app.task
    def root(numbers: list[int], pause: bool = False) -> list[int]:
        jobs = grow(numbers)
        if pause:
            sooner.receive("go")
        return sooner.join([jobs["branch"]])[0]

    Family.root = root
    return Family


def test_a_failure_reaches_the_root_and_a_retry_runs_only_what_failed(app, family):
    family.broken.add(2)
    job = family.root.enqueue([3, 2, 1])
    run_jobs(app)
    with pytest.raises(sooner.JobFailed, match="leaf 2"):
        job.result(0)
    prune(app)
    family.broken.clear()
    assert job.retry()
    run_jobs(app)
    assert job.result(0) == [3, 2, 1]
    assert family.runs == {1: 1, 2: 2, 3: 1}


def test_a_cancel_reaches_every_child_and_a_retry_brings_them_back(app, family):
    job = family.root.enqueue([1, -1])
    run_jobs(app)
    assert job.cancel()
    run_jobs(app)
    states = Counter(record.state for record in app.store.jobs.find(Selection(), limit=9))
    assert states == {"cancelled": 4, "succeeded": 1}
    job.retry()
    run_jobs(app)
    [last] = [r for r in app.store.jobs.find(Selection(), limit=9) if b"-1}" in bytes(r.arguments)]
    app.job(last.id).send("n", 5)
    run_jobs(app)
    assert job.result(0) == [1, 5]


def test_children_are_kept_until_their_flow_is_done_and_then_nothing_is(app, family):
    job = family.root.enqueue([1, 2], pause=True)
    job.send("never read")
    run_jobs(app, fast_forward=True)
    prune(app)
    job.send("go")
    run_jobs(app)
    assert job.result(0) == [1, 2]
    prune(app)
    with app.store.db.session() as session:
        for table in ("job", "journal", "message", "dependency"):
            assert session.value(f"SELECT count(*) FROM sooner.{table}") == 0


def test_children_are_stored_with_their_step_or_not_at_all(app):
    @app.task
    def child(text: str) -> str:
        return text

    @sooner.step
    async def spawn() -> list[sooner.Job[str]]:
        jobs = await child.aenqueue_many([("x" * 100,)] * 1100)
        if sooner.current_job().attempt == 1:
            raise OSError
        return jobs

    @app.task(retries=1, backoff=0)
    async def parent() -> None:
        await spawn()

    app.pause(task=child.name)
    parent.enqueue()
    run_jobs(app)
    assert app.store.jobs.count(Selection(task=child.name)) == 1100


@on_sqlite
@pytest.mark.parametrize("mistake", ["outside any step", "has its lock", "half-way"])
def test_a_join_that_could_never_end_fails_the_job(app, mistake):
    @app.task
    def child() -> None: ...

    @sooner.step
    def spawn() -> sooner.Job[None]:
        job = child.using(lock="k").enqueue()
        if mistake == "half-way":
            sooner.join([job])
        return job

    @app.task
    def parent() -> None:
        sooner.join([child.enqueue() if mistake == "outside any step" else spawn()])

    job = parent.using(lock="k").enqueue()
    run_jobs(app)
    with pytest.raises(sooner.JobFailed, match=mistake):
        job.result(0)


@pytest.mark.parametrize("option", ["lock", "coalesce"])
@pytest.mark.parametrize("root_joins_last", [False, True])
def test_a_descendant_that_needs_its_flows_key_fails_the_flow(app, option, root_joins_last):
    @sooner.step
    def spawn(depth: int) -> sooner.Job[None]:
        return work.using(**{option: None if depth else "k"}).enqueue(depth)

    @app.task
    def work(depth: int) -> None:
        if depth:
            child = spawn(depth - 1)
            if root_joins_last and depth == 3:
                sooner.sleep(3600)
            sooner.join([child])

    job = work.using(**{option: "k"}).enqueue(3)
    run_jobs(app, fast_forward=True)
    with pytest.raises(sooner.JobFailed, match="InvalidJoin"):
        job.result(0)
    assert app.store.jobs.count(Selection(states=("blocked",))) == 0


@pytest.mark.parametrize("other_needs", ["a", "c"])
def test_flows_that_wait_for_each_others_locks_do_not_both_wait(app, other_needs):
    @app.task
    def child() -> None: ...

    @sooner.step
    def spawn(lock: str) -> sooner.Job[None]:
        return child.using(lock=lock).enqueue()

    @app.task
    def work(lock: str) -> None:
        sooner.join([spawn(lock)])

    jobs = work.using(lock="a").enqueue("b"), work.using(lock="b").enqueue(other_needs)
    run_jobs(app)
    states = [job.refresh().state for job in jobs]
    assert states == ["succeeded", "failed" if other_needs == "a" else "succeeded"]


@pytest.mark.parametrize("size", [1, waits.MAX_COPIED])
@pytest.mark.parametrize("delay", [0, 60])
def test_a_joined_job_is_kept_even_if_it_is_no_child(app, size, delay):
    @app.task
    def text() -> str:
        return "x" * size

    others = [text.enqueue().id, text.using(delay=delay).enqueue().id]

    @sooner.step
    def find() -> list[sooner.Job[str]]:
        return list(map(app.job, others))

    @app.task(retries=0)
    def work() -> int:
        total = sum(map(len, sooner.join(find())))
        sooner.sleep(3600)
        return total

    job = work.enqueue()
    run_jobs(app)
    prune(app)
    run_jobs(app, fast_forward=True)
    assert job.result(0) == 2 * size


@on_sqlite
@pytest.mark.parametrize("returned", [True, False])
def test_a_job_can_be_joined_only_if_its_step_returns_it(app, returned):
    @app.task
    def child() -> int:
        return 7

    kept = []

    @sooner.step
    def spawn() -> list[sooner.Job[int]]:
        if returned:  # from a thread, so not with the step's result
            with ThreadPoolExecutor() as pool:
                return [pool.submit(child.enqueue).result()]
        kept.append(child.enqueue())  # a resume would join an empty list
        return []

    @app.task
    def parent() -> list[int]:
        return sooner.join(spawn() + kept)

    job = parent.enqueue()
    run_jobs(app)
    if returned:
        assert job.result(0) == [7]
    else:
        with pytest.raises(sooner.JobFailed, match="InvalidJoin"):
            job.result(0)


def test_a_cancelled_flow_is_retried_with_the_arguments_that_its_steps_had(app):
    echo = sooner.step(name="echo")(lambda text: text)

    @app.task
    def work(text: str) -> list[str]:
        return [echo(text), text, sooner.receive("go")]

    first, second = (work.using(coalesce="k").enqueue(text) for text in ("old", "new"))
    run_jobs(app)
    first.cancel()
    run_jobs(app)
    shared = second.refresh().state
    first.retry()
    first.send("go", "!")
    run_jobs(app)
    assert first.result(0) == ["new", "new", "!"]
    assert shared == "cancelled"  # as when a running job is cancelled


@pytest.mark.parametrize("option", ["coalesce", "lock"])
def test_a_suspended_job_keeps_its_key_and_its_arguments(app, option):
    @app.task(retries=0)
    def work(n: int) -> int:
        if sooner.receive("go") and sooner.current_job().attempt == 2:
            raise OSError
        return n

    keyed = work.using(**{option: "k"})
    first = keyed.enqueue(1)
    run_jobs(app)
    second = keyed.enqueue(2)
    assert run_jobs(app) == []
    first.send("go", True)
    run_jobs(app)
    first.retry()
    assert run_jobs(app) == []
    second.send("go", False)
    run_jobs(app)
    assert (first.result(0), second.result(0)) == (1, 2)


def test_many_branches_can_wait_at_once(app, monkeypatch):
    monkeypatch.setattr(sequencer, "POLL_SECONDS", 0.001)

    @app.task
    async def work() -> list[int]:
        return await asyncio.gather(*(sooner.areceive(f"n{n}") for n in range(50)))

    job = work.enqueue()
    run_jobs(app)
    for n in range(50):
        job.send(f"n{n}", n)
    run_jobs(app)
    assert job.result(0) == list(range(50))


@pytest.mark.parametrize(
    "undone",
    ["UPDATE sooner.job SET attempt = 0", "DELETE FROM sooner.journal"],
    ids=["claim", "step"],
)
def test_a_flow_goes_on_from_what_a_restore_has_left(app, undone):
    restores = [undone]

    @app.task
    def child() -> int:
        return 7

    @sooner.step
    def spawn() -> sooner.Job[int]:
        return child.enqueue()

    @app.task(retries=0)
    def parent() -> list[int]:
        job = spawn()
        with app.store.db.session() as session:
            if restores and not session.query(restores.pop()) and "journal" in undone:
                session.query("DELETE FROM sooner.dependency")
                session.query("DELETE FROM sooner.job WHERE id = :id", id=job.id)
        return sooner.join([job])

    job = parent.enqueue()
    run_jobs(app)
    assert job.result(0) == [7]
    assert app.store.jobs.count(Selection(task=child.name)) == 1


@pytest.mark.parametrize("lock", [None, "k"])
def test_waits_that_a_task_group_cancels_hold_nothing_and_take_no_message(app, lock):
    @app.task
    def child() -> int:
        return 7

    @sooner.step
    def spawn(delay: float, lock: str | None) -> sooner.Job[int]:
        return child.using(delay=delay, lock=lock).enqueue()

    @sooner.step
    async def fail() -> None:
        await asyncio.sleep(0.05)
        raise OSError

    @app.task
    async def work() -> list:
        late = spawn(3600, lock)
        with contextlib.suppress(ExceptionGroup):
            async with asyncio.TaskGroup() as group:
                group.create_task(sooner.ajoin([late]))
                group.create_task(sooner.areceive("go"))
                group.create_task(fail())
        joined = await sooner.ajoin([spawn(0, None)])
        return [*joined, await sooner.areceive("go"), await sooner.areceive("go")]

    job = work.using(lock=lock).enqueue()
    run_jobs(app)
    job.send("go", 1)
    job.send("go", 2)
    run_jobs(app)
    assert (job.result(0), job.attempts) == ([7, 1, 2], 3)


@pytest.mark.parametrize("lock", ["k", "with a \0"])
def test_a_join_fails_if_its_child_is_in_line_behind_a_dependent_of_the_flow(app, lock):
    plain = app.task(name="plain")(lambda: None).using(lock=lock)

    @sooner.step
    def spawn() -> sooner.Job:
        return plain.enqueue()

    @app.task
    def work() -> None:
        sooner.join([spawn()])

    plain.using(delay=60).enqueue()
    job = work.enqueue()
    plain.using(after=job).enqueue()
    run_jobs(app, fast_forward=True)
    with pytest.raises(sooner.JobFailed, match="InvalidJoin"):
        job.result(0)


def test_a_write_that_is_repeated_does_not_remove_a_newer_message(app, monkeypatch):
    save, lost_replies = app.store.journals.save, [sooner.StoreUnavailable("no reply")]

    def save_and_lose_the_reply(claim, checkpoint):
        save(claim, checkpoint)
        if checkpoint.received and lost_replies:
            time.sleep(0.002)  # SQLite's clock counts milliseconds
            job.send("n", 2)
            raise lost_replies.pop()

    @app.task
    def work() -> list[int]:
        return [sooner.receive("n"), sooner.receive("n")]

    monkeypatch.setattr(app.store.journals, "save", save_and_lose_the_reply)
    (job := work.enqueue()).send("n", 1)
    run_jobs(app)
    assert job.result(0) == [1, 2]
