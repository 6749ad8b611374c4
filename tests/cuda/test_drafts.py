"""--draft on a GPU. With f32 weights and cache, rounding tips none of these tokens."""

import json

import pytest
from support import models, prediction

FLAGS = ("-n", 16, "--temp", 0, "--ignore-eos", "--threads", 1, "--ctx", 256, "--no-heat", "--kv", "f32", "--json")


@pytest.fixture(scope="module")
def command(gpu, tmp_path_factory):
    """The prompt ends in the loop that the model falls into, so that lookup has something to find."""
    folder = tmp_path_factory.mktemp("drafts")
    model = folder / "model.slab"
    gpu("convert", prediction.able_checkpoint("qwen3_5_moe_text", folder / "source"), "-o", model, *models.F32)
    ids = gpu.json("run", model, "--ids", "1,2", "-n", 70, "--temp", 0, "--ignore-eos", "--gpu", "off")["ids"]
    return ("run", model, "--ids", models.id_list([1, 2, *ids]), *FLAGS)


@pytest.mark.parametrize("draft", ["lookup", "mtp"])
def test_drafts_are_checked_on_the_card(gpu, command, draft):
    expected = json.loads(gpu(*command, "--gpu", "off", "--draft", "off").stdout)
    result = json.loads(gpu(*command, "--gpu", 0, "--draft", draft).stdout)
    assert result["ids"] == expected["ids"] and result["accepted"] > 0


def test_auto_leaves_no_pass_on_the_card_to_the_clock(gpu, command):
    done = gpu(*command, "--gpu", 0)
    assert json.loads(done.stdout)["drafted"] == 0 and "drafting" not in done.stderr


def test_auto_drafts_after_a_fall_back(gpu, counted, command):
    whole, counts = counted(*command)
    lost = gpu(*command, env={"STANDIN_FAIL": f"kernel:{counts[0]['kernels'] * 2 // 3}"})
    assert "continuing on the CPU" in lost.stderr
    before, after = json.loads(whole.stdout), json.loads(lost.stdout)
    assert after["ids"] == before["ids"] and before["drafted"] == 0 < after["drafted"]


def test_the_prediction_layer_goes_on_when_the_card_is_lost(gpu, counted, command):
    whole, counts = counted(*command, "--draft", "mtp")
    lost = gpu(*command, "--draft", "mtp", env={"STANDIN_FAIL": f"kernel:{counts[0]['kernels'] * 2 // 3}"})
    assert "continuing on the CPU" in lost.stderr
    before, after = json.loads(whole.stdout), json.loads(lost.stdout)
    assert (after["ids"], after["accepted"]) == (before["ids"], before["accepted"])
