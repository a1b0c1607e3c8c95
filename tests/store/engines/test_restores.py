"""Backups, restores, failovers and dropped schemas, under processes that stay up."""

import sys
from contextlib import closing
from pathlib import Path

import pytest
from click.testing import CliRunner

from sooner.cli import main
from sooner.errors import StoreLost, StoreUnavailable
from sooner.store import database_at, open_store
from sooner.store.engines.sqlite.backup import back_up
from sooner.store.migrate import MIGRATIONS, migrate
from tests.store.driver import Driver, job

MIGRATE = sys.modules["sooner.store.migrate"]  # the package has a function of that name


def test_a_live_process_carries_on_after_a_restore(store, backups):
    jobs, (save, put_back) = Driver(store), backups
    jobs.add("before")
    save()
    jobs.add("forgotten", task="welcome")
    put_back()
    jobs.add("after", task="welcome")
    assert {id_: jobs[id_].task for id_ in jobs.states()} == {"before": "work", "after": "welcome"}


def test_a_restored_older_schema_is_migrated_again(url, backups, monkeypatch):
    save, put_back = backups
    with monkeypatch.context() as patch, closing(database_at(url)) as old:
        patch.setattr(MIGRATE, "MIGRATIONS", MIGRATIONS[:1])
        migrate(old, create=True)
    save()
    with closing(open_store(url)) as store:
        store.enqueue([job("forgotten")])
        put_back()
        with pytest.raises(StoreUnavailable, match="as in a restore"):
            store.enqueue([job("a")])
        assert Driver(store).start("a").id == "a"


def test_a_newer_schema_is_the_end_for_a_live_process(store, url, tmp_path, monkeypatch):
    jobs = Driver(store)
    (tmp_path / "next.sql").write_text("ALTER TABLE sooner.job RENAME COLUMN payload TO call;")
    with monkeypatch.context() as patch:
        patch.setattr(MIGRATE, "MIGRATIONS", [*MIGRATIONS, tmp_path / "next.sql"])
        open_store(url).close()
    with pytest.raises(StoreUnavailable):
        jobs.add("a")
    with pytest.raises(StoreLost, match="upgrade Sooner"):
        jobs.add("a")


@pytest.mark.parametrize("url", ["postgres"], indirect=True)
def test_nothing_is_written_or_created_in_the_middle_of_a_restore(store, url, backups, admin):
    jobs, (save, put_back) = Driver(store), backups
    jobs.add("before")
    save()
    with closing(open_store(url)) as unaware:
        unaware.enqueue([job("forgotten")])
        admin.execute(f"DROP SCHEMA {store.db.schema} CASCADE")
        admin.execute(f"CREATE SCHEMA {store.db.schema} CREATE TABLE attempt ()")
        for _ in range(2):
            with pytest.raises(StoreUnavailable):
                jobs.add("with only the first table")
        admin.execute(f"DROP SCHEMA {store.db.schema} CASCADE")
        for section in ("pre-data", "data", "post-data"):
            for _ in range(2):
                with pytest.raises(StoreUnavailable):
                    jobs.add("early")
            if section == "data":
                with pytest.raises(StoreUnavailable):
                    unaware.enqueue([job("would take the first row's number")])
            put_back(f"--section={section}", "--exit-on-error")
    jobs.add("after")
    assert jobs.states() == {"before": "ready", "after": "ready"}


@pytest.mark.parametrize("url", ["postgres"], indirect=True)
def test_a_dropped_schema_is_lost_until_a_new_process_makes_it(store, url, admin, monkeypatch):
    monkeypatch.setattr("sooner.store.engines.database.MISSING_SECONDS", 0)
    jobs = Driver(store)
    admin.execute(f"DROP SCHEMA {store.db.schema} CASCADE")
    with pytest.raises(StoreUnavailable):
        jobs.add("a")
    with pytest.raises(StoreLost, match="was dropped"):
        jobs.add("a")
    open_store(url).close()
    jobs.add("a")
    assert jobs.states() == {"a": "ready"}


def test_the_commands_back_up_a_store_in_use_and_restore_it(local):
    shop = local.tasks("@app.task\ndef one() -> int: return 1")
    local.worker()
    kept = shop.one.using(delay=3600).enqueue()
    assert "1 job" in local.sooner("backup", "copy.db").stdout
    assert [path.name for path in local.folder.glob("*copy*")] == ["copy.db"]
    assert not (local.folder / "copy.db").stat().st_mode & 0o007
    shop.one.using(delay=3600).enqueue()
    assert "Aborted" in local.sooner("restore", "copy.db", input="n\n", check=False).stderr
    local.sooner("restore", "copy.db", "--yes")
    assert list(Driver(shop.app.store).states()) == [kept.id]
    assert shop.one.enqueue().result(60) == 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["backup", "sooner.db"], "exists"),
        (["backup", "nowhere/copy.db"], "cannot write"),
        (["backup", "copy.db", "--url", "postgresql://localhost/shop"], "pg_dump"),
        (["restore", "--yes", "missing.db"], "missing.db"),
        (["restore", "--yes", "empty.db"], "not a backup"),
        (["restore", "--yes", "notes.txt"], "not a backup"),
        (["restore", "--yes", "cut.db"], "not a backup"),
        (["restore", "--yes", "sooner.db"], "the store itself"),
    ],
)
def test_a_refused_backup_or_restore_changes_nothing(tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    with closing(open_store("sooner.db")) as store:
        jobs = Driver(store)
        jobs.add("a")
        back_up(store.db, Path("whole.db"))
        Path("cut.db").write_bytes(Path("whole.db").read_bytes()[:20_000])
        Path("empty.db").touch()
        Path("notes.txt").write_text("name,price\n" * 100)
        done = CliRunner().invoke(main, arguments)
        assert (done.exit_code != 0, cause in done.output) == (True, True), done.output
        assert jobs.states() == {"a": "ready"}
