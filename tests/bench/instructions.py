#!/usr/bin/env python3
"""Count the GPU kernels' work on the stand-in driver: warp instructions a tile, and kernels a token.

These are instructions of PTX. ptxas folds many of them into others, so a GPU executes fewer, and a count is no time.
`make count-instructions` builds what this needs and runs it; add MODEL=twin.slab for a model's token.
"""

import argparse
import itertools
import os
import shutil
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

TILE_WEIGHTS = 16 * 64
# The twin's queries, keys and values, which follow a norm, and its attention output, which is added to the residual.
PROJECTIONS = ((5120, 2048, "norm"), (2048, 4096, "add"))


def traced(args: argparse.Namespace, *command: object) -> tuple[Counter[str], Counter[str]]:
    """The launches and the instructions of each kernel that a command runs."""
    launches: Counter[str] = Counter()
    instructions: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder) / "trace"
        # The back end must lie beside the program.
        shutil.copy(args.build / "tests/cuda/libsluice-cuda.so", folder)
        program = shutil.copy(str(command[0]), folder)
        env = os.environ | {
            "LD_LIBRARY_PATH": str(args.build.resolve() / "tests/cuda/standin"),
            "XDG_CACHE_HOME": str(args.cache),
            "STANDIN_DEVICES": f"80G:{args.sm}",
            "STANDIN_MULTIPROCESSORS": str(args.multiprocessors),
            "STANDIN_TRACE": str(trace),
        }
        done = subprocess.run([program, *map(str, command[1:])], env=env, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(done.stderr)
        for name, count in map(str.split, trace.read_text().splitlines()):
            if name != "probe":
                launches[name] += 1
                instructions[name] += int(count)
    return launches, instructions


def print_tiles(args: argparse.Namespace) -> None:
    print(f"PTX instructions a tile of 16 x 64 weights, for sm_{args.sm} with {args.multiprocessors} multiprocessors")
    for weights, (rows, columns, kind), tokens in itertools.product(("q4", "q8"), PROJECTIONS, (1, 8)):
        _, instructions = traced(args, args.build / "tests/bench/project", weights, rows, columns, tokens, kind)
        tiles = rows * columns / TILE_WEIGHTS
        shares = ", ".join(f"{name} {count / tiles:.1f}" for name, count in instructions.items())
        print(f"  {weights} {rows} x {columns}, input rows {tokens}: {instructions.total() / tiles:6.1f}  ({shares})")


def print_token(args: argparse.Namespace) -> None:
    """The difference that one more token makes."""
    command = (args.build / "sluice", "bench", args.model, "--gpu", 0, "--ctx", 4096, "--no-heat", "-p", 0, "-n")
    traced(args, *command, 1)  # whatever only a first run does
    fewer, more = (traced(args, *command, tokens) for tokens in (1, 2))
    launches, instructions = more[0] - fewer[0], more[1] - fewer[1]
    print(f"The second token of {args.model}: {launches.total()} kernels, {instructions.total():,} PTX instructions")
    for name, count in instructions.most_common():
        print(f"  {launches[name]:4} {name:24} {count:13,}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", help="a container that fits in memory")
    parser.add_argument("--build", type=Path, default=Path(__file__).parents[2] / "build")
    parser.add_argument("--sm", type=int, default=90, help="the device's capability, which chooses the PTX")
    parser.add_argument("--multiprocessors", type=int, default=132, help="by default an H100's")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as args.cache:
        print_tiles(args)
        if args.model:
            print_token(args)


if __name__ == "__main__":
    main()
