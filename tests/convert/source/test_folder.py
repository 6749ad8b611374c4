"""Checkpoints in a folder: the layouts that occur, and what is wrong with some."""

import json
import os
import struct

import numpy as np
import pytest
from support import models
from support.checkpoints import (
    random_moe,
    read_raw,
    round_trip,
    shard_name,
    store,
    write_checkpoint,
    write_raw,
    write_safetensors,
)

INDEX = "model.safetensors.index.json"
NORM = "model.norm.weight"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"


@pytest.fixture
def single(tmp_path):
    return write_checkpoint(tmp_path / "single", *random_moe())


@pytest.fixture
def sharded(tmp_path):
    return write_checkpoint(tmp_path / "sharded", *random_moe(), shards=3)


def converted(sluice, folder):
    sluice("convert", folder, "-o", folder.with_suffix(".slab"), "--force")
    return folder.with_suffix(".slab").read_bytes()


def refusal(sluice, source):
    """The message, having checked that no work was started."""
    message = sluice.error("convert", source, "-o", source.parent / "out.slab")
    assert not list(source.parent.glob("out.slab*"))
    return message


def edit_index(folder, changes):
    index = json.loads((folder / INDEX).read_text())
    index["weight_map"] |= changes
    (folder / INDEX).write_text(json.dumps(index))


@pytest.mark.parametrize("dtype", ["BF16", "F16", "F32"])
def test_floats_arrive_exactly(sluice, tmp_path, dtype):
    config, tensors = random_moe(dtype, hidden=72, width=50, vocab=15000)  # the embedding takes several runs
    weights, _ = round_trip(sluice, write_checkpoint(tmp_path / "m", config, tensors), *models.F32)
    assert weights.keys() == tensors.keys()
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(weights[name], tensor.values(), err_msg=name)


def test_every_layout_gives_the_same_bytes(sluice, tmp_path, single, sharded):
    expected = converted(sluice, single)
    assert converted(sluice, sharded) == expected

    snapshot = tmp_path / "снимок 模型"
    snapshot.mkdir()
    for path in sharded.iterdir():
        (snapshot / path.name).symlink_to(os.path.relpath(path, snapshot))
    assert converted(sluice, snapshot) == expected

    (sharded / INDEX).unlink()
    assert converted(sluice, sharded) == expected


def test_index_in_another_spelling(sluice, sharded):
    expected = converted(sluice, sharded)
    index = json.loads((sharded / INDEX).read_text()) | {"metadata": {"total_size": float("inf")}}
    (sharded / INDEX).write_text(json.dumps(index, indent=1, sort_keys=True), "utf-8-sig", newline="\r\n")
    assert converted(sluice, sharded) == expected


def test_the_index_decides_between_two_copies(sluice, sharded):
    expected = converted(sluice, sharded)
    config, tensors = random_moe()
    write_safetensors(sharded / "patch.safetensors", {NORM: tensors[NORM]})
    write_checkpoint(sharded, config, tensors | {NORM: store(np.zeros(128), "BF16")}, shards=3)
    edit_index(sharded, {NORM: "patch.safetensors"})
    assert converted(sluice, sharded) == expected

    (sharded / INDEX).unlink()
    assert f"tensor {NORM} is in both" in refusal(sluice, sharded)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (None, "is missing"),
        (LFS_POINTER, "LFS"),
        (b"<!DOCTYPE html><html><body>502</body></html>", "HTML"),
        (b"GGUF\3\0\0\0" + bytes(100), "GGUF"),
        (b"", "empty"),
        (b"\1\2\3", "not a safetensors file"),
        (struct.pack("<Q", 1000) + b"{}", "cut short"),
        (struct.pack("<Q", 1 << 30) + b"{}", "past the limit"),
    ],
    ids=["absent", "lfs", "html", "gguf", "empty", "junk", "short header", "long header"],
)
def test_bad_last_shard(sluice, sharded, content, reason):
    last = sharded / shard_name(3, 3)
    last.unlink()
    if content is not None:
        last.write_bytes(content)
    message = refusal(sluice, sharded)
    assert last.name in message and reason in message


def test_shard_cut_short(sluice, single):
    path = single / "model.safetensors"
    size = path.stat().st_size
    os.truncate(path, size - 1)
    assert f"has {size - 1} bytes and needs {size}" in refusal(sluice, single)


@pytest.mark.parametrize("name", ["../single/model.safetensors", "a/../../x", "..\\x", "C:x", ".. /x", "", None])
def test_shard_names_stay_in_the_folder(sluice, single, sharded, name):
    edit_index(sharded, {NORM: str(single / "model.safetensors") if name is None else name})
    assert "not a name inside the checkpoint's folder" in refusal(sluice, sharded)


def test_index_that_names_an_absent_tensor(sluice, sharded):
    edit_index(sharded, {"model.ghost": shard_name(2, 3)})
    assert f"puts tensor model.ghost in {shard_name(2, 3)}, which lacks it" in refusal(sluice, sharded)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"shape": [129]}, "do not make its 256 bytes"),
        ({"shape": [-128]}, "impossible"),
        ({"shape": [2**31 - 1] * 4}, "impossible"),
        ({"shape": [1] * 9}, "more than 8 dimensions"),
        ({"shape": None}, "no shape"),
        ({"dtype": 7}, "no dtype"),
        ({"dtype": "I16"}, "type that cannot be read"),
        ({"data_offsets": [0, 256]}, "overlap"),
        ({"data_offsets": [256, 0]}, "not a start and an end"),
    ],
)
def test_bad_header_entry(sluice, single, changes, reason):
    header, data = read_raw(single / "model.safetensors")
    header[NORM] |= changes
    write_raw(single / "model.safetensors", header, data)
    message = refusal(sluice, single)
    assert NORM in message and reason in message


def test_repeated_tensor_name(sluice, single):
    entry = b'"a":{"dtype":"U8","shape":[0],"data_offsets":[0,0]}'
    write_raw(single / "model.safetensors", b"{" + entry + b"," + entry + b"}")
    assert "duplicate" in refusal(sluice, single)


def test_unclaimed_tensor_is_named_harmlessly(sluice, tmp_path):
    config, tensors = random_moe()
    folder = write_checkpoint(tmp_path / "m", config, tensors | {"model.extra\x1b[2J.weight": store([1.0])})
    message = refusal(sluice, folder)
    assert "model.extra" in message and "what is supported" in message and "\x1b" not in message


def test_unknown_model_type(sluice, tmp_path):
    config, tensors = random_moe()
    message = refusal(sluice, write_checkpoint(tmp_path / "m", config | {"model_type": "mamba"}, tensors))
    assert "mamba" in message and "qwen3_moe" in message


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "tiktoken.model", "generation_config.json", INDEX])
def test_side_file_that_is_an_lfs_pointer(sluice, sharded, name):
    (sharded / name).write_bytes(LFS_POINTER)
    message = refusal(sluice, sharded)
    assert name in message and "LFS" in message


def test_side_file_past_the_limit(sluice, single):
    (single / "tokenizer.json").touch()
    os.truncate(single / "tokenizer.json", 65 << 20)
    assert "past the limit of 64" in refusal(sluice, single)


def test_sources_that_are_no_checkpoint(sluice, tmp_path, single):
    assert "no such folder or file" in refusal(sluice, tmp_path / "nothing")
    assert "give the folder" in refusal(sluice, single / "model.safetensors")
    (single / "model.safetensors").unlink()
    assert "has neither model.safetensors nor" in refusal(sluice, single)
    (single / "pytorch_model.bin").write_bytes(b"PK\3\4")
    assert "PyTorch pickles" in refusal(sluice, single)
    (single / "config.json").unlink()
    assert "has no config.json" in refusal(sluice, single)
