"""A chat with tools gets the template named tool_use, and any other the one named default."""

import json

import pytest
from support import reciter
from support.named_templates import BOTH, DEFAULT_FILE, FORMS, MESSAGES, TOOL_FILE, TOOLS, checkpoint
from support.serving import serving
from support.text import chat


def convert(sluice, folder):
    """Gives the container and the conversion's notes."""
    model = folder.with_suffix(".slab")
    return model, sluice("convert", folder, "-o", model).stderr


def prompt(sluice, model, tools, *flags):
    return json.loads(chat(sluice, model, {"messages": MESSAGES, "tools": tools}, "--text", *flags).stdout)


def prompts(sluice, model, *flags):
    return [prompt(sluice, model, tools, *flags) for tools in (None, TOOLS)]


@pytest.mark.parametrize("form", FORMS)
def test_the_choice(sluice, tmp_path, form):
    templates, files, (plain, with_tools) = FORMS[form]
    model, notes = convert(sluice, checkpoint(tmp_path / "m", templates, files))
    assert prompts(sluice, model) == [plain or with_tools, with_tools]
    assert ("no template named default" in notes) == (plain is None)


@pytest.mark.reference
@pytest.mark.parametrize("form", FORMS)
def test_the_choice_is_that_of_transformers(tmp_path, form):
    from transformers import AutoTokenizer

    templates, files, expected = FORMS[form]
    tokenizer = AutoTokenizer.from_pretrained(checkpoint(tmp_path / "m", templates, files))
    for tools, text in zip((None, TOOLS), expected, strict=True):
        if text:
            assert tokenizer.apply_chat_template(MESSAGES, tools=tools, tokenize=False) == text
        else:
            with pytest.raises(ValueError, match="no default"):
                tokenizer.apply_chat_template(MESSAGES, tools=tools, tokenize=False)


def test_a_processors_templates(sluice, tmp_path):
    folder = checkpoint(tmp_path / "m", "stale", {"chat_template.json": json.dumps({"chat_template": BOTH})})
    assert prompts(sluice, convert(sluice, folder)[0]) == ["plain", "tools"]


def test_both_are_exported_and_both_are_replaced(sluice, tmp_path):
    model, exported = convert(sluice, checkpoint(tmp_path / "m", BOTH, {}))[0], tmp_path / "exported"
    sluice("export", model, "-o", exported)
    assert prompts(sluice, convert(sluice, exported)[0]) == ["plain", "tools"]
    assert prompts(sluice, model, "--template", exported / DEFAULT_FILE) == ["plain", "plain"]
    assert prompt(sluice, model, []) == "plain"


def test_a_failed_export_leaves_no_folder_of_templates(sluice, tmp_path):
    """The damaged section is exported after the templates."""
    folder = checkpoint(tmp_path / "m", BOTH, {"generation_config.json": '{"comment": "sound"}'})
    model, exported = convert(sluice, folder)[0], tmp_path / "exported"
    model.write_bytes(model.read_bytes().replace(b"sound", b"wrong"))
    assert "generation" in sluice.error("export", model, "-o", exported)
    assert list(exported.iterdir()) == []


def test_a_broken_template_for_tools_fails_only_chats_with_tools(sluice, tmp_path):
    model, notes = convert(sluice, checkpoint(tmp_path / "m", None, {DEFAULT_FILE: "plain", TOOL_FILE: "{% if %}"}))
    assert "the tool_use template" in notes
    assert prompt(sluice, model, None) == "plain"
    assert "tool_use" in chat(sluice, model, {"messages": MESSAGES, "tools": TOOLS}, status=1).stderr


def test_calls_are_read_in_the_syntax_of_the_template_for_tools(sluice, tmp_path):
    reciter.reciter(sluice, tmp_path, ["<tool_call>", '\n{"name": "add", "arguments": {}}\n', "</tool_call>"])
    folder = tmp_path / "checkpoint"
    templates = {"default": "{{ messages[0].content }}", "tool_use": reciter.TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": templates}))
    with serving(sluice, convert(sluice, folder)[0]) as server:
        (choice,) = server.json("/v1/chat/completions", {"messages": MESSAGES, "tools": TOOLS})["choices"]
    assert [call["function"]["name"] for call in choice["message"]["tool_calls"]] == ["add"]
