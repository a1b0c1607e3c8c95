"""Pauses, gates, limits, coalescing, dependencies and cron, on real workers."""

import time

import pytest

import sooner
from sooner.core.limits import CATCH_UP
from sooner.testing import run_jobs
from tests.servers import wait_for

PING = """
    @app.task
    def ping(): ...
"""


def settle(shop):
    """Give every worker several turns, so that what it has not started it will not start."""
    for _ in range(5):
        shop.ping.using(queue="probe").enqueue().result(30)


def test_pause_holds_jobs_until_resume(project):
    shop = project.tasks(PING + "\n    @app.task\n    def work(): ...")
    project.worker()
    for target in ({"queue": "default"}, {"task": "shop.work"}):
        assert shop.app.pause(**target)
        job = shop.work.enqueue()
        settle(shop)
        assert job.refresh().state == "ready"
        assert shop.app.resume(**target)
        job.result(30)


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
def test_gates_hold_only_their_own_queues_even_if_they_raise_or_hang(project):
    shop = project.tasks(
        PING
        + """
    @app.gate("io")
    def disk_is_idle(): return (HERE / "io.allowed").exists()

    @app.gate("broken")
    def broken(): raise OSError("no such disk")

    @app.gate("hung")
    def hung(): time.sleep(600)
    """
    )
    jobs = [shop.ping.using(queue=queue).enqueue() for queue in ("io", "broken", "hung")]
    worker = project.worker()
    settle(shop)
    assert {job.refresh().state for job in jobs} == {"ready"}
    project.allow("io")
    jobs[0].result(30)
    wait_for(lambda: "no such disk" in worker.log and "has not answered" in worker.log)
    worker.terminate()
    assert worker.wait(30) == 0


def test_concurrency_holds_across_workers_and_takes_no_slot(project):
    shop = project.tasks(
        PING
        + """
    @app.task(concurrency=3)
    def limited():
        note("load", 1)
        until("go")
        time.sleep(0.002)
        note("load", -1)
    """
    )
    jobs = shop.limited.enqueue_many([()] * 100)
    project.fleet(2, "--slots", 2)
    wait_for(lambda: len(project.notes("load")) == 3)
    settle(shop)
    project.allow("go")
    for job in jobs:
        job.result(30)
    changes = list(map(int, project.notes("load")))
    assert max(sum(changes[:at]) for at in range(len(changes))) == 3


def test_rate_holds_across_workers(project):
    shop = project.tasks(PING + "\n    @app.task(rate='50/s')\n    def call(): return time.time()")
    project.fleet(2)
    jobs = shop.call.enqueue_many([()] * 40)
    enqueued_at = shop.app.store.jobs.get(jobs[0].id).enqueued_at
    starts = sorted(job.result(30) - enqueued_at for job in jobs)
    assert all(start > n / 50 - 2 * CATCH_UP for n, start in enumerate(starts))


def test_low_lane_gets_starts_of_a_task_that_a_high_lane_keeps_at_its_limit(project):
    shop = project.tasks("@app.task(rate=40)\ndef call(): ...")
    low = shop.call.enqueue()
    high = shop.call.using(priority=10).enqueue_many([()] * 40)
    project.drain()
    starts = [shop.app.store.jobs.get(job.id).started_at for job in (high[0], low, high[-1])]
    assert starts == sorted(starts)


def test_workers_on_different_queues_take_turns_under_a_limit(project):
    shop = project.tasks("@app.task(concurrency=1)\ndef call(): time.sleep(0.01)")
    busy = shop.call.using(queue="a").enqueue_many([()] * 5000)
    for queue in "ab":
        project.worker("--queue", queue)
    for job in shop.call.using(queue="b").enqueue_many([()] * 20):
        job.result(30)
    assert busy[-1].refresh().state == "ready"


def test_raised_rate_applies_at_once(project):
    source = "@app.task(rate={!r})\ndef call(): ..."
    project.tasks(source.format("1/d")).call.enqueue()
    project.drain()
    job = project.tasks(source.format("100/s")).call.enqueue()
    project.worker()
    job.result(30)


SYNC = """
    @app.task(coalesce=lambda host, version: host, backoff=3600)
    def sync(host: str, version: int) -> int:
        note("runs", f"start {version}")
        until("go")
        note("runs", f"end {version}")
        if version < 0:
            raise (ValueError if version == -1 else sooner.GiveUp)("bad version")
        return version
"""


def test_triggers_during_a_run_give_one_more_run_with_the_newest_arguments(project):
    shop = project.tasks(PING + SYNC)
    project.fleet(2)
    first = shop.sync.enqueue("a", 0)
    wait_for(lambda: project.notes("runs"))
    triggers = [shop.sync.enqueue("a", version) for version in range(1, 51)]
    settle(shop)
    assert {job.refresh().state for job in triggers} == {"blocked"}
    project.allow("go")
    assert (first.result(30), {job.result(30) for job in triggers}) == (0, {50})
    assert project.notes("runs") == ["start 0", "end 0", "start 50", "end 50"]
    assert "49" in str(triggers[0].why())


def test_retry_that_meets_a_queued_twin_merges_and_is_not_slowed_by_its_backoff(project):
    shop = project.tasks(SYNC)
    project.worker()
    failing = shop.sync.enqueue("a", -1)
    wait_for(lambda: project.notes("runs"))
    twin = shop.sync.enqueue("a", 2)
    project.allow("go")
    assert (failing.result(30), twin.result(30)) == (2, 2)
    assert shop.sync.enqueue("a", 3).result(30) == 3


def test_folded_job_shares_its_survivors_failure_and_nothing_folds_across_queues(project):
    shop = project.tasks(SYNC)
    twins = shop.sync.enqueue_many([("a", 1), ("a", -2)])
    elsewhere = shop.sync.using(queue="other").enqueue("a", 7)
    project.allow("go")
    run_jobs(shop.app)
    for job in twins:
        with pytest.raises(sooner.JobFailed, match="bad version"):
            job.result(0)
    assert elsewhere.result(0) == 7


GRAPH = """
    @app.task(retries=0)
    def square(n: int) -> int:
        if n < 0:
            raise ValueError
        return n * n

    @app.task
    def total() -> int:
        parents = sooner.current_job().parents()
        return sum(job.result() for job in parents if job.state == "succeeded")

    @app.task(retries=0, timeout=0.05)
    async def slow(): await asyncio.sleep(600)

    @app.task
    def link(n: int): note("chain", n)
"""


def test_child_reads_its_parents_results_and_chains_run_in_order(project):
    shop = project.tasks(GRAPH)
    project.fleet(2)
    with shop.app.batch():
        last = total = shop.total.using(
            after=shop.square.enqueue_many([(n,) for n in range(300)])
        ).enqueue()
        for n in range(100):
            last = shop.link.using(after=[last]).enqueue(n)
    last.result(60)
    assert total.result(0) == sum(n * n for n in range(300))
    assert project.notes("chain") == [str(n) for n in range(100)]


def test_every_way_a_parent_ends_settles_its_dependents(project):
    shop = project.tasks(GRAPH)
    parents = [
        shop.square.enqueue(-1),
        shop.slow.enqueue(),
        shop.square.using(queue="unserved", expires=0.01).enqueue(1),
        shop.square.using(delay=3600).enqueue(1),
    ]
    children = [shop.total.using(after=[parent]).enqueue() for parent in parents]
    anyway = shop.total.using(after=[*parents, shop.square.enqueue(3)], even_if_failed=True)
    cleanup = anyway.enqueue()
    project.worker("--queue", "default")
    parents[-1].cancel()
    for parent, child in zip(parents, children, strict=True):
        with pytest.raises(sooner.JobCancelled, match=parent.id):
            child.result(30)
    assert cleanup.result(30) == 9


def test_child_added_just_as_its_parent_ends_runs_once(project):
    shop = project.tasks(GRAPH)
    project.worker()
    children = []
    for n in range(150):
        parent = shop.square.enqueue(n)
        time.sleep(n % 15 / 10_000)
        children.append(shop.link.using(after=[parent]).enqueue(n))
    for child in children:
        child.result(30)
    assert sorted(map(int, project.notes("chain"))) == list(range(150))


def test_cron_gives_one_job_a_tick_across_workers(project):
    shop = project.tasks("@app.cron('* * * * * *')\ndef tick(): note('ticks')")
    project.fleet(3)
    wait_for(lambda: project.notes("ticks"))
    store, everything = shop.app.store, sooner.core.records.Selection()
    # Late jobs can bunch, so count from the last tick that was served, not from its job's time.
    [last_tick] = (row.last_at for row in store.schedules.page("", "", 9, declared=True))
    before = store.jobs.count(everything)
    wait_for(lambda: len(project.notes("ticks")) >= before + 2)
    assert store.jobs.count(everything) - before <= time.time() - last_tick


@pytest.mark.parametrize("stored", [False, True])
def test_hook_that_hangs_at_a_tick_holds_up_no_other_job_and_no_stop(local, stored):
    shop = local.tasks(f"""
        @app.on_enqueue
        def hang(job):
            if job.task == "shop.tick":
                note("hanging")
                until("never")

        @{"app.task" if stored else "app.every(1)"}
        def tick(): ...

        @app.task
        def one(): return 1
    """)
    if stored:
        shop.app.schedule("tick", "@every 1s", shop.tick)
    worker = local.worker()
    wait_for(lambda: local.notes("hanging"))
    assert shop.one.enqueue().result(30) == 1
    worker.terminate()
    assert worker.wait(30) == 0


def test_burst_runs_the_ticks_that_were_due_at_its_start(project):
    shop = project.tasks("""
        app.on_enqueue(lambda job: time.sleep(0.3))

        @app.task
        def tick(): note("ticks")
    """)
    shop.app.schedule("tick", "@yearly", shop.tick)
    with shop.app.store.db.session() as session:
        session.query("UPDATE sooner.schedule SET next_at = 1")
    project.drain()
    assert len(project.notes("ticks")) == 1
