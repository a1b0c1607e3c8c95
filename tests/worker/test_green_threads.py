"""A producer may run under gevent. A worker needs real threads, and says so as it starts."""

import subprocess
import sys
import textwrap

import pytest

GEVENT = "from gevent import monkey; monkey.patch_all()"


@pytest.mark.parametrize(
    ("library", "source"),
    [
        ("gevent", f"if 'pytest' not in sys.modules: {GEVENT}"),
        ("eventlet", "if 'pytest' not in sys.modules: import eventlet; eventlet.monkey_patch()"),
        ("gevent", f"@app.on_startup\ndef patch(): {GEVENT}"),
    ],
)
def test_worker_refuses_to_start_on_green_threads(local, library, source):
    job = local.tasks(f"{source}\n@app.task\ndef work(): ...").work.enqueue()
    done = local.sooner("worker", "shop:app", "--burst", check=False, timeout=20)
    assert done.returncode and f"{library} has patched" in done.stderr
    assert job.refresh().attempts == 0


def test_server_refuses_to_start_on_green_threads(local):
    local.tasks(f"if 'pytest' not in sys.modules: {GEVENT}")
    done = local.sooner("serve", "shop:app", "--port", "0", check=False, timeout=20)
    assert done.returncode and "gevent has patched" in done.stderr


@pytest.mark.parametrize("before", ["pass", "import shop", "import shop; shop.work.enqueue(0)"])
def test_producer_gets_results_though_gevent_patches_after_a_preload(project, before):
    project.tasks("@app.task\ndef work(n: int) -> int: time.sleep(0.05); return n")
    project.worker()
    script = f"""
        import os
        {before}
        if os.fork():  # as gunicorn does with --preload
            os._exit(bool(os.wait()[1]))
        {GEVENT}
        import gevent, shop
        calls = [gevent.spawn(lambda n: shop.work.enqueue(n).result(10), n) for n in range(12)]
        assert [call.get() for call in calls] == list(range(12))
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    subprocess.run(command, cwd=project.folder, env=project.env, check=True, timeout=60)
