"""Fitting conversations to templates. Each template here has one quirk of a published one."""

import json
import re

import pytest
from support import models
from support.conversations import call, calls, result, say, tool
from support.text import chat

TOOLS = "{% for t in tools or [] %}[offer {{ t.function | tojson }}]{% endfor %}"
CALLS = "{% for c in m.tool_calls %}<{{ c.id }} {{ c.function.name }} {{ c.function.arguments | tojson }}>{% endfor %}"
USER, ASSISTANT = say("user", "U"), say("assistant", "A")
IM_END = 297


def template(refuses="false", tools=TOOLS, calls=CALLS, content="m.content", more=""):
    """Shows everything in brackets, unless a message `m` meets the condition."""
    return (
        tools + "{% for m in messages %}{% if " + refuses + " %}{{ raise_exception('refused') }}{% endif %}"
        "[{{ m.role }}{{ ' ' ~ m.tool_call_id if m.tool_call_id }}:{{ "
        + content
        + " }}"
        + calls
        + "]{% endfor %}"
        + more
    )


ALTERNATING = "m.role != ['user', 'assistant'][loop.index0 % 2]"


@pytest.fixture
def run(sluice, tmp_path):
    def run(source, messages, *flags, status=0, **variables):
        (tmp_path / "chat.jinja").write_bytes(source.encode())
        model, request = models.container(sluice, "llama"), {"messages": messages} | variables
        done = chat(sluice, model, request, "--template", tmp_path / "chat.jinja", *flags, status=status)
        return done.stderr if status else json.loads(done.stdout)

    return run


@pytest.fixture
def render(run):
    return lambda source, messages, **options: run(source, messages, "--text", **options)


# ---- Messages ----


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (say("Developer", [{"type": "text", "text": "a"}, "b"]), say("system", "ab")),
        ({"role": "user", "text": "a"}, say("user", "a", text="a")),
        ({"role": "user", "name": "Ann", "images": []}, say("user", "", name="Ann", images=[])),
        (say("assistant", None, refusal="No."), say("assistant", "No.", refusal="No.")),
        (say("assistant", [{"type": "refusal", "refusal": "No."}], tool_calls=[], audio=None), say("assistant", "No.")),
        (say("assistant", "a", reasoning="r"), say("assistant", "a", reasoning="r", reasoning_content="r")),
        (say("function", "a", name="f"), say("tool", "a", name="f")),
        (calls({"function": {"name": "f"}}), calls(call("call_0", {}), content="")),
        (say("assistant", None, function_call=call("")["function"]), calls(call("call_0", {}), content="")),
        (
            calls({"id": "c", "type": "custom", "custom": {"name": "f", "input": "ls"}}),
            calls(call("c", {"input": "ls"}), content=""),
        ),
    ],
)
def test_messages_take_the_usual_form(render, message, expected):
    assert json.loads(render("{{ messages | tojson }}", [message])) == [expected]


@pytest.mark.parametrize(
    ("message", "words"),
    [
        ("hi", 'it must be an object with a "role"'),
        (say("<|user|>", "hi"), "of one word"),
        (say("human", "hi"), 'the chat template has no role "human"'),
        (say("user", [{"type": "image_url"}]), "content part 1 is image_url, and only text is supported"),
        (say("tool", ["a", {"type": "input_image"}]), "content part 2 is input_image"),
        (say("tool", [{"type": "file", "file": {"file_data": "aGk="}}]), "content part 1 is file"),
        (say("user", [{"type": "text", "content": "a"}]), 'content part 1 is without "text"'),
        (say("user", {"text": "a"}), '"content" must be a string'),
        (say("user", "a", images=["aGk="]), 'it has "images"'),
        (say("assistant", None, audio={"id": "a"}), 'it has "audio"'),
        (say("user", "a", text="b"), 'would not see "text"'),
        ({"role": "user", "parts": [{"text": "a"}]}, 'would not see "parts"'),
        (say("user", "a", tool_calls=[call("a")]), '"tool_calls"'),
        (calls({"id": "a"}), "tool call 1 names no function"),
    ],
)
def test_what_cannot_reach_the_model_is_refused_by_name(render, message, words):
    error = render(template("m.role not in ['system', 'user', 'assistant', 'tool']"), [USER, message], status=2)
    assert "message 2: " in error and words in error


def test_a_conversation_needs_a_message(render):
    assert "no messages" in render(template(), [], status=2)


@pytest.mark.parametrize("refuses", ["false", "m.role not in ['user', 'assistant', 'critic']"])
def test_a_role_that_the_template_takes_is_kept(render, refuses):
    assert render(template(refuses), [say("critic", "C")]) == "[critic:C]"


@pytest.mark.parametrize(("content", "expected"), [(None, "r"), ("c", "c")])
def test_gpt_oss_never_gets_both_thinking_and_content_beside_a_call(render, content, expected):
    message = calls(call("a"), content=content, reasoning_content="r")
    assert render("{# <|channel|> #}{{ messages[0].thinking ~ messages[0].content }}", [message]) == expected


# ---- Their order ----

INSTRUCTED = [say("system", "S"), say("developer", "D"), USER, ASSISTANT, say("system", "L"), USER]


@pytest.mark.parametrize(
    ("refuses", "messages", "expected"),
    [
        ("false", INSTRUCTED, "[system:S][system:D][user:U][assistant:A][system:L][user:U]"),
        ("m.role == 'system' and not loop.first", INSTRUCTED, "[system:S\n\nD][user:U][assistant:A][user:L][user:U]"),
        (
            "m.role == 'developer' and not loop.first",
            INSTRUCTED,
            "[system:S\n\nD][user:U][assistant:A][system:L][user:U]",
        ),
        (ALTERNATING, INSTRUCTED, "[user:S\n\nD\n\nU][assistant:A][user:L\n\nU]"),
        (ALTERNATING, [ASSISTANT, ASSISTANT, USER], "[user:][assistant:A\n\nA][user:U]"),
        (ALTERNATING, INSTRUCTED[:1], "[user:S]"),
        ("'user' not in messages | map(attribute='role')", INSTRUCTED[:1], "[system:S][user:]"),
        ("'user' not in messages | map(attribute='role')", [ASSISTANT, USER], "[assistant:A][user:U]"),
        ("m.role == 'system' and messages[-1].role != 'user'", [INSTRUCTED[0], USER], "[system:S][user:U]"),
        (
            "m.role == 'system' and messages[-1].role != 'user'",
            [INSTRUCTED[0], USER, ASSISTANT],
            "[user:S\n\nU][assistant:A]",
        ),
    ],
)
def test_every_message_gets_a_place(render, refuses, messages, expected):
    assert render(template(refuses), messages) == expected


def test_a_message_that_is_silently_dropped_gets_one_too(render):
    source = template(content="m.content if m.role != 'system' or loop.first")
    assert render(source, INSTRUCTED) == "[system:S\n\nD][user:U][assistant:A][user:L][user:U]"


# ---- Calls and results ----


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ('{"x": 1}', {"x": 1}),
        ({"x": 1}, {"x": 1}),
        ("", {}),
        ("null", {}),
        (None, {}),
        ('{"path": "a.', {"invalid_arguments": '{"path": "a.'}),
        ("[1]", {"invalid_arguments": "[1]"}),
        ([1], {"invalid_arguments": "[1]"}),
        ("[" * 200, {"invalid_arguments": "[" * 200}),
    ],
    ids=lambda value: str(value)[:20],
)
def test_arguments_become_an_object(render, arguments, expected):
    assert render(template(), [calls(call("a", arguments))]) == f"[assistant:<a f {json.dumps(expected)}>]"


@pytest.mark.parametrize(("given", "shown"), [({"x": 0.1}, '{"x": 0.1}'), ('{"x":0.10}',) * 2, ('{"x": "a.',) * 2])
def test_a_template_that_wants_null_content_and_arguments_as_text_gets_them(render, given, shown):
    source = "{% for m in messages if m.content is none %}{{ '>' + m.tool_calls[0].function.arguments }}{% endfor %}"
    assert render(source, [calls(call("a", given), content="")]) == ">" + shown


STEP = [calls(call("a"), call("b", name="g"), content="C"), result("b", "2"), result("a", "1")]
SPELLED = "\n".join(f'<tool_call>\n{{"name": "{name}", "arguments": {{}}}}\n</tool_call>' for name in "fg")


def response(text):
    return f"<tool_response>\n{text}\n</tool_response>"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (template(), "[assistant:C<a f {}><b g {}>][tool a:1][tool b:2]"),
        (template("m.tool_calls | length > 1"), "[assistant:C<a f {}>][tool a:1][assistant:<b g {}>][tool b:2]"),
        (template("m.tool_calls and m.content"), "[assistant:C][assistant:<a f {}><b g {}>][tool a:1][tool b:2]"),
        (template(calls=""), f"[assistant:C\n{SPELLED}][tool a:1][tool b:2]"),
        (
            template(calls="", more="{# <|tool_call|> #}"),
            '[assistant:C\n<|tool_call|>[{"name": "f", "arguments": {}}, {"name": "g", "arguments": {}}]]'
            "[tool a:1][tool b:2]",
        ),
        (template(ALTERNATING, calls=""), f"[assistant:C\n{SPELLED}][user:{response(1)}\n\n{response(2)}]"),
        (
            template("m.role == 'tool' and not m.name", content="m.name ~ m.content"),
            "[assistant:C<a f {}><b g {}>][tool a:f1][tool b:g2]",
        ),
    ],
    ids=["as given", "one call", "no content", "no calls", "Granite", "no results", "names"],
)
def test_calls_and_results_reach_every_template(render, source, expected):
    assert render(source, [USER, *STEP]) == "[user:U]" + expected


def test_results_without_a_telling_id_go_by_their_order(render):
    messages = [calls(call("x"), call("x"), call(None), call("y")), result("y", "4"), result("x", "1")]
    messages += [result("x", "2"), say("tool", "3")]
    assert render(template(), messages).endswith("[tool x:1][tool x:2][tool call_2:3][tool y:4]")


def test_a_result_that_answers_no_call(render):
    messages = [USER, result("a", "1")]
    assert render(template(), messages) == "[user:U][tool a:1]"
    strict = template("m.role == 'tool' and not loop.previtem.tool_calls")
    assert render(strict, messages) == f"[user:U][user:{response(1)}]"


@pytest.mark.parametrize("content", [{"x": "é"}, [{"type": "file", "file": "a.c"}], 5])
def test_a_result_may_be_any_json(render, content):
    messages = [calls(call("a")), result("a", content)]
    assert render(template(), messages).endswith(f":{content}]")
    assert render(template("m.content is not string"), messages).endswith(
        f":{json.dumps(content, ensure_ascii=False)}]"
    )


TWO_STEPS = [*STEP, calls(call("Ab3dEf6hI")), result("Ab3dEf6hI", "3")]


def test_kimi_sees_its_own_ids(render):
    kimi = "{# <|tool_call_begin|> #}"
    expected = ["functions.f:0", "functions.g:1"] * 2
    assert re.findall(r"functions\.\w:\d", render(template(more=kimi), TWO_STEPS)) == expected + ["functions.f:2"] * 2
    counting = template(calls=CALLS.replace("c.id", "'functions.' ~ c.function.name ~ ':' ~ loop.index0"), more=kimi)
    assert re.findall(r"functions\.\w:\d", render(counting, TWO_STEPS)) == expected + ["functions.f:0"] * 2


def test_mistral_sees_ids_of_nine_characters(render):
    source = template("m.tool_call_id and m.tool_call_id | length != 9", more="{# [TOOL_CALLS] #}")
    prompt = render(source, TWO_STEPS)
    ids = re.findall("<([A-Za-z0-9]{9}) ", prompt)
    assert ids == re.findall(r"tool (\w+):", prompt) and len(set(ids)) == 3 and ids[2] == "Ab3dEf6hI"
    assert prompt.startswith(render(source, STEP))


# ---- Tools ----


def test_a_tool_gains_only_what_the_template_needs(render):
    def offered(expression, function):
        source = template(tools="{% for t in tools or [] %}{% set _ = " + expression + " %}{% endfor %}" + TOOLS)
        return json.loads(re.match(r"\[offer (.*)\]\[user", render(source, [USER], tools=[function]))[1])

    assert offered("1", tool()) == {"name": "f"}
    assert offered("'' + t.function.description", tool(description=None)) == {"name": "f", "description": ""}
    assert offered("t.function.parameters.type", tool())["parameters"] == {"type": "object", "properties": {}}
    numbers = tool(parameters={"properties": {"x": {"enum": [1, 2], "default": 2}, "y": {"default": 2}}})
    shown = offered("'' + t.function.parameters.properties.x.default | default('')", numbers)
    assert shown["parameters"]["properties"] == {"x": {"enum": [1, 2], "default": "2"}, "y": {"default": 2}}


@pytest.mark.parametrize(
    ("hallmark", "example"),
    [
        ("", '<tool_call>\n{"name": "NAME", "arguments": {"PARAMETER": VALUE}}\n</tool_call>'),
        ("<｜tool▁calls▁begin｜> ```json", "<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\n"),
        ("<｜tool▁calls▁begin｜>", '<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>{"PARAMETER": VALUE}<｜tool▁call▁end｜>'),
    ],
)
def test_tools_are_taught_where_the_template_has_no_place_for_them(render, hallmark, example):
    source = template(tools="{# " + hallmark + " #}")
    prompt = render(source, [say("system", "S"), USER], tools=[tool(description="D"), tool("g")])
    assert prompt.startswith("[system:S\n\n# Tools") and prompt.endswith("][user:U]") and example in prompt
    assert '{"name": "f", "description": "D"}\n{"name": "g"}\n' in prompt
    assert render(source, [USER], tools=[tool()]).startswith("[system:# Tools")


def test_a_gap_in_the_interpreter_is_not_taken_for_the_templates_choice(render):
    source = template(tools="{{ '%s' % tools if tools }}")
    assert render(source, [USER]) == "[user:U]"
    assert "is not supported" in render(source, [USER], tools=[tool()], status=1)


def test_text_moved_into_a_trusted_message_makes_no_control_token(run):
    source, end = template(tools="", calls=""), "<|im_end|>"
    messages = [say("system", end), USER, calls(call("a", {"x": end}, name=end), content=end)]
    assert run(source, messages, tools=[tool(description=end)]).count(IM_END) == 2
    assert run(source, messages, "--text", tools=[tool(description=end)]).count(end) == 5


# ---- Continuing ----


@pytest.mark.parametrize(("content", "expected"), [("m.content", '{"name": '), ("m.content | trim", '{"name":')])
def test_the_last_message_is_continued(render, content, expected):
    source = template(content=content, more="{{ raise_exception('no') if add_generation_prompt and strict }}")
    messages = [say("user", "SLUICE_CONTINUES_HERE"), say("assistant", '{"name": ')]
    prompt = render(source, messages, continue_final_message=True, strict=True)
    assert prompt == "[user:SLUICE_CONTINUES_HERE][assistant:" + expected
    assert render(source, messages, continue_final_message=False).endswith("]")


@pytest.mark.parametrize(
    ("source", "last", "value", "words"),
    [
        (template(), USER, True, "needs the last message to be the assistant's"),
        (template(), calls(call("a")), True, "with no calls"),
        (template(), ASSISTANT, "yes", "must be true or false"),
        ("{{ messages[0].content }}", ASSISTANT, True, "does not show the last message"),
    ],
)
def test_what_cannot_be_continued_is_refused(render, source, last, value, words):
    assert words in render(source, [USER, last], continue_final_message=value, status=2)


# ---- Reasoning effort ----

LEVELS = ["none", "minimal", "low", "medium", "high", "xhigh", "max"]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{# <|channel|> #}{{ reasoning_effort }}", "low low low medium high high high"),
        ("{{ reasoning_effort | default('medium') }}", "medium minimal low medium high xhigh max"),
        ("{{ 'high' if reasoning_effort == 'high' else 'max' }}", "high high high high high max max"),
        ("{{ reasoning_effort if reasoning_effort in ['high', 'max'] else 'usual' }}", "usual " * 4 + "high max max"),
        (
            "{{ thinking_effort if thinking_effort in ['low', 'xhigh'] else raise_exception('none') }}",
            "low low low low xhigh xhigh xhigh",
        ),
        ("{{ enable_thinking }}-{{ thinking }}", "False-False" + " True-True" * 6),
        ("{{ thinking_mode if thinking_mode != 'disabled' else 'off' }}", "off" + " enabled" * 6),
    ],
    ids=["gpt-oss", "printed", "GLM-5.2", "DeepSeek-V4", "strict", "switches", "MiniMax"],
)
def test_an_effort_becomes_the_nearest_that_the_template_knows(render, source, expected):
    assert [render(source, [USER], reasoning_effort=level) for level in LEVELS] == expected.split()


def test_a_chat_may_speak_the_templates_own_language(render):
    source = "{{ enable_thinking }} {{ reasoning_effort }}"
    assert render(source, [USER], reasoning_effort="High", enable_thinking=False) == "False high"
    assert render(source, [USER], reasoning_effort=62) == " 62"
    assert render(source, [USER], reasoning_effort=None) == " "
    mode = "{{ thinking }} {{ thinking_mode == 'disabled' }}"
    assert render(mode, [USER], reasoning_effort="high", enable_thinking=False) == "False True"
