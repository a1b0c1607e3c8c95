"""The manual's examples run as they are written, beside a real worker."""

import re
import shlex
import subprocess
import sys
from collections import defaultdict
from contextlib import closing
from pathlib import Path

import pytest

from tests.project import Project
from tests.servers import wait_for

ROOT = Path(__file__).parent.parent
NEEDS_MORE = ("worker", "serve", "copy", "demo", "simulate")  # a terminal, a server or a file


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def python(project, *arguments):
    command = [sys.executable, "-B", *arguments]
    done = subprocess.run(
        command, cwd=project.folder, env=project.env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def follow(page, project):
    """A block that starts with a file's name is part of that file. The others are one script."""
    files = defaultdict(str)
    for block in blocks(page, "python"):
        name = re.match(r"# (\w+\.py)\n", block)
        files[name[1] if name else "script.py"] += block + "\n"
    for name, text in files.items():
        (project.folder / name).write_text(text)
    project.worker(app="tasks:app")
    python(project, "script.py")
    if "test_tasks.py" in files:
        python(project, "-m", "pytest", "--disable-plugin-autoload", "test_tasks.py")
    for line in "".join(blocks(page, "sh")).splitlines():
        words = shlex.split(line, comments=True)
        if words[:1] == ["sooner"] and words[1] not in NEEDS_MORE:
            project.sooner(*words[1:])


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/steps.md",
        "docs/quickstart.md",
        "docs/tasks.md",
        "docs/control.md",
        "docs/time.md",
        "docs/tenants.md",
        "docs/forecasts.md",
        "docs/hooks.md",
    ],
)
def test_page_can_be_followed(page, local):
    follow(page, local)


def test_auto_page_can_be_followed_and_learns_what_it_says(local):
    follow("docs/auto.md", local)
    wait_for(lambda: "the length of pages" in local.sooner("status").stdout, every=0.5)


def test_transactions_page_can_be_followed(tmp_path, postgres, postgres_url):
    with closing(Project(tmp_path, postgres_url)) as project:
        project.env["DATABASE_URL"] = postgres.url.replace("postgresql:", "postgresql+psycopg:")
        follow("docs/transactions.md", project)


def test_example_runs(local):
    (local.folder / "thumbnails.py").write_text((ROOT / "examples/thumbnails.py").read_text())
    local.worker(app="thumbnails:app")
    assert "['small-poster.jpg', 'small-cat.jpg'," in python(local, "thumbnails.py")


def test_links_between_pages_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
