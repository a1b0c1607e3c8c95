"""Submissions as jobs, checked as an enqueue from Python is."""

from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from sooner.client.app import App
from sooner.client.limits import Limit
from sooner.client.options import JobOptions
from sooner.client.producer import InsertBatch
from sooner.client.remote import options_for
from sooner.client.task import Enqueuer
from sooner.core import checks
from sooner.core.limits import LimitRule
from sooner.core.records import NewJob
from sooner.errors import InvalidArguments, InvalidInput
from sooner.store.fleet.registry import TaskSpec
from sooner.store.sharing.limits import TaskLimits
from sooner.web.api.messages import Submission
from sooner.web.wire import checked_text

_OPTIONS = {
    field.name: field.default
    for field in msgspec.structs.fields(Submission)
    if field.name in JobOptions.__annotations__
}


def pack(app: App, submissions: Sequence[Submission], limits: TaskLimits) -> InsertBatch:
    """`limits` are those that workers have registered, for the tasks that the app lacks."""
    specs = app.directory.load({each.task for each in submissions if each.task.isprintable()})
    batches = []
    for at, submission in enumerate(submissions):
        try:
            batches.append(_build(app, submission, limits, specs.get(submission.task)))
        except InvalidInput as error:
            if len(submissions) == 1:
                raise
            raise type(error)(f"at index {at}: {error}") from None
    return InsertBatch.joined(batches)


def _build(
    app: App, submission: Submission, limits: TaskLimits, spec: TaskSpec | None
) -> InsertBatch:
    name = checks.name(submission.task, "task")
    payload = checked_text(submission.arguments, "the arguments", app.backend.max_payload)
    if not payload.startswith("{"):
        raise InvalidArguments(f"cannot enqueue {name}: give its arguments by name, as an object")
    given = {
        option: value
        for option, default in _OPTIONS.items()
        if (value := getattr(submission, option)) != default
    }
    task = app.tasks.get(name)
    options = task.options.updated(given) if task else options_for(name, spec, given)
    options = replace(options, size=submission.size)
    if task is None:
        costs = _costs(app, name, submission.costs, limits.get(name, ()))

        def set_costs(job: NewJob) -> None:
            job.costs = costs

        return app.producer.build(name, options, [payload.encode()], set_costs)
    if submission.costs:
        raise InvalidInput(
            f"cannot enqueue {name}: its costs follow from its arguments, so leave `costs` out"
        )
    try:
        call = task.codec.decode(payload)
    except InvalidArguments as error:
        raise InvalidArguments(f"cannot enqueue {name}: {error}") from None
    return Enqueuer(task, options).pack([call])


def _costs(app: App, task: str, given: dict[str, float], rules: Sequence[LimitRule]) -> str | None:
    costed = {rule.name: Limit(app, rule) for rule in rules if rule.costed}
    if missing := costed.keys() - given.keys():
        raise InvalidInput(
            f"cannot enqueue {task}: limit {min(missing)!r} counts costs, so give one in `costs`"
        )
    if unknown := given.keys() - costed.keys():
        raise InvalidInput(
            f"cannot enqueue {task}: no worker has a limit {min(unknown)!r:.300} that counts its"
            " costs; check the name, and that a worker with this task has started"
        )
    costs = {name: limit.check_cost(task, given[name]) for name, limit in costed.items()}
    return msgspec.json.encode(costs).decode() if costs else None
