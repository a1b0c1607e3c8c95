from contextlib import closing

import pytest

import sooner


@pytest.fixture
def app(url):
    with closing(sooner.App(url)) as app:
        yield app


@pytest.fixture
def embedded(sqlite_url):
    """An app on SQLite alone, for behaviour that the store has no part in."""
    with closing(sooner.App(sqlite_url)) as app:
        yield app
