#!/usr/bin/env python3
"""Time decoding on every core against one thread, while other programs keep the cores busy.

busy_cores.py granite.slab
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

from against_peer import HERE, run


def decode_rate(args: argparse.Namespace, threads: int) -> float:
    command = [args.sluice, "bench", str(args.slab), "--json", "--warmup", "--gpu", "off", "-p", "0"]
    output, _ = run([*command, "-n", str(args.tokens), "--threads", str(threads)], args.slab, None)
    return float(json.loads(output)["decode_tps"])


def main() -> None:
    cores = len(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("slab", type=Path)
    parser.add_argument("--sluice", default=str(HERE.parent.parent / "build" / "sluice"))
    parser.add_argument("--busy", type=int, default=2 * cores, help="how many other programs")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=64)
    args = parser.parse_args()
    with contextlib.ExitStack() as cleanup:
        for _ in range(args.busy):
            program = cleanup.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            cleanup.callback(program.kill)
        ratios = [decode_rate(args, cores) / decode_rate(args, 1) for _ in range(args.rounds)]
    print(f"{cores} threads: {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) times one")


if __name__ == "__main__":
    main()
