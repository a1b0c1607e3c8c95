"""Driving a store by hand, as producers and workers do, with jobs known by their ids."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

from sooner.core.attempts import Failure, Outcome
from sooner.core.kinds import Kind
from sooner.core.limits import LimitRule
from sooner.core.records import Line, NewJob, Retention, Selection, WorkerSpec
from sooner.store.jobs.claims import ClaimRequest

HOUR = 3600.0
BOOM = Failure("ValueError", "boom")

_TIMES = {
    "job": "enqueued_at due_at ready_at started_at finished_at expires_at lease_until",
    "worker_session": "started_at seen_at lease_until",
    "estimate": "saved_at",
    "hold": "since until",
    "mark": "at",
    "bucket": "paid_at full_at held_until",
}


def job(
    id, *, task="work", queue="default", priority=0, label="", tenant="", payload=None, **options
):
    """A new job, whose one argument is its own id unless it is given another."""
    options["after"] = tuple(options.get("after", ()))
    kind = Kind(queue, priority, task, label, tenant=tenant)
    return NewJob(id, kind, json.dumps([payload or id]), **options)


def argument(claim):
    return json.loads(claim.payload)[0]


def ids(claims):
    return [claim.id for claim in claims]


def these(*ids):
    return Selection(ids=ids)


def at_once(*calls):
    """Call each in a thread of its own, and return the results."""
    start = threading.Barrier(len(calls))

    def run(call):
        start.wait()
        return call()

    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(run, calls))


class Driver:
    def __init__(self, store):
        self.store = store
        self.worker = self.register()

    def register(self, lease=HOUR):
        return self.store.workers.register(WorkerSpec("driver"), lease)

    def query(self, sql, **parameters):
        with self.store.db.session() as session:
            return session.query(sql, **parameters)

    def now(self):
        with self.store.db.session() as session:
            return session.now()

    def wait(self, seconds):
        """Let time pass, by moving all that the store remembers into the past."""
        for table, columns in _TIMES.items():
            shifts = ", ".join(f"{column} = {column} - :seconds" for column in columns.split())
            self.query(f"UPDATE sooner.{table} SET {shifts}", seconds=float(seconds))

    def add(self, id, **options):
        self.store.enqueue([job(id, **options)])

    def lines(self, count, **fields):
        return [
            Line(kind, count)
            for kind in self.store.claims.heads()
            if all(getattr(kind, name) == value for name, value in fields.items())
        ]

    def claim(self, count=100, *, worker=None, lease=None, **fields):
        """Claim up to `count` jobs of each kind that has these fields."""
        order = ClaimRequest(worker or self.worker, self.lines(count, **fields), lease=lease)
        return self.store.claims.claim(order).claims

    def claim_within(self, count=100, *, task="work", **limit):
        limits, lines = {task: [LimitRule("shared", **limit)]}, self.lines(count, task=task)
        return self.store.claims.claim(ClaimRequest(self.worker, limited=lines, limits=limits))

    def start(self, id, **options):
        """Add a job and claim it. No other may be ready."""
        self.add(id, **options)
        [claim] = self.claim()
        assert claim.id == id
        return claim

    def outcome(self, claim, ending="succeeded", retry_in=None, *, now=None):
        now = now or self.now()
        result = claim.payload if ending == "succeeded" else None
        error = BOOM.to_json() if ending in ("failed", "timeout", "crashed") else None
        return Outcome(claim.seq, claim.token, ending, now, now, result, error, retry_in)

    def end(self, claims, ending="succeeded", retry_in=None):
        """Settle one claim or a list of them, and count those that the store accepted."""
        claims, now = claims if isinstance(claims, list) else [claims], self.now()
        outcomes = [self.outcome(claim, ending, retry_in, now=now) for claim in claims]
        return len(self.store.claims.settle(outcomes)[0])

    def drain(self, count=100):
        """Run whatever is or becomes ready, and return the claims."""
        ran = []
        while claims := self.claim(count):
            assert self.end(claims) == len(claims)
            ran += claims
        return ran

    def rescue(self):
        leases, now = self.store.leases.in_use()[0], self.now()
        dead = [lease.worker for lease in leases if max(lease.renewals) + lease.seconds < now]
        return self.store.leases.rescue(dead, now)

    def prune(self, **retention):
        for _ in self.store.maintenance.prune(Retention(**retention)):
            pass

    def cancel(self, *ids):
        return self.store.control.cancel(these(*ids))

    def retry(self, *ids):
        return self.store.control.retry(these(*ids))

    def __getitem__(self, id):
        return self.store.jobs.get(id)

    def result(self, id):
        return json.loads(bytes(self[id].result))

    def states(self):
        return dict(self.query("SELECT id, state FROM sooner.job"))

    def counts(self):
        return {state: count for state, count in self.store.jobs.counts().items() if count}
