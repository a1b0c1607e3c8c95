import random

import pytest

from sooner.waits import report_logs
from tests.insight.report.captures import (
    NODE_A,
    NODE_B,
    Operation,
    attempt,
    capture,
    dispatch,
    event,
    write,
)


@pytest.fixture
def lanes(tmp_path):
    def judged(lines):
        return {row.lane: row for row in report_logs([write(tmp_path / "log", lines)]).by_lane}

    return judged


@pytest.mark.parametrize("slots", [1, 2, 5])
@pytest.mark.parametrize("cause", ["none", "deferred", "saturated", "starved", "held"])
def test_a_capture_gets_the_verdict_of_its_cause(lanes, cause, slots):
    for seed in range(2):
        lines, lane = capture(cause, seed, slots)
        found = lanes(lines)
        assert found[lane].verdict == cause
        assert found["user_facing"].verdict == ("saturated" if cause == "starved" else "none")


def test_starvation_names_the_work_that_ran_instead(lanes):
    lines, lane = capture("starved", 1)
    found = lanes(lines)
    assert (found[lane].behind[0].task, found[lane].doubt) == ("user_facing_op", None)
    assert found[lane].behind[0].share > 0.95
    assert NODE_A in found["user_facing"].evidence


def test_a_higher_lane_on_another_node_starves_nobody(lanes):
    rng = random.Random(1)
    busy = [Operation(n, "user_facing", 3) for n in range(300)]
    gated = [Operation(10 + n, "background", 1, gated_until=400) for n in range(30)]
    found = lanes([*dispatch(NODE_A, busy, rng), *dispatch(NODE_B, gated, rng)])
    assert found["background"].verdict == "held"


def test_a_queue_for_any_node_is_starved_when_every_node_is_busy(lanes):
    rng = random.Random(1)
    busy = [Operation(n, "user_facing", 3) for n in range(300)]
    lines = [*dispatch(NODE_A, busy, rng), *dispatch(NODE_B, busy, rng)]
    lines += [event(455 + n, 440, queue="any-clusteroperation-background") for n in range(30)]
    assert lanes(lines)["background"].verdict == "starved"


def test_deferral_is_ruled_out_before_starvation_is_called(lanes):
    work = [Operation(n, "user_facing", 2.2) for n in range(300)]
    work += [Operation(10 + n, "background", 0.2, defers=30) for n in range(30)]
    assert lanes(dispatch(NODE_A, work, random.Random(1)))["background"].verdict == "deferred"


def test_one_deferral_does_not_excuse_a_long_starvation(lanes):
    work = [Operation(n, "user_facing", 3) for n in range(300)]
    work += [Operation(10 + n, "background", 0.2, defers=1) for n in range(30)]
    assert lanes(dispatch(NODE_A, work, random.Random(1)))["background"].verdict == "starved"


def test_jobs_scheduled_for_tomorrow_do_not_hide_todays_backlog(lanes):
    lines = [attempt(f"now{n}", 0, n, 1) for n in range(100)]
    lines += [attempt(f"later{n}", 0, 86400 + n, 1, ready=86400 + n) for n in range(30)]
    assert lanes(lines)["0"].verdict == "saturated"


def test_one_stuck_node_among_many_is_found(lanes):
    lines = [event(n, 0.5, queue=f"{NODE_B}-clusteroperation-background") for n in range(1000)]
    lines += [event(900 + n, 600, queue=f"{NODE_A}-clusteroperation-background") for n in range(20)]
    found = lanes(lines)["background"]
    assert (found.wait.p90, found.verdict) == (0.5, "held")
    assert NODE_A in found.evidence


def test_a_backlog_of_tiny_jobs_is_saturation_though_the_slots_look_empty(lanes):
    lines = [attempt(f"j{n}", 0, n / 1000, 1e-6, slots=8) for n in range(3000)]
    assert lanes(lines)["0"].verdict == "saturated"


def test_pauses_between_batches_of_tiny_jobs_are_no_hold_but_a_slow_pace_is(lanes):
    batches = [attempt(f"j{n}", 0, n // 300 * 0.2 + n / 1e5, 1e-6, slots=8) for n in range(3000)]
    assert lanes(batches)["0"].verdict == "saturated"
    assert (
        lanes(attempt(f"j{n}", 0, n / 10, 1e-6, slots=8) for n in range(300))["0"].verdict == "held"
    )


def test_waiting_behind_a_lower_lane_is_not_starvation(lanes):
    lines = [attempt(f"low{n}", 11 * n, 11 * n, 10, priority=-5) for n in range(30)]
    lines += [attempt(f"high{n}", 11 * n + 1, 11 * n + 10, 0.1) for n in range(30)]
    found = lanes(lines)["0"]
    assert found.verdict == "saturated"
    assert "Reserve" in found.advice


def test_a_capture_that_begins_mid_backlog_is_judged_on_what_it_shows(lanes):
    lines, lane = capture("saturated", 1)
    found = lanes(line for line in lines if line["ts"] > "2026-08-23T08:22:00")[lane]
    assert found.verdict == "saturated"
    assert "does not cover" in found.doubt


def test_the_question_is_open_with_few_samples_or_no_contention(lanes):
    assert "too few samples" in lanes(attempt(f"j{n}", 0, n, 1) for n in range(5))["0"].doubt
    assert "compete" in lanes(capture("none", 1)[0])["background"].doubt
    assert lanes(capture("saturated", 1)[0])["user_facing"].doubt is None
