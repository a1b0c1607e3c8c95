"""Middleware of both sorts, around tasks of both sorts."""

import asyncio
from contextlib import contextmanager
from contextvars import ContextVar

import pytest

import sooner
from sooner.testing import arun_jobs, run_jobs
from tests.worker.patches import ONCE_BEGUN

user = ContextVar("user", default=None)


class Rig:
    def __init__(self, app, async_hook, async_task, on_loop):
        self.app, self.async_hook, self.async_task = app, async_hook, async_task
        self.on_loop = on_loop

    def middleware(self, generator):
        async def asynchronous(job):
            await asyncio.sleep(0)
            with contextmanager(generator)(job):
                yield
            await asyncio.sleep(0)

        self.app.middleware(asynchronous if self.async_hook else generator)

    def run(self, body, **options):
        async def asynchronous():
            return body()

        job = self.app.task(name="t", **options)(
            asynchronous if self.async_task else body
        ).enqueue()
        asyncio.run(arun_jobs(self.app)) if self.on_loop else run_jobs(self.app)
        return job.refresh()


@pytest.fixture(
    params=[(0, 0, 0), (0, 1, 0), (1, 0, 0), (1, 0, 1), (1, 1, 0)],
    ids=["sync-sync", "sync-async", "async-sync", "async-sync-on-a-loop", "async-async"],
)
def rig(embedded, request):
    return Rig(embedded, *request.param)


def raising(error):
    def body():
        raise error

    return body


def test_first_is_outermost_and_the_task_sees_its_context(rig):
    steps = []
    for name in "ab":

        @rig.middleware
        def layer(job, name=name):
            token = user.set(name)
            steps.append((name, job.task, job.outcome))
            yield
            steps.append((user.get(), job.outcome))
            user.reset(token)

    assert rig.run(lambda: user.get()).result() == "b"
    assert steps == [("a", "t", None), ("b", "t", None), ("b", "succeeded"), ("a", "succeeded")]


def test_it_sees_the_live_exception_and_cannot_swallow_it(rig):
    seen, error = [], KeyError("k")

    @rig.middleware
    def swallow(job):
        try:
            yield
        except KeyError as caught:
            seen.append((caught, job.outcome))

    job = rig.run(raising(error), retries=0)
    assert seen == [(error, "failed")]
    assert (job.state, job.error.type) == ("failed", "KeyError")
    assert "in body" in job.error.traceback and "in swallow" not in job.error.traceback


def test_it_can_turn_an_error_into_control_flow(rig):
    @rig.middleware
    def later(job):
        try:
            yield
        except ConnectionError:
            raise sooner.Defer(60) from None

    job = rig.run(raising(ConnectionError()), retries=0)
    assert (job.state, job.error) == ("scheduled", None)


@pytest.mark.parametrize(
    ("error", "outcome", "state"),
    [
        (sooner.Defer(60), "deferred", "scheduled"),
        (ExceptionGroup("", [sooner.Defer(60)]), "deferred", "scheduled"),
        (sooner.Retry(60), "retry", "scheduled"),
        (sooner.GiveUp("no"), "failed", "failed"),
    ],
)
def test_it_cannot_turn_control_flow_into_an_error(rig, error, outcome, state):
    seen = []

    @rig.middleware
    def wrap(job):
        try:
            yield
        except sooner.ControlFlow as caught:
            seen.append(job.outcome)
            raise RuntimeError("wrapped") from caught

    job = rig.run(raising(error))
    assert (seen, job.state) == ([outcome], state)
    assert "RuntimeError" not in str(job.error)


@pytest.mark.parametrize("early", [True, False])
def test_its_own_error_fails_the_attempt_and_the_outer_one_sees_that(rig, early):
    ran, seen = [], []

    @rig.middleware
    def outer(job):
        try:
            yield
        finally:
            seen.append(job.outcome)

    @rig.middleware
    def broken(job):
        if not early:
            yield
        raise OSError("commit failed")

    job = rig.run(lambda: ran.append(1), backoff=60)
    assert (job.state, job.error.type, seen) == ("scheduled", "OSError", ["retry"])
    assert ran == ([] if early else [1])


def test_one_that_skips_its_yield_does_not_pass_for_a_success(rig):
    @rig.middleware
    def skip(job):
        return
        yield

    job = rig.run(lambda: 1, retries=0)
    assert job.state == "failed" and "didn't yield" in job.error.message


def test_it_cannot_stop_a_job_from_suspending(embedded):
    seen = []

    @embedded.middleware
    async def wrap(job):
        try:
            yield
        except BaseException as caught:
            raise RuntimeError("wrapped") from caught
        finally:
            seen.append((job.outcome, job.meta))

    @embedded.task(retries=0)
    def nap() -> str:
        sooner.sleep(60)
        return "rested"

    job = nap.using(meta={"a": 1}).enqueue()
    run_jobs(embedded, fast_forward=True)
    assert job.result() == "rested"
    assert seen == [("deferred", {"a": 1}), ("succeeded", {"a": 1})]


def test_both_sorts_run_in_a_worker_around_each_sort_of_task(local):
    shop = local.tasks(f"""{ONCE_BEGUN}
        from contextvars import ContextVar
        user = ContextVar("user")

        @app.middleware
        async def outer(job):
            user.set(job.meta["user"])
            try:
                yield
            finally:
                note("outcomes", f"{{job.task}} {{job.outcome}}")

        @app.middleware
        def inner(job):
            user.set(user.get().upper())
            yield

        @app.task
        def threaded():
            return user.get()

        @app.task(process=True)
        def pooled():
            return user.get()

        @app.task(retry_on=ConnectionError)
        def picky():
            raise KeyError

        @app.task(retries=0, timeout=0.05)
        async def overruns():
            begun()
            await asyncio.sleep(60)
    """)
    tasks = (shop.threaded, shop.pooled, shop.picky, shop.overruns)
    jobs = [task.using(meta={"user": "al"}).enqueue() for task in tasks]
    local.drain()
    assert [job.result() for job in jobs[:2]] == ["AL", "AL"]
    assert sorted(local.notes("outcomes")) == [
        "shop.overruns timeout",
        "shop.picky failed",
        "shop.pooled succeeded",
        "shop.threaded succeeded",
    ]


def test_middleware_reads_the_result_after_its_yield(rig):
    seen = []

    @rig.middleware
    def audit(job):
        seen.append(job.result)
        yield
        seen.append(job.result)

    rig.run(lambda: {"sent": 2})
    assert seen == [None, {"sent": 2}]


def test_middleware_reads_a_copy_of_the_arguments_by_name_with_their_types(embedded):
    seen = []

    @embedded.middleware
    def audit(job):
        job.arguments["days"].clear()
        seen.append(job.arguments)
        yield

    @embedded.task
    def report(days: set[int], /, *rest, unit="h", **more):
        return len(days)

    job = report.enqueue({1, 2}, 3, to="ada")
    run_jobs(embedded, raise_errors=True)
    assert seen == [{"days": {1, 2}, "rest": (3,), "unit": "h", "more": {"to": "ada"}}]
    assert job.result(0) == 2
