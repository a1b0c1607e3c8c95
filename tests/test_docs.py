"""The manual's examples run as they are written, beside a real worker.

Blocks that need a framework or a server are tested beside it: `TESTED_ELSEWHERE` says where.
"""

import inspect
import json
import re
import shlex
import shutil
import subprocess
import sys
from collections import defaultdict
from contextlib import chdir, closing
from pathlib import Path
from urllib.parse import urlsplit

import click
import httpx
import pytest
import yaml
from click.testing import CliRunner
from fastapi import FastAPI, Response

import sooner
from sooner.cli import main
from sooner.core.options import JobOptions, TaskOptions
from sooner.web import Site
from tests.conftest import or_skip
from tests.integrations.django.sites import postgres_database
from tests.project import Project
from tests.servers import free_port, program, wait_for
from tests.web import serving

ROOT = Path(__file__).parent.parent
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]
OWN_TEST = (
    "docs/tasks.md",
    "docs/quickstart.md",
    "docs/transactions.md",
    "docs/forecasts.md",
)
TESTED_ELSEWHERE = {
    "docs/celery.md": "tests/integrations/celery/test_shadow.py",
    "docs/dashboard.md": "tests/web/test_docs.py",
    "docs/django.md": "tests/integrations/django/test_project.py",
    "docs/fastapi.md": "tests/test_fastapi_example.py",
    "docs/simulate.md": "tests/traces/test_history.py",
    "docs/diagnose.md": "tests/insight/report/test_stored.py",
}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def commands(page):
    """Yield the arguments of each `sooner` command in the page's shell blocks."""
    for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
        words = shlex.split(line, comments=True)
        if words[:1] == ["sooner"]:
            yield words[1:]


def has_tasks(page):
    return any(block.startswith("# tasks.py") for block in blocks(page, "python"))


def run(project, words):
    """Run a command in this process, which saves starting an interpreter for each."""
    with chdir(project.folder):
        result = CliRunner(env={"SOONER_URL": project.url, "COLUMNS": "200"}).invoke(main, words)
    assert result.exit_code == 0, (words, result.output, result.exception)
    return result.output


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
    workers = [words[2:] for words in commands(page) if words[0] == "worker"]
    project.worker(*(workers[0] if workers else ()), app="tasks:app")
    for options in workers[1:]:
        project.worker(*options, app="tasks:app")
    assert all(worker.poll() is None for worker in project.workers)
    python(project, "script.py")
    if "test_tasks.py" in files:
        python(project, "-m", "pytest", "--disable-plugin-autoload", "test_tasks.py")
    for words in commands(page):
        if words[0] not in ("worker", "copy"):  # `copy` is shown with a server that is not there
            run(project, words)


@pytest.mark.parametrize("page", [p for p in PAGES if has_tasks(p) and p not in OWN_TEST])
def test_page_can_be_followed(page, local):
    if page == "docs/secrets.md":
        [line] = blocks(page, "sh")
        made = subprocess.check_output(["sh", "-c", f"{line}echo $SOONER_KEYS"], text=True)
        local.env["SOONER_KEYS"] = made.strip()
    follow(page, local)


def test_no_page_has_python_that_no_test_reads():
    unfollowed = {page for page in PAGES if blocks(page, "python") and not has_tasks(page)}
    assert unfollowed == set(TESTED_ELSEWHERE)
    for page, test in TESTED_ELSEWHERE.items():
        assert Path(page).name in (ROOT / test).read_text()


def test_tasks_page_can_be_followed_and_retries_only_what_may_pass(local):
    local.env["no_proxy"] = "127.0.0.1"
    follow("docs/tasks.md", local)
    site = FastAPI()
    site.get("/{code}")(lambda code: Response(status_code=int(code), headers={"Retry-After": "60"}))
    with serving.in_thread(site) as address, closing(sooner.App(local.url)) as app:
        urls = [f"{address}/200", f"{address}/404", f"{address}/429"]
        jobs = app.remote("tasks.fetch").enqueue_many([(url,) for url in urls])
        expected = ["succeeded", "failed", "scheduled"]
        wait_for(lambda: [job.refresh().state for job in jobs] == expected)
        unreachable = app.remote("tasks.fetch").enqueue(f"http://127.0.0.1:{free_port()}")
        wait_for(lambda: unreachable.refresh().state == "scheduled")


def test_django_pages_commands_run_in_its_example(local):
    pytest.importorskip("django.tasks", reason="Django 6 is not installed; it needs Python 3.12")
    leftovers = shutil.ignore_patterns("*.sqlite3", "sooner.db*")
    shutil.copytree(ROOT / "examples/django", local.folder, dirs_exist_ok=True, ignore=leftovers)
    for line in blocks("docs/django.md", "sh")[-1].splitlines():
        _, *words = shlex.split(line, comments=True)
        python(local, *words, *["--burst"] * ("worker" in words))


def test_quickstart_can_be_followed_and_its_waits_diagnosed(local):
    follow("docs/quickstart.md", local)
    wait_for(lambda: "3 succeeded" in run(local, ["status"]), every=0.1)
    rows = (f"{second},0.5,shop,/cart\n" for second in range(20))
    (local.folder / "tasks.csv").write_text("created,took,service,endpoint\n" + "".join(rows))
    for words in [*commands("docs/diagnose.md"), *commands("docs/simulate.md")]:
        run(local, words)


def test_forecasts_page_can_be_followed_and_its_scalers_find_their_figures(local):
    follow("docs/forecasts.md", local)
    wait_for(lambda: "follows the length of pages" in run(local, ["status"]), every=0.1)
    local.workers[0].destroy()
    [manifests] = blocks("docs/forecasts.md", "yaml")
    _, scaled = yaml.safe_load_all(manifests)
    by_http = scaled["spec"]["triggers"][0]["metadata"]
    series = re.search(r"`max\((.*?)\)`", (ROOT / "docs/forecasts.md").read_text())[1]
    with (
        closing(sooner.App(local.url)) as app,
        closing(Site(app, token=serving.TOKEN)) as site,
        serving.in_thread(site) as address,
        serving.Client(address) as client,
    ):
        app.remote("tasks.render").using(queue="render").enqueue_many([(1, ["page"] * 8)] * 1500)
        answer = client.get(httpx.URL(by_http["url"]).raw_path.decode()).json()
        assert answer[by_http["valueLocation"]] >= 1
        assert series.replace(" ", "") in client.get("/metrics").text


def test_deployment_pages_worker_starts_and_answers_its_probes(local):
    [unit], [pod] = blocks("docs/deployment.md", "ini"), blocks("docs/deployment.md", "yaml")
    [container] = yaml.safe_load(pod)["spec"]["containers"]
    _, _, app, *options = shlex.split(re.search(r"ExecStart=(.*)", unit)[1])
    assert "\nOOMPolicy=continue\n" in unit  # or systemd stops the whole unit
    *_, health, address = container["command"]
    probes = [value["httpGet"] for key, value in container.items() if key.endswith("Probe")]
    assert {probe["port"] for probe in probes} == {int(address.split(":")[1])}
    (local.folder / "tasks.py").write_text(blocks("README.md", "python")[0])
    local.worker(*options, health, port := free_port(), app=app)
    with serving.Client(f"http://127.0.0.1:{port}") as client:
        wait_for(lambda: all(client.get(probe["path"]).is_success for probe in probes))


def test_deployment_pages_store_is_backed_up_restored_and_copied(local, postgres_url):
    page = (ROOT / "docs/deployment.md").read_text()
    backup, restore = map(shlex.split, re.findall(r"`sooner ((?:backup|restore) .+?)`", page))
    [(copy, source, _)] = commands("docs/deployment.md")
    local.url = str(local.folder / source)
    with closing(sooner.App(local.url)) as app:
        job = app.remote("ship").enqueue(order=17)
    for words in (backup, [*restore, "--yes"], [copy, source, postgres_url]):
        run(local, words)
    with closing(sooner.App(postgres_url)) as app:
        assert app.job(job.id).state == "ready"


def test_deployment_pages_dump_is_restored_into_a_new_database_and_over_itself(tmp_path, postgres):
    page = (ROOT / "docs/deployment.md").read_text()
    dump, restore = re.findall(r"`(pg_(?:dump|restore) .+?)`", page)
    old, new = (postgres_database(postgres)["NAME"] for _ in range(2))
    old, new = (postgres.url.removesuffix("postgres") + name for name in (old, new))
    with closing(sooner.App(old)) as app:
        job = app.remote("ship").enqueue(order=17)
    for line, url in [(dump, old), (restore, new), (restore, new)]:
        name, *words = shlex.split(line.replace("URL", url))
        subprocess.run([program(name), *words], cwd=tmp_path, check=True)
    with closing(sooner.App(new)) as app:
        assert app.job(job.id).state == "ready"


def test_keda_recipe_serves_beyond_its_own_pod():
    recipe = (ROOT / "docs/forecasts.md").read_text().partition("## Scale with KEDA")[2]
    line = re.search(r"`sooner (serve.*?)`", recipe)[1]
    command, words = command_named(shlex.split(line))
    assert command.make_context("serve", words).params["host"] == "0.0.0.0"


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


def test_every_file_that_the_architecture_page_names_exists():
    folders = ("src", "tests", "benchmarks")
    files = [path.as_posix() for folder in folders for path in ROOT.glob(f"{folder}/**/*.py")]
    named = re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / "docs/architecture.md").read_text())
    assert len(named) > 50
    assert [name for name in named if not any(f"/{name}" in file for file in files)] == []
