"""The `gpu` fixture: the program with a GPU. tests/cuda/standin/standin.h lists the stand-in's variables."""

import copy
import json
import re
import shutil
from pathlib import Path

import pytest

BACKEND = "libsluice-cuda.so"


@pytest.fixture(scope="session")
def gpu(sluice, tmp_path_factory):
    """Like `sluice`, for a copy of the program that lies beside the back end and has the stand-in for its driver.

    A card that fails with no fault injected fails the test, though `auto` would go on without it.
    """
    built, folder = Path(sluice.program).parent / "tests" / "cuda", tmp_path_factory.mktemp("gpu")
    assert (built / BACKEND).exists(), f"{built / BACKEND} is missing; run `make check-cuda`"
    shutil.copy(built / BACKEND, folder)

    class OnStandin(type(sluice)):
        def __call__(self, *args, env=None, **options):
            done = super().__call__(*args, env=env, **options)
            if not (self.env | (env or {})).get("STANDIN_FAIL"):
                assert not re.search("failed its check|continuing on the CPU", done.stderr), done.stderr
            return done

    runner = OnStandin(shutil.copy(sluice.program, folder), folder)
    runner.env = {name: value for name, value in sluice.env.items() if name != "CUDA_VISIBLE_DEVICES"}
    runner.env["LD_LIBRARY_PATH"] = str(built / "standin")
    return runner


@pytest.fixture
def unchecked(gpu, tmp_path):
    """Like `gpu`, with an empty folder as its `cache`, so that no card has passed its check."""
    runner = copy.copy(gpu)
    runner.cache = tmp_path / "cache"
    runner.env = gpu.env | {"XDG_CACHE_HOME": str(runner.cache), "STANDIN_DELAY_US": "0"}
    return runner


@pytest.fixture
def counted(gpu, tmp_path):
    """Runs like `gpu`, and returns the finished process and the stand-in's counts for each device.

    A run that had to check the cards is repeated, so that the counts are those of the command alone.
    """
    record = Path(gpu.env["XDG_CACHE_HOME"]) / "sluice" / "gpu-checks"

    def passes():
        return record.read_bytes() if record.exists() else b""

    def run(*args, env=None, **options):
        path = tmp_path / "counts.json"
        path.unlink(missing_ok=True)
        before, env = passes(), (env or {}) | {"STANDIN_COUNTS": str(path)}
        done = gpu(*args, env=env, **options)
        if passes() != before:
            done = gpu(*args, env=env, **options)
        return done, json.loads(path.read_text())

    return run
