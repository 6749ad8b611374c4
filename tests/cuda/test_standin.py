"""The stand-in is worth having only if it catches what hardware would punish. mistakes.c makes each mistake."""

import json
import subprocess
from pathlib import Path

import pytest

WRONG_DATA, MISUSE = 3, 97


@pytest.fixture
def make(gpu, sluice):
    def run(mistake, **env):
        env = gpu.env | {"STANDIN_DEVICES": "1M,1M", "STANDIN_DELAY_US": "30000000"} | env
        command = [Path(sluice.program).parent / "tests/cuda/mistakes", mistake]
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=20)

    return run


def crashed(done):
    return done.returncode < 0 or "SEGV" in done.stderr


def test_correct_use_passes_and_is_counted(make, tmp_path):
    assert make("none", STANDIN_COUNTS=str(tmp_path / "counts")).returncode == 0
    used, idle = json.loads((tmp_path / "counts").read_text())
    more = {name: used[name] - idle[name] for name in used if used[name] != idle[name]}
    sizes = {"peak_bytes": 65536, "uploaded_locked": 65536, "downloaded": 65536}
    assert more == sizes | {"launches": 1, "kernels": 1, "host_waits": 1}


@pytest.mark.parametrize("mistake", ["no_follow", "early_reuse", "no_mark"])
def test_a_missing_wait_gives_wrong_data(make, mistake):
    assert make(mistake).returncode == WRONG_DATA


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("long_copy", "crosses an end of device memory"),
        ("straddling_copy", "crosses an end of a locked range"),
        ("early_unlock", "given back while a copy needs it"),
        ("recorded_pageable", "pageable memory is captured"),
        ("pageable_argument", "outside the memory that this device may use"),
        ("foreign_argument", "outside the memory that this device may use"),
        ("overrun", "outside the memory that this device may use"),
        ("leak", "device 1 is still open at exit"),
    ],
)
def test_misuse_is_reported(make, mistake, words):
    done = make(mistake)
    assert (done.returncode, words in done.stderr) == (MISUSE, True), done.stderr


def test_serial_streams_run_in_the_order_of_the_calls(make):
    assert make("no_follow", STANDIN_SERIAL="1").returncode == 0


@pytest.mark.parametrize("mistake", ["no_follow", "early_reuse"])
def test_launches_that_block_leave_nothing_to_wait_for(make, mistake):
    assert make(mistake, CUDA_LAUNCH_BLOCKING="1").returncode == 0


def test_the_host_cannot_touch_device_memory(make):
    if " ospke" not in Path("/proc/cpuinfo").read_text():
        pytest.skip("this processor has no protection keys")
    assert crashed(make("host_access"))
