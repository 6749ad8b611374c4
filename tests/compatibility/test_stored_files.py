"""What the released program stored, today's opens whole."""

import re
import shutil
from pathlib import Path

import pytest
from compatibility.release import KV_TYPES, TOKENS, WEIGHT_TYPES, container, differences
from golden.generate import FORMAT3, weights_digest
from support import models

CPU = ("--gpu", "off", "--threads", 1)
TEXT = (models.MODELS.parent / "canal.txt").read_text()


def exported(program, model, folder):
    program("export", model, "-o", folder)
    return weights_digest(folder)


@pytest.mark.parametrize("weights", WEIGHT_TYPES)
@pytest.mark.parametrize("name", models.FAMILIES)
def test_containers(sluice, released, released_tree, tmp_path, name, weights):
    model = container(released, released_tree, name, "--experts", weights, "--trunk", weights)
    for command in ("verify", model), ("inspect", model, "--tensors", "--slabs"):
        assert not list(differences(released.json(*command), sluice.json(*command), ["seconds"]))
    assert exported(sluice, model, tmp_path / "new") == exported(released, model, tmp_path / "old")


def test_heat_in_the_cache_folder_and_in_the_manifest(sluice, released, tmp_path):
    model = shutil.copy(models.container(released), tmp_path)
    cache = {"env": {"XDG_CACHE_HOME": str(tmp_path)}}
    released("run", model, "--ids", "1,2,3", "-n", 20, "--temp", 0, *CPU, **cache)
    released("place", model, "--write", **cache)
    released("run", model, "--ids", "4,5,6", "-n", 20, "--temp", 0, *CPU, **cache)
    heats = []
    for flags in [], ["--manifest"]:
        expected = released.json("place", model, *flags, **cache)
        assert not list(differences(expected, sluice.json("place", model, *flags, **cache)))
        heats.append(expected["heat"])
    assert heats[0] != heats[1]


@pytest.mark.parametrize("name", models.FAMILIES)
def test_calibrations(sluice, released, released_tree, tmp_path, name):
    model, calibration = container(released, released_tree, name, *models.Q4), tmp_path / "calibration"
    released("calibrate", model, "-p", TEXT, "--tokens", 256, "--block", 64, "-o", calibration, *CPU)
    flags = (*models.Q4, "--calibration", calibration)
    expected = exported(released, models.container(released, name, *flags), tmp_path / "old")
    assert exported(sluice, models.container(sluice, name, *flags, "--rotation", "off"), tmp_path / "new") == expected
    assert exported(released, model, tmp_path / "uncalibrated") != expected


@pytest.mark.parametrize("name", FORMAT3)
def test_the_release_refuses_rotation_and_new_types(released, name):
    model = Path(__file__).parent.parent / "golden" / "format3" / f"{name}.slab"
    assert "update Sluice" in released.error("inspect", model)


def test_the_release_opens_a_container_without_rotation(sluice, released):
    released("verify", models.container(sluice, "qwen3_moe", "--rotation", "off"))


def test_the_release_refuses_a_calibration_with_samples(sluice, released, tmp_path):
    sluice("calibrate", models.container(released), "-p", "a", "-o", tmp_path / "c", *CPU)
    message = released.error("convert", models.checkpoint("qwen3_moe"), "--dry-run", "--calibration", tmp_path / "c")
    assert "version 2, not 1; upgrade Sluice" in message


@pytest.mark.parametrize("kv", KV_TYPES)
@pytest.mark.parametrize("name", models.FAMILIES)
def test_conversations(sluice, released, released_tree, kernels, tmp_path, name, kv):
    model, saved = container(released, released_tree, name), tmp_path / "conversation"
    chat = ("chat", model, "-n", 12, "--temp", 0, "--kv", kv, "--kernels", kernels, "--no-heat", *CPU)
    released(*chat, input=f"{'~' * TOKENS}\n/save {saved}\n")
    old, new = (program(*chat, input=f"/load {saved}\nAnd then?\n") for program in (released, sluice))
    assert new.stdout == old.stdout
    old_reused, new_reused = (int(re.search(r"(\d+) reused", done.stderr)[1]) for done in (old, new))
    assert new_reused >= old_reused > TOKENS


@pytest.mark.parametrize("kv", KV_TYPES)
@pytest.mark.parametrize("name", models.FAMILIES)
def test_sessions(released, released_tree, old, new, kernels, tmp_path, name, kv):
    program = old.compile(Path(__file__).with_name("sessions.c"))
    arguments = (container(released, released_tree, name), kernels, kv, TOKENS)
    expected = old.run(program, "save", *arguments, cwd=tmp_path)
    assert new.run(program, "load", *arguments, cwd=tmp_path).splitlines() == expected.splitlines()


def test_the_release_refuses_a_conversation_in_q8(released):
    golden = Path(__file__).parent.parent / "golden"
    load = f"/load {golden / 'kv_q8' / 'f32.session'}\n"
    done = released("chat", golden / "format1" / "f32.slab", "--no-heat", *CPU, input=load, status=None)
    assert "was saved by a newer Sluice; upgrade to load it" in done.stderr
