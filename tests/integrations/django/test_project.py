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
    site.add_settings("""
        INSTALLED_APPS += ["nested"]
        TEMPLATES = [{"BACKEND": "django.template.backends.django.DjangoTemplates"}]
    """)
    tags = "nested/templatetags/tags.py"  # only the system checks import it
    for name in ("listed.py", "viewed.py", "nested/tasks/deep.py", tags, "stray.py"):
        site.write(name, TASK + "open(__name__ + '.imported', 'w').close()")
    site.write("nested/tasks/__init__.py", "")
    site.write("nested/templatetags/__init__.py", "")
    site.write("mysite/urls.py", "import viewed\nurlpatterns = []")
    ids = site.run("""
        import listed, viewed, nested.tasks.deep, stray
        from nested.templatetags import tags
        for module in (listed, viewed, nested.tasks.deep, tags, stray):
            print(module.job.enqueue().id)
    """).split()
    (site.folder / "stray.imported").unlink()

    site.drain()
    site.run(f"""
        from nested.templatetags import tags
        *known, unknown = {ids}
        assert [backend.get_result(id).status for id in known] == ["SUCCESSFUL"] * 4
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
    site.worker("--backend", "two")
    site.run("""
        result = fail.using(backend="two", run_after=datetime.datetime.now()).enqueue()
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
    site.run("""
        from django.core.management import CommandError, call_command

        with raises(CommandError, "sooner.E001"):
            call_command("check")
        with raises(CommandError, "is Django's database"):
            call_command("sooner", "status")
        with raises(InvalidTaskBackend, "is Django's database 'default'"):
            add.enqueue(1)
    """)
    assert (site.folder / "db.sqlite3").read_bytes() == before


def test_settings_are_checked_and_a_mistake_gets_its_cause(make_site):
    make_site(migrate=False).run("""
        from django.conf import settings
        from django.core.management import CommandError, call_command
        from django.test import override_settings

        def tasks(**options):
            return {alias: usual | {"OPTIONS": each} for alias, each in options.items()}

        usual = settings.TASKS["default"]
        immediate = {"default": {"BACKEND": "django.tasks.backends.immediate.ImmediateBackend"}}
        for given, line, cause in [
            (tasks(default={"url": "jobs.db"}), "worker", "unknown field `url`"),
            (tasks(default={"RETRIES": -1}), "status", "retries must be"),
            (tasks(default={"DATABASE": "other"}), "status", "not in DATABASES"),
            (tasks(default={"MODULES": ["absent"]}), "worker", "absent"),
            (immediate, "worker", "no entry of TASKS has"),
            (tasks(default={}, slow={"RETRIES": 1}), "worker", "share a store but not their"),
            (tasks(default={}), "worker --queue mial", "choose from default, mail"),
        ]:
            with override_settings(TASKS=given), raises(CommandError, cause):
                call_command("sooner", *line.split())

        with override_settings(TASKS=tasks(default={}, agreeing={"KEEP_FOR": 7 * 86400})):
            call_command("check", fail_level="WARNING")
    """)


@pytest.mark.parametrize(
    ("options", "line", "cause"),
    [
        ({"URL": "redis://:hunter2@localhost"}, "status", "starts with 'redis:/'"),
        ({}, "worker --slots 0", "--slots must be"),
    ],
)
def test_mistake_shows_no_traceback_and_no_password(make_site, options, line, cause):
    done = make_site(options=options, migrate=False).manage("sooner", *line.split(), check=False)
    assert done.returncode and cause in done.stderr, done.stderr
    assert "Traceback" not in done.stderr and "hunter2" not in done.stderr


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


def test_store_takes_djangos_role_and_options_and_hides_its_password(make_site, postgres):
    database = postgres_database(postgres, PASSWORD="p@ss/w&rd ?%")
    role = f"{database['NAME']} owner"
    database["OPTIONS"] = {"assume_role": role, "sslmode": "disable", "isolation_level": 3}
    with psycopg.connect(postgres.url, autocommit=True) as connection:
        connection.execute(f'CREATE ROLE "{role}"')
        connection.execute(f'ALTER DATABASE {database["NAME"]} OWNER TO "{role}"')
    site = make_site(database=database, migrate=False)
    site.env["SOONER_URL"] = ""  # which counts as not set
    site.run("""
        assert backend.bridge.joins
        assert backend.app.database.address.parameters["password"] == "p@ss/w&rd ?%"
        with transaction.atomic():
            transaction.on_commit(lambda: print(add.get_result(result.id)))
            result = add.enqueue(1)
    """)
    log = site.drain()
    assert "succeeded" in log and database["NAME"] in log and "p@ss" not in log and "%40" not in log


TESTS = """
    import datetime
    from django.db import close_old_connections, transaction
    from django.test import SimpleTestCase, TestCase, TransactionTestCase
    from django.utils import timezone
    from lab.tasks import *
    from sooner.integrations.django.testing import InlineWorker

    @task
    def order_and_add(keep):
        heard = []
        with transaction.atomic():
            Order.objects.create(item="mug")
            add.enqueue(1)
            transaction.on_commit(lambda: heard.append("committed"))
            transaction.set_rollback(not keep)
        return heard

    @task
    def reconnect_and_order():
        close_old_connections()
        Order.objects.create(item="mug")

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

        def test_jobs_own_blocks_commit_and_roll_back_as_in_production(self):
            with self.captureOnCommitCallbacks() as captured:
                order_and_add.enqueue(True), order_and_add.enqueue(False)
                ran = self.worker.run()
            assert [each.task.name for each in ran] == ["order_and_add"] * 2 + ["add"]
            assert [each.return_value for each in ran[:2]] == [["committed"], []]
            assert Order.objects.count() == 1 and len(captured) == 2

        def test_job_cannot_close_the_tests_connection(self):
            Order.objects.create(item="jug")
            reconnect_and_order.enqueue()
            assert self.worker.run()[0].status == "SUCCESSFUL" and Order.objects.count() == 2

        def test_job_from_before_the_block_stays_out_of_it(self):
            add.enqueue(1)
            with InlineWorker() as inner:
                assert inner.run() == []
            with self.assertRaisesRegex(Exception, "run it in its block"):
                inner.run()
            assert len(self.worker.run()) == 1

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
    assert "Ran 9 tests" in report and "Sooner" not in report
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
                fresh = backend.build()
                list(pool.map(fresh.task_for, [echo] * 8))
    """)


def test_call_of_newer_code_waits_for_a_newer_worker(make_site):
    site = make_site(migrate=False)
    older = (site.folder / "lab/tasks.py").read_text() + TASK
    site.write("older.py", older)
    site.write("lab/tasks.py", older.replace("job(): ...", "job(locale='fr'): return locale"))
    site.run("""
        import pathlib, subprocess, sys

        def drain(source):
            (HERE / "tasks.py").write_text(source)
            command = [sys.executable, "manage.py", "sooner", "worker", "--burst"]
            done = subprocess.run(command, capture_output=True, text=True, check=True)
            result.refresh()
            return done.stdout + done.stderr

        result, newer = job.enqueue(locale="en"), (HERE / "tasks.py").read_text()
        assert "unexpected keyword argument 'locale'" in drain(pathlib.Path("older.py").read_text())
        assert (result.status, result.attempts, result.errors) == ("READY", 0, [])
        drain(newer)
        assert (result.return_value, result.attempts, result.errors) == ("en", 1, [])
    """)
