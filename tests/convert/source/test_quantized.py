"""Quantized checkpoints, against numpy: each test packs known codes by the format's own description."""

import json
import re

import numpy as np
import pytest
from support import models
from support.checkpoints import read_tensors, round_trip, store, write_checkpoint
from support.models import F32
from support.packings import SETTINGS, altered, fp8, int4, quantized_checkpoint


def assert_same(weights, expected):
    for name, values in expected.items():
        np.testing.assert_array_equal(weights[name], values, err_msg=name)


@pytest.mark.parametrize(
    ("pack", "settings"),
    [
        (fp8((128, 128)), {"weight_block_size": [128, 128]}),
        (fp8((128, 128), "BF16"), {}),
        (fp8((24, 40)), {"weight_block_size": [24.0, 40]}),
        (fp8((1, None), suffix="weight_scale"), {"quant_method": "compressed-tensors"}),
        (fp8((None, None), suffix="weight_scale"), {}),
    ],
    ids=["blocks", "bf16 scales", "odd blocks", "by row", "by tensor"],
)
def test_fp8_with_partial_edge_blocks(sluice, tmp_path, pack, settings):
    expected = quantized_checkpoint(tmp_path / "m", pack, {"quant_method": "fp8"} | settings, hidden=200, width=300)
    assert_same(round_trip(sluice, tmp_path / "m", *F32)[0], expected)


def test_fp8_read_in_runs_that_start_inside_a_block(sluice, tmp_path):
    expected = quantized_checkpoint(tmp_path / "m", fp8((128, 128)), {}, hidden=1000, width=1100, experts=2)
    assert_same(round_trip(sluice, tmp_path / "m", *F32)[0], expected)


def int4_checkpoint(folder, scheme, group, sizes=None, **options):
    sizes = sizes or {"hidden": 256, "width": 128, "experts": 2}
    settings = SETTINGS[scheme] | {"group_size": group}
    return quantized_checkpoint(folder, int4(scheme, group, **options), settings, **sizes)


@pytest.mark.parametrize(
    ("scheme", "group"), [*((scheme, 128) for scheme in SETTINGS), ("awq", 64), ("gptq", -1), ("symmetric", 64)]
)
def test_int4_is_repacked_without_loss(sluice, tmp_path, scheme, group):
    expected = int4_checkpoint(tmp_path / "m", scheme, group)
    weights, notes = round_trip(sluice, tmp_path / "m")
    assert_same(weights, expected)
    assert "second time" not in notes


def test_gptq_with_biases_that_the_model_does_not_have(sluice, tmp_path):
    def checkpoint(name, last):
        pack = altered(int4("gptq", 64), bias=lambda rows, _: store([0.0, -0.0] * (rows // 2 - 1) + [0, last], "F16"))
        return quantized_checkpoint(tmp_path / name, pack, SETTINGS["gptq"])

    expected = checkpoint("zero", 0)
    weights, notes = round_trip(sluice, tmp_path / "zero")
    assert_same(weights, expected)
    assert f"skipping {len(expected)} tensors: biases" in notes

    checkpoint("other", 1e-7)
    assert "bias has no place" in sluice.error("convert", tmp_path / "other", "-o", tmp_path / "other.slab")


@pytest.mark.parametrize("scheme", ["gptq", "awq", "asymmetric"])
def test_int4_read_in_several_runs(sluice, tmp_path, scheme):
    expected = int4_checkpoint(tmp_path / "m", scheme, 64, {"hidden": 1024, "width": 1088, "experts": 2})
    assert_same(round_trip(sluice, tmp_path / "m")[0], expected)


def test_int4_with_a_partial_last_group(sluice, tmp_path):
    expected = int4_checkpoint(tmp_path / "m", "gptq", 64, {"hidden": 136, "width": 72})
    assert_same(round_trip(sluice, tmp_path / "m")[0], expected)


@pytest.mark.parametrize(
    ("scheme", "group", "options"),
    [
        ("symmetric", 32, {}),
        ("awq", 32, {}),
        ("gptq", 64, {"shuffled": True}),
        ("symmetric", 64, {"scale_type": "BF16", "smallest_scale": 1e-9}),
    ],
)
def test_int4_that_q4_cannot_hold_is_requantized_with_a_warning(sluice, tmp_path, scheme, group, options):
    expected = int4_checkpoint(tmp_path / "exact", scheme, group, **options)
    assert_same(round_trip(sluice, tmp_path / "exact", *F32)[0], expected)

    int4_checkpoint(tmp_path / "m", scheme, group, **options)
    weights, notes = round_trip(sluice, tmp_path / "m")
    assert notes.count("second time") == 1
    for name, values in expected.items():
        assert np.linalg.norm(weights[name] - values) < 0.09 * np.linalg.norm(values), name


MXFP4_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def any_mxfp4(random, shape):
    return random.integers(0, 16, shape), random.integers(115, 130, shape[:-1])


def gaussian_mxfp4(random, shape):
    """A block's scale puts its largest weight between 4 and 8."""
    weights = random.standard_normal(shape) / 32
    powers = np.floor(np.log2(np.abs(weights).max(axis=-1))) - 2
    scaled = np.abs(weights / 2 ** powers[..., None])
    return np.abs(scaled[..., None] - MXFP4_MAGNITUDES).argmin(axis=-1) + 8 * (weights < 0), powers + 127


def mxfp4_checkpoint(sluice, tmp_path, draw, hidden):
    """Writes tmp_path / "fp4" with the codes and exponents that `draw` gives, and returns the experts' weights."""
    config = json.loads((models.checkpoint("gpt_oss") / "config.json").read_text())
    config |= {"hidden_size": hidden, "intermediate_size": 64}
    (tmp_path / "config.json").write_text(json.dumps(config))
    sluice("synth", tmp_path / "config.json", "-o", tmp_path / "shape.slab")
    sluice("export", tmp_path / "shape.slab", "-o", tmp_path / "m")

    tensors, random, expected = read_tensors(tmp_path / "m"), np.random.default_rng(2), {}
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, columns, rows = tensors.pop(name).shape
        codes, exponents = draw(random, (experts, rows, columns // 32, 32))
        tensors[name + "_blocks"] = store(codes[..., 0::2] | codes[..., 1::2] << 4, "U8")
        tensors[name + "_scales"] = store(exponents, "U8")
        values = np.where(codes & 8, -1, 1) * MXFP4_MAGNITUDES[codes & 7] * 2.0 ** (exponents[..., None] - 127)
        expected[name] = values.reshape(experts, rows, columns).transpose(0, 2, 1)
    assert len(expected) == 4
    write_checkpoint(tmp_path / "fp4", config, tensors)
    return expected


@pytest.mark.parametrize("kind", ["f32", "bf16"])
def test_mxfp4(sluice, tmp_path, kind):
    expected = mxfp4_checkpoint(sluice, tmp_path, any_mxfp4, hidden=96)
    weights, notes = round_trip(sluice, tmp_path / "fp4", "--experts", kind)
    assert_same(weights, expected)
    assert "MXFP4" not in notes


@pytest.mark.parametrize("kind", ["q2", "q4", "q6", "q8"])
def test_the_warning_of_mxfp4_says_what_is_lost(sluice, tmp_path, kind):
    expected = mxfp4_checkpoint(sluice, tmp_path, gaussian_mxfp4, hidden=128)
    weights, notes = round_trip(sluice, tmp_path / "fp4", "--experts", kind)
    (warning,) = [line for line in notes.splitlines() if "MXFP4" in line]
    assert "--experts bf16 adds none, at 3.8 times their published size" in warning
    assert warning in sluice("convert", tmp_path / "fp4", "--dry-run", "--experts", kind).stderr
    stated = float(re.search(r"adds about ([\d.]+)%", warning)[1]) / 100
    for name, values in expected.items():
        assert np.linalg.norm(weights[name] - values) / np.linalg.norm(values) == pytest.approx(stated, rel=0.15)


@pytest.mark.parametrize(
    ("pack", "settings", "reason"),
    [
        (altered(fp8((128, 128)), weight_scale_inv=None), {}, "no floating-point _scale_inv"),
        (fp8((16, 16)), {}, "each block of 128 by 128"),
        (altered(fp8((128, 128)), weight=lambda *shape: store(np.full(shape, 0x7F), "F8_E4M3")), {}, "not finite"),
        (altered(int4("gptq", 64), qzeros=None), {}, "scales and zeros"),
        (altered(int4("gptq", 64), g_idx=lambda _, columns: store([-1] * columns, "I32")), {}, "does not exist"),
        (altered(int4("awq", 64), weight=lambda *shape: store(np.zeros(shape))), {}, "both quantized and whole"),
        (altered(int4("awq", 64), scales=lambda r, c: store(np.full((c // 64, r), np.inf), "F16")), {}, "finite"),
        (int4("gptq", 64), {"bits": 8}, "8 bits"),
        (int4("symmetric", 64), {"config_groups": {"all": {"weights": {"num_bits": 8}}}}, "8 bits"),
        (int4("gptq", 64), {"quant_method": "bitsandbytes"}, '"bitsandbytes" cannot be read'),
    ],
)
def test_broken_quantization_is_refused(sluice, tmp_path, pack, settings, reason):
    quantized_checkpoint(tmp_path / "m", pack, settings)
    assert reason in sluice.error("convert", tmp_path / "m", "-o", tmp_path / "m.slab")
    assert not (tmp_path / "m.slab").exists()
