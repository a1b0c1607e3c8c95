"""Settings, discovery, `manage.py sooner` and Django's test runner."""

import json
import re

import psycopg
import pytest

from tests.integrations.django.sites import BACKEND, EXAMPLE, postgres_database
from tests.servers import wait_for

TASK = "from django.tasks import task\n@task\ndef job(): ...\n"


def test_worker_keeps_to_priorities_and_queues_and_commands_share_its_store(make_site, tmp_path):
    site = make_site(migrate=False)
    mail = site.run("""
        for priority in (-5, 50):
            log.using(priority=priority).enqueue(priority)
        print(log.using(queue_name="mail").enqueue("mail").id)
    """).strip()
    site.drain("--slots", "1", "--queue", "default", "--settings", "mysite.settings")
    assert (site.folder / "lab" / "log").read_text().split() == ["50", "-5"]

    listed = site.manage("sooner", "jobs", "--state", "ready", "--json", cwd=tmp_path).stdout
    assert [job["id"] for job in json.loads(listed)] == [mail]
    assert "lab.tasks.log" in site.manage("sooner", "why", mail).stdout
    assert "`manage.py sooner worker`" in site.manage("sooner", "status").stdout
    assert (site.folder / "sooner.db").exists() and not (tmp_path / "sooner.db").exists()


def test_worker_finds_tasks_by_the_settings_and_never_by_the_store(make_site):
    site = make_site(options={"MODULES": ["listed"]}, migrate=False)
    site.add_settings("INSTALLED_APPS += ['nested']")
    for name in ("listed.py", "viewed.py", "nested/tasks/deep.py", "stray.py"):
        site.write(name, TASK + "open(__name__ + '.imported', 'w').close()")
    site.write("nested/tasks/__init__.py", "")
    site.write("mysite/urls.py", "import viewed\nurlpatterns = []")
    ids = site.run("""
        import listed, viewed, nested.tasks.deep, stray
        for module in (listed, viewed, nested.tasks.deep, stray):
            print(module.job.enqueue().id)
    """).split()
    (site.folder / "stray.imported").unlink()

    site.drain()
    site.run(f"""
        *known, unknown = {ids}
        assert [backend.get_result(id).status for id in known] == ["SUCCESSFUL"] * 3
        assert backend.app.job(unknown).state == "ready"
        with raises(TaskResultDoesNotExist, "stray.job, an unknown task"):
            backend.get_result(unknown)
    """)
    assert not (site.folder / "stray.imported").exists()


def test_task_of_another_backend_can_be_sent_here_and_options_set_defaults(make_site):
    extra = f"""
        TASKS = {{
            "default": {{"BACKEND": "django.tasks.backends.immediate.ImmediateBackend"}},
            "one": {{"BACKEND": {BACKEND!r}, "OPTIONS": {{"URL": BASE_DIR / "one.db"}}}},
            "two": {{"BACKEND": {BACKEND!r}, "OPTIONS": {{"URL": "two.db", "RETRIES": 1}}}},
        }}
        USE_TZ = False
    """
    site = make_site(extra=extra, migrate=False)
    id_ = site.run("""
        print(fail.using(backend="two", run_after=datetime.datetime.now()).enqueue().id)
    """).strip()
    site.worker("--backend", "two")
    site.run(f"""
        result = fail.using(backend="two").get_result({id_!r})
        wait_for(lambda: result.refresh() or result.is_finished)
        assert (result.backend, result.attempts) == ("two", 2)
        assert result.task.run_after <= result.started_at <= datetime.datetime.now()
    """)
    assert not (site.folder / "one.db").exists()


def test_cron_task_runs_with_no_enqueue(make_site):
    site = make_site(options={"MODULES": ["timed"]}, migrate=False)
    site.write("timed.py", """
        from pathlib import Path
        from django.tasks import task
        from sooner.integrations.django import task_options

        @task(takes_context=True, queue_name="mail")
        @task_options(cron="* * * * * *")
        def tick(context):
            Path("ticking").write_text(context.task_result.id)
            Path("ticking").rename("ticked")
    """)  # fmt: skip
    site.worker("--slots", "1")
    wait_for((site.folder / "ticked").exists)
    site.run("""
        result = finished(backend.get_result(open("ticked").read()))
        assert (result.status, result.args, result.task.queue_name) == ("SUCCESSFUL", [], "mail")
    """)


def test_store_is_never_djangos_own_sqlite_file(make_site):
    site = make_site(options={"URL": "alias.db"})
    (site.folder / "alias.db").symlink_to("db.sqlite3")
    before = (site.folder / "db.sqlite3").read_bytes()
    assert "sooner.E001" in site.manage("check", check=False).stderr
    assert "is Django's database" in site.manage("sooner", "status", check=False).stderr
    site.run("""
        with raises(InvalidTaskBackend, "is Django's database 'default'"):
            add.enqueue(1)
    """)
    assert (site.folder / "db.sqlite3").read_bytes() == before


@pytest.mark.parametrize(
    ("settings", "line", "cause"),
    [
        ({"options": {"url": "jobs.db"}}, "worker", "unknown field `url`"),
        ({"options": {"RETRIES": -1}}, "status", "retries must be"),
        ({"options": {"DATABASE": "other"}}, "status", "not in DATABASES"),
        ({"options": {"URL": "redis://:hunter2@localhost"}}, "status", "starts with 'redis:/'"),
        ({"options": {"MODULES": ["absent"]}}, "worker", "absent"),
        ({"extra": "del TASKS"}, "worker", "no entry of TASKS has"),
        (
            {"extra": "TASKS['slow'] = TASKS['default'] | {'OPTIONS': {'RETRIES': 1}}"},
            "worker",
            "share a store but not their OPTIONS",
        ),
        ({}, "worker --queue mial", "choose from default, mail"),
        ({}, "worker --slots 0", "--slots must be"),
    ],
)
def test_mistake_gets_its_cause_and_no_traceback(make_site, settings, line, cause):
    done = make_site(**settings, migrate=False).manage("sooner", *line.split(), check=False)
    assert done.returncode and cause in done.stderr, done.stderr
    assert "Traceback" not in done.stderr and "hunter2" not in done.stderr


def test_backends_that_agree_may_share_a_store(make_site):
    extra = "TASKS['other'] = TASKS['default'] | {'OPTIONS': {'KEEP_FOR': 7 * 86400}}"
    assert "no issues" in make_site(extra=extra, migrate=False).manage("check").stdout


def test_an_enqueue_whose_commit_django_would_not_see_is_refused(make_site):
    make_site(database={"AUTOCOMMIT": False}, migrate=False).run("""
        with transaction.atomic(), raises(InvalidTaskBackend, "has autocommit off"):
            add.enqueue(1)
        transaction.rollback()
        transaction.set_autocommit(True)
        with transaction.atomic():
            result = add.enqueue(1)
        assert backend.app.job(result.id).state == "ready"
    """)


def test_an_empty_sooner_url_leaves_the_store_in_djangos_database(make_site, postgres):
    site = make_site(database=postgres_database(postgres), migrate=False)
    site.env["SOONER_URL"] = ""
    site.run("assert backend.bridge.joins")


def test_store_takes_djangos_role_and_options_and_hides_its_password(make_site, postgres):
    database = postgres_database(postgres, PASSWORD="p@ss/w&rd ?%")
    role = f"{database['NAME']} owner"
    database["OPTIONS"] = {"assume_role": role, "sslmode": "disable", "isolation_level": 3}
    with psycopg.connect(postgres.url, autocommit=True) as connection:
        connection.execute(f'CREATE ROLE "{role}"')
        connection.execute(f'ALTER DATABASE {database["NAME"]} OWNER TO "{role}"')
    site = make_site(database=database, migrate=False)
    site.run("""
        assert backend.app.database.address.parameters["password"] == "p@ss/w&rd ?%"
        with transaction.atomic():
            transaction.on_commit(lambda: print(add.get_result(result.id)))
            result = add.enqueue(1)
    """)
    log = site.drain()
    assert "succeeded" in log and database["NAME"] in log and "p@ss" not in log and "%40" not in log


TESTS = """
    import datetime
    from django.db import transaction
    from django.test import SimpleTestCase, TestCase, TransactionTestCase
    from django.utils import timezone
    from lab.tasks import *
    from sooner.integrations.django.testing import InlineWorker

    class InTransaction(TestCase):
        def setUp(self):
            self.worker = self.enterContext(InlineWorker())

        def test_jobs_see_the_uncommitted_rows(self):
            order = Order.objects.create(item="jug")
            item_of.enqueue(order.pk), aitem_of.enqueue(order.pk)
            with transaction.atomic():
                fail.enqueue()
                transaction.set_rollback(True)
            assert [each.return_value for each in self.worker.run()] == ["jug", "jug"]
            assert Order.objects.count() == 1 and self.worker.run() == []

        def test_commit_hooks_store_a_job_once(self):
            with self.captureOnCommitCallbacks(execute=True):
                fan_out.enqueue(1)
            assert [each.task.name for each in self.worker.run()] == ["fan_out", "add"]

        def test_fast_forward(self):
            add.using(run_after=timezone.now() + datetime.timedelta(days=1)).enqueue(1)
            assert self.worker.run() == []
            assert self.worker.run(fast_forward=True)[0].return_value == 2

    class Committing(TransactionTestCase):
        def test_earlier_jobs_stay_out_of_the_block(self):
            outside = add.enqueue(1)
            with InlineWorker() as worker:
                assert worker.run() == []
            assert add.get_result(outside.id).status == "READY"

    class NoDatabase(SimpleTestCase):
        def test_enqueue_needs_none(self):
            with InlineWorker() as worker:
                add.enqueue(1)
                assert len(worker.run()) == 1
"""


@pytest.mark.parametrize("engine", ["sqlite", "postgres"])
def test_djangos_test_runner_never_touches_the_real_store(make_site, request, tmp_path, engine):
    if engine == "sqlite":
        site, flags = make_site(migrate=False), ["--parallel", "2"]
    else:
        database = postgres_database(request.getfixturevalue("postgres"))
        site, flags = make_site(database=database, migrate=False), []
    site.write("lab/tests.py", TESTS)
    site.env["TMPDIR"] = str(scratch := tmp_path / "scratch")
    scratch.mkdir()
    report = site.manage("test", *flags).stderr
    assert "Ran 6 tests" in report and "Sooner" not in report
    assert not list(scratch.glob("sooner-*"))
    assert "there is no store" in site.manage("sooner", "status", check=False).stderr


def test_code_on_the_page_is_the_examples():
    page = (EXAMPLE.parents[1] / "docs" / "django.md").read_text()
    source = "".join(path.read_text() for path in EXAMPLE.rglob("*.py"))
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert blocks and [block for block in blocks if block not in source] == []


def test_task_can_be_met_first_as_a_variant_and_by_many_threads_at_once(make_site):
    make_site(migrate=False).run("""
        import sys
        from concurrent.futures import ThreadPoolExecutor

        urgent = add.using(priority=5).enqueue(1)
        backend.bridge.discover()  # as reading the result of a task that is new here does
        assert add.get_result(urgent.id).task.priority == 5
        assert add.get_result(add.enqueue(1).id).task.priority == 0

        sys.setswitchinterval(1e-6)
        with ThreadPoolExecutor(8) as pool:
            for _ in range(20):
                fresh = backend.build(type(backend.bridge))
                list(pool.map(fresh.task_for, [echo] * 8))
    """)


def test_task_in_a_module_that_only_the_system_checks_import_is_run(make_site):
    site = make_site(
        migrate=False,
        extra="""
            TEMPLATES = [{"BACKEND": "django.template.backends.django.DjangoTemplates"}]
        """,
    )
    site.write("lab/templatetags/__init__.py", "")
    site.write(
        "lab/templatetags/pictures.py",
        """
        from django.tasks import task

        @task
        def shrink():
            return "small"
        """,
    )
    prelude = "from lab.templatetags.pictures import shrink\n"
    id_ = site.run(f"{prelude}print(shrink.enqueue().id)").strip()
    site.drain()
    site.run(f"{prelude}assert shrink.get_result({id_!r}).return_value == 'small'")


def test_call_of_newer_code_waits_for_a_newer_worker(make_site):
    site = make_site(migrate=False)
    older = (site.folder / "lab/tasks.py").read_text() + TASK
    newer = older.replace("job(): ...", "job(locale='fr'): return locale")
    site.write("lab/tasks.py", newer)
    id_ = site.run("print(job.enqueue(locale='en').id)").strip()
    site.write("lab/tasks.py", older)
    assert "unexpected keyword argument 'locale'" in site.drain()
    look = f"r = job.get_result({id_!r}); print(r.status, r.attempts, r.errors)"
    assert site.run(look) == "READY 0 []\n"
    site.write("lab/tasks.py", newer)
    site.drain()
    assert site.run(f"{look}; print(r.return_value)") == "SUCCESSFUL 1 []\nen\n"
