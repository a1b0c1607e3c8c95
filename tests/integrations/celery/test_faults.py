"""A store that is away, locked or full costs records, and never a task."""

import signal
import textwrap
from contextlib import closing, contextmanager, suppress

import psutil
import pytest

from sooner.store import open_store
from tests.conftest import or_skip
from tests.servers import Postgres, wait_for

TASKS = """
    @app.task
    def work(name):
        if (pid := os.fork()) == 0:  # a fork waits for an ordinary store's open sessions
            os._exit(0)
        os.waitpid(pid, 0)
        note("done", name)
"""


@contextmanager
def frozen(server):
    postmaster = psutil.Process(int((server.folder / "data/postmaster.pid").read_text().split()[0]))

    def send(number):
        for process in (postmaster, *postmaster.children()):
            with suppress(psutil.NoSuchProcess):  # its client has just left
                process.send_signal(number)

    send(signal.SIGSTOP)
    try:
        yield
    finally:
        send(signal.SIGCONT)


def test_tasks_run_while_the_store_is_locked_and_are_recorded_afterwards(shop):
    shop.tasks(TASKS, "mode='routing'", exit_patience=0.1)
    shop.worker("--concurrency", 1)
    with shop.store.db.transaction():
        log = shop.run("""
            work.delay("first")
            time.sleep(0.2)  # so that every process is waiting for the lock
            work.delay("second")
        """)
        wait_for(lambda: shop.notes("done") == ["first", "second"])
    assert "2 event(s) went unrecorded" in log
    wait_for(lambda: shop.count("succeeded") == 2)


def test_tasks_run_while_postgresql_is_frozen_or_down(shop):
    with or_skip(), Postgres() as server:
        shop.env["SOONER_URL"] = server.url.replace("postgres@", "postgres:hunter2@")
        shop.tasks(TASKS, "mode='routing'", quiet=0.3)
        worker = shop.worker("--pool", "solo")
        with closing(open_store(server.url)) as store:
            wait_for(store.workers.live)
        with frozen(server):
            shop.run("work.delay('frozen'); os._exit(0)")
            wait_for(lambda: shop.notes("done") == ["frozen"])
        server.stop()
        shop.run("work.delay('down'); os._exit(0)")
        wait_for(lambda: len(shop.notes("done")) == 2 and "cannot record tasks" in worker.log)
        server.start()
        with closing(open_store(server.url)) as store:
            wait_for(lambda: store.jobs.counts()["succeeded"] == 2)
        wait_for(lambda: "recording again" in worker.log)
        assert "hunter2" not in worker.log


@pytest.mark.parametrize(
    "patch",
    ["import eventlet; eventlet.monkey_patch()", "from gevent import monkey; monkey.patch_all()"],
    ids=["eventlet", "gevent"],
)
def test_green_threads_run_while_the_sidecar_connects_to_a_silent_server(shop, patch):
    shop.tasks(TASKS)
    script = f"""
        {patch}
        import os, socket
        server = socket.create_server(("127.0.0.1", 0))
        port = server.getsockname()[1]
        os.environ["SOONER_URL"] = f"postgresql://127.0.0.1:{{port}}/x?connect_timeout=3600"
        from shop import work
        work.delay("first")
        connection, _ = server.accept()
        assert connection.recv(1)  # the sidecar now waits for an answer
        work.delay("second")
        os._exit(0)
    """
    shop.python("-c", textwrap.dedent(script))


def test_a_child_forked_in_an_outage_does_not_hold_up_its_replacement(shop):
    shop.tasks(TASKS, exit_patience=3600, quiet=0.3)
    with shop.store.db.transaction():
        log = shop.run("""
            import logging, multiprocessing
            said = []
            logging.getLogger("sooner.celery").addFilter(lambda record: said.append(1) or True)
            work.delay("parent")
            while not said:
                time.sleep(0.01)
            child = multiprocessing.get_context("fork").Process(target=work.delay, args=["child"])
            os.register_at_fork(after_in_child=lambda: setattr(sidecar, "QUIET_SECONDS", 3600))
            child.start()
            child.join(30)
            child.kill()
            os._exit(child.exitcode != 0)
        """)
    assert "1 event(s) went unrecorded" in log


def test_a_full_store_holds_a_bounded_backlog_and_says_what_was_dropped(shop):
    shop.tasks(TASKS)
    shop.store.close()
    script = """
        import logging, resource
        from shop import *

        sidecar.MAX_WAITING, sidecar.BATCH, sidecar.QUIET_SECONDS = 20, 20, 0
        said = []
        logging.getLogger("sooner.celery").addFilter(lambda record: said.append(1) or True)
        _, most = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1, most))  # no file can grow
        for number in range(200):
            work.delay(number)
        while not said:
            time.sleep(0.01)
        resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))
    """
    log = shop.python("-c", textwrap.dedent(script))  # It logs to a pipe, which is no file.
    assert log.count("cannot record tasks") == 1
    assert 20 <= shop.count("ready") <= 40
    assert f"{200 - shop.count('ready')} event(s) were dropped" in log


def test_a_store_that_cannot_be_opened_is_named_once(shop):
    shop.env["SOONER_URL"] = str(shop.folder / "missing" / "sooner.db")
    shop.tasks(TASKS, quiet=0.3)
    log = shop.run("work.delay('a'), work.delay('b')")
    assert log.count("cannot record tasks") == 1
    assert "its folder does not exist" in log
    assert "Traceback" not in log
