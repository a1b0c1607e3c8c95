"""Arguments arrive as they were sent, or are refused at enqueue."""

import dataclasses
import enum
import functools
import math
from collections import Counter
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal
from uuid import UUID, uuid4

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sooner
from sooner.codec.calls import Codec
from sooner.testing import run_jobs


class Colour(enum.Enum):
    RED = "red"


@dataclasses.dataclass
class Line:
    sku: str
    price: Decimal


@dataclasses.dataclass
class GiftLine(Line):
    message: str = ""


class Order(pydantic.BaseModel):
    id: UUID
    placed: datetime


VALUES = [
    (UUID, UUID(int=7)),
    (datetime, datetime(2026, 3, 1, 12, 0, 0, 5, tzinfo=timezone(timedelta(hours=2)))),
    (datetime, datetime(2026, 3, 1)),
    (date, date(2026, 3, 1)),
    (timedelta, timedelta(minutes=90)),
    (Decimal, Decimal("19.990")),
    (bytes, b"\x00\xff"),
    (tuple[int, str], (1, "a")),
    (set[int], {1, 2}),
    (dict[int, str], {1: "a"}),
    (Colour, Colour.RED),
    (Path, Path("a/b.txt")),
    (Line, Line("a", Decimal("1.10"))),
    (list[Line], [Line("a", Decimal(1))]),
    (Order, Order(id=UUID(int=1), placed=datetime(2026, 1, 1, tzinfo=UTC))),
    (int, 2**63 + 1),
    (str, "nul \0 and \N{SNOWMAN} and '; DROP TABLE job; --"),
]


def echo_task(app, type_, received):
    def echo(value):
        received.append(value)
        return value

    echo.__annotations__ = {"value": type_, "return": type_}
    return app.task(name=f"echo{len(app.tasks)}")(echo)


def test_annotated_values_arrive_and_return_as_sent(app):
    received = []
    jobs = [echo_task(app, type_, received).enqueue(value) for type_, value in VALUES]
    run_jobs(app)
    sent = [(type(value), value) for _, value in VALUES]
    assert [(type(value), value) for value in received] == sent
    assert [(type(job.result()), job.result()) for job in jobs] == sent


@pytest.mark.parametrize(
    "value",
    [Colour.RED, Line("a", Decimal(1)), [Order(id=UUID(int=1), placed=datetime(2026, 1, 1))]],
    ids=lambda value: type(value).__name__,
)
def test_object_whose_class_no_annotation_names_is_refused(embedded, value):
    with pytest.raises(sooner.InvalidArguments, match=r"argument 'value'.*annotate it"):
        echo_task(embedded, Any, []).enqueue(value)
    assert not any(embedded.store.jobs.counts().values())


@pytest.mark.parametrize(
    "value", [object(), "\ud800", {7: "a", "7": "b"}], ids=["object", "surrogate", "keys"]
)
def test_value_that_json_cannot_hold_is_refused(embedded, value):
    with pytest.raises(sooner.InvalidArguments, match="argument 'value' cannot be encoded"):
        echo_task(embedded, Any, []).enqueue(value)


def test_subclass_of_the_built_in_type_asked_for_arrives_as_that_type(embedded):
    size, received = enum.StrEnum("Size", "small"), []
    echo_task(embedded, dict[str, int], received).enqueue(Counter("aa"))
    echo_task(embedded, str, received).enqueue(size.small)
    run_jobs(embedded)
    assert received == [{"a": 2}, "small"]


@pytest.mark.parametrize(
    ("annotation", "result"),
    [
        (UUID, str(UUID(int=1))),
        (Any, {7: "a", "7": "b"}),
        (Any, Line("a", math.nan)),
        (dict, {"a": Line("a", Decimal(1))}),
    ],
    ids=["belied", "keys", "nan", "unnamed class"],
)
def test_result_that_would_change_is_withheld_from_the_caller(embedded, annotation, result):
    def make():
        return result

    make.__annotations__["return"] = annotation
    job = embedded.task(make).enqueue()
    run_jobs(embedded)
    with pytest.raises(sooner.JobError, match="succeeded, but its result"):
        job.result()
    assert job.state == "succeeded"


def test_decorated_function_gets_its_arguments_by_position_and_is_awaited(embedded):
    def checked(function):
        return functools.wraps(function)(lambda *args: function(abs(args[0])))

    @embedded.task
    @checked
    async def double(n: int) -> int:
        return 2 * n

    job = double.enqueue(-2)
    run_jobs(embedded)
    assert job.result() == 4


def test_decorator_can_supply_an_optional_argument(embedded):
    def in_euros(function):
        return functools.wraps(function)(lambda *a, **k: function(*a, **{"currency": "EUR"} | k))

    @embedded.task
    @in_euros
    def price(amount: int, currency: str = "USD") -> str:
        return f"{amount} {currency}"

    jobs = [price.enqueue(5), price.enqueue(5, "GBP")]
    run_jobs(embedded)
    assert [job.result() for job in jobs] == ["5 EUR", "5 GBP"]


def test_stored_keywords_reach_a_parameter_that_was_added_for_them():
    payload = Codec(lambda to, **options: None, "old").encode(("a",), {"cc": "b"})
    assert Codec(lambda to, cc=None, **options: None, "new").decode(payload) == (
        ("a",),
        {"cc": "b"},
    )


class Change(pydantic.BaseModel):
    kind: Literal["change"] = "change"
    name: str | None = None
    email: str | None = None


class Patch(pydantic.BaseModel):
    id: UUID = pydantic.Field(default_factory=uuid4)
    changes: list[Change] = []
    urgent: bool = False


def test_a_models_unset_fields_arrive_unset(embedded):
    sent, seen = Patch(changes=[Change(name="A"), Change(email=None)]), []
    echo_task(embedded, Patch, seen).enqueue(sent)
    run_jobs(embedded)
    assert seen[0].model_dump(exclude_unset=True) == {
        "id": sent.id,
        "changes": [{"kind": "change", "name": "A"}, {"kind": "change", "email": None}],
    }


@dataclasses.dataclass
class Price:
    amount: int

    def __post_init__(self):
        self.amount = {"one": 1}[self.amount]


def test_a_value_that_cannot_be_built_again_is_refused_and_repeats_no_work(embedded):
    with pytest.raises(sooner.InvalidArguments, match="argument 'value'"):
        echo_task(embedded, Price, []).enqueue(Price("one"))

    @embedded.task
    def quote() -> Price:
        return Price("one")

    job = quote.enqueue()
    run_jobs(embedded, fast_forward=True)
    assert (job.refresh().state, job.attempts) == ("succeeded", 1)
    with pytest.raises(sooner.JobError, match="KeyError"):
        job.result()


def test_subclass_that_would_lose_fields_is_refused(embedded):
    with pytest.raises(sooner.InvalidArguments, match="would arrive as Line, not GiftLine"):
        echo_task(embedded, Line, []).enqueue(GiftLine("a", Decimal(1), "hi"))


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        (("a", "big"), {}, "cannot enqueue resize: argument 'pixels' must be int, got str"),
        (("a", True), {}, "argument 'pixels' must be int, got bool"),
        (("a",), {}, "missing a required argument: 'pixels'"),
        (("a", 1, 2), {}, "too many positional arguments"),
        (("a", 1), {"path": "b"}, "multiple values for argument 'path'"),
        (("a", 1), {"colour": 1}, "unexpected keyword argument 'colour'"),
        (("a" * 2**20, 1), {}, "the limit is 1,048,576"),
    ],
)
def test_call_that_does_not_fit_names_its_fault(embedded, args, kwargs, message):
    @embedded.task(name="resize")
    def resize(path: str, pixels: int): ...

    with pytest.raises(sooner.InvalidArguments, match=message):
        resize.enqueue(*args, **kwargs)
    assert not any(embedded.store.jobs.counts().values())


def test_deep_or_circular_argument_is_refused(embedded):
    echo = echo_task(embedded, Any, [])
    deep, circular = [], []
    circular.append(circular)
    for _ in range(200):
        deep = [deep]
    for value in (deep, circular):
        with pytest.raises(sooner.InvalidArguments, match="nested"):
            echo.enqueue(value)


def test_every_sort_of_parameter_is_passed(embedded):
    @embedded.task
    def call(a: int, /, b: int = 2, *rest: UUID, c: int, **more: Decimal):
        return repr((a, b, rest, c, more))

    job = call.enqueue(1, 5, UUID(int=1), c=3, d=Decimal(4))
    run_jobs(embedded)
    assert job.result() == call(1, 5, UUID(int=1), c=3, d=Decimal(4))


@pytest.mark.parametrize(
    ("result", "message"),
    [(object(), "cannot be encoded"), ("x" * 2**20, "the limit is")],
    ids=["object", "large"],
)
def test_result_that_cannot_be_kept_fails_the_job_once(embedded, result, message):
    job = embedded.task(name="make")(lambda: result).enqueue()
    run_jobs(embedded, fast_forward=True)
    with pytest.raises(sooner.JobFailed, match=message):
        job.result()
    assert job.attempts == 1


leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
anything = st.recursive(
    leaves | st.uuids() | st.dates(),
    lambda inner: (
        st.lists(inner) | st.tuples(inner) | st.dictionaries(st.text() | st.integers(), inner)
    ),
    max_leaves=6,
)


@given(anything)
def test_any_value_comes_back_identical(value):
    codec = Codec(lambda value: None, "task")
    try:
        payload = codec.encode((value,), {})
    except sooner.InvalidArguments as error:
        assert "two of its keys" in str(error)
        return
    assert repr(codec.decode(payload)) == repr(((), {"value": value}))
    assert repr(codec.result.decode(codec.result.encode(value, strict=False))) == repr(value)
