"""The openai package, through both of its APIs."""

import json

import openai
import pydantic
import pytest
from clients.errands import ABOUT_ADA, ABOUT_WEATHER, ADA, DEGREES, MODEL, TOO_LONG, Person
from support.serving import user


class GetWeather(pydantic.BaseModel):
    """Get the current weather in a city"""

    city: str


TOOLS = [openai.pydantic_function_tool(GetWeather, name="get_weather")]


@pytest.fixture
def client(server):
    return openai.OpenAI()


@pytest.fixture
def complete(client, streamed):
    def complete(**request):
        if not streamed:
            return client.chat.completions.parse(model=MODEL, **request).choices[0].message
        with client.chat.completions.stream(model=MODEL, **request) as stream:
            return stream.get_final_completion().choices[0].message

    return complete


@pytest.fixture
def respond(client, streamed):
    def respond(**request):
        if not streamed:
            return client.responses.parse(model=MODEL, **request)
        with client.responses.stream(model=MODEL, **request) as stream:
            text = "".join(event.delta for event in stream if event.type == "response.output_text.delta")
            response = stream.get_final_response()
        assert text == response.output_text
        return response

    return respond


def test_parsing_a_completion(complete):
    assert complete(messages=user(ABOUT_ADA), response_format=Person).parsed == ADA


def test_a_completion_with_a_strict_tool(complete, get_weather):
    message = complete(messages=user(ABOUT_WEATHER), tools=TOOLS)
    (call,) = message.tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": get_weather(call.function.parsed_arguments.city)}
    assert DEGREES in complete(messages=[*user(ABOUT_WEATHER), message, result], tools=TOOLS).content


def test_parsing_a_response(respond):
    response = respond(input=ABOUT_ADA, text_format=Person)
    assert (response.status, response.output_parsed) == ("completed", ADA)


def test_a_response_with_a_strict_tool(respond, get_weather):
    first = respond(input=ABOUT_WEATHER, tools=TOOLS)
    (call,) = first.output
    result = {"type": "function_call_output", "call_id": call.call_id}
    result["output"] = get_weather(**json.loads(call.arguments))
    second = respond(input=[*user(ABOUT_WEATHER), call, result], tools=TOOLS)
    assert DEGREES in second.output_text
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens


def test_errors_of_responses(client):
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").responses.create(model=MODEL, input="Hi")
    with pytest.raises(openai.BadRequestError) as refused:
        client.responses.create(model=MODEL, input=TOO_LONG)
    assert refused.value.code == "context_length_exceeded"
