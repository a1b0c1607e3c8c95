"""Where an app keeps its store, what it calls its tasks, and who may use it."""

import subprocess
import sys
import textwrap
from contextlib import closing

import apsw
import pytest

import sooner
from sooner.testing import run_jobs

SCRIPT = """
import sooner
app = sooner.App()
@app.task
def resize(): ...
print(resize.name, resize.enqueue().state, app.store.location)
"""


def python(*arguments, cwd):
    command = [sys.executable, "-B", *arguments]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True)


def test_name_and_store_are_the_same_however_the_module_is_run(tmp_path):
    package = tmp_path / "shop"
    package.mkdir()
    (package / "__init__.py").touch()
    (package / "media.py").write_text(SCRIPT)
    ways = [("shop/media.py",), ("-m", "shop.media"), ("-c", "import shop.media")]
    runs = [python(*way, cwd=tmp_path) for way in ways]
    assert {run.stdout for run in runs} == {f"shop.media.resize ready {package}/sooner.db\n"}
    assert ["created a Sooner store" in run.stderr for run in runs] == [True, False, False]


def test_app_inside_site_packages_asks_for_a_url(tmp_path):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "media.py").write_text(SCRIPT)
    assert "pass a URL to App()" in python("media.py", cwd=folder).stderr
    assert not (folder / "sooner.db").exists()


def test_environment_names_the_store(monkeypatch, sqlite_url):
    monkeypatch.setenv("SOONER_URL", sqlite_url)
    assert sooner.App().store.location == sqlite_url


@pytest.mark.parametrize(
    "url",
    [
        "redis://:hunter2@127.0.0.1/0",
        "postgresql:/me:hunter2@127.0.0.1/db",
        "postgresql://me:hunter2@@127.0.0.1/db",
        "postgresql://me:hunter2/x@127.0.0.1/db",
        "postgresql://me:hunter2@127.0.0.1/db?colour=red",
        "postgresql://me@127.0.0.1/db&password=hunter2",
        "postgresql://me@127.0.0.1;Password=hunter2",
        "postgresql://me:hunter2%ab@127.0.0.1/db",
        "host=127.0.0.1 password=hunter2",
        ":memory:",
        "tasks",
        "",
    ],
)
def test_bad_url_is_refused_at_once_without_its_password(url):
    with pytest.raises(sooner.StoreError) as error:
        sooner.App(url)
    assert "hunter2" not in str(error.value)


def test_file_that_is_not_a_store_is_refused_and_untouched(tmp_path):
    text, foreign = tmp_path / "notes.txt", tmp_path / "db.sqlite3"
    text.write_text("not a database\n" * 100)
    with apsw.Connection(str(foreign)) as connection:
        connection.execute("CREATE TABLE customer (name)")
    connection.close()
    for path in (text, foreign):
        before = path.read_bytes()
        with pytest.raises(sooner.StoreError, match="not a Sooner store"):
            sooner.App(path).task(name="one")(lambda: 1).enqueue()
        assert path.read_bytes() == before


def test_two_closures_cannot_share_a_name(embedded):
    def sender(channel):
        def send():
            return channel

        return send

    embedded.task(sender("email"))
    with pytest.raises(sooner.InvalidInput, match="two tasks are named"):
        embedded.task(sender("sms"))


def test_deleted_store_accepts_no_more_jobs(embedded, tmp_path):
    task = embedded.task(name="one")(lambda: 1)
    task.enqueue()
    for path in tmp_path.iterdir():
        path.unlink()
    with pytest.raises(sooner.StoreError, match="was deleted"):
        task.enqueue()


def test_whoever_can_use_the_store_can_wake_its_workers(embedded, tmp_path):
    db = embedded.store.db
    db.path.chmod(0o660)
    with closing(db.listen("work")):
        modes = [path.stat().st_mode & 0o777 for path in (db.pipes, *db.pipes.iterdir())]
    assert modes == [0o770, 0o660]


def test_import_loads_no_heavy_library(tmp_path):
    heavy = ["asyncio", "click", "fastapi", "jinja2", "numpy", "psutil", "psycopg", "rich"]
    probe = f"import sooner, sys; print([name for name in {heavy} if name in sys.modules])"
    assert python("-c", probe, cwd=tmp_path).stdout == "[]\n"


def test_enqueue_works_from_threads_forks_and_spawned_processes(project):
    shop = project.tasks("""
        @app.task
        def ping(n: int): ...

        def send(n):
            jobs = [ping.enqueue(n) for _ in range(10)]
            asyncio.run(ping.aenqueue(n))
            assert all(job.refresh().state == "ready" for job in jobs)
    """)
    driver = """
        import multiprocessing, shop
        from concurrent.futures import ThreadPoolExecutor

        if __name__ == "__main__":
            shop.send(0)
            with ThreadPoolExecutor(12) as threads:
                busy = threads.map(shop.send, range(12))
                for method in ("fork", "spawn"):
                    with multiprocessing.get_context(method).Pool(2) as pool:
                        pool.map(shop.send, range(2))
                list(busy)
            shop.send(0)
    """
    (project.folder / "driver.py").write_text(textwrap.dedent(driver))
    done = python("driver.py", cwd=project.folder)
    assert done.returncode == 0, done.stderr
    assert shop.app.store.jobs.counts()["ready"] == 18 * 11


def test_notebook_cell_can_define_its_task_again(embedded):
    names = {"__name__": "notebook", "app": embedded}
    for run in 1, 2:
        cell = f"@app.cron('@midnight')\ndef f():\n    return {run}"
        exec(compile(cell, f"/tmp/ipykernel_1/{run}.py", "exec"), names)
    assert embedded.tasks["notebook.f"]() == 2
    assert [task for _, task in embedded.crons] == [names["f"]]


def test_failed_jobs_are_pruned_only_if_the_app_bounds_them(sqlite_url):
    for options, left in ({}, 3), ({"keep_failed_jobs": 1}, 1), ({"keep_failed_for": 1e-6}, 0):
        with closing(sooner.App(sqlite_url, **options)) as app:
            if not options:
                app.task(name="t", retries=0)(lambda: 1 / 0).enqueue_many([()] * 3)
                run_jobs(app)
            list(app.store.maintenance.prune(app.retention))
            assert app.store.jobs.counts()["failed"] == left


def test_task_has_the_apps_defaults_but_for_the_options_that_it_gives(sqlite_url):
    defaults = {"retries": 5, "queue": "mail", "timeout": 9, "retry_on": iter([OSError])}
    app = sooner.App(sqlite_url, defaults=defaults)
    app.defaults["limits"] = [limit := app.limit("api", concurrency=1)]
    plain = app.task(name="plain")(lambda: None)
    own = app.cron("@daily", name="own", retries=0, timeout=None)(lambda: None)
    assert (plain.config.retries, plain.config.timeout, plain.config.limits) == (5, 9, (limit,))
    assert (own.config.retries, own.config.timeout, own.options["queue"]) == (0, None, "mail")
    assert plain.config.retry_on(OSError()) and own.config.retry_on(OSError())


@pytest.mark.parametrize(
    "defaults", [{"name": "a"}, {"retrys": 1}, {"retries": -1}, {"priority": 101}, ["retries"]]
)
def test_bad_defaults_are_refused_when_the_app_is_made(sqlite_url, defaults):
    with pytest.raises(sooner.InvalidInput, match=next(iter(defaults))):
        sooner.App(sqlite_url, defaults=defaults)
