"""Quantized checkpoints: each packer writes known codes by its format's own description."""

import numpy as np
from support.checkpoints import random_moe, store, write_checkpoint

E4M3 = np.array(
    [
        (-1) ** (byte >> 7) * ((byte & 7) / 8 + (byte & 0x78 > 0)) * 2.0 ** (max(byte >> 3 & 15, 1) - 7)
        for byte in range(256)
    ],
    "f4",
)
FINITE_E4M3 = [byte for byte in range(256) if byte & 0x7F != 0x7F]


def quantized_checkpoint(folder, pack, settings, **sizes):
    """`pack(random, rows, columns)` gives each projection's parts by suffix, and the weights that they mean."""
    config, tensors = random_moe(**sizes)
    random, expected = np.random.default_rng(1), {}
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        parts, expected[name] = pack(random, *tensors.pop(name).shape)
        tensors |= {name.removesuffix("weight") + suffix: part for suffix, part in parts.items()}
    write_checkpoint(folder, config | {"quantization_config": settings}, tensors, shards=3)
    return expected


def fp8(block, scale_type="F32", suffix="weight_scale_inv"):
    def pack(random, rows, columns):
        down, across = block[0] or rows, block[1] or columns
        codes = random.choice(FINITE_E4M3, (rows, columns))
        scales = store(random.uniform(1e-4, 1e-3, (-(-rows // down), -(-columns // across))), scale_type)
        spread = scales.values().repeat(down, 0).repeat(across, 1)[:rows, :columns]
        return {"weight": store(codes, "F8_E4M3"), suffix: scales}, E4M3[codes] * spread

    return pack


def words(nibbles, axis, order=range(8)):
    """Nibble i of each word holds entry order[i] of its eight."""
    nibbles = np.moveaxis(nibbles, axis, -1).astype("u4")
    nibbles = np.pad(nibbles, [(0, 0), (0, -nibbles.shape[1] % 8)])
    packed = sum(nibbles[:, entry::8] << 4 * place for place, entry in enumerate(order))
    return store(np.moveaxis(packed, -1, axis).view("i4"), "I32")


def int4(scheme, group, shuffled=False, scale_type="F16", smallest_scale=0.002):
    def pack(random, rows, columns):
        group_of = np.arange(columns) // (group if group > 0 else columns)
        groups = group_of[-1] + 1
        if shuffled:
            random.shuffle(group_of)
        codes, zeros = random.integers(0, 16, (rows, columns)), random.integers(0, 16, (rows, groups))
        scales = random.uniform(0.002, 0.02, (rows, groups))
        scales[-1, -1] = smallest_scale
        scales = store(scales, scale_type).values()
        if scheme == "awq":
            order = [0, 2, 4, 6, 1, 3, 5, 7]
            parts = {"qweight": words(codes.T, 1, order), "qzeros": words(zeros.T, 1, order)}
            parts["scales"] = store(scales.T, scale_type)
        elif scheme.startswith("gptq"):
            parts = {"qweight": words(codes.T, 0), "qzeros": words((zeros.T - (scheme == "gptq")) % 16, 1)}
            parts |= {"scales": store(scales.T, scale_type), "g_idx": store(group_of, "I32")}
        else:
            parts = {"weight_packed": words(codes, 1), "weight_scale": store(scales, scale_type)}
            parts["weight_shape"] = store([rows, columns], "I64")
            if scheme == "asymmetric":
                parts["weight_zero_point"] = words(zeros, 0)
            else:
                zeros[:] = 8
        return parts, scales[:, group_of] * (codes - zeros[:, group_of]).astype("f4")

    return pack


E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], "f4")


def fp4(spelling):
    """MXFP4 and NVFP4 with a tensor for each matrix."""

    def pack(random, rows, columns):
        codes = random.integers(0, 16, (rows, columns))
        pairs = codes[:, 0::2] | codes[:, 1::2] << 4
        name = "weight_packed" if spelling.endswith("packed") else "weight"
        if spelling.startswith("mxfp4"):
            exponents = random.integers(115, 130, (rows, columns // 32))
            scales = 2.0 ** (exponents - 127)
            if spelling == "mxfp4 deepseek":
                parts = {name: store(pairs, "I8"), "scale": store(exponents, "F8_E8M0")}
            else:
                parts = {name: store(pairs, "U8"), "weight_scale": store(exponents, "U8")}
        else:
            blocks, factor = random.integers(0x58, 0x7F, (rows, columns // 16)), np.float32(random.uniform(1e-5, 1e-4))
            parts = {name: store(pairs, "U8"), "weight_scale": store(blocks, "F8_E4M3")}
            if spelling == "nvfp4 modelopt":
                parts |= {"weight_scale_2": store(factor), "input_scale": store(1)}
                scales = E4M3[blocks] * factor
            else:
                parts |= {"weight_global_scale": store([1 / factor]), "input_global_scale": store([1])}
                scales = E4M3[blocks] / (1 / factor)
        return parts, E2M1[codes] * scales.astype("f4").repeat(columns // scales.shape[1], 1)

    return pack


SETTINGS = {
    "gptq": {"quant_method": "gptq", "bits": 4},
    "gptq_v2": {"quant_method": "gptq", "bits": 4, "checkpoint_format": "gptq_v2"},
    "awq": {"quant_method": "awq", "bits": 4, "version": "gemm"},
    "symmetric": {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": {"num_bits": 4}}}},
    "asymmetric": {"quant_method": "compressed-tensors"},
}


def altered(pack, **changes):
    """Each change maps the rows and columns to a part; None takes the part away."""

    def alter(random, rows, columns):
        parts, expected = pack(random, rows, columns)
        parts |= {suffix: change and change(rows, columns) for suffix, change in changes.items()}
        return {suffix: part for suffix, part in parts.items() if part}, expected

    return alter
