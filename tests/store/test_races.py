"""Transitions that meet, in threads. SOONER_ROUNDS=50 makes each test that many times longer."""

import os
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from unittest.mock import Mock

import psycopg
import pytest

from sooner.core.kinds import Kind
from sooner.core.records import FINAL_STATES, Line
from sooner.errors import Deadlock, JobNotFound
from sooner.store.engines.postgres.connection import _SETTINGS
from sooner.store.jobs import folding
from sooner.store.jobs.claims import ClaimRequest, _claim
from tests.servers import wait_for
from tests.store.driver import HOUR, at_once, ids, job, these

ROUNDS = int(os.environ.get("SOONER_ROUNDS", 1))

_WAITING = "SELECT count(*) FROM pg_locks WHERE NOT granted"
_KEEPS_ONE_WAITING = """
    SELECT 1 FROM pg_locks WHERE NOT granted AND pg_backend_pid() = ANY(pg_blocking_pids(pid))
"""


def test_a_child_added_as_its_parents_end_is_released_exactly_once(jobs, store):
    for n in range(40 * ROUNDS):
        store.enqueue([job(f"a{n}"), job(f"b{n}")])
        parents = jobs.claim()
        at_once(
            partial(jobs.add, f"child{n}", after=ids(parents)),
            *(partial(jobs.end, parent) for parent in parents),
        )
        assert ids(jobs.drain()) == [f"child{n}"]


def test_a_twin_added_as_its_survivor_is_claimed_is_never_answered_with_older_arguments(
    jobs, store
):
    # An order that looks in many empty lines first gives the twin time to cut in.
    detour = [Line(Kind("", 0, ""), 1)] * 3000
    for n in range(25 * ROUNDS):
        jobs.add(f"old{n}", coalesce="key")
        order = ClaimRequest(jobs.worker, detour + jobs.lines(1))
        claimed, _ = at_once(
            partial(store.claims.claim, order), partial(jobs.add, f"new{n}", coalesce="key")
        )
        jobs.end(claimed.claims)
        jobs.drain()
        assert jobs.result(f"new{n}") == [f"new{n}"]


def test_cancel_is_true_exactly_when_the_job_ends_cancelled(jobs):
    for n in range(40 * ROUNDS):
        jobs.add(id := f"j{n}")
        claims = jobs.claim() if n % 2 else []
        cancelled, _ = at_once(
            partial(jobs.cancel, id), lambda claims=claims: jobs.end(claims or jobs.claim())
        )
        assert jobs[id].state == ("cancelled" if cancelled else "succeeded")


@pytest.mark.parametrize("url", ["postgres"], indirect=True)
def test_a_cancel_that_meets_a_claim_and_then_its_outcomes_is_no_deadlock(jobs, store):
    def waiting():
        return jobs.query(_WAITING)[0][0]

    older = jobs.start("older")
    store.enqueue([job("newer"), job("last")])
    with ThreadPoolExecutor() as pool, store.db.session() as other:
        with other.transaction():
            other.query("SELECT 1 FROM sooner.job WHERE id = 'last' {for update}")
            with store.db.session() as claimer, claimer.transaction():
                claims = _claim(claimer, ClaimRequest(jobs.worker), jobs.lines(1), limited=False)
                cancelled = pool.submit(jobs.cancel, "older", "newer", "last")
                wait_for(waiting)
            wait_for(lambda: other.query(_KEEPS_ONE_WAITING))
            ended = pool.submit(jobs.end, [older, *claims])
            wait_for(lambda: waiting() == 2)
        assert (cancelled.result(), ended.result()) == (3, 2)
    assert jobs.counts() == {"cancelled": 3}


@pytest.mark.parametrize("url", ["postgres"], indirect=True)
def test_a_cancel_that_meets_a_renewal_is_no_deadlock(jobs, store, monkeypatch):
    claims = [jobs.start("keyed", coalesce="key"), jobs.start("plain")]
    jobs.add("twin", coalesce="key")
    hand_over, renewals = folding.hand_over, []

    def renew_meanwhile(session, seqs):
        """The cancel has locked `plain`, and has yet to lock `keyed`, which is the older."""
        renewals.append(pool.submit(store.claims.extend, [(c.seq, c.token) for c in claims], 60))
        wait_for(lambda: session.query(_KEEPS_ONE_WAITING))
        hand_over(session, seqs)

    monkeypatch.setattr(folding, "hand_over", renew_meanwhile)
    with ThreadPoolExecutor() as pool:
        assert jobs.cancel("plain", "twin") == 2
    assert sorted(renewals[0].result().values()) == [False, True]


@pytest.mark.parametrize("url", ["postgres"], indirect=True)
def test_lists_that_give_the_same_ids_in_opposite_orders_are_both_taken(jobs, store):
    batch = [job(id, named=True) for id in ("first", "middle", "last")]
    with ThreadPoolExecutor() as pool, psycopg.connect(**store.db.address.parameters) as caller:
        store.enqueue(batch[1:2], connection=caller)
        calls = [pool.submit(store.enqueue, each) for each in (batch, batch[::-1])]
        wait_for(lambda: jobs.query(_WAITING) == [(2,)])  # each holds the id that the other ends on
        caller.rollback()
        assert sorted(len(call.result()) for call in calls) == [0, 3]  # ids that were taken
    assert jobs.counts() == {"ready": 3}


@pytest.mark.parametrize("url", ["postgres"], indirect=True)
def test_repeats_of_deadlocked_enqueues_take_turns_and_hold_up_nothing_else(jobs, store):
    def enqueue(id):
        store.enqueue([job(id, named=True)], only_if=Mock(side_effect=[Deadlock, True]))

    with ThreadPoolExecutor() as pool, psycopg.connect(**store.db.address.parameters) as caller:
        store.enqueue([job("held", named=True)], connection=caller)
        first = pool.submit(enqueue, "held")
        wait_for(lambda: jobs.query(_WAITING) == [(1,)])  # it has the turn, and awaits the caller
        second = pool.submit(enqueue, "next")
        wait_for(lambda: jobs.query(_WAITING) == [(2,)])
        jobs.add("unrelated", named=True)
        assert jobs.cancel("unrelated") == 1 and not (first.done() or second.done())
    first.result(), second.result()
    assert jobs.counts() == {"ready": 2, "cancelled": 1}


def test_a_call_that_always_deadlocks_is_not_repeated_for_ever(store, monkeypatch):
    monkeypatch.setattr("sooner.store.engines.database.DEADLOCK_SECONDS", 0.01)
    with pytest.raises(Deadlock):
        store.enqueue([job("a")], only_if=Mock(side_effect=Deadlock))


@pytest.mark.parametrize("url", ["postgres"], indirect=True)
def test_a_renewal_does_not_wait_for_the_stores_lock(jobs, store):
    claim = jobs.start("keyed", coalesce="key")
    with ThreadPoolExecutor() as pool, store.db.transaction():
        assert pool.submit(store.claims.extend, [(claim.seq, claim.token)], 60).result(4)


@pytest.mark.parametrize("url", ["postgres"], indirect=True)
@pytest.mark.parametrize("change", ["add a child", "hand back"])
def test_running_jobs_are_locked_oldest_first_whatever_the_plan(jobs, store, monkeypatch, change):
    # Behind a pooler no plan is pinned, and a scan may meet rows in the order of their claims.
    monkeypatch.setitem(_SETTINGS, "enable_indexscan", "'off'")
    store.db.close()
    store.enqueue([job("older"), job("newer", task="other")])
    claims = jobs.claim(task="other") + jobs.claim()
    lock = "SELECT 1 FROM sooner.job WHERE id = :id {skip locked}"
    with ThreadPoolExecutor() as pool, store.db.session() as other, other.transaction():
        other.query(lock, id="older")
        if change == "add a child":
            pool.submit(jobs.add, "child", after=ids(claims))
        else:
            pool.submit(jobs.end, claims, "unstarted", 0)
        wait_for(lambda: other.query(_KEEPS_ONE_WAITING))
        assert other.query(lock, id="newer")


def test_a_late_outcome_and_a_rescue_do_not_both_win(jobs, store):
    store.workers.renew(jobs.worker, -HOUR)
    for n in range(40 * ROUNDS):
        claim = jobs.start(f"j{n}")
        assert sum(at_once(jobs.rescue, partial(jobs.end, claim))) == 1
        jobs.drain()


class Crowd:
    """Producers, workers and operators who all go for the newest few jobs."""

    def __init__(self, jobs):
        self.jobs, self.store = jobs, jobs.store
        self.known = []
        self.done = threading.Event()

    def some(self, rng, most=8):
        recent = self.known[-30:]
        return rng.sample(recent, min(len(recent), rng.randint(1, most)))

    def produce(self, rng, name, batches):
        for n in range(batches):
            new = [
                job(
                    f"{name}{n}.{at}",
                    task=rng.choice(["work", "work", "limited"]),
                    priority=rng.choice([0, 1]),
                    tenant=rng.choice(["", "", "acme"]),
                    coalesce=rng.choice([None, None, None, "k", "l"]),
                    lock=rng.choice([None, None, None, None, "m"]),
                    after=self.some(rng, 3) if rng.random() < 0.2 else (),
                    strict=rng.random() < 0.5,
                    delay=rng.choice([None, None, 0.002]),
                    expires=rng.choice([None, None, 0.01]),
                )
                for at in range(rng.randint(1, 8))
            ]
            with suppress(JobNotFound):  # a parent was deleted
                self.store.enqueue(new)
                self.known += [each.id for each in new]

    def work(self, rng):
        jobs = self.jobs
        claims = jobs.claim(6, task="work", lease=rng.choice([HOUR, HOUR, 0.001]))
        claims += jobs.claim_within(concurrency=2, task="limited").claims
        self.store.claims.extend([(claim.seq, claim.token) for claim in claims[::2]], HOUR)
        endings = [*[("succeeded",)] * 6, ("failed",), ("failed", 0.001), ("unstarted", 0)]
        outcomes = [jobs.outcome(claim, *rng.choice(endings)) for claim in claims]
        self.store.claims.settle(outcomes)

    def operate(self, rng):
        control, upkeep = self.store.control, self.store.maintenance
        change = rng.choice([control.cancel, control.retry, control.retry, control.delete])
        change(these(*self.some(rng)))
        self.store.jobs.announce_ends(self.some(rng))
        upkeep.promote()
        rng.choice([upkeep.expire, self.jobs.rescue, partial(self.jobs.prune, jobs=200)])()

    def watch(self, rng):
        running = self.jobs.query("""
            SELECT task, fold_key FROM sooner.job
            WHERE state = 'running'
        """)
        assert sum(task == "limited" for task, _ in running) <= 2
        assert max(Counter(key for _, key in running if key).values(), default=0) <= 1
        self.done.wait(0.002)

    def keep(self, doing, rng):
        while not self.done.is_set():
            doing(rng)

    def run(self, batches):
        def producers():
            try:
                at_once(*(partial(self.produce, random.Random(n), n, batches) for n in "ab"))
            finally:
                self.done.set()

        roles = [self.work, self.work, self.work, self.operate, self.operate, self.watch]
        at_once(producers, *(partial(self.keep, r, random.Random(n)) for n, r in enumerate(roles)))


def test_a_crowd_meets_no_deadlock_breaks_no_limit_and_strands_no_job(jobs, store):
    crowd = Crowd(jobs)
    crowd.run(batches=40 * ROUNDS)
    jobs.wait(2 * HOUR)
    store.workers.renew(jobs.worker, HOUR)
    while store.maintenance.promote().ready or store.maintenance.expire() or jobs.drain():
        pass
    assert jobs.counts().keys() <= {*FINAL_STATES}
    assert not jobs.query("""
        SELECT child FROM sooner.dependency
        JOIN sooner.job AS c ON c.seq = child JOIN sooner.job AS p ON p.seq = parent
        WHERE strict AND c.state = 'succeeded' AND p.state <> 'succeeded'
    """)
