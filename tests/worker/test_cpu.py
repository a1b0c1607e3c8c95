"""CPU-bound work: `process=True`, and naming the tasks that need it."""

import json

import pytest

import sooner
from tests.servers import wait_for

SPIN = """
    def spin(seconds):
        end = time.thread_time() + seconds
        while time.thread_time() < end:
            sum(range(20_000))
"""


def test_process_task_has_the_main_thread_of_a_process_that_is_reused(local):
    shop = local.tasks("""
        import threading

        @app.middleware
        async def on_the_loop(job):
            await asyncio.sleep(0)
            yield

        def where():
            signal.signal(signal.SIGALRM, signal.SIG_IGN)  # only the main thread may
            return os.getpid()

        @app.task(process=True, retries=0)
        def plain():
            asyncio.get_event_loop().run_until_complete(asyncio.sleep(0))
            asyncio.run(asyncio.sleep(0))
            return where()

        @app.task(process=True, timeout=60, retries=0)
        def timed():
            sooner.sleep(0.01)
            return sooner.step(where)()

        @app.task(process=True, retries=0)
        async def awaited():
            return where()

        @app.task
        def shared():
            return os.getpid()
    """)
    local.worker()
    pids = {task.enqueue().result(30) for task in (shop.plain, shop.timed, shop.awaited) * 3}
    assert len(pids) == 1
    assert shop.shared.enqueue().result(30) not in pids


def test_process_task_is_stopped_by_a_timeout_or_a_cancel_and_crashes_alone(local):
    shop = local.tasks("""
        @app.task(process=True, timeout=0.2, retries=0)
        def timed():
            while True: pass

        @app.task(process=True)
        def endless():
            note("began")
            until("never")

        @app.task(process=True)
        def crash():
            if sooner.current_job().attempt == 1:
                os._exit(1)

        @app.task
        def neighbour():
            until("end")
    """)
    local.worker()
    neighbour, endless = shop.neighbour.enqueue(), shop.endless.enqueue()
    with pytest.raises(sooner.JobFailed, match="timeout"):
        shop.timed.enqueue().result(30)
    shop.crash.enqueue().result(30)
    wait_for(lambda: local.notes("began"))
    endless.cancel()
    with pytest.raises(sooner.JobCancelled):
        endless.result(30)
    local.allow("end")
    neighbour.result(30)
    assert neighbour.attempts == 1


def test_log_and_report_name_a_hog_and_do_not_advise_more_slots(project):
    shop = project.tasks(
        SPIN
        + """
    @app.task
    def crunch():
        spin(0.06)

    @app.task
    async def victim():
        for _ in range(5):
            await asyncio.sleep(0.01)
    """
    )
    worker = project.worker("--slots", 4, "--log-format", "json")

    def named():  # which takes longer on a busy machine, where it is harder to be sure
        for job in shop.crunch.enqueue_many([()] * 24) + shop.victim.enqueue_many([()] * 4):
            job.result(60)
        return "shop.crunch has held the GIL" in worker.log

    wait_for(named, 120)
    worker.terminate()
    assert worker.wait(60) == 0
    log = worker.log
    assert "shop.victim has" not in log
    events = [json.loads(line) for line in log.splitlines() if '"cpu_seconds"' in line]
    assert min(e["cpu_seconds"] for e in events if e["task"] == "shop.crunch") >= 0.06
    for source in ((), ("worker-0.log",)):
        report = json.loads(project.sooner("report", "--json", *source).stdout)
        assert list(report["hogs"]) == ["shop.crunch"]
        advice = report["by_lane"][0]["advice"]
        assert "Give shop.crunch process=True" in advice and "Add slots" not in advice


def test_blocking_the_loop_is_named_but_waiting_and_a_process_task_are_not(local):
    shop = local.tasks(
        SPIN
        + """
    @app.task
    async def blocks():
        time.sleep(0.7)

    @app.task
    def waits():
        time.sleep(0.7)

    @app.task(process=True)
    def apart():
        spin(0.7)
    """
    )
    for task in (shop.blocks, shop.waits, shop.apart):
        task.enqueue()
    assert "shop.blocks has blocked the event loop" in local.drain()
    assert list(json.loads(local.sooner("report", "--json").stdout)["hogs"]) == ["shop.blocks"]


def test_c_code_is_named_only_if_it_keeps_the_gil(local):
    shop = local.tasks("""
        import hashlib, re

        @app.task
        def hashes():
            hashlib.pbkdf2_hmac("sha256", b"", b"", 1_000_000)

        @app.task
        def matches():
            end, length = time.thread_time() + 0.6, 22
            while time.thread_time() < end:
                re.match("(a+)+$", "a" * (length := length + 1) + "b")
            end = time.thread_time() + 0.03  # so that the watching thread can note its last wait
            while time.thread_time() < end:
                pass
    """)
    shop.hashes.enqueue_many([()] * 6)
    assert "process=True" not in local.drain()
    shop.matches.enqueue()
    assert "shop.matches has held the GIL" in local.drain()
