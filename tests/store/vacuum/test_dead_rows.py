"""Beside an old transaction, no repeated statement reads more as dead rows pile up."""

import itertools
import re
import time
from collections import Counter
from contextlib import closing

from sooner.core.attempts import Outcome
from sooner.core.limits import LimitRule
from sooner.core.records import WorkerSpec
from sooner.dispatch.dispatcher import Dispatcher
from sooner.dispatch.services.maintenance import Maintenance
from sooner.insight.status import status
from sooner.scheduling.planner import Capacity
from sooner.scheduling.policies import Settings
from sooner.store.engines.postgres.engine import _Own
from tests.store.driver import Driver, job

ROUNDS = 60
_READ = """
    SELECT sum(pg_stat_get_xact_tuples_returned(oid) + pg_stat_get_xact_blocks_fetched(oid))
    FROM pg_class WHERE relnamespace = CAST(CAST(:schema AS TEXT) AS regnamespace)
"""
# These read the jobs that have finished, which are live rows.
_HISTORY = re.compile(
    r"WHERE .*(finished_at >=|'succeeded'|seq \{in :seqs BIGINT\} AND folded_into)"
)


class Workload:
    """A worker, and jobs with every feature that has an index or a row of its own."""

    def __init__(self, store):
        limits = {"limited": (LimitRule("wide", concurrency=99, rate=1e6, burst=1e6),)}
        self.store, self.numbers = store, itertools.count()
        self.worker = Dispatcher(store, WorkerSpec("w", slots=99, limits=limits), Settings())
        self.close = self.worker.close

    def run_some(self):
        n = next(self.numbers)
        jobs = [
            job(f"plain{n}", expires=3600.0),
            job(f"tenant{n}", tenant="acme"),
            job(f"limited{n}", task="limited", tenant="bolt"),
            job(f"delayed{n}", delay=1e-6),
            job(f"holder{n}", lock="account"),
            job(f"behind{n}", lock="account"),
            job(f"coalesced{n}", coalesce="key"),
            job(f"child{n}", after=[f"plain{n}"]),
        ]
        self.store.enqueue(jobs)
        left = len(jobs)
        while left:
            self.worker.refresh()
            claims = [c for batch in self.worker.claim(Capacity(99)) for c in batch.claims]
            now, left = time.time(), left - len(claims)
            self.worker.report([Outcome(*c.key, "succeeded", now - 1, now) for c in claims])
            self.worker.settle()
        self.worker._renew()
        self.worker._exchange_statistics()

    def repeat_everything(self):
        self.run_some()
        self.worker._count_workers()
        Maintenance(self.store, None).work()
        status(self.store)


def reads_of(store, action, monkeypatch):
    """For each statement of `action`, count the most index entries and buffers that it read."""
    most, queries = Counter(), _Own.queries
    counting = _READ, {"schema": store.db.schema}

    def counted(session, statements):
        results = []
        with session.transaction():  # the counts are exact only within one
            for statement in statements:
                [(before,)], rows, [(after,)] = queries(session, [counting, statement, counting])
                text = " ".join(statement[0].split())
                most[text] = max(most[text], int(after - before))
                results.append(rows)
        return results

    with monkeypatch.context() as patched:
        patched.setattr(_Own, "queries", counted)
        action()
    return most


def test_no_repeated_statement_reads_more_as_dead_rows_pile_up(store, report, move_on, monkeypatch):
    def grown(before, after):
        allowed = {text: 1.5 * count + ROUNDS / 2 for text, count in before.items()}
        over = {text for text in allowed.keys() & after if after[text] > allowed[text]}
        return {text: (before[text], after[text]) for text in over if not _HISTORY.search(text)}

    with closing(Workload(store)) as workload:

        def reads():
            for _ in range(2):
                move_on()
                workload.run_some()
            return reads_of(store, lambda: [move_on(), workload.repeat_everything()], monkeypatch)

        early = reads()
        for _ in range(ROUNDS):
            workload.run_some()
        without = reads_of(store, workload.repeat_everything, monkeypatch)
        assert len(grown(early, without)) > 15  # so the counts do show dead rows
        assert grown(early, reads()) == {}


def test_pruning_does_not_reread_the_jobs_that_it_has_deleted(store, report, move_on, monkeypatch):
    jobs = Driver(store)

    def reads_after(name, count):
        for number in range(count):
            jobs.end(jobs.start(f"{name}{number}"))
        move_on()
        jobs.prune(jobs=2)
        assert jobs.counts() == {"succeeded": 2}
        jobs.prune(jobs=2)
        return reads_of(store, lambda: jobs.prune(jobs=2), monkeypatch).total()

    early = reads_after("early", 5)
    assert reads_after("late", ROUNDS) < early + ROUNDS
