"""Routing on real brokers."""

import re
from pathlib import Path

import pytest
from celery import Celery
from kombu import Exchange, Queue
from redis import Redis

from sooner import InvalidInput
from sooner.integrations.celery import brokers, install
from sooner.integrations.celery.publishing import find_queue
from tests.servers import wait_for

QUORUM = {"x-queue-type": "quorum"}
TASKS = """
    import itertools, types
    from sooner.integrations.celery import signal_handlers

    # A run is timed as its nap and one millisecond, so that no stall makes a short one long.
    ticks, naps = itertools.count(step=0.001), []
    clock = types.SimpleNamespace(time=time.time, monotonic=lambda: next(ticks) + sum(naps))
    signal_handlers.time = clock

    @app.task(bind=True)
    def short(self, name="", retry=False):
        note("order", f"{name} {self.request.delivery_info['priority']}")
        if retry and not self.request.retries:
            self.retry(countdown=0, throw=False)
        if name == "stuck":
            note("stuck")
            until("end")

    @app.task(bind=True)
    def long(self, name=""):
        note("order", f"{name} {self.request.delivery_info['priority']}")
        naps.append(0.4 if name == "-" else 0)
        time.sleep(naps[-1])

    @app.task
    def hold():
        note("held")
        until("go")

    @app.task
    def parent():
        long.delay("child")
"""
WARM_UP = """
        from sooner.store import open_store
        store = open_store(os.environ["SOONER_URL"])

        def is_favoured(name):
            probe = "celery:" + short.delay(name).id
            while not store.jobs.get_many([probe]):
                time.sleep(0.05)
            return store.jobs.get(probe).predicted

        for task in [short] * 3 + [long] * 3:
            task.delay("-")
        hold.delay()
        while not (HERE / "held.notes").exists():
            time.sleep(0.01)
        while not is_favoured("-"):
            pass
"""
IN_ORDER = {
    "worker_prefetch_multiplier": 1,
    "task_acks_late": True,
    # Or a publish returns before RabbitMQ has queued the message.
    "broker_transport_options": {"confirm_publish": True},
}


@pytest.mark.parametrize(
    ("shop", "favoured", "ordinary"),
    [("redis sqlite", 0, 3), ("rabbitmq postgres", 1, 0)],
    indirect=["shop"],
)
def test_a_short_task_overtakes_and_a_users_priority_is_left_alone(shop, favoured, ordinary):
    conf = {"task_queue_max_priority": 9, "task_inherit_parent_priority": True}
    shop.tasks(TASKS, "mode='routing'", **conf, **IN_ORDER)
    worker = shop.worker("--concurrency", 1)
    shop.run(f"""{WARM_UP}
        long.delay("first"), long.delay("second"), short.delay("third")
        short.apply_async(("own", True), priority=7, task_id="own")
        short.apply_async(("again", True), task_id="again")
        parent.apply_async(task_id="parent")
    """)
    shop.allow("go")

    def order():
        return [line.split() for line in shop.notes("order") if not line.startswith("-")]

    wait_for(lambda: len(order()) == 8, 60)
    assert [run for run in order() if run[0] in ("first", "second", "third")] == [
        ["third", str(favoured)],
        ["first", str(ordinary)],
        ["second", str(ordinary)],
    ]
    assert [priority for name, priority in order() if name == "own"] == ["7", "7"]
    assert shop.job("own", "succeeded").priority in (7, -6)
    # A priority that is copied from one of ours is not the user's.
    assert shop.job("again", "succeeded").priority == 0
    wait_for(lambda: shop.count("ready", "running") == 0)
    assert {kind.priority for kind in shop.store.estimates.load() if "long" in kind.task} == {0}
    assert "Sooner: queue" not in worker.log
    assert "gain less" not in worker.log


@pytest.mark.parametrize(
    ("shop", "favoured", "ordinary"),
    [("redis sqlite", 0, 3), ("rabbitmq sqlite", 1, 0)],
    indirect=["shop"],
)
def test_favouring_stops_while_an_overtaker_has_used_up_a_waiting_tasks_allowance(
    shop, favoured, ordinary
):
    shop.tasks(TASKS, "mode='routing'", task_queue_max_priority=1, **IN_ORDER)
    shop.worker("--concurrency", 1)
    # The overtaker never ends, so its estimate stays short, and only the backstop can react.
    shop.run(f"""{WARM_UP}
        long.delay("passed"), short.delay("stuck")
        (HERE / "go.allowed").touch()
        while not (HERE / "stuck.notes").exists():
            time.sleep(0.01)
        for number in range(60):
            if not is_favoured(f"probe{{number}}"):
                break
        note("last", f"probe{{number}} {ordinary}")
    """)
    shop.allow("end")
    [last] = shop.notes("last")
    wait_for(lambda: not shop.count("ready", "running"), 60)
    order = [line for line in shop.notes("order") if not line.startswith("-")]
    assert (order[0], *order[-2:]) == (f"stuck {favoured}", f"passed {ordinary}", last)


@pytest.mark.parametrize("shop", ["rabbitmq sqlite"], indirect=True)
def test_users_priorities_keep_their_order_under_the_documented_settings(shop):
    page = (Path(__file__).parents[3] / "docs/celery.md").read_text()
    ceiling = int(re.search(r"app.conf.task_queue_max_priority = (\d+)", page)[1])
    shop.tasks(TASKS, "mode='routing'", task_queue_max_priority=ceiling, **IN_ORDER)
    assert "x-max-priority" not in shop.run("""
        for priority in (1, 1, 9, 5):
            long.apply_async((f"p{priority}",), priority=priority, task_id=f"p{priority}")
    """)
    shop.worker("--pool", "solo")
    wait_for(lambda: len(shop.notes("order")) == 4, 60)
    assert shop.notes("order") == ["p9 9", "p5 5", "p1 1", "p1 1"]
    assert shop.job("p5", "succeeded").priority == 5
    log = shop.run("for _ in range(2): long.apply_async(priority=50)")
    assert log.count(f"takes priority 50 as {ceiling}") == 1


@pytest.mark.parametrize(
    ("options", "priority", "warned"),
    [
        ({"priority_steps": list(range(10)), "sep": ":"}, 0, True),
        ({"priority_steps": list(range(10)), "queue_order_strategy": "priority"}, 0, False),
        ({"priority_steps": list(range(10))}, 3, False),
    ],
)
def test_no_task_goes_to_a_redis_list_that_its_workers_do_not_read(shop, options, priority, warned):
    only_workers = f"""
    if "worker" in sys.argv:
        app.conf.broker_transport_options = {options!r}
    """
    shop.tasks(TASKS + only_workers, "mode='routing'")
    shop.run("long.apply_async(('before',), task_id='before')")
    shop.worker("--pool", "solo")
    shop.job("before", "succeeded")
    with Redis.from_url(shop.broker) as client:
        wait_for(lambda: client.hexists(brokers.LISTS_KEY, shop.queue))
    log = shop.run("long.apply_async(('after',), task_id='after')")
    shop.job("after", "succeeded")
    assert shop.notes("order")[1].replace("None", "0") == f"after {priority}"
    assert ("give producers the same" in log) == warned


def test_chains_and_chords_give_their_results_and_each_step_is_recorded(shop):
    adding = """
    @app.task
    def add(*terms):
        return sum(sum(term) if isinstance(term, list) else term for term in terms)
    """
    shop.tasks(adding, "mode='routing'", result_backend=shop.broker)
    worker = shop.worker("--concurrency", 2)
    shop.run("""
        from celery import group
        steps = add.s(1, 2) | group(add.s(10), add.s(20)) | add.s(100)
        assert steps.delay().get(timeout=60) == 136
    """)
    wait_for(lambda: shop.count("succeeded") == 4, 60)
    assert shop.count() == 4
    assert "has not called install()" not in worker.log


@pytest.mark.parametrize("shop", ["rabbitmq sqlite"], indirect=True)
def test_a_worker_names_the_settings_that_defeat_routing(shop):
    shop.tasks(TASKS, "mode='routing'")
    worker = shop.worker("--pool", "solo")
    [live] = wait_for(shop.store.workers.live)
    assert (
        f"queue '{shop.queue}' is recorded but not routed: it has no x-max-priority" in worker.log
    )
    assert "worker_prefetch_multiplier is 4" in worker.log
    assert live.spec.policy == "celery:shadow"


@pytest.mark.parametrize(
    ("broker", "conf", "reason"),
    [
        ("redis://", {}, None),
        ("redis://", {"task_default_priority": 5}, "task_default_priority"),
        ("redis://", {"task_protocol": 1}, "task_protocol"),
        ("redis://", {"broker_transport_options": {"priority_steps": [0]}}, "priority_steps"),
        (
            "redis://",
            {"broker_transport_options": {"queue_order_strategy": "priority"}},
            "strategy",
        ),
        ("amqp://", {"task_queue_max_priority": 1}, None),
        ("amqp://", {}, "x-max-priority"),
        ("amqp://", {"task_queues": [Queue("a", queue_arguments=QUORUM)]}, "quorum"),
        ("memory://", {}, "RabbitMQ or Redis"),
    ],
)
def test_each_obstacle_is_named(broker, conf, reason):
    app = Celery(broker=broker, set_as_current=False)  # which never connects
    app.conf.update(conf)
    queue = app.amqp.queues["a"]
    found = brokers.obstacle(app.connection_for_read(), queue, app.conf)
    assert reason in found if reason else found is None
    if reason == "strategy":  # a producer must then leave the order of queues alone
        assert brokers.levels(app.connection_for_write(), queue) is None


def test_redis_levels_are_the_first_two_of_kombus_steps(redis):
    for options in ({}, {"priority_steps": list(range(10))}):
        app = Celery(broker=redis.url, broker_transport_options=options, set_as_current=False)
        with app.connection_for_write() as connection:
            channel = connection.default_channel
            assert list(brokers.levels(connection, None)) == channel.priority_steps[:2]
            for priority in range(10):
                assert brokers.lane(connection, None, priority) == -channel.priority(priority)


def test_a_message_is_traced_to_its_queue_through_any_exchange():
    app = Celery(broker="memory://", set_as_current=False)
    topic = Exchange("events", "topic")
    app.conf.task_queues = [
        Queue("plain", Exchange("plain"), "plain"),
        Queue("feeds", topic, "feed.#"),
        Queue("mail", topic, "mail.*"),
    ]

    def name(**address):
        queue = find_queue(app, address)
        return queue and queue.name

    assert name(queue="mail") == name(exchange="", routing_key="mail") == "mail"
    assert name(exchange="events", routing_key="feed.a.b", queue="plain") == "feeds"
    assert name(exchange=topic, routing_key="mail.send") == "mail"
    assert name(exchange="events", routing_key="other") is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "route"}, "mode must be 'shadow' or 'routing'"),
        ({"sizes": {"shop.resize": 3}}, "sizes must map task names"),
        ({"labels": len}, "labels must map task names"),
        ({"keep_for": -1}, "keep_for"),
    ],
)
def test_a_bad_option_is_refused_at_once(sqlite_url, options, message):
    with pytest.raises(InvalidInput, match=message):
        install(Celery(set_as_current=False), sqlite_url, **options)


def test_install_does_not_fix_the_queues_before_they_are_configured(sqlite_url):
    app = Celery(broker="memory://", set_as_current=False)
    install(app, sqlite_url)
    app.conf.update(task_routes={"shop.export": {"queue": "slow"}})
    app.conf.update(task_default_queue="mine", task_queue_max_priority=1)
    found = {name: queue.queue_arguments for name, queue in app.amqp.queues.items()}
    assert found == {"mine": {"x-max-priority": 1}}


def test_a_mode_in_place_of_the_store_is_refused():
    with pytest.raises(InvalidInput, match="mode='routing'"):
        install(Celery(set_as_current=False), "routing")
