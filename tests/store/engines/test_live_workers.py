"""A real worker, whose store is deleted, restored or failed over under it."""

import shutil
from contextlib import closing
from pathlib import Path

import pytest

import sooner
from sooner.errors import StoreUnavailable
from tests.conftest import or_skip
from tests.project import Project
from tests.proxy import Proxy
from tests.servers import Postgres, wait_for
from tests.standby import Standby

TASKS = """
    @app.task
    def echo(text: str) -> str:
        return text
"""


def round_trip(shop, text):
    """Enqueue as a careful producer does, again after an outage, and wait for the result."""

    def enqueue():
        try:
            return shop.echo.using(id=text).enqueue(text)
        except StoreUnavailable:
            return None

    assert wait_for(enqueue).result(60) == text


@pytest.mark.parametrize("suffix", ["", "-wal"])
def test_a_worker_whose_file_is_deleted_exits_with_an_error(local, suffix):
    shop = local.tasks(TASKS)
    worker = local.worker()
    round_trip(shop, "before")
    shop.app.close()
    Path(local.url + suffix).unlink()
    assert worker.wait(60) == 1
    assert f"sooner.db{suffix} was deleted" in worker.log
    assert "Traceback" not in worker.log
    assert ("before" in local.sooner("jobs", "list", check=False).stdout) == bool(suffix)


def test_a_worker_whose_schema_is_dropped_exits_with_an_error(
    tmp_path, postgres, admin, schema, monkeypatch
):
    # Importing the tasks changes it here too, so have it put back.
    monkeypatch.setattr("sooner.store.engines.database.MISSING_SECONDS", 0.2)
    with closing(Project(tmp_path, f"{postgres.url}?schema={schema}")) as project:
        project.tasks(TASKS + "\n    sooner.store.engines.database.MISSING_SECONDS = 0.2")
        worker = project.worker()
        admin.execute(f"DROP SCHEMA {schema} CASCADE")
        assert worker.wait(60) == 1
        assert "was dropped" in worker.log


def test_a_worker_makes_a_deleted_wake_folder_again(local):
    shop = local.tasks(TASKS)
    local.worker()
    folder = Path(f"{local.url}-wake")
    wait_for(lambda: list(folder.glob("work-*")))
    shutil.rmtree(folder)
    wait_for(lambda: list(folder.glob("work-*")))
    round_trip(shop, "after")


def test_a_worker_carries_on_after_a_restore_from_before_it_started(project, backups):
    shop, (save, put_back) = project.tasks(TASKS), backups
    waiting = shop.echo.enqueue("runs twice")
    save()
    project.worker()
    round_trip(shop, "forgotten")
    put_back()
    round_trip(shop, "after")
    assert waiting.result(60) == "runs twice"


def test_a_worker_outlasts_a_standby_and_then_a_failover_to_it(tmp_path):
    with (
        or_skip(),
        Postgres() as primary,
        Proxy(primary.port) as proxy,
        closing(Project(tmp_path, proxy.url)) as project,
    ):
        shop = project.tasks(TASKS)
        replicated = shop.echo.using(id="replicated").enqueue("replicated")
        with Standby(primary) as standby:
            worker = project.worker()
            proxy.target = standby.port
            primary.stop()
            with pytest.raises(StoreUnavailable):
                shop.echo.enqueue("refused")
            wait_for(lambda: "unavailable" in worker.log)
            primary.start()
            proxy.target = primary.port
            round_trip(shop, "on the primary again")

            with closing(Project(tmp_path, standby.url)) as reader:
                assert "replicated" in reader.sooner("jobs", "list").stdout
            both = f"127.0.0.1:{standby.port},127.0.0.1:{primary.port}"
            with closing(sooner.App(f"postgresql://postgres@{both}/postgres")) as either:
                assert either.job("on the primary again").state == "succeeded"

            standby.promote()
            proxy.target = standby.port
            primary.stop()
            round_trip(shop, "on the new primary")
            assert replicated.result(60) == "replicated"
