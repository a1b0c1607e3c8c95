"""Running a release's code on a project, and reading what it left in the store."""

import subprocess
import sys

from tests.project import Project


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
