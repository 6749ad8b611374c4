"""Each family's way of writing tool calls, spelled out apart from the table that the program follows."""

import json
from collections.abc import Callable
from dataclasses import dataclass

TEMPLATE = (
    "{{ tools | tojson }}{% for message in messages %}<|im_start|>{{ message.role }} {{ message.tool_call_id }}\n"
    "{{ message.content }}{{ message.tool_calls | default('') | tojson }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% if opened %}<think>{% endif %}{% endif %}"
)


@dataclass(frozen=True)
class Syntax:
    hallmark: str
    open: str
    call: Callable[[str, dict], str]
    close: str = ""
    think: tuple[str, str] = ("<think>", "</think>")

    @property
    def template(self):
        """A small one that teaches this syntax."""
        return "{# " + self.hallmark + " </think> #}" + TEMPLATE


def bare(value):
    return value if isinstance(value, str) else json.dumps(value)


def qwen(name, arguments):
    tags = "".join(f"<parameter={key}>\n{bare(value)}\n</parameter>\n" for key, value in arguments.items())
    return f"<function={name}>\n{tags}</function>"


def glm(name, arguments):
    return name + "".join(f"<arg_key>{key}</arg_key><arg_value>{bare(v)}</arg_value>" for key, v in arguments.items())


def in_json(pattern):
    return lambda name, arguments: pattern.replace("NAME", name).replace("ARGUMENTS", json.dumps(arguments))


OBJECT = '{"name": "NAME", "arguments": ARGUMENTS}'
DEEPSEEK = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"

SYNTAXES = {
    "qwen3": Syntax("<tool_call>", "<tool_call>\n", in_json(OBJECT), "\n</tool_call>"),
    "qwen3.5": Syntax("<function=", "<tool_call>\n", qwen, "\n</tool_call>"),
    "glm": Syntax("<arg_key>", "<tool_call>", glm, "</tool_call>"),
    "deepseek-v3": Syntax(
        DEEPSEEK[0] + "```json",
        DEEPSEEK[0],
        in_json("<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\nARGUMENTS\n```<｜tool▁call▁end｜>"),
        DEEPSEEK[1],
    ),
    "deepseek-v3.1": Syntax(
        DEEPSEEK[0],
        DEEPSEEK[0],
        in_json("<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>ARGUMENTS<｜tool▁call▁end｜>"),
        DEEPSEEK[1],
    ),
    "kimi": Syntax(
        "<|tool_call_begin|>",
        "<|tool_calls_section_begin|>",
        in_json("<|tool_call_begin|>functions.NAME:7<|tool_call_argument_begin|>ARGUMENTS<|tool_call_end|>"),
        "<|tool_calls_section_end|>",
    ),
    "granite": Syntax("<|tool_call|>", "<|tool_call|>", in_json(f"[{OBJECT}]")),
    "mixtral": Syntax("[TOOL_CALLS]", "[TOOL_CALLS] ", in_json(f"[{OBJECT}]")),
    "llama": Syntax(
        '<|start_header_id|> "parameters"', "<|python_tag|>", in_json('{"name": "NAME", "parameters": ARGUMENTS}')
    ),
    "gpt-oss": Syntax(
        "<|channel|>",
        "<|start|>assistant",
        in_json("<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS"),
        "<|end|>",
        ("<|channel|>analysis<|message|>", "<|start|>assistant<|channel|>final<|message|>"),
    ),
}

# What the real vocabularies have as tokens of their own.
MARKERS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    *(*DEEPSEEK, "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"),
    *("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
    *("<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"),
    *("<|tool_call|>", "[TOOL_CALLS]", "<|python_tag|>"),
    *("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"),
]
