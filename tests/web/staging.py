"""Putting a store into the states that an operator meets, and reading pages as one would."""

import re

import pytest

from sooner.core.records import WorkerSpec
from tests.store.driver import Driver

PAGES = ("", "waits", "tasks", "workers", "jobs", "failed")
sqlite_only = pytest.mark.parametrize("url", ["sqlite"], indirect=True)
postgres_only = pytest.mark.parametrize("url", ["postgres"], indirect=True)


def traceback(line=9):
    return f'Traceback (most recent call last):\n  File "/srv/shop.py", line {line}, in charge\n'


def fail(api, *messages, task="charge", line=9, type="RuntimeError"):
    """Fail one job for each message, as a consumer would, and return their ids."""
    ids = [job["id"] for job in api.call("jobs/batch", [{"task": task}] * len(messages))]
    fail_ready(api, dict(zip(ids, messages, strict=True)), task=task, line=line, type=type)
    return ids


def fail_ready(api, messages, task="charge", line=9, type="RuntimeError"):
    left = dict(messages)
    while left:
        nacks = [
            {
                "token": job["token"],
                "retries": 0,
                "error": {
                    "type": type,
                    "message": left.pop(job["id"]),
                    "traceback": traceback(line),
                },
            }
            for job in api.pull(tasks=[task], max=len(left), wait=60)
        ]
        api.call("nack/batch", nacks)


def fleet(store, **spec):
    """A driver whose worker has this spec."""
    driver = Driver(store)
    store.workers.renew(driver.worker, 0)
    driver.worker = store.workers.register(WorkerSpec("box-1", **spec), 3600)
    return driver


def later(driver, seconds):
    """Let time pass with the worker alive."""
    driver.wait(seconds)
    driver.store.workers.renew(driver.worker, 3600)


def update(page):
    """Bring on a live page's next update."""
    page.clock.fast_forward(2000)


def press(within, name):
    """Press a button once it has settled."""
    button = within.get_by_role("button", name=name, exact=True)
    button.wait_for()
    button.page.wait_for_load_state()
    button.page.clock.fast_forward(700)
    button.click()


def readings(route, ids):
    """Yield the path and query of each way to read a route."""
    if "{" in route.path:
        yield from ((re.sub("{.*}", id_, route.path), {}) for id_ in ids)
        return
    yield route.path, {}
    if not route.path.startswith("/v1") and route.path.count(".") == 0:
        for id_ in ids:
            yield route.path, {"id": id_, "relation": "children", "name": "nightly"}
