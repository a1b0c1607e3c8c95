"""What `why` finds about one job, and how it is printed."""

from collections.abc import Iterator, Sequence

from msgspec import Struct

from sooner.core.records import Progress, State
from sooner.insight.forecast.forecasts import Ahead, Forecast
from sooner.insight.report.attribution import Occupant
from sooner.insight.report.tables import moment, shares
from sooner.insight.report.terminal import joined, labelled
from sooner.insight.report.verdicts import name_occupants
from sooner.store.queries import flows
from sooner.store.queries.flows import Child, Children, Step
from sooner.support.text import count, duration, one_line, progress

MAX_PRINTED = 20  # the text has this many of the latest steps, and as many attempts
RESUMED = ("suspended", "yielded")  # after these endings, a flow goes on where it left off


class TimelineEntry(Struct):
    """A wait, and the attempt that ended it if one has."""

    since: float
    wait: float
    causes: dict[str, float]
    started_at: float | None
    run: float | None  # the seconds so far, if it is running; None if its worker is gone
    ending: str | None
    error: str | None
    gave_way: float = 0.0  # seconds paused so other jobs had its slot; neither wait nor run


class FlowState(Struct):
    steps: list[Step] = []  # its latest steps, oldest first, without their values
    total: int = 0  # how many steps and waits it has begun
    messages: list[Step] = []  # the first messages that it has not received, without their values
    unread: int = 0  # how many messages it has not received
    progress: Progress | None = None
    suspended: bool = False
    joining: int = 0  # how many unfinished jobs it waits for
    deadline: float | None = None  # while suspended: when a timer such as asyncio.timeout is due
    children: Children | None = None

    @property
    def progress_text(self) -> str:
        return progress(self.progress.fraction, self.progress.message) if self.progress else ""

    @property
    def unread_text(self) -> str:
        return flows.unread_text(self.messages, self.unread)


class Explanation(Struct, kw_only=True):
    id: str
    task: str
    queue: str
    priority: int
    tenant: str | None
    lock: str | None
    state: State
    cancelling: bool = False  # it was cancelled, and has yet to stop or to clean up
    at: float  # when this explanation was made, on the store's clock
    summary: str = ""
    cause: str | None = None  # why it is waiting now
    limit: str | None = None  # the limit that it is waiting for now
    wait: float
    causes: dict[str, float]  # these add up to `wait`
    behind: list[Occupant]  # what ran while it was queued
    timeline: list[TimelineEntry]
    predicted: float | None
    run: float | None = None  # this is `run_so_far` once the job is over, and None until then
    ahead: list[Ahead] = []
    forecast: Forecast
    estimated_start: float | None = None  # the forecast's start, on the store's clock
    waiting_for: dict[str, State] = {}  # the first few jobs that block it, or fill its limit
    flow: FlowState | None = None  # its steps, waits and progress, if it has any
    folds: int  # how many other jobs were merged into this one, and share its run
    folded_into: str | None = None  # the job that runs in its place, whose times these are

    @property
    def runs(self) -> list[TimelineEntry]:
        """List the started attempts that count as run time: the last, or for a flow all of them."""
        entries = self.timeline if self.flow and self.flow.total else self.timeline[-1:]
        return [entry for entry in entries if entry.started_at is not None]

    @property
    def run_so_far(self) -> float | None:
        timed = [entry.run for entry in self.runs if entry.run is not None]
        return round(sum(timed), 6) if timed else None

    @property
    def gave_way(self) -> float:
        return sum(entry.gave_way for entry in self.runs)

    def __str__(self) -> str:
        return _text(self)


def _text(found: Explanation) -> str:
    title = f"Job {found.id}: {found.task}, queue {found.queue}, lane {found.priority}"
    title += f", tenant {found.tenant}" if found.tenant else ""
    flow = found.flow or FlowState()
    told = {"Waited": f"{duration(found.wait)}: {shares(found.causes)}" if found.causes else ""}
    told["Progress"], told["Messages"] = flow.progress_text, flow.unread_text
    told |= _children_text(flow.children) if flow.children else {}
    told["Behind"] = name_occupants(found.behind, found.priority)
    told["Blocked by"] = ", ".join(f"{id_} ({state})" for id_, state in found.waiting_for.items())
    if found.ahead:
        named = [
            f"{each.jobs:,} of {each.task} in lane {each.lane}"
            + (f" ({duration(each.seconds)} of work)" if each.seconds else "")
            for each in found.ahead[:3]
        ]
        total = count(sum(each.jobs for each in found.ahead), "job")
        told["Ahead"] = named[0] if len(named) == 1 else f"{total}, chiefly {', '.join(named)}"
    if found.estimated_start is not None:
        left = found.estimated_start - found.at
        when = f"in about {duration(left)}, at {moment(found.estimated_start)} UTC"
        if (latest := found.forecast.latest) and latest > left:
            when += f"; very likely within {duration(latest)}"
        told["Start"] = when if left > 0 else "at any moment"
    elif found.state == "ready" and found.forecast.status == "unknown":
        told["Start"] = f"unknown: {found.forecast.reason}"
    predicted = f"predicted {duration(found.predicted)}" if found.predicted else "no prediction"
    if found.run is not None:
        told["Run"] = f"{duration(found.run)}; {predicted}"
    elif found.predicted:
        told["Run"] = predicted
    if found.folds:
        told["Folds"] = f"this run also stands for {count(found.folds, 'other job')}"
    return joined(
        [
            [labelled("", title, 0), labelled("", found.summary, 0)],
            [labelled(name, text) for name, text in told.items() if text],
            list(_steps_text(flow, found.at)),
            list(_timeline_text(found.timeline)),
        ]
    )


def _children_text(children: Children) -> dict[str, str]:
    def named(child: Child) -> str:
        return f"{child.id} ({child.task}, {child.state}, {duration(child.seconds)})"

    return {
        "Children": ", ".join(f"{jobs:,} {state}" for state, jobs in children.states.items()),
        "Failed": ", ".join(map(named, children.failed)),
        "Slowest": named(children.slowest) if children.slowest else "",
    }


def _steps_text(flow: FlowState, now: float) -> Iterator[str]:
    if steps := flow.steps[-MAX_PRINTED:]:
        yield "Steps" + (f", the last {len(steps)} of {flow.total:,}" * (flow.total > len(steps)))
    for step in steps:
        seconds = step.seconds(now)
        usual = {"succeeded": "took", "waiting": "has waited", "running": "has run for"}
        how = f"{usual.get(step.state, f'{step.outcome} after')} {duration(seconds)}"
        told = step.title if step.kind == "cancel" else f"{step.title} {how}"
        told = f"{step.title}: {step.outcome}" if seconds is None else told
        yield labelled(moment(step.started_at, "%H:%M:%S"), told, 14)


def _timeline_text(entries: Sequence[TimelineEntry]) -> Iterator[str]:
    def event(at: float, text: str) -> str:
        return labelled(f"{moment(at, '%H:%M:%S')}.{int(at % 1 * 1000):03}", text, 14)

    skipped = max(0, len(entries) - MAX_PRINTED)
    after = f", after {count(skipped, 'earlier attempt')}" if skipped else ""
    yield f"Timeline, from {moment(entries[skipped].since, '%Y-%m-%d')} (UTC){after}"
    for number, entry in enumerate(entries[skipped:], skipped + 1):
        opening = "enqueued; " if number == 1 else ""
        verb = "has waited" if entry.started_at is None and not entry.ending else "waited"
        causes = f": {shares(entry.causes)}" if entry.causes and len(entries) > 1 else ""
        yield event(entry.since, f"{opening}{verb} {duration(entry.wait)}{causes}")
        is_last = number == len(entries)  # the summary above the timeline shows the last error
        error = "" if is_last else one_line(entry.error or "")
        ending = f"{entry.ending} ({error})" if error else entry.ending
        if entry.started_at is not None:
            resumed = number > 1 and entries[number - 2].ending in RESUMED
            subject = "resumed and" if resumed else f"attempt {number}"
            going = "lost its worker" if entry.run is None else "is running"
            lent = f", and gave way for {duration(entry.gave_way)}" if entry.gave_way else ""
            ran = f"ran {duration(entry.run)}{lent}: {ending}" if ending else going
            yield event(entry.started_at, f"{subject} {ran}")
        elif ending:
            yield event(entry.since + entry.wait, ending)
