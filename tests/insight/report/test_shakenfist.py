"""What a Shaken Fist log shows of its deferrals, its folds and its time zone."""

import json

import pytest

from sooner.waits import report_logs
from tests.insight.report.captures import EPOCH, attempt, event, iso, write

HOUR = 3600


@pytest.fixture
def read(tmp_path):
    return lambda lines, **options: report_logs([write(tmp_path / "log", lines)], **options)


def lane(report, name="user_facing"):
    return next(row for row in report.by_lane if row.lane == name)


def busy_slot(wait):
    """One slot runs job after job, and each was deferred three times."""
    return [event(n, wait, 1, defers=3, id=f"op{n}") for n in range(1, 600)]


def deferrals(id, *delays):
    return [
        {
            "ts": iso(0),
            "message": f"Execution deferred for {delay} seconds",
            "extra": {"waiting_on": None, "defer_count": count},
            "node_inst_op": id,
        }
        for count, delay in enumerate(delays, 1)
    ]


@pytest.mark.parametrize(
    ("wait", "verdict"), [(40, "saturated"), (47, "deferred"), (90, "saturated")]
)
def test_waits_beside_a_busy_slot_are_in_doubt_if_nothing_times_their_deferrals(
    read, wait, verdict
):
    found = lane(read(busy_slot(wait)))
    assert found.verdict == verdict
    assert "does not time its deferrals" in found.doubt
    assert "will not help" not in found.advice


def test_quiet_times_show_that_deferrals_double_from_a_tenth_of_a_second(read):
    quiet = [event(10 * n - 20_000, 1.5, defers=3) for n in range(100)]
    report = read(busy_slot(47) + quiet)
    assert (lane(report).verdict, lane(report).doubt) == ("saturated", None)
    assert report.deferral_costs[0].seconds == pytest.approx(0.7 / 3, abs=1e-5)

    beside_free_slots = [event(100 * n - 9000, 40, defers=3) for n in range(30)]
    assert lane(read(beside_free_slots + quiet)).verdict == "held"


@pytest.mark.parametrize(
    ("delays", "verdict"), [((0.1, 0.2, 0.4), "saturated"), ((15, 15, 15.0), "deferred")]
)
def test_deferral_events_settle_what_each_deferral_cost(read, delays, verdict):
    stated = [line for n in range(1, 600) for line in deferrals(f"op{n}", *delays)]
    report = read(stated + busy_slot(47) + stated[:50])
    assert (lane(report).verdict, lane(report).doubt, report.skipped) == (verdict, None, 0)
    assert report.causes["defer"] == pytest.approx(599 * sum(delays), abs=0.01)


def test_a_log_that_spans_the_change_of_schedule_gets_each_in_its_time(read):
    before = [event(100 * n, 31, defers=2) for n in range(30)]
    after = [event(100 * n, 1, defers=2) for n in range(30, 60)]
    report = read(before + after)
    assert report.causes["defer"] == pytest.approx(30 * 30 + 30 * 0.3, abs=0.01)
    assert (lane(report).verdict, lane(report).doubt) == ("deferred", None)


def test_deferrals_on_no_known_schedule_are_noted(read):
    report = read(event(100 * n, 30, defers=1) for n in range(30))
    assert lane(report).verdict == "deferred" and lane(report).doubt
    assert "30 samples" in report.notes[0]


def test_folds_are_counted_once_and_not_called_zero_where_no_event_has_them(read):
    lines = [event(10 * n, 1) for n in range(4)]
    assert read(lines).folds is None and "fold" not in str(read(lines))
    lines[0]["extra"] |= {"coalesce_outcome": "batch_size_one"}
    assert read(lines).folds == 0
    lines[1]["extra"] |= {"coalesce_outcome": "ran", "coalesce_folded": 3}
    lines[3]["extra"] |= {"coalesce_outcome": "ran", "coalesce_folded": 2}
    assert "4 jobs, 5 folds" in str(read(lines + lines))
    assert read(lines, since=EPOCH + 15).folds == 2


COLLECTORS = {
    "Loki": lambda at, line: f'{iso(at)} {{job="shakenfist"}} {line}',
    "journal": lambda at, line: f"{iso(int(at)).replace('.000Z', '+0000')} a sf[1]: {line}",
    "Docker": lambda at, line: {"log": line, "time": iso(at)},
    "journald": lambda at, line: {
        "MESSAGE": line,
        "__REALTIME_TIMESTAMP": f"{(EPOCH + at) * 1e6:.0f}",
    },
}


@pytest.mark.parametrize("collector", COLLECTORS)
@pytest.mark.parametrize("zone", [10, -7, 5.75])
def test_local_times_are_converted_by_the_collectors_clock(read, collector, zone):
    def line(n):
        local = json.dumps(event(60 * n + 1.5 + zone * HOUR, 1))
        late = 900 * (n == 5)  # one line was held up on its way
        return COLLECTORS[collector](60 * n + 2 + late, local) if n % 7 else local

    report = read(map(line, range(120)), since=EPOCH + HOUR)
    assert (report.samples, report.until) == (60, EPOCH + 119 * 60 + 1.5)
    assert f"UTC{zone:+g}" in report.notes[0]


@pytest.mark.parametrize(("zone", "kept"), [(10, 120), (-7, 0)])
def test_since_on_a_log_that_hides_its_zone_says_what_it_kept_and_why(read, zone, kept):
    report = read((event(60 * n + zone * HOUR, 1) for n in range(120)), since=EPOCH + HOUR)
    assert report.samples == kept
    assert "local time" in report.notes[0] and f"kept {kept} of 120" in report.notes[1]


def test_a_log_leaves_open_what_its_blind_spots_may_explain(read):
    rate_limited = (attempt(f"j{n}", 0, n / 100, 1e-3, slots=8) for n in range(3000))
    assert "rate limit" in lane(read(rate_limited), "0").doubt
    assert lane(read(attempt(f"j{n}", 0, n, 1) for n in range(50)), "0").doubt is None

    lines = [event(100 * n, 60) for n in range(30)]
    lines += [event(100 * n - 1, 0, 60, queue="any-clusteroperation-background") for n in range(30)]
    assert "any-node" in lane(read(lines)).doubt
