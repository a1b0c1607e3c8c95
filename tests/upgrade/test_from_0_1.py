"""What the release stored opens whole, and its processes can do the store no harm."""

import json
from contextlib import closing
from pathlib import Path

import msgspec

from sooner.core.kinds import Kind
from sooner.core.records import STATES, Selection
from sooner.store import open_store
from sooner.web import Site
from tests.servers import wait_for
from tests.upgrade.releases import python, rows
from tests.web.serving import TOKEN, Client, in_thread

RELEASE = "0.1"
SHOP = """
    @app.task
    def echo(text: str) -> str:
        note("ran", text)
        return text

    @app.task
    def gather(text: str) -> list:
        return [parent.result() for parent in sooner.current_job().parents()]

    @app.task(rate=100)
    def metered(text: str) -> str:
        return text

    @app.task
    def paused(text: str) -> str:
        return text

    @app.task
    def slow() -> int:
        note("started", os.getpid())
        until("end")
        return sooner.current_job().attempt
"""
PRODUCER = """
import shop
for options in ({}, {}, {"id": "named"}, {"coalesce": "key"}, {"label": "new"}):
    try:
        shop.echo.using(**options).enqueue("old")
        print("stored", flush=True)
    except shop.sooner.StoreError:
        print("refused", flush=True)
    input()
"""


def plain(value):
    return json.loads(msgspec.json.encode(value))


def test_a_store_of_the_release_opens_whole_and_its_jobs_run(project, release):
    shop = project.tasks(SHOP)
    history = {"runs": 3, "weight": 3.0, "seconds": 6.0, "squares": 12.0}
    with python(release, "-c", Path(__file__).with_name("fill.py").read_text()) as filler:
        before = json.loads(filler.communicate(json.dumps(history))[0])
    assert {job["state"] for job in before["jobs"].values()} == set(STATES)
    assert before["own_labels"] == ["no room for its label", "survivor"]

    app, store = shop.app, shop.app.store
    after = {job.id: plain(job) for job in store.jobs.find(Selection(), limit=100)}
    assert after.keys() == before["jobs"].keys()
    # A job that was still blocked when it ended now records that it was never ready.
    before["jobs"]["doomed"]["ready_at"] = before["jobs"]["doomed"]["finished_at"]
    for id_, job in before["jobs"].items():
        assert {field: after[id_][field] for field in job} == job
        assert after[id_]["external"] == ("celery" if id_.startswith("celery:") else None)
    [(name, at)] = before["tables"].pop("mark")  # a cron task's last tick moves to its schedule
    assert rows(store, "schedule", "name, set_at") == [(f"\t{name}", at)]
    for table, old in before["tables"].items():
        assert old and [row[: len(old[0])] for row in plain(rows(store, table))] == old, table
    assert store.estimates.load()[Kind("default", 0, "shop.echo", "learned")].mean == 2.0
    assert store.estimates.totals("succeeded")["shop.echo"] == 3

    with closing(Site(app, token=TOKEN)) as site, in_thread(site) as at, Client(at) as api:
        assert api.call("ack", token=before["token"], result=5) == {"status": "accepted"}
    shop.echo.using(id="new duplicate", coalesce="key").enqueue("newest")
    assert shop.echo.using(id="succeeded").enqueue("succeeded").result() == "kept"

    project.worker()
    own = ["ready", "backing off", "abandoned", "rated", "cleanup", "no room for its label"]
    results = {id_: id_ for id_ in own} | {"pulled": 5, "grandchild": [["kept", "parent"]]}
    results |= dict.fromkeys(["survivor", "duplicate", "new duplicate"], "newest")
    assert {id_: app.job(id_).result(60) for id_ in results} == results
    assert project.notes("ran").count("newest") == 1
    untouched = ["later", "paused task", "paused queue", "celery:waiting", "celery:running"]
    for id_ in untouched:
        assert store.jobs.get(id_).state == before["jobs"][id_]["state"], id_

    assert app.resume(task="shop.paused") and app.resume(queue="closed")
    for id_ in ("failed", "doomed", "expired", "cancelled"):
        app.job(id_).retry()
    for id_ in ("paused task", "paused queue", "failed", "doomed", "expired", "cancelled"):
        assert app.job(id_).result(60) == id_


RESCUER = """
import shop, sooner, time
for _ in range(2):
    try:
        print(len(shop.app.store.upkeep.rescue(time.time())), flush=True)
    except sooner.StoreError:
        print("refused", flush=True)
    input()
"""


def test_the_release_cannot_take_back_a_new_workers_job(project, release):
    shop = project.tasks(SHOP)
    with python(release, "-c", RESCUER) as old:
        assert old.stdout.readline() == "0\n"
        job = shop.slow.enqueue()
        project.worker()
        wait_for(lambda: project.notes("started"))
        assert old.communicate("\n\n")[0] == "refused\n"
    project.allow("end")
    assert job.result(60) == 1


def test_a_producer_of_the_release_is_refused_and_stores_nothing(project, release):
    project.tasks(SHOP)
    with python(release, "-c", PRODUCER) as producer:
        assert producer.stdout.readline() == "stored\n"
        with closing(open_store(project.url)) as store:
            before = rows(store, "job")
            assert producer.communicate("\n" * 5)[0].split() == ["refused"] * 4
            assert rows(store, "job") == before
    assert "upgrade Sooner" in release.sooner("status", check=False).stderr
