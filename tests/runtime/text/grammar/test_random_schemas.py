"""Generated schemas, patterns and bounds, against jsonschema and Python's own arithmetic and re."""

import itertools
import json
import random
import re
from fractions import Fraction

from support import grammars, models, schemas


def compiled_schemas(probe, count):
    """Those that nothing satisfies come with False."""
    for seed in range(count):
        chance = random.Random(seed)
        schema = schemas.random_schema(chance)
        error = probe.ask(schema=json.dumps(schema)).get("error")
        assert error is None or "no value can satisfy it" in error, f"{error}\n{schema}"
        yield chance, schema, error is None


def test_a_document_is_allowed_just_if_it_is_valid(probe, schema_count):
    verdicts = []
    for chance, schema, is_satisfiable in compiled_schemas(probe, schema_count):
        judge = grammars.validator(schema)
        for _ in range(12):
            value = schemas.without_integral_fractions(schemas.value_near(chance, schema, schema))
            verdicts.append(judge.is_valid(value))
            orders = itertools.islice(schemas.key_orders(value), None if verdicts[-1] else 2)
            allowed = is_satisfiable and any(probe.accepts(schemas.written(chance, order)) for order in orders)
            assert allowed == verdicts[-1], f"{json.dumps(value)}\n{json.dumps(schema)}"
    assert 0.25 < sum(verdicts) / len(verdicts) < 0.75


def test_random_tokens_make_valid_documents_and_meet_no_dead_end(probe, schema_count):
    texts = []
    for _, schema, is_satisfiable in compiled_schemas(probe, schema_count):
        judge = grammars.validator(schema)
        for seed in range(4 if is_satisfiable else 0):
            texts.append(probe.wander(seed))
            assert texts[-1] is None or judge.is_valid(json.loads(texts[-1])), f"{texts[-1]}\n{json.dumps(schema)}"
    assert texts.count(None) < 0.3 * len(texts)


def test_a_model_at_a_high_temperature_writes_valid_documents(sluice, schema_count):
    ended = 0
    with grammars.Probe(sluice.program, models.container(sluice, "llama"), env=sluice.env) as probe:
        for chance, schema, is_satisfiable in compiled_schemas(probe, schema_count // 2):
            if is_satisfiable:
                reply = probe.must(generate="JSON:", seed=chance.getrandbits(32), temperature=2, max_tokens=100)
                ended += reply["ended"]
                assert not reply["ended"] or grammars.validator(schema).is_valid(json.loads(reply["text"])), schema
    assert ended > schema_count // 8


def random_pattern(chance, depth):
    def part():
        return random_pattern(chance, depth - 1)

    def quantifier():
        return chance.choice(["*", "+", "?", "{2}", "{1,2}", "{2,}", "*?"])

    if depth == 0:
        return chance.choice(["a", "b", "c", ".", "[ab]", "[^a]", "\\w", "^", "$", ""])
    return chance.choice(
        [
            lambda: part() + part(),
            lambda: part() + part() + part(),
            lambda: f"(?:{part()}|{part()})",
            lambda: f"({part()}[a-b]{part()}){quantifier()}",
            lambda: f"({part()})?",
            lambda: f"(?{chance.choice('=!')}{part()})",
            part,
        ]
    )()


def test_patterns_match_as_in_python(probe, schema_count):
    texts = ["".join(letters) for size in range(5) for letters in itertools.product("abc", repeat=size)]
    for seed in range(schema_count):
        chance = random.Random(seed)
        pattern = chance.choice(["{}", "^{}$"]).format(random_pattern(chance, 3))
        low, high = chance.choice([(0, 9), (0, 9), (2, 3), (0, 1)])
        strings = {"type": "string", "pattern": pattern, "minLength": low, "maxLength": high}
        probe.compile({"anyOf": [strings, {"type": "null"}]})
        for text in chance.sample(texts[:13], 6) + chance.sample(texts, 10):
            assert probe.accepts(f'"{text}"') == (low <= len(text) <= high and bool(re.search(pattern, text))), strings
        found = json.loads(probe.wander(seed))
        # The two differ on what ends a line.
        assert found is None or re.search("[\n\r\u2028\u2029]", found) or re.search(pattern, found), strings


def random_number(chance):
    digits = "".join(chance.choices("0019", k=chance.randint(0, 3)))
    shape = chance.choice(["{}{}", "{}.{}5", "0.{1}{0}", "{}{}.0", "{}.{}1e-7", "{}{}9.{}1", "{}e+21", "{}.{}0E02"])
    return chance.choice(["", "-"]) + shape.format(chance.choice("159"), digits, digits)


def test_bounds_compare_as_in_python(probe, schema_count):
    comparisons = {
        "minimum": lambda a, b: a >= b,
        "maximum": lambda a, b: a <= b,
        "exclusiveMinimum": lambda a, b: a > b,
        "exclusiveMaximum": lambda a, b: a < b,
    }
    for seed in range(schema_count):
        chance = random.Random(seed)
        keyword, bound = chance.choice(list(comparisons)), chance.choice(["0", *[random_number(chance)] * 9])
        probe.must(schema=f'{{"type": "number", "{keyword}": {bound}}}')
        for text in [bound, "0", *(random_number(chance) for _ in range(14))]:
            assert probe.accepts(text) == comparisons[keyword](json.loads(text), json.loads(bound)), (keyword, bound)


def test_multiples_are_exact(probe):
    chance = random.Random(0)
    for divisor in ["1", "7", "60", "1000", "1024", "0.01", "0.05", "0.125", "1.5"]:
        probe.must(schema=f'{{"type": "number", "multipleOf": {divisor}}}')
        for _ in range(40):
            value = chance.randint(-300, 300) * Fraction(divisor) + chance.choice([0, 0, 1, Fraction(1, 1000)])
            text = f"{float(value):.3f}".rstrip(chance.choice(["0", ""])).rstrip(".")
            assert probe.accepts(text) == (value % Fraction(divisor) == 0), (divisor, text)
