"""/v1/responses."""

import json

import pytest
from support import forcing
from support.dialects import GATE, OPEN, PATCH, SCRIPT, agent, assert_last_prompt, call, function
from support.reciter import reciter
from support.serving import RESPONSES, serving, user

EDIT = {"type": "custom", "name": "edit", "format": {"type": "grammar", "syntax": "regex", "definition": "a.*"}}
TOOLS = [
    {"type": "function", "name": "open", "description": "Opens", "parameters": GATE, "strict": False},
    {"type": "namespace", "name": "lock", "description": "The lock", "tools": [EDIT]},
    {"type": "web_search", "external_web_access": False},
]
ASKED = {"model": "any", "input": "hi", "tools": TOOLS}


@pytest.fixture(scope="module")
def server(sluice):
    with serving(sluice, *agent(sluice)) as running:
        yield running


def without_ids(items):
    return [{key: value for key, value in item.items() if key not in ("id", "call_id")} for item in items]


def test_an_item_for_each_part(server):
    response = server.json(RESPONSES, ASKED | {"metadata": {"a": "b"}, "temperature": 0.1})
    thought, message, opened, edited = response["output"]
    assert thought["content"] == [{"type": "reasoning_text", "text": "Hm, gates."}]
    assert [part["text"] for part in message["content"]] == ["One moment."]
    assert (opened["type"], opened["name"], json.loads(opened["arguments"])) == ("function_call", "open", OPEN)
    assert without_ids([edited]) == [{"type": "custom_tool_call", "namespace": "lock", "name": "edit", "input": PATCH}]
    assert len({item["id"] for item in response["output"]} | {opened["call_id"], edited["call_id"]}) == 6
    repeated = {"status": "completed", "tools": TOOLS, "metadata": {"a": "b"}, "temperature": 0.1, "store": False}
    assert repeated.items() <= response.items()
    usage = server.json(RESPONSES, ASKED)["usage"]
    assert (usage["output_tokens"], usage["output_tokens_details"]["reasoning_tokens"]) == (len(SCRIPT) + 1, 3)
    assert usage["input_tokens_details"]["cached_tokens"] >= usage["input_tokens"] - 1
    assert server.json(f"{RESPONSES}/input_tokens", ASKED)["input_tokens"] == usage["input_tokens"]


def test_a_stream_adds_up_to_the_whole_response(server):
    events = server.events(RESPONSES, ASKED)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert (events[0]["type"], events[-1]["type"]) == ("response.created", "response.completed")
    output = events[-1]["response"]["output"]
    assert without_ids(output) == without_ids(server.json(RESPONSES, ASKED)["output"])
    stems = ["reasoning_text", "output_text", "function_call_arguments", "custom_tool_call_input"]
    texts = ["Hm, gates.", "One moment.", output[2]["arguments"], PATCH]
    for index, (item, stem, text) in enumerate(zip(output, stems, texts, strict=True)):
        own = [event for event in events if event.get("output_index") == index]
        deltas = [event["delta"] for event in own if "delta" in event]
        steps = [f"{stem}.delta"] * len(deltas) + [f"{stem}.done"]
        steps = ["content_part.added", *steps, "content_part.done"] if "content" in item else steps
        assert [e["type"].removeprefix("response.") for e in own] == ["output_item.added", *steps, "output_item.done"]
        assert len(deltas) > 1 and "".join(deltas) == text
        assert own[-1]["item"] == item and {event["item_id"] for event in own[1:-1]} == {item["id"]}


def test_a_pause_within_an_item_repeats_no_response(sluice, tmp_path):
    """OpenAI's SDK for Node would forget the item. The first token comes with the prompt, which is cached."""
    (tmp_path / "bare.jinja").write_text("{% for message in messages %}{{ message.content }}{% endfor %}")
    flags = ("--template", tmp_path / "bare.jinja", "--draft", "off")
    with serving(forcing.paced(sluice, 2), reciter(sluice, tmp_path, ["all", " well"]), *flags) as server:
        server.json(RESPONSES, {"input": "~", "max_output_tokens": 1})
        events = server.events(RESPONSES, {"input": "~", "max_output_tokens": 2})
    assert [event["delta"] for event in events if "delta" in event] == ["all", "", " well"]
    added = [event["type"] for event in events].index("response.output_item.added")
    assert not any("response" in event for event in events[added:-1])


@pytest.mark.parametrize("limit", [2, 9, 12])
def test_a_limit_leaves_it_incomplete(server, limit):
    last = server.events(RESPONSES, ASKED | {"max_output_tokens": limit})[-1]
    response = last["response"]
    assert (last["type"], response["incomplete_details"]) == ("response.incomplete", {"reason": "max_output_tokens"})
    assert response["output"][-1]["status"] == "incomplete"
    if limit == 9:
        assert response["output"][2]["status"] == "incomplete"
    if limit == 12:  # half of a custom tool's input must not pass for all of it
        assert response["output"][3]["input"].startswith('{"input"')


def test_its_output_goes_back_in(server):
    output = server.json(RESPONSES, ASKED)["output"]
    first, second = output[2]["call_id"], output[3]["call_id"]
    parts = [{"type": "input_text", "text": text} for text in ("a", "b")]
    items = [{"type": "message", "role": "user", "content": parts}, *output]
    items += [{"type": "function_call_output", "call_id": first, "output": "open"}]
    items += [{"type": "custom_tool_call_output", "call_id": second, "output": parts}]
    asked = ASKED | {"instructions": "Be brief.", "input": items, "reasoning": {"effort": "low", "summary": "auto"}}
    count = server.json(RESPONSES, asked)["usage"]["input_tokens"]

    said = {"role": "assistant", "content": "One moment.", "reasoning_content": "Hm, gates."}
    said["tool_calls"] = [call(first, "open", OPEN), call(second, "lock__edit", {"input": PATCH})]
    results = [{"role": "tool", "tool_call_id": id, "content": x} for id, x in ((first, "open"), (second, "a\n\nb"))]
    free_text = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
    free_text["additionalProperties"] = False
    about = "The lock\n\nThe input must match this grammar:\na.*"
    chat = {"messages": [{"role": "system", "content": "Be brief."}, *user("a\n\nb"), said, *results]}
    chat["tools"] = [
        function("open", description="Opens", parameters=GATE),
        function("lock__edit", description=about, parameters=free_text),
    ]
    assert_last_prompt(server, count, chat | {"reasoning_effort": "low"})


def test_only_the_allowed_tools_are_offered(server):
    allowed = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "open"}]}
    count = server.json(RESPONSES, ASKED | {"tool_choice": allowed})["usage"]["input_tokens"]
    tools = [function("open", description="Opens", parameters=GATE)]
    assert_last_prompt(server, count, {"messages": user("hi"), "tools": tools})


def test_one_call_or_none(server):
    def types(**more):
        return [item["type"] for item in server.json(RESPONSES, ASKED | more)["output"]]

    assert types(parallel_tool_calls=False) == ["reasoning", "message", "function_call"]
    assert types(tool_choice="none") == ["reasoning", "message"]


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("previous_response_id", "resp_1", "whole conversation"),
        ("conversation", {"id": "conv_1"}, "whole conversation"),
        ("background", True, "stream"),
        ("include", ["message.output_text.logprobs"], "/v1/chat/completions"),
        ("tools", [{"type": "web_search"}], "web_search"),
        ("tools", [*TOOLS, {"type": "file_search"}], "tools[3]: this server has no tool of the type 'file_search'"),
        ("tools", [{"type": "function"}], "name"),
        ("tool_choice", {"type": "web_search"}, "only a function"),
        ("tool_choice", {"type": "function", "name": "shut"}, "shut"),
        ("tool_choice", {"type": "allowed_tools", "tools": [{"type": "function", "name": "shut"}]}, "shut"),
        ("text", {"format": {"type": "yaml"}}, "json_schema"),
        ("instructions", ["a"], "string"),
        ("input", None, "missing"),
        ("input", [], "no message"),
        ("input", 7, "array of items"),
        ("input", [{"id": "msg_1"}], "item_reference"),
        ("input", [{"type": "compaction"}], "compaction"),
        ("input", [{"role": "user", "text": "hi"}], '"text"'),
        ("input", [{"role": "user", "content": "hi", "images": ["a"]}], '"images"'),
        ("input", user([{"type": "input_image", "image_url": "data:,"}]), "input_image"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, key, value, words):
    error = server.error(RESPONSES, ASKED | {key: value, "stream": True})
    assert error["param"] == key and words in error["message"]
