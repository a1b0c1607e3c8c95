"""Turns submissions into jobs, with the checks that an enqueue from Python gets."""

from collections.abc import Mapping, Sequence

import msgspec

from sooner.client.app import App
from sooner.client.producer import InsertBatch
from sooner.client.remote import check_computed, check_secrets
from sooner.core import checks
from sooner.core.limits import LimitRule
from sooner.core.options import JOB_OPTIONS, checked_costs
from sooner.errors import InvalidArguments, InvalidInput
from sooner.store.fleet.registry import TaskSpec
from sooner.web.api.messages import OPTION_FIELDS, Submission
from sooner.web.wire import checked_text

TaskLimits = Mapping[str, Sequence[LimitRule]]


def pack(app: App, submissions: Sequence[Submission], limits: TaskLimits) -> InsertBatch:
    """Build an insert batch. `limits` has workers' rate limits, for tasks that `app` lacks."""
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
    given = JOB_OPTIONS.check(
        {key: value for key, *_ in OPTION_FIELDS if (value := getattr(submission, key)) is not None}
    )
    if submission.size is not None:
        given["size"] = submission.size
    if (task := app.tasks.get(name)) is None:  # Unknown task: store the arguments as sent.
        given["costs"] = _costs(name, submission.costs, limits.get(name, ()))
        if spec:
            check_computed(name, spec, given)
            check_secrets(name, spec, msgspec.json.decode(payload) if spec.secrets else {})
        return app.directory.enqueuer(name, spec, given).pack_encoded([payload])
    if submission.costs:
        raise InvalidInput(
            f"cannot enqueue {name}: its costs follow from its arguments, so leave `costs` out"
        )
    try:
        call = task.codec.decode(payload)
    except InvalidArguments as error:
        raise InvalidArguments(f"cannot enqueue {name}: {error}") from None
    return app.directory.enqueuer(name, None, given).pack([call])


def _costs(task: str, given: dict[str, float], rules: Sequence[LimitRule]) -> str | None:
    costed = {rule.name: rule for rule in rules if rule.costed}
    if missing := costed.keys() - given.keys():
        raise InvalidInput(
            f"cannot enqueue {task}: limit {min(missing)!r} counts costs, so give one in `costs`"
        )
    if unknown := given.keys() - costed.keys():
        raise InvalidInput(
            f"cannot enqueue {task}: no worker has a limit {min(unknown)!r:.300} that counts its"
            " costs; check the name, and that a worker with this task has started"
        )
    return checked_costs(task, {costed[name]: given[name] for name in given}) if given else None
