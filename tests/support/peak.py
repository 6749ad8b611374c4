"""The peak memory of a run of the program, as the kernel reports it to the parent."""

import contextlib
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from support.caps import MIB, sanitized
from support.serving import serving

# A child's peak starts at its parent's, so a small Python stands between. The program dies with it.
PARENT = """
import ctypes, os, signal, sys
child = os.fork()
if not child:
    ctypes.CDLL(None).prctl(1, signal.SIGKILL)
    os.execv(sys.argv[2], sys.argv[2:])
signal.signal(signal.SIGTERM, lambda number, _: os.kill(child, number))
_, status, usage = os.wait4(child, 0)
with open(sys.argv[1], "w") as report:
    report.write(str(usage.ru_maxrss))
sys.exit(os.waitstatus_to_exitcode(status) % 256)
"""


class Budget:
    """A context for one run under `--ram`, which fails if the run went past that."""

    def __init__(self, sluice, mebibytes):
        self.sluice, self.mebibytes = sluice, mebibytes
        self.flags = ("--ram", f"{mebibytes}M")

    def __enter__(self):
        self.folder = tempfile.TemporaryDirectory()
        self.report = Path(self.folder.name) / "peak"
        self.launcher = (sys.executable, "-SI", "-c", PARENT, str(self.report))
        return self

    def __exit__(self, failure, *_):
        with self.folder:
            if not failure:
                self.peak = int(self.report.read_text()) * 1024
                # A sanitizer's own memory is in no budget.
                assert self.peak <= self.mebibytes * MIB or sanitized(self.sluice), (
                    f"{self.peak / MIB:.1f} MiB under --ram {self.mebibytes}M"
                )


def run_within(sluice, mebibytes, *args, status=0, **options):
    """Runs a command under that budget, and checks its peak whether it succeeds or not."""
    with Budget(sluice, mebibytes) as budget:
        command = [*budget.launcher, *sluice.command(*args), *budget.flags]
        done = subprocess.run(command, capture_output=True, encoding="utf-8", env=sluice.env, timeout=600, **options)
    assert done.returncode in ((0, 1) if status is None else (status,)), done.stderr
    done.peak = budget.peak
    return done


@contextlib.contextmanager
def serving_within(sluice, mebibytes, model, *flags):
    with (
        Budget(sluice, mebibytes) as budget,
        serving(sluice, model, *flags, *budget.flags, launcher=budget.launcher) as server,
    ):
        yield server


def least_budget(sluice, *args):
    """The whole MiB that a command says it needs."""
    port = ("--port", 0) if args[0] == "serve" else ()
    message = sluice.error(*args, *port, "--ram", "1M", stdin=subprocess.DEVNULL)
    return int(float(re.search(r"needs ([\d.]+) MiB", message)[1])) + 1
