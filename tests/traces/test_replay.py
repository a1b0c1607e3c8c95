"""`sooner replay` and `sooner demo`, through real stores and real workers."""

import csv
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress

import numpy as np
import psutil
import psycopg
import pytest
from click.testing import CliRunner

from sooner.cli import comparing, main
from sooner.scheduling.auto.arguments import read_all
from sooner.scheduling.policies import Settings
from sooner.traces import fake_tasks
from sooner.traces.advice import on_fidelity
from sooner.traces.comparison import Fidelity
from sooner.traces.files import read_trace
from sooner.traces.replay import Replayed, Setup, compare_replays, idle_while_waiting
from sooner.traces.scores import simulated
from tests.servers import free_port, wait_for

HEADER = "arrival_ms,key,duration_ms,size,priority\n"


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """Where replays keep their stores. Every test must leave it empty, and no process in it."""
    folder = tmp_path / "scratch"
    folder.mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", None)
    monkeypatch.setattr(signal, "signal", lambda number, handler: None)  # pytest keeps its own
    yield folder
    wait_for(lambda: not processes_in(folder))
    assert not list(folder.iterdir())


def processes_in(folder):
    found = psutil.process_iter(["cwd"])
    return [process for process in found if (process.info["cwd"] or "").startswith(str(folder))]


def replay(rows, options, code=0):
    result = CliRunner().invoke(main, ["replay", "-", *options.split()], input=HEADER + rows)
    assert result.exit_code == code, result.output
    return result


def start_order(path):
    with path.open() as file:
        rows = list(csv.DictReader(file))
    return [int(row["row"]) for row in sorted(rows, key=lambda row: float(row["start_ms"]))]


def schemas(postgres):
    with psycopg.connect(postgres.url) as connection:
        return {name for (name,) in connection.execute("SELECT nspname FROM pg_namespace")}


def test_learned_lets_short_jobs_pass_where_fifo_keeps_their_order(tmp_path):
    # A higher lane teaches both run times first, from so many quick runs that one stall cannot
    # swap them. No job is tiny, as one that is held and handed back can lose its turn.
    rows = "0,slow,200,,9\n" + "0,quick,5,,9\n" * 20 + "50,slow,200\n" * 3 + "50,quick,5\n" * 3
    order = {}
    for policy in "fifo", "learned":
        replay(rows, f"--slots 1 --policy {policy} --lane-share 0 --schedule starts.csv")
        order[policy] = start_order(tmp_path / "starts.csv")
    assert order["fifo"][21:] == list(range(21, 27))
    assert sorted(order["learned"]) == list(range(27))
    assert order["learned"].index(24) < order["learned"].index(23)


def test_the_schedule_is_on_the_traces_clock_at_any_speed_and_follows_priorities(tmp_path):
    rows = "70000,late,1000,,-1\n50000,low,5000,3,200\n50000,high,5000,4e9,255\n"
    options = "--slots 1 --speed 100 --policy learned --lane-share 0 --schedule starts.csv --json"
    result = replay(rows, options)
    late, low, high = np.loadtxt(tmp_path / "starts.csv", delimiter=",", skiprows=1)[:, 1]
    assert 50000 <= high <= low - 4900
    assert late >= 70000
    assert json.loads(result.stdout)["replay"]["learned"]["simulated_mean"] == 16 / 3
    assert "created" not in result.stderr


def test_a_table_and_a_page_set_the_real_queue_beside_the_simulator(tmp_path):
    output = replay("0,a,5\n1,<b>,5\n2,a,5\n", "--slots 2 --html page.html").stdout
    assert "Against the simulator" in output
    assert "pick-up" in (tmp_path / "page.html").read_text()


def test_cpu_burns_the_run_time_that_is_otherwise_slept():
    def cpu_seconds(cpu):
        before = time.thread_time()
        fake_tasks.fake_task(0.2, None, cpu)
        return time.thread_time() - before

    assert cpu_seconds(False) < 0.15 < cpu_seconds(True)
    result = json.loads(replay("0,a,50\n" * 3, "--slots 2 --cpu --policy fair --json").stdout)
    assert result["replay"]["fair"]["overrun"] >= 0.99
    assert "burn CPU" in result["notes"][-1]


def test_keys_past_the_most_tasks_still_have_kinds_of_their_own():
    keys = fake_tasks.MOST_TASKS + 5
    rows = "".join(f"0,key \x1b{number},0\n" for number in range(keys))
    result = json.loads(replay(rows, "--slots 4 --policy tiers --json").stdout)
    assert result["scenarios"][0]["policies"][0]["overall"]["jobs"] == keys


def test_on_postgresql_two_workers_share_the_slots_in_a_schema_that_is_dropped(postgres, tmp_path):
    with psycopg.connect(postgres.url) as connection:
        connection.execute("CREATE SCHEMA replay_bystander")
    options = f"--url {postgres.url}?schema=replay_bystander --slots 3 --workers 2 --policy fifo"
    output = replay("0,a,100\n" * 12, f"{options} --schedule starts.csv").stdout
    starts = np.sort(np.loadtxt(tmp_path / "starts.csv", delimiter=",", skiprows=1)[:, 1])
    assert (starts[3:] - starts[:-3] > 95).all()
    assert "on PostgreSQL with 2 workers" in " ".join(output.split())
    assert [name for name in schemas(postgres) if "replay" in name] == ["replay_bystander"]


def test_the_store_in_the_environment_is_never_given_the_load(monkeypatch):
    monkeypatch.setenv("SOONER_URL", f"postgresql://127.0.0.1:{free_port()}/production")
    assert "on SQLite" in replay("0,a,1\n", "--slots 1 --policy fifo --json").stdout


@pytest.fixture
def long_replay(tmp_path, scratch):
    """Start a replay of a job that takes an hour, and return once its worker is ready."""
    started = []

    def start(*options):
        (tmp_path / "hour.csv").write_text(HEADER + "0,a,3600000\n3600000,a,1\n")
        command = [sys.executable, "-m", "sooner", "replay", "hour.csv", "--slots=1", *options]
        process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, process_group=0)
        started.append(process)
        wait_for(
            lambda: any(fake_tasks.STARTED in log.read_bytes() for log in scratch.glob("*/*.log")),
            90,
        )
        return process

    yield start
    for process in started:
        with process, suppress(ProcessLookupError):
            process.kill()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_replay_leaves_no_process_and_no_store(long_replay, number):
    process = long_replay()
    (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)  # Ctrl-C reaches all
    assert "Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode > 0


def test_ctrl_c_drops_the_schema(long_replay, postgres):
    before = schemas(postgres)
    process = long_replay("--on", postgres.url)
    (made,) = schemas(postgres) - before
    os.killpg(process.pid, signal.SIGINT)
    process.communicate(timeout=60)
    assert made not in schemas(postgres)


def test_the_workers_end_even_if_the_replay_is_killed(long_replay, scratch):
    process = long_replay()
    assert len(processes_in(scratch)) == 2
    process.kill()
    wait_for(lambda: not processes_in(scratch))
    shutil.rmtree(*scratch.iterdir())


@pytest.mark.parametrize("which", [0, 1], ids=["supervisor", "child"])
def test_a_worker_that_dies_ends_the_replay_with_its_log(long_replay, which):
    process = long_replay()
    psutil.Process(process.pid).children(recursive=True)[which].kill()
    assert "a worker of the replay stopped" in process.communicate(timeout=60)[1]
    assert process.returncode == 1


@pytest.mark.parametrize(
    ("options", "code", "message"),
    [
        ("--slots 1 --workers 2", 1, "cannot split 1 slots over 2 workers"),
        ("--slots 1 --speed 0.00001", 1, "raise --speed"),
        ("--slots 1 --speed 0", 2, "give a number"),
        ("--slots 1 --policy oracle", 2, "'oracle' is not one of"),
        ("--slots 1 --on jobs.db", 1, "postgresql:// URL"),
        ("--slots 1 --on postgresql://me:hunter2@127.0.0.1:{port}/shop", 1, "me@127.0.0.1"),
    ],
)
def test_bad_options_name_their_cause(options, code, message):
    result = replay("0,a,1000\n", options.format(port=free_port()), code)
    assert message in result.stderr
    assert "hunter2" not in result.output


def test_a_slot_is_idle_only_while_it_is_free_and_a_job_waits():
    enqueued, starts, ends = np.array([[0, 0, 0, 20], [1, 2, 6, 20.5], [5, 9, 7, 21]])
    assert idle_while_waiting(enqueued, starts, ends, slots=2) == 1 + 2 + 1 + 0.5


@pytest.mark.parametrize(("pick_up", "warned"), [(0.01, False), (0.25, True)])
def test_a_replay_that_strayed_from_its_trace_says_so(tmp_path, pick_up, warned):
    (tmp_path / "trace.csv").write_text(HEADER + "0,a,500\n2000,a,500\n")
    trace = read_trace("trace.csv")
    runs = {"fifo": Replayed(simulated(trace, 1, Settings("fifo")), Fidelity(0, pick_up, 1))}
    advice = list(on_fidelity(compare_replays("trace", trace, Setup(1), Settings(), runs)))
    assert ("from 0.50 to 0.75" in "".join(advice)) == bool(advice) == warned


def test_a_fleet_too_large_to_simulate_still_gets_its_results(tmp_path):
    (tmp_path / "trace.csv").write_text(HEADER + "0,a,500\n")
    trace = read_trace("trace.csv")
    runs = {"fifo": Replayed(simulated(trace, 1, Settings("fifo")), Fidelity(0, 0, 1))}
    result = compare_replays("trace", trace, Setup(3000, workers=2), Settings(), runs)
    assert result.replay["fifo"].simulated_mean == 0.5
    assert "as one worker" in " ".join(result.notes)


def test_the_demo_shows_each_task_under_both_policies_in_80_columns(monkeypatch, tmp_path):
    monkeypatch.setattr(comparing, "DEMO_SECONDS", 1)
    monkeypatch.setenv("COLUMNS", "80")
    result = CliRunner().invoke(main, ["demo", "--html", "demo.html"])
    assert result.exit_code == 0, result.output
    lines = result.stdout.splitlines()
    assert max(map(len, lines)) <= 80
    for task in "all", "email", "resize":
        (at,) = (at for at, line in enumerate(lines) if line.split()[:2] == [task, "fifo"])
        assert " learned " in lines[at + 1]
    assert "webhook" in (tmp_path / "demo.html").read_text()


def test_size_auto_learns_from_the_traces_arguments_and_not_from_its_run_times():
    line = fake_tasks.enqueuer(fake_tasks.fake_app("unused.db", 1, auto=True), 0, auto=True)
    calls = [
        fake_tasks.fake_call(seconds, None, '{"pages": 3}', False) for seconds in (1e-3, 123.4)
    ]
    short, long = (line.pack([(call, {})]).jobs[0] for call in calls)
    assert read_all(short.payload) == read_all(long.payload)
    assert read_all(short.payload)["args", "pages"].amount == 3
    trace = 'arrival_ms,key,duration_ms,args\n0,a,5,"{""pages"": 3}"\n1,a,5,\n'
    options = ["replay", "-", "--slots", "1", "--size", "auto", "--policy", "learned", "--json"]
    result = json.loads(CliRunner().invoke(main, options, input=trace).stdout)
    assert result["scenarios"][0]["policies"][0]["overall"]["jobs"] == 2


def test_tenants_share_a_replays_slots_except_under_fifo(tmp_path):
    # All arrive in one batch, so that the last is waiting however late the producer is.
    rows = "0,work,20,big\n" * 12 + "0,work,20,a name\tthat no store takes\n"
    (tmp_path / "trace.csv").write_text("arrival_ms,key,duration_ms,tenant\n" + rows)
    place = {}
    for policy in "fifo", "learned":
        options = f"replay trace.csv --slots 1 --policy {policy} --schedule starts.csv"
        result = CliRunner().invoke(main, options.split())
        assert result.exit_code == 0, result.output
        place[policy] = start_order(tmp_path / "starts.csv").index(12)
    assert place["learned"] < place["fifo"] == 12
