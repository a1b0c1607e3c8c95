"""The manual's examples run as they are written, beside a real worker."""

import inspect
import json
import re
import shlex
import subprocess
import sys
from collections import defaultdict
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit

import click
import pytest

import sooner
from sooner.cli import main
from sooner.client.options import JobOptions, TaskOptions
from tests.conftest import or_skip
from tests.project import Project
from tests.servers import program, wait_for
from tests.web import serving

ROOT = Path(__file__).parent.parent
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]
NEEDS_MORE = ("worker", "serve", "copy", "demo")  # a terminal or a server


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def commands(page):
    """Yield the arguments of each `sooner` command in the page's shell blocks."""
    for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
        words = shlex.split(line, comments=True)
        if words[:1] == ["sooner"]:
            yield words[1:]


def is_plain_how_to(page):
    has_tasks = any(block.startswith("# tasks.py") for block in blocks(page, "python"))
    return has_tasks and page not in ("docs/auto.md", "docs/transactions.md")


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
    for words in commands(page):
        if words[0] not in NEEDS_MORE:
            project.sooner(*words)


@pytest.mark.parametrize("page", [page for page in PAGES if is_plain_how_to(page)])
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


def test_http_page_takes_a_job_from_submit_to_result(local):
    with or_skip():
        program("curl")
    [script] = blocks("docs/http.md", "bash")
    _, link = serving.command(local)
    script = script.replace("127.0.0.1:8710", urlsplit(link).netloc)
    env = {**local.env, "SOONER_TOKEN": serving.TOKEN, "no_proxy": "127.0.0.1"}
    answers = subprocess.check_output(["bash", "-e", "-c", script], env=env, text=True)
    assert json.loads(answers.splitlines()[-1])["result"] == "a.small.jpg"


def test_dashboard_page_mounts_the_site(local, monkeypatch):
    monkeypatch.setenv("SOONER_TOKEN", serving.TOKEN)
    local.tasks("")
    [code], names = blocks("docs/dashboard.md", "python"), {}
    exec(code, names)
    with serving.in_thread(names["api"]) as address, serving.Client(address) as client:
        assert client.get("/queue/v1/status").status_code == 200


def command_named(words):
    """Return the command that the first words name, and the rest of them."""
    command = main
    while isinstance(command, click.Group) and words:
        command, words = command.get_command(click.Context(command), words[0]), words[1:]
    return command, words


def test_every_command_in_the_manual_exists_and_takes_its_options():
    for page in PAGES:
        for words in commands(page):
            command, rest = command_named(words)
            assert command, f"{page}: {words}"
            command.make_parser(click.Context(command)).parse_args(rest)


def test_reference_names_every_public_name_option_and_command():
    code = " ".join(re.findall(r"`([^`]+)`", (ROOT / "docs/reference.md").read_text()))
    names = {
        *sooner.__all__,
        *inspect.signature(sooner.App).parameters,
        *TaskOptions.__annotations__,
        *JobOptions.__annotations__,
        *(option.opts[0] for option in command_named(["worker"])[0].params),
    }
    for group in (main, command_named(["jobs"])[0], command_named(["schedules"])[0]):
        names.update(group.list_commands(click.Context(group)))
    assert names - set(re.findall(r"[\w-]+", code)) == set()


def anchors(path):
    prose = re.sub(r"^```.*?^```", "", path.read_text(), flags=re.M | re.S)
    headings = re.findall(r"^#+ (.*)", prose, re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_between_pages_lead_somewhere():
    pages = [ROOT / page for page in [*PAGES, "CHANGELOG.md"]]
    for page in [*pages, *ROOT.glob("examples/*/*.md")]:
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name} links to {file}"
            assert not anchor or anchor in anchors(target), f"{page.name} links to {file}#{anchor}"


def test_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page for page in PAGES[1:] if f"({page})" not in readme] == []
