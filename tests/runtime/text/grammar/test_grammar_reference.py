"""Schemas from pydantic itself, and masks beside llguidance's."""

import collections
import itertools
import json
import random
import re

import pytest
from support import grammars, schemas

pytestmark = pytest.mark.reference


def test_the_schemas_of_pydantic(probe):
    from support.pydantic_documents import DOCUMENTS

    ended = 0
    for document in DOCUMENTS.values():
        schema = type(document).model_json_schema()
        assert probe.compile(schema)["notes"] == []
        for options in [{}, {"indent": 2}]:
            assert probe.accepts(document.model_dump_json(**options))
        for text in filter(None, (probe.wander(seed, 2000) for seed in range(30))):
            assert grammars.validator(schema).is_valid(json.loads(text)), text
            ended += 1
    assert ended > 100


def set_bits(mask):
    return {i for i in range(mask.bit_length()) if mask >> i & 1}


def allowed_by(matcher):
    return set_bits(int.from_bytes(matcher.compute_bitmask(), "little"))


def finish_with(matcher, vocabulary, ids, chance):
    """The text of `ids`, which llguidance has taken, and of random tokens after them. None if it does not end."""
    while len(ids) < 300 and not matcher.is_error() and not matcher.is_accepting():
        allowed = sorted(allowed_by(matcher))
        closing = [i for i in allowed if vocabulary.tokens[i] in (b'"', b"]", b"}", b",")]
        ids = [*ids, chance.choice(closing if closing and chance.random() < 0.5 else allowed)]
        matcher.consume_token(ids[-1])
    return b"".join(vocabulary.tokens[i] for i in ids if i != vocabulary.stop) if matcher.is_accepting() else None


def why_only_ours(probe, judge, ids):
    text = probe.wander(0, 300, ids) if ids[-1] != probe.vocabulary.stop else None
    assert text is None or judge.is_valid(json.loads(text)), text
    return "only Sluice: " + ("a valid document" if text else "no end found")


def scalars(value):
    if not isinstance(value, dict | list):
        return [value]
    return [*itertools.chain(*map(scalars, [*value, *value.values()] if isinstance(value, dict) else value))]


def stated_limit(scalar):
    """Of those in docs/structured.md."""
    if isinstance(scalar, int | float):
        return "a number of 20 digits or more" if abs(scalar) >= 1e20 else None
    if re.search(r"@(\[.*\]|[^.]+)$", scalar or ""):
        return "an email address without a dotted domain"
    return "a zero character" if "\0" in (scalar or "") else None


def why_only_theirs(probe, judge, text):
    if text is None:
        return "only llguidance: no end found"
    value = schemas.without_integral_fractions(json.loads(text))
    if not judge.is_valid(value):
        return "only llguidance: an invalid document"
    if any(probe.accepts(json.dumps(order)) for order in itertools.islice(schemas.key_orders(value), 50)):
        return "only llguidance: another spelling of an allowed value"
    reason = next(filter(None, map(stated_limit, scalars(value))), None)
    assert reason, f"{text}\n{json.dumps(judge.schema)}"
    return f"only llguidance: {reason}"


def test_each_difference_from_llguidance_has_a_reason(probe, schema_count):
    """A token that only one allows is followed to the end of a document, which jsonschema then judges."""
    import llguidance

    vocabulary, counts = probe.vocabulary, collections.Counter()
    tokenizer = llguidance.LLTokenizer(str(vocabulary.path), eos_token=vocabulary.stop)
    # It takes every added token for a special one.
    ordinary = set(range(vocabulary.ids[grammars.ADDED.encode()])) | {vocabulary.stop}
    for seed in range(schema_count):
        chance = random.Random(seed)
        schema = schemas.random_schema(chance)
        matcher = llguidance.LLMatcher(tokenizer, llguidance.LLMatcher.grammar_from_json_schema(schema), log_level=0)
        if "error" in probe.ask(schema=json.dumps(schema)) or matcher.is_error():
            counts["schemas that one refuses"] += 1
            continue
        judge, text = grammars.validator(schema), probe.wander(seed)
        ids = vocabulary.cut(json.dumps(json.loads(text or "0"), ensure_ascii=False).encode(), chance)[:40]
        for at, mask in enumerate(probe.must(follow=ids, masks=True)["masks"]):
            ours, theirs = set_bits(int(mask, 16)) & ordinary, allowed_by(matcher) & ordinary
            counts.update({"masks": 1, "bits": len(ordinary), "bits that differ": len(ours ^ theirs)})
            if ours - theirs:
                counts[why_only_ours(probe, judge, [*ids[:at], chance.choice(sorted(ours - theirs))])] += 1
            if theirs - ours:
                other, token = matcher.deep_copy(), chance.choice(sorted(theirs - ours))
                other.consume_token(token)
                counts[why_only_theirs(probe, judge, finish_with(other, vocabulary, [*ids[:at], token], chance))] += 1
            if ids[at] not in ours & theirs:
                break
            matcher.consume_token(ids[at])
    print(*(f"{count:9} {name}" for name, count in sorted(counts.items())), sep="\n")
    assert counts["masks"] > 3 * schema_count
