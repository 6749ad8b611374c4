"""The anthropic package."""

import anthropic
import pytest
from clients.errands import ABOUT_ADA, ABOUT_WEATHER, ADA, DEGREES, MODEL, TOO_LONG, Person
from support.serving import user

ASKED = {"model": MODEL, "max_tokens": 100}


@pytest.fixture
def client(server):
    return anthropic.Anthropic()


@pytest.fixture
def ask(client, streamed):
    def ask(**request):
        if not streamed:
            return client.messages.parse(**ASKED, **request)
        with client.messages.stream(**ASKED, **request) as stream:
            return stream.get_final_message()

    return ask


def test_parsing_a_message(client, ask):
    message = ask(messages=user(ABOUT_ADA), output_format=Person)
    assert (message.stop_reason, message.parsed_output) == ("end_turn", ADA)


def test_the_tool_runner(client, streamed, get_weather):
    tools = [anthropic.beta_tool(get_weather)]
    runner = client.beta.messages.tool_runner(**ASKED, messages=user(ABOUT_WEATHER), tools=tools, stream=streamed)
    first, last = (turn.get_final_message() if streamed else turn for turn in runner)
    assert (first.stop_reason, last.stop_reason) == ("tool_use", "end_turn")
    assert DEGREES in last.content[0].text
    assert last.usage.cache_read_input_tokens >= first.usage.input_tokens + first.usage.cache_read_input_tokens


def test_a_last_message_of_the_assistant_is_continued_and_counted(client, ask):
    messages = [*user("Count to nine."), {"role": "assistant", "content": "1, 2, 3, 4,"}]
    message = ask(messages=messages, stop_sequences=[" 7"])
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (" 5, 6,", "stop_sequence", " 7")
    counted = client.messages.count_tokens(model=MODEL, messages=messages)
    assert counted.input_tokens == message.usage.input_tokens + message.usage.cache_read_input_tokens


def test_errors(client):
    with pytest.raises(anthropic.AuthenticationError):
        client.with_options(api_key="wrong").messages.create(**ASKED, messages=user("Hi"))
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        client.messages.create(**ASKED, messages=user(TOO_LONG))
