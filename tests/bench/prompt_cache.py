#!/usr/bin/env python3
"""Time a long system prompt through `sluice serve`: without the prompt cache, with an empty one, and after restarts.

    prompt_cache.py granite.slab
    prompt_cache.py granite.slab -- --ram 400M          # streamed

Flags after `--` go to the server. Each timing is the first request of a new server, up to its first token. The cache is
in a temporary folder beside the container, and on Linux its files are dropped from the page cache before each restart.
Fails unless the whole system prompt is reused, with the same bits, in under a twentieth of its first time.
"""

import argparse
import contextlib
import json
import os
import statistics
import tempfile
import time
import urllib.request
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from concurrent_requests import launched

HERE = Path(__file__).resolve().parent
QUESTIONS = ("What is this text about?", "Name one thing that it describes.")
TARGET = 1 / 20
Json = dict[str, Any]


@dataclass
class Timing:
    first_token: float
    decode_rate: float
    cached: int
    tokens: list[Json]  # with their log-probabilities


def post(url: str, body: Json) -> Any:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    return direct.open(url, json.dumps(body).encode())


def server(args: argparse.Namespace, cache: Path, size: str) -> contextlib.AbstractContextManager[str]:
    return launched(args, size, os.environ | {"XDG_CACHE_HOME": str(cache)})


def system_prompt(args: argparse.Namespace, cache: Path) -> str:
    """The project's own manual, cut to so many tokens."""
    text = "".join(path.read_text(encoding="utf-8") for path in sorted((HERE.parent.parent / "docs").glob("*.md")))
    with server(args, cache, "0") as url:
        ids = json.load(post(f"{url}/tokenize", {"prompt": text[: 8 * args.system]}))["tokens"]
        if len(ids) < args.system:
            raise SystemExit(f"there is text for only {len(ids)} tokens")
        return json.load(post(f"{url}/detokenize", {"tokens": ids[: args.system]}))["prompt"]


def drop_from_page_cache(folder: Path) -> None:
    for path in folder.rglob("*.kv") if hasattr(os, "posix_fadvise") else ():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def ask(args: argparse.Namespace, cache: Path, size: str, system: str, question: str) -> Timing:
    messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
    body = {"messages": messages, "max_tokens": args.tokens, "temperature": 0, "ignore_eos": True, "logprobs": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    drop_from_page_cache(cache)
    with server(args, cache, size) as url:
        start, times, tokens = time.monotonic(), [], []
        for line in post(f"{url}/v1/chat/completions", body):
            chunk = json.loads(line[6:]) if line.startswith(b"data: {") else {}
            usage = chunk.get("usage")
            if usage:
                cached = usage["prompt_tokens_details"]["cached_tokens"]
            for choice in chunk.get("choices", []):
                for token in (choice.get("logprobs") or {}).get("content", []):
                    times.append(time.monotonic())
                    tokens.append(token)
    return Timing(times[0] - start, (len(times) - 1) / (times[-1] - times[0]), cached, tokens)


def one_round(args: argparse.Namespace, cache: Path, system: str, turn: int) -> dict[str, Timing]:
    """The first two take turns at going first."""
    sizes = [("no cache", "0"), ("first time", "16G")][:: -1 if turn % 2 else 1]
    timings = {name: ask(args, cache, size, system, QUESTIONS[0]) for name, size in sizes}
    timings["same prompt"] = ask(args, cache, "16G", system, QUESTIONS[0])
    timings["other question"] = ask(args, cache, "16G", system, QUESTIONS[1])
    if not timings["no cache"].tokens == timings["first time"].tokens == timings["same prompt"].tokens:
        raise SystemExit("the replies to the same prompt differ")
    if turn == 0 and timings["other question"].tokens != ask(args, cache, "0", system, QUESTIONS[1]).tokens:
        raise SystemExit("the reply to the other question differs from that without a cache")
    if min(timings[name].cached for name in ("same prompt", "other question")) < args.system:
        raise SystemExit("the system prompt was not reused whole")
    return timings


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.3g} ({min(values):.3g} to {max(values):.3g})"


def report(rounds: list[dict[str, Timing]]) -> float:
    """Returns the larger of the median shares of the first time."""
    for name in ("no cache", "first time", "same prompt", "other question"):
        seconds, rates = [each[name].first_token for each in rounds], [each[name].decode_rate for each in rounds]
        print(f"{name:15} {rounds[0][name].cached:5} reused, {spread(seconds)} s, then {spread(rates)} tokens/s")
    costs = [each["first time"].first_token / each["no cache"].first_token for each in rounds]
    print(f"writing: the first time takes {spread(costs)} times as long as with no cache")
    medians = []
    for name in ("same prompt", "other question"):
        shares = [each[name].first_token / each["first time"].first_token for each in rounds]
        print(f"{name}: {spread(shares)} of the first time, with the same bits; the target is under {TARGET}")
        medians.append(statistics.median(shares))
    return max(medians)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("slab", type=Path)
    parser.add_argument("flags", nargs="*")
    parser.add_argument("--sluice", default=str(HERE.parent.parent / "build" / "sluice"))
    parser.add_argument("--folder", type=Path, help="for the temporary cache, in place of the container's")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--system", type=int, default=2000, help="tokens in the system prompt")
    parser.add_argument("--tokens", type=int, default=32, help="in each reply")
    args = parser.parse_intermixed_args()
    rounds = []
    for turn in range(args.rounds):
        with tempfile.TemporaryDirectory(dir=args.folder or args.slab.parent) as folder:
            cache = Path(folder)
            rounds.append(one_round(args, cache, system_prompt(args, cache), turn))
            stored = sum(path.stat().st_size for path in cache.rglob("*.kv"))
    print(f"stored: {stored / (1 << 20):.0f} MiB")
    if report(rounds) >= TARGET:
        raise SystemExit("too slow")


if __name__ == "__main__":
    main()
