"""A call that the running code does not understand waits for code that does, but not for ever."""

import dataclasses
import enum
from decimal import Decimal
from typing import TypedDict

import msgspec
import pydantic
import pytest

import sooner
from sooner.codec.calls import Codec
from sooner.core.records import WorkerSpec
from sooner.insight.status import status
from sooner.store.jobs import unserved
from sooner.store.jobs.unserved import Clock
from sooner.testing import run_jobs
from tests.servers import wait_for

OLD = """
import pydantic

class Options(pydantic.BaseModel):
    force: bool = False

@app.task(retries=0)
def send(n: int, options: Options):
    note("ran", f"old {n}")
"""
NEW = """
import pydantic

class Options(pydantic.BaseModel):
    force: bool = False
    dry_run: bool = False

@app.task(retries=0)
def send(n: int, options: Options, locale: str = "fr"):
    note("ran", f"new {n} {options.dry_run} {locale}")
"""


def test_calls_of_newer_code_wait_for_a_newer_worker(project):
    project.tasks(OLD)
    old = project.worker("--processes", 2)
    shop = project.tasks(NEW)
    later = [shop.send.enqueue(n, shop.Options(), locale="en") for n in range(10)]
    later += [shop.send.enqueue(n, shop.Options(dry_run=True)) for n in range(10, 20)]
    shop.send.enqueue(20, shop.Options(force=True)).result(30)  # old code understands this one
    wait_for(lambda: status(shop.app.store).unserved == {"shop.send": 20})

    assert project.notes("ran") == ["old 20"]
    assert {(job.refresh().state, job.attempts) for job in later} == {("ready", 0)}
    assert "unknown argument, 'locale'" in later[0].why().summary
    assert "unknown field, 'dry_run'" in later[-1].why().summary
    assert "No worker understands" in project.sooner("status").stdout
    assert old.log.count("waits for a worker with other code") == 1

    project.worker()
    assert {(job.result(30), job.attempts, job.error) for job in later} == {(None, 1, None)}
    assert sorted(project.notes("ran")[1:]) == sorted(
        f"new {n} {'False en' if n < 10 else 'True fr'}" for n in range(20)
    )


def test_changed_validator_makes_a_worker_try_again(local):
    source = """
    import dataclasses

    @dataclasses.dataclass
    class Size:
        n: int
        def __post_init__(self):
            assert self.n < LIMIT

    @app.task
    def make(size: Size):
        return size.n
    """
    shop = local.tasks(source.replace("LIMIT", "9"))
    job = shop.make.enqueue(shop.Size(7))
    local.tasks(source.replace("LIMIT", "5"))
    local.drain()
    assert job.refresh().state == "ready"
    local.tasks(source.replace("LIMIT", "8"))
    local.drain()
    assert job.result(0) == 7


@pytest.mark.parametrize(
    "make",
    [
        lambda names: enum.Enum("Plan", names),
        lambda names: dataclasses.make_dataclass("Plan", [(name, int) for name in names]),
        lambda names: pydantic.create_model("Plan", **dict.fromkeys(names, (int, 0))),
    ],
)
def test_type_that_is_built_from_data_is_part_of_the_codes_version(make):
    def shape(*names):
        def send(orders): ...

        order = pydantic.create_model("Order", plan=(make(names) | None, None))
        send.__annotations__["orders"] = list[order]
        return Codec(send, "send").shape()

    assert shape("free") == shape("free") != shape("free", "paid")


def test_job_that_no_code_takes_expires_with_its_cause(project):
    shop = project.tasks(NEW + "\n@app.task\ndef gone(): ...")
    refused, unknown = shop.send.enqueue(1, shop.Options(), locale="en"), shop.gone.enqueue()
    child = shop.send.using(after=refused).enqueue(2, shop.Options())
    elsewhere = shop.gone.using(queue="no workers").enqueue()
    paused = shop.gone.using(queue="paused").enqueue()
    shop.app.pause(queue="paused")
    project.tasks(OLD, keep_unserved=1)
    project.worker("--queue", "default", "--queue", "paused")

    with pytest.raises(sooner.JobExpired, match=r"no worker understood .* 'locale'"):
        refused.result(30)
    with pytest.raises(sooner.JobExpired, match=r"no worker .* knew the task shop\.gone"):
        unknown.result(30)
    with pytest.raises(sooner.JobCancelled):
        child.result(30)
    assert (elsewhere.refresh().state, paused.refresh().state) == ("ready", "ready")


def test_time_without_a_worker_does_not_count_towards_expiry(app):
    job = app.task(name="new")(lambda: None).enqueue()
    old = [WorkerSpec("old", tasks=(), code="a")]

    def look(workers):
        list(unserved.expire(app.store.db, workers, (), limit=200))
        return job.refresh().state

    def pass_time(seconds):
        with app.store.db.session() as session:
            session.query("UPDATE sooner.unserved SET seen_at = seen_at - :s", s=seconds)

    look([])
    pass_time(250.0)
    assert look([WorkerSpec("HTTP", tasks=("other",))]) == "ready"
    assert look(old) == "ready"
    pass_time(250.0)
    assert look(old) == "expired"


def test_clock_counts_only_what_was_seen_of_the_oldest_job():
    clock = Clock(oldest=0, seconds=100, seen_at=1000)
    assert clock.advanced(0, 1060, running=True).seconds == 160
    assert clock.advanced(0, 1060, running=False).seconds == 100
    assert clock.advanced(0, 1000 + 7 * 86400, running=True).seconds == 100
    assert clock.advanced(30, 1060, running=True).seconds == 130
    assert clock.advanced(-5, 1060, running=True).seconds == 0


def test_newer_trigger_gives_a_refused_coalescing_job_another_try(project):
    new = project.tasks(NEW)
    first = new.send.using(coalesce="k").enqueue(1, new.Options(), locale="en")
    old = project.tasks(OLD)
    project.worker()
    wait_for(lambda: first.refresh().error)
    old.send.using(coalesce="k").enqueue(2, old.Options())
    first.result(30)
    assert project.notes("ran") == ["old 2"]


def test_run_jobs_leaves_a_call_that_it_does_not_understand(app, caplog):
    def greet(name: str):
        return name

    job = app.task(greet).enqueue("Ada")
    greet.__annotations__["name"] = int
    app.task(greet)
    assert run_jobs(app) == []
    assert (job.refresh().state, job.attempts) == ("ready", 0)
    assert "argument 'name' must be int, got str" in caplog.text
    greet.__annotations__["name"] = str
    app.task(greet)
    assert [each.result() for each in run_jobs(app)] == ["Ada"]


RECORDS = {
    "dataclass": lambda fields: dataclasses.make_dataclass("R", fields.items()),
    "struct": lambda fields: msgspec.defstruct("R", fields.items(), rename="upper"),
    "array": lambda fields: msgspec.defstruct("R", fields.items(), array_like=True),
    "dict": lambda fields: TypedDict("R", fields),
    "model": lambda fields: pydantic.create_model("R", **{k: (v, ...) for k, v in fields.items()}),
}


def codec_of(type_):
    def task(value): ...

    task.__annotations__["value"] = type_
    return Codec(task, "task")


@pytest.mark.parametrize("value", [1, Decimal(1)], ids=["plain", "tagged"])
@pytest.mark.parametrize("record", RECORDS.values(), ids=RECORDS)
def test_nested_field_is_neither_dropped_nor_made_up(record, value):
    versions = [{"a": object}, {"a": object, "b": object}]
    for sent, read in versions, versions[::-1]:
        sender, reader = record(sent), record(read)
        call = ({"k": [sender(**dict.fromkeys(sent, value))]},)
        payload = codec_of(dict[str, list[sender]]).encode(call, {})
        assert codec_of(dict[str, list[record(sent)]]).decode(payload)
        with pytest.raises(sooner.InvalidArguments):
            codec_of(dict[str, list[reader]]).decode(payload)


def test_model_that_reads_an_old_field_understands_old_calls():
    class User(pydantic.BaseModel):
        name: str = pydantic.Field(validation_alias=pydantic.AliasChoices("name", "login"))

    assert codec_of(User).decode('{"value": {"login": "a"}}') == ((), {"value": User(name="a")})


def test_new_member_of_a_union_is_not_taken_for_an_old_one():
    mail, text = (dataclasses.make_dataclass(name, ["to"]) for name in ("Mail", "Text"))
    payload = codec_of(mail | text).encode((text("a"),), {})
    with pytest.raises(sooner.InvalidArguments, match="as Mail, not Text"):
        codec_of(mail).decode(payload)
