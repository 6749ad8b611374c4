"""A drive that starts to return wrong bytes under a running server, with the file's times unchanged. The drive is a
loop device on an image of the test's own, so this needs root."""

import contextlib
import ctypes
import mmap
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.serving import TEXT, serving

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")]

PROCESS_MADVISE, MADV_PAGEOUT = 440, 21
REQUEST = {"prompt": list(range(1, 40)), "max_tokens": 8, "temperature": 0, "logprobs": 1, "ignore_eos": True}
OTHER = REQUEST | {"prompt": list(range(100, 200))}


class Drive:
    def __init__(self, image, model):
        self.image, self.model = image, model

    def zero(self, good, part, start=0):
        """Zeroes the block that holds this byte of the part, behind the file system's back."""
        with open(good, "rb") as file:
            block = os.pread(file.fileno(), 4096, (part["offset"] + start) // 4096 * 4096)
        with open(self.image, "r+b") as file, mmap.mmap(file.fileno(), 0) as image:
            place = image.find(block)
            assert place > 0
            image[place : place + 4096] = bytes(4096)

    def forget(self, server):
        """Makes the system drop the model's pages, as it does when memory is short."""
        process, libc = os.pidfd_open(server.process.pid), ctypes.CDLL(None, use_errno=True)
        maps = Path(f"/proc/{server.process.pid}/maps").read_text()
        for start, end in re.findall(rf"^(\w+)-(\w+) .*{re.escape(str(self.model))}$", maps, re.MULTILINE):
            span = (ctypes.c_uint64 * 2)(int(start, 16), int(end, 16) - int(start, 16))
            assert libc.syscall(PROCESS_MADVISE, process, span, 1, MADV_PAGEOUT, 0) > 0, ctypes.get_errno()
        os.close(process)
        with open(self.model, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@pytest.fixture
def drive(wide, tmp_path):
    image, folder = tmp_path / "drive.img", tmp_path / "drive"
    folder.mkdir()
    with open(image, "wb") as file:
        file.truncate(wide.stat().st_size * 5 // 4)
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(image.unlink)
        script = 'mkfs.ext4 -q -b 4096 -O ^has_journal "$0" && mount -o loop "$0" "$1"'
        if subprocess.run(["sh", "-c", script, image, folder], capture_output=True).returncode:
            pytest.skip("cannot mount an image")
        cleanup.callback(subprocess.run, ["umount", folder], check=True)
        model = Path(shutil.copy(wide, folder / "model.slab"))
        with open(model, "rb") as file:
            os.fsync(file.fileno())
        yield Drive(image, model)


def parts_named(sluice, model, kind):
    """Of slabs, those of the last layer."""
    listing = sluice.json("inspect", model, "--slabs", "--tensors")
    if kind == "slab":
        return [slab for slab in listing["slabs"] if slab["layer"] == listing["slabs"][-1]["layer"]]
    return [tensor for tensor in listing["tensors"] if tensor["name"] == kind]


@contextlib.contextmanager
def lied_to(sluice, wide, drive, kind, *flags):
    """A server whose drive has just gone bad under a part, and the right answer to REQUEST."""
    with serving(sluice, wide) as sound:
        right = sound.json(TEXT, REQUEST)["choices"]
    with serving(sluice, drive.model, "--no-heat", *flags) as server:
        if kind == "slab":  # so that each slab of the reply has passed once
            server.json(TEXT, REQUEST)
        server.json(TEXT, OTHER)
        for part in parts_named(sluice, wide, kind):
            drive.zero(wide, part, start=8192)
        drive.forget(server)
        yield server, right


STREAMED, MAPPED = ("--ram", "96M"), ("--io", "mmap")


@pytest.mark.parametrize(
    ("kind", "flags"),
    [("slab", STREAMED), ("slab", MAPPED), ("embedding", STREAMED), ("embedding", MAPPED), ("head", MAPPED)],
)
def test_wrong_bytes_are_an_error_that_names_the_part(sluice, wide, drive, kind, flags):
    with lied_to(sluice, wide, drive, kind, *flags) as (server, _):
        assert re.search(rf"model\.slab: the .*{kind}.* damaged", server.error(TEXT, REQUEST, status=500)["message"])


@pytest.mark.parametrize(("kind", "flags"), [("slab", STREAMED), ("embedding", STREAMED), ("embedding", MAPPED)])
def test_a_mirror_gives_the_right_answer(sluice, wide, drive, kind, flags):
    with lied_to(sluice, wide, drive, kind, *flags, "--mirror", wide) as (server, right):
        assert server.json(TEXT, REQUEST)["choices"] == right


def test_a_mirror_takes_over_a_mapped_slab_after_one_error(sluice, wide, drive):
    with lied_to(sluice, wide, drive, "slab", *MAPPED, "--mirror", wide) as (server, right):
        server.error(TEXT, REQUEST, status=500)
        assert server.json(TEXT, REQUEST)["choices"] == right


def test_the_trunk_of_a_streamed_model_is_never_read_again(sluice, wide, drive):
    with lied_to(sluice, wide, drive, "head", *STREAMED) as (server, right):
        assert server.json(TEXT, REQUEST)["choices"] == right
