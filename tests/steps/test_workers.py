"""Flows on real workers."""

import signal

from tests.servers import wait_for

LONG = """
    @sooner.step
    def part(n: int) -> int:
        note("parts", n)
        time.sleep(0 if (HERE / "hurry.allowed").exists() else 0.1)
        return n

    @sooner.step
    async def apart(n: int) -> int:
        return await asyncio.to_thread(part.__wrapped__, n)

    @app.task(retries=0)
    def long() -> int:
        sooner.current_job().report(0.25, "begun")
        return sum(part(n) for n in range(600))

    @app.task(retries=0)
    async def along() -> int:
        return sum([await apart(n) for n in range(600)])

    @app.task
    def short() -> None: ...
"""


def test_a_job_leaves_a_stopping_worker_between_two_steps(project):
    shop = project.tasks(LONG)
    jobs = [shop.long.enqueue(), shop.along.enqueue()]
    worker = project.worker("--processes", 1, "--grace", 60)
    wait_for(lambda: project.notes("parts").count("2") == 2)
    worker.send_signal(signal.SIGTERM)
    assert worker.wait(30) == 0
    assert [(job.refresh().state, job.error) for job in jobs] == [("ready", None)] * 2
    assert jobs[0].progress.message == "begun"
    project.allow("hurry")
    project.drain("--processes", 1)
    assert [job.result(0) for job in jobs] == [sum(range(600))] * 2
    assert len(project.notes("parts")) == 1200
    assert shop.app.store.estimates.totals("succeeded") == {"shop.long": 1, "shop.along": 1}


def test_a_long_job_gives_way_to_a_short_one_and_keeps_its_age(project):
    shop = project.tasks(LONG)
    project.worker("--processes", 1, "--slots", 1)
    shop.short.enqueue().result(30)
    job = shop.long.enqueue()
    wait_for(lambda: project.notes("parts"))
    shop.short.enqueue().result(30)
    assert len(project.notes("parts")) < 600
    project.allow("hurry")
    assert job.result(60) == sum(range(600))
    [first] = shop.app.store.jobs.attempts(job.id)
    assert (first.ending, first.ready_at) == ("yielded", shop.app.store.jobs.get(job.id).ready_at)
    assert len(project.notes("parts")) == 600


def test_a_crash_repeats_only_the_step_that_it_cut_off(project):
    shop = project.tasks("""
        @app.task
        def square(n: int) -> int:
            return n * n

        @sooner.step
        def split() -> list[sooner.Job[int]]:
            note("steps", "split")
            return square.enqueue_many([(n,) for n in range(1500)])

        @sooner.step
        def crash_once(n: int) -> None:
            note("steps", n)
            if not (HERE / str(n)).exists():
                (HERE / str(n)).touch()
                os._exit(1)

        @app.task(retries=0)
        def parent() -> int:
            children = split()
            crash_once(0)
            sooner.sleep(0.05)
            return sum(sooner.join(children)) + sooner.receive("extra")
    """)
    job = shop.parent.enqueue()
    project.worker("--processes", 1, "--slots", 1)
    wait_for(lambda: job.refresh().state == "blocked")
    job.send("extra", 1)
    assert job.result(60) == sum(n * n for n in range(1500)) + 1
    assert project.notes("steps") == ["split", "0", "0"]
