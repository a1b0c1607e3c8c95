"""Queues that a worker must name, and start-up hooks that belong to a queue."""

import pytest

import sooner
from tests.servers import wait_for

GPU = """
    MODEL = []

    @app.on_startup(queue="gpu")
    def load():
        note("loads", os.getpid())
        MODEL.append("weights")

    @app.on_shutdown(queue="gpu")
    async def unload(): note("unloads", os.getpid())

    @app.gate("gpu")
    def has_room():
        note("gates", os.getpid())
        return True

    @app.task(queue="gpu", retries=0, timeout={timeout})
    def infer() -> list[str]: return MODEL

    @app.task(timeout=600)
    def timed() -> tuple[list[str], int]: return MODEL, os.getpid()

    @app.task
    def plain() -> list[str]: return MODEL
"""

NO_IDLING = """
    if "shop:app" in sys.argv:
        from sooner.worker import process
        process.ISOLATED_IDLE_SECONDS = 0.0
"""


def test_dedicated_queue_waits_for_a_worker_that_names_it(project):
    shop = project.tasks(GPU.format(timeout=None), dedicated_queues=["gpu"])
    job, other = shop.infer.enqueue(), shop.plain.using(tenant="acme").enqueue()
    tenanted = shop.infer.using(tenant="acme").enqueue()
    worker = project.worker()
    assert other.result(30) == []
    assert "all queues but gpu" in worker.log
    why = " ".join(str(job.why()).split())
    assert "queue gpu is dedicated" in why and "--queue gpu" in why
    assert (job.refresh().state, project.notes("loads"), project.notes("gates")) == (
        "ready",
        [],
        [],
    )

    project.drain("--queue", "gpu")
    assert job.result(0) == tenanted.result(0) == ["weights"]
    assert len(project.notes("loads")) == 1
    assert project.notes("unloads") == project.notes("loads")


def test_task_with_a_timeout_loads_its_model_once_and_keeps_it_while_idle(local):
    shop = local.tasks(GPU.format(timeout=600) + NO_IDLING)
    worker = local.worker()
    assert shop.infer.enqueue().result(30) == ["weights"]
    model, pid = shop.timed.enqueue().result(30)
    assert (model, shop.plain.enqueue().result(30)) == ([], [])
    # The process that ran no hook has idled for less time, and yet it is the one that ends.
    wait_for(lambda: pid not in [child.pid for child in worker.children()])
    assert shop.infer.enqueue().result(30) == ["weights"]
    assert len(local.notes("loads")) == 1

    # Any job that is sent to the queue finds its hook has run, even once it is known to be tiny.
    for _ in range(10):
        assert shop.plain.using(queue="gpu").enqueue().result(30) == ["weights"]


@pytest.mark.parametrize("queues", ["gpu", 7, [""], [None]])
def test_dedicated_queues_must_be_a_list_of_names(queues):
    with pytest.raises(sooner.InvalidInput, match="dedicated"):
        sooner.App("unused.db", dedicated_queues=queues)


def test_hook_takes_its_queue_by_keyword_and_by_name(embedded):
    with pytest.raises(sooner.InvalidInput, match="takes a function, got 'gpu'"):
        embedded.on_startup("gpu")
    with pytest.raises(sooner.InvalidInput, match="a hook's queue"):
        embedded.on_startup(queue="")
