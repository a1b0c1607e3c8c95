"""A worker as a container's first process."""

import shutil
import signal
import subprocess
import sys
from contextlib import closing

import pytest

from tests.integrations.django.sites import Site
from tests.project import Worker
from tests.servers import wait_for

SLOW_IMPORT = "import time\nprint('importing', flush=True)\ntime.sleep(600)\n"


def terminated_while_importing(owner, *arguments):
    """Start Python as pid 1, send it TERM from outside, and return its exit status."""
    command = ["unshare", "--map-root-user", "--pid", "--fork"]
    if not shutil.which("unshare") or subprocess.call([*command, "true"]):
        # With no namespace, it only believes that it is pid 1. Its status shows if it handled TERM.
        (owner.folder / "sitecustomize.py").write_text("import os\nos.getpid = lambda: 1")
        command = ["env", f"PYTHONPATH={owner.folder}:{owner.env.get('PYTHONPATH', '')}"]
    command += [sys.executable, *arguments]
    worker = Worker(command, owner.folder / "init.log", cwd=owner.folder, env=owner.env)
    owner.workers.append(worker)
    wait_for(lambda: "importing" in worker.log)
    [init] = worker.children() or [worker]
    init.terminate()
    return worker.wait(30)


@pytest.mark.parametrize("command", ["worker", "serve"])
def test_term_ends_pid_1_while_it_imports_the_app(local, command):
    (local.folder / "slow.py").write_text(SLOW_IMPORT)
    status = terminated_while_importing(local, "-m", "sooner", command, "slow:app")
    assert status == 128 + signal.SIGTERM


def test_term_ends_pid_1_while_django_imports_the_models(tmp_path):
    pytest.importorskip("django.tasks", reason="Django 6 is not installed; it needs Python 3.12")
    with closing(Site(tmp_path, migrate=False)) as site:
        site.write("lab/models.py", SLOW_IMPORT)
        status = terminated_while_importing(site, "manage.py", "sooner", "worker")
    assert status == 128 + signal.SIGTERM
