"""A real worker's ordinary day."""

import asyncio
import json

import pytest

import sooner
from sooner.insight.status import status
from sooner.waits import read_logs, read_store
from tests.servers import wait_for
from tests.worker.patches import ONCE_BEGUN


def test_sync_jobs_run_on_threads_and_async_jobs_share_one_loop(project):
    shop = project.tasks("""
        import threading

        @app.task
        def blocking() -> int:
            note("started")
            until("go")
            return threading.get_ident()

        @app.task
        async def awaiting() -> int:
            note("started")
            await auntil("go")
            return id(asyncio.get_running_loop())
    """)
    threads, loops = shop.blocking.enqueue_many([()] * 3), shop.awaiting.enqueue_many([()] * 3)
    extra = shop.blocking.using(priority=-1).enqueue()
    project.worker("--slots", 6, "--lane-share", 0)
    wait_for(lambda: len(project.notes("started")) == 6)
    assert extra.refresh().state == "ready"
    project.allow("go")
    assert len({job.result(30) for job in threads}) == 3
    assert len({job.result(30) for job in loops}) == 1


def test_result_is_woken_and_does_not_poll(project, monkeypatch):
    monkeypatch.setattr("sooner.store.engines.notifications.Listener.poll_seconds", 3600)
    shop = project.tasks("""
        @app.task
        def double(n: int) -> int:
            time.sleep(0.01)
            return 2 * n
    """)
    project.worker()

    async def many():
        jobs = await shop.double.aenqueue_many([(n,) for n in range(40)])
        return await asyncio.gather(*(job.aresult() for job in jobs))

    assert [shop.double.enqueue(n).result() for n in range(5)] == [0, 2, 4, 6, 8]
    assert asyncio.run(many()) == list(range(0, 80, 2))


def test_worker_is_woken_by_enqueues_and_due_times_and_does_not_poll(project):
    shop = project.tasks("""
        if "shop:app" in sys.argv:
            from sooner.dispatch.dispatcher import Dispatcher
            Dispatcher._poll = lambda self: note("listening")

        @app.task
        def ping(): return "pong"
    """)
    project.worker()
    wait_for(lambda: project.notes("listening"))
    first = shop.ping.enqueue()
    assert first.result(30) == "pong"
    assert shop.ping.using(delay=0.05).enqueue().result(30) == "pong"
    assert shop.ping.using(after=[first], label="new").enqueue().result(30) == "pong"


def test_whatever_a_task_raises_fails_only_its_job(project):
    shop = project.tasks("""
        from dataclasses import dataclass

        class Unprintable(Exception):
            def __str__(self): raise RuntimeError

        @dataclass(frozen=True)
        class Frozen(Exception): ...

        ERRORS = [
            SystemExit(3), KeyboardInterrupt(), asyncio.CancelledError(), Unprintable(),
            ValueError("\\0 \\ud800 \\x1b[2J" + "x" * 10**6), StopIteration(), Frozen(),
        ]

        @app.task(retries=1, backoff=0)
        def fail(n: int): raise ERRORS[n]

        @app.task(retries=1, backoff=0)
        async def afail(n: int): raise ERRORS[n]
    """)
    calls = [(n,) for n in range(len(shop.ERRORS))]
    jobs = shop.fail.enqueue_many(calls) + shop.afail.enqueue_many(calls)
    log = project.drain()
    assert {(job.refresh().state, job.attempts) for job in jobs} == {("failed", 2)}
    assert jobs[0].error.type == "SystemExit"
    assert "\x1b" not in log
    assert "in hand" not in log


def test_unknown_task_waits_visibly_for_a_worker_that_knows_it(project):
    source = "@app.task\ndef old(): ...\n"
    shop = project.tasks(source)
    job = shop.app.task(name="shop.new")(lambda: None).enqueue()
    worker = project.worker()
    shop.old.enqueue().result(30)
    wait_for(lambda: "jobs of shop.new are waiting" in worker.log)
    assert (job.refresh().state, job.attempts) == ("ready", 0)
    assert status(shop.app.store).unserved == {"shop.new": 1}
    project.tasks(source + "@app.task\ndef new(): return 1\n")
    project.worker()
    assert job.result(30) == 1


def test_worker_serves_only_its_queues(project):
    shop = project.tasks("@app.task\ndef ping(): ...")
    jobs = [shop.ping.using(queue=queue).enqueue() for queue in ("node-1", "shared", "node-2")]
    project.drain("--queue", "node-1", "--queue", "shared")
    assert [job.refresh().state for job in jobs] == ["succeeded", "succeeded", "ready"]


def test_only_successes_teach_and_a_timeout_is_a_lower_bound(project):
    shop = project.tasks(f"""{ONCE_BEGUN}
        @app.task(backoff=0)
        def flaky():
            if sooner.current_job().attempt < 3:
                raise ValueError

        @app.task(retries=0, timeout=0.2)
        async def slow():
            await asyncio.sleep(0.2)
            begun()
            await asyncio.sleep(60)
    """)
    # A bound counts only above the estimate, which a new task borrows from any that has succeeded.
    shop.flaky.using(after=[shop.slow.enqueue()], even_if_failed=True).enqueue_many([()] * 5)
    project.drain()
    histories = {kind.task: history for kind, history in shop.app.store.estimates.load().items()}
    assert (histories["shop.flaky"].runs, histories["shop.flaky"].bounds) == (5, 0)
    assert (histories["shop.slow"].runs, histories["shop.slow"].bounds) == (0, 1)


def test_finished_jobs_are_pruned_and_failed_ones_stay(project):
    shop = project.tasks(
        "@app.task(retries=0)\ndef divide(n: int): return 1 / n", keep_for=0.2, keep_jobs=10
    )
    failed, done = shop.divide.enqueue_many([(0,), (1,)])
    project.worker()
    wait_for(lambda: not shop.app.store.jobs.get_many([done.id]))
    with pytest.raises(sooner.JobFailed, match="ZeroDivisionError"):
        failed.result(30)


def test_log_names_the_store_and_tasks_and_sums_up_a_flood(local):
    shop = local.tasks("@app.task\ndef ping(): ...")
    shop.ping.enqueue_many([()] * 2000)
    log = local.drain()
    assert f"store: {local.url}" in log
    assert "tasks: shop.ping" in log
    assert "more succeeded" in log
    assert len(log.splitlines()) < 1000


def test_json_log_has_one_event_for_each_attempt(local):
    shop = local.tasks("""
        @app.task(backoff=0)
        def flaky():
            import logging
            logging.getLogger("shop").info("two\\nlines")
            assert sooner.current_job().attempt > 1
    """)
    job = shop.flaky.enqueue()
    events = [json.loads(line) for line in local.drain("--log-format", "json").splitlines()]
    attempts = [(e["id"], e["outcome"]) for e in events if e["event"] == "attempt"]
    assert attempts == [(job.id, "retry"), (job.id, "succeeded")]
    assert sum(event.get("message") == "two\nlines" for event in events) == 2


def test_json_log_tells_a_suspension_from_a_deferral(local, tmp_path):
    shop = local.tasks("""
        @app.task
        def flow():
            if sooner.current_job().attempt == 1:
                raise sooner.Defer(0)
            sooner.receive("go")
    """)
    job = shop.flow.enqueue()
    log = local.drain("--log-format", "json")
    job.send("go")
    log += local.drain("--log-format", "json")
    outcomes = [e["outcome"] for e in map(json.loads, log.splitlines()) if e["event"] == "attempt"]
    assert outcomes == ["deferred", "suspended", "succeeded"]
    (tmp_path / "log").write_text(log)
    logged, stored = read_logs([tmp_path / "log"]), read_store(shop.app.store)
    assert logged.attempts.gap.tolist() == stored.attempts.gap.tolist()


def test_large_payloads_and_results_pass_whole(project):
    shop = project.tasks("@app.task\ndef echo(text: str) -> str: return text")
    texts = [str(n) * 1_000_000 for n in range(10)]
    jobs = shop.echo.enqueue_many([(text,) for text in texts])
    project.drain()
    assert [job.result() for job in jobs] == texts


def test_what_a_task_prints_shows_at_once(local):
    shop = local.tasks("@app.task\ndef chat(): print('hello'); until('go')")
    local.env.pop("PYTHONUNBUFFERED", None)
    worker = local.worker()
    shop.chat.enqueue()
    wait_for(lambda: "hello" in worker.log)


def test_a_decorated_async_task_shares_the_hooks_loop_and_every_shutdown_hook_runs(project):
    shop = project.tasks("""
        import functools

        @app.on_startup
        async def remember():
            app.loop = asyncio.get_running_loop()

        app.on_shutdown(lambda: note("closed"))
        app.on_shutdown(lambda: 1 / 0)

        async def same():
            return asyncio.get_running_loop() is app.loop and sooner.current_job().attempt

        decorated = app.task(functools.wraps(same)(lambda: same()))
    """)
    job = shop.decorated.enqueue()
    assert "ZeroDivisionError" in project.drain()
    assert (job.result(30), project.notes("closed")) == (1, [""])


def test_a_subtask_that_exits_fails_no_other_job(project):
    shop = project.tasks("""
        @app.task(retries=0)
        async def neighbour():
            note("started")
            if sooner.current_job().attempt == 1:
                await auntil("never")

        @app.task(retries=0)
        async def culprit():
            async def leave():
                sys.exit(3)

            if sooner.current_job().attempt == 1:
                await asyncio.gather(leave())
    """)
    job = shop.neighbour.enqueue()
    project.worker()
    wait_for(lambda: project.notes("started"))
    shop.culprit.enqueue()
    assert job.result(60) is None


def test_a_process_keeps_nothing_of_the_jobs_that_it_has_run(local):
    shop = local.tasks("""
        import gc

        def finish(how):
            if how == "raise":
                raise ValueError(sooner.current_job())

        @app.task(retries=0)
        def plain(how: str):
            if how == "step":
                sooner.step(finish)(how)
            finish(how)

        @app.task(retries=0)
        async def awaited(how: str):
            if how == "step":
                await sooner.step(asyncio.sleep)(0)
            finish(how)

        @app.task
        def kept():
            gc.collect()
            return sum(type(each).__name__ == "Host" for each in gc.get_objects())
    """)
    local.worker("--slots", 2)
    calls = [("return",), ("step",), ("raise",)] * 20
    jobs = shop.plain.enqueue_many(calls) + shop.awaited.enqueue_many(calls)
    wait_for(lambda: all(job.refresh().state in ("succeeded", "failed") for job in jobs))
    assert [job.state for job in jobs] == ["succeeded", "succeeded", "failed"] * 40
    assert 1 <= shop.kept.enqueue().result(30) < 10
