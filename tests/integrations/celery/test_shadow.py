"""What real Celery workers and producers leave in the store."""

import json
import re
import shutil
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import pytest
from celery.schedules import crontab

import sooner
from sooner.core.cron import Cron
from sooner.core.kinds import Kind
from sooner.core.records import Selection
from sooner.integrations.celery.sidecar import EXIT_PATIENCE
from sooner.store.celery.events import TaskDelivery, TaskEvent
from sooner.store.celery.records import record
from sooner.web import Site
from tests.project import Project
from tests.servers import wait_for
from tests.web.serving import TOKEN, Client, in_thread

ROOT = Path(__file__).parents[3]
TASKS = """
    from celery.exceptions import Reject

    @app.task(bind=True)
    def nap(self, seconds=0, secret=None):
        note("priority", self.request.delivery_info["priority"])
        time.sleep(seconds)

    @app.task
    def fail(secret):
        raise ValueError(secret)

    @app.task(bind=True)
    def flaky(self):
        if self.request.retries == 0:
            raise self.retry(exc=KeyError("k"), countdown=0.05)
        if self.request.retries == 1:
            raise self.retry(countdown=0)

    @app.task(bind=True, acks_late=True)
    def hand_back(self):
        if not (HERE / "rejected.notes").exists():
            note("rejected")
            raise Reject("not now", requeue=True)

    @app.task(bind=True)
    def delegate(self):
        return self.replace(nap.s())

    @app.task
    def hold(name):
        note(name)
        until(name)

    @app.task
    def die():
        until("die")
        os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.parametrize(
    ("shop", "pool", "slots"),
    [
        ("redis sqlite", "prefork", 2),
        ("rabbitmq postgres", "threads", 3),
        ("rabbitmq sqlite", "solo", 1),
        ("redis postgres", "eventlet", 5),
        ("redis postgres", "gevent", 5),
    ],
    indirect=["shop"],
)
def test_every_way_that_a_task_ends_is_recorded(shop, pool, slots):
    shop.tasks(TASKS)
    shop.run("""
        nap.apply_async((0.05, "hunter2"), task_id="nap")
        fail.apply_async(("hunter2",), task_id="fail")
        flaky.apply_async(task_id="flaky")
        hand_back.apply_async(task_id="back")
        delegate.apply_async(task_id="delegate")
        import datetime
        os.environ["TZ"] = "JST-9"  # an ETA with no zone is in UTC all the same
        time.tzset()
        now = datetime.datetime.now(datetime.UTC).replace(tzinfo=None)
        nap.apply_async(task_id="tomorrow", eta=now + datetime.timedelta(days=1))
        nap.apply_async(task_id="soon", countdown=0.5)
        nap.apply(task_id="eager")
    """)
    assert shop.store.jobs.get("celery:nap").state == "ready"  # written as the producer left
    worker = shop.worker("--pool", pool, "--concurrency", slots)

    nap = shop.job("nap", "succeeded")
    assert (nap.task, nap.queue, nap.priority) == ("celery:shop.nap", shop.queue, 0)
    assert nap.enqueued_at < nap.started_at <= nap.finished_at - 0.05
    assert str(shop.job("fail", "failed").error) == "ValueError"
    # One child can tell of the last attempt before another has told of those before it.
    wait_for(lambda: shop.endings("flaky") == ["failed", "deferred"])
    assert shop.job("flaky", "succeeded").attempt == 3
    wait_for(lambda: shop.endings("back") == ["interrupted"])
    assert shop.job("back", "succeeded").attempt == 2
    assert shop.job("delegate", "succeeded").task == "celery:shop.delegate"
    assert shop.job("delegate/1", "succeeded").task == "celery:shop.nap"
    soon = shop.job("soon", "succeeded")
    assert nap.enqueued_at + 0.5 < soon.ready_at <= soon.started_at  # `nap` was sent before it
    tomorrow = shop.job("tomorrow", "scheduled")
    assert tomorrow.ready_at - tomorrow.enqueued_at > 86000
    assert shop.count() == 8
    assert "hunter2" not in repr(
        [(bytes(job.arguments), job.error) for job in shop.store.jobs.find(Selection(), limit=9)]
    )
    assert set(shop.notes("priority")) <= {"0", "None"}

    [live] = wait_for(shop.store.workers.live)
    assert (live.spec.slots, live.spec.queues) == (slots, (shop.queue,))
    worker.terminate()
    assert worker.wait(60) == 0
    assert not shop.store.workers.live()
    assert "Traceback" not in worker.log.replace("Traceback", "", 2)  # `fail` and `hand_back`


def test_another_app_of_the_same_name_records_none_of_it(shop):
    other = """
    other = Celery("shop", broker="memory://", set_as_current=False)
    install(other, HERE / "other.db", keep_arguments=True)
    """
    shop.tasks(TASKS + other)
    shop.run("nap.apply_async(task_id='nap')")
    worker = shop.worker("--pool", "solo")
    shop.job("nap", "succeeded")
    worker.terminate()
    assert worker.wait(60) == 0
    assert not (shop.folder / "other.db").exists()


def test_ends_that_only_the_main_process_sees_are_recorded(shop):
    shop.tasks(TASKS, worker_lost_wait=0.1)
    shop.run("""
        nap.apply_async(task_id="late", expires=0.001)
        hold.apply_async(("stuck",), task_id="stuck", time_limit=0.5)
        hold.apply_async(("killed",), task_id="killed")
        nap.apply_async(task_id="revoked")
        app.send_task("shop.typo", task_id="unknown")
        die.apply_async(task_id="died")
    """)
    shop.worker("--concurrency", 1)
    assert shop.job("late", "expired").started_at is None
    stuck = shop.job("stuck", "failed")
    assert (stuck.error.type, stuck.attempt) == ("billiard.exceptions.TimeLimitExceeded", 1)
    shop.job("killed", "running")
    shop.run("app.control.revoke(['revoked', 'killed'], terminate=True, reply=True, limit=1)")
    assert shop.job("killed", "cancelled").attempt == 1
    assert shop.job("revoked", "cancelled").attempt == 0
    assert shop.job("unknown", "failed").error.type == "NotRegistered"
    shop.job("died", "running")
    shop.allow("die")
    died = shop.job("died", "failed")
    assert (died.error.type, died.attempt) == ("billiard.exceptions.WorkerLostError", 1)


@pytest.mark.parametrize("shop", ["rabbitmq postgres"], indirect=True)
def test_a_task_that_rabbitmq_drops_as_expired_is_recorded_so(shop):
    shop.tasks(TASKS)
    shop.run("""
        nap.apply_async(task_id="late", expires=0.05)
        nap.apply_async(task_id="timely", expires=3600)
        time.sleep(0.1)
    """)
    worker = shop.worker("--pool", "solo")
    late = shop.job("late", "expired")
    assert late.started_at is None and late.finished_at - late.enqueued_at < 0.1
    assert shop.job("timely", "succeeded") and "[late]" not in worker.log


@pytest.mark.parametrize("shop", ["rabbitmq sqlite"], indirect=True)
def test_a_task_that_waits_in_rabbitmqs_delay_queues_is_recorded_in_its_own(shop):
    again = """
    @app.task(bind=True)
    def again(self):
        note("key", self.request.delivery_info["routing_key"])
        if self.request.retries < 2:
            raise self.retry(countdown=1 - self.request.retries)
    """
    shop.tasks(
        TASKS + again,
        task_default_queue_type="quorum",
        task_default_exchange_type="topic",
        task_default_routing_key=f"{shop.queue}.key",
    )
    shop.worker("--pool", "solo")
    shop.run("""
        again.apply_async(task_id="again", countdown=1)
        nap.apply_async(task_id="later", countdown=5000)
    """)
    assert shop.job("again", "succeeded").attempt == 3
    assert shop.notes("key")[0].startswith("0.0.0.")
    assert {job.queue for job in shop.store.jobs.find(Selection(), limit=9)} == {shop.queue}


def test_a_worker_ends_the_runs_that_it_does_not_have_and_no_others(shop):
    hurry = """
    upkeep.GRACE = 0
    """
    shop.tasks(TASKS + hurry)
    shop.run("hold.apply_async(('held',), task_id='held')")
    shop.worker("--pool", "threads")
    held, [worker] = shop.job("held", "running"), wait_for(shop.store.workers.live)
    run = TaskDelivery(held.ready_at, held.started_at, worker=worker.id)
    kind = Kind(shop.queue, 0, held.task)
    record(shop.store.db, [TaskEvent("celery:untold", kind, held.ready_at, run)])
    assert shop.job("untold", "failed").error.type == "Unseen"
    assert shop.store.jobs.get(held.id).state == "running"


def test_a_producer_alone_prunes_what_has_outlived_its_retention(shop):
    shop.tasks(TASKS, "keep_for=60")
    old = TaskDelivery(1.0, 2.0, 3.0, None, "failed")
    record(shop.store.db, [TaskEvent("celery:old", Kind("q", 0, "celery:t"), 1.0, old)])
    shop.run("""
        import sooner
        nap.delay()
        while sooner.App().store.jobs.counts()["failed"]:
            time.sleep(0.05)
    """)
    assert shop.count() == shop.count("ready") == 1


def test_a_fork_while_the_store_is_being_opened_loses_nothing(shop):
    shop.tasks(TASKS, beat=60)
    shop.run("""
        import multiprocessing

        def in_a_fork(work, *arguments):
            child = multiprocessing.get_context("fork").Process(target=work, args=arguments)
            child.start()
            child.join()

        def publish_and_fork(pause):
            nap.delay()
            time.sleep(pause)
            in_a_fork(nap.delay)

        for milliseconds in range(0, 16, 2):
            in_a_fork(publish_and_fork, milliseconds / 1000)
    """)
    assert shop.count("ready") == 16


def test_forked_producers_and_recycled_children_lose_nothing(shop):
    shop.tasks(TASKS, beat=60)
    shop.run("""
        import multiprocessing
        nap.delay()
        for _ in range(2):
            child = multiprocessing.get_context("fork").Process(target=nap.delay)
            child.start()
            child.join()
        if (pid := os.fork()) == 0:
            nap.delay()
            sys.exit()
        os.waitpid(pid, 0)
        nap.delay()
    """)
    assert shop.count("ready") == 5
    shop.worker("--concurrency", 2, "--max-tasks-per-child", 1)
    wait_for(lambda: shop.count("succeeded") == 5, 60)
    wait_for(lambda: [history.runs for history in shop.store.estimates.load().values()] == [5])


def test_spawned_children_record_their_runs_and_what_they_send(shop):
    shop.tasks(TASKS, worker_pool_start_method="spawn")
    shop.run("flaky.apply_async(task_id='flaky')")
    worker = shop.worker("--concurrency", 1)
    assert shop.job("flaky", "succeeded").attempt == 3
    assert shop.endings("flaky") == ["failed", "deferred"]
    assert "has not called install()" not in worker.log


def test_other_apps_are_left_alone_and_odd_messages_are_recorded(shop):
    options = "keep_arguments=True, sizes={'shop.nap': lambda seconds: 1 / seconds}"
    shop.tasks(TASKS, options, exit_patience=EXIT_PATIENCE)
    log = shop.run("""
        other = Celery("other", broker=app.conf.broker_url, set_as_current=False)
        queue = app.conf.task_default_queue
        other.send_task("shop.nap", task_id="foreign", queue=queue, priority=7)
        other.send_task("shop.nap", task_id="garbled", queue=queue, headers={"sooner": "[1"})
        nap.apply_async((0,), task_id="a\\0b" + "c" * 5000)
        fail.apply_async(("hunter2",), task_id="fail")
    """)
    assert log.count("cannot get a size for shop.nap") == 1
    assert shop.count() == 2
    worker = shop.worker("--pool", "solo")
    assert shop.job("foreign", "succeeded").priority == -6
    assert shop.job("garbled", "succeeded").queue == shop.queue
    wait_for(lambda: shop.count("succeeded") == 3)
    failed = shop.job("fail", "failed")
    assert str(failed.error) == "ValueError: hunter2"
    assert "hunter2" in json.loads(bytes(failed.arguments))["args"]
    assert worker.log.count("has not called install()") == 1


def test_the_example_goes_from_shadow_to_reports_to_sooners_own_worker(shop):
    shutil.copytree(ROOT / "examples/celery", shop.folder, dirs_exist_ok=True)
    shop.env["BROKER_URL"] = shop.broker.removesuffix("0") + "1"
    shop.python("send.py", "shadow", "20")  # first, so that the last of them must queue
    shop.worker("--concurrency", 2, app="shadow")
    wait_for(lambda: shop.count("succeeded") == 20, 60)

    report = shop.sooner("report", "--json").stdout
    assert "celery:shadow.export" in report
    simulated = shop.sooner("simulate", "--slots", 2, "--policy", "learned").stdout
    assert "20 jobs" in simulated
    last = max(shop.store.jobs.find(Selection(), limit=20), key=lambda job: job.started_at)
    causes = json.loads(shop.sooner("why", last.id, "--json").stdout)["causes"]
    assert causes["queued"] > 0
    with (
        closing(sooner.App(shop.url)) as app,
        closing(Site(app, token=TOKEN)) as site,
        in_thread(site) as address,
        Client(address) as browser,
    ):
        for page in ("/", "/waits", "/workers"):
            browser.get(page).raise_for_status()
        assert "celery:shadow.export" in browser.get("/tasks").text
        assert last.task in browser.get("/job", params={"id": last.id}).text

    shop.python("send.py", "routed", "1")
    assert shop.count() == 21
    shop.python("-c", "import after; after.remind.enqueue()")
    shop.sooner("worker", "after:app", "--burst")
    assert shop.store.jobs.count(Selection(task="after.remind", states=("succeeded",))) >= 1
    assert shop.count("ready") == 1  # the routed task still waits for Celery


def test_the_migrated_example_does_what_its_celery_original_does(shop):
    shutil.copytree(ROOT / "examples/celery", shop.folder, dirs_exist_ok=True)
    shop.env["BROKER_URL"] = shop.broker.removesuffix("0") + "2"
    ledger = shop.folder / "ledger.txt"
    expected = ["order 3 failed: ValueError", "receipt for payment-1", "receipt for payment-2"]
    expected += [f"tried to charge {order}" for order in (1, 2, 2, 3)]

    ledger.write_text("")
    shop.python("-c", "import before; [before.check_out(order) for order in (1, 2, 3)]")
    shop.worker("--pool", "solo", "--queues", "celery,payments", app="before")
    wait_for(lambda: sorted(ledger.read_text().splitlines()) == expected, 60)

    ledger.write_text("")
    shop.python("-c", "import after; after.check_out.enqueue_many([(1,), (2,), (3,)])")
    Project.worker(shop, app="after:app")
    wait_for(lambda: not shop.count("ready", "scheduled", "blocked", "running"), 60)
    assert sorted(ledger.read_text().replace("reminders sent\n", "").splitlines()) == expected
    failed = shop.store.jobs.find(Selection(states=("failed",)), limit=9)
    assert sorted(job.task for job in failed) == ["after.charge", "after.check_out"]
    shop.python("-m", "pytest", "--disable-plugin-autoload", "test_after.py")


def test_the_pages_schedules_fire_when_celerys_do():
    page = (ROOT / "docs/celery.md").read_text()
    pairs = re.findall(r'`(crontab\(.*?\))` \| `@app.cron\("(.*?)"', page)
    pairs += re.findall(r'= (crontab\(.*?\)).*?@app.cron\("(.*?)"', page, re.S)
    assert len(pairs) == 3
    for theirs, ours in pairs:
        schedule, last = eval(theirs, {"crontab": crontab}), datetime(2030, 1, 9, tzinfo=UTC)
        for _ in range(15):
            schedule.nowfun = lambda last=last: last
            due = last + schedule.remaining_estimate(last)
            assert Cron(ours).next_after(last.timestamp()) == due.timestamp()
            last = due


def test_the_pages_code_is_that_of_the_examples():
    page = (ROOT / "docs/celery.md").read_text()
    examples = [path.read_text() for path in (ROOT / "examples/celery").glob("*.py")]
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert len(blocks) == 5
    for block in blocks:
        assert any(block in example for example in examples), block
