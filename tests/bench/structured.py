#!/usr/bin/env python3
"""Sample replies to generated schemas from a trained model, and judge each that ends with jsonschema.

    structured.py granite.slab                  # 1,000 replies at a temperature of 1.5
    structured.py granite.slab --drafts         # instead: what drafting the forced text saves

It goes through `sluice serve`, and needs the packages of tests/requirements/test.txt; --drafts also needs pydantic.
"""

import argparse
import collections
import itertools
import json
import random
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from conftest import Sluice
from support import grammars, schemas
from support.serving import TEXT, Server, serving

CHOICES, TOGETHER = 4, 4
PROMPT = "A short JSON value:"


def request(schema: dict[str, Any], **settings: Any) -> dict[str, Any]:
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "value", "schema": schema}}, **settings}


def ask(server: Server, body: dict[str, Any]) -> list[dict[str, Any]]:
    """The choices, however long they take; none for a schema that nothing satisfies."""
    with server.start(TEXT, body) as connection:
        connection.sock.settimeout(None)
        answer = json.loads(connection.getresponse().read())
    assert "choices" in answer or "no value can satisfy it" in answer["error"]["message"], answer
    return answer.get("choices", [])


def replies(server: Server, temperature: float, max_tokens: int) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """A schema and a choice, without end."""
    settings = {"prompt": PROMPT, "n": CHOICES, "temperature": temperature, "top_k": 0, "top_p": 1}
    for first in itertools.count(step=TOGETHER):
        batch = [schemas.random_schema(random.Random(first + i)) for i in range(TOGETHER)]
        bodies = [request(one, seed=first + i, max_tokens=max_tokens, **settings) for i, one in enumerate(batch)]
        with ThreadPoolExecutor(TOGETHER) as pool:
            answers = list(pool.map(ask, [server] * TOGETHER, bodies))
        yield from ((schema, choice) for schema, choices in zip(batch, answers, strict=True) for choice in choices)


def judge_replies(sluice: Sluice, options: argparse.Namespace) -> None:
    counts: collections.Counter[str] = collections.Counter()
    with serving(sluice, options.model, "--parallel", CHOICES * TOGETHER) as server:
        for schema, choice in itertools.islice(replies(server, options.temp, options.max_tokens), options.count):
            if choice["finish_reason"] != "stop":
                counts["cut off"] += 1
            elif grammars.validator(schema).is_valid(json.loads(choice["text"])):
                counts["valid"] += 1
            else:
                counts["INVALID"] += 1
                print(choice["text"], json.dumps(schema), sep="\n")
            print(counts.total(), dict(counts), end="\r", file=sys.stderr)
    print(", ".join(f"{counts[verdict]} {verdict}" for verdict in ("valid", "INVALID", "cut off")))
    sys.exit(counts["INVALID"] > 0)


def count_passes(sluice: Sluice, options: argparse.Namespace) -> None:
    """The prompt does not hold the schema, so lookup alone would find little."""
    from support.pydantic_documents import Order

    prompt = "Invent an order for two books, as JSON."
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump(Order.model_json_schema(), file)
        file.flush()
        flags = ["--schema", file.name, "--temp", 0, "-n", options.max_tokens, "--threads", 1]
        runs = {mode: sluice("run", options.model, "-p", prompt, *flags, "--draft", mode) for mode in ("off", "lookup")}
    assert runs["off"].stdout == runs["lookup"].stdout
    print(runs["off"].stdout)
    for mode, run in runs.items():
        print(f"--draft {mode}: {run.stderr.strip()}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--sluice", default="build/sluice")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--temp", type=float, default=1.5)
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--drafts", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache:
        (count_passes if options.drafts else judge_replies)(Sluice(options.sluice, cache), options)


if __name__ == "__main__":
    main()
