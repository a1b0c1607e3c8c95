"""What each page of the dashboard shows. A view is named as its template is.

A view's `now` is when the oldest of its figures was read, on the store's clock, and its `age` is
how long ago that was, if they came from the cache.
"""

import asyncio
import math
import re
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any
from urllib.parse import urlencode

from msgspec.structs import replace
from starlette.datastructures import QueryParams

from sooner import waits
from sooner.client.app import App
from sooner.codec.codecs import unwrap
from sooner.core.records import STATES, Selection
from sooner.errors import InvalidInput
from sooner.insight.forecast.forecasts import USUAL_WAIT
from sooner.insight.report.summary import LaneRow
from sooner.insight.status import Status
from sooner.store import Store
from sooner.store.fleet.schedules import ScheduleRow
from sooner.store.jobs import failures
from sooner.store.queries import browsing, failed, job_detail
from sooner.store.queries.effects import effect_of
from sooner.web.cache import StoreCache
from sooner.web.dashboard import actions
from sooner.web.dashboard.formatting import VERDICTS
from sooner.web.dashboard.learning import by_task

Context = dict[str, Any]
View = Callable[[QueryParams], Coroutine[Any, Any, Context | str]]  # text is a page to go to

WINDOWS = (60, 300, 3600, 86400, 7 * 86400)
DEFAULT_WINDOW = 300
REPORT_JOBS = 5000
PAGE = 50  # rows
RELATIVES = 30  # of each sort, on a job's own page
COUNTABLE = 100_000  # jobs in one state
GROUPING_SECONDS = 0.08  # that one view of the failed jobs may spend on grouping them


class Views:
    def __init__(self, app: App, cache: StoreCache) -> None:
        self._app = app
        self._cache = cache
        others: list[View] = [
            self.waits,
            self.tasks,
            self.workers,
            self.schedules,
            self.jobs,
            self.job,
            self.related,
            self.failed,
            self.confirm,
        ]
        self.by_path: dict[str, View] = {"": self.overview} | {v.__name__: v for v in others}

    async def overview(self, query: QueryParams) -> Context:
        cache, window = self._cache, _window(query)
        status, traffic, report, stored = await asyncio.gather(
            cache.status(), cache.traffic(window), cache.report(window), cache.schedules(6)
        )
        busiest = sorted(by_task(status), key=lambda task: (-task.ready, -task.runs))[:8]
        external = {kind.queue for kind in status.kinds if kind.task in status.external}
        ours = {kind.queue for kind in status.kinds if kind.task not in status.external}
        return self._live(status) | {
            "window": window,
            "windows": WINDOWS,
            "report": report,
            "lanes": _trouble_first(report.by_lane),
            "traffic": traffic,
            "schedules": self._crons(status.now) + stored,
            "usual_wait": USUAL_WAIT,
            "queues": sorted(status.queues, key=lambda q: not (q.paused or q.ready))[:PAGE],
            "unpausable": external - ours,
            "tasks": sorted(busiest, key=lambda task: task.estimate or math.inf),
            "task_names": list(self._app.tasks),
            "waits": {row.task: row.wait for row in report.by_task},
        }

    async def waits(self, query: QueryParams) -> Context:
        window = _window(query)
        report = await self._cache.report(window, REPORT_JOBS)
        return {
            "live": True,
            "now": report.until,
            "age": self._cache.age_of(report),
            "window": window,
            "windows": WINDOWS,
            "report": report,
            "lanes": _trouble_first(report.by_lane),
        }

    async def tasks(self, query: QueryParams) -> Context:
        text, only, paging = query.get("text", "").strip(), query.get("task"), _paging(query)
        status = await self._cache.status()
        tasks = [task for task in by_task(status) if text.lower() in task.name.lower()]
        shown = [t for t in tasks if t.name == only] if only else tasks[paging["start"] :][:PAGE]
        return self._live(status) | {
            **paging,
            "alerts": [alert for alert in status.alerts if "task" in alert.scope],
            "tasks": shown,
            "matching": len(tasks),
            "external": status.external,
            "text": text,
            "only": only,
        }

    async def workers(self, query: QueryParams) -> Context:
        def read() -> Context:
            with self._app.store.db.session() as session:
                found = browsing.search(session, Selection(states=("running",)), "", limit=PAGE)
                return {"running": found, "running_at": session.now()}

        status, running = await asyncio.gather(self._cache.status(), asyncio.to_thread(read))
        causes = ("no_worker", "unserved", "abandoned", "silent_worker", "stopping_worker")
        return self._live(status) | {
            "alerts": [alert for alert in status.alerts if alert.cause in causes],
            "workers": status.workers,
            **running,
        }

    async def schedules(self, query: QueryParams) -> Context:
        after = "".join(filter(str.isprintable, query.get("after", "")))

        def read() -> Context:
            with self._app.store.db.session() as session:
                now = session.now()
            stored = self._app.store.schedules.page("", after, PAGE + 1)
            return {
                "now": now,
                "schedules": ([] if after else self._crons(now)) + stored[:PAGE],
                "last": stored[PAGE - 1].name if stored[PAGE:] else None,
            }

        return await asyncio.to_thread(read)

    async def jobs(self, query: QueryParams) -> Context | str:
        # The page's buttons act on `filters`, so nothing else may narrow what it lists.
        names = ("state", "task", "queue", "tenant", "label", "cause")
        filters = {name: query.get(name, "") for name in names}
        chosen, text = actions.selection(QueryParams(filters)), query.get("text", "").strip()[:255]
        # Where this page starts, after where those before it did, so that there is a way back.
        trail = [int(seq) for seq in re.findall(r"[0-9]{1,15}", query.get("before", "")[:1000])]
        before = actions.number(query, "resume") or (trail[-1] if trail else None)

        def read() -> tuple[float, browsing.Found, Context | None]:
            with store.db.session() as session:
                now = session.now()
                found = browsing.search(session, chosen, text, limit=PAGE, before=before)
            return now, found, _tenant(store, chosen.tenant) if chosen.tenant else None

        def count(selection: Selection) -> Awaitable[int]:
            return asyncio.to_thread(store.jobs.count, selection)

        store = await asyncio.to_thread(lambda: self._app.store)  # the first use opens it
        if text and await count(Selection(ids=(text,))):
            return f"job?{urlencode({'id': text})}"
        status, (now, found, tenant) = await asyncio.gather(
            self._cache.status(), asyncio.to_thread(read)
        )
        bulk = found.jobs and chosen.states and not text and "succeeded" not in chosen.states
        # Counting by a name reads each job in the state, so past a point the next page does it.
        named = chosen.task or chosen.queue or chosen.label
        countable = bulk and not (named and status.jobs[chosen.states[0]] >= COUNTABLE)
        return {
            "now": now,
            "age": self._cache.age_of(status),
            "status": status,
            "found": found,
            "bulk": bulk,
            "total": await count(replace(chosen, as_of=now)) if countable else 0,
            "tenant": tenant,
            "states": STATES,
            "filters": filters | {"text": text},
            "trail": trail,
            "task_names": status.tasks[:1000],
            "full": len(found.jobs) == PAGE,
            "actionable": any(not job.external for job in found.jobs),
        }

    async def job(self, query: QueryParams) -> Context:
        def read() -> Context:
            store, id_ = self._app.store, query.get("id", "")
            job, why = store.jobs.get(id_), waits.why(store, id_)
            if job.state != why.state:  # it moved on between the two reads
                job, why = store.jobs.get(id_), waits.why(store, id_)
            runner = why.folded_into or id_
            with store.db.session() as session:
                now, seq = session.now(), job_detail.find(session, id_).timing.seq
                listing = browsing.listings(session, [seq])
                call = browsing.newest_call(session, runner)
                relatives = {
                    relation: browsing.relatives(session, seq, relation, start=0, limit=RELATIVES)
                    for relation in browsing.RELATIONS
                }
            shown = [row.shown_state for row in listing if row.state == job.state]  # or it moved on
            return {
                "live": True,
                "now": now,
                "job": job,
                "result": unwrap(job.result)[0],
                "why": why,
                "shown_state": shown[0] if shown else job.state,
                "call": job if call == id_ else store.jobs.get(call),
                "workers": store.jobs.workers(runner),
                "relatives": relatives,
            }

        return await asyncio.to_thread(read)

    async def related(self, query: QueryParams) -> Context:
        id_, relation, paging = query.get("id", ""), query.get("relation", ""), _paging(query)
        if relation not in browsing.RELATIONS:
            raise InvalidInput(f"a job's relatives are its {', '.join(browsing.RELATIONS)}.")

        def read() -> Context:
            with self._app.store.db.session() as session:
                seq = job_detail.find(session, id_).timing.seq
                found = browsing.relatives(
                    session, seq, relation, start=paging["start"], limit=PAGE
                )
                return {"now": session.now(), "related": found}

        return await asyncio.to_thread(read) | paging | {"id": id_, "relation": relation}

    async def failed(self, query: QueryParams) -> Context:
        paging = _paging(query)

        def read() -> Context:
            store, until = self._app.store, time.monotonic() + GROUPING_SECONDS
            with store.db.session() as session:
                now = session.now()
            while (behind := failures.group_some(store.db)) and time.monotonic() < until:
                pass
            with store.db.session() as session:
                chosen = Selection(states=("failed",), as_of=now)
                found = failed.by_cause(session, chosen, start=paging["start"], limit=PAGE)
            expired = store.jobs.count(Selection(states=("expired",)))
            return {"now": now, "failures": found, "live": behind, "expired": expired}

        return await asyncio.to_thread(read) | paging

    async def confirm(self, query: QueryParams) -> Context:
        action, asked = actions.read(query)

        def read() -> Context:
            db = self._app.store.db
            failures.group_some(db)
            with db.session() as session:
                now = session.now()
                chosen = replace(asked, as_of=asked.as_of or now)
                effect = effect_of(session, action, chosen)
                sample = browsing.search(session, chosen, "", limit=10)
                several = chosen.states == ("failed",) and not (chosen.ids or chosen.cause)
                causes = (
                    failed.by_cause(session, chosen, start=0, limit=21).groups if several else []
                )
            fields = {name: query.get(name, "") for name in (*actions.FIELDS, "back")}
            return {
                "now": now,
                "action": action,
                "effect": effect,
                "warnings": actions.warnings(action, effect),
                "causes": causes,
                "sample": sample,
                "fields": fields | {"id": chosen.ids, "as_of": chosen.as_of},
            }

        return await asyncio.to_thread(read)

    def _crons(self, now: float) -> list[ScheduleRow]:
        """The schedules that the app declares, which are not in the store."""
        return [
            ScheduleRow(
                t.name, cron.expression, cron.zone_name, t.name, "", "", cron.next_after(now)
            )
            for cron, t in self._app.crons
        ]

    def _live(self, status: Status) -> Context:
        return {
            "live": True,
            "now": status.now,
            "age": self._cache.age_of(status),
            "status": status,
        }


def _tenant(store: Store, name: str) -> Context | None:
    if not name.isprintable():
        return None
    weight = store.shares.weights([name]).get(name, 1)
    return {"weight": weight, "paused": ("tenant", name) in store.control.paused()}


def _window(query: QueryParams) -> int:
    return next((w for w in WINDOWS if str(w) == query.get("window")), DEFAULT_WINDOW)


def _paging(query: QueryParams) -> Context:
    return {"start": actions.number(query, "start"), "size": PAGE}


def _trouble_first(lanes: list[LaneRow]) -> list[LaneRow]:
    return sorted(lanes, key=lambda lane: list(VERDICTS).index(lane.verdict))
