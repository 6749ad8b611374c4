"""The released program and library, which these tests hold today's to. `make test-compatibility` builds them."""

import json
import shutil
from pathlib import Path

import pytest
from compatibility.release import TRACE, Build
from support import models, reciter
from support.serving import user


def pytest_addoption(parser):
    parser.addoption("--released", help="a checkout of the released commit, with its program and library built")
    parser.addoption("--granite", help="where to keep the Granite container that the released program writes")


@pytest.fixture(scope="session")
def released_tree(request):
    tree = request.config.getoption("--released")
    if not tree:
        pytest.exit("these tests need --released=FOLDER; `make test-compatibility` builds one", 1)
    if not all((Path(tree) / "build" / name).exists() for name in ("sluice", "libsluice.so")):
        pytest.exit(f"{tree} is not built; run `make -C {tree} all libraries`", 1)
    return Path(tree).resolve()


@pytest.fixture(scope="session")
def released(sluice, released_tree, tmp_path_factory):
    """As `sluice`, for the released program."""
    cache = tmp_path_factory.mktemp("released-cache")
    return type(sluice)(str(released_tree / "build" / "sluice"), cache, turns_prompt_cache_off=False)


@pytest.fixture(scope="session")
def kernels(released):
    return "avx2" if "avx2" in released.json("devices")["cpu"]["kernels"] else "plain"


@pytest.fixture(scope="session")
def old(released_tree, tmp_path_factory):
    return Build(released_tree / "include", released_tree / "build", tmp_path_factory.mktemp("old"))


@pytest.fixture(scope="session")
def new(sluice, request, tmp_path_factory):
    return Build(request.config.rootpath / "include", Path(sluice.program).parent, tmp_path_factory.mktemp("new"))


@pytest.fixture(scope="session")
def inputs(released, tmp_path_factory):
    """A folder with all that command_lines.py names, made by the released program. It is also a cache folder."""
    folder = tmp_path_factory.mktemp("inputs")
    models.copy_checkpoint("qwen3_moe", folder / "checkpoint")
    shutil.copy(models.container(released, "qwen3_moe", *models.F32), folder / "exact.slab")
    for name in "model", "copy", "damaged":
        shutil.copy(models.container(released), folder / f"{name}.slab")
    with open(folder / "damaged.slab", "r+b") as file:
        file.seek(released.json("inspect", file.name, "--slabs")["slabs"][0]["offset"])
        file.write(b"damage")
    (folder / "text.txt").write_text((models.MODELS.parent / "canal.txt").read_text()[:240])
    (folder / "chat.json").write_text(json.dumps(user("Hello")))
    (folder / "chat.jinja").write_text("{{ enable_thinking }}" + reciter.TEMPLATE)
    (folder / "a.trace").write_text(TRACE)
    options = {"cwd": folder, "env": {"XDG_CACHE_HOME": str(folder)}}
    released("calibrate", "model.slab", "-f", "text.txt", "--block", 64, "-o", "model.calibration", **options)
    released("run", "model.slab", "-p", "Hello", "-n", 8, "--temp", 0, **options)
    return folder
