"""A GPU that fails after its check: `auto` goes on with the CPU's tokens, in every command."""

import functools
import json

import numpy as np
import pytest
from support import composed, models, serving

FLAGS = ("--threads", 1, "--ctx", 256, "--no-heat", "--kv", "f32")
RUN = ("--ids", models.id_list(range(5, 290, 12)), "-n", 6, "--temp", 0, "--json", *FLAGS)
MOVED = "note: continuing on the CPU: "


class Faults:
    """Runs one command on a card that has passed its check, with a fault at any of its kernels."""

    def __init__(self, runner, *command, **options):
        self.runner, self.run = runner, functools.partial(runner, *command, **options)
        self.expected = self.run("--gpu", "off").stdout
        self.run("--gpu", 0)
        self.record = (runner.cache / "sluice" / "gpu-checks").read_bytes()
        counts = runner.cache / "counts"
        self.run("--gpu", 0, env={"STANDIN_COUNTS": str(counts)})
        self.kernels = json.loads(counts.read_text())[0]["kernels"]

    def __call__(self, fault, *flags, **options):
        (self.runner.cache / "sluice" / "gpu-checks").write_bytes(self.record)
        return self.run(*flags, env={"STANDIN_FAIL": fault}, **options)

    def survive(self, fault):
        done = self(fault)
        assert done.stderr.count(MOVED) == 1, (fault, done.stderr)
        return done


def f32_model(runner, family="qwen3_moe"):
    return models.container(runner, family, *models.F32)


def ids_in(stdout):
    return json.loads(stdout)["ids"]


@pytest.mark.parametrize(
    ("family", "flags"),
    [("qwen3_moe", ("--vram", "900K", "--batch", 10)), ("qwen3_5_moe_text", ())],
    ids=["misses", "recurrent"],
)
def test_a_device_lost_anywhere_in_a_reply(unchecked, family, flags):
    faults = Faults(unchecked, "run", f32_model(unchecked, family), *RUN, *flags)
    for place in np.linspace(2, faults.kernels, 14, dtype=int):
        assert ids_in(faults.survive(f"kernel:{place}").stdout) == ids_in(faults.expected), place


def test_with_launches_that_block_the_card_writes_the_reply(unchecked):
    model = f32_model(unchecked)
    expected = ids_in(unchecked("run", model, *RUN, "--gpu", "off").stdout)
    for flags in ((), ("--vram", "900K")):
        done = unchecked("run", model, *RUN, *flags, env={"CUDA_LAUNCH_BLOCKING": "1"}, timeout=60)
        assert ids_in(done.stdout) == expected
        assert "running on Stand-in 0" in done.stderr and "CPU" not in done.stderr


def test_a_named_card_is_blamed_and_the_model_is_not(unchecked):
    model = f32_model(unchecked)
    faults = Faults(unchecked, "run", model, *RUN)
    for fault in (f"kernel:{faults.kernels - 3}", "skip:2+"):
        message = faults(fault, "--gpu", 0, status=1).stderr.splitlines()[-1]
        assert "GPU" in message and "--gpu off" in message and model.name not in message


@pytest.mark.parametrize(("family", "words"), [("qwen3_moe", "impossible choice"), ("llama", "NaN or infinite")])
def test_nonsense_from_the_card(unchecked, family, words):
    """Fresh memory is all ones, and no kernel but the probe writes to it."""
    faults = Faults(unchecked, "run", f32_model(unchecked, family), *RUN)
    done = faults.survive("skip:2+")
    assert words in done.stderr and ids_in(done.stdout) == ids_in(faults.expected)


def test_a_chat_goes_on_and_is_saved_whenever_the_device_is_lost(unchecked, tmp_path):
    saved, model = tmp_path / "chat", f32_model(unchecked, "qwen3_5_moe_text")
    command = ("chat", model, "-n", 4, "--temp", 0, *FLAGS)
    faults = Faults(unchecked, *command, input=f"Hello\n/save {saved}\nMore\n")
    resume = functools.partial(unchecked, *command, "--gpu", "off", input=f"/load {saved}\nMore\n")
    expected = resume().stdout
    for place in np.linspace(2, faults.kernels, 5, dtype=int):
        saved.unlink()
        assert faults.survive(f"kernel:{place}").stdout == faults.expected
        assert resume().stdout == expected


def test_prediction_layers_go_on_with_the_cpus_hidden_states(unchecked, tmp_path):
    ids, output = models.id_list(composed.expected("predicting")["ids"][:40]), tmp_path / "l.npy"
    command = ("logits", composed.container("predicting"), "--ids", ids, "-o", output, "--batch", 20, *FLAGS)
    faults = Faults(unchecked, *command, "--prediction-layer", 2)
    output.unlink()
    faults.survive(f"kernel:{faults.kernels - 3}")
    assert composed.largest_error("predicting", np.load(output), "predicted_2") <= composed.TOLERANCE


def test_bench_reports_the_cpu_alone(unchecked):
    faults = Faults(unchecked, "bench", f32_model(unchecked), "-p", 20, "-n", 4, "--json", *FLAGS)
    result = json.loads(faults.survive(f"kernel:{faults.kernels - 3}").stdout)
    assert (result["gpu"], result["gpu_layers"], result["vram"]) == (None, 0, 0)
    assert (result["decode"]["tokens"], result["prefill"]["gpu_hit_rate"]) == (4, 0)


def test_a_server_finishes_the_reply_and_keeps_its_other_conversations(unchecked):
    prompts = ["The first conversation.", "A second, quite unlike it.", "The first conversation. It goes on."]

    def talk(*flags):
        with serving.serving(unchecked, f32_model(unchecked), *FLAGS, *flags) as server:
            requests = ({"prompt": prompt, "max_tokens": 8, "temperature": 0} for prompt in prompts)
            replies = [
                (server.json(serving.TEXT, one)["choices"][0]["text"], server.json("/status")["gpu"])
                for one in requests
            ]
        return tuple(zip(*replies, strict=True))

    expected, _ = talk("--gpu", "off")
    counts = unchecked.cache.parent / "counts"
    unchecked.env["STANDIN_COUNTS"] = str(counts)
    for _ in ("checked", "remembered"):
        assert talk() == (expected, ("Stand-in 0",) * 3)
    unchecked.env["STANDIN_FAIL"] = f"kernel:{json.loads(counts.read_text())[0]['kernels'] // 2}"
    assert talk() == (expected, ("Stand-in 0", None, None))
