import psycopg
import pytest

from sooner.store.vacuum import upkeep


@pytest.fixture
def url(postgres_url):
    return postgres_url


@pytest.fixture
def report(postgres, store):
    """A transaction that keeps its snapshot, as a long report does."""
    with psycopg.connect(postgres.url, application_name="monthly report") as connection:
        connection.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        connection.execute("SELECT 1")
        yield connection


@pytest.fixture
def move_on(store, monkeypatch):
    """Write a bookmark and start new generations now, as a worker would within a second."""
    monkeypatch.setattr(upkeep, "MOVE_SECONDS", -1.0)
    monkeypatch.setattr(upkeep, "GENERATION_XIDS", -(10**9))
    return lambda: upkeep.DeadRows(store.db).move_on(0)
