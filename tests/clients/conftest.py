"""Unmodified clients, set up as docs/clients.md says, against a server on loopback."""

import os
import re
import sys

import pytest
from support.serving import serving

KEY = "sesame"
MAX_TOKENS = 100

# Some of these are read on import.
os.environ |= {
    "DO_NOT_TRACK": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "NO_PROXY": "*",
    "no_proxy": "*",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
}

strays = []


def keep_to_loopback(event, arguments):
    """Stops a look-up or a connection that a new version of a client might add."""
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    elif event == "socket.connect":
        host = arguments[1][0]
    else:
        return
    if host not in ("127.0.0.1", b"127.0.0.1"):
        strays.append(host)
        raise PermissionError(f"a client tried to reach {host}")


sys.addaudithook(keep_to_loopback)


@pytest.fixture(autouse=True)
def nothing_left_the_machine():
    yield
    assert not strays


@pytest.fixture(scope="session")
def granite_server(sluice, granite, tmp_path_factory):
    """Greedy, and with a fixed date in its prompt, so that it says the same every day."""
    template = tmp_path_factory.mktemp("granite") / "chat.jinja"
    source = sluice("inspect", granite, "--section", "chat_template").stdout
    template.write_text(re.sub(r"strftime_now\(.*?\)", "'May 01, 2025'", source))
    flags = ("--template", template, "--temp", 0, "--max-tokens", MAX_TOKENS, "--ctx", 2048, "--threads", 2)
    with serving(sluice, granite, "--api-key", KEY, *flags) as server:
        yield server


@pytest.fixture
def server(granite_server, monkeypatch):
    """The clients find it through their own environment variables."""
    for maker, path in ("OPENAI", "/v1"), ("ANTHROPIC", ""):
        monkeypatch.setenv(f"{maker}_BASE_URL", granite_server.url + path)
        monkeypatch.setenv(f"{maker}_API_KEY", KEY)

    def written():
        return granite_server.metrics(headers={"x-api-key": KEY})["completion_tokens_total"]

    before = written()
    yield granite_server
    assert written() - before < MAX_TOKENS, "a reply ran on"


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def streamed(request):
    return request.param


@pytest.fixture
def get_weather():
    """A tool that the test must call once, for Boston."""
    asked = []

    def get_weather(city: str) -> str:
        """Get the current weather in a city"""
        asked.append(city)
        return '{"temperature_celsius": 17}'

    yield get_weather
    assert asked == ["Boston"]
