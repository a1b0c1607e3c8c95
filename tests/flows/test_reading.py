"""A flow from another process: its steps, its unread messages and its events."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from datetime import date

import pytest
from click.testing import CliRunner

import sooner
from sooner.cli.jobs import jobs
from sooner.client import stream
from sooner.core.records import Selection
from sooner.insight.why import MAX_SHOWN
from sooner.store.engines.notifications import Listener
from sooner.store.queries import flows
from sooner.testing import run_jobs
from tests.conftest import or_skip
from tests.flows.clock import skip
from tests.servers import PgBouncer, wait_for

TALKER = """
    @app.task(coalesce=lambda key=None: key)
    def talk(key: str | None = None) -> None:
        sooner.current_job().emit("first")
        until("second")
        sooner.current_job().emit("second")
        until("end")
"""


def command(url, *arguments):
    done = CliRunner().invoke(jobs, [*arguments, "--url", url])
    assert done.exit_code == 0, done.output
    return done.output


def states(job):
    return [(step.kind, step.state) for step in job.steps()]


def told(job):
    return " ".join(str(job.why()).split())


@pytest.fixture
def no_polling(monkeypatch):
    monkeypatch.setattr(Listener, "poll_seconds", 3600)
    monkeypatch.setattr(stream, "IDLE_SECONDS", 3600)


@pytest.fixture
def counter(app):
    @app.task
    def count(events: int, wait: bool = False) -> None:
        for n in range(events):
            sooner.current_job().emit(n)
        if wait:
            sooner.receive("go")

    return count


def test_steps_are_listed_as_they_began_with_their_values(app, url):
    @app.task
    def child() -> date:
        return date(2027, 1, 2)

    @sooner.step
    def split() -> sooner.Job[date]:
        return child.enqueue()

    @sooner.step
    def refuse() -> None:
        raise ValueError("no")

    @app.task
    def flow() -> None:
        sooner.join([split()])
        with pytest.raises(ValueError):
            refuse()
        with pytest.raises(TimeoutError):
            sooner.receive("late", timeout=0)
        sooner.receive("day")
        sooner.receive_any(["yes", "no"])

    job = flow.enqueue()
    job.send("day", {1, 2})
    run_jobs(app)
    assert states(job) == [
        ("step", "succeeded"),
        ("join", "succeeded"),
        ("step", "raised"),
        ("receive", "timed out"),
        ("receive", "succeeded"),
        ("receive", "waiting"),
    ]
    made, joined, raised, _, received, _ = job.steps()
    assert made.value.result(0) == date(2027, 1, 2)
    assert (len(joined.value), received.value) == (1, {1, 2})
    assert (raised.error.type, raised.error.message) == ("ValueError", "no")
    assert asyncio.run(job.asteps()) == job.steps()
    assert [step.state for step in job.why().flow.steps] == [state for _, state in states(job)]
    assert "waits for the message 'no' or 'yes'." in told(job)
    assert "raised ValueError" in command(url, "steps", job.id)
    assert sorted(json.loads(command(url, "steps", job.id, "--json"))[4]["value"]) == [1, 2]

    job.cancel()
    assert "ends as cancelled once it has cleaned up" in told(job)
    run_jobs(app)
    assert job.refresh().state == "cancelled"
    assert "waiting" not in dict(states(job)).values()


def test_a_timer_is_no_step_but_why_tells_of_its_deadline(app):
    @sooner.step
    async def slow() -> None:
        skip(60)
        await asyncio.Event().wait()

    @app.task
    async def flow() -> None:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(slow(), 60)
        async with asyncio.timeout(3600):
            await sooner.areceive("go")

    job = flow.enqueue()
    run_jobs(app)
    assert states(job) == [("step", "cancelled"), ("receive", "waiting")]
    assert "has set a deadline in" in told(job)


def test_a_step_whose_exception_failed_the_job_shows_it(embedded):
    @sooner.step
    def refuse() -> None:
        raise ValueError

    @embedded.task(retries=0)
    def flow() -> None:
        refuse()

    job = flow.enqueue()
    run_jobs(embedded)
    assert states(job) == [("step", "raised")]


def test_a_message_that_no_receive_took_shows_even_without_steps(app, url, counter):
    job = counter.enqueue(0)
    job.send("paid", 5)
    assert [(step.name, step.state, step.value) for step in job.steps()] == [("paid", "unread", 5)]
    run_jobs(app)
    assert states(job) == [("message", "never received")]
    assert "1 never received: 'paid'" in told(job)
    assert "1 never received: 'paid'" in command(url, "show", job.id)


def test_why_reads_only_the_latest_steps_and_the_waits_that_go_on(app):
    @sooner.step
    async def work(n: int) -> str:
        return "a value"

    @app.task
    async def flow() -> None:
        approval = asyncio.ensure_future(sooner.areceive("go"))
        await asyncio.sleep(0)
        for n in range(MAX_SHOWN + 5):
            await work(n)
        await approval

    job = flow.enqueue()
    run_jobs(app)
    found = job.why().flow
    assert (len(found.steps), found.total) == (MAX_SHOWN, MAX_SHOWN + 6)
    assert (found.steps[0].state, found.steps[-1].value) == ("waiting", None)


def test_a_step_is_running_only_while_its_worker_is(project):
    shop = project.tasks("""
        @sooner.step
        def first() -> None: ...

        @sooner.step
        async def slow(has_begun) -> None:
            has_begun.set()
            await auntil("never")

        @app.task
        async def flow() -> None:
            running = asyncio.ensure_future(slow(has_begun := asyncio.Event()))
            await has_begun.wait()
            first()
            await running
    """)
    job, worker = shop.flow.enqueue(), project.worker()
    wait_for(lambda: ("step", "running") in states(job))
    worker.destroy()
    with shop.app.store.db.session() as session:
        session.query("UPDATE sooner.worker_session SET lease_until = 0")
    assert sorted(states(job)) == [("step", "cut off"), ("step", "succeeded")]


def test_events_and_the_end_wake_readers_of_a_job_and_of_its_duplicate(project, no_polling):
    shop = project.tasks(TALKER)
    job, duplicate = shop.talk.enqueue("key"), shop.talk.enqueue("key")
    project.worker()
    readers = [job.stream(timeout=30), duplicate.stream(timeout=30)]
    assert [next(each).value for each in readers] == ["first"] * 2
    project.allow("second")
    assert [next(each).number for each in readers] == [2, 2]
    project.allow("end")
    assert [list(each) for each in readers] == [[], []]
    assert not shop.app.backend.watcher._followers


def test_many_async_readers_share_a_few_threads(local, no_polling):
    job = local.tasks(TALKER).talk.enqueue()
    local.worker()

    async def read():
        readers = [job.astream() for _ in range(200)]
        await asyncio.gather(*map(anext, readers))
        rest = [asyncio.ensure_future(anext(each)) for each in readers]
        assert threading.active_count() < 100
        local.allow("second")
        return {event.value for event in await asyncio.wait_for(asyncio.gather(*rest), 30)}

    assert asyncio.run(read()) == {"second"}


@pytest.mark.parametrize("bound", ["PAGE_EVENTS", "PAGE_BYTES"])
def test_a_stream_reads_in_pages_from_any_number(app, url, counter, monkeypatch, bound):
    monkeypatch.setattr(flows, bound, 2)
    job = counter.enqueue(7)
    run_jobs(app)
    with app.store.db.session() as session:
        assert len(flows.events(session, flows.head(session, job.id), 0, bytes)) <= 3
    assert [event.value for event in job.stream(timeout=0)] == [*range(7)]
    assert [event.number for event in job.stream(after=5)] == [6, 7]
    assert list(job.stream(after=2**31 - 1)) == []
    assert json.loads(command(url, "stream", job.id, "--after", "6"))["value"] == 6


def test_a_timeout_comes_after_the_events_so_far(app, counter, monkeypatch):
    monkeypatch.setattr(flows, "PAGE_EVENTS", 1)
    job, seen = counter.enqueue(3, wait=True), []
    run_jobs(app)

    async def read():
        return [event async for event in job.astream(timeout=0.01)]

    with pytest.raises(TimeoutError, match=r"still blocked .* after=3"):
        seen.extend(event.value for event in job.stream(timeout=0))
    assert seen == [0, 1, 2]
    with pytest.raises(TimeoutError, match="after=3"):
        asyncio.run(read())


def test_a_task_cannot_stream_without_a_timeout(embedded):
    @embedded.task(retries=0)
    def listen(id_: str) -> None:
        embedded.job(id_).stream()

    job = listen.using(id="self").enqueue("self")
    run_jobs(embedded)
    assert "without a timeout" in job.refresh().error.message
    with pytest.raises(sooner.InvalidInput, match="after"):
        job.stream(after=-1)


def test_events_outlive_a_cancel_and_a_restart_but_not_a_delete(app, url, counter):
    job = counter.enqueue(2, wait=True)
    run_jobs(app)
    job.cancel()
    run_jobs(app)
    assert [event.number for event in job.stream()] == [1, 2]
    command(url, "retry", "--restart", job.id)
    assert job.steps() == []
    run_jobs(app)
    reader = job.stream(after=2, timeout=30)
    assert [next(reader).number, next(reader).number] == [3, 4]
    job.cancel()
    run_jobs(app)
    app.store.control.delete(Selection(ids=(job.id,)))
    with pytest.raises(sooner.JobNotFound):
        next(reader)


@pytest.mark.parametrize("url", ["postgres"], indirect=True)
def test_a_stream_behind_a_pooler_outlasts_an_outage(project, postgres):
    id_ = project.tasks(TALKER).talk.enqueue().id
    project.worker()
    with or_skip():
        pooler = PgBouncer(postgres)
    pooled = sooner.App(project.url.replace(postgres.url, pooler.url))
    with closing(pooled), ThreadPoolExecutor() as pool:
        with pooler:
            reader = pooled.job(id_).stream(timeout=60)
            assert next(reader).value == "first"
        rest = pool.submit(list, reader)
        project.allow("second")
        assert not wait([rest], 0.6).done
        with pooler:
            project.allow("end")
            assert [event.value for event in rest.result()] == ["second"]
