"""Submissions as jobs, checked as an enqueue from Python is."""

from collections.abc import Sequence
from typing import Any

import msgspec

from sooner.client import checks
from sooner.client.app import App
from sooner.client.job import Job
from sooner.client.options import JobOptions, Options
from sooner.client.producer import InsertBatch
from sooner.client.task import new_ids
from sooner.errors import InvalidArguments, InvalidInput
from sooner.scheduling.kind import size_bin
from sooner.store.enqueue import first_state
from sooner.store.records import RECORDED, NewJob
from sooner.web.api.messages import Submission
from sooner.web.wire import checked_text

_OPTIONS = {
    field.name: field.default
    for field in msgspec.structs.fields(Submission)
    if field.name in JobOptions.__annotations__
}


def pack(app: App, submissions: Sequence[Submission]) -> InsertBatch:
    jobs = []
    for at, (submission, id_) in enumerate(
        zip(submissions, new_ids(len(submissions)), strict=True)
    ):
        try:
            jobs.append(_job(app, submission, id_))
        except InvalidInput as error:
            if len(submissions) == 1:
                raise
            raise type(error)(f"at index {at}: {error}") from None
    return InsertBatch(jobs, [Job(app, job.id, job.kind.task, first_state(job)) for job in jobs])


def _job(app: App, submission: Submission, new_id: str) -> NewJob:
    name = checks.name(submission.task, "task")
    if name.startswith(RECORDED) or (submission.id or "").startswith(RECORDED):
        raise InvalidInput(f"tasks and ids that start with {RECORDED!r} are kept for Celery's jobs")
    payload = checked_text(submission.arguments, "the arguments", app.max_payload)
    if not payload.startswith("{"):
        raise InvalidArguments(f"cannot enqueue {name}: give its arguments by name, as an object")
    options: Any = {
        option: value
        for option, default in _OPTIONS.items()
        if (value := getattr(submission, option)) != default
    }
    if task := app.tasks.get(name):
        try:
            call = task.codec.decode(payload)
        except Exception as error:  # the parameters' own types may check their values
            cause = str(error) or type(error).__name__
            raise InvalidArguments(f"cannot enqueue {name}: {cause}") from None
        [job] = task.using(**options).pack([call]).jobs
    else:
        job = Options().updated(options).template(name)
        job.id, job.payload = submission.id or new_id, payload
    if submission.size is not None:
        job.size = submission.size
        job.kind = job.kind._replace(size_bin=size_bin(job.size))
    return job
