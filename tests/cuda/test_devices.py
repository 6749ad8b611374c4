"""What `sluice devices` and the library say about each state of the driver."""

import shutil
import subprocess
from pathlib import Path

import pytest
from support import backends


def only_problem(gpu, **env):
    (found,) = gpu.json("devices", env=env)["gpus"]
    assert found["free_memory"] == 0
    assert found["problem"] in gpu("devices", env=env).stdout
    return found["problem"]


def why_none(gpu, **env):
    found = gpu.json("devices", env=env)
    assert found["gpus"] == []
    return found["no_gpu_because"]


def test_the_first_gpu_passes_its_probe(gpu):
    found = gpu.json("devices")
    assert found["no_gpu_because"] is None
    assert found["gpus"][0]["problem"] is None
    assert 0 < found["gpus"][0]["free_memory"] <= found["gpus"][0]["memory"]


def test_each_gpu_is_listed_with_its_memory_or_its_problem(gpu):
    lines = gpu("devices", env={"STANDIN_DEVICES": "8G:86,11G:61,24G:121"}).stdout.splitlines()
    assert lines[-4] == "GPU 0     Stand-in 0, sm_86, 8.00 GiB at 360 GB/s, 8.00 GiB free"
    assert lines[-3] == "GPU 1     Stand-in 1, sm_61, 11.0 GiB"
    assert "it is sm_61, and Sluice needs sm_75" in lines[-2]
    assert lines[-1] == "GPU 2     Stand-in 2, sm_121, 24.0 GiB at 360 GB/s, 24.0 GiB free"


@pytest.mark.parametrize(
    ("model", "capability", "expected"),
    [
        ("NVIDIA GeForce GTX 1660 SUPER", 75, False),
        ("NVIDIA GeForce MX550", 75, False),
        ("NVIDIA T400 4GB", 75, False),
        ("Quadro T2000 with Max-Q Design", 75, False),
        ("Tesla T4", 75, True),
        ("Quadro RTX 4000", 75, True),
        ("NVIDIA GeForce RTX 2060", 75, True),
        ("Jetson T5000", 120, True),
    ],
)
def test_only_the_name_tells_a_turing_card_without_tensor_cores(gpu, model, capability, expected):
    env = {"STANDIN_MODEL": model, "STANDIN_DEVICES": f"1G:{capability}"}
    assert gpu.json("devices", env=env)["gpus"][0]["tensor_cores"] == expected
    assert ("has no tensor cores" not in gpu("devices", env=env).stdout) == expected


def test_a_display_and_shared_memory_are_shown(gpu):
    env = {"STANDIN_DEVICES": "1G,1G:86:display,1G:121:integrated"}
    traits = [(one["display"], one["integrated"], one["memory_rate"]) for one in gpu.json("devices", env=env)["gpus"]]
    assert traits == [(False, False, 360.048e9), (True, False, 360.048e9), (False, True, 0)]
    lines = gpu("devices", env=env).stdout.splitlines()
    assert "drives a display" in lines[-3] and "shares the host's memory" in lines[-1]


@pytest.mark.parametrize(
    ("env", "words"),
    [
        ({"STANDIN_VERSION": "12040"}, "runs CUDA 12.4, and the back end needs 13.0; update the driver"),
        ({"STANDIN_DEVICES": "1G:110"}, "no kernels for sm_110; build it again with 110 in CUDA_ARCH"),
        ({"STANDIN_FAIL": "skip:1+"}, "failed the test of its arithmetic"),
        ({"STANDIN_FAIL": "kernel:1"}, "unspecified launch failure (CUDA error 719); check the GPU"),
        ({"STANDIN_FAIL": "shared:1"}, "cannot share memory with the host"),
    ],
)
def test_a_gpu_that_cannot_be_used(gpu, env, words):
    assert words in only_problem(gpu, **env)


@pytest.mark.parametrize(
    ("env", "words"),
    [
        ({"STANDIN_DEVICES": "none"}, "finds no GPU; check that nvidia-smi lists one"),
        ({"STANDIN_DEVICES": "none", "CUDA_VISIBLE_DEVICES": "7"}, "CUDA_VISIBLE_DEVICES is '7'"),
        ({"STANDIN_INIT": "34"}, "is the CUDA toolkit's stub"),
        ({"STANDIN_INIT": "803"}, "(CUDA error 803); restart the machine"),
    ],
)
def test_a_driver_without_a_gpu(gpu, env, words):
    assert words in why_none(gpu, **env)


def test_no_driver(gpu, tmp_path):
    (tmp_path / "libcuda.so.1").write_text("hides the machine's own, if it has one")
    assert "there is no NVIDIA driver" in why_none(gpu, LD_LIBRARY_PATH=str(tmp_path))


def test_a_driver_that_lacks_a_function(gpu, tmp_path):
    backends.make(tmp_path, entry="cuInit").rename(tmp_path / "libcuda.so.1")
    assert "too old: libcuda.so.1 lacks cuDriverGetVersion" in why_none(gpu, LD_LIBRARY_PATH=str(tmp_path))


def test_the_toolkits_stub_has_every_function_and_is_recognized(gpu, tmp_path):
    stubs = list(Path("/usr/local/cuda").glob("lib*/stubs/libcuda.so"))
    if not stubs:
        pytest.skip("no toolkit here has a stub")
    (tmp_path / "libcuda.so.1").symlink_to(stubs[0])
    assert "is the CUDA toolkit's stub" in why_none(gpu, LD_LIBRARY_PATH=str(tmp_path))


def test_a_driver_in_the_working_folder_is_not_loaded(gpu, tmp_path):
    backends.make(tmp_path, entry="cuInit").rename(tmp_path / "libcuda.so.1")
    found = gpu.json("devices", cwd=tmp_path, env={"LD_LIBRARY_PATH": "/nowhere"})
    assert "too old" not in (found["no_gpu_because"] or "")


def test_the_stand_in_counts_the_probe(counted):
    _, counts = counted("devices", env={"STANDIN_DEVICES": "1G,1G:61"})
    assert counts[0]["launches"] == counts[0]["kernels"] > 0
    assert not any(counts[1].values())


COUNTER = """
#include <stdio.h>
#include <unistd.h>
#include <sluice/devices.h>
int main(void) {
    sluice_error error = {0};
    unsigned count = chdir("/") ? 0 : sluice_count_gpus(&error);
    return printf("%u%s", count, error.message) < 0;
}
"""


@pytest.mark.parametrize("libdir", ["lib", "lib64", "lib/x86_64-linux-gnu"])
def test_libsluice_in_another_program_counts_as_its_first_call(gpu, sluice, tmp_path, libdir):
    """The library is even loaded by a relative path, which the program then leaves."""
    library, folder = Path(sluice.program).parent / "libsluice.so", tmp_path / "prefix" / libdir
    folder.mkdir(parents=True)
    release = sluice("--version").stdout.split()[1].rpartition(".")[0]
    shutil.copy(library, folder / f"libsluice.so.{release}")
    (tmp_path / "prefix/lib/sluice").mkdir(parents=True)
    shutil.copy(Path(gpu.program).parent / backends.NAME, tmp_path / "prefix/lib/sluice")
    command = ["cc", f"-I{backends.ROOT}/include", "-xc", "-", "-xnone", library, "-o", tmp_path / "counter"]
    subprocess.run(command, input=COUNTER, text=True, check=True)

    env = gpu.env | {"STANDIN_DEVICES": "1G,1G,1G"}
    env["LD_LIBRARY_PATH"] += f":prefix/{libdir}"
    assert subprocess.check_output(["./counter"], cwd=tmp_path, env=env, text=True) == "3"
