import pytest

from tests.store.driver import Driver


@pytest.fixture
def jobs(store):
    return Driver(store)
