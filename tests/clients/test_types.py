"""Every object of the server's is what the SDKs' own types say: nothing is missing, mistyped or left over."""

import json

import anthropic
import openai
import pydantic
import pytest
from anthropic import types as anthropic_types
from openai.types import Completion, responses
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from support import models
from support.dialects import GATE, OPEN, PATCH, agent, function
from support.serving import CHAT, MESSAGES, RESPONSES, TEXT, serving, user

SPACE = {"type": "namespace", "name": "lock", "description": "", "tools": [{"type": "custom", "name": "edit"}]}
FOR_RESPONSES = {"model": "any", "input": "hi"}
FOR_RESPONSES["tools"] = [{"type": "function", "name": "open", "parameters": GATE, "strict": False}, SPACE]
FOR_MESSAGES = {"model": "any", "max_tokens": 99, "messages": user("hi")}
FOR_MESSAGES["tools"] = [{"name": name, "input_schema": GATE} for name in ("open", "lock__edit")]
FOR_CHAT = {"model": "any", "messages": user("hi"), "tools": [function("open"), function("lock__edit")]}
LIMITS = [99, 2, 9, 12]  # it ends by itself, in its reasoning, and in each call


@pytest.fixture(scope="module")
def server(sluice):
    with serving(sluice, *agent(sluice)) as running:
        yield running


@pytest.fixture(scope="module")
def failing(sluice, tmp_path_factory):
    model = models.container(sluice)
    data = bytearray(model.read_bytes())
    for slab in sluice.json("inspect", model, "--slabs")["slabs"]:
        data[slab["offset"]] ^= 1
    damaged = tmp_path_factory.mktemp("damaged") / "m.slab"
    damaged.write_bytes(data)
    with serving(sluice, damaged) as running:
        yield running


def clients(server):
    options = {"api_key": "unused", "max_retries": 0}
    return openai.OpenAI(base_url=f"{server.url}/v1", **options), anthropic.Anthropic(base_url=server.url, **options)


def left_over(value):
    if isinstance(value, pydantic.BaseModel):
        return set(value.model_extra or ()) | left_over([member for _, member in value])
    return set().union(*map(left_over, value)) if isinstance(value, list) else set()


def check(type, *values, extra=()):
    adapter = pydantic.TypeAdapter(type)
    for value in values:
        assert left_over(adapter.validate_json(json.dumps(value), strict=True)) <= set(extra), value


@pytest.mark.parametrize("limit", LIMITS)
def test_responses(server, limit):
    asked = FOR_RESPONSES | {"max_output_tokens": limit}
    check(responses.Response, server.json(RESPONSES, asked), extra=["store"])
    check(responses.ResponseStreamEvent, *server.events(RESPONSES, asked), extra=["store"])


@pytest.mark.parametrize("limit", LIMITS)
def test_messages(server, limit):
    asked = FOR_MESSAGES | {"max_tokens": limit}
    check(anthropic_types.Message, server.json(MESSAGES, asked))
    check(anthropic_types.RawMessageStreamEvent, *server.events(MESSAGES, asked))


@pytest.mark.parametrize("limit", LIMITS)
def test_chat_completions(server, limit):
    asked = FOR_CHAT | {"max_tokens": limit, "stream_options": {"include_usage": True}}
    check(ChatCompletion, server.json(CHAT, asked), extra=["timings", "reasoning_content"])
    check(ChatCompletionChunk, *server.stream(CHAT, asked), extra=["timings", "reasoning_content"])


def test_the_smaller_routes(server):
    check(Completion, server.json(TEXT, {"prompt": ["a", "b"], "logprobs": 2}), extra=["timings"])
    check(responses.InputTokenCountResponse, server.json(f"{RESPONSES}/input_tokens", FOR_RESPONSES))
    check(anthropic_types.MessageTokensCount, server.json(f"{MESSAGES}/count_tokens", FOR_MESSAGES))
    check(anthropic_types.ModelInfo, server.json("/v1/models/any", headers={"anthropic-version": "2023-06-01"}))
    for client in clients(server):
        assert [model.id for model in client.models.list()] == ["reciter"]


def test_the_sdks_put_streams_together(server):
    gpt, claude = clients(server)
    with gpt.responses.stream(**FOR_RESPONSES) as stream:
        response = stream.get_final_response()
    assert response.output_text == "One moment."
    assert (json.loads(response.output[2].arguments), response.output[3].input) == (OPEN, PATCH)

    with claude.messages.stream(**FOR_MESSAGES) as stream:
        thought, said, opened, edited = stream.get_final_message().content
    assert (thought.thinking, said.text) == ("Hm, gates.", "One moment.")
    assert (opened.input, edited.input) == (OPEN, {"input": PATCH})

    with gpt.chat.completions.stream(**FOR_CHAT) as stream:
        calls = stream.get_final_completion().choices[0].message.tool_calls
    assert [json.loads(call.function.arguments) for call in calls] == [OPEN, {"input": PATCH}]


def test_a_failure_in_a_stream_is_raised(failing):
    check(responses.ResponseStreamEvent, *failing.events(RESPONSES, {"input": "hi"}), extra=["store", "error"])
    check(anthropic_types.ErrorResponse, failing.events(MESSAGES, FOR_MESSAGES)[-1])
    gpt, claude = clients(failing)
    with pytest.raises(openai.APIError, match="damaged"):
        list(gpt.responses.create(model="any", input="hi", stream=True))
    with pytest.raises(anthropic.APIStatusError, match="damaged"):
        list(claude.messages.create(**FOR_MESSAGES, stream=True))
