"""What was a test with task_always_eager: pytest test_after.py"""

import billing
from after import app, check_out

from sooner.testing import run_jobs, temporary_store


def test_a_cut_off_charge_is_retried(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with temporary_store(app):
        job = check_out.enqueue(billing.FLAKY)
        run_jobs(app, fast_forward=True)  # skips the backoff
        assert job.refresh().state == "succeeded"
