/* The keywords that constrain a value of one type, read into a facet. Those that are not named here or in
 * facet.c are annotations. */
#include <math.h>

#include "runtime/text/grammar/facet.h"

enum { MAX_COUNT = 1000 * 1000 * 1000 }; /* no reply gets there */

/* ---- Values of the right kind ---- */

static bool is_schema(const json_t *value) {
    return json_is_object(value) || json_is_boolean(value);
}

/* The keyword's value, or NULL. One that is there but not right is refused. */
static const json_t *checked(schema_compiler *self, const json_t *schema, const char *keyword, bool is_right,
                             const char *expected) {
    const json_t *value = json_member(schema, keyword);
    if (value && !is_right)
        refuse_malformed(self, schema, keyword, expected);
    return is_right ? value : NULL;
}

const json_t *schema_keyword(schema_compiler *self, const json_t *schema, const char *keyword) {
    return checked(self, schema, keyword, is_schema(json_member(schema, keyword)), "a schema");
}

const json_t *object_keyword(schema_compiler *self, const json_t *schema, const char *keyword) {
    json_t *object = json_member(schema, keyword);
    bool is_right = json_is_object(object);
    for (void *entry = json_object_iter(object); entry; entry = json_object_iter_next(object, entry))
        is_right &= is_schema(json_object_iter_value(entry));
    return checked(self, schema, keyword, is_right, "an object of schemas");
}

const json_t *array_keyword(schema_compiler *self, const json_t *schema, const char *keyword) {
    const json_t *array = json_member(schema, keyword);
    bool is_right = json_is_array(array);
    for (size_t i = 0; i < json_array_size(array); i++)
        is_right &= is_schema(json_array_get(array, i));
    return checked(self, schema, keyword, is_right, "an array of schemas");
}

static const json_t *string_keyword(schema_compiler *self, const json_t *schema, const char *keyword) {
    return checked(self, schema, keyword, json_is_string(json_member(schema, keyword)), "a string");
}

static const json_t *number_keyword(schema_compiler *self, const json_t *schema, const char *keyword) {
    return checked(self, schema, keyword, json_is_number(json_member(schema, keyword)), "a number");
}

static count_range read_counts(schema_compiler *self, const json_t *schema, const char *least,
                               const char *most) {
    const char *keywords[] = {least, most};
    uint32_t counts[] = {0, UNBOUNDED};
    for (size_t i = 0; i < COUNT_OF(keywords); i++) {
        const json_t *value = json_member(schema, keywords[i]);
        double count = json_is_number(value) ? json_number_value(value) : -1;
        if (checked(self, schema, keywords[i], count >= 0 && count == floor(count), "a count"))
            counts[i] = count < MAX_COUNT ? (uint32_t)count : i ? UNBOUNDED : MAX_COUNT;
    }
    return (count_range){counts[0], counts[1]};
}

/* ---- Types ---- */

static unsigned types_named(const json_t *name) {
    static const struct {
        const char *name;
        unsigned types;
    } known[] = {{"null", TYPE_NULL},       {"boolean", TYPE_TRUE | TYPE_FALSE},
                 {"integer", TYPE_INTEGER}, {"number", TYPE_INTEGER | TYPE_FRACTION},
                 {"string", TYPE_STRING},   {"array", TYPE_ARRAY},
                 {"object", TYPE_OBJECT}};
    for (size_t i = 0; json_is_string(name) && i < COUNT_OF(known); i++)
        if (marked_is(json_text(name), known[i].name))
            return known[i].types;
    return 0;
}

static unsigned read_types(schema_compiler *self, const json_t *schema) {
    const json_t *names = json_member(schema, "type");
    unsigned types = types_named(names);
    bool is_right = types || json_array_size(names);
    for (size_t i = 0; i < json_array_size(names); i++) {
        types |= types_named(json_array_get(names, i));
        is_right &= types_named(json_array_get(names, i)) != 0;
    }
    const char *expected = "null, boolean, integer, number, string, array or object, or a list of those";
    return checked(self, schema, "type", is_right, expected) ? types : ALL_TYPES;
}

/* ---- Strings ---- */

static void narrow_strings(schema_compiler *self, facet *into, term pattern, const char *keyword) {
    into->strings = term_and(&self->builder->patterns, into->strings, pattern);
    into->string_keyword = keyword;
}

static void read_pattern(schema_compiler *self, const json_t *schema, facet *into) {
    const json_t *source = string_keyword(self, schema, "pattern");
    const char *problem = NULL;
    term pattern = source ? regex_search(self->builder, json_text(source), &problem) : ANYTHING;
    if (problem)
        refuse_keyword(self, schema, "pattern", problem);
    else if (source)
        narrow_strings(self, into, pattern, "pattern");
}

static bool is_empty(grammar_builder *builder, term pattern) {
    term spelled;
    return spell_pattern(builder, pattern, UNBOUNDED, SPELL_JSON, &spelled) && spelled == NOTHING;
}

static void read_format(schema_compiler *self, const json_t *schema, facet *into) {
    grammar_builder *builder = self->builder;
    const json_t *name = string_keyword(self, schema, "format");
    const string_format_rule *format = name ? string_format_named(json_string_value(name)) : NULL;
    term pattern = format && format->regex ? regex_whole(builder, format->regex) : NOTHING;
    if (!format) {
        if (name && !into->string_keyword)
            note_keyword(self, schema, "format", "JSON Schema defines no such format");
    } else if (!format->regex) {
        refuse_keyword(self, schema, "format", "that format is not supported");
    } else if (strcmp(format->name, "time") == 0 &&
               is_empty(builder, term_and(&builder->patterns, into->strings, pattern))) {
        /* Generators also give this name to a time of day without an offset. */
        note_keyword(self, schema, "format", "the pattern beside it allows no offset from UTC");
    } else {
        narrow_strings(self, into, pattern, into->string_keyword ? into->string_keyword : "format");
        if (format->longest)
            into->characters = common_counts(into->characters, (count_range){0, format->longest});
    }
}

static void read_strings(schema_compiler *self, const json_t *schema, facet *into) {
    into->characters = read_counts(self, schema, "minLength", "maxLength");
    read_pattern(self, schema, into);
    read_format(self, schema, into);
    if (into->characters.least)
        narrow_strings(self, into, pattern_of_length(self->builder, into->characters.least, UNBOUNDED),
                       into->string_keyword ? into->string_keyword : "minLength");
}

/* ---- Numbers ---- */

static void narrow_numbers(schema_compiler *self, facet *into, term pattern, const char *keyword) {
    into->numbers = term_and(&self->builder->patterns, into->numbers, pattern);
    into->number_keyword = keyword;
}

/* In draft 4, the exclusive keyword is a boolean that qualifies the other. */
static void read_bound(schema_compiler *self, const json_t *schema, facet *into, unsigned side,
                       const char *inclusive, const char *exclusive) {
    const json_t *flag = json_member(schema, exclusive), *bound = number_keyword(self, schema, inclusive);
    if (bound)
        narrow_numbers(self, into,
                       numbers_compared(self->builder, json_is_true(flag) ? side : side | EQUAL, bound),
                       inclusive);
    if (!json_is_boolean(flag) && (bound = number_keyword(self, schema, exclusive)))
        narrow_numbers(self, into, numbers_compared(self->builder, side, bound), exclusive);
}

static void read_numbers(schema_compiler *self, const json_t *schema, facet *into) {
    read_bound(self, schema, into, GREATER, "minimum", "exclusiveMinimum");
    read_bound(self, schema, into, LESS, "maximum", "exclusiveMaximum");
    const json_t *divisor = json_member(schema, "multipleOf");
    term multiples;
    if (!checked(self, schema, "multipleOf", json_number_value(divisor) > 0, "a positive number"))
        return;
    if (numbers_divisible(self->builder, divisor, &multiples))
        narrow_numbers(self, into, multiples, "multipleOf");
    else
        refuse_keyword(self, schema, "multipleOf", "it has too many digits");
}

/* ---- Arrays and objects ---- */

static void read_arrays(schema_compiler *self, const json_t *schema, facet *into) {
    into->items = read_counts(self, schema, "minItems", "maxItems");
    bool is_draft_7 = json_is_array(json_member(schema, "items"));
    into->first_items = array_keyword(self, schema, is_draft_7 ? "items" : "prefixItems");
    into->other_items = schema_keyword(self, schema, is_draft_7 ? "additionalItems" : "items");
    if (json_is_true(json_member(schema, "uniqueItems")) && into->items.most > 1)
        refuse_keyword(self, schema, "uniqueItems", "a grammar cannot remember the earlier items");
}

static void read_pattern_properties(schema_compiler *self, const json_t *schema, facet *into) {
    json_t *listed = (json_t *)object_keyword(self, schema, "patternProperties");
    into->first_pattern = (uint32_t)self->pattern_properties.count;
    for (void *entry = json_object_iter(listed); entry; entry = json_object_iter_next(listed, entry)) {
        const char *problem;
        pattern_property one = {
            regex_search(self->builder, marked_trusted(json_object_iter_key(entry)), &problem),
            json_object_iter_value(entry)};
        if (problem) {
            refuse_keyword(self, schema, "patternProperties", problem);
            into->other_properties = NULL; /* which keys it is for is no longer known */
        } else {
            into->pattern_count += QUOTA_APPEND(&self->builder->quota, self->pattern_properties, one);
        }
    }
}

static void read_objects(schema_compiler *self, const json_t *schema, facet *into) {
    const json_t *required = json_member(schema, "required");
    bool has_names = json_is_array(required);
    for (size_t i = 0; i < json_array_size(required); i++)
        has_names &= json_is_string(json_array_get(required, i));
    into->required = checked(self, schema, "required", has_names, "an array of strings");
    into->members = read_counts(self, schema, "minProperties", "maxProperties");
    into->properties = object_keyword(self, schema, "properties");
    into->other_properties = schema_keyword(self, schema, "additionalProperties");
    into->property_names = schema_keyword(self, schema, "propertyNames");
    read_pattern_properties(self, schema, into);
}

/* ---- All ---- */

static void refuse_unsupported(schema_compiler *self, const json_t *schema, unsigned types) {
    static const struct {
        const char *name;
        unsigned types; /* that it constrains */
    } keywords[] = {{"if", ALL_TYPES},
                    {"$dynamicRef", ALL_TYPES},
                    {"$recursiveRef", ALL_TYPES},
                    {"contains", TYPE_ARRAY},
                    {"unevaluatedItems", TYPE_ARRAY},
                    {"dependencies", TYPE_OBJECT},
                    {"dependentRequired", TYPE_OBJECT},
                    {"dependentSchemas", TYPE_OBJECT},
                    {"unevaluatedProperties", TYPE_OBJECT}};
    for (size_t i = 0; i < COUNT_OF(keywords); i++)
        if (types & keywords[i].types && json_member(schema, keywords[i].name))
            refuse_keyword(self, schema, keywords[i].name, "it is not supported");
}

static bool is_bounded(count_range counts) {
    return counts.least > 0 || counts.most != UNBOUNDED;
}

bool read_facet(schema_compiler *self, const json_t *schema, facet *into) {
    *into = facet_of_types(read_types(self, schema));
    into->source = schema;
    refuse_unsupported(self, schema, into->types);
    if (into->types & TYPE_STRING)
        read_strings(self, schema, into);
    if (into->types & TYPE_INTEGER)
        read_numbers(self, schema, into);
    if (into->types & TYPE_ARRAY)
        read_arrays(self, schema, into);
    if (into->types & TYPE_OBJECT)
        read_objects(self, schema, into);
    return into->types != ALL_TYPES || into->strings != ANYTHING || into->numbers != ANYTHING ||
           is_bounded(into->characters) || is_bounded(into->items) || is_bounded(into->members) ||
           into->first_items || into->other_items || into->properties || into->required ||
           into->other_properties || into->property_names || into->pattern_count;
}
