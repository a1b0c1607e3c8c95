"""A flow and its children as one unit: priority, cancels, restarts and events."""

import asyncio
from collections import Counter

import pytest

import sooner
from sooner.core.records import Selection
from sooner.flows.journal.output import Output
from sooner.testing import run_jobs


def states(app):
    return Counter(record.state for record in app.store.jobs.find(Selection(), limit=99))


@pytest.mark.parametrize("is_async", [False, True])
def test_a_cancel_runs_the_clean_up_and_reaches_children_that_are_not_yet_joined(app, is_async):
    released, child = [], app.task(name="child")(lambda n: None).using(delay=3600)
    release = sooner.step(name="release")(lambda: released.append(1))
    spawn = sooner.step(name="spawn")(lambda: child.enqueue_many([(n,) for n in range(5)]))

    def work() -> None:
        try:
            for job in spawn():
                sooner.join([job])
        finally:
            release()

    async def awork() -> None:
        try:
            for job in spawn():
                await sooner.ajoin([job])
        except asyncio.CancelledError:
            await asyncio.to_thread(release)
            raise

    job = app.task(awork if is_async else work).enqueue()
    run_jobs(app)
    assert job.cancel()
    job.cancel()
    run_jobs(app, resume_every_step=True)
    assert (states(app), released) == ({"cancelled": 6}, [1])
    job.retry()
    run_jobs(app)
    assert "restart=True" in job.refresh().error.message


def test_a_cancel_reaches_the_children_of_a_running_step_but_not_those_of_the_clean_up(app):
    child, made = app.task(name="child")(lambda: None), []

    @sooner.step
    def spawn(name: str) -> None:
        made.append(child.enqueue())
        app.job((job := sooner.current_job()).id).cancel()
        job.host.cancel(job)  # as its worker would

    @app.task
    def sell() -> None:
        spawn("ship")
        try:
            sooner.sleep(60)
        finally:
            spawn("refund")

    sell.enqueue()
    run_jobs(app)
    assert [job.refresh().state for job in made] == ["cancelled", "succeeded"]


@pytest.mark.parametrize("during", ["reserve", "charge"])
def test_a_cancel_as_a_step_runs_never_skips_the_clean_up(embedded, during):
    calls = []

    @sooner.step
    def do(name: str) -> None:
        calls.append(name)
        if name == during:
            embedded.job((job := sooner.current_job()).id).cancel()
            job.host.cancel(job)  # as its worker would

    @embedded.task
    def sell() -> None:
        do("reserve")
        try:
            do("charge")
        finally:
            do("release")
        do("ship")

    job = sell.enqueue()
    run_jobs(embedded)
    assert job.refresh().state == "cancelled"
    assert calls == ["reserve", *["charge"] * (during == "charge"), "release"]


@pytest.mark.parametrize("awaited", [False, True])
def test_a_cancel_at_a_branchs_sync_step_reaches_the_whole_flow(embedded, awaited):
    calls = []
    note = sooner.step(name="note")(calls.append)

    @sooner.step
    async def release(who: str) -> None:
        sooner.current_job().emit(who)

    async def branch():
        note("first")
        embedded.job((job := sooner.current_job()).id).cancel()
        job.host.cancel(job)
        try:
            note("second")
        except sooner.Cancelled:
            await release("branch")
            raise

    @embedded.task
    async def work() -> None:
        task = asyncio.create_task(branch())
        try:
            await (task if awaited else sooner.areceive("never"))
        except sooner.Cancelled:
            await asyncio.wait([task])
            await release("flow")
            raise

    job = work.enqueue()
    run_jobs(embedded)
    assert (job.refresh().state, calls) == ("cancelled", ["first"])
    assert [event.value for event in job.stream()] == ["branch", "flow"]


def test_a_cancelled_flow_gets_back_to_its_wait_before_it_is_told(embedded):
    calls = []
    note = sooner.step(name="note")(calls.append)

    @embedded.task
    async def sell() -> None:
        note("reserve")
        await asyncio.get_running_loop().getaddrinfo("127.0.0.1", 80)
        try:
            await sooner.areceive("paid")
        except sooner.Cancelled:
            note("release")
            await sooner.areceive("never")

    job = sell.enqueue()
    run_jobs(embedded)
    job.cancel()
    run_jobs(embedded)
    assert (job.refresh().state, calls) == ("cancelled", ["reserve", "release"])


def test_children_have_their_flows_priority_unless_they_have_their_own(app):
    def priority() -> int:
        return sooner.current_job().priority

    plain, own = app.task(name="plain")(priority), app.task(name="own", priority=0)(priority)

    @sooner.step
    def spawn() -> list[sooner.Job[int]]:
        with app.batch():
            return [plain.enqueue(), own.enqueue(), plain.using(priority=3).enqueue()]

    @app.task
    def work() -> list[int]:
        return [*sooner.join(spawn()), plain.call(), app.remote("plain").call()]

    jobs = [work.using(priority=each).enqueue() for each in (10, -10)]
    run_jobs(app)
    assert [job.result(0) for job in jobs] == [[10, 0, 3, 10, 10], [-10, 0, 3, -10, -10]]


def test_children_that_are_called_at_once_can_be_raced_and_pooled(app):
    @app.task
    def square(n: int) -> int:
        return n * n

    @app.task
    async def work() -> list:
        room = asyncio.Semaphore(2)

        async def pooled(n):
            async with room:
                return await square.acall(n)

        calls = [square.using(delay=3600).acall(9), square.acall(8)]
        first = await next(asyncio.as_completed([asyncio.ensure_future(each) for each in calls]))
        return [first, await asyncio.gather(*map(pooled, range(5)))]

    job = work.enqueue()
    run_jobs(app)
    assert job.result(0) == [64, [0, 1, 4, 9, 16]]
    with pytest.raises(sooner.SoonerError, match="there is none here"):
        square.call(2)


def test_receive_any_takes_the_oldest_message_of_its_names(app):
    @app.task
    def work() -> list:
        return [sooner.receive_any(["paid", "withdrawn"], timeout=60) for _ in range(3)]

    job = work.enqueue()
    for name in ("other", "withdrawn", "paid"):
        job.send(name, 1)
    run_jobs(app)
    job.send("withdrawn", 2)
    run_jobs(app)
    assert job.result(0) == [("withdrawn", 1), ("paid", 1), ("withdrawn", 2)]


def test_a_restart_cancels_the_old_children_and_makes_new_ones(app):
    child = app.task(name="child")(lambda: None).using(delay=3600)
    spawn = sooner.step(name="spawn")(lambda: child.enqueue().id)

    @app.task(retries=0)
    def work() -> None:
        spawn()
        assert sooner.current_job().attempt > 1

    job = work.enqueue()
    run_jobs(app)
    job.retry(restart=True)
    run_jobs(app)
    assert states(app) == {"succeeded": 1, "cancelled": 1, "scheduled": 1}


def test_a_resume_emits_nothing_twice_and_a_step_that_starts_again_says_so(app):
    tries = []

    @sooner.step
    def generate() -> None:
        tries.append(1)
        for word in ("a", "b"):
            sooner.current_job().emit(word)
        assert len(tries) > 1

    @app.task
    def work() -> None:
        job = sooner.current_job()
        job.emit(f"began in {job.attempt}")
        generate()
        job.emit("generated")
        sooner.sleep(60)
        job.emit("slept")

    job = work.enqueue()
    run_jobs(app, fast_forward=True, resume_every_step=True)
    assert [(event.value, event.replaces) for event in job.stream()] == [
        *[("began in 1", None), ("a", None), ("b", None), ("a", 2), ("b", None)],
        *[("generated", None), ("slept", None)],
    ]


def test_a_job_that_emits_too_much_fails_and_keeps_what_it_had_emitted(embedded, monkeypatch):
    monkeypatch.setattr("sooner.flows.journal.output.MAX_EVENTS", 3)

    @embedded.task
    def work() -> None:
        for n in range(4):
            sooner.current_job().emit(n)

    job = work.enqueue()
    run_jobs(embedded)
    assert (job.refresh().error.type, [e.value for e in job.stream()]) == ("StepLimit", [0, 1, 2])


def test_a_resume_emits_nothing_twice_though_a_restore_repeated_its_attempt(app, monkeypatch):
    monkeypatch.setattr(Output, "_wake", lambda output: output._flush())  # one write for each

    @sooner.step
    def work(n: int) -> int:
        return n

    @app.task
    def talk() -> None:
        for n in range(3):
            sooner.current_job().emit(n)
            sooner.current_job().emit(work(10 + n))
            sooner.sleep(60)

    job = talk.enqueue()
    for _ in range(4):
        app.store.db.query("UPDATE sooner.job SET attempt = 0")
        app.store.db.query("DELETE FROM sooner.attempt")
        run_jobs(app)
        app.store.maintenance.fast_forward()
    assert [event.value for event in job.stream()] == [0, 10, 1, 11, 2, 12]
