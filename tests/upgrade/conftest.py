"""Sooner's releases themselves, out of the repository's history, to run beside today's code."""

from contextlib import closing

import pytest

from tests.upgrade.releases import export, run_by


@pytest.fixture(scope="module")
def release_source(request, tmp_path_factory):
    """The source of the release that the test's module names as `RELEASE`."""
    return export(request.module.RELEASE, ["src"], tmp_path_factory.mktemp("release")) / "src"


@pytest.fixture
def release(project, release_source):
    with closing(run_by(release_source, project)) as release:
        yield release
