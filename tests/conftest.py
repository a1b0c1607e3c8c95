"""Stores on both engines, and a project with real workers."""

import compileall
import secrets
from contextlib import closing, contextmanager

import pytest
from hypothesis import settings

import sooner
from sooner.store import open_store
from tests.project import Project
from tests.servers import NotInstalled, Postgres

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_sessionstart():
    """Cache Sooner's bytecode. Tests run workers with -B, so each would compile it all again."""
    compileall.compile_dir(sooner.__path__[0], quiet=2)


@contextmanager
def or_skip():
    try:
        yield
    except NotInstalled as missing:
        pytest.skip(str(missing))


@pytest.fixture(autouse=True)
def _no_ambient_store(monkeypatch):
    monkeypatch.delenv("SOONER_URL", raising=False)


@pytest.fixture(autouse=True)
def _patient_reads(monkeypatch):
    """`job.result(0)` gives its one read half a second, which a busy machine can overrun."""
    monkeypatch.setattr("sooner.client.job.READ_SECONDS", 10.0)


@pytest.fixture(scope="session")
def postgres():
    """A server that tests share. A test that stops one starts its own."""
    with or_skip(), Postgres(fsync=False) as server:
        yield server


@pytest.fixture
def postgres_url(postgres):
    return f"{postgres.url}?schema=test_{secrets.token_hex(6)}"


@pytest.fixture
def sqlite_url(tmp_path):
    return str(tmp_path / "sooner.db")


@pytest.fixture(params=["sqlite", "postgres"])
def url(request):
    """For one engine only: `@pytest.mark.parametrize("url", ["sqlite"], indirect=True)`."""
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture
def store(url):
    with closing(open_store(url)) as store:
        yield store


@pytest.fixture
def app(url):
    with closing(sooner.App(url)) as app:
        yield app


@pytest.fixture
def embedded(sqlite_url):
    """An app on SQLite alone, for behaviour that the store has no part in."""
    with closing(sooner.App(sqlite_url)) as app:
        yield app


@pytest.fixture
def project(tmp_path, url):
    with closing(Project(tmp_path, url)) as project:
        yield project


@pytest.fixture
def local(tmp_path, sqlite_url):
    """A project on SQLite alone, for behaviour that the store has no part in."""
    with closing(Project(tmp_path, sqlite_url)) as project:
        yield project
