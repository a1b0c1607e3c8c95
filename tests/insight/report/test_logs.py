import gzip
import json
from datetime import datetime

import msgspec
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from sooner.cli import main
from sooner.errors import InvalidInput
from sooner.insight.report.page import page
from sooner.waits import report_logs
from tests.insight.report.captures import EPOCH, NODE_A, NODE_B, attempt, capture, event, iso, write


@pytest.fixture
def log(tmp_path):
    return lambda lines, name="a.log": write(tmp_path / name, lines)


def run(*arguments, **options):
    return CliRunner().invoke(main, ["report", *map(str, arguments)], **options)


def test_percentiles_are_observed_values(log):
    waits = [round(0.0137 * n**1.5, 4) for n in range(1, 51)]
    report = report_logs([log(event(1000 + n, wait) for n, wait in enumerate(waits))])
    found = msgspec.structs.astuple(report.by_lane[0].wait)
    assert found == (waits[24], waits[44], waits[49], waits[49])  # 24.5 rounds to even


def test_prefixes_are_passed_over_and_noise_is_counted(log):
    prefixes = ["", "Aug 23 08:00:14 a sf[412]: ", '2026 {job="sf"} ', '{"job": "sf"} ', "\ufeff"]
    samples = [prefix + json.dumps(event(n, 1)) for n, prefix in enumerate(prefixes)]
    noise = ["", "-- Boot --", {"message": "heartbeat"}, samples[0][:-40], "[1]", '{"a":' * 100_000]
    noise += [event(9, wait) for wait in (True, None, "1.5", 1e300)]
    noise += [attempt("a", 0, 1, 1, started_at=True)]
    report = report_logs([log(samples + noise)])
    assert (report.samples, report.skipped) == (5, 10)  # a blank line is not even noise


def test_the_first_damaged_sample_is_pointed_out(log):
    lines = ["noise", event(1, 1), event(2, "1.5"), json.dumps(attempt("a", 0, 1, 1))[:-5]]
    [note] = report_logs([log(lines)]).notes
    assert "2 looked like samples, first line 3" in note


def test_a_log_that_a_shipper_has_retyped_reads_the_same(log):
    clean = [attempt(f"j{n}", 0, n, 1, priority=5) for n in range(30)]
    retyped = [line | {"priority": 5.0, "slots": "1", "run_seconds": "1"} for line in clean]
    assert report_logs([log(retyped, "b.log")]) == report_logs([log(clean)])


def lines_of(events):
    return "".join(json.dumps(each) + "\n" for each in events)


def retyped(event):
    return event | {"extra": {key: str(value) for key, value in event["extra"].items()}}


def with_ts(spell):
    def seconds(event):
        return datetime.fromisoformat(event["ts"]).timestamp()

    return lambda events: lines_of(each | {"ts": spell(seconds(each))} for each in events)


SAVED = {
    "array": json.dumps,
    "indented array": lambda events: "\ufeff" + json.dumps(events, indent=2),
    "lines after an array": lambda events: '[{"page": 1}]\n' + lines_of(events),
    "numbers as text": lambda events: lines_of(map(retyped, events)),
    "Docker": lambda events: lines_of({"log": json.dumps(each) + "\n"} for each in events),
    "journald": lambda events: lines_of({"MESSAGE": json.dumps(each)} for each in events),
    "array of Loki": lambda events: json.dumps([{"line": json.dumps(each)} for each in events]),
    "milliseconds": with_ts(lambda seconds: round(seconds * 1000)),
    "nanoseconds as text": with_ts(lambda seconds: f"{round(seconds * 1000)}000000"),
    "named zone": with_ts(lambda seconds: iso(seconds - EPOCH).replace("Z", " UTC")),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_log_as_a_collector_saves_it_reads_the_same(log, form):
    events = capture("starved", 1)[0]
    saved, clean = report_logs([log([SAVED[form](events)], "b.log")]), report_logs([log(events)])
    assert (saved.samples, saved.notes) == (len(events), [])
    assert str(saved).partition("Load")[2] == str(clean).partition("Load")[2]


@pytest.mark.parametrize("cause", ["deferred", "saturated", "starved", "held"])
def test_times_cut_to_whole_seconds_change_no_verdict(log, cause):
    events = capture(cause, 1)[0]
    cut, clean = report_logs([log([with_ts(int)(events)], "b.log")]), report_logs([log(events)])
    assert [row.verdict for row in cut.by_lane] == [row.verdict for row in clean.by_lane]


def test_times_cut_to_whole_minutes_leave_the_question_open(log):
    cut = with_ts(lambda seconds: seconds // 60 * 60)(capture("starved", 1)[0])
    assert all("whole minute" in row.doubt for row in report_logs([log([cut])]).by_lane)


@pytest.mark.parametrize(("cause", "field"), [("starved", "seconds"), ("deferred", "defer_count")])
def test_a_lane_that_looks_held_for_want_of_a_field_is_left_open(log, cause, field):
    events = capture(cause, 1)[0]
    for each in events:
        del each["extra"][field]
    report = report_logs([log(events)])
    [doubt] = {row.doubt for row in report.by_lane if row.verdict == "held"}
    assert "100% of the samples do not tell" in doubt
    assert field in report.notes[-1]


def test_events_repeated_by_overlapping_pages_count_once(log):
    events = [event(n, 1) for n in range(10)] + [attempt(f"j{n}", n, n + 1, 1) for n in range(5)]
    twin = event(3, 1, id="another operation that ended at the same time")
    report = report_logs([log(events[:12]), log([*events[8:], twin], "b.log")])
    assert (report.samples, report.repeated) == (16, 4)


@pytest.mark.parametrize(("lines", "noted"), [(4999, False), (5000, True), (5001, False)])
def test_a_capture_of_exactly_one_loki_page_gets_a_note(log, lines, noted):
    report = report_logs([log([event(1, 1)] + ["noise"] * (lines - 1))])
    assert any("Loki" in note for note in report.notes) == noted


def test_gzip_on_standard_input_reads_as_the_plain_file_does(log):
    path = log(capture("saturated", 1)[0])
    piped = run("-", "--json", input=gzip.compress(path.read_bytes()))
    assert json.loads(piped.output) == json.loads(run(path, "--json").output)
    assert json.loads(piped.output)["samples"] == 390


def test_a_closed_standard_input_is_refused_with_the_cause(monkeypatch):
    monkeypatch.setattr("sys.stdin", None)  # as Python sets it under `<&-`
    with pytest.raises(InvalidInput, match="standard input: it is closed"):
        report_logs(["-"])


@pytest.mark.parametrize("text", ["", "\n\n", "hello\n"])
def test_input_with_no_samples_says_so_and_succeeds(text, tmp_path):
    result = run("-", "--html", tmp_path / "page.html", input=text)
    assert (result.exit_code, result.output[:10]) == (0, "no samples")
    assert json.loads(run("-", "--json", input=text).output)["by_lane"] == []


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (gzip.compress(b"x" * 1000, mtime=0)[:-12], "gzip data is damaged"),
        ("{}".encode("utf-16"), "UTF-16"),
        (b"x" * 2000, "line 1 is over 1,500 characters long: put one record on each line"),
        (json.dumps([{"a": 1}] * 200, indent=1), "JSON array is over"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(content, cause, monkeypatch):
    monkeypatch.setattr("sooner.support.reading.MAX_LINE", 1500)
    monkeypatch.setattr("sooner.support.reading.MAX_ARRAY", 1500)
    result = run("-", input=content)
    assert result.exit_code == 1
    assert cause in result.output


@pytest.mark.parametrize(
    "arguments",
    [("--since", "soon"), ("--floor", "-1"), ("--floor", "nan"), ("--group", "=x")],
    ids=" ".join,
)
def test_a_bad_option_is_named(arguments):
    result = run("-", *arguments, input="")
    assert result.exit_code == 2
    assert arguments[0] in result.output


def test_the_page_never_overwrites_a_log(log):
    first, second = log([event(1, 1)]), log([event(2, 1)], "b.log")
    before = first.read_text()
    assert run("--html", first, second).exit_code == 2
    assert first.read_text() == before


def test_since_leaves_out_what_ended_earlier(log):
    path = log(event(60 * n, 1) for n in range(10))
    assert json.loads(run(path, "--json", "--since", iso(400)).output)["samples"] == 3


def test_the_floor_can_be_set(log):
    path = log(event(10 * n, 3) for n in range(30))
    assert json.loads(run(path, "--json").output)["by_lane"][0]["verdict"] == "held"
    assert (
        json.loads(run(path, "--json", "--floor", "5s").output)["by_lane"][0]["verdict"] == "none"
    )


def test_shaken_fist_queues_fall_into_its_classes(log):
    expected = {
        f"{NODE_A}-clusteroperation-background": ("per-node (cluster op)", "background"),
        f"{NODE_B}-clusteroperation-background": ("per-node (cluster op)", "background"),
        f"{NODE_A}-network-user_facing": ("per-node (network)", "user_facing"),
        "networknode-clusteroperation-user_facing": ("networknode", "user_facing"),
        "any-clusteroperation-background_high_io": ("any-node", "background_high_io"),
        "elsewhere-clusteroperation-background": ("unknown", "background"),
        "odd": ("unknown", "unknown"),
    }
    report = report_logs([log(event(n, 1, queue=queue) for n, queue in enumerate(expected))])
    found = [(row.queue, row.lane) for row in report.by_queue for _ in range(row.n)]
    assert sorted(found) == sorted(expected.values())


def test_queues_that_differ_by_a_node_id_are_one_class_unless_grouped_otherwise(log):
    queues = [f"io-{NODE_A}", f"io-{NODE_B}", "node-1", "node-22", "tier1", "tier2", "host7"]
    path = log(attempt(queue, n, n, 0.5, queue=queue) for n, queue in enumerate(queues))
    classes = {row.queue: row.n for row in report_logs([path]).by_queue}
    assert classes == {"io-*": 2, "node-*": 2, "tier1": 1, "tier2": 1, "host7": 1}
    regrouped = json.loads(run(path, "--json", "--group", "tiers=tier?").output)["by_queue"]
    assert {row["queue"]: row["n"] for row in regrouped}["tiers"] == 2


def test_the_cost_of_a_deferral_is_stated_for_each_class(log):
    lines = [event(100 * n, 30.5, defers=2) for n in range(5)]
    lines += [
        event(100 * n + 1, 0.8, defers=3, queue=f"{NODE_A}-network-background") for n in (1, 2)
    ]
    costs = {c.queue: (c.deferrals, c.seconds) for c in report_logs([log(lines)]).deferral_costs}
    assert costs == {
        "per-node (cluster op)": (10, 15),
        "per-node (network)": (6, pytest.approx(0.7 / 3, abs=1e-5)),
    }


def test_the_attempts_of_one_job_are_one_sample(log):
    lines = [
        attempt("a", 0, 9, 2, ready=9, attempt=3),
        attempt("a", 0, 0, 1, outcome="retry"),
        attempt("a", 0, 3, 1, ready=3, attempt=2, outcome="deferred"),
    ]
    report = report_logs([log(lines)])
    assert (report.samples, report.causes) == (1, {"defer": 5, "backoff": 2})
    assert (report.by_task[0].wait.max, report.by_task[0].run.p50) == (7, 2)


def test_names_stay_text_on_the_terminal_and_the_page(log):
    name = "<script>alert(1)</script>\x1b[2J"
    lines = [attempt(f"j{n}", 0, n, 1, task=name, queue=name) for n in range(30)]
    report = report_logs([log(lines)])
    assert "\x1b" not in str(report)
    assert "<script>alert" in str(report)
    assert "<script>" not in page(report, "log")
    assert "&lt;script&gt;" in page(report, "log")


@pytest.mark.parametrize("cause", ["deferred", "starved"])
def test_the_report_fits_80_columns(log, cause):
    assert max(map(len, str(report_logs([log(capture(cause, 1)[0])])).splitlines())) <= 80


ODD = st.sampled_from(
    [None, True, "", "x", -1, 0, 1e9, 1e308, 10**30, -EPOCH, 0.5, [], {}, "0001-01-01", "\ud800"]
)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.data())
def test_no_missing_or_mistyped_field_crashes_the_report(tmp_path_factory, data):
    lines = [event(50, 20, defers=1), event(52, 9), attempt("a", 0, 5, 1), attempt("b", 0, 6, 1)]
    lines = data.draw(st.sampled_from([lines, lines[:1], lines[2:]]))
    for _ in range(data.draw(st.integers(1, 5))):
        record = data.draw(st.sampled_from(lines))
        if type(record.get("extra")) is dict and record["extra"] and data.draw(st.booleans()):
            record = record["extra"]
        key = data.draw(st.sampled_from(sorted(record)))
        if data.draw(st.booleans()):
            del record[key]
        else:
            record[key] = data.draw(ODD)
    report = report_logs([write(tmp_path_factory.getbasetemp() / "odd.log", lines)])
    assert report.samples + report.skipped + report.repeated == len(lines)
    assert all(row.wait.p50 >= 0 for row in report.by_lane)
    assert "nan" not in str(report).split()
    assert "</html>" in page(report, "log")
