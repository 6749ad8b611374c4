"""Schemas as pydantic writes them, each with a document. DOCUMENTS maps a name to an instance of a model."""

import datetime as dt
import decimal
import enum
import ipaddress
import uuid
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AnyUrl, BaseModel, ConfigDict, Field

PROSE = " ".join((Path(__file__).parent.parent / "fixtures" / "canal.txt").read_text("utf-8").split())


class Priority(enum.StrEnum):
    LOW = "low"
    NORMAL = "normal"
    URGENT = "très urgent"


class Address(BaseModel):
    model_config = ConfigDict(extra="forbid")
    street: str
    city: str = Field(min_length=2, max_length=40)
    postcode: str = Field(pattern=r"^[A-Z]{1,2}\d[A-Z\d]? \d[A-Z]{2}$")


class Line(BaseModel):
    item: str = Field(pattern=r"^[A-Za-z0-9 ]{1,60}$")
    count: int = Field(gt=0, le=1000)
    price: float = Field(ge=0)
    discount: float | None = Field(None, gt=0, lt=1)


class Order(BaseModel):
    id: uuid.UUID
    placed: dt.datetime
    due: dt.date
    priority: Priority = Priority.NORMAL
    address: Address
    lines: list[Line] = Field(min_length=1, max_length=20)
    link: AnyUrl
    client: ipaddress.IPv4Address


class Essay(BaseModel):
    title: str
    body: str
    keywords: list[str]


class Summary(BaseModel):
    headline: str = Field(max_length=80)
    points: list[Annotated[str, Field(min_length=20, max_length=200)]] = Field(max_length=5)


class Number(BaseModel):
    kind: Literal["number"] = "number"
    value: float


class Operation(BaseModel):
    kind: Literal["add", "multiply"]
    operands: list[Annotated["Number | Operation", Field(discriminator="kind")]]


class Settings(BaseModel):
    values: dict[str, Any]


class Odds(BaseModel):
    point: tuple[int, float, bool]
    scores: dict[Priority, int]
    names: dict[Annotated[str, Field(pattern="^x-")], str]
    step: int = Field(multiple_of=15)
    amount: decimal.Decimal
    wait: dt.timedelta
    nothing: None = None


def sums(depth: int) -> Operation:
    operands = [Number(value=depth + 0.5), *(sums(depth - 1) for _ in range(2 if depth else 0))]
    return Operation(kind="add" if depth % 2 else "multiply", operands=operands)


DOCUMENTS: dict[str, BaseModel] = {
    "order": Order(
        id=uuid.UUID("123e4567-e89b-12d3-a456-426614174000"),
        placed=dt.datetime(2024, 2, 29, 9, 30, tzinfo=dt.UTC),
        due=dt.date(2024, 3, 31),
        priority=Priority.URGENT,
        address=Address(street="4 Lock Keeper's Row", city="Stoke on Trent", postcode="ST4 2AB"),
        lines=[
            Line(item="Oak balance beam for the lower gate", count=2, price=1450.5, discount=0.125),
            Line(item="Cast iron paddle gear with a pawl", count=12, price=89),
        ],
        link=AnyUrl("https://example.org/orders/17?view=full"),
        client=ipaddress.IPv4Address("192.0.2.17"),
    ),
    "essay": Essay(title='The "cut" 运河 🙂', body=PROSE[:1500], keywords=["canal", "lock", "Schleuse"]),
    "summary": Summary(headline=PROSE[:75], points=[PROSE[start : start + 190] for start in range(0, 950, 190)]),
    "recursive": sums(3),
    "any object": Settings(values={"retries": 3, "hosts": ["a.example", {"port": 80}], "motto": PROSE[:200]}),
    "odds": Odds(
        point=(1, 2.5, True),
        scores={Priority.LOW: 1},
        names={"x-a": "b"},
        step=45,
        amount=decimal.Decimal("12.50"),
        wait=dt.timedelta(hours=1, minutes=30),
    ),
}
