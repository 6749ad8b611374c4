"""What is enforced, what is refused, and the limits."""

import json

import pytest
from support import grammars, schemas
from support.schema_cases import CASES, closed, strings


@pytest.mark.parametrize("name", CASES)
def test_the_shapes_of_generators(probe, name):
    schema, valid, invalid = CASES[name]
    judge = grammars.validator(schema)
    assert probe.compile(schema)["notes"] == []
    for value in valid + invalid:
        assert judge.is_valid(value) == probe.accepts(schemas.written(probe.chance, value)) == (value in valid), value
    for text in filter(None, map(probe.wander, range(8))):
        assert judge.is_valid(json.loads(text)), text


@pytest.mark.parametrize("name", schemas.FORMATS)
def test_formats(probe, name):
    schema = {"type": "string", "format": name}
    judge = grammars.validator(schema)
    assert name in judge.format_checker.checkers
    probe.compile(schema)
    for text in schemas.FORMATS[name]:
        assert probe.accepts(json.dumps(text)) == judge.is_valid(text), text
    texts = list(filter(None, (probe.wander(seed, 400) for seed in range(30))))
    assert len(texts) > 5 and all(judge.is_valid(json.loads(text)) for text in texts)


def test_every_spelling_of_a_character_counts_once(probe):
    probe.compile(closed(**{"é/": {"type": "string", "minLength": 2, "maxLength": 2}}))
    for key in ["é/", r"\u00e9\/", r"\u00E9/"]:
        for text in ["🙂你", r"\ud83d\uDE42\n", r"\u0000\"", "\x7f\u2028"]:
            assert probe.accepts(f'{{"{key}":"{text}"}}')
    broken = [b"\xc0\x80", b"\xed\xa0\x80", b"\xf4\x90\x80\x80", b"\xe4\xbd", b"\x80", b"\xff", b"\n", b"\x1f"]
    for text in [*broken, rb"\ud83d", rb"\ude42", rb"\x", rb"\u12", b"", b"ab"]:
        assert not probe.accepts('{"é/":"a'.encode() + text + b'"}'), text


def test_a_letter_is_escaped_only_in_a_free_string(probe):
    probe.compile(closed(a={"type": "string", "maxLength": 1}, b={"enum": ["x<"]}))
    assert probe.accepts(r'{"a":"\u0061","b":"x\u003c"}')
    assert not probe.accepts(r'{"\u0061":"a","b":"x<"}') and not probe.accepts(r'{"a":"a","b":"\u0078<"}')


def test_unicode_properties_and_ecma_classes(probe):
    for pattern, valid, invalid in [
        (r"^\p{Lu}\p{L}+$", "Émile", "émile"),
        (r"^[\p{Script=Han}\d]+\P{L}$", "你好1!", "你好a"),
        (r"^\u{1F642}\ud83d\ude42$", "🙂🙂", "🙂"),
        (r"^\d\w$", "1a", "١é"),
        (r"^[\w-.]+[^]$", "a-.\n", "a/\n"),
        ("^.$", "\x85", "\u2028"),
    ]:
        probe.compile(strings(pattern))
        assert probe.accepts(json.dumps(valid)) and not probe.accepts(json.dumps(invalid)), pattern


def test_a_special_token_is_no_text_and_a_stop_only_ends_a_document(probe):
    tokens = probe.vocabulary
    quote, added = tokens.ids[b'"'], tokens.ids[grammars.ADDED.encode()]
    probe.compile({"type": "string"})
    assert probe.allows([quote, added, quote, tokens.stop])
    assert not probe.allows([quote, tokens.special]) and not probe.allows([quote, tokens.stop])
    assert not probe.allows([tokens.stop]) and not probe.accepts('"" ')


def test_white_space_is_bounded(probe):
    probe.compile({})
    assert probe.accepts('{\r\n\t"a":\n\n' + " " * 64 + "[ 1, 2 ]\n}")
    for text in ["[  1]", "[\n\n\n1]", "[\n" + " " * 65 + "1]", "[1 ,2]", '{"a" :1}']:
        assert not probe.accepts(text)


def test_numbers_read_back_as_they_were_judged(probe):
    probe.compile({"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1})
    assert probe.accepts("0.9999999999999999") and probe.accepts("1e-320")
    for text in ["0." + "9" * 20, "1e-400", "0." + "0" * 400 + "1", "-0"]:
        assert not probe.accepts(text)
    probe.compile({"type": "number", "minimum": 0})
    assert probe.accepts("-0.0") and not probe.accepts("-0.01")
    probe.compile({"type": "number"})
    assert probe.accepts("-12.5E+10") and not probe.accepts("1e309") and not probe.accepts("9" * 400)


UNENFORCED = [
    ("uniqueItems", {"type": "array", "uniqueItems": True}, [1, 1]),
    ("contains", {"contains": {"const": 1}}, []),
    ("not", {"not": {"const": 1}}, 1),
    ("if", {"if": {"const": 1}, "then": False}, 1),
    ("dependentRequired", {"dependentRequired": {"a": ["b"]}}, {"a": 1}),
    ("unevaluatedProperties", {"unevaluatedProperties": False}, {"a": 1}),
    ("minProperties", {"minProperties": 2}, {}),
    ("oneOf", {"oneOf": [{"type": "integer"}, {"minimum": 2}]}, 3),
    ("oneOf", {"oneOf": [{"const": "a"}, {"const": "a"}]}, "a"),
    ("$id", {"$id": "urn:inner", "items": {"$ref": "#"}}, 1),
    ("format", {"format": "regex"}, "("),
    ("multipleOf", {"multipleOf": 0.123456789}, 1),
    ("multipleOf", {"multipleOf": 999983}, 1),
    ("$ref", {"$ref": "other.json#/a"}, 1),
    ("$ref", {"$ref": "#/$defs/missing"}, 1),
    ("$ref", {"$ref": "#/properties/a~1b/items"}, 1),
    ("patternProperties", {"patternProperties": {"(": {}}, "additionalProperties": False}, {"a": 1}),
    ("type", {"type": "float"}, 1),
    ("minLength", {"minLength": -1}, ""),
    ("required", {"required": True}, {}),
    ("properties", {"properties": {"a": 1}}, {"a": 2}),
    *(
        ("pattern", strings(p), "z")
        for p in [r"(a)\1", "(?<=a)b", r"\bz", "(?i)a", "[b-a]", "a{2,1}", "a**", r"\p{No!}"]
    ),
    ("pattern", strings("a.{40}$"), "z"),
]


@pytest.mark.parametrize(("keyword", "part", "value"), UNENFORCED)
def test_what_cannot_be_enforced_is_refused_by_name_or_noted(probe, keyword, part, value):
    schema = closed(**{"a/b": {"type": "array", "items": part}})
    place = f'the schema: "{keyword}" at #/properties/a~1b/items '
    assert probe.refusal(schema).startswith(place + "cannot be enforced: ")
    (note,) = probe.compile(schema, lenient=True)["notes"]
    assert note.startswith(place + "is not enforced: ")
    assert probe.accepts(json.dumps({"a/b": [value]})) and not probe.accepts('{"a/b": 1}')


def test_annotations_are_ignored_and_an_unknown_format_is_noted(probe):
    schema = {"title": "T", "examples": [{"not": 1}], "x-own": {"if": 1}, "type": "string", "format": "path"}
    assert probe.compile(schema)["notes"] == [
        'the schema: "format" at # is not enforced: JSON Schema defines no such format'
    ]
    assert probe.accepts('"anything"')
    assert "offset" in probe.compile(strings(r"^\d\d:\d\d$", format="time"))["notes"][0]
    assert probe.accepts('"09:30"')
    many = closed(**{f"k{i}": {"uniqueItems": True} for i in range(40)})
    assert len(probe.compile(many, lenient=True)["notes"]) == 17


@pytest.mark.parametrize(
    "schema",
    [
        False,
        {"enum": []},
        {"type": "integer", "exclusiveMinimum": 1, "exclusiveMaximum": 2},
        strings("^a{3}$", maxLength=2),
        closed(a={"$ref": "#"}),
        {"type": "object", "required": ["a"], "additionalProperties": False},
    ],
)
def test_a_schema_that_nothing_satisfies_is_refused(probe, schema):
    assert "no value can satisfy it" in probe.refusal(schema)


def chain(link, length):
    parts = {f"d{i}": link({"$ref": f"#/$defs/d{i + 1}"}) for i in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": parts | {f"d{length}": {"type": "null"}}}


HOSTILE = {
    "size": (lambda: {"description": "x" * 2**20}, "the limit is 1"),
    "references": (lambda: chain(lambda inner: inner, 5000), "nests past the limit"),
    "nesting": (lambda: chain(lambda inner: {"items": inner}, 5000), "nests past the limit"),
    "unions": (
        lambda: {"allOf": [{"anyOf": [{"required": [f"a{i}"]}, {"required": [f"b{i}"]}]} for i in range(60)]},
        "past the limit of",
    ),
    "options": (lambda: {"oneOf": [{"required": [str(i)]} for i in range(5000)]}, "past the limit of"),
    "length": (lambda: {"minLength": 10**9}, '"minLength" at #'),
    "counts": (lambda: strings("^((a{1,999}){1,999}){1,999}$"), '"pattern" at #'),
    "assertions": (lambda: strings("((?=a).){999999999}"), "too many times"),
    "groups": (lambda: strings("(" * 100000), "nest too deeply"),
}


@pytest.mark.parametrize("name", HOSTILE)
def test_a_hostile_schema_is_refused(probe, name):
    make, words = HOSTILE[name]
    assert words in probe.refusal(make())


def test_large_honest_schemas_are_taken(probe):
    words = [f"{i * 7919 % 10007:x}-place-{i}" for i in range(3000)]
    probe.compile({"enum": words})
    assert probe.accepts(json.dumps(words[-1])) and not probe.accepts('"0-place-1"')
    probe.compile({"oneOf": [{"const": word, "title": word} for word in words[:1000]]})
    assert probe.accepts(json.dumps(words[999])) and not probe.accepts(json.dumps(words[1000]))
    probe.compile(closed(words[:1000], **{word: {"type": "integer"} for word in words[:1000]}))
    assert probe.accepts(json.dumps({words[3]: 1, words[999]: 2})) and not probe.accepts(json.dumps({words[1000]: 1}))
    probe.compile(chain(lambda inner: {"prefixItems": [inner, inner], "maxItems": 10**12}, 100))
    assert probe.accepts("[[1,[]],[]]")


def test_a_long_reply_outlives_many_caches(probe):
    """Each character of a counted string is a new state."""
    probe.compile({"type": "array", "items": {"type": "string", "maxLength": 30000}})
    ids = probe.vocabulary.cut(b"the quick brown fox jumps over", probe.chance) * 1000
    opening, letter = probe.vocabulary.cut(b'["', probe.chance), probe.vocabulary.ids[b"a"]
    assert probe.must(follow=[*opening, *ids, letter])["allowed"] == len(opening) + len(ids)


def test_ambiguity_does_not_double_with_each_level(probe):
    probe.compile({"anyOf": [{"type": "null"}, *(closed(a={"$ref": "#"}, b={"const": n}) for n in range(3))]})
    assert probe.accepts('{"a":' * 100 + "null" + ',"b":2}' * 100)
    answer = probe.ask(follow=probe.vocabulary.cut(b'{"a":' * 1000, probe.chance))
    assert "the reply nests too deeply" in answer["error"]
    probe.compile({})
    assert probe.accepts("[" * 1000 + "]" * 1000)
