import secrets

import psycopg
import pytest

from tests.conftest import or_skip
from tests.servers import PgBouncer


@pytest.fixture(scope="session")
def pooler(postgres):
    with or_skip(), PgBouncer(postgres) as pooler:
        yield pooler


@pytest.fixture(params=["direct", "pooled"])
def server(request, postgres):
    """The shared server, reached directly or through PgBouncer."""
    return postgres if request.param == "direct" else request.getfixturevalue("pooler")


@pytest.fixture
def schema():
    return f"test_{secrets.token_hex(6)}"


@pytest.fixture
def admin(postgres):
    with psycopg.connect(postgres.url, autocommit=True) as connection:
        yield connection
