"""A user's project in a temporary folder: a module of tasks, real workers, the real command."""

import importlib.util
import os
import shutil
import subprocess
import sys
import textwrap
from contextlib import suppress

import psutil

from tests.servers import wait_for

PRELUDE = '''\
import asyncio, os, pathlib, signal, sys, time
import sooner

app = sooner.App({url!r}{options})
HERE = pathlib.Path(__file__).parent


def note(name, text=""):
    """Leave a line that the test can read with `project.notes(name)`."""
    with (HERE / f"{{name}}.notes").open("a") as file:
        file.write(f"{{text}}\\n")


def until(name):
    """Block until the test calls `project.allow(name)`."""
    while not (HERE / f"{{name}}.allowed").exists():
        time.sleep(0.005)


async def auntil(name):
    while not (HERE / f"{{name}}.allowed").exists():
        await asyncio.sleep(0.005)

'''


class Worker(subprocess.Popen):
    def __init__(self, command, log, **options):
        self._log = log
        with log.open("wb") as file:
            super().__init__(command, stdout=file, stderr=subprocess.STDOUT, **options)

    @property
    def log(self):
        return self._log.read_text()

    def children(self):
        return psutil.Process(self.pid).children(recursive=True)

    def destroy(self):
        children = self.children() if self.poll() is None else []
        self.kill()
        self.wait()
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.kill()


class Project:
    def __init__(self, folder, url):
        self.folder = folder
        self.url = url
        self.module = None
        self.workers = []
        self.env = {**os.environ, "SOONER_URL": url, "COLUMNS": "200"}

    def tasks(self, source, **app_options):
        """Write the module `shop`, with `app` and PRELUDE's helpers defined, and import it."""
        options = "".join(f", {name}={value!r}" for name, value in app_options.items())
        path = self.folder / "shop.py"
        path.write_text(PRELUDE.format(url=self.url, options=options) + textwrap.dedent(source))
        # Python would trust the old bytecode if the size and the second were the same.
        shutil.rmtree(self.folder / "__pycache__", ignore_errors=True)
        spec = importlib.util.spec_from_file_location("shop", path)
        self.module = sys.modules["shop"] = importlib.util.module_from_spec(spec)
        exec(compile(path.read_text(), path, "exec"), vars(self.module))  # and no stale bytecode
        return self.module

    def worker(self, *options, app="shop:app"):
        """Start `sooner worker`, and return once it has registered."""
        return self.fleet(1, *options, app=app)[0]

    def fleet(self, count, *options, app="shop:app"):
        """Start several workers at once, and return them once all have registered."""
        command = [sys.executable, "-B", "-m", "sooner", "worker", app, *map(str, options)]
        for _ in range(count):
            log = self.folder / f"worker-{len(self.workers)}.log"
            self.workers.append(Worker(command, log, cwd=self.folder, env=self.env))
        started = self.workers[-count:]
        wait_for(lambda: all("slot(s)" in w.log or w.poll() is not None for w in started))
        return started

    def drain(self, *options):
        """Run a worker until nothing is ready or running, and return its log."""
        worker = self.worker("--burst", *options)
        assert worker.wait(90) == 0, worker.log
        return worker.log

    def sooner(self, *arguments, check=True, **options):
        command = [sys.executable, "-B", "-m", "sooner", *map(str, arguments)]
        done = subprocess.run(
            command, cwd=self.folder, env=self.env, capture_output=True, text=True, **options
        )
        assert not (check and done.returncode), done.stdout + done.stderr
        return done

    def notes(self, name):
        path = self.folder / f"{name}.notes"
        return path.read_text().splitlines() if path.exists() else []

    def allow(self, name):
        (self.folder / f"{name}.allowed").touch()

    def close(self):
        for worker in self.workers:
            worker.destroy()
            print(worker.log[-5000:])  # shown if the test failed
        if self.module is not None:
            self.module.app.close()
            sys.modules.pop("shop", None)
