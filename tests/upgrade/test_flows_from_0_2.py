"""A flow that 0.2 left suspended resumes, repeats no finished step, and gets no result by guess.

All the flows of `flows.py` share one store for each engine, since starting a release is slow.
"""

import json
import re
import secrets
import shutil
from collections import defaultdict
from contextlib import closing
from pathlib import Path

import pytest

from tests.project import Project
from tests.upgrade.releases import run, run_by

RELEASE = "0.2"
BEGIN = """
from flows import CASES, app
from sooner.testing import run_jobs

for name, task in CASES.items():
    task.using(id=name).enqueue(*["first"] * (name == "coalesced"))
CASES["coalesced"].using(id="duplicate").enqueue("second")
run_jobs(app)
for name in ("message_handed_over", "message_in_the_mailbox"):
    app.job(name).send("early", "from 0.2")
CASES["coalesced"].using(id="next").enqueue("third")
"""
GO_ON = """
from flows import CASES, ROUNDS, app
from sooner.testing import run_jobs

def send(name, value):
    for id_ in (*CASES, "late child"):
        if app.job(id_).state in ("blocked", "scheduled", "ready"):
            app.job(id_).send(name, value)

for name in ("failed", "pool_that_failed", "nested_and_failed", "nested_and_given_retries"):
    app.job(name).retry()
app.job("cancelled").cancel()
app.job("sleep_made_longer").reschedule()
run_jobs(app)
print(app.job("sleeping").state)
run_jobs(app, fast_forward=True)
send("end", "one")
send("end", "two")
for number in range(ROUNDS):
    run_jobs(app, fast_forward=True)
    send("go", number)
run_jobs(app, fast_forward=True)
"""
# What each flow's body returns, with the random part of each step's value left out.
BODIES = {
    "sleeping": ["a", "b"],
    "sleep_made_longer": "b",
    "message_handed_over": ["a", "from 0.2"],
    "message_in_the_mailbox": ["one", "from 0.2"],
    "timed_out": ["a", "one"],
    "joined_small_and_large": [[2, 1], [100_000, 1]],
    "joining": ["x", "one"],
    "joined_twice": [["x"], "a", ["x"]],
    "caught_failed_child": ["ValueError", "b"],
    "caught_exception": ["code", "declined with code", "b"],
    "equal_calls": ["a"] * 12,
    "equal_calls_awaited_backwards": ["a", "a"],
    "distinct_branches": [["b", "b2"], ["c", "c2"], "d", "d"],
    "branches_that_wait_alike": ["one", "two"],
    "race": ["fast", "b"],
    "order_of_completion": ["c", "d", "b"],
    "nested": [["inner", "b"], ["inner", "c"]],
    "nested_and_failed": [[["inner", "b"], ["inner", "a"]], ["inner", "c"]],
    "nested_and_given_retries": "inner",
    "in_threads": [["b", "c", "d"], "e"],
    "pool_that_failed": ["a", "b", "c", "d"],
    "methods_and_objects": ["b1", "b2", "b", "c", "d", "e"],
    "long_arguments": ["b", "c", "d"],
    "reordered_calls": {"b": "b", "c": "c"},
    "coalesced": ["second", "second"],
    "failed": ["b", "a"],
    "backing_off": ["b", "a"],
    "branch_that_failed": ["a", "b", "c"],
}
RANDOM = r":[0-9a-f]{8}"


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def upgraded(request, release_source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("flows")
    url = str(folder / "sooner.db")
    if request.param == "postgres":
        url = f"{request.getfixturevalue('postgres').url}?schema=test_{secrets.token_hex(6)}"
    with closing(Project(folder, url)) as project:
        project.tasks("")
        shutil.copy(Path(__file__).with_name("flows.py"), folder)
        run(run_by(release_source, project), BEGIN)
        project.allow("upgraded")
        project.sleeper_state = run(project, GO_ON).strip()
        yield project


def seen_by(project, name):
    """Return what a flow saw at each place, which must be the same on all of its runs."""
    seen = defaultdict(list)
    for place, value in map(json.loads, project.notes(f"{name} saw")):
        seen[place].append(value)
    for place, values in seen.items():
        assert values == [values[0]] * len(values), place
    return {place: values[0] for place, values in seen.items()}


@pytest.mark.parametrize("name", BODIES)
def test_a_flow_sees_what_it_saw_before_and_repeats_no_step(upgraded, name):
    job = upgraded.module.app.job(name)
    assert job.state == "succeeded", job.error
    seen = seen_by(upgraded, name)
    assert json.loads(re.sub(RANDOM, "", json.dumps(seen["body"]))) == BODIES[name]
    assert [seen[f"message {number}"] for number in range(3)] == [0, 1, 2]
    ends = [value for place, value in seen.items() if place == "body" or "round" in place]
    used = re.findall(rf"(?<=\")\w+{RANDOM}", json.dumps(ends))
    assert sorted(used) == sorted(upgraded.notes(f"{name} made"))


@pytest.mark.parametrize(
    ("name", "cause"),
    [("equal_branches", "in several branches"), ("changed_argument", "has other arguments")],
)
def test_a_flow_stops_where_it_would_take_a_guess_to_go_on(upgraded, name, cause):
    job = upgraded.module.app.job(name)
    assert job.state == "failed"
    assert job.error.type == "StepChanged" and cause in job.error.message
    assert seen_by(upgraded, name) and len(upgraded.notes(f"{name} made")) == 2


def test_a_sleep_is_not_cut_short(upgraded):
    assert upgraded.sleeper_state == "scheduled"


def test_a_coalesced_flow_ends_its_duplicate_and_leaves_a_later_call_its_own_run(upgraded):
    assert upgraded.module.app.job("duplicate").state == "succeeded"
    assert seen_by(upgraded, "next")["body"][0] == "third"


def test_a_flow_that_is_cancelled_after_the_upgrade_cleans_up_with_its_old_results(upgraded):
    assert upgraded.module.app.job("cancelled").state == "cancelled"
    first, clean_up = upgraded.notes("cancelled made")
    assert seen_by(upgraded, "cancelled") == {"first": first, "clean-up": clean_up}
    assert clean_up.startswith(first)
