"""Ordinary Python values travel, as arguments and as results."""

import dataclasses
import enum
import importlib
import json
import math
import socket
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from decimal import Decimal
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, NamedTuple, NewType, TypedDict, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec
import numpy as np
import pydantic
import pytest
import typing_extensions

import sooner
from sooner.codec.calls import Codec
from sooner.codec.codecs import Unfit, ValueCodec
from sooner.testing import run_jobs

T = TypeVar("T")
PARIS = ZoneInfo("Europe/Paris")
NOON = datetime(2026, 3, 1, 12, tzinfo=PARIS)
ID = UUID(int=7)


@dataclasses.dataclass(frozen=True)
class Mail:
    to: str


@dataclasses.dataclass(frozen=True)
class Text:
    to: str


@dataclasses.dataclass
class Box(Generic[T]):
    item: T
    via: Mail | Text | None = None
    count: int = dataclasses.field(default=0, init=False)


class Cat(pydantic.BaseModel):
    name: str


class Dog(pydantic.BaseModel):
    name: str
    born: datetime | None = None


class Aliased(pydantic.BaseModel):
    user: int = pydantic.Field(validation_alias="userId")
    note: str = pydantic.Field("", serialization_alias="Note")
    site: pydantic.HttpUrl | None = None


class Home(pydantic.BaseModel):
    pets: list[Cat | Dog]
    owner: Aliased | None = None
    extra: dict[str, Any] = {}


class Stamp(msgspec.Struct, rename="upper"):
    at: datetime


class Point(NamedTuple):
    x: int
    at: datetime | str


class Row(TypedDict):
    path: str | Path


class Fixed(typing_extensions.TypedDict):
    id: typing_extensions.ReadOnly[int]
    at: typing_extensions.NotRequired[typing_extensions.ReadOnly[datetime]]


class Booking(pydantic.BaseModel):
    at: datetime = pydantic.Field(alias="startsAt")
    room: int = pydantic.Field(validation_alias=pydantic.AliasChoices("roomId", "room_id"))

    @classmethod
    def model_validate(cls, obj):  # with no `by_name`, as before pydantic 2.11
        return super().model_validate(obj)

    @classmethod
    def model_validate_json(cls, data):  # with no `extra`, as before pydantic 2.12
        return super().model_validate_json(data)


class Colour(enum.Enum):
    RED = "red"


Json = Any
if sys.version_info >= (3, 12):
    exec("type Json = int | str | list[Json] | dict[str, Json]")


class Slug(str):
    pass


UNANNOTATED = [
    ID,
    NOON,
    datetime(2026, 10, 25, 2, 30, tzinfo=PARIS, fold=1),  # the second of two
    datetime(2026, 3, 29, 2, 30, tzinfo=PARIS),  # skipped by the clocks
    datetime(1900, 1, 1, tzinfo=PARIS),  # an offset with seconds
    datetime(2026, 3, 1, tzinfo=UTC),
    [date(2026, 3, 1), time(9, 30), timedelta(days=-1, microseconds=1)],
    {7: "a", (1, ID): {None: b"\xff"}, 1.5: True, "s": Decimal("1.10")},
    (1, [2, (3,)], {4}, frozenset({NOON})),
    [math.inf, math.nan, Path("a/b"), ip_address("::1"), 1j],
    [Counter("aab"), OrderedDict(a=1), deque([1]), (), defaultdict(list, a=[ID])],
    [np.arange(4, dtype="int8").reshape(2, 2), np.array([1.5, math.nan]), np.array(["a", "bc"])],
    {"$types": {"value": "UUID"}, "value": str(ID)},
    {"$types": "tuple", "value": [ID]},
]
ANNOTATED = [
    (Mail | Text, Text("a")),
    (Mail | Text, Mail("a")),
    (Cat | Dog, Dog(name="a")),
    (list[Cat | Mail | Colour | str], [Mail("a"), Cat(name="b"), Colour.RED, "red"]),
    (dict[Mail | int, Sequence[Mail | Text]], {Mail("a"): [Text("b")], 3: (Mail("c"),)}),
    (str | Path, "a"),
    (str | Path, Path("a")),
    (UUID | str, str(ID)),
    (UUID | str, ID),
    (date | datetime, datetime(2026, 3, 1)),
    (list[int] | tuple[int, int], (1, 2)),
    (int | float | Decimal | str, Decimal(1)),
    (Literal[Colour.RED] | Path, Colour.RED),
    (Annotated[list[Mail | Text], msgspec.Meta(min_length=1)], [Text("a")]),
    (Box[Dog], Box(Dog(name="a", born=NOON), Text("b"))),
    (Aliased, Aliased(userId=1, note="n", site="https://example.org/a")),
    (Home, Home(pets=[Dog(name="a"), Cat(name="a")], owner=Aliased(userId=1), extra={"id": ID})),
    (pydantic.RootModel[list[datetime]], pydantic.RootModel[list[datetime]]([NOON])),
    (pydantic.HttpUrl, pydantic.HttpUrl("https://example.org/")),
    (Stamp, Stamp(NOON)),
    (Point, Point(1, NOON)),
    (Row, Row(path=Path("a"))),
    (Fixed, Fixed(id=1)),
    (list[Fixed], [Fixed(id=1, at=NOON)]),
    (Booking, Booking(startsAt=NOON, roomId=1)),
    (datetime, NOON),
    (dict[datetime, float | None], {NOON: math.nan}),
    (Mapping[str, Any], {"id": ID}),
    (Iterable[int], [1]),
    (NewType("When", datetime), NOON),
    (pydantic.AwareDatetime, NOON),
    (np.ndarray, np.arange(2)),
    (np.floating, np.float64(1)),
    (Json, {"a": [1, {"b": "c"}]}),
    (Slug, Slug("a")),
    (np.float32, np.float32(0.1)),
]


def round_trip(app, type_, value):
    """Return the value as a task gets it, and as its caller gets it back."""
    received = []

    def echo(value):
        received.append(value)
        return sent

    sent, echo.__annotations__ = value, {"value": type_, "return": type_}
    job = app.task(name=f"echo{len(app.tasks)}")(echo).enqueue(value)
    run_jobs(app)
    return [*received, job.result()]


def test_values_arrive_and_return_identical(app):
    for type_, value in [(Any, value) for value in UNANNOTATED] + ANNOTATED:
        assert [repr(each) for each in round_trip(app, type_, value)] == [repr(value)] * 2


@pytest.mark.parametrize(
    ("type_", "value", "plain"),
    [
        (float, np.mean([1, 2]), 1.5),
        (int, np.int64(3), 3),
        (float, np.int32(3), 3.0),
        (bool, np.True_, True),
        (list[str], list(np.array(["a"])), ["a"]),
        (Any, {"mean": np.float32(0.5), np.int8(1): (np.uint64(2),)}, {"mean": 0.5, 1: (2,)}),
        (Box[int], Box(np.int64(1)), Box(1)),
    ],
)
def test_numpy_scalar_arrives_as_the_equal_python_value(embedded, type_, value, plain):
    assert [repr(each) for each in round_trip(embedded, type_, value)] == [repr(plain)] * 2


def test_call_that_needs_no_tags_is_plain_json():
    def call(id: UUID, path: str | Path, mail: Mail, n, at: datetime): ...

    payload = Codec(call, "t").encode((ID, "a", Mail("b"), np.int64(1), NOON.astimezone(UTC)), {})
    at = "2026-03-01T11:00:00Z"
    assert json.loads(payload) == {
        "id": str(ID),
        "path": "a",
        "mail": {"to": "b"},
        "n": 1,
        "at": at,
    }


def test_stored_dict_that_looks_like_a_tagged_value_stays_a_dict():
    codec = Codec(lambda value: None, "t")
    for lookalike in codec.encode((ID,), {}), codec.result.encode(ID, strict=False):
        stored = json.loads(lookalike)
        assert codec.result.decode(msgspec.json.encode(stored), strict=False) == stored
        assert codec.decode(json.dumps({"value": stored})) == ((), {"value": stored})


@pytest.mark.parametrize("tag", ["os.system", {"class": "Mail"}, {"type": "eval"}, 3], ids=str)
def test_stored_name_is_never_looked_up(tag):
    with pytest.raises(sooner.InvalidArguments):
        Codec(lambda value: None, "t").decode(json.dumps({"value": "1", "$types": {"value": tag}}))


def test_untagged_member_of_a_union_is_chosen_by_its_fields_and_never_guessed():
    assert ValueCodec(Cat | Mail).decode(b'{"to": "a"}') == Mail("a")
    assert ValueCodec(Cat | Dog).decode(b'{"name": "a", "born": null}') == Dog(name="a")
    with pytest.raises(Unfit, match="could be Mail or Text"):
        ValueCodec(Mail | Text).decode(b'{"to": "a"}')


def test_old_pydantic_reads_a_field_by_any_alias_and_ignores_no_other():
    text = b'{"startsAt": "2026-03-01T12:00:00Z", "room_id": 1%b}'
    assert ValueCodec(Booking).decode(text % b"").room == 1
    with pytest.raises(Unfit, match="unknown field, 'floor'"):
        ValueCodec(Booking).decode(text % b', "floor": 2')


class Local(tzinfo):
    def utcoffset(self, at):
        return at and timedelta(hours=1)


@pytest.mark.parametrize(
    ("type_", "value"),
    [
        (Mail | Text, Cat(name="a")),
        (str | Path, 1),
        (int, np.float64(1.5)),
        (Any, np.timedelta64(5, "ns")),
        (int, np.timedelta64(5, "ns")),
        (Any, np.datetime64(5, "ns")),
        (Any, np.array([5], "timedelta64[ns]")),
        (Any, np.array([ID])),
        (Any, np.empty((0, 3))),
        (list[int], np.arange(3)),
        (Any, defaultdict(lambda: 1)),
        (datetime, datetime(2026, 3, 1, tzinfo=Local())),
        (time, time(9, tzinfo=PARIS)),
        (pydantic.SecretStr, pydantic.SecretStr("a")),
        (Annotated[list[Mail | Text], msgspec.Meta(min_length=1)], []),
    ],
)
def test_value_that_would_not_arrive_equal_is_refused(type_, value):
    with pytest.raises(Unfit):
        ValueCodec(type_).encode(value)


def test_signature_that_can_never_work_is_refused_where_it_is_declared(embedded):
    def takes(sockets: list[socket.socket]): ...
    def returns() -> Callable[[], int]: ...
    def works(clock: Callable[[], float] = float, peer: socket.socket | None = None): ...

    with pytest.raises(sooner.InvalidInput, match=r"parameter 'sockets' .* a socket"):
        embedded.task(takes)
    with pytest.raises(sooner.InvalidInput, match=r"result .* a Callable"):
        embedded.task(returns)
    assert embedded.task(works).enqueue().state == "ready"


LATE = """
import dataclasses, typing, sooner
if typing.TYPE_CHECKING:
    from collections.abc import Sequence
    from uuid import UUID
    from _typeshed import StrPath
    from late_models import Order

app = sooner.App()

@app.task
def ship(ids: Sequence[UUID], order: Order, label: Label, path: StrPath) -> Label:
    return Label(repr((ids, order, label, path)), ids[0])

@dataclasses.dataclass
class Label:
    text: str
    id: UUID
"""


@pytest.mark.parametrize(
    "future", ["from __future__ import annotations"] + [""] * (sys.version_info >= (3, 14))
)
def test_annotations_resolve_late_and_under_type_checking(tmp_path, monkeypatch, future):
    (tmp_path / "late_tasks.py").write_text(future + LATE)
    (tmp_path / "late_models.py").write_text("import enum\nOrder = enum.Enum('Order', 'RUSH')")
    monkeypatch.syspath_prepend(tmp_path)
    try:
        tasks = importlib.import_module("late_tasks")
        assert "late_models" not in sys.modules
        call = [ID], importlib.import_module("late_models").Order.RUSH, tasks.Label("a", ID), Path()
        job = tasks.ship.enqueue(*call)
        run_jobs(tasks.app)
        assert job.result() == tasks.ship(*call)
        tasks.app.close()
    finally:
        for name in "late_tasks", "late_models":
            sys.modules.pop(name, None)


def test_quoted_annotation_finds_a_class_local_to_the_caller(embedded):
    @dataclasses.dataclass
    class Pair:
        a: int

    @embedded.task
    def same(pair: "Pair") -> "Pair":
        return pair

    job = same.enqueue(Pair(1))
    run_jobs(embedded)
    assert job.result() == Pair(1)
