"""Real brokers, each on free loopback ports with its data in a temporary folder."""

import os
import secrets
import shutil
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

from tests.servers import free_port, listening, program, server_folder, wait_for


class Broker:
    """Programs that run, in process groups of their own, for as long as a `with` block."""

    def __enter__(self):
        self.folder = server_folder()
        self._processes = []
        try:
            self._start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for process in reversed(self._processes):
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        shutil.rmtree(self.folder)

    def _start(self):
        raise NotImplementedError

    def _serve(self, port, *command, env=None):
        log = self.folder / f"{Path(command[0]).name}.log"
        with log.open("wb") as file:
            process = subprocess.Popen(
                list(map(str, command)),
                cwd=self.folder,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        self._processes.append(process)
        wait_for(lambda: listening(port) or process.poll() is not None, 150, every=0.05)
        assert process.poll() is None, log.read_text()


class Redis(Broker):
    """Keeps nothing on disk, unless told to: `Redis("--appendonly", "yes")`."""

    def __init__(self, *options):
        self._program = program("redis-server")
        self._options = options
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"

    def _start(self):
        address = ("--bind", "127.0.0.1", "--port", self.port)
        self._serve(self.port, self._program, *address, "--save", "", *self._options)


class RabbitMQ(Broker):
    def __init__(self):
        # What Debian puts on the path switches to the system's user, folders and cookie.
        debian = Path("/usr/lib/rabbitmq/bin/rabbitmq-server")
        self._program = debian if debian.exists() else program("rabbitmq-server")
        self._epmd = program("epmd")
        self.port = free_port()
        self.url = f"amqp://guest:guest@127.0.0.1:{self.port}//"

    def _start(self):
        folder, epmd_port = self.folder, free_port()
        self._serve(epmd_port, self._epmd, "-address", "127.0.0.1", "-port", epmd_port)
        (folder / "plugins").write_text("[].\n")
        (folder / "rabbitmq.conf").write_text(
            f"listeners.tcp.1 = 127.0.0.1:{self.port}\n"
            "distribution.listener.interface = 127.0.0.1\n"
        )
        env = {
            "PATH": os.environ["PATH"],
            "LANG": "C.UTF-8",
            "HOME": folder,
            "ERL_EPMD_PORT": epmd_port,
            "RABBITMQ_NODENAME": f"test-{secrets.token_hex(4)}@localhost",
            "RABBITMQ_DIST_PORT": free_port(),
            "RABBITMQ_CONF_ENV_FILE": folder / "none",
            "RABBITMQ_CONFIG_FILE": folder / "rabbitmq.conf",
            "RABBITMQ_ADVANCED_CONFIG_FILE": folder / "none.config",
            "RABBITMQ_ENABLED_PLUGINS_FILE": folder / "plugins",
            "RABBITMQ_MNESIA_BASE": folder / "data",
            "RABBITMQ_LOG_BASE": folder / "logs",
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": (
                "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}"
            ),
        }
        self._serve(self.port, self._program, env={k: str(v) for k, v in env.items()})
