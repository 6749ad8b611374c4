"""Prediction layers that the released program only stored, today's brings into use."""

import json

import numpy as np
import pytest
from support import models, prediction
from support.checkpoints import read_tensors, store, write_checkpoint
from support.upgrading import check_upgrade


@pytest.mark.parametrize("types", [(), models.F32, ("--experts", "q6", "--trunk", "q4")], ids=str)
@pytest.mark.parametrize("family", prediction.FAMILIES)
def test_every_family(sluice, released, tmp_path, family, types):
    source = prediction.checkpoint(family, tmp_path / "source")
    released("convert", source, "-o", tmp_path / "old.slab", *types)
    check_upgrade(sluice, tmp_path / "old.slab", source, tmp_path, *types)


def fuse_experts(tensors):
    """As Qwen3.6 has them: one tensor for the gates and ups of a layer's experts, and one for their downs."""
    for folder in {name.split(".experts.")[0] + ".experts" for name in tensors if ".experts." in name}:
        count = sum(name.startswith(folder) for name in tensors) // 3
        gate, up, down = (
            np.stack([tensors.pop(f"{folder}.{expert}.{part}_proj.weight").values() for expert in range(count)])
            for part in ("gate", "up", "down")
        )
        tensors[f"{folder}.gate_up_proj"] = store(np.concatenate([gate, up], axis=1), "BF16")
        tensors[f"{folder}.down_proj"] = store(down, "BF16")


def add_copies(tensors):
    """As DeepSeek has them."""
    tensors["model.layers.2.embed_tokens.weight"] = tensors["model.embed_tokens.weight"]
    tensors["model.layers.2.shared_head.head.weight"] = tensors["lm_head.weight"]


@pytest.mark.parametrize("family, change", [("qwen3_5_moe_text", fuse_experts), ("deepseek_v3", add_copies)])
def test_published_forms(sluice, released, tmp_path, family, change):
    source = prediction.checkpoint(family, tmp_path / "source")
    tensors = read_tensors(source)
    change(tensors)
    write_checkpoint(source, json.loads((source / "config.json").read_text()), tensors)
    released("convert", source, "-o", tmp_path / "old.slab")
    check_upgrade(sluice, tmp_path / "old.slab", source, tmp_path)
