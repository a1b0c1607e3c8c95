"""A Django project on each pairing of database and store."""

from contextlib import closing

import pytest

from tests.integrations.django.sites import Site, postgres_database


@pytest.fixture(scope="session", autouse=True)
def _django():
    pytest.importorskip("django.tasks", reason="Django 6 is not installed; it needs Python 3.12")


@pytest.fixture(scope="module", params=["sqlite", "postgres", "postgres beside sqlite"])
def live(request, tmp_path_factory):
    """A site with a running worker, which a module's tests share."""
    settings = {}
    if request.param != "sqlite":
        settings["database"] = postgres_database(request.getfixturevalue("postgres"))
    if request.param == "postgres beside sqlite":
        settings["options"] = {"URL": "jobs.db"}
    with closing(Site(tmp_path_factory.mktemp("site"), **settings)) as site:
        site.worker()
        yield site


@pytest.fixture
def make_site(tmp_path):
    sites = []

    def make(**settings):
        sites.append(Site(tmp_path / f"site-{len(sites)}", **settings))
        return sites[-1]

    yield make
    for site in sites:
        site.close()
