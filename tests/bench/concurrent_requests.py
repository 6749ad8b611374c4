#!/usr/bin/env python3
"""Time requests through `sluice serve`: many at once against one by one, and a short one behind long ones.

    concurrent_requests.py twin.slab                    # in RAM
    concurrent_requests.py twin.slab -- --ram 1400M     # streamed

Flags after `--` go to the server. Each timing has a new server with no learned heat and no drafts, warmed up by one
other request. Prompts are random ids. The two ways take turns at going first, and must give the same bits.
"""

import argparse
import contextlib
import json
import random
import re
import statistics
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
Json = dict[str, Any]


def request(seed: int, prompt_tokens: int, new_tokens: int) -> Json:
    prompt = random.Random(seed).choices(range(256), k=prompt_tokens)
    sampling = {"temperature": 1, "top_k": 40, "seed": seed, "ignore_eos": True, "logprobs": 0}
    return {"prompt": prompt, "max_tokens": new_tokens} | sampling


def ask(url: str, body: Json) -> Json:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"{url}/v1/completions", json.dumps(body).encode()) as response:
        return json.load(response)["choices"][0]


@contextlib.contextmanager
def launched(args: argparse.Namespace, prompt_cache: str, environment: dict[str, str] | None = None) -> Iterator[str]:
    """The address of a new server."""
    command = [args.sluice, "serve", str(args.slab), "--port", "0", "--gpu", "off", "--no-heat", "--draft", "off"]
    command += ["--prompt-cache", prompt_cache, *args.flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, encoding="utf-8", env=environment) as process:
        try:
            assert process.stderr
            log = ""
            while not (address := re.search(r"http://\S+(?=\n)", log)):
                if not (line := process.stderr.readline()):
                    raise SystemExit(log)
                log += line
            yield address[0]
        finally:
            process.terminate()


@contextlib.contextmanager
def server(args: argparse.Namespace) -> Iterator[str]:
    with launched(args, "0") as url:
        ask(url, request(1 << 20, 64, 16))
        yield url


def total_rate(args: argparse.Namespace, clients: int) -> tuple[float, list[Json]]:
    """New tokens a second, with the time of the prompts counted."""
    bodies = [request(seed, args.prompt, args.tokens) for seed in range(args.requests)]
    with server(args) as url, ThreadPoolExecutor(clients) as pool:
        start = time.monotonic()
        replies = list(pool.map(lambda body: ask(url, body), bodies))
        return args.requests * args.tokens / (time.monotonic() - start), replies


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.3g} ({min(values):.3g} to {max(values):.3g})"


def together_against_one_by_one(args: argparse.Namespace) -> None:
    rates: dict[int, list[float]] = {1: [], args.requests: []}
    for turn in range(args.rounds):
        replies = []
        for clients in sorted(rates, reverse=turn % 2 == 1):
            rate, replied = total_rate(args, clients)
            rates[clients].append(rate)
            replies.append(replied)
        if replies[0] != replies[1]:
            raise SystemExit("the replies differ from those that the requests get alone")
    alone, together = rates.values()
    ratios = [many / one for one, many in zip(alone, together, strict=True)]
    print(f"{args.requests} at once: {spread(ratios)} times the rate of one by one, with the same bits")
    print(f"  tokens/s: {spread(together)} against {spread(alone)}", flush=True)


def wait_behind_long(args: argparse.Namespace) -> tuple[float, float]:
    """The seconds of a one-token request that is sent while the long ones run, and of all the long ones."""
    with server(args) as url, ThreadPoolExecutor(args.long) as pool:
        start = time.monotonic()
        pending = [pool.submit(ask, url, request(seed, args.long_prompt, args.tokens)) for seed in range(args.long)]
        time.sleep(args.delay)
        sent = time.monotonic()
        ask(url, request(args.long, args.prompt, 1))
        waited = time.monotonic() - sent
        for reply in pending:
            reply.result()
        return waited, time.monotonic() - start


def short_behind_long(args: argparse.Namespace) -> None:
    timings = [wait_behind_long(args) for _ in range(args.rounds)]
    print(f"one token behind {args.long} long: {spread([short / long for short, long in timings])} of their time")
    print(f"  seconds: {spread([short for short, _ in timings])} against {spread([long for _, long in timings])}")


CASES = {"together": together_against_one_by_one, "behind": short_behind_long}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("slab", type=Path)
    parser.add_argument("flags", nargs="*")
    parser.add_argument("--sluice", default=str(HERE.parent.parent / "build" / "sluice"))
    parser.add_argument("--case", choices=CASES, action="append", help="both unless given")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--requests", type=int, default=8, help="to send at once")
    parser.add_argument("--prompt", type=int, default=8, help="tokens in their prompts, and in the short one's")
    parser.add_argument("--tokens", type=int, default=64, help="in each reply")
    parser.add_argument("--long", type=int, default=16, help="requests that the short one comes behind")
    parser.add_argument("--long-prompt", type=int, default=512, help="tokens in their prompts")
    parser.add_argument("--delay", type=float, default=1, help="seconds by which it comes behind")
    args = parser.parse_intermixed_args()
    for name in args.case or CASES:
        CASES[name](args)


if __name__ == "__main__":
    main()
