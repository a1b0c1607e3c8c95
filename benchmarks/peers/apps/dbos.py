"""DBOS, on SQLite or PostgreSQL. A job is a workflow with no steps."""

import threading
from functools import partial

from dbos import DBOS, SetEnqueueOptions

from benchmarks.harness import stamps
from benchmarks.peers.apps import TENANTS, URL, settings

DBOS(
    config={
        "name": "benchmark",
        "application_version": "1",
        "system_database_url": URL if "://" in URL else f"sqlite:///{URL}",
        "executor_id": "worker" if __name__ == "__main__" else "producer",
        "log_level": "WARNING",
    }
)


@DBOS.workflow(name="mark")
def mark(number: int) -> None:
    stamps.mark(number)


@DBOS.workflow(name="amark")
async def amark(number: int) -> None:
    stamps.mark(number)


def work() -> None:
    each = {"partition_concurrency": 2, "partition_limiter": {"limit": 10, "period": 1}}
    DBOS.launch()
    DBOS.register_queue(
        "default", on_conflict="always_update", **settings(), **each if TENANTS else {}
    )
    threading.Event().wait()


def _for_tenant(number: int) -> None:
    with SetEnqueueOptions(queue_partition_key=str(number)):
        DBOS.enqueue_workflow("default", mark, number)


enqueue = {
    "mark": partial(DBOS.enqueue_workflow, "default", mark),
    "amark": partial(DBOS.enqueue_workflow_async, "default", amark),
    "limited": _for_tenant,
}


async def unsettled() -> int:
    return len(await DBOS.list_workflows_async(status="PENDING", limit=1, load_input=False))


if __name__ == "__main__":
    work()
else:
    DBOS.listen_queues([])
    DBOS.launch()
