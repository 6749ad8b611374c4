"""Writing and reading safetensors checkpoints with numpy alone."""

import json
import math
import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np

DTYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2", "F8_E4M3": "u1", "U8": "u1", "I32": "<i4", "I64": "<i8"}
DTYPES |= {"I8": "i1", "F8_E8M0": "u1"}


class Stored(NamedTuple):
    """A tensor as a file holds it. Without `data` it is a hole in a sparse file."""

    dtype: str
    shape: tuple
    data: bytes | None = None

    @property
    def size(self):
        return math.prod(self.shape) * np.dtype(DTYPES[self.dtype]).itemsize

    def values(self):
        array = np.frombuffer(self.data, DTYPES[self.dtype]).reshape(self.shape)
        return (array.astype("<u4") << 16).view("<f4") if self.dtype == "BF16" else array.astype("<f4")


def store(array, dtype="F32"):
    """BF16 is cut off, not rounded; for the other types without a numpy twin, `array` holds the bits."""
    array = np.asarray(array)
    if dtype == "BF16":
        array = array.astype("<f4").view("<u4") >> 16
    return Stored(dtype, array.shape, array.astype(DTYPES[dtype]).tobytes())


def write_raw(path, header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header, separators=(",", ":")).encode()
    Path(path).write_bytes(struct.pack("<Q", len(text)) + text + data)


def read_raw(path):
    """The header, and the data after it."""
    content = Path(path).read_bytes()
    end = 8 + struct.unpack_from("<Q", content)[0]
    return json.loads(content[8:end]), content[end:]


def write_safetensors(path, tensors):
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, tensor in tensors.items():
        start, end = end, end + tensor.size
        header[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [start, end]}
    data = b"".join(tensor.data or b"" for tensor in tensors.values())
    write_raw(path, header, data)
    with open(path, "r+b") as file:
        file.truncate(file.seek(0, 2) + end - len(data))


def read_tensors(folder):
    """Those of every safetensors file in the folder."""
    tensors = {}
    for path in sorted(Path(folder).glob("*.safetensors")):
        header, data = read_raw(path)
        header.pop("__metadata__", None)
        for name, entry in header.items():
            tensors[name] = Stored(entry["dtype"], tuple(entry["shape"]), data[slice(*entry["data_offsets"])])
    return tensors


def shard_name(number, count):
    return f"model-{number:05}-of-{count:05}.safetensors"


def write_checkpoint(folder, config, tensors, shards=1):
    """Deals the tensors out in turn, so that weights and their scales end up in different shards."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    if shards == 1:
        write_safetensors(folder / "model.safetensors", tensors)
        return folder
    names, weight_map = list(tensors), {}
    for index in range(shards):
        part = {name: tensors[name] for name in names[index::shards]}
        write_safetensors(folder / shard_name(index + 1, shards), part)
        weight_map |= dict.fromkeys(part, shard_name(index + 1, shards))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return folder


def moe_shapes(hidden=128, width=64, experts=4, vocab=300, layers=1, heads=4):
    """The config of a Qwen3 mixture of experts, and the shape of each tensor."""
    config = {
        "model_type": "qwen3_moe",
        "hidden_size": hidden,
        "head_dim": 32,
        "intermediate_size": width,
        "max_position_embeddings": 256,
        "moe_intermediate_size": width,
        "num_attention_heads": heads,
        "num_experts": experts,
        "num_experts_per_tok": 2,
        "num_hidden_layers": layers,
        "num_key_value_heads": 2,
        "tie_word_embeddings": False,
        "vocab_size": vocab,
    }
    layer = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        "self_attn.q_norm": (32,),
        "self_attn.k_norm": (32,),
        "self_attn.q_proj": (32 * heads, hidden),
        "self_attn.k_proj": (64, hidden),
        "self_attn.v_proj": (64, hidden),
        "self_attn.o_proj": (hidden, 32 * heads),
        "mlp.gate": (experts, hidden),
    }
    parts = {"gate_proj": (width, hidden), "up_proj": (width, hidden), "down_proj": (hidden, width)}
    layer |= {f"mlp.experts.{expert}.{part}": shape for expert in range(experts) for part, shape in parts.items()}
    shapes = {"model.embed_tokens": (vocab, hidden), "model.norm": (hidden,), "lm_head": (vocab, hidden)}
    shapes |= {f"model.layers.{index}.{name}": shape for index in range(layers) for name, shape in layer.items()}
    return config, {f"{name}.weight": shape for name, shape in shapes.items()}


def random_moe(dtype="BF16", seed=0, **sizes):
    """A config, and Gaussian tensors for it."""
    config, shapes = moe_shapes(**sizes)
    random = np.random.default_rng(seed)
    return config, {name: store(random.standard_normal(shape, "f4") / 16, dtype) for name, shape in shapes.items()}


def round_trip(sluice, folder, *flags):
    """Converts and exports. Gives the weights that the container holds, and the conversion's stderr."""
    model, exported = folder.with_suffix(".slab"), folder.with_suffix(".exported")
    notes = sluice("convert", folder, "-o", model, *flags).stderr
    sluice("export", model, "-o", exported)
    return {name: tensor.values() for name, tensor in read_tensors(exported).items()}, notes
