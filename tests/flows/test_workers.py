"""Flows on real workers."""

import signal

import pytest

import sooner
from tests.servers import wait_for

sqlite_only = pytest.mark.parametrize("url", ["sqlite"], indirect=True)
ONE_SLOT = ("--processes", 1, "--slots", 1)

# The flows take steps until the test allows "end". `borrow` is known to be short, but is not.
FLOWS = """
    import contextlib, itertools, sqlite3, tempfile, threading
    from sooner.worker import process

    def going_on():
        return not (HERE / "end.allowed").exists()

    @sooner.step
    def part(n: int) -> bool:
        note("parts", f"{sooner.current_job().id} {n}")
        time.sleep(0.01)
        return going_on()

    @sooner.step
    async def apart(n: int) -> bool:
        note("parts", f"{sooner.current_job().id} {n}")
        await asyncio.sleep(0.01)
        return going_on()

    @sooner.step
    def release() -> None:
        note("released")

    @sooner.step
    async def arelease() -> None:
        note("released")

    def parts():
        for n in itertools.takewhile(part, itertools.count()):
            pass

    def define(name, **options):
        @app.task(name=name, retries=0, **options)
        def flow() -> None:
            try:
                parts()
            except sooner.Cancelled:
                release()
                raise

        @app.task(name=f"a{name}", retries=0, **options)
        async def aflow() -> None:
            try:
                for n in itertools.count():
                    if not await apart(n):
                        break
            except asyncio.CancelledError:
                await arelease()
                raise

        return flow, aflow

    long, along = define("long")
    timed, atimed = define("timed", timeout=15)
    killable, _ = define("killable", timeout=600)
    apart_, _ = define("apart", process=True)

    @app.task
    def borrow(hold: bool = False) -> None:
        if hold:
            note("borrowed")
            until("return")
"""

# Once "late PID" is allowed, the worker checks that process's deadlines as if 15 s had passed.
LATE = """
    from sooner.worker.process import Child

    def enforce_late(child, now, enforce=Child.enforce):
        is_late = (HERE / f"late {child.process.pid}.allowed").exists()
        return min(enforce(child, now + 15 * is_late), now + 0.02)

    if "pytest" not in sys.modules:
        Child.enforce = enforce_late
"""


def start(project, source="", *options):
    shop = project.tasks(FLOWS + source)
    first = shop.borrow.enqueue()
    worker = project.worker(*(options or ONE_SLOT))
    first.result(30)
    return shop, worker


def stepping(project, *jobs):
    """Wait until each job has stored a step."""
    wait_for(lambda: {*project.notes("parts")} >= {f"{job.id} 1" for job in jobs})


def paused(project, shop, task):
    """Start a flow on the only slot, and have it lend that until the test allows "return"."""
    job = task.enqueue()
    stepping(project, job)
    shop.borrow.enqueue(hold=True)
    wait_for(lambda: project.notes("borrowed"))
    return job


def endings(shop, job):
    return [attempt.ending for attempt in shop.app.store.jobs.attempts(job.id)]


IN_BLOCKS = """
    db = sqlite3.connect(HERE / "rows.db", check_same_thread=False)
    db.execute("CREATE TABLE IF NOT EXISTS row (n)")

    @sooner.step
    def insert(n: int) -> None:
        db.execute("INSERT INTO row VALUES (?)", (n,))

    @sooner.step(key=["n"])
    def write(folder: str, n: int) -> None:
        pathlib.Path(folder, str(n)).touch()

    def twenty(step):
        for n in range(20):
            step(n)
            if n == 9:
                parts()

    @app.task(retries=0)
    def in_transaction() -> int:
        with db:
            twenty(insert)
        return db.execute("SELECT count(*) FROM row").fetchone()[0]

    @app.task(retries=0)
    def in_folder() -> int:
        with tempfile.TemporaryDirectory() as folder:
            twenty(lambda n: write(folder, n))
            return len(os.listdir(folder))
"""


def test_jobs_give_way_without_leaving_their_with_blocks(project):
    shop, _ = start(project, IN_BLOCKS, "--processes", 2, "--slots", 1)
    jobs = [shop.in_transaction.enqueue(), shop.in_folder.enqueue()]
    stepping(project, *jobs)
    borrowers = [shop.borrow.enqueue(hold=True) for _ in jobs]
    wait_for(lambda: project.notes("borrowed"))
    project.allow("return")
    for borrower in borrowers:
        borrower.result(30)
    project.allow("end")
    assert [(job.result(30), job.refresh().attempts) for job in jobs] == [(20, 1)] * 2


def test_a_stop_ends_a_pause_and_lets_the_flow_use_the_grace(project):
    shop, worker = start(project, IN_BLOCKS, *ONE_SLOT, "--grace", 60)
    job = paused(project, shop, shop.in_transaction)
    before = len(project.notes("parts"))
    worker.send_signal(signal.SIGTERM)
    wait_for(lambda: len(project.notes("parts")) > before + 5, 20)
    project.allow("end")
    project.allow("return")
    assert worker.wait(30) == 0
    assert (job.result(0), job.refresh().attempts) == (20, 1)


@sqlite_only
def test_a_flow_that_outlasts_the_grace_leaves_between_two_steps(project):
    shop, worker = start(project, "", "--processes", 1, "--grace", 1.5)
    jobs = [shop.long.enqueue(), shop.along.enqueue()]
    stepping(project, *jobs)
    worker.send_signal(signal.SIGTERM)
    assert worker.wait(30) == 0
    assert [endings(shop, job) for job in jobs] == [["yielded"]] * 2
    project.allow("end")
    project.drain("--processes", 1)
    assert [job.refresh().state for job in jobs] == ["succeeded"] * 2
    assert len(project.notes("parts")) == len(set(project.notes("parts")))


@sqlite_only
def test_a_lent_slot_never_goes_to_another_long_job(project):
    shop, _ = start(project, "", *ONE_SLOT, "--max-jobs", 3)
    jobs = shop.along.enqueue_many([()] * 3)
    stepping(project, jobs[0])
    for _ in range(4):
        shop.borrow.enqueue().result(30)
    assert [job.refresh().state for job in jobs] == ["running", "ready", "ready"]
    project.allow("end")
    assert [(job.result(30), job.refresh().attempts) for job in jobs] == [(None, 1)] * 3


@sqlite_only
def test_a_paused_job_goes_on_if_the_borrower_waits_for_its_lock(project):
    shop, _ = start(
        project,
        """
    process.MAX_PAUSE = 0.2
    lock = threading.Lock()

    @app.task
    def locked() -> None:
        with lock:
            parts()

    @app.task
    def wants_lock() -> None:
        note("wanted")
        with lock:
            pass
    """,
    )
    shop.wants_lock.enqueue().result(30)
    job = shop.locked.enqueue()
    stepping(project, job)
    borrower = shop.wants_lock.enqueue()
    wait_for(lambda: len(project.notes("wanted")) == 2)
    project.allow("end")
    borrower.result(20)
    assert (job.result(20), job.refresh().attempts) == (None, 1)


@sqlite_only
@pytest.mark.parametrize("task", ["timed", "atimed"])
def test_a_timeout_does_not_run_during_a_pause_and_runs_on_after_it(project, task):
    shop, worker = start(project, LATE)
    job = paused(project, shop, getattr(shop, task))
    for child in worker.children():
        project.allow(f"late {child.pid}")
    with pytest.raises(TimeoutError):
        job.result(0.5)
    project.allow("return")
    with pytest.raises(sooner.JobFailed, match="timeout"):
        job.result(30)


@sqlite_only
def test_a_paused_job_runs_again_if_its_process_dies(project):
    shop, worker = start(project)
    job = paused(project, shop, shop.long)
    for child in worker.children():
        child.kill()
    project.allow("end")
    project.allow("return")
    job.result(30)
    assert endings(shop, job) == ["crashed"]


def test_a_cancelled_flow_cleans_up_however_it_runs(project):
    shop, _ = start(project, "", "--processes", 1)
    jobs = [task.enqueue() for task in (shop.long, shop.along, shop.killable, shop.apart_)]
    stepping(project, *jobs)
    for job in jobs:
        job.cancel()
    wait_for(lambda: all(job.refresh().state == "cancelled" for job in jobs))
    assert len(project.notes("released")) == 4
    assert [job.attempts for job in jobs] == [1, 1, 2, 2]


@sqlite_only
@pytest.mark.parametrize("task", ["long", "along"])
def test_a_paused_flow_is_woken_to_clean_up(project, task):
    shop, _ = start(project)
    job = paused(project, shop, getattr(shop, task))
    job.cancel()
    wait_for(lambda: job.refresh().state == "cancelled", 20)
    assert len(project.notes("released")) == 1


@sqlite_only
def test_a_clean_up_outlasts_the_jobs_timeout_but_not_its_own(project):
    shop, _ = start(
        project,
        """
    process.CLEANUP_SECONDS = 2

    def stubborn() -> None:
        with contextlib.suppress(sooner.Cancelled):
            parts()
        release()
        for n in itertools.count(1):
            part(-n)

    shared = app.task(name="shared")(stubborn)
    alone = app.task(name="alone", timeout=1.5)(stubborn)

    @app.task(timeout=1.5)
    async def on_loop() -> None:
        with contextlib.suppress(asyncio.CancelledError):
            for n in itertools.count():
                await apart(n)
        await arelease()
        for n in itertools.count(1):
            await apart(-n)
    """,
        *("--processes", 1),
    )
    jobs = []
    for task in shop.shared, shop.alone, shop.on_loop:
        jobs.append(task.enqueue())
        stepping(project, jobs[-1])
        jobs[-1].cancel()
    wait_for(lambda: all(job.refresh().state == "cancelled" for job in jobs))
    assert len(project.notes("released")) == 3
    assert not any("timeout" in endings(shop, job) for job in jobs)


@sqlite_only
def test_a_job_that_was_cancelled_before_its_first_step_takes_none(project):
    shop, _ = start(
        project,
        """
    @app.task
    def late() -> None:
        note("began")
        while not sooner.current_job().cancelled:
            time.sleep(0.005)
        release()
    """,
    )
    job = shop.late.enqueue()
    wait_for(lambda: project.notes("began"))
    job.cancel()
    wait_for(lambda: job.refresh().state == "cancelled")
    assert not project.notes("released")


def test_a_new_step_gives_back_the_retries_of_a_job_that_is_killed(project):
    source = """
    @sooner.step
    def part(n: int) -> int:
        return sooner.current_job().attempt

    @app.task(timeout=15, retries=1, backoff=0)
    def slow() -> None:
        for n in range(2):
            if part(n) == sooner.current_job().attempt:
                (HERE / f"late {os.getpid()}.allowed").touch()
                time.sleep(600)

    @app.task(retries=0)
    def crashing() -> None:
        for n in range(5):
            if part(n) == sooner.current_job().attempt:
                os._exit(1)
    """
    shop = project.tasks(LATE + source)
    jobs = [shop.slow.enqueue(), shop.crashing.enqueue()]
    project.worker("--processes", 1)
    assert [job.result(60) for job in jobs] == [None, None]
    assert [endings(shop, job) for job in jobs] == [["timeout"] * 2, ["crashed"] * 5]


@sqlite_only
def test_jobs_run_on_asyncios_own_loop_whatever_the_app_installs(project):
    shop = project.tasks("""
        class Loop(asyncio.SelectorEventLoop): ...

        if "pytest" not in sys.modules:
            class Policy(asyncio.DefaultEventLoopPolicy):
                new_event_loop = Loop

            asyncio.set_event_loop_policy(Policy())

        @app.task
        async def on_its_loop() -> bool:
            return isinstance(asyncio.get_running_loop(), Loop)
    """)
    job = shop.on_its_loop.enqueue()
    project.drain("--processes", 1)
    assert job.result(0) is False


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
