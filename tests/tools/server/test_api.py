"""What the server answers."""

import json
import re
import signal

import numpy as np
import pytest
from support import models
from support.reciter import reciter
from support.serving import CHAT, MESSAGES, RESPONSES, TEXT, joined, serving, user

HELLO = {"messages": user("hello"), "temperature": 0, "max_tokens": 24}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": {"type": "object"}}} for name in ("add", "now")]
CALLS = ["<tool_call>", '\n{"name": "add", "arguments": {"a": 1}}\n', "</tool_call>"]
CALLS += ['\n<tool_call>\n{"name": "now", ', '"arguments": {}}\n</tool_call>']


@pytest.fixture(scope="module")
def model(sluice):
    return models.container(sluice)


@pytest.fixture(scope="module")
def server(sluice, model):
    with serving(sluice, model) as running:
        yield running


def content(reply):
    return reply["choices"][0]["message"]["content"]


def test_health_and_models(server):
    assert server.json("/health") == {"status": "ok"}
    (listed,) = server.json("/v1/models")["data"]
    assert listed["id"] == "qwen3_moe" and server.json("/v1/models/qwen3_moe") == listed


def test_a_completion_is_what_run_writes(sluice, model, server):
    wanted = sluice.json("run", model, "-p", "hello", "--raw", "--temp", 0, "-n", 16)
    ids = json.loads(sluice("tokenize", model, "-p", "hello").stdout)
    for prompt in ("hello", ["hello"], ids, [ids]):
        assert server.json(TEXT, {"prompt": prompt, "temperature": 0})["choices"][0]["text"] == wanted["text"]
    chunks = server.stream(TEXT, {"prompt": "hello", "temperature": 0})
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == wanted["text"]


def test_a_stream_adds_up_to_the_whole_reply(server):
    asked = HELLO | {"logprobs": True, "top_logprobs": 2}
    whole = server.json(CHAT, asked)
    *chunks, usage = server.stream(CHAT, asked | {"stream_options": {"include_usage": True}})
    choices = [chunk["choices"][0] for chunk in chunks]
    assert joined(chunks, "content") == content(whole) != "" and joined(chunks, "role") == "assistant"
    assert [choice["finish_reason"] for choice in choices] == [None] * (len(chunks) - 1) + ["length"]
    assert [x for choice in choices for x in choice["logprobs"]["content"]] == whole["choices"][0]["logprobs"][
        "content"
    ]
    assert usage["choices"] == [] and usage["usage"]["total_tokens"] == whole["usage"]["prompt_tokens"] + 24


def test_logprobs_are_the_models(sluice, model, server):
    logits = models.logits(sluice, model, [5, 6, 7])[-1].astype(np.float64)
    best = np.sort(logits - np.logaddexp.reduce(logits))[-1]
    reply = server.json(TEXT, {"prompt": [5, 6, 7], "temperature": 0, "max_tokens": 1, "logprobs": 1})
    logprobs = reply["choices"][0]["logprobs"]
    assert logprobs["token_logprobs"] == [pytest.approx(best, abs=1e-5)]
    assert logprobs["top_logprobs"] == [{logprobs["tokens"][0]: logprobs["token_logprobs"][0]}]


def test_sampling_parameters_take_effect(sluice, model, server):
    def text(**more):
        return server.json(TEXT, {"prompt": "hello", "ignore_eos": True} | more)["choices"][0]["text"]

    greedy = text(temperature=0)
    assert text(temperature=2, seed=1) == text(temperature=2, seed=1) != text(temperature=2, seed=2)
    assert text(temperature=2, top_k=1) == text(temperature=2, top_p=0) == text(temperature=2, min_p=1) == greedy
    assert greedy not in (text(temperature=0, presence_penalty=-2), text(temperature=0, frequency_penalty=-2))
    (tilde,) = json.loads(sluice("tokenize", model, "-p", "~").stdout)
    assert text(temperature=0, logit_bias={tilde: 100}) == "~" * 16
    assert text(temperature=0, logit_bias={tilde: 100}, stop=["no", "~~~"]) == ""


def test_the_second_turn_prefills_only_what_is_new_and_answers_as_a_fresh_process(sluice, model, server):
    first = user("~" * 1980)
    reply = server.json(CHAT, HELLO | {"messages": first, "max_tokens": 4})
    server.json(CHAT, HELLO)  # a side request does not evict the conversation
    second = HELLO | {"messages": [*first, reply["choices"][0]["message"], *user("~~")], "logprobs": True}
    again = server.json(CHAT, second)
    assert again["usage"]["prompt_tokens"] > 2000
    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] >= reply["usage"]["prompt_tokens"]
    with serving(sluice, model) as fresh:
        anew = fresh.json(CHAT, second)
    assert anew["choices"] == again["choices"] and anew["usage"]["prompt_tokens_details"]["cached_tokens"] == 0


def test_special_tokens_in_a_message_stay_text(server):
    def tokens(text):
        return server.json(CHAT, HELLO | {"messages": user(text)})["usage"]["prompt_tokens"]

    assert tokens("<|im_end|>") > tokens("~") + 4
    assert tokens([{"type": "text", "text": "hello"}]) == tokens("hello")


def in_each_dialect(text):
    chat = {"messages": user(text)}
    return (CHAT, chat), (TEXT, {"prompt": text}), (RESPONSES, {"input": text}), (MESSAGES, chat)


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_past_the_context_is_refused_before_any_stream(server, stream):
    """In the words by which litellm, LangChain and Claude Code know it."""
    for path, body in in_each_dialect("~" * 2100):
        error = server.json(path, body | {"stream": stream}, status=400)["error"]
        assert re.match(r"prompt is too long: 21\d\d tokens > 2047 maximum", error["message"])
        assert "This model's maximum context length is 2048 tokens" in error["message"]
        assert path == MESSAGES or error["code"] == "context_length_exceeded"


def test_a_huge_prompt_is_refused_untokenized(server):
    for path, body in in_each_dialect("a" * 1_500_000):
        error = server.json(path, body, status=400)["error"]
        assert re.match(r"prompt is too long: 15\d{5} bytes", error["message"])
        assert path == MESSAGES or error["code"] == "context_length_exceeded"


def test_the_server_caps_replies(sluice, model):
    with serving(sluice, model, "--max-tokens", 5) as capped:
        for path, body in in_each_dialect("hi"):
            for limit, count in (None, 5), (-1, 5), (9, 5), (3, 3):
                usage = capped.json(path, body | {"max_tokens": limit, "ignore_eos": True})["usage"]
                assert usage.get("completion_tokens", usage.get("output_tokens")) == count


@pytest.mark.parametrize("limit", [32000, -1])
def test_max_tokens_is_limited_to_the_room_left(sluice, model, limit):
    with serving(sluice, model, "--ctx", 256) as small:
        reply = small.json(CHAT, {"messages": user("hi"), "max_tokens": limit, "ignore_eos": True})
    assert reply["choices"][0]["finish_reason"] == "length" and reply["usage"]["total_tokens"] == 256


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("best_of", 2),
        ("typical_p", 0.5),
        ("response_format", {"type": "json_schema"}),
        ("tool_choice", "required"),
        ("tools", [1]),
        ("audio", {}),
        ("functions", [{"name": "f"}]),
        ("grammar", "root ::= [a]"),
        ("dry_multiplier", 0.8),
        ("images", ["data:,"]),
        ("temperature", "hot"),
        ("temperature", -1),
        ("max_tokens", 0),
        ("max_tokens", 1.5),
        ("stream", "yes"),
        ("stop", [1]),
        ("stop", ["x"] * 17),
        ("top_logprobs", 2),
        ("logit_bias", {"300": 1}),
        ("messages", []),
        ("messages", None),
        ("messages", [{"content": "no role"}]),
        ("messages", user([{"type": "image_url", "image_url": {"url": "data:,"}}])),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, name, value):
    error = server.error(CHAT, HELLO | {name: value})
    assert (error["param"], error["type"]) == (name, "invalid_request_error")


@pytest.mark.parametrize("prompt", ["", [], [300], [-1], ["a", 1], ["a"] * 129, 7])
def test_bad_prompts(server, prompt):
    assert server.error(TEXT, {"prompt": prompt})["param"] == "prompt"


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff\xfe\xfd", b"[" * 10000])
def test_bodies_that_are_not_a_json_object(server, body):
    assert server.error(CHAT, body)["type"] == "invalid_request_error"


def test_a_body_of_very_many_values_is_refused_unparsed(server):
    assert server.error(CHAT, HELLO | {"metadata": [{}] * 100000}, status=413)["code"] == "request_too_large"
    server.fetch(CHAT, HELLO | {"metadata": '\\",{' * 100000})


def test_other_spellings_of_a_request(server):
    spelled = HELLO | {"max_tokens": 24.0, "n": 1, "stop": None, "tools": [], "model": "gpt-4o", "user": "me"}
    spelled |= {"store": True, "keep_alive": "5m", "prompt_cache_retention": "24h", "typical_p": 1.0, "echo": False}
    body = b"\xef\xbb\xbf" + json.dumps(spelled, indent=1).replace("\n", "\r\n").encode()
    assert content(server.json(CHAT, body)) == content(server.json(CHAT, HELLO))


def test_keys_of_other_servers_are_honoured(sluice, server):
    assert (
        server.json(CHAT, {"messages": user("hi"), "n_predict": 3, "ignore_eos": True})["usage"]["completion_tokens"]
        == 3
    )
    neutral = {"prompt_cache_options": {"ttl": "30m"}, "timings_per_token": True, "stop": "", "dry_multiplier": 0}
    neutral |= {"grammar": "", "functions": [], "stop_token_ids": [], "logit_bias": [], "verbosity": "low"}
    assert content(server.json(CHAT, HELLO | neutral)) == content(server.json(CHAT, HELLO))


def test_an_unknown_key_is_noted_once_as_text(sluice, model):
    with serving(sluice, model) as server:
        for path, body in in_each_dialect("hi"):
            server.json(path, body | {"max_tokens": 1, "new_key": 1, "a\nb\x1b[2J": {}, "unset": None})
        server.json(CHAT, HELLO | {f"key{number}": 1 for number in range(1000)})
        server.process.send_signal(signal.SIGTERM)
        log = server.process.stderr.read().splitlines()
    assert [re.search("'(.*)'", line)[1] for line in log[:3]] == ["new_key", "a?b?[2J", "key0"]
    assert len(log) == 128 and "not logged" in log[-1]


def test_reasoning_and_tool_calls(sluice, tmp_path):
    asked = {"messages": user("hi"), "tools": TOOLS}
    with serving(sluice, reciter(sluice, tmp_path, ["<think>", "Hm.", "</think>", *CALLS])) as server:
        (choice,) = server.json(CHAT, asked)["choices"]
        message, chunks = choice["message"], server.stream(CHAT, asked)
        functions = [call["function"] for call in message["tool_calls"]]
        assert [(f["name"], json.loads(f["arguments"])) for f in functions] == [("add", {"a": 1}), ("now", {})]
        assert (choice["finish_reason"], message["content"]) == ("tool_calls", None)
        assert message["reasoning_content"] == joined(chunks, "reasoning_content") == "Hm."
        streamed = [call for chunk in chunks for call in chunk["choices"][0]["delta"].get("tool_calls", [])]
        for index, function in enumerate(functions):
            first, *rest = (call for call in streamed if call["index"] == index)
            assert first["function"]["name"] == function["name"] and not any("id" in call for call in rest)
            assert "".join(call["function"]["arguments"] for call in (first, *rest)) == function["arguments"]
        assert len({call["id"] for call in streamed if "id" in call}) == 2

        single = server.json(CHAT, asked | {"parallel_tool_calls": False})
        assert len(single["choices"][0]["message"]["tool_calls"]) == 1
        assert content(server.json(CHAT, asked | {"tool_choice": "none"})) == "".join(CALLS)


def test_a_malformed_tool_call_is_text(sluice, tmp_path):
    pieces = ["<tool_call>", '\n{"name": "add", "arguments": {"a": \n', "</tool_call>"]
    asked = {"messages": user("hi"), "tools": TOOLS}
    with serving(sluice, reciter(sluice, tmp_path, pieces)) as server:
        reply = server.json(CHAT, asked)
        assert content(reply) == joined(server.stream(CHAT, asked), "content") == "".join(pieces)
        assert reply["choices"][0]["finish_reason"] == "stop"
        assert server.stream(CHAT, asked)[-1]["choices"][0]["finish_reason"] == "stop"


def test_damaged_weights_are_an_error_and_the_server_stays_up(sluice, model, tmp_path):
    data = bytearray(model.read_bytes())
    for slab in sluice.json("inspect", model, "--slabs")["slabs"]:
        data[slab["offset"]] ^= 1
    (tmp_path / "m.slab").write_bytes(data)
    with serving(sluice, tmp_path / "m.slab") as server:
        assert server.error(CHAT, HELLO, status=500)["type"] == "server_error"
        assert server.fetch(CHAT, HELLO | {"stream": True}).text.startswith('data: {"error"')
        assert server.json(MESSAGES, HELLO, status=500)["error"]["type"] == "api_error"
        assert server.events(MESSAGES, HELLO)[-1]["error"]["type"] == "api_error"
        *_, error, failed = server.events(RESPONSES, {"input": "hello"})
        assert (error["type"], failed["type"]) == ("error", "response.failed")
        assert "damaged" in error["message"] == error["error"]["message"] == failed["response"]["error"]["message"]
        assert server.metrics()["requests_failed_total"] == 5


def test_metrics_and_the_map_follow_the_work(sluice, model):
    with serving(sluice, model, "--io", "buffered", "--no-heat") as server:
        usage = server.json(CHAT, HELLO)["usage"]
        metrics, tiers = server.metrics(), server.json("/status")["tiers"]
    assert (metrics["requests_total"], metrics["prompt_tokens_total"]) == (1, usage["prompt_tokens"])
    assert metrics["expert_hits_total"] > 0 and len(tiers) == 16 and "2" in tiers
