"""What each page of the dashboard shows. A view is named as its template is."""

import asyncio
import math
from collections.abc import Callable, Coroutine
from typing import Any
from urllib.parse import urlencode

from starlette.datastructures import QueryParams

from sooner import waits
from sooner.client.app import App
from sooner.store.queries import browsing
from sooner.store.queries.browsing import Listing
from sooner.store.records import STATES, Selection
from sooner.web.cache import Readings
from sooner.web.dashboard import charts
from sooner.web.dashboard.actions import selection
from sooner.web.dashboard.formatting import recorded
from sooner.web.dashboard.learning import by_task
from sooner.web.drain import drain_seconds

Context = dict[str, Any]
View = Callable[[QueryParams], Coroutine[Any, Any, Context | str]]  # text is a page to go to

WINDOWS = (60, 300, 3600, 86400, 7 * 86400)
DEFAULT_WINDOW = 300
REPORT_JOBS = 10_000
PAGE = 50  # rows
FAILURES = 500  # the latest, to group by cause


class Views:
    def __init__(self, app: App, readings: Readings) -> None:
        self._app = app
        self._readings = readings
        others: list[View] = [
            self.waits,
            self.tasks,
            self.workers,
            self.jobs,
            self.job,
            self.failed,
        ]
        self.by_path: dict[str, View] = {"": self.overview} | {v.__name__: v for v in others}

    async def overview(self, query: QueryParams) -> Context:
        readings, window = self._readings, _window(query)
        status, traffic, report = await asyncio.gather(
            readings.status(), readings.traffic(window), readings.report(window)
        )
        busiest = sorted(by_task(status), key=lambda task: (-task.ready, -task.runs))[:10]
        lately = slice(-6, None)  # a tenth of the window
        return {
            **_windows(window),
            "status": status,
            "report": report,
            "traffic": traffic,
            "pace": sum(traffic.succeeded[lately] + traffic.failed[lately]) / (window / 10),
            "drain": drain_seconds(status, self._app),
            "queues": sorted(status.queues, key=lambda q: not (q.paused or q.ready))[:PAGE],
            "pausable": {kind.queue for kind in status.kinds if not recorded(kind.task)},
            "tasks": sorted(busiest, key=lambda task: task.estimate or math.inf),
            "waits": {row.task: row.wait for row in report.by_task},
            "charts": charts,
        }

    async def waits(self, query: QueryParams) -> Context:
        window = _window(query)
        report = await self._readings.report(window, REPORT_JOBS)
        return {**_windows(window), "report": report, "charts": charts}

    async def tasks(self, query: QueryParams) -> Context:
        text = query.get("text", "").strip()
        tasks = by_task(await self._readings.status())
        matching = [task for task in tasks if text.lower() in task.name.lower()]
        return {"tasks": matching[:PAGE], "matching": len(matching), "text": text}

    async def workers(self, query: QueryParams) -> Context:
        def read() -> Context:
            store = self._app.store
            with store.db.session() as session:
                running = browsing.search(session, Selection(states=("running",)), "", limit=PAGE)
                now = session.now()
            return {"workers": store.workers.live(), "running": running, "now": now}

        return await asyncio.to_thread(read)

    async def jobs(self, query: QueryParams) -> Context | str:
        # The page's buttons act on `filters`, so nothing else may narrow what it lists.
        filters = {name: query.get(name, "") for name in ("state", "task", "queue", "label")}
        chosen, text = selection(QueryParams(filters)), query.get("text", "").strip()[:255]
        before = query.get("before", "")[:18]

        def read() -> Context | str:
            if text and self._app.store.jobs.count(Selection(ids=(text,))):
                return f"job?{urlencode({'id': text})}"
            with self._app.store.db.session() as session:
                start = int(before) if before.isdecimal() else None
                found = browsing.search(session, chosen, text, limit=PAGE, before=start)
                return {"found": found, "now": session.now()}

        context, status = await asyncio.gather(asyncio.to_thread(read), self._readings.status())
        if isinstance(context, str):
            return context
        return context | {
            "status": status,
            "states": STATES,
            "filters": filters | {"text": text},
            "task_names": list(dict.fromkeys(kind.task for kind in status.kinds))[:1000],
            "full": len(context["found"].jobs) == PAGE,
        }

    async def job(self, query: QueryParams) -> Context:
        def read() -> Context:
            store, id_ = self._app.store, query.get("id", "")
            job, why = store.jobs.get(id_), waits.why(store, id_)
            with store.db.session() as session:
                related = why.waiting_for | browsing.first_parents(session, id_, 10)
            return {"job": job, "why": why, "related": related, "charts": charts}

        return await asyncio.to_thread(read)

    async def failed(self, query: QueryParams) -> Context:
        def read() -> Context:
            store = self._app.store
            with store.db.session() as session:
                latest, now = browsing.latest_failed(session, FAILURES), session.now()
            groups: dict[tuple[str, str], list[Listing]] = {}
            for job in latest:
                groups.setdefault((job.task, job.error.type if job.error else ""), []).append(job)
            shown = list(groups.values())[:PAGE]
            total = store.jobs.count(Selection(states=("failed",)))
            return {"groups": shown, "shown": sum(map(len, shown)), "total": total, "now": now}

        return await asyncio.to_thread(read)


def _window(query: QueryParams) -> int:
    return next((w for w in WINDOWS if str(w) == query.get("window")), DEFAULT_WINDOW)


def _windows(window: int) -> Context:
    return {"window": window, "windows": WINDOWS}
