"""Running a release's code on a project, and reading what it left in the store."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.project import Project

COMMITS = {"0.1": "4cf50ea", "0.2": "736ba5b"}


def export(release, paths, folder):
    """Copy files of a release out of the repository's history, and return their folder."""
    commit = COMMITS[release]
    try:
        command = ["git", "archive", "--output", folder / "files.tar", commit, *paths]
        subprocess.run(command, cwd=Path(__file__).parents[2], check=True, capture_output=True)
    except (FileNotFoundError, subprocess.CalledProcessError):
        pytest.skip(f"git has no commit {commit} here: this needs a clone with its history")
    subprocess.run(["tar", "-xf", "files.tar"], cwd=folder, check=True)
    return folder


def run_by(source, project):
    """The same project and store, with its commands and workers run by the release."""
    release = Project(project.folder, project.url)
    release.env["PYTHONPATH"] = str(source)
    return release


def python(release, *arguments):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen(
        [sys.executable, *arguments], cwd=release.folder, env=release.env, **pipes
    )


def run(release, script):
    with python(release, "-c", script) as process:
        try:
            output = process.communicate(timeout=120)[0]
        finally:
            process.kill()
    assert process.returncode == 0
    return output


def rows(store, table, columns="*"):
    with store.db.session() as session:
        return sorted(session.query(f"SELECT {columns} FROM sooner.{table}"), key=repr)
