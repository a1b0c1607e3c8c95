"""The HTTP API's operations. Each one's signature and docstring are its OpenAPI description."""

import asyncio
import re
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, NamedTuple

from msgspec import Meta
from msgspec.structs import asdict, replace
from starlette.requests import Request

from sooner import waits
from sooner.client.app import App
from sooner.client.job import plain, with_plain_result
from sooner.client.limits import Limit
from sooner.client.stream import EventReader
from sooner.codec.codecs import message_from_json
from sooner.core import checks
from sooner.core.attempts import Key
from sooner.core.options import MAX_BATCH, JsonName
from sooner.core.records import FINAL_STATES, JobRecord, Selection, State
from sooner.errors import InvalidInput
from sooner.insight.forecast import forecasts
from sooner.insight.forecast.forecasts import USUAL_WAIT
from sooner.insight.schedules import ScheduleStatus, listed, statuses
from sooner.insight.status import Status
from sooner.store.queries import flows
from sooner.store.queries.effects import effect_of
from sooner.store.queries.waiting import WaitingFlows, waiting_flows
from sooner.support.grouping import grouped
from sooner.support.threads import in_thread
from sooner.web.api import messages
from sooner.web.api.broker import Broker
from sooner.web.api.consumers import known_limits
from sooner.web.api.events import EventStream
from sooner.web.api.messages import Ack, Changed, Nack, Receipt, Renewal, Submission, Submitted
from sooner.web.api.submitting import pack
from sooner.web.cache import StoreCache
from sooner.web.wire import StaleToken, checked_text

_BATCH = Meta(max_length=MAX_BATCH)
_Count = Annotated[int, Meta(ge=1, le=100)]  # The bound is low because one job may take megabytes.
_Offset = Annotated[int, Meta(ge=0, le=1_000_000)]
_Text = Annotated[str, Meta(min_length=1, max_length=1000)]
_EventNumber = Annotated[int, Meta(ge=0, le=999_999_999)]
_TargetWait = Annotated[float, Meta(ge=1, le=86400, description="Seconds that a job may wait.")]
_FEW_JOBS, _FEW_BYTES = 100, 100_000  # A larger submit is checked on a thread, not on the loop.


class Operation(NamedTuple):
    """A route of the API. A handler that is not `async` is run on a thread.

    The handler's parameter `body` gets the request's JSON, and `id` a part of the path. Its other
    parameters come from the query.
    """

    method: str
    path: str
    handler: Callable[..., Any]
    refusals: tuple[int, ...] = ()  # Its error statuses, besides those that any operation may give.


class Api:
    def __init__(self, app: App, broker: Broker, cache: StoreCache) -> None:
        self._app = app
        self._broker = broker
        self._cache = cache
        # The first path that matches is taken, so the busiest come first, and `{id}` comes last.
        self.operations = [
            Operation("POST", "/v1/pull", self.pull, (429,)),
            Operation("POST", "/v1/ack", self.ack, (409,)),
            Operation("POST", "/v1/jobs", self.submit, (404, 409, 429)),
            Operation("POST", "/v1/nack", self.nack, (409,)),
            Operation("POST", "/v1/renew", self.renew, (409,)),
            Operation("POST", "/v1/jobs/batch", self.submit_many, (404, 409, 429)),
            Operation("POST", "/v1/ack/batch", self.ack_many),
            Operation("POST", "/v1/nack/batch", self.nack_many),
            Operation("POST", "/v1/renew/batch", self.renew_many),
            Operation("POST", "/v1/jobs/{id}/cancel", self.cancel, (404,)),
            Operation("POST", "/v1/jobs/{id}/retry", self.retry, (404,)),
            Operation("POST", "/v1/jobs/cancel", self.cancel_many),
            Operation("POST", "/v1/pause", self.pause),
            Operation("POST", "/v1/resume", self.resume),
            Operation("POST", "/v1/weight", self.set_weight),
            Operation("POST", "/v1/hold", self.hold),
            Operation("POST", "/v1/limit", self.set_limit),
            Operation("POST", "/v1/limit/reset", self.reset_limit),
            Operation("GET", "/v1/jobs", self.find),
            Operation("POST", "/v1/jobs/{id}/send", self.send, (404, 409)),
            Operation("POST", "/v1/jobs/{id}/reschedule", self.reschedule, (404,)),
            Operation("GET", "/v1/jobs/{id}/steps", self.steps, (404,)),
            Operation("GET", "/v1/jobs/{id}/events", self.events, (404,)),
            Operation("GET", "/v1/jobs/{id}", self.get, (404,)),
            Operation("GET", "/v1/why/{id}", self.why, (404,)),
            Operation("GET", "/v1/forecast/{id}", self.forecast, (404,)),
            Operation("GET", "/v1/schedules", self.schedules),
            Operation("POST", "/v1/schedules/run", self.run_schedule),
            Operation("GET", "/v1/waiting", self.waiting),
            Operation("GET", "/v1/status", self.status),
            Operation("GET", "/v1/slots", self.slots),
        ]

    async def submit(self, body: Submission) -> Submitted:
        """Store a job durably. Repeating a request that has an `id` returns the same job."""
        return (await self.submit_many([body]))[0]

    async def submit_many(self, body: Annotated[list[Submission], _BATCH]) -> list[Submitted]:
        """Store all of the jobs, or none."""
        foreign = any(job.task not in self._app.tasks for job in body)
        packing = partial(pack, self._app, body, await self._cache.limits() if foreign else {})
        few = len(body) <= _FEW_JOBS and sum(len(job.arguments) for job in body) <= _FEW_BYTES
        known = self._app.directory.knows({job.task for job in body})
        batch = packing() if few and known else await in_thread(packing)
        await self._app.producer.asend(batch)
        return [Submitted(job.id, job.state, job.existed) for job in batch.handles]

    async def pull(self, body: messages.Pull, request: Request) -> list[messages.Delivery]:
        """Claim jobs in the scheduler's order. Returns once any is ready, or empty after `wait`.

        It takes no more jobs once their arguments pass 4 MB. If the client hangs up first, its jobs
        go back in line at once.
        """
        return await self._broker.pull(body, request.receive)

    async def ack(self, body: Ack) -> Receipt:
        """Record that an attempt succeeded. It is safe to repeat, and overrules no cancel."""
        return _one(await self.ack_many([body]))

    async def ack_many(self, body: Annotated[list[Ack], _BATCH]) -> list[Receipt]:
        """Record that several attempts succeeded. Each gets a receipt saying if it was accepted."""
        most = self._app.backend.max_payload
        for ack in body:
            checked_text(ack.result, f"the result for token {ack.token}", most)
        return [Receipt(status) for status in await self._broker.settle(body)]

    async def nack(self, body: Nack) -> Receipt:
        """Record that an attempt failed or was deferred, or give back a job that never started.

        An `unstarted` job keeps its place in line, and no attempt is counted. A limit gets its cost
        back only if this server delivered it. A repeated nack is `stale`.
        """
        return _one(await self.nack_many([body]))

    async def nack_many(self, body: Annotated[list[Nack], _BATCH]) -> list[Receipt]:
        """Nack several attempts, with a receipt for each."""
        return [Receipt(status) for status in await self._broker.settle(body)]

    def renew(self, body: Renewal) -> Receipt:
        """Extend a running job's lease. The response says whether the job has been cancelled."""
        return _one(self.renew_many([body]))

    def renew_many(self, body: Annotated[list[Renewal], _BATCH]) -> list[Receipt]:
        """Extend several leases, with a receipt for each."""
        renewed: dict[Key, messages.ReceiptStatus] = {}
        for lease, group in grouped(body, lambda renewal: renewal.lease).items():
            keys = [messages.read_token(renewal.token) for renewal in group]
            for key, cancelled in self._app.store.claims.extend(keys, lease).items():
                renewed[key] = "cancelled" if cancelled else "accepted"
        return [Receipt(renewed.get(messages.read_token(each.token), "stale")) for each in body]

    async def get(self, id: str, wait: messages.Wait = 0.0) -> JobRecord:
        """Read a job, with its result or error. First wait up to `wait` seconds for it to finish.

        A job that succeeded with an `InvalidResult` error has no `result`: its task returned
        something that could not be stored faithfully.
        """
        record = await in_thread(lambda: self._app.store.jobs.get(id))
        if wait and record.state not in FINAL_STATES:
            with self._app.backend.watcher.watch(id) as end:
                ended = await self._broker.waits.first(asyncio.wrap_future(end), seconds=wait)
            record = ended or await in_thread(lambda: self._app.store.jobs.get(id))
        return with_plain_result(record)

    def steps(self, id: str) -> list[flows.Step]:
        """List a flow's steps in the order they began, then messages it has yet to receive."""
        with self._app.store.db.session() as session:
            return flows.steps(session, id, plain)

    async def events(self, id: str, request: Request, after: _EventNumber = 0) -> EventStream:
        """Stream the events that a job emits, after the number in `Last-Event-ID`, else `after`.

        Each event's data is JSON with `number`, `value`, `step`, `call`, `attempt`, `replaces`
        and `emitted_at`. The last event has the type `end`, and gives the job's `state`.
        """
        if not re.fullmatch("[0-9]{0,9}", last := request.headers.get("last-event-id", "")):
            raise InvalidInput("cannot accept Last-Event-ID: it must be an event's number")
        watcher = await in_thread(lambda: self._app.backend.watcher)  # This may open the store.
        reader = EventReader(watcher, id, int(last or after), plain, None)
        return EventStream(reader, await in_thread(reader.read), self._broker.waits)

    def find(
        self,
        tenant: JsonName | None = None,
        task: JsonName | None = None,
        queue: JsonName | None = None,
        state: State | None = None,
        schedule: _Text | None = None,
        flow: _Text | None = None,
        waiting_for: _Text | None = None,
        text: _Text | None = None,
        limit: _Count = 20,
        offset: _Offset = 0,
    ) -> list[JobRecord]:
        """List the newest jobs that meet every condition given.

        `schedule` names the schedule that made them, and `flow` is the id of their parent flow.
        `waiting_for` is `sleep`, `join`, `receive` or `receive:NAME`. `text` is searched for in
        their names, arguments and errors.
        """
        chosen = _selection(messages.JobFilter(tenant, task, queue, state))
        chosen = replace(chosen, schedule=schedule, flow=flow, waiting_for=waiting_for, text=text)
        found = self._app.store.jobs.find(chosen, limit=limit, offset=offset)
        return [with_plain_result(record) for record in found]

    def waiting(self) -> WaitingFlows:
        """Count the suspended flows by their task and by what they wait for."""
        with self._app.store.db.session() as session:
            return waiting_flows(session)

    def schedules(self, after: str = "", limit: _Count = 100) -> list[ScheduleStatus]:
        """List the stored schedules by name. The first page begins with those declared in code."""
        store = self._app.store
        return statuses(store, listed(store, "", checks.name(after, "after", empty=True), limit))

    def run_schedule(self, body: messages.ScheduleName) -> messages.ScheduleName:
        """Have a worker enqueue a schedule's job now. The schedule's next tick stays as it is."""
        self._app.store.schedules.run_now(body.name)
        return body

    def cancel_many(self, body: messages.JobFilter) -> messages.Cancelled:
        """Cancel the jobs of a tenant, a task or a queue."""
        if body.tenant is None and not (body.task or body.queue):
            raise InvalidInput("name a `tenant`, a `task` or a `queue`, or every job would go")
        return messages.Cancelled(self._app.store.control.cancel(_selection(body)))

    def pause(self, body: messages.Target) -> messages.Switched:
        """Start no more jobs of a queue, a task or a tenant."""
        return messages.Switched(self._app.pause(**asdict(body)))

    def resume(self, body: messages.Target) -> messages.Switched:
        """Let the jobs of a paused queue, task or tenant start again."""
        return messages.Switched(self._app.resume(**asdict(body)))

    def set_weight(self, body: messages.Weight) -> messages.Weight:
        """Set a tenant's weight: its share of slot time, relative to other tenants with work."""
        self._app.set_weight(body.tenant, body.weight)
        return body

    def hold(self, body: messages.HoldRequest) -> messages.HoldRequest:
        """For `seconds`, start no job that is subject to the named rate or concurrency limit.

        Use this after an upstream HTTP 429, for example. It never shortens an earlier such pause.
        """
        self._limit(body.limit).hold(body.seconds, tenant=body.tenant)
        return body

    def set_limit(self, body: messages.LimitSizes) -> messages.LimitSizes:
        """Give a tenant its own rate, burst or concurrency under a per-tenant limit."""
        limit, tenant = self._limit(body.limit), body.tenant
        limit.set(tenant=tenant, rate=body.rate, burst=body.burst, concurrency=body.concurrency)
        return body

    def reset_limit(self, body: messages.LimitOfTenant) -> messages.LimitOfTenant:
        """Give a tenant the sizes that the limit's code declares again."""
        self._limit(body.limit).reset(tenant=body.tenant)
        return body

    def _limit(self, name: str) -> Limit:
        return Limit.named(self._app.store, name, known_limits(self._app))

    def cancel(self, id: str) -> Changed:
        """Cancel a job. A started job becomes cancelled only once it has stopped or cleaned up."""
        job = self._app.job(id)
        return Changed(job.cancel(), job.state)

    def retry(self, id: str, restart: bool = False) -> messages.Retried:
        """Run a failed, expired or cancelled job again, with its retry count reset.

        Nothing changes if a job that it depends on is still failed, expired or cancelled.
        A flow resumes after its completed steps, unless `restart` discards their stored results.
        """
        job = self._app.job(id)
        with self._app.store.db.session() as session:
            left_failed = effect_of(session, "retry", Selection(ids=(id,))).flow_ids
        return messages.Retried(job.retry(restart=restart), job.state, left_failed)

    def send(self, id: str, body: messages.Message) -> Changed:
        """Store a message for a job that has not ended. It is kept until the job receives it."""
        name = checks.name(body.name, "a message's name")
        value = checked_text(body.value, f"the message {name!r}", self._app.backend.max_payload)
        self._app.store.journals.send(id, name, message_from_json(value, secret=body.secret))
        return Changed(True, self._app.job(id).state)

    def reschedule(self, id: str, body: messages.NewTime) -> Changed:
        """Change when a waiting job is due, even if it is deferred or in a retry backoff."""
        if body.at is not None and body.delay is not None:
            raise InvalidInput("give at or delay, not both")
        job = self._app.job(id)
        return Changed(job.reschedule(body.at or body.delay or 0), job.state)

    def why(self, id: str) -> waits.Explanation:
        """Explain why a job is waiting, or where its time went."""
        return waits.why(self._app.store, id)

    def forecast(self, id: str) -> forecasts.Forecast:
        """Predict when a job will start and end, and a time by which it very likely starts."""
        return forecasts.forecast(self._app.store, id)

    def slots(self, wait: _TargetWait = USUAL_WAIT, queue: str = "") -> messages.SlotsNeeded:
        """Estimate the slots needed to start jobs within `wait` seconds, for one queue or all."""
        needed = forecasts.slots_needed_now(self._app.store, wait)
        queues = {name: needed.get(name, 0) for name in ([queue] if queue else sorted(needed))}
        return messages.SlotsNeeded(sum(queues.values()), queues)

    async def status(self) -> Status:
        """Read job counts, queues, workers and learned run times, cached for a few seconds."""
        return await self._cache.status()


def _selection(given: messages.JobFilter) -> Selection:
    return Selection(
        tenant=None if given.tenant is None else checks.tenant(given.tenant),
        task=given.task,
        queue=given.queue,
        states=(given.state,) if given.state else (),
    )


def _one(receipts: list[Receipt]) -> Receipt:
    if receipts[0].status == "stale":
        raise StaleToken(
            "this token holds no job: its attempt has ended, or its lease ran out and the job"
            " was taken back. Nothing was changed."
        )
    return receipts[0]
