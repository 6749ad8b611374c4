/* Reading a schema into a formula: references, combinations, and lists of values. */
#include "runtime/text/grammar/facet.h"

#include "base/hash.h"

#define BEING_READ UINT32_MAX

/* Takes over a schema that was written here, which may be NULL for lack of memory. */
static term read_derived(schema_compiler *self, json_t *schema) {
    if (json_array_append_new(self->derived, schema) != 0)
        return quota_fail(&self->builder->quota, OUT_OF_MEMORY);
    return schema_formula(self, schema);
}

/* Asks for the memory of a derived schema about so many values. */
static bool may_derive(schema_compiler *self, size_t values) {
    enum { BYTES_PER_VALUE = 1024, STEPS_PER_VALUE = 64 };
    quota *limits = &self->builder->quota;
    uint64_t bytes = (values + 1) * BYTES_PER_VALUE;
    if (!allowance_take(&limits->memory, bytes, NULL))
        return quota_fail(limits, OUT_OF_ROOM);
    self->derived_bytes += bytes;
    return quota_spend(limits, values * STEPS_PER_VALUE);
}

/* ---- enum and const ---- */

/* Only the reference count changes. */
static json_t *constant_schema(const json_t *value) {
    return json_pack("{sO}", "const", (json_t *)value);
}

static json_t *array_schema(const json_t *array) {
    json_t *items = json_array();
    for (size_t i = 0; i < json_array_size(array); i++)
        items = json_with_item(items, constant_schema(json_array_get(array, i)));
    return json_pack("{sssosbsI}", "type", "array", "prefixItems", items, "items", false, "minItems",
                     (json_int_t)json_array_size(array));
}

static json_t *object_schema(json_t *object) {
    json_t *properties = json_object(), *names = json_array();
    for (void *entry = json_object_iter(object); entry; entry = json_object_iter_next(object, entry)) {
        const char *key = json_object_iter_key(entry);
        properties = json_with_members(
            properties, json_pack("{so}", key, constant_schema(json_object_iter_value(entry))));
        names = json_with_item(names, json_string(key));
    }
    return json_pack("{sssososb}", "type", "object", "properties", properties, "required", names,
                     "additionalProperties", false);
}

static term read_container(schema_compiler *self, const json_t *value) {
    if (!may_derive(self, json_array_size(value) + json_object_size(value)))
        return NOTHING;
    return read_derived(self, json_is_array(value) ? array_schema(value) : object_schema((json_t *)value));
}

/* The value of a const, or one of an enum's. */
static const json_t *listed_value(const json_t *listed, bool is_enum, size_t index) {
    return is_enum ? json_array_get(listed, index) : index ? NULL : listed;
}

/* All scalars make one facet. An array or an object becomes the schema that only it satisfies. */
static term read_values(schema_compiler *self, const json_t *schema, const char *keyword, bool is_enum) {
    static const unsigned types[] = {[JSON_STRING] = TYPE_STRING,
                                     [JSON_INTEGER] = TYPE_INTEGER,
                                     [JSON_REAL] = TYPE_INTEGER | TYPE_FRACTION,
                                     [JSON_TRUE] = TYPE_TRUE,
                                     [JSON_FALSE] = TYPE_FALSE,
                                     [JSON_NULL] = TYPE_NULL};
    grammar_builder *builder = self->builder;
    const json_t *listed = json_object_get(schema, keyword), *value;
    if (listed && is_enum && !json_is_array(listed))
        refuse_malformed(self, schema, keyword, "an array");
    if (!listed || (is_enum && !json_is_array(listed)))
        return ANYTHING;

    facet scalars = facet_of_types(0);
    scalars.source = schema;
    scalars.lists_values = true;
    scalars.string_keyword = scalars.number_keyword = keyword;
    size_t mark = term_mark(&builder->patterns);
    for (size_t i = 0; (value = listed_value(listed, is_enum, i)); i++)
        if (json_is_string(value))
            term_push(&builder->patterns, pattern_of_text(builder, json_text(value)));
    scalars.strings = term_any_of(&builder->patterns, mark);
    for (size_t i = 0; (value = listed_value(listed, is_enum, i)) && quota_spend(&builder->quota, 1); i++)
        if (json_is_number(value))
            term_push(&builder->patterns, numbers_compared(builder, EQUAL, value));
    scalars.numbers = term_any_of(&builder->patterns, mark);

    mark = term_mark(&self->formulas);
    for (size_t i = 0; (value = listed_value(listed, is_enum, i)); i++) {
        scalars.types |= types[json_typeof(value)];
        if (json_is_array(value) || json_is_object(value))
            term_push(&self->formulas, read_container(self, value));
    }
    term_push(&self->formulas, scalars.types ? formula_of_facet(self, scalars) : NOTHING);
    return term_any_of(&self->formulas, mark);
}

/* ---- $ref ---- */

static term read_reference(schema_compiler *self, const json_t *schema) {
    if (!json_member(schema, "$ref"))
        return ANYTHING;
    const char *reference = json_string_value(json_member(schema, "$ref"));
    if (reference && strcmp(reference, "#") != 0 && !string_starts_with(reference, "#/")) {
        refuse_keyword(self, schema, "$ref",
                       "only a path within the schema is followed, such as #/$defs/Name");
        return ANYTHING;
    }
    const json_t *target = json_follow(self->schema->root, reference);
    uint32_t known;
    if (!json_is_object(target) && !json_is_boolean(target))
        refuse_malformed(self, schema, "$ref", "the path of a schema that exists");
    else if (number_map_get(&self->read, (uintptr_t)target, &known) && known == BEING_READ)
        refuse_malformed(self, schema, "$ref", "inside an array or an object if it leads back to itself");
    else
        return schema_formula(self, target);
    return ANYTHING;
}

bool refuse_inner_bases(schema_compiler *self, json_t *value) {
    bool refers = json_is_string(json_member(value, "$ref"));
    for (size_t i = 0; i < json_array_size(value); i++)
        refers |= refuse_inner_bases(self, json_array_get(value, i));
    for (void *entry = json_object_iter(value); entry; entry = json_object_iter_next(value, entry))
        refers |= refuse_inner_bases(self, json_object_iter_value(entry));
    const char *base = json_string_value(json_member(value, "$id"));
    if (refers && base && *base != '#' && value != self->schema->root)
        refuse_keyword(self, value, "$id", "references are followed from the root only");
    return refers;
}

/* ---- Combinations ---- */

static term read_list(schema_compiler *self, const json_t *schemas, term (*combine)(term_pool *, size_t)) {
    size_t mark = term_mark(&self->formulas);
    for (size_t i = 0; i < json_array_size(schemas); i++)
        term_push(&self->formulas, schema_formula(self, json_array_get(schemas, i)));
    return schemas ? combine(&self->formulas, mark) : ANYTHING;
}

/* zod writes {"not": {}} for what cannot occur. */
static term read_not(schema_compiler *self, const json_t *schema) {
    const json_t *negated = schema_keyword(self, schema, "not");
    if (json_object_size(negated))
        refuse_keyword(self, schema, "not", "it is not supported");
    return negated && !json_object_size(negated) && !json_is_false(negated) ? NOTHING : ANYTHING;
}

/* OpenAPI's and pydantic's. The property must be there, even if it has a default in each option. */
static term read_discriminator(schema_compiler *self, const json_t *schema) {
    json_t *name = json_member(json_member(schema, "discriminator"), "propertyName");
    if (!json_is_string(name) || !json_member(schema, "oneOf") || !may_derive(self, 1))
        return ANYTHING;
    return read_derived(self, json_pack("{s[O]}", "required", name));
}

/* As in an enum whose values have titles, which may be too long to compare in pairs. */
static bool are_distinct_constants(schema_compiler *self, const json_t *options) {
    number_map seen = {0};
    for (size_t i = 0; i < json_array_size(options); i++) {
        const json_t *constant = json_member(json_array_get(options, i), "const");
        if (json_is_string(constant) || json_is_integer(constant))
            number_map_put(&self->builder->quota, &seen,
                           json_is_string(constant)
                               ? hash_bytes(json_string_value(constant), json_string_length(constant))
                               : (uint64_t)json_integer_value(constant),
                           true);
    }
    bool are_distinct = seen.count == json_array_size(options);
    QUOTA_FREE(&self->builder->quota, seen);
    return are_distinct;
}

static void list_overlaps(schema_compiler *self, const json_t *schema, const json_t *options, term context) {
    term_pool *formulas = &self->formulas;
    quota *limits = &self->builder->quota;
    for (size_t i = 0; i < json_array_size(options) && !limits->failure; i++) {
        term first = term_and(formulas, context, schema_formula(self, json_array_get(options, i)));
        for (size_t k = 0; k < i; k++) {
            overlap pair = {schema,
                            term_and(formulas, first, schema_formula(self, json_array_get(options, k)))};
            (void)QUOTA_APPEND(limits, self->overlaps, pair);
        }
    }
}

static term read_object(schema_compiler *self, const json_t *schema) {
    term_pool *formulas = &self->formulas;
    size_t mark = term_mark(formulas);
    /* Facets are numbered as they are read, and their properties are written in that order. */
    term_push(formulas, read_reference(self, schema));
    term_push(formulas, read_list(self, array_keyword(self, schema, "allOf"), term_all_of));
    facet own;
    if (read_facet(self, schema, &own))
        term_push(formulas, formula_of_facet(self, own));
    term_push(formulas, read_values(self, schema, "enum", true));
    term_push(formulas, read_values(self, schema, "const", false));
    term_push(formulas, read_not(self, schema));
    term_push(formulas, read_list(self, array_keyword(self, schema, "anyOf"), term_any_of));
    term_push(formulas, read_discriminator(self, schema));
    term others = term_all_of(formulas, mark);

    const json_t *options = array_keyword(self, schema, "oneOf");
    term one_of = read_list(self, options, term_any_of);
    if (!are_distinct_constants(self, options))
        list_overlaps(self, schema, options, others);
    return term_and(formulas, others, one_of);
}

term schema_formula(schema_compiler *self, const json_t *schema) {
    enum { STEPS = 200 }; /* for looking up every keyword */
    quota *limits = &self->builder->quota;
    term formula;
    if (!json_is_object(schema))
        return json_is_false(schema) ? NOTHING : ANYTHING;
    if (number_map_get(&self->read, (uintptr_t)schema, &formula))
        return formula == BEING_READ ? ANYTHING : formula;
    if (!quota_spend(limits, STEPS) || self->depth == MAX_SCHEMA_DEPTH)
        return quota_fail(limits, TOO_DEEP);
    number_map_put(limits, &self->read, (uintptr_t)schema, BEING_READ);
    self->depth++;
    formula = read_object(self, schema);
    self->depth--;
    number_map_put(limits, &self->read, (uintptr_t)schema, formula);
    return formula;
}
