"""Flows in Django tasks, on a worker and in a project's own tests."""

from contextlib import closing

import pytest

from tests.integrations.django.sites import Site, postgres_database

# What a flow does must be the same on a worker and under InlineWorker, so both run these.
SCENARIOS = """
    from django.tasks import default_task_backend as backend
    from lab.flows import *
    from lab.tools import heard, last_from_worker
    from sooner.core.records import Selection

    def steps_run_once(run, name):
        for flow in (sell, asell):
            result = run(flow.enqueue(item := f"{name} {flow.name}"))
            assert result.status == "SUCCESSFUL", result.errors
            assert result.return_value == orders(item) == len(notes(item)) == 2
            assert len(notes(f"counted {item}")) == len(shipments(item)) == 1

    def atomic_block_holds_its_steps_or_is_refused(run, name):
        for flow in (sell_atomically, asell_atomically, send_atomically):
            result = run(flow.enqueue(item := f"{name} {flow.name}"))
            if JOINS:
                assert result.status == "SUCCESSFUL", result.errors[-1].traceback
                assert len(shipments(item)) == 1
                assert flow is send_atomically or (orders(item), len(notes(item))) == (1, 2)
            else:
                [error] = result.errors
                assert "its Django connection had uncommitted writes" in error.traceback
                assert orders(item) == 0 and not shipments(item)

    def children_inherit_the_priority(run, name):
        result = run(delegate.using(priority=7).enqueue())
        for (id_, shown), priority in zip(result.return_value, (7, -3), strict=True):
            child = run(backend.get_result(id_))
            assert shown == child.task.priority == child.return_value == priority

    def flow_that_has_reacted_fails_for_good(run, name):
        result = run(reacts.enqueue(item := f"{name} reacts"))
        assert result.status == "FAILED" and result.attempts == orders(item) == 1
        assert last_from_worker(result) == "finished FAILED KeyError"

    def shipments(item):
        jobs = backend.app.store.jobs.find(Selection(task=ship.module_path), limit=1000)
        return [job for job in jobs if f'"{item}"'.encode() in bytes(job.arguments)]

    ALL = [
        steps_run_once,
        atomic_block_holds_its_steps_or_is_refused,
        children_inherit_the_priority,
        flow_that_has_reacted_fails_for_good,
    ]
"""

TESTS = """
    from django.test import TestCase, TransactionTestCase
    from scenarios import *
    from sooner.integrations.django.testing import InlineWorker

    class Flows:
        def run_with(self, **options):
            Order.objects.create(item="the test's own")
            worker = self.enterContext(InlineWorker())

            def run(result):
                worker.run(fast_forward=True, **options)
                return backend.get_result(result.id)

            return run

        def test_scenarios(self):
            run = self.run_with()
            for scenario in ALL:
                scenario(run, type(self).__name__)

        def test_resuming_at_every_step(self):
            run, item = self.run_with(resume_every_step=True), f"resumed {type(self).__name__}"
            for flow in (sell, asell):
                result = run(flow.enqueue(each := f"{item} {flow.name}"))
                assert result.attempts > 2 and result.return_value == orders(each) == 2
            assert run(agather.enqueue(item)).status == "SUCCESSFUL"
            assert [orders(f"{item} {number}") for number in (1, 2, 3)] == [1, 1, 1]

    class InTransaction(Flows, TestCase): ...

    class Committing(Flows, TransactionTestCase): ...
"""


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def site(request, tmp_path_factory):
    joins = request.param == "postgres"
    database = postgres_database(request.getfixturevalue("postgres")) if joins else None
    folder, options = tmp_path_factory.mktemp("site"), {"MODULES": ["lab.flows"]}
    with closing(Site(folder, database=database, options=options)) as site:
        site.write("scenarios.py", f"{SCENARIOS}\n    JOINS = {joins}")
        site.worker("--slots", "4")
        yield site


def test_flows_run_in_sync_and_async_tasks(site):
    site.run("""
        from scenarios import *
        for scenario in ALL:
            scenario(finished, "live")

        job = backend.app.job((result := cleans_up.enqueue("cancelled")).id)
        wait_for(lambda: backend.app.job(job.id).state not in ("ready", "running"))
        job.cancel()
        assert finished(result).status == "FAILED" and orders("cancelled") == 1
        assert last_from_worker(result).startswith("finished FAILED"), heard(result)
    """)


def test_flows_do_under_inline_worker_what_they_do_in_production(site):
    site.write("lab/tests.py", TESTS)
    assert "Ran 4 tests" in site.manage("test", "lab").stderr


@pytest.mark.parametrize("site", ["postgres"], indirect=True)
def test_step_in_an_atomic_block_happens_exactly_once_under_kills(site):
    site.run("""
        import random
        from lab.flows import *

        moments = ("before the checkpoint", "before the commit", "after the commit")
        for moment, result in [(moment, mortal.enqueue(moment)) for moment in moments]:
            assert finished(result).status == "SUCCESSFUL"
            assert notes(f"died {moment}") and orders(moment) == 1

        result, paid = endless.enqueue(), Order.objects.filter(item__startswith="endless")
        for kill in (True, True, False):
            goal = paid.count() + random.randint(2, 10)
            wait_for(lambda: paid.count() >= goal)
            if kill:
                pids = notes("pids")
                os.kill(int(pids[-1]), signal.SIGKILL)
                wait_for(lambda: notes("pids") != pids)
        note("enough")
        assert finished(result).return_value == paid.count() == len({o.item for o in paid})
    """)
