"""Random JSON Schemas, and values that satisfy them or nearly do. Only a validator can tell which."""

import itertools
import json

KEYS = ["a", "b", "c", "name", "é", 'q"\\', ""]
NUMBERS = [0, 1, -1, 2, 5, 9, 10, 12, 99, 100, -20, 1000, 0.5, 0.25, -0.75, 2.5, 10.125, 1e-7, 1.5e18, 2**53 - 1]
WORDS = [
    "",
    "a",
    "b",
    "ab",
    "abc",
    "cab",
    "aab",
    "name",
    "é",
    "🙂",
    "你好",
    'q"\\',
    "a\nb",
    "\0",
    "A1",
    "12",
    "<think>",
]
# ECMA-262 and Python's re, which jsonschema uses, agree on these.
PATTERNS = [
    "^a",
    "b",
    "^[a-c]+$",
    "^(ab|c)*$",
    "[0-9]{2}",
    "^[A-Z][0-9]?$",
    "^(?!a)",
    "^[^a]{1,3}$",
    "é|🙂",
    "^(?=.*b)a",
]
FORMATS = {
    "date-time": ["2024-02-29T23:59:00Z", "1999-12-31t01:02:03.25+05:30", "2023-02-29T00:00:00Z", "2024-01-01"],
    "date": ["2000-02-29", "1900-02-29", "2024-04-31", "2024-12-31", "24-1-1"],
    "time": ["23:59:59Z", "00:00:00.5-08:00", "24:00:00Z", "12:00:00"],
    "duration": ["P1Y2M3DT4H5M6S", "PT36H", "P2W", "P", "1D"],
    "email": ["ann@example.org", "a.b+c@x-y.co.uk", "ann"],
    "hostname": ["example.org", "localhost", "-a.org", "a..b"],
    "ipv4": ["192.0.2.1", "255.255.255.0", "256.0.0.1", "1.2.3", "01.2.3.4"],
    "ipv6": ["::", "2001:db8::1", "1:2:3:4:5:6:7:8", "::ffff:192.0.2.1", "1::2::3", "1:2:3:4:5:6:7"],
    "uuid": ["123e4567-e89b-12d3-A456-426614174000", "123e4567e89b12d3a456426614174000"],
    "uri": ["https://u@example.org:80/a%20b?q=1#f", "urn:x:y", "http://[2001:db8::1]/", "/a", "http://a b"],
}


def some(chance, **options):
    """Each keyword with a chance of one in three."""
    return {keyword: make() for keyword, make in options.items() if chance.random() < 1 / 3}


def random_string_schema(chance):
    if chance.random() < 0.3:
        return {"type": "string", "format": chance.choice(list(FORMATS))} | some(chance, maxLength=lambda: 36)
    return {"type": "string"} | some(
        chance,
        minLength=lambda: chance.randint(0, 3),
        maxLength=lambda: chance.choice([1, 2, 3, 5, 16, 20]),
        pattern=lambda: chance.choice(PATTERNS),
    )


def random_number_schema(chance):
    low, high = sorted(chance.sample(NUMBERS, 2))
    bounds = {chance.choice(["minimum", "exclusiveMinimum"]): low, chance.choice(["maximum", "exclusiveMaximum"]): high}
    schema = {"type": chance.choice(["integer", "number"])} | {k: v for k, v in bounds.items() if chance.random() < 0.6}
    return schema | ({"multipleOf": chance.choice([2, 3, 10, 0.25])} if chance.random() < 0.2 else {})


def random_array_schema(chance, inner):
    return {"type": "array", "items": inner()} | some(
        chance,
        minItems=lambda: chance.randint(0, 2),
        maxItems=lambda: chance.randint(1, 3),
        prefixItems=lambda: [inner() for _ in range(chance.randint(1, 2))],
    )


def random_object_schema(chance, inner):
    keys = chance.sample(KEYS, chance.randint(0, 3))
    schema = {
        "type": "object",
        "properties": {key: inner() for key in keys},
        "required": [key for key in keys if chance.random() < 0.6],
        "additionalProperties": chance.choice([False, False, True, inner()]),
    }
    if chance.random() < 0.3:
        schema |= some(
            chance,
            patternProperties=lambda: {chance.choice(PATTERNS): inner()},
            propertyNames=lambda: {"maxLength": 3},
            minProperties=lambda: 1,
            maxProperties=lambda: chance.randint(1, 2),
        )
    return schema


def random_part(chance, depth, may_refer):
    """A reference is only made inside an array or an object, where it can recur."""

    def inner():
        return random_part(chance, depth - 1, True)

    def beside():
        return random_part(chance, depth - 1, may_refer)

    leaves = [
        lambda: random_string_schema(chance),
        lambda: random_string_schema(chance),
        lambda: random_number_schema(chance),
        lambda: random_number_schema(chance),
        lambda: {"type": chance.sample(["null", "boolean", "integer", "string"], 2), "description": "either"},
        lambda: {"enum": [random_value(chance, 1) for _ in range(3)]},
        lambda: {"const": random_value(chance, 1)},
        lambda: {"$ref": chance.choice(["#", "#/$defs/Part"])} if may_refer else {},
    ]
    branches = [
        lambda: random_array_schema(chance, inner),
        lambda: random_object_schema(chance, inner),
        lambda: random_object_schema(chance, inner),
        lambda: random_object_schema(chance, inner),
        lambda: {"anyOf": [beside(), beside()]},
        lambda: {"oneOf": [random_number_schema(chance), random_array_schema(chance, inner)]},
        lambda: {"allOf": [make(chance, inner) for make in [chance.choice(CONTAINERS)] * 2]},
    ]
    return chance.choice(branches if depth > 0 and chance.random() < 0.4 * depth else leaves)()


CONTAINERS = [random_array_schema, random_object_schema]


def random_schema(chance):
    return random_part(chance, 2, False) | {"$defs": {"Part": random_part(chance, 1, False)}}


def random_value(chance, depth):
    kind = chance.randrange(5 if depth else 3)
    if kind == 3:
        return [random_value(chance, depth - 1) for _ in range(chance.randint(0, 2))]
    if kind == 4:
        return {key: random_value(chance, depth - 1) for key in chance.sample(KEYS, chance.randint(0, 2))}
    return chance.choice([NUMBERS, WORDS, [None, True, False]][kind])


def value_near(chance, schema, root, depth=4):
    def inner(part):
        return value_near(chance, part, root, depth - 1)

    if not isinstance(schema, dict) or depth == 0 or chance.random() < 0.04:
        return random_value(chance, 1)
    if "$ref" in schema:
        return inner(root if schema["$ref"] == "#" else root["$defs"]["Part"])
    for keyword in ["anyOf", "oneOf", "allOf"]:
        if keyword in schema:
            return value_near(chance, chance.choice(schema[keyword]), root, depth)
    if "enum" in schema or "const" in schema:
        return chance.choice(schema.get("enum") or [schema["const"]])
    kind = schema.get("type")
    if kind == "string":
        return chance.choice(FORMATS.get(schema.get("format"), WORDS))
    if kind in ("integer", "number"):
        return chance.choice(NUMBERS + [v for k, v in schema.items() if "imum" in k] * 4) + chance.choice([0, 0, 1, -1])
    if kind == "array":
        return [
            inner(part) for part in [*schema.get("prefixItems", []), *[schema["items"]] * 4][: chance.randint(0, 4)]
        ]
    if kind == "object":
        named = {key: inner(part) for key, part in schema["properties"].items() if chance.random() < 0.85}
        other = {chance.choice(KEYS): inner(schema["additionalProperties"])} if chance.random() < 0.3 else {}
        return named | other
    return random_value(chance, 1)


def key_orders(value):
    """The value with its keys in every order, beginning with the one that it has. There may be very many."""
    if isinstance(value, list) and value:
        yield from ([first, *rest] for first in key_orders(value[0]) for rest in key_orders(value[1:]))
    elif isinstance(value, dict):
        for keys in itertools.permutations(value):
            yield from (dict(zip(keys, values, strict=True)) for values in key_orders([value[key] for key in keys]))
    else:
        yield value


def without_integral_fractions(value):
    """An integer is written without a point, so 2.0 is tried as 2."""
    return json.loads(json.dumps(value), parse_float=lambda t: int(float(t)) if float(t).is_integer() else float(t))


def written(chance, value):
    """As some JSON library would write it."""
    layout = chance.choice([{}, {"separators": (",", ":")}, {"indent": 2}, {"indent": "\t"}])
    return json.dumps(value, ensure_ascii=chance.random() < 0.5, **layout)
