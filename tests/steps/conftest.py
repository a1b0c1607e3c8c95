from contextlib import closing

import pytest

import sooner


@pytest.fixture
def app(url):
    with closing(sooner.App(url)) as app:
        yield app
