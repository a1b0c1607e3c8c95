"""Starts Python programs with Celery already imported, which is most of their start-up time.

Each is a fork of one server process, and ends as a program that was started afresh would.
"""

import importlib
import json
import os
import runpy
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from tests.servers import wait_for

PRELOADED = """
    celery.apps.worker celery.bin.celery celery.concurrency.prefork celery.worker.consumer
    kombu.transport.pyamqp kombu.transport.redis
"""


class Launcher(subprocess.Popen):
    def __init__(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        command = [sys.executable, "-m", "tests.integrations.celery.launcher"]
        super().__init__(command, cwd=Path(__file__).parents[3], **pipes)

    def start(self, arguments, log, cwd, env):
        """Run `python -m MODULE ...` or `python -c CODE`, with its output in the file `log`."""
        print(json.dumps([arguments, str(log), str(cwd), env]), file=self.stdin, flush=True)
        return Launched(int(self.stdout.readline()), log)


class Launched:
    """The part of `tests.project.Worker` that these tests use."""

    def __init__(self, pid, log):
        self.pid, self._log, self._status = pid, log, Path(f"{log}.status")

    @property
    def log(self):
        return self._log.read_text()

    def poll(self):
        status = self._status.read_text()
        return int(status) if status else None

    def wait(self, seconds):
        wait_for(lambda: self.poll() is not None, seconds)
        return self.poll()

    def terminate(self):
        os.kill(self.pid, signal.SIGTERM)

    def destroy(self):
        with suppress(psutil.NoSuchProcess):
            if self.poll() is None:
                parent = psutil.Process(self.pid)
                for process in (parent, *parent.children(recursive=True)):
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
        self.wait(60)


def serve():
    """Fork twice for each request: once to wait for the exit status, and once for the program."""
    for name in PRELOADED.split():
        importlib.import_module(name)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for request in sys.stdin:
        arguments, log, cwd, env = json.loads(request)
        if os.fork():
            continue
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        output, status = os.open(log, os.O_WRONLY | os.O_CREAT), Path(f"{log}.status")
        status.touch()
        if pid := os.fork():
            print(pid, flush=True)
            status.write_text(str(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])))
            os._exit(0)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.chdir(cwd)
        os.environ.update(env)
        sys.path[0], sys.argv = cwd, arguments[1:]
        if arguments[0] == "-m":
            return runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
        return exec(arguments[1], {"__name__": "__main__"})
    return None


if __name__ == "__main__":
    serve()
