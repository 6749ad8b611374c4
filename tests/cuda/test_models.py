"""Every family on a GPU, through the real program: resident, with tiny budgets, and with devices that fail."""

import functools
import json
import re

import numpy as np
import pytest
from support import models, slab_reader

every_family = pytest.mark.parametrize("family", models.FAMILIES)
ON_GPU = ("--gpu", "0", "--threads", 1, "--ctx", 256, "--no-heat")
IDS = list(range(5, 290, 12))
BENCH = ("-p", 24, "-n", 6, *ON_GPU)
DECODED = 8


@functools.cache
def least_vram(gpu, model, *flags):
    """In KiB, to within 16: what holds all the layers, and so hardly any experts.

    A plan divides memory as a run does, which test_plan.py shows, but needs no kernel and no check of the card.
    """

    def layers_in(kib):
        card = gpu.json("plan", model, *ON_GPU, *flags, "--vram", f"{kib}K", "--memory-rate", 1, "--disk-rate", 1)[
            "gpu"
        ]
        return card and card["layers"]

    too_little, enough = 0, 8192
    every_layer = layers_in(enough)
    while enough - too_little > 16:
        middle = (too_little + enough) // 2
        too_little, enough = (too_little, middle) if layers_in(middle) == every_layer else (middle, enough)
    return enough


def tight(gpu, model, *flags):
    return ("--vram", f"{least_vram(gpu, model, *flags)}K", *flags)


@every_family
def test_f32_against_transformers(gpu, family):
    expected, model = models.expected(family), models.container(gpu, family, *models.F32)
    logits = models.logits(gpu, model, expected["prompt"], *ON_GPU, "--kv", "f32")[-32:]
    assert np.abs(logits - expected["logits"]).max() <= 1e-4
    prompt = models.id_list(expected["prompt"])
    result = gpu.json("run", model, "--ids", prompt, "-n", 20, "--temp", 0, *ON_GPU, "--kv", "f32")
    assert result["ids"] == expected["greedy"].tolist()


def check_against_cpu(gpu, model, tolerance, *flags):
    reference = models.logits(gpu, model, IDS, "--gpu", "off")
    prefilled = models.logits(gpu, model, IDS, *ON_GPU, *flags)
    decoded = models.logits(gpu, model, IDS[:DECODED], *ON_GPU, *flags, "--batch", 1)
    assert models.median_error(prefilled, reference) <= tolerance
    assert models.median_error(decoded, reference[:DECODED]) <= tolerance


@every_family
def test_q4_with_hardly_any_room_for_experts(gpu, family):
    model = models.container(gpu, family, *models.Q4)
    check_against_cpu(gpu, model, 0.03, *tight(gpu, model))


@pytest.mark.parametrize("weights", slab_reader.TYPES)
def test_every_weight_type(gpu, weights):
    model = models.container(gpu, "qwen3_moe", "--experts", weights, "--trunk", weights, "--no-calibrate")
    check_against_cpu(gpu, model, 0.03 if weights in slab_reader.TILE_BYTES else 0.005)


def test_experts_whose_down_has_another_type(gpu):
    model = models.container(gpu, "qwen3_moe", "--experts", "q2.5", "--no-calibrate")
    check_against_cpu(gpu, model, 0.03, *tight(gpu, model))


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_without_the_rotation_that_other_models_here_have(gpu, family):
    usual, plain = (models.container(gpu, family, *models.Q4, *more) for more in ((), ("--rotation", "off")))
    assert [gpu.json("inspect", one)["description"].get("rotated", False) for one in (usual, plain)] == [True, False]
    check_against_cpu(gpu, plain, 0.03)


def test_a_second_card_rotates_too(gpu):
    model = models.container(gpu, "qwen3_moe", *models.Q4)
    gpu("bench", model, *BENCH, "--gpu", "0,1", env={"STANDIN_DEVICES": "1G,1G"})  # each must pass its check


@pytest.mark.parametrize(("name", "has_tensor_cores"), [("RTX 2060", True), ("GTX 1660", False)])
def test_a_prompt_needs_no_tensor_cores(gpu, tmp_path, name, has_tensor_cores):
    model, trace = models.container(gpu, "qwen3_moe", *models.Q4), tmp_path / "trace"
    card = {"STANDIN_DEVICES": "1G:75", "STANDIN_MODEL": name, "STANDIN_TRACE": trace}
    gpu("logits", model, "--ids", models.id_list(IDS), "-o", tmp_path / "l.npy", *ON_GPU, env=card)
    assert ("multiply_tiles" in trace.read_text()) == has_tensor_cores
    assert models.median_error(np.load(tmp_path / "l.npy"), models.logits(gpu, model, IDS, "--gpu", "off")) <= 0.03


def test_a_token_is_one_graph_and_one_wait(gpu, counted):
    model = models.container(gpu)
    few, more = (counted("bench", model, "-p", 0, "-n", n, *ON_GPU, "--json")[1][0] for n in (2, 12))
    added = {key: more[key] - few[key] for key in ("launches", "graph_launches", "host_waits", "downloaded")}
    assert added["launches"] == 2 * 10  # the two that list the best logits
    assert added["downloaded"] == 0
    assert added["graph_launches"] == 10
    assert added["host_waits"] <= 10


@pytest.mark.parametrize(("flags", "rows"), [((), 0), (("--temp", 0), 0), (("--temp", 1, "--top-k", 0), 10)])
def test_a_reply_downloads_whole_rows_only_if_its_sampling_needs_them(gpu, counted, flags, rows):
    model = models.container(gpu)
    run = functools.partial(counted, "run", model, "--ids", "1,2,3", "--seed", 1, "--ignore-eos", *flags, *ON_GPU)
    few, more = (run("-n", n)[1][0]["downloaded"] for n in (2, 12))
    assert more - few == rows * 4 * gpu.json("inspect", model)["description"]["vocab"]


def test_a_graph_is_cut_at_each_layer_where_an_expert_may_miss(gpu, counted):
    model = models.container(gpu)
    layers = len({slab["layer"] for slab in gpu.json("inspect", model, "--slabs")["slabs"]})
    run = functools.partial(counted, "bench", model, "-p", 0, *ON_GPU, *tight(gpu, model), "--json")
    few, more = (run("-n", n)[1][0] for n in (2, 12))
    assert more["graph_launches"] - few["graph_launches"] == 10 * (layers + 1)


def test_vram_is_a_bound_and_slabs_come_from_locked_pages(gpu, counted):
    model = models.container(gpu)
    done, (counts,) = counted("bench", model, *BENCH, *tight(gpu, model), "-r", 3, "--json")
    result = json.loads(done.stdout)
    assert counts["peak_bytes"] == result["vram"] <= least_vram(gpu, model) * 1024
    assert 0 < result["decode"]["gpu_hit_rate"] < 1
    assert counts["uploaded_locked"] > counts["uploaded_pageable"]


def test_too_little_vram_is_refused_with_the_sum_or_left_to_the_cpu(gpu):
    model = models.container(gpu)
    message = gpu.error("bench", model, *BENCH, "--vram", "20K")
    assert re.search(r"needs .* of VRAM, but GPU 0 has 20.0 KiB for it: weights .* Raise --vram", message)
    done = gpu("bench", model, "-p", 4, "-n", 1, "--vram", "20K", "--json")
    assert "running on the CPU: one layer needs" in done.stderr
    assert json.loads(done.stdout)["gpu"] is None


@pytest.mark.parametrize("devices", ["", "0,", "0,0", "one", "-1", "0 1", "99999999999"])
def test_a_bad_list_is_bad_usage(gpu, devices):
    assert "--gpu" in gpu.error("bench", models.container(gpu), f"--gpu={devices}", status=2)


def test_a_missing_device_is_named(gpu):
    assert "there is no GPU 77" in gpu.error("bench", models.container(gpu), "--gpu", "0,77")


def test_a_damaged_trunk_or_slab_never_reaches_the_gpu(gpu, tmp_path):
    model = models.container(gpu)
    listing = gpu.json("inspect", model, "--tensors", "--slabs")
    query = next(tensor for tensor in listing["tensors"] if "query" in tensor["name"])
    for piece, name in ((query, "tensor query"), (listing["slabs"][3], "slab of layer 0")):
        data = bytearray(model.read_bytes())
        data[piece["offset"] + 5] ^= 1
        (tmp_path / "m.slab").write_bytes(data)
        assert name in gpu.error("bench", tmp_path / "m.slab", *BENCH)


@pytest.mark.parametrize("faults", ["", "lock:1+"], ids=["locked", "pageable"])
def test_decoding_needs_no_overlap_between_streams(gpu, faults):
    model = models.container(gpu)
    env = {"STANDIN_SERIAL": "1", "STANDIN_FAIL": faults}
    result = gpu.json("bench", model, "-p", 0, "-n", 24, *ON_GPU, *tight(gpu, model), env=env, timeout=50)
    assert 0 < result["decode"]["gpu_hit_rate"] < 1


def test_auto_takes_the_roomiest_card_and_others_only_at_need(gpu, counted):
    model = models.container(gpu)
    run = functools.partial(counted, "bench", model, "-p", 8, "-n", 4, "--ctx", 256, "--json")
    done, counts = run(env={"STANDIN_DEVICES": "8G:61,64M,1G"})
    assert "leaving out a GPU" in done.stderr
    assert [device["graph_launches"] for device in counts] == [0, 0, 4]
    assert counts[1]["uploaded_locked"] + counts[1]["uploaded_pageable"] == 0
    _, counts = run(*tight(gpu, model), env={"STANDIN_DEVICES": "64M,1G"})
    assert counts[0]["uploaded_locked"] + counts[0]["uploaded_pageable"] > 0
    assert counts[0]["launches"] > 0 == counts[0]["graph_launches"]


@pytest.mark.parametrize(
    ("fault", "remark"), [("allocation:1", "caches fewer experts"), ("lock:1+", "uploads slowly")], ids=str
)
def test_a_refusal_costs_only_speed(gpu, tmp_path, fault, remark):
    model = models.container(gpu, "qwen3_moe", *models.F32)
    done = gpu(
        "logits", model, "--ids", models.id_list(IDS), "-o", tmp_path / "l.npy", *ON_GPU, env={"STANDIN_FAIL": fault}
    )
    assert remark in done.stderr
    assert models.median_error(np.load(tmp_path / "l.npy"), models.logits(gpu, model, IDS, "--gpu", "off")) <= 0.005


@pytest.mark.parametrize(
    ("fault", "stride"), [("copy", 3), ("kernel", 7), ("allocation", 1), ("shared", 1), ("graph", 1)]
)
def test_any_fault_ends_in_an_error_or_the_right_text(gpu, fault, stride):
    model = models.container(gpu, "qwen3_moe", *models.F32)
    command = ("run", model, "--ids", "5,17,29,41", "-n", 3, "--temp", 0, "--json", *ON_GPU, "--gpu", "0,1")
    command += tight(gpu, model, "--kv", "f32")
    env = {"STANDIN_DEVICES": "1G,1G", "STANDIN_DELAY_US": "0"}
    right, errors = json.loads(gpu(*command, env=env).stdout)["ids"], 0
    for first in range(1, 10_000, stride):
        done = gpu(*command, env=env | {"STANDIN_FAIL": f"{fault}:{first}+"}, status=None)
        if done.returncode == 0:
            assert json.loads(done.stdout)["ids"] == right
            break
        assert done.returncode == 1 and "GPU" in done.stderr, done.stderr
        errors += 1
    assert errors > 0


def test_a_card_refuses_routing_that_prefers_cached_experts(gpu, sluice):
    flags = ("run", models.container(sluice), "--ids", "1,2", "-n", 1, "--routing", "cached")
    assert "can only route exactly; leave out --routing, or use --gpu off" in gpu.error(*flags)
    assert "changes the output" in gpu(*flags, "--gpu", "off").stderr
