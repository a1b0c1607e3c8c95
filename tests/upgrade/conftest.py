"""Sooner 0.1 itself, out of the repository's history, to run beside today's code."""

import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from tests.project import Project

RELEASE = "4cf50ea"


@pytest.fixture(scope="session")
def release_source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    try:
        command = ["git", "archive", "--output", folder / "src.tar", RELEASE, "src"]
        subprocess.run(command, cwd=Path(__file__).parents[2], check=True, capture_output=True)
    except (FileNotFoundError, subprocess.CalledProcessError):
        pytest.skip(f"git has no commit {RELEASE} here: this needs a clone with its history")
    subprocess.run(["tar", "-xf", "src.tar"], cwd=folder, check=True)
    return folder / "src"


@pytest.fixture
def release(project, release_source):
    """The same project and store, with its commands and workers run by the release."""
    with closing(Project(project.folder, project.url)) as release:
        release.env["PYTHONPATH"] = str(release_source)
        yield release
