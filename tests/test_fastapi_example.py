"""The FastAPI example, under a real server and a real worker."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from tests.project import Worker
from tests.servers import wait_for

ROOT = Path(__file__).parents[1]
EXAMPLE = ROOT / "examples" / "fastapi"
TOKEN = "a-token-for-tests"


@pytest.fixture
def example(project):
    for source in EXAMPLE.glob("*.py"):
        shutil.copy(source, project.folder)
    project.env["SOONER_TOKEN"] = TOKEN
    return project


def start(project, module, *arguments):
    command = [sys.executable, "-m", module, *map(str, arguments)]
    log = project.folder / f"{module}.log"
    project.workers.append(Worker(command, log, cwd=project.folder, env=project.env))
    return project.workers[-1]


def test_request_starts_a_job_and_another_waits_for_it(example):
    server = start(example, "uvicorn", "main:api", "--port", 0, "--timeout-keep-alive", 600)
    address = wait_for(lambda: re.search(r"running on (\S+) ", server.log))[1]
    with httpx.Client(base_url=address, timeout=60, trust_env=False) as client:
        good, empty = (
            client.post("/counts", json={"text": text}).json()["id"] for text in ("a b A", " ")
        )
        assert client.get(f"/counts/{good}?wait=0.01").json() == {"words": None, "state": "ready"}
        assert client.get("/counts/missing").status_code == 404

        start(example, "sooner", "worker", "tasks:app")
        counted, failed = (client.get(f"/counts/{id_}?wait=30").json() for id_ in (good, empty))
        assert counted == {"words": {"a": 2, "b": 1}, "state": "succeeded"}
        assert failed == {"words": None, "state": "failed"}

        assert client.get("/sooner/metrics").status_code == 401
        page = client.get(f"/sooner/?token={TOKEN}", follow_redirects=True)
        assert page.status_code == 200 and 'href="/sooner/' in page.text
        assert client.get("/sooner/metrics").status_code == 200


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
def test_examples_own_test_passes_and_leaves_the_real_store_alone(example):
    command = [sys.executable, "-m", "pytest", "-q", "test_main.py"]
    done = subprocess.run(command, cwd=example.folder, env=example.env, capture_output=True)
    assert b"1 passed" in done.stdout, done.stdout.decode()
    assert not Path(example.url).exists()


def test_code_on_the_page_is_the_examples():
    source = "".join(path.read_text() for path in EXAMPLE.glob("*.py"))
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/fastapi.md").read_text(), re.DOTALL)
    assert blocks and [block for block in blocks if block not in source] == []
