"""Drives grammars through tests/runtime/text/grammar/probe.c, and judges documents with jsonschema."""

import json
import random
import subprocess
from pathlib import Path

STOP, SPECIAL, ADDED = "<|end|>", "<|special|>", "<think>"

# Tokens are cut from this at random, so that they straddle quotes, escapes, characters and brackets.
CORPUS = (
    '{"a": [1, -20.5e+3, true, null], "b": {"c": "x\\"y\\\\z\\n\\u00e9\\ud83d\\ude42"}, "d": [{}, [], ""]}'
    '{\n  "name": "Zoë 你好 🙂",\n  "kind": false,\n\t"at": "2024-02-29T23:59:00Z"\n}'
    '{"a":"abcabc","b":["ann@example.org",10,0.25],"c":{"d":"the quick brown fox jumps over it"}}'
).encode()


def byte_spellings():
    """The character for each byte in a byte-level tokenizer.json."""
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    hidden = [byte for byte in range(256) if byte not in visible]
    return {byte: chr(byte) for byte in visible} | {byte: chr(256 + i) for i, byte in enumerate(hidden)}


def write_tokenizer(path, tokens, added):
    """`tokens` are bytes. `added` says of each further token whether it is special."""
    spellings = byte_spellings()
    vocabulary = {"".join(spellings[byte] for byte in token): i for i, token in enumerate(tokens)}
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    document = {
        "added_tokens": [
            {"id": len(tokens) + i, "content": text, "special": added[text], **flags} for i, text in enumerate(added)
        ],
        "pre_tokenizer": level,
        "decoder": level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }
    Path(path).write_text(json.dumps(document))


class Vocabulary:
    """Every byte, several hundred awkward tokens, and three added ones."""

    def __init__(self, path):
        chance = random.Random(1)
        starts = (chance.randrange(len(CORPUS) - 1) for _ in range(700))
        cuts = {CORPUS[start : start + chance.choice([2, 2, 3, 3, 4, 6, 9, 17, 24])] for start in starts}
        ordinary = [bytes([byte]) for byte in range(256)] + sorted(cuts)
        write_tokenizer(path, ordinary, {ADDED: False, SPECIAL: True, STOP: True})
        self.path = path
        self.tokens = [*ordinary, ADDED.encode(), SPECIAL.encode(), STOP.encode()]
        self.ids = {token: i for i, token in enumerate(self.tokens[:-2])}
        self.special, self.stop = len(self.tokens) - 2, len(self.tokens) - 1

    def cut(self, data, chance):
        """One of the ways to write these bytes in tokens."""
        ids, at = [], 0
        while at < len(data):
            fitting = [data[at:end] for end in range(at + 1, min(at + 25, len(data) + 1)) if data[at:end] in self.ids]
            token = chance.choice([fitting[-1], chance.choice(fitting)])
            ids.append(self.ids[token])
            at += len(token)
        return ids


class Probe:
    def __init__(self, program, *arguments, env=None):
        program = Path(program)
        path = program.parent / "tests/runtime/text/grammar" / f"probe{program.suffix}"
        assert path.exists(), f"{path} is missing; run `make grammar-probe`"
        self.process = subprocess.Popen(
            [path, *arguments], stdin=subprocess.PIPE, stdout=subprocess.PIPE, encoding="utf-8", env=env
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.communicate()
        assert self.process.returncode == 0

    def ask(self, **command):
        print(json.dumps(command), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def must(self, **command):
        answer = self.ask(**command)
        assert "error" not in answer, f"{answer['error']}\n{command}"
        return answer

    def compile(self, schema, **options):
        return self.must(schema=json.dumps(schema), **options)

    def refusal(self, schema, **options):
        return self.ask(schema=json.dumps(schema), **options)["error"]

    def allows(self, ids):
        return self.must(follow=ids)["allowed"] == len(ids)


class TextProbe(Probe):
    """With the vocabulary above, and no model."""

    def __init__(self, program, folder):
        self.vocabulary = Vocabulary(folder / "tokenizer.json")
        self.chance = random.Random(2)
        super().__init__(program, self.vocabulary.path, STOP)

    def accepts(self, text):
        data = text if isinstance(text, bytes) else text.encode()
        return self.allows([*self.vocabulary.cut(data, self.chance), self.vocabulary.stop])

    def wander(self, seed, max_tokens=200, start=()):
        """A document of random tokens that the masks allow, or None if it has not ended."""
        answer = self.must(wander=seed, start=start, max_tokens=max_tokens)
        return b"".join(self.vocabulary.tokens[i] for i in answer["ids"][:-1]).decode() if answer["ended"] else None


def validator(schema):
    import jsonschema

    kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    return kind(schema, format_checker=jsonschema.Draft202012Validator.FORMAT_CHECKER)
