"""A worker's probes, and reloading it."""

import signal
from contextlib import closing
from math import inf
from unittest.mock import Mock

import httpx
import pytest

from sooner.worker.health import stuck
from tests.project import Project
from tests.proxy import Proxy
from tests.servers import free_port, wait_for


def probed(project):
    port = free_port()
    worker = project.worker("--health", port, "--stuck-after", 2)

    def probe(path):
        return httpx.get(f"http://127.0.0.1:{port}/{path}", trust_env=False, timeout=30)

    wait_for(lambda: probe("readyz").is_success, every=0.1)
    return worker, probe


def test_a_blocked_loop_fails_both_probes_and_a_long_job_neither(local):
    shop = local.tasks("""
        @app.task
        def long():
            until("end")

        @app.task
        async def blocks():
            until("unblock")
    """)
    worker, probe = probed(local)
    shop.long.enqueue()
    shop.blocks.enqueue()
    wait_for(lambda: probe("livez").status_code == 503, every=0.1)
    assert "shop.blocks" in probe("readyz").text
    local.allow("unblock")
    wait_for(lambda: probe("livez").is_success and probe("readyz").is_success, every=0.1)
    worker.terminate()
    wait_for(lambda: "stopping" in probe("readyz").text, every=0.1)
    assert (probe("livez").status_code, probe("other").status_code) == (200, 404)


def test_a_hook_that_hangs_a_tick_fails_liveness(local):
    shop = local.tasks("""
        app.on_enqueue(lambda job: until("never"))

        @app.task
        def tick(): ...
    """)
    _, probe = probed(local)
    shop.app.schedule("tick", "* * * * * *", shop.tick)
    wait_for(lambda: "ticks schedules" in probe("livez").text, every=0.1)


def test_a_silent_store_fails_readiness_alone(tmp_path, postgres, postgres_url):
    with Proxy(postgres.port) as proxy:
        url = f"{proxy.url}?{postgres_url.partition('?')[2]}"
        with closing(Project(tmp_path, url)) as project:
            project.tasks("app.task(name='noop')(lambda: None)")
            _, probe = probed(project)

            def unready():
                proxy.silence()  # again each time, as the dispatch thread may have connected anew
                assert probe("livez").is_success
                return "store" in probe("readyz").text

            wait_for(unready, every=0.1)


def test_a_stalled_dispatch_thread_fails_liveness_unless_the_store_keeps_it_waiting(embedded):
    pool = Mock(stuck_since=lambda since: None)
    dispatch = Mock(looped_at=-inf, cron=Mock(looped_at=inf))
    assert "the dispatch thread" in wait_for(lambda: stuck(pool, dispatch, 2))
    with embedded.store.db.session():  # This stands for the thread that writes outcomes.
        assert stuck(pool, dispatch, 2) is None


@pytest.mark.parametrize("address", ["http", "99999", "127.0.0.1:"])
def test_bad_address_is_refused(local, address):
    local.tasks("app.task(name='noop')(lambda: None)")
    done = local.sooner("worker", "shop:app", "--health", address, check=False)
    assert "--health takes PORT or HOST:PORT" in done.stderr


def test_a_reloading_worker_stops_when_its_watcher_is_killed(local):
    workers = local.tasks("@app.task\ndef ping(): pass").app.store.workers
    watcher = local.worker("--reload")
    wait_for(workers.live)
    watcher.kill()
    wait_for(lambda: not workers.live())


def test_reload_runs_new_code_and_outlives_a_syntax_error(local):
    source = """
        from sooner.worker import supervisor
        supervisor.SIGN_OFF_SECONDS = 30  # so that it ends its lease however slow the machine is

        @app.task
        def version():
            return {}
    """
    shop = local.tasks(source.format(1))
    worker = local.worker("--reload")
    assert shop.version.enqueue().result(30) == 1
    (local.folder / "shop.py").write_text("def (")
    wait_for(lambda: "Waiting for a file to change" in worker.log)
    shop = local.tasks(source.format(2))
    assert shop.version.enqueue().result(30) == 2
    worker.send_signal(signal.SIGTERM)
    assert worker.wait(30) == 0
    assert not shop.app.store.workers.live()


def test_pooled_process_does_not_keep_waking_the_supervisor(local):
    shop = local.tasks("""
        from sooner.worker.child.channel import Channel, Heartbeat

        def send_and_note(channel, message, send=Channel.send):
            if isinstance(message, Heartbeat):
                note("beats", os.getpid())
            send(channel, message)

        if "pytest" not in sys.modules:
            Channel.send = send_and_note

        @app.task(process=True)
        def work(): return os.getpid()
    """)
    local.worker()
    pid = str(shop.work.enqueue().result(30))
    beats = len(local.notes("beats"))
    wait_for(lambda: len(local.notes("beats")) >= beats + 2)
    assert local.notes("beats").count(pid) == 1
