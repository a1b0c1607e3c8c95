import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest

import sooner
from sooner.core.records import Selection
from sooner.dispatch import claimer
from sooner.store.fleet import counters
from sooner.web.api import broker, consumers
from tests.servers import Postgres, wait_for
from tests.web.serving import TOKEN, Client

sqlite_only = pytest.mark.parametrize("url", ["sqlite"], indirect=True)


def learned(app, *clients):
    """Each task's runs and mean, once the servers have saved what they know."""
    for client in clients:
        client.site.close()
    histories = {kind.task: history for kind, history in app.store.estimates.load().items()}
    return {task: (h.runs, round(h.mean, 6)) for task, h in histories.items() if h}


def waiting_polls(api):
    return sum(len(pool.polls) for pool in list(api.site._broker._groups.values()))


def test_a_repeated_ack_changes_and_teaches_nothing(app, api):
    id_ = api.submit()
    token = api.take()["token"]
    twice = [{"token": token, "result": n, "seconds": n} for n in (2, 3)]
    assert api.call("ack/batch", twice) == [{"status": "accepted"}, {"status": "repeated"}]
    done = api.job(id_)
    assert api.call("ack", token=token, result=4, seconds=4) == {"status": "repeated"}
    api.call("nack", token=token, expect=409)
    api.call("renew", token=token, expect=409)
    assert api.job(id_) == done and done["result"] == 2
    assert done["enqueued_at"] <= done["started_at"] <= done["finished_at"]
    assert learned(app, api) == {"remote": (1, 2)}


def test_a_token_whose_lease_ran_out_is_stale(app, api):
    id_, kept = api.submit(), api.submit()
    first, second = api.pull(max=2, lease=50)
    assert api.call("renew", token=second["token"], lease=600) == {"status": "accepted"}
    with app.store.db.session() as session:
        now = session.now()
    assert app.store.leases.rescue([], now + 60) == 1
    again = api.take()
    assert (again["id"], again["attempt"]) == (id_, 2)
    for token in (first["token"], "", "nonsense", "-1.-1", "f" * 40 + ".1"):
        for operation in ("ack", "nack", "renew"):
            assert api.call(operation, token=token, expect=409)["error"] == "StaleToken"
    receipts = api.call("ack/batch", [{"token": job["token"]} for job in (first, second, again)])
    assert [receipt["status"] for receipt in receipts] == ["stale", "accepted", "accepted"]
    assert api.job(id_)["state"] == api.job(kept)["state"] == "succeeded"


@sqlite_only
def test_the_server_alone_takes_back_a_dead_consumers_job(api):
    id_ = api.submit()
    api.take(lease=0.1)
    assert api.take()["id"] == id_


def test_any_server_takes_an_ack_and_learns_from_it_once(url, app, api, serve):
    api.call("jobs/batch", [{"task": "remote"}] * 2)
    first, second = api.pull(max=2)
    with closing(sooner.App(url)) as twin:
        other = serve(twin)
        assert other.call("ack", token=first["token"], seconds=5) == {"status": "accepted"}
        assert api.call("ack", token=first["token"], seconds=5) == {"status": "repeated"}
        [own] = api.site._broker._groups.values()
        wait_for(lambda: len(own.delivered) == 1)  # its slot is free again
        api.site.close()
        assert other.call("renew", token=second["token"]) == {"status": "accepted"}
        other.call("ack", token=second["token"], seconds=5)
        assert learned(app, api, other) == {"remote": (2, 5)}
    assert counters.read(app.store.db)["remote"]["run inf"] == 2


def test_pulls_follow_what_acks_taught_and_then_priority(api):
    for task, seconds in ("slow", 60), ("quick", 0.01):
        api.submit(task)
        api.call("ack", token=api.take()["token"], seconds=seconds)
    for task in ("slow", "quick"):
        api.call("jobs/batch", [{"task": task}] * 3)
    api.submit("slow", priority=1)
    order = []
    while jobs := api.pull():
        order.append((jobs[0]["task"], jobs[0]["priority"]))
        seconds = jobs[0]["predicted"]
        api.call("ack", token=jobs[0]["token"], seconds=seconds)
    assert order[:2] == [("slow", 1), ("quick", 0)] and len(order) == 7


@pytest.mark.parametrize("url", ["postgres"], indirect=True)
def test_a_pull_weighs_a_job_submitted_before_it_though_the_news_is_late(api):
    api.call("jobs/batch", [{"task": "remote"}] * 2)
    api.take()
    [own] = api.site._broker._groups.values()
    messenger = psutil.Process(own.dispatcher.listener._connection._psycopg.info.backend_pid)
    messenger.suspend()
    try:
        urgent = api.submit(priority=1)
    finally:
        threading.Timer(0.2, messenger.resume).start()
    assert api.take()["id"] == urgent


@sqlite_only
def test_the_oldest_job_gets_its_share_among_endless_short_ones(app, api, serve):
    for task, seconds in ("slow", 60), ("quick", 0.01):
        api.submit(task)
        api.call("ack", token=api.take()["token"], seconds=seconds)
    api.call("jobs/batch", [{"task": "slow"}] * 10)
    api.call("jobs/batch", [{"task": "quick"}] * 100)
    api.site.close()  # a new server sees both lines whole, and so plans all eight at one instant
    tasks = [job["task"] for job in serve(app).pull(max=8)]
    assert tasks[0] == "quick" and len(tasks) == 8 and tasks.count("slow") in (3, 4)


def test_a_pull_takes_only_what_it_names_and_what_is_not_held(app, api):
    app.task(name="limited", concurrency=1)(lambda: None)
    api.call("jobs/batch", [{"task": task} for task in ("python", "paused", "limited", "limited")])
    api.submit("mine", queue="elsewhere")
    app.pause(task="paused")
    assert "must name" in api.call("pull", {}, expect=422)["message"]
    [job] = api.pull(tasks=["paused", "limited", "mine"], max=10)
    assert job["task"] == "limited"
    api.call("ack", token=job["token"])
    assert api.take(tasks=["paused", "limited", "mine"])["task"] == "limited"
    assert api.take(tasks=["mine"], queues=None)["queue"] == "elsewhere"


@sqlite_only
def test_a_rate_limit_spaces_what_is_pulled(app, api):
    app.task(name="remote", rate=2)(lambda: None)
    api.call("jobs/batch", [{"task": "remote"}] * 3)
    pulled = []
    while len(pulled) < 3:  # a slow pull may outlast a gap, and get two
        pulled += api.pull(max=3, wait=60)
    first, second, third = (api.job(job["id"]) for job in pulled)
    assert first["started_at"] < second["started_at"] < third["started_at"]
    assert second["started_at"] >= first["enqueued_at"] + 0.5
    assert third["started_at"] >= first["enqueued_at"] + 1


def test_a_nack_spends_a_retry_only_for_a_failure(app, api):
    app.task(name="known", retries=1, backoff=0)(lambda: None)
    id_ = api.submit("known")
    error = {"type": "TypeError", "message": "x\0y", "traceback": "at run" * 10_000}
    attempts = []
    for ending in ("unstarted", "deferred", "failed", "failed"):
        job = api.take()
        attempts.append(job["attempt"])
        api.call("nack", token=job["token"], ending=ending, error=error)
        api.call("nack", token=job["token"], expect=409)
    job = api.job(id_)
    assert attempts == [1, 1, 2, 3] and job["state"] == "failed"
    assert job["error"] == {**error, "traceback": error["traceback"][:20_000]}

    later, never = api.submit(), api.submit()
    first, second = (job["token"] for job in api.pull(max=2))
    api.call("nack/batch", [{"token": first, "delay": 3600}, {"token": second, "retries": 0}])
    assert (api.job(later)["state"], api.job(never)["state"]) == ("scheduled", "failed")
    assert learned(app, api) == {}


def test_a_renewal_tells_of_a_cancel(api):
    id_ = api.submit()
    token = api.take()["token"]
    assert api.call(f"jobs/{id_}/cancel") == {"changed": True, "state": "running"}
    assert api.call("renew/batch", [{"token": token}]) == [{"status": "cancelled"}]
    api.call("nack", token=token)
    assert api.job(id_)["state"] == "cancelled"


def test_long_polls_wake_for_a_job_that_falls_due_and_for_its_end(app, api):
    with Client(api.base_url) as producer, ThreadPoolExecutor() as threads:
        pulled = threads.submit(api.take)
        wait_for(lambda: waiting_polls(api))
        job = app.task(name="remote")(lambda: None).using(delay=0.05).enqueue()
        ended = threads.submit(producer.job, job.id, wait=60)
        api.call("ack", token=pulled.result()["token"], result=[1])
        assert ended.result()["result"] == job.result() == [1]


@sqlite_only
def test_closing_the_site_ends_a_wait_for_a_job(api):
    id_ = api.submit()
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(api.job, id_, wait=60)
        wait_for(lambda: api.site._broker.waits.open)
        api.site.close()
        assert waiting.result(45)["state"] == "ready"
    assert not api.site._broker.waits.open


def test_consumers_at_once_get_each_job_once(app, api):
    ids = [job["id"] for job in api.call("jobs/batch", [{"task": f"t{n % 5}"} for n in range(300)])]

    def consume(most):
        seen = []
        with Client(api.base_url) as own:
            while jobs := own.pull(max=most):
                own.call("ack/batch", [{"token": job["token"]} for job in jobs])
                seen += [job["id"] for job in jobs]
        return seen

    with ThreadPoolExecutor(4) as threads:
        seen = [id_ for part in threads.map(consume, (1, 3, 7, 20)) for id_ in part]
    assert sorted(seen) == sorted(ids)
    assert sum(runs for runs, _ in learned(app, api).values()) == 300


@sqlite_only
@pytest.mark.parametrize("claimed", [False, True])
def test_a_poll_whose_client_has_gone_strands_nothing(app, api, monkeypatch, claimed):
    body = json.dumps({"queues": ["default"], "wait": 60, "lease": 3600})
    consumer = socket.create_connection((api.base_url.host, api.base_url.port))
    consumer.sendall(
        f"POST /v1/pull HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {TOKEN}\r\n"
        f"Content-Length: {len(body)}\r\n\r\n{body}".encode()
    )
    wait_for(lambda: waiting_polls(api))
    claim = consumers.ConsumerGroup._claim

    def hang_up_as_it_is_claimed(self, *pull):
        if (jobs := claim(self, *pull)) and consumer.fileno() >= 0:
            consumer.close()
            wait_for(lambda: self.polls[0].abandoned)
        return jobs

    if claimed:
        monkeypatch.setattr(consumers.ConsumerGroup, "_claim", hang_up_as_it_is_claimed)
    else:
        consumer.close()
        wait_for(lambda: not waiting_polls(api))
    id_ = api.submit()
    job = api.take()
    assert (job["id"], job["attempt"]) == (id_, 1)


def test_polls_that_share_a_claim_each_get_their_own_count_and_lease(app, api):
    asked = [(1, 100), (3, 100), (2, 900), (4, 100)]
    with ThreadPoolExecutor(len(asked)) as threads:
        pulls = []
        for most, lease in asked:
            pulls.append(threads.submit(api.pull, wait=60, max=most, lease=lease))
            wait_for(lambda: waiting_polls(api) == len(pulls))
        api.call("jobs/batch", [{"task": "a", "arguments": {}}] * 8)
        got = [[job["id"] for job in pull.result()] for pull in pulls]
    with app.store.db.session() as session:
        leases = session.mapping("SELECT id, round(lease_until - started_at) FROM sooner.job")
    assert [[leases[id_] for id_ in ids] for ids in got] == [[100], [100] * 3, [900] * 2, [100] * 2]
    assert len({id_ for ids in got for id_ in ids}) == 8


@sqlite_only
def test_the_group_that_has_been_unused_longest_makes_room(api, monkeypatch):
    monkeypatch.setattr(broker, "MAX_GROUPS", 2)
    for task in "abac":
        api.pull(tasks=[task])
    assert [wants.tasks for wants in api.site._broker._groups] == [("a",), ("c",)]


@sqlite_only
def test_a_job_that_a_consumer_hands_back_gets_its_turn_of_a_slow_rate_back(app, api):
    app.task(name="remote", rate="1/h")(lambda: None)
    id_ = api.submit()
    api.call("nack", token=api.take()["token"], ending="unstarted")
    assert [job["id"] for job in api.pull(wait=20)] == [id_]


@sqlite_only
def test_health_does_not_wait_for_a_frozen_store(api, monkeypatch):
    thawed = threading.Event()
    monkeypatch.setattr("sooner.web.site.HEALTH_SECONDS", 0.05)
    monkeypatch.setattr("sooner.store.engines.database.Database.now", lambda db: thawed.wait(60))
    assert api.get("/health").status_code == 503
    thawed.set()


@sqlite_only
def test_groups_are_bounded_and_idle_ones_end(app, api, monkeypatch):
    monkeypatch.setattr(broker, "MAX_GROUPS", 1)
    assert api.pull(tasks=["a"]) == api.pull(tasks=["b"]) == []
    with ThreadPoolExecutor() as threads:
        pulled = threads.submit(api.take)
        wait_for(lambda: waiting_polls(api))
        assert api.call("pull", tasks=["c"], expect=429)["error"] == "TooManyPools"
        api.submit()
        api.call("ack", token=pulled.result()["token"])
    assert len(app.store.workers.live()) == 1
    monkeypatch.setattr(consumers, "LINGER", 0)
    wait_for(lambda: not app.store.workers.live() and not api.site._broker._thread.is_alive())
    monkeypatch.undo()
    assert api.submit() == api.take()["id"]


@pytest.mark.parametrize("prune", [True, False])
def test_only_an_apps_own_retention_prunes(sqlite_url, serve, prune):
    app = sooner.App(sqlite_url, keep_for=0.001)
    app.task(name="remote")(lambda: None).enqueue().cancel()
    api = serve(app, prune=prune)
    api.pull(wait=0.1)
    wait_for(lambda: app.store.jobs.count(Selection()) == (0 if prune else 1))


def test_an_outage_is_a_503_and_loses_no_ack(postgres, serve):
    with Postgres() as server, closing(sooner.App(server.url)) as app:
        api = serve(app)
        id_ = api.submit()
        token = api.take(lease=600)["token"]
        with app.store.db.transaction() as session:  # a bare claim need not survive a crash
            session.query("CHECKPOINT")
        server.stop()
        api.call("ack", token=token, expect=503)
        api.call("pull", tasks=["remote"], expect=503)
        assert api.get("/health").status_code == api.get("/").status_code == 503
        server.start()
        api.call("ack", token=token)
        assert api.job(id_)["state"] == "succeeded" and api.submit() == api.take()["id"]
        api.site.close()


def test_a_pull_is_cut_to_a_budget_in_bytes_and_the_rest_stay_ready(app, api, monkeypatch):
    for module in (consumers, claimer):
        monkeypatch.setattr(module, "MAX_BYTES", 100_000)
    sent = [api.submit(arguments={"text": "x" * 10_000}) for _ in range(30)]
    pulled = []
    while len(pulled) < len(sent):
        jobs = api.pull(max=300, wait=60)
        assert 0 < len(jobs) <= 15
        pulled += [job["id"] for job in jobs]
        assert app.store.jobs.counts()["running"] == len(pulled)
    assert pulled == sent


def test_json_that_looks_like_a_tagged_value_comes_back_as_it_was_sent(api):
    value = r'{"\u0024types":1}'
    id_ = api.post("/v1/jobs", content=f'{{"task": "remote", "arguments": {value}}}').json()["id"]
    body = f'{{"token": "{api.take()["token"]}", "result": {value}}}'
    assert api.post("/v1/ack", content=body).status_code == 200
    assert api.job(id_)["result"] == {"$types": 1}
    assert api.get("/job", params={"id": id_}).status_code == 200
