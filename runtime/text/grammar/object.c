/* Objects: the properties that the schema names, in its order, and then any others that it allows. */
#include "base/hash.h"
#include "runtime/text/grammar/facet.h"

enum {
    MAX_PATTERNS = 6, /* keys are divided by which of them they match */
    UNION_RUN = 64,   /* of optional properties, which are then wrapped so that not every union lists all */
};

typedef struct {
    marked_text key;
    bool is_required;
    term formula;
} property;

typedef struct {
    schema_compiler *compiler;
    grammar_builder *builder;
    term formula;
    bool is_tagged;
    term keys; /* the pattern that propertyNames allows */
    count_range counts;
    ARRAY_OF(property) named;
    number_map places; /* in `named`, by the key's hash */
    uint32_t required_count;
} object;

static facet object_facet(const object *self, uint32_t index) {
    return facet_at(self->compiler, self->formula, index);
}

/* ---- Keys, and the schemas of their values ---- */

/* For a key, or without one for the keys that match just those patterns whose bit is set. */
static term value_formula(const object *self, const marked_text *key, uint32_t matched) {
    schema_compiler *compiler = self->compiler;
    size_t mark = term_mark(&compiler->formulas);
    for (uint32_t i = 0; i < facet_count(compiler, self->formula) && !self->builder->quota.failure; i++) {
        facet one = object_facet(self, i);
        const json_t *own = key ? json_object_getn(one.properties, key->bytes, key->size) : NULL;
        bool is_other = !own;
        for (uint32_t k = 0; k < one.pattern_count; k++, matched >>= 1) {
            pattern_property rule = compiler->pattern_properties.items[one.first_pattern + k];
            if (key ? !pattern_matches(self->builder, rule.keys, *key) : !(matched & 1))
                continue;
            term_push(&compiler->formulas, schema_formula(compiler, rule.schema));
            is_other = false;
        }
        term_push(&compiler->formulas, schema_formula(compiler, is_other ? one.other_properties : own));
    }
    return term_all_of(&compiler->formulas, mark);
}

static void name_property(object *self, marked_text key, bool is_required) {
    quota *limits = &self->builder->quota;
    uint64_t hash = hash_bytes(key.bytes, key.size);
    uint32_t place = (uint32_t)self->named.count;
    if (!quota_spend(limits, 4 + key.size / 8))
        return;
    if (!self->named.items || !number_map_get(&self->places, hash, &place)) {
        bool is_allowed = pattern_matches(self->builder, self->keys, key);
        property added = {key, .formula = is_allowed ? value_formula(self, &key, 0) : NOTHING};
        if (!QUOTA_APPEND(limits, self->named, added))
            return;
        number_map_put(limits, &self->places, hash, place);
    }
    self->required_count += is_required && !self->named.items[place].is_required;
    self->named.items[place].is_required |= is_required;
}

static void gather(object *self) {
    schema_compiler *compiler = self->compiler;
    uint32_t count = facet_count(compiler, self->formula);
    for (uint32_t i = 0; i < count; i++) {
        facet one = object_facet(self, i);
        term keys = formula_strings(compiler, schema_formula(compiler, one.property_names));
        self->keys = term_and(&self->builder->patterns, self->keys, keys);
        self->counts = common_counts(self->counts, one.members);
    }
    for (uint32_t i = 0; i < count; i++) {
        json_t *listed = (json_t *)object_facet(self, i).properties;
        for (void *entry = json_object_iter(listed); entry; entry = json_object_iter_next(listed, entry))
            name_property(self, marked_trusted(json_object_iter_key(entry)), false);
    }
    for (uint32_t i = 0; i < count; i++) {
        const json_t *required = object_facet(self, i).required;
        for (size_t k = 0; k < json_array_size(required); k++)
            name_property(self, json_text(json_array_get(required, k)), true);
    }
}

/* ---- Members ---- */

static term member(const object *self, term key, term value) {
    grammar_builder *builder = self->builder;
    const grammar_tags *tags = self->compiler->tags;
    if (self->is_tagged)
        return TERM_SEQUENCE(&builder->terms, tags->before_key, key, tags->after_key, value,
                             tags->after_value);
    return TERM_SEQUENCE(&builder->terms, json_quoted(builder, key), json_separator(builder, ":"), value);
}

static term compile_member_value(const object *self, term formula) {
    return self->is_tagged
               ? schema_value(self->compiler, formula_without_lookalikes(self->compiler, formula), AS_BARE)
               : schema_value(self->compiler, formula, AS_JSON);
}

static spelling key_spelling(const object *self) {
    return self->is_tagged ? SPELL_BARE : SPELL_JSON;
}

static void refuse_in_facets(const object *self, const char *keyword, const char *reason) {
    for (uint32_t i = 0; i < facet_count(self->compiler, self->formula); i++)
        if (json_member(object_facet(self, i).source, keyword))
            refuse_keyword(self->compiler, object_facet(self, i).source, keyword, reason);
}

/* A zero byte in a key is more than many parsers take. */
static term unnamed_keys(const object *self) {
    static const char in_tag[] = "[^\\0-\\x1f<>\\s\\x85]([^\\0-\\x1f<>]*[^\\0-\\x1f<>\\s\\x85])?";
    term_pool *patterns = &self->builder->patterns;
    size_t mark = term_mark(patterns);
    for (size_t i = 0; i < self->named.count; i++)
        term_push(patterns, pattern_of_text(self->builder, self->named.items[i].key));
    term unnamed = term_not(patterns, term_any_of(patterns, mark));
    return term_and(patterns, unnamed, regex_whole(self->builder, self->is_tagged ? in_tag : "[^\\0]*"));
}

/* A member whose key matches just those of the patterns whose bit is set. */
static term other_member(const object *self, const term *rules, uint32_t rule_count, uint32_t matched) {
    grammar_builder *builder = self->builder;
    term_pool *patterns = &builder->patterns;
    term value = compile_member_value(self, value_formula(self, NULL, matched)), keys = self->keys, key;
    if (value == NOTHING)
        return NOTHING;
    for (uint32_t i = 0; i < rule_count; i++)
        keys = term_and(patterns, keys, matched >> i & 1 ? rules[i] : term_not(patterns, rules[i]));
    if (spell_pattern(builder, term_and(patterns, keys, unnamed_keys(self)), UNBOUNDED, key_spelling(self),
                      &key))
        return member(self, key, value);
    const char *reason = "the automaton of the other keys would be too large";
    refuse_in_facets(self, "patternProperties", reason);
    refuse_in_facets(self, "propertyNames", reason);
    if (keys == ANYTHING)
        quota_fail(&builder->quota, OUT_OF_STEPS);
    return NOTHING;
}

static term other_members(const object *self) {
    schema_compiler *compiler = self->compiler;
    term rules[MAX_PATTERNS];
    uint32_t count = 0;
    for (uint32_t i = 0; i < facet_count(compiler, self->formula); i++) {
        facet one = object_facet(self, i);
        if (count + one.pattern_count > MAX_PATTERNS) {
            refuse_in_facets(self, "patternProperties", "an object has more than six patterns");
            return NOTHING;
        }
        for (uint32_t k = 0; k < one.pattern_count; k++)
            rules[count++] = compiler->pattern_properties.items[one.first_pattern + k].keys;
    }
    size_t mark = term_mark(&self->builder->terms);
    for (uint32_t matched = 0; matched < 1U << count; matched++)
        term_push(&self->builder->terms, other_member(self, rules, count, matched));
    return term_any_of(&self->builder->terms, mark);
}

/* ---- Their order and number ---- */

/* What may come from some property on, after some number of members. */
typedef struct {
    term members; /* one or more, with no comma before the first */
    bool may_end;
} remaining;

static term comma_of(const object *self) {
    return self->is_tagged ? EMPTY : json_separator(self->builder, ",");
}

static remaining only_others(const object *self, term other, uint32_t written) {
    term_pool *terms = &self->builder->terms;
    remaining rest = {NOTHING, written >= self->counts.least};
    if (written < self->counts.most) {
        count_range more = counts_after(self->counts, written + 1);
        term later = term_repeat(terms, term_concat(terms, comma_of(self), other), more.least, more.most);
        rest.members = term_concat(terms, other, later);
    }
    return rest;
}

static term wrapped(term_pool *terms, term t) {
    term rule = t == NOTHING ? NOTHING : term_rule(terms, false);
    term_define(terms, rule, t);
    return rule;
}

/* Puts a property before the remainders, of which the last stands for any higher count too. */
static void put_before(const object *self, size_t index, remaining *rests, uint32_t last) {
    term_pool *terms = &self->builder->terms;
    const property *one = &self->named.items[index];
    term value = compile_member_value(self, one->formula), comma = comma_of(self);
    term own = member(self, spell_text(self->builder, one->key, key_spelling(self)), value);
    for (uint32_t written = 0; written <= last && quota_spend(terms->quota, 1); written++) {
        remaining next = rests[min_u64(written + 1, last)];
        remaining skipped = one->is_required ? (remaining){NOTHING, false} : rests[written];
        term after = term_or(terms, term_concat(terms, comma, next.members), next.may_end ? EMPTY : NOTHING);
        term taken = written < self->counts.most ? term_concat(terms, own, after) : NOTHING;
        term members = term_or(terms, taken, skipped.members);
        rests[written] =
            (remaining){(index + 1) % UNION_RUN ? members : wrapped(terms, members), skipped.may_end};
    }
}

static remaining all_members(object *self) {
    term other = other_members(self);
    if (other != NOTHING && self->counts.least > self->required_count + 1) {
        refuse_in_facets(self, "minProperties", "a grammar cannot keep a key from being repeated");
        self->counts.least = 0;
    }
    count_range counts = self->counts;
    uint32_t last =
        (uint32_t)min_u64(counts.most == UNBOUNDED ? counts.least : counts.most, self->named.count);
    ARRAY_OF(remaining) rests = {0};
    remaining all = {NOTHING, false};
    if (!QUOTA_RESIZE(&self->builder->quota, rests, last + 1))
        return all;
    for (uint32_t written = 0; written <= last; written++)
        rests.items[written] = only_others(self, other, written);
    for (size_t index = self->named.count; index-- > 0;)
        put_before(self, index, rests.items, last);
    all = rests.items[0];
    QUOTA_FREE(&self->builder->quota, rests);
    return all;
}

/* Spares the rest of the work where two options of a oneOf differ in a constant. */
static bool has_impossible_constant(const object *self) {
    schema_compiler *compiler = self->compiler;
    for (size_t i = 0; i < self->named.count; i++) {
        const property *one = &self->named.items[i];
        if (one->is_required && formula_lists_values(compiler, one->formula) &&
            schema_value(compiler, one->formula, AS_JSON) == NOTHING)
            return true;
    }
    return false;
}

term schema_object(schema_compiler *compiler, term formula, value_form form) {
    grammar_builder *builder = compiler->builder;
    object self = {compiler, builder, formula, form == AS_TAGS, .keys = ANYTHING, .counts = {0, UNBOUNDED}};
    gather(&self);
    bool is_possible = self.counts.least <= self.counts.most && !has_impossible_constant(&self);
    remaining all = is_possible ? all_members(&self) : (remaining){NOTHING, false};
    QUOTA_FREE(&builder->quota, self.named);
    QUOTA_FREE(&builder->quota, self.places);
    return self.is_tagged ? term_or(&builder->terms, all.members, all.may_end ? EMPTY : NOTHING)
                          : json_brackets(builder, "{}", all.members, all.may_end);
}
