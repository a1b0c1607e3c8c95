"""Which job a real worker starts next."""

from tests.servers import wait_for

TASKS = """
    @app.task
    def step(name: str):
        note("order", name)

    @app.task
    def endless():
        note("endless")
        until("end")

    @app.task
    def tiny(block: bool = False):
        if block:
            note("blocked")
            until("go")
"""


def test_no_job_waits_behind_an_endless_one_while_a_slot_is_free(project):
    shop = project.tasks(TASKS)
    project.worker("--slots", 2)
    shop.tiny.enqueue_many([()] * 50)[-1].result(30)
    # The endless job is of a kind known to be tiny, so others are claimed along with it.
    endless, *others = shop.tiny.enqueue_many([(True,)] + [()] * 500)
    for job in others:
        job.result(30)
    assert endless.refresh().state == "running"


def test_jobs_held_behind_a_tiny_one_that_turns_slow_go_to_another_worker(project):
    shop = project.tasks(TASKS)
    project.worker("--slots", 1)
    shop.tiny.enqueue_many([()] * 200)[-1].result(30)
    _, *others = shop.tiny.enqueue_many([(True,)] + [()] * 50)
    wait_for(lambda: project.notes("blocked"))
    project.worker("--slots", 1)
    for job in others:
        job.result(30)
    assert {job.attempts for job in others} == {1}


def test_urgent_job_behind_ten_thousand_starts_next(project):
    shop = project.tasks(
        TASKS
        + """
    if "shop:app" in sys.argv:  # or the slot could come free with PostgreSQL's news on its way
        from sooner.store.engines.notifications import Listener
        Listener.read = lambda self, read=Listener.read: self.catch_up() or read(self)
    """
    )
    project.worker("--slots", 1)
    shop.endless.enqueue()
    wait_for(lambda: project.notes("endless"))
    shop.step.enqueue_many([("routine",)] * 10_000)
    urgent = shop.step.using(priority=10).enqueue("urgent")
    project.allow("end")
    urgent.result(30)
    assert project.notes("order")[0] == "urgent"


def test_jobs_of_one_kind_start_in_the_order_they_became_ready(project):
    shop = project.tasks(TASKS)
    names = [str(n) for n in range(2000)]
    shop.step.enqueue_many([(name,) for name in names[:1000]])
    worker = project.worker("--slots", 1)
    jobs = [shop.step.enqueue(name) for name in names[1000:1100]]
    jobs += shop.step.enqueue_many([(name,) for name in names[1100:]])
    wait_for(lambda: len(project.notes("order")) == len(names))
    assert project.notes("order") == names, worker.log


def test_fifo_keeps_the_order_of_one_batch_across_kinds(project):
    shop = project.tasks("""
        @app.task
        def step(name: str):
            note("order", name)
            time.sleep(0.003)  # tiny jobs that are claimed together run kind by kind
    """)
    with shop.app.batch():
        for n in range(30):
            shop.step.using(label=str(n % 3)).enqueue(str(n))
    project.drain("--slots", 1, "--policy", "fifo")
    assert project.notes("order") == [str(n) for n in range(30)]


def test_job_that_is_not_due_holds_up_nothing(project):
    shop = project.tasks(TASKS)
    later = shop.step.using(delay=3600, priority=100).enqueue("later")
    shop.step.enqueue("now")
    project.drain("--slots", 1)
    assert (project.notes("order"), later.refresh().state) == (["now"], "scheduled")


def test_jobs_that_are_handed_back_are_not_passed_by_those_claimed_meanwhile(local):
    shop = local.tasks("""
        if "shop:app" in sys.argv:
            from sooner.worker.pool import ProcessPool

            def assign_late(pool, *plan, assign=ProcessPool.assign):
                # A claim for a busy child is slow, as behind another writer.
                time.sleep(0.05 * any(child.jobs for child in pool._children))
                return assign(pool, *plan)

            ProcessPool.assign = assign_late

        @app.task
        def step(n: int):
            note("order", f"{n} {os.getpid()}")
            # The first pause has the worker claim more, and the second has the child hand back.
            time.sleep({140: 0.003, 141: 0.03}.get(n % 150, 0))
    """)
    shop.step.enqueue_many([(n,) for n in range(900)])
    local.drain("--slots", 1, "--max-jobs", 901)  # which a job that is handed back is not one of
    order, pids = zip(*map(str.split, local.notes("order")), strict=True)
    assert (list(map(int, order)), len(set(pids))) == (list(range(900)), 1)


def test_short_jobs_go_first_by_what_an_earlier_worker_learned(project):
    shop = project.tasks("""
        @app.on_startup
        def time_jobs_by_their_naps_alone():
            app.clock = time.monotonic()
            sooner.worker.child.attempt.monotonic = lambda: app.clock

        @app.task(size=lambda ms: ms)
        def nap(ms: int):
            note("order", ms)
            app.clock += ms / 1000
    """)
    shop.nap.enqueue_many([(3,), (3,), (3,), (200,)])
    project.drain("--slots", 1, "--policy", "fifo")
    assert project.notes("order") == ["3", "3", "3", "200"]
    shop.nap.enqueue_many([(200,)] * 3 + [(3,)] * 3)
    project.drain("--slots", 1)
    assert project.notes("order")[-1] == "200"


STREAM = """
    @app.task(priority=10)
    def urgent():
        time.sleep(0.003)
        note("urgent")
        urgent.enqueue()

    @app.task(priority=-10)
    def background(): ...
"""


def test_low_lane_moves_under_an_endless_urgent_stream(project):
    shop = project.tasks(STREAM)
    shop.urgent.enqueue_many([()] * 20)
    jobs = shop.background.enqueue_many([()] * 5)
    project.worker("--slots", 1)
    for job in jobs:
        job.result(30)
    assert shop.app.store.jobs.counts()["ready"] >= 10


def test_lane_share_of_zero_is_strict(local):
    shop = local.tasks(STREAM)
    shop.urgent.enqueue_many([()] * 20)
    job = shop.background.enqueue()
    local.worker("--slots", 1, "--lane-share", 0)
    wait_for(lambda: len(local.notes("urgent")) > 100)
    assert job.refresh().state == "ready"


def test_reserved_slot_stays_free_of_background_jobs(project):
    shop = project.tasks(TASKS)
    shop.endless.using(priority=-1).enqueue_many([()] * 5)
    project.worker("--slots", 3, "--reserve", 1)
    wait_for(lambda: len(project.notes("endless")) == 2)
    for _ in range(3):
        shop.step.enqueue("normal").result(30)
    assert len(project.notes("endless")) == 2
