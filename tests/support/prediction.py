"""The tiny models with random prediction layers, named as their families publish it."""

import json
import zlib
from pathlib import Path

import numpy as np
from support import models
from support.checkpoints import read_tensors, store, write_safetensors

RESULTS = Path(__file__).resolve().parent.parent / "fixtures" / "prediction"
# The layer whose names and shapes the prediction layer repeats.
FAMILIES = {"deepseek_v3": 1, "glm4_moe": 1, "glm4_moe_lite": 1, "glm_moe_dsa": 2}
FAMILIES |= {"qwen3_5_text": 1, "qwen3_5_moe_text": 1}


def layer_count(family):
    """Every published model has one."""
    return 2 if family == "deepseek_v3" else 1


def random_tensor(family, name, shape):
    # RandomState, unlike Generator, gives the same numbers in every release of numpy.
    noise = np.random.RandomState(zlib.crc32(f"{family} {name}".encode())).standard_normal(shape)
    if len(shape) > 1:
        return store(noise / np.sqrt(shape[-1]), "BF16")
    multiplies = not name.endswith("bias") and not name.startswith("mtp.")  # Qwen's norms add 1 themselves
    return store(0.3 * noise + multiplies, "BF16")


def layer_tensors(family, index):
    config, tensors = models.config(family), read_tensors(models.checkpoint(family))
    hidden, pattern = config["hidden_size"], f"model.layers.{FAMILIES[family]}."
    if family.startswith("qwen"):
        prefix, projection = "mtp.layers.0.", "mtp.fc"
        norms = ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"]
    else:
        prefix = f"model.layers.{config['num_hidden_layers'] + index}."
        projection, norms = f"{prefix}eh_proj", [prefix + name for name in ("enorm", "hnorm", "shared_head.norm")]
    shapes = {name.replace(pattern, prefix): tensors[name].shape for name in tensors if name.startswith(pattern)}
    shapes |= {f"{name}.weight": (hidden,) for name in norms} | {f"{projection}.weight": (hidden, 2 * hidden)}
    return {name: random_tensor(family, name, shape) for name, shape in shapes.items()}


def prediction_tensors(family):
    return {name: t for index in range(layer_count(family)) for name, t in layer_tensors(family, index).items()}


def checkpoint(family, folder):
    count = "mtp_num_hidden_layers" if family.startswith("qwen") else "num_nextn_predict_layers"
    folder = models.copy_checkpoint(family, folder, **{count: layer_count(family)})
    write_safetensors(folder / "model.safetensors", read_tensors(folder) | prediction_tensors(family))
    return folder


def able_checkpoint(family, folder):
    """One whose prediction layer is right about half the time.

    Every block is turned down, so the last token mostly decides the next. The layer passes that token's embedding on to
    the same final norm and head, and its hidden state and its own blocks still sway the close calls."""
    folder = checkpoint(family, folder)
    tensors = {name: tensor.values() for name, tensor in read_tensors(folder).items()}
    embedding, norm = tensors["model.embed_tokens.weight"], tensors["model.norm.weight"]
    for name, values in tensors.items():
        if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight")):
            values *= 0.05
        elif name.endswith(("mtp.fc.weight", "eh_proj.weight")):
            values *= 0.1
            values[:, : len(values)] = np.eye(len(values))
        elif name.endswith(("mtp.norm.weight", "shared_head.norm.weight")):
            values[:] = norm
        elif name.endswith(("pre_fc_norm_embedding.weight", "enorm.weight")):
            values[:] = name.endswith("enorm.weight")
    embedding /= embedding.std()
    tensors["lm_head.weight"] = 3 * random_tensor(family, "lm_head.weight", embedding.shape).values()
    write_safetensors(folder / "model.safetensors", {name: store(values) for name, values in tensors.items()})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": False}))
    return folder


def expected(family):
    """From transformers: 600 `ids`, and each layer's `logits` at some `positions`."""
    with np.load(RESULTS / f"{family}.npz") as arrays:
        return dict(arrays)
