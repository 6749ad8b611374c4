"""sluice-cuda.dll, with kernels for two architectures, and a stand-in nvcuda.dll under Wine."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.wine


@pytest.fixture
def build(sluice):
    return Path(sluice.program).parent / "windows"


@pytest.fixture
def home(build, tmp_path):
    folder = tmp_path / "модели 模型"
    folder.mkdir()
    shutil.copy(build / "sluice.exe", folder)
    shutil.copy(build / "cuda/sluice-cuda.dll", folder)
    return folder


def devices(home, cwd="/"):
    command = [
        "env",
        "STANDIN_DEVICES=8G:75,24G:120:tcc",
        "STANDIN_FAIL=kernel:1+",
        "wine",
        home / "sluice.exe",
        "devices",
        "--json",
    ]
    return json.loads(subprocess.check_output(command, cwd=cwd, timeout=120))


def test_it_finds_the_drivers_devices_with_nothing_initialized(build, home):
    shutil.copy(build / "tests/cuda/standin/nvcuda.dll", home)
    gpus = devices(home)["gpus"]
    assert [(gpu["capability"], gpu["memory"]) for gpu in gpus] == [(75, 8 << 30), (120, 24 << 30)]
    assert [gpu["wddm"] for gpu in gpus] == [True, False]
    # Opening gets as far as the probe, which is made to fail, since this stand-in runs no kernel.
    assert all("CUDA error 719" in gpu["problem"] for gpu in gpus)


def test_without_a_driver_it_says_so_and_ignores_one_in_the_working_folder(build, home):
    reason = devices(home, cwd=build / "tests/cuda/standin")["no_gpu_because"]
    assert "there is no NVIDIA driver (cannot load nvcuda.dll: Module not found (error 126))" in reason


def test_a_dll_in_the_working_folder_is_not_loaded(build, home):
    (home / "sluice-cuda.dll").unlink()
    reason = devices(home, cwd=build / "tests/cuda")["no_gpu_because"]
    assert "the GPU back end is missing" in reason
    assert home.name in reason


def test_it_exports_one_function_and_needs_only_what_windows_has(home):
    headers = subprocess.check_output(["x86_64-w64-mingw32-objdump", "-p", home / "sluice-cuda.dll"], text=True)
    exports = headers.partition("[Ordinal/Name Pointer] Table\n")[2].partition("\n\n")[0]
    assert [line.split()[-1] for line in exports.splitlines()] == ["sluice_backend"]
    imports = {line.split()[-1].lower() for line in headers.splitlines() if "DLL Name" in line}
    assert {name for name in imports if not name.startswith("api-ms-win-core")} <= {
        "kernel32.dll",
        "msvcrt.dll",
        "bcrypt.dll",
    }
