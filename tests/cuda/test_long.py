"""The long references on a GPU, and which attention kernels they reach. An f32 cache uses no tensor cores."""

import numpy as np
import pytest
from support import long_references, models

ON_GPU = ("--gpu", "0", "--threads", 1, "--ctx", 1024, "--no-heat")
F16_TOLERANCE = 0.002
# Tokens, and how many of them a pass takes. Interpreting is slow, so decoding stops soon after the cache's first page.
PREFILL, DECODE = (long_references.LENGTH, 400), (264, 1)


@pytest.fixture
def run(gpu, tmp_path):
    """Gives the logits, and the attention kernels that ran."""

    def traced(case, length, batch, *flags):
        model = long_references.f32_container(gpu, case, tmp_path)
        ids, output, trace = models.id_list(long_references.ids(case)[:length]), tmp_path / "l.npy", tmp_path / "trace"
        options = ("-o", output, "--batch", batch, *ON_GPU, *flags)
        gpu("logits", model, "--ids", 1, *options)  # so that the check of the card is not traced
        gpu("logits", model, "--ids", ids, *options, env={"STANDIN_TRACE": trace})
        return np.load(output), {name for name in trace.read_text().split()[::2] if name.startswith("attend")}

    return traced


@pytest.mark.parametrize(
    ("case", "path"),
    [(case, PREFILL) for case in long_references.CASES]
    + [(case, DECODE) for case in ("gpt_oss", "glm_moe_dsa", "qwen3_5_text")],
    ids=str,
)
def test_f32_at_every_position(run, case, path):
    logits, kernels = run(case, *path, "--kv", "f32")
    assert np.abs(long_references.differences(case, logits)).max() <= long_references.F32_TOLERANCE
    assert "attend_plain" in kernels


@pytest.mark.parametrize(
    ("case", "path", "expected_kernels"),
    [
        ("heads_64", PREFILL, ["attend_many_64"]),
        ("heads_128", PREFILL, ["attend_many_128"]),
        ("heads_256", PREFILL, ["attend_many_256"]),
        ("heads_64", DECODE, ["attend_few_128"]),
        ("heads_128", DECODE, ["attend_few_128"]),
        ("heads_256", DECODE, ["attend_few_256"]),
    ],
    ids=str,
)
def test_wide_heads_on_tensor_cores(run, case, path, expected_kernels):
    logits, kernels = run(case, *path)
    assert long_references.relative_errors(case, logits).max() <= F16_TOLERANCE
    assert sorted(kernels) == expected_kernels


def test_latent_attention_on_tensor_cores(run):
    """Nothing forces this model's router on a GPU, so a position in a hundred may take another expert."""
    logits, kernels = run("glm4_moe_lite", *PREFILL)
    assert np.quantile(long_references.relative_errors("glm4_moe_lite", logits), 0.99) <= F16_TOLERANCE
    assert kernels == {"attend_latent"}


@pytest.mark.parametrize(
    ("case", "path", "kernel"),
    [
        ("heads_128", (300, 200), "attend_many_128"),
        ("heads_256", (40, 1), "attend_few_256"),
        ("glm_moe_dsa", (300, 200), "attend_latent"),
        ("gpt_oss", (300, 200), "attend_plain"),
    ],
    ids=str,
)
def test_a_q8_cache_against_the_cpus(gpu, run, tmp_path, case, path, kernel):
    logits, kernels = run(case, *path, "--kv", "q8")
    model, ids = long_references.f32_container(gpu, case, tmp_path), long_references.ids(case)[: len(logits)]
    on_cpu = models.logits(gpu, model, ids, "--gpu", "off", "--kv", "q8")
    assert models.median_error(logits, on_cpu) <= F16_TOLERANCE
    assert kernel in kernels
