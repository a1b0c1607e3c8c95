"""`@app.batched` in `run_jobs`: what each job gets from its call, and how a bad one is found."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

import pytest

import sooner
from sooner import InvalidArguments, InvalidInput, JobFailed
from sooner.testing import run_jobs
from tests.store.driver import Driver


@dataclass
class Page:
    number: int


def service(app, bad=(), error=ValueError, **options):
    """Return a task that doubles numbers, but raises if any is bad, and the list of its calls."""
    calls = []

    @app.batched(**{"max_size": 64} | options)
    def double(numbers: list[int]) -> list[int]:
        calls.append(numbers)
        if any(number in bad for number in numbers):
            raise error("a bad number")
        return [2 * number for number in numbers]

    return double, calls


def numbered(task, count):
    return task.enqueue_many([(number,) for number in range(count)])


def failed(jobs):
    return {number for number, job in enumerate(jobs) if job.refresh().state != "succeeded"}


def test_jobs_share_calls_and_each_has_its_own_result(app):
    double, calls = service(app)
    jobs = numbered(double, 150)
    assert [job.id for job in run_jobs(app)] == [job.id for job in jobs]
    assert [len(call) for call in calls] == [64, 64, 22]
    assert [job.result(0) for job in jobs] == [*range(0, 300, 2)]
    assert {job.attempts for job in jobs} == {1}
    assert double([4]) == [8]


def test_items_and_results_are_typed_by_the_lists_annotations(embedded):
    @embedded.batched()
    async def turn(pages: Sequence[Page]) -> list[Page | Exception]:
        return [Page(page.number + 1) for page in pages]

    job = turn.enqueue(Page(1))
    with pytest.raises(InvalidArguments, match="Expected `Page`"):
        turn.enqueue([Page(1)])
    run_jobs(embedded)
    assert job.result(0) == Page(2)


def test_an_exception_in_an_items_place_is_that_jobs_alone(app):
    calls, heard = [], []
    app.on_failure(lambda job: heard.append((job.id, job.error.type)))
    places = {1: KeyError("once"), 2: sooner.GiveUp("never"), 3: sooner.Defer(60), 4: object()}

    @app.batched(backoff=0)
    def look_up(numbers: list[int]):
        calls.append(numbers)
        return [places.pop(number, number) for number in numbers]

    jobs = numbered(look_up, 6)
    run_jobs(app)
    assert calls == [[0, 1, 2, 3, 4, 5], [1]]
    states = ["succeeded", "succeeded", "failed", "scheduled", "failed", "succeeded"]
    assert [job.refresh().state for job in jobs] == states
    assert sorted(heard) == [(jobs[2].id, "sooner.GiveUp"), (jobs[4].id, "InvalidResult")]


@pytest.mark.parametrize("wrong", [lambda items: items[1:], lambda items: None, "".join])
def test_a_result_of_the_wrong_length_fails_every_job_and_gives_none_a_value(embedded, wrong):
    calls = []

    @embedded.batched()
    def shout(words: list[str]) -> list[str]:
        calls.append(words)
        return wrong(words)

    jobs = shout.enqueue_many([("a",), ("b",), ("c",)])
    run_jobs(embedded, fast_forward=True)
    assert len(calls) == 1
    for job in jobs:
        with pytest.raises(JobFailed, match=r"was given 3 item\(s\) and returned (2 result|a )"):
            job.result(0)


@pytest.mark.parametrize("bad", [0, 37, 63])
def test_one_bad_item_in_64_is_found_in_14_calls_and_fails_alone(app, bad):
    double, calls = service(app, {bad}, retries=0)
    jobs = numbered(double, 64)
    run_jobs(app)
    assert len(calls) <= 14
    assert failed(jobs) == {bad}
    assert jobs[bad].error.message == "a bad number"
    assert all(job.result(0) == 2 * n for n, job in enumerate(jobs) if n != bad)


def test_a_bad_item_spends_its_retries_alone_and_its_neighbours_spend_none(embedded):
    double, calls = service(embedded, {5}, retries=2)
    jobs = numbered(double, 16)
    run_jobs(embedded)
    found, later = len(calls), double.using(delay=1).enqueue(99)
    run_jobs(embedded, fast_forward=True)
    assert sorted(calls[found:]) == [[5], [5], [99]]
    spent = Driver(embedded.store).query("SELECT id FROM sooner.job WHERE failures > 0")
    assert spent == [(jobs[5].id,)]
    assert later.result(0) == 198
    assert jobs[6].why().timeline[0].ending == "split"


@pytest.mark.parametrize("error", [ValueError, sooner.GiveUp])
@pytest.mark.parametrize("bad", [{0, 1}, {0, 31}, set(range(0, 32, 3))])
def test_several_bad_items_fail_and_no_other(embedded, bad, error):
    double, _ = service(embedded, bad, error, retries=1)
    jobs = numbered(double, 32)
    run_jobs(embedded, fast_forward=True)
    assert failed(jobs) == bad


def test_a_service_that_is_down_gets_three_calls_a_retry_and_the_batch_stays_whole(app):
    down = set(range(64))
    double, calls = service(app, down, ConnectionError, backoff=100)
    jobs = numbered(double, 64)
    run_jobs(app)
    assert [len(call) for call in calls] == [64, 1, 1]
    assert {job.refresh().state for job in jobs} == {"scheduled"}
    down.clear()
    run_jobs(app, fast_forward=True)
    assert [len(call) for call in calls[3:]] == [64]
    assert not failed(jobs)


def test_jobs_fail_for_good_if_the_service_stays_down(embedded):
    double, calls = service(embedded, range(64), ConnectionError)
    jobs = numbered(double, 64)
    run_jobs(embedded, fast_forward=True)
    assert len(calls) == 4 * 3 + 63  # on its last attempt, each job is called alone
    assert {job.refresh().error.type for job in jobs} == {"ConnectionError"}
    assert {job.state for job in jobs} == {"failed"}


@pytest.mark.parametrize("retries", [0, 2])
def test_a_good_job_among_bad_ones_never_fails_for_good(embedded, retries):
    bad = set(range(24)) - {11}
    jobs = numbered(service(embedded, bad, retries=retries)[0], 24)
    run_jobs(embedded, fast_forward=True)
    assert failed(jobs) == bad


@pytest.mark.parametrize("error", [ValueError, sooner.GiveUp, sooner.Retry])
def test_no_job_stores_an_error_that_quotes_another_tenants_item(embedded, caplog, error):
    @embedded.batched(mix_tenants=True, retries=1)
    def embed(texts: list[str]) -> None:
        try:
            raise KeyError(texts)
        except KeyError as cause:
            raise error(0) if error is sooner.Retry else error(texts) from cause

    for tenant in "abcd":
        embed.using(tenant=tenant).enqueue(f"item of {tenant}")
    run_jobs(embedded, fast_forward=True)
    stored = Driver(embedded.store).query(
        "SELECT tenant, job.error, attempt.error FROM sooner.job JOIN sooner.attempt ON job = seq"
    )
    assert {tenant for tenant, *_ in stored} == set("abcd")
    for tenant, final, earlier in stored:
        assert "item of" not in (final + earlier).replace(f"item of {tenant}", "")
        assert error is sooner.Retry or f"item of {tenant}" in final
    assert "item of d" in caplog.text


@pytest.mark.parametrize("asked", [sooner.Retry, sooner.Defer])
def test_retry_and_defer_apply_to_the_whole_call(embedded, asked):
    double, calls = service(embedded, bad := {0}, lambda _: asked(60))
    jobs = numbered(double, 8)
    run_jobs(embedded)
    bad.clear()
    run_jobs(embedded, fast_forward=True)
    assert [len(call) for call in calls] == [8, 8]
    assert not failed(jobs)


def test_run_jobs_raises_the_bad_items_error(embedded):
    double, _ = service(embedded, {3}, retries=0)
    numbered(double, 8)
    with pytest.raises(ValueError, match="a bad number"):
        run_jobs(embedded, raise_errors=True)


def test_a_call_is_bounded_in_bytes(app):
    sizes = []

    @app.batched(max_bytes=1000)
    def save(texts: list[str]) -> None:
        sizes.append([len(text) for text in texts])

    save.enqueue_many([("x" * size,) for size in (400, 400, 400, 5000, 10)])
    assert {job.state for job in run_jobs(app)} == {"succeeded"}
    assert sizes == [[400, 400], [400], [5000], [10]]


@pytest.mark.parametrize("mix", [False, True])
def test_tenants_share_a_call_only_if_the_task_says_so(app, mix):
    seen = []
    follow_up = app.task(name="follow_up")(lambda: None)

    @app.batched(mix_tenants=mix)
    def index(words: list[str]) -> list[str]:
        call = sooner.current_job()
        seen.append((call.tenant, sorted(job.tenant or "" for job in call.batch), call.meta))
        return [follow_up.enqueue().id] * len(words)

    jobs = [
        index.using(tenant=tenant, meta={"user": tenant, "region": "eu"}).enqueue("word")
        for tenant in ("a", "b", "a", "c")
    ]
    run_jobs(app)
    if mix:
        assert seen == [(None, ["a", "a", "b", "c"], {"region": "eu"})]
    else:
        assert sorted(each[:2] for each in seen) == [("a", ["a", "a"]), ("b", ["b"]), ("c", ["c"])]
    assert app.job(jobs[1].result(0)).tenant == (None if mix else "b")


def test_a_paused_tenant_is_left_out_of_a_mixed_call(app):
    double, calls = service(app, mix_tenants=True)
    for number, tenant in enumerate("abc"):
        double.using(tenant=tenant).enqueue(number)
    app.pause(tenant="b")
    run_jobs(app)
    assert [sorted(call) for call in calls] == [[0, 2]]


@pytest.mark.parametrize("is_async", [False, True])
def test_middleware_surrounds_each_job_and_may_keep_one_out_of_the_call(embedded, is_async):
    told = {}

    @embedded.middleware
    async def guard(job):
        number = job.arguments["numbers"]
        assert sooner.current_job() is job
        if number == 1:
            raise sooner.GiveUp("not allowed")
        try:
            yield
        finally:
            told[number] = job.outcome, job.result

    def halve(numbers):
        assert numbers == [0, 2, 3]
        return [sooner.GiveUp() if number % 2 else number // 2 for number in numbers]

    async def ahalve(numbers):
        return halve(numbers)

    jobs = numbered(embedded.batched()(ahalve if is_async else halve), 4)
    run_jobs(embedded)
    assert told == {0: ("succeeded", 0), 2: ("succeeded", 1), 3: ("failed", None)}
    assert failed(jobs) == {1, 3}


def test_a_bad_item_fails_alone_though_middleware_replaces_the_error(embedded):
    @embedded.middleware
    def translate(job):
        try:
            yield
        except ValueError as error:
            raise sooner.GiveUp("refused") from error

    jobs = numbered(service(embedded, {2})[0], 8)
    run_jobs(embedded)
    assert failed(jobs) == {2}
    assert jobs[2].error.message == "refused"


def test_a_mixed_calls_charge_is_divided_between_its_items_tenants(embedded, monkeypatch):
    tokens, charged = embedded.limit("tokens", rate=1000), {}

    def charge(self, limits, rule, kind, amount):
        charged[kind.tenant] = amount

    monkeypatch.setattr("sooner.store.sharing.limits.Limits.charge", charge)
    task = embedded.batched(name="a", mix_tenants=True, limits=[tokens])(
        lambda _: tokens.charge(90)
    )
    for tenant in "aab":
        task.using(tenant=tenant).enqueue(1)
    run_jobs(embedded)
    assert charged == {"a": 60, "b": 30}


def test_an_async_call_may_use_asyncios_timeouts(embedded):
    @embedded.batched()
    async def fetch(numbers: list[int]) -> list[int]:
        async with asyncio.timeout(60):
            replies = (asyncio.wait_for(asyncio.sleep(0, number), 60) for number in numbers)
            return await asyncio.gather(*replies, return_exceptions=True)

    jobs = numbered(fetch, 3)
    run_jobs(embedded)
    assert [job.result(0) for job in jobs] == [0, 1, 2]


def test_each_job_has_a_span_in_its_own_trace(embedded):
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    from sooner.integrations import opentelemetry

    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    opentelemetry.install(embedded, tracer_provider=provider)
    jobs = numbered(service(embedded)[0], 3)
    run_jobs(embedded)
    spans = {
        (s.name, s.attributes["messaging.message.id"]): s for s in exporter.get_finished_spans()
    }
    for job in jobs:
        sent, processed = spans["send default", job.id], spans["process default", job.id]
        assert processed.parent.span_id == sent.context.span_id


def test_flows_join_batched_jobs_and_others_depend_on_them(app):
    double, calls = service(app)

    @sooner.step
    def send(count: int) -> list[sooner.Job[int]]:
        return numbered(double, count)

    @app.task
    def total(count: int) -> int:
        return sum(sooner.join(send(count))) + double.call(100)

    flow = total.enqueue(10)
    last = double.using(after=flow).enqueue(7)
    run_jobs(app)
    assert (flow.result(0), last.result(0)) == (290, 14)
    assert [len(call) for call in calls] == [10, 1, 1]


def test_keys_coalesce_and_lock_items(app):
    double, calls = service(app, coalesce=lambda n: n % 10, lock=lambda n: n % 2)
    jobs = double.enqueue_many([(0,), (1,), (2,), (12,)])
    run_jobs(app)
    assert calls == [[0, 1], [12]]
    assert [job.result(0) for job in jobs] == [0, 2, 24, 24]


def test_an_item_that_the_code_cannot_read_waits_and_the_others_run(embedded):
    job = embedded.remote("double").enqueue(numbers="one")
    double, calls = service(embedded, name="double")
    numbered(double, 2)
    run_jobs(embedded)
    assert (calls, job.refresh().state) == ([[0, 1]], "ready")


def test_a_step_in_a_batched_task_is_refused_by_name(embedded):
    @embedded.batched()
    def nap(seconds: list[int]) -> None:
        sooner.sleep(1)

    job = nap.enqueue(1)
    run_jobs(embedded)
    assert "is batched, so it cannot run steps" in job.refresh().error.message


def two(texts: list[str], model: str): ...
def scalar(text: str): ...
def mapping(texts: list[str]) -> dict[str, int]: ...
def generator(texts: list[str]):
    yield


def fine(texts: list[str]): ...


@pytest.mark.parametrize(
    ("function", "options", "cause"),
    [
        (two, {}, "must take one parameter"),
        (scalar, {}, "must take a list"),
        (mapping, {}, "return a list or None"),
        (generator, {}, "is a generator"),
        (fine, {"max_size": 0}, "max_size must be a whole number"),
        (fine, {"max_wait": -1}, "max_wait"),
        (fine, {"size": "auto"}, "takes no size="),
        (fine, {"mix_tenants": True, "limits": "each"}, "cannot have a per_tenant limit"),
    ],
)
def test_what_makes_no_sense_is_refused_where_it_is_declared(embedded, function, options, cause):
    if "limits" in options:
        options = options | {"limits": [embedded.limit("each", concurrency=1, per_tenant=True)]}
    with pytest.raises(InvalidInput, match=cause):
        embedded.batched(**options)(function)
