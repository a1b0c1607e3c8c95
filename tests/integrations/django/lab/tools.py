"""What scripts and tasks use to watch each other."""

import json
import sys
import time
import unittest
from contextlib import suppress
from pathlib import Path

from django.db import transaction
from django.dispatch import receiver
from django.tasks import default_task_backend, signals

import sooner

HERE = Path(__file__).parent
raises = unittest.TestCase().assertRaisesRegex


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def finished(result):
    with suppress(sooner.JobError):
        default_task_backend.app.job(result.id).result(timeout=60)
    result.refresh()
    return result


def stored(result):
    """Look through Sooner's own connection, which sees what a worker would."""
    return bool(default_task_backend.app.store.jobs.get_many([result.id]))


def roll_back():
    transaction.set_rollback(True)


def heard(result):
    path = HERE / f"{result.id}.signals"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def last_from_worker(result):
    """A quick worker can finish a job before its producer has sent `task_enqueued`."""
    return [line for line in heard(result) if not line.startswith("enqueued")][-1]


_NAMES = {
    signals.task_enqueued: "enqueued",
    signals.task_started: "started",
    signals.task_finished: "finished",
}


@receiver(list(_NAMES))
def _note(signal, sender, task_result, **_):
    assert sender.__name__ == "SoonerBackend"
    error = sys.exception() if signal is signals.task_finished else None
    line = [_NAMES[signal], task_result.status, *([type(error).__name__] if error else [])]
    with (HERE / f"{task_result.id}.signals").open("a") as file:
        print(json.dumps(" ".join(line)), file=file)
    if task_result.args == ["break the receiver"] and signal is not signals.task_enqueued:
        raise RuntimeError("a faulty receiver")
