"""Checks on `convert OLD.slab`, for containers whose prediction layers the released program kept as spares."""

import numpy as np
from support import models
from support.checkpoints import read_tensors

RELEASED_DEFAULT = ("--trunk", "q8")


def exported(sluice, model, folder):
    sluice("export", model, "-o", folder)
    return {name: tensor.values() for name, tensor in read_tensors(folder).items()}


def check_upgrade(sluice, old, source, folder, *types):
    """Returns the new container. `source` is the checkpoint that became `old` with these flags."""
    new, direct, exact = folder / "new.slab", folder / "direct.slab", folder / "exact.slab"
    sluice("convert", old, "-o", new)
    sluice("convert", source, "-o", direct, "--rotation", "off", *(types or RELEASED_DEFAULT))
    sluice("convert", source, "-o", exact, *models.F32)
    sluice("verify", new)
    ours, theirs = (sluice.json("inspect", model, "--tensors")["tensors"] for model in (new, direct))
    for tensor, usual_tensor in zip(ours, theirs, strict=True):
        # Some fixtures have f32 routers in the main model, and bf16 ones in the prediction layers.
        assert tensor["type"] == usual_tensor["type"] or (tensor["type"], usual_tensor["type"]) == ("f32", "bf16")

    before, after, usual, truth = (exported(sluice, m, folder / m.stem) for m in (old, new, direct, exact))
    assert after.keys() == truth.keys() > before.keys()
    for name, values in after.items():
        if name in before:
            assert np.array_equal(values, before[name]), name
        else:
            # Rounding to q8 on the way adds 0.6% to the error of a direct conversion.
            error, usual_error = (np.linalg.norm(v - truth[name]) for v in (values, usual[name]))
            assert error <= 1.05 * usual_error + 0.01 * np.linalg.norm(truth[name]), name

    command = ("-p", "hi", "-n", 20, "--temp", 0, "--ignore-eos", "--threads", 1)
    drafted = sluice.json("run", new, *command, "--draft", "mtp")
    assert drafted["ids"] == sluice.json("run", old, *command)["ids"] and drafted["drafted"] > 0
    return new
