"""Batched tasks on real workers: crashes, timeouts, cancels, and a fleet under a limit."""

import json

import pytest

from sooner import JobCancelled
from tests.servers import wait_for

TASKS = """
    if "shop:app" in sys.argv:  # a busy machine must not cut an unwinding short
        from sooner.worker import process, supervisor
        process.UNWIND_SECONDS = supervisor.SAVE_SECONDS = 600

    tokens = app.limit("tokens", rate="4000/s", burst=400)

    @app.batched(max_size=8, retries=0)
    def fragile(numbers: list[int]) -> list[int]:
        if 5 in numbers:
            os._exit(1)
        return numbers

    @app.batched(max_size=4, retries=0, timeout=0.5)
    async def stalling(numbers: list[int]) -> list[int]:
        await asyncio.sleep(600 * (2 in numbers))
        return numbers

    @app.batched(max_size=3, max_wait=600)
    async def held(names: list[str]) -> list[str]:
        note("calls", len(names))
        try:
            await auntil(names[0])
        finally:
            note("ends")
        return names

    @app.batched(max_size=20, limits=[tokens.costing(lambda number: 10)])
    def metered(numbers: list[int]) -> None:
        note("calls", len(numbers))
"""


def states(jobs):
    return [job.refresh().state for job in jobs]


def test_an_item_that_crashes_its_process_fails_alone(local):
    shop = local.tasks(TASKS)
    jobs = shop.fragile.enqueue_many([(number,) for number in range(8)])
    local.drain()
    assert states(jobs) == ["succeeded"] * 5 + ["failed"] + ["succeeded"] * 2
    assert jobs[5].error.type == "Crashed"


def test_an_item_that_overruns_the_timeout_fails_alone(local):
    shop = local.tasks(TASKS)
    jobs = shop.stalling.enqueue_many([(1,), (2,)])
    log = local.drain("--log-format", "json")
    assert states(jobs) == ["succeeded", "failed"]
    assert jobs[1].error.type == "Timeout"
    events = [json.loads(line) for line in log.splitlines() if '"attempt"' in line]
    assert [event["outcome"] for event in events[:2]] == ["split", "split"]


def test_a_cancel_takes_one_job_and_the_call_stops_only_with_its_last(project):
    shop = project.tasks(TASKS)
    project.worker()
    first = shop.held.enqueue_many([("a",), ("b",), ("c",)])
    wait_for(lambda: project.notes("calls"))
    first[0].cancel()
    second = shop.held.enqueue_many([("never",)] * 3)
    wait_for(lambda: len(project.notes("calls")) == 2)
    for job in second:
        job.cancel()
    wait_for(lambda: states(second) == ["cancelled"] * 3)
    project.allow("a")
    assert [job.result(30) for job in first[1:]] == ["b", "c"]
    with pytest.raises(JobCancelled):
        first[0].result(30)


def test_a_worker_that_stops_unwinds_its_call_and_hands_back_every_job(local):
    shop = local.tasks(TASKS)
    worker = local.worker("--grace", 0)
    jobs = shop.held.enqueue_many([("never",)] * 3)
    wait_for(lambda: local.notes("calls"))
    worker.terminate()
    assert worker.wait(60) == 0
    assert (states(jobs), len(local.notes("ends"))) == (["ready"] * 3, 1)
    assert "Traceback" not in worker.log


def test_workers_that_share_a_rate_make_full_batches(project):
    shop = project.tasks(TASKS)
    project.fleet(2)
    for job in shop.metered.enqueue_many([(number,) for number in range(200)]):
        job.result(30)
    assert project.notes("calls") == ["20"] * 10
