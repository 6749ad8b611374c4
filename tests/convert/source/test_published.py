"""Checkpoints with exactly the names, types and shapes of the published ones, as sparse files."""

import json
import re

import pytest
from support.checkpoints import Stored, write_checkpoint
from support.hub import MODEL, Hub

# Each list of tensors, and the config that goes with it.
QUICK = {name: name for name in ["granite-3.1-1b-a400m-instruct", "gpt-oss-20b", "Qwen3.5-35B-A3B", "Qwen3.6-35B-A3B"]}
LONG = {name: name for name in ["DeepSeek-V3", "GLM-4.7-Flash", "GLM-5.2", "GLM-5.2-FP8", "Kimi-K2-Instruct"]}
LONG |= {"Qwen3-30B-A3B": "Qwen3-30B-A3B", "Qwen3-30B-A3B-Thinking-2507-FP8": "Qwen3-30B-A3B-FP8"}
# Lists of families that Sluice does not run.
REFUSED = {name: name for name in ["DeepSeek-V4-Flash", "DeepSeek-V4.1-Flash", "GLM-5.3-Flash", "Kimi-K3"]}
REFUSED |= {name: name for name in ["Qwen3.8-Flash-Next", "gemma-4-26B-A4B"]} | {"flint": "flint.unverified"}


def expand_layers(ranges):
    bounds = [[int(number) for number in part.split("-")] for part in ranges.split(",")]
    return [layer for bound in bounds for layer in range(bound[0], bound[-1] + 1)]


def read_list(path):
    text, tensors = path.read_text(), {}
    for line in (line for line in text.splitlines() if line and not line.startswith("#")):
        pattern, dtype, shape, count, ranges = line.split()
        layers = [None] if ranges == "-" else expand_layers(ranges)
        template, tensor = pattern.replace(".N.", ".{}."), Stored(dtype, json.loads(shape))
        for layer in layers:
            tensors |= {template.format(layer, expert): tensor for expert in range(int(count) // len(layers))}
    count, size = map(int, re.search(r"(\d+) tensors, \d+ stored elements, (\d+) bytes", text).groups())
    assert len(tensors) == count
    return tensors, size


def test_no_list_is_left_out(shared):
    assert {path.stem for path in (shared / "checkpoints" / "tensors").glob("*.txt")} == set(QUICK | LONG | REFUSED)


@pytest.mark.parametrize("name", REFUSED)
def test_an_unsupported_family_is_refused_by_name(sluice, shared, tmp_path, name):
    config = json.loads((shared / "checkpoints" / "configs" / f"{REFUSED[name]}.json").read_text())
    folder = write_checkpoint(tmp_path / "m", config, {"lm_head.weight": Stored("BF16", [8, 8])})
    assert f'model_type "{config["model_type"]}" is not supported' in sluice.error("convert", folder, "--dry-run")


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in LONG)])
def test_dry_run(sluice, shared, tmp_path, name):
    tensors, size = read_list(shared / "checkpoints" / "tensors" / f"{name}.txt")
    config = json.loads((shared / "checkpoints" / "configs" / f"{(QUICK | LONG)[name]}.json").read_text())
    folder = write_checkpoint(tmp_path / "m", config, tensors, shards=1 + len(tensors) // 800)
    done = sluice("convert", folder, "--dry-run", "--json")
    report = json.loads(done.stdout)
    assert "kept as spares" not in done.stderr
    for path in folder.glob("*.safetensors"):
        path.unlink()  # a terabyte of holes alarms backup programs
    assert report["source_bytes"] == size
    assert report["trunk_bytes"] + report["expert_bytes"] < report["output_bytes"] < 1.2 * size


@pytest.mark.slow
def test_glm_needs_one_resolve_for_each_shard(sluice, shared, tmp_path):
    tensors, size = read_list(shared / "checkpoints" / "tensors" / "GLM-5.2-FP8.txt")
    config = json.loads((shared / "checkpoints" / "configs" / "GLM-5.2-FP8.json").read_text())
    folder = write_checkpoint(tmp_path / "m", config, tensors, shards=141)
    with Hub() as hub:
        hub.publish(folder)
        for path in folder.glob("*.safetensors"):
            path.unlink()
        assert sluice.json("convert", MODEL, "--dry-run", env=hub.env)["source_bytes"] == size
    assert len(hub.resolves("-of-")) == 141 and len(hub.resolves()) < 141 + 30
