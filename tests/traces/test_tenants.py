"""The `tenant` column, and `simulate --workers`."""

import csv
import io
import json
import os
import subprocess
import sys
from random import Random

import pytest
from click.testing import CliRunner

from sooner.cli import main

# One tenant's import, and then a job each from two others.
IMPORT = "arrival_s,key,duration_s,Tenant\n" + "0,a,1,big\n" * 100 + "10.5,a,1,x\n20.5,a,1,\n"


def sooner(trace, *arguments, code=0):
    result = CliRunner().invoke(main, [*map(str, arguments), "-"], input=trace)
    assert result.exit_code == code, result.output
    return result.stderr if code else result.stdout


def scores(trace, *options):
    report = sooner(trace, "simulate", "--slots", 2, "--policy", "learned", "--json", *options)
    return json.loads(report)["scenarios"][0]["policies"]


@pytest.mark.parametrize("workers", [1, 2])
def test_tenant_column_turns_sharing_on_beside_a_fifo_that_ignores_it(workers):
    fifo, learned = scores(IMPORT, "--workers", workers)
    assert list(learned["by_tenant"]) == ["big", "x", "(no tenant)"]
    assert fifo["by_tenant"]["x"]["mean_wait"] == 39.5
    assert learned["by_tenant"]["x"]["mean_wait"] == 0.5
    assert learned["by_tenant"]["(no tenant)"]["mean_wait"] == 0.5
    assert fifo["tenant_wait"] == pytest.approx((24.5 + 39.5 + 29.5) / 3)


def test_tenant_column_can_be_named_or_left_out():
    assert scores(IMPORT.replace("Tenant", "org"), "--tenant-column", "org") == scores(IMPORT)
    fifo, learned = scores(IMPORT, "--tenant-column", "")
    assert (learned["by_tenant"], learned["mean_wait"]) == ({}, fifo["mean_wait"])


def test_report_shows_the_busiest_tenants_as_text(tmp_path):
    trace = IMPORT.replace("big", "<b>ig") + "".join(f"30,a,1,t{n}\n" for n in range(20))
    text = sooner(trace, "simulate", "--slots", 2, "--html", tmp_path / "out.html")
    assert "23 tenants" in " ".join(text.split())
    assert all(part in text for part in ("Mean wait by tenant", "<b>ig", "(other tenants)"))
    assert "&lt;b&gt;ig" in (tmp_path / "out.html").read_text()


def test_export_keeps_tenants_and_guards_those_that_a_spreadsheet_would_run():
    exported = sooner(IMPORT.replace("big", "=1+1"), "export")
    tenants = [row["tenant"] for row in csv.DictReader(io.StringIO(exported))]
    assert tenants == ["'=1+1"] * 100 + ["x", ""]
    assert "=1+1" in scores(exported)[0]["by_tenant"]


def test_ties_between_tenants_do_not_depend_on_the_hash_seed():
    random = Random(0)
    rows = (f"{n / 10},a,{random.expovariate(1)},t{random.randrange(200)}\n" for n in range(400))
    trace = "arrival_s,key,duration_s,tenant\n" + "".join(rows)
    command = [sys.executable, "-m", "sooner", "simulate", "-", "--slots=2", "--json"]
    first, second = (
        subprocess.check_output(
            command, input=trace, text=True, env={**os.environ, "PYTHONHASHSEED": seed}
        )
        for seed in "12"
    )
    assert first == second


def test_more_workers_than_slots_are_refused():
    assert "each needs a slot" in sooner(IMPORT, "simulate", "--slots", 2, "--workers", 3, code=1)
