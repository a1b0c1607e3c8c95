"""What users and their programs do to a SQLite store's folder, and to its disk."""

import logging
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import apsw
import pytest

from sooner.errors import StoreLost, StoreUnavailable
from sooner.store import open_store
from sooner.store.engines.sqlite import files
from sooner.testing import run_jobs
from tests.servers import wait_for
from tests.store.driver import Driver, job

ROOT = Path(__file__).parents[3]
PRELUDE = """
import os, sys
from sooner.errors import StoreUnavailable
from sooner.store import open_store
from sooner.core.records import Selection
from tests.store.driver import job
url = sys.argv[1]
"""
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as several users")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux")


def elsewhere(code, url, *wrapper):
    command = [*wrapper, sys.executable, "-c", PRELUDE + code, str(url)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.fixture
def url(sqlite_url):
    return sqlite_url


def zip_folder(url):
    with tempfile.TemporaryDirectory() as target:
        shutil.make_archive(f"{target}/all", "zip", Path(url).parent)


def read_with_sqlite3(url):
    with closing(sqlite3.connect(url)) as connection:
        assert connection.execute("SELECT count(*) FROM job").fetchone() == (1,)


@on_linux
@pytest.mark.parametrize("meddle", [zip_folder, read_with_sqlite3])
def test_reading_the_files_in_a_producer_loses_nothing(store, url, meddle):
    count = "print(open_store(url).jobs.counts()['ready'])"
    store.enqueue([job("first")])
    meddle(url)
    assert elsewhere(count, url) == "1"
    for n in range(5):
        store.enqueue([job(str(n))])
    assert elsewhere(count, url) == "6"
    store.close()
    assert not Path(f"{url}-wal").exists()
    with closing(apsw.Connection(url)) as connection:
        assert connection.pragma("integrity_check") == "ok"


def test_reading_the_files_in_the_middle_of_a_write_lets_no_second_writer_in(store, url):
    write = """
store = open_store(url)
store.db.patience = 0.1
try:
    store.enqueue([job("intruder")])
except StoreUnavailable as error:
    print(error)
"""
    with store.db.transaction():
        zip_folder(url)
        assert "locked" in elsewhere(write, url)


@pytest.mark.parametrize("suffixes", [["-wal"], ["-shm"], ["-wal", "-shm"]])
def test_a_deleted_log_is_saved_and_ends_the_process_that_had_it(store, url, suffixes):
    store.enqueue([job("acknowledged")])
    for suffix in suffixes:
        Path(url + suffix).unlink()
    for _ in range(2):
        with pytest.raises(StoreLost, match="was deleted"):
            store.enqueue([job("refused")])
    with closing(open_store(url)) as again:
        assert Driver(again).states() == {"acknowledged": "ready"}


def test_a_file_moved_into_the_stores_place_does_not_get_the_old_log(store, url, tmp_path):
    with closing(open_store(tmp_path / "other.db")) as other:
        other.enqueue([job("other")])
    store.enqueue([job("old")])
    (tmp_path / "other.db").rename(url)
    with pytest.raises(StoreLost):
        store.enqueue([job("refused")])
    with closing(open_store(url)) as again:
        assert Driver(again).states() == {"other": "ready"}


def leave_quiet(store, path=None):
    """Enqueue once a folder is old enough that what is found in it is remembered."""
    folder = files.Folder(path or store.db.path.parent)
    wait_for(lambda: not folder.changed())
    store.enqueue([job(os.urandom(4).hex())])


@pytest.mark.parametrize("suffix", ["", "-wal", "-shm"])
def test_a_file_deleted_from_a_quiet_folder_is_noticed_at_the_next_call(store, url, suffix):
    leave_quiet(store)
    Path(url + suffix).unlink()
    with pytest.raises(StoreLost):
        store.enqueue([job("refused")])


def test_a_quiet_folder_that_is_moved_away_is_noticed_at_the_next_call(tmp_path):
    (folder := tmp_path / "data").mkdir()
    with closing(open_store(folder / "sooner.db")) as store:
        leave_quiet(store)
        folder.rename(tmp_path / "old")
        with pytest.raises(StoreLost):
            store.enqueue([job("refused")])


def test_each_new_listener_hears_of_the_very_next_job(store):
    leave_quiet(store)
    with closing(store.db.listen("work")) as first:
        store.enqueue([job("a")])
        assert first.read()
        leave_quiet(store, store.db.pipes)
        with closing(store.db.listen("work")) as second:
            store.enqueue([job("c")])
            assert len(first.read()) == 2 and len(second.read()) == 1


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o640), (0o002, 0o660), (0o077, 0o600)])
def test_a_new_store_is_for_its_owner_and_as_the_umask_allows_its_group(url, tmp_path, umask, mode):
    before = os.umask(umask)
    try:
        with closing(open_store(url)) as store:
            store.enqueue([job("a")])
            assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {mode}
    finally:
        os.umask(before)


@as_root
@pytest.mark.parametrize(("first", "mode"), [(0, 0o750), (60002, 0o2770)])
def test_whoever_comes_first_shuts_no_other_user_out(first, mode):
    script = f"""
import pathlib, shutil
from sooner.store.migrate import MIGRATIONS
os.umask(0o002)
os.setgroups([60000])
# Other users may not be able to read the source.
open_store(url + ".warm").enqueue([job("a")])
MIGRATIONS[:] = [pathlib.Path(shutil.copy(path, os.path.dirname(url))) for path in MIGRATIONS]
def become(user):
    os.seteuid(0); os.setegid(user); os.seteuid(user)
def start(user):
    become(user)
    store = open_store(url)
    return store, store.db.listen("work")
(one, ones), (other, others) = start({first}), start(60001)
other.enqueue([job("a")])
print(bool(ones.read()), bool(others.read()))
become({first})
one.enqueue([job("b")])
print(bool(ones.read()), bool(others.read()))
"""
    with tempfile.TemporaryDirectory() as folder:
        os.chown(folder, 60001, 60000)
        Path(folder).chmod(mode)
        assert elsewhere(script, f"{folder}/sooner.db").split() == ["True"] * 4


def test_a_deleted_wake_folder_is_noticed_and_made_again(store):
    with closing(store.db.listen("work")) as listener:
        shutil.rmtree(store.db.pipes)
        with pytest.raises(StoreUnavailable, match="was deleted"):
            wait_for(listener.read)
    with closing(store.db.listen("work")) as listener:
        store.enqueue([job("a")])
        assert listener.read()


def test_where_waking_cannot_work_a_short_poll_does_until_it_can(store, caplog, monkeypatch):
    monkeypatch.setattr("sooner.store.engines.notifications.RETRY_SECONDS", 0)
    store.db.pipes.write_text("in the way")
    with caplog.at_level(logging.WARNING):
        store.db.listen("ends").close()
        with closing(store.db.listen("work")) as listener:
            assert (listener.poll_seconds, listener.read()) == (0.1, [])
            store.db.pipes.unlink()
            with pytest.raises(StoreUnavailable, match="work again"):
                listener.read()
    assert caplog.text.count("cannot listen") == 1


def test_a_worker_that_cannot_be_woken_runs_jobs(local):
    Path(f"{local.url}-wake").write_text("in the way")
    shop = local.tasks("@app.task\ndef one() -> int: return 1")
    worker = local.worker()
    assert [shop.one.enqueue().result(30) for _ in range(2)] == [1, 1]
    assert worker.log.count("cannot listen") == 1


def small_disk(folder):
    """What to put before a command, for it to find a disk of 8 MB in this folder."""
    mount = f'mount -t tmpfs -o size=8m none {folder} && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("this user cannot mount a small disk")
    return prefix


FILL_AND_FREE = """
from tests.store.driver import Driver
store = open_store(url)
jobs, added = Driver(store), 0
try:
    while added < {most}:
        store.enqueue([job(f"{{added + n}}", payload="x" * {size}) for n in range(20)])
        added += 20
        jobs.drain()
except StoreUnavailable as error:
    assert "the disk is full" in str(error), error
if {most} < 1e6:
    store.close()
    with open(url + ".filler", "wb", buffering=0) as filler:
        try:
            while filler.write(bytes(4096)): pass
        except OSError:
            pass
    store = open_store(url)
deleted = store.control.delete(Selection(states=("succeeded",)))
store.enqueue([job("there is room again", payload="x" * {size})])
print(deleted >= added - 20 > 0)
"""


@on_linux
@pytest.mark.parametrize(("most", "size"), [(1e9, 20_000), (1e9, 1000), (200, 5000)])
def test_jobs_can_be_deleted_from_a_full_disk_whoever_filled_it(tmp_path, most, size):
    code = FILL_AND_FREE.format(most=most, size=size)
    assert elsewhere(code, tmp_path / "sooner.db", *small_disk(tmp_path)) == "True"


BACKLOG = """
from sooner.worker.config import WorkerConfig
from sooner.worker.supervisor import run_worker
from shop import app, work
try:
    while True:
        work.using(expires={expires}).enqueue_many([("x" * 100,)] * 200)
except StoreUnavailable as error:
    assert "the disk is full" in str(error), error
filled = app.store.jobs.counts()["ready"]
run_worker("shop:app", WorkerConfig(burst=True))
list(app.store.maintenance.prune(app.retention))  # a burst may end before its pruning has
work.enqueue("there is room again")
print(filled > 1000, app.store.jobs.count(Selection(states=("ready",), task="shop.work")))
"""


@on_linux
@pytest.mark.parametrize("expires", [None, 0.01])
def test_a_worker_runs_and_prunes_a_backlog_that_has_filled_the_disk(local, expires):
    (disk := local.folder / "disk").mkdir()
    local.url = str(disk / "sooner.db")
    source = """
        @app.task
        def work(text: str) -> str: return text[:50]

        @app.cron("* * * * * *")
        def tick(): pass
    """
    local.tasks(source, keep_jobs=50, keep_failed_for=0.01)
    code = f"sys.path.append({str(local.folder)!r})" + BACKLOG.format(expires=expires)
    assert elsewhere(code, local.url, "timeout", "-s9", "90", *small_disk(disk)) == "True 1"


NO_ROOM_TO_START = """
import resource
from sooner.worker.config import WorkerConfig
from sooner.worker.supervisor import run_worker
resource.setrlimit(resource.RLIMIT_FSIZE, (os.path.getsize(url),) * 2)
run_worker("shop:app", WorkerConfig(burst=True))
"""


@on_linux
def test_a_worker_prunes_a_store_that_is_too_full_for_its_first_tick(local):
    shop = local.tasks("@app.task\ndef work(text: str): pass", keep_for=0.01)
    shop.work.enqueue_many([("x" * 5000,)] * 200)
    run_jobs(shop.app)
    shop.work.using(delay=0.001).enqueue_many([("making these ready needs new pages",)] * 1000)
    shop.app.close()
    code = f"sys.path.append({str(local.folder)!r})" + NO_ROOM_TO_START
    elsewhere(code, local.url, "timeout", "-s9", "30")
    counts = shop.app.store.jobs.counts()
    assert counts["scheduled"] == counts["ready"] == 0


def test_jobs_can_be_deleted_at_a_limit_on_file_size(url):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (2 << 20, 2 << 20))"
    assert elsewhere(limit + FILL_AND_FREE.format(most=1e9, size=5000), url) == "True"
