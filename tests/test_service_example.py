"""The example service: its own tests on both stores, and its trace across real processes."""

import json
import re
import secrets
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import httpx
import psycopg
import pytest

from tests.project import Project, Worker
from tests.servers import wait_for

EXAMPLE = Path(__file__).parents[1] / "examples" / "service"


@pytest.fixture
def database(postgres):
    name = f"shop_{secrets.token_hex(6)}"
    with psycopg.connect(postgres.url, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    return f"postgresql+asyncpg://postgres@127.0.0.1:{postgres.port}/{name}"


@pytest.fixture
def example(tmp_path):
    for source in EXAMPLE.glob("*.py"):
        shutil.copy(source, tmp_path)
    with closing(Project(tmp_path, "")) as project:
        ambient = ("OTEL_", "TEST_DATABASE_URL")
        project.env = {k: v for k, v in project.env.items() if not k.startswith(ambient)}
        yield project


@pytest.mark.parametrize("engine", ["sqlite", "postgres"])
def test_its_own_tests_pass(example, engine, request):
    if engine == "postgres":
        example.env["TEST_DATABASE_URL"] = request.getfixturevalue("database")
    command = [sys.executable, "-m", "pytest", "-q", "--disable-plugin-autoload"]
    done = subprocess.run(command, cwd=example.folder, env=example.env, capture_output=True)
    assert b"3 passed" in done.stdout and not done.stderr, (done.stdout + done.stderr).decode()


def test_one_trace_runs_through_the_server_and_a_worker(example, database):
    example.env |= {"DATABASE_URL": database, "SOONER_URL": database}
    command = [sys.executable, "-m", "uvicorn", "main:api", "--port", "0"]
    server = Worker(command, example.folder / "server.log", cwd=example.folder, env=example.env)
    example.workers.append(server)
    address = wait_for(lambda: re.search(r"running on (\S+) ", server.log))[1]
    headers = {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01"}
    with httpx.Client(base_url=address, timeout=60, trust_env=False) as client:
        client.post("/acme/orders", json={"address": "here"}, headers=headers).raise_for_status()
        client.post("/zeta/orders", json={"address": ""}).raise_for_status()
    worker = example.worker("--burst", "--processes", 1, app="shop:app")
    assert worker.wait(90) == 0

    spans = map(json.loads, re.findall(r"^\{\n.*?^\}", worker.log, re.M | re.S))
    traced = {span["name"] for span in spans if span["context"]["trace_id"] == f"0x{'a' * 32}"}
    assert traced == {"process default", "send mail", "process mail"}
    assert "mailed acme" in worker.log and "shop.ship for zeta failed" in worker.log
