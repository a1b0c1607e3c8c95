"""Submissions as jobs, checked as an enqueue from Python is."""

from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from sooner.client import checks
from sooner.client.app import App
from sooner.client.options import JobOptions, Options
from sooner.client.producer import InsertBatch
from sooner.client.task import Enqueuer
from sooner.errors import InvalidArguments, InvalidInput
from sooner.web.api.messages import Submission
from sooner.web.wire import checked_text

_OPTIONS = {
    field.name: field.default
    for field in msgspec.structs.fields(Submission)
    if field.name in JobOptions.__annotations__
}


def pack(app: App, submissions: Sequence[Submission]) -> InsertBatch:
    batches = []
    for at, submission in enumerate(submissions):
        try:
            batches.append(_build(app, submission))
        except InvalidInput as error:
            if len(submissions) == 1:
                raise
            raise type(error)(f"at index {at}: {error}") from None
    return InsertBatch.joined(batches)


def _build(app: App, submission: Submission) -> InsertBatch:
    name = checks.name(submission.task, "task")
    payload = checked_text(submission.arguments, "the arguments", app.max_payload)
    if not payload.startswith("{"):
        raise InvalidArguments(f"cannot enqueue {name}: give its arguments by name, as an object")
    given = {
        option: value
        for option, default in _OPTIONS.items()
        if (value := getattr(submission, option)) != default
    }
    task = app.tasks.get(name)
    options = replace((task.options if task else Options()).updated(given), size=submission.size)
    if task is None:
        return app.producer.build(name, options, [payload.encode()])
    try:
        call = task.codec.decode(payload)
    except InvalidArguments as error:
        raise InvalidArguments(f"cannot enqueue {name}: {error}") from None
    return Enqueuer(task, options).pack([call])
