"""Timeouts and cancels really stop a running job, and only that job."""

import math
from unittest.mock import Mock

import pytest

import sooner
from sooner.worker.child.channel import ChildSetup
from sooner.worker.config import WorkerConfig
from sooner.worker.process import Child
from sooner.worker.slot_allocator import SlotAllocator
from tests.servers import wait_for
from tests.worker.patches import FIRST_ATTEMPT_TIMED, ONCE_BEGUN
from tests.worker.test_leases import gone

NEIGHBOURS = """
    @app.task
    def neighbour():
        note("neighbours")
        until("go")

    @app.task
    async def async_neighbour():
        note("neighbours")
        await auntil("go")
"""

# Each attempt holds a file lock for as long as it runs, so an overlap fails the next one.
STUCK = """
    import fcntl

    @app.task(timeout=0.3, retries=1, backoff=0)
    {define} stuck():
        with (HERE / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            {block}
"""


@pytest.mark.parametrize(
    ("url", "define", "block"),
    [
        ("sqlite", "def", "time.sleep(600)"),
        ("postgres", "def", "time.sleep(600)"),
        ("sqlite", "def", "import ctypes; ctypes.PyDLL(None).sleep(600)"),
        ("sqlite", "async def", "await asyncio.sleep(600)"),
        ("postgres", "async def", "await asyncio.sleep(600)"),
        ("sqlite", "async def", "time.sleep(600)"),
        ("sqlite", "async def", "while True: pass"),
    ],
    indirect=["url"],
)
def test_timed_out_job_has_stopped_before_its_retry_and_neighbours_run_on(project, define, block):
    shop = project.tasks(NEIGHBOURS + STUCK.format(define=define, block=block))
    neighbours = [shop.neighbour.enqueue(), shop.async_neighbour.enqueue()]
    project.worker()
    wait_for(lambda: len(project.notes("neighbours")) == 2)
    job = shop.stuck.enqueue()
    with pytest.raises(sooner.JobFailed, match=r"timeout of 0\.3 s"):
        job.result(30)
    assert [attempt.ending for attempt in shop.app.store.jobs.attempts(job.id)] == ["timeout"]
    project.allow("go")
    for neighbour in neighbours:
        neighbour.result(30)
    assert len(project.notes("neighbours")) == 2


def test_timeout_ends_what_the_job_started(local):
    shop = local.tasks(f"""{ONCE_BEGUN}
        @app.task(timeout=0.2, retries=0)
        def convert():
            import subprocess
            child = subprocess.Popen(["sleep", "600"])
            note("pids", child.pid)
            begun()
            child.wait()
    """)
    job = shop.convert.enqueue()
    local.drain()
    [pid] = local.notes("pids")
    wait_for(lambda: gone(pid))
    assert job.refresh().error.type == "Timeout"


def test_async_job_that_swallows_its_cancellation_loses_its_process(local):
    shop = local.tasks(f"""{ONCE_BEGUN}
        if "shop:app" in sys.argv:
            process.STOP_SECONDS = 0.2

        @app.task(timeout=0.2, retries=0)
        async def stubborn():
            note("pids", os.getpid())
            while True:
                try:
                    begun()
                    await asyncio.sleep(600)
                except asyncio.CancelledError:
                    pass
    """)
    job = shop.stubborn.enqueue()
    local.worker()
    with pytest.raises(sooner.JobFailed, match="Timeout"):
        job.result(30)
    assert gone(*local.notes("pids"))


def test_jobs_with_a_timeout_share_a_pooled_process(local):
    shop = local.tasks("@app.task(timeout=60)\ndef pid() -> int: return os.getpid()")
    jobs = shop.pid.enqueue_many([()] * 20)
    local.drain("--slots", 1)
    assert len({job.result() for job in jobs}) == 1


def test_cancel_reaches_each_sort_of_running_job(project):
    shop = project.tasks("""
        @app.task
        async def awaiting():
            try:
                note("started")
                await asyncio.sleep(600)
            finally:
                note("cleaned")

        @app.task(timeout=600)
        def killable():
            note("started")
            time.sleep(600)

        @app.task
        def polite():
            note("started")
            while not sooner.current_job().cancelled:
                time.sleep(0.005)
            note("cleaned")
    """)
    jobs = [task.enqueue() for task in (shop.awaiting, shop.killable, shop.polite)]
    project.worker()
    wait_for(lambda: len(project.notes("started")) == 3)
    for job in jobs:
        assert job.cancel()
        with pytest.raises(sooner.JobCancelled):
            job.result(30)
    assert (len(project.notes("started")), len(project.notes("cleaned"))) == (3, 2)


OUTLASTS = """
    if "shop:app" in sys.argv:  # only a job that will not stop should run out of time
        from sooner.worker import process, supervisor
        process.UNWIND_SECONDS, supervisor.SAVE_SECONDS = {seconds}, 600

    @app.on_shutdown
    def close():
        note("ends", "hook")

    @app.task(retries=0, process={process})
    async def outlasts():
        try:
            note("started")
            {block}
        except asyncio.CancelledError:
            await asyncio.sleep(0)
            return "only part of the work"
        finally:
            note("ends", f"finally, cancelled={{sooner.current_job().cancelled}}")

    @app.task(retries=0)
    def threaded():
        note("started")
        until("never")

    @sooner.step
    async def work():
        try:
            note("started")
            await asyncio.sleep(600)
        finally:
            note("ends", "step")

    @sooner.step
    async def refund():
        note("ends", "refund")

    @app.task(retries=0)
    async def flow():
        try:
            await work()
        finally:
            await refund()

    @app.task(retries=0)
    async def stubborn():
        note("started")
        while True:
            try:
                await asyncio.sleep(600)
            except asyncio.CancelledError:
                pass
"""
FINALLY = "finally, cancelled=False"


@pytest.mark.parametrize(
    ("tasks", "block", "process", "ends"),
    [
        (["outlasts"], "await asyncio.sleep(600)", False, [FINALLY, "hook"]),
        (["outlasts"], "time.sleep(600)", False, [FINALLY, "hook"]),
        (["outlasts"], "while True: pass", True, [FINALLY, "hook", "hook"]),
        (["outlasts", "threaded"], "await asyncio.sleep(600)", False, [FINALLY]),
        (["flow"], "pass", False, ["hook", "step"]),
        (["stubborn"], "pass", False, []),
    ],
)
def test_async_job_that_outlasts_the_grace_unwinds_and_goes_back_in_line(
    local, tasks, block, process, ends
):
    shop = local.tasks(OUTLASTS.format(block=block, process=process, seconds=600 if ends else 0.2))
    jobs = [getattr(shop, name).enqueue() for name in tasks]
    worker = local.worker("--grace", 0, "--processes", 1)
    wait_for(lambda: len(local.notes("started")) == len(jobs))
    worker.terminate()
    assert worker.wait(30) == 0
    assert sorted(local.notes("ends")) == ends
    assert {job.refresh().state for job in jobs} == {"ready"}
    assert "Traceback" not in worker.log and "ERROR" not in worker.log


def test_sync_job_with_a_timeout_may_set_a_signal_handler(local):
    shop = local.tasks("""
        @app.task(timeout=60, retries=0)
        def alarmed():
            signal.signal(signal.SIGALRM, signal.SIG_IGN)
    """)
    job = shop.alarmed.enqueue()
    local.drain()
    assert job.result(0) is None


def test_timeout_acts_in_a_pooled_process_that_an_earlier_job_left_blocked(local):
    shop = local.tasks(f"""{FIRST_ATTEMPT_TIMED}
        @app.task(process=True)
        async def litter():
            async def block():
                await auntil("block")
                note("blocked")
                time.sleep(600)

            app.litter = asyncio.create_task(block())

        @app.task(timeout=0.2, retries=1, backoff=0)
        def work(): return sooner.current_job().attempt
    """)
    local.worker()
    shop.litter.enqueue().result(30)
    local.allow("block")
    wait_for(lambda: local.notes("blocked"))
    assert shop.work.enqueue().result(30) == 2


def test_child_that_is_told_to_leave_takes_no_job_that_would_miss_the_notice(monkeypatch):
    monkeypatch.setattr("sooner.worker.process.OsProcess", Mock)
    monkeypatch.setattr("sooner.worker.child.channel.Channel.flush", Mock())
    child = Child(ChildSetup("", None, [], [], "text"), {}, WorkerConfig(), 0, now=0.0)
    child.state = "serving"
    child.leave(by=25.0, now=0.0)
    assert SlotAllocator([child], 8, math.inf, now=0.0).capacity().slots == 0
