"""`size="auto"`, with real workers."""

import json
import random
from contextlib import closing

import msgspec

from sooner import App
from sooner.insight.status import status
from sooner.scheduling.auto.recipe import Recipe, is_learned
from sooner.store import open_store
from sooner.web.api.messages import Submission
from sooner.web.api.submitting import pack
from tests.servers import wait_for
from tests.worker.patches import TIMED_BY_RESULT

TASKS = (
    TIMED_BY_RESULT
    + """
    @app.task(size={size})
    def render(mode: str, number: int = 0):
        note("order", number)
        time.sleep(seconds := 0.03 if mode == "hunter2-slow" else 0.0025)
        return seconds
"""
)
SLOW, QUICK = "hunter2-slow", "hunter2-quick"


def burst(render, jobs, first=0):
    modes = random.Random(first).choices([SLOW, QUICK], k=jobs)
    handles = render.enqueue_many([(mode, first + n) for n, mode in enumerate(modes)])
    return modes, handles


def taught(project):
    shop = project.tasks(TASKS.format(size='"auto"'))
    burst(shop.render, 80, first=1000)
    log = project.drain("--slots", 4)
    assert [str(term) for term in shop.app.store.recipes.load()["shop.render"].terms] == ["mode"]
    (project.folder / "order.notes").unlink()
    return log


def labels(store):
    with store.db.session() as session:
        return session.column("SELECT label FROM sooner.job WHERE state = 'ready' ORDER BY seq")


def test_what_was_learned_survives_restarts_and_orders_the_next_burst(project):
    taught(project)
    shop = project.tasks(TASKS.format(size='"auto"'))  # a producer that has read nothing yet
    shop.render.enqueue_many([(SLOW, n) for n in range(10)] + [(QUICK, n) for n in range(10, 20)])
    slow, quick = dict.fromkeys(labels(shop.app.store))
    assert is_learned(slow)
    assert is_learned(quick)
    project.drain("--slots", 1)
    order = [int(number) for number in project.notes("order")]
    assert order[0] == 10
    assert [number for number in order if number < 10] == list(range(10))
    assert "shop.render: Run time follows mode, which explains " in project.sooner("status").stdout


def test_no_value_is_logged_shown_or_kept_after_its_job(local):
    seen = taught(local) + local.sooner("status", "--json").stdout
    local.sooner("jobs", "delete", "--state", "succeeded")
    with local.module.app.store.db.session() as session:
        assert not session.query("SELECT * FROM sooner.job")
        for table in "recipe", "estimate", "counter", "attempt":
            seen += str(session.query(f"SELECT * FROM sooner.{table}"))
    assert "auto-1-" in seen
    assert "hunter2" not in seen


def test_a_first_burst_gets_hints_as_it_waits_from_the_runs_of_many_workers(project):
    shop = project.tasks(TASKS.format(size='"auto"'))
    _, taught_by = burst(shop.render, 45, first=2000)
    modes, _ = burst(shop.render.using(queue="later", tenant="acme"), 1200)
    assert set(labels(shop.app.store)) == {""}
    for _ in range(3):  # none of which need finish the 20 jobs that a first recipe takes
        project.worker("--slots", 1, "--queue", "default")
    wait_for(lambda: len(found := labels(shop.app.store)) == 1200 and all(found))
    by_mode = set(zip(modes, labels(shop.app.store), strict=True))
    assert len(by_mode) == len({label for _, label in by_mode}) == 2
    for job in taught_by:
        job.result(timeout=30)
    (project.folder / "order.notes").unlink()
    project.worker("--slots", 1, "--queue", "later")
    wait_for(lambda: len(project.notes("order")) >= 30)
    numbers = [int(number) for number in project.notes("order")[:30]]
    assert numbers != list(range(30))


def test_one_worker_learns_at_a_time_and_a_lapsed_one_cannot_overwrite_the_next(store):
    recipes = store.recipes
    assert recipes.lease(["a"], 1, 60.0) == {"a": Recipe()}
    assert recipes.lease(["a", "b"], 2, 60.0) == {"b": Recipe()}
    recipes.release(1)
    assert "a" in recipes.lease(["a"], 2, 60.0)
    recipes.save("a", 2, Recipe(jobs=2))
    recipes.save("a", 1, Recipe(jobs=1))
    assert recipes.load()["a"].jobs == 2


def test_a_producer_that_lacks_the_task_gives_hints_too(local):
    taught(local)

    local.tasks(TASKS.format(size='"auto"')).render.enqueue(SLOW)
    with closing(App(local.url)) as bare:
        body = json.dumps({"task": "shop.render", "arguments": {"mode": SLOW}})
        bare.producer.send(pack(bare, [msgspec.json.decode(body, type=Submission)], {}))
        ours, theirs = labels(bare.store)
    assert is_learned(ours)
    assert theirs == ours


def test_a_task_that_drops_auto_loses_its_recipe(project):
    taught(project)
    project.tasks(TASKS.format(size=None))
    project.drain()
    with closing(open_store(project.url)) as store:
        assert status(store).follows == {}


def test_simulate_says_what_auto_would_gain_on_a_task_with_no_hints(local):
    burst(local.tasks(TASKS.format(size=None)).render, 160)
    local.drain("--slots", 4)
    said = " ".join(local.sooner("simulate", "--slots", 1).stdout.split())
    assert 'Use size="auto" on shop.render' in said
    assert "shop.render: Run time follows mode" in said
