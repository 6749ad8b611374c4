"""Schemas in the shapes that generators write, each with valid values and invalid ones."""

SAFE = {"type": "integer", "minimum": -(2**53 - 1), "maximum": 2**53 - 1}  # zod's integer
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}


def closed(optional=(), **properties):
    required = [key for key in properties if key not in optional]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def strings(pattern, **more):
    return {"type": "string", "pattern": pattern, **more}


def animal(kind, **more):
    return {"type": "object", "properties": {"kind": {"const": kind}, **more}}


CASES = {
    "optional and nullable keys": (
        closed(["b"], a={"anyOf": [SAFE, {"type": "null"}]}, b={"type": ["string", "null"], "default": "x"}),
        [{"a": 2**53 - 1}, {"a": None, "b": "x"}],
        [{}, {"a": 2**53}, {"a": 1.5}, {"a": 1, "c": 1}],
    ),
    "recursion through the root": (
        closed(name={"type": "string"}, children={"type": "array", "items": {"$ref": "#"}}),
        [{"name": "a", "children": [{"name": "b", "children": []}]}],
        [{"name": "a", "children": [{}]}],
    ),
    "a reference to a sibling": (
        DRAFT_7 | closed(**{"a/b c": SAFE, "d": {"$ref": "#/properties/a~1b%20c"}}),
        [{"a/b c": 1, "d": 2}],
        [{"a/b c": 1, "d": "2"}],
    ),
    "keywords beside a reference": (
        {"$ref": "#/definitions/S", "maxLength": 2, "definitions": {"S": {"type": "string", "minLength": 1}}},
        ["a", "🙂é"],
        ["", "abc"],
    ),
    "a branch that never ends": (
        {"anyOf": [closed(next={"$ref": "#/anyOf/0"}), {"type": "null"}]},
        [None],
        [{"next": None}, {}],
    ),
    "undefined": ({"anyOf": [{"not": {}}, {"type": "string"}]}, ["a"], [None, 1]),
    "a tuple": (
        {"type": "array", "prefixItems": [{"type": "string"}, SAFE], "items": {"type": "null"}, "minItems": 2},
        [["a", 1], ["a", 1, None]],
        [["a"], [1, "a"], ["a", 1, 1]],
    ),
    "a tuple of draft 7": (
        DRAFT_7 | {"type": "array", "items": [{"type": "string"}, SAFE], "additionalItems": False},
        [[], ["a", 1]],
        [["a", 1, 1], [1]],
    ),
    "bounds of draft 4": (
        {"$schema": "http://json-schema.org/draft-04/schema#", "minimum": 1, "exclusiveMinimum": True, "maximum": 2},
        [1.5, 2, "any other type"],
        [1, 2.5],
    ),
    "a record": (
        {"type": "object", "propertyNames": {"enum": ["x", "y"]}, "additionalProperties": SAFE, "required": ["x"]},
        [{"x": 1}, {"x": 1, "y": 2}],
        [{"y": 1}, {"x": 1, "z": 2}, {"x": "1"}],
    ),
    "a declared key among others": (
        {"properties": {"ab": {"type": "null"}}, "additionalProperties": SAFE},
        [{"ab": None, "a": 1, "abc": 2}],
        [{"ab": 1}, {"a": 1, "ab": 1}],
    ),
    "an intersection": (
        {"allOf": [{"properties": {"a": SAFE}, "required": ["a"]}, {"properties": {"a": {"minimum": 5}, "b": SAFE}}]},
        [{"a": 5, "b": 1}],
        [{"a": 4}, {"b": 1}, {"a": 5, "b": "1"}],
    ),
    "a union told by a constant": (
        {"oneOf": [animal("cat", lives=SAFE) | {"required": ["kind"]}, animal("dog") | {"required": ["kind"]}]},
        [{"kind": "cat", "lives": 9}, {"kind": "dog", "lives": "one"}],
        [{"kind": "cat", "lives": "nine"}, {"kind": "cow"}, {}],
    ),
    "a discriminator with defaults": (
        {"oneOf": [animal("cat"), animal("dog")], "discriminator": {"propertyName": "kind"}},
        [{"kind": "cat"}],
        [{}],
    ),
    "constants of every type": (
        {"enum": ["a", 1, 2.5, None, True, [1, "b"], {"k": [None]}]},
        ["a", 1, 2.5, None, True, [1, "b"], {"k": [None]}],
        ["b", 2, False, [1], [1, "b", 1], {"k": []}, {}],
    ),
    "an address with lookaheads": (
        strings(r"^(?!\.)(?!.*\.\.)[\w.+-]*[\w+-]@([a-z0-9][a-z0-9-]*\.)+[a-z]{2,}$", format="email"),
        ["a.b@example.org"],
        [".a@example.org", "a..b@example.org", "a@example.o", "a!@example.org"],
    ),
    "a length by lookahead": (strings(r"^(?=.{3,5}$)[a-z]+(\.[a-z]+)*$"), ["a.b", "abcde"], ["ab", "abc.de", "ab."]),
    "a decimal": (strings(r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"), ["-0.5", "12."], ["", "-.", "1.2.3"]),
    "several patterns": (
        {"type": "string", "allOf": [{"pattern": "^ab.*"}, {"pattern": ".*yz$"}], "maxLength": 5},
        ["abyz", "ab-yz"],
        ["ab--yz", "abz"],
    ),
    "an optional end": (strings("(cb((aba)?)?){1,2}"), ["cbbc", "xcb"], ["bc"]),
    "a lookahead in a loop": (strings("^(?:(?!ab).)*$"), ["", "ba", "aac"], ["ab", "cabc"]),
    "lengths that a pattern skips": (strings("^(aa)+$", minLength=3, maxLength=5), ["aaaa"], ["aa", "aaa", "a" * 6]),
    "classes and escapes": (
        strings(r"^[\w\-.\]][^\s\d]\x41\u00e9\/(?P<n>x){}$"),
        ["]éAé/x{}", "-🙂Aé/x{}"],
        ["a Aé/x{}", "a1Aé/x{}"],
    ),
    "the widest numbers": (
        {"type": "number", "exclusiveMinimum": 0, "maximum": 1.7976931348623157e308},
        [5e-324, 1e307, 10**30],
        [0, -1e-9],
    ),
}
