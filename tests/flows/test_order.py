"""Cases that random flows have found, in which a resume saw something new or stalled."""

import asyncio
import secrets
import socket
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from contextvars import Context, copy_context

import anyio
import pytest

import sooner
from sooner.flows.order import sequencer
from sooner.testing import run_jobs
from tests.flows.clock import skip


@sooner.step
async def fresh(text: str = "") -> str:
    return secrets.token_hex(5)


@sooner.step
def fresh_on_a_thread() -> str:
    return secrets.token_hex(5)


def is_first_run():
    return sooner.current_job().attempt == 1


async def read_a_socket(seconds):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.setblocking(False)
        (answer := threading.Timer(seconds, theirs.send, [b"."])).start()
        try:
            await asyncio.get_running_loop().sock_recv(ours, 1)
        finally:
            answer.cancel()
            answer.join()


def seen_by_each_run(app, part, *, after_a_step=True):
    """Run a flow that does `part` and then sleeps, and return what `part` gave in each run."""
    seen = []

    @app.task(retries=0)
    async def work() -> None:
        if after_a_step:
            await fresh("first")
        seen.append(await part())
        await sooner.asleep(3600)

    job = work.enqueue()
    run_jobs(app, fast_forward=True)
    job.result(0)
    return seen


def test_threads_that_ended_before_a_resume_do_not_hold_it_up(embedded, monkeypatch):
    async def part():
        async def branch():
            return [await asyncio.to_thread(secrets.randbelow, 1) for _ in range(2)]

        return await asyncio.gather(branch(), branch(), branch())

    def refuse(self):
        raise AssertionError("the replay waited for a thread that had ended")

    monkeypatch.setattr(sequencer.Watch, "ignore_outside", refuse)
    first, second = seen_by_each_run(embedded, part)
    assert first == second


@pytest.mark.parametrize("given_as", [list, iter])
@pytest.mark.parametrize("at_once", [2, 20])
@pytest.mark.parametrize("after_a_step", [True, False])
def test_as_completed_gives_each_coroutine_its_own_results(
    embedded, given_as, at_once, after_a_step
):
    kept = []  # so that the next run's coroutines have other addresses

    async def part():
        pool = asyncio.Semaphore(at_once)

        async def branch(number):
            async with pool:
                return number, await fresh()

        kept.append(calls := [branch(number) for number in range(20)])
        return [await each for each in asyncio.as_completed(given_as(calls))]

    first, second = seen_by_each_run(embedded, part, after_a_step=after_a_step)
    assert first == second


def test_the_tasks_that_wait_returns_keep_their_order(embedded):
    async def part():
        tasks = [asyncio.create_task(fresh()) for _ in range(20)]
        done, _ = await asyncio.wait(set(tasks))
        assert list(done) == tasks
        assert [done.pop() for _ in tasks] == tasks
        with pytest.raises(KeyError):
            done.pop()

    seen_by_each_run(embedded, part)


def test_tasks_of_one_name_that_began_before_the_first_step_are_told_apart(embedded, monkeypatch):
    async def part():
        results, pool = {}, anyio.CapacityLimiter(2)

        async def branch(number):
            async with pool:
                results[number] = await fresh()

        async with anyio.create_task_group() as group:
            for number in range(20):
                group.start_soon(branch, number)
        return results

    monkeypatch.setattr(sequencer, "PATIENCE_SECONDS", 1)
    first, second = seen_by_each_run(embedded, part, after_a_step=False)
    assert first == second


def test_a_flow_that_joins_its_own_queue_is_suspended_at_once(embedded, monkeypatch):
    async def part():
        async def consume():
            await sooner.asleep(await queue.get())
            queue.task_done()

        (queue := asyncio.Queue()).put_nowait(3600)
        consumer = asyncio.create_task(consume())
        await queue.join()
        await consumer

    def refuse(self):
        raise AssertionError("the flow kept its slot for its own queue")

    monkeypatch.setattr(sequencer.Sequencer, "_is_out_of_patience", refuse)
    seen_by_each_run(embedded, part)


def test_a_timeout_that_io_once_beat_does_not_run_out_on_a_resume(embedded):
    async def part():
        with suppress(TimeoutError):
            async with asyncio.timeout(3600) as timeout:
                if not is_first_run():
                    timeout.reschedule(asyncio.get_running_loop().time() + 0.01)
                await read_a_socket(0 if is_first_run() else 0.1)
                return await fresh()
        return "late"

    first, second = seen_by_each_run(embedded, part)
    assert first == second


def test_a_branch_whose_io_is_now_faster_does_not_take_an_equal_calls_result(embedded):
    async def part():
        async def branch(seconds):
            await read_a_socket(seconds)
            return await fresh()

        waits = (3600, 0) if is_first_run() else (0.01, 0.1)
        tasks = [asyncio.create_task(branch(seconds)) for seconds in waits]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return [None if task.cancel() else task.result() for task in tasks]

    first, second = seen_by_each_run(embedded, part)
    assert first == second


def test_a_sleep_after_a_timeout_is_replayed_however_far_the_io_gets(embedded):
    async def part():
        async def timed():
            with suppress(TimeoutError):
                async with asyncio.timeout(600):
                    await read_a_socket(3600 if is_first_run() else 0)
                    await sooner.areceive("never")
            await sooner.asleep(60)

        async def other():
            await read_a_socket(0 if is_first_run() else 0.1)
            await fresh("other")
            skip(600 if is_first_run() else 0)

        await asyncio.gather(timed(), other())
        return sooner.current_job().id

    [id_, *_] = seen_by_each_run(embedded, part)
    assert [step.kind for step in embedded.job(id_).steps()].count("sleep") == 2


@pytest.mark.parametrize("resume_every_step", [False, True])
def test_clean_up_sees_what_a_thread_returned_before_the_cancel(embedded, resume_every_step):
    released = []

    @embedded.task
    async def work() -> None:
        await fresh()
        machine = None
        try:
            machine = await asyncio.to_thread(fresh_on_a_thread)
            await sooner.areceive("never")
        except sooner.Cancelled:
            await fresh("one")
            await fresh("two")
            released.append(machine)
            raise

    job = work.enqueue()
    run_jobs(embedded)
    job.cancel()
    run_jobs(embedded, resume_every_step=resume_every_step)
    assert job.refresh().state == "cancelled"
    assert released
    assert all(released)


def test_a_clean_up_that_cannot_be_replayed_says_why(embedded):
    @embedded.task
    async def work() -> None:
        if is_first_run():
            await fresh("dropped by a deploy")
        try:
            await sooner.areceive("never")
        finally:
            await fresh("release")

    job = work.enqueue()
    run_jobs(embedded)
    job.cancel()
    run_jobs(embedded)
    assert job.refresh().state == "cancelled"
    assert "StepChanged" in job.error.message


def test_asyncio_run_may_return_while_a_step_is_running(embedded):
    @sooner.step
    async def endless() -> None:
        await asyncio.Event().wait()

    async def race():
        tasks = [asyncio.ensure_future(call) for call in (endless(), fresh())]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return tasks[1].result()

    @embedded.task(retries=0)
    def work() -> None:
        seen.append(asyncio.run(race()))
        sooner.sleep(3600)

    seen, job = [], work.enqueue()
    run_jobs(embedded, fast_forward=True)
    job.result(0)
    assert seen == [seen[0]] * 2


def test_a_step_that_is_being_stored_reaches_the_flow_before_a_cancel(embedded, monkeypatch):
    seen, jobs, save = [], [], embedded.store.journals.save

    def cancel_and_save(claim, checkpoint):
        if jobs:
            (job := jobs.pop()).host.cancel(job)
            time.sleep(0.05)
        save(claim, checkpoint)

    @embedded.task
    async def work() -> None:
        await fresh("first")
        jobs.append(sooner.current_job())
        seen.append(await fresh("second"))
        await sooner.areceive("never")

    monkeypatch.setattr(embedded.store.journals, "save", cancel_and_save)
    job = work.enqueue()
    run_jobs(embedded)
    assert (job.refresh().state, len(seen)) == ("cancelled", 1)


def on_threads(*calls):
    with ThreadPoolExecutor(len(calls)) as pool:
        futures = [pool.submit(copy_context().run, call) for call in calls]
    return [future.result() for future in futures]


def test_two_threads_do_not_receive_one_message(embedded, monkeypatch):
    read = embedded.store.journals.messages

    def read_slowly(*args):
        messages = read(*args)
        time.sleep(0.05)
        return messages

    @embedded.task
    def work() -> list[int]:
        return sorted(on_threads(*[lambda: sooner.receive("n")] * 2))

    monkeypatch.setattr(embedded.store.journals, "messages", read_slowly)
    job = work.enqueue()
    job.send("n", 1)
    job.send("n", 2)
    run_jobs(embedded)
    assert job.result(0) == [1, 2]


def test_a_threads_new_call_does_not_take_a_slower_threads_result(embedded):
    begin, seen = sooner.step(name="begin")(lambda name: None), []

    def slower():
        begin("slower")
        time.sleep(0 if is_first_run() else 0.1)
        seen.append(fresh_on_a_thread())

    def faster():
        begin("faster")
        return is_first_run() or fresh_on_a_thread()

    @embedded.task(retries=0)
    def work() -> None:
        on_threads(slower, faster)
        sooner.sleep(3600)

    job = work.enqueue()
    run_jobs(embedded, fast_forward=True)
    job.result(0)
    assert seen == [seen[0]] * 2


def test_a_cancel_is_raised_again_on_the_thread_that_first_had_it(embedded):
    cancelled = []

    @sooner.step
    def part(name: str) -> None: ...

    def branch(number):
        is_late = number != sooner.current_job().attempt % 2
        time.sleep(0.05 * is_late)
        try:
            part(f"work {number}")
        except sooner.Cancelled:
            cancelled.append(number)
            part(f"release {number}")
            raise

    @embedded.task
    def work() -> None:
        if is_first_run():
            sooner.receive("never")
        on_threads(lambda: branch(0), lambda: branch(1))

    job = work.enqueue()
    run_jobs(embedded)
    job.cancel()
    run_jobs(embedded, resume_every_step=True)
    assert job.refresh().state == "cancelled"
    assert len(set(cancelled)) == 1


def test_a_step_on_a_thread_that_lost_a_race_is_not_left_over(embedded):
    has_run, may_end = threading.Event(), threading.Event()

    @sooner.step
    def part(name: str) -> None: ...

    @sooner.step
    async def winner() -> None:
        await asyncio.to_thread(has_run.wait)

    def lose():
        time.sleep(0 if is_first_run() else 0.1)
        part("loser")
        has_run.set()
        may_end.wait()

    async def race():
        loser = asyncio.create_task(asyncio.to_thread(lose))
        await winner()
        loser.cancel()
        may_end.set()
        if not is_first_run():
            part("new")

    assert len(seen_by_each_run(embedded, race)) > 1


def test_a_cancel_between_a_steps_retries_is_raised_in_place_of_its_error(embedded):
    seen = []

    @sooner.step(retries=5, backoff=0.001)
    def flaky() -> None:
        (job := sooner.current_job()).host.cancel(job)
        raise ConnectionError

    @embedded.task(retries=0)
    def work() -> None:
        try:
            flaky()
        except BaseException as error:
            seen.append(type(error))
            raise

    work.enqueue()
    run_jobs(embedded)
    assert seen == [sooner.Cancelled]


@pytest.mark.parametrize("call", [lambda: asyncio.sleep(0.05), fresh], ids=["timer", "step"])
def test_a_branch_that_now_gets_past_its_io_leaves_the_call_after_its_timeout(embedded, call):
    async def part():
        async def timed():
            with suppress(TimeoutError):
                async with asyncio.timeout(600):
                    await read_a_socket(3600 if is_first_run() else 0)
                    await call()
            order.append(await call())
            has_ended.set()

        async def other():
            await read_a_socket(0 if is_first_run() else 0.1)
            await fresh("other")
            skip(600 if is_first_run() else 0)
            await has_ended.wait()

        order, has_ended = [], asyncio.Event()
        await asyncio.gather(timed(), other())
        return order, sooner.current_job().id

    seen = seen_by_each_run(embedded, part)
    assert seen == [seen[0]] * 2


def test_the_first_step_of_a_process_waits_for_its_store_to_open(embedded, monkeypatch):
    opened, outages = type(embedded.backend).store, []

    def open_store(backend):
        if outages:
            raise outages.pop()
        return opened.__get__(backend)

    @embedded.task(retries=0)
    def work() -> str:
        outages.append(sooner.StoreUnavailable("it is restarting"))
        return fresh_on_a_thread()

    monkeypatch.setattr(type(embedded.backend), "store", property(open_store))
    job = work.enqueue()
    run_jobs(embedded)
    assert job.result(0)


def test_a_flow_that_has_cleaned_up_keeps_the_exception_that_it_saw_last(embedded):
    @sooner.step
    def release() -> None:
        raise LookupError

    @embedded.task
    def work() -> None:
        try:
            sooner.receive("never")
        except sooner.Cancelled:
            with suppress(LookupError):
                release()
            raise

    job = work.enqueue()
    run_jobs(embedded)
    job.cancel()
    run_jobs(embedded)
    with embedded.store.db.session() as session:
        assert session.value("SELECT finished_at FROM sooner.journal WHERE kind = 'step'")


@pytest.mark.parametrize("library", ["asyncio", "anyio"])
@pytest.mark.parametrize("stalled_attempt", [1, 2])
def test_a_timeout_that_is_already_due_when_it_is_set_takes_its_turn(
    embedded, library, stalled_attempt
):
    """Both libraries skip the timer if the process has stalled past the deadline."""

    async def part():
        is_stalled = sooner.current_job().attempt == stalled_attempt
        deadline = asyncio.get_running_loop().time() + (-1 if is_stalled else 3600)
        with suppress(TimeoutError):
            if library == "asyncio":
                async with asyncio.timeout_at(deadline):
                    return await fresh()
            with anyio.CancelScope(deadline=deadline):
                return await fresh()
        return await fresh("late")

    seen = seen_by_each_run(embedded, part)
    assert seen == [seen[0]] * 2


@pytest.mark.parametrize("stalled_attempt", [1, 2])
def test_a_timeout_that_is_already_due_at_the_first_call_takes_its_turn(embedded, stalled_attempt):
    async def part():
        is_stalled = sooner.current_job().attempt == stalled_attempt
        with suppress(TimeoutError):
            async with asyncio.timeout(-1 if is_stalled else 3600):
                return await fresh()
        return await fresh("late")

    seen = seen_by_each_run(embedded, part, after_a_step=False)
    assert seen == [seen[0]] * 2


@pytest.mark.parametrize("turns", range(3))
@pytest.mark.parametrize("racing_attempt", [1, 2])
@pytest.mark.parametrize("cancelled_by", ["the flow", "asyncio.run"])
def test_io_that_ends_as_its_branch_loses_a_race_does_not_take_the_clean_ups_result(
    embedded, turns, racing_attempt, cancelled_by
):
    """The loser's I/O ends in one run only, so many turns of the loop after the winner's step."""
    seen = []

    def answer(io, turns):
        if turns:
            io.get_loop().call_soon(answer, io, turns - 1, context=Context())
        elif not io.done():
            io.set_result(None)

    async def winner(io):
        await fresh("winner")
        if sooner.current_job().attempt == racing_attempt:
            answer(io, turns + 1)

    async def loser(io):
        try:
            await io
            await fresh()
        finally:
            seen.append(await fresh())

    async def race():
        await fresh("first")
        io = asyncio.get_running_loop().create_future()
        tasks = [asyncio.create_task(branch(io)) for branch in (winner, loser)]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        if cancelled_by == "the flow":
            tasks[1].cancel()
            await asyncio.wait(tasks)

    @embedded.task(retries=0)
    def work() -> None:
        asyncio.run(race())
        seen.append("left")
        sooner.sleep(3600)

    job = work.enqueue()
    run_jobs(embedded, fast_forward=True)
    job.result(0)
    assert seen == [seen[0], "left"] * 2


@pytest.mark.parametrize("waits_for", ["a thread", "I/O"])
def test_a_cancel_wakes_a_branch_as_soon_whether_or_not_its_wait_has_ended(embedded, waits_for):
    """In the first run, the branch's wait ends while the main task is still reacting to a step."""

    async def loser(io):
        try:
            await (asyncio.wrap_future(io) if waits_for == "a thread" else io)
        finally:
            seen[-1].append("loser")

    @embedded.task(retries=0)
    async def work() -> None:
        seen.append([])
        await fresh("first")
        loop = asyncio.get_running_loop()
        io = Future() if waits_for == "a thread" else loop.create_future()
        task = asyncio.create_task(loser(io))
        await fresh("second")
        if is_first_run():
            loop.call_soon(io.set_result, None, context=Context())
        for _ in range(5):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.sleep(0)
        seen[-1].append("main")
        await sooner.asleep(3600)

    seen, job = [], work.enqueue()
    run_jobs(embedded, fast_forward=True)
    job.result(0)
    assert seen == [["loser", "main"]] * 2


def test_each_task_that_asyncio_run_cancels_may_finish_its_clean_up(embedded):
    async def branch(steps):
        try:
            await sooner.areceive("never")
        finally:
            seen[-1][steps] = [await fresh() for _ in range(steps)]

    async def main():
        tasks.extend(asyncio.create_task(branch(steps)) for steps in range(4))
        await fresh("first")

    @embedded.task(retries=0)
    def work() -> None:
        seen.append({})
        asyncio.run(main())
        sooner.sleep(3600)

    seen, tasks, job = [], [], work.enqueue()
    run_jobs(embedded, fast_forward=True)
    job.result(0)
    assert len(seen[0]) == 4
    assert seen == [seen[0]] * 2


def test_an_error_that_ends_asyncio_run_stays_when_it_cancels_a_running_step(embedded):
    @sooner.step
    async def fails() -> None:
        raise LookupError(secrets.token_hex(5))

    @sooner.step
    async def stalls() -> None:
        await asyncio.Event().wait()

    async def main():
        await asyncio.gather(fails(), stalls())

    @embedded.task(retries=0)
    def work() -> None:
        try:
            asyncio.run(main())
        except LookupError as error:
            seen.append(str(error))
        sooner.sleep(3600)

    seen, job = [], work.enqueue()
    run_jobs(embedded, fast_forward=True)
    job.result(0)
    assert seen == [seen[0]] * 2


def test_a_flow_leaves_its_slot_though_its_loop_ended_as_a_step_was_being_stored(
    embedded, monkeypatch
):
    save, is_saving, tasks = embedded.store.journals.save, threading.Event(), []

    def save_slowly(claim, checkpoint):
        if any(entry.result == '"left behind"' for entry in checkpoint.entries):
            is_saving.set()
            time.sleep(0.1)
        return save(claim, checkpoint)

    @sooner.step
    async def left_behind() -> str:
        return "left behind"

    async def main():
        tasks.append(asyncio.create_task(left_behind()))
        while is_first_run() and not is_saving.is_set():
            await read_a_socket(0.001)

    @embedded.task(retries=0)
    def work() -> None:
        asyncio.run(main())
        asyncio.run(asyncio.wait_for(sooner.areceive("go"), 20))

    monkeypatch.setattr(embedded.store.journals, "save", save_slowly)
    job = work.enqueue()
    run_jobs(embedded)
    assert job.refresh().state in ("blocked", "scheduled")


def test_a_call_made_while_a_races_winner_was_being_stored_keeps_its_entry(embedded, monkeypatch):
    save, has_run = embedded.store.journals.save, threading.Event()

    def save_slowly(claim, checkpoint):
        if any(entry.result == '"won"' for entry in checkpoint.entries):
            has_run.wait(30)
        save(claim, checkpoint)

    @sooner.step
    async def win() -> str:
        return "won"

    @sooner.step
    async def draw() -> str:
        has_run.set()
        return secrets.token_hex(5)

    async def loser():
        try:
            await read_a_socket(0.03)
            await draw()
        except asyncio.CancelledError:
            return await draw()

    async def part():
        tasks = [asyncio.create_task(each) for each in (loser(), read_a_socket(3600))]
        await win()
        for task in tasks:
            task.cancel()
        return await tasks[0]

    monkeypatch.setattr(embedded.store.journals, "save", save_slowly)
    first, second = seen_by_each_run(embedded, part)
    assert first == second


def test_a_step_that_outlives_its_run_comes_last_in_the_order(embedded, monkeypatch):
    has_begun, may_end, late = threading.Event(), threading.Event(), []

    @sooner.step
    def slow() -> None:
        has_begun.set()
        may_end.wait(30)

    @embedded.task(retries=0)
    def work() -> None:
        fresh_on_a_thread()
        late.append(pool.submit(copy_context().run, slow))
        has_begun.wait(30)

    def end_the_step_and_settle(*args, **options):
        may_end.set()
        wait(late)
        return settle(*args, **options)

    settle = embedded.store.claims.settle
    work.enqueue()
    monkeypatch.setattr(embedded.store.claims, "settle", end_the_step_and_settle)
    with ThreadPoolExecutor() as pool:
        run_jobs(embedded)
    with embedded.store.db.session() as session:
        assert session.column("SELECT position FROM sooner.journal ORDER BY number") == [1, 2]


def test_a_call_that_a_resume_does_not_make_leaves_the_cancel_its_turn(embedded):
    seen, is_cancelled = [], asyncio.Event()
    slow = sooner.step(name="slow")(is_cancelled.wait)

    async def aside():
        await slow()
        seen.append("aside")

    @sooner.step
    async def dropped() -> None:
        embedded.job(sooner.current_job().id).cancel()

    @embedded.task
    async def work() -> None:
        task = asyncio.create_task(aside())
        if is_first_run():
            await dropped()
            sooner.current_job().host.cancel(sooner.current_job())
        try:
            await sooner.areceive("never")
        except sooner.Cancelled:
            seen.append("cancelled")
            is_cancelled.set()
            await task
            await fresh()
            raise

    work.enqueue()
    run_jobs(embedded, resume_every_step=True)
    assert seen[:4] == ["cancelled", "aside"] * 2


async def fresh_unless_stuck(text):
    if text == "stuck":
        await read_a_socket(3600)
    return await fresh()


@pytest.mark.parametrize(("call", "texts"), [(fresh, ["", ""]), (fresh_unless_stuck, ["stuck"])])
def test_the_calls_of_a_clean_up_keep_their_results_however_far_the_io_gets(embedded, call, texts):
    async def part():
        async def loser():
            try:
                await read_a_socket(3600 if is_first_run() else 0)
                await asyncio.gather(*map(call, texts))
            except asyncio.CancelledError:
                return await asyncio.gather(call(""), call(""))

        task = asyncio.create_task(loser())
        await read_a_socket(0 if is_first_run() else 0.05)
        await fresh("winner")
        task.cancel()
        return await task

    first, second = seen_by_each_run(embedded, part)
    assert first == second
