"""docs/format.md is true: a reader written from it finds what Sluice does."""

import json
import re
import struct
from pathlib import Path

import numpy as np
import pytest
from support import models, slab_reader
from support.slab_reader import NO_LAYER, Container

SPEC = (Path(__file__).resolve().parents[2] / "docs" / "format.md").read_text(encoding="utf-8")
ROLES = {name: int(number) for number, name in re.findall(r"^\| (\d+) \| `(\w+)` ", SPEC.split("## Tensors")[1], re.M)}


def read_checkpoint(folder):
    tensors = {}
    for path in folder.glob("*.safetensors"):
        data = path.read_bytes()
        start = 8 + struct.unpack_from("<Q", data)[0]
        for name, entry in json.loads(data[8:start]).items():
            if name != "__metadata__":
                stored = data[start + entry["data_offsets"][0] : start + entry["data_offsets"][1]]
                flat = slab_reader.decode(entry["dtype"].lower(), stored, 1, int(np.prod(entry["shape"])))
                tensors[name] = flat.reshape(entry["shape"])
    return tensors


def weights_by_source_name(container):
    """Of the qwen3_moe fixture."""
    names = {"embedding": "model.embed_tokens", "head": "lm_head", "final_norm": "model.norm"}
    layer_names = {"mixer_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm", "router": "mlp.gate"}
    layer_names |= {role: f"self_attn.{role[0]}_proj" for role in ("query", "key", "value", "output")}
    layer_names |= {role: f"self_attn.{role[0]}_norm" for role in ("query_norm", "key_norm")}
    found = {name: container.matrices(container.tensors[NO_LAYER, ROLES[role]]) for role, name in names.items()}
    for layer in range(len(container.description["layers"])):
        for role, name in layer_names.items():
            found[f"model.layers.{layer}.{name}"] = container.matrices(container.tensors[layer, ROLES[role]])
    for layer, expert in container.slabs:
        for part, matrix in zip(("gate", "up", "down"), container.expert(layer, expert), strict=True):
            found[f"model.layers.{layer}.mlp.experts.{expert}.{part}_proj"] = matrix
    return {f"{name}.weight": matrix.squeeze() for name, matrix in found.items()}


def test_an_f32_container_holds_the_checkpoint(sluice):
    source = read_checkpoint(models.checkpoint("qwen3_moe"))
    found = weights_by_source_name(Container(models.container(sluice, "qwen3_moe", *models.F32)))
    assert found.keys() == source.keys()
    assert all(np.array_equal(found[name], source[name]) for name in source)


def read_both_ways(sluice, tmp_path, type_name, rotation):
    """Pairs of each weight from `export` and from the second reader."""
    path = models.container(
        sluice, "qwen3_moe", "--experts", type_name, "--trunk", type_name, "--rotation", rotation, "--no-calibrate"
    )
    sluice("export", path, "-o", tmp_path / "exported")
    exported, container = read_checkpoint(tmp_path / "exported"), Container(path)
    found = weights_by_source_name(container)
    assert container.slab_types == [type_name] * 3
    assert container.rotated == (rotation == "on")
    assert found.keys() == exported.keys()
    return [(found[name], exported[name]) for name in exported]


@pytest.mark.parametrize("type_name", [name for name in slab_reader.TYPES if name not in ("q3", "q2t")])
def test_both_readers_decode_the_same_weights(sluice, tmp_path, type_name):
    assert all(np.array_equal(*pair) for pair in read_both_ways(sluice, tmp_path, type_name, "off"))


@pytest.mark.parametrize("type_name", ["q8", "q4", "q3", "q2t", "fp4"])
def test_both_readers_undo_the_rotation(sluice, tmp_path, type_name):
    """The second reader rotates in double precision."""
    for found, exported in read_both_ways(sluice, tmp_path, type_name, "on"):
        assert np.abs(found - exported).max() <= 1e-6 * np.abs(exported).max()


@pytest.mark.parametrize("family", models.FAMILIES)
def test_the_spec_names_every_role_and_key(sluice, family):
    path = models.container(sluice, family)
    container, shown = Container(path), sluice.json("inspect", path, "--tensors", "--slabs")
    assert shown["identity"] == f"{container.identity:016x}"
    assert shown["description"] == container.description
    assert [key for key in re.findall(r'"(\w+)":', json.dumps(container.description)) if f"`{key}`" not in SPEC] == []

    assert len(shown["tensors"]) == len(container.tensors)
    for tensor in shown["tensors"]:
        record = container.tensors[NO_LAYER if tensor["layer"] is None else tensor["layer"], ROLES[tensor["name"]]]
        assert list(container.matrices(record).shape) == tensor["shape"]
    assert [spare["name"] for spare in shown["spares"]] == list(container.spares)
    for slab in shown["slabs"]:
        assert container.slabs[slab["layer"], slab["expert"]][:2] == [slab["offset"], slab["size"]]
        assert all(np.isfinite(part).all() and part.any() for part in container.expert(slab["layer"], slab["expert"]))


def test_a_new_manifest_is_cold(sluice):
    generation, heat = Container(models.container(sluice)).manifest()
    assert (generation, heat.shape, heat.any()) == (0, (2, 8), False)
