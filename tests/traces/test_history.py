"""What a queue really ran, from its store or its logs, exported, simulated and replayed."""

import csv
import gzip
import json
import re
from pathlib import Path

import pytest
from click.testing import CliRunner
from msgspec.structs import replace

from sooner.cli import main
from sooner.errors import InvalidInput
from sooner.traces.files import read_trace
from sooner.traces.formats.history import Part, read_history
from tests.insight.report import captures
from tests.servers import wait_for
from tests.store.driver import HOUR, Driver, job

TASKS = """
@app.task(size=lambda secret, pixels: pixels)
def resize(secret, pixels):
    time.sleep(0.01)

@app.task(retries=1, backoff=0.001)
def flaky():
    raise ValueError

@app.task
def mail(): ...
"""


def sooner(*arguments, code=0):
    result = CliRunner().invoke(main, list(map(str, arguments)))
    assert result.exit_code == code, result.output
    return result.stderr if code else result.stdout


def exported(*arguments):
    rows = csv.DictReader(sooner("export", *arguments).splitlines())
    return sorted((row["key"], row["size"], row["priority"]) for row in rows)


def test_a_stores_history_and_its_workers_log_are_the_same_trace(project, tmp_path):
    shop = project.tasks(TASKS)
    shop.resize.using(label="acme", priority=5).enqueue("hunter2", 4096)
    shop.mail.using(queue="mail").enqueue()
    flaky = shop.flaky.enqueue()
    shop.mail.using(delay=3600).enqueue()
    shop.mail.enqueue().cancel()
    worker = project.worker("--policy", "fifo", "--log-format", "json")
    wait_for(lambda: worker.log.count('"run_seconds"') == 4)
    assert shop.app.job(flaky.id).state == "failed"
    (tmp_path / "worker.log").write_text(worker.log)

    ran = [("shop.flaky", "", "0")] * 2 + [("shop.mail", "", "0")]
    ran.append(("shop.resize[acme]", "4096", "5"))
    store = "--url", project.url
    assert exported(*store) == exported(tmp_path / "worker.log") == ran
    assert exported(*store, "--queue", "mail", "--since", "1h") == [("shop.mail", "", "0")]
    misspelt = read_trace(tmp_path / "worker.log", part=Part(queues=("mail", "mial")))
    assert "No run was on 'mial'." in misspelt.notes
    assert "no finished run on video" in sooner("export", *store, "--queue", "video", code=1)

    sooner("export", *store, "-o", tmp_path / "jobs.csv.gz")
    assert b"hunter2" not in gzip.decompress((tmp_path / "jobs.csv.gz").read_bytes())
    assert exported(tmp_path / "jobs.csv.gz") == ran
    assert read_trace(tmp_path / "jobs.csv.gz").durations.max() >= 0.01

    assert json.loads(sooner("simulate", *store, "--slots", 1, "--json"))["jobs"] == 4
    replayed = project.sooner("replay", "--slots", 1, "--speed", 10, "--policy", "fifo", "--json")
    assert json.loads(replayed.stdout)["jobs"] == 4
    assert exported(*store) == ran


def test_a_shaken_fist_log_is_a_trace_of_its_operations(tmp_path):
    events = [captures.event(10, 3, 2), "noise", captures.event(20, 1, 0.5, op="node_net_op")]
    trace = read_trace(captures.write(tmp_path / "queues.log", events))
    assert trace.keys == ["node_inst_op", "node_net_op"]
    assert (trace.origin - captures.EPOCH + trace.arrivals).tolist() == [5, 18.5]
    assert trace.durations.tolist() == [2, 0.5]


def test_a_straggler_from_before_the_window_is_left_out(tmp_path):
    events = [captures.event(100, 0, 90), captures.event(101, 0, 1), captures.event(103, 0, 1)]
    path = captures.write(tmp_path / "queues.log", events)
    trace = read_trace(path, part=Part(since=captures.EPOCH + 95))
    assert (len(trace), trace.span) == (2, 2)


def test_a_failure_that_has_outlived_pruning_is_left_out(store, url):
    jobs = Driver(store)
    jobs.end(jobs.start("failed"), "failed")
    store.enqueue([job(f"old{n}") for n in range(1100)])
    jobs.drain(2000)
    jobs.wait(2 * HOUR)
    jobs.end(jobs.start("new"))
    jobs.prune(seconds=HOUR)
    trace = read_history(url, Part())
    assert len(trace) == 1 and "before the history is whole: 1" in trace.notes[0]


def test_runs_that_a_log_does_not_time_are_counted(tmp_path):
    events = [captures.event(10, 3, 2), captures.event(20, 1, None)]
    trace = read_trace(captures.write(tmp_path / "queues.log", events))
    assert len(trace) == 1
    assert trace.notes == ("Runs left out, as unfinished or with unknown times: 1.",)


@pytest.mark.parametrize("command", ["export", "simulate --slots 1", "replay --slots 1"])
def test_without_a_trace_or_a_store_nothing_is_created(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert re.search("no store at .* TRACE", sooner(*command.split(), code=1))
    assert not list(tmp_path.iterdir())


def test_an_export_keeps_each_jobs_tenant(store, url):
    driver = Driver(store)
    for name in "acme", "":
        new = job(f"of-{name}")
        store.enqueue([replace(new, kind=new.kind._replace(tenant=name))])
    driver.drain()
    rows = csv.DictReader(sooner("export", "--url", url).splitlines())
    assert sorted(row["tenant"] for row in rows) == ["", "acme"]


def test_an_export_never_replaces_its_store(store, url, tmp_path):
    assert "no finished run" in sooner("export", "--url", url, "-o", tmp_path / "a.csv", code=1)
    assert not (tmp_path / "a.csv").exists()
    if Path(url).is_file():
        assert "is not a CSV file" in sooner("export", "--url", url, "-o", url, code=2)


def test_the_manuals_python_runs(capsys):
    manual = (Path(__file__).parents[2] / "docs" / "simulate.md").read_text()
    (code,) = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    exec(code, {})
    virtual, real = map(float, capsys.readouterr().out.split())
    assert min(virtual, real) > 0


def test_a_trace_says_what_its_log_may_lack(tmp_path):
    events = [captures.event(10, 3, 2), captures.event(20, 1, 1)]
    path = captures.write(tmp_path / "queues.log", events)
    with Path(path).open("a") as file:
        file.write('\n{"message": "execution duration", "extra": {"wait_seconds": 3.')
    assert "1 looked like samples, first line" in " ".join(read_trace(path).notes)
    with pytest.raises(InvalidInput, match=r"local time.*kept 0 of 2"):
        read_trace(path, part=Part(since=captures.EPOCH + 3600))
