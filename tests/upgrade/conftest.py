"""Sooner's releases themselves, out of the repository's history, to run beside today's code."""

import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from tests.upgrade.releases import run_by

COMMITS = {"0.1": "4cf50ea", "0.2": "736ba5b"}


@pytest.fixture(scope="module")
def release_source(request, tmp_path_factory):
    """The source of the release that the test's module names as `RELEASE`."""
    folder, commit = tmp_path_factory.mktemp("release"), COMMITS[request.module.RELEASE]
    try:
        command = ["git", "archive", "--output", folder / "src.tar", commit, "src"]
        subprocess.run(command, cwd=Path(__file__).parents[2], check=True, capture_output=True)
    except (FileNotFoundError, subprocess.CalledProcessError):
        pytest.skip(f"git has no commit {commit} here: this needs a clone with its history")
    subprocess.run(["tar", "-xf", "src.tar"], cwd=folder, check=True)
    return folder / "src"


@pytest.fixture
def release(project, release_source):
    with closing(run_by(release_source, project)) as release:
        yield release
