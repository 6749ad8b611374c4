"""Anthropic's /v1/messages."""

import json

import pytest
from support.dialects import GATE, OPEN, PATCH, SCRIPT, agent, assert_last_prompt, call, function
from support.reciter import reciter
from support.serving import CHAT, MESSAGES, RESPONSES, serving, user

TOOLS = [{"name": "open", "input_schema": GATE, "cache_control": {"type": "ephemeral"}}, {"name": "lock__edit"}]
ASKED = {"model": "claude", "max_tokens": 10**9, "messages": user("hi"), "tools": TOOLS}
AS_CHAT = {"tools": [function("open", parameters=GATE), function("lock__edit")]}


@pytest.fixture(scope="module")
def server(sluice):
    with serving(sluice, *agent(sluice)) as running:
        yield running


def text(words):
    return {"type": "text", "text": words}


def prompt_tokens(server, body):
    usage = server.json(f"{MESSAGES}?beta=true", body)["usage"]
    count = usage["input_tokens"] + usage["cache_read_input_tokens"]
    assert server.json(f"{MESSAGES}/count_tokens?beta=true", body) == {"input_tokens": count}
    return count


def test_a_block_for_each_part(server):
    message = server.json(MESSAGES, ASKED)
    thought, said, opened, edited = message["content"]
    assert (thought["thinking"], said) == ("Hm, gates.", text("One moment.")) and thought["signature"]
    assert [(x["name"], x["input"]) for x in (opened, edited)] == [("open", OPEN), ("lock__edit", {"input": PATCH})]
    assert opened["id"] != edited["id"]
    assert (message["stop_reason"], message["usage"]["output_tokens"]) == ("tool_use", len(SCRIPT) + 1)
    assert server.json(MESSAGES, ASKED)["usage"]["input_tokens"] == 1


def test_a_stream_adds_up_to_the_whole_message(server):
    whole = server.json(MESSAGES, ASKED)
    start, *events, delta, stop = server.events(MESSAGES, ASKED)
    assert [x["type"] for x in (start, delta, stop)] == ["message_start", "message_delta", "message_stop"]
    assert (start["message"]["content"], start["message"]["stop_reason"]) == ([], None)
    assert delta["delta"] == {"stop_reason": "tool_use", "stop_sequence": None}
    assert delta["usage"]["cache_read_input_tokens"] == start["message"]["usage"]["input_tokens"] - 1
    assert [event["index"] for event in events] == sorted(event["index"] for event in events)
    for index, block in enumerate(whole["content"]):
        first, *deltas, last = (event for event in events if event["index"] == index)
        assert (first["content_block"]["type"], last["type"]) == (block["type"], "content_block_stop")
        member = "partial_json" if "input" in block else block["type"]
        pieces = [event["delta"][member] for event in deltas if member in event["delta"]]
        assert len(pieces) > 1
        assert json.loads("".join(pieces)) == block["input"] if "input" in block else "".join(pieces) == block[member]
    assert {"type": "signature_delta", "signature": whole["content"][0]["signature"]} in [
        e.get("delta") for e in events
    ]


@pytest.mark.parametrize(
    ("more", "reason", "sequence", "blocks"),
    [
        ({"tool_choice": {"type": "none"}}, "end_turn", None, 2),
        ({"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}, "tool_use", None, 3),
        ({"stop_sequences": ["gates", "mom"]}, "stop_sequence", "mom", 2),
        ({"max_tokens": 2}, "max_tokens", None, 1),
        ({"max_tokens": 0}, "max_tokens", None, 0),
    ],
)
def test_why_it_stopped(server, more, reason, sequence, blocks):
    message = server.json(MESSAGES, ASKED | more)
    assert (message["stop_reason"], message["stop_sequence"], len(message["content"])) == (reason, sequence, blocks)
    assert server.events(MESSAGES, ASKED | more)[-2]["delta"] == {"stop_reason": reason, "stop_sequence": sequence}


def test_no_block_follows_a_call_that_is_cut_off(server):
    *_, call_piece, closed, delta, _ = server.events(MESSAGES, ASKED | {"max_tokens": 9})
    assert (call_piece["delta"]["type"], call_piece["index"]) == ("input_json_delta", 2)
    assert (closed, delta["delta"]["stop_reason"]) == ({"type": "content_block_stop", "index": 2}, "max_tokens")


def test_a_malformed_call_ends_a_stream_with_an_error(sluice, tmp_path):
    pieces = ["<tool_call>", '\n{"name": "open", "arguments": {"why": "a", ', '"gate": tr}}\n', "</tool_call>", "So."]
    with serving(sluice, reciter(sluice, tmp_path, pieces)) as server:
        _, opened, *deltas, last = server.events(MESSAGES, ASKED)
        assert server.json(MESSAGES, ASKED)["content"] == [text("".join(pieces))]
    assert opened["content_block"]["type"] == "tool_use" and "malformed" in last["error"]["message"]
    assert {event["delta"]["type"] for event in deltas} == {"input_json_delta"}


def test_a_full_context(server):
    room = 4096 - prompt_tokens(server, ASKED | {"messages": user("~")})
    message = server.json(MESSAGES, ASKED | {"messages": user("~" * (room - 1))})
    assert (message["stop_reason"], message["usage"]["output_tokens"]) == ("model_context_window_exceeded", 2)
    too_long = ASKED | {"messages": user("~" * (room + 101))}
    assert server.json(f"{MESSAGES}/count_tokens", too_long) == {"input_tokens": 4196}


def test_its_output_goes_back_in(server):
    blocks = server.json(MESSAGES, ASKED)["content"]
    first, second = blocks[2]["id"], blocks[3]["id"]
    document = {"type": "document", "title": "Log", "source": {"type": "text", "data": "Dry."}}
    results = [{"type": "tool_result", "tool_use_id": first, "content": [text("open"), document]}]
    results += [{"type": "tool_result", "tool_use_id": second, "content": "stuck", "is_error": True}, text("And?")]
    asked = ASKED | {"thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}}
    asked["system"] = [text("x-anthropic-billing-header: cc_version=2; cch=1f;"), text("Be"), text("brief.")]
    asked["messages"] = [*user("a"), *user([text("b")]), {"role": "assistant", "content": blocks}, *user(results)]

    said = {"role": "assistant", "content": "One moment.", "reasoning_content": "Hm, gates."}
    said["tool_calls"] = [call(first, "open", OPEN), call(second, "lock__edit", {"input": PATCH})]
    messages = [{"role": "system", "content": "Be\n\nbrief."}, *user("a\n\nb"), said]
    messages += [{"role": "tool", "tool_call_id": first, "content": "open\n\nLog\n\nDry."}]
    messages += [{"role": "tool", "tool_call_id": second, "content": "Error:\n\nstuck"}, *user("And?")]
    chat = AS_CHAT | {"messages": messages, "enable_thinking": True, "reasoning_effort": "high"}
    assert_last_prompt(server, prompt_tokens(server, asked), chat)


def test_the_model_is_told_of_an_image_in_a_result(server):
    def chat(content):
        said = {"role": "assistant", "tool_calls": [call("1", "open", {})]}
        return {"messages": [*user("hi"), said, {"role": "tool", "tool_call_id": "1", "content": content}]}

    told = chat("[An image or a file was left out here: this model reads only text.]") | {"think": False}
    used = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "open", "input": {}}]}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "image", "source": {"data": "AA"}}]}
    assert_last_prompt(server, prompt_tokens(server, {"messages": [*user("hi"), used, *user([result])]}), told)

    items = [*user("ho"), {"type": "function_call", "call_id": "1", "name": "open", "arguments": "{}"}]
    items += [{"type": "function_call_output", "call_id": "1", "output": [{"type": "input_image"}]}]
    count = server.json(RESPONSES, {"input": items, "think": False})["usage"]["input_tokens"]
    assert_last_prompt(server, count, told | {"messages": user("ho") + told["messages"][1:]})

    for kind, key in ("image_url", "image_url"), ("file", "file"), ("document", "source"):
        shown = chat([{"type": kind, key: {"url": "data:,"}}]) | {"think": False}
        assert server.json("/tokenize", shown) == server.json("/tokenize", told)
    listing = chat([{"type": "file", "name": "a.txt"}]) | {"think": False}
    assert "a.txt" in server.json("/detokenize", {"tokens": server.json("/tokenize", listing)["tokens"]})["prompt"]


@pytest.mark.parametrize("thinking", [None, {"type": "disabled"}])
def test_it_thinks_only_when_asked(server, thinking):
    count = prompt_tokens(server, ASKED | {"messages": user(str(thinking)), "thinking": thinking})
    assert_last_prompt(server, count, AS_CHAT | {"messages": user(str(thinking)), "reasoning_effort": "none"})


@pytest.mark.parametrize("spelling", [{"enable_thinking": False}, {"think": False}, {"reasoning": {"enabled": False}}])
def test_other_spellings_of_the_switch(server, spelling):
    tokens = server.json("/tokenize", {"messages": user("hi")} | spelling)["tokens"]
    assert server.json("/detokenize", {"tokens": tokens})["content"].startswith("False|")


def test_a_last_message_of_the_assistant_is_continued(server):
    begun = [*user("hi"), {"role": "assistant", "content": "One "}]
    assert server.json(MESSAGES, ASKED | {"messages": begun})["content"][0] == text("moment.")
    for continues, content in (True, "moment."), (False, "One moment."):
        reply = server.json(CHAT, AS_CHAT | {"messages": begun, "continue_final_message": continues})
        assert reply["choices"][0]["message"]["content"] == content
    empty = [*user("hi"), {"role": "assistant", "content": ""}]
    assert prompt_tokens(server, ASKED | {"messages": empty}) == prompt_tokens(server, ASKED)


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("mcp_servers", [{"type": "url"}], "'tools'"),
        ("tools", [{"type": "web_search_20250305", "name": "web_search"}], "web_search_20250305"),
        ("tools", [*TOOLS, {"type": "bash_20250124", "name": "bash"}], "define it as a function"),
        ("tool_choice", "any", "auto, any, tool or none"),
        ("tool_choice", {"type": "tool", "name": "shut"}, "shut"),
        ("system", [{"type": "image"}], "text blocks"),
        ("thinking", 1, "enabled"),
        ("messages", [{"role": "assistant", "content": [{"type": "tool_use", "name": "f"}]}], "tool_result"),
        ("messages", [], "at least one"),
        ("messages", [{"role": "tool", "content": "a"}], "role"),
        ("messages", user([text("a"), {"type": "image"}]), "messages[0]: content[1]: "),
        ("messages", user([{"type": "tool_result", "content": [{"type": "new"}]}]), "'new'"),
        ("messages", user([{"type": "document", "source": {"type": "base64"}}]), "'document'"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, key, value, words):
    body = server.json(MESSAGES, ASKED | {key: value, "stream": True}, status=400)
    assert (body["type"], body["error"]["type"]) == ("error", "invalid_request_error")
    assert key in body["error"]["message"] and words in body["error"]["message"]


def test_the_sdk_is_told_to_do_without_threads(server):
    error = server.json(MESSAGES, ASKED | {"thread": {"type": "create"}}, status=400)["error"]
    assert error["details"] == {"error_code": "thread_unsupported_request"}
