"""Start-up is held to what it imports, since that cannot be timed on a busy machine."""

import subprocess
import sys

import sooner


def imported_by(code):
    report = f"import sys; {code}; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", report], text=True).split())


def test_every_public_name_is_there():
    aliases = {name for name in sooner.__all__ if getattr(sooner, name).__name__ != name}
    assert aliases == {"Cancelled"}  # it is asyncio's CancelledError
    assert set(sooner.__all__) <= set(dir(sooner))
    assert not hasattr(sooner, "absent")


def test_an_app_imports_nothing_heavy_before_it_opens_its_store():
    heavy = {
        "asyncio",
        "numpy",
        "click",
        "psutil",
        "psycopg",
        "hashlib",
        "sooner.store.sharing.shares",
    }
    assert not heavy & imported_by("from sooner import App")


def test_the_list_of_commands_imports_none_of_them():
    modules = imported_by("from sooner.cli import main; main(['--help'], standalone_mode=False)")
    assert "Commands:" in modules  # the help is printed before the modules' names
    assert not [name for name in modules if name.startswith(("sooner.cli.", "numpy", "rich"))]


def test_commands_that_only_read_a_store_import_no_app():
    modules = imported_by("import sooner.cli.status, sooner.cli.jobs")
    assert not {"numpy", "sooner.client.app"} & modules


def test_a_supervisor_imports_nothing_that_only_runs_jobs():
    modules = imported_by("import sooner.cli.worker, sooner.worker.supervisor")
    assert not {"asyncio", "multiprocessing", "numpy", "sooner.flows.flow"} & modules
