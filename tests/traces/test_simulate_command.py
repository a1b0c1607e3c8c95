"""`sooner simulate`: its figures, its gate, its advice and its files."""

import csv
import io
import json
from random import Random

import numpy as np
import pytest
from click.testing import CliRunner

from sooner.cli import main
from sooner.scheduling.policies import POLICIES
from sooner.traces.formats.csv import write_csv
from sooner.traces.gate import WINDOWS, apply_gate
from sooner.traces.shop import shop

HEADER = "arrival_s,key,duration_s\n"


def run(trace, *options, code=0):
    result = CliRunner().invoke(main, ["simulate", "-", *map(str, options)], input=trace)
    assert result.exit_code == code, result.output
    return result.stderr if code else result.stdout


def compared(trace, *options):
    return json.loads(run(trace, "--json", *options))


def poisson(job, count=2000):
    """A trace whose (key, duration) come from `job(random, index)`."""
    random, now, rows = Random(1), 0.0, []
    for index in range(count):
        now += random.expovariate(1)
        rows.append("{},{},{}\n".format(now, *job(random, index)))
    return HEADER + "".join(rows)


@pytest.fixture(scope="module")
def sale(tmp_path_factory):
    path = tmp_path_factory.mktemp("shop") / "shop.csv"
    with path.open("w") as file:
        write_csv(shop(seconds=30), file)
    return path.read_text()


def test_figures_are_those_worked_out_by_hand():
    # On one slot FIFO starts these at 0, 4 and 7, and the oracle at 0, 5 and 4.
    result = compared(HEADER + "0,a,4\n1,b,3\n2,c,1\n", "--slots", 1, "--policy", "oracle")
    (scenario,) = result["scenarios"]
    fifo, oracle = scenario["policies"]
    assert scenario["load"] == 4
    assert fifo["overall"]["seconds"] == {"mean": 16 / 3, "median": 6, "p99": 6, "longest_wait": 5}
    assert oracle["overall"]["vs_fifo"] == pytest.approx(
        {"mean": 14 / 16, "median": 4 / 6, "p99": 7 / 6, "longest_wait": 4 / 5}
    )
    assert oracle["by_length"]["short"]["seconds"]["mean"] == 3
    assert oracle["by_key"]["b"]["seconds"]["longest_wait"] == 4


def test_the_schedule_numbers_the_files_rows_on_the_files_clock(tmp_path):
    trace = HEADER + "102,c,1\n\n100,a,4\n101,b,3\n"
    run(trace, "--slots", 1, "--policy", "fifo", "--schedule", tmp_path / "starts.csv")
    starts = (tmp_path / "starts.csv").read_text().split()
    assert starts == ["row,start_ms", "0,107000.000", "1,100000.000", "2,104000.000"]


def test_every_policy_is_compared_within_80_columns_and_learned_is_advised(sale, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    output = run(sale, "--slots", 4)
    assert all(f" {policy} " in output for policy in POLICIES)
    assert max(map(len, output.splitlines())) <= 80
    assert "very predictable" in output
    assert "Use learned." in output


def test_fifo_is_called_as_good_where_jobs_hardly_wait(sale):
    result = compared(sale, "--slots", 4, "--load", 0.1, "--policy", "learned")
    assert result["scenarios"][0]["load"] == pytest.approx(0.1)
    assert result["advice"][0].startswith("FIFO is as good here: jobs hardly wait")


def test_keys_that_are_never_seen_twice_predict_nothing():
    trace = poisson(lambda random, index: (index, random.lognormvariate(0, 1.5)))
    result = compared(trace, "--slots", 2, "--load", 0.9, "--policy", "learned")
    assert result["predictability"]["explained"] == pytest.approx(0, abs=1e-9)
    assert result["predictability"]["first_seen"] == 1
    assert result["advice"][0].startswith("FIFO is as good here")
    assert "size hint" in result["advice"][1]


def test_a_list_of_slots_says_how_many_are_enough(sale):
    result = compared(sale, "--slots", "32,2,16")
    assert [scenario["slots"] for scenario in result["scenarios"]] == [2, 16, 32]
    assert "hardly wait with 16 slots" in result["advice"][0]


def bursts(long=0):
    """Again and again, quick jobs arrive just behind slow ones, which are behind a `long` one."""
    burst = [(0, "long", long)] + [(1, "slow", 1)] * 12 + [(1.001, "quick", 0.001)] * 20
    rows = ((start + at, key, run) for start in range(0, 60000, 2000) for at, key, run in burst)
    return HEADER + "".join("{},{},{}\n".format(*row) for row in rows)


@pytest.mark.parametrize(("slots", "credited"), [("2,3", True), ("100,200", False)])
def test_learned_gets_credit_only_for_slots_that_fifo_could_not_spare(slots, credited):
    advice = compared(bursts(), "--slots", slots)["advice"]
    assert any(each.startswith("learned with") for each in advice) == credited


def test_a_policy_without_the_promise_is_advised_with_a_warning():
    advice = compared(bursts(), "--slots", 2, "--policy", "fair")["advice"]
    assert advice[0].startswith("Use fair.")
    assert "no bound" in advice[0]


def test_a_gain_for_short_jobs_is_not_hidden_by_long_runs():
    advice = compared(bursts(long=1500), "--slots", 3)["advice"]
    assert "but not for the short ones" in advice[0]


def test_waits_that_rounded_arrivals_may_have_made_are_doubted():
    def doubted(digits):
        rows = (f"{round(row / 20, digits)},a,0.02\n" for row in range(600))
        return "rounded" in " ".join(compared(HEADER + "".join(rows), "--slots", 1)["advice"])

    assert doubted(0)
    assert not doubted(3)


def test_an_overload_is_named_with_the_slots_that_it_takes():
    def advice(seconds, slots=2):
        rows = "".join(f"{at},a,{seconds}\n" for at in range(21))
        return str(compared(HEADER + rows, "--slots", slots)["advice"])

    assert "It takes 7 slots" in advice(5) and "check the units" not in advice(5)
    assert "as a batch" in advice(1e4) and "check the units" in advice(1e4)
    assert "load says" not in advice(1e4, slots=21) and "backlog" not in advice(1e4, slots=21)


def test_slots_that_are_enough_on_average_are_not_called_so_for_short_jobs():
    advice = compared(bursts(long=1500), "--slots", "3,40")["advice"]
    assert "with 3 slots on average, but short ones do" in advice[0]


def test_fifo_is_not_called_as_good_unless_learned_was_tried():
    [advice] = compared(bursts(), "--slots", 2, "--policy", "static")["advice"]
    assert "--policy learned" in advice and "as good" not in advice


@pytest.mark.parametrize(
    "rows", ["0,a,0\n", "5,a,1\n5,a,1\n5,b,1\n", "0,a,0\n1,a,0\n", "0,a,1e9\n1e-300,a,1\n"]
)
@pytest.mark.parametrize("slots", ["1", "1,2"])
def test_degenerate_traces_give_a_table_and_a_page(rows, slots, tmp_path):
    output = run(HEADER + rows, "--slots", slots, "--html", tmp_path / "page.html")
    assert "1.00x" in output
    assert "nan" not in (output + (tmp_path / "page.html").read_text()).lower()


def test_keys_stay_text_in_the_terminal_and_on_the_page(tmp_path):
    trace = HEADER + "0,<script>x</script>,1\n1,\x1b[31m[bold]red,1\n"
    output = run(trace, "--slots", 1, "--by-key", "--html", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert r"\x1b[31m[bold]red" in output
    assert "&lt;script&gt;x" in page
    assert "<script" not in page
    assert "http" not in page


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--slots 0", "not in the range"),
        ("--slots 1,x", "not a valid integer"),
        ("--slots 1 --load nan", "give a number"),
        ("--slots 1 --load 0.5", "all arrive at once"),
        ("--slots 1 --weights 8:3", "three numbers"),
        ("--slots 1 --aging -1", "aging must be"),
        ("--slots 1 --unit ms", "contradicts"),
        ("--slots 1,2 --schedule s.csv", "one slot count"),
        ("--slots 1 --policy fifo --policy fair --schedule s.csv", "one --policy"),
        ("--slots 1 --schedule -", "give a file"),
        ("--slots 1 --html no/such/page.html", "is not a folder"),
    ],
)
def test_bad_options_name_their_cause(options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = 1 if message in ("all arrive at once", "aging must be", "contradicts") else 2
    assert message in run(HEADER + "0,a,1\n", *options.split(), code=code)


def test_the_trace_is_never_overwritten(tmp_path):
    path = tmp_path / "trace.csv"
    path.write_text(HEADER + "0,a,1\n")
    result = CliRunner().invoke(main, ["simulate", str(path), "--slots=1", f"--schedule={path}"])
    assert "the jobs are read from it" in result.stderr
    assert path.read_text() == HEADER + "0,a,1\n"


@pytest.mark.parametrize(
    "line", ["simulate - --slots 1 --html", "simulate - --slots 1 --schedule", "export - -o"]
)
def test_an_output_replaces_its_own_kind_of_file_and_no_other(line, tmp_path):
    def write(path):
        return CliRunner().invoke(main, [*line.split(), str(path)], input=HEADER + "0,a,1\n")

    (store := tmp_path / "jobs.db").write_text("SQLite format 3")
    assert "exists, and is not" in write(store).stderr
    assert store.read_text() == "SQLite format 3"
    names = ["out"] if "--html" in line else ["out", "out.gz"]
    assert {write(tmp_path / name).exit_code for name in names * 2} == {0}


@pytest.mark.parametrize(
    ("ours", "p99", "long_wait", "failures"),
    [
        ([0.8] * WINDOWS, 2, 2, []),
        ([0.9] * WINDOWS, 1, 1, ["gain under 15%"]),
        ([0.1] * 9 + [1.1] * (WINDOWS - 9), 1, 1, ["gain may be chance"]),
        ([0.5] * WINDOWS, 2.1, None, ["p99 over 2x", "long jobs wait over 2x"]),
    ],
)
def test_the_gate_wants_a_sure_gain_at_a_bounded_cost(ours, p99, long_wait, failures):
    gate = apply_gate(np.array(ours), np.ones(WINDOWS), p99, long_wait)
    assert (gate.passed, gate.failures) == (not failures, failures)
    assert gate.low - 1e-9 <= gate.change <= gate.high + 1e-9


def test_the_shop_is_seeded_and_its_sale_overloads_four_slots():
    trace = shop()
    assert np.array_equal(trace.durations, shop().durations)
    assert len(trace) != len(shop(seed=1))
    in_sale = (trace.arrivals > 90) & (trace.arrivals < 150)
    assert trace.load(4) < 1 < trace.durations[in_sale].sum() / (4 * 60)


@pytest.mark.parametrize(("column", "wait"), [("step_ms", 0.25), ("step", 28.75)])
def test_job_with_steps_gives_way_and_its_pause_counts_as_waiting(column, wait):
    trace = f"arrival_s,key,duration_s,{column}\n0,short,0.125,\n1,long,30,500\n2.25,short,0.125,"
    _, learned = compared(trace, "--slots", 1, "--policy", "learned")["scenarios"][0]["policies"]
    waits = {key: group["mean_wait"] for key, group in learned["by_key"].items()}
    assert waits == {"short": wait / 2, "long": 0.125 if column == "step_ms" else 0}
    assert learned["by_key"]["long"]["mean_run"] == 30


def with_arguments(count=600):
    """One task at a load of 1.5 on one slot, whose run time follows `pages`."""
    random, file = Random(2), io.StringIO()
    writer = csv.writer(file)
    writer.writerow(["arrival_s", "key", "duration_s", "args"])
    for index in range(count):
        pages = random.choice([1, 1, 1, 57])
        writer.writerow([index, "render", pages / 10, json.dumps({"id": index, "pages": pages})])
    return file.getvalue()


@pytest.mark.parametrize("workers", [1, 2])
def test_size_auto_learns_from_the_args_column(workers):
    options = "--slots", 2, "--load", 1.5, "--workers", workers, "--policy", "learned"
    plain, auto = (compared(with_arguments(), *options, *more) for more in ((), ("--size", "auto")))
    ratios = [each["scenarios"][0]["policies"][1]["overall"]["vs_fifo"] for each in (plain, auto)]
    assert ratios[0]["mean"] == pytest.approx(1)
    assert ratios[1]["mean"] < 0.6
    assert auto["advice"][-1].startswith("render: Run time follows pages, which explains 9")


def test_size_auto_is_not_advised_to_whoever_has_just_tried_it():
    trace = with_arguments().replace('""pages"": 57', '""pages"": 1')
    options = "--slots", 2, "--load", 1.5, "--policy", "learned"
    plain, auto = (compared(trace, *options, *more)["advice"] for more in ((), ("--size", "auto")))
    assert 'size="auto" would' in " ".join(plain) and 'size="auto" would' not in " ".join(auto)


@pytest.mark.parametrize(
    ("trace", "cause"),
    [
        (HEADER + "0,a,1\n", "no column is named 'args'"),
        ("arrival_s,key,duration_s,args\n0,a,1,[1]\n", "line 2: args must be a JSON object"),
        ("arrival_s,key,duration_s,args\n0,a,1,{'pin': 'hunter2'}\n", "must be a JSON object"),
    ],
)
def test_size_auto_names_what_is_wrong_with_the_arguments_and_quotes_none(trace, cause):
    message = " ".join(run(trace, "--slots", 1, "--size", "auto", code=1).split())
    assert cause in message
    assert "hunter2" not in message
