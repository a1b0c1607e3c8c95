from contextlib import closing

import pytest

import sooner


@pytest.fixture
def app(sqlite_url):
    with closing(sooner.App(sqlite_url)) as app:
        yield app


@pytest.fixture
def stored_app(url):
    """An app on each engine in turn."""
    with closing(sooner.App(url)) as app:
        yield app
