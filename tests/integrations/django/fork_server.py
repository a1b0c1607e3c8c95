"""Running a site's scripts in forks of one process, which has imported Django only once.

It has read no settings, so each fork is as good as a new interpreter, and starts far sooner.
"""

import atexit
import gc
import json
import os
import runpy
import subprocess
import sys
from functools import cache
from importlib import import_module
from pathlib import Path

PRELOADED = """
    django.core.management.commands.migrate django.db.backends.sqlite3.base django.db.models
    django.test psycopg sooner.client.app sooner.store.engines.postgres.engine
    sooner.store.engines.sqlite.engine sooner.store.maintenance.upkeep
"""


@cache
def _server():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    server = subprocess.Popen([sys.executable, __file__], text=True, **pipes)
    atexit.register(server.communicate)
    return server


def run(folder, env, *argv):
    """Do as `python ARGV` would in the folder, check that it succeeds, and return its output."""
    server = _server()
    try:
        print(json.dumps([str(folder), env, argv]), file=server.stdin, flush=True)
        status = int(server.stdout.readline())
    except BaseException:  # its late answer must not pass for that of the next script
        server.kill()
        _server.cache_clear()
        raise
    stdout, stderr = ((folder / f"script.{name}").read_text() for name in ("out", "err"))
    assert status == 0, stdout + stderr
    return stdout


def _become_script(folder, env, argv):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    sys.path[0], sys.argv = folder, argv
    for fd, name, mode in ((0, os.devnull, "r"), (1, "script.out", "w"), (2, "script.err", "w")):
        with Path(name).open(mode) as file:
            os.dup2(file.fileno(), fd)
    runpy.run_path(argv[0], run_name="__main__")


if __name__ == "__main__":
    for module in PRELOADED.split():
        import_module(module)
    gc.freeze()
    for line in sys.stdin:
        if not (pid := os.fork()):
            _become_script(*json.loads(line))
            break
        print(os.waitpid(pid, 0)[1], flush=True)
