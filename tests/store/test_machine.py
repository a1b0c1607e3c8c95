"""Random operations on a store and on a model of it. SOONER_EXAMPLES=2000 makes a long run."""

import os
from collections import Counter
from contextlib import contextmanager
from itertools import count

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from sooner.core.attempts import MAX_LOST, SUSPECT_LOSSES, Split
from sooner.core.batches import job_outcomes
from sooner.core.limits import LimitRule
from sooner.core.records import FINAL_STATES, BatchRule, Selection
from sooner.store import Store
from sooner.store.jobs.claims import ClaimRequest
from tests.store.driver import HOUR, Driver, argument, ids, these
from tests.store.driver import job as new_job
from tests.store.model import Job, Model

# Time passes in whole hours and deadlines fall between, so that real seconds decide nothing.
SHORT, LONG = 0.5 * HOUR, 1.5 * HOUR
CONCURRENCY = 2
MAX_SIZE = 3

picks = st.lists(st.integers(0, 7), min_size=1, max_size=3)
new_jobs = st.fixed_dictionaries(
    {
        "task": st.sampled_from(["work", "work", "work", "limited", "batched", "batched"]),
        "queue": st.sampled_from(["a", "a", "a", "b"]),
        "priority": st.sampled_from([0, 0, 5]),
        "coalesce": st.sampled_from([None, None, "k", "k", "l"]),
        "delay": st.sampled_from([None, None, None, SHORT, LONG]),
        "expires": st.sampled_from([None, None, 0.25 * HOUR, 1.25 * HOUR]),
        "after": st.just([]) | picks,
        "strict": st.booleans(),
        "tenant": st.sampled_from(["", "", "acme"]),
        "lock": st.sampled_from([None, None, None, "m"]),
    }
)
endings = st.sampled_from(
    [
        *[("succeeded", None)] * 3,
        *[("failed", retry_in) for retry_in in (None, None, 0, SHORT)],
        *[("cancelled", None), ("deferred", LONG), ("interrupted", 0), ("unstarted", 0)],
    ]
)
call_endings = st.sampled_from([("failed", 0), ("failed", SHORT), ("failed", None)]) | endings


def newest(items, picks):
    """Picks count back from the end, where most is still going on."""
    items = list(items)
    return [items[-1 - pick % len(items)] for pick in picks] if items else []


class Machine(RuleBasedStateMachine):
    def __init__(self, db, news):
        super().__init__()
        with db.transaction() as session:
            for table in ("job", "attempt", "dependency", "hold", "worker_session", "arrival"):
                session.query(f"DELETE FROM sooner.{table}")
        self.store, self.notification = Store(db), news
        self.jobs, self.model = Driver(self.store), Model(self.blamed)
        self.names = (f"j{n}" for n in count())
        self.held = {}  # by job id: its claim, and when its lease runs out
        self.stale = []
        self.calls = []  # of the batched task
        self.splits = {}  # by job id
        self.losses = Counter()
        self.awaited = set()
        self.before = {}

    def blamed(self, job):
        cause = "SELECT cancelled_by FROM sooner.job WHERE id = :id"
        sql = f"SELECT id FROM sooner.job WHERE seq = ({cause})"
        return next((self.model.jobs.get(id) for (id,) in self.jobs.query(sql, id=job.id)), None)

    def pick(self, picks):
        return list(dict.fromkeys(newest(self.model.jobs.values(), picks)))

    def stop(self, id, ending, retry_in):
        self.stale.append(self.held.pop(id)[0])
        self.model.stop(self.model.jobs[id], ending, retry_in)
        self.losses[id] += ending == "lost"

    @rule(batch=st.lists(new_jobs, min_size=1, max_size=4))
    def enqueue(self, batch):
        new = []
        for given in batch:
            id, parents = next(self.names), newest(self.model.jobs.values(), given["after"])
            new.append(new_job(id, **given | {"after": [parent.id for parent in parents]}))
            due = self.model.now + (given["delay"] or 0)
            fields = [given[name] for name in ("task", "queue", "priority", "coalesce")]
            expires = given["expires"] and due + given["expires"]
            self.model.add(
                Job(
                    id,
                    *fields,
                    parents,
                    given["strict"],
                    due,
                    expires,
                    given["lock"],
                    given["tenant"],
                ),
                listed=[each.id for each in new],
            )
        self.store.enqueue(new)
        self.awaited |= self.store.jobs.announce_ends([each.id for each in new])

    @rule(count=st.integers(2, 5), endings=st.lists(call_endings, max_size=3))
    def run_batches(self, count, endings):
        """Jobs drawn one by one seldom share a line, so this adds some that do, and calls them."""
        plain = dict.fromkeys(["coalesce", "delay", "expires", "lock"]) | {
            "after": [],
            "tenant": "",
        }
        alike = plain | {"task": "batched", "queue": "a", "priority": 0, "strict": True}
        self.enqueue([alike] * count)
        for ending in endings:
            self.the_store_agrees_with_the_model_and_told_of_every_change()
            if self.ready():
                self.claim(0, 2, LONG)
                self.the_store_agrees_with_the_model_and_told_of_every_change()
            if self.calls:
                self.end_call(ending)

    def ready(self):
        return [job for job in self.model.jobs.values() if self.model.state(job) == "ready"]

    @precondition(ready)
    @rule(pick=st.integers(0, 7), most=st.integers(1, 3), lease=st.sampled_from([SHORT, LONG]))
    def claim(self, pick, most, lease):
        [sample] = newest(self.ready(), [pick])
        kind = {name: getattr(sample, name) for name in ("task", "queue", "priority", "tenant")}
        line = [
            job.id
            for job in self.ready()
            if self.model.claimable(job) and kind.items() <= vars(job).items()
        ]
        line.sort(key=lambda id: self.before[id].ready_at)
        lines = self.jobs.lines(most, **kind)
        order = ClaimRequest(self.jobs.worker, lines, lease=lease)
        if sample.task == "limited":
            order.lines, order.limited = [], lines
            order.limits = {"limited": [LimitRule("each", CONCURRENCY, per_tenant=True)]}
            own = [job for job in self.model.having("running") if job.tenant == sample.tenant]
            running = sum(job.task == "limited" for job in own)
            most = min(most, CONCURRENCY - running)

        if sample.task == "batched":
            claims = self.claim_call(order, line, waits=most == 1)
        else:
            claims = self.store.claims.claim(order).claims
            assert [claim.id for claim in claims] == line[:most]
        for claim in claims:
            job = self.model.jobs[claim.id]
            job.phase, job.attempt = "running", job.attempt + 1
            only_waits = sample.task == "batched" and not claim.payload  # for a probe
            assert only_waits or argument(claim) == self.model.argument(job)
            self.held[claim.id] = claim, self.model.now + lease

    def claim_call(self, order, line, waits):
        """Claim one call, and return the claims of its jobs."""

        def split(id):
            return id if self.losses[id] >= SUSPECT_LOSSES else self.splits.get(id, Split())

        order.batches = {"batched": BatchRule(MAX_SIZE, max_wait=1000 * HOUR * waits)}
        for each in order.lines:
            each.count = 1
        expected = [id for id in line[:MAX_SIZE] if split(id) == split(line[0])]
        claimed = self.store.claims.claim(order)
        if not expected or (waits and len(expected) < MAX_SIZE and split(line[0]) == Split()):
            assert (claimed.claims, bool(claimed.filling)) == ([], bool(expected))
            return []
        [call] = claimed.claims
        claims = [claim for _, claim in call.batch.claimed]
        assert sorted(ids(claims)) == sorted(expected)
        called = [claim for _, claim in call.batch.called]
        assert len(called) == 1 if call.batch.split.probe else ids(called) == expected
        assert all(claim.payload for claim in called)
        self.calls.append(call)
        return claims

    @precondition(lambda self: self.calls)
    @rule(ending=call_endings)
    def end_call(self, ending):
        """Some of its jobs may have been settled or rescued already."""
        call, expected = self.calls.pop(), set()
        outcomes = job_outcomes(call.batch, self.jobs.outcome(call, *ending))
        claims = {claim.seq: claim for _, claim in call.batch.claimed}
        assert sorted(outcome.seq for outcome in outcomes) == sorted(claims)
        for outcome in outcomes:
            claim = claims[outcome.seq]
            if claim.id in self.held and self.held[claim.id][0].key == claim.key:
                expected.add(claim.key)
                self.splits[claim.id] = outcome.split or self.splits.get(claim.id, Split())
                self.stop(claim.id, outcome.ending, outcome.retry_in)
        assert self.store.claims.settle(outcomes)[0].keys() == expected

    @precondition(lambda self: self.held)
    @rule(picks=picks, endings=st.tuples(endings, endings, endings), stale=picks)
    def settle(self, picks, endings, stale):
        outcomes = [self.jobs.outcome(claim) for claim in newest(self.stale, stale)]
        expected = {}
        for id, ending in zip(dict.fromkeys(newest(self.held, picks)), endings, strict=False):
            claim, _ = self.held[id]
            outcomes.append(self.jobs.outcome(claim, *ending))
            cancelled = ("unstarted" if ending[0] == "unstarted" else "cancelled", None)
            cancelling = self.model.jobs[id].cancelling
            expected[claim.seq, claim.token] = cancelled if cancelling else ending
            self.stop(id, *ending)
        stored = self.store.claims.settle(outcomes)[0]
        assert {key: (each.ending, each.retry_in) for key, each in stored.items()} == expected

    @precondition(lambda self: self.model.jobs)
    @rule(rescue=st.booleans(), expire=st.booleans())
    def pass_an_hour(self, rescue, expire):
        self.jobs.wait(HOUR)
        self.model.now += HOUR
        self.store.maintenance.promote()
        self.model.promote()
        if rescue:
            lost = [claim for claim, until in self.held.values() if until < self.model.now]
            assert self.jobs.rescue() == len(lost)
            for claim in lost:
                self.stop(claim.id, "lost", 0 if claim.losses + 1 < MAX_LOST else None)
                # If that was its end, the end is dated to when it was last known to run.
                self.model.jobs[claim.id].ended_at = self.model.now - HOUR
            self.model.follow_up()
        if expire:
            overdue = [job for job in self.model.having("waiting") if self.model.overdue(job)]
            assert self.store.maintenance.expire() == len(overdue)
            for job in overdue:
                self.model.end(job, "expired")

    @precondition(lambda self: self.model.jobs)
    @rule(picks=picks)
    def cancel(self, picks):
        chosen = self.pick(picks)
        unfinished = [job for job in self.model.jobs.values() if job in chosen and not job.over]
        assert self.jobs.cancel(*(job.id for job in chosen)) == len(unfinished)
        for job in reversed(unfinished):  # a duplicate that ends with its primary stays folded
            self.model.cancel(job)

    def finished(self):
        return [job for job in self.model.jobs.values() if job.over]

    @precondition(finished)
    @rule(picks=picks)
    def retry(self, picks):
        chosen = {*newest(self.finished(), picks), *self.pick(picks[:1])}
        retryable = [job for job in chosen if job.over and job.phase != "succeeded"]
        for job in retryable:
            self.model.retry(job)
            self.splits[job.id], self.losses[job.id] = Split(), 0
        self.model.follow_up()
        revived = [job for job in retryable if not job.over]
        assert self.jobs.retry(*(job.id for job in chosen)) == len(revived)

    @precondition(finished)
    @rule(picks=picks, prune=st.booleans())
    def delete_or_prune(self, picks, prune):
        if prune:
            self.model.prune()
            self.jobs.prune(seconds=SHORT)
        else:
            chosen = self.pick(picks)
            deleted = self.store.control.delete(these(*(job.id for job in chosen)))
            assert deleted == self.model.delete(chosen)

    @precondition(ready)
    @rule(what=st.sampled_from([("queue", "b"), ("task", "limited"), ("tenant", "acme")]))
    def pause_or_resume(self, what):
        control = self.store.control
        assert (control.resume if what in self.model.paused else control.pause)(*what)
        self.model.paused ^= {what}

    @invariant()
    def the_store_agrees_with_the_model_and_told_of_every_change(self):
        model = self.model
        model.follow_up()
        records = {record.id: record for record in self.store.jobs.find(Selection(), limit=999)}
        assert {
            id: (r.state, r.attempt, r.priority, r.folded_into) for id, r in records.items()
        } == {
            id: (
                model.state(job),
                job.attempt,
                job.priority,
                job.primary.id if job.primary and job.primary.phase != "gone" else None,
            )
            for id, job in model.jobs.items()
        }

        blockers = dict(self.jobs.query("SELECT id, blocked_by FROM sooner.job"))
        for id, job in model.jobs.items():
            if model.state(job) in ("blocked", "scheduled"):
                assert blockers[id] == model.blocker(job)
            elif id in self.before and self.before[id].state == "blocked":
                assert blockers[id], "a job that is released remembers what it waited for"

        for id, record in records.items():
            assert (record.finished_at is not None) == (record.state in FINAL_STATES)
            if id in self.before and self.before[id].state == record.state:
                continue
            if record.state == "ready":
                assert any(
                    at <= record.ready_at for n in self.notification for at in n.ready.values()
                )
            elif record.state == "scheduled":
                assert any(news.due and news.due <= record.ready_at for news in self.notification)
            elif record.state in FINAL_STATES and id in self.awaited:
                assert any(id in news.ended for news in self.notification)
        # A worker finds a tenant's job only through an arrival.
        arrived = set(self.jobs.query("DELETE FROM sooner.arrival RETURNING task, queue, priority"))
        for id, record in records.items():
            was = self.before.get(id)
            moved = was is None or (was.state, was.priority) != (record.state, record.priority)
            if moved and record.state == "ready" and model.jobs[id].tenant:
                assert (record.task, record.queue, record.priority) in arrived
        self.before = records
        self.notification.clear()


def test_the_store_does_as_its_model_does(store, monkeypatch):
    news, session = [], store.db.session

    @contextmanager
    def overheard():
        with session() as opened:
            yield opened
            news.append(opened.notification)

    monkeypatch.setattr(store.db, "session", overheard)
    run_state_machine_as_test(
        lambda: Machine(store.db, news),
        settings=settings(
            max_examples=int(os.environ.get("SOONER_EXAMPLES", 15)),
            stateful_step_count=50,
            phases=[Phase.generate],  # shrinking a failure takes many minutes
            suppress_health_check=list(HealthCheck),
        ),
    )
