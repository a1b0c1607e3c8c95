"""Reading trace files as they are published, exported and saved by hand."""

import csv
import gzip
import io
import json
from datetime import UTC, datetime

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sooner.errors import InvalidInput
from sooner.traces import trace as trace_module
from sooner.traces.files import read_trace
from sooner.traces.formats.csv import write_csv
from sooner.traces.formats.layout import Layout
from sooner.traces.trace import Recorder

CLEAN = "arrival_ms,key,duration_ms,size\n1000,a,1500.5,12\n2000.25,b,20,\n3000,a,0,4096\n"
SWF = "{} {} 0 {} 4 -1 -1 4 {} -1 {} {} 1 -1 {} -1 -1 -1\n"


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("traces") / "trace"

    def read(content, **layout):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_trace(path, Layout(**layout))

    return read


def jobs(trace):
    """(arrival, key, duration, size) in order of arrival, to a microsecond."""
    keys = [trace.keys[key] for key in trace.key_ids]
    arrivals, durations = (trace.origin + trace.arrivals).round(6), trace.durations.round(6)
    return list(zip(arrivals.tolist(), keys, durations.tolist(), trace.hints(), strict=True))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        gzip.compress(CLEAN.encode(), mtime=0),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", ",\n\n") + ",,,,\n",
        "Jobs of March, exported\n\nsep=,\n" + CLEAN,
        CLEAN.replace("arrival_ms,key,duration_ms", "Arrival (ms),TASK,durationMs"),
        CLEAN.replace("\n3000", "\narrival_ms,key,duration_ms,size\n3000"),
        CLEAN.replace("\n3000", "\n\ufeffarrival_ms,key,duration_ms,size\n3000"),
        *(CLEAN.replace("20,", f"20,{absent}") for absent in ("NULL", r"\N", "NA", "NaN")),
        CLEAN.replace(",", ";"),
        CLEAN.replace("1500.5", '"1,500.5"').replace("4096", '"4,096"'),
        "size;duration_ms;key;arrival_ms\n12;1.500,5;a;1.000\n;20;b;2 000,25\n4.096;0;a;3000\n",
        "arrival;key;duration;size\n1 s;a;1,5005s;12\n2000,25 ms;b;20 MS;\n3 sec;a;0 µs;4096\n",
        "arrival_s,key,runtime,size\n1,a,0:00:01.5005,12\n2.00025,b,00:00:00.02\n3,a,0:00:00,4096",
        "arrival_s,key,duration_us,size,note\n1,a,1500500,12,x\n2.00025,b,2e4\n3,a,0,4096.0,y\n",
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(read, content):
    trace = read(content)
    assert jobs(trace) == [(1, "a", 1.5005, 12), (2.00025, "b", 0.02, None), (3, "a", 0, 4096)]
    assert trace.rows.tolist() == [0, 1, 2]


def test_rows_in_any_order_keep_their_numbers_and_ties_their_order(read):
    trace = read("arrival_s,key,duration_s,priority\n9,a,1,\n\n2,b,1,-5\n2,c,1,7\n")
    assert [key for _, key, _, _ in jobs(trace)] == ["b", "c", "a"]
    assert trace.rows.tolist() == [1, 2, 0]
    assert trace.priorities.tolist() == [-5, 7, 0]


def test_an_azure_invocation_arrives_at_its_end_less_its_duration(read):
    trace = read("app,func,end_timestamp,duration\nx,f,10.5,0.5\ny,f,12,9\n")
    assert jobs(trace) == [(3, "y/f", 9, None), (10, "x/f", 0.5, None)]


def test_options_name_the_columns_and_units_of_other_files(read):
    trace = read(
        "When,Who,What,Took,size\n2,ann,mail,250,huge\n",
        arrival_column="when",
        duration_column="Took",
        key_column=("who", "what"),
        size_column="",
        unit="ms",
        arrival_unit="min",
    )
    assert jobs(trace) == [(120, "ann/mail", 0.25, None)]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("2024-03-12T23:59:30Z", "2024-03-13T02:30:00.5+02:30"),
        ("2024-03-12 18:59:30-05", "2024/03/13 00:00:00,5 UTC"),
        ("12/03/2024 23:59:30", "13/03/2024 0:00:00.5"),
        ("3/12/24, 11:59:30 PM", "3/13/24 12:00:00.5 am"),
        ("Tue, 12 Mar 2024 23:59:30 GMT", "Wed, 13 Mar 2024 01:00:00.5 +0100 CET"),
        ("Mar 12, 2024 @ 23:59:30.000", "Mar 13, 2024 @ 00:00:00.500"),
        ("12 Mar 2024 23:59:30", "13-MAR-2024 00:00:00.5"),
    ],
)
def test_dates_are_arrivals(read, first, second):
    trace = read(f"arrival;key;duration_s\n{first};a;1\n{second};a;1\n")
    assert trace.origin == datetime(2024, 3, 12, 23, 59, 30, tzinfo=UTC).timestamp()
    assert trace.arrivals.tolist() == [0, 30.5]


def test_what_is_ambiguous_is_refused_until_an_option_settles_it(read):
    dates = "arrival,key,duration_s\n01/02/2023,a,1\n01/03/2023,a,1\n"
    with pytest.raises(InvalidInput, match=r"'01/02/2023'.*--date-order"):
        read(dates)
    assert read(dates, date_order="mdy").span == 86400
    assert read(dates, date_order="dmy").span == 28 * 86400
    numbers = "arrival_s;key;duration_s\n0;a;1,250\n"
    with pytest.raises(InvalidInput, match=r"line 2.*'1,250'.*--decimal"):
        read(numbers)
    assert [read(numbers, decimal=mark).durations[0] for mark in ",."] == [1.25, 1250]
    numbers = "arrival_s;key;duration_s\n0;a;950\n1;a;1.250\n"
    with pytest.raises(InvalidInput, match=r"line 3.*'1\.250'.*--decimal"):
        read(numbers)
    assert [read(numbers, decimal=mark).durations[1] for mark in ".,"] == [1.25, 1250]


def test_a_short_year_is_not_taken_for_the_day(read):
    year_first = "arrival,key,duration_s\n25-01-13 14:30,a,1\n25-01-14 14:30,a,1\n"
    with pytest.raises(InvalidInput, match=r"'25-01-13'.*--date-order ymd"):
        read(year_first)
    year_last = "arrival,key,duration_s\n13-01-25 14:30,a,1\n14-01-25 14:30,a,1\n"
    assert jobs(read(year_first, date_order="ymd")) == jobs(read(year_last))


def test_a_spreadsheets_dates_are_not_taken_for_seconds(read):
    rows = "enqueued_at,task,duration\n45670.5,a,15\n45671.25,a,2\n"
    with pytest.raises(InvalidInput, match=r"spreadsheet.*--arrival-unit d"):
        read(rows, unit="s")
    assert read(rows, unit="s", arrival_unit="d").span == 18 * 3600
    assert read(rows, unit="s", arrival_unit="s").span == 0.75


def test_the_unit_of_run_times_is_not_forced_on_unix_times(read):
    rows = "enqueued_at,task,duration\n1738333805,a,1500\n1738333807,a,200\n"
    with pytest.raises(InvalidInput, match=r"Unix time in s.*--arrival-unit s"):
        read(rows, unit="ms")
    assert read(rows, unit="s").span == read(rows, unit="ms", arrival_unit="s").span == 2
    assert read(rows, unit="ms", arrival_unit="ms").span == pytest.approx(0.002)


@pytest.mark.parametrize("content", [SWF.format(1, 0, 5, 60, 1, 7, -1), '{"event": "attempt"}'])
def test_a_csv_option_is_not_ignored_for_another_format(read, content):
    with pytest.raises(InvalidInput, match="--size-column is for a CSV file"):
        read(content, size_column="")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "\n4000,a,soon,\n", "line 6: duration_ms must be a plain number, got 'soon'"),
        (CLEAN + "4000,a,NaN,\n", "line 5: duration_ms must be a finite number"),
        (CLEAN + "4000,a,-1,\n", "line 5: duration_ms is negative"),
        (CLEAN + "4000,a\n", "line 5: duration_ms must be a plain number, got nothing"),
        ("arrival_ms,duration_ms,key\n0,1000,a\n7,3", "line 3: it ends before its key"),
        (CLEAN + "4000,a,1,5,9\n", "line 5: 5 cells under a header of 4"),
        (CLEAN + '4000,"a,1,\n5000,b,1,\n', "line 5: .*quotes"),
        (CLEAN + "1e300,a,1,\n", "line 5: .*is the unit right"),
        (CLEAN + "6000.25,Total,1520.5,\n", "line 5 is a row of totals"),
        ("app,func,end_timestamp,duration\nx,f,9,2\nx,f,8,3\nTotal,,17,5\n", "row of totals"),
        ("arrival_s,key,duration\n0,a,5 ms\n1,a,7\n", "line 3: duration must be a time such as"),
        ("arrival,key,duration_s\n23:59:30,a,1\n", "line 2: arrival must be a number or a date"),
        ('{\n"event": "attempt"\n}\n', "one event on each line"),
        ("arrival_ms,key,duration_ms\n1.73833E+12,a,5\n", "a spreadsheet has rounded arrival_ms"),
        ('{"level": "info"}\n', "1 of its lines are no job events"),
        ("arrival_s,key,duration_s,priority\n0,a,1,256\n", "line 2: a priority is"),
        ("arrival,key,duration\n0,a,1\n", "what unit 'arrival' is in: give --unit"),
        ("Title\nwhen,key,duration_s\n", "--arrival-column. Line 2 has 'when,key,duration_s'"),
        ("arrival_s,key,duration_s,duration_ms\n", "2 columns could be the duration"),
        ("arrival_s,key,duration_s\n", "no jobs"),
        ("\n", "empty"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], "gzip data is damaged"),
        (SWF.format(1, 0, 5, 60, 1, 7, -1) + "2 3 4\n", "line 2: an SWF record has 18 fields"),
    ],
)
def test_bad_input_is_refused_with_its_place_and_cause(read, content, message):
    with pytest.raises(InvalidInput, match=message):
        read(content)


def test_an_interval_may_have_days(read):
    trace = read("arrival_s;key;duration\n0;a;1 day, 2:03:04\n1;a;0 days 00:01:00.5\n")
    assert trace.durations.tolist() == [93784, 60.5]


def test_a_task_named_sum_is_no_row_of_totals(read):
    assert len(read("arrival_s,key,duration_s\n0,sum,1\n1,sum,1\n")) == 2


def test_a_trace_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(trace_module, "MAX_JOBS", 2)
    with pytest.raises(InvalidInput, match="at most 2 jobs"):
        read(CLEAN)


def test_swf_leaves_out_unknown_and_partial_runs_and_says_so(read):
    trace = read(
        "; Version: 2.2\n;\n"
        + SWF.format(1, 100, 30, 60, 1, 7, -1)
        + SWF.format(2, 110, -1, 60, 5, 7, -1)
        + SWF.format(3, 120, 10, 60, 2, 8, 3)
        + SWF.format(3, 120, 25, -1, 1, 8, 3)
    )
    assert jobs(trace) == [(100, "user 7", 30, 60), (120, "user 8, queue 3", 25, None)]
    assert trace.rows.tolist() == [0, 3]
    assert trace.notes[-1].endswith(": 2.")


def test_a_json_log_is_a_trace_of_its_attempts(read):
    def event(id, ready, **more):
        times = {"enqueued_at": ready, "ready_at": ready, "started_at": 50, "run_seconds": 2}
        return json.dumps({"event": "attempt", "id": id, "task": "mail", **times, **more})

    trace = read("\n".join(["noise\n" * 500, event("b", 20, label="acme", size=9), event("a", 10)]))
    assert jobs(trace) == [(10, "mail", 2, None), (20, "mail[acme]", 2, 9)]
    events = [json.loads(event("b", 20, label="acme", size=9)), json.loads(event("a", 10))]
    shipped = [{"@timestamp": "2025-01-31T14:30:05Z"} | each for each in events]  # as by Logstash
    for array in json.dumps(events), json.dumps(events, indent=2), json.dumps(shipped):
        assert jobs(read(array)) == jobs(read(gzip.compress(array.encode()))) == jobs(trace)


@settings(derandomize=True, deadline=None)
@given(
    st.lists(
        st.tuples(
            st.integers(0, 2 * 10**12).map(lambda ms: ms / 1000),
            st.text("ab é'\"=+-@,;|\\", max_size=5),
            st.integers(0, 10**9).map(lambda us: us / 1e6),
            st.none() | st.floats(0, 1e18),
            st.integers(-100, 100),
        ),
        min_size=1,
    )
)
def test_a_written_trace_reads_back_the_same_and_holds_no_formula(read, rows):
    recorder, file = Recorder(), io.StringIO()
    for row in rows:
        recorder.add(*row)
    written = recorder.trace()
    write_csv(written, file)
    trace = read(file.getvalue())
    assert jobs(trace) == jobs(written)
    assert np.array_equal(trace.priorities, written.priorities)
    cells = csv.DictReader(file.getvalue().splitlines())
    parts = [part for row in cells for part in row["key"].split(";")]
    assert not any(part.lstrip(' "').startswith(tuple("=+-@")) for part in parts)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.sampled_from(["", CLEAN]), st.text('0129.,;:-/eT "\n\r\0{}a', max_size=40))
def test_any_text_is_a_sound_trace_or_a_clear_error(read, start, text):
    try:
        trace = read(start + text)
    except InvalidInput as error:
        assert str(error).startswith("cannot read")
    else:
        assert (np.diff(trace.arrivals) >= 0).all()
        assert (trace.durations >= 0).all()
