"""What each page of the dashboard shows. A view has the same name as its template.

A view returns its template's variables. Among them, `now` is when the oldest of its figures was
read, on the store's clock. If that was from the cache, `age` is how many seconds ago it was read.
"""

import asyncio
import math
import re
import time
from collections.abc import Awaitable, Callable
from functools import wraps
from itertools import chain
from typing import Any, NamedTuple
from urllib.parse import urlencode

from msgspec.structs import replace
from starlette.datastructures import QueryParams

from sooner.client.app import App
from sooner.client.job import plain
from sooner.codec.codecs import unwrap
from sooner.core.records import STATES, Selection
from sooner.dispatch.services.scheduler import declared
from sooner.errors import InvalidInput
from sooner.insight.explanation import FlowState
from sooner.insight.forecast.forecasts import USUAL_WAIT
from sooner.insight.schedules import ScheduleStatus, listed, statuses
from sooner.insight.status import KindStatus, Status, mean_by_runs
from sooner.insight.why import why
from sooner.store.engines.database import Session
from sooner.store.jobs import failures
from sooner.store.queries import browsing, job_detail
from sooner.store.queries import flows as journal
from sooner.store.queries.effects import effect_of
from sooner.store.queries.failed import by_cause
from sooner.store.queries.waiting import waiting_flows
from sooner.support.grouping import grouped
from sooner.web.cache import StoreCache
from sooner.web.dashboard import actions

Context = dict[str, Any]
View = Callable[[App, StoreCache, QueryParams], Awaitable[Context | str]]  # a str is a redirect

WINDOWS = (60, 300, 3600, 86400, 7 * 86400)  # in seconds
PAGE = 50  # rows
RELATIVES = 30  # a job's own page lists this many of its parents, its children and so on
COUNTABLE = 100_000  # past this many jobs in a state, only the confirmation page counts by name
GROUPING_SECONDS = 0.08  # one view of the failed jobs may spend this long on grouping them


class TaskStatus(NamedTuple):
    """One task's figures, combined over its kinds (by queue, priority, label and size)."""

    name: str
    kinds: list[KindStatus]
    ready: int
    oldest_wait: float | None
    runs: int
    estimate: float | None
    error: float | None


def choices(query: QueryParams) -> Context:
    """Read the time range and paging offset from the query, as variables for every template."""
    window = next((each for each in WINDOWS if str(each) == query.get("window")), 300)
    start = actions.number(query, "start")
    return {"window": window, "windows": WINDOWS, "start": start, "size": PAGE}


def _uncached(read: Callable[[App, QueryParams, float], Context]) -> View:
    """Turn `read` into an async view that runs it on a thread, with the store's current time."""

    def read_now(app: App, query: QueryParams) -> Context:
        now = app.store.db.now()
        return {"now": now} | read(app, query, now)

    return wraps(read)(lambda app, _, query: asyncio.to_thread(read_now, app, query))


async def overview(app: App, cache: StoreCache, query: QueryParams) -> Context:
    window = choices(query)["window"]
    status, traffic, report, stored = await asyncio.gather(
        cache.status(), cache.traffic(window), cache.report(window), cache.schedules(6)
    )
    busiest = sorted(_by_task(status), key=lambda task: (-task.ready, -task.runs))[:8]
    ours = {kind.queue for kind in status.kinds if kind.task not in status.external}
    return _live(cache, status) | {
        "report": report,
        "traffic": traffic,
        "schedules": _with_own(app, stored, status.now),
        "usual_wait": USUAL_WAIT,
        "queues": sorted(status.queues, key=lambda q: not (q.paused or q.ready))[:PAGE],
        "unpausable": {kind.queue for kind in status.kinds} - ours,
        "tasks": sorted(busiest, key=lambda task: task.estimate or math.inf),
        "task_names": list(app.tasks),
        "waits": {row.task: row.wait for row in report.by_task},
    }


async def waits(app: App, cache: StoreCache, query: QueryParams) -> Context:
    report = await cache.report(choices(query)["window"], jobs=5000)
    return {"live": True, "now": report.until, "age": cache.age_of(report), "report": report}


async def tasks(app: App, cache: StoreCache, query: QueryParams) -> Context:
    status, text, only = await cache.status(), query.get("text", "").strip(), query.get("task")
    found = [task for task in _by_task(status) if text.lower() in task.name.lower()]
    page = found[choices(query)["start"] :][:PAGE]
    return _live(cache, status) | {
        "alerts": [alert for alert in status.alerts if "task" in alert.scope],
        "tasks": [task for task in found if task.name == only] if only else page,
        "matching": len(found),
        "text": text,
        "only": only,
    }


async def workers(app: App, cache: StoreCache, query: QueryParams) -> Context:
    status = await cache.status()
    now, running = await asyncio.to_thread(_search, app, Selection(states=("running",)))
    causes = ("no_worker", "unserved", "abandoned", "silent_worker", "stopping_worker")
    alerts = [alert for alert in status.alerts if alert.cause in causes]
    return _live(cache, status) | {"alerts": alerts, "running": running, "running_at": now}


@_uncached
def schedules(app: App, query: QueryParams, now: float) -> Context:
    after = "".join(filter(str.isprintable, query.get("after", "")))
    rows, last = listed(app.store, after=after, limit=PAGE + 1), None
    if sum(not row.declared for row in rows) > PAGE:
        rows, last = rows[:-1], rows[-2].name
    found = statuses(app.store, rows)
    return {"live": True, "schedules": found if after else _with_own(app, found, now), "last": last}


async def jobs(app: App, cache: StoreCache, query: QueryParams) -> Context | str:
    # The bulk buttons act on all jobs that match `filters`, so list by the same filters.
    filters = {name: query.get(name, "") for name in actions.FILTERS}
    filters["text"] = text = filters["text"].strip()[:255]
    chosen = actions.selection(QueryParams(filters))
    # `before` has the cursor of each page visited, ending with this one, so the user can page back.
    trail = [int(seq) for seq in re.findall(r"[0-9]{1,15}", query.get("before", "")[:1000])]
    before = actions.number(query, "resume") or (trail[-1] if trail else None)
    status = await cache.status()

    def read() -> Context | str:
        store, tenant = app.store, None
        now, found = _search(app, chosen, before)
        all_found = not (before or found.before)
        is_id = bool(text and store.jobs.count(Selection(ids=(text,))))
        if is_id and all_found and [job.id for job in found.jobs] == [text]:
            return f"job?{urlencode({'id': text})}"
        if (name := chosen.tenant) and name.isprintable():
            paused = ("tenant", name) in store.control.paused()
            tenant = {"weight": store.shares.weights([name]).get(name, 1), "paused": paused}
        total = len(found.jobs) if all_found else 0
        if chosen.states and not (all_found or text):
            named = chosen.task or chosen.queue or chosen.label or chosen.waiting_for
            if not (named and status.jobs[chosen.states[0]] >= COUNTABLE):
                total = store.jobs.count(replace(chosen, as_of=now))
        on_page = {job.task for job in found.jobs}
        return {
            "now": now,
            "age": cache.age_of(status),
            "status": status,
            "found": found,
            "total": total,
            "is_id": is_id,
            "tasks": sorted(on_page.union(status.tasks[:1000], app.tasks, store.jobs.tasks())),
            "tenant": tenant,
            "states": STATES,
            "filters": filters,
            "trail": trail,
        }

    return await asyncio.to_thread(read)


@_uncached
def job(app: App, query: QueryParams, now: float) -> Context:
    store, id_ = app.store, query.get("id", "")
    record, explained = store.jobs.get(id_), why(store, id_)
    if record.state != explained.state:  # the job changed state between the two reads
        record, explained = store.jobs.get(id_), why(store, id_)
    runner = explained.folded_into or id_
    with store.db.session() as session:
        seq, call = job_detail.find(session, id_).timing.seq, browsing.newest_call(session, runner)
        shown = {row.state: row.shown_state for row in browsing.listings(session, [seq])}
        relatives = {
            relation: browsing.relatives(session, seq, relation, start=0, limit=RELATIVES)
            for relation in browsing.RELATIONS
        }
        flow = _flow(session, id_, query)
    waiting = [step for step in (explained.flow or FlowState()).steps if step.state == "waiting"]
    names = (step.name.split("\n") for step in waiting if step.kind == "receive")
    return flow | {
        "waits": list(dict.fromkeys(chain.from_iterable(names))),
        "live": True,
        "job": record,
        "result": unwrap(record.result)[0],
        "why": explained,
        "shown_state": shown.get(record.state, record.state),  # it may have changed since
        "call": record if call == id_ else store.jobs.get(call),
        "workers": store.jobs.workers(runner),
        "relatives": relatives,
    }


def _flow(session: Session, job_id: str, query: QueryParams) -> Context:
    """Read a page of a job's steps, counted back from `start`, and of its events, from `event`."""
    head = journal.head(session, job_id)
    first_event = actions.number(query, "event") or max(1, head.last_event - PAGE + 1)
    steps, _ = journal.latest_calls(session, head.run_seq, PAGE, choices(query)["start"], plain)
    return {
        "steps": steps,
        "messages": journal.first_unread(session, head.run_seq, PAGE, plain)[0],
        "events": journal.events(session, head, first_event - 1, plain, PAGE),
        "last_event": head.last_event,
    }


@_uncached
def flows(app: App, query: QueryParams, now: float) -> Context:
    with app.store.db.session() as session:
        found = waiting_flows(session)
    groups = found.groups[choices(query)["start"] :][:PAGE]
    return {"groups": groups, "total": len(found.groups), "complete": found.complete}


@_uncached
def related(app: App, query: QueryParams, now: float) -> Context:
    id_, relation = query.get("id", ""), query.get("relation", "")
    if relation not in browsing.RELATIONS:
        raise InvalidInput(f"a job's relatives are its {', '.join(browsing.RELATIONS)}.")
    with app.store.db.session() as session:
        seq, start = job_detail.find(session, id_).timing.seq, choices(query)["start"]
        found = browsing.relatives(session, seq, relation, start=start, limit=PAGE)
    return {"related": found, "id": id_, "relation": relation}


@_uncached
def failed(app: App, query: QueryParams, now: float) -> Context:
    until, chosen = time.monotonic() + GROUPING_SECONDS, Selection(states=("failed",), as_of=now)
    while (ungrouped := failures.group_some(app.store.db)) and time.monotonic() < until:
        pass
    with app.store.db.session() as session:
        found = by_cause(session, chosen, start=choices(query)["start"], limit=PAGE)
    expired = app.store.jobs.count(Selection(states=("expired",)))
    return {"failures": found, "live": ungrouped, "expired": expired}


@_uncached
def confirm(app: App, query: QueryParams, now: float) -> Context:
    action, asked = actions.read(query)
    chosen = replace(asked, as_of=asked.as_of or now)
    with_failed = "failed" in chosen.states or (action != "cancel" and not chosen.states)
    fields = {name: query.get(name, "") for name in (*actions.FIELDS, "back")}
    only_failed = replace(chosen, states=("failed",))
    failures.group_some(app.store.db)
    with app.store.db.session() as session:
        effect = effect_of(session, action, chosen)
        return {
            "action": action,
            "effect": effect,
            "warnings": actions.warnings(action, effect),
            "failures": with_failed and by_cause(session, only_failed, start=0, limit=20),
            "sample": browsing.search(session, chosen, limit=10),
            "fields": fields | {"id": chosen.ids, "state": chosen.states, "as_of": chosen.as_of},
        }


_NAMED: list[View] = [waits, tasks, workers, schedules, jobs, job, flows, related, failed, confirm]
BY_PATH: dict[str, View] = {"": overview} | {view.__name__: view for view in _NAMED}


def _live(cache: StoreCache, status: Status) -> Context:
    return {"live": True, "now": status.now, "age": cache.age_of(status), "status": status}


def _search(app: App, chosen: Selection, before: int | None = None) -> tuple[float, browsing.Found]:
    with app.store.db.session() as session:
        return session.now(), browsing.search(session, chosen, limit=PAGE, before=before)


def _by_task(status: Status) -> list[TaskStatus]:
    found, by_task = [], grouped(status.kinds, lambda kind: kind.task)
    for name in status.tasks:
        kinds = by_task[name]
        ready, runs = sum(kind.ready for kind in kinds), sum(kind.runs for kind in kinds)
        oldest = max((kind.oldest_wait for kind in kinds if kind.oldest_wait), default=None)
        estimate, error = mean_by_runs(kinds, "estimate"), mean_by_runs(kinds, "error")
        found.append(TaskStatus(name, kinds, ready, oldest, runs, estimate, error))
    return found


def _with_own(app: App, found: list[ScheduleStatus], now: float) -> list[ScheduleStatus]:
    """Add the schedules that the app's code declares, and that no worker has started with."""
    known, own = {each.name for each in found}, []
    for name, (cron, task) in declared(app).items():
        if (title := name.strip()) not in known:
            times = cron.expression, cron.zone_name, cron.next_after(now)
            own.append(ScheduleStatus(title, True, task, *times))
    return own + found
