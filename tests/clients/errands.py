"""What every client asks Granite. The answers are in the prompts, so that a small model is sure of them."""

from pydantic import BaseModel

MODEL = "granite"


class Person(BaseModel):
    name: str
    birth_year: int


ABOUT_ADA = "Extract the person: Ada Lovelace was born in 1815."
ADA = Person(name="Ada Lovelace", birth_year=1815)

ABOUT_WEATHER = "What is the weather in Boston right now?"
DEGREES = "17"

TOO_LONG = "word " * 3000
