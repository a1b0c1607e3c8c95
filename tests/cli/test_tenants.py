"""Tenants and limits from the command line."""

import pytest
from click.testing import CliRunner

from sooner.cli import main
from sooner.core.kinds import Kind
from sooner.core.limits import LimitRule
from sooner.core.records import WorkerSpec
from tests.store.driver import Driver

LIMITS = {"work": (LimitRule("crm", rate=5, per_tenant=True),)}


@pytest.fixture
def sooner(store, url):
    def run(*words, code=0):
        done = CliRunner().invoke(main, words, env={"SOONER_URL": url})
        assert done.exit_code == code, done.output
        return done.output

    return run


def test_jobs_are_chosen_by_tenant(store, sooner):
    driver = Driver(store)
    for id_, tenant in {"one": "acme", "two": "other", "three": ""}.items():
        driver.add(id_, tenant=tenant, lock=id_)
    listed = sooner("jobs", "--tenant", "acme")
    assert "acme" in listed and "two" not in listed and "three" not in listed
    assert "tenant      acme\nlock        one\n" in sooner("jobs", "show", "one")
    assert "--tenant must be" in sooner("jobs", "cancel", "--tenant", "", code=1)
    assert "Cancelled 1 " in sooner("jobs", "cancel", "--tenant", "acme")
    assert "Retried 1 " in sooner("jobs", "retry", "--tenant", "acme", "--state", "cancelled")
    sooner("jobs", "cancel", "--all")
    assert "Deleted 1 " in sooner("jobs", "delete", "--tenant", "acme")
    assert set(driver.states()) == {"two", "three"}


def test_a_tenant_is_given_its_own_limit(store, sooner):
    store.workers.register(WorkerSpec("box", limits=LIMITS), 60)
    acme = "limit", "crm", "--tenant", "acme"
    sooner(*acme, "--rate", "120/m", "--concurrency", "3")
    assert sooner(*acme) == "Limit crm for tenant acme: rate 2/s, concurrency 3.\n"
    assert "rate 50/s, burst 9, concurrency 3" in sooner(*acme, "--rate", "50", "--burst", "9")
    assert "rate must be" in sooner(*acme, "--rate", "fast", code=1)
    assert "either --reset or" in sooner(*acme, "--reset", "--rate", "1", code=2)
    assert sooner(*acme, "--reset") == "Limit crm for tenant acme: rate 5/s.\n"


def test_a_tenant_is_paused_weighted_and_held(store, sooner):
    sooner("jobs", "pause", "--tenant", "acme")
    assert store.control.paused() == {("tenant", "acme")}
    assert "Resumed tenant acme" in sooner("jobs", "resume", "--tenant", "acme")

    sooner("weight", "acme", "2.5")
    assert "a weight must be" in sooner("weight", "acme", "nan", code=1)
    assert sooner("weight", "acme") == "Tenant acme has weight 2.5.\n"

    assert "once a worker with it has started" in sooner("hold", "crm", "60", code=1)
    store.workers.register(WorkerSpec("box", limits=LIMITS), 60)
    sooner("hold", "crm", "60", "--tenant", "acme")
    kinds = [Kind("default", 0, "work", tenant=tenant) for tenant in ("acme", "other")]
    found = store.limits.allowances(LIMITS, kinds)
    assert [key for key, each in found.items() if each.opens_at(1) > each.now] == [("crm", "acme")]
