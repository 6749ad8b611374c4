"""The ways in which a checkpoint stores named chat templates. Each template renders as one word."""

import json

from support import models

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}]
MESSAGES = [{"role": "user", "content": "Hi"}]
DEFAULT_FILE, TOOL_FILE = "chat_template.jinja", "additional_chat_templates/tool_use.jinja"


def listed(*pairs):
    return [{"name": name, "template": template} for name, template in pairs]


BOTH = listed(("tool_use", "tools"), ("rag", "other"), ("default", "plain"))
STALE = listed(("default", "stale"), ("tool_use", "stale"))

# The templates in tokenizer_config.json, the files, and the prompts without tools and with them. transformers
# refuses where the prompt is None.
FORMS = {
    "a list": (BOTH, {}, ["plain", "tools"]),
    "an object": ({"tool_use": "tools", "default": "plain"}, {}, ["plain", "tools"]),
    "names twice": (STALE + BOTH, {}, ["plain", "tools"]),
    "none for tools": (listed(("rag", "other"), ("default", "plain")), {}, ["plain", "plain"]),
    "files": (STALE, {DEFAULT_FILE: "plain", TOOL_FILE: "tools"}, ["plain", "tools"]),
    "a file hides the list": (STALE, {DEFAULT_FILE: "plain"}, ["plain", "plain"]),
    "two defaults": (None, {DEFAULT_FILE: "stale", "additional_chat_templates/default.jinja": "plain"}, ["plain"] * 2),
    "only a file for tools": (None, {TOOL_FILE: "tools"}, [None, "tools"]),
    "only an entry for tools": (listed(("tool_use", "tools")), {}, [None, "tools"]),
}


def checkpoint(folder, templates, files):
    models.copy_checkpoint("llama", folder)
    settings = json.loads((folder / "tokenizer_config.json").read_text()) | {"chat_template": templates}
    for name, text in (files | {"tokenizer_config.json": json.dumps(settings)}).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return folder
