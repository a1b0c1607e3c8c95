import dataclasses
import datetime
import decimal
import enum
import pathlib
import uuid

import msgspec
import pydantic
import pytest

from sooner.codec.values import encode_arguments
from sooner.scheduling.auto.arguments import NOTHING, read_all, reader


class Mode(enum.Enum):
    DRAFT = "draft"


@dataclasses.dataclass
class Page:
    text: str
    box: tuple[int, int]


class Renamed(msgspec.Struct, rename="camel"):
    page_count: int
    first_page: Page


class Sparse(msgspec.Struct, omit_defaults=True, tag=True):
    pages: int
    dpi: int = 72


class Options(pydantic.BaseModel):
    steps: int = pydantic.Field(alias="numSteps")
    mode: Mode
    seed: int = 0


@pytest.mark.parametrize(
    "value",
    [
        *(3, 2.5, True, None, "a4", "x" * 5000, b"ab", bytes(5000), 2**70, Mode.DRAFT),
        *(uuid.UUID(int=5), decimal.Decimal("1.5"), pathlib.Path("a/b"), datetime.date(2031, 1, 2)),
        *([1, [2, "b"]], (4, 5), {7}, list(range(99)), {"a": {"b": 1}}),
        Page("abc", (640, 480)),
        Renamed(3, Page("abc", (1, 2))),
        Sparse(3),
        Options(numSteps=30, mode=Mode.DRAFT),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_producer_reads_what_the_learner_reads_from_the_payload(value):
    payload = encode_arguments({"value": value}).decode()
    learned = read_all(payload)
    absent = [("other",), ("value", "seed"), ("value", "dpi"), ("value", 5), ("value", "a", 0)]
    for path in [*learned, *absent]:
        assert reader(payload)(path) == learned.get(path, NOTHING), path
