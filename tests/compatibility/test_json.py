"""Every spelling of JSON that the released program's own parser took, today's takes, with the same result."""

import json

import pytest
from support import models

CONFIG = json.dumps(models.config("qwen3_moe"), indent=2)


def starting_with(members):
    return ("{" + members + "," + CONFIG[1:]).encode()


SPELLINGS = {
    "byte-order mark": CONFIG.encode("utf-8-sig"),
    "UTF-16": CONFIG.encode("utf-16"),
    "UTF-16 without a mark": CONFIG.encode("utf-16-be"),
    "CRLF": CONFIG.replace("\n", "\r\n").encode(),
    "not finite": starting_with('"extra": [NaN, Infinity, -Infinity, 1e999, -1E+999]'),
    "underflow": starting_with('"extra": [1e-999, -0, 0e99999999999999999999]'),
    "huge integers": starting_with(f'"extra": [{2**63}, {-(2**63) - 1}, {10**30}, {10**400}]'),
    "repeated key": starting_with('"num_hidden_layers": 1'),
    "escapes": starting_with(r'"extra": "\u0000 \ud83d\ude00 \uffff \/ \\", "NaN \"": "Infinity"'),
    "deepest nesting": starting_with('"extra": ' + "[" * 127 + "]" * 127),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_config(sluice, released, tmp_path, spelling):
    folder = models.copy_checkpoint("qwen3_moe", tmp_path / "checkpoint")
    (folder / "config.json").write_bytes(SPELLINGS[spelling])
    descriptions = []
    for program, flags in (released, ()), (sluice, ("--rotation", "off")):
        program("convert", folder, "-o", tmp_path / "model.slab", "--force", *flags)
        descriptions.append(program("inspect", tmp_path / "model.slab", "--section", "description").stdout)
    assert descriptions[0] == descriptions[1] != ""


def test_values_reach_a_template_unchanged(sluice, released, tmp_path):
    values = rf'[NaN, Infinity, -1e999, 1e-999, {2**63 - 1}, {2**63}, {10**30}, "\u0000\ud83d\ude00", {{"a":1,"a":2}}]'
    (tmp_path / "chat.json").write_text(f'[{{"role": "user", "content": "", "values": {values}}}]')
    (tmp_path / "chat.jinja").write_text("{{ messages[0]['values'] | tojson }}")
    command = ("tokenize", models.container(released), "--chat", "chat.json", "--template", "chat.jinja", "--text")
    old, new = (program(*command, cwd=tmp_path).stdout for program in (released, sluice))
    assert new == old and str(2**63 - 1) in old
