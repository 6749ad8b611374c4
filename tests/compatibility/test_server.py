"""The server answers the released routes and parameters as the released one does."""

import json
import re
import shlex

import pytest
from compatibility.command_lines import SERVE
from compatibility.release import differences
from support.reciter import reciter
from support.serving import CHAT, TEXT, serving, user

HEADERS = {"Authorization": "Bearer secret", "Host": "sluice.test", "Origin": "http://sluice.test"}
UNSTABLE = ("id", "created", "timings")
TOOLS = [{"type": "function", "function": {"name": "open", "parameters": {"type": "object"}}}]

COMMON = {
    "max_tokens": 9,
    "stop": ["never"],
    "ignore_eos": True,
    "temperature": 0.7,
    "top_p": 0.95,
    "top_k": 30,
    "min_p": 0.02,
    "presence_penalty": 0.5,
    "frequency_penalty": 0.5,
    "repetition_penalty": 1.1,
    "seed": 3,
    "logit_bias": {"70": 2},
}
NEUTRAL = {"n": 1, "best_of": 1, "echo": False, "response_format": {"type": "text"}, "typical_p": 1, "top_a": 0}
NEUTRAL |= {"mirostat": 0, "store": False, "cache_prompt": True, "id_slot": -1, "metadata": {}, "keep_alive": "5m"}
NEUTRAL |= {"model": "any", "user": "me", "service_tier": "auto", "safety_identifier": "me", "prompt_cache_key": "a"}
NEUTRAL |= {"prompt_cache_retention": "24h", "prediction": {"type": "content", "content": "a"}}
WITH_TOOLS = {"messages": user("Hello"), "tools": TOOLS, "tool_choice": "auto", "parallel_tool_calls": True}

# A test below checks that these use every parameter that the released server reads.
COMPLETIONS = [
    (CHAT, {"messages": user("Hello"), "logprobs": True, "top_logprobs": 3} | COMMON | NEUTRAL),
    (CHAT, {"messages": user("Hi"), "modalities": ["text"], "verbosity": "medium", "max_completion_tokens": 5}),
    (CHAT, WITH_TOOLS | {"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": True}} | COMMON),
    (TEXT, {"prompt": "Once", "logprobs": 2, "suffix": ""} | COMMON | NEUTRAL),
    (TEXT, {"prompt": [1, 2, 3], "repeat_penalty": 1.5}),
    # Long enough for a NUL and for broken UTF-8 among the candidates.
    (TEXT, {"prompt": "Once", "logprobs": 20, "max_tokens": 200, "ignore_eos": True}),
    (CHAT, {"messages": user("["), "logprobs": True, "top_logprobs": 20, "max_tokens": 100, "ignore_eos": True}),
]
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
REFUSED = [
    (CHAT, b"{", HEADERS),
    (CHAT, {"messages": user("Hello"), "temperature": 9}, HEADERS),
    (CHAT, {"messages": user("Hello"), "best_of": 2}, HEADERS),
    (TEXT, {"prompt": "~" * 300}, HEADERS),
    (TEXT, {"prompt": "~" * 70000}, HEADERS),
    (TEXT, None, HEADERS),
    ("/nowhere", None, HEADERS),
    ("/v1/models", None, {}),
    ("/v1/models", None, HEADERS | {"Host": "other.test"}),
    ("/v1/models", None, HEADERS | {"Origin": "http://other.test"}),
]


def exchange(server, path, body=None, headers=HEADERS):
    """The status, the headers that clients act on, and the body: JSON, a list of events, or text."""
    with server.start(path, body, headers) as connection:
        response = connection.getresponse()
        content, kind = response.read().decode(), response.headers["Content-Type"]
    if kind == "application/json":
        content = json.loads(content)
    elif kind == "text/event-stream":
        events = re.findall("^data: (.*)\n\n", content, re.MULTILINE)
        content = [*map(json.loads, events[:-1]), events[-1]]
    kept = {name: value for name, value in response.getheaders() if name not in ("Date", "Content-Length")}
    return {"status": response.status, "headers": kept, "body": content}


@pytest.fixture(scope="module")
def servers(sluice, released, inputs):
    """The released one and today's."""
    _, *arguments = (inputs / word if (inputs / word).is_file() else word for word in shlex.split(SERVE))
    with serving(released, *arguments) as old, serving(sluice, *arguments) as new:
        yield old, new


def table(tree, file, pattern):
    """The server cannot list its routes or parameters, so they are read from the released source."""
    rows = re.findall(pattern, (tree / "tools" / "server" / file).read_text())
    assert rows
    return rows


def test_the_requests_leave_nothing_out(released_tree):
    assert {path for path, _ in COMPLETIONS} == set(table(released_tree, "http.c", r'\{"POST", "(.+?)"'))
    used = {name for _, body in COMPLETIONS for name in body | STREAM}
    assert used == set(table(released_tree, "request.c", r'\{"(\w+)", \w*ENDPOINT'))


def with_content_joined(response):
    """White space may go out a chunk earlier than it did, where no marker can follow it."""
    chunks = response["body"][:-1] if isinstance(response["body"], list) else []
    deltas = [choice["delta"] for chunk in chunks for choice in chunk["choices"] if "delta" in choice]
    return response | {"content": "".join(delta.pop("content") or "" for delta in deltas)}


@pytest.mark.parametrize("stream", [{}, STREAM], ids=["whole", "streamed"])
@pytest.mark.parametrize(("path", "body"), COMPLETIONS)
def test_completions(servers, path, body, stream):
    old, new = (with_content_joined(exchange(server, path, body | stream)) for server in servers)
    assert old["status"] == 200
    assert body.get("logprobs") != 20 or ("'\\x00'" in str(old) and "\ufffd" in str(old))
    assert not list(differences(old, new, UNSTABLE))


def test_every_get_route(servers, released_tree):
    for path in table(released_tree, "http.c", r'\{"GET", "(.+?)"'):
        old, new = (exchange(server, path.replace("*", "tiny")) for server in servers)
        assert old["status"] == 200
        is_stable = isinstance(old["body"], dict) and path != "/status"
        assert not list(differences(old, new, ["created"] if is_stable else ["body"])), path


def test_metrics(servers):
    old, new = (set(re.findall("# TYPE .*", exchange(server, "/metrics")["body"])) for server in servers)
    assert old and old <= new


@pytest.mark.parametrize("index", range(len(REFUSED)))
def test_errors(servers, index):
    old, new = (exchange(server, *REFUSED[index]) for server in servers)
    assert old["status"] >= 400
    assert not list(differences(old, new, ["message"]))


def test_reasoning_and_tool_calls(sluice, released, tmp_path):
    calls = [f'<tool_call>\n{{"name": "open", "arguments": {{"gate": {gate}}}}}\n</tool_call>' for gate in (1, 2)]
    model = reciter(released, tmp_path, ["<think>", 'Two "gates"\n', "</think>", "Écluse \x01", *calls])
    with serving(released, model) as released_server, serving(sluice, model) as server:
        for stream in {}, STREAM:
            old, new = (exchange(each, CHAT, WITH_TOOLS | stream, {}) for each in (released_server, server))
            assert "reasoning_content" in str(old) and "'arguments'" in str(old)
            assert not list(differences(old, new, UNSTABLE))
