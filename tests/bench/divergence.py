#!/usr/bin/env python3
"""KL divergence of containers from transformers in f32, on the second half of each window of a text.

    divergence.py CHECKPOINT test.txt a.slab b.slab [--windows 8] [-- FLAGS OF sluice logits]

quality.py scores the same positions against llama.cpp's F16 model, and so needs llama.cpp built.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

WINDOW = 512


def reference(checkpoint: str, text: str, count: int) -> list[tuple[list[int], np.ndarray]]:
    """Each window's ids, and the log-probabilities after those of its second half."""
    ids = AutoTokenizer.from_pretrained(checkpoint)(text)["input_ids"]
    if len(ids) < count * WINDOW:
        sys.exit(f"the text has {len(ids)} tokens, too few for {count} windows; lower --windows")
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    windows = [ids[first : first + WINDOW] for first in range(0, count * WINDOW, WINDOW)]
    with torch.no_grad():
        logits = (model(torch.tensor([window]), logits_to_keep=WINDOW // 2).logits[0] for window in windows)
        return [(window, rows.log_softmax(-1).numpy()) for window, rows in zip(windows, logits, strict=True)]


def divergences(command: list[str], ids: list[int], expected: np.ndarray) -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "logits.npy"
        subprocess.run(
            [*command, "--ids", ",".join(map(str, ids)), "-o", output], check=True, stdout=subprocess.DEVNULL
        )
        found = torch.from_numpy(np.load(output)[WINDOW // 2 :]).log_softmax(-1).numpy()
    return (np.exp(expected) * (expected - found)).sum(1)


def main() -> None:
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint")
    parser.add_argument("text", type=Path)
    parser.add_argument("containers", nargs="+")
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--sluice", default="sluice")
    args = parser.parse_args(sys.argv[1:split])
    windows = reference(args.checkpoint, args.text.read_text("utf-8-sig"), args.windows)
    for container in args.containers:
        command = [args.sluice, "logits", container, "--no-heat", *sys.argv[split + 1 :]]
        each = np.concatenate([divergences(command, *window) for window in windows])
        print(f"{container}: {each.mean():.4f} +- {each.std() / np.sqrt(each.size):.4f}", flush=True)


if __name__ == "__main__":
    main()
