"""What make would ask of nvcc, here and under MSYS2, and the library that comes of it."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from support import backends

FAKE_NVCC = """#!/bin/sh
case $1 in
--version) echo 'Cuda compilation tools, release 12.9, V12.9.86' ;;
--list-gpu-code) printf 'sm_%s\\r\\n' 61 75 80 86 87 89 90 ;;
esac
"""


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return path


@pytest.fixture
def plan(tmp_path):
    """The commands of `make -n`, with no nvcc on PATH but what a test puts into tmp_path/bin."""
    folders = [folder for folder in os.environ["PATH"].split(":") if not (Path(folder) / "nvcc").exists()]
    if not shutil.which("make", path=":".join(folders)):
        pytest.skip("nvcc lies among the system's own programs")
    base = {"PATH": ":".join([str(tmp_path / "bin"), *folders]), "HOME": str(tmp_path)}

    def run(*arguments, **env):
        command = ["make", "-n", "V=1", f"BUILD={tmp_path}/build", *arguments]
        text = subprocess.check_output(command, cwd=backends.ROOT, env=base | env, text=True)
        return text.replace("\\\n", " ").splitlines()

    return run


def nvcc_words(commands):
    """Of the one command that compiles kernels, if there is one."""
    found = [shlex.split(line.partition("||")[0]) for line in commands if " -fatbin " in line]
    assert len(found) <= 1
    return found[0] if found else None


def codes(words):
    return [word.partition("code=")[2] for word in words if "code=" in word]


def test_plain_make_takes_the_architectures_that_nvcc_knows(plan, tmp_path):
    script(tmp_path / "bin/nvcc", FAKE_NVCC)
    commands = plan()
    assert codes(nvcc_words(commands)) == ["sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "compute_90"]
    assert any("-DIMAGE_TOOLKIT=12" in line and "=75,80,86,89,90 " in line for line in commands)
    assert codes(nvcc_words(plan("cuda", "CUDA_ARCH=sm_120,86"))) == ["sm_86", "sm_120", "compute_120"]


@pytest.mark.parametrize("goal", ["all", "install", "deb", "dist"])
def test_what_ships_has_the_back_end_unless_it_is_turned_off(plan, tmp_path, goal):
    script(tmp_path / "bin/nvcc", FAKE_NVCC)
    assert any(" -fatbin " in line for line in plan(goal))
    assert not nvcc_words(plan(goal, "NVCC="))
    assert not nvcc_words(plan(goal, NVCC=""))


def test_the_kit_has_every_architecture(plan, tmp_path):
    script(tmp_path / "bin/nvcc", FAKE_NVCC)
    commands = plan("cuda-kit")
    assert codes(nvcc_words(commands)) == ["sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "compute_90"]
    assert any("kit/pack" in line and f" {tmp_path}/build/{backends.NAME} " in line for line in commands)


def test_installing_keeps_the_architectures_that_were_built(plan, tmp_path):
    script(tmp_path / "bin/nvcc", FAKE_NVCC)
    script(tmp_path / "build/cuda/kernels.fatbin.choice", "12 86\n")
    assert codes(nvcc_words(plan("install"))) == ["sm_86", "compute_86"]
    assert "sm_75" in codes(nvcc_words(plan()))


@pytest.mark.parametrize("goal", ["test", "test-reference"])
def test_tests_compile_no_kernels(plan, tmp_path, goal):
    script(tmp_path / "bin/nvcc", FAKE_NVCC)
    assert not nvcc_words(plan(goal))


@pytest.fixture
def cuda_13(tmp_path):
    """The only toolkit on PATH, and a micromamba that installs nothing."""
    if list(Path("/usr/local").glob("cuda-12.[89]")):
        pytest.skip("this machine has the toolkit of a release")
    script(tmp_path / "bin/nvcc", FAKE_NVCC.replace("12.9", "13.0"))
    script(tmp_path / "bin/micromamba", "#!/bin/sh\nexit 1\n")


@pytest.mark.parametrize("goal", ["deb", "dist", "dist-windows", "cuda-kit", "test-cuda"])
def test_a_release_installs_cuda_12_beside_a_newer_toolkit(plan, tmp_path, cuda_13, goal, capfd):
    older, installed = script(tmp_path / "older", FAKE_NVCC), tmp_path / ".cache/sluice-build/nvcc/conda/bin/nvcc"
    script(tmp_path / "bin/micromamba", f"#!/bin/sh\ninstall -D {older} {installed}\n")
    compilers = {shlex.split(line)[0] for line in plan(goal) if " -fatbin " in line}
    assert compilers == {str(installed)}
    assert "warning" not in capfd.readouterr().err
    assert nvcc_words(plan())[0] == "nvcc"


@pytest.mark.parametrize("obstacle", ["cannot be installed", "refuses the host's compiler"])
def test_a_release_without_cuda_12_warns(plan, tmp_path, cuda_13, obstacle, capfd):
    if obstacle != "cannot be installed":
        script(tmp_path / ".cache/sluice-build/nvcc/conda/bin/nvcc", FAKE_NVCC.replace("esac", "*) exit 1 ;;\nesac"))
    assert nvcc_words(plan("cuda-kit"))[0] == "nvcc"
    assert "using CUDA 13.0, but a release should use 12.8 or 12.9" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("cards", "built", "expected"),
    [
        ("8.6", "", ["sm_86", "compute_86"]),
        ("8.9 6.1 7.5 8.9", "", ["sm_75", "sm_89", "compute_89"]),
        ("12.0", "", ["sm_90", "compute_90"]),
        ("8.6", "75 86", ["sm_75", "sm_86", "compute_86"]),
        ("8.6", "75", ["sm_86", "compute_86"]),
    ],
)
def test_the_demo_builds_for_the_cards_that_it_finds(plan, tmp_path, cards, built, expected):
    script(tmp_path / "bin/nvcc", FAKE_NVCC)
    script(tmp_path / "bin/nvidia-smi", f"#!/bin/sh\nprintf '%s\\r\\n' {cards}\n")
    if built:
        script(tmp_path / "build/cuda/kernels.fatbin", "")
        script(tmp_path / "build/cuda/kernels.fatbin.choice", f"12 {built}\n")
    assert codes(nvcc_words(plan("demo"))) == expected


@pytest.mark.parametrize(
    ("smi", "arguments", "reason"),
    [("exit 6", (), "finds no card"), ("echo 6.1", (), "needs a Turing card"), ("echo 8.6", ("NVCC=",), "no nvcc")],
)
def test_the_demo_says_why_it_builds_no_back_end(plan, tmp_path, capfd, smi, arguments, reason):
    script(tmp_path / "bin/nvcc", FAKE_NVCC)
    script(tmp_path / "bin/nvidia-smi", f"#!/bin/sh\n{smi}\n")
    commands = plan("demo", *arguments)
    assert not nvcc_words(commands) and commands[-1].startswith("scripts/demo ")
    assert reason in capfd.readouterr().err


@pytest.mark.parametrize("on_path", [False, True])
def test_under_msys2_nothing_of_gccs_reaches_nvcc(plan, tmp_path, on_path):
    toolkit = tmp_path / "Program Files" / "NVIDIA GPU Computing Toolkit" / "CUDA" / "v12.6"
    nvcc = script(toolkit / "bin/nvcc", FAKE_NVCC)
    windows = {"OS": "Windows_NT", "CUDA_PATH": str(toolkit).replace("/", "\\"), "CFLAGS": "-O2 -march=native"}
    assert not nvcc_words(plan(**windows)), "without cl.exe, nvcc would break the build"

    script(tmp_path / "bin/cl", "#!/bin/sh\n")
    if on_path:
        script(tmp_path / "bin/nvcc", FAKE_NVCC)
    commands = plan("cuda-dll", "WERROR=1", **windows)
    program, *words, output = nvcc_words(commands)
    assert program == ("nvcc" if on_path else str(nvcc))
    own = r"-fatbin|-std=c\+\+17|-I\.|-Iinclude|--threads|0|-Werror|all-warnings|-gencode|arch=\S+|cuda/kernels.cu|-o"
    assert [word for word in words if not re.fullmatch(own, word)] == []
    assert any("-shared" in line and line.endswith("/sluice-cuda.dll") for line in commands)
    assert any("nvcuda.dll" in line and "cuda/driver.c" in line for line in commands)


def test_the_library_exports_one_function_and_needs_only_libc(gpu):
    library = Path(gpu.program).parent / backends.NAME
    exports = subprocess.check_output(["nm", "-D", "--defined-only", "--format=just-symbols", library], text=True)
    assert exports.split() == ["sluice_backend"]
    needed = re.findall(r"NEEDED\s+lib(\w+)", subprocess.check_output(["objdump", "-p", library], text=True))
    assert set(needed) <= {"c", "m", "dl", "pthread", "asan", "ubsan", "tsan"}


def test_the_library_that_nvcc_filled_knows_its_architectures(gpu, sluice, tmp_path):
    """Listing a device runs the probe from that image."""
    folder = Path(sluice.program).parent / "cuda"
    if not (folder / "two.fatbin").exists():
        pytest.skip("`make test-cuda` builds it")
    assert (folder / "two.fatbin").read_bytes() in (folder / backends.NAME).read_bytes()
    shutil.copy(folder / backends.NAME, tmp_path)
    found = backends.program_in(tmp_path, gpu).json("devices", env={"STANDIN_DEVICES": "1G:75,1G:86,1G:121"})
    assert [bool(device["problem"]) for device in found["gpus"]] == [False, True, False]
