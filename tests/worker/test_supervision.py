"""Children that crash, freeze, grow or are told to stop."""

import os
import signal
import time

import psutil
import pytest

import sooner
from sooner.core.attempts import MAX_CRASHES
from sooner.core.records import WorkerSpec
from sooner.dispatch.dispatcher import Dispatcher
from sooner.scheduling.planner import Capacity
from sooner.scheduling.policies import Settings
from sooner.worker.pool import QUARANTINE_PROCESSES
from tests.servers import wait_for
from tests.worker.test_leases import gone

TASKS = """
    @app.task(retries=0)
    def work(name: str = "go") -> int:
        note("runs", os.getpid())
        until(name)
        return sooner.current_job().attempt

    @app.task
    def pid() -> int:
        return os.getpid()
"""


def test_job_that_kills_its_process_fails_and_its_neighbours_do_not(project):
    shop = project.tasks(
        TASKS
        + """
    @app.task(retries=100)
    def poison():
        os.kill(os.getpid(), signal.SIGKILL)
    """
    )
    neighbours = shop.work.enqueue_many([()] * 2)
    project.worker()
    wait_for(lambda: len(project.notes("runs")) == 2)
    poison = shop.poison.enqueue()
    with pytest.raises(sooner.JobFailed, match="killed by signal 9"):
        poison.result(60)
    project.allow("go")
    assert poison.attempts == MAX_CRASHES
    assert [job.result(30) for job in neighbours] == [2, 2]


def test_crash_among_many_jobs_starts_few_processes_and_fails_only_its_cause(local):
    shop = local.tasks("""
        @app.task(retries=0)
        async def work(poison: bool):
            note("runs")
            await auntil("crash" if poison else "go")
            if poison:
                os._exit(1)
    """)
    poison, *neighbours = shop.work.enqueue_many([(True,)] + [(False,)] * 29)
    worker = local.worker("--slots", 30)
    wait_for(lambda: len(local.notes("runs")) == 30)
    local.allow("crash")
    with pytest.raises(sooner.JobFailed, match="exited with status 1"):
        poison.result(60)
    assert len(worker.children()) <= 1 + 3 * QUARANTINE_PROCESSES
    local.allow("go")
    for job in neighbours:
        job.result(30)


def test_task_that_is_gone_from_the_code_on_disk_waits_for_a_restart(local):
    shop = local.tasks("@app.task(timeout=60)\ndef old(): ...")
    worker = local.worker()
    local.tasks("@app.task(timeout=60)\ndef new(): ...")
    job = shop.old.enqueue()
    wait_for(lambda: worker.log.count("restart the worker") > 1)
    worker.terminate()
    assert (worker.wait(30), job.refresh().state, job.attempts) == (0, "ready", 0)


def test_crash_among_tiny_jobs_is_pinned_on_the_right_one(local):
    shop = local.tasks("""
        @app.task(retries=0)
        def tiny(n: int):
            if n == 700:
                os._exit(1)
    """)
    jobs = shop.tiny.enqueue_many([(n,) for n in range(1000)])
    local.drain()
    assert [n for n, job in enumerate(jobs) if job.refresh().state != "succeeded"] == [700]


@pytest.mark.parametrize(
    ("number", "cause"),
    [(signal.SIGKILL, "killed by signal 9"), (signal.SIGSTOP, "frozen for longer than the lease")],
)
def test_dead_or_frozen_child_is_replaced_and_the_other_runs_on(local, number, cause):
    shop = local.tasks(TASKS)
    jobs = shop.work.enqueue_many([()] * 2)
    worker = local.worker("--processes", 2, "--slots", 1, "--lease", 1)
    wait_for(lambda: len(set(local.notes("runs"))) == 2)
    os.kill(int(local.notes("runs")[0]), number)
    wait_for(lambda: len(local.notes("runs")) == 3)
    local.allow("go")
    assert sorted(job.result(30) for job in jobs) == [1, 2]
    assert cause in worker.log


def test_child_that_is_throttled_with_signals_is_not_taken_for_frozen(local):
    job = local.tasks(TASKS).work.enqueue()
    local.worker("--lease", 2)
    [pid] = map(int, wait_for(lambda: local.notes("runs")))
    for _ in range(15):  # as cpulimit does
        os.kill(pid, signal.SIGSTOP)
        time.sleep(0.2)
        os.kill(pid, signal.SIGCONT)
        time.sleep(0.002)
    local.allow("go")
    assert job.result(30) == 1


def test_killed_supervisor_leaves_nothing_behind_even_with_the_gil_held(local):
    shop = local.tasks("""
        @app.task
        def hog():
            import ctypes, subprocess
            note("pids", subprocess.Popen(["sleep", "600"]).pid)
            ctypes.PyDLL(None).sleep(600)
    """)
    shop.hog.enqueue()
    worker = local.worker("--processes", 2)
    wait_for(lambda: local.notes("pids"))
    family = worker.children()
    worker.kill()
    assert len(family) == 3
    wait_for(lambda: all(gone(process.pid) for process in family))


def test_term_drains_then_hands_back_without_spending_a_retry(project):
    shop = project.tasks(
        TASKS
        + """
    if "shop:app" in sys.argv:  # the supervisor's clock jumps an hour when the test says so
        from sooner.worker import supervisor
        late = (HERE / "hour.allowed").exists
        supervisor.monotonic = lambda: time.monotonic() + 3600 * late()
    """
    )
    quick, slow, waiting = shop.work.enqueue_many([("quick",), ("slow",), ("slow",)])
    worker = project.worker("--slots", 2, "--grace", 3600)
    wait_for(lambda: len(project.notes("runs")) == 2)
    worker.terminate()
    wait_for(lambda: "stopping" in worker.log)
    project.allow("quick")
    quick.result(30)
    project.allow("hour")
    assert worker.wait(30) == 0
    assert [(job.refresh().state, job.attempts) for job in (quick, slow, waiting)] == [
        ("succeeded", 1),
        ("ready", 1),
        ("ready", 0),
    ]
    assert all(map(gone, project.notes("runs")))
    project.allow("slow")
    (project.folder / "hour.allowed").unlink()
    project.drain()
    assert slow.result(0) == 2


def test_second_signal_hands_back_at_once(project):
    shop = project.tasks(TASKS)
    job = shop.work.enqueue()
    worker = project.worker("--grace", 3600)
    wait_for(lambda: project.notes("runs"))
    worker.send_signal(signal.SIGINT)
    wait_for(lambda: "stopping" in worker.log)
    worker.send_signal(signal.SIGINT)
    assert worker.wait(30) == 0
    assert job.refresh().state == "ready"


def test_term_to_every_process_of_a_unit_still_drains(local):
    shop = local.tasks(TASKS)
    job = shop.work.enqueue()
    worker = local.worker()
    wait_for(lambda: local.notes("runs"))
    for process in (*worker.children(), worker):
        process.terminate()
    wait_for(lambda: "stopping" in worker.log)
    local.allow("go")
    assert (worker.wait(30), job.result(0)) == (0, 1)


def test_child_is_recycled_by_job_count(local):
    shop = local.tasks(TASKS)
    jobs = shop.pid.enqueue_many([()] * 30)
    local.drain("--max-jobs", 10, "--slots", 10)  # or a child may retire, and then hand some back
    pids = [job.result() for job in jobs]
    assert max(map(pids.count, pids)) == 10
    assert {job.attempts for job in jobs} == {1}


def test_child_is_recycled_by_memory(local):
    shop = local.tasks("""
        LEAK = []

        @app.task
        def leak() -> int:
            LEAK.append(b"x" * (150 << 20))
            return os.getpid()
    """)
    local.worker("--max-memory", 120)
    first = shop.leak.enqueue().result(30)
    wait_for(lambda: gone(first))
    assert shop.leak.enqueue().result(30) != first


def test_hooks_bracket_the_jobs_of_each_process(local):
    shop = local.tasks("""
        @app.on_startup
        async def connect(): note(os.getpid(), "open")

        app.on_startup(lambda: asyncio.run(asyncio.sleep(0)))  # This unsets the thread's loop.

        @app.on_shutdown
        def disconnect(): note(os.getpid(), asyncio.run(asyncio.sleep(0, "close")))

        @app.task
        def use() -> int:
            note(os.getpid(), "use")
            return os.getpid()
    """)
    jobs = shop.use.enqueue_many([()] * 2)
    local.drain("--max-jobs", 1)
    assert [local.notes(job.result()) for job in jobs] == [["open", "use", "close"]] * 2


def test_failing_startup_hook_stops_the_worker_and_spends_no_attempt(local):
    shop = local.tasks(TASKS + "\n    @app.on_startup\n    def broken(): raise OSError('no cache')")
    job = shop.pid.enqueue()
    worker = local.worker()
    assert worker.wait(30) == 1
    assert "no cache" in worker.log
    assert "exited with status 1" in worker.log
    assert (job.refresh().state, job.attempts) == ("ready", 0)


@pytest.mark.parametrize("define", ["def", "async def"])
def test_forked_copy_that_leaves_its_task_exits_and_reports_nothing(local, define):
    shop = local.tasks(f"""
        @app.task(retries=0)
        {define} fork(how: str) -> int:
            if not (pid := os.fork()):
                if how == "return":
                    return -1
                raise SystemExit(7) if how == "exit" else OSError("in the copy")
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    """)
    jobs = shop.fork.enqueue_many([("exit",), ("return",), ("raise",)])
    local.drain("--slots", 1)
    assert [job.result(0) for job in jobs] == [7, 0, 1]


def test_orphans_of_jobs_are_reaped_when_the_worker_is_their_init(local):
    shop = local.tasks("""
        if "shop:app" in sys.argv:  # PR_SET_CHILD_SUBREAPER: orphans come to us, as to pid 1
            import ctypes
            ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)

        @app.task
        def script():
            os.system(f"sleep 0.1 & echo $! >> {HERE}/orphans.notes")
    """)
    local.worker()
    for job in shop.script.enqueue_many([()] * 5):
        job.result(30)
    orphans = local.notes("orphans")
    assert len(orphans) == 5
    wait_for(lambda: not any(psutil.pid_exists(int(pid)) for pid in orphans))


def test_workers_lost_and_processes_crashed_are_counted_apart(project):
    shop = project.tasks("""
        @app.task(retries=0)
        def work() -> int:
            if (attempt := sooner.current_job().attempt) < 7:
                os._exit(1)
            return attempt
    """)
    job, store = shop.work.enqueue(), shop.app.store
    for _ in range(3):
        dispatcher = Dispatcher(store, WorkerSpec("killed", slots=1), Settings())
        dispatcher.refresh()
        assert dispatcher.claim(Capacity(1))
        assert store.leases.rescue([lease.worker for lease in store.leases.in_use()[0]], 0) == 1
    project.drain()
    assert job.result(0) == 7
