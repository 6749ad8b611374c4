#include "runtime/text/reply/parameters.h"

/* References can form circles, and make a small schema a huge one. */
enum { MAX_VISITS = 512, MAX_ITEMS = 1 << 16 };

typedef struct {
    const json_t *root, *value;
    unsigned visits, items; /* the schemas and the items of their lists that it has looked at */
    bool lists_some, lists_key;
} inquiry;

static bool may_go_on(inquiry *self) {
    return self->items++ < MAX_ITEMS;
}

static unsigned type_of(const json_t *value) {
    return json_as_integer(value, &(int64_t){0}) ? TYPE_INTEGER : 1u << json_typeof(value);
}

/* Either may be 0, for "any". */
static unsigned both(unsigned a, unsigned b) {
    return a && b ? a & b : a | b;
}

/* `names` is a type's name, or an array of them. */
static unsigned named_types(inquiry *self, const json_t *names) {
    static const struct {
        const char *name;
        unsigned types;
    } known[] = {{"object", TYPE_OBJECT},   {"array", TYPE_ARRAY}, {"string", TYPE_STRING},
                 {"integer", TYPE_INTEGER}, {"null", TYPE_NULL},   {"number", TYPE_INTEGER | TYPE_FRACTION},
                 {"boolean", TYPE_BOOLEAN}};
    unsigned types = 0;
    for (size_t i = 0; i < json_array_size(names) && may_go_on(self); i++)
        types |= named_types(self, json_array_get(names, i));
    for (size_t i = 0; json_is_string(names) && i < COUNT_OF(known); i++)
        if (string_equal_ignoring_case(json_string_value(names), known[i].name))
            types = known[i].types;
    return types;
}

static unsigned constant_type(const inquiry *self, const json_t *constant) {
    if (!constant)
        return 0;
    bool is_same_number = json_is_number(constant) && json_is_number(self->value) &&
                          json_number_value(constant) == json_number_value(self->value);
    bool counts =
        !self->value || json_is_string(constant) || is_same_number || json_equal(constant, self->value);
    return counts ? type_of(constant) : 0;
}

static unsigned own_types(inquiry *self, const json_t *schema) {
    const json_t *choices = json_member(schema, "enum");
    unsigned constants = constant_type(self, json_object_get(schema, "const"));
    for (size_t i = 0; i < json_array_size(choices) && may_go_on(self); i++)
        constants |= constant_type(self, json_array_get(choices, i));
    unsigned types = both(named_types(self, json_member(schema, "type")), constants);
    bool bounds_text = json_member(schema, "pattern") || json_member(schema, "minLength") ||
                       json_member(schema, "maxLength");
    if (!types && bounds_text)
        types = TYPE_STRING;
    return types && json_is_true(json_member(schema, "nullable")) ? types | TYPE_NULL : types;
}

static unsigned types_in(inquiry *self, const json_t *schema, const marked_text *key);

static unsigned member_types(inquiry *self, const json_t *schema, marked_text key) {
    json_t *properties = json_member(schema, "properties"),
           *patterned = json_member(schema, "patternProperties");
    const json_t *member = json_object_getn(properties, key.bytes, key.size);
    self->lists_some |= json_object_size(properties) > 0;
    self->lists_key |= member != NULL;
    if (member)
        return types_in(self, member, NULL);
    unsigned types = types_in(self, json_member(schema, "additionalProperties"), NULL);
    for (void *entry = json_object_iter(patterned); entry && may_go_on(self);
         entry = json_object_iter_next(patterned, entry))
        types |= types_in(self, json_object_iter_value(entry), NULL);
    return types;
}

static unsigned types_in_any(inquiry *self, const json_t *schemas, const marked_text *key) {
    unsigned types = 0;
    for (size_t i = 0; i < json_array_size(schemas) && may_go_on(self); i++)
        types |= types_in(self, json_array_get(schemas, i), key);
    return types;
}

/* Of the values that the schema describes or, given a key, of that member of theirs. */
static unsigned types_in(inquiry *self, const json_t *schema, const marked_text *key) {
    if (!json_is_object(schema) || self->visits++ >= MAX_VISITS)
        return 0;
    const json_t *parts = json_member(schema, "allOf");
    unsigned types = key ? member_types(self, schema, *key) : own_types(self, schema);
    types = both(
        types, types_in(self, json_follow(self->root, json_string_value(json_member(schema, "$ref"))), key));
    for (size_t i = 0; i < json_array_size(parts) && may_go_on(self); i++)
        types = both(types, types_in(self, json_array_get(parts, i), key));
    types = both(types, types_in_any(self, json_member(schema, "anyOf"), key));
    return both(types, types_in_any(self, json_member(schema, "oneOf"), key));
}

parameter_info parameter_describe(const json_t *parameters, marked_text key, const json_t *value) {
    inquiry asked = {parameters, .value = value};
    unsigned types = types_in(&asked, parameters, &key);
    return (parameter_info){types, asked.lists_key || !asked.lists_some};
}

bool parameter_takes(const json_t *parameters, marked_text key, const json_t *value) {
    unsigned types = parameter_describe(parameters, key, value).types;
    return !json_is_string(value) && (!(types & TYPE_STRING) || types & type_of(value));
}
