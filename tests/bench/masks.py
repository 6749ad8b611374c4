#!/usr/bin/env python3
"""Time a grammar's token masks on a real vocabulary, beside llguidance's.

    masks.py tokenizer.json '<|im_end|>'
    masks.py ggml-vocab-gemma-4.gguf '<eos>'     # one of llama.cpp's; it leaves a .json beside it, to use next time

It needs `make grammar-probe`, and the packages of tests/requirements/reference.txt. Both engines follow the same
tokens on one thread, from a newly compiled grammar. A time is that of one mask and of taking the token after it, and
the least of three runs.
"""

import argparse
import json
import re
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import llguidance
import llguidance.numpy

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from support.grammars import Probe
from support.pydantic_documents import DOCUMENTS, PROSE

Times = tuple[float, list[float]]  # of compiling, and of each token

RUNS = 3
CONTROL, USER_DEFINED = 3, 4  # GGUF's kinds of added token


def tokenizer_from_gguf(path: Path) -> Path:
    """For a vocabulary that writes a space as ▁, and has a token for each byte."""
    import gguf

    fields = gguf.GGUFReader(path).fields
    tokens, kinds, merges = (fields[f"tokenizer.ggml.{key}"].contents() for key in ("tokens", "token_type", "merges"))
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    to_space = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    document = {
        "added_tokens": [
            {"id": i, "content": tokens[i], "special": kind == CONTROL, **flags}
            for i, kind in enumerate(kinds)
            if kind == CONTROL or (kind == USER_DEFINED and tokens[i].startswith("<"))
        ],
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        "decoder": {"type": "Sequence", "decoders": [to_space, {"type": "ByteFallback"}, {"type": "Fuse"}]},
        "model": {
            "type": "BPE",
            "byte_fallback": True,
            "vocab": {token: i for i, token in enumerate(tokens)},
            "merges": [merge.split(" ") for merge in merges],
        },
    }
    path.with_suffix(".json").write_text(json.dumps(document))
    return path.with_suffix(".json")


def time_sluice(probe: Probe, command: dict[str, Any], ids: list[int]) -> Times:
    return probe.must(**command)["seconds"], probe.must(follow=ids)["seconds"]


def time_llguidance(tokenizer: llguidance.LLTokenizer, grammar: str, ids: list[int]) -> Times:
    """No times if it refuses the grammar or the document."""
    mask = llguidance.numpy.allocate_token_bitmask(1, tokenizer.vocab_size)
    start = time.perf_counter()
    matcher = llguidance.LLMatcher(tokenizer, grammar, log_level=0)
    compiling, seconds = time.perf_counter() - start, []
    for token in ids:
        start = time.perf_counter()
        matcher.unsafe_compute_mask_ptr(mask.ctypes.data, mask.nbytes)
        matcher.consume_token(token)
        seconds.append(time.perf_counter() - start)
    return compiling, [] if matcher.is_error() else seconds


def least(runs: list[Times]) -> Times:
    return min(run[0] for run in runs), [min(times) for times in zip(*(run[1] for run in runs), strict=True)]


def figures(seconds: list[float]) -> str:
    if not seconds:
        return f"{'refused':>26}"
    ranked = sorted(seconds)
    chosen = statistics.median(ranked), statistics.mean(ranked), ranked[len(ranked) * 99 // 100]
    return " ".join(f"{1e6 * figure:8.0f}" for figure in chosen)


def cases() -> dict[str, tuple[dict[str, Any], str, str]]:
    """What each engine compiles, and a text."""
    found = {}
    for name, document in DOCUMENTS.items():
        schema = json.dumps(type(document).model_json_schema())
        grammar = llguidance.LLMatcher.grammar_from_json_schema(schema)
        found[name] = {"schema": schema}, grammar, document.model_dump_json(indent=2)
    schema = json.dumps({"type": "string", "pattern": "^[A-Za-z ,.]{1,400}$"})
    letters = json.dumps(re.sub("[^A-Za-z ,.]", "", PROSE)[:400])
    found["pattern"] = {"schema": schema}, llguidance.LLMatcher.grammar_from_json_schema(schema), letters
    reasoning = 'start: text %json {"type": "object"}\ntext[lazy]: /(.|\\n)*<\\/reasoning>/'
    found["reasoning"] = (
        {"schema": '{"type": "object"}', "after": "</reasoning>"},
        reasoning,
        PROSE[:2000] + "</reasoning>{}",
    )
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("vocabulary", type=Path)
    parser.add_argument("stop_token")
    parser.add_argument("--sluice", default="build/sluice")
    options = parser.parse_args()
    path = tokenizer_from_gguf(options.vocabulary) if options.vocabulary.suffix == ".gguf" else options.vocabulary
    added = {token["content"]: token["id"] for token in json.loads(path.read_bytes())["added_tokens"]}
    tokenizer = llguidance.LLTokenizer(str(path), eos_token=added[options.stop_token])

    with Probe(options.sluice, path, options.stop_token) as probe:
        first = probe.compile({})
        print(f"{tokenizer.vocab_size} tokens; the first grammar, with the trie, took {1e3 * first['seconds']:.0f} ms")
        print(f"a generation may take {first['generation_bytes'] / 2**20:.1f} MiB; times are in microseconds")
        columns = " ".join(f"{word:>8}" for word in ("compile", "median", "mean", "99%"))
        print(f"{'':18} {'Sluice':>35}   {'llguidance':>35}\n{'':11} {'tokens':>6} {columns}   {columns}")
        all_ours, all_theirs = [], []
        for name, (command, grammar, text) in cases().items():
            ids = tokenizer.tokenize_str(text)
            compiling, ours = least([time_sluice(probe, command, ids) for _ in range(RUNS)])
            assert len(ours) == len(ids), f"token {len(ours)} of {name} is masked"
            their_compiling, theirs = least([time_llguidance(tokenizer, grammar, ids) for _ in range(RUNS)])
            print(
                f"{name:11} {len(ids):6} {1e6 * compiling:8.0f} {figures(ours)}"
                f"   {1e6 * their_compiling:8.0f} {figures(theirs)}"
            )
            all_ours += ours
            all_theirs += theirs
        print(f"{'all':11} {len(all_ours):6} {'':8} {figures(all_ours)}   {'':8} {figures(all_theirs)}")


if __name__ == "__main__":
    main()
