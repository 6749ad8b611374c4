"""SIGKILL at seeded delays, through the real program. test_crashes.c adds the loss of unsynced writes."""

import random
import shutil
import signal
import subprocess
import time

import numpy as np
import pytest
from support import models

RUN = ("--ids", "1,2,3,4", "-n", 4, "--temp", 0, "--threads", 1, "--gpu", "off")


@pytest.fixture
def kills(request):
    return request.config.getoption("--kills")


@pytest.fixture
def env(tmp_path):
    return {"XDG_CACHE_HOME": str(tmp_path / "cache")}


class Killer:
    """Kills a command at a random moment of its life. A longer or shorter life shifts the moments."""

    def __init__(self, sluice, env, *args):
        self.command, self.env = sluice.command(*args), sluice.env | env
        self.chance, self.seconds, self.count = random.Random(1), 0.01, 0

    def start(self):
        return subprocess.Popen(self.command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, env=self.env)

    def strike(self, begun=lambda: True):
        """Whether it was in time. The delay counts from when `begun` is true."""
        with self.start() as process:
            while not begun() and process.poll() is None:
                time.sleep(0.0002)
            time.sleep(self.chance.random() * self.seconds)
            process.kill()
        assert process.returncode in (0, -signal.SIGKILL)
        killed = process.returncode != 0
        self.seconds *= 1.1 if killed else 0.7
        self.count += killed
        return killed


def test_a_killed_conversion_leaves_nothing_half_written_and_is_finished_by_the_next(sluice, tmp_path, kills):
    whole = models.container(sluice).read_bytes()
    output, partial = tmp_path / "m.slab", tmp_path / "m.slab.partial"
    convert = ("convert", models.checkpoint("qwen3_moe"), "-o", output, "--force")
    killer = Killer(sluice, {}, *convert)
    while killer.count < kills:
        killer.strike(begun=(tmp_path / "m.slab.journal").exists)
        assert not output.exists() or output.read_bytes() == whole
        if partial.exists() and partial.read_bytes() != whole:
            sluice.error("inspect", partial)
        sluice(*convert)
        assert output.read_bytes() == whole
        assert list(tmp_path.iterdir()) == [output]
        output.unlink()


def test_a_killed_place_leaves_the_old_heat_or_the_new(sluice, tmp_path, env, kills):
    model = shutil.copy(models.container(sluice), tmp_path / "m.slab")
    killer = Killer(sluice, env, "place", model, "--write")
    old = sluice.json("place", model, "--manifest", env=env)
    while killer.count < kills:
        sluice("run", model, *RUN, env=env)
        learned = sluice.json("place", model, env=env)["heat"]
        killed = killer.strike()
        new = sluice.json("place", model, "--manifest", env=env)
        assert (killed and new == old) or (new["heat"], new["generation"]) == (learned, old["generation"] + 1)
        old = new
    sluice("place", model, "--write", env=env)
    sluice("verify", model)


def test_a_killed_run_costs_neither_the_old_heat_nor_that_of_a_run_beside_it(sluice, env, kills):
    model = models.container(sluice)

    def heat():
        return np.array(sluice.json("place", model, env=env)["heat"])

    sluice("run", model, *RUN, env=env)
    one_run = old = heat()
    kept = 0.5 ** (one_run[0].sum() / 2 / 20000)
    killer = Killer(sluice, env, "run", model, *RUN)
    while killer.count < kills:
        with killer.start() as survivor:
            killed = killer.strike()
        assert survivor.returncode == 0
        new, one_more = heat(), old * kept + one_run
        assert (killed and np.allclose(new, one_more, rtol=1e-3)) or np.allclose(
            new, one_more * kept + one_run, rtol=1e-3
        )
        old = new
