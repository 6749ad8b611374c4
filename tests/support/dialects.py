"""A model that reasons, speaks and calls two tools, and a template that shows all that it is given."""

import functools
import json
import tempfile
from pathlib import Path

from support import reciter
from support.serving import CHAT

PATCH = 'a "b"\n\\ é 😀'
# The second call's pieces end inside an escape, and between the halves of a surrogate pair.
SCRIPT = ["<think>", "Hm, ", "gates.", "</think>", "One ", "moment."]
SCRIPT += ["<tool_call>", '\n{"name": "open", "arguments": {"gate": ', '12345678901234567, "why": "r', 'ain"}}\n']
SCRIPT += ['</tool_call>\n<tool_call>\n{"name": "lock__edit", "arguments": {"input": "a \\', '"b\\"\\n\\\\ \\u00']
SCRIPT += ["e9 \\ud83d", '\\ude00"}}\n</tool_call>']
OPEN = {"gate": 12345678901234567, "why": "rain"}
GATE = {"type": "object", "properties": {"gate": {"type": "integer"}, "why": {"type": "string"}}}

TEMPLATE = "{{ enable_thinking }}|{{ reasoning_effort }}|" + reciter.TEMPLATE.replace(
    "{{ message.role }}\n", "{{ message.role }} {{ message.tool_call_id }}\n{{ message.reasoning_content }}|"
).replace("{{ call.function | tojson }}", "{{ call.id }} {{ call.function | tojson }}")

_folder = tempfile.TemporaryDirectory(prefix="sluice-dialects-")


@functools.cache
def agent(sluice):
    """The arguments that serve it."""
    folder = Path(tempfile.mkdtemp(dir=_folder.name))
    (folder / "chat.jinja").write_text(TEMPLATE)
    return reciter.reciter(sluice, folder, SCRIPT, context=4096), "--template", folder / "chat.jinja"


def function(name, **more):
    return {"type": "function", "function": {"name": name} | more}


def call(id, name, arguments):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}


def assert_last_prompt(server, count, chat):
    """That the prompt of `count` tokens which the server has just read was that of this chat."""
    usage = server.json(CHAT, chat | {"max_tokens": 1})["usage"]
    assert usage["prompt_tokens"] == count and usage["prompt_tokens_details"]["cached_tokens"] >= count - 1, usage
