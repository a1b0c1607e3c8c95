"""A user's Celery project, with real workers and producers on real brokers."""

import secrets
import subprocess
import sys
import textwrap
from contextlib import closing

import pytest

from sooner.core.records import Selection
from sooner.store import open_store
from tests.brokers import RabbitMQ, Redis
from tests.conftest import or_skip
from tests.integrations.celery.launcher import Launcher
from tests.project import Project, Worker
from tests.servers import wait_for

PRELUDE = """\
import os, pathlib, signal, sys, time
from celery import Celery
from sooner.integrations.celery import heartbeat, install, sidecar
from sooner.store.celery import upkeep

sidecar.EXIT_PATIENCE, sidecar.QUIET_SECONDS = {exit_patience}, {quiet}
# Shorter intervals, so that no test waits for one to pass.
sidecar.BEAT, sidecar.MAX_REST = {beat}, max({beat}, 0.2)
heartbeat.CHOICE_SECONDS, heartbeat.RENEW_SECONDS = 0.01, 0.2
upkeep.EXPIRY_GRACE = 0.2
if "worker" in sys.argv:
    from celery.concurrency.asynpool import AsynPool
    from kombu import Connection
    from kombu.transport.redis import Transport

    Transport.brpop_timeout, drain = 0.05, Connection.drain_events
    Connection.drain_events = lambda connection, timeout=None: drain(connection, timeout=0.05)
    AsynPool.timers = property(lambda pool: {{pool.maintain_pool: 0.05}})

app = Celery("shop", broker={broker!r})
HERE = pathlib.Path(__file__).parent
install(app, {options})
app.conf.update(task_default_queue={queue!r}, **{conf!r})


def note(name, text=""):
    with (HERE / f"{{name}}.notes").open("a") as file:
        file.write(f"{{text}}\\n")


def until(name):
    while not (HERE / f"{{name}}.allowed").exists():
        time.sleep(0.005)

"""


class CeleryProject(Project):
    def __init__(self, folder, url, broker, launcher):
        super().__init__(folder, url)
        self.broker = broker
        self.launcher = launcher
        self.queue = f"q{secrets.token_hex(4)}"
        self.env["C_FORCE_ROOT"] = "1"
        self.store = open_store(url)

    def tasks(self, source, options="", exit_patience=60, quiet=60, beat=0.05, **conf):
        """With a long `beat`, a process writes only its first events, and the rest as it exits.

        With a short `quiet`, a mere stall counts as an outage, in which an exit loses events.
        """
        # Workers of other tests share the broker.
        conf["control_exchange"] = self.queue
        times = {"exit_patience": exit_patience, "quiet": quiet, "beat": beat}
        prelude = PRELUDE.format(**vars(self), **times, options=options, conf=conf)
        (self.folder / "shop.py").write_text(prelude + textwrap.dedent(source))

    def worker(self, *options, app="shop"):
        command = ["-m", "celery", "-A", app, "worker", "-l", "info"]
        command += ["--without-mingle", "--without-gossip", *map(str, options)]
        log = self.folder / f"worker-{len(self.workers)}.log"
        if {"eventlet", "gevent"} & set(options):  # These must patch before anything is imported.
            worker = Worker([sys.executable, *command], log, cwd=self.folder, env=self.env)
        else:
            worker = self.launcher.start(command, log, self.folder, self.env)
        self.workers.append(worker)
        wait_for(lambda: " ready." in worker.log or worker.poll() is not None, 90)
        assert worker.poll() is None, worker.log
        return worker

    def run(self, source):
        """Run a producer to its end, and return what it logged."""
        command = ["-c", "from shop import *\n" + textwrap.dedent(source)]
        log = self.folder / f"producer-{len(self.workers)}.log"
        self.workers.append(producer := self.launcher.start(command, log, self.folder, self.env))
        assert producer.wait(120) == 0, producer.log
        return producer.log

    def python(self, *arguments):
        command = [sys.executable, *arguments]
        done = subprocess.run(
            command, cwd=self.folder, env=self.env, capture_output=True, text=True, timeout=120
        )
        assert done.returncode == 0, done.stderr
        return done.stderr

    def job(self, name, state):
        """Wait for the task with this Celery id to be on record in a state."""
        selection = Selection(ids=(f"celery:{name}",), states=(state,))
        return wait_for(lambda: self.store.jobs.find(selection, limit=1), 60, every=0.05)[0]

    def endings(self, name):
        return [attempt.ending for attempt in self.store.jobs.attempts(f"celery:{name}")]

    def count(self, *states):
        return self.store.jobs.count(Selection(states=states))

    def close(self):
        super().close()
        self.store.close()


@pytest.fixture(scope="session")
def redis():
    with or_skip(), Redis() as server:
        yield server


@pytest.fixture(scope="session")
def rabbitmq():
    with or_skip(), RabbitMQ() as server:
        yield server


@pytest.fixture(scope="session")
def launcher():
    with Launcher() as server:
        yield server


@pytest.fixture
def shop(request, tmp_path, launcher):
    """On Redis and SQLite, or on what is asked: `parametrize("shop", ["rabbitmq postgres"])`."""
    broker, engine = getattr(request, "param", "redis sqlite").split()
    url = request.getfixturevalue(f"{engine}_url")
    address = request.getfixturevalue(broker).url
    with closing(CeleryProject(tmp_path, url, address, launcher)) as project:
        yield project
