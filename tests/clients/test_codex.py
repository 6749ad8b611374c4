"""Codex CLI, against a model that recites a call: Granite cannot be relied on with Codex's long prompt."""

import json
import os
import select
import socket
import subprocess

import pytest
from codex_cli_bin import bundled_codex_path
from support import reciter
from support.serving import serving

# The first part is that of docs/clients.md. The rest keeps Codex from reaching any other host.
CONFIG = """
model = "reciter"
model_provider = "sluice"
model_context_window = 65536
model_providers.sluice = {{ name = "Sluice", base_url = "{url}/v1" }}

check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel.metrics_exporter = "none"
features = {{ apps = false, daemon_auto_start = false, daemon_updates = false, plugins = false, remote_plugin = false }}
"""

NOTE, ANSWER = "The gate opens at noon.", "I have read it."
CALL = '<tool_call>\n{"name": "exec_command", "arguments": {"cmd": "cat note.txt"}}\n</tool_call>'
# The script has two replies. The prompt gives the cue for the second once the command's output is in it.
SCRIPT = ["<think>", "I need the file.", "</think>", CALL, "<|im_end|>", ANSWER]
TEMPLATE = reciter.TEMPLATE + (
    "{{ '<|im_end|>' if messages[-1].role == 'tool' and '" + NOTE + "' in messages[-1].content }}"
    "{{ raise_exception('the call is being repeated') if messages | length > 9 }}"
)


@pytest.fixture
def unused_proxy():
    """Variables that send any request for another host to a socket of ours, where none may arrive."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        yield {"HTTP_PROXY": url, "HTTPS_PROXY": url, "NO_PROXY": "127.0.0.1"}
        assert not select.select([listener], [], [], 0)[0]


def test_a_turn_with_a_tool_call(sluice, tmp_path, unused_proxy):
    home, project = tmp_path / "home", tmp_path / "project"
    for folder in home, project:
        folder.mkdir()
    (project / "note.txt").write_text(NOTE)
    (tmp_path / "chat.jinja").write_text(TEMPLATE)
    model = reciter.reciter(sluice, tmp_path, SCRIPT)
    with serving(sluice, model, "--template", tmp_path / "chat.jinja", "--ctx", 65536, "--threads", 2) as server:
        (home / "config.toml").write_text(CONFIG.format(url=server.url))
        done = subprocess.run(
            [bundled_codex_path(), "exec", "--strict-config", "--skip-git-repo-check", "--json", "Read note.txt."],
            cwd=project,
            env={"PATH": os.defpath, "HOME": str(home), "CODEX_HOME": str(home)} | unused_proxy,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=120,
        )
    assert done.returncode == 0, done.stdout + done.stderr
    *events, end = map(json.loads, done.stdout.splitlines())
    items = {event["item"]["type"]: event["item"] for event in events if event["type"] == "item.completed"}
    assert items["command_execution"]["aggregated_output"] == NOTE
    assert items["agent_message"]["text"] == ANSWER
    assert end["type"] == "turn.completed"
    assert end["usage"]["cached_input_tokens"] > 0.45 * end["usage"]["input_tokens"]  # of two requests
