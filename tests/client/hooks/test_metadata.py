"""Metadata, and the hook that stamps it."""

import asyncio
import math
import uuid

import pytest

import sooner
from sooner.core.records import Selection
from sooner.testing import run_jobs


def echo(n: int = 0) -> dict:
    return sooner.current_job().meta


def test_metadata_is_inherited_and_a_childs_own_wins(app):
    child = app.task(echo)

    @app.task
    def parent() -> None:
        sooner.current_job().meta["added"] = [1, None]
        child.using(meta={"user": "bo"}).enqueue()

    parent.using(meta={"request": "r\0é", "user": "al"}).enqueue()
    stranger = child.enqueue()
    *_, last = run_jobs(app)
    assert last.result() == {"request": "r\0é", "user": "bo", "added": [1, None]}
    assert stranger.result() == {}


def test_jobs_that_a_step_enqueues_inherit_it(embedded):
    child = embedded.task(echo)

    @sooner.step
    def split() -> list[sooner.Job[dict]]:
        return [child.enqueue()]

    @embedded.task
    def parent() -> list[dict]:
        return sooner.join(split())

    job = parent.using(meta={"a": 1}).enqueue()
    run_jobs(embedded)
    assert job.result(timeout=0) == [{"a": 1}]


def test_metadata_is_no_part_of_a_calls_identity(app):
    task = app.task(echo)
    first = task.using(id="once", meta={"try": 1}).enqueue()
    assert task.using(id="once", meta={"try": 2}).enqueue().existed
    run_jobs(app)
    assert first.result() == {"try": 1}


@pytest.mark.parametrize("newest", [{"n": 2}, {}])
def test_coalesced_run_gets_the_metadata_of_its_arguments(app, newest):
    task = app.task(echo).using(coalesce="k")
    first = task.using(meta={"n": 1}).enqueue(1)
    task.using(meta=newest).enqueue(2)
    task.using(meta={"n": 3}).enqueue(3).cancel()
    run_jobs(app)
    assert first.result() == newest


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 0


@pytest.mark.parametrize(
    ("meta", "cause"),
    [
        ("text", "must be a dict"),
        ({1: "a"}, "keys of meta must be str"),
        ({"id": uuid.UUID(int=1)}, r"meta\['id'\] is no JSON value"),
        ({"n": [math.nan]}, r"meta\['n'\]\[0\] is no JSON value"),
        ({"o": object()}, "only JSON values"),
        ({"s": "\ud800"}, "only JSON values"),
        ({"big": "x" * 16_384}, "the limit is 16,384"),
        (nested(17), "nested more than 16"),
    ],
)
def test_metadata_that_would_not_travel_is_refused(embedded, meta, cause):
    with pytest.raises(sooner.InvalidInput, match=cause):
        embedded.task(echo).using(meta=meta)


def test_each_way_to_enqueue_passes_the_hooks_with_a_copy_of_its_own(embedded):
    task = embedded.task(echo).using(meta={"seen": []}, tenant="acme")

    @embedded.on_enqueue
    def stamp(job):
        job.meta["seen"].append([job.id, job.task, job.queue, job.tenant])

    jobs = [task.enqueue(), asyncio.run(task.aenqueue()), *task.enqueue_many([(1,), (2,)])]
    with embedded.batch():
        jobs.append(task.enqueue())
    run_jobs(embedded)
    for job in jobs:
        assert job.result() == {"seen": [[job.id, job.task, "default", "acme"]]}


def test_enqueue_hook_that_raises_or_overfills_stores_nothing(embedded):
    task, calls = embedded.task(echo), []

    @embedded.on_enqueue
    def refuse_the_second(job):
        calls.append(job.id)
        if len(calls) == 2:
            raise PermissionError("over quota")
        job.meta["pad"] = "x" * 20_000 * (len(calls) > 2)

    with pytest.raises(PermissionError):
        task.enqueue_many([(1,), (2,)])
    with pytest.raises(sooner.InvalidInput, match="the limit is"):
        task.enqueue()
    assert embedded.store.jobs.count(Selection()) == 0


def test_hook_of_the_wrong_shape_is_refused(embedded):
    async def coroutine(job): ...

    def generator(job):
        yield

    for register, hook, cause in [
        (embedded.on_enqueue, coroutine, "cannot be async"),
        (embedded.on_enqueue, generator, "cannot yield"),
        (embedded.on_failure, generator, "cannot yield"),
        (embedded.middleware, coroutine, "must yield once"),
        (embedded.on_failure, "alert", "takes a function"),
    ]:
        with pytest.raises(sooner.InvalidInput, match=cause):
            register(hook)
