"""What a flow's failures say: the call, what is wrong with it, and the way out."""

from asyncio import CancelledError

from msgspec.structs import replace

from sooner.core.attempts import Failure
from sooner.flows.journal.arguments import differing
from sooner.flows.journal.exceptions import NotStored
from sooner.flows.run import CLEANUP_SECONDS, PATIENCE_SECONDS
from sooner.store.flows.entries import Entry

CHANGED = "StepChanged"

_RESTART = "start the job afresh with retry(restart=True)"

CANCELLED = "a caller stopped it as it ran"
OUT_OF_TIME = f"a caller stopped it, and its clean-up steps took over {CLEANUP_SECONDS:g} s"
CLEANED_UP = f"it has run clean-up steps after a cancel or an error, so it cannot go on: {_RESTART}"
FOREIGN_LOOP = "a flow needs asyncio's own event loop, and this is another, such as uvloop's"
SECOND_LOOP = "was awaited on a second event loop: await all of a flow's calls on one"
AMBIGUOUS = (
    "was called with equal arguments in several branches under Sooner 0.2, which did not store"
    " whose result is whose"
)
REPEATED = (
    "was rolled back, and an equal call after it was committed, so running it again could repeat"
    " its writes. Leave a failed transaction to the job's retries, not to a loop in the flow"
)
NOT_CANCELLED = "was cancelled or timed out before, and now is not. Restore that, and retry the job"
UNREACHED = (
    f"has not been made again, and for {PATIENCE_SECONDS:g} s the flow has waited for something"
    " outside its steps. Move that work into a step, or bring the call back, and retry the job"
)


def title(entry: Entry) -> str:
    if entry.kind == "step":
        return f"the step {entry.name}"
    names = ", ".join(map(repr, entry.name.split("\n"))) if entry.kind == "receive" else ""
    return f"{entry.kind}({names})"


def changed(entry: Entry, how: str) -> str:
    return f"a call of {title(entry)} {how}. Or else {_RESTART}"


def other_arguments(entry: Entry, rivals: list[Entry]) -> str:
    differences = [differing(entry.arguments or "", e.arguments or "") for e in rivals if e.number]
    if not differences:
        return (
            "has other arguments than a call that Sooner 0.2 stored, which this run has not made."
            " Pass the same arguments, and retry the job"
        )
    fewest = min(differences, key=len)
    names = ", ".join(map(repr, fewest))
    return (
        f"has another value for {names} than a stored call that this run has not made. Pass the"
        " same value, as by getting it from a step, or name the parameters that tell calls apart"
        " with @sooner.step(key=[...]), and retry the job"
    )


def overtaken(other: Entry) -> str:
    return (
        f"ended before {title(other)} while both were under way, and now comes after it."
        " Restore their order, and retry the job"
    )


def reacted(error: BaseException, entry: Entry | None) -> Failure:
    failure = Failure.of(error)
    why = (
        f"This came from {title(entry)}, and the flow has made other calls since, so no retry can"
        f" run that call again. Give the step retries= of its own, or {_RESTART}"
        if entry
        else "The flow made calls while handling this, so a retry could go on as if it had not."
        f" Raise it in a step that has retries=, or {_RESTART}"
    )
    return replace(failure, message=f"{failure.message.rstrip('.')}. {why}".removeprefix(". "))


def not_stored(error: BaseException | None) -> Failure | None:
    lost = error.subgroup(NotStored) if isinstance(error, BaseExceptionGroup) else error
    while isinstance(lost, BaseExceptionGroup):
        lost = lost.exceptions[0]
    return replace(Failure.of(lost), type=CHANGED) if isinstance(lost, NotStored) else None


def cancelled(error: BaseException | None) -> Failure:
    if error is None or isinstance(error, CancelledError):
        return Failure("Cancelled", CANCELLED)
    return cancelled_then(Failure.of(error))


def cancelled_then(raised: Failure) -> Failure:
    return Failure("Cancelled", f"{CANCELLED}, and it then raised {raised}", raised.traceback)
