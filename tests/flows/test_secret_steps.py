"""Flows that hold secrets resume exactly, whichever keys their workers have."""

import asyncio
from contextlib import suppress

import pytest
from pydantic import SecretStr

import sooner
from sooner import Secret
from sooner.testing import run_jobs
from tests.dumps import dump
from tests.keys import NEW, OLD, use_keys

MARK = "hunter2/xyzzy"


@pytest.fixture(autouse=True)
def _keys(monkeypatch):
    use_keys(monkeypatch, OLD)


def is_left(job):
    job.refresh()
    return job.state == "ready" and job.error.type == "MissingKey"


@pytest.mark.parametrize(("before", "after"), [([OLD], [NEW, OLD]), ([], [NEW]), ([], [])])
def test_a_flow_resumes_after_its_keys_have_changed(app, monkeypatch, before, after):
    calls = []

    @sooner.step
    def use(tokens: object) -> int:
        calls.append(tokens)
        return len(calls)

    @app.task
    def flow() -> list[int]:
        given = [SecretStr(MARK), [1] * 9 + [Secret(MARK)], {Secret("a"), Secret("b")}]
        return [*map(use, given), sooner.receive("go"), use(given[0])]

    use_keys(monkeypatch, *before)
    job = flow.enqueue()
    run_jobs(app)
    use_keys(monkeypatch, *after)
    job.send("go", 0)
    run_jobs(app, resume_every_step=True)
    assert job.result(0) == [1, 2, 3, 0, 4]


def test_a_step_that_is_given_another_secret_is_another_call(embedded, monkeypatch):
    use, tokens = sooner.step(name="use")(lambda token: None), [Secret(MARK)]

    @embedded.task
    def flow() -> None:
        use(tokens[-1])
        sooner.receive("go")

    job = flow.enqueue()
    run_jobs(embedded)
    tokens.append(Secret("other"))
    use_keys(monkeypatch, NEW, OLD)
    job.send("go")
    run_jobs(embedded)
    assert job.refresh().error.type == "StepChanged" and "token" in job.error.message


def test_a_steps_exception_comes_back_whole_and_is_hidden_when_it_ends_the_job(app):
    caught = []

    @sooner.step
    def log_in() -> None:
        raise ValueError(f"bad password {Secret(MARK).get_secret_value()}")

    @app.task(retries=0)
    def flow() -> None:
        try:
            log_in()
        except ValueError as error:
            caught.append(error.args)
            sooner.sleep(60)
            raise

    job = flow.enqueue()
    run_jobs(app, fast_forward=True)
    assert caught == [(f"bad password {MARK}",)] * 2
    assert job.refresh().error.message.startswith("bad password [hidden]")
    assert "xyzzy" not in dump(app.store)


@pytest.mark.parametrize("holder", ["argument", "result", "error"])
@pytest.mark.parametrize("is_async", [False, True])
def test_a_worker_that_cannot_read_a_flows_steps_leaves_it(app, monkeypatch, holder, is_async):
    runs, given = [], Secret(MARK) if holder == "argument" else None

    @sooner.step
    def use(given: Secret | None) -> Secret | None:
        runs.append(1)
        if holder == "error":
            raise KeyError(Secret(MARK).get_secret_value())
        return Secret(MARK) if holder == "result" else None

    @sooner.step
    async def ause(given: Secret | None) -> Secret | None:
        return use.__wrapped__(given)

    def flow() -> Secret:
        with suppress(Exception):
            use(given)
        sooner.receive("go")
        return Secret(MARK)

    async def aflow() -> Secret:
        await asyncio.gather(ause(given), return_exceptions=True)
        await sooner.areceive("go")
        return Secret(MARK)

    job = app.task(aflow if is_async else flow).enqueue()
    run_jobs(app)
    job.send("go")
    use_keys(monkeypatch, NEW)
    run_jobs(app)
    assert is_left(job) and len(runs) == job.attempts == 1
    use_keys(monkeypatch, NEW, OLD)
    run_jobs(app)
    assert job.result(0) == Secret(MARK)
    use_keys(monkeypatch, OLD)
    with pytest.raises(sooner.InvalidInput, match=r"not in \$SOONER_KEYS"):
        job.result(0)


@pytest.mark.parametrize("source", ["message", "child", "long child"])
def test_a_flow_is_left_when_a_secret_comes_that_its_worker_cannot_read(app, monkeypatch, source):
    child = app.task(name="child")(lambda length: [Secret(MARK), "x" * length])
    use_keys(monkeypatch, NEW)
    done = child.enqueue(900_000 if source == "long child" else 0)
    run_jobs(app)

    @app.task
    def flow() -> bool:
        try:
            got = (
                sooner.receive("go") if source == "message" else sooner.join([app.job(done.id)])[0]
            )
        except Exception:
            return False
        return got[0] == Secret(MARK)

    job = flow.enqueue()
    job.send("go", [Secret(MARK)])
    use_keys(monkeypatch, OLD)
    run_jobs(app)
    assert is_left(job)
    use_keys(monkeypatch, OLD, NEW)
    run_jobs(app)
    assert job.result(0) is True


def test_a_cancelled_flow_waits_for_the_key_to_clean_up(app, monkeypatch):
    released = []
    token, release = sooner.step(name="a")(lambda: Secret(MARK)), sooner.step(released.append)

    @app.task
    def flow() -> None:
        held = token()
        try:
            sooner.receive("go")
        except sooner.Cancelled:
            release(held)
            raise

    job = flow.enqueue()
    run_jobs(app)
    job.cancel()
    use_keys(monkeypatch, NEW)
    run_jobs(app)
    assert job.refresh().state == "ready"
    use_keys(monkeypatch, OLD)
    run_jobs(app)
    assert job.refresh().state == "cancelled" and released == [Secret(MARK)]


def test_text_that_only_looks_like_a_stored_secret_holds_no_flow_up(embedded):
    text, same = "$secret:00000000:AAAA", sooner.step(name="same")(lambda text: text)
    flow = embedded.task(name="flow", lock=lambda text: text)(lambda text: same(same(text)))
    job = flow.enqueue(text)
    run_jobs(embedded, resume_every_step=True)
    assert job.result(0) == text


def test_an_event_with_a_secret_is_not_sent_again_by_a_retry(embedded):
    @embedded.task(retries=1)
    def task() -> None:
        sooner.current_job().emit(Secret(MARK))
        assert sooner.current_job().attempt == 2

    job = task.enqueue()
    run_jobs(embedded, fast_forward=True)
    assert [event.value for event in job.stream(timeout=0)] == [Secret(MARK)]
