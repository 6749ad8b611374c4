"""What every client asks Granite. The answers are in the prompts, so that a small model is sure of them."""

from pydantic import BaseModel

MODEL = "granite"


class Person(BaseModel):
    name: str
    birth_year: int


ABOUT_ADA = "Extract the person: Ada Lovelace was born in 1815."
ADA = Person(name="Ada Lovelace", birth_year=1815)

# Other wordings leave Granite within a rounding error of a stray brace or a second call. Here each token that
# matters leads by over 2 nats, with strict tools and without.
ABOUT_WEATHER = "How warm is it in Boston? Use the get_weather tool."
DEGREES = "17"

TOO_LONG = "word " * 3000
