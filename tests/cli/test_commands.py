"""`sooner status`, `sooner jobs`, and what every command says to bad input."""

import json

import pytest
from click.testing import CliRunner

import sooner
from sooner.cli import COMMANDS, main
from sooner.testing import run_jobs
from tests.servers import free_port


@pytest.fixture
def shop(url):
    app = sooner.App(url)

    @app.task(name="divide", retries=0, size=lambda n, note: n)
    def divide(n: int, note: str = "") -> float:
        if not n:
            raise ValueError(note)
        return 1 / n

    divide.using(id="good", label="acme").enqueue(4)
    divide.using(id="bad").enqueue(0, "\x1b[2J[bold]red")
    divide.using(id="worse", queue="media").enqueue(0)
    divide.using(id="later", delay=3600).enqueue(1)
    run_jobs(app)
    divide.using(id="waiting", label="acme").enqueue(5)
    yield app
    app.close()


@pytest.fixture
def run(url):
    def run(*arguments, status=0):
        done = CliRunner().invoke(main, arguments, env={"SOONER_URL": url}, catch_exceptions=False)
        assert done.exit_code == status, done.output
        return json.loads(done.output) if "--json" in arguments else done.output

    return run


def ids(jobs):
    return {job["id"] for job in jobs}


def test_status_shows_counts_backlog_and_what_was_learned(shop, run):
    now = run("status", "--json")
    assert {s: n for s, n in now["jobs"].items() if n} == {
        "scheduled": 1,
        "ready": 1,
        "succeeded": 1,
        "failed": 2,
    }
    [kind] = [kind for kind in now["kinds"] if kind["label"]]
    assert (kind["ready"], kind["runs"], kind["sizes"]) == (1, 1, [4, 8])
    assert kind["estimate"] == now["queues"][0]["work"] > 0
    assert "No worker is running" in run("status")


def test_jobs_are_listed_and_filtered(shop, run):
    assert len(run("jobs", "--json")) == 5
    assert ids(run("jobs", "list", "--state", "FAILED", "--json")) == {"bad", "worse"}
    assert ids(run("jobs", "--state", "failed", "--queue", "media", "--json")) == {"worse"}
    assert ids(run("jobs", "--label", "acme", "--limit", "1", "--json")) == {"waiting"}
    assert run("jobs", "--task", "' OR 1=1 --") == "No jobs match.\n"


def test_users_text_stays_text_in_the_terminal(shop, run):
    for output in run("jobs"), run("jobs", "show", "bad"):
        assert r"\x1b[2J[bold]red" in output
        assert "\x1b" not in output
    assert "raise ValueError(note)" in output
    assert run("jobs", "show", "good", "--json")["result"] == 0.25


def test_jobs_are_changed_singly_and_in_bulk(shop, run):
    assert run("jobs", "cancel", "later") == "Cancelled 1 job(s).\n"
    assert run("jobs", "retry", "--all") == "Retried 2 job(s).\n"
    assert ids(run("jobs", "--state", "ready", "--json")) == {"bad", "worse", "waiting"}
    assert run("jobs", "cancel", "--queue", "default") == "Cancelled 2 job(s).\n"
    assert run("jobs", "retry", "bad") == "Retried 1 job(s).\n"
    assert run("jobs", "delete", "--state", "cancelled") == "Deleted 2 job(s).\n"
    assert ids(run("jobs", "--json")) == {"good", "bad", "worse"}


def test_change_that_names_nothing_or_a_wrong_job_changes_nothing(shop, run):
    assert "--all" in run("jobs", "cancel", status=2)
    assert "--all" in run("jobs", "cancel", "--label", "", status=2)
    assert "no job 'typo'" in run("jobs", "cancel", "waiting", "typo", status=1)
    assert "has finished" in run("jobs", "cancel", "good", status=1)
    assert shop.job("waiting").state == "ready"


def test_pause_and_resume(shop, run):
    run("jobs", "pause", "--queue", "default")
    assert run_jobs(shop) == []
    assert "default (paused)" in run("status")
    assert "check its name" in run("jobs", "pause", "--task", "typo")
    run("jobs", "resume", "--queue", "default")
    assert [job.id for job in run_jobs(shop)] == ["waiting"]


@pytest.mark.parametrize("command", [["status"], ["jobs"], ["why", "a"], ["report"], ["export"]])
def test_looking_never_creates_a_store(run, command):
    for _ in range(2):
        assert "there is no store" in run(*command, status=1)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(command):
    assert CliRunner().invoke(main, [command, "--help"]).output.startswith("Usage:")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere:app"], "there is no module 'nowhere'"),
        (["shop:ap"], "try shop:app"),
        (["shop:os"], "not a sooner.App"),
        (["broken:app"], "ZeroDivisionError"),
        (["a b"], "expected MODULE:APP"),
        (["shop:app", "--slots", "0"], "--slots"),
        (["shop:app", "--slots", "2", "--reserve", "2"], "at least one"),
        (["shop:app", "--policy", "oracle"], "oracle"),
        (["shop:app", "--url", "shop.py"], "not a Sooner store"),
        (["shop:app", "--url", "postgresql://me:hunter2@127.0.0.1:{port}/db"], "unavailable"),
    ],
    ids=str,
)
def test_worker_names_bad_input_with_no_traceback_and_stores_nothing(local, arguments, message):
    local.tasks("@app.task\ndef ping(): ...")
    (local.folder / "broken.py").write_text("1 / 0")
    done = local.sooner("worker", *(a.format(port=free_port()) for a in arguments), check=False)
    assert done.returncode == 1
    assert message in done.stderr
    assert "Traceback" not in done.stderr
    assert "hunter2" not in done.stderr
    assert not list(local.folder.glob("*.db"))


@pytest.mark.parametrize("reference", ["src/shop/tasks.py", "./src/shop/tasks:app", "shop.tasks"])
def test_a_worker_given_a_path_names_tasks_as_an_import_does(local, reference):
    (package := local.folder / "src" / "shop").mkdir(parents=True)
    (package / "tasks.py").write_text("import sooner\napp = sooner.App()\n@app.task\ndef ping(): 0")
    local.env["PYTHONPATH"] = str(package.parent)  # as an editable install does
    assert "tasks: shop.tasks.ping" in local.sooner("worker", reference, "--burst").stderr


def test_json_holds_a_result_without_its_type_tags(app, run):
    job = app.task(name="pair")(lambda: (1, 2)).enqueue()
    run_jobs(app)
    assert run("jobs", "show", job.id, "--json")["result"] == [1, 2]
    assert run("jobs", "--json")[0]["result"] == [1, 2]
