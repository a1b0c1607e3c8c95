from contextlib import closing

import pytest

from tests.insight.fleet import Fleet


@pytest.fixture
def fleet(store, monkeypatch):
    with closing(Fleet(store, monkeypatch)) as fleet:
        yield fleet
