"""What 0.2 stored opens whole, and its processes stop without doing harm."""

import json
import signal

import pytest

from sooner.testing import run_jobs
from tests.servers import wait_for
from tests.upgrade.releases import python, rows, run

RELEASE = "0.2"
MESSAGE = "this Sooner knows only up to 2: upgrade Sooner"
SHOP = """
    api = app.limit("api", concurrency=2, rate=1000, per_tenant=True)

    @app.task
    def echo(text: str) -> str:
        note("ran", text)
        return text

    @app.task(limits=[api])
    def limited() -> list:
        return [sooner.current_job().tenant, sooner.current_job().meta]

    @app.task(retries=0)
    def flaky() -> str:
        if not (HERE / "end.allowed").exists():
            raise ValueError("café")
        return "mended"

    @app.task
    def gather() -> list:
        return [parent.result() for parent in sooner.current_job().parents()]

    @app.task
    def slow() -> int:
        note("started", "slow")
        until("end")
        return sooner.current_job().attempt

    @sooner.step
    def part(name: str) -> str:
        note("parts", name)
        if name == "second":
            note("started", "flow")
            until("end")
        return name

    @app.task
    def slow_flow() -> list:
        return [part("first"), part("second"), part("third")]

    @app.task
    def flow() -> list:
        sooner.current_job().report(0.5, "half")
        return [part("own"), sooner.receive("last"), sooner.receive("first")]

    @app.cron("0 0 1 1 *")
    def yearly() -> None:
        note("yearly")

    @app.on_failure
    def tell(job):
        until("end")
        note("failures", job.id)
"""
FILL = """
from shop import *

def add(id, **options):
    return echo.using(id=id, **options).enqueue(id)

add("succeeded").result(60)
flaky.using(id="failed").enqueue()
flow.using(id="flow", lock="door").enqueue().send("first", 1)
slow.using(id="running").enqueue()
slow_flow.using(id="running flow").enqueue()
add("behind the lock", lock="door")
add("expired", queue="closed", expires=0.001)
add("later", delay=3600)
add("cancelled", delay=3600).cancel()
add("debounced", coalesce="burst", debounce=3600)
add("ready", queue="closed", priority=7, label="big")
add("survivor", queue="closed", coalesce="key")
add("duplicate", queue="closed", coalesce="key")
gather.using(id="child", after=["succeeded", "ready"]).enqueue()
limited.using(id="was limited", tenant="acme").enqueue().result(60)
app.pause(tenant="acme")
app.set_weight("acme", 3)
limited.using(id="limited", tenant="acme", meta={"trace": "t1"}).enqueue()
app.schedule("new year", "0 0 1 1 *", echo, args=("scheduled",))
for id, state in {"failed": "failed", "flow": "blocked", "expired": "expired"}.items():
    while app.job(id).state != state:
        time.sleep(0.01)
"""
DUMP = """
import json, shop
with shop.app.store.db.session() as session:
    print(json.dumps({
        table: session.query(f"SELECT * FROM sooner.{table}") for table in input().split()
    }))
"""
IN_USE = """
    job attempt dependency mark tenant bucket failure_notice message progress schedule
    worker_session
"""
OTHERS = "hold estimate counter shared_value unserved recipe arrival share lane task"


def dump(project):
    with python(project, "-c", DUMP) as process:
        return json.loads(process.communicate(" ".join((IN_USE + OTHERS).split()))[0])


def unsigned(table):
    """The upgrade negates the tokens of running jobs, so that the release cannot settle them."""
    return sorted(repr([abs(v) if type(v) is int else v for v in row]) for row in table)


def test_a_store_of_the_release_opens_whole_and_its_work_finishes(project, release):
    app = project.tasks(SHOP).app
    old = release.worker("--queue", "default", "--lease", 2)
    run(release, FILL)
    wait_for(lambda: len(project.notes("started")) == 2)
    old.destroy()
    before = dump(release)
    assert [table for table in IN_USE.split() if not before[table]] == []

    # A declared schedule's last tick moves from `mark` to `schedule`.
    [(name, at)] = ticked = [row for row in before["mark"] if row[0].startswith("cron ")]
    before["mark"].remove(*ticked)
    before["schedule"].append([f"\t{name}", "", "", "", 0.0, at, 0, "{}", "{}"])
    for table, was in before.items():
        now = [row[: len(was[0]) if was else None] for row in rows(app.store, table)]
        assert unsigned(now) == unsigned(was), table
    states = {state for (state,) in rows(app.store, "job", "state")}
    assert len(states) == 8
    assert app.job("failed").error.message == "café"
    assert (app.job("flow").progress.fraction, app.job("flow").progress.message) == (0.5, "half")
    assert [(each.name, each.task) for each in app.schedules()] == [("new year", "shop.echo")]

    project.allow("end")
    project.worker()
    assert app.job("child").result(60) == ["succeeded", "ready"]
    waiting = {"behind the lock": "blocked", "limited": "ready", "debounced": "scheduled"}
    assert {id_: app.job(id_).state for id_ in waiting} == waiting
    wait_for(lambda: "failed" in project.notes("failures"))

    app.job("flow").send("last", 2)
    assert app.resume(tenant="acme")
    for id_ in ("failed", "expired", "cancelled"):
        app.job(id_).retry()
    for id_ in ("later", "debounced", "cancelled"):
        app.job(id_).reschedule()
    results = {id_: id_ for id_ in ("behind the lock", "later", "debounced", "cancelled")} | {
        "survivor": "duplicate",
        "duplicate": "duplicate",
        "failed": "mended",
        "flow": ["own", 2, 1],
        "limited": ["acme", {"trace": "t1"}],
        "running": 2,
        "running flow": ["first", "second", "third"],
    }
    assert {id_: app.job(id_).result(60) for id_ in results} == results
    assert sorted(project.notes("parts")) == ["first", "own", "second", "second", "third"]
    assert len(set(project.notes("ran"))) == len(project.notes("ran"))
    assert not project.notes("yearly")


def test_a_worker_of_the_release_exits_says_why_and_fails_no_job(project, release):
    shop = project.tasks(SHOP)
    busy = release.worker("--lease", 2, "--queue", "default")
    idle = release.worker("--lease", 2, "--queue", "other")
    run(release, "from shop import *; [t.using(id=t.name).enqueue() for t in (slow, slow_flow)]")
    wait_for(lambda: len(project.notes("started")) == 2)

    job = shop.echo.using(queue="other").enqueue("new")  # an idle one finds out as it claims
    project.allow("end")
    for old in (busy, idle):
        assert old.wait(30) != 0
        assert MESSAGE in old.log.strip().splitlines()[-1]
    assert (job.refresh().state, job.attempts) == ("ready", 0)

    project.worker()
    assert job.result(60) == "new"
    # The cut-off attempt is not counted if the release has handed the job back by itself.
    assert shop.app.job("shop.slow").result(60) in (1, 2)
    assert project.notes("started").count("slow") == 2
    assert shop.app.job("shop.slow_flow").result(60) == ["first", "second", "third"]
    assert project.notes("parts") == ["first", "second", "second", "third"]
    assert ("failed",) not in rows(shop.app.store, "attempt", "ending")


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
def test_a_flow_that_gave_way_to_a_stop_before_the_upgrade_repeats_nothing(project, release):
    shop = project.tasks(SHOP)
    run(release, "import shop; shop.slow_flow.using(id='flow').enqueue()")
    old = release.worker()
    wait_for(lambda: project.notes("started"))
    old.send_signal(signal.SIGTERM)
    wait_for(lambda: "stopping" in old.log)
    project.allow("end")
    assert old.wait(30) == 0

    run_jobs(shop.app)
    assert shop.app.job("flow").result(0) == project.notes("parts") == ["first", "second", "third"]


PRODUCER = """
import shop
shop.flow.using(id="flow").enqueue()
print(flush=True)
input()
print(shop.echo.using(id="plain").enqueue("plain").id)
print(shop.echo.using(id="new kind", label="new", tenant="new").enqueue("new kind").id)
url, connection = shop.os.environ["SOONER_URL"], None
if url.startswith("postgres"):  # here the release leaves a blocked job for a worker to admit
    import psycopg
    connection = psycopg.connect(url.partition("?")[0])
for _ in range(2):
    try:
        shop.{call}
    except shop.sooner.StoreError as error:
        print(type(error).__name__, error)
"""


@pytest.mark.parametrize(
    "call",
    [
        'app.job("flow").send("last", 2)',
        'echo.using(after=["flow"], connection=connection).enqueue("dependent")',
        'echo.using(coalesce="key").enqueue("coalesced")',
    ],
    ids=["send", "after", "coalesce"],
)
def test_a_running_producer_of_the_release_can_enqueue_plain_jobs_and_else_is_told_to_upgrade(
    project, release, call
):
    app = project.tasks(SHOP).app
    with python(release, "-c", PRODUCER.format(call=call)) as producer:
        producer.stdout.readline()
        [flow] = run_jobs(app)  # the release can send only to a flow that is not suspended
        *ids, first, second = producer.communicate("\n")[0].splitlines()
    assert first.startswith("StoreUnavailable") and MESSAGE in second
    flow.send("first", 1)
    flow.send("last", 2)
    run_jobs(app)
    assert len(ids) == 2 and [app.job(id_).result(0) for id_ in ids] == ids
    assert flow.result(0) == ["own", 2, 1]
    assert set(rows(app.store, "job", "state")) == {("succeeded",)}
