"""`convert OLD.slab`. Release 0.1.0 made OLD from prediction.checkpoint(FAMILY), with `--align 4K`.

tests/compatibility has the other families."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import models, prediction, slab_reader
from support.checkpoints import read_tensors, store, write_checkpoint
from support.upgrading import check_upgrade

FAMILY = "qwen3_5_moe_text"
OLD = Path(__file__).parents[1] / "golden" / "spares" / f"{FAMILY}.slab"


def test_the_prediction_layer_runs_and_all_else_stays(sluice, tmp_path):
    old = Path(shutil.copy(OLD, tmp_path / "old.slab"))
    assert "`sluice convert` makes a copy" in sluice.error("run", old, "-p", "hi", "--draft", "mtp")
    sluice("run", old, "-p", "hi", "-n", 8)
    sluice("place", old, "--write")
    new = check_upgrade(sluice, old, prediction.checkpoint(FAMILY, tmp_path / "source"), tmp_path)

    assert not slab_reader.Container(new).spares
    old_heat, new_heat = (slab_reader.Container(model).manifest()[1] for model in (old, new))
    assert old_heat.any() and np.array_equal(new_heat[:-1], old_heat)
    for section in "tokenizer", "tokenizer_config", "generation", "source_config":
        assert len({sluice("inspect", model, "--section", section).stdout for model in (old, new)}) == 1
    was, now = (json.loads(sluice("inspect", model, "--section", "provenance").stdout) for model in (old, new))
    assert now.pop("prediction_layers")["from_spares_of"] == sluice.json("inspect", old)["identity"] and now == was
    assert "already" in sluice.error("convert", new, "--dry-run")


def test_a_dry_run_gives_the_size_and_threads_change_no_byte(sluice, tmp_path):
    for threads in 1, 3:
        sluice("convert", OLD, "-o", tmp_path / str(threads), "--threads", threads)
    assert (tmp_path / "1").read_bytes() == (tmp_path / "3").read_bytes()
    assert sluice.json("convert", OLD, "--dry-run")["output_bytes"] == (tmp_path / "1").stat().st_size


@pytest.mark.parametrize("kind", ["tensor", "slab", "spare"])
def test_damage_is_not_copied(sluice, tmp_path, kind):
    old, new, damaged = tmp_path / "old.slab", tmp_path / "new.slab", bytearray(OLD.read_bytes())
    listing = sluice.json("inspect", OLD, "--tensors", "--slabs")
    last_slab = listing["slabs"][-1]["offset"]
    places = {"tensor": listing["tensors"][3]["offset"], "slab": last_slab}
    damaged[places.get(kind, last_slab + listing["slab_geometry"]["size"])] ^= 1
    old.write_bytes(damaged)
    assert "exists already" in sluice.error("convert", old, "-o", shutil.copy(OLD, tmp_path / "taken.slab"))
    message = sluice.error("convert", old, "-o", new)
    assert kind in message and "old.slab" in message and "checksum" in message and not new.exists()
    sluice("verify", old, "--repair-from", OLD)
    sluice("convert", old, "-o", new)
    sluice("convert", OLD, "-o", tmp_path / "whole.slab")
    assert new.read_bytes() == (tmp_path / "whole.slab").read_bytes()


def test_what_would_lose_or_change_nothing_is_refused(sluice, tmp_path):
    old = Path(shutil.copy(OLD, tmp_path / "old.slab"))
    assert "one of the input files" in sluice.error("convert", "old.slab", "-o", old, "--force", cwd=tmp_path)
    assert old.read_bytes() == OLD.read_bytes()
    for flags in ("--experts", "q8"), ("--trunk", "q4"), ("--align", "8K"), ("--calibration", old):
        assert "keeps its types" in sluice.error("convert", old, "--dry-run", *flags, status=2)
    assert "no stored prediction layers" in sluice.error("convert", models.container(sluice), "--dry-run")


@pytest.mark.parametrize(
    "name, shape, words",
    [
        ("mtp.fc.bias", (72,), "has no place"),
        ("mtp.fc.weight", (72, 72), "has another shape"),
        ("mtp.fc.weight", None, "is missing"),
    ],
)
def test_layers_that_are_not_whole_are_refused(sluice, tmp_path, name, shape, words):
    folder = prediction.checkpoint(FAMILY, tmp_path / "source")
    tensors = {other: tensor for other, tensor in read_tensors(folder).items() if other != name}
    tensors |= {name: store(np.ones(shape))} if shape else {}
    write_checkpoint(folder, json.loads((folder / "config.json").read_text()), tensors)
    sluice("convert", folder, "-o", tmp_path / "old.slab")
    assert f"{name} {words}" in sluice.error("convert", tmp_path / "old.slab", "--dry-run")
